"""Old members, which `install` adds to kernelgen's own classes."""

from __future__ import annotations

from typing import Any

from kernelgen import te, tir
from kernelgen._compiler.build import Lowered
from kernelgen._language.tensor.tensor import Operation
from kernelgen.compat import _building, _contrib, _hardware
from kernelgen.compat._adapt import with_old_keywords
from kernelgen.compat._left_out import MissingNameError, explain
from kernelgen.compat._nodes import operands, same_as
from kernelgen.runtime import Device, Module, NDArray
from kernelgen.target import Target


def _missing(owner: object, name: str) -> Any:
    kind = type(owner).__name__
    raise MissingNameError(explain(f"{kind}.{name}", [f"{kind}.{each}" for each in dir(owner) if each[0] != "_"]))


def _option(name: str, default: object) -> property:
    return property(lambda target: target.attrs.get(name, default))


def _operand(position: int) -> property:
    def get(expr: tir.PrimExpr) -> tir.PrimExpr:
        if len(both := operands(expr)) != 2:
            raise AttributeError(f"{expr} is not an operation on two values.")
        return both[position]

    return property(get)


MEMBERS: dict[type, dict[str, Any]] = {
    Device: {"STR2MASK": _hardware.STR2MASK, "MASK2STR": _hardware.MASK2STR},
    NDArray: {
        "__setitem__": _hardware.fill,
        "asnumpy": NDArray.numpy,
        "context": NDArray.device,
        "copyfrom": with_old_keywords(NDArray.copyfrom, source_array="source"),
        "copyto": with_old_keywords(NDArray.copyto, target="destination"),
        "ctx": NDArray.device,
        "same_as": same_as,
        "to_dlpack": NDArray.__dlpack__,
    },
    Module: {
        "entry_func": property(lambda module: module[module.entry_name]),
        "export_library": _contrib.export_library,
        "get_function": lambda module, name, query_imports=False: module[name],
        "time_evaluator": with_old_keywords(Module.time_evaluator, func_name="name", ctx="dev", f_preproc=None),
    },
    Target: {
        "device_name": _option("device", ""),
        "id": property(lambda target: target.kind),
        "libs": _option("libs", ()),
        "max_shared_memory_per_block": _option("max_shared_memory_per_block", 0),
        "model": _option("model", "unknown"),
        "target_name": property(lambda target: target.kind.name),
        "with_host": lambda target, host=None: _hardware.OldTarget(target, host),
    },
    Lowered: {
        "__getattr__": _missing,
        "__getitem__": _building.function_named,
        "astext": lambda lowered, **style: repr(lowered),
        "script": lambda lowered, **style: repr(lowered),
        "show": lambda lowered, **style: print(lowered),
        "with_attr": _building.with_attr,
    },
    te.Schedule: {
        "__getattr__": _missing,
        "stage_map": property(lambda schedule: schedule),
    },
    te.Stage: {
        "__getattr__": _missing,
        "pragma": _contrib.pragma,
        "same_as": same_as,
        "split": with_old_keywords(te.Stage.split, disable_predication=None),
    },
    te.Tensor: {"same_as": same_as},
    Operation: {"same_as": same_as},
    tir.Buffer: {"READ": 1, "WRITE": 2},
    tir.PrimExpr: {
        "a": _operand(0),
        "b": _operand(1),
        "indices": property(operands),
        "asnode": lambda expr: expr,
        "asobject": lambda expr: expr,
        "same_as": same_as,
    },
}
