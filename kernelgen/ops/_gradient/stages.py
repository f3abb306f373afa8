"""From the gradients of one `te.compute` to a term for each element that it reads."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Sequence
from typing import Any, NoReturn

from kernelgen import ops, te
from kernelgen._core.arith.exact import exact_comparisons
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Op, is_op
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import substitute
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.expression import PrimExpr, held_node, value_of, value_type
from kernelgen._language.tensor.gradients import Rule, differentiated_as, with_rule
from kernelgen._language.tensor.tensor import Tensor, buffer_of, tensor_of
from kernelgen.ops._gradient.slopes import Flow, NoSlopeError, flows_to_reads, varying_reads
from kernelgen.ops._gradient.terms import Box, Term, ends_of, only_if, reduced, stage, widened
from kernelgen.ops._reductions import product_of


def reduction_kind(combiner: Combiner, position: int) -> str | None:
    """What a reducer does to one of its values: "add", "mul", "min" or "max"; or "select" if it picks whole tuples."""
    result, pairs = combiner.results[position], list(zip(combiner.left, combiner.right, strict=True))
    if isinstance(result, Op) and result.name in ("add", "mul", "min", "max"):
        return result.name if set(result.args) == set(pairs[position]) else None
    picks = {
        (each.args[0], each.args[1] is pair[0]) if is_op(each, "select") and set(each.args[1:]) == set(pair) else None
        for each, pair in zip(combiner.results, pairs, strict=True)
    }
    return "select" if len(picks) == 1 and None not in picks else None


def with_exact_tests(definition: Definition) -> Definition:
    return definition.map(exact_comparisons(definition.buffers, definition.bounds))


class ZeroBased:
    """A definition whose reduction axes all start at zero."""

    def __init__(self, definition: Definition) -> None:
        definition = with_exact_tests(definition)
        self.name, self.outputs, self.reduction = definition.outputs[0].name, definition.outputs, definition.reduction
        self.axes = {axis.var: axis.extent for axis in definition.axes}
        inner = {axis.var: span for axis, span in definition.ranges.items() if axis.is_reduction}
        moved = {var: make.op("add", var, start) for var, (start, _) in inner.items()}
        self.values = [substitute(value, moved) for value in definition.values]
        self.over, tests = {var: simplify(extent) for var, (_, extent) in inner.items()}, []
        for var, extent in self.over.items():
            # A triangle is a box with a condition.
            if not is_invariant(extent) and (ends := ends_of(extent, self.axes)):
                self.over[var] = ends[1].expr()
                tests.append(make.op("lt", var, extent))
        self.where = make.all_of([*tests, *([substitute(self.reduction.where, moved)] if self.reduction else [])])

    def reduce(self, suffix: str, values: Sequence[Expr], reducer: Any) -> list[Expr]:
        made = reduced(f"{self.name}_{suffix}", self.axes, self.over, values, self.where, reducer)
        return [Load(buffer_of(tensor), list(self.axes)) for tensor in made]


def terms_of(
    definition: Definition, heads: Sequence[Tensor | None], lead: Box, wanted: Container[Buffer]
) -> Iterator[tuple[Buffer, Term]]:
    """`lead` has the axes that the heads have before those of the outputs. A reduction must have no `init`."""
    points, seeds = ZeroBased(definition), []
    for position, head in enumerate(heads):
        if head is not None:
            gradient = widened(Load(buffer_of(head), [*lead, *points.axes]))
            seeds.append((points.values[position], _seed(points, position, gradient)))
    results = zip(points.values, (Load(output, list(points.axes)) for output in points.outputs), strict=True)
    stored: dict[Expr, Expr] = {} if points.reduction else dict(results)
    box = {**lead, **points.axes, **points.over}

    def store(value: Expr) -> Expr:
        if not all(map(is_invariant, box.values())):
            return value
        return Load(buffer_of(stage(f"{points.name}_flow", box, only_if(points.where, value))), list(box))

    for load, flow in flows_to_reads(seeds, wanted, stored, store):
        conditions = (*make.conjuncts(points.where), *flow.conditions)
        yield load.buffer, Term(box, conditions, flow.value, (*lead, *load.args))


def _seed(points: ZeroBased, position: int, gradient: Expr) -> Flow:
    """The gradient of one value at a point of the reduction."""
    kind = reduction_kind(points.reduction.combiner, position) if points.reduction and points.over else "add"
    if kind == "add":
        return Flow((), gradient)
    if kind == "mul":
        return Flow((), make.op("mul", gradient, _other_factors(points, widened(points.values[position]))))
    wins, count = _winners(points, range(len(points.values)) if kind == "select" else [position])
    return Flow((), only_if(wins, make.op("div", gradient, make.cast(count, gradient.dtype))))


def _other_factors(points: ZeroBased, factor: Expr) -> Expr:
    """At a point of a product, that of all the other points."""
    value, extents = PrimExpr(factor), list(points.over.values())
    [nonzero] = points.reduce("nonzero", [held_node(te.if_then_else(value.equal(0), 1, value))], product_of)
    [zeros] = points.reduce("zeros", [held_node(value.equal(0).astype("int32"))], te.sum)
    rest, count = PrimExpr(nonzero), PrimExpr(zeros)
    of_zeros = te.if_then_else(te.all(count.equal(1), value.equal(0)), rest, 0)
    quick = held_node(te.if_then_else(count.equal(0), rest / value, of_zeros))

    # The quick form treats zeros as constants, so it must not be differentiated again.
    def exact() -> Tensor:
        factors = stage(points.name, box, make.select(points.where, factor, make.constant(1, factor.dtype)))
        rows = ops.reshape(factors, [*factors.shape[: len(points.axes)], value_of(make.product(extents))])
        before, after = (ops.cumprod(rows, -1, exclusive=True, reverse=reverse) for reverse in (False, True))
        return ops.reshape(before * after, factors.shape)

    def refuse(head: Tensor) -> NoReturn:
        raise NoSlopeError("A product has a second derivative only over axes whose lengths are fixed.")

    if not all(map(is_invariant, extents)):
        assert isinstance(nonzero, Load)
        with_rule(tensor_of(nonzero.buffer), lambda: Rule(list(map(tensor_of, varying_reads([factor]))), refuse))
        return quick
    box = {**points.axes, **points.over}
    others = differentiated_as(stage(f"{points.name}_others", box, only_if(points.where, quick)), exact)
    return Load(buffer_of(others), list(box))


def _alike(these: Sequence[Expr], those: Sequence[Expr]) -> Expr:
    def same(a: Expr, b: Expr) -> Expr:
        both_nan = make.op("and", make.op("ne", a, a), make.op("ne", b, b)) if a.dtype.is_float else make.FALSE
        return make.op("or", make.op("eq", a, b), both_nan)

    return make.all_of(map(same, these, those))


def _winners(points: ZeroBased, positions: Sequence[int]) -> tuple[Expr, Expr]:
    """Whether a point holds the values that the reducer picks, and how many do."""
    assert points.reduction is not None
    combiner, values = points.reduction.combiner, [points.values[k] for k in positions]
    extents = list(points.over.values())
    counter = value_type(make.product(extents)) if len(extents) == 1 or make.product(extents).height == 0 else INT64
    number = make.cast(make.flatten(list(points.over), extents), counter)

    def combine(a: Any, b: Any) -> Any:
        (*left, count_a, last_a), (*right, count_b, last_b) = a, b
        left, right = [held_node(each) for each in left], [held_node(each) for each in right]
        names = [side[k] for side in (combiner.left, combiner.right) for k in positions]
        picked = [substitute(combiner.results[k], dict(zip(names, left + right, strict=True))) for k in positions]
        ties, is_left = PrimExpr(_alike(left, right)), PrimExpr(_alike(picked, left))
        choose = functools.partial(te.if_then_else, is_left)
        count = te.if_then_else(ties, count_a + count_b, choose(count_a, count_b))
        last = te.if_then_else(ties, te.max(last_a, last_b), choose(last_a, last_b))
        return *map(PrimExpr, picked), count, last

    reducer = te.comm_reducer(
        combine, lambda *_: (*(PrimExpr(combiner.identities[k]) for k in positions), 0, -1), "ties"
    )
    *best, count, last = points.reduce("ties", [*values, make.constant(1, counter), number], reducer)
    # A value that is computed again may round otherwise, so one winner is also known by its number.
    return make.op("or", make.op("eq", number, last), _alike(values, best)), count
