"""Matrix products and the work on their rows in one kernel, as in `softmax(x @ w)`. A block keeps a few whole rows."""

from __future__ import annotations

import functools
from dataclasses import replace

from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.fusion.groups import Follower, Group, Tile
from kernelgen._auto.gpu import costs, tiles
from kernelgen._auto.gpu.costs import BANK_ROW_BYTES, WARP
from kernelgen._auto.gpu.device import Block, Gpu, own_loops, round_up
from kernelgen._auto.gpu.products import Product
from kernelgen._auto.gpu.spreading import TILE_NAMES
from kernelgen._auto.gpu.tilings import Tiling, cycles, tilings
from kernelgen._auto.kernel import Assignment
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.axis import IterVar

_BLOCK = Block(WARP, costs.BAND_WARPS)


def chain_products(s: Schedule, kernel: Assignment, gpu: Gpu) -> bool:
    """Says whether the group's rows fit."""
    group = kernel.group
    found = [_product(s, gpu, group, unit) for unit in group.units if unit.is_contraction]
    products = {product.unit: product for product in found if product}
    if len(products) < len(found) or gpu.block(*_BLOCK) != _BLOCK:
        return False
    recomputed = tiles.recomputable(group, _tile(group, 1), costs.RECOMPUTED_ROW_BYTES)
    kept = [unit for unit in group.members if unit not in recomputed]
    most = gpu.capabilities.max_dynamic_shared_bytes - costs.REDUCTION_BYTES
    tallest = max(round_up(group.root.extents[group.tile_axes[-1]]), costs.BAND_ROWS[-1])
    plans: dict[int, tuple[float, dict[Unit, Tiling]]] = {}
    for height in (height for height in costs.BAND_ROWS if height <= tallest):
        # Rows are padded, so that they start in different banks.
        size = sum(tiles.stored_bytes(group, unit, _tile(group, height)) + height * BANK_ROW_BYTES for unit in kept)
        # Two blocks on a core hide each other's barriers.
        rooms = [(limit - size) / len(products) for limit in (most // 2, most)]
        chosen = {unit: tiling for unit, each in products.items() if (tiling := _tiling(gpu, each, height, rooms))}
        if len(chosen) == len(products):
            plans[height] = size + sum(products[unit].shared_bytes(chosen[unit]) for unit in chosen), chosen
    counts = {height: group.count(_tile(group, height)) for height in plans}
    if not plans or gpu.would_idle(counts[min(plans)], group.points, costs.MAX_POINTS_ALONE):
        return False
    small = [height for height in plans if height <= costs.SHORT_BAND_ROWS or 2 * plans[height][0] <= most]
    busy = [height for height in small if counts[height] >= gpu.cores]
    height = kernel.choose("rows", max(busy, default=min(plans)), plans)
    (size, chosen), tile = plans[height], _tile(group, height)
    scope = gpu.shared_scope(size + costs.REDUCTION_BYTES)

    at, root_loops = tiles.cut_output(s, gpu, group, tile)
    for unit in recomputed:
        s[unit.tensor].compute_inline()
    for unit in kept:
        if unit in products:
            stage = s[unit.tensor]
            stage.set_scope(scope)
            stage.compute_at(s[group.root.tensor], at)
            if len(stage.op.axis) > 1:
                multiple = max(BANK_ROW_BYTES // unit.itemsize, costs.MATRIX_ALIGNMENT)
                stage.storage_align(stage.op.axis[-2], multiple, costs.MATRIX_PADDING)
            _multiply(s, products[unit], own_loops(stage, unit), chosen[unit], scope, is_output=False)
        else:
            tiles.keep(s, gpu, group, unit, at, scope, tile, _BLOCK)
    if group.root in products:
        _multiply(s, products[group.root], root_loops, chosen[group.root], scope, is_output=True)
    else:
        tiles.lay_out(s, gpu, group, group.root, root_loops, tile, _BLOCK)
    return True


def _tile(group: Group, height: int) -> Tile:
    return dict.fromkeys(group.tile_axes, 1) | {group.tile_axes[-1]: height}


def _product(s: Schedule, gpu: Gpu, group: Group, unit: Unit) -> Product | None:
    """One whose rows are those of the tile, and whose columns are all of its other axes."""
    followers = [group.followers[unit][axis] for axis in group.tile_axes]
    followed = [each.axis for each in followers]
    product = Product.of(s, gpu, unit, followed[-1])
    is_plain = all(each == Follower(each.axis) for each in followers) and len(set(followed)) == len(followed)
    return product if product and is_plain and unit.axes == [*followed, *product.right.axes] else None


def _tiling(gpu: Gpu, product: Product, height: int, rooms: list[float]) -> Tiling | None:
    """The best in the first room that holds one."""
    problem = replace(product.problem, batch=gpu.cores, rows=height, is_copied=False)
    for room in rooms:
        fitting = [
            each for each in tilings(gpu, problem, room) if each.block[0] == height and each.threads <= _BLOCK.threads
        ]
        if fitting := [each for each in fitting if product.shared_bytes(each) <= room]:
            return min(fitting, key=functools.partial(cycles, gpu, problem, pieces=1))
    return None


def _multiply(s: Schedule, product: Product, loops: list[IterVar], tiling: Tiling, scope: str, is_output: bool) -> None:
    stage, count = s[product.unit.tensor], len(product.right.axes)
    sums, *operands = product.restate(s, tiling)
    rows, columns = loops[-count - 1], stage.fuse(*loops[-count:], name="column")
    _, at, *tile = stage.tile(rows, columns, *tiling.block, names=TILE_NAMES)
    product.store(s, sums, at, tile, tiling, scope if is_output and product.staging_bytes(tiling) else "local", _BLOCK)
    product.multiply(s, sums, operands, tiling, scope, _BLOCK)
