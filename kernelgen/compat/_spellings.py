"""What each old name means."""

from __future__ import annotations

import shutil
from types import ModuleType
from typing import Any

import kernelgen as kg
from kernelgen import errors, te, testing, tir
from kernelgen._language.tensor.extern import TensorIntrin
from kernelgen._language.tensor.tensor import Operation, TensorSlice
from kernelgen.compat import (
    _autotvm,
    _building,
    _contrib,
    _hardware,
    _hybrid,
    _intrinsics,
    _nodes,
    _relay,
    _testing,
    _topi,
)
from kernelgen.compat._adapt import with_old_keywords

Names = dict[str, Any]


def namespaces() -> dict[str, Names]:
    """The names in each old module."""
    modules = _language() | _compiler() | _runtime() | _helpers() | _topi.namespaces() | _autotvm.namespaces()
    modules |= _relay.namespaces()
    # Before 0.7, the whole language was at the top.
    oldest = (
        modules["tvm.tir"] | modules["tvm.te"] | {"select": te.if_then_else, "int32": "int32", "float32": "float32"}
    )
    top = {
        **_pick(modules["tvm.runtime"], "DataType", "convert", "get_global_func", "register_func"),
        **_pick(modules["tvm.driver"], "build", "lower"),
        **_pick(modules["tvm.target"], "build_config", "register_intrin_rule"),
        **_pick(modules["tvm.ir"], "IRModule", "Range"),
        **_hardware.DEVICES,
        "TVMError": errors.KernelgenError,
    }
    return {"tvm": oldest | top | {"__version__": "0.19.0"}, **modules}


def _language() -> dict[str, Names]:
    expr = _nodes.EXPRESSIONS | {"Call": _intrinsics.Call, "CallEffectKind": _intrinsics.CallEffectKind}
    calls = dict.fromkeys(("call_intrin", "call_pure_intrin"), _intrinsics.call_intrin)
    op = _names(tir) | _nodes.OPERATORS | calls
    tensor = {
        **_pick(_names(te), "ComputeOp", "ExternOp", "PlaceholderOp", "ScanOp", "Tensor"),
        "BaseComputeOp": te.ComputeOp,
        "Operation": Operation,
        "TensorIntrin": TensorIntrin,
        "TensorSlice": TensorSlice,
    }
    operations = _names(te) | _nodes.GENERIC | tensor
    operations["compute"] = with_old_keywords(te.compute, varargs_names=None)
    operations["create_prim_func"] = _building.create_prim_func
    schedule = _names(te.schedule) | _pick(_names(tir), "Buffer", "IterVar")
    schedule["AutoInlineElemWise"] = te.schedule.AutoInlineInjective
    return {
        "tvm.te": operations,
        "tvm.te.operation": operations,
        "tvm.tir": op | expr | _nodes.STATEMENTS | {"PrimFunc": _building.PrimFunc},
        "tvm.make": expr | _nodes.STATEMENTS | {"range_by_min_extent": _nodes.Range.from_min_extent},
        "tvm.arith": {"Analyzer": _nodes.Analyzer},
        **_spelled("tvm.te.tensor tvm.tensor", tensor),
        **_spelled("tvm.te.schedule tvm.schedule", schedule),
        **_spelled("tvm.te.hybrid tvm.hybrid", {"script": _hybrid.script}),
        **_spelled("tvm.te.tag tvm.tag", {"tag_scope": te.tag_scope}),
        **_spelled("tvm.tir.op tvm.intrin", op),
        **_spelled("tvm.tir.expr tvm.expr", expr),
        **_spelled("tvm.tir.stmt tvm.stmt", _nodes.STATEMENTS),
        **_spelled("tvm.tir.generic tvm.generic", _nodes.GENERIC),
        **_spelled("tvm.tir.ir_builder tvm.ir_builder", _names(tir.ir_builder)),
    }


def _compiler() -> dict[str, Names]:
    driver = {"build": _building.build, "lower": _building.lower, "build_config": _building.PassContext}
    containers = {"Array": _nodes.Array, "Map": dict, "Range": _nodes.Range}
    ops = _pick(vars(_intrinsics), "Op", "register_intrin_lowering", "register_op_attr")
    target = _names(kg.target) | {
        "Target": _hardware.OldTarget,
        "build_config": _building.PassContext,
        "create": _hardware.OldTarget,
        "current_target": _hardware.OldTarget.current,
        "register_intrin_rule": _intrinsics.register_intrin_rule,
        "vta": _hardware.vta,
    }
    return {
        "tvm.ir": containers | ops | _relay.TYPES | {"IRModule": _building.IRModule, "PrimExpr": tir.PrimExpr},
        "tvm.ir.expr": {"PrimExpr": tir.PrimExpr, "Range": _nodes.Range},
        "tvm.ir.module": {"IRModule": _building.IRModule},
        "tvm.ir.op": ops,
        **_spelled("tvm.ir.container tvm.runtime.container tvm.container", containers),
        **_spelled(
            "tvm.ir.transform tvm.transform",
            {"PassContext": _building.PassContext, "Sequential": kg.graph.transform.Sequential},
        ),
        **_spelled("tvm.driver tvm.driver.build_module tvm.build_module", driver),
        **_spelled("tvm.target tvm.target.target", target),
    }


def _runtime() -> dict[str, Names]:
    registry = _pick(vars(kg), "get_global_func", "register_func")
    types = {
        **dict.fromkeys(("Device", "TVMContext"), kg.runtime.Device),
        **dict.fromkeys(("DataType", "TVMType"), _nodes.DataType),
    }
    nd = _names(kg.nd) | _hardware.DEVICES | types | _pick(vars(_hardware), "array", "empty", "from_dlpack")
    modules = _names(kg.runtime) | {"enabled": _hardware.enabled, "load": kg.runtime.load_module}
    return {
        "tvm.runtime": modules | _hardware.DEVICES | types | registry | {"String": str, "const": tir.const},
        "tvm._ffi": registry,
        "tvm._ffi.runtime_ctypes": types,
        **_spelled("tvm.error tvm._ffi.base", _names(errors) | {"TVMError": errors.KernelgenError}),
        **_spelled("tvm.runtime.module tvm.module", modules),
        **_spelled("tvm.runtime.ndarray tvm.ndarray tvm.nd", nd),
    }


def _helpers() -> dict[str, Names]:
    files = {"TempDirectory": _contrib.TempDirectory, "tempdir": _contrib.TempDirectory, "which": shutil.which}
    return {
        "tvm.contrib": {},
        "tvm.contrib.cblas": {"matmul": _contrib.cblas_matmul},
        "tvm.contrib.cc": {"create_shared": kg.runtime.create_shared, "cross_compiler": _contrib.cross_compiler},
        "tvm.contrib.clang": {"create_llvm": _contrib.create_llvm},
        "tvm.contrib.dlpack": {"to_pytorch_func": _contrib.to_pytorch_func},
        "tvm.contrib.pickle_memoize": {"memoize": _contrib.memoize},
        "tvm.contrib.nvcc": _contrib.NVCC,
        **_spelled("tvm.contrib.utils tvm.contrib.util", files),
        **_spelled("tvm.testing tvm.testing.utils", _names(testing) | _testing.NAMES),
        "tvm.testing.plugin": {"pytest_plugins": [_testing.PLUGIN]},
    }


def _names(module: ModuleType) -> Names:
    return _pick(vars(module), *module.__all__)


def _pick(names: Names, *wanted: str) -> Names:
    return {name: names[name] for name in wanted}


def _spelled(modules: str, names: Names) -> dict[str, Names]:
    """The same names, in each of the modules that has held them over the years."""
    return dict.fromkeys(modules.split(), names)
