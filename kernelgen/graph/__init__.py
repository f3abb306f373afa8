"""Whole models: typed graphs of the operators in `kg.ops`, built into one module."""

from kernelgen.graph import transform
from kernelgen.graph._build import build
from kernelgen.graph._executor import GraphModule
from kernelgen.graph._expr import Call, Constant, Expr, Tuple, TupleGetItem, Var, call, const, var
from kernelgen.graph._function import Function, IRModule, bind_params_by_name, free_vars
from kernelgen.graph._onnx import from_onnx
from kernelgen.graph._types import Any, FuncType, TensorType, TupleType

__all__ = [
    "Any",
    "Call",
    "Constant",
    "Expr",
    "FuncType",
    "Function",
    "GraphModule",
    "IRModule",
    "TensorType",
    "Tuple",
    "TupleGetItem",
    "TupleType",
    "Var",
    "bind_params_by_name",
    "build",
    "call",
    "const",
    "free_vars",
    "from_onnx",
    "transform",
    "var",
]
