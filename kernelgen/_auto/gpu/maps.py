"""Kernels in which each thread computes a few elements by itself: arithmetic, transposes, stencils and windows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelgen._auto.analysis.describe import first_tensor
from kernelgen._auto.analysis.units import Read, Unit
from kernelgen._auto.fusion.unrolling import unroll_innermost
from kernelgen._auto.gpu import accesses, costs
from kernelgen._auto.gpu.costs import BANK_ROW_BYTES, VECTOR_BYTES, WARP
from kernelgen._auto.gpu.device import Block, Gpu, own_loops, round_down
from kernelgen._auto.gpu.spreading import TILE_NAMES, attach_reduction, spread
from kernelgen._auto.kernel import Assignment
from kernelgen._core.ir.expr import Extern, Fault
from kernelgen._core.ir.walk import postorder
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.schedule.stage import Stage
from kernelgen._language.tensor.axis import Axis, IterVar
from kernelgen._language.tensor.tensor import producer_of, tensor_of


def elementwise(s: Schedule, kernel: Assignment) -> None:
    gpu, unit = Gpu(), kernel.group.root
    stage = s[unit.tensor]
    loops = own_loops(stage, unit)
    if not loops:
        gpu.bind_blocks(stage, [])
        attach_reduction(s, unit, stage.leaf_iter_vars[-1])
    elif unit.unrolled:
        unroll_innermost(stage, unit.unrolled)
        threads = Block(kernel.choose("threads", gpu.threads, [n for n in (64, 128, 256) if n <= gpu.most_threads]))
        gpu.bind_blocks(stage, [spread(stage, [axis.public for axis in unit.long_axes], threads, rest="block")[0]])
    elif not _transpose(s, kernel, gpu, unit):
        _stream(s, kernel, gpu, unit, loops)


def stored_lanes(gpu: Gpu, unit: Unit, is_whole: bool = True) -> tuple[list[Axis], int]:
    """The last axes, which a vector runs along, and its length."""
    reads = [read for read in (*unit.reads, *unit.terms) if unit.axes[-1] in read.strides]
    runs, most = unit.runs(unit.axes), accesses.widest_lanes(gpu, unit, reads)
    # Where a read is shifted or strided, neighbouring threads should load neighbouring elements.
    main = [read for read in accesses.main_reads([*unit.reads, *unit.terms]) if read in reads]
    main = [read for read in main if accesses.stride(read, unit.axes[-1]) < WARP]
    lanes = accesses.aligned_lanes(unit, runs[-1], main, most, is_whole and len(runs) == 1)
    is_enough = not unit.is_symbolic(unit.axes[-1:]) and unit.extents[unit.axes[-1]] % lanes == 0
    return unit.axes[-1:] if is_enough and unit.core is not None else runs[-1], lanes


def _stream(s: Schedule, kernel: Assignment, gpu: Gpu, unit: Unit, loops: list[IterVar]) -> None:
    stage, (run, lanes) = s[unit.tensor], stored_lanes(gpu, unit)
    threads = kernel.choose("threads", gpu.threads, [n for n in (64, 128, 256, 512) if n <= gpu.most_threads])
    spare = round_down(unit.elements / lanes / gpu.busy_threads)
    rows, repeats = 1, min(spare, costs.LOADS_IN_FLIGHT, round_down(2 * VECTOR_BYTES / lanes / unit.itemsize))
    if accesses.slides_down(unit) and len(run) == 1:
        rows = min(2 * spare, 2 * costs.STRIP_ROWS // min(lanes, 2), unit.extents[unit.axes[-2]])
        rows = kernel.choose("rows", rows, (1, 2, 4, 8))
    repeats = kernel.choose("repeats", repeats, (1, 2, 4)) if rows == 1 and unit.core is None else 1
    if len(run) > 1:
        loops[-len(run) :] = [stage.fuse(*loops[-len(run) :], name="element")]
    rest, thread = spread(stage, loops, Block(threads), lanes, rows, rest="block")
    if repeats > 1:
        rest, repeat = stage.split(rest, factor=repeats, names=("block", "round"))
        stage.unroll(repeat)
    gpu.bind_blocks(stage, [rest])
    attach_reduction(s, unit, thread, tile=rows * lanes)


def _transposed_reads(unit: Unit) -> list[Read]:
    """The large reads that are contiguous along one same axis, and far from it along the output's last."""
    if unit.core is not None or any(isinstance(node, Fault | Extern) for node in postorder(unit.values)):
        return []
    found: dict[Axis, list[Read]] = {}
    for read in accesses.main_reads(unit.reads):
        axis = min(unit.axes, key=lambda axis: accesses.stride(read, axis))
        is_plain = all(index.is_pure for index in read.load.args) and unit.is_main(read)
        if is_plain and accesses.stride(read, axis) == 1 and 1 < accesses.stride(read, unit.axes[-1]) < math.inf:
            found.setdefault(axis, []).append(read)
    return max(found.values(), key=len, default=[])


def _transpose(s: Schedule, kernel: Assignment, gpu: Gpu, unit: Unit) -> bool:
    """Loads tiles along the input's rows, and stores them along the output's. Says whether it applies."""
    if not (reads := _transposed_reads(unit)) or gpu.threads < WARP:
        return False
    runs = unit.runs(unit.axes, reads)
    down = next((run for run in runs[:-1] if accesses.stride(reads[0], run[-1]) == 1), [])
    across, sources = runs[-1], list(dict.fromkeys(read.buffer for read in reads))
    itemsize = max(buffer.dtype.itemsize for buffer in (*sources, *producer_of(unit.tensor).outputs))
    each = sum(read.buffer.dtype.itemsize for read in unit.reads if read.buffer in sources)
    line = max(BANK_ROW_BYTES // itemsize, 1)
    side = min(max(2 * WARP, line), round_down(math.sqrt(gpu.shared_bytes / costs.PADDING_GROWTH / each)))
    if min(unit.size(down), unit.size(across)) < costs.LEAST_RUN or side < WARP:
        return False
    stage = s[unit.tensor]
    height, width = (side if unit.size(run) > side // 2 else max(side // 2, WARP) for run in (down, across))
    others = [axis.public for axis in unit.axes if axis not in (*down, *across)]
    stage.reorder(*others, *(axis.public for axis in (*down, *across)))
    rows = stage.fuse(*(axis.public for axis in down), name="row")
    columns = stage.fuse(*(axis.public for axis in across), name="column")
    *tiles, row, column = stage.tile(rows, columns, height, width, names=TILE_NAMES)
    block = gpu.bind_blocks(stage, [*others, *tiles])
    outer = stage.leaf_iter_vars[:-2]
    threads = kernel.choose("threads", gpu.threads, [min(costs.SMALL_THREADS, gpu.threads)])
    most = gpu.lanes(itemsize)
    for source in sources:
        packed = s.pack(tensor_of(source), "shared", unit.tensor, [*outer, column, row], alone=True, role="tile")
        tile = s[first_tensor(packed)]
        tile.compute_at(stage, block)
        # Rows are an odd number of words apart, so that a column lies in different banks.
        word = max(costs.WORD_BYTES // source.dtype.itemsize, 1)
        tile.storage_align(tile.op.axis[-2], 2 * word, word)
        lanes = accesses.aligned_lanes(unit, down, reads, most)
        _in_strips(tile, tile.op.axis[-2:], min(line, WARP * lanes, height), lanes, threads)
    direct = [read for read in accesses.main_reads(unit.reads) if read.buffer not in sources]
    lanes = accesses.aligned_lanes(unit, across, direct, most)
    _in_strips(stage, [row, column], min(line, WARP), lanes, threads)
    return True


def _in_strips(stage: Stage, loops: Sequence[IterVar], width: int, lanes: int, threads: int) -> None:
    """Each warp takes `width` elements of a few rows."""
    strip, column = stage.split(loops[1], factor=width, names=("strip", "column"))
    stage.reorder(strip, loops[0], column)
    rest, _ = spread(stage, [strip, loops[0], column], Block(threads), lanes)
    stage.unroll(rest)
