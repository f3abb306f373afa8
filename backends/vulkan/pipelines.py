"""A kernel's pipelines, and the commands that launch them."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kernelgen._core.ir.program import Kernel
from kernelgen._runtime.devices.backend import Extents
from kernelgen.backends.glsl.device import ShaderKernel
from kernelgen.backends.vulkan import spirv
from kernelgen.backends.vulkan.api import NULL, Handle, check, create, ffi, lib, on_release, pointer, vk
from kernelgen.backends.vulkan.compiler import Spirv
from kernelgen.backends.vulkan.memory import BufferPart
from kernelgen.backends.vulkan.queue import Batch

if TYPE_CHECKING:
    from kernelgen.backends.vulkan.device import VulkanDevice

_COMPUTE, _BIND_POINT = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_PIPELINE_BIND_POINT_COMPUTE
_STORAGE, _UNIFORM = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER


class Pipeline:
    def __init__(self, device: Handle, layout: Handle, code: bytes, constants: Extents) -> None:
        module = create("ShaderModule", device, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code))
        entries = [vk.VkSpecializationMapEntry(k, 4 * k, 4) for k in range(len(constants))]
        values = ffi.new("char[]", struct.pack(f"{len(constants)}i", *constants))
        given = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=4 * len(constants), pData=values)
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=_COMPUTE, module=module, pName="main", pSpecializationInfo=given
        )
        description, made = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout), ffi.new("VkPipeline*")
        try:
            check(lib.vkCreateComputePipelines(device, NULL, 1, pointer(description), NULL, made))
        finally:
            lib.vkDestroyShaderModule(device, module, NULL)
        self.handle = made[0]
        on_release(self, lib.vkDestroyPipeline, device, self.handle)


class VulkanKernel(ShaderKernel):
    def __init__(self, device: VulkanDevice, kernel: Kernel, compiled: Spirv, most_pushed: int) -> None:
        super().__init__(device, kernel, compiled.is_guarded)
        hardware, (self._device, _, self._queue) = device.hardware, device.opened()
        for feature in spirv.features_of(compiled.spirv):
            if not hardware.features[feature]:
                raise self._refusal(f"the feature {feature}", "lacks it")
        self._code = spirv.with_float_controls(compiled.spirv, hardware.float_controls)
        self._pushed_bytes = self._scalars.size if self._scalars.size <= most_pushed else 0
        self._uploaded_bytes = self._scalars.size - self._pushed_bytes
        self._check("bytes of push constants", self._pushed_bytes, self._limits.max_push_constant_bytes)

        # Runs of bindings: the first of each, its length and its type.
        count = self._array_count
        runs = [(0, count, _STORAGE), (count, int(self._uploaded_bytes > 0), _UNIFORM)]
        runs = [run for run in (*runs, (count + 1, int(self._flag is not None), _STORAGE)) if run[1]]
        self._lay_out([(binding, kind) for first, length, kind in runs for binding in range(first, first + length)])
        # Commands are recorded under the queue's lock, so every launch can use these same structures.
        self._buffers = ffi.new("VkDescriptorBufferInfo[]", count + 2)
        self._writes, self._set, position = ffi.new("VkWriteDescriptorSet[]", len(runs)), ffi.new("VkDescriptorSet*"), 0
        for number, (first, length, kind) in enumerate(runs):
            self._writes[number] = vk.VkWriteDescriptorSet(
                dstBinding=first, descriptorCount=length, descriptorType=kind, pBufferInfo=self._buffers + position
            )
            position += length
        self._wanted = vk.VkDescriptorSetAllocateInfo(descriptorSetCount=1, pSetLayouts=self._set_layouts)

    def _lay_out(self, bindings: Sequence[tuple[int, int]]) -> None:
        described = [vk.VkDescriptorSetLayoutBinding(binding, kind, 1, _COMPUTE) for binding, kind in bindings]
        layout = create("DescriptorSetLayout", self._device, vk.VkDescriptorSetLayoutCreateInfo(pBindings=described))
        on_release(self, lib.vkDestroyDescriptorSetLayout, self._device, layout)
        self._set_layouts = ffi.new("VkDescriptorSetLayout[1]", [layout])
        ranges = [vk.VkPushConstantRange(_COMPUTE, 0, self._pushed_bytes)] if self._pushed_bytes else []
        whole = vk.VkPipelineLayoutCreateInfo(
            setLayoutCount=1, pSetLayouts=self._set_layouts, pPushConstantRanges=ranges
        )
        self._layout = create("PipelineLayout", self._device, whole)
        on_release(self, lib.vkDestroyPipelineLayout, self._device, self._layout)

    def _specialise(self, sizes: Extents) -> Pipeline:
        return Pipeline(self._device, self._layout, self._code, sizes)

    def _dispatch(self, program: Pipeline, grid: Extents, arrays: Sequence[Any], scalars: bytes) -> None:
        command = functools.partial(self._record, program, grid, arrays, scalars)
        self._queue.add(command, len(arrays) + 1, self._uploaded_bytes)

    def _record(
        self, pipeline: Pipeline, grid: Extents, arrays: Sequence[BufferPart], scalars: bytes, batch: Batch
    ) -> None:
        descriptors, commands = [array.descriptor for array in arrays], batch.handle
        if self._uploaded_bytes:
            descriptors.append(batch.upload(scalars).descriptor)
        elif scalars:
            lib.vkCmdPushConstants(commands, self._layout, _COMPUTE, 0, len(scalars), scalars)
        if self._flag:
            descriptors.append(self._flag.memory.descriptor)
        joined = b"".join(descriptors)
        ffi.memmove(self._buffers, joined, len(joined))
        self._wanted.descriptorPool = batch.descriptors
        check(lib.vkAllocateDescriptorSets(self._device, pointer(self._wanted), self._set))
        for write in self._writes:
            write.dstSet = self._set[0]
        lib.vkUpdateDescriptorSets(self._device, len(self._writes), self._writes, 0, NULL)
        lib.vkCmdBindPipeline(commands, _BIND_POINT, pipeline.handle)
        lib.vkCmdBindDescriptorSets(commands, _BIND_POINT, self._layout, 0, 1, self._set, 0, NULL)
        lib.vkCmdDispatch(commands, *grid)
