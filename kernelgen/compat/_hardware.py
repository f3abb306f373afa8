"""Old spellings of targets, devices and arrays."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import kernelgen as kg
from kernelgen._core.target.kinds import DEVICE_TYPES, KINDS
from kernelgen.compat._adapt import instance_of, old_class, with_old_keywords
from kernelgen.errors import ArgumentError
from kernelgen.runtime import NDArray
from kernelgen.target import Target

_OLD_KINDS = {"gpu": "cuda", "nvptx": "cuda", "cl": "opencl", "mtl": "metal", "stackvm": "llvm"}
# They permit what kernelgen never does, or choose among runtimes that it does not need.
_IGNORED_OPTIONS = re.compile(r" --?(fast-math[\w-]*|system-lib|link-params|runtime)(=\S*)?(?!\S)")
_ABSENT_KINDS = ("vpi", "ext_dev", "hexagon", "webgpu", "sdaccel", "aocl", "aocl_sw_emu")

STR2MASK = DEVICE_TYPES | {
    name: DEVICE_TYPES[KINDS[_OLD_KINDS.get(name, name)].device_kind] for name in KINDS | _OLD_KINDS
}
MASK2STR = {code: kind for kind, code in DEVICE_TYPES.items()}


class AbsentDevice:
    """Hardware that old programs ask about, and that is never present."""

    exist = False

    def __init__(self, dev_id: int = 0) -> None:
        self.device_id = dev_id


def todays(spelling: Any) -> Any:
    """A target or a device, with today's names for its kind and its options."""
    if isinstance(spelling, Mapping):
        return {key: todays(value) if key in ("kind", "host") else value for key, value in spelling.items()}
    if not isinstance(spelling, str):
        return spelling
    kind, space, options = spelling.partition(" ")
    kind = "cuda" if kind.startswith("nvidia/") else _OLD_KINDS.get(kind, kind)
    return kind + re.sub(r" --?target=", " -mtriple=", _IGNORED_OPTIONS.sub("", space + options))


def _target(target: Any, host: Any = None) -> Target:
    return Target(todays(target), todays(host))


OldTarget = old_class(
    "Target",
    _target,
    instance_of(Target),
    **{name: getattr(Target, name) for name in ("current", "from_device", "list_kinds")},
)


def vta(model: str = "unknown", options: object = None) -> Target:
    """A target whose device is never present."""
    return Target("c -device=vta")


def device(dev_type: Any, dev_id: int = 0) -> Any:
    if dev_type in _ABSENT_KINDS or (isinstance(dev_type, Target) and "vta" in dev_type.keys):
        return AbsentDevice(dev_id)
    return kg.device(todays(dev_type), dev_id)


def enabled(target: Any) -> bool:
    return kg.runtime.enabled(todays(target))


def array(arr: Any, device: Any = None, ctx: Any = None) -> NDArray:
    return kg.nd.array(arr, todays(device or ctx))


def empty(shape: Any, dtype: Any = "float32", device: Any = None, ctx: Any = None) -> NDArray:
    return kg.nd.empty(shape, dtype, todays(device or ctx))


def fill(array: NDArray, index: object, values: Any) -> None:
    if index != slice(None):
        raise ArgumentError("An NDArray is filled only as a whole, by a[:] = values.")
    array.copyfrom(values)


def from_dlpack(dltensor: Any) -> NDArray:
    """It also takes a bare capsule, from the days before `__dlpack__`."""
    is_capsule = type(dltensor).__name__ == "PyCapsule"
    return kg.nd.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: dltensor) if is_capsule else dltensor)


DEVICES: dict[str, Any] = {
    **{
        name: with_old_keywords(getattr(kg, _OLD_KINDS.get(name, name)), dev_id="id")
        for name in ("cpu", "cuda", "gpu", "opencl", "cl", "vulkan", "opengl", "rocm", "metal", "mtl")
    },
    **dict.fromkeys(("vpi", "ext_dev", "hexagon", "webgpu"), AbsentDevice),
    "device": device,
    "context": device,
}
