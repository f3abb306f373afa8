"""Whole models: typed graphs of the operators in `kg.ops`, built into one module.

Each of those operators is here under its own name, apart from `var`, which is `variance`.
"""

import typing

from kernelgen.graph import nn, offload, transform
from kernelgen.graph._build.build import build
from kernelgen.graph._ir.classic_operators import tensor_operators
from kernelgen.graph._ir.expr import Call, Constant, Expr, Tuple, TupleGetItem, Var, call, const, var
from kernelgen.graph._ir.function import Function, IRModule, bind_params_by_name, free_vars
from kernelgen.graph._ir.parameters import load_param_dict, save_param_dict
from kernelgen.graph._ir.types import Any, FuncType, TensorType, TupleType
from kernelgen.graph._onnx import from_onnx
from kernelgen.graph._passes.context import PassContext
from kernelgen.graph._run.executor import GraphModule, create
from kernelgen.graph._run.library import Library
from kernelgen.graph.offload import partition_for

__all__ = [
    "Any",
    "Call",
    "Constant",
    "Expr",
    "FuncType",
    "Function",
    "GraphModule",
    "IRModule",
    "Library",
    "PassContext",
    "TensorType",
    "Tuple",
    "TupleGetItem",
    "TupleType",
    "Var",
    "bind_params_by_name",
    "build",
    "call",
    "const",
    "create",
    "free_vars",
    "from_onnx",
    "load_param_dict",
    "nn",
    "offload",
    "partition_for",
    "save_param_dict",
    "transform",
    "var",
]

_OPERATORS = tensor_operators()
__all__ += _OPERATORS
globals().update(_OPERATORS)

if typing.TYPE_CHECKING:

    def __getattr__(name: str) -> typing.Any: ...


def __dir__() -> list[str]:
    return __all__
