"""The stages of a group, inside the block that computes one tile of its output."""

from __future__ import annotations

import math
from collections.abc import Iterator

from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.fusion.groups import Group, Tile
from kernelgen._auto.fusion.unrolling import unroll_innermost
from kernelgen._auto.gpu import accesses, costs
from kernelgen._auto.gpu.costs import WARP
from kernelgen._auto.gpu.device import Block, Gpu, own_loops
from kernelgen._auto.gpu.maps import stored_lanes
from kernelgen._auto.gpu.reductions import share
from kernelgen._auto.gpu.spreading import attach_reduction, sharing, spread, unroll_some
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of
from kernelgen._language.tensor.tensor import Tensor, producer_of, tensor_of

# For each dimension of a read: the axis of the tile that it follows, if any, and its extent.
_Region = tuple[tuple[Axis | None, int], ...]


def stored_bytes(group: Group, unit: Unit, tile: Tile) -> float:
    """Infinite where it depends on the call."""
    followers = [(group.followers[unit][axis], tile[axis]) for axis in group.tile_axes]
    spans = {each.axis: each.scale * (size - 1) + each.last - each.first + 1 for each, size in followers}
    if unit.is_symbolic([axis for axis in unit.axes if axis not in spans]):
        return math.inf
    core = _kept_reduction(unit)
    itemsize = sum(output.dtype.itemsize for output in producer_of(core).outputs) if core is not None else 0
    if core is None or not _is_copy(unit):
        itemsize += unit.itemsize
    return math.prod((unit.extents | spans)[axis] for axis in unit.axes) * itemsize


def recomputable(group: Group, tile: Tile, least_bytes: float) -> list[Unit]:
    """The stages of some size that their readers can compute again."""
    reads = [read for unit in group.units for read in (*unit.reads, *unit.terms)]
    large = [unit for unit in group.members if unit.core is None and stored_bytes(group, unit, tile) > least_bytes]
    places = [sum(read.buffer in producer_of(unit.tensor).outputs for read in reads) for unit in large]
    return large if math.prod(places) <= costs.MAX_RECOMPUTED and not group.has_halo else []


def cut_output(s: Schedule, gpu: Gpu, group: Group, tile: Tile) -> tuple[IterVar, list[IterVar]]:
    """Gives the loop over blocks, and the loops of one tile."""
    stage, outer = s[group.root.tensor], []
    loops = dict(zip(group.root.axes, own_loops(stage, group.root), strict=True))
    for axis in group.tile_axes:
        name = group.root.names[axis]
        piece, loops[axis] = stage.split(loops[axis], factor=tile[axis], names=(f"{name}_band", name))
        outer.append(piece)
    stage.reorder(*outer, *loops.values())
    return gpu.bind_blocks(stage, outer), list(loops.values())


def keep(s: Schedule, gpu: Gpu, group: Group, unit: Unit, at: IterVar, scope: str, tile: Tile, block: Block) -> None:
    """Computes a tile of a member in shared memory."""
    root, stage = s[group.root.tensor], s[unit.tensor]
    if (core := _kept_reduction(unit)) is not None:
        s[core].set_scope(scope)
        s[core].compute_at(root, at)
        loops = [s[core].op.axis[unit.loops.index(axis)] for axis in unit.axes]
        s[core].reorder(*(axis for axis in s[core].op.axis if axis_of(axis).extent is make.ONE), *loops)
        _, thread = _spread(gpu, group, unit, s[core], loops, tile, block)
        inner = s[core].leaf_iter_vars[plan_of(s[core]).leaves.index(axis_of(thread)) + 1 :]
        s[core].reorder(*sorted(inner, key=lambda loop: not axis_of(loop).is_reduction))
        for axis in unit.reduced:
            s[core].unroll(axis.public)
        if _is_copy(unit):
            stage.compute_inline()
            return
    stage.set_scope(scope)
    stage.compute_at(root, at)
    if core is None:
        lay_out(s, gpu, group, unit, own_loops(stage, unit), tile, block)
    else:
        _spread(gpu, group, unit, stage, own_loops(stage, unit), tile, block)


def _kept_reduction(unit: Unit) -> Tensor | None:
    """Attached to threads, a window's sum would also run in those past the tile, and widen what it reads."""
    is_plain = all(axis in unit.axes or axis.extent is make.ONE for axis in unit.loops)
    return unit.core if unit.axes and is_plain and not sharing(unit) else None


def _is_copy(unit: Unit) -> bool:
    return all(isinstance(value, Load) for value in unit.values) and not unit.reads


def lay_out(s: Schedule, gpu: Gpu, group: Group, unit: Unit, loops: list[IterVar], tile: Tile, block: Block) -> None:
    """Lays the loops of a tile over the block. No more threads take a reduction's results than there are."""
    stage, elements = s[unit.tensor], math.prod(group.region(unit, tile).values())
    if not loops:
        # A new loop is the outermost, but it must be inside the block.
        loops = [stage.fuse(name="once")]
        stage.reorder(*stage.leaf_iter_vars[1:], loops[0])
    letter = sharing(unit)
    if unit.unrolled:
        unroll_innermost(stage, unit.unrolled)
        spread(stage, [loop for loop in loops if axis_of(loop) not in unit.unrolled], block)
    elif letter == "x":
        share(s, gpu, unit, loops, block._replace(y=min(block.y, elements)), letter)
    elif letter == "y":
        slots = ceildiv(elements, stored_lanes(gpu, unit)[1] if unit.axes else 1)
        share(s, gpu, unit, loops, block._replace(x=min(block.x, slots)), letter)
    else:
        each, thread = _spread(gpu, group, unit, stage, loops, tile, block)
        attach_reduction(s, unit, thread, tile=each)


def _spread(
    gpu: Gpu, group: Group, unit: Unit, stage: Stage, loops: list[IterVar], tile: Tile, block: Block
) -> tuple[int, IterVar]:
    """Gives the elements that a thread takes at a time, and its axis."""
    region, followed = group.region(unit, tile), [group.followers[unit][axis].axis for axis in tile]
    is_symbolic = unit.is_symbolic([axis for axis in unit.axes if axis not in followed])
    width = region[unit.axes[-1]] if unit.axes else 1
    lanes = stored_lanes(gpu, unit, is_whole=False)[1] if unit.axes and not group.has_halo else 1
    lanes = lanes if is_symbolic else math.gcd(lanes, width)
    rows = min(costs.STRIP_ROWS, region[unit.axes[-2]]) if group.has_halo and accesses.slides_down(unit) else 1
    slots = ceildiv(math.prod(region.values()), lanes * rows)
    if not is_symbolic:
        block = Block(min(block.x, slots), min(block.y, ceildiv(slots, block.x)))
    is_flat = not is_symbolic and (not group.has_halo or 2 * width < block.x)
    rest, thread = spread(stage, loops, block, lanes, rows, is_flat)
    if unit.core is None and not group.has_halo:
        unroll_some(stage, rest, None if is_symbolic else ceildiv(slots, block.threads))
    return rows * lanes, thread


def cache_inputs(s: Schedule, gpu: Gpu, group: Group, tile: Tile, block: Block, at: IterVar, room: float) -> None:
    """Keeps in shared memory what several stages read of an input, as far as `room` bytes go."""
    for buffer, region in _reread(group, tile):
        elements = math.prod(extent for _, extent in region)
        if WARP <= elements <= room / buffer.dtype.itemsize and (readers := _readers(s, group, buffer)):
            room -= elements * buffer.dtype.itemsize
            lanes = math.gcd(gpu.lanes(buffer.dtype.itemsize), region[-1][1], int_value(buffer.shape[-1]) or 0)
            cache = s[s.cache_read(tensor_of(buffer), "global", readers, role="tile")]
            cache.compute_at(s[group.root.tensor], at)
            unroll_some(cache, spread(cache, cache.op.axis, block, lanes)[0], ceildiv(elements, lanes * block.threads))


def _reread(group: Group, tile: Tile) -> Iterator[tuple[Buffer, _Region]]:
    """The inputs of which several reads take the same box, and no other tile does."""
    regions: dict[Buffer, list[_Region]] = {}
    for unit in group.units:
        extents = unit.extents | group.region(unit, tile)
        followed = {group.followers[unit][axis].axis: axis for axis in group.tile_axes}
        fixed = [axis for axis in extents if axis in followed or not unit.is_symbolic([axis])]
        axes: dict[Expr, Axis] = {axis.var: axis for axis in fixed}
        for read in (*unit.reads, *unit.terms):
            indices = [i for i, size in zip(read.load.args, read.buffer.shape, strict=True) if size is not make.ONE]
            found = [axes[index] for index in indices if index in axes]
            is_box = len(found) == len(indices) and set(followed) <= set(found)
            region = tuple((followed.get(axis), extents[axis]) for axis in found)
            regions.setdefault(read.buffer, []).append(region if is_box else ())
    own = {output for unit in group.units for output in producer_of(unit.tensor).outputs}
    for buffer, (region, *others) in regions.items():
        if buffer not in own and region and set(others) == {region}:
            yield buffer, region


def _readers(s: Schedule, group: Group, buffer: Buffer) -> list[Tensor]:
    """The stages through which the group reads a buffer, unless another kernel reads it through one of them too."""
    stored = {plan_of(s[tensor]) for unit in group.units for tensor in (unit.tensor, unit.core) if tensor is not None}
    ours: set[Buffer] = set()
    theirs: set[Buffer] = set()
    readers = []
    for plan in reversed(planning_of(s).plans):
        is_ours = plan in stored or (plan.inlined_by and not ours.isdisjoint(plan.outputs))
        is_theirs = not theirs.isdisjoint(plan.outputs) if plan.inlined_by else plan not in stored
        ours.update(plan.inputs if is_ours else ())
        theirs.update(plan.inputs if is_theirs else ())
        if is_ours and buffer in plan.inputs:
            if is_theirs:
                return []
            readers.append(tensor_of(plan.outputs[0]))
    return readers
