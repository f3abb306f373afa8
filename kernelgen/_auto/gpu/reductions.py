"""One reduction and its epilogue. Threads share the terms of a result, and blocks do too where results are few."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._auto.analysis.describe import first_tensor
from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.gpu import accesses, costs
from kernelgen._auto.gpu.costs import WARP
from kernelgen._auto.gpu.device import Block, Gpu, bind, own_loops, round_up
from kernelgen._auto.gpu.maps import elementwise, stored_lanes
from kernelgen._auto.gpu.spreading import (
    Sharing,
    attach_reduction,
    sharing,
    spread,
    summed_lanes,
    summing_order,
)
from kernelgen._auto.kernel import Assignment
from kernelgen._core.arith.ranges import is_bounded
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.schedule.stage import plan_of
from kernelgen._language.tensor.axis import IterVar


def reduction(s: Schedule, kernel: Assignment, may_split: bool = True) -> None:
    gpu, unit = Gpu(), kernel.group.root
    letter = sharing(unit)
    lanes = stored_lanes(gpu, unit)[1] if letter == "y" and unit.axes else 1
    if not letter or (letter == "y" and 2 * unit.elements >= gpu.busy_threads * lanes):
        elementwise(s, kernel)
        return
    block = row_block(gpu, unit) if letter == "x" else column_block(gpu, unit, lanes)
    sharers = block.x * summed_lanes(gpu, unit) if letter == "x" else block.y
    if may_split and _split(s, kernel, gpu, sharers, ceildiv(unit.elements, lanes) * getattr(block, letter)):
        return
    stage = s[unit.tensor]
    gpu.bind_blocks(stage, [share(s, gpu, unit, own_loops(stage, unit) or [stage.fuse(name="once")], block, letter)])


def _terms(unit: Unit) -> int:
    """A symbolic count may be much larger than its estimate."""
    terms = unit.size(unit.reduced)
    return max(terms, costs.LEAST_SYMBOLIC_TERMS) if unit.is_symbolic(unit.reduced) else terms


def row_block(gpu: Gpu, unit: Unit, loads: int = costs.LOADS) -> Block:
    """For a reduction that the threads along x share."""
    vectors = round_up(_terms(unit) / summed_lanes(gpu, unit))
    # A few threads make a whole sector. Where results are few, more keep the cores busy.
    wanted = max(costs.LEAST_SHARERS, round_up(costs.BUSY_SHARE * gpu.busy_threads / unit.elements))
    x = max(vectors // loads, min(vectors, wanted))
    x = min(WARP if unit.ragged else x, gpu.threads)
    return gpu.block(x, min(gpu.threads // x, round_up(unit.elements / gpu.cores) * max(WARP // x, 1)))


def column_block(gpu: Gpu, unit: Unit, lanes: int) -> Block:
    """For a reduction that the threads along y share."""
    x = min(round_up(unit.elements / lanes), WARP, gpu.threads)
    return gpu.block(x, min(gpu.threads // x, round_up(_terms(unit) / 2)))


def share(s: Schedule, gpu: Gpu, unit: Unit, loops: Sequence[IterVar], block: Block, letter: Sharing) -> IterVar:
    """Lays some loops of a unit over the threads that do not share its reduction, and gives the loop that is left."""
    stage = s[unit.tensor]
    if letter == "x":
        rest, thread = stage.split(stage.fuse(*loops, name="row"), factor=block.y, names=("row_group", "row"))
        bind(stage, thread, "y")
        attach_reduction(s, unit, thread, letter, block.x, summed_lanes(gpu, unit))
        return rest
    run, lanes = stored_lanes(gpu, unit) if unit.axes else ([], 1)
    if len(run) > 1:
        loops = [*loops[: -len(run)], stage.fuse(*loops[-len(run) :], name="column")]
    rest, thread = spread(stage, loops, Block(block.x), lanes, rest="column_group")
    attach_reduction(s, unit, thread, letter, block.y, tile=lanes)
    return rest


def _split(s: Schedule, kernel: Assignment, gpu: Gpu, sharers: int, threads: int) -> bool:
    """Gives pieces of the reduction to different blocks, and adds their results in a second kernel, if that pays.

    `sharers` terms are loaded at once for each result, by `threads` threads in all.
    """
    unit = kernel.group.root
    if unit.core is None or unit.ragged or unit.is_stepped or 2 * threads > gpu.busy_threads:
        return False
    order = summing_order(unit)
    if not all(is_bounded(unit.exact_extent(axis)) for axis in order):
        return False
    outermost = unit.runs(order, accesses.main_reads(unit.terms))[0]
    terms = unit.size(order)
    piece = max(sharers * costs.LOADS, round_up(terms * threads / (2 * gpu.busy_threads)))
    if unit.is_symbolic(outermost) and (sharing(unit) == "y" or unit.elements < gpu.cores):
        piece = max(piece, (gpu.threads if sharing(unit) == "x" else sharers) * costs.MANY_LOADS)
    elif terms <= sharers * costs.MANY_LOADS:
        return False
    piece = kernel.choose("piece", piece, (piece // 2, 2 * piece, 4 * piece))
    stage = s[unit.core]
    stage.reorder(*(axis.public for axis in (*(a for a in plan_of(stage).leaves if a not in order), *order)))
    pieces = stage.fuse(*(axis.public for axis in outermost), name="piece")
    if (length := round_up(piece * unit.size(outermost) / terms)) > 1:
        pieces = stage.split(pieces, factor=length, names=("piece", "term"))[0]
    partials = s.rfactor(
        unit.core, pieces, factor_axis=len(unit.loops) if sharing(unit) == "x" else 0, role="per_piece"
    )
    reduction(s, kernel.helper(first_tensor(partials), "pieces"), may_split=length == 1)
    reduction(s, kernel.again(), may_split=False)
    return True
