"""Finds what a pass of a loop only adds to a carried value, or multiplies it by, and so on."""

from __future__ import annotations

import collections
from collections.abc import Generator, Sequence
from typing import NamedTuple

from kernelgen._core.dtype import DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Op, Var, is_op
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import loads, mentions, postorder, rewrite, solve
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.control import Loop
from kernelgen._language.tensor.flattening import read_through
from kernelgen._language.tensor.producers import Computed, made_by
from kernelgen._language.tensor.update import Update

# Python's `max(old, new)` keeps the old value unless the new one is greater, so it never takes a NaN.
KEEPS_GREATEST, KEEPS_LEAST = "greatest", "least"
_NAMES = {"add": "sum", "mul": "prod", "and": "all", "or": "any", KEEPS_GREATEST: "max", KEEPS_LEAST: "min"}
_OPERATIONS = ("add", "mul", "min", "max", "and", "or", "bit_or", "bit_xor")

_MOST_PLACES = 8


class Accumulation(NamedTuple):
    """At each point of `axes` where `where` holds, the element `indices` is combined with `term`."""

    operation: str
    term: Expr
    axes: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    where: Expr


def identity(operation: str, dtype: DType) -> Expr:
    name = _NAMES.get(operation, operation)
    return make.constant({"prod": 1, "all": 1, "min": dtype.limits[1], "max": dtype.limits[0]}.get(name, 0), dtype)


def combined(operation: str, old: Expr, new: Expr) -> Expr:
    if operation in (KEEPS_GREATEST, KEEPS_LEAST):
        return make.select(make.op("gt" if operation == KEEPS_GREATEST else "lt", new, old), new, old)
    return make.op(operation, old, new)


def combiner(operation: str, dtype: DType) -> Combiner:
    left, right, name = Var("x", dtype), Var("y", dtype), _NAMES.get(operation, operation)
    result = make.op(name if name in ("min", "max") else operation, left, right)
    return Combiner(name, (left,), (right,), (result,), (identity(operation, dtype),))


def accumulations(loop: Loop, position: int) -> list[Accumulation] | None:
    """All that a pass does to a state, if that is one operation with terms that do not read it."""
    state, last = loop.states[position], loop.nexts[position]
    if state.dtype.is_small_float or state.dtype.lanes > 1:  # each step rounds too much for the order to be free
        return None
    found, following = list[Accumulation](), {state}
    for each in loop.body:
        following.update(() if following.isdisjoint(each.sources) else each.outputs)
    while last is not state:
        step = made_by(last)
        stage = made_by(step.patch) if isinstance(step, Update) else step
        if last not in following or not isinstance(stage, Computed):
            return None
        axes, where = stage.definition.axes, make.TRUE
        base, indices = state, tuple[Expr, ...](axis.var for axis in axes)
        value: Expr = Load(step.patch if isinstance(step, Update) else last, indices)
        if isinstance(step, Update):
            base, indices, where = step.base, step.region.indices, step.region.where
            if not (step.combine or step.region.is_one_to_one):
                return None
        own, value = Load(base, indices), _expanded(value, following - {base})
        value = make.op(step.combine, own, value) if isinstance(step, Update) and step.combine else value
        operation, term = _Splitter(own).split(value, where)
        if term is None or any(load.buffer in following for load in loads(term, where, *indices)):
            return None
        if operation == "mul" and state.dtype.is_inexact:  # a part of a product may overflow where the whole does not
            return None
        found.append(Accumulation(operation, term, axes, indices, where))
        last = base
    return _merged(found[::-1]) if len({each.operation for each in found}) == 1 else None


def _expanded(expr: Expr, following: set[Buffer]) -> Expr:
    """A stage that is read in many places is left a read, since a chain of such stages would grow exponentially."""
    memo: dict[Expr, Expr] = {}
    places = collections.defaultdict[Buffer, set[Load]](set)

    def expand(node: Expr) -> Expr:
        stage = made_by(node.buffer) if isinstance(node, Load) and node.buffer in following else None
        if isinstance(node, Load) and isinstance(stage, Computed) and not stage.definition.reduction:
            places[node.buffer].add(node)
            if len(places[node.buffer]) <= _MOST_PLACES:
                return rewrite(read_through(node, stage), expand, memo)
        return node

    return rewrite(expr, expand, memo)


def _merged(steps: Sequence[Accumulation]) -> list[Accumulation]:
    """Those of one element become one, and so need one reduction."""
    merged: dict[object, Accumulation] = {}
    for step in steps:
        key = step.axes, step.indices, step.where
        term = combined(step.operation, merged[key].term, step.term) if key in merged else step.term
        merged[key] = step._replace(term=term)
    return list(merged.values())


class _NoAccumulationError(Exception):
    pass


# An expression, and the conditions that are known to hold where it is evaluated.
_Task = tuple[Expr, frozenset[Expr]]


class _Splitter:
    """Writes an expression as `own` combined with a term."""

    def __init__(self, own: Load) -> None:
        self._own, self._operation = own, ""
        # The conditions of the masks below each node. Only those are worth knowing there, which keeps tasks few.
        self._masks: dict[Expr, frozenset[Expr]] = {}

    def split(self, value: Expr, where: Expr) -> tuple[str, Expr | None]:
        for node in postorder([value]):
            is_mask = is_op(node, "select") and isinstance(node.args[2], Const)
            own = frozenset(make.conjuncts(node.args[0]) if is_mask else ())
            self._masks[node] = own.union(*(self._masks[arg] for arg in node.args))
        try:
            term = solve((value, frozenset(make.conjuncts(where))), self._term)
        except _NoAccumulationError:
            term = None
        return self._operation, term

    def _uses(self, operation: str) -> None:
        if self._operation not in ("", operation):
            raise _NoAccumulationError
        self._operation = operation

    def _term(self, task: _Task) -> Generator[_Task, Expr | None, Expr | None]:
        """None where the expression is `own` itself."""
        node, known = task
        if node is self._own:
            return None
        if not known <= self._masks[node]:
            return (yield node, known & self._masks[node])
        if not isinstance(node, Op) or node.dtype.is_small_float:
            raise _NoAccumulationError
        first, last = node.args[0], node.args[-1]
        if node.name == "cast" and _keeps_sums(first.dtype, node.dtype, self._own.dtype):
            term = yield first, known
            if term is not None and self._operation not in ("add", "mul"):
                raise _NoAccumulationError
            return term and make.cast(term, node.dtype)
        if node.name == "select" and not mentions(first, {self._own}):
            holds = frozenset(make.conjuncts(first))
            if holds <= known:
                return (yield node.args[1], known)
            sides = [(yield node.args[1], known | holds), (yield last, known)]
            nothing = identity(self._operation, node.dtype)
            return make.select(first, *(side or nothing for side in sides)) if any(sides) else None
        operation, inner, new = self._step(node)
        self._uses(operation)
        term = yield inner, known
        return new if term is None else combined(operation, term, new)

    def _step(self, node: Op) -> tuple[str, Expr, Expr]:
        """Its operation, the operand that has `own` in it, and the other."""
        sides = node.args[-2:]
        inner, new = (sides[0], sides[-1]) if mentions(sides[0], {self._own}) else (sides[-1], sides[0])
        if node.name in _OPERATIONS and inner is not new:
            # The later operand of `and` and `or` may only be safe to evaluate where the first leaves it open.
            if node.name not in ("and", "or") or new is sides[0] or new.is_pure:
                return node.name, inner, new
        elif node.name == "sub" and inner is sides[0]:
            return "add", inner, make.op("neg", new)
        elif node.name == "select" and inner is sides[1] and is_op(test := node.args[0], "lt", "gt"):
            greater, lesser = test.args if is_op(test, "gt") else test.args[::-1]
            if {greater, lesser} == {inner, new}:
                operation = KEEPS_GREATEST if greater is new else KEEPS_LEAST
                return operation, inner, combined(operation, identity(operation, new.dtype), new)
        raise _NoAccumulationError


def _keeps_sums(source: DType, target: DType, own: DType) -> bool:
    """Whether a cast leaves a sum as it is but for rounding: neither type is narrower than the carried one."""
    kinds = {(each.is_float, each.is_integer) for each in (source, target, own)}
    return len(kinds) == 1 and not own.is_bool and own.bits <= min(source.bits, target.bits)
