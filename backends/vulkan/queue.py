"""One ordered queue, which all threads share.

A submission costs as much as several launches, so commands wait in a list and go in batches. A barrier follows each
command, which makes what it wrote visible to later kernels, to copies and to the host.
"""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable

import numpy as np

from kernelgen._core import locks
from kernelgen.backends.vulkan.api import NULL, Handle, check, create, ffi, lib, pointer, vk
from kernelgen.backends.vulkan.hardware import MAX_BUFFERS, MAX_SCALAR_BYTES
from kernelgen.backends.vulkan.memory import ALIGNMENT, Allocator, BufferPart

# What one batch holds. Any single command fits.
_COMMANDS, _DESCRIPTORS, _UPLOAD_BYTES = 128, 2 * MAX_BUFFERS, 4 * MAX_SCALAR_BYTES
_MOST_BATCHES = 8
# A command that comes this long after the last submission goes at once.
_BATCH_SECONDS = 1e-3
# Between waits, Python can act on Ctrl-C.
_WAIT_NANOSECONDS = 100_000_000

_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_LATER_STAGES = _STAGES | vk.VK_PIPELINE_STAGE_HOST_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_HOST_READ_BIT
_BARRIER = vk.VkMemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES | vk.VK_ACCESS_HOST_WRITE_BIT)
_BEGIN = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)


class Batch:
    """A command buffer, and what its commands need for as long as they run."""

    def __init__(self, device: Handle, family: int, allocator: Allocator) -> None:
        self._device, self._uploads, self._uploaded = device, allocator.for_the_host(_UPLOAD_BYTES), 0
        self._pool = create("CommandPool", device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=family))
        self._handles = ffi.new("VkCommandBuffer[1]")
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        check(lib.vkAllocateCommandBuffers(device, pointer(wanted), self._handles))
        self.handle = self._handles[0]
        sizes = [
            vk.VkDescriptorPoolSize(vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, _DESCRIPTORS),
            vk.VkDescriptorPoolSize(vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, _COMMANDS),
        ]
        description = vk.VkDescriptorPoolCreateInfo(maxSets=_COMMANDS, pPoolSizes=sizes)
        self.descriptors = create("DescriptorPool", device, description)
        self.fence = ffi.new("VkFence[1]", [create("Fence", device, vk.VkFenceCreateInfo())])
        self.submission = vk.VkSubmitInfo(commandBufferCount=1, pCommandBuffers=self._handles)
        # Holding these keeps their memory and pipelines alive.
        self.commands: list[Command] = []

    def record(self, commands: list[Command]) -> None:
        """Starts afresh, so an attempt that was interrupted leaves nothing behind."""
        device, handle, barrier = self._device, self.handle, pointer(_BARRIER)
        self.commands, self._uploaded = commands, 0
        check(lib.vkResetFences(device, 1, self.fence))
        check(lib.vkResetCommandPool(device, self._pool, 0))
        check(lib.vkResetDescriptorPool(device, self.descriptors, 0))
        check(lib.vkBeginCommandBuffer(handle, pointer(_BEGIN)))
        for command in commands:
            command(self)
            lib.vkCmdPipelineBarrier(handle, _STAGES, _LATER_STAGES, 0, 1, barrier, 0, NULL, 0, NULL)
        check(lib.vkEndCommandBuffer(handle))

    def upload(self, data: bytes) -> BufferPart:
        # The size of a uniform block is a multiple of 16.
        piece = BufferPart(self._uploads, self._uploaded, len(data) + -len(data) % 16)
        piece.view(len(data))[:] = np.frombuffer(data, np.uint8)
        self._uploaded += len(data) + -len(data) % ALIGNMENT
        return piece

    def copy(self, destination: BufferPart, source: BufferPart, nbytes: int, to: int = 0, start: int = 0) -> None:
        region = ffi.new("VkBufferCopy*", (source.offset + start, destination.offset + to, nbytes))
        lib.vkCmdCopyBuffer(self.handle, source.buffer.handle, destination.buffer.handle, 1, region)


Command = Callable[[Batch], None]


class Queue:
    def __init__(self, device: Handle, family: int, allocator: Allocator) -> None:
        self._device, self._family, self._allocator = device, family, allocator
        lib.vkGetDeviceQueue(device, family, 0, found := ffi.new("VkQueue*"))
        self._handle, self._lock = found[0], locks.lock()
        self._waiting: list[Command] = []
        self._descriptors = self._upload_bytes = 0
        self._running: list[Batch] = []
        self._idle: list[Batch] = []
        self._submitted_at = 0.0
        atexit.register(self._wait_at_exit, os.getpid())

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def add(self, command: Command, descriptors: int = 0, upload_bytes: int = 0) -> None:
        upload_bytes += -upload_bytes % ALIGNMENT
        with self._lock:
            is_full = len(self._waiting) == _COMMANDS or self._descriptors + descriptors > _DESCRIPTORS
            if is_full or self._upload_bytes + upload_bytes > _UPLOAD_BYTES:
                self._submit()
            self._descriptors += descriptors
            self._upload_bytes += upload_bytes
            self._waiting.append(command)
            if not self._running or time.perf_counter() - self._submitted_at > _BATCH_SECONDS:
                self._submit()

    def finish(self) -> None:
        with self._lock:
            if self._waiting:
                self._submit()
            self._retire(most_running=0)

    def _submit(self) -> None:
        self._retire(most_running=_MOST_BATCHES - 1)
        if not self._idle:
            self._idle.append(Batch(self._device, self._family, self._allocator))
        batch = self._idle[-1]
        batch.record(self._waiting)
        submission, fence, result = pointer(batch.submission), batch.fence[0], vk.VK_SUCCESS
        try:
            result = lib.vkQueueSubmit(self._handle, 1, submission, fence)
        finally:
            # Ctrl-C strikes only at calls, and there is none here, so no command runs twice.
            if result == vk.VK_SUCCESS:
                self._running, self._idle = [*self._running, batch], self._idle[:-1]
                self._waiting, self._descriptors, self._upload_bytes = [], 0, 0
        check(result)
        self._submitted_at = time.perf_counter()

    def _retire(self, most_running: int) -> None:
        """Takes back the batches that have finished, and waits until no more than so many are left."""
        while self._running:
            batch, must_wait = self._running[0], len(self._running) > most_running
            check(result := lib.vkWaitForFences(self._device, 1, batch.fence, True, _WAIT_NANOSECONDS * must_wait))
            if result == vk.VK_SUCCESS:
                self._running, self._idle, batch.commands = self._running[1:], [*self._idle, batch], []
            elif not must_wait:
                break

    def _wait_at_exit(self, pid: int) -> None:
        """A driver that is unloaded under its running threads may crash."""
        if os.getpid() == pid:
            with self._lock:
                lib.vkQueueWaitIdle(self._handle)
