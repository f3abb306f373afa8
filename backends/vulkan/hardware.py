"""Finds Vulkan's physical devices, reads what each can do, and turns that on."""

from __future__ import annotations

import itertools
import os
from typing import Any

from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.backend import DeviceInfo
from kernelgen.backends.glsl.mesa import driver_options, is_mesa_software
from kernelgen.backends.vulkan.api import NULL, Handle, check, create, enumerate_all, ffi, lib, pointer, vk
from kernelgen.backends.vulkan.spirv import FLOAT_CONTROLS
from kernelgen.errors import DeviceError

MAX_BUFFERS, MAX_SCALAR_BYTES = 1024, 65536
_VERSION = vk.VK_MAKE_VERSION(1, 1, 0)
# Discrete, integrated, virtual, other, and processors.
_BEST_TYPES_FIRST = (2, 1, 3, 0, 4)
# By target option: the extension that it needs, if any, and the structure and the fields that tell of it.
_FEATURES = {
    "float64": (None, "Features", "shaderFloat64"),
    "int64": (None, "Features", "shaderInt64"),
    "int16": (None, "Features", "shaderInt16"),
    "int8": ("VK_KHR_shader_float16_int8", "ShaderFloat16Int8Features", "shaderInt8"),
    "8bit_buffer": ("VK_KHR_8bit_storage", "8BitStorageFeatures", "storageBuffer8BitAccess"),
    "16bit_buffer": (None, "16BitStorageFeatures", "storageBuffer16BitAccess"),
    "int64_atomics": (
        "VK_KHR_shader_atomic_int64",
        "ShaderAtomicInt64Features",
        "shaderBufferInt64Atomics shaderSharedInt64Atomics",
    ),
}
_FLOAT_CONTROLS, _PORTABILITY = "VK_KHR_shader_float_controls", "VK_KHR_portability_subset"


def find_hardware() -> list[Hardware]:
    """Those that have Vulkan 1.1 and can compute, best first."""
    # Without this the loader hides devices, such as MoltenVK's, that lack some of the graphics features.
    wanted = _extensions(lib.vkEnumerateInstanceExtensionProperties) & {"VK_KHR_portability_enumeration"}
    application = vk.VkApplicationInfo(pEngineName="kernelgen", apiVersion=_VERSION)
    description = vk.VkInstanceCreateInfo(
        flags=int(bool(wanted)), pApplicationInfo=application, ppEnabledExtensionNames=list(wanted)
    )
    instance = ffi.new("VkInstance*")
    check(lib.vkCreateInstance(pointer(description), NULL, instance))
    usable = []
    for handle in enumerate_all(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance[0]):
        basics = ffi.new("VkPhysicalDeviceProperties*")
        lib.vkGetPhysicalDeviceProperties(handle, basics)
        families = enumerate_all(lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", handle)
        computing = [k for k, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        if computing and basics.apiVersion >= _VERSION:
            usable.append(Hardware(handle, computing[0]))
    if not usable:
        raise DeviceError("No device has Vulkan 1.1 and a queue that computes.")
    return sorted(usable, key=lambda hardware: hardware.rank)


def _extensions(function: Any, *args: object) -> set[str]:
    found = enumerate_all(function, "VkExtensionProperties", *args, NULL)
    return {ffi.string(extension.extensionName).decode() for extension in found}


def _chained(first: Any, structures: list[Any]) -> Any:
    for earlier, later in itertools.pairwise([first, *structures]):
        earlier.pNext = pointer(later)
    return pointer(first)


class Hardware:
    def __init__(self, handle: Handle, family: int) -> None:
        self.handle, self.family = handle, family
        self._extensions = _extensions(lib.vkEnumerateDeviceExtensionProperties, handle)
        root, structures = self._feature_structures()
        lib.vkGetPhysicalDeviceFeatures2(handle, pointer(root))
        self.features = {
            name: kind in structures and all(getattr(structures[kind], field) for field in fields.split())
            for name, (_, kind, fields) in _FEATURES.items()
        }

        whole, subgroups = vk.VkPhysicalDeviceProperties2(), vk.VkPhysicalDeviceSubgroupProperties()
        floats, allocations = vk.VkPhysicalDeviceFloatControlsProperties(), vk.VkPhysicalDeviceMaintenance3Properties()
        parts = [subgroups, allocations, *[floats] * (_FLOAT_CONTROLS in self._extensions)]
        lib.vkGetPhysicalDeviceProperties2(handle, _chained(whole, parts))
        properties = whole.properties
        self.rank = _BEST_TYPES_FIRST.index(properties.deviceType)
        self.largest_buffer = min(properties.limits.maxStorageBufferRange, allocations.maxMemoryAllocationSize) & -4
        self.float_controls = _float_controls(floats)
        self.info = self._describe(properties, subgroups.subgroupSize)

        memory = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(handle, memory)
        self.memory_types: list[int] = [memory.memoryTypes[k].propertyFlags for k in range(memory.memoryTypeCount)]

    def open(self) -> Handle:
        """A logical device, with every feature that a kernel could use."""
        root, structures = self._feature_structures()
        extensions = self._extensions & {_FLOAT_CONTROLS, _PORTABILITY}
        for name, (extension, kind, fields) in _FEATURES.items():
            extensions |= self._extensions & {extension}
            for field in fields.split() if self.features[name] else ():
                setattr(structures[kind], field, True)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, pQueuePriorities=[1.0])
        description = vk.VkDeviceCreateInfo(
            pNext=root, pQueueCreateInfos=[queue], ppEnabledExtensionNames=sorted(extensions)
        )
        return create("Device", self.handle, description)

    def _feature_structures(self) -> tuple[Any, dict[str, Any]]:
        """The root of a chain of those that this device knows, and each by its name."""
        root = vk.VkPhysicalDeviceFeatures2()
        structures = {
            kind: getattr(vk, f"VkPhysicalDevice{kind}")()
            for extension, kind, _ in _FEATURES.values()
            if kind != "Features" and (extension is None or extension in self._extensions)
        }
        _chained(root, list(structures.values()))
        return root, structures | {"Features": root.features}

    def _describe(self, properties: Any, subgroup_size: int) -> DeviceInfo:
        name, limits = ffi.string(properties.deviceName).decode(errors="replace"), properties.limits
        buffers = min(
            limits.maxPerStageDescriptorStorageBuffers,
            limits.maxDescriptorSetStorageBuffers,
            limits.maxPerStageResources - 1,
            MAX_BUFFERS,
        )
        options = {
            "kind": "vulkan",
            "device_name": name,
            "max_num_threads": limits.maxComputeWorkGroupInvocations,
            "max_block_size": list(limits.maxComputeWorkGroupSize),
            "max_grid_size": [min(count, 2**31 - 1) for count in limits.maxComputeWorkGroupCount],
            "max_shared_memory_per_block": limits.maxComputeSharedMemorySize,
            "max_buffers": buffers - is_mesa_software(name),
            "max_parameter_bytes": min(limits.maxUniformBufferRange, MAX_SCALAR_BYTES),
            "max_push_constants_size": limits.maxPushConstantsSize,
            "thread_warp_size": max(subgroup_size, 1),
            **driver_options(name),
            **{f"supports_{feature}": is_present for feature, is_present in self.features.items()},
        }
        # Vulkan does not say how many cores a GPU has.
        if properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU:
            options["num-cores"] = os.cpu_count() or 1
        version = f"{vk.VK_VERSION_MAJOR(properties.apiVersion)}.{vk.VK_VERSION_MINOR(properties.apiVersion)}"
        return DeviceInfo(name, version, options.get("num-cores", 0), Target(options))


def _float_controls(floats: Any) -> list[tuple[str, int]]:
    present = [
        (name, width) for name in FLOAT_CONTROLS for width in (32, 64) if getattr(floats, f"shader{name}Float{width}")
    ]
    # Such a device may tie the mode for subnormals in one width to that in the others.
    if floats.denormBehaviorIndependence != vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL:
        is_tied = floats.denormBehaviorIndependence == vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE
        return [(name, width) for name, width in present if name != "DenormPreserve" or (width == 32 and not is_tied)]
    return present
