"""Several stages in one kernel: the output is cut into tiles whose intermediates stay in a core's cache."""

from __future__ import annotations

from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.cpu.contractions import schedule_contraction
from kernelgen._auto.cpu.elements import schedule_elements
from kernelgen._auto.cpu.part import Loop, Part, Place, dividing_size, even_size, loop_over, split
from kernelgen._auto.cpu.reductions import schedule_reduction
from kernelgen._auto.fusion.groups import Group, Tile
from kernelgen._auto.kernel import Kernel
from kernelgen._core.ir.expr import int_value
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.axis import Axis

# Every usual height of a register tile divides this.
ROW_MULTIPLE = 12
# Stencils over long rows get narrow, tall tiles: the smallest whose overlap costs no more than this.
_NARROW_COLUMNS, _CHEAP_REDUNDANCY = 128, 1.2
_TILE_KIB = (24, 48, 96, 192, 384)


def schedule_tiles(s: Schedule, kernel: Kernel) -> None:
    if kernel._group.root.is_contraction:  # it needs its loops to itself, so the output only copies each tile
        kernel = kernel._with_copied_output()
    group, whole = kernel._group, Part.alone(s, kernel)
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
    whole.spread(outer, list(loops.values()), 4 * group.points)
    place = whole.place()
    for unit in group.members:
        s[unit.tensor].compute_at(*place)
    parts = [_part(whole, group, unit, tile, place, loops if unit is root else None) for unit in group.units]
    for part in parts:
        _schedule(part)
    parts[0].stream()


def _part(whole: Part, group: Group, unit: Unit, tile: Tile, place: Place, loops: dict[Axis, Loop] | None) -> Part:
    region, root = group.region(unit, tile), group.root
    cut = frozenset(
        group.followers[unit][axis].axis
        for axis in group.tile_axes
        if tile[axis] < root.extents[axis] or int_value(axis.extent) is None
    )
    if loops is None:
        loops = {a: Loop(a.public, region[a], True) if a in cut else loop_over(unit, a) for a in unit.axes}
    in_tile = frozenset(output for each in group.members for output in each.tensor.op._outputs)
    return Part(whole.s, whole.kernel, unit, loops, place, cut, in_tile, f"stage{group.units.index(unit)}.")


def _schedule(part: Part) -> None:
    if part.unit.core is None:
        schedule_elements(part)
    elif part.unit.is_contraction:
        schedule_contraction(part)
    else:
        schedule_reduction(part)


def _tile(whole: Part, group: Group) -> Tile:
    root, machine = group.root, whole.machine
    tile = dict.fromkeys(group.tile_axes, 1)
    if not tile:
        return tile
    last, least_count = group.tile_axes[-1], min(machine.tasks(4 * group.points), 4 * machine.cores)
    if any(unit.is_contraction for unit in group.units):
        tile[last] = _rows_of_contractions(whole, group, least_count)
        return tile
    is_narrow = _wants_narrow_tiles(group)
    if last is root.axes[-1]:
        columns = whole.choose("columns", _NARROW_COLUMNS if is_narrow else 1024, [128, 256, 512, 1024, 2048, 4096])
        tile[last] = min(root.extents[last], columns)
        most = machine.second_cache // (16 if group.has_halo else 2)
        while tile[last] > 32 and (group.bytes(tile) > most or group.count(tile) < least_count):
            tile[last] //= 2
        tile[last] = min(even_size(root.extents[last], tile[last], 16), root.extents[last])
    if group.has_halo:
        grown = {kib: group.grown(tile, kib * 1024, least_count) for kib in _TILE_KIB}
        cheap = [kib for kib, each in grown.items() if is_narrow and group.redundancy(each) <= _CHEAP_REDUNDANCY]
        tile = grown[whole.choose("tile_kib", min([*cheap, 192]), _TILE_KIB)]
    # Short rows go several at a time, so that their chains of dependent operations overlap.
    least_size = whole.choose("tile_elements", 1 if is_narrow else 2048, [1, 512, 2048, 8192])
    are_rows_fixed = all(int_value(axis.extent) is not None for axis in root.axes if axis not in tile)
    for axis in reversed(group.tile_axes) if are_rows_fixed else ():
        while tile[axis] < root.extents[axis] and _size(group, tile) < least_size and group.count(tile) > least_count:
            tile[axis] = min(2 * tile[axis], root.extents[axis])
    return {
        a: n if a is root.axes[-1] else dividing_size(root.extents[a], n, 16 if n > 32 else 1) for a, n in tile.items()
    }


def _wants_narrow_tiles(group: Group) -> bool:
    *others, last = group.tile_axes
    is_long = last is group.root.axes[-1] and group.root.extents[last] > 2 * _NARROW_COLUMNS
    # A member that reduces is several times slower in a tile that the edge cuts short.
    return group.has_halo and bool(others) and is_long and all(unit.core is None for unit in group.members)


def _size(group: Group, tile: Tile) -> int:
    return group.points // len(group.units) // group.count(tile)


def _rows_of_contractions(whole: Part, group: Group, least_count: int) -> int:
    """Many rows, so that the other operands are read few times, but with the intermediates still in cache."""
    machine = whole.machine
    last, ones = group.tile_axes[-1], dict.fromkeys(group.tile_axes, 1)
    extent = group.root.extents[last]
    sizes = range(ROW_MULTIPLE, 9 * ROW_MULTIPLE, ROW_MULTIPLE)
    if int_value(last.extent) is not None and extent <= 2 * sizes[-1]:
        is_small = group.bytes(ones | {last: extent}) <= machine.second_cache // 2
        if is_small and group.count(ones | {last: extent}) >= least_count:
            return extent
    fitting = [
        size
        for size in sizes
        if group.bytes(ones | {last: size}) <= machine.second_cache // 2
        and group.count(ones | {last: size}) >= least_count
    ]
    best = min(fitting or sizes[:2], key=lambda size: -(-extent // size) * (size + 2))
    return min(whole.choose("tile_rows", best, sizes), extent)
