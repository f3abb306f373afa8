"""The calls of the driver that pycuda lacks.

It launches and copies only on streams that it made, does not give out the handles of its functions, and knows
nothing of graphs or of a pointer's owner. Most of these need a current context.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, TypeVar

from kernelgen._runtime.devices.backend import Extents
from kernelgen.errors import DeviceError

# A handle. None is the legacy default stream.
Stream = int | None
Result = TypeVar("Result")

# From cuda.h.
PER_THREAD_STREAM = 2
_POINTER_CONTEXT, _POINTER_DEVICE_ORDINAL = 1, 9
_EVENT_DISABLE_TIMING = 2
_SHARED_SIZE_BYTES, _MAX_DYNAMIC_SHARED_SIZE_BYTES = 1, 8
_LAUNCH_BUFFER_POINTER, _LAUNCH_BUFFER_SIZE = 1, 2
_CAPTURE_MODE_RELAXED = 2
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_MAX_PARAMETER_BYTES = 32764


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _failure(name: str, status: int) -> DeviceError:
    text = c_char_p()
    _library().cuGetErrorString(status, byref(text))
    return DeviceError(f"The CUDA driver failed in {name}: {(text.value or b'').decode(errors='replace') or status}")


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        raise _failure(name, status)


@functools.cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None with no driver. This does not start it."""
    version = c_int()
    try:
        _library().cuDriverGetVersion(byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def owner_of(address: int) -> tuple[int, int | None]:
    """The number of a pointer's device, and its context. Memory from a pool has none. This needs no context."""
    ordinal, context = c_int(), c_void_p()
    _call("cuPointerGetAttribute", byref(ordinal), _POINTER_DEVICE_ORDINAL, c_uint64(address))
    _library().cuPointerGetAttribute(byref(context), _POINTER_CONTEXT, c_uint64(address))
    return ordinal.value, context.value


def current_context() -> int | None:
    context = c_void_p()
    _library().cuCtxGetCurrent(byref(context))
    return context.value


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


def capture_of(stream: int) -> tuple[int, c_void_p] | None:
    """The number of the capture that a stream is in, which no other ever has, and its graph."""
    status, number, graph = c_int(), c_uint64(), c_void_p()
    _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), byref(status), byref(number), byref(graph), None, None)
    if status.value and not graph:
        raise DeviceError("This stream is being captured in a graph, and an earlier call has spoilt the capture.")
    return (number.value, graph) if status.value else None


def call_when_destroyed(graph: c_void_p, function: Any, argument: c_void_p) -> None:
    """A thread of the driver calls a C function once the graph and all its instances are gone, and have finished."""
    token = c_void_p()
    _call("cuUserObjectCreate", byref(token), argument, function, 1, _NO_DESTRUCTOR_SYNC)
    _call("cuGraphRetainUserObject", graph, token, 1, _MOVE_REFERENCE)


def beside_captures(function: Callable[..., Result], *args: object) -> Result:
    """For allocating and freeing, which would otherwise spoil a capture that any thread has begun."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        return function(*args)
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def load_module(cubin: bytes) -> c_void_p:
    module = c_void_p()
    _call("cuModuleLoadDataEx", byref(module), cubin, 0, None, None)
    return module


def unload_module(module: c_void_p) -> None:
    _call("cuModuleUnload", module)


def find_function(module: c_void_p, name: str) -> c_void_p:
    function = c_void_p()
    _call("cuModuleGetFunction", byref(function), module, name.encode())
    return function


def allow_shared_memory(function: c_void_p, nbytes: int) -> None:
    """A kernel must opt in to more than 48 KiB. `nbytes` counts its static arrays too."""
    static = c_int()
    _call("cuFuncGetAttribute", byref(static), _SHARED_SIZE_BYTES, function)
    _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes - static.value)


class _LaunchParameters(threading.local):
    """Where a thread packs a launch's arguments. The driver has copied them when the launch returns."""

    def __init__(self) -> None:
        packed, size = ctypes.create_string_buffer(_MAX_PARAMETER_BYTES), c_size_t()
        fields = _LAUNCH_BUFFER_POINTER, ctypes.addressof(packed), _LAUNCH_BUFFER_SIZE, ctypes.addressof(size), None
        self.parts = memoryview(packed).cast("B"), size, (c_void_p * len(fields))(*fields)


_parameters = _LaunchParameters()


def launch(function: c_void_p, grid: Extents, block: Extents, shared_bytes: int, stream: Stream, args: bytes) -> None:
    packed, size, extra = _parameters.parts
    size.value = len(args)
    packed[: len(args)] = args
    handle = None if stream is None else c_void_p(stream)
    if status := _library().cuLaunchKernel(function, *grid, *block, shared_bytes, handle, None, extra):
        raise _failure("cuLaunchKernel", status)
