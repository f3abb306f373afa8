"""Targets for common hardware. `options` is more of a target string, or a list of its words."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.target.options import split
from kernelgen._core.target.target import Target

Options = str | Sequence[str] | None


def _preset(kind: str, options: Options, **fields: str | None) -> Target:
    words = options if isinstance(options, str) else " ".join(options or ())
    stated = {name: value for name, value in fields.items() if value not in (None, "unknown")}
    return Target(stated | split(f"{kind} {words}"))


def cuda(model: str = "unknown", arch: str | None = None, options: Options = None) -> Target:
    """An NVIDIA GPU. With no `arch`, the one that is present, else sm_75."""
    return _preset("cuda", options, model=model, arch=arch)


def rocm(model: str = "unknown", options: Options = None) -> Target:
    """An AMD GPU."""
    return _preset("rocm", options, model=model)


def arm_cpu(model: str = "unknown", options: Options = None) -> Target:
    """An Arm processor."""
    return _preset("llvm", options, model=model, device="arm_cpu")


def mali(model: str = "unknown", options: Options = None) -> Target:
    """An Arm Mali GPU, through OpenCL."""
    return _preset("opencl", options, model=model, device="mali")


def bifrost(model: str = "unknown", options: Options = None) -> Target:
    """An Arm Mali GPU of the Bifrost generation, through OpenCL."""
    return _preset("opencl", options, model=model, device="bifrost")


def adreno(model: str = "unknown", options: Options = None) -> Target:
    """A Qualcomm Adreno GPU, through OpenCL."""
    return _preset("opencl", options, model=model, device="adreno")


def intel_graphics(model: str = "unknown", options: Options = None) -> Target:
    """An integrated Intel GPU, through OpenCL."""
    return _preset("opencl", options, model=model, device="intel_graphics")
