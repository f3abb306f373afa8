"""The shapes of a pass's results, in PyTorch's symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Const, Expr, Op
from kernelgen._core.ir.walk import postorder, variables
from kernelgen._jit.signature import ArraySpec, Size
from kernelgen._jit.tracing import Traced
from kernelgen._language.tensor.expression import held_node
from kernelgen._language.tensor.tensor import buffer_of

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "floordiv": lambda a, b: a // b,
    "floormod": lambda a, b: a % b,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "cast": lambda a: a,
}


def output_shapes(traced: Traced, inputs: Sequence[ArraySpec], tensors: Sequence[Any]) -> list[list[Any]]:
    sizes: dict[Expr, Any] = {}
    for array, tensor in zip(inputs, tensors, strict=True):
        for size, value in zip(array.shape, tensor.shape, strict=True):
            if isinstance(size, Size):
                sizes[held_node(traced.sizes[size.name])] = value
    return [[_extent(extent, sizes) for extent in buffer_of(output).shape] for output in traced.outputs]


def _extent(extent: Expr, sizes: dict[Expr, Any]) -> Any:
    """An extent as one of PyTorch's symbolic sizes, or as a number, which ties a compiled graph to these sizes."""
    values = dict(sizes)
    for node in postorder([extent], sizes.__contains__):
        if isinstance(node, Const):
            values[node] = node.value
        elif isinstance(node, Op) and node.name in _ON_SIZES:
            values[node] = _ON_SIZES[node.name](*(values[arg] for arg in node.args))
        else:
            return evaluate(extent, {var: int(sizes[var]) for var in variables(extent)})
    return values[extent]
