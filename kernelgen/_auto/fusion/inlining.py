"""Decides which stages are computed where they are read, and so never stored.

Readers come first. Each stage is followed to the distinct places where stored stages would evaluate
it, and it is inlined only while those are few, so no chain takes exponential time.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kernelgen._auto.analysis.describe import body_of
from kernelgen._auto.analysis.sizes import Sizes, operations_in
from kernelgen._auto.costs import CLAMP_OPERATIONS, STORING_OPERATIONS
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, is_op
from kernelgen._core.ir.walk import always_evaluated, loads, postorder, substitute, variables
from kernelgen._language.schedule.plan import Plan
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


def stages_to_inline(
    plans: Sequence[Plan], whole: Collection[Plan], sizes: Sizes, gathers_windows: bool, most_arrays: int
) -> list[Plan]:
    """`whole` are the stages that must be stored. `most_arrays` is how many one kernel can be passed."""
    costs, simplify, facts = _costs(plans, whole), Simplifier(), Facts()
    places: dict[Buffer, dict[_Evaluation, None]] = {}
    nodes: dict[Definition, int] = {}
    arrays: dict[Definition, set[Buffer]] = {}
    inlined, used_as_indices = [], set[Buffer]()
    for plan in reversed(plans):
        if (definition := plan.definition) is None:
            continue
        roots = body_of(definition)
        size = sum(1 for _ in postorder(roots))
        found = list(dict.fromkeys(place for output in plan.outputs for place in places.pop(output, ())))
        may_inline = plan not in whole and definition.reduction is None and len(found) <= _MAX_PLACES
        # The check of an index repeats it, in branches that can share nothing.
        may_inline &= used_as_indices.isdisjoint(plan.outputs) or costs.get(plan.outputs[0], 0) <= _MAX_INDEX_COST
        used_as_indices.update(inner.buffer for load in loads(*roots) for inner in loads(*load.args))
        fits = all(nodes[place.reader] + size * len(found) <= _MAX_NODES for place in found)
        # Half of them, since a reduction shares a kernel with its epilogue.
        inputs = set(definition.inputs)
        for read in (arrays[place.reader] for place in found):
            fits &= len(read.difference(plan.outputs) | inputs) <= max(len(read), most_arrays // 2 - 1)
        is_gathered = gathers_windows and len(found) == 1 and _only_pads(definition) and _is_operand(found[0], sizes)
        if may_inline and fits and (is_gathered or _pays(definition, found, costs[plan.outputs[0]], sizes)):
            inlined.append(plan)
        else:
            found = [_Evaluation(definition, tuple(axis.var for axis in definition.axes), 0)]
        certain = set(always_evaluated(roots, lambda node: node.is_pure))
        for place in found:
            nodes[place.reader] = nodes.get(place.reader, 0) + size
            arrays[place.reader] = arrays.get(place.reader, set()).difference(plan.outputs) | inputs
            values = {axis.var: index for axis, index in zip(definition.axes, place.indices, strict=True)}
            for load in loads(*roots):
                indices = tuple(simplify(substitute(index, values), facts) for index in load.args)
                conditions = place.conditions + (load not in certain)
                places.setdefault(load.buffer, {})[_Evaluation(place.reader, indices, conditions)] = None
    return inlined[::-1]


def _costs(plans: Sequence[Plan], whole: Collection[Plan]) -> dict[Buffer, int]:
    """What each element costs if everything before it is inlined too, as far as that matters."""
    costs: dict[Buffer, int] = {}
    passed_on: dict[Buffer, int] = {}
    for plan in plans:
        if plan.definition and not plan.definition.reduction:
            values = plan.definition.values
            cost = operations_in(values) + sum(passed_on.get(load.buffer, 0) for load in loads(*values))
            cost += CLAMP_OPERATIONS * sum(
                is_op(node, "min", "max") and node.dtype.is_index for node in postorder(values)
            )
            cost += max(len(loads(*values)) - 1, 0)
            costs.update(dict.fromkeys(plan.outputs, min(cost, _MAX_COST)))
            if plan not in whole:
                passed_on.update(dict.fromkeys(plan.outputs, min(cost, _MAX_COST)))
    return costs


def _pays(definition: Definition, places: Sequence[_Evaluation], cost: int, sizes: Sizes) -> bool:
    if any(sum(1 for _ in postorder(place.indices)) > _MAX_INDEX_NODES for place in places):
        return False
    if any(value.has_branch for value in definition.values) and any(p.conditions >= _MAX_CONDITIONS for p in places):
        return False
    elements = max(sizes.elements(definition.outputs[0]), 1)
    distinct = {(place.reader, place.indices): place for place in places}.values()
    repeats = sum(_evaluations(place, elements, sizes) for place in distinct) / elements
    if cost * (repeats - 1) <= STORING_OPERATIONS:
        return True
    # Under a condition, small integers are one field of packed weights, which is unpacked where it is multiplied.
    is_field = all(value.dtype.is_integer and value.dtype.itemsize == 1 for value in definition.values)
    if is_field and cost <= STORING_OPERATIONS and all(p.conditions and _is_operand(p, sizes) for p in places):
        return True
    return len(places) == 1 and _is_packed_anyway(places[0], sizes)


def _extents(definition: Definition, sizes: Sizes) -> dict[Var, int]:
    return {axis.var: sizes(extent) for axis, (_, extent) in definition.ranges.items()}


def _evaluations(place: _Evaluation, elements: int, sizes: Sizes) -> int:
    extents, used = _extents(place.reader, sizes), variables(*place.indices)
    points = math.prod(extents.values())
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


def _is_packed_anyway(place: _Evaluation, sizes: Sizes) -> bool:
    """An operand of a contraction is copied once, and its arithmetic goes with the copy."""
    return _is_operand(place, sizes) and _is_one_to_one(place)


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
