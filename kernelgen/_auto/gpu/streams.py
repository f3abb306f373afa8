"""Attention and its kin: a block takes some rows through all the tiles of a stream.

Operands pass through shared memory. Scores and carries stay in the registers of the few threads that share a row. So do
the weights on tensor cores, where each lane computes just those that the instruction wants from it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kernelgen._auto.analysis.describe import first_tensor
from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.gpu import accesses, costs
from kernelgen._auto.gpu.device import Gpu, bind, round_down
from kernelgen._auto.gpu.products import swizzle
from kernelgen._auto.gpu.spreading import spread
from kernelgen._auto.gpu.stream_tilings import StreamProblem, StreamTiling, TileProduct, stream_tilings
from kernelgen._auto.kernel import Assignment
from kernelgen._auto.streams import Choose, Streamable
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, int_value
from kernelgen._core.ir.walk import mentions, substitute
from kernelgen._core.origin import user_origin
from kernelgen._language.schedule.matmul import is_widened
from kernelgen._language.schedule.operands import find_operands
from kernelgen._language.schedule.rescaling import Fold
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of, thread_axis
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.tensor import Tensor, producer_of, tensor_of

# A side of no more elements would be whole in every lane's registers, and not shared out as an instruction does.
_NARROWEST = 2


def stream(found: Streamable, choose: Choose, kernel_of: Callable[[Tensor], Assignment]) -> None:
    gpu = Gpu()
    shape = _StreamShape(found, gpu, has_matrices=True)
    # A picked score must be summed in the order of the others, which only plain threads can repeat.
    is_small = found.size(found.chain.rows) * shape.length < costs.MAX_STORED_PRODUCT
    if found.picks and shape.problem.instruction and is_small:
        return
    if found.picks or not any(stream_tilings(gpu, shape.problem)):
        shape = _StreamShape(found, gpu, has_matrices=False)

    def pieces(tiling: StreamTiling) -> int:
        return 1 if found.picks else tiling.pieces(gpu)

    ranked = sorted(dict.fromkeys(stream_tilings(gpu, shape.problem)), key=lambda each: each.cycles(gpu, pieces(each)))
    if (
        ranked
        and not (found.picks and ranked[0].pieces(gpu) > costs.LEAST_STREAM_PIECES)
        and choose("streamed", 1, [0, 1])
    ):
        tiling = ranked[choose("layout", 0, range(len(ranked[:8])))]
        _BlockStream(found, gpu, shape, tiling, pieces(tiling), kernel_of).schedule()


class _StreamShape:
    """The axes that a block takes a part of, and the products of a tile. None stands for one that is no matmul."""

    def __init__(self, found: Streamable, gpu: Gpu, has_matrices: bool) -> None:
        chain, self._found, self.length = found.chain, found, found.sizes(found.chain.length)
        if int_value(chain.length) is None and all(int_value(axis.extent) for axis in chain.rows):
            self.length = max(self.length, costs.GROWING_LENGTH)
        sharing = found.sharing
        self.rows = sorted(sharing, key=lambda axis: found.size([axis]))[-1:]
        # A few queries fill a block together with the other heads of their group.
        is_few = found.size(self.rows) < costs.STREAM_TERMS[0] and all(int_value(axis.extent) for axis in sharing)
        if is_few and sharing == chain.rows[len(chain.rows) - len(sharing) :]:
            self.rows = sharing
        self.columns = found.columns[-1:]
        is_wide = has_matrices and min(found.size(self.rows), found.size(self.columns or self.rows)) > _NARROWEST
        self._instructions = [each for each in gpu.capabilities.instructions if each.is_warp_product and is_wide]
        # Shaders keep narrow elements in whole words.
        self._least_bytes = 1 if gpu.capabilities.has_pointers else costs.WORD_BYTES
        self.scoring = [self._scoring(chain.restated(load)) for load in found.products]
        self.summing = {k: self._summing(fold) for k, fold in enumerate(chain.folds, 1) if self._has_columns(fold)}
        batch = found.size([axis for axis in (*chain.rows, *found.columns) if axis not in (*self.rows, *self.columns)])
        narrow = [fold for fold in chain.folds if not self._has_columns(fold)]
        weights = TileProduct(2 * chain.dtype.itemsize, 0, None)
        self.problem = StreamProblem(
            batch,
            found.size(self.rows),
            self.length,
            found.size(self.columns) if self.columns else 0,
            chain.dtype.itemsize,
            chain.dtype.itemsize + sum(max(t.dtype.itemsize, costs.WORD_BYTES) for fold in narrow for t in fold.terms),
            tuple(filter(None, self.scoring)),
            tuple(each or weights for each in self.summing.values()),
        )

    def _has_columns(self, fold: Fold) -> bool:
        return any(mentions(term, {axis.var for axis in self.columns}) for term in fold.terms)

    def _scoring(self, definition: Definition) -> TileProduct | None:
        chain = self._found.chain
        depth = make.product(definition.ranges[axis][1] for axis in definition.reduction_axes)
        product = self._product(definition, [Axis("term", "data", chain.position, chain.length)])
        return product and product._replace(depth=self._found.sizes(depth), is_fixed=int_value(depth) is not None)

    def _summing(self, fold: Fold) -> TileProduct | None:
        chain = self._found.chain
        scores: dict[Expr, Expr] = dict.fromkeys((chain.rescaling.score, chain.rescaling.offset), chain.scores)
        terms = tuple(substitute(term, scores) for term in fold.terms)
        sums = Definition((), (), terms, Reduction(fold.combiner, (), (), ()), user_origin("auto_schedule"))
        return self._product(sums, self.columns, is_weighted=True)

    def _product(self, definition: Definition, columns: list[Axis], is_weighted: bool = False) -> TileProduct | None:
        if len(definition.values) > 1:
            return None
        operands = find_operands(definition.map(self._found.chain.simplified), self.rows, columns)
        if operands.obstacle or not (operands.left and operands.right) or (is_weighted and len(operands.left) > 1):
            return None
        left, right = (sum(max(x.dtype.itemsize, self._least_bytes) for x in side) for side in operands.narrowest)
        factors = (*operands.left, *operands.right) if operands.is_sum_of_products else ()
        suited = (
            each
            for each in self._instructions
            if each.dtypes[2] == operands.accumulator
            and len(factors) == len(each.dtypes[:2])
            and all(map(is_widened, factors, each.dtypes))
        )
        return TileProduct(left, right, next(suited, None))


class _BlockStream:
    def __init__(
        self,
        found: Streamable,
        gpu: Gpu,
        shape: _StreamShape,
        tiling: StreamTiling,
        pieces: int,
        kernel_of: Callable[[Tensor], Assignment],
    ) -> None:
        self._s, self._gpu, self._shape, self._tiling, self._kernel_of = found.s, gpu, shape, tiling, kernel_of
        self._stream = stream = found.apply(tiling.terms, pieces)
        self._scope = gpu.shared_scope(tiling.shared_bytes + tiling.scratch_bytes(gpu) + costs.REDUCTION_BYTES)
        self._in_tile = self._s[stream.carries[-1]], stream.loop
        self._has_tiles = int_value(axis_of(stream.loop).extent) != 1
        chain, leading = found.chain, [None] * (pieces > 1)
        # Where the block's rows are among the dimensions of a stage in the tile.
        self._row_places = [1 + len(leading) + chain.rows.index(axis) for axis in shape.rows]
        used = [axis for axis in chain.axes if pieces == 1 or axis in (*chain.rows, *found.columns)]
        loops = dict(zip([*leading, *used], self._s[stream.reader].leaf_iter_vars, strict=True))
        outer = [*(axis for axis in used if axis in (*chain.rows, *found.columns)), *leading]
        self._in_block, self._in_thread = self._lay_out_reader(
            [loops.pop(axis) for axis in outer if axis not in (*shape.rows, *shape.columns)],
            [loops.pop(axis) for axis in shape.rows],
            [loops.pop(axis) for axis in shape.columns],
            list(loops.values()),
        )

    def _lay_out_reader(
        self, grid: list[IterVar], rows: list[IterVar], columns: list[IterVar], others: list[IterVar]
    ) -> tuple[tuple[Stage, IterVar], tuple[Stage, IterVar]]:
        """Gives the places of what a block keeps, and of what a thread does."""
        stage, tiling = self._s[self._stream.reader], self._tiling
        stage.reorder(*grid, *rows, *columns, *others)
        virtual, threads, own = [], [], []
        if rows:
            blocks, row = stage.split(stage.fuse(*rows, name="row"), factor=tiling.rows, names=("row_block", "row"))
            row, thread = self._split_rows(stage, row)
            grid, threads, own = [*grid, blocks], [thread], [row]
        for column in columns:
            blocks, column = stage.split(column, factor=tiling.columns, names=("column_block", "column"))
            runs, run = stage.split(column, factor=tiling.run, names=("column_runs", "column"))
            group, lane = stage.split(runs, factor=tiling.block.x, names=("column_group", "lane"))
            stage.bind(group, thread_axis("vthread"))
            bind(stage, lane, "x")
            stage.vectorize(run)
            grid, virtual, threads, own = [*grid, blocks], [group], [*threads, lane], [*own, run]
        grid = grid or [stage.fuse(name="block")]
        stage.reorder(*grid, *virtual, *threads, *others, *own)
        block = self._gpu.bind_blocks(stage, grid)
        return (stage, block), (stage, threads[-1] if threads else block)

    def _split_rows(self, stage: Stage, rows: IterVar) -> tuple[IterVar, IterVar]:
        row, thread = stage.split(rows, factor=self._tiling.block.y, names=("row", "thread_row"))
        stage.unroll(row)
        bind(stage, thread, "y")
        return row, thread

    def _rows_of(self, tensor: Tensor) -> list[IterVar]:
        return [self._s[tensor].op.axis[place] for place in self._row_places]

    def schedule(self) -> None:
        s, stream, shape = self._s, self._stream, self._shape
        for tensor in (stream.carries[-1], *stream.picks):
            s[tensor].set_scope("local")
            s[tensor].compute_at(*self._in_thread)
        for tensor in (*stream.elements, *stream.carries):
            _in_registers(s[tensor])
        for tensor, product in zip(stream.products, shape.scoring, strict=True):
            if product:
                self._score(tensor, product)
            else:
                _in_registers(s[tensor])
        for number, tensor in enumerate(stream.partials):
            if number not in shape.summing:
                self._reduce_rows(tensor)
            elif product := shape.summing[number]:
                self._sum(tensor, product)
            else:
                self._sum_plainly(tensor)

    def _reduce_rows(self, tensor: Tensor) -> None:
        """The threads of a row combine their terms with shuffles, or else in one exchange through shared memory."""
        s, stage, block = self._s, self._s[tensor], self._tiling.block
        step, lane = stage.split(stage.op.reduce_axis[0], factor=block.x, names=("term", "lane"))
        stage.unroll(step)
        if self._gpu.capabilities.has_warp_shuffle or len(producer_of(tensor).outputs) > 1:
            bind(stage, lane, "x")
        else:
            per_lane = first_tensor(s.rfactor(tensor, lane, factor_axis=-1, role="per_lane"))
            s[per_lane].set_scope("shared")
            s[per_lane].compute_at(*self._in_tile)
            self._share_out(s[per_lane], self._rows_of(per_lane))
        _in_registers(stage)

    def _share_out(self, stage: Stage, rows: Sequence[IterVar]) -> None:
        """For a stage in shared memory: each thread computes the elements that it has the scores of."""
        if rows:
            stage.reorder(*rows, stage.op.axis[-1])
            self._split_rows(stage, stage.fuse(*rows, name="row"))
        step, lane = stage.split(stage.op.axis[-1], factor=self._tiling.block.x, names=("term", "lane"))
        stage.unroll(step)
        bind(stage, lane, "x")

    def _restate(
        self, tensor: Tensor, tile: tuple[int, int], is_along_depth: bool
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        s, rows = self._s, self._rows_of(tensor)
        made = s.as_matmul(
            tensor, rows, s[tensor].op.axis[-1:], (self._tiling.rows, *tile), transposed=(False, is_along_depth)
        )
        s[tensor].compute_inline()
        s[made[0]].compute_at(*self._in_tile)
        return made

    def _score(self, tensor: Tensor, product: TileProduct) -> None:
        s, tiling, depth = self._s, self._tiling, self._tiling.depth(product)
        sums, left, right = self._restate(tensor, (tiling.terms, depth), is_along_depth=True)
        stage, term = s[sums], s[sums].op.reduce_axis[-1]
        places = [self._in_block, self._in_tile]
        if tiling.step:
            steps, term = stage.split(term, factor=depth, names=("depth_block", "depth"))
            places = [(stage, steps)] * 2
        is_repeated = int_value(axis_of(places[1][1]).extent) != 1
        self._multiply(sums, term, product, left, right, outer=[places[1][1]] * bool(tiling.step))
        for operands, place, height in zip((left, right), places, (tiling.rows, tiling.terms), strict=True):
            for operand in operands:
                self._fill(operand, place, (height, depth), product, is_ahead=is_repeated and place is places[1])

    def _sum(self, tensor: Tensor, product: TileProduct) -> None:
        s, tiling = self._s, self._tiling
        sums, [weights], values = self._restate(tensor, (tiling.columns, tiling.terms), is_along_depth=False)
        self._multiply(sums, s[sums].op.reduce_axis[-1], product, [weights], values)
        s[weights].set_scope("shared")
        s[weights].compute_at(*self._in_tile)
        if not product.instruction:
            s[weights].storage_align(s[weights].op.axis[-2], costs.WARP, max(tiling.block.x % costs.WARP, costs.RUN))
        self._share_out(s[weights], s[weights].op.axis[-2:-1])
        for operand in values:
            is_ahead = self._has_tiles and not tiling.step
            self._fill(operand, self._in_tile, (tiling.terms, tiling.columns), product, is_ahead, is_padded=False)

    def _sum_plainly(self, tensor: Tensor) -> None:
        s = self._s
        for element in (self._stream.elements[0], *self._stream.elements[2:]):
            for output in (each for each in producer_of(element).outputs if each in plan_of(s[tensor]).inputs):
                shared = s.cache_read(tensor_of(output), "shared", [tensor], role="shared")
                s[shared].compute_at(*self._in_tile)
                self._share_out(s[shared], self._rows_of(shared))
        s[tensor].reorder(*s[tensor].op.reduce_axis, *s[tensor].op.axis)
        _in_registers(s[tensor])

    def _multiply(
        self,
        sums: Tensor,
        term: IterVar,
        product: TileProduct,
        left: Sequence[Tensor],
        right: Sequence[Tensor],
        outer: Sequence[IterVar] = (),
    ) -> None:
        s, stage = self._s, self._s[sums]
        _in_registers(stage)
        if product.instruction:
            stage.reorder(*outer, term, *stage.op.axis[-2:])
            stage.pragma(term, "tensor_core")
            return
        runs, term = stage.split(term, factor=costs.RUN, names=("depth_run", "depth"))
        stage.reorder(*outer, runs, term, *stage.op.axis[-2:])
        stage.unroll(term)
        for operand in (*left, *right):
            registers = s[s.cache_read(operand, "local", [sums], role="run")]
            registers.compute_at(stage, runs)
            registers.unroll(registers.op.axis[-2])
            registers.vectorize(registers.op.axis[-1])

    def _fill(
        self,
        tile: Tensor,
        place: tuple[Stage, IterVar],
        shape: tuple[int, int],
        product: TileProduct,
        is_ahead: bool,
        is_padded: bool = True,
    ) -> None:
        """All threads copy a tile to shared memory, along whichever axis is contiguous in its source."""
        stage, block, unit = self._s[tile], self._tiling.block, self._kernel_of(tile).group.root
        reads, loops = accesses.main_reads(unit.reads), unit.loops[-2:]
        if reads and accesses.stride(reads[0], loops[0]) < accesses.stride(reads[0], loops[1]):
            stage.reorder(loops[1].public, loops[0].public)
            loops, lanes = loops[::-1], 1
        else:
            most = min(accesses.widest_lanes(self._gpu, unit, reads), ceildiv(math.prod(shape), block.threads))
            lanes = accesses.aligned_lanes(unit, loops[1:], reads, round_down(most))
        stage.set_scope(self._scope)
        stage.compute_at(*place)
        if product.instruction:
            swizzle(stage, shape[1], is_along_depth=True)
        elif is_padded:
            stage.storage_align(stage.op.axis[-2], 2 * costs.PLAIN_PADDING, costs.PLAIN_PADDING)
        rounds, _ = spread(stage, [axis.public for axis in loops], block, lanes)
        if math.prod(shape) <= costs.MAX_STAGED * lanes * block.threads:
            stage.unroll(rounds)
        if is_ahead and self._tiling.stages > 1:
            stage.double_buffer()


def _in_registers(stage: Stage) -> None:
    stage.set_scope("local")
    for axis in stage.op.axis:
        stage.unroll(axis)
