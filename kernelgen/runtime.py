"""Devices, arrays and modules."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen import tir
from kernelgen._core.target.target import Target, TargetLike
from kernelgen._runtime.calls.module import Module, PathLike
from kernelgen._runtime.devices.device import Device, device
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen._runtime.devices.timing import Timing
from kernelgen.backends import backend_for, resolve_target
from kernelgen.errors import KernelgenError

__all__ = ["Device", "Module", "NDArray", "Timing", "convert", "create_shared", "enabled", "load_module"]


def enabled(kind: TargetLike) -> bool:
    """Whether kernels for a kind of target can be built and run on this machine. Never raises."""
    try:
        target = Target("c" if kind == "cpu" else kind)
        backend_for(target).check_compiler(resolve_target(target))
        return device(kind).exist
    except KernelgenError:
        return False


def load_module(path: PathLike, fmt: str = "") -> Module:
    """The module that `export_library` or `save` wrote. The file says what it is, so `fmt` is not needed.

    A file that is damaged, foreign, too new or for another processor raises `FormatError`, and none of it is run.
    """
    from kernelgen._compiler.export.contents import load

    return load(path)


def create_shared(
    output: PathLike,
    objects: PathLike | Sequence[PathLike],
    options: str | Sequence[PathLike] | None = None,
    cc: PathLike | None = None,
) -> None:
    """Links objects from `Module.save`, and any other objects or C files, into a library for `load_module`."""
    from kernelgen._compiler.export import library

    library.create_shared(output, objects, options, cc)


def convert(value: Any) -> Any:
    """`value` with each number in it made a constant expression. A list or a tuple gives a list."""
    if isinstance(value, numbers.Real | np.bool_):
        return tir.const(value)
    if isinstance(value, list | tuple):
        return [convert(item) for item in value]
    if isinstance(value, Mapping):
        return {key: convert(item) for key, item in value.items()}
    return value


def __dir__() -> list[str]:
    return __all__
