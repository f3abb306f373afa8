"""Buffers, and the pieces of them that arrays get."""

from __future__ import annotations

import collections
import struct
import weakref
from collections.abc import Sequence

import numpy as np

from kernelgen._runtime.devices.backend import HostBytes
from kernelgen.backends.vulkan.api import NULL, Handle, check, create, ffi, lib, on_release, pointer, vk
from kernelgen.errors import DeviceError

# No device asks for more, of any kind of descriptor.
ALIGNMENT = 256
_LOCAL, _CACHED = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_VISIBLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
# The properties to look for, best first. Reading uncached memory is so slow that a staged copy is quicker.
FOR_KERNELS = (_LOCAL | _VISIBLE | _CACHED, _LOCAL)
FOR_THE_HOST = (_VISIBLE | _CACHED, _VISIBLE)
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
# A driver may allow only 4,096 allocations, and takes its time over each, so small arrays share them.
_LARGEST_SHARED, _SLAB_BYTES, _SLAB_PIECES = 1 << 20, 8 << 20, 256
# A VkDescriptorBufferInfo.
_DESCRIPTOR = struct.Struct("QQQ")


class VulkanBuffer:
    """`bytes` is its contents, or None where the host cannot see them."""

    def __init__(self, device: Handle, types: Sequence[int], nbytes: int, choices: Sequence[int]) -> None:
        self.handle = create("Buffer", device, vk.VkBufferCreateInfo(size=nbytes, usage=_USAGE))
        on_release(self, lib.vkDestroyBuffer, device, self.handle)
        self.number = int(ffi.cast("uint64_t", self.handle))
        needs, memory = ffi.new("VkMemoryRequirements*"), ffi.new("VkDeviceMemory*")
        lib.vkGetBufferMemoryRequirements(device, self.handle, needs)
        allowed = [k for k in range(len(types)) if needs.memoryTypeBits >> k & 1]
        fitting = [(k, wanted) for wanted in choices for k in allowed if types[k] & wanted == wanted]
        if not fitting:
            raise DeviceError("It has no memory of a kind that buffers can use.")
        for index, wanted in fitting:  # noqa: B007
            description = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
            if (result := lib.vkAllocateMemory(device, pointer(description), NULL, memory)) == vk.VK_SUCCESS:
                break
        check(result)
        on_release(self, lib.vkFreeMemory, device, memory[0])
        check(lib.vkBindBufferMemory(device, self.handle, memory[0], 0))
        self.bytes: HostBytes | None = None
        if wanted & _VISIBLE:
            address = ffi.new("void**")
            check(lib.vkMapMemory(device, memory[0], 0, nbytes, 0, address))
            self.bytes = np.frombuffer(ffi.buffer(address[0], nbytes), np.uint8)


class BufferPart:
    __slots__ = ("__weakref__", "buffer", "descriptor", "offset")

    def __init__(self, buffer: VulkanBuffer, offset: int, nbytes: int) -> None:
        self.buffer, self.offset, self.descriptor = buffer, offset, _DESCRIPTOR.pack(buffer.number, offset, nbytes)

    def view(self, nbytes: int) -> HostBytes:
        """Of memory that the host can see."""
        assert self.buffer.bytes is not None
        return self.buffer.bytes[self.offset : self.offset + nbytes]


class Allocator:
    """It takes no lock, since a piece may be dropped at any moment."""

    def __init__(self, device: Handle, types: Sequence[int], choices: Sequence[int] = FOR_KERNELS) -> None:
        self._device, self._types, self._choices = device, types, choices
        self._free: dict[int, list[tuple[VulkanBuffer, int]]] = collections.defaultdict(list)

    def for_the_host(self, nbytes: int) -> VulkanBuffer:
        return VulkanBuffer(self._device, self._types, nbytes, FOR_THE_HOST)

    def for_kernels(self, nbytes: int) -> BufferPart:
        if nbytes > _LARGEST_SHARED:
            return BufferPart(VulkanBuffer(self._device, self._types, nbytes, self._choices), 0, nbytes)
        size = max(1 << (nbytes - 1).bit_length(), ALIGNMENT)
        free = self._free[size]
        try:
            place = free.pop()
        except IndexError:
            total = min(size * _SLAB_PIECES, _SLAB_BYTES)
            place = (slab := VulkanBuffer(self._device, self._types, total, self._choices)), 0
            free.extend([(slab, offset) for offset in range(total - size, 0, -size)])
        piece = BufferPart(*place, nbytes)
        weakref.finalize(piece, free.append, place).atexit = False
        return piece
