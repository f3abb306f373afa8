"""Restates definitions so that less has to be stored or repeated, before anything is inlined.

Short reductions are written out, reductions of one broadcast share a pass, and a costly scalar gets a stage.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Sequence

from kernelgen._auto import costs
from kernelgen._auto.analysis.describe import body_of, first_tensor
from kernelgen._auto.analysis.sizes import Sizes, operations_in
from kernelgen._auto.fusion.broadcasts import (
    Broadcasts,
    is_short_reduction,
    largest_read,
    length,
    reusing_axes,
    stacked_axes,
)
from kernelgen._auto.machine import Machine
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.ir.expr import Buffer, is_op
from kernelgen._core.ir.walk import always_evaluated, loads, postorder
from kernelgen._language.schedule import merging
from kernelgen._language.schedule.operands import depending, has_effects, is_indexing, largest_parts
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.planning import paths_of
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.schedule.stage import plan_of
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.tensor import Tensor, tensor_of

# For some stages, the extents of the short axes that they or their producers have a formula for each position of.
ShortExtents = dict[Buffer, frozenset[float]]


def restate(s: Schedule, plans: Sequence[Plan], broadcasts: Broadcasts, sizes: Sizes) -> ShortExtents:
    """`plans` are those that may change."""
    untouched = [plan for plan in plans if plan.definition and not (plan.relations or plan.marks or plan.inlined_by)]
    written: dict[Plan, set[float]] = {}
    for plan in untouched:
        if extents := _extents_to_write_out(plan, broadcasts, sizes):
            s[tensor_of(plan.outputs[0])].write_out()
            written[plan] = extents
    for siblings in _siblings(s, untouched, broadcasts):
        unrolled = [axis.public for axes in siblings.values() for axis in axes]
        s.merge([tensor_of(plan.outputs[0]) for plan in siblings], unrolled, role="merged")
    for plan in untouched:
        _store_costly_scalars(s, plan, sizes)
    _cut_reductions_of_huge_products(s, untouched, sizes)
    short: ShortExtents = {}
    for plan in planning_of(s).plans:
        if (definition := plan.definition) and not definition.reduction and plan in untouched:
            stacked = [length(definition, [axis]) for axis in stacked_axes(definition)]
            own = frozenset([*written.get(plan, ()), *stacked]).union(*(short.get(b, ()) for b in definition.inputs))
            short.update(dict.fromkeys(plan.outputs if own else (), own))
    return short


def _extents_to_write_out(plan: Plan, broadcasts: Broadcasts, sizes: Sizes) -> set[float]:
    """Those of a short reduction, and of the axes that share its terms. Empty where a contraction's tiles do better."""
    definition = plan.definition
    if not definition or not is_short_reduction(definition, sizes) or not (read := largest_read(definition, sizes)):
        return set()
    terms, sharing = definition.reduction_axes, reusing_axes(definition, read)
    count, is_broadcast = length(definition, terms), broadcasts.is_broadcast(plan.outputs[0], costs.MAX_SHORT_AXIS)
    is_product = all(is_op(value, "mul") and len(set(value.args)) > 1 for value in definition.values)
    if is_broadcast or length(definition, sharing) > costs.MAX_SHORT_AXIS:
        # Matrix instructions and register tiles soon win at a plain sum of products, or where results are stored.
        is_few = count <= costs.MAX_COORDINATES or (plan.outputs[0] in broadcasts.paired and not is_product)
        return {count} if is_broadcast and is_few else set()
    is_row = any(axis.var is index for axis in terms for index in read.args[-1:])
    if is_product and is_row and length(definition, [*terms, *sharing]) > costs.MAX_SHORT_AXIS:
        return set()  # a contraction needs no gathers for such rows, and far less source
    is_small = length(definition, [*terms, *sharing]) <= costs.MAX_WRITTEN_TERMS
    return {length(definition, [axis]) for axis in (*terms, *sharing)} if is_small else set()


def _siblings(s: Schedule, plans: Collection[Plan], broadcasts: Broadcasts) -> list[dict[Plan, list[Axis]]]:
    """Sets of reductions that can share the terms of a broadcast, each with its short axes."""
    everything = planning_of(s).plans
    paths = paths_of(everything)
    reached: dict[Buffer, set[Buffer]] = {}
    found: list[tuple[object, set[Buffer], dict[Plan, list[Axis]]]] = []
    for plan in everything:
        shared = set[Buffer]().union(*(reached.get(buffer, ()) for buffer in plan.inputs))
        if plan.outputs[0] in broadcasts.paired:
            reached.update(dict.fromkeys(plan.outputs, shared | set(plan.outputs)))
        elif shared and plan in plans and plan.definition and merging.is_mergeable(plan.definition):
            short = _short_results(plan.definition)
            earlier = merging.producers_of([plan], everything)
            # Reductions that wait for different others stay apart, or two merged stages might each need the other.
            waits = {each for each in earlier[:-1] if each.definition is None and not each.is_input}
            waits |= {each for each in earlier[:-1] if any(each in members for *_, members in found)}
            key = merging.loop_shape(plan.definition, short), waits, paths[plan]
            for other, theirs, members in found:
                if other == key and shared & theirs and _results({**members, plan: short}) <= costs.MAX_MERGED:
                    members[plan] = short
                    break
            else:
                found.append((key, shared, {plan: short}))
    return [members for *_, members in found if len(members) > 1 or any(members.values())]


def _short_results(definition: Definition) -> list[Axis]:
    short: list[Axis] = []
    for axis in reversed(definition.axes):
        if 1 < length(definition, [axis]) <= costs.MAX_COORDINATES or _is_shared_along(definition, axis):
            short += [axis] * (length(definition, [*short, axis]) <= costs.MAX_MERGED)
    return short


def _is_shared_along(definition: Definition, axis: Axis) -> bool:
    is_last = axis is definition.axes[-1] and any(axis.var in read.args[-1:] for read in loads(*definition.values))
    return is_last and length(definition, [axis]) > 1 and len(definition.axes) > 1


def _results(members: dict[Plan, list[Axis]]) -> float:
    return sum(len(p.outputs) * length(p.definition, short) for p, short in members.items() if p.definition)


def _cut_reductions_of_huge_products(s: Schedule, plans: Collection[Plan], sizes: Sizes) -> None:
    """Pieces of their rows fit a tile where whole rows do not, as with the distances among many long vectors."""
    readers = collections.Counter(buffer for plan in planning_of(s).plans for buffer in plan.inputs)
    products, size = set[Buffer](), costs.GPU_ROW_PIECE if Machine().capabilities.is_gpu else costs.ROW_PIECE
    for plan in plans:
        definition, output = plan.computed(plan.producer.origin), plan.outputs[0]
        reads = [read for read in loads(*definition.values) if read.buffer in products]
        is_huge = sizes.elements(output) >= costs.LEAST_HUGE_ELEMENTS and readers[output] == 1 and not plan.is_output
        if is_huge and (definition.reduction or reads):
            products.add(output)
        elif len(reads) == 1 and reads[0].args and merging.is_mergeable(definition):
            *others, last = (next((a for a in definition.reduction_axes if a.var is i), None) for i in reads[0].args)
            if last and not reusing_axes(definition, reads[0]) and sizes(last.extent) > 2 * size:
                piece, _ = s[tensor := tensor_of(output)].split(last.public, size, names=("piece", "term"))
                tensor = first_tensor(s.rfactor(tensor, piece, role="per_piece"))
                for axis in filter(None, others):
                    tensor = first_tensor(s.rfactor(tensor, axis.public, factor_axis=-1, role="per_row"))
                _compute_in_pieces(s, tensor, products)


def _compute_in_pieces(s: Schedule, reader: Tensor, products: Collection[Buffer]) -> None:
    """The pieces become an axis of the product too, since a register tile needs columns that are not cut."""
    definition = plan_of(s[reader]).definition
    assert definition is not None
    reads = [read for read in loads(*definition.values) if read.buffer in products]
    is_plain = len(reads) == 1 and reads[0] in always_evaluated(definition.values, lambda node: node.is_pure)
    if is_plain and all(index.is_pure for index in reads[0].args) and not reusing_axes(definition, reads[0]):
        source = tensor_of(reads[0].buffer)
        made = first_tensor(s.pack(source, "global", reader, s[reader].leaf_iter_vars, recompute=True))
        if not s[made].op.reduce_axis:
            _compute_in_pieces(s, made, products)


def _store_costly_scalars(s: Schedule, plan: Plan, sizes: Sizes) -> None:
    """Arithmetic on single elements has no stages, so it would be repeated for each element of an array."""
    definition = plan.definition
    assert definition is not None
    roots = body_of(definition)
    points = math.prod(sizes(extent) for _, extent in definition.ranges.values())
    if points < costs.LEAST_LONG_AXIS or operations_in(roots) < costs.LEAST_STORED_SCALAR or has_effects(roots):
        return
    varying = depending(definition.values, lambda index: not is_invariant(index))
    for part in largest_parts(definition.values, varying):
        is_costly = not is_indexing(part) and operations_in([part]) >= costs.LEAST_STORED_SCALAR
        is_left = plan.definition is definition or part in postorder(body_of(plan.computed(definition.origin)))
        if is_costly and is_left and loads(part):
            s.pack(tensor_of(loads(part)[0].buffer), "global", tensor_of(plan.outputs[0]), [], role="scalar")
