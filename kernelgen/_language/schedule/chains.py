"""The algebra of `stream`: a stage's reductions along one axis, restated so that none waits for another.

A sum of `exp(x - max(x))` needs the maximum first. But `exp(x - top)` is `exp(x - r) * exp(r - top)` for any `r`, so
the terms may be taken against the maximum so far, if the sum is rescaled whenever that grows. Factors that are the same
all along the axis, such as a division by another sum, are applied once at the end.

Everything here is in terms of the stage's own loops, so reshapes between the reductions do not matter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.scoped import ScopedRewriter
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import BOOL, FLOAT32, INDEX, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Var, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import loads, mentions, postorder, rewrite, substitute
from kernelgen._core.origin import Origin
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.dataflow import loop_extents
from kernelgen._language.schedule.inline import Inliner
from kernelgen._language.schedule.packing import only_what_exists
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Definition


class Fold(NamedTuple):
    """One reduction of the chain, whose terms wait for nothing but the maximum so far."""

    name: str
    terms: tuple[Expr, ...]
    combiner: Combiner
    # What the combiner's left operands become when the maximum grows by `-gap`.
    rescaled: tuple[Expr, ...]
    # They stand for its values at the end of the axis.
    results: tuple[Var, ...]


@dataclass(frozen=True)
class _Sums:
    """How the sum of some expression along the axis follows from the sums of `terms`. None stands for 1."""

    terms: tuple[Expr | None, ...]
    rescale: Callable[[Sequence[Expr]], Sequence[Expr]] = lambda sums: sums
    finish: Callable[[Sequence[Expr]], Expr] = lambda sums: sums[0]
    # Whether the terms are zero at a score of -inf, provided that the `operands` are finite.
    vanishes: bool = False
    operands: tuple[Expr, ...] = ()

    def each(self, change: Callable[[Expr | None], Expr | None]) -> _Sums:
        return replace(self, terms=tuple(map(change, self.terms)))

    def then(self, change: Callable[[Expr], Expr]) -> _Sums:
        return replace(self, finish=lambda sums: change(self.finish(sums)))


def combiner_of(name: str, operation: str, dtypes: Sequence[DType], identity: float) -> Combiner:
    left, right = (tuple(Var(side, dtype) for dtype in dtypes) for side in "xy")
    results = tuple(make.op(operation, *pair) for pair in zip(left, right, strict=True))
    return Combiner(name, left, right, results, tuple(make.constant(identity, dtype) for dtype in dtypes))


def operation_of(definition: Definition | None) -> str | None:
    """What a plain reduction of floats does, such as "add" or "max"."""
    if definition is None or definition.reduction is None or len(definition.values) > 1:
        return None
    combiner, identities = definition.reduction.combiner, {"add": 0, "max": -math.inf, "min": math.inf}
    [result], [identity] = combiner.results, combiner.identities
    name = getattr(result, "name", "")
    is_plain = set(result.args) == {*combiner.left, *combiner.right} and isinstance(identity, Const)
    return (
        name if is_plain and result.dtype.is_float and identities.get(name) == getattr(identity, "value", 1) else None
    )


class Chain:
    """`values` are the stage's, in terms of `axes`, of `top`, and of the results of the `folds`.

    Terms use `score`, which stands for `scores`, and `offset`, which is the score less the maximum so far.
    """

    def __init__(
        self, plans: Sequence[Plan], host: Plan, maximum: Plan, origin: Origin, views: Collection[Plan] = ()
    ) -> None:
        """`views` are seen through as inlined stages are."""
        self.host, self.maximum, self._origin, self.simplify = host, maximum, origin, Simplifier()
        self._plans = {output: plan for plan in plans for output in plan.outputs}
        own, kind = maximum.computed(origin), operation_of(maximum.definition)
        if kind not in ("max", "min") or (axis := _long_axis(own)) is None:
            rule = f"{maximum.name} is not a maximum or a minimum of floats along the whole of one axis."
            raise refuse(origin, rule, "Name the reduction whose result is taken from the exponents.")
        self.length, self.position = own.ranges[axis][1], Var("position", INDEX)
        values = self._host_values(host.computed(origin))
        self._survey(plans, views)
        self._members: dict[Load, Definition] = {}
        values = [self._gathered(value) for value in values]
        tops = [load for load in self._members if load.buffer in maximum.outputs]
        if len(tops) != 1:
            how = "in several places for one element" if tops else "through element-wise stages and reductions alone"
            raise refuse(origin, f"{host.name} {'reads' if tops else 'does not read'} {maximum.name} {how}.")

        # A minimum is the maximum of the negated terms.
        self._sign, self._term = (1 if kind == "max" else -1), self._members[tops[0]].values[0]
        if is_negated := is_op(self._term, "neg"):
            self._sign, self._term = -self._sign, self._term.args[0]
        self.dtype = FLOAT32 if self._term.dtype.is_small_float else self._term.dtype
        self.scores = _scaled(make.cast(self._term, self.dtype), self._sign)
        self.score, self.offset, self.gap, self.top = (Var(n, self.dtype) for n in ("score", "offset", "gap", "top"))
        self.rows = [axis for axis in self.axes if mentions(tops[0], {axis.var})]
        self.folds: list[Fold] = []
        # What must be finite for a score of -inf to change nothing. None if such a score does matter.
        self.operands: list[Expr] | None = []
        # The least factor of the offset in an exponent.
        self.steepness = math.inf
        self._greatest, self._results = _scaled(self._as_term(self.top), -1 if is_negated else 1), {self.top}
        finished: dict[Load, Expr] = {}
        for load, member in self._members.items():
            finished[load] = self._finished(
                load, member.map(lambda expr: substitute(expr, dict[Expr, Expr](finished.items())))
            )
        self.values, self.finished = (
            tuple(substitute(value, dict[Expr, Expr](finished.items())) for value in values),
            finished,
        )

    def is_product(self, node: Expr) -> bool:
        """Whether it reads a reduction that has an element for each score, and so is best computed in each tile."""
        if not isinstance(node, Load) or not mentions(node, {self.position}) or node.buffer in self._after:
            return False
        definition = self._plans[node.buffer].definition
        has_rows = self.rows == [axis for axis in self.axes if mentions(node, {axis.var})]
        return (
            has_rows
            and definition is not None
            and definition.reduction is not None
            and bool(self.rows or node.buffer in self._products)
        )

    def restated(self, load: Load) -> Definition:
        """The definition of what a load reads, at its indices."""
        definition = self._plans[load.buffer].computed(self._origin)
        values = {axis.var: index for axis, index in zip(definition.axes, self._in_range(load).args, strict=True)}
        return self._expand(definition.map(lambda expr: substitute(expr, values)))

    def order_of(self, load: Load) -> list[Axis] | None:
        """The axes over which a load runs through its whole tensor once, the outermost first. None if it does not."""
        address, size = Poly.of(self.simplified(make.flatten(load.args, load.buffer.shape))), Poly.of(1)
        order: list[Axis] = []
        while axis := next((a for a in self.axes if a not in order and address.split(a.var)[0] == size), None):
            address, size = address.split(axis.var)[1], size * axis.extent
            order.insert(0, axis)
        return order if address.constant == 0 and size == Poly.of(make.product(load.buffer.shape)) else None

    def _in_range(self, load: Load) -> Load:
        """A read under a condition becomes one that is safe anywhere, and has the same value under it."""
        indices = [ScopedRewriter(only_what_exists)(index, self.facts) for index in load.args]
        lasts = [make.op("sub", extent, 1) for extent in load.buffer.shape]
        clamped = [make.op("max", make.op("min", *pair), 0) for pair in zip(indices, lasts, strict=True)]
        return Load(load.buffer, list(map(self.simplified, clamped)))

    def simplified(self, expr: Expr) -> Expr:
        return self.simplify(expr, self.facts)

    def _host_values(self, definition: Definition) -> list[Expr]:
        plan, extents = self.host, loop_extents(self.host, definition)
        self.loops = loops = [axis for axis in plan.leaves if not axis.is_reduction]
        layout = [relation for relation in plan.relations if not relations.is_reduction(relation)]
        self.axes = [replace(axis, var=Var(axis.name, INDEX), extent=extents[axis]) for axis in loops]
        self.facts = definition.size_facts().within(self.position, make.ZERO, self.length)
        for axis in self.axes:
            self.facts = self.facts.within(axis.var, make.ZERO, axis.extent)
        counters = {loop: self.simplified(axis.var) for loop, axis in zip(loops, self.axes, strict=True)}
        positions = relations.positions_from_leaves(layout, extents, counters)
        inside = make.all_of([*relations.tail_guards(layout, extents, positions).values(), definition.domain])
        if self.simplified(inside) is not make.TRUE:
            raise refuse(self._origin, f"The loops of {plan.name} run past its edge.", "Stream it before splitting it.")
        stored_at = relations.positions_from_roots(layout, extents, {axis: axis.var for axis in definition.axes})
        # From `axes` back to the axes of the stage's definition.
        self.roots = {axis.var: stored_at[loop] for loop, axis in zip(loops, self.axes, strict=True)}
        indices = {axis.var: positions[axis] for axis in definition.axes}
        if definition.reduction:
            return [Load(output, list(indices.values())) for output in definition.outputs]
        return [substitute(value, indices) for value in definition.values]

    def _survey(self, plans: Sequence[Plan], views: Collection[Plan]) -> None:
        """Finds the element-wise stages to see through: those that make the scores, and all that follows from them."""
        assert self.maximum.definition is not None
        seen: dict[Plan, None] = {}
        along = set(self.maximum.definition.reduction_axes)
        self._products: set[Buffer] = set()
        pending = [(self.maximum.definition, {each.var for each in along})]
        while pending:
            definition, moving = pending.pop()
            for load in loads(*definition.values):
                plan = self._plans[load.buffer]
                if (source := plan.definition) is None or plan in seen or not mentions(load, moving):
                    continue
                if not source.reduction:
                    seen[plan] = None
                    pairs = zip(source.axes, load.args, strict=True)
                    pending.append((source, {each.var for each, index in pairs if mentions(index, moving)}))
                else:
                    self._products.update(plan.outputs)
        self._after, self._related = set(self.maximum.outputs), {*self.maximum.outputs, *self._products}
        # Those that read no data are seen through too, such as the positions that a mask compares.
        counted: set[Buffer] = set()
        for plan in plans:
            if plan.definition and not plan.definition.reduction and counted.issuperset(plan.inputs):
                counted.update(plan.outputs)
                seen[plan] = None
            for buffers in (self._after, self._related):
                buffers.update(() if buffers.isdisjoint(plan.inputs) else plan.outputs)
            if plan.definition and not plan.definition.reduction and plan.outputs[0] in self._related:
                seen[plan] = None
        carries = {output for plan in plans if plan.carry for output in plan.outputs}
        seen |= {plan: None for plan in plans if plan.inlined_by or plan in views}
        self._expand = Inliner([plan for plan in seen if carries.isdisjoint(plan.inputs)], (), self.facts)

    def _gathered(self, expr: Expr) -> Expr:
        """The expression with stages expanded. The reductions along the axis that it reads join the members."""
        holder = Definition((), (), (expr,), None, self._origin)
        expr = self.simplified(self._expand(holder).values[0])
        later = self._related - self._products
        expr = rewrite(expr, lambda n: self._in_range(n) if isinstance(n, Load) and n.buffer in later else n)
        for load in loads(expr):
            if load in self._members or load.buffer not in later:
                continue
            plan = self._plans[load.buffer]
            axis = _long_axis(plan.definition) if plan.definition else None
            if axis and not mentions(load, {self.position}):
                member = self.restated(load)
                if self.simplified(member.ranges[axis][1]) is self.simplified(self.length):
                    at = dict.fromkeys((each.var for each in member.reduction_axes), make.ZERO)
                    member = member.map(lambda e: substitute(e, at | {axis.var: self.position}))  # noqa: B023
                    self._members[load] = member.map(self._gathered)
                    continue
            if load.buffer in self._after:
                rule = f"{plan.name} follows from {self.maximum.name}, but does not reduce along all of the same axis."
                raise refuse(self._origin, rule, f"Stream a stage that {plan.name} reads.")
        return expr

    def _as_term(self, score: Expr) -> Expr:
        return make.cast(_scaled(score, self._sign), self._term.dtype)

    def _finished(self, load: Load, member: Definition) -> Expr:
        """The member's result, from those of the folds."""
        reduction, name = member.reduction, self._plans[load.buffer].name
        assert reduction is not None
        terms = [substitute(value, {self._term: self._as_term(self.score)}) for value in member.values]
        if load.buffer in self.maximum.outputs:
            results: Sequence[Expr] = [self._greatest]
        elif not any(map(self._waits, terms)):
            results = self._fold(name, terms, reduction.combiner, reduction.combiner.left)
            at_least = [substitute(term, {self.score: make.constant(-math.inf, self.dtype)}) for term in terms]
            self.operands = self.operands if tuple(at_least) == reduction.combiner.identities else None
        elif operation_of(member) == "add":
            results = [self._summed(name, terms[0])]
        else:
            rule = f"The terms of {name} follow from {self.maximum.name}, and only a sum can be rescaled."
            raise refuse(self._origin, rule)
        if reduction.init:
            sides = (*reduction.combiner.left, *reduction.combiner.right), (*reduction.init, *results)
            results = [substitute(each, dict(zip(*sides, strict=True))) for each in reduction.combiner.results]
        return make.cast(results[member.outputs.index(load.buffer)], load.dtype)

    def _fold(self, name: str, terms: Sequence[Expr], combiner: Combiner, rescaled: Sequence[Expr]) -> tuple[Var, ...]:
        for fold in self.folds:
            if fold.terms == tuple(terms) and fold.combiner.name == combiner.name == "sum":
                return fold.results
        results = tuple(Var(name, term.dtype) for term in terms)
        self.folds.append(Fold(name, tuple(terms), combiner, tuple(rescaled), results))
        self._results.update(results)
        return results

    def _summed(self, name: str, term: Expr) -> Expr:
        sums = self._sums(term, name)
        terms = [make.cast(each or make.constant(1, term.dtype), term.dtype) for each in sums.terms]
        combiner = combiner_of("sum", "add", [term.dtype] * len(terms), 0)
        total = sums.finish(self._fold(name, terms, combiner, sums.rescale(combiner.left)))
        is_known = not any(node is self.score or self.is_product(node) for node in postorder(sums.operands))
        self.operands = [*self.operands, *sums.operands] if self.operands is not None and sums.vanishes else None
        self.operands = self.operands if is_known else None
        # With no terms, the factors that were moved out would make a NaN.
        return make.select(make.op("gt", self.length, 0), total, make.constant(0, term.dtype))

    def _waits(self, node: Expr) -> bool:
        return mentions(node, self._results)

    def _moves(self, node: Expr) -> bool:
        return mentions(node, {self.position, self.score})

    def _sums(self, node: Expr, name: str) -> _Sums:
        args, dtype = node.args, node.dtype
        if not self._waits(node):
            return _Sums((node,), operands=(node,))
        if not self._moves(node):
            return _Sums((None,)).then(lambda total: _apply("mul", total, node))
        if is_op(node, "cast") and dtype.is_float and args[0].dtype.is_float:
            return self._sums(args[0], name).each(lambda term: term and make.cast(term, dtype))
        if is_op(node, "mul"):
            many, one = sorted((self._sums(arg, name) for arg in args), key=lambda sums: -len(sums.terms))
            if len(one.terms) == 1:
                return _product(many, one)
        if is_op(node, "div") and not self._moves(args[1]):
            return self._sums(args[0], name).then(lambda total: _apply("div", total, args[1]))
        if is_op(node, "neg"):
            return self._sums(args[0], name).then(lambda total: make.op("neg", total))
        if is_op(node, "select") and (chosen := self._chosen(node, name)):
            return chosen
        if found := self._power(node) or self._count(node) or self._power_less_count(node) or self._line(node):
            return found
        shown = format_expr(substitute(node, {self.top: Var(self.maximum.name, self.dtype)}))
        rule = f"{name} adds up `{shown}`, which cannot be rescaled when {self.maximum.name} changes."
        raise refuse(self._origin, rule, "A term may be a product of exp(score - maximum) and of other factors.")

    def _at_top(self, node: Expr) -> Expr:
        return substitute(node, {self.score: self.top})

    def _power(self, node: Expr) -> _Sums | None:
        """`exp(c * score + anything that stays)`, for a positive `c`."""
        if not is_op(node, "exp", "exp2", "exp10") or (slope := self._slope(node.args[0]) or 0) <= 0:
            return None
        self.steepness = min(self.steepness, slope)
        weight, factor = (make.op(getattr(node, "name", ""), _scaled(x, slope)) for x in (self.offset, self.gap))
        sums = _Sums((make.cast(weight, node.dtype),), lambda sums: [_apply("mul", sums[0], factor)], vanishes=True)
        return sums.then(lambda total: _apply("mul", total, self._at_top(node)))

    def _count(self, node: Expr) -> _Sums | None:
        """1 where the score is the maximum, and else 0."""
        difference = make.op("sub", self._as_term(self.score), self._greatest)
        if node is not make.cast(make.op("eq", difference, 0), node.dtype):
            return None
        weight, factor = (make.cast(make.op("eq", x, 0), node.dtype) for x in (self.offset, self.gap))
        sums = _Sums((weight,), lambda sums: [_apply("mul", sums[0], factor)], vanishes=True)
        return sums.then(lambda total: _apply("mul", total, self._at_top(node)))

    def _power_less_count(self, node: Expr) -> _Sums | None:
        """The powers without the greatest. Those that were the greatest join them when the maximum grows."""
        power, count = (self._power(node.args[0]), self._count(node.args[1])) if is_op(node, "sub") else (None, None)
        if not (power and count and power.terms[0] and count.terms[0]):
            return None

        def rescale(sums: Sequence[Expr]) -> list[Expr]:
            [rest], [joined], [ones] = power.rescale(sums[:1]), power.rescale(sums[1:]), count.rescale(sums[1:])
            return [make.op("add", rest, make.op("sub", joined, ones)), ones]

        def finish(sums: Sequence[Expr]) -> Expr:
            return make.op("add", power.finish(sums[:1]), _apply("mul", sums[1], self._at_top(node)))

        return _Sums((make.op("sub", power.terms[0], count.terms[0]), count.terms[0]), rescale, finish, vanishes=True)

    def _line(self, node: Expr) -> _Sums | None:
        """`c * score + anything that stays`, such as the logarithm of a softmax."""
        if not (slope := self._slope(node)):
            return None

        def rescale(sums: Sequence[Expr]) -> list[Expr]:
            # The first gap may be infinite.
            moved = make.op("add", sums[0], _apply("mul", sums[1], _scaled(self.gap, slope)))
            return [make.select(make.op("eq", sums[1], 0), sums[0], moved), sums[1]]

        def finish(sums: Sequence[Expr]) -> Expr:
            return make.op("add", sums[0], _apply("mul", sums[1], self._at_top(node)))

        terms = make.cast(_scaled(self.offset, slope), node.dtype), None
        return _Sums(terms, rescale, finish, operands=(self.score,))

    def _chosen(self, node: Expr, name: str) -> _Sums | None:
        """A choice between a term and zero."""
        condition, value, zero = node.args
        if isinstance(value, Const):
            condition, value, zero = make.op("not", condition), zero, value
        if not isinstance(zero, Const) or zero.value != 0:
            return None

        def kept(where: Expr) -> Callable[[Expr], Expr]:
            return lambda total: make.select(where, total, make.constant(0, total.dtype))

        if not self._moves(condition):
            return self._sums(value, name).then(kept(condition))
        if condition is make.op("not", make.op("ne", value, value)):
            # Powers alone are numbers, so a NaN comes from the factors that were moved out, and fills the row.
            sums = self._sums(value, name)
            probe = sums.finish([make.constant(1, self.dtype)]) if sums.vanishes and len(sums.terms) == 1 else None
            return sums.then(kept(make.op("eq", probe, probe))) if probe and not sums.operands else None
        if self._waits(condition):
            return None
        inside, outside = (
            self.simplify(self._term, self.facts.assume(c)) for c in (condition, make.op("not", condition))
        )
        sums = self._sums(substitute(value, {inside: self._as_term(self.score)}), name)
        # Where no term is chosen the sum is zero, whatever the factors that were moved out.
        either = combiner_of("any", "or", [BOOL], 0)
        [is_any] = self._fold(f"{name}.any", [condition], either, either.left)
        is_masked = outside is self._as_term(make.constant(-math.inf, self.dtype))
        sums = sums.each(lambda term: kept(condition)(term or make.constant(1, node.dtype)))
        return replace(sums.then(kept(is_any)), operands=sums.operands if is_masked else (self.score,))

    def _slope(self, node: Expr) -> float | None:
        """The constant factor of the score, if nothing else moves."""
        if node is self.score or not self._moves(node):
            return float(node is self.score)
        if not node.dtype.is_float or not is_op(node, "add", "sub", "neg", "cast", "mul", "div"):
            return None
        slopes = [slope for arg in node.args if (slope := self._slope(arg)) is not None]
        if len(slopes) < len(node.args):
            return None
        if is_op(node, "mul", "div"):
            factors = [arg.value for arg in node.args[is_op(node, "div") :] if isinstance(arg, Const)]
            if not factors or not factors[0] or not math.isfinite(factor := float(factors[0].real)):
                return None
            return sum(slopes) * factor if is_op(node, "mul") else slopes[0] / factor
        return sum(slopes[:-1]) + (-slopes[-1] if is_op(node, "sub", "neg") else slopes[-1])


def _product(many: _Sums, one: _Sums) -> _Sums:
    [factor] = one.terms

    def times(term: Expr | None) -> Expr | None:
        return make.op("mul", term, factor) if term and factor else term or factor

    return _Sums(
        tuple(map(times, many.terms)),
        lambda sums: [one.rescale([each])[0] for each in many.rescale(sums)],
        lambda sums: one.finish([many.finish(sums)]),
        many.vanishes or one.vanishes,
        (*many.operands, *one.operands),
    )


def _apply(operation: str, total: Expr, factor: Expr) -> Expr:
    return make.op(operation, total, make.cast(factor, total.dtype))


def _scaled(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else make.op("neg", value) if factor == -1 else make.op("mul", value, factor)


def _long_axis(definition: Definition) -> Axis | None:
    """The one axis that a reduction runs along, if it takes all of it."""
    reduction = definition.reduction
    if (
        reduction is None
        or reduction.where is not make.TRUE
        or any(start is not make.ZERO for start in reduction.starts)
    ):
        return None
    long = [axis for axis in reduction.axes if definition.ranges[axis][1] is not make.ONE]
    return long[0] if len(long) == 1 and is_invariant(definition.ranges[long[0]][1]) else None
