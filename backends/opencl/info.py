"""What an OpenCL device can do, corrected for what its driver is known to get wrong."""

from __future__ import annotations

import re
from typing import Any

import pyopencl as cl

from kernelgen._core.target.processors import host_caches
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._runtime.devices.backend import DeviceInfo
from kernelgen.backends.opencl.stacks import ROOMY_BYTES

# By the names of their GPUs.
_FAMILIES = {"mali": "Mali-T", "bifrost": "Mali-G|Immortalis", "adreno": "Adreno", "intel_graphics": "Intel"}
# No query gives a discrete GPU's last cache: drivers report the first. Few are larger than this.
_DISCRETE_CACHE_BYTES = 64 << 20


def pocl_version(device: cl.Device) -> tuple[int, int] | None:
    found = re.search(r"pocl (\d+)\.(\d+)", device.platform.version, re.IGNORECASE)
    return (int(found[1]), int(found[2])) if found else None


def miscompiles_barriers(device: cl.Device) -> bool:
    """PoCL turns a group's threads into loops, and for some kernels aborts or skips work."""
    return pocl_version(device) is not None and bool(device.type & cl.device_type.CPU)


def is_old_pocl(device: cl.Device) -> bool:
    """True for the PoCL 3.0 on PyPI, which may report AVX-512, compile for AVX2, and crash on 16 lanes."""
    version = pocl_version(device)
    return version is not None and version < (3, 1)


def preference(device: cl.Device) -> tuple[bool, ...]:
    """Sorts the best device first."""
    return not device.type & cl.device_type.GPU, bool(device.type & cl.device_type.CPU), is_old_pocl(device)


def describe(device: cl.Device, stack_bytes: int = ROOMY_BYTES) -> DeviceInfo:
    """`stack_bytes` is of the threads that run kernels, on a processor."""
    name, extensions = device.name.strip(), device.extensions.split()
    is_embedded = _optional(device, "profile", "") == "EMBEDDED_PROFILE"
    has_subnormals = bool(_optional(device, "single_fp_config", -1) & cl.device_fp_config.DENORM)
    options: dict[str, Any] = {
        "kind": "opencl",
        "device_name": name,
        "num-cores": device.max_compute_units,
        "max_num_threads": device.max_work_group_size,
        "max_block_size": device.max_work_item_sizes[:3],
        "max_shared_memory_per_block": device.local_mem_size,
        "max_parameter_bytes": device.max_parameter_size,
        "supports_float64": "cl_khr_fp64" in extensions,
        "supports_int64": not is_embedded or "cles_khr_int64" in extensions,
        "supports_int64_atomics": "cl_khr_int64_base_atomics" in extensions,
        "supports_int64_extended_atomics": "cl_khr_int64_extended_atomics" in extensions,
        "supports_subnormals": has_subnormals,
        # The embedded profile lets them flush subnormal halves too, which are far from small.
        "supports_half_conversions": has_subnormals or not is_embedded,
        "supports_barriers": not miscompiles_barriers(device),
    }
    if "cl_nv_device_attribute_query" in extensions:
        options["thread_warp_size"] = device.warp_size_nv
    # It takes one word at a time, which would break up a processor's vectors.
    if "cl_khr_integer_dot_product" in extensions and not device.type & cl.device_type.CPU:
        options["supports_integer_dot_product"] = True
    cache_bytes = 0
    if device.type & cl.device_type.CPU:
        lanes = 8 if is_old_pocl(device) else 16
        # The other half is left for spills and for the driver.
        stack = min(stack_bytes, ROOMY_BYTES) // 2
        options |= {
            "keys": ["opencl_cpu"],
            "max_vector_lanes": lanes,
            "vector_bytes": 4 * min(max(device.native_vector_width_float, 4), lanes),
            "max_local_memory_per_thread": stack,
            "max_local_memory_per_block": stack,
            # OpenCL reports only the last cache, but such a device is the host's own processor.
            **host_caches(),
        }
    elif device.type & cl.device_type.GPU:
        options |= _of_family(name, options)
        least = 0 if _optional(device, "host_unified_memory", False) else _DISCRETE_CACHE_BYTES
        cache_bytes = max(_optional(device, "global_mem_cache_size", 0), least)
        cache_bytes = min(cache_bytes, _optional(device, "max_mem_alloc_size", 0) // 4)
    # The specification fixes this form: "OpenCL <major.minor> <anything>".
    return DeviceInfo(name, device.version.split()[1], device.max_compute_units, Target(options), cache_bytes)


def _of_family(name: str, reported: dict[str, Any]) -> dict[str, Any]:
    """Such GPUs report the groups of a kernel that needs few registers."""
    if not (family := next((key for key, pattern in _FAMILIES.items() if re.search(pattern, name)), None)):
        return {}
    known = capabilities_of(Target({"kind": "opencl", "device": family}))
    return {
        "device": family,
        "max_num_threads": min(reported["max_num_threads"], known.max_threads_per_block),
        "max_block_size": list(map(min, reported["max_block_size"], known.max_block)),
    }


def _optional(device: cl.Device, query: str, default: Any) -> Any:
    try:
        return getattr(device, query, default)
    except cl.Error:
        return default
