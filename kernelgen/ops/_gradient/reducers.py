"""Restates a reduction that has an `init`, or a reducer of no known kind, as stages whose gradients are known."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from kernelgen import te
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Var
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import substitute
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.expression import PrimExpr, held_node, value_of
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen.ops._gradient.slopes import NoSlopeError
from kernelgen.ops._gradient.stages import ZeroBased, reduction_kind
from kernelgen.ops._gradient.terms import stage


def restated(definition: Definition) -> list[Tensor] | None:
    """Tensors that equal a reduction which `terms_of` does not take, or None if it does."""
    if (reduction := definition.reduction) is None:
        return None
    combiner, floats = reduction.combiner, [k for k, each in enumerate(definition.outputs) if each.dtype.is_float]
    is_known = all(reduction_kind(combiner, position) for position in floats)
    if is_known and not reduction.init:
        return None
    points = ZeroBased(definition)
    results = _reduced_again(points, combiner) if is_known else _reduced_in_order(points, combiner)
    results = _combined(combiner, reduction.init, results) if reduction.init else results
    each = zip(results, definition.outputs, strict=True)
    return [stage(output.name, points.axes, make.cast(result, output.dtype)) for result, output in each]


def _combined(combiner: Combiner, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    values: dict[Var, Expr] = dict(zip((*combiner.left, *combiner.right), (*left, *right), strict=True))
    return [substitute(result, values) for result in combiner.results]


def _reduced_again(points: ZeroBased, combiner: Combiner) -> list[Expr]:
    def nodes(side: Any) -> list[Expr]:
        return [held_node(each) for each in (side if isinstance(side, tuple) else [side])]

    identities = tuple(map(PrimExpr, combiner.identities))
    reducer = te.comm_reducer(
        lambda a, b: tuple(map(PrimExpr, _combined(combiner, nodes(a), nodes(b)))), lambda *_: identities
    )
    return points.reduce("terms", points.values, reducer)


def _reduced_in_order(points: ZeroBased, combiner: Combiner) -> list[Expr]:
    """Any reducer, as the last row of a scan."""
    extents = [make.op("max", extent, 0) for extent in points.over.values()]
    if not all(map(is_invariant, extents)):
        raise NoSlopeError(f"The reducer {combiner.name} has a gradient only over axes whose lengths are fixed.")
    count, time = simplify(make.product(extents)), Var("t", INDEX)
    rows = {time: make.op("add", count, 1), **points.axes}
    states = [te.placeholder(list(map(value_of, rows.values())), each.dtype, "state") for each in points.values]
    point = dict(zip(points.over, make.unflatten(make.op("sub", time, 1), extents), strict=True))
    before = [Load(buffer_of(state), [make.op("sub", time, 1), *points.axes]) for state in states]
    after = _combined(combiner, before, [substitute(value, point) for value in points.values])
    steps = map(functools.partial(make.select, substitute(points.where, point)), after, before)
    first = [stage(points.name, {**rows, time: make.ONE}, identity) for identity in combiner.identities]
    scans = te.scan(first, [stage(points.name, rows, step) for step in steps], states, name=points.name)
    return [Load(buffer_of(scan), [count, *points.axes]) for scan in (scans if isinstance(scans, list) else [scans])]
