"""Decides which stages are computed where they are read, and so never stored.

Readers come first. Each stage is followed to the distinct places where stored stages would evaluate
it, and it is inlined only while those are few, so no chain takes exponential time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernelgen._auto import costs
from kernelgen._auto.analysis.describe import body_of
from kernelgen._auto.analysis.sizes import Sizes, operations_in
from kernelgen._auto.fusion.broadcasts import length
from kernelgen._auto.fusion.grouping import Limits
from kernelgen._auto.fusion.restating import ShortExtents
from kernelgen._core.arith.division import unwrapped
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Var, int_value, is_op
from kernelgen._core.ir.walk import always_evaluated, loads, postorder, rewrite, substitute, variables
from kernelgen._language.schedule.operands import has_effects
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Definition

# These keep compiling quick, and are no model of the device. Costs are in operations.
_MAX_PLACES, _MAX_COST, _MAX_INDEX_COST = 32, 1000, 12
# Limits on one stored stage's expression, and on the indices and conditions that pile up in it.
_MAX_NODES, _MAX_INDEX_NODES, _MAX_CONDITIONS = 1500, 60, 3


class _Evaluation(NamedTuple):
    """A stored stage evaluates an element there, under some conditions."""

    reader: Definition
    indices: tuple[Expr, ...]
    conditions: int


class Inlining:
    """`whole` are the stages that must be stored, and `passing` the broadcasts that are only reduced again."""

    def __init__(
        self,
        plans: Sequence[Plan],
        whole: Collection[Plan],
        sizes: Sizes,
        limits: Limits,
        passing: Collection[Buffer],
        short: ShortExtents,
    ) -> None:
        self._sizes, self._limits, self._passing, self._short = sizes, limits, passing, short
        self._costs, self._simplify = self._costs_of(plans, whole), Simplifier()
        # The few numbers that the definition itself gives, such as the directions of a lattice.
        self._tables: dict[Buffer, Definition] = {}
        for plan in plans:
            if (
                (own := plan.definition)
                and not own.reduction
                and plan not in whole
                and self._tables.keys() >= {*own.inputs}
            ):
                self._tables.update(
                    dict.fromkeys(plan.outputs if length(own, own.axes) <= costs.MAX_WRITTEN_TERMS else (), own)
                )
        # Producers first; and the short axes of stored stages whose positions are computed side by side.
        self.inlined: list[Plan] = []
        self.unrolled: set[Axis] = set()
        self._places: dict[Buffer, dict[_Evaluation, None]] = {}
        # For each stored stage so far: the size of its expression, and the arrays that it reads.
        self._nodes: dict[Definition, int] = {}
        self._arrays: dict[Definition, set[Buffer]] = {}
        self._used_as_indices = set[Buffer]()
        for plan in reversed(plans):
            if plan.definition is not None:
                self._decide(plan, plan.definition, plan not in whole and plan.definition.reduction is None)

    def _decide(self, plan: Plan, definition: Definition, may_inline: bool) -> None:
        places = list(dict.fromkeys(place for output in plan.outputs for place in self._places.pop(output, ())))
        is_folded = may_inline and all(self._folds_away(definition, place) for place in places)
        # The check of an index repeats it, in branches that can share nothing.
        is_index = not self._used_as_indices.isdisjoint(plan.outputs)
        may_inline &= not is_index or self._costs.get(plan.outputs[0], 0) <= _MAX_INDEX_COST
        self._used_as_indices.update(
            inner.buffer for load in loads(*body_of(definition)) for inner in loads(*load.args)
        )
        if is_folded or (may_inline and self._fits(definition, places) and self._pays(definition, places)):
            self.inlined.insert(0, plan)
        else:
            unrolled = self._axes_to_unroll(definition)
            self.unrolled.update(unrolled)
            positions = [
                map(make.index, range(self._sizes(a.extent))) if a in unrolled else [a.var] for a in definition.axes
            ]
            places = [_Evaluation(definition, indices, 0) for indices in itertools.product(*positions)]
        for place in places:
            self._follow(definition, place)

    def _folds_away(self, definition: Definition, place: _Evaluation) -> bool:
        """As a table does at a constant index, and a stack, which leaves a read of one of its parts."""
        kinds = Const | Load if any(value.has_branch for value in definition.values) else Const
        return all(isinstance(root, kinds) for root in self._body_at(definition, place))

    def _follow(self, definition: Definition, place: _Evaluation) -> None:
        """Notes what a stage reads where it is evaluated."""
        roots, reader = self._body_at(definition, place), place.reader
        self._nodes[reader] = self._nodes.get(reader, 0) + _size(roots)
        self._arrays[reader] = self._arrays.get(reader, set()).difference(definition.outputs) | {*definition.inputs}
        certain = set(always_evaluated(roots, lambda node: node.is_pure))
        values = {axis.var: index for axis, index in zip(definition.axes, place.indices, strict=True)}
        for load in loads(*roots):
            indices = tuple(self._simplify(substitute(index, values), Facts()) for index in load.args)
            conditions = place.conditions + (load not in certain)
            self._places.setdefault(load.buffer, {})[_Evaluation(reader, indices, conditions)] = None

    def _body_at(self, definition: Definition, place: _Evaluation) -> Sequence[Expr]:
        """Without the choices and look-ups that constant indices settle."""
        known = {a.var: i for a, i in zip(definition.axes, place.indices, strict=True) if isinstance(i, Const)}
        roots = body_of(definition)
        if not known or not (any(root.has_branch for root in roots) or self._tables.keys() & definition.inputs):
            return roots
        return [self._simplify(rewrite(substitute(root, known), self._looked_up), Facts()) for root in roots]

    def _looked_up(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in self._tables and all(isinstance(i, Const) for i in node.args):
            table = self._tables[node.buffer]
            value = self._body_at(table, _Evaluation(table, node.args, 0))[table.outputs.index(node.buffer)]
            return value if isinstance(value, Const) else node
        return node

    def _axes_to_unroll(self, definition: Definition) -> list[Axis]:
        short, elements = self._short.get(definition.outputs[0], ()), self._sizes.elements(definition.outputs[0])
        unrolled: list[Axis] = []
        for axis in reversed(definition.axes) if short else ():
            extent, together = length(definition, [axis]), length(definition, [axis, *unrolled])
            is_short = extent > 1 and (extent in short or extent <= costs.MAX_COORDINATES)
            if is_short and together <= min(costs.MAX_SHORT_AXIS, elements / costs.LEAST_LONG_AXIS):
                unrolled.append(axis)
        # Vectors need a long axis to be left, which an array of many short ones does not have.
        is_left = any(length(definition, [a]) > costs.MAX_COORDINATES for a in definition.axes if a not in unrolled)
        return unrolled if is_left else []

    def _copies(self, reader: Definition) -> int:
        """How many statements a stored stage has."""
        return math.prod(self._sizes(axis.extent) for axis in reader.axes if axis in self.unrolled)

    def _fits(self, definition: Definition, places: Sequence[_Evaluation]) -> bool:
        """Whether each statement stays quick to compile, and each kernel can be passed its arrays."""
        if sum(1 / self._copies(place.reader) for place in places) > _MAX_PLACES:
            return False
        size = sum(_size(self._body_at(definition, place)) for place in places)
        for reader in dict.fromkeys(place.reader for place in places):
            # Half of the arrays, since a reduction shares a kernel with its epilogue.
            arrays, most = self._arrays[reader], self._limits.arrays // 2 - 1
            if len(arrays.difference(definition.outputs) | {*definition.inputs}) > max(len(arrays), most):
                return False
            if self._nodes[reader] + size > _MAX_NODES * math.sqrt(self._copies(reader)):
                return False
        return True

    def _costs_of(self, plans: Sequence[Plan], whole: Collection[Plan]) -> dict[Buffer, int]:
        """What each element costs if everything before it is inlined too, as far as that matters."""
        found: dict[Buffer, int] = {}
        passed_on: dict[Buffer, int] = {}
        for plan in plans:
            if plan.definition and not plan.definition.reduction:
                values, elements = plan.definition.values, self._sizes.elements(plan.outputs[0])
                reads = loads(*values)
                # What is spread along a short axis is better stored before that.
                inherited = [
                    passed_on.get(read.buffer, 0)
                    for read in reads
                    if read.buffer not in self._short or self._sizes.elements(read.buffer) >= elements
                ]
                cost = operations_in(values) + sum(inherited) + max(len(reads) - 1, 0)
                cost += costs.CLAMP_OPERATIONS * sum(
                    is_op(n, "min", "max") and n.dtype.is_index for n in postorder(values)
                )
                found.update(dict.fromkeys(plan.outputs, min(cost, _MAX_COST)))
                if plan not in whole:
                    passed_on.update(dict.fromkeys(plan.outputs, min(cost, _MAX_COST)))
        return found

    def _pays(self, definition: Definition, places: Sequence[_Evaluation]) -> bool:
        sizes, output = self._sizes, definition.outputs[0]
        is_operand = len(places) == 1 and _is_operand(places[0], sizes)
        if is_operand and self._limits.gathers_windows and _only_pads(definition):
            return True
        if any(_size(place.indices) > _MAX_INDEX_NODES for place in places):
            return False
        nested = [place for place in places if place.conditions >= _MAX_CONDITIONS]
        if any(root.has_branch for place in nested for root in self._body_at(definition, place)):
            return False
        # A vector runs a check lane by lane, which each unrolled position would spell out again.
        unrolled = [place for place in places if self._copies(place.reader) > 1]
        if any(has_effects(self._body_at(definition, place)) for place in unrolled):
            return False
        # Formulas that an index chooses among, inside other such formulas, multiply in number.
        if any(_has_formulas(self._body_at(definition, place)) for place in places if place.conditions and places[1:]):
            return False
        cost, elements = self._costs[output], max(sizes.elements(output), 1)
        distinct = {(place.reader, place.indices): place for place in places}.values()
        counts = [_evaluations(place, output, sizes) / self._copies(place.reader) for place in distinct]
        if cost * (sum(counts) / elements - 1) <= costs.STORING_OPERATIONS:
            return True
        # Under a condition, small integers are one field of packed weights, which is unpacked where it is multiplied.
        is_field = all(value.dtype.is_integer and value.dtype.itemsize == 1 for value in definition.values)
        if (
            is_field
            and cost <= costs.STORING_OPERATIONS
            and all(p.conditions and _is_operand(p, sizes) for p in places)
        ):
            return True
        # An operand of a contraction is copied once, and its arithmetic goes with the copy.
        if is_operand and _is_one_to_one(places[0]):
            return True
        if len({place.reader for place in places}) < 2:  # so it can stay in a tile of its reader's kernel
            return False
        passes = [
            1 if _is_operand(place, sizes) and _is_one_to_one(place) else count / elements
            for place, count in zip(distinct, counts, strict=True)
        ]
        return output in self._passing and max(passes) <= 2 and cost * (sum(passes) - 1) <= self._storing_whole(output)

    def _storing_whole(self, buffer: Buffer) -> float:
        """What an element costs in operations. A broadcast that no cache holds may not fit in memory either."""
        size = self._sizes.elements(buffer) * buffer.dtype.itemsize
        is_cached = size <= max(self._limits.cache_bytes, self._limits.resident_bytes)
        is_fixed = int_value(make.product(buffer.shape)) is not None
        return self._limits.storing_operations(size, buffer.dtype.itemsize) if is_cached and is_fixed else math.inf


def _has_formulas(roots: Sequence[Expr]) -> bool:
    """Whether an index chooses between sides that both have arithmetic of their own, as in a butterfly."""
    choices = (node.args for node in postorder(roots) if is_op(node, "select") and is_op(node.args[0], "eq"))
    return any(test.is_pure and all(operations_in([side]) > 1 for side in sides) for test, *sides in choices)


def _size(roots: Sequence[Expr]) -> int:
    return sum(1 for _ in postorder(roots))


def _extents(definition: Definition, sizes: Sizes) -> dict[Var, int]:
    return {axis.var: sizes(extent) for axis, (_, extent) in definition.ranges.items()}


def _evaluations(place: _Evaluation, buffer: Buffer, sizes: Sizes) -> int:
    extents, used = _extents(place.reader, sizes), variables(*place.indices)
    # Symbolic sizes that every call makes equal may have different guesses.
    symbolic = {axis.var for axis in place.reader.axes if int_value(axis.extent) is None}
    for index, size in zip(place.indices, buffer.shape, strict=True):
        moving = [atom for atom in unwrapped(index, size).atoms if not is_invariant(atom)]
        if len(moving) == 1 and isinstance(var := moving[0], Var) and var in symbolic and int_value(size) is None:
            extents[var] = min(extents[var], sizes(size))
    points, elements = math.prod(extents.values()), max(sizes.elements(buffer), 1)
    # Under a condition, as in a concatenation, each element may be read just once.
    is_once = place.conditions and _is_one_to_one(place) and all(var in used for var, n in extents.items() if n > 1)
    return min(points, elements) if is_once else points


def _is_one_to_one(place: _Evaluation) -> bool:
    """Whether no index slides a window or repeats elements."""
    reduced = {axis.var for axis in place.reader.reduction_axes}
    for index in place.indices:
        moving = [var for var in variables(index) if var.dtype.is_index]
        if not index.is_pure or 0 < len(reduced.intersection(moving)) < len(moving):
            return False
    return all(isinstance(atom, Var) for index in place.indices for atom in Poly.of(index).atoms) or any(
        is_op(node, "floormod") for node in postorder(place.indices)
    )


def _only_pads(definition: Definition) -> bool:
    value = definition.values[0]
    return (
        is_op(value, "select") and isinstance(value.args[1], Load) and value.args[0].is_pure and value.args[2].is_pure
    )


def _is_operand(place: _Evaluation, sizes: Sizes) -> bool:
    extents, used = _extents(place.reader, sizes), set(variables(*place.indices))
    reduced = {axis.var for axis in place.reader.reduction_axes if extents[axis.var] > 1}
    data = {axis.var for axis in place.reader.axes if extents[axis.var] > 1}
    others = [set(variables(load)) for load in loads(*place.reader.values)]
    has_partner = any(other & (data - used) and (data & used) - other for other in others)
    return bool(reduced) and reduced <= used and has_partner
