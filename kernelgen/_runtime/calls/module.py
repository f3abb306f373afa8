"""What a build gives to its user."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelgen._core import hooks
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.model import Model
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.executor import Precompiled
from kernelgen._runtime.calls.function import ModuleFunction
from kernelgen._runtime.devices.device import Device, device
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen._runtime.devices.timing import Timing, evaluator
from kernelgen.errors import ArgumentError

PathLike = str | os.PathLike[str]
_LANGUAGES = {"llvm": "c", "opencl": "cl", "cuda": "cu", "rocm": "hip", "vulkan": "glsl", "opengl": "glsl"}


class Module:
    """Generated source and the functions in it. Calling the module calls its entry function, the first.

    Source is compiled for a device at the first call on that device. Threads may share a module.
    """

    # Those of a whole model, which calls the functions in turn.
    _model: Model | None = None
    _weights: Sequence[NDArray] = ()

    def __init__(
        self, artifacts: Sequence[Artifact], target: Target, precompiled: Mapping[Variant, Precompiled] | None = None
    ) -> None:
        self._artifacts, self._target = tuple(artifacts), target
        names = [artifact.default.program.name for artifact in artifacts]
        self._functions = {
            name: ModuleFunction([each], target, precompiled or {}) for name, each in zip(names, artifacts, strict=True)
        }
        if len(self._functions) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise ArgumentError(f"Two functions of a module are named {repeated!r}. Give each its own, with name=.")
        if names:
            self._run_entry = self._functions[names[0]].run

    @property
    def entry_name(self) -> str:
        """The name of the function that calling the module runs."""
        return next(iter(self._functions))

    @property
    def imported_modules(self) -> list[Module]:
        """Where the classic API keeps the device code. Here a module is its own device code."""
        return [self]

    def get_source(self, fmt: str = "") -> str:
        """The kernels' source, one function after another. `fmt` may name its language, the only one there is."""
        kind = self._target.kind.name
        if fmt not in ("", kind, _LANGUAGES.get(kind)):
            raise ArgumentError(f"This module holds {kind} source, and has no {fmt!r} form.")
        return "\n".join(artifact.default.source for artifact in self._artifacts)

    def export_library(
        self, file_name: PathLike, *, cc: PathLike | None = None, options: str | Sequence[PathLike] | None = None
    ) -> None:
        """Writes a library that `runtime.load_module` loads in any process.

        For c, opencl and cuda it is a shared library that C programs can call, through the header
        that is written beside it. `cc` is the C compiler, and `options` are more of its arguments.
        """
        hooks.export().export_library(self, file_name, cc, options)

    def save(self, file_name: PathLike, fmt: str = "", *, cc: PathLike | None = None) -> None:
        """Writes an object for `runtime.create_shared` if the format or the suffix is "o", and else the source."""
        hooks.export().save(self, file_name, fmt, cc)

    def import_module(self, device_code: Module) -> None:
        """The classic API joins device code to its host code with this. Here a module already holds its own."""
        if not isinstance(device_code, Module) or device_code.get_source() not in self.get_source():
            raise ArgumentError("A module imports only its own device code. To join functions, pass kg.build a list.")

    def time_evaluator(
        self, name: str, dev: Device, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0
    ) -> Callable[..., Timing]:
        """A function that takes the same arguments as `self[name]`, and times it.

        After one call to warm up, each of `repeat` runs queues `number` calls and waits for them.
        `number` is raised until a run takes `min_repeat_ms`.
        """
        measure = evaluator(self[name], device(dev), number, repeat, min_repeat_ms)
        if name in self._functions:
            self._functions[name].expect_many_calls(device(dev))
        return measure

    def __call__(self, *args: Any) -> None:
        self._run_entry(args)

    def __getitem__(self, name: str) -> ModuleFunction:
        if not isinstance(name, str) or name not in self._functions:
            raise ArgumentError(f"The module has no function {name!r}. It has {', '.join(map(repr, self._functions))}.")
        return self._functions[name]

    def __contains__(self, name: str) -> bool:
        return name in self._functions

    def __repr__(self) -> str:
        return f"<Module {self.entry_name} for {self._target.kind}>"
