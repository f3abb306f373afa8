"""Decides which stored stages share a kernel.

A reduction first joins its epilogue. Then, readers first, each stage joins the group that holds all
of its readers, if it can be cut along the same axes and a tile stays small.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kernelgen._auto import costs
from kernelgen._auto.analysis.describe import Analysis, unclamped
from kernelgen._auto.analysis.plans import open_plans
from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.fusion.groups import Follower, Group
from kernelgen._core.arith.division import unwrapped
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, int_value
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.tensor.axis import Axis, axis_of
from kernelgen._language.tensor.tensor import Tensor, producer_of, tensor_of

_MAX_UNITS = 12


@dataclass(frozen=True)
class Limits:
    """What a target asks of a fused kernel."""

    # The most that one tile may store, and the fewest tiles that keep the device busy.
    tile_bytes: int
    tiles: int
    # A kernel of no more points than this may have fewer tiles.
    serial_points: int
    # The least length of a tile along the output's last axis, so that accesses are contiguous.
    row: int
    # An operand that stays in fast memory while every tile of a contraction reads it.
    resident_bytes: int
    # A contraction gathers the windows of a convolution itself, and can pad them on the way.
    gathers_windows: bool = False
    # How many one kernel can be passed.
    arrays: int = 128
    # The fewest rows that a tile with a contraction has.
    contraction_rows: int = 1
    # The cache that all cores share.
    cache_bytes: int = 0

    def storing_operations(self, size: int, itemsize: int) -> int:
        """What it costs to store an element of an array of so many bytes, and to load it in a later kernel."""
        is_near = size <= self.resident_bytes
        return costs.STORING_OPERATIONS if is_near else costs.FAR_BYTE_OPERATIONS * itemsize


def find_units(analysis: Analysis, whole: Collection[Plan]) -> list[Unit]:
    """Producers first."""
    stored = [plan for plan in open_plans(analysis.schedule) if plan.definition and not plan.inlined_by]
    definitions = {plan: analysis.expanded(tensor_of(plan.outputs[0])) for plan in stored}
    readers: dict[Buffer, list[Plan]] = {}
    live, cores = [], dict[Plan, Plan]()
    for plan in reversed(stored):
        own = list(dict.fromkeys(reader for output in plan.outputs for reader in readers.get(output, ())))
        if not own and plan not in whole:
            continue
        for buffer in definitions[plan].inputs:
            readers.setdefault(buffer, []).append(plan)
        live.append(plan)
        is_candidate = definitions[plan].reduction and len(own) == 1 and plan not in whole
        if is_candidate and analysis.is_epilogue(definitions[own[0]], definitions[plan]):
            rivals = [plan, cores.get(own[0], plan)]
            cores[own[0]] = max(rivals, key=lambda each: _terms(each, analysis))

    def tensor(plan: Plan) -> Tensor:
        return tensor_of(plan.outputs[0])

    absorbed = set(cores.values())
    return [
        analysis.prepare(tensor(plan), tensor(cores[plan]) if plan in cores else None)
        for plan in reversed(live)
        if plan not in absorbed
    ]


def _terms(plan: Plan, analysis: Analysis) -> int:
    assert plan.definition is not None and plan.definition.reduction is not None
    return analysis.sizes(make.product(plan.definition.reduction.extents))


def find_groups(units: Sequence[Unit], whole: Collection[Buffer], limits: Limits) -> list[Group]:
    """Producers first."""
    readers: dict[Buffer, dict[Unit, None]] = {}
    homes: dict[Unit, Unit] = {}
    groups: dict[Unit, Group] = {}
    for unit in reversed(units):
        outputs = producer_of(unit.tensor).outputs
        own = list(dict.fromkeys(reader for output in outputs for reader in readers.get(output, ())))
        roots = list(dict.fromkeys(homes[reader] for reader in own))
        may_join = len(roots) == 1 and outputs[0] not in whole and not unit.is_stepped and not roots[0].is_stepped
        joined = _joined(groups[roots[0]], unit, own) if may_join else None
        if joined is not None and _is_better(joined, groups[roots[0]], limits):
            groups[roots[0]], homes[unit] = joined, roots[0]
        else:
            groups[unit], homes[unit] = Group.of(unit), unit
        for read in (*unit.reads, *unit.terms):
            readers.setdefault(read.buffer, {})[unit] = None
    return list(groups.values())[::-1]


def _joined(group: Group, unit: Unit, readers: Sequence[Unit]) -> Group:
    followers: dict[Axis, Follower] = {}
    for axis in group.tile_axes:
        if follower := _follower(unit, {reader: group.followers[reader][axis] for reader in readers}):
            followers[axis] = follower
    return Group([*group.units, unit], list(followers), group.followers | {unit: followers})


def _follower(unit: Unit, readers: dict[Unit, Follower]) -> Follower | None:
    """How a unit moves with one axis of the output, given how its readers do."""
    outputs = producer_of(unit.tensor).outputs
    reads = [(r, read.load) for r in readers for read in (*r.reads, *r.terms) if read.buffer in outputs]
    for dimension, axis in enumerate(axis_of(each) for each in unit.tensor.op.axis):
        indices = [(reader, unwrapped(unclamped(load.args[dimension]), axis.extent)) for reader, load in reads]
        found = [_moved(index, reader, readers[reader]) for reader, index in indices]
        spans = [span for span in found if span is not None]
        if axis in unit.long_axes and len(spans) == len(found) and len({span.scale for span in spans}) == 1:
            return Follower(axis, spans[0].scale, min(s.first for s in spans), max(s.last for s in spans))
    return None


def _moved(index: Poly, reader: Unit, follower: Follower) -> Follower | None:
    """The span of an index that is a multiple of the reader's axis, plus an offset or a window."""
    coefficient, rest = index.split(follower.axis.var)
    if (step := coefficient.constant or 0) <= 0:
        return None
    first, last = step * follower.first, step * follower.last
    for axis, (start, extent) in reader.core_definition.ranges.items() if reader.core_definition else ():
        coefficient, rest = rest.split(axis.var)
        factor, begin, count = coefficient.constant, int_value(start), int_value(extent)
        if factor == 0:
            continue
        if factor is None or begin is None or count is None:
            return None
        ends = factor * begin, factor * (begin + count - 1)
        first, last = first + min(ends), last + max(ends)
    if rest.constant is None:
        return None
    return Follower(follower.axis, step * follower.scale, first + rest.offset, last + rest.offset)


def _is_better(joined: Group, before: Group, limits: Limits) -> bool:
    root, unit = joined.root, joined.units[-1]
    lost = [axis for axis in before.tile_axes if axis not in joined.tile_axes]
    is_serial = joined.points <= limits.serial_points
    if len(joined.units) > _MAX_UNITS or any(each.ragged for each in joined.units):
        return False
    if unit.is_pairwise and not is_serial:  # it stores little for its work, which needs vectors and threads of its own
        return False
    # Stages that stay in the kernel count too, since one that does not fit on the chip gets a workspace.
    if len({read.buffer for each in joined.units for read in (*each.reads, *each.terms)}) + 2 > limits.arrays:
        return False
    if lost and not is_serial:
        if before.has_halo or (before.members and len(before.tile_axes) < len(root.long_axes)):
            return False
        keeps_rows = all(root.axes.index(a) < root.axes.index(lost[0]) for a in joined.tile_axes)
        rereads_all = unit.core is not None and not unit.is_contraction and 2 * unit.points >= root.elements
        if not (keeps_rows or rereads_all):
            return False
    tile = {axis: min(root.extents[axis], limits.row if axis is root.long_axes[-1] else 1) for axis in joined.tile_axes}
    has_contraction = any(each.is_contraction for each in joined.units)
    for axis in joined.tile_axes[-1:] if has_contraction else ():
        tile[axis] = min(root.extents[axis], max(tile[axis], limits.contraction_rows))
    needs_tiles = (lost or has_contraction) and not is_serial
    if joined.bytes(tile) > limits.tile_bytes or (needs_tiles and joined.sure_count(tile) < limits.tiles):
        return False
    if has_contraction:
        return _contractions_gain(joined, limits)
    tile = joined.grown(tile, limits.tile_bytes, 1 if is_serial else limits.tiles)
    saved = sum(each.elements * limits.storing_operations(each.bytes, each.itemsize) for each in joined.members)
    return joined.repeated_operations(tile) <= saved


def _contractions_gain(group: Group, limits: Limits) -> bool:
    """Every tile of rows reads a contraction's other operand again, which must cost less than fusing saves."""
    unit = group.units[-1]
    is_cut_everywhere = len(group.tile_axes) == len(group.root.axes) and group.root.core is None
    if group.has_halo or not group.tile_axes or is_cut_everywhere:
        return False
    saved = (unit.elements if unit.is_contraction else unit.points) * unit.itemsize
    has_rows = any(each.core is not None and not each.is_contraction for each in group.units)
    for each in filter(lambda each: each.is_contraction, group.units):
        followed = [group.followers[each][axis].axis for axis in group.tile_axes]
        if followed[-1] is each.axes[-1]:
            return False
        others = [term for term in each.terms if followed[-1] not in term.strides]
        total = sum(term.bytes for term in others)
        one_batch = sum(term.bytes // each.size(a for a in followed if a in term.strides) for term in others)
        is_resident = has_rows and one_batch <= limits.resident_bytes
        if not others or not (is_resident or saved >= costs.FUSION_MARGIN * max(total, limits.tile_bytes)):
            return False
    return True
