"""The kinds of target and device, and what is safe to assume of each when there is no device to ask."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelgen._core.target import options, processors
from kernelgen._core.target.entry_points import added_backend, added_kinds
from kernelgen._core.target.instructions import BUILT_IN, MatrixInstruction
from kernelgen.errors import ArgumentError

KIB = 1024

# DLPack's codes. `sim` takes the one that is reserved for extensions, and `opengl` one that is unassigned.
DEVICE_TYPES = {"cuda": 2, "rocm": 10, "metal": 8, "opencl": 4, "vulkan": 7, "opengl": 11, "cpu": 1, "sim": 12}


@dataclass(frozen=True)
class TargetKind:
    """A family of targets that share a language and a kind of device."""

    name: str
    device_kind: str = field(repr=False)
    default_keys: tuple[str, ...] = field(repr=False)
    defaults: Mapping[str, Any] = field(repr=False, compare=False)
    # Those that its dialect can spell. A target's options say which of them it has.
    instructions: tuple[MatrixInstruction, ...] = field(default=BUILT_IN, repr=False, compare=False)

    def __str__(self) -> str:
        return self.name


_GPU: dict[str, Any] = {
    "max_num_threads": 256,
    "max_grid_size": (2**31 - 1,) * 3,
    "max_shared_memory_per_block": 32 * KIB,
    "max_local_memory_per_thread": 64 * KIB,
    "max_parameter_bytes": KIB,
    "thread_warp_size": 1,
    "vector_bytes": 16,
    "max_vector_lanes": 16,
    "supports_atomic_min_max": True,
    "supports_float_atomic_add": False,
    "supports_float64": True,
    "supports_vector_arithmetic": True,
    "supports_warp_shuffle": False,
}
_WARP_GPU = _GPU | {
    "max_num_threads": 1024,
    "max_block_size": (1024, 1024, 64),
    "max_grid_size": (2**31 - 1, 65535, 65535),
    "max_shared_memory_per_block": 48 * KIB,
    "max_local_memory_per_thread": 512 * KIB,
    "max_parameter_bytes": 4 * KIB,
    "thread_warp_size": 32,
    "supports_float_atomic_add": True,
}
_SIM = _WARP_GPU | {
    "supports_bfloat16_matrices": True,
    "supports_float16_matrices": True,
    "supports_int8_matrices": True,
    "supports_vector_arithmetic": False,
    "supports_warp_shuffle": True,
}
_CUDA = _SIM | {"arch": "sm_75"}
_ROCM = _WARP_GPU | {
    "mcpu": "gfx900",
    "max_block_size": (1024,) * 3,
    "max_shared_memory_per_block": 64 * KIB,
    "max_local_memory_per_thread": 64 * KIB,
    "thread_warp_size": 64,
    "supports_vector_arithmetic": False,
    "supports_warp_shuffle": True,
}
_SHADER = _GPU | {
    "max_grid_size": (65535,) * 3,
    "max_shared_memory_per_block": 16 * KIB,
    "max_parameter_bytes": 128,
    "max_vector_lanes": 4,
    "supports_float64": False,
}
# A device needs all of these to access 8- and 16-bit elements one by one.
NARROW_FEATURES = ("int8", "int16", "8bit_buffer", "16bit_buffer")
_GLSL = _SHADER | {
    "max_buffers": 16,
    "max_parameter_bytes": 16 * KIB,
    **dict.fromkeys((f"supports_{name}" for name in NARROW_FEATURES), False),
    "supports_c_library": False,
    "supports_half_conversions": False,
    "supports_int64": True,
    "supports_int64_atomics": False,
    "supports_pointers": False,
    "supports_strict_floats": False,
    "supports_vector_arithmetic": False,
}
_VULKAN = _GLSL | {"max_push_constants_size": 128}
_OPENGL = _GLSL | {"max_shared_memory_per_block": 32 * KIB, "supports_float64": True}
# An Apple GPU. One of a kernel's 31 buffers holds its scalars.
_METAL = _GPU | {
    "max_num_threads": 1024,
    "max_buffers": 30,
    "max_parameter_bytes": 4 * KIB,
    "max_vector_lanes": 4,
    "num-cores": 8,
    "registers_per_block": 2**15,
    "thread_warp_size": 32,
    "supports_c_library": False,
    "supports_float64": False,
    "supports_int64_atomics": False,
    "supports_vector_arithmetic": False,
    "supports_warp_shuffle": True,
}
_HOST = _GPU | {
    "max_num_threads": 2**31 - 1,
    "max_grid_size": (2**63 - 1,) * 3,
    "max_parameter_bytes": 64 * KIB,
    "supports_atomic_min_max": False,
    # Shared and local memory are both a thread's own, and should stay in its core's cache.
    "max_shared_memory_per_block": 256 * KIB,
    "max_local_memory_per_thread": 256 * KIB,
    "max_local_memory_per_block": 256 * KIB,
}

KINDS = {
    kind.name: kind
    for kind in (
        TargetKind("opencl", "opencl", ("opencl", "gpu"), _GPU),
        TargetKind("cuda", "cuda", ("cuda", "gpu"), _CUDA),
        TargetKind("c", "cpu", ("cpu",), _HOST),
        TargetKind("llvm", "cpu", ("cpu",), _HOST),
        TargetKind("sim", "sim", ("sim", "gpu"), _SIM),
        TargetKind("vulkan", "vulkan", ("vulkan", "gpu"), _VULKAN),
        TargetKind("opengl", "opengl", ("opengl", "gpu"), _OPENGL),
        TargetKind("rocm", "rocm", ("rocm", "gpu"), _ROCM),
        TargetKind("metal", "metal", ("metal", "gpu"), _METAL),
    )
}

# What `-device=` changes. The limits are meant to hold from Mali-T600, Mali-G71, Adreno 500 and Intel's Gen9 on.
# Some GPUs of these families have float64, but not all.
_SMALL_GPU = {"supports_float64": False, "registers_per_block": 2**14}
_BIFROST = {"num-cores": 2, "max_num_threads": 384, "max_block_size": (256,) * 3, "thread_warp_size": 4}
_ADRENO = {"num-cores": 2, "max_num_threads": 1024, "thread_warp_size": 64, "supports_int64_atomics": False}
_INTEL = {"num-cores": 3, "thread_warp_size": 16, "max_shared_memory_per_block": 64 * KIB}
FAMILIES: dict[str, dict[str, Any]] = {
    "mali": _SMALL_GPU | {"num-cores": 4},
    "bifrost": _SMALL_GPU | _BIFROST,
    "adreno": _SMALL_GPU | _ADRENO,
    "intel_graphics": _SMALL_GPU | _INTEL | {"supports_int64_atomics": False},
}

# The shared memory that a block may have once its kernel opts in, by compute capability. Others have 48 KiB.
_CUDA_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}


def implied_options(kind: TargetKind, stated: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that depend on the hardware that the stated options name."""
    implied = dict(FAMILIES.get(stated.get("device", ""), {}))
    if kind.device_kind == "cpu":
        width = stated.get("vector_bytes") or processors.vector_bytes(stated)
        implied |= {"vector_bytes": width, "max_vector_lanes": max(width // 4, 1)}
        implied |= {f"supports_{name}": True for name in processors.product_features(stated)}
        implied |= processors.host_caches() if processors.is_native(stated) and "device" not in stated else {}
    if kind.name == "opencl":
        implied |= {f"supports_{name}": True for name in processors.pocl_features(stated.get("device_name", ""))}
    if kind.name == "cuda":
        capability = int("".join(filter(str.isdigit, stated.get("arch", kind.defaults["arch"]))))
        implied["max_dynamic_shared_memory_per_block"] = _CUDA_SHARED_KIB.get(capability, 48) * KIB
        implied["supports_float16_matrices"] = capability >= 75
        implied["supports_bfloat16_matrices"] = implied["supports_async_copy"] = capability >= 80
        implied["supports_int8_matrices"], implied["supports_integer_dot_product"] = capability >= 80, capability >= 61
        implied["matrix_depth"] = 16 if capability >= 80 else 8
    if kind.name == "rocm":
        # From gfx10, HIP runs wavefronts of 32 lanes.
        implied["thread_warp_size"] = 32 if stated.get("mcpu", "").startswith("gfx1") else 64
    return implied


def kind_names() -> list[str]:
    return list(KINDS | added_kinds())


def device_kinds() -> list[str]:
    return [*DEVICE_TYPES, *(name for name in added_kinds() if name not in KINDS)]


def is_device_kind(name: str) -> bool:
    return name in DEVICE_TYPES or name in device_kinds()


def device_type(kind: str) -> int:
    """An added kind has a code beyond DLPack's, which is the same in every process."""
    return DEVICE_TYPES.get(kind) or 1000 + zlib.crc32(kind.encode()) // 4


def kind_named(name: object) -> TargetKind:
    if isinstance(name, str) and name in KINDS:
        return KINDS[name]
    if not isinstance(name, str) or name in DEVICE_TYPES or name not in added_kinds():
        raise ArgumentError(f"{name!r} is not a kind of target. The kinds are {', '.join(kind_names())}.")
    return _added_kind(name)


@functools.cache
def _added_kind(name: str) -> TargetKind:
    stated = options.check(getattr(added_backend(name), "target_options", {}))
    instructions = (*getattr(added_backend(name), "instructions", ()), *BUILT_IN)
    return TargetKind(name, name, (name, *stated.pop("keys", ("gpu",))), _GPU | stated, instructions)
