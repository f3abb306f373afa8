"""Every place where a low layer needs a higher one. Each hook gives its module, which is imported at the first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType


def _hook(name: str) -> Callable[[], ModuleType]:
    # `torch.compile` warns of `functools.cache`, which it meets on its way into a module's call.
    imported: list[ModuleType] = []

    def module() -> ModuleType:
        if not imported:
            imported.append(importlib.import_module(f"kernelgen.{name}"))
        return imported[0]

    return module


# `a + b` of whole tensors is an operator, and operators are written in the language.
operators = _hook("ops")
# `te.gradient` is written with the operators.
gradients = _hook("ops._gradient.reverse")
# `Target.from_device` asks a device.
devices = _hook("_runtime.devices.device")
# Arrays and calls meet other libraries' arrays.
interop = _hook("_runtime.interop.entries")
# Only a back end can see the memory of another library's array on its devices.
cuda_interop = _hook("backends.cuda.device")
opencl_interop = _hook("backends.opencl.interop")
# A view that is not dense is copied by a generated kernel.
strided_copies = _hook("_compiler.strided")
# A function that is called often has its launches compiled.
host_code = _hook("_compiler.host")
# `Module.export_library` compiles.
export = _hook("_compiler.export.library")
# `load_module` may find a whole model.
models = _hook("graph._run.library")
# An expression of a graph prints itself, and the printer knows every kind of them.
graph_printer = _hook("graph._ir.printer")
# A model on a device gives the methods of `GraphModule` by name.
model_executor = _hook("graph._run.executor")


def backend(kind: str) -> ModuleType:
    """The package of one of kernelgen's own back ends."""
    return importlib.import_module(f"kernelgen.backends.{kind}")
