"""Brings each stored stage into the one form that rules know, and describes it as a `Unit`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kernelgen._auto.analysis.sizes import Sizes
from kernelgen._auto.analysis.units import Read, Unit
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, int_value, is_op
from kernelgen._core.ir.walk import always_evaluated, loads, mentions, postorder, rewrite, substitute, variables
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.dataflow import loop_extents
from kernelgen._language.schedule.inline import Inliner
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.schedule.stage import plan_of
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producer_of
from kernelgen._language.tensor.update import Update

_MAX_LOOPS = 12


def unclamped(index: Expr) -> Expr:
    """The index as it is in the interior."""

    def strip(node: Expr) -> Expr:
        moving = [arg for arg in node.args if not is_invariant(arg)]
        return moving[0] if is_op(node, "min", "max") and node.dtype.is_index and len(moving) == 1 else node

    return rewrite(index, strip)


def body_of(definition: Definition) -> tuple[Expr, ...]:
    return (*definition.inner_expressions, *definition.outer_expressions)


def _interleaves(read: Load, core: Definition) -> bool:
    """Whether neighbours come from different slabs of a window's sum, as from a transposed convolution's phases.

    In the reader's order, neighbours would share no operand.
    """
    rows = {node.args: d for d, index in enumerate(read.args) for node in postorder([index]) if is_op(node, "floordiv")}
    phases = {core.axes[d].var for d, i in enumerate(read.args) if is_op(i, "floormod") and rows.get(i.args, 0) > d}
    reduced = {axis.var for axis in core.reduction_axes}
    return any(mentions(i, phases) and mentions(i, reduced) for load in loads(*core.values) for i in load.args)


class Analysis:
    """`time_dimensions` are those of the stages that run in a scan's steps."""

    def __init__(
        self, schedule: Schedule, sizes: Sizes, time_dimensions: Mapping[Buffer, int], unrolled: Collection[Axis] = ()
    ) -> None:
        self._unrolled = unrolled
        self.schedule, self.sizes, self._time_dimensions = schedule, sizes, time_dimensions
        self._simplify = Simplifier()
        updates = [plan.producer for plan in planning_of(schedule).plans if isinstance(plan.producer, Update)]
        self._places = {op.patch: Load(op.outputs[0], op.region.indices) for op in updates if op.region.is_one_to_one}
        self._expand = Inliner([plan for plan in planning_of(schedule).plans if plan.inlined_by], (), Facts())

    def expanded(self, tensor: Tensor) -> Definition:
        """The stage's definition as the schedule has left it, with inlined stages expanded."""
        definition = plan_of(self.schedule[tensor]).definition
        assert definition is not None
        return self._expand(definition)

    def simplified(self, tensor: Tensor) -> Definition:
        """The same, simplified as `pack` sees it while the stage's loops are its axes."""
        definition = self.expanded(tensor)
        facts = definition.size_facts()
        for axis, (start, extent) in definition.ranges.items():
            facts = facts.within(axis.var, start, make.op("add", start, extent))
        facts = facts.assume(definition.domain)
        return definition.map(lambda expr: self._simplify(expr, facts))

    def is_epilogue(self, reader: Definition, core: Definition) -> bool:
        """Whether a stage reads a reduction in one place, and no element of it twice."""
        reads = [load for load in loads(*reader.values) if load.buffer in core.outputs]
        if reader.reduction or len({read.args for read in reads}) != 1 or not all(i.is_pure for i in reads[0].args):
            return False
        if reader.outputs[0] in self._time_dimensions or core.outputs[0] in self._time_dimensions:
            same_time = len({self._time_dimensions.get(each.outputs[0]) for each in (reader, core)}) == 1
            return same_time and reads[0].args == tuple(axis.var for axis in reader.axes)
        if _interleaves(reads[0], core):
            return False
        used, certain = variables(reads[0]), always_evaluated(reader.values, lambda node: node.is_pure)
        return (
            any(read in certain for read in reads)
            and all(axis.var in used or axis.extent is make.ONE for axis in reader.axes)
            and self.sizes.elements(reader.outputs[0]) <= self.sizes.elements(core.outputs[0])
        )

    def prepare(self, tensor: Tensor, core: Tensor | None = None) -> Unit:
        """`core` is a reduction that the stage is the epilogue of. A reduction itself is given a plain copy."""
        s = self.schedule
        if self.expanded(tensor).reduction:
            core = s.cache_write(tensor, "global", role="total")
        is_stepped = buffer_of(tensor) in self._time_dimensions
        if not is_stepped:
            self.split_at_divisions(tensor, core)
        if core is not None and not is_stepped and not self._reads_in_place(tensor, core):
            core = first_tensor(s.pack(core, "global", tensor, s[tensor].leaf_iter_vars, recompute=True, role="total"))
        return self.describe(tensor, core)

    def describe(self, tensor: Tensor, core: Tensor | None = None) -> Unit:
        """For a stage that is already in form."""
        definition, facts = self._in_loops(tensor)
        loops = list(plan_of(self.schedule[tensor]).leaves)
        inner = self._core_in_loops(core, [axis.var for axis in loops], facts) if core is not None else None
        exact = {axis: axis.extent for axis in loops}
        exact |= {axis: extent for axis, (_, extent) in inner.ranges.items() if axis.is_reduction} if inner else {}
        extents = {axis: max(self.sizes(extent), 1) for axis, extent in exact.items()}
        if (time := self._time_dimensions.get(buffer_of(tensor))) is not None:
            extents[loops[time]] = 1
        own = [load for load in loads(*definition.values) if inner is None or load.buffer not in inner.outputs]
        reads = [self._read(load, extents, facts) for load in own]
        terms = [self._read(load, extents, facts) for load in loads(*body_of(inner))] if inner else []
        roots = [*definition.values, definition.domain, *((*body_of(inner), inner.domain) if inner else ())]
        loose = {node for node in postorder(roots, lambda node: isinstance(node, Load)) if isinstance(node, Var)}
        loose.update(variables(*(n for n in postorder(loads(*roots)) if is_op(n, "min", "max", "select"))))
        irregular = {axis for axis in extents if axis.var in loose}
        irregular.update(axis for read in (*reads, *terms) for axis, stride in read.strides.items() if stride is None)
        unit = Unit(tensor, loops, definition.values, reads, core, inner, terms, extents, irregular, time is not None)
        if place := self._places.get(buffer_of(tensor)):
            unit.stores = [
                self._read(load, extents, facts) for load in loads(self._in_loops(tensor, place)[0].values[0])[-1:]
            ]
        unit.unrolled = [axis for axis in loops if axis in self._unrolled and core is None]
        return unit

    def _in_loops(self, tensor: Tensor, instead: Expr | None = None) -> tuple[Definition, Facts]:
        plan, definition = plan_of(self.schedule[tensor]), self.expanded(tensor)
        definition = replace(definition, values=(instead,)) if instead else definition
        extents, facts = loop_extents(plan, definition), definition.size_facts()
        positions = relations.positions_from_leaves(plan.relations, extents, {axis: axis.var for axis in plan.leaves})
        for axis in plan.leaves:
            facts = facts.within(axis.var, make.ZERO, extents[axis])
        values = {axis.var: positions[axis] for axis in definition.axes}
        return definition.map(lambda expr: self._simplify(substitute(expr, values), facts)), facts

    def _core_in_loops(self, core: Tensor, indices: Sequence[Expr], facts: Facts) -> Definition:
        definition = self.expanded(core)
        values = {axis.var: index for axis, index in zip(definition.axes, indices, strict=True)}
        moved = replace(definition.map(lambda expr: substitute(expr, values)), axes=())
        for axis, (start, extent) in moved.ranges.items():
            facts = facts.within(axis.var, start, make.op("add", start, extent))
        return moved.map(lambda expr: self._simplify(expr, facts))

    def _core_read(self, definition: Definition, core: Tensor) -> Load:
        return next(load for load in loads(*definition.values) if load.buffer in producer_of(core).outputs)

    def _reads_in_place(self, tensor: Tensor, core: Tensor) -> bool:
        loops, read = plan_of(self.schedule[tensor]).leaves, self._core_read(self._in_loops(tensor)[0], core)
        if read.buffer.shape != tuple(axis.extent for axis in loops):
            return False
        return all(i is axis.var or axis.extent is make.ONE for i, axis in zip(read.args, loops, strict=True))

    def split_at_divisions(self, tensor: Tensor, core: Tensor | None) -> None:
        """After this, groups, heads and reshapes are plain axes."""
        stage = self.schedule[tensor]
        while len(plan_of(stage).leaves) < _MAX_LOOPS:
            definition, facts = self._in_loops(tensor)
            roots = list(definition.values)
            if core is not None and any(load.buffer in producer_of(core).outputs for load in loads(*roots)):
                roots += body_of(self._core_in_loops(core, self._core_read(definition, core).args, facts))
            loops: dict[Expr, Axis] = {axis.var: axis for axis in plan_of(stage).leaves}
            divisions = (
                (loops[node.args[0]], int_value(node.args[1]) or 1)
                for node in postorder(roots)
                if is_op(node, "floordiv", "floormod") and node.args[0] in loops
            )
            for axis, divisor in divisions:
                if 1 < divisor < (extent := int_value(axis.extent) or 0) and extent % divisor == 0:
                    stage.split(axis.public, factor=divisor, names=("group", "member"))
                    break
            else:
                return

    def _read(self, load: Load, extents: Mapping[Axis, int], facts: Facts) -> Read:
        facts = facts.assume(make.all_of(make.op("lt", 0, size) for size in load.buffer.shape))  # or nothing is read
        address = Poly.of(self._simplify(unclamped(make.flatten(load.args, load.buffer.shape)), facts))
        strides: dict[Axis, int | None] = {}
        for axis in extents:
            if mentions(load, {axis.var}):
                step, rest = address.split(axis.var)
                is_even = is_invariant(step.expr()) and not mentions(rest.expr(), {axis.var})
                strides[axis] = self.sizes(step.expr()) if is_even else None
        elements = min(math.prod(extents[axis] for axis in strides), self.sizes.elements(load.buffer))
        return Read(load, address, strides, elements)


def first_tensor(made: Tensor | list[Tensor]) -> Tensor:
    """One tensor of a stage that a primitive has made, which may have several."""
    return made[0] if isinstance(made, list) else made
