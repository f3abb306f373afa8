"""Schedules a matrix product inside a block: tiles of its operands in shared memory, and its sums in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgen._auto.analysis.units import Read, Unit
from kernelgen._auto.gpu import accesses, costs
from kernelgen._auto.gpu.costs import MATRIX_PADDING, SECTOR_BYTES, WARP
from kernelgen._auto.gpu.device import Block, Gpu, bind
from kernelgen._auto.gpu.spreading import spread
from kernelgen._auto.gpu.tilings import Pair, Problem, Tiling
from kernelgen._core.ir.expr import Expr, Load, int_value
from kernelgen._core.ir.walk import loads
from kernelgen._core.target.instructions import Fragment, MatrixInstruction
from kernelgen._language.schedule.matmul import can_narrow
from kernelgen._language.schedule.operands import Operands, find_operands
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of, thread_axis
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producer_of


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a product, and how their operands lie in memory."""

    axes: list[Axis]
    reads: list[Read]
    is_along_depth: bool
    # How many elements can be loaded at once.
    lanes: int

    def is_copyable(self, itemsize: int) -> bool:
        """Whether its loads are wide enough for asynchronous copies."""
        return self.lanes > 1 and self.lanes * itemsize >= costs.WORD_BYTES


class Product:
    """A unit whose reduction is a matrix product."""

    def __init__(
        self,
        gpu: Gpu,
        unit: Unit,
        rows: list[Axis],
        columns: list[Axis],
        operands: Operands,
        instruction: MatrixInstruction | None,
    ) -> None:
        self.unit, self._gpu, parts = unit, gpu, operands.narrowest
        self._dtypes = instruction.dtypes[:2] if instruction else ()
        tightest = min(unit.terms, key=lambda read: min(accesses.stride(read, axis) for axis in unit.reduced))
        self.depth = sorted(unit.reduced, key=lambda axis: -accesses.stride(tightest, axis))
        self.left, self.right = self._side(rows, parts[0]), self._side(columns, parts[1])
        self.batch = [axis for axis in unit.axes if axis not in (*rows, *columns)]
        sides = self.left, self.right
        sizes = [dtype.itemsize for dtype in self._dtypes] or [sum(p.dtype.itemsize for p in side) for side in parts]
        is_copied = gpu.capabilities.has_async_copy and all(
            side.is_copyable(size) and (instruction or not side.is_along_depth) and len(loads(*values)) == 1
            for side, size, values in zip(sides, sizes, parts, strict=True)
        )
        count, m, n, k = map(unit.size, (self.batch, rows, columns, self.depth))
        self.problem = Problem(count, m, n, k, sizes[0], sizes[1], operands.accumulator.itemsize, is_copied)
        if instruction:
            # A transposing load moves pairs of bytes, so it gives each lane twice as many neighbouring results.
            left, right = (size == 1 and not side.is_along_depth for side, size in zip(sides, sizes, strict=True))
            (lane_rows, run_rows), (lane_columns, run_columns) = (lanes_and_run(instruction.sums, a) for a in "mn")
            self.problem = replace(
                self.problem,
                matrix_depth=instruction.shape[2],
                lanes=(lane_rows, lane_columns),
                run=(run_rows << left, run_columns << right),
                is_shuffled=(left, right),
            )

    @staticmethod
    def of(s: Schedule, gpu: Gpu, unit: Unit, row: Axis | None = None) -> Product | None:
        """With `row`, the other axes of the left side count as a batch."""
        if unit.core is None or unit.core_definition is None or not unit.is_contraction:
            return None
        definition = (plan := plan_of(s[unit.core])).definition
        assert definition is not None
        rows, columns = next(sides for sides in map(unit.sides, reversed(unit.axes)) if all(sides))
        if row is not None and row not in rows:
            return None
        rows = rows if row is None else [row]
        own = ([definition.axes[unit.loops.index(axis)] for axis in axes] for axes in (rows, columns))
        operands = find_operands(definition, *own)
        if operands.obstacle or not (operands.left and operands.right) or operands.accumulator.lanes > 1:
            return None
        suited = (
            each
            for each in gpu.capabilities.instructions
            if each.is_warp_product
            and each.dtypes[2] == operands.accumulator
            and can_narrow(plan, planning_of(s).plans, operands, each.dtypes[:2])
        )
        return Product(gpu, unit, rows, columns, operands, next(suited, None))

    def _side(self, axes: list[Axis], parts: Sequence[Expr]) -> Side:
        unit = self.unit
        reads = accesses.main_reads([read for read in unit.terms if any(axis in read.strides for axis in axes)])
        step = accesses.stride(reads[0], axes[-1])
        # The few taps of a strided window make a shorter run than its positions do.
        is_short = unit.size(unit.runs(self.depth, reads)[-1]) < costs.LEAST_RUN
        is_short &= step < unit.extents[self.depth[-1]]
        is_along_depth = accesses.stride(reads[0], self.depth[-1]) < step and not is_short
        # The padding of an image does not interrupt the runs of its filters.
        is_plain = all(isinstance(part, Load) and not any(index.args for index in part.args) for part in parts)
        is_plain &= {load.buffer for load in loads(*parts)} == {read.buffer for read in reads}
        walker = replace(unit, irregular=set()) if is_plain else unit
        run = walker.runs(self.depth if is_along_depth else axes, reads)[-1]
        most = self._gpu.lanes(max(read.buffer.dtype.itemsize for read in reads))
        return Side(axes, reads, is_along_depth, accesses.aligned_lanes(unit, run, reads, most))

    def restate(self, s: Schedule, tiling: Tiling, pieces: int = 1) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Tensor cores take operands as they lie. Other threads load runs of rows and of columns."""
        core, is_free = self.unit.core, self.problem.has_tensor_cores
        assert core is not None
        own = s[core].op.axis
        rows, columns = ([own[self.unit.loops.index(axis)] for axis in side.axes] for side in (self.left, self.right))
        depth = [axis for axis in s[core].op.reduce_axis if axis_of(axis) not in self.depth]
        options = {"dtypes": list(map(str, self._dtypes))} if self._dtypes else {}
        made = s.as_matmul(
            core,
            rows,
            columns,
            tile=(*tiling.block, tiling.depth * pieces),
            depth=[*depth, *(axis.public for axis in self.depth)],
            transposed=(not (is_free and self.left.is_along_depth), is_free and self.right.is_along_depth),
            **options,
        )
        s[core].compute_inline()
        return made

    def output_loops(self, stage: Stage) -> tuple[list[IterVar], IterVar, IterVar]:
        """The unit's batch axes, its fused rows and its fused columns, in that order."""
        groups = [[axis.public for axis in axes] for axes in (self.batch, self.left.axes, self.right.axes)]
        stage.reorder(*groups[0], *groups[1], *groups[2])
        return groups[0], stage.fuse(*groups[1], name="row"), stage.fuse(*groups[2], name="column")

    @property
    def stored_lanes(self) -> int:
        """How many neighbouring columns can be stored at once."""
        unit, columns = self.unit, self.right.axes
        run = [axis for axis in columns if set(unit.axes[unit.axes.index(axis) :]) <= set(columns)]
        return accesses.aligned_lanes(
            unit, run, [], accesses.widest_lanes(self._gpu, unit, accesses.main_reads(unit.reads))
        )

    def staging_bytes(self, tiling: Tiling) -> int:
        """Where threads hold too short runs of results to store whole sectors, they exchange them in shared memory."""
        core, definition = self.unit.core, self.unit.core_definition
        assert core is not None and definition is not None and definition.reduction is not None
        itemsize = min(output.dtype.itemsize for output in producer_of(self.unit.tensor).outputs)
        if self.stored_lanes >= tiling.run[1] and tiling.lanes[1] * tiling.run[1] * itemsize >= SECTOR_BYTES:
            return 0
        size = self.problem.accumulator if definition.reduction.init else buffer_of(core).dtype.itemsize
        return tiling.block[0] * (tiling.block[1] + self._staging_padding(tiling)) * size

    def _staging_padding(self, tiling: Tiling) -> int:
        """The rows that a warp stores at once then start in different banks."""
        return tiling.lanes[1] * tiling.run[1] // tiling.run[0] if self.problem.has_tensor_cores else MATRIX_PADDING

    def shared_bytes(self, tiling: Tiling) -> int:
        return tiling.shared_bytes(self.problem) + self.staging_bytes(tiling)

    def store(
        self, s: Schedule, sums: Tensor, at: IterVar, loops: Sequence[IterVar], tiling: Tiling, scope: str, block: Block
    ) -> None:
        """Schedules the two loops of the unit's tile, which are inside `at`, and keeps the sums in a scope."""
        stage, (*_, rows, columns) = s[self.unit.tensor], s[sums].op.axis
        s[sums].set_scope(scope)
        if scope == "local":
            s[sums].compute_at(stage, lay_out_sums(stage, loops[0], loops[1], tiling))
            return
        s[sums].compute_at(stage, at)
        s[sums].storage_align(rows, 2 * self._staging_padding(tiling), self._staging_padding(tiling))
        lay_out_sums(s[sums], rows, columns, tiling)
        loops = _rows_apart(stage, loops, tiling.block[1]) if buffer_of(sums).dtype.itemsize == 2 else loops
        # Threads that each read several vectors of sums in a row would meet in the same banks.
        most = self._gpu.lanes(buffer_of(sums).dtype.itemsize) if self.problem.has_tensor_cores else self.stored_lanes
        rounds, _ = spread(stage, loops, block, min(self.stored_lanes, most))
        stage.unroll(stage.split(rounds, factor=costs.LOADS_IN_FLIGHT, names=("round_group", "round"))[1])

    def multiply(
        self, s: Schedule, sums: Tensor, tiles: Sequence[Sequence[Tensor]], tiling: Tiling, scope: str, block: Block
    ) -> None:
        """Schedules the reduction of a stage, whose other loops are a thread's, and the tiles that it reads."""
        stage = s[sums]
        steps, step = stage.split(stage.op.reduce_axis[-1], factor=tiling.depth, names=("depth_block", "depth"))
        row, column = [loop for loop in stage.leaf_iter_vars if not axis_of(loop).is_reduction][-2:]
        stage.reorder(steps, step, row, column)
        stage.unroll(row)
        stage.vectorize(column)
        if self.problem.has_tensor_cores:
            stage.pragma(step, "tensor_core")
        else:
            stage.unroll(step)
        count = int_value(axis_of(steps).extent)
        if count is None or count > 1:
            stage.pipeline(steps, min(tiling.stages, count or tiling.stages))
        sides = {"left": self.left, "right": self.right}
        for (name, side), length, operands in zip(sides.items(), tiling.block, tiles, strict=True):
            for tile in operands:
                if not self.problem.has_tensor_cores:
                    registers = s[s.cache_read(tile, "local", [sums], role=f"{name}_run")]
                    registers.compute_at(stage, step)
                    registers.vectorize(registers.op.axis[-1])
                s[tile].set_scope(scope)
                s[tile].compute_at(stage, steps)
                self._fill(s[tile], side, length, tiling.depth, block)

    def _fill(self, stage: Stage, side: Side, length: int, depth: int, block: Block) -> None:
        *_, outer, inner = stage.op.axis
        width = depth if side.is_along_depth else length
        lanes = min(side.lanes, width, max(length * depth // block.threads, 1))
        loops = [outer, inner]
        if self.problem.has_tensor_cores:
            swizzle(stage, width, side.is_along_depth)
        elif side.is_along_depth:
            # A warp loads one sector of several rows, and scatters them to columns in different banks.
            stage.storage_align(outer, WARP, costs.PLAIN_PADDING)
            sector = max(SECTOR_BYTES // buffer_of(stage.op.output(0)).dtype.itemsize, lanes)
            sectors, element = stage.split(outer, factor=min(sector, width), names=("sector", "element"))
            loops = [sectors, inner, element]
            stage.reorder(*loops)
        stage.unroll(spread(stage, loops, block, lanes)[0])


def lanes_and_run(sums: Fragment, axis: str) -> Pair:
    """How many lanes lie side by side along an axis, and how many neighbouring elements each has."""
    steps = [int(bit[1:]) for bit in sums.lanes.split() if bit[0] == axis]
    return 1 << len(steps), min(steps)


def swizzle(stage: Stage, width: int, is_along_depth: bool) -> None:
    """Exchanges the vectors of each row, so that those of the eight rows of a matrix lie in different banks."""
    *batch, outer, inner = stage.op.axis
    itemsize = buffer_of(stage.op.output(0)).dtype.itemsize
    run, per_line = costs.VECTOR_BYTES // itemsize, costs.BANK_ROW_BYTES // costs.VECTOR_BYTES
    if (vectors := min(width // run, per_line)) > 1:
        # A transposed matrix of bytes has every other pair of 16 rows.
        pair = outer // 2
        row = pair // 2 * 2 + outer % 2 if itemsize == 1 and not is_along_depth else outer
        stage.storage_layout(*batch, outer, (inner // run ^ row // (per_line // vectors) % vectors) * run + inner % run)


def _rows_apart(stage: Stage, loops: Sequence[IterVar], width: int) -> list[IterVar]:
    """For a tile of 16-bit values whose rows are padded by 8, so that any eight start in different banks.

    A quarter of a warp moves 64 values at once. Where those are several rows, it takes rows that share no bank.
    """
    if width >= costs.QUARTER_WARP_VALUES:
        return list(loops)
    eights, row = stage.split(loops[0], factor=MATRIX_PADDING, names=("row_group", "row"))
    far, near = stage.split(row, factor=width // MATRIX_PADDING, names=("far_row", "near_row"))
    stage.reorder(near, far)
    return [eights, near, far, loops[1]]


def lay_out_sums(stage: Stage, rows: IterVar, columns: IterVar, tiling: Tiling) -> IterVar:
    """Gives each thread its runs of a block's tile, and gives the thread axis."""
    parts = []
    loops = {"row": rows, "column": columns}
    for (name, loop), per_warp, count, length in zip(loops.items(), tiling.warp, tiling.lanes, tiling.run, strict=True):
        loop, run = stage.split(loop, factor=length, names=(f"{name}_runs", name))
        loop, lane = stage.split(loop, factor=count, names=(f"{name}_groups", f"lane_{name}"))
        warp, group = stage.split(loop, factor=per_warp // count // length, names=(f"warp_{name}", f"{name}_group"))
        parts.append((warp, group, lane, run))
    warps, virtual, lanes, runs = zip(*parts, strict=True)
    stage.reorder(*virtual, *warps, *lanes, *runs)
    for loop in virtual:
        stage.bind(loop, thread_axis("vthread"))
    bind(stage, stage.fuse(*warps, name="warp"), "y")
    bind(stage, thread := stage.fuse(*lanes, name="lane"), "x")
    stage.unroll(runs[0])
    stage.vectorize(runs[1])
    return thread
