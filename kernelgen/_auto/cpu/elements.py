"""Stages with no reduction: vectors along the stored row, and square blocks where a read runs across it."""

from __future__ import annotations

from kernelgen._auto.analysis.sizes import ceildiv, operations_in
from kernelgen._auto.analysis.units import Read
from kernelgen._auto.cpu import costs
from kernelgen._auto.cpu.part import Part, SizedLoop, dividing_size, even_size, fuse, size_of, split
from kernelgen._auto.fusion.unrolling import unroll_innermost
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir.expr import Var, is_op
from kernelgen._core.ir.walk import postorder, variables
from kernelgen._language.tensor.axis import Axis

# The most formulas that are written out side by side.
_MAX_CHOICES = 36


def schedule_elements(part: Part) -> None:
    if not (runs := part.runs()):
        return
    # The wide integers that look up an unrolled position fold away.
    lanes = part.lanes([read.load for read in part.unit.reads] if part.unit.unrolled else part.unit.values)
    choosers = _choosers(part) if part.size(runs[-1]) >= lanes else []
    heavy = max(part.unit.reads, key=lambda read: read.bytes, default=None)
    across = _contiguous_run(heavy, runs) if heavy and part.unit.is_main(heavy) else None
    is_unrolled = part.unit.unrolled and set(choosers).issubset(part.unit.unrolled)
    if is_unrolled or (across is None and _wraps_round(part, lanes)):
        _vector_by_vector(part, lanes)
        return
    if choosers:
        _unroll_choices(part, [run for run in runs if run[0] not in choosers], choosers, lanes)
        return
    if across is not None and part.size(runs[-1]) >= lanes // 2:
        _transpose(part, runs, across, lanes)
        return
    steps = [abs(heavy.strides.get(run[-1]) or 0) if heavy else 0 for run in runs]
    if all(steps) and steps[-1] == 1 and lanes <= part.size(runs[-1]) < costs.LONG_ROW_BYTES // part.unit.itemsize:
        # Scattered stores cost less than scattered loads.
        runs = [runs[k] for k in sorted(range(len(runs)), key=lambda k: -steps[k])]
    *outer, row = part.fused(runs)
    is_dense = heavy is None or [heavy.strides.get(run[-1]) for run in runs[-2:]] == [row.extent, 1]
    if outer and row.is_fixed and row.extent < (lanes if is_dense else costs.LEAST_VECTOR_RUN):
        # A whole number of short rows fills some vectors, whose lanes then have fixed positions.
        elements = fuse(part.stage, [outer[-1], row], "element")
        outer[-1], row = split(part.stage, elements, row.extent * lanes, "row_group", "element")
    elif part.tile is None and (size_of(outer) < (tasks := part.tasks(part.work)) or not outer):
        pieces, row = _cut_row(part, row, ceildiv(tasks, size_of(outer)), lanes)
        outer += pieces
    is_long = part.tile is None and not part.kernel.is_helper and row.extent >= costs.LONG_ROW_VECTORS * lanes
    count = costs.STENCIL_ROWS if is_long and outer and _is_plain_stencil(part, outer[-1]) else 1
    if is_long and outer and outer[-1].extent > 1 and (count := part.choose("rows", count, [1, 2, 4])) > 1:
        # Rows that advance together keep more reads in flight, and share those of a stencil.
        outer[-1], rows = split(part.stage, outer[-1], count, "row_group", "row")
        vectors, row = split(part.stage, row, 2 * lanes, "column_group", "column")
        part.spread(outer, [vectors, rows, row])
        part.stage.unroll(rows.var)
    else:
        part.spread(outer, [row])
    part.stage.vectorize(row.var)


def _wraps_round(part: Part, lanes: int) -> bool:
    """Whether it reads a long row that is rolled, so that only the vectors at its ends need a remainder."""
    # In a tile, the halo of a stage that another one rolls runs round too.
    units = part.kernel.group.units if part.axes[-1] in part.cut else [part.unit]
    return part.size(part.axes[-1:]) >= 2 * lanes and any(unit.rolls_rows for unit in units)


def _vector_by_vector(part: Part, lanes: int) -> None:
    """Each vector along the long axes computes all positions of the unrolled ones."""
    stage, short = part.stage, [axis for axis in part.unit.unrolled if axis in part.loops]
    runs = [long for run in part.runs() if (long := [axis for axis in run if axis not in short])]
    inner = [part.loops[axis] for axis in short]
    if runs:
        *outer, row = part.fused(runs)
        vectors, row = split(stage, row, lanes, "vector", "lane")
        if part.tile is None and (size_of(outer) < (tasks := part.tasks(part.work)) or not outer):
            count = even_size(vectors.extent, ceildiv(vectors.extent * size_of(outer), tasks))
            piece, vectors = split(
                stage, vectors, count if vectors.is_fixed else costs.SERIAL_POINTS // lanes, "piece", "vector"
            )
            outer.append(piece)
        part.spread(outer, [vectors, row, *inner])
        stage.vectorize(row.var)
    unroll_innermost(stage, short)


def _is_plain_stencil(part: Part, rows: SizedLoop) -> bool:
    """Whether a large stage reads several rows of one tensor, with no test or clamp to copy for each."""
    unit = part.unit
    is_short = operations_in(unit.values) <= costs.MAX_STENCIL_OPERATIONS
    is_short &= not any(value.has_branch for value in unit.values)
    is_large = rows.is_fixed and unit.bytes > part.machine.second_cache
    along = [read.load for read in unit.reads if read.strides.get(unit.axes[-1]) == 1]
    is_affine = all(isinstance(atom, Var) for load in along for index in load.args for atom in Poly.of(index).atoms)
    offsets = {(load.buffer, load.args[:-1]) for load in along}
    return is_short and is_large and is_affine and len(offsets) >= len({load.buffer for load in along}) + 2


def _choosers(part: Part) -> list[Axis]:
    """The short axes, apart from the last, each of whose positions has a formula of its own."""
    tests = [node.args[0] for node in postorder(part.unit.values) if is_op(node, "select")]
    tested = [variables(test) for test in tests if is_op(test, "eq") and test.is_pure]
    whole = [axis for axis in part.axes[:-1] if axis not in part.cut and part.loops[axis].is_fixed]
    found = [axis for axis in whole if part.size([axis]) - 1 <= sum(list(used) == [axis.var] for used in tested)]
    return found if part.size(found) <= _MAX_CHOICES else []


def _unroll_choices(part: Part, runs: list[list[Axis]], choosers: list[Axis], lanes: int) -> None:
    """No choice is then left to make, and what the formulas share is computed once."""
    *outer, row = part.fused(runs)
    vectors, row = split(part.stage, row, lanes, "vector", "lane")
    part.spread(outer or [vectors], [*([vectors] if outer else []), *(part.loops[axis] for axis in choosers), row])
    for axis in choosers:
        part.stage.unroll(part.loops[axis].var)
    part.stage.vectorize(row.var)


def _cut_row(part: Part, row: SizedLoop, pieces: int, lanes: int) -> tuple[list[SizedLoop], SizedLoop]:
    if row.is_fixed and pieces <= 1:
        return [], row
    size = even_size(row.extent, ceildiv(row.extent, pieces), costs.PIECE_VECTORS * lanes)
    outer, inner = split(part.stage, row, size if row.is_fixed else costs.SERIAL_POINTS, "piece", "element")
    return [outer], inner


def _contiguous_run(read: Read, runs: list[list[Axis]]) -> int | None:
    """The run along which a read is contiguous, if it leaps along the last."""
    stride = read.strides.get(runs[-1][-1], 0)
    if stride is not None and abs(stride) <= costs.SHORT_STRIDE:
        return None
    return next((k for k, run in enumerate(runs[:-1]) if read.strides.get(run[-1]) in (1, -1)), None)


def _transpose(part: Part, runs: list[list[Axis]], across: int, lanes: int) -> None:
    """An unrolled loop around a vector loop is transposed in registers. Blocks use each cache line whole."""
    stage, loops, lanes = part.stage, part.fused(runs), min(lanes, costs.MAX_TRANSPOSED_LANES)
    line = max(costs.LINE_BYTES // part.unit.itemsize, lanes)
    part.splits_lines = lanes < line

    def cut(loop: SizedLoop, name: str, lines: int) -> tuple[SizedLoop, SizedLoop]:
        most = part.choose(f"block_{name}s", lines, [1, 2, 4, 8, 16]) * line
        size = dividing_size(loop.extent, most, line) if loop.is_fixed else most
        return split(stage, loop, size, f"{name}_block", name)

    column_blocks, column = cut(loops.pop(), "column", 1 if part.tile else costs.BLOCK_COLUMN_LINES)
    row_blocks, row = cut(loops.pop(across), "row", costs.BLOCK_ROW_LINES)
    column_tiles, column = split(stage, column, lanes, "column_tile", "lane")
    row_tiles, row = split(stage, row, lanes, "row_tile", "row")
    part.spread([*loops, row_blocks, column_blocks], [row_tiles, column_tiles, row, column])
    stage.unroll(row.var)
    stage.vectorize(column.var)
