"""An AMD GPU and its kernels. Importing this file imports hip-python. All work goes to the default stream."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from hip import hip

from kernelgen._core.ir.program import Kernel
from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.backend import BackendDevice, BackendKernel, DeviceInfo, Extents, HostBytes
from kernelgen.backends.rocm import compiler
from kernelgen.errors import DeviceError

# HIP counts the threads along each axis of a launch in 32 bits.
_MAX_THREADS_ALONG_AN_AXIS = 2**32 - 1


def list_devices() -> list[RocmDevice]:
    status, count = hip.hipGetDeviceCount()
    if status.value or not count:
        raise DeviceError(f"ROCm found no GPU ({status.name}). Check rocminfo and HIP_VISIBLE_DEVICES.")
    return [RocmDevice(index) for index in range(count)]


def _call(function: Callable[..., Any], *args: object) -> Any:
    """Gives the function's result, if it has one."""
    status, *results = function(*args)
    if status.value:
        raise DeviceError(f"ROCm failed in {function.__name__}: {status.name}")
    return results[0] if results else None


def _text(field: str | bytes) -> str:
    """Which of the two it is depends on the binding's release."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _describe(index: int) -> DeviceInfo:
    try:
        found = _call(hip.hipGetDeviceProperties, index)
    except TypeError:  # earlier bindings fill in an argument
        _call(hip.hipGetDeviceProperties, found := hip.hipDeviceProp_t(), index)
    name, processor = _text(found.name), _text(found.gcnArchName)
    options = {
        "kind": "rocm",
        "device_name": name or processor,
        # Code that names no feature, such as the ":xnack-" that follows, runs with any.
        "mcpu": processor.split(":")[0],
        "num-cores": found.multiProcessorCount,
        "max_num_threads": found.maxThreadsPerBlock,
        "max_block_size": list(found.maxThreadsDim),
        "max_grid_size": list(found.maxGridSize),
        "max_shared_memory_per_block": found.sharedMemPerBlock,
        "thread_warp_size": found.warpSize,
    }
    return DeviceInfo(options["device_name"], f"{found.major}.{found.minor}", options["num-cores"], Target(options))


class _HipResource:
    """Memory or a module. It is released after the work that is queued, on whichever thread drops it."""

    def __init__(self, device: RocmDevice, handle: Any, release: Callable[..., Any]) -> None:
        self.handle = handle
        # At exit the runtime may already be gone, and the system takes everything back.
        weakref.finalize(self, device.release, release, handle, os.getpid()).atexit = False


class RocmDevice(BackendDevice):
    def __init__(self, index: int) -> None:
        self._index, self.info = index, _describe(index)

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Each thread has a current device, which other libraries rely on too."""
        if (current := _call(hip.hipGetDevice)) == self._index:
            return _call(function, *args)
        try:
            _call(hip.hipSetDevice, self._index)
            return _call(function, *args)
        finally:
            hip.hipSetDevice(current)

    def release(self, function: Callable[..., Any], handle: Any, pid: int) -> None:
        # A forked child must never call the runtime. A failure is reported by the next call that can raise it.
        if os.getpid() == pid:
            with contextlib.suppress(DeviceError):
                self.synchronize()
            with contextlib.suppress(DeviceError):
                self.call(function, handle)

    def allocate(self, nbytes: int) -> _HipResource:
        return _HipResource(self, int(self.call(hip.hipMalloc, nbytes)), hip.hipFree)

    def write(self, memory: _HipResource, source: HostBytes) -> None:
        self._copy(memory.handle, source.ctypes.data, source.nbytes, hip.hipMemcpyKind.hipMemcpyHostToDevice)

    def read(self, memory: _HipResource, destination: HostBytes) -> None:
        self._copy(destination.ctypes.data, memory.handle, destination.nbytes, hip.hipMemcpyKind.hipMemcpyDeviceToHost)

    def copy(self, destination: _HipResource, source: _HipResource, nbytes: int) -> None:
        self._copy(destination.handle, source.handle, nbytes, hip.hipMemcpyKind.hipMemcpyDeviceToDevice)

    def _copy(self, destination: int, source: int, nbytes: int, direction: Any) -> None:
        self.call(hip.hipMemcpy, destination, source, nbytes, direction)

    def synchronize(self) -> None:
        self.call(hip.hipDeviceSynchronize)

    def load(self, source: str, target: Target) -> tuple[_HipResource, bytes]:
        own = self.info.target
        if target.thread_warp_size > own.thread_warp_size and "__shfl" in source:
            raise DeviceError(
                f"This was built for wavefronts of {target.thread_warp_size} lanes, and {self.info.name} has "
                f"{own.thread_warp_size}. Build for the device itself, with Target.from_device(device)."
            )
        # The runtime may read the image again as long as the module lives.
        image = compiler.compile_code_object(source, own.mcpu)
        return _HipResource(self, self.call(hip.hipModuleLoadData, image), hip.hipModuleUnload), image

    def kernel(self, code: tuple[_HipResource, bytes], kernel: Kernel) -> BackendKernel:
        return RocmKernel(self, code, self.call(hip.hipModuleGetFunction, code[0].handle, kernel.name.encode()))


@dataclass(frozen=True)
class RocmKernel(BackendKernel):
    device: RocmDevice
    # A function is valid only while its module is loaded.
    code: object
    function: Any
    shared_bytes: int = 0

    def with_shared_memory(self, nbytes: int) -> BackendKernel:
        return replace(self, shared_bytes=nbytes)

    def launch(self, grid: Extents, block: Extents, args: Sequence[Any]) -> None:
        if (threads := max(map(operator.mul, grid, block))) > _MAX_THREADS_ALONG_AN_AXIS:
            raise DeviceError(f"This launch has {threads:,} threads along one axis, and ROCm allows fewer than 2^32.")
        values = [
            ctypes.c_void_p(arg.handle)
            if type(arg) is _HipResource
            else np.ctypeslib.as_ctypes_type(arg.dtype)(arg.item())
            for arg in args
        ]
        self.device.call(hip.hipModuleLaunchKernel, self.function, *grid, *block, self.shared_bytes, None, None, values)
