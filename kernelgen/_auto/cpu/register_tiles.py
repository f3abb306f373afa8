"""Chooses the register tile of a contraction, from a rough count of cycles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelgen._auto.analysis.sizes import ceildiv, operations_in
from kernelgen._auto.analysis.units import Read
from kernelgen._auto.cpu import costs
from kernelgen._auto.cpu.part import Part
from kernelgen._core.dtype import FLOAT32
from kernelgen._core.ir.expr import int_value
from kernelgen._core.ir.walk import variables
from kernelgen._language.tensor.axis import Axis


@dataclass(frozen=True)
class RegisterTile:
    """`C[m, n] += X[m, k] * Y[k, n]` for `rows` of the fused `row_axes`, and `vectors` of the fused `column_axes`.

    Y is packed into panels as wide as the tile. Elements of X are broadcast from where they lie.
    """

    row_axes: tuple[Axis, ...]
    column_axes: tuple[Axis, ...]
    rows: int
    vectors: int
    lanes: int
    # The other axes that only X depends on.
    outer_rows: tuple[Axis, ...]
    # Whether X would be read a cache line at a time for each element, and so is packed too.
    packs_rows: bool
    # Whether Y comes from memory, in rows that run along the columns.
    is_streamed: bool
    # For one panel: packing it, and multiplying all the rows by it.
    packing_cycles: float
    panel_cycles: float
    cycles: float

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def waits_for_memory(self) -> bool:
        """Whether the rows are so few that packing Y from memory is much of the work."""
        return self.is_streamed and 2 * self.packing_cycles > self.panel_cycles


def best_tiles(part: Part, lanes: int) -> list[RegisterTile]:
    """The fastest first."""
    tiles: list[RegisterTile] = []
    for axis in part.axes:
        m, n = ([each for each in side if each in part.axes] for side in part.unit.sides(axis))
        column_choices = _suffixes(part, n) if n[-1:] == [axis] and axis not in part.cut else ()
        for column_axes, row_axes in itertools.product(column_choices, _suffixes(part, m)):
            tiles += _tiles(part, tuple(a for a in m if a not in row_axes), row_axes, column_axes, lanes)
    # A short axis that decides which terms count, as a phase does, can skip them only in a loop outside the tile.
    assert part.unit.core_definition is not None and part.unit.core_definition.reduction is not None
    tested = variables(part.unit.core_definition.reduction.where)
    phases = {axis for axis in part.axes if axis.var in tested and part.size([axis]) <= costs.SHORT_STRIDE}
    whole = [tile for tile in tiles if phases.isdisjoint((*tile.row_axes, *tile.column_axes))]
    return sorted(whole or tiles, key=lambda tile: tile.cycles)


def chosen_tile(part: Part, tiles: Sequence[RegisterTile]) -> RegisterTile:
    """The first, unless a tuner wants other axes in the tile, or another width or height."""
    tiles = [tile for tile in tiles if tile.cycles <= 2 * tiles[0].cycles]
    layouts = list(dict.fromkeys((tile.row_axes, tile.column_axes) for tile in tiles))
    layout = layouts[part.choose("layout", 0, range(min(len(layouts), 4)))]
    tiles = [tile for tile in tiles if (tile.row_axes, tile.column_axes) == layout]
    width = part.choose("width", tiles[0].vectors, sorted({tile.vectors for tile in tiles}))
    by_height = {tile.rows: tile for tile in tiles if tile.vectors == width}
    return by_height[part.choose("height", next(iter(by_height)), sorted(by_height))]


def _suffixes(part: Part, axes: Sequence[Axis]) -> Iterator[tuple[Axis, ...]]:
    """The last axis, and the last few if they can be fused."""
    for count in range(1, len(axes) + 1):
        chosen = tuple(axes[-count:])
        if count > 1 and not part.cut.isdisjoint(chosen):
            return
        yield chosen


def _tiles(
    part: Part, outer_rows: tuple[Axis, ...], row_axes: tuple[Axis, ...], column_axes: tuple[Axis, ...], lanes: int
) -> Iterator[RegisterTile]:
    unit, machine = part.unit, part.machine
    assert unit.core_definition is not None
    height, width, depth = part.size(row_axes), part.size(column_axes), unit.size(unit.reduced)
    repeats = part.size(outer_rows)
    batches = part.size(part.axes) // (repeats * height * width)
    packed = [term for term in unit.terms if column_axes[-1] in term.strides]
    direct = [term for term in unit.terms if term not in packed]
    packs_rows = row_axes[-1] not in part.cut and any(_leaps(part, term) for term in direct)
    are_rows_even = packs_rows or len(unit.runs(row_axes, direct)) == 1
    picking = costs.PICK_CYCLES * any(abs(term.strides.get(row_axes[-1]) or 1) > 1 for term in direct)
    fetch = max(_fetch_cycles(part, term, column_axes) for term in packed)
    is_far, are_rows_far = (any(term.bytes > machine.second_cache for term in terms) for terms in (packed, direct))
    is_ahead = all(part.kernel.is_constant(term.buffer) for term in packed)
    is_huge = width * depth * FLOAT32.itemsize > costs.STREAMED_CACHES * machine.second_cache
    is_streamed = fetch == costs.COPY_CYCLES and not is_ahead and is_huge
    fetch = 0 if is_ahead else fetch + costs.FAR_CYCLES * is_far
    is_in_order = list(column_axes) == unit.axes[-len(column_axes) :]
    store = (costs.COPY_CYCLES if is_in_order else costs.TRANSPOSED_STORE_CYCLES) + operations_in(unit.values) / 2
    # Without a fused multiply-add, a product needs a register.
    registers = machine.vector_registers - (not unit.core_definition.values[0].dtype.is_float)
    # Uneven rows each need a pointer. Rows that are whole pages apart all fall in one set of the first cache.
    steps = [(term.strides.get(row_axes[-1]) or 1) * term.buffer.dtype.itemsize for term in direct]
    do_rows_collide = not packs_rows and any(step % costs.PAGE_BYTES == 0 for step in steps)
    most_rows = costs.MAX_TILE_ROWS if are_rows_even and not do_rows_collide else costs.MAX_TILE_ROWS // 2
    for vectors in range(1, costs.MAX_TILE_VECTORS + 1):
        # Packed weights come from the second cache in each step, which few rows cannot hide.
        row_bytes = vectors * machine.vector_bytes
        is_refetched = is_ahead and depth * row_bytes > machine.first_cache
        streaming = row_bytes / costs.SECOND_CACHE_BYTES_PER_CYCLE if is_refetched else 0
        most = min((registers - 1 - vectors) // vectors, most_rows, height)
        for rows in range(max(most // 2, 1), most + 1):
            # A tile of the kernel may start anywhere that its size allows.
            if row_axes[-1] in part.cut and height % rows:
                continue
            whole, last = (
                depth * max(step_cycles(each, vectors), streaming) + each * vectors * store + costs.TILE_CYCLES
                for each in (rows, height % rows)
            )
            panel = repeats * (height // rows * whole + (last if height % rows else 0))
            panel *= 1 if are_rows_even else costs.UNEVEN_ROWS_SLOWDOWN
            packing = depth * vectors * fetch
            element = costs.ROW_PACKING_CYCLES / rows + picking + costs.FAR_CYCLES * are_rows_far / lanes
            rows_packing = packs_rows * repeats * height * depth * element
            cycles = batches * (ceildiv(width, vectors * lanes) * (panel + packing) + rows_packing)
            yield RegisterTile(
                row_axes, column_axes, rows, vectors, lanes, outer_rows, packs_rows, is_streamed, packing, panel, cycles
            )


def step_cycles(rows: int, vectors: int) -> float:
    products, loads = rows * vectors, rows + vectors
    issue = max(products / costs.PRODUCTS_PER_CYCLE, loads / costs.LOADS_PER_CYCLE)
    # With no slack in either, every late load shows.
    return max(issue, costs.PRODUCT_LATENCY_CYCLES + costs.SLACK_CYCLES) + costs.LATE_LOAD_CYCLES * loads


def _leaps(part: Part, term: Read) -> bool:
    """Whether consecutive terms lie in different cache lines, and there are too many for the first cache."""
    unit = part.unit
    strides = [abs(term.strides[axis] or 1) for axis in unit.reduced if axis in term.strides]
    is_fixed = all(int_value(axis.extent) is not None for axis in term.strides)
    batches = part.size([axis for axis in part.axes if _is_batch(part, axis)])
    is_small = is_fixed and term.bytes <= part.machine.first_cache * batches
    return bool(strides) and min(strides) * term.buffer.dtype.itemsize >= costs.LEAP_BYTES and not is_small


def _is_batch(part: Part, axis: Axis) -> bool:
    return all(axis in term.strides for term in part.unit.terms)


def _fetch_cycles(part: Part, term: Read, column_axes: Sequence[Axis]) -> float:
    unit = part.unit
    is_even = len(unit.runs(column_axes, [term])) == 1
    if is_even and term.strides[column_axes[-1]] == 1:
        return costs.COPY_CYCLES
    runs = unit.runs(unit.reduced, [term])
    if is_even and any(term.strides.get(run[-1]) == 1 and unit.size(run) >= costs.LEAST_VECTOR_RUN for run in runs):
        return costs.TRANSPOSE_CYCLES
    # Every other element is picked from whole vectors.
    return costs.STRIDED_CYCLES if is_even or term.strides[column_axes[-1]] == 2 else costs.GATHER_CYCLES
