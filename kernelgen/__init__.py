"""A kernel generator. `import kernelgen as kg` also gives its modules, such as `kg.te`, `kg.ops` and `kg.graph`."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# In a clone that has no links, `backends` and `templates` lie only beside this package.
if not os.path.isdir(os.path.join(__path__[0], "backends")):
    __path__.append(os.path.dirname(__path__[0]))

from kernelgen import nd, runtime, target, te, tir
from kernelgen._compiler.build import Lowered, build, lower
from kernelgen._runtime.calls.registry import get_global_func, register_func
from kernelgen._runtime.devices.device import cpu, cuda, device, devices, metal, opencl, opengl, rocm, vulkan
from kernelgen.errors import (
    ArgumentError,
    CompileError,
    DefinitionError,
    DeviceError,
    FormatError,
    KernelgenError,
    KernelgenWarning,
    ScheduleError,
    SimulationError,
)

if TYPE_CHECKING:
    from kernelgen import compat, graph, ops, rules, testing, torch, tune  # noqa: F401
    from kernelgen._auto.driver import auto_schedule
    from kernelgen._jit.function import Jitted, jit
    from kernelgen._tools.explain.page import Explanation, explain

__all__ = [
    "ArgumentError",
    "CompileError",
    "DefinitionError",
    "DeviceError",
    "Explanation",
    "FormatError",
    "Jitted",
    "KernelgenError",
    "KernelgenWarning",
    "Lowered",
    "ScheduleError",
    "SimulationError",
    "auto_schedule",
    "build",
    "cpu",
    "cuda",
    "device",
    "devices",
    "explain",
    "get_global_func",
    "jit",
    "lower",
    "metal",
    "nd",
    "opencl",
    "opengl",
    "register_func",
    "rocm",
    "runtime",
    "target",
    "te",
    "tir",
    "vulkan",
]

# Imported at their first use, so that `import kernelgen` stays quick.
_LAZY_MODULES = ("compat", "graph", "ops", "rules", "testing", "torch", "tune")
_LAZY_NAMES = {
    "auto_schedule": "_auto.driver",
    "explain": "_tools.explain.page",
    "Explanation": "_tools.explain.page",
    "jit": "_jit.function",
    "Jitted": "_jit.function",
}


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_MODULES]


if not TYPE_CHECKING:  # to a type checker, this would make every misspelt name valid

    def __getattr__(name: str) -> Any:
        if name in _LAZY_NAMES:
            return getattr(importlib.import_module(f"kernelgen.{_LAZY_NAMES[name]}"), name)
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'kernelgen' has no attribute {name!r}")
        return importlib.import_module(f"kernelgen.{name}")
