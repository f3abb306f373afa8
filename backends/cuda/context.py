"""A CUDA context, and the objects that live in it. Importing this file imports pycuda."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from pycuda import driver

from kernelgen.errors import DeviceError


def _never_destroy(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class Context:
    """The context that is given, or else a device's primary one, retained at its first use."""

    def __init__(self, handle: Any, name: str, given: Any = None) -> None:
        self._handle, self._name = handle, name
        self._primary, self._is_given = given, given is not None
        self._lock = threading.Lock()
        self._pid = os.getpid()

    @property
    def handle(self) -> int:
        return int((self._primary or self._retain()).handle)

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Calls pycuda with this context current, and turns its errors into `DeviceError`."""
        # pycuda aborts if a thread ends with a context on its stack. Ctrl-C can strike inside a
        # context manager's methods and skip the pop, but not between these statements.
        try:
            primary, is_pushed = self._primary or self._retain(), True
            try:
                try:
                    primary.push()
                except driver.Error:
                    is_pushed = False
                    raise
                return function(*args)
            finally:
                if is_pushed:
                    driver.Context.pop()
        except driver.Error as error:
            raise DeviceError(f"The CUDA driver of {self._name} failed: {error}") from None

    def release(self, holder: list[Any]) -> None:
        if os.getpid() != self._pid:  # a forked child must never call the driver, even at exit
            _never_destroy(holder)
            return
        try:
            self.call(holder.clear)
        except DeviceError:
            if not self._is_given:
                raise
            _never_destroy(holder)  # the context's owner has ended it, and all that was in it

    def _retain(self) -> Any:
        with self._lock:
            if self._primary is None:
                self._primary = self._handle.retain_primary_context()
                # pycuda's destructor would call cuCtxDetach, on a context that other libraries share.
                _never_destroy(self._primary)
            return self._primary


class Resource:
    """Holds a pycuda object, and destroys it under its context, on whichever thread drops it."""

    def __init__(self, context: Context, make: Callable[..., Any], *args: object) -> None:
        self._holder = [context.call(make, *args)]
        weakref.finalize(self, context.release, self._holder)

    @classmethod
    def at(cls, address: int) -> Resource:
        """Memory that is another library's."""
        borrowed = object.__new__(cls)
        borrowed._holder = [address]
        return borrowed

    @property
    def handle(self) -> Any:
        return self._holder[0]
