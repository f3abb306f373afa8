"""Loops and branches as operators. Each holds its body as a function, and takes what that reads as operands."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any

from kernelgen import ops, te
from kernelgen._core.dtype import INT64
from kernelgen._core.ir import make
from kernelgen._language.tensor.expression import PrimExpr, index_of, scalar_condition
from kernelgen._language.tensor.looping import Looping, as_buffer
from kernelgen._language.tensor.tensor import buffer_of, tensor_of
from kernelgen.graph._ir.expr import Expr, Tuple, Var
from kernelgen.graph._ir.function import Function
from kernelgen.graph._ir.lowering import to_tensors
from kernelgen.graph._ir.walk import operands_first, substitute


def closed(params: Sequence[Var], results: Tuple, inside: Container[Expr]) -> tuple[Function, list[Expr]]:
    """A function of what is `inside`. After `params` it takes the other expressions that it reads, listed with it."""
    nodes = [node for node in operands_first(results) if node in inside or node is results]
    read = list(dict.fromkeys(operand for node in nodes for operand in node._operands if operand not in inside))
    own = [Var(f"outer{position}", node.checked_type) for position, node in enumerate(read)]
    return Function([*params, *own], substitute(results, dict(zip(read, own, strict=True)))), read


def _applied(function: Function, tensors: Sequence[Any]) -> list[Any]:
    return list(to_tensors(function.body, dict[Expr, Any](zip(function.params, tensors, strict=True)))[function.body])


def loop(
    body: Function, count: Any, enters: Any, states: Sequence[Any], scanned: Sequence[Any], outer: Sequence[Any],
    backwards: bool = False,
) -> list[Any]:  # fmt: skip
    """The last states, and then the rows that the passes give, stacked.

    `body` takes the index, the states, that row of each scanned tensor, and the outer values. It gives whether to go
    on, the next states and its rows. `count` and `enters` may be None, for no limit and for no condition.
    """
    stop = None if count is None else index_of(count, "The count")
    looping = Looping(make.ZERO, stop, name="step", enters=make.TRUE if enters is None else _truth(enters))
    step = PrimExpr(make.cast(looping.index, INT64))
    step = count - 1 - step if backwards else step
    empty = [ops.zeros((count, *row.shape), row.dtype) for row in body.ret_type.fields[1 + len(states) :]]
    named = [*((each, "state") for each in states), *((each, "rows") for each in empty)]
    carried = [tensor_of(as_buffer(looping.carry(buffer_of(each), name))) for each, name in named]
    index, items = te.compute((), lambda: step, "step"), [_row(each, step) for each in scanned]
    goes_on, *nexts = _applied(body, [index, *carried[: len(states)], *items, *outer])
    nexts[len(states) :] = map(functools.partial(_with_row, step), carried[len(states) :], nexts[len(states) :])
    lasts = looping.finish(list(map(buffer_of, nexts)), make.TRUE if enters is None else _truth(goes_on))
    return [tensor_of(as_buffer(last)) for last in lasts]


def _truth(scalar: Any) -> Any:
    return scalar_condition(scalar, "The condition")


def _row(whole: Any, step: PrimExpr) -> Any:
    return te.compute(whole.shape[1:], lambda *i: whole[(step, *i)], "row")


def _with_row(step: PrimExpr, whole: Any, row: Any) -> Any:
    return te.update(whole, row.shape, lambda *i: row[i], lambda *i: (step, *i), name="rows")


def branch(condition: Any, then: Function, its: Sequence[Any], otherwise: Function, others: Sequence[Any]) -> Any:
    """`then(*its)` or `otherwise(*others)`."""
    return te.cond(condition, lambda: _applied(then, its), lambda: _applied(otherwise, others))
