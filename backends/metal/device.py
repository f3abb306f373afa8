"""A Metal device and its kernels. Importing this file imports PyObjC.

Buffers are in memory that the host shares. Each launch or copy is one command buffer, which keeps what it uses alive.
Metal tracks which buffers those read and write, and orders them by that.
"""

from __future__ import annotations

import collections
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import Metal
import numpy as np
import objc

from kernelgen._core import locks
from kernelgen._core.ir.program import Kernel
from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.backend import BackendDevice, BackendKernel, DeviceInfo, Extents, HostBytes
from kernelgen.errors import CompileError, DeviceError

# On macOS, a copy's size must be a multiple of 4, and the length of threadgroup memory one of 16.
_COPY_UNIT, _SHARED_UNIT = 4, 16
_SIMD_LANES = 32


def list_devices() -> list[MetalDevice]:
    return [MetalDevice(handle) for handle in sorted(Metal.MTLCopyAllDevices() or (), key=lambda d: d.isLowPower())]


def _describe(handle: Any) -> DeviceInfo:
    name, block = str(handle.name()), list(handle.maxThreadsPerThreadgroup())
    options = {
        "kind": "metal",
        "device_name": name,
        "max_num_threads": block[0],
        "max_block_size": block,
        "max_shared_memory_per_block": handle.maxThreadgroupMemoryLength(),
        # Other makers' SIMD-groups have other widths, which may differ from kernel to kernel.
        "supports_warp_shuffle": bool(handle.supportsFamily_(Metal.MTLGPUFamilyApple7)),
    }
    # Metal does not tell how many cores there are.
    target = Target(options)
    return DeviceInfo(name, "2.3", target.attrs["num-cores"], target)


def _bytes_of(buffer: Any, count: int) -> HostBytes:
    return np.frombuffer(buffer.contents().as_buffer(count), np.uint8)


class MetalDevice(BackendDevice):
    def __init__(self, handle: Any) -> None:
        self._handle, self.info = handle, _describe(handle)
        self._queue = handle.newCommandQueue()
        # The command buffers whose outcome has not been seen, oldest first.
        self._pending: collections.deque[Any] = collections.deque()
        self._lock = locks.reentrant_lock()

    def submit(self, make_encoder: str, encode: Callable[[Any], None]) -> None:
        # Without a pool, a thread would keep every command buffer, and the memory that it used.
        with self._lock, objc.autorelease_pool():
            while self._pending and self._pending[0].status() == Metal.MTLCommandBufferStatusCompleted:
                self._pending.popleft()
            commands = self._queue.commandBuffer()
            encoder = getattr(commands, make_encoder)()
            try:
                encode(encoder)
            finally:
                encoder.endEncoding()  # Metal aborts if an encoder is dropped without it
            commands.commit()
            self._pending.append(commands)

    def synchronize(self) -> None:
        with self._lock, objc.autorelease_pool():
            while self._pending:
                self._pending[0].waitUntilCompleted()
                if (commands := self._pending.popleft()).status() == Metal.MTLCommandBufferStatusError:
                    raise DeviceError(f"{self.info.name} failed: {commands.error().localizedDescription()}")

    def allocate(self, nbytes: int) -> Any:
        length = nbytes + -nbytes % _COPY_UNIT
        fits = length <= self._handle.maxBufferLength()
        buffer = self._handle.newBufferWithLength_options_(length, Metal.MTLResourceStorageModeShared) if fits else None
        if buffer is None:
            raise DeviceError(f"{self.info.name} has no room for a buffer of {nbytes:,} bytes.")
        return buffer

    def write(self, memory: Any, source: HostBytes) -> None:
        with self._lock:
            self.synchronize()
            _bytes_of(memory, source.nbytes)[:] = source

    def read(self, memory: Any, destination: HostBytes) -> None:
        with self._lock:
            self.synchronize()
            destination[:] = _bytes_of(memory, destination.nbytes)

    def copy(self, destination: Any, source: Any, nbytes: int) -> None:
        def encode(encoder: Any) -> None:
            encoder.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(source, 0, destination, 0, nbytes)

        if nbytes % _COPY_UNIT:
            self.read(source, _bytes_of(destination, nbytes))
        else:
            self.submit("blitCommandEncoder", encode)

    def load(self, source: str, target: Target) -> tuple[Any, bool]:
        """Gives the library, and whether it shuffles."""
        options = Metal.MTLCompileOptions.alloc().init()
        options.setLanguageVersion_(Metal.MTLLanguageVersion2_3)
        # By default the compiler may reorder arithmetic, and assume that there is no NaN or infinity.
        options.setFastMathEnabled_(False)
        library, error = self._handle.newLibraryWithSource_options_error_(source, options, None)
        if library is None:  # there is an error for mere warnings too
            raise CompileError(f"Metal's compiler failed:\n{error.localizedDescription()}")
        return library, "simd_shuffle" in source

    def kernel(self, code: tuple[Any, bool], kernel: Kernel) -> BackendKernel:
        library, has_shuffles = code
        function = library.newFunctionWithName_(kernel.name)
        pipeline, error = self._handle.newComputePipelineStateWithFunction_error_(function, None)
        if pipeline is None:
            raise CompileError(kernel.origin.explain(f"Metal's compiler failed: {error.localizedDescription()}"))
        if has_shuffles and (lanes := pipeline.threadExecutionWidth()) != _SIMD_LANES:
            rule = f"This was built for SIMD-groups of {_SIMD_LANES} lanes, and {self.info.name} gives it {lanes}."
            raise DeviceError(
                kernel.origin.explain(rule, "Build for the device itself, with Target.from_device(device).")
            )
        return MetalKernel(self, kernel, pipeline, pipeline.maxTotalThreadsPerThreadgroup())


@dataclass(frozen=True)
class MetalKernel(BackendKernel):
    device: MetalDevice
    kernel: Kernel
    pipeline: Any
    # A kernel that needs many registers may have fewer than the device allows.
    max_threads: int
    shared_bytes: int = 0

    def with_shared_memory(self, nbytes: int) -> BackendKernel:
        return replace(self, shared_bytes=max(nbytes + -nbytes % _SHARED_UNIT, _SHARED_UNIT))

    def launch(self, grid: Extents, block: Extents, args: Sequence[Any]) -> None:
        if (threads := math.prod(block)) > self.max_threads:
            rule = f"This needs {threads:,} threads per block, and Metal allows this kernel {self.max_threads:,}."
            raise DeviceError(self.kernel.origin.explain(rule, "Use smaller blocks, or fewer values in each thread."))
        buffers = [arg for arg in args if not isinstance(arg, np.generic)]
        scalars = [arg for arg in args if isinstance(arg, np.generic)]
        # As C lays out a struct, padded at its end.
        packed = struct.pack("".join(arg.dtype.char for arg in scalars) + "0q", *(arg.item() for arg in scalars))

        def encode(encoder: Any) -> None:
            encoder.setComputePipelineState_(self.pipeline)
            for index, buffer in enumerate(buffers):
                encoder.setBuffer_offset_atIndex_(buffer, 0, index)
            if packed:
                encoder.setBytes_length_atIndex_(packed, len(packed), len(buffers))
            if self.shared_bytes:
                encoder.setThreadgroupMemoryLength_atIndex_(self.shared_bytes, 0)
            encoder.dispatchThreadgroups_threadsPerThreadgroup_(Metal.MTLSize(*grid), Metal.MTLSize(*block))

        self.device.submit("computeCommandEncoder", encode)
