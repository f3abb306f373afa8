"""Readers that share the tiles of a product: every stage in a tile is whole, and is cut into register tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from kernelgen._auto.analysis.describe import first_tensor
from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.costs import CPU_TILE_COLUMNS, CPU_TILE_ROWS
from kernelgen._auto.cpu import costs
from kernelgen._auto.cpu.elements import schedule_elements
from kernelgen._auto.cpu.part import Part, Place, even_size
from kernelgen._auto.cpu.register_tiles import step_cycles
from kernelgen._auto.kernel import Assignment
from kernelgen._auto.machine import Machine
from kernelgen._auto.recomputing import Recomputable, SharedNest, attach_operands
from kernelgen._auto.streams import Choose
from kernelgen._core.dtype import FLOAT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import int_value
from kernelgen._core.ir.walk import loads
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import IterVar, axis_of
from kernelgen._language.tensor.tensor import Tensor


def share_tiles(found: Recomputable, choose: Choose, kernel_of: Callable[[Tensor], Assignment]) -> None:
    """One pass serves sums along both sides of a tile, but cores can then share only its batch."""
    machine, passes = Machine(), found.passes
    together = found.work(found.readers) * ceildiv(tasks := found.tasks(found.readers), machine.cores)
    apart = sum(map(found.work, passes)) * tasks / machine.cores
    is_one_pass = len(passes) == 1 or choose("one_pass", int(together <= apart), [0, 1])
    lanes = max(machine.vector_bytes // max(found.product.outputs[0].dtype.itemsize, FLOAT32.itemsize), 1)

    def side(name: str, dimension: int, most: int, multiple: int) -> int:
        length = int_value(found.product.outputs[0].shape[dimension])
        return choose(name, even_size(length or most, most, multiple), [most // 2, most, 2 * most])

    rows = side("rows", found.sides.row, CPU_TILE_ROWS, lanes)
    columns = side("columns", found.sides.column, CPU_TILE_COLUMNS, costs.MAX_TILE_VECTORS * lanes)
    for readers in [found.readers] if is_one_pass else passes:
        _SharedTile(found, found.apply(readers, rows, columns), machine, lanes).schedule(kernel_of)


class _SharedTile:
    def __init__(self, found: Recomputable, nest: SharedNest, machine: Machine, lanes: int) -> None:
        self._s, self._sizes, self._nest, self._machine, self._lanes = found.s, found.sizes, nest, machine, lanes

    def schedule(self, kernel_of: Callable[[Tensor], Assignment]) -> None:
        s, nest, tiles = self._s, self._nest, self._nest.tiles
        if nest.tasks:
            pairs = zip(nest.stages, tiles.loops, strict=True)
            *_, task = (stage.fuse(*loops[: nest.tasks], name="task") for stage, loops in pairs)
            nest.stages[-1].parallel(task)
            attach_operands(s, nest, task)
        for operand, shared in zip(tiles.operands, nest.leading, strict=True):
            place = plan_of(s[operand]).attachment
            assert place is not None
            at = Place(nest.stages[-1], place.axis.public)
            schedule_elements(Part.alone(s, kernel_of(operand)).attached(operand, at, dict.fromkeys(range(shared), 1)))
        self._multiply(s[tiles.elements], s[tiles.elements].op.axis[-2:], tiles.products, is_unrolled=False)
        for stage, loops, partial in zip(nest.stages, nest.inner, tiles.partials, strict=True):
            if not s[partial].op.reduce_axis:
                s[partial].compute_inline()
                stage.reorder(*loops)
                stage.vectorize(loops[-1])
            elif len(loops) == 1 and self._is_along_rows(partial):
                self._sum_rows(stage, loops[0], partial)
            else:
                self._multiply(stage, loops, [partial])

    def _is_along_rows(self, partial: Tensor) -> bool:
        definition = plan_of(self._s[partial]).definition
        assert definition is not None
        return any(
            load.args[-1] is axis.var for load in loads(*definition.values) for axis in definition.reduction_axes
        )

    def _sum_rows(self, stage: Stage, row: IterVar, partial: Tensor) -> None:
        s = self._s
        _, lane = s[partial].split(s[partial].op.reduce_axis[-1], factor=self._lanes, names=("step", "lane"))
        per_lane = s[first_tensor(s.rfactor(partial, lane, factor_axis=-1, role="per_lane"))]
        per_lane.reorder(*per_lane.op.reduce_axis, per_lane.op.axis[-1])
        per_lane.vectorize(per_lane.op.axis[-1])
        for each in (per_lane, s[partial]):
            each.compute_at(stage, row)

    def _multiply(
        self, stage: Stage, loops: Sequence[IterVar], sums: Sequence[Tensor], is_unrolled: bool = True
    ) -> None:
        """Cuts the last two loops into register tiles, in each of which the sums are computed."""
        *others, column = loops
        height, width = self._register_tile(*([1, *(self._sizes(axis_of(loop).extent) for loop in loops)][-2:]))
        panel, column = stage.split(column, factor=width, names=("panel", "column"))
        outer, tile = [*others[:-1], panel], [column]
        for row in others[-1:]:
            row_tile, row = stage.split(row, factor=height, names=("row_tile", "row"))
            outer, tile = [*outer, row_tile], [row, column]
        stage.reorder(*outer, *tile)
        # Every copy of a long formula would have its own code for edges and masks, and take seconds to compile.
        _mark(stage, tile if is_unrolled else stage.split(column, factor=self._lanes, names=("vector", "lane"))[1:])
        for each in map(self._s.__getitem__, sums):
            own = [axis for axis in each.op.axis if axis_of(axis).extent is not make.ONE][-len(tile) :]
            each.compute_at(stage, outer[-1])
            each.reorder(*each.op.reduce_axis, *own)
            _mark(each, own)

    def _register_tile(self, rows: int, columns: int) -> tuple[int, int]:
        def cycles(tile: tuple[int, int]) -> float:
            height, vectors = tile
            return ceildiv(rows, height) * ceildiv(columns, vectors * self._lanes) * step_cycles(height, vectors)

        # A height that leaves a tail would double the code.
        heights = [n for n in range(1, costs.MAX_STREAM_TILE_ROWS + 1) if rows % n == 0 or n == costs.STREAM_TILE_ROWS]
        shapes = itertools.product(heights, range(1, costs.MAX_TILE_VECTORS + 1))
        height, vectors = min((s for s in shapes if (s[0] + 1) * s[1] < self._machine.vector_registers), key=cycles)
        return height, vectors * self._lanes


def _mark(stage: Stage, tile: Sequence[IterVar]) -> None:
    for loop in tile[:-1]:
        stage.unroll(loop)
    stage.vectorize(tile[-1])
