"""Chooses the register tile of a contraction, from a rough count of cycles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelgen._auto.analysis.sizes import operations_in
from kernelgen._auto.analysis.units import Read
from kernelgen._auto.cpu.part import Part
from kernelgen._core.ir.expr import int_value
from kernelgen._language.tensor.axis import Axis

# Two multiply-adds and two loads start in each cycle, and a result takes four.
_PER_CYCLE, _LATENCY = 2, 4
# Cycles for one vector that is copied, transposed in registers, or gathered lane by lane.
_COPIED, _TRANSPOSED, _GATHERED = 2.0, 4.0, 24.0
# And what it takes besides, to come in short runs from beyond the second cache.
_FAR = 16.0
# For one element of packed rows that do not lie side by side.
_PICKED = 2.0
_CYCLES_PER_TILE, _BYTES_PER_CYCLE = 30, 25
_PAGE_BYTES = 4096
_MAX_ROWS, _MAX_VECTORS = 12, 4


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


def best_tiles(part: Part, lanes: int) -> list[RegisterTile]:
    """The fastest first."""
    tiles: list[RegisterTile] = []
    for axis in part.axes:
        m, n = ([each for each in side if each in part.axes] for side in part.unit.sides(axis))
        column_choices = _suffixes(part, n) if n[-1:] == [axis] and axis not in part.cut else ()
        for column_axes, row_axes in itertools.product(column_choices, _suffixes(part, m)):
            tiles += _tiles(part, tuple(a for a in m if a not in row_axes), row_axes, column_axes, lanes)
    return sorted(tiles, key=lambda tile: tile.cycles)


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
    unit = part.unit
    assert unit.core_definition is not None
    height, width, depth = part.size(row_axes), part.size(column_axes), unit.size(unit.reduced)
    repeats = part.size(outer_rows)
    batches = part.size(part.axes) // (repeats * height * width)
    packed = [term for term in unit.terms if column_axes[-1] in term.strides]
    direct = [term for term in unit.terms if term not in packed]
    packs_rows = row_axes[-1] not in part.cut and any(_leaps(part, term) for term in direct)
    are_rows_even = packs_rows or len(unit.runs(row_axes, direct)) == 1
    picking = _PICKED * any(abs(term.strides.get(row_axes[-1]) or 1) > 1 for term in direct)
    fetch = max(_fetch_cycles(part, term, column_axes) for term in packed)
    is_far, are_rows_far = (any(term.bytes > part.machine.second_cache for term in terms) for terms in (packed, direct))
    is_ahead = all(part.kernel._is_constant(term.buffer) for term in packed)
    is_streamed = fetch == _COPIED and not is_ahead and width * depth * 4 > 4 * part.machine.second_cache
    fetch = 0 if is_ahead else fetch + _FAR * is_far
    is_in_order = list(column_axes) == unit.axes[-len(column_axes) :]
    store = (_COPIED if is_in_order else 1.5 * _TRANSPOSED) + operations_in(unit.values) / 2
    # Without a fused multiply-add, a product needs a register.
    registers = part.machine.registers - (not unit.core_definition.values[0].dtype.is_float)
    # Uneven rows each need a pointer. Rows that are whole pages apart all fall in one set of the first cache.
    steps = [(term.strides.get(row_axes[-1]) or 1) * term.buffer.dtype.itemsize for term in direct]
    do_rows_collide = not packs_rows and any(step % _PAGE_BYTES == 0 for step in steps)
    most_rows = _MAX_ROWS if are_rows_even and not do_rows_collide else _MAX_ROWS // 2
    for vectors in range(1, _MAX_VECTORS + 1):
        # Packed weights come from the second cache in each step, which few rows cannot hide.
        row_bytes = vectors * part.machine.vector_bytes
        streaming = row_bytes / _BYTES_PER_CYCLE if is_ahead and depth * row_bytes > part.machine.first_cache else 0
        most = min((registers - 1 - vectors) // vectors, most_rows, height)
        for rows in range(max(most // 2, 1), most + 1):
            # A tile of the kernel may start anywhere that its size allows.
            if row_axes[-1] in part.cut and height % rows:
                continue
            heights = [rows] * (height // rows > 0) + [height % rows] * (height % rows > 0)
            counts = [height // rows, 1]
            panel = repeats * sum(
                count
                * (depth * max(_step_cycles(each, vectors), streaming) + each * vectors * store + _CYCLES_PER_TILE)
                for each, count in zip(heights, counts, strict=False)
            )
            panel *= 1 if are_rows_even else 1.03
            packing = depth * vectors * fetch
            rows_packing = packs_rows * repeats * height * depth * (3 / rows + picking + _FAR * are_rows_far / lanes)
            cycles = batches * (-(-width // (vectors * lanes)) * (panel + packing) + rows_packing)
            yield RegisterTile(
                row_axes, column_axes, rows, vectors, lanes, outer_rows, packs_rows, is_streamed, packing, panel, cycles
            )


def _step_cycles(rows: int, vectors: int) -> float:
    products, loads = rows * vectors, rows + vectors
    # With no slack in either, every late load shows.
    return max(products / _PER_CYCLE, loads / _PER_CYCLE, _LATENCY + 0.4) + 0.06 * loads


def _leaps(part: Part, term: Read) -> bool:
    """Whether consecutive terms lie in different cache lines, and there are too many for the first cache."""
    unit = part.unit
    strides = [abs(term.strides[axis] or 1) for axis in unit.reduced if axis in term.strides]
    is_fixed = all(int_value(axis.extent) is not None for axis in term.strides)
    batches = part.size([axis for axis in part.axes if _is_batch(part, axis)])
    is_small = is_fixed and term.bytes <= part.machine.first_cache * batches
    return bool(strides) and min(strides) * term.buffer.dtype.itemsize >= 256 and not is_small


def _is_batch(part: Part, axis: Axis) -> bool:
    return all(axis in term.strides for term in part.unit.terms)


def _fetch_cycles(part: Part, term: Read, column_axes: Sequence[Axis]) -> float:
    unit = part.unit
    is_even = len(unit.runs(column_axes, [term])) == 1
    if is_even and term.strides[column_axes[-1]] == 1:
        return _COPIED
    runs = unit.runs(unit.reduced, [term])
    if is_even and any(term.strides.get(run[-1]) == 1 and unit.size(run) >= 4 for run in runs):
        return _TRANSPOSED
    # Every other element is picked from whole vectors.
    return _GATHERED / 2 if is_even or term.strides[column_axes[-1]] == 2 else _GATHERED
