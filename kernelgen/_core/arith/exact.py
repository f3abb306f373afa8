"""Turns integer values into indices.

Users write subscripts and shapes with the same int32 axes and sizes that they use as values. A value
wraps; in a subscript or a shape, arithmetic on axes and sizes is exact. Arithmetic on loaded data
wraps everywhere, so that a hash of a token gives the same element as in NumPy.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping

from kernelgen._core.arith.facts import Facts
from kernelgen._core.dtype import INDEX, INT32, INT64, UINT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Op, Var, int_value, is_op
from kernelgen._core.ir.operations import COMPARISONS
from kernelgen._core.ir.walk import postorder, rewrite, solve, variables

# A comparison of axes and sizes is a bounds test, and as exact as a subscript, unless constants
# could overflow it even when every symbolic size is this small. Then it is arithmetic that wraps.
_MODEST_SIZE = 2**15


def as_index(value: Expr) -> Expr:
    return solve(value, _convert)


def as_given(index: Expr) -> Expr:
    """What the user gave for an index: in its own type, and before a negative one was counted from the end."""
    if is_op(index, "select") and is_op(test := index.args[0], "lt") and int_value(test.args[1]) == 0:
        moved = as_given(index.args[1])
        if is_op(moved, "add") and test.args[0] in moved.args and as_index(test.args[0]) is index.args[2]:
            index = index.args[2]
    return index.args[0] if is_op(index, "cast") and index.dtype.is_index else index


def exact_comparisons(buffers: Iterable[Buffer], ranges: Mapping[Var, tuple[Expr, Expr]]) -> Callable[[Expr], Expr]:
    """A rewrite that turns bounds tests into comparisons of indices. `ranges` has each axis's start and stop."""
    sizes = variables(*(extent for buffer in buffers for extent in buffer.shape), *itertools.chain(*ranges.values()))
    memo: dict[Expr, Expr] = {}

    def holding(facts: Facts, var: Var, low: float, high: float) -> Facts:
        return facts.within(make.cast(var, INDEX), make.index(int(low)), make.index(int(high) + 1))

    @functools.cache
    def modest() -> Facts:
        facts = Facts()
        for var in sizes:
            facts = holding(facts, var, 0, _MODEST_SIZE) if var.dtype.is_integer else facts
        for var, (start, stop) in ranges.items():
            facts = facts.within(var, start, stop)
        return facts

    def exact(node: Expr) -> Expr:
        if not (isinstance(node, Op) and node.name in COMPARISONS and node.is_pure):
            return node
        if (dtype := node.args[0].dtype) not in (INT32, INT64):
            return node
        sides, facts = [as_index(side) for side in node.args], modest()
        for var in variables(*sides):
            facts = holding(facts, var, *var.dtype.limits) if var.dtype.is_integer and var not in sizes else facts
        fits = all(dtype.holds(*facts.interval(part)) for part in postorder(sides) if part.dtype == INDEX)
        return make.op(node.name, *sides) if fits else node

    return lambda expr: rewrite(expr, exact, memo)


def _convert(node: Expr) -> Generator[Expr, Expr, Expr]:
    if not isinstance(node, Op) or not node.dtype.is_integer or node.dtype == UINT64 or node.dtype.lanes > 1:
        return make.cast(node, INDEX)
    first = node.args[0]
    is_exact = node.is_pure and node.dtype.kind == "int" and node.dtype.bits >= 32
    operand = int_value(node.args[-1])
    match node.name:
        case "cast" if (first.dtype.is_index and is_exact) or node.dtype.holds(*first.dtype.limits):
            return (yield first)
        case "select":
            return make.select(first, (yield node.args[1]), (yield node.args[2]))
        case "min" | "max" | "floordiv" | "floormod":
            return make.op(node.name, (yield first), (yield node.args[1]))
        case "add" | "sub" | "mul" if is_exact:
            return make.op(node.name, (yield first), (yield node.args[1]))
        case "neg" if is_exact:
            return make.op("neg", (yield first))
        case "abs" if is_exact:
            return _magnitude((yield first))
        case "truncdiv" | "truncmod" if is_exact:
            return _truncating(node.name, (yield first), (yield node.args[1]))
        case "shl" | "shr" if is_exact and operand is not None and 0 <= operand < node.dtype.bits:
            return make.op("mul" if node.name == "shl" else "floordiv", (yield first), 1 << operand)
        case "bit_and" if is_exact and operand is not None and operand >= 0 and operand & (operand + 1) == 0:
            return make.op("floormod", (yield first), operand + 1)
    return make.cast(node, INDEX)


def _with_sign_of(sign: Expr, value: Expr) -> Expr:
    return make.select(make.op("ge", sign, 0), value, make.op("neg", value))


def _magnitude(value: Expr) -> Expr:
    return _with_sign_of(value, value)


def _truncating(name: str, dividend: Expr, divisor: Expr) -> Expr:
    if name == "truncmod":
        return _with_sign_of(dividend, make.op("floormod", _magnitude(dividend), _magnitude(divisor)))
    quotient = make.op("floordiv", _magnitude(dividend), _magnitude(divisor))
    return _with_sign_of(divisor, _with_sign_of(dividend, quotient))
