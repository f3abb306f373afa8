"""A Vulkan device: its copies, and the loading of its kernels."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kernelgen._core import locks
from kernelgen._core.ir.program import Kernel
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._runtime.devices.backend import BackendKernel, HostBytes
from kernelgen.backends.glsl.device import ShaderDevice
from kernelgen.backends.vulkan import spirv
from kernelgen.backends.vulkan.api import Handle
from kernelgen.backends.vulkan.compiler import Spirv, compile_source, unbundle
from kernelgen.backends.vulkan.hardware import MAX_SCALAR_BYTES, Hardware, find_hardware
from kernelgen.backends.vulkan.memory import Allocator, BufferPart
from kernelgen.backends.vulkan.pipelines import VulkanKernel
from kernelgen.backends.vulkan.queue import Batch, Queue
from kernelgen.errors import DeviceError

STAGING_BYTES = 16 << 20


class OpenDevice(NamedTuple):
    handle: Handle
    allocator: Allocator
    queue: Queue


class VulkanCode(NamedTuple):
    kernels: dict[str, Spirv]
    target: Target


def list_devices() -> list[VulkanDevice]:
    try:
        return list(map(VulkanDevice, find_hardware()))
    except DeviceError as error:
        raise DeviceError(
            f"No Vulkan device was found. {error} Install your GPU's Vulkan driver, or lavapipe to run on the "
            "processor: apt install mesa-vulkan-drivers."
        ) from None


class VulkanDevice(ShaderDevice):
    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware.info, hardware.largest_buffer)
        self.hardware = hardware
        self._opened: OpenDevice | None = None
        self._opening, self._staging_lock = locks.lock(), locks.lock()

    def opened(self) -> OpenDevice:
        if self._opened is None:
            with self._opening:
                if self._opened is None:
                    allocator = Allocator(handle := self.hardware.open(), self.hardware.memory_types)
                    self._opened = OpenDevice(handle, allocator, Queue(handle, self.hardware.family, allocator))
        return self._opened

    def _allocate(self, nbytes: int) -> BufferPart:
        _, allocator, queue = self.opened()
        try:
            return allocator.for_kernels(nbytes)
        except DeviceError:
            queue.finish()  # queued work holds on to arrays that have been dropped
            return allocator.for_kernels(nbytes)

    def write(self, memory: BufferPart, source: HostBytes) -> None:
        queue, is_visible = self.opened().queue, memory.buffer.bytes is not None
        if source.size <= MAX_SCALAR_BYTES and not (is_visible and queue.is_idle):
            data = source.tobytes()
            queue.add(lambda batch: batch.copy(memory, batch.upload(data), len(data)), upload_bytes=len(data))
        elif is_visible:
            queue.finish()
            memory.view(source.size)[:] = source
        else:
            self._stage(memory, source, is_upload=True)

    def _read(self, memory: BufferPart, destination: HostBytes) -> None:
        if memory.buffer.bytes is None:
            self._stage(memory, destination, is_upload=False)
        else:
            self._finish()
            destination[:] = memory.view(destination.size)

    def copy(self, destination: BufferPart, source: BufferPart, nbytes: int) -> None:
        self.opened().queue.add(lambda batch: batch.copy(destination, source, nbytes))

    def _finish(self) -> None:
        self.opened().queue.finish()

    def _stage(self, memory: BufferPart, host: HostBytes, is_upload: bool) -> None:
        queue = self.opened().queue
        with self._staging_lock:
            for start in range(0, host.size, STAGING_BYTES):
                part, staging = host[start : start + STAGING_BYTES], self._staging
                if is_upload:
                    queue.finish()
                    staging.view(part.size)[:] = part
                    queue.add(
                        functools.partial(Batch.copy, destination=memory, source=staging, nbytes=part.size, to=start)
                    )
                else:
                    queue.add(
                        functools.partial(Batch.copy, destination=staging, source=memory, nbytes=part.size, start=start)
                    )
                    queue.finish()
                    part[:] = staging.view(part.size)

    @functools.cached_property
    def _staging(self) -> BufferPart:
        return BufferPart(self.opened().allocator.for_the_host(STAGING_BYTES), 0, STAGING_BYTES)

    def load(self, source: str, target: Target) -> VulkanCode:
        return VulkanCode(compile_source(source, guards_loops=self.guard is not None), target)

    def load_binary(self, binary: bytes, target: Target) -> VulkanCode | None:
        kernels = unbundle(binary)
        needs_guard = self.guard and any(spirv.has_loops(kernel.spirv) for kernel in kernels.values())
        return None if needs_guard else VulkanCode(kernels, target)

    def kernel(self, code: VulkanCode, kernel: Kernel) -> BackendKernel:
        return VulkanKernel(
            self, kernel, code.kernels[kernel.name], capabilities_of(code.target).max_push_constant_bytes
        )
