"""The calls of the driver that pycuda lacks: it takes no stream that it did not make, and asks nothing of a pointer.

All need a current context. A stream is its handle, and None is the legacy default stream.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from kernelgen._runtime.backend import Extents
from kernelgen.errors import DeviceError

Stream = int | None

# From cuda.h.
_POINTER_CONTEXT, _POINTER_DEVICE_ORDINAL = 1, 9
_EVENT_DISABLE_TIMING = 2
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_LAUNCH_BUFFER_POINTER, _LAUNCH_BUFFER_SIZE = 1, 2


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise DeviceError(f"The CUDA driver failed in {name}: {(text.value or b'').decode(errors='replace') or status}")


def owner_of(address: int) -> tuple[int, int | None]:
    """The number of a pointer's device, and its context. Memory from a pool has none. This needs no context."""
    ordinal, context = c_int(), c_void_p()
    _call("cuPointerGetAttribute", byref(ordinal), _POINTER_DEVICE_ORDINAL, c_uint64(address))
    _library().cuPointerGetAttribute(byref(context), _POINTER_CONTEXT, c_uint64(address))
    return ordinal.value, context.value


def has_primary_context(ordinal: int) -> bool:
    """Whether anything in the process has started it. This needs no context."""
    device, flags, is_active = c_int(), c_uint(), c_int()
    _call("cuDeviceGet", byref(device), ordinal)
    _call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(is_active))
    return bool(is_active.value)


def order(first: Stream, then: Stream) -> None:
    event = c_void_p()
    _call("cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
    try:
        _call("cuEventRecord", event, c_void_p(first))
        _call("cuStreamWaitEvent", c_void_p(then), event, 0)
    finally:
        _call("cuEventDestroy_v2", event)  # the driver keeps it until it has happened


def finish(stream: Stream) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def copy(direction: str, to: int, source: int, nbytes: int, stream: Stream) -> None:
    """`direction` is HtoD, DtoH or DtoD. The host's memory is free again once this returns."""
    _call(f"cuMemcpy{direction}Async_v2", c_void_p(to), c_void_p(source), c_size_t(nbytes), c_void_p(stream))
    if "H" in direction:
        finish(stream)


class Module:
    """A cubin that is loaded once more, since pycuda does not give out the handles of its functions."""

    def __init__(self, cubin: bytes) -> None:
        self._handle = c_void_p()
        _call("cuModuleLoadDataEx", byref(self._handle), cubin, 0, None, None)

    def function(self, name: str, dynamic_shared_bytes: int) -> c_void_p:
        function = c_void_p()
        _call("cuModuleGetFunction", byref(function), self._handle, name.encode())
        if dynamic_shared_bytes:
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_shared_bytes)
        return function

    def __del__(self, library: Any = _library) -> None:
        if self._handle:
            library().cuModuleUnload(self._handle)


def launch(function: c_void_p, grid: Extents, block: Extents, shared_bytes: int, stream: Stream, args: bytes) -> None:
    size, packed = c_size_t(len(args)), ctypes.cast(c_char_p(args), c_void_p)
    extra = (c_void_p * 5)(_LAUNCH_BUFFER_POINTER, packed, _LAUNCH_BUFFER_SIZE, ctypes.addressof(size), None)
    _call("cuLaunchKernel", function, *grid, *block, shared_bytes, c_void_p(stream), None, extra)
