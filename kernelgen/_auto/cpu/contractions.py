"""Matmuls, convolutions and their kin: a tile of vector registers, fed from packed panels that stay in cache."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from kernelgen._auto import dispatch
from kernelgen._auto.analysis.describe import first_tensor
from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.cpu import costs
from kernelgen._auto.cpu.elements import schedule_elements
from kernelgen._auto.cpu.fields import packed_fields, unpacked_term
from kernelgen._auto.cpu.part import (
    Part,
    Place,
    SizedLoop,
    dividing_size,
    fuse,
    loop_over,
    order,
    size_of,
    split,
    split_into,
)
from kernelgen._auto.cpu.reductions import schedule_reduction
from kernelgen._auto.cpu.register_tiles import RegisterTile, best_tiles, chosen_tile
from kernelgen._auto.cpu.stored import as_stored, storable
from kernelgen._core.ir.walk import loads
from kernelgen._language.schedule.operands import Operand, find_operands
from kernelgen._language.schedule.stage import Stage
from kernelgen._language.tensor.axis import Axis, IterVar
from kernelgen._language.tensor.tensor import Tensor, tensor_of


@dataclass(frozen=True)
class _CacheBlocks:
    """A task multiplies one of `row_blocks` by `panels` panels, `depth` iterations of one reduction at a time."""

    panels: int
    row_blocks: int
    depth: int | None
    # Which reduction that is. Those outside it take one iteration in a block.
    level: int = 0


def schedule_contraction(part: Part) -> None:
    unit = part.unit
    assert unit.core_definition is not None
    tiles = best_tiles(part, part.lanes(unit.core_definition.values))
    if not tiles or part.choose("streams", _is_skinny(part), [0, 1]):
        schedule_reduction(part)
        return
    _Contraction(part, chosen_tile(part, tiles)).schedule()


def _is_skinny(part: Part) -> bool:
    """Whether the larger operand is used so few times that it is best read where it lies."""
    unit = part.unit
    # Panels would hold such weights as floats, and fields would be unpacked into them one by one.
    if (words := unpacked_term(unit)) and (
        packed_fields(unit)
        or part.kernel.is_constant(words.buffer)
        or part.size([axis for axis in part.axes if axis not in words.strides]) < costs.LEAST_UNPACKED_ROWS
    ):
        return True
    heavy = unit.heavy_term
    if heavy is None or part.kernel.is_constant(heavy.buffer) or heavy.bytes < part.machine.first_cache:
        return False
    along = [
        axis for axis, step in heavy.strides.items() if step == 1 and unit.extents[axis] >= costs.LEAST_STREAMED_RUN
    ]
    is_contiguous = any(axis in along for axis in unit.reduced)
    if is_contiguous and unit.size(unit.reduced) < costs.LEAST_DOT_TERMS:
        return False
    light = [term for term in unit.terms if term is not heavy]
    if is_contiguous and not all(any(term.strides.get(axis) == 1 for axis in unit.reduced) for term in light):
        return False
    is_contiguous |= any(axis in along for axis in part.axes)
    return is_contiguous and part.size([a for a in part.axes if a not in heavy.strides]) < costs.LEAST_PACKED_ROWS


class _Contraction:
    def __init__(self, part: Part, tile: RegisterTile) -> None:
        assert part.unit.core is not None
        self._part, self._tile, self._s, self._core = part, tile, part.s, part.unit.core
        self._reduced = [loop_over(part.unit, axis) for axis in part.unit.reduced]

    def schedule(self) -> None:
        part, tile, s, stage = self._part, self._tile, self._s, self._part.stage
        if not tile.packs_rows:
            self._store_rows()
        used = {*tile.outer_rows, *tile.row_axes, *tile.column_axes}
        batch_axes = [[axis] for axis in part.axes if axis not in used]
        *outer, m, n = part.fused([*batch_axes, *([axis] for axis in tile.outer_rows), tile.row_axes, tile.column_axes])
        batch, row_loops = outer[: len(batch_axes)], outer[len(batch_axes) :]
        row_tiles, rows = split(stage, m, tile.rows, "row_tile", "row")
        # The last panel is padded, so a tile keeps its width even where the whole is narrower.
        panels, columns = split(stage, n._replace(is_fixed=False), tile.columns, "panel", "column")
        panels, row_loops = panels._replace(is_fixed=n.is_fixed), [*row_loops, row_tiles]
        blocks = self._blocks(size_of(batch), size_of(row_loops), panels.extent)

        row_blocks, row_loops = self._cut_rows(row_loops, blocks)
        column_blocks, panels = split(stage, panels, blocks.panels, "column_block", "panel")
        outer, inner = [*batch, column_blocks, *row_blocks], [*row_loops, panels, rows, columns]
        order(stage, [*outer, *inner])
        leaves = stage.leaf_iter_vars
        total = first_tensor(
            s.pack(
                self._core,
                "global",
                part.unit.tensor,
                leaves,
                recompute=True,
                role="tile" if blocks.depth is None else "block",
            )
        )
        part.spread(outer, inner, part.unit.points // costs.PRODUCTS_PER_POINT, are_tasks=True)
        task, leading = part.place(), len(leaves) - len(inner)
        stage.unroll(rows.var)
        stage.vectorize(columns.var)

        place, product = Place(stage, panels.var), total
        if blocks.depth is not None:
            s[total].compute_at(*task)
            piece, inside = split(s[total], self._reduced[blocks.level], blocks.depth, "depth_block", "depth")
            piece = fuse(s[total], [*self._reduced[: blocks.level], piece], "depth_block")
            self._reduced[: blocks.level + 1] = [inside]
            product = first_tensor(s.rfactor(total, piece.var, role="tile"))
            axes = s[total].op.axis
            s[total].reorder(*s[total].op.reduce_axis, *axes[leading:])
            self._mark_tile(s[total])
            task, place, leading = Place(s[total], s[total].op.reduce_axis[0]), Place(s[total], axes[-3]), leading + 1
        s[product].compute_at(*place)
        self._pack(product, task, leading, blocks)
        self._multiply(s[product])

    def _depth(self) -> tuple[int | None, int]:
        """The iterations in a block of the reduction, if it is cut, and which of its loops those are."""
        part, tile, loops = self._part, self._tile, self._reduced
        panel_bytes = size_of(loops) * tile.vectors * part.machine.vector_bytes
        if tile.waits_for_memory:
            steps = costs.SHALLOW_DEPTH  # many panels then fit the cache, so packing can read long runs
        else:
            steps = costs.BLOCK_DEPTH if panel_bytes > costs.PANEL_CACHE_SHARE * part.machine.second_cache else 0
        if not all(loop.is_fixed for loop in loops):
            return None, 0
        steps = part.choose("depth", steps, [0, *(n for n in (64, 128, 256, 512, 1024, 2048) if n < size_of(loops))])
        if not steps:
            return None, 0
        # One iteration may itself be too deep, as one image is in the gradient of a convolution's weights.
        level = next(k for k in range(len(loops)) if size_of(loops[k + 1 :]) <= max(steps, costs.BLOCK_DEPTH))
        steps //= size_of(loops[level + 1 :])
        multiple = costs.DEPTH_MULTIPLE if steps > costs.LEAST_ROUNDED_DEPTH else 1
        return dividing_size(loops[level].extent, max(steps, 1), multiple), level

    def _blocks(self, batches: int, row_tiles: int, panels: int) -> _CacheBlocks:
        part, tile, (depth, level) = self._part, self._tile, self._depth()
        row_bytes, room = tile.vectors * part.machine.vector_bytes, part.machine.second_cache // 2
        terms = size_of(self._reduced) if depth is None else depth * size_of(self._reduced[level + 1 :])
        most = min(max(room // (terms * row_bytes), 1), panels, costs.MAX_PANELS)
        least = 1 if depth is None else ceildiv(row_tiles * tile.rows * most * row_bytes, room)
        cores = part.machine.cores if part.tile is None else 1
        # Each task brings its rows from a further cache once, and waits for each run that it packs from memory.
        fetching = costs.ROW_FETCH_SHARE * tile.panel_cycles / tile.vectors
        waiting = costs.RUN_START_CYCLES * size_of(self._reduced) if tile.waits_for_memory else 0

        def cycles(option: tuple[int, int]) -> float:
            count, row_blocks = option
            tasks = batches * ceildiv(panels, count) * row_blocks
            one = count * tile.packing_cycles + (count * tile.panel_cycles + fetching) / row_blocks
            fullness = panels / (ceildiv(panels, count) * count)
            # The other cores idle while the last task runs.
            idle = (cores - 1) * (1 + (tasks % cores > 0))
            return (one * (fullness * tasks + idle) + waiting * (tasks + idle)) / min(cores, tasks)

        heights = sorted({min(least << k, row_tiles) for k in range(costs.MAX_ROW_BLOCK_DOUBLINGS)})
        count, row_blocks = min(itertools.product(range(most, 0, -1), heights), key=cycles)
        count = part.choose("panels", count, [n for n in (1, 2, 3, 4, 6, 8, 12, 16) if n <= panels])
        return _CacheBlocks(count, part.choose("row_blocks", row_blocks, heights[:5]), depth, level)

    def _cut_rows(self, loops: list[SizedLoop], blocks: _CacheBlocks) -> tuple[list[SizedLoop], list[SizedLoop]]:
        """The loop over blocks of rows, if there are several, and the loops inside a block."""
        stage, is_fixed = self._part.stage, all(loop.is_fixed for loop in loops)
        if blocks.row_blocks == 1 and (is_fixed or blocks.depth is None):
            return [], loops
        order(stage, loops)
        if not is_fixed:
            last = max(k for k, loop in enumerate(loops) if not loop.is_fixed)
            size = max(size_of(loops[last:]) // blocks.row_blocks, costs.LEAST_SYMBOLIC_BLOCK)
            size //= size_of(loops[last + 1 :])
            block, inside = split(
                stage, loops[last], size, "row_block", "row_group" if loops[last + 1 :] else "row_tile"
            )
            return [*loops[:last], block], [inside, *loops[last + 1 :]]
        count = next((n for n in range(1, len(loops)) if size_of(loops[:n]) >= blocks.row_blocks), len(loops))
        name = "row_tile" if count == len(loops) else "row_group"
        block, inside = split_into(stage, fuse(stage, loops[:count], name), blocks.row_blocks, "row_block", name)
        return [block], [inside, *loops[count:]]

    def _operands(self, tensor: Tensor, rows: Sequence[Axis], column: Axis) -> tuple[list[Operand], list[Operand]]:
        definition = self._part.kernel.analysis.simplified(tensor)
        return storable(find_operands(definition, rows, [column]), definition)

    def _copy(self, operand: Operand, reader: Tensor, loops: Sequence[object], role: str, **options: bool) -> Tensor:
        source = tensor_of(operand.reads[0].buffer)
        return first_tensor(self._s.pack(source, "global", reader, loops, **options, role=role))

    def _store_rows(self) -> None:
        """An operand that is computed, such as a cast or a padded image, is stored once in its own shape."""
        part, tile, definition = self._part, self._tile, self._part.kernel.analysis.expanded(self._core)
        own = dict(zip(part.unit.loops, definition.axes, strict=True))
        rows = [own[axis] for axis in (*tile.outer_rows, *tile.row_axes)]
        for operand in self._operands(self._core, rows, own[tile.column_axes[-1]])[0]:
            if dimensions := as_stored(operand, definition):
                stored = self._copy(operand, self._core, dimensions, "stored")
                self._schedule_copy(stored, part.tile if self._is_in_tile(operand) else None, {})

    def _pack(self, product: Tensor, task: Place, leading: int, blocks: _CacheBlocks) -> None:
        """`leading` dimensions of the product are fixed in a task."""
        part, definition = self._part, self._part.kernel.analysis.expanded(product)
        (*axes, row, column), reduced = definition.axes, definition.reduction_axes
        is_repeated = blocks.row_blocks > costs.MAX_REPACKINGS
        is_repeated |= not part.cut.isdisjoint({*self._tile.outer_rows, *self._tile.row_axes})
        for operand in self._operands(product, [row], column)[1]:
            loops = [axis for axis in (*axes, *reduced, column) if operand.uses(axis) or axis is axes[-1]]
            is_constant = all(map(part.kernel.is_constant, operand.buffers))
            is_root = (is_constant or (is_repeated and not part.unit.is_stepped)) and not self._is_in_tile(operand)
            fixed = sum(axis in axes[:leading] for axis in loops)
            # Weights of 8 and 16 bits stay that small, and are widened as they are loaded.
            is_narrow = is_constant and operand.reads[0].dtype.itemsize <= 2 and len(loads(operand.value)) == 1
            packed = self._copy(operand, product, [axis.public for axis in loops], "panels", alone=is_narrow)
            self._schedule_copy(packed, None if is_root else task, dict.fromkeys(range(fixed), 1))
        for operand in self._operands(product, [row], column)[0] if self._tile.packs_rows else ():
            if operand.uses(row) and not self._is_in_tile(operand):
                loops = [axis for axis in (*axes, *reduced, row) if operand.uses(axis)]
                self._schedule_copy(self._copy(operand, product, [axis.public for axis in loops], "rows"), None, {})

    def _is_in_tile(self, operand: Operand) -> bool:
        return not self._part.in_tile.isdisjoint(operand.buffers)

    def _schedule_copy(self, copy: Tensor, place: Place | None, extents: dict[int, int]) -> None:
        part = self._part
        if place is None:
            dispatch.hand_on(self._s, part.kernel.helper(copy, f"{part.name}packing"))
        else:
            schedule_elements(part.attached(copy, place, extents))

    def _multiply(self, stage: Stage) -> None:
        loops, steps = self._reduced, 1
        # In an unrolled window, compilers keep what neighbouring rows share in registers, and spill the tile.
        most = self._part.choose("window", 1, [1, 3, 9]) if loops[1:] else costs.MAX_UNROLLED_STEPS
        # A symbolic size gives a tile edges in every direction, and each would be unrolled too.
        for loop in reversed(loops) if all(loop.is_fixed for loop in self._part.loops.values()) else ():
            if not loop.is_fixed or (steps := steps * loop.extent) > most:
                break
            stage.unroll(loop.var)
        is_long = loops[-1].is_fixed and loops[-1].extent > costs.MAX_UNROLLED_STEPS
        # A large tile hides the loop's own instructions, and a tail would be one more copy of the tile.
        most = costs.MAX_UNROLLED_PRODUCTS // (self._tile.rows * self._tile.vectors)
        factor = next((n for n in costs.UNROLL_FACTORS if n <= most and loops[-1].extent % n == 0), 1)
        if is_long and (factor := self._part.choose("unroll", factor, [1, 2, 4, 8])) > 1:
            stage.unroll(split(stage, loops[-1], factor, "depth_group", "step")[1].var)
        tile: list[IterVar] = stage.op.axis[-2:]
        order(stage, [SizedLoop(axis, 0, True) for axis in tile])
        self._mark_tile(stage)

    def _mark_tile(self, stage: Stage) -> None:
        stage.unroll(stage.op.axis[-2])
        stage.vectorize(stage.op.axis[-1])
