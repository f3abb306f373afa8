"""Readers that share the tiles of a product: a block keeps each tile in shared memory, and its sums in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernelgen._auto.gpu import costs
from kernelgen._auto.gpu.device import Block, Gpu, bind
from kernelgen._auto.gpu.spreading import spread
from kernelgen._auto.kernel import Assignment
from kernelgen._auto.recomputing import ProductReader, Recomputable, attach_operands
from kernelgen._auto.streams import Choose
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import int_value
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.schedule.stage import Stage
from kernelgen._language.tensor.axis import IterVar, axis_of
from kernelgen._language.tensor.tensor import Tensor


def share_tiles(found: Recomputable, choose: Choose, kernel_of: Callable[[Tensor], Assignment]) -> None:
    """Blocks cannot add to each other's sums, so each side of the product takes a pass."""
    for readers in found.passes:
        _one_pass(found, readers, Gpu())


def _one_pass(found: Recomputable, readers: Sequence[ProductReader], gpu: Gpu) -> None:
    s, allowed, block = found.s, gpu.capabilities, gpu.block(costs.SHARED_TILE_THREADS, costs.SHARED_TILE_THREADS)
    itemsize = max(found.product.outputs[0].dtype.itemsize, costs.WORD_BYTES)
    # Two blocks on a core hide each other's barriers.
    room = max(gpu.shared_bytes, allowed.max_dynamic_shared_bytes // 2)

    def size(side: int, with_operands: bool = True) -> int:
        row = len(readers) * side + 2 * found.work(readers) * with_operands
        return int(side * row * itemsize * costs.PADDING_GROWTH)

    staged = next((side for side in costs.SHARED_TILE_SIDES if size(side) <= room), 0)
    side = staged or next((n for n in costs.SHARED_TILE_SIDES if size(n, False) <= room), costs.SHARED_TILE_SIDES[-1])
    nest, scope = found.apply(readers, side, side), gpu.shared_scope(size(side, bool(staged)))
    tiles, loops = nest.tiles, zip(nest.stages, nest.tiles.loops, strict=True)
    *_, at = (gpu.bind_blocks(stage, shared[: nest.tasks]) for stage, shared in loops)
    attach_operands(s, nest, at)
    for operand, leading in zip(tiles.operands, nest.leading, strict=True):
        axes = s[operand].op.axis[leading:]
        if staged and all(int_value(axis_of(axis).extent) for axis in axes):
            _keep(s[operand], scope, axes)
            spread(s[operand], axes, block, 1)
        else:
            s[operand].compute_inline()
    _keep(s[tiles.elements], scope, s[tiles.elements].op.axis[-2:])
    _multiply(s, s[tiles.elements], s[tiles.elements].op.axis[-2:], tiles.products, block)
    for stage, inner, partial in zip(nest.stages, nest.inner, tiles.partials, strict=True):
        _multiply(s, stage, inner, [partial], block)


def _keep(stage: Stage, scope: str, axes: Sequence[IterVar]) -> None:
    stage.set_scope(scope)
    for rows in axes[-2:-1]:
        stage.storage_align(rows, 2 * costs.PLAIN_PADDING, costs.PLAIN_PADDING)


def _multiply(s: Schedule, stage: Stage, loops: Sequence[IterVar], sums: Sequence[Tensor], block: Block) -> None:
    """Gives each thread a rectangle of the last two loops, for which it computes the sums."""
    *others, column = loops
    y, row = stage.split(others.pop() if others else column, nparts=block.y, names=("thread_row", "row"))
    x, column = stage.split(column if loops[1:] else row, nparts=block.x, names=("thread_column", "column"))
    tile = [row, column] if loops[1:] else [column]
    stage.reorder(*others, y, x, *tile)
    bind(stage, y, "y")
    bind(stage, x, "x")
    count = int_value(make.product(axis_of(loop).extent for loop in tile))
    for each in map(s.__getitem__, sums):
        own = [axis for axis in each.op.axis if axis_of(axis).extent is not make.ONE][-len(tile) :]
        each.compute_at(stage, x)
        each.reorder(*each.op.reduce_axis, *own)
        for loop in own if count and count <= costs.MAX_SUMS else ():
            each.unroll(loop)
    for loop in tile if count and count <= costs.MAX_SUMS else ():
        stage.unroll(loop)
