"""The value of an expression that loads nothing, on the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelgen._core.dtype import Number
from kernelgen._core.ir.expr import Buffer, Const, Expr, Op, Var
from kernelgen._core.ir.make import fold
from kernelgen._core.ir.meanings import constant, meaning
from kernelgen._core.ir.walk import convert, postorder, rebuild


def evaluate(expr: Expr, values: Mapping[Var, Number]) -> Number:
    """The value of a scalar expression that loads nothing."""
    if isinstance(expr, Const):
        return expr.value

    def step(node: Expr, args: list[Expr]) -> Expr:
        if isinstance(node, Var):
            return Const(values[node], node.dtype)
        # A size is exact, even where it outgrows the type that its variable was declared with.
        if node.dtype.is_index and node.args and isinstance(node.args[0], Var) and not node.args[0].dtype.is_index:
            return Const(values[node.args[0]], node.dtype)
        folded = fold(rebuild(node, args))
        # What is left is a library function or a change of bits, which builds leave to the device.
        return Const(evaluate_arrays(folded, {}).item(), node.dtype) if isinstance(folded, Op) else folded

    result = convert(expr, step)
    assert isinstance(result, Const)
    return result.value


def shape_of(buffer: Buffer, values: Mapping[Var, Number]) -> tuple[int, ...]:
    return tuple(int(evaluate(extent, values)) for extent in buffer.shape)


def evaluate_arrays(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """The same at many points at once: the values are arrays that broadcast together."""
    results: dict[Expr, Any] = {var: np.asarray(value) for var, value in values.items()}
    with np.errstate(all="ignore"):
        for node in postorder([expr], results.__contains__):
            assert isinstance(node, Const | Op)
            value = constant(node) if isinstance(node, Const) else meaning(node)(*map(results.get, node.args))
            results[node] = np.asarray(value, node.dtype.numpy())
    return results[expr]
