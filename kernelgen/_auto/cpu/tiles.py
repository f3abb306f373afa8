"""Several stages in one kernel: the output is cut into tiles whose intermediates stay in a core's cache."""

from __future__ import annotations

from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.cpu import costs
from kernelgen._auto.cpu.contractions import schedule_contraction
from kernelgen._auto.cpu.elements import schedule_elements
from kernelgen._auto.cpu.part import Part, Place, SizedLoop, dividing_size, even_size, loop_over, split
from kernelgen._auto.cpu.reductions import schedule_reduction
from kernelgen._auto.fusion.groups import Group, Tile
from kernelgen._auto.kernel import Assignment
from kernelgen._core.ir.expr import int_value
from kernelgen._core.target.kinds import KIB
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.tensor import producer_of

# The sizes that a tile with a halo may have.
_TILE_KIB = (24, 48, 96, 192, 384)


def schedule_tiles(s: Schedule, kernel: Assignment) -> None:
    if kernel.group.root.is_contraction:  # it needs its loops to itself, so the output only copies each tile
        kernel = kernel.with_copied_output()
    group, whole = kernel.group, Part.alone(s, kernel)
    tile, root = _tile(whole, group), group.root
    loops, outer = dict(whole.loops), []
    for axis in group.tile_axes:
        if tile[axis] == 1:
            outer.append(loops.pop(axis))
        elif tile[axis] < root.extents[axis] or not loops[axis].is_fixed:
            tiles, loops[axis] = split(
                whole.stage, loops[axis], tile[axis], f"{root.names[axis]}_band", root.names[axis]
            )
            outer.append(tiles)
    whole.spread(outer, list(loops.values()), costs.FUSED_POINT_WEIGHT * group.points)
    place = whole.place()
    for unit in group.members:
        s[unit.tensor].compute_at(*place)
    parts = [_part(whole, group, unit, tile, place, loops if unit is root else None) for unit in group.units]
    for part in parts:
        _schedule(part)
    parts[0].stream()


def _part(whole: Part, group: Group, unit: Unit, tile: Tile, place: Place, loops: dict[Axis, SizedLoop] | None) -> Part:
    region, root = group.region(unit, tile), group.root
    cut = frozenset(
        group.followers[unit][axis].axis
        for axis in group.tile_axes
        if tile[axis] < root.extents[axis] or int_value(axis.extent) is None
    )
    if loops is None:
        loops = {a: SizedLoop(a.public, region[a], True) if a in cut else loop_over(unit, a) for a in unit.axes}
    in_tile = frozenset(output for each in group.members for output in producer_of(each.tensor).outputs)
    return Part(whole.s, whole.kernel, unit, loops, place, cut, in_tile, f"stage{group.units.index(unit)}.")


def _schedule(part: Part) -> None:
    if part.unit.core is None:
        schedule_elements(part)
    elif part.unit.is_contraction:
        schedule_contraction(part)
    else:
        schedule_reduction(part)


def _tile(whole: Part, group: Group) -> Tile:
    root, tile = group.root, dict.fromkeys(group.tile_axes, 1)
    if not tile:
        return tile
    last, tasks = group.tile_axes[-1], whole.tasks(costs.FUSED_POINT_WEIGHT * group.points)
    least_count = min(tasks, costs.LEAST_TASKS_PER_CORE * whole.machine.cores)
    if any(unit.is_contraction for unit in group.units):
        tile[last] = _rows_of_contractions(whole, group, least_count)
        return tile
    # The rows of many planes would each be too short to prefetch, and a whole row needs no halo to wrap round.
    wants_rows = bool(root.unrolled) or any(unit.rolls_rows for unit in group.units)
    is_narrow = not wants_rows and _wants_narrow_tiles(group)
    if last is root.long_axes[-1]:
        columns = costs.NARROW_COLUMNS if is_narrow else costs.WHOLE_ROW_COLUMNS if wants_rows else costs.TILE_COLUMNS
        tile[last] = min(root.extents[last], whole.choose("columns", columns, [128, 256, 512, 1024, 2048, 4096]))
        most = whole.machine.second_cache * (costs.HALO_ROW_CACHE_SHARE if group.has_halo and not wants_rows else 1 / 2)
        while tile[last] > costs.LEAST_TILE_COLUMNS and (group.bytes(tile) > most or group.count(tile) < least_count):
            tile[last] //= 2
        tile[last] = min(even_size(root.extents[last], tile[last], costs.COLUMN_MULTIPLE), root.extents[last])
    for axis in (axis for axis in tile if axis is not root.long_axes[-1] and _is_read_along(group, axis)):
        lines = tile | {axis: min(root.extents[axis], ceildiv(costs.LINE_BYTES, root.itemsize))}
        tile = lines if group.bytes(lines) <= whole.machine.second_cache // 2 else tile
    if group.has_halo:
        grown = {kib: group.grown(tile, kib * KIB, least_count) for kib in _TILE_KIB}
        cheap = [kib for kib in grown if is_narrow and group.redundancy(grown[kib]) <= costs.CHEAP_REDUNDANCY]
        tile = grown[whole.choose("tile_kib", min([*cheap, costs.HALO_TILE_KIB]), _TILE_KIB)]
    # Short rows go several at a time, so that their chains of dependent operations overlap.
    least_size = whole.choose("tile_elements", 1 if is_narrow else costs.LEAST_TILE_POINTS, [1, 512, 2048, 8192])
    are_rows_fixed = not root.is_symbolic(axis for axis in root.long_axes if axis not in tile)
    for axis in reversed(group.tile_axes) if are_rows_fixed else ():
        while tile[axis] < root.extents[axis] and _size(group, tile) < least_size and group.count(tile) > least_count:
            tile[axis] = min(2 * tile[axis], root.extents[axis])
    for axis in tile.keys() - root.long_axes[-1:]:
        multiple = costs.COLUMN_MULTIPLE if tile[axis] > costs.LEAST_TILE_COLUMNS else 1
        tile[axis] = dividing_size(root.extents[axis], tile[axis], multiple)
    return tile


def _is_read_along(group: Group, axis: Axis) -> bool:
    """Whether a large input lies along an axis of the output, so that a thin tile would use part of each line."""
    inner = {output for unit in group.members for output in producer_of(unit.tensor).outputs}
    return any(
        read.strides.get(group.followers[unit][axis].axis) == 1
        for unit in group.units
        for read in (*unit.reads, *unit.terms)
        if read.buffer not in inner and group.root.is_main(read) and len(read.strides) > 1
    )


def _wants_narrow_tiles(group: Group) -> bool:
    *others, last = group.tile_axes
    is_long = last is group.root.axes[-1] and group.root.extents[last] > 2 * costs.NARROW_COLUMNS
    # A member that reduces is several times slower in a tile that the edge cuts short.
    return group.has_halo and bool(others) and is_long and all(unit.core is None for unit in group.members)


def _size(group: Group, tile: Tile) -> int:
    return group.points // len(group.units) // group.count(tile)


def _rows_of_contractions(whole: Part, group: Group, least_count: int) -> int:
    """Many rows, so that the other operands are read few times, but with the intermediates still in cache."""
    last, ones = group.tile_axes[-1], dict.fromkeys(group.tile_axes, 1)
    extent = group.root.extents[last]

    def suits(rows: int) -> bool:
        tile = ones | {last: rows}
        return group.bytes(tile) <= whole.machine.second_cache // 2 and group.count(tile) >= least_count

    if int_value(last.extent) is not None and extent <= 2 * costs.MAX_BAND_ROWS and suits(extent):
        return extent
    sizes = range(costs.MAX_TILE_ROWS, costs.MAX_BAND_ROWS + 1, costs.MAX_TILE_ROWS)
    fitting = list(filter(suits, sizes)) or sizes[:2]
    best = min(fitting, key=lambda rows: ceildiv(extent, rows) * (rows + costs.BAND_START_ROWS))
    return min(whole.choose("tile_rows", best, sizes), extent)
