"""Several stored stages in one kernel. A block computes one tile of the output, and keeps the rest in shared memory."""

from __future__ import annotations

import sys
from dataclasses import replace

from kernelgen._auto import dispatch
from kernelgen._auto.fusion.grouping import Limits, find_groups
from kernelgen._auto.fusion.groups import Group
from kernelgen._auto.gpu import costs, tiles
from kernelgen._auto.gpu.bands import chain_products
from kernelgen._auto.gpu.costs import WARP
from kernelgen._auto.gpu.device import Block, Gpu, round_up
from kernelgen._auto.gpu.maps import stored_lanes
from kernelgen._auto.gpu.reductions import column_block, row_block
from kernelgen._auto.gpu.spreading import sharing
from kernelgen._auto.kernel import Assignment
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.tensor import producer_of


def fusion_limits() -> Limits:
    """Generous, because a row that is too long to keep can be computed again. `fused` may still decline."""
    return Limits(
        tile_bytes=sys.maxsize,
        tiles=1,
        serial_points=costs.SERIAL_POINTS,
        row=WARP,
        resident_bytes=costs.RESIDENT_BYTES,
        gathers_windows=True,
        arrays=Gpu().capabilities.max_buffers or Limits.arrays,
    )


def fused(s: Schedule, kernel: Assignment) -> None:
    gpu = Gpu()
    has_products = any(unit.is_contraction for unit in kernel.group.units)
    if not (chain_products if has_products else _fuse)(s, kernel, gpu):
        # Plain threads are slow at a product, but one so large might not fit in memory.
        is_huge = any(unit.elements >= costs.MAX_STORED_PRODUCT for unit in kernel.group.members)
        if not (has_products and is_huge and not kernel.group.root.is_contraction and _fuse(s, kernel, gpu)):
            _regroup(s, kernel, gpu, has_products)


def _fuse(s: Schedule, kernel: Assignment, gpu: Gpu) -> bool:
    """Says whether the group suits one kernel."""
    group = kernel.group
    block, tile = _shape(gpu, group)
    sizes = {unit: tiles.stored_bytes(group, unit, tile) for unit in group.members}
    is_full = sum(sizes.values()) > gpu.shared_bytes
    recomputed = tiles.recomputable(group, tile, costs.RECOMPUTED_SHARE * gpu.shared_bytes) if is_full else []
    kept = [unit for unit in group.members if unit not in recomputed]
    room = gpu.shared_bytes - sum(sizes[unit] for unit in kept)
    is_idle = gpu.would_idle(group.count(tile), group.points, costs.SERIAL_POINTS)
    if room < 0 or is_idle or group.redundancy(tile) > costs.MAX_REDUNDANCY:
        return False
    at, loops = tiles.cut_output(s, gpu, group, tile)
    if not group.has_halo:
        tiles.cache_inputs(s, gpu, group, tile, block, at, room)
    for unit in recomputed:
        s[unit.tensor].compute_inline()
    for unit in kept:
        # With this scope a stage is in shared memory too, but is not refused if it is larger than it looks.
        tiles.keep(s, gpu, group, unit, at, "global", tile, block)
    tiles.lay_out(s, gpu, group, group.root, loops, tile, block)
    return True


def _regroup(s: Schedule, kernel: Assignment, gpu: Gpu, has_products: bool) -> None:
    """Cuts a group that does not suit one kernel into smaller ones."""
    units, whole = kernel.group.units[::-1], producer_of(kernel.group.root.tensor).outputs
    limits = replace(fusion_limits(), resident_bytes=0)
    if not has_products:
        limits = replace(limits, tile_bytes=gpu.shared_bytes // 2, tiles=gpu.cores // 2, serial_points=0)
    groups = find_groups(units, whole, limits)
    for number, group in enumerate(groups if len(groups) > 1 else map(Group.of, units)):
        name = f"{kernel.name}.part{number}"
        dispatch.hand_on(s, Assignment(group, kernel.context, name, is_helper=True))


def _shape(gpu: Gpu, group: Group) -> tuple[Block, dict[Axis, int]]:
    """The threads of a block and its tile, which suit the largest reduction that threads share."""
    shared = [unit for unit in group.units if sharing(unit)]
    if not shared or group.has_halo:
        room = gpu.shared_bytes if group.has_halo else gpu.shared_bytes // 2
        for width, rows in costs.HALO_TILES if group.has_halo else costs.FLAT_TILES:
            tile = _tile(group, width * rows, width)
            fits = sum(tiles.stored_bytes(group, unit, tile) for unit in group.members) <= room
            is_small = width * rows <= (costs.SMALL_HALO_TILE if group.has_halo else costs.SMALL_FLAT_TILE)
            if fits and (group.count(tile) >= 2 * gpu.cores or is_small):
                break
        return gpu.block(WARP, gpu.threads // WARP), tile
    unit = max(shared, key=lambda unit: unit.points)
    terms = unit.size(unit.reduced)
    if sharing(unit) == "x":
        block = row_block(gpu, unit, costs.FUSED_LOADS)
        if terms >= costs.LONG_ROW_LOADS * gpu.most_threads or (block.y == 1 and unit.elements < gpu.cores):
            block = gpu.block(round_up(terms / costs.LOADS), 1)
        return block, _tile(group, block.y, block.y)
    lanes = stored_lanes(gpu, unit)[1] if unit.axes else 1
    # Narrow tiles give more blocks, down to a sector of each row.
    x = max(round_up(unit.elements / lanes / gpu.cores), costs.LEAST_RUN // lanes, 2)
    x = min(column_block(gpu, unit, lanes).x, x)
    block = gpu.block(x, min(round_up(terms / costs.FUSED_LOADS), costs.COLUMN_THREADS // x))
    return block, _tile(group, x * lanes, x * lanes)


def _tile(group: Group, elements: int, width: int) -> dict[Axis, int]:
    """Filled from the last axis outward."""
    tile: dict[Axis, int] = {}
    for axis in reversed(group.tile_axes):
        tile[axis] = min(group.root.extents[axis], max(elements if tile else width, 1))
        elements //= tile[axis]
    return tile
