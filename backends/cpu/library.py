"""Loads machine code into this process, and keeps OpenMP usable after a fork."""

from __future__ import annotations

import _ctypes
import ctypes
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelgen._core.cache import cache_folder
from kernelgen.errors import CompileError

_OMP_PAUSE_SOFT = 1

# The OpenMP runtimes that kernels have used, by path. They stay loaded, because their threads outlive any kernel.
_runtimes: dict[bytes, ctypes.CDLL] = {}


class SharedLibrary:
    """A shared library, given as bytes. It is unloaded when it is dropped."""

    def __init__(self, contents: bytes | memoryview) -> None:
        self._handle = _open(contents)
        self._needed: list[SharedLibrary] = []
        # Windows would unload OpenMP's runtime too, under its threads.
        if sys.platform != "win32":
            _keep_openmp(self._handle)
            weakref.finalize(self, _ctypes.dlclose, self._handle._handle).atexit = False

    def has(self, name: str) -> bool:
        return hasattr(self._handle, name)

    def point(self, pointer: str, other: SharedLibrary, name: str) -> None:
        """Sets one of its variables to an address in another library."""
        self._needed.append(other)
        address = ctypes.addressof(ctypes.c_char.in_dll(other._handle, name))
        ctypes.c_void_p.in_dll(self._handle, pointer).value = address

    def fill(self, name: str, addresses: Sequence[int]) -> None:
        """Sets the pointers with which one of its variables opens."""
        (ctypes.c_void_p * len(addresses)).in_dll(self._handle, name)[:] = list(addresses)

    def status_function(self, name: str) -> Any:
        """A function that returns an int, and keeps this library alive."""
        function: Any = self._handle[name]
        function.library = self
        return function

    def function(self, name: str) -> Any:
        """A function that returns nothing, and releases the GIL. It is valid while this library lives."""
        function = self._handle[name]
        function.restype = None
        return function


def address_of_function(function: Any) -> int:
    return ctypes.c_void_p.from_buffer(function).value or 0


def _open(contents: bytes | memoryview) -> ctypes.CDLL:
    # The loader knows a library by its path, so each gets a new one. The temporary folder may forbid execution.
    failures = []
    for folder in (None, cache_folder()):
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="kernelgen-", dir=folder, ignore_cleanup_errors=True) as private:
                path = Path(private, f"{os.urandom(8).hex()}.so")
                path.write_bytes(contents)
                return ctypes.CDLL(str(path), winmode=0)  # Windows then finds the compiler's libraries on PATH
        except OSError as error:
            failures.append(error)
    raise CompileError(f"The compiled kernels could not be loaded: {failures[0]}")


class _SymbolInfo(ctypes.Structure):
    """`Dl_info`, from dladdr(3)."""

    _fields_ = (("path", ctypes.c_char_p), *((name, ctypes.c_void_p) for name in ("base", "symbol", "address")))


def _keep_openmp(library: ctypes.CDLL) -> None:
    info = _SymbolInfo()
    if hasattr(library, "omp_get_max_threads"):
        ctypes.CDLL(None).dladdr(library.omp_get_max_threads, ctypes.byref(info))
    if info.path and info.path not in _runtimes:
        _runtimes[info.path] = ctypes.CDLL(os.fsdecode(info.path))


def _gnu_runtimes() -> list[ctypes.CDLL]:
    """In a forked child, GNU's runtime waits for the threads that its parent had. LLVM's starts new ones."""
    return [runtime for runtime in list(_runtimes.values()) if not hasattr(runtime, "__kmpc_fork_call")]


def _end_threads_before_fork() -> None:
    # A pool belongs to the thread that started it, and only the calling thread is in the child.
    for runtime in _gnu_runtimes():
        if hasattr(runtime, "omp_pause_resource_all"):
            runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _avoid_threads_in_child() -> None:
    for runtime in _gnu_runtimes():
        if not hasattr(runtime, "omp_pause_resource_all"):  # before gcc 9
            runtime.omp_set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_threads_before_fork, after_in_child=_avoid_threads_in_child)
