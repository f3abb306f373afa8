"""What `-mtriple`, `-mcpu` and `-mattr` say about a processor, and what this machine's has."""

from __future__ import annotations

import contextlib
import functools
import importlib
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_MACHINE_SPELLINGS = {"amd64": "x86_64", "arm64": "aarch64", "i386": "i686", "i586": "i686", "x86": "i686"}
# The x86 processors whose vector registers have 64 bytes, and then those with 32, as LLVM and gcc name them.
_WITH_AVX512 = re.compile(
    r"skx|skylake-avx512|kn[lm]|(cascade|cannon|cooper|tiger|rocket)lake|icelake.*|.*rapids.*|znver[4-9]|x86-64-v4"
)
_WITH_AVX = re.compile(
    r"core(i7)?-avx.*|.*bridge|haswell|broadwell|.*lake.*|.*forest|grandridge|znver\d|bdver\d|btver2|x86-64-v3"
)
_WITH_F16C = re.compile(r"core-avx2|haswell|broadwell|skx|.*lake.*|.*rapids.*|.*forest|znver\d|x86-64-v[34]")
# The extensions that multiply narrow types, by machine: Linux's name, the compilers', and the processors that have it.
_AVX512_VNNI = r"(cascade|cooper|tiger|rocket)lake|icelake.*|.*rapids.*|znver[4-9]"
_AVX_VNNI = r"(alder|raptor|meteor|arrow|lunar|panther)lake.*|.*rapids.*|.*forest|grandridge|znver[5-9]"
_ARMV9 = r"neoverse-(v\d|n[2-9])|cortex-(a[57][12]\d|x[2-9])|apple-m[2-9]"
_PRODUCT_FEATURES = {
    "x86_64": {
        "avx2": ("avx2", "avx2", _WITH_F16C.pattern),
        "avx_vnni": ("avx_vnni", "avxvnni", _AVX_VNNI),
        "avx512_vnni": ("avx512_vnni", "avx512vnni", _AVX512_VNNI),
        "avx512_bf16": ("avx512_bf16", "avx512bf16", r"cooperlake|.*rapids.*|znver[4-9]"),
    },
    "aarch64": {
        "dotprod": ("asimddp", "dotprod", rf"{_ARMV9}|neoverse-.*|cortex-(a55|a7[5-8].*|x1.*)|apple-m1"),
        "bf16": ("bf16", "bf16", _ARMV9),
    },
}
# NumPy asks the processor itself for these, on every system.
_NUMPY_FEATURES = {"fma": "FMA3", "sse4_1": "SSE41", "sse4_2": "SSE42"} | {
    name: name.upper() for name in ("avx", "avx2", "f16c", "avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl")
}


def host_machine() -> str:
    return _machine_named(platform.machine())


def machine_of(options: Mapping[str, Any]) -> str:
    """The instruction set that a target's options name, such as `aarch64`; by default this machine's."""
    return _machine_named(options["mtriple"]) if options.get("mtriple") else host_machine()


def is_native(options: Mapping[str, Any]) -> bool:
    """Whether the options leave the processor to be this machine's."""
    is_unsaid = not any(map(options.get, ("mcpu", "mattr", "mtriple")))
    return is_unsaid or (options.get("mcpu") == "native" and machine_of(options) == host_machine())


def vector_bytes(options: Mapping[str, Any]) -> int:
    """The width of the processor's vector registers."""
    if machine_of(options) not in ("x86_64", "i686"):
        return 16
    if is_native(options):
        width = 64 if "avx512f" in host_features() else 32 if "avx" in host_features() else 16
    else:
        name = options.get("mcpu", "")
        width = 64 if _WITH_AVX512.fullmatch(name) else 32 if _WITH_AVX.fullmatch(name) else 16
    for attribute in options.get("mattr", ()):
        name = attribute.lstrip("+-")
        if attribute.startswith("-"):
            width = min(width, {"avx": 16, "avx2": 32, "avx512f": 32}.get(name, width))
        elif name.startswith("avx") or name in ("fma", "f16c"):
            width = max(width, 64 if name.startswith("avx512") else 32)
    return width


def has_half_conversions(options: Mapping[str, Any]) -> bool:
    """Whether the processor is sure to convert between float16 and float32."""
    machine, attributes = machine_of(options), options.get("mattr", ())
    if machine not in ("x86_64", "aarch64") or any(attribute.startswith("-") for attribute in attributes):
        return False
    if machine == "aarch64" or "f16c" in (attribute.lstrip("+") for attribute in attributes):
        return True
    name = options.get("mcpu", "")
    return "f16c" in host_features() if is_native(options) else bool(_WITH_F16C.fullmatch(name))


def product_features(options: Mapping[str, Any]) -> list[str]:
    """The processor's extensions that multiply narrow types. A template tests for each again, as it is compiled."""
    attributes, found = options.get("mattr", ()), []
    for feature, (listed, attribute, names) in _PRODUCT_FEATURES.get(machine_of(options), {}).items():
        is_built_in = listed in host_features() if is_native(options) else re.fullmatch(names, options.get("mcpu", ""))
        is_named = attribute in (each.lstrip("+") for each in attributes)
        is_removed = not {f"-{attribute}", "-avx", "-avx2", "-neon"}.isdisjoint(attributes)
        if (is_built_in or is_named) and not is_removed and not ("512" in feature and "-avx512f" in attributes):
            found.append(feature)
    return found


def pocl_features(device_name: str) -> list[str]:
    """PoCL names a device after the processor that it compiles for, as in `pthread-skylake-avx512-AMD EPYC`."""
    return [
        feature
        for feature, (_, _, names) in _PRODUCT_FEATURES.get(host_machine(), {}).items()
        if re.match(rf"(pthread|basic|cpu)-({names})", device_name.partition(" ")[0].rpartition("-")[0])
    ]


@functools.cache
def host_features() -> frozenset[str]:
    """This processor's extensions, as Linux names them. Other systems are asked about fewer: see `can_detect`."""
    return _listed_features() or frozenset(name for name, key in _NUMPY_FEATURES.items() if _numpy_finds(key))


@functools.cache
def host_caches(processor: Path = Path("/sys/devices/system/cpu/cpu0")) -> Mapping[str, int]:
    """The sizes of this processor's data caches, as a target's options. Only Linux is asked, and it may not know.

    Where several cores share a first or second cache, each has its part.
    """

    def count(mask: Path) -> int:
        return int(mask.read_text().replace(",", ""), 16).bit_count()

    sizes = {}
    for cache in processor.glob("cache/index*"):
        with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            cores = count(cache / "shared_cpu_map") // count(processor / "topology/thread_siblings")
            nbytes = int(size.removesuffix("K")) * 1024 // (1 if level == "3" else max(cores, 1))
            if level in ("1", "2", "3") and kind != "Instruction" and nbytes:
                sizes[f"l{level}_cache_size_bytes"] = nbytes
    return dict(sorted(sizes.items()))


def can_detect(feature: str) -> bool:
    """Whether `host_features` would have it, if the processor did."""
    return bool(_listed_features()) or feature in _NUMPY_FEATURES


@functools.cache
def _listed_features() -> frozenset[str]:
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
            listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return frozenset()
    return frozenset(listed.partition(":")[2].split())


def _numpy_finds(key: str) -> bool:
    return bool(importlib.import_module("numpy._core._multiarray_umath").__cpu_features__.get(key))


def _machine_named(text: str) -> str:
    name = text.partition("-")[0].lower()
    return "arm" if name.startswith(("armv", "thumb")) else _MACHINE_SPELLINGS.get(name, name)
