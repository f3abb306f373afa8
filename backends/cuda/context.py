"""A CUDA context, which is current only for the length of each call. Importing this file imports pycuda."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pycuda import driver

from kernelgen._core import locks
from kernelgen.backends.cuda import raw
from kernelgen.errors import DeviceError


class CudaContext:
    """The context that is given, or else a device's primary one, retained at its first use."""

    # A module's names may be gone by the time that it is true.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, handle: Any, name: str, given: Any = None) -> None:
        self._handle, self._name, self._wrapper = handle, name, given
        self._lock = locks.lock()
        self._is_given, self._pid = given is not None, os.getpid()

    @functools.cached_property
    def handle(self) -> int:
        return int((self._wrapper or self._retain()).handle)

    @property
    def is_live(self) -> bool:
        """False in a forked child and once the process is ending, where nothing may call the driver."""
        return not self._is_finalizing() and self._pid == os.getpid()

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Calls the driver with this context current, and turns pycuda's errors into `DeviceError`."""
        # pycuda aborts if a thread ends with a context on its stack. Ctrl-C can strike inside a
        # context manager's methods and skip the pop, but not between these statements.
        try:
            wrapper, is_pushed = self._wrapper or self._retain(), True
            try:
                try:
                    wrapper.push()
                except driver.Error:
                    is_pushed = False
                    raise
                return function(*args)
            finally:
                if is_pushed:
                    wrapper.pop()
        except driver.Error as error:
            raise DeviceError(f"The CUDA driver of {self._name} failed: {error}") from None

    def call_raw(self, function: Callable[..., Any], *args: object) -> Any:
        """`call`, for a function that does not use pycuda. It is quicker if PyTorch has left this context current."""
        return function(*args) if raw.current_context() == self.handle else self.call(function, *args)

    def release(self, function: Callable[..., Any], *args: object) -> None:
        """For a finalizer, which may run on any thread and at any time."""
        if self.is_live:
            # A context that its owner has ended, or that a fault has ruined, has nothing left to release.
            with contextlib.suppress(DeviceError):
                self.call(raw.beside_captures, function, *args)

    def _retain(self) -> Any:
        with self._lock:
            if self._wrapper is None:
                # pycuda ends a context only from the thread that made its wrapper. Other libraries share this one,
                # and a forked child must not call the driver, so the wrapper is made on a thread that then ends.
                with ThreadPoolExecutor(1) as passing:
                    self._wrapper = passing.submit(self._handle.retain_primary_context).result()
            return self._wrapper

    def abandon(self) -> None:
        """Once it is not live. pycuda then drops what is left in the primary context without calling the driver."""
        if self._wrapper and not self._is_given:
            self._wrapper.detach()
