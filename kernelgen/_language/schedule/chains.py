"""Finds the reductions that a stage needs along one axis, for `stream`.

Everything here is in terms of the stage's own loops, so reshapes between the reductions do not matter.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.scoped import ScopedRewriter
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.walk import loads, mentions, rewrite, substitute
from kernelgen._core.origin import Origin
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.dataflow import loop_extents
from kernelgen._language.schedule.inline import Inliner
from kernelgen._language.schedule.packing import only_what_exists
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.schedule.rescaling import Rescaling, operation_of
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Definition


class Chain:
    """`values` are the stage's, in terms of `axes`, and of the results of the `rescaling`. Its *members* are the
    reductions along the axis, whose terms are at `position`. `rows` are the axes that the maximum depends on.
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
        self.rows = [axis for axis in self.axes if mentions(tops[0], {axis.var})]
        self.rescaling = rescaling = Rescaling(self._members[tops[0]], maximum.name, self.position, self.facts, origin)
        self.dtype, self.scores, self.folds = rescaling.dtype, rescaling.scores, rescaling.folds
        # The result of each member.
        self.finished: dict[Load, Expr] = {}
        for load, member in self._members.items():
            member = member.map(lambda expr: substitute(expr, dict[Expr, Expr](self.finished.items())))
            results = rescaling.results(self._plans[load.buffer].name, member, is_maximum=load is tops[0])
            self.finished[load] = make.cast(results[member.outputs.index(load.buffer)], load.dtype)
        self.values = tuple(substitute(value, dict[Expr, Expr](self.finished.items())) for value in values)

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
