"""Reductions whose operands are read where they lie. Vectors run along whichever axis is contiguous."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelgen._auto import dispatch
from kernelgen._auto.analysis.describe import first_tensor
from kernelgen._auto.analysis.sizes import ceildiv, operations_in
from kernelgen._auto.analysis.units import Read, Unit
from kernelgen._auto.cpu import costs
from kernelgen._auto.cpu.fields import Fields, has_fields, packed_fields, unpacked_term
from kernelgen._auto.cpu.part import Part, Place, SizedLoop, even_size, order, size_of, split
from kernelgen._auto.cpu.partial_sums import MAX_CHAIN, into_blocks, reduction_loops, rounds
from kernelgen._core.arith.ranges import is_bounded
from kernelgen._core.ir.walk import loads, mentions
from kernelgen._core.target.kinds import KIB
from kernelgen._language.schedule.stage import Stage
from kernelgen._language.tensor.axis import Axis, axis_of, dimension_names
from kernelgen._language.tensor.tensor import Tensor, tensor_of


def schedule_reduction(part: Part) -> None:
    unit = part.unit
    assert unit.core is not None and unit.core_definition is not None
    lanes = part.lanes(unit.core_definition.values)
    words = unpacked_term(unit)
    heavy, fields = words or unit.heavy_term, packed_fields(unit) if words else None
    along = unit.size(unit.reduced) // fields.per_word if fields else _contiguous_reduction(unit, heavy)
    long = [axis for axis in reversed(part.axes) if part.size([axis]) >= costs.LEAST_VECTOR_RUN]
    across = next((axis for axis in long if heavy and heavy.strides.get(axis) == 1), None)
    is_dot = along >= 2 * lanes and not (across and part.size([across]) >= lanes)
    is_dot |= part.size(part.axes) < costs.LEAST_VECTOR_RUN and unit.size(unit.reduced) >= 2 * lanes and not across
    if unit.is_pairwise and not words and (widest := max(long, key=lambda axis: part.size([axis]), default=None)):
        # What a vector of results reads stays in registers, and no lanes are added up.
        across, is_dot = (widest, False) if part.size([widest]) >= lanes else (across, is_dot)
    if unit.ragged or not unit.reduced:
        _one_by_one(part)
    elif not _split_over_cores(part, None if is_dot else across):
        if is_dot and heavy and (fields or _is_narrow(part, heavy) or (words and unit.is_contraction)):
            _along_narrow_rows(part, heavy, lanes, fields)
        elif is_dot:
            _along_reduction(part, heavy, lanes)
        else:
            _along_elements(part, heavy, across, lanes)


def _contiguous_reduction(unit: Unit, heavy: Read | None) -> int:
    """The length of the run of terms that a read finds side by side."""
    runs = unit.runs(unit.reduced, unit.terms)
    return max((unit.size(run) for run in runs if heavy and heavy.strides.get(run[-1]) in (1, -1)), default=0)


def _one_by_one(part: Part) -> None:
    """Where ranges differ only from row to row, as in a sparse matrix, the results of a row still make vectors."""
    unit, loops = part.unit, [part.loops[axis] for axis in part.axes]
    assert unit.core is not None and unit.core_definition is not None
    core, last, lanes = part.s[unit.core], part.axes[-1:], part.lanes(unit.core_definition.values)
    steps = {term.strides.get(axis, 0) for term in unit.terms for axis in last}
    is_alike = not any(mentions(end, {a.var for a in last}) for end in unit.core_definition.outer_expressions)
    if not (unit.ragged and is_alike and 1 in steps and steps <= {0, 1} and loops[-1].extent >= lanes):
        part.spread(loops, [])
        core.compute_at(*part.place())
        return
    tiles, column = split(part.stage, loops.pop(), costs.WINDOW_CHAINS * lanes, "column_tile", "column")
    part.spread([*loops, tiles], [column])
    part.stage.vectorize(column.var)
    core.compute_at(*part.place())
    _reduce_outermost(core)
    core.vectorize(core.op.axis[unit.loops.index(last[0]) - len(unit.loops)])


def _split_over_cores(part: Part, across: Axis | None) -> bool:
    """With too few results to share out, each core reduces a piece, and a second kernel combines the pieces."""
    unit = part.unit
    assert unit.core is not None
    row = unit.extents[across] if across else 1
    strip_bytes = costs.LINE_BYTES * len(unit.values) if unit.is_pairwise else costs.STRIP_BYTES
    pieces = unit.elements // row * max(row * unit.itemsize // strip_bytes, 1)
    is_symbolic = unit.is_symbolic(unit.reduced)
    parts = part.tasks(part.work * costs.SERIAL_POINTS if is_symbolic else part.work // costs.PRODUCTS_PER_POINT)
    # Each task streams several pieces at once.
    parts = min(parts * (1 if across else costs.STREAMS), unit.size(unit.reduced) // costs.LEAST_PIECE_TERMS)
    has_enough = pieces >= costs.LEAST_TASKS_PER_CORE * part.machine.cores or parts < 2 * pieces
    open_size = max(costs.SYMBOLIC_PIECE_POINTS // row, costs.PIECE_MULTIPLE)
    has_enough |= is_symbolic and unit.most(unit.reduced) <= open_size
    if part.tile is not None or part.kernel.is_helper or has_enough:
        return False
    if not all(is_bounded(unit.exact_extent(axis)) for axis in unit.reduced if axis not in unit.ragged):
        return False  # there could be no memory for the pieces
    stage = part.s[unit.core]
    loop = max(reduction_loops(part, unit.core), key=lambda loop: min(loop.extent, parts))
    multiple = costs.PIECE_MULTIPLE if loop.extent > costs.PIECE_MULTIPLE * parts else 1
    size = even_size(loop.extent, ceildiv(loop.extent * pieces, parts), multiple)
    size = size if loop.is_fixed else open_size
    piece, _ = split(stage, loop, size, "piece", "term")
    partials = first_tensor(part.s.rfactor(unit.core, piece.var, role="per_piece"))
    dispatch.hand_on(part.s, part.kernel.helper(partials, "pieces"))
    dispatch.hand_on(part.s, part.kernel.again())
    return True


def _along_reduction(part: Part, heavy: Read | None, lanes: int) -> None:
    """Each result has vectors of partial results. Several results at once share loads, and fill the pipelines."""
    s, unit, core = part.s, part.unit, part.unit.core
    assert core is not None and unit.core_definition is not None
    tile = _dot_tile(part, heavy)
    rest = [part.loops[axis] for axis in part.axes if axis not in tile]
    halves = [
        split(part.stage, part.loops[axis], tile[axis], f"{name}_tile", name)
        for axis, name in zip(tile, ("row", "column"), strict=False)
    ]
    part.spread([*rest, *(outer for outer, _ in halves)], [inner for _, inner in halves])
    place, results = part.place(), size_of([inner for _, inner in halves])

    loops = reduction_loops(part, core)
    chains = costs.LIGHT_CHAINS if _is_light(unit) else costs.HEAVY_CHAINS
    vectors = part.choose("vectors", max(chains // results, 1), [1, 2, 4, 8])
    while vectors > 1 and loops[-1].extent < costs.LONG_ROW_VECTORS * vectors * lanes:
        vectors //= 2
    terms = MAX_CHAIN * vectors * lanes
    if rounds(part) and unit.most(unit.reduced) > terms:
        levels, loops = into_blocks(part, core, loops, terms)
        for level in levels[:-1]:
            s[level].compute_at(*place)
            place = _reduce_outermost(s[level])
        core = levels[-1]
    s[core].compute_at(*place)
    tile_dimensions = [unit.loops.index(axis) - len(unit.loops) - 1 for axis in tile]
    loop = loops[-1] if loops else None
    for width in dict.fromkeys([vectors * lanes, lanes]):
        if loop is None or (loop.is_fixed and loop.extent < width):
            continue
        _, lane = split(s[core], loop, width, "step", "lane")
        partials = first_tensor(
            s.rfactor(core, lane.var, factor_axis=-1, role="per_lane" if width == lanes else "partial")
        )
        stage, axes = s[partials], partials.op.axis
        stage.compute_at(*place)
        _reduce_outermost(stage)
        for dimension in tile_dimensions:
            stage.unroll(axes[dimension])
        stage.vectorize(axes[-1])
        if width == lanes and vectors > 1 and loop.extent == vectors * lanes:
            stage.unroll(stage.op.reduce_axis[-1])
        loop = SizedLoop(s[core].op.reduce_axis[0], width, True)
    if loop is not None and loop.is_fixed and loop.extent <= lanes:
        s[core].unroll(loop.var)


def _is_narrow(part: Part, heavy: Read) -> bool:
    """Whether a large matrix of 8- or 16-bit elements is streamed, with enough rows for each core to have several."""
    rows = part.size([axis for axis in part.axes if axis in heavy.strides][-1:])
    is_large = heavy.bytes >= costs.LEAST_STREAMED_BYTES and rows >= 2 * costs.NARROW_STREAMS * part.machine.cores
    is_long = _contiguous_reduction(part.unit, heavy) >= costs.LEAST_STREAMED_TERMS
    return part.tile is None and heavy.load.dtype.itemsize <= 2 and is_large and is_long


def _along_narrow_rows(part: Part, heavy: Read, lanes: int, fields: Fields | None) -> None:
    """Instructions are scarce here, so a step takes a cache line of each row, and lanes are added up only once."""
    s, unit, core = part.s, part.unit, part.unit.core
    assert core is not None
    tile = _dot_tile(part, heavy, costs.NARROW_STREAMS)
    rows = [axis for axis in part.axes if axis in heavy.strides][-1:]
    others = [term for term in unit.terms if rows and rows[0] not in term.strides]
    tiles, inner = [part.loops[axis] for axis in part.axes if axis not in tile], list[SizedLoop]()
    for axis, name in zip(tile, ("row", "column"), strict=False):
        loop, size = part.loops[axis], tile[axis]
        is_streamed = axis in heavy.strides and heavy.bytes >= costs.LEAST_STREAMED_BYTES and part.tile is None
        if is_streamed and loop.is_fixed and loop.extent % size == 0:
            # With rows from far apart, each stream runs on from one tile into the next.
            within, across = split(part.stage, loop, loop.extent // size, name, f"{name}_tile")
        else:
            across, within = split(part.stage, loop, size, f"{name}_tile", name)
        tiles.append(across)
        inner.append(within)
    if len(tile) > 1 and sum(term.bytes for term in others) > part.machine.second_cache // 2:
        tiles[-2:] = tiles[:-3:-1]  # the narrow operand is the cheaper one to fetch again
    part.spread(tiles, inner)
    place = part.place()
    s[core].compute_at(*place)

    (*loops, last), unrolled = fields.loops(unit, s[core]) if fields else (reduction_loops(part, core), [])
    last, lane = split(s[core], last, lanes, "step", "lane")
    steps = min(costs.LINE_BYTES // (lanes * heavy.load.dtype.itemsize), costs.MAX_LINE_STEPS)
    if last.is_fixed and len(tile) == 1 and (steps := math.gcd(last.extent, max(steps, 1))) > 1:
        last, step = split(s[core], last, steps, "line", "step")
        unrolled.insert(0, step)
    loops, terms = [*loops, last], MAX_CHAIN // size_of(unrolled)
    levels = [first_tensor(s.rfactor(core, lane.var, factor_axis=-1, role="per_lane"))]
    s[core].unroll(s[core].op.reduce_axis[0])
    if rounds(part) and (size_of(loops) > terms or not all(loop.is_fixed for loop in loops)):
        levels, loops = into_blocks(part, levels[0], loops, terms)
    for level in levels:
        stage, axes = s[level], level.op.axis
        stage.compute_at(*place)
        place = _reduce_outermost(stage)
        for axis in tile:
            stage.unroll(axes[unit.loops.index(axis) - len(unit.loops) - 1])
        stage.vectorize(axes[-1])
    for loop in unrolled:
        stage.unroll(loop.var)
    if not unit.is_stepped and (len(tile) > 1 or heavy.bytes >= costs.LEAST_STREAMED_BYTES):
        for term in (term for term in others if term.buffer not in part.in_tile):
            _pack_along_lanes(part, levels[-1], term, fields)


def _pack_along_lanes(part: Part, product: Tensor, term: Read, fields: Fields | None) -> None:
    """What all rows share is put once in the order of the lanes, unless it lies so already."""
    unit, stride = part.unit, term.strides.get(part.unit.reduced[-1])
    is_plain = not loads(*term.load.args) and None not in term.strides.values() and len(unit.reduced) == 1
    is_alone = sum(other.buffer is term.buffer for other in unit.terms) == 1
    if is_plain and is_alone and stride and (stride != 1 or (fields and fields.distance == 1)):
        *axes, lane = product.op.axis
        own = [axes[d - len(unit.loops)] for d, axis in enumerate(unit.loops) if axis in term.strides]
        steps = [loop for loop in part.s[product].leaf_iter_vars if axis_of(loop).is_reduction]
        loops = [*own, *axes[: -len(unit.loops)], *steps, lane]
        packed = first_tensor(part.s.pack(tensor_of(term.buffer), "global", product, loops, role="packed"))
        dispatch.hand_on(part.s, part.kernel.helper(packed, "packing"))


def _dot_tile(part: Part, heavy: Read | None, most: int = 0) -> dict[Axis, int]:
    """How many results to compute together along some axes, the outer first."""
    axes, registers = part.axes, part.machine.vector_registers
    own = [axis for axis in axes if heavy and axis in heavy.strides][-1:]
    shared = [axis for axis in axes if heavy and axis not in heavy.strides][-1:]
    if not shared:
        is_own = part.tile is None or bool(most and heavy and heavy.buffer not in part.in_tile)
        is_streamed = is_own and part.unit.size(part.unit.reduced) >= costs.LEAST_STREAMED_TERMS
        # Memory delivers most when several rows are read at once.
        most = most or (costs.STREAMS if _is_light(part.unit) else costs.HEAVY_CHAINS)
        streams = max(min(most, part.size(axes) // (2 * part.machine.cores)), 1) if is_streamed else 1
        return {axis: part.choose("rows", streams, [1, 2, 4, 8]) for axis in own}
    reuse = even_size(part.size(shared), part.choose("columns", costs.SHARING_ROWS, [2, 3, 4, 6]))
    most = min((registers - 1) // (reuse + 1), costs.SHARING_ROWS)
    return dict.fromkeys(own, part.choose("rows", most, [1, 2, 3, 4])) | {shared[0]: reuse}


def _is_light(unit: Unit) -> bool:
    """Whether a term takes so few operations that many can be in flight without spilling."""
    assert unit.core_definition is not None
    return operations_in(unit.core_definition.values) < costs.LIGHT_OPERATIONS and len(unit.core_definition.values) == 1


def _reduce_outermost(stage: Stage) -> Place:
    loops = stage.leaf_iter_vars
    reduced = [loop for loop in loops if axis_of(loop).is_reduction]
    order(stage, [SizedLoop(loop, 0, False) for loop in loops if not axis_of(loop).is_reduction])
    return Place(stage, reduced[-1] if reduced else loops[0])


def _along_elements(part: Part, heavy: Read | None, across: Axis | None, lanes: int) -> None:
    """A tile of results sits in vector registers. A long reduction sweeps a strip of tiles, a few terms at a time."""
    s, unit, core, stage = part.s, part.unit, part.unit.core, part.stage
    assert core is not None
    runs = part.runs()
    if not runs:
        _one_by_one(part)
        return
    vector = next((run for run in runs if across in run and (run is runs[-1] or across not in part.cut)), runs[-1])
    others = [[axis] for run in runs if run is not vector for axis in run]
    shared = [run for run in others if heavy and run[0] not in heavy.strides]
    is_gathered = heavy is not None and heavy.strides.get(vector[-1], 0) not in (0, 1, -1, 2)
    rows, columns = (1, lanes) if is_gathered else _window_tile(part, part.size(vector), bool(shared), lanes)
    if unit.is_pairwise:
        rows, columns = 1, _pairwise_vectors(part, part.size(vector), lanes) * lanes
    row_run = (shared or others)[-1:] if rows > 1 else []
    *outer, column = part.fused([*(run for run in others if run not in row_run), *row_run, vector])
    row = [outer.pop()] if row_run else []

    is_long = unit.most(unit.reduced) > MAX_CHAIN
    rows_here, columns_here = rows, columns
    if is_long and not unit.is_pairwise:
        rows_here = min(size_of(row), costs.STRIP_TILE_ROWS * rows) if shared else rows
        strip_bytes = part.choose("strip_kib", costs.STRIP_BYTES // KIB, [2, 4, 8, 16, 32, 64]) * KIB
        most = max(strip_bytes // (unit.itemsize * rows_here), costs.LEAST_STRIP_TILE_COLUMNS * columns)
        columns_here = even_size(column.extent, most, columns)
    kind = "strip" if is_long else "tile"
    halves = [split(stage, loop, rows_here, f"row_{kind}", "row") for loop in row]
    halves.append(split(stage, column, columns_here, f"column_{kind}", "column"))
    tiles, tile = [each for each, _ in halves], [each for _, each in halves]
    order(stage, [*outer, *tiles, *tile])
    if len(vector) > 1 or vector is not runs[-1]:
        core = first_tensor(s.pack(core, "global", unit.tensor, stage.leaf_iter_vars, recompute=True))
        dimensions = list(range(-len(tile), 0))
    else:
        dimensions = [unit.loops.index(run[0]) - len(unit.loops) for run in (*row_run, vector)]
    part.spread([*outer, *tiles], tile)
    _mark_tile(stage, tile, is_unrolled=not is_long)
    place, loops = part.place(), reduction_loops(part, core)

    def tile_of(tensor: Tensor) -> list[SizedLoop]:
        return [loop._replace(var=tensor.op.axis[d]) for d, loop in zip(dimensions, tile, strict=True)]

    if is_long:
        is_narrow = column.extent * unit.itemsize <= costs.LONG_ROW_BYTES and column.is_fixed
        terms = MAX_CHAIN // 2 if is_narrow else costs.SHARED_SWEEP_TERMS if shared else costs.SWEEP_TERMS
        terms = part.choose("terms", MAX_CHAIN if unit.is_pairwise else terms, [4, 8, 16, 32, 64])
        (*levels, core), loops = into_blocks(part, core, loops, terms)
        for level in levels:
            s[level].compute_at(*place)
            place, strip = _reduce_outermost(s[level]), tile_of(level)
            if level is levels[-1]:
                sizes = [rows] * len(row) + [columns]
                named = zip(strip, sizes, dimension_names(len(strip)), strict=True)
                halves = [split(s[level], loop, size, f"{name}_tile", name) for loop, size, name in named]
                strip = [each for _, each in halves]
                order(s[level], [*(each for each, _ in reversed(halves)), *strip])
                place, tile = Place(s[level], halves[0][0].var), strip
            _mark_tile(s[level], strip, is_unrolled=level is levels[-1])
    s[core].compute_at(*place)
    order(s[core], [*loops, *tile_of(core)])
    _mark_tile(s[core], tile_of(core), is_unrolled=True)
    _unroll_window(part, s[core], loops, size_of(tile[:-1]) * ceildiv(tile[-1].extent, lanes))


def _window_tile(part: Part, extent: int, has_reuse: bool, lanes: int) -> tuple[int, int]:
    """Rows and columns of a tile with enough independent chains to keep the pipelines full."""
    is_light, is_small = _is_light(part.unit), part.unit.size(part.unit.reduced) <= costs.SMALL_WINDOW_TERMS
    if has_reuse and is_light:
        rows, vectors = costs.SHARING_ROWS, (part.machine.vector_registers - 1) // (costs.SHARING_ROWS + 1)
    elif is_light and is_small and _windows_overlap(part):
        rows, vectors = costs.SMALL_WINDOW_ROWS, even_size(ceildiv(extent, lanes), costs.SMALL_WINDOW_VECTORS)
    else:
        chains = 1 if not is_light else 2 if is_small else costs.WINDOW_CHAINS
        assert part.unit.core_definition is not None
        if not (is_light or is_small) and operations_in(part.unit.core_definition.values) < costs.LIGHT_OPERATIONS:
            chains = min(costs.LIGHT_CHAINS, ceildiv(extent, lanes))  # each step of an argmax waits long for the last
        vectors = even_size(ceildiv(extent, lanes), chains)
        rows = ceildiv(chains, 2 * vectors) if extent < costs.LONG_ROW_VECTORS * lanes else 1
    vectors = next((n for n in range(vectors, vectors // 2, -1) if extent % (n * lanes) == 0), vectors)
    return part.choose("rows", rows, [1, 2, 3, 4]), part.choose("vectors", vectors, [1, 2, 3, 4, 6, 8]) * lanes


def _pairwise_vectors(part: Part, extent: int, lanes: int) -> int:
    """A term is one long chain of operations, so several vectors advance together, as far as registers go."""
    assert part.unit.core_definition is not None
    most = part.machine.vector_registers // (2 * len(part.unit.core_definition.values) + 2)
    fitting = [n for n in costs.PAIRWISE_VECTORS if n <= most and extent % (n * lanes) == 0]
    return part.choose("vectors", max(fitting, default=1), [1, 2, 4])


def _windows_overlap(part: Part) -> bool:
    """Whether neighbouring results share terms, as in a 3 x 3 filter or pool, so that a larger tile saves loads."""
    is_fixed = all(loop.is_fixed for loop in part.loops.values())
    return is_fixed and all(term.elements < part.unit.points for term in part.unit.terms)


def _mark_tile(stage: Stage, tile: Sequence[SizedLoop], is_unrolled: bool) -> None:
    for loop in tile[:-1] if is_unrolled else ():
        stage.unroll(loop.var)
    stage.vectorize(tile[-1].var)


def _unroll_window(part: Part, stage: Stage, loops: Sequence[SizedLoop], vectors: int) -> None:
    assert part.unit.core_definition is not None
    size = vectors * (1 + operations_in(part.unit.core_definition.values))
    if has_fields(part.unit):
        size //= 2  # the fields of a word share its load, and often its scale
    for loop in reversed(loops):
        if not loop.is_fixed or loop.extent > costs.MAX_UNROLLED_TERMS:
            break
        if (size := size * loop.extent) <= costs.MAX_UNROLLED_OPERATIONS:
            stage.unroll(loop.var)
