"""What an OpenCL device can do, corrected for what its driver is known to get wrong."""

from __future__ import annotations

import re
from typing import Any

import pyopencl as cl

from kernelgen._runtime.backend import DeviceInfo
from kernelgen._target.processors import thread_stack_bytes
from kernelgen._target.target import Target

_MIB = 1 << 20


def pocl_version(device: cl.Device) -> tuple[int, int] | None:
    found = re.search(r"pocl (\d+)\.(\d+)", device.platform.version, re.IGNORECASE)
    return (int(found[1]), int(found[2])) if found else None


def is_old_pocl(device: cl.Device) -> bool:
    """True for the PoCL 3.0 on PyPI, which may report AVX-512, compile for AVX2, and crash on 16 lanes."""
    version = pocl_version(device)
    return version is not None and version < (3, 1)


def preference(device: cl.Device) -> tuple[bool, ...]:
    """Sorts the best device first."""
    return not device.type & cl.device_type.GPU, bool(device.type & cl.device_type.CPU), is_old_pocl(device)


def describe(device: cl.Device) -> DeviceInfo:
    name, extensions = device.name.strip(), device.extensions.split()
    options: dict[str, Any] = {
        "kind": "opencl",
        "device_name": name,
        "num-cores": device.max_compute_units,
        "max_num_threads": device.max_work_group_size,
        "max_block_size": device.max_work_item_sizes[:3],
        "max_shared_memory_per_block": device.local_mem_size,
        "max_parameter_bytes": device.max_parameter_size,
        "supports_float64": "cl_khr_fp64" in extensions,
    }
    if "cl_nv_device_attribute_query" in extensions:
        options["thread_warp_size"] = device.warp_size_nv
    if device.type & cl.device_type.CPU:
        lanes = 8 if is_old_pocl(device) else 16
        # The other half is left for spills and for the driver.
        stack = min(thread_stack_bytes() // 2, 4 * _MIB)
        options |= {
            "keys": ["opencl_cpu"],
            "max_vector_lanes": lanes,
            "vector_bytes": 4 * min(max(device.native_vector_width_float, 4), lanes),
            "max_local_memory_per_thread": stack,
            "max_local_memory_per_block": stack,
        }
    # The specification fixes this form: "OpenCL <major.minor> <anything>".
    return DeviceInfo(name, device.version.split()[1], device.max_compute_units, Target(options))
