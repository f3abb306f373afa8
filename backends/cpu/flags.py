"""Turns `-mcpu` and `-mattr`, as LLVM spells them, into options that gcc and clang both take."""

from __future__ import annotations

import re

from kernelgen._core.target.processors import is_native, machine_of
from kernelgen._core.target.target import Target

_X86_PROCESSORS = {"generic": "x86-64", "skx": "skylake-avx512", "penryn": "core2"}
_AARCH64_EXTENSIONS = {"neon": "simd", "fullfp16": "fp16", "fp-armv8": "fp", "rdm": "rdma", "mte": "memtag"}
_ARM_UNITS = {"neon": "neon", "vfp4": "vfpv4"}

# Whether each attribute is on, by name.
Attributes = dict[str, bool]


def processor_flags(target: Target) -> list[str]:
    machine = machine_of(target.attrs)
    name = "native" if is_native(target.attrs) else target.mcpu
    attributes = {attribute.lstrip("+-"): not attribute.startswith("-") for attribute in target.mattr}
    spell = {"x86_64": _x86, "i686": _x86, "aarch64": _aarch64, "arm": _arm}.get(machine, _other)
    # The x87 unit keeps more bits than a float has, unless it is told not to.
    rounding = ["-fexcess-precision=standard"] if machine == "i686" else []
    return spell(name, attributes) + rounding + convention_flags(target)


def convention_flags(target: Target) -> list[str]:
    """The options that all the code in a library must share."""
    return [f"-{option}={target.attrs[option]}" for option in ("mabi", "mfloat-abi") if option in target.attrs]


def _x86(name: str, attributes: Attributes) -> list[str]:
    return _option("march", _X86_PROCESSORS.get(name, name)) + _switches(attributes)


def _aarch64(name: str, attributes: Attributes) -> list[str]:
    versions = {key: found[1] for key in attributes if (found := re.fullmatch(r"v(\d(\.\d+)?)a", key))}
    chosen = [version for key, version in versions.items() if attributes[key]]
    extensions = "".join(
        f"+{'' if is_on else 'no'}{_AARCH64_EXTENSIONS.get(key, key)}"
        for key, is_on in attributes.items()
        if key not in versions
    )
    if name and not chosen:
        return [f"-mcpu={name}{extensions}"]
    return [f"-march=armv{max(chosen, key=float, default='8')}-a{extensions}", *_option("mtune", name)]


def _arm(name: str, attributes: Attributes) -> list[str]:
    units = [unit for key, unit in _ARM_UNITS.items() if attributes.pop(key, False)]
    return _other(name, attributes) + _option("mfpu", "-".join(units))


def _other(name: str, attributes: Attributes) -> list[str]:
    return _option("mcpu", name) + _switches(attributes)


def _option(name: str, value: str) -> list[str]:
    return [f"-{name}={value}"] if value else []


def _switches(attributes: Attributes) -> list[str]:
    return [f"-m{'' if is_on else 'no-'}{name}" for name, is_on in attributes.items()]
