"""Sums over boxes of points, and the stages that hold them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from kernelgen import te
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.scoped import call_facts
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import FLOAT32, INDEX, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, int_value, is_op
from kernelgen._core.ir.walk import convert, loads, mentions, rebuild, substitute, variables
from kernelgen._language.tensor.axis import Axis, axis_of
from kernelgen._language.tensor.expression import PrimExpr, index_of, value_of
from kernelgen._language.tensor.tensor import Tensor, buffer_of, tensor_of

# Each variable runs from zero to below its extent.
Box: TypeAlias = Mapping[Var, Expr]
_LARGE_SIZE = 4096


@dataclass(frozen=True)
class Term:
    """At each point of `box` that meets the conditions, `value` is added to the element at `indices`.

    Each condition may be evaluated only where those before it hold, and the value and indices only where all do.
    """

    box: Box
    conditions: tuple[Expr, ...]
    value: Expr
    indices: tuple[Expr, ...]

    def moved(self, box: Box, values: Mapping[Var, Expr], conditions: Iterable[Expr] = ()) -> Term:
        """After a change of variables, which holds under some more conditions. The result is simplified."""
        memo: dict[Expr, Expr] = dict(values.items())
        tests = [convert(test, rebuild, memo) for test in (*conditions, *self.conditions)]
        value, *indices = (convert(expr, rebuild, memo) for expr in (self.value, *self.indices))
        facts, simplify, kept = facts_within(box, value, *tests), Simplifier(), []
        for test in (part for each in tests for part in make.conjuncts(each)):
            if (simple := simplify(test, facts)) is not make.TRUE:
                kept.append(simple)
                facts = facts.assume(simple)
        return Term(box, tuple(kept), simplify(value, facts), tuple(simplify(index, facts) for index in indices))

    @property
    def guarded(self) -> Expr:
        return only_if(make.all_of(self.conditions), self.value)


def only_if(condition: Expr, value: Expr) -> Expr:
    return make.select(condition, value, make.constant(0, value.dtype))


def working(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_small_float else dtype


def widened(value: Expr) -> Expr:
    return make.cast(value, working(value.dtype))


def total(values: Sequence[Expr]) -> Expr:
    """Added in pairs, which keeps a long sum shallow."""
    half = len(values) // 2
    return make.op("add", total(values[:half]), total(values[half:])) if half else values[0]


def box_of(shape: Iterable[Expr]) -> dict[Var, Expr]:
    return {Var("i", INDEX): extent for extent in shape}


def elements_in(buffer: Buffer) -> int:
    """A guess where sizes are symbolic, which steers choices alone."""
    size = make.product(buffer.shape)
    guesses = {var: make.constant(_LARGE_SIZE, var.dtype) for var in variables(size)}
    return int_value(substitute(size, guesses)) or 0


def facts_within(box: Box, *evaluated: Expr) -> Facts:
    facts = call_facts(load.buffer for load in loads(*evaluated))
    for var, extent in box.items():
        facts = facts.within(var, make.ZERO, extent)
    return facts


def linear_parts(index: Expr | Poly, unknown: Iterable[Var]) -> tuple[dict[Var, Poly], Poly]:
    """The coefficient of each variable that is a term of the sum by itself, times sizes; and the rest."""
    rest, coefficients = Poly.of(index), {}
    for var in unknown:
        coefficient, others = rest.split(var)
        if coefficient.terms and is_invariant(coefficient.expr()):
            coefficients[var], rest = coefficient, others
    return coefficients, rest


def ends_of(index: Expr, box: Box) -> tuple[Poly, Poly] | None:
    """The least and greatest values of an index that is linear in a box's variables."""
    coefficients, rest = linear_parts(index, box)
    if not is_invariant(rest.expr()) or any(each.constant is None for each in coefficients.values()):
        return None
    reaches = [(each.offset, each * (Poly.of(box[var]) - 1)) for var, each in coefficients.items()]
    low, high = (rest + Poly.sum(reach for step, reach in reaches if step * sign > 0) for sign in (-1, 1))
    return low, high


def stage(name: str, axes: Box, value: Expr) -> Tensor:
    """The tensor of a value at each point, which is an old tensor if the value only reads that."""
    if isinstance(value, Load) and value.buffer.shape == tuple(axes.values()):
        points = zip(value.args, axes.items(), strict=True)
        if all(index is var or extent is make.ONE for index, (var, extent) in points):
            return tensor_of(value.buffer)
    return reduced(name, axes, {}, [value], make.TRUE)[0]


def reduced(
    name: str, axes: Box, over: Box, values: Sequence[Expr], where: Expr, reducer: Any = te.sum
) -> tuple[Tensor, ...]:
    def element(*i: Any) -> Any:
        memo: dict[Expr, Expr] = {var: index_of(each, "An index") for var, each in zip(axes, i, strict=True)}

        def placed(expr: Expr) -> PrimExpr:
            return PrimExpr(convert(expr, rebuild, memo))

        if not over:
            return tuple(map(placed, values))
        extents = {var: convert(extent, rebuild, memo) for var, extent in over.items()}
        names = {var: f"term{position}" for position, var in enumerate(over)}
        inner = {var: Axis(name, "reduction", Var(name, INDEX), extents[var]).public for var, name in names.items()}
        memo |= {var: axis_of(axis).var for var, axis in inner.items()}
        sources = tuple(map(placed, values)) if len(values) > 1 else placed(values[0])
        return reducer(sources, axis=list(inner.values()), where=placed(where))

    made = te.compute(list(map(value_of, axes.values())), element, name=name)
    return made if isinstance(made, tuple) else (made,)


def summed(name: str, axes: Box, term: Term) -> Expr:
    """At a point of `axes`, the sum of a term over the rest of its box."""
    over = {var: extent for var, extent in term.box.items() if var not in axes}
    if not over:
        return term.guarded
    if (factored := _without_factors(name, axes, term, over)) is not None:
        return factored
    where = make.all_of(test for test in term.conditions if test.is_pure)
    value = only_if(make.all_of(test for test in term.conditions if not test.is_pure), term.value)
    return Load(buffer_of(reduced(name, axes, over, [value], where)[0]), list(axes))


def _without_factors(name: str, axes: Box, term: Term, over: Box) -> Expr | None:
    """The sum, times the factors that are the same for all its terms and differ for all its elements.

    Inside, such a factor would keep the sum from being a product of matrices.
    """

    def split(value: Expr) -> tuple[Expr, list[tuple[str, Expr]]]:
        for kept, factor in (value.args, value.args[::-1])[: 2 if is_op(value, "mul") else is_op(value, "div")]:
            if not mentions(factor, over) and mentions(kept, over):
                inner, factors = split(kept)
                return inner, [*factors, (getattr(value, "name", ""), factor)]
        return value, []

    inner, factors = split(term.value)
    varying = {var for var, extent in axes.items() if extent is not make.ONE}
    is_spread = len(varying) > 1 and any(varying <= set(variables(factor)) for _, factor in factors)
    has_terms = all((int_value(extent) or 0) > 0 for extent in over.values())
    if not (is_spread and has_terms and is_op(inner, "mul")) or any(mentions(test, over) for test in term.conditions):
        return None
    value = summed(name, axes, replace(term, value=inner))
    for operation, factor in factors:
        value = make.op(operation, value, factor)
    return replace(term, value=value).guarded
