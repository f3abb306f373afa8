"""Lays the elements of a stage, and the terms of its reduction, over the threads of a block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from kernelgen._auto.analysis.describe import first_tensor
from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.costs import MAX_COORDINATES
from kernelgen._auto.gpu import accesses, costs
from kernelgen._auto.gpu.costs import SECTOR_BYTES
from kernelgen._auto.gpu.device import Block, Gpu, bind, round_up
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import is_op
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of
from kernelgen._language.tensor.tensor import Tensor

# Which threads share a reduction: those along x where its terms are contiguous, those along y, or none.
Sharing = Literal["x", "y", ""]
TILE_NAMES = ("row_block", "column_block", "row", "column")

# A thread adds no more terms than this in a row, so that rounding errors do not pile up.
_LONGEST_SUM, _SHORTEST_BLOCK = 128, 32


def unroll_some(stage: Stage, loop: IterVar, count: int | None) -> None:
    """`count` is the loop's extent, or None where that is symbolic."""
    if count is None or count > costs.MAX_UNROLLED_LOADS:
        _, loop = stage.split(loop, factor=costs.LOADS_IN_FLIGHT, names=(f"{loop.name}_group", loop.name))
    stage.unroll(loop)


def spread(
    stage: Stage,
    loops: Sequence[IterVar],
    block: Block,
    lanes: int = 1,
    rows: int = 1,
    is_flat: bool = True,
    rest: str = "round",
) -> tuple[IterVar, IterVar]:
    """Gives the loop that is left over, which is called `rest`, and the innermost thread axis.

    A thread takes `rows` x `lanes` elements. Unless it `is_flat`, each row starts at the first thread along x.
    """
    *outer, columns = loops
    inner = []
    if rows > 1:
        outer[-1], row = stage.split(outer[-1], factor=rows, names=("row_group", "row"))
        stage.unroll(row)
        inner.append(row)
    if lanes > 1:
        columns, lane = stage.split(columns, factor=lanes, names=("vector", "lane"))
        stage.vectorize(lane)
        inner.append(lane)
    pieces = [columns] if is_flat else list(stage.split(columns, factor=block.x, names=(rest, "thread")))
    if rows > 1:
        stage.reorder(*pieces, *inner)
    left = stage.fuse(*outer, pieces[0], name="slot" if is_flat else rest) if outer else pieces[0]
    left, x = stage.split(left, factor=block.x, names=(rest, "thread")) if is_flat else (left, pieces[1])
    bind(stage, x, "x")
    if block.y > 1:
        left, y = stage.split(left, factor=block.y, names=(rest, "thread_row"))
        bind(stage, y, "y")
    return left, x


def summing_order(unit: Unit) -> list[Axis]:
    """The reduction axes, with the shortest steps of the largest read innermost."""
    reads = accesses.main_reads(unit.terms)
    is_free = reads and not unit.ragged
    return sorted(unit.reduced, key=lambda axis: -accesses.stride(reads[0], axis)) if is_free else unit.reduced


def sharing(unit: Unit) -> Sharing:
    """Which threads could share the reduction, if it is worth sharing."""
    order, reads = summing_order(unit), accesses.main_reads(unit.terms)
    if not order or (unit.ragged and len(unit.core_definition.reduction_axes if unit.core_definition else ()) > 1):
        return ""
    if unit.size(order) <= MAX_COORDINATES and not unit.is_symbolic(order):
        return ""
    is_window = unit.size(order) <= costs.LARGEST_WINDOW and not unit.is_symbolic(order)
    if not reads:
        return "" if is_window else "x"
    along = accesses.stride(reads[0], order[-1])
    across = min((accesses.stride(reads[0], axis) for axis in unit.axes), default=float("inf"))
    run = unit.size(unit.runs(order, reads[:1])[-1])
    if unit.ragged:
        return "x" if along < across or across == float("inf") else ""
    is_long = run * reads[0].buffer.dtype.itemsize >= SECTOR_BYTES or run == unit.size(order)
    # Threads along x share a window only if it is long, and overlaps no other.
    is_row = (is_long and across >= run * along) if is_window else (along < across or not unit.axes)
    if along <= across and is_row:
        return "x"
    return "" if is_window and (unit.size(order) <= costs.SMALL_WINDOW or unit.points > 2 * reads[0].elements) else "y"


def summed_lanes(gpu: Gpu, unit: Unit) -> int:
    """How many terms a thread can load at once."""
    order, reads = summing_order(unit), accesses.main_reads(unit.terms)
    reads = [read for read in reads if order and order[-1] in read.strides]
    if unit.ragged or not reads:
        return 1
    runs = unit.runs(order, reads)
    most = gpu.lanes(max(read.buffer.dtype.itemsize for read in reads))
    return accesses.aligned_lanes(unit, runs[-1], reads, min(most, round_up(unit.size(order))), len(runs) == 1)


def attach_reduction(
    s: Schedule, unit: Unit, at: IterVar, letter: Sharing = "", threads: int = 1, lanes: int = 1, tile: int = 1
) -> None:
    """Computes a unit's reduction in registers, where each thread has `tile` of the unit's elements.

    `threads` along an axis share the terms, `lanes` at a time.
    """
    if (core := unit.core) is None:
        return
    stage, order = s[core], [axis.public for axis in summing_order(unit)]
    stage.set_scope("local")
    stage.compute_at(s[unit.tensor], at)
    terms, is_symbolic = unit.size(unit.reduced), unit.is_symbolic(unit.reduced)
    if unit.ragged:
        if threads > 1:
            bind(stage, stage.split(order[0], factor=threads, names=("step", "thread"))[1], letter)
        return
    columns = unit.loops.index(unit.axes[-1]) if unit.axes else None
    single = [axis for axis in stage.op.reduce_axis if axis_of(axis) not in unit.reduced]
    if threads * lanes == 1 and not is_symbolic and terms <= _LONGEST_SUM:
        budget = costs.MAX_UNROLLED_TERMS // tile
        for axis in reversed(summing_order(unit)):
            if (budget := budget // unit.extents[axis]) > 0:
                stage.unroll(axis.public)
        _tile_inside(stage, [*single, *order], columns)
        return
    stage.reorder(*single, *order)
    step, summed = stage.fuse(*order, name="term"), core
    if threads * lanes > 1:
        step, shared = stage.split(step, factor=threads * lanes, names=("step", "slot"))
        summed = _local(s, s.rfactor(core, shared, factor_axis=len(unit.loops), role="per_thread"))
        thread, lane = stage.split(stage.op.reduce_axis[0], factor=lanes, names=("thread", "lane"))
        bind(stage, thread, letter)
        stage.unroll(lane)
        _tile_inside(stage, [thread, lane], None)
        s[summed].compute_at(stage, thread)
        columns = len(unit.loops) if lanes > 1 else columns
    _add_up(s, summed, step, None if is_symbolic else ceildiv(terms, threads * lanes), columns)


def _add_up(s: Schedule, tensor: Tensor, step: IterVar, count: int | None, columns: int | None) -> None:
    stage, definition = s[tensor], plan_of(s[tensor]).definition
    assert definition is not None and definition.reduction is not None
    is_rounded = any(
        r.dtype.is_float and not is_op(r, "min", "max", "select") for r in definition.reduction.combiner.results
    )
    if is_rounded and (count is None or count > _LONGEST_SUM):
        count = _LONGEST_SUM if count is None else max(_SHORTEST_BLOCK, round_up(math.sqrt(count)))
        blocks, step = stage.split(step, factor=count, names=("term_block", step.name))
        inner = _local(s, s.rfactor(tensor, blocks, factor_axis=len(definition.axes), role="per_block"))
        _tile_inside(stage, stage.op.reduce_axis, None)
        s[inner].compute_at(stage, stage.op.reduce_axis[0])
        stage = s[inner]
    unroll_some(stage, step, count)
    _tile_inside(stage, [axis for axis in stage.leaf_iter_vars if axis_of(axis).is_reduction], columns)


def _local(s: Schedule, made: Tensor | list[Tensor]) -> Tensor:
    s[tensor := first_tensor(made)].set_scope("local")
    return tensor


def _tile_inside(stage: Stage, summing: Sequence[IterVar], columns: int | None) -> None:
    """Moves a thread's few elements inside the sum. `columns` is the dimension that is loaded as a vector."""
    axes = [axis for axis in stage.op.axis if axis_of(axis).extent is not make.ONE]
    vector = [axis for position, axis in enumerate(stage.op.axis) if position == columns]
    rest = [axis for axis in axes if not any(axis is each for each in vector)]
    stage.reorder(*summing, *rest, *vector)
    for axis in rest:
        stage.unroll(axis)
    for axis in vector:
        stage.vectorize(axis)
