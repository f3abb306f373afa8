"""The ways to lay the tiles of a stream over a block, and a count of the cycles that each takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.gpu import costs
from kernelgen._auto.gpu.costs import WARP
from kernelgen._auto.gpu.device import Block, Gpu, round_up
from kernelgen._auto.gpu.products import lanes_and_run
from kernelgen._core.target.instructions import MatrixInstruction


class TileProduct(NamedTuple):
    """A product in a tile: the bytes of an element on each side, and the instruction that can multiply those."""

    left: int
    right: int
    instruction: MatrixInstruction | None
    # For one that makes scores: the terms of its sum, and whether that number is known.
    depth: int = 0
    is_fixed: bool = True


class StreamProblem(NamedTuple):
    batch: int
    rows: int
    length: int
    # 0 if no sum has any.
    columns: int
    itemsize: int
    # Of the results that have no columns.
    row_bytes: int
    # The products that make the scores, and those that sum the weights.
    scoring: tuple[TileProduct, ...]
    summing: tuple[TileProduct, ...]

    @property
    def instruction(self) -> MatrixInstruction | None:
        return next((each.instruction for each in (*self.scoring, *self.summing) if each.instruction), None)


@dataclass(frozen=True)
class StreamTiling:
    """The threads along x share a row. Each takes every x-th term of it, and runs of its columns."""

    problem: StreamProblem
    block: Block
    rows: int
    terms: int
    columns: int
    run: int
    # The terms of a product between barriers. With 0, its left operand stays in shared memory for all tiles.
    step: int
    stages: int

    def depth(self, product: TileProduct) -> int:
        """What a tile of its operands holds. A swizzle needs whole lines, or a power of two."""
        line = costs.BANK_ROW_BYTES // product.left
        if product.instruction:
            whole = min(round_up(product.depth), ceildiv(product.depth, line) * line)
            return self.step or max(whole, product.instruction.shape[2])
        return self.step or max(ceildiv(product.depth, costs.RUN), 1) * costs.RUN

    @property
    def weights_bytes(self) -> int:
        return sum(self.rows * (self.terms + WARP * (not p.instruction)) * p.left for p in self.problem.summing)

    @property
    def shared_bytes(self) -> int:
        total = self.weights_bytes
        for each in self.problem.scoring:
            row = self.depth(each) + 2 * costs.PLAIN_PADDING * (not each.instruction)
            total += row * (self.rows * each.left * (self.stages if self.step else 1))
            total += row * self.terms * each.right * self.stages
        values = sum(self.terms * self.columns * each.right for each in self.problem.summing)
        return total + values * (1 if self.step else self.stages)

    def scratch_bytes(self, gpu: Gpu) -> int:
        """Without shuffles, the threads of a row exchange their results in shared memory."""
        return 0 if gpu.capabilities.has_warp_shuffle else self.rows * self.block.x * self.problem.row_bytes

    @property
    def sums(self) -> int:
        """The registers of a thread for its carries, and for a tile's scores or else its weights and their sums."""
        problem, carried = self.problem, self.columns * max(len(self.problem.summing), 1)
        elements = self.rows * (carried + max(carried + self.terms // 2, self.terms * len(problem.scoring)))
        return elements // self.block.threads * ceildiv(problem.itemsize, costs.WORD_BYTES)

    @property
    def blocks(self) -> int:
        problem = self.problem
        return problem.batch * ceildiv(problem.rows, self.rows) * ceildiv(problem.columns or 1, self.columns or 1)

    def pieces(self, gpu: Gpu) -> int:
        """Where cores would idle, blocks share the terms."""
        wanted = min(2 * gpu.cores // self.blocks, self.problem.length // costs.SHORTEST_PIECE, costs.MAX_STREAM_PIECES)
        return wanted if wanted >= costs.LEAST_STREAM_PIECES else 1

    def cycles(self, gpu: Gpu, pieces: int) -> float:
        problem, warps = self.problem, ceildiv(self.block.threads, WARP)
        blocks = ceildiv(self.blocks * pieces, gpu.cores)
        room = max(gpu.capabilities.max_dynamic_shared_bytes, 2 * gpu.capabilities.max_shared_bytes)
        registers = self.block.threads * (self.sums + costs.OTHER_REGISTERS)
        resident = max(min(blocks, room // max(self.shared_bytes, 1), gpu.block_registers // registers), 1)
        work, loaded, steps = self.rows * (self.terms * costs.SCORE_CYCLES + self.block.x * costs.ROW_CYCLES), 0, 1
        shapes = [(each, self.columns, self.terms) for each in problem.summing]
        for each in problem.scoring:
            count = ceildiv(each.depth, self.depth(each))
            shapes.append((each, self.terms, count * self.depth(each)))
            loaded += self.rows * each.depth * each.left * bool(self.step)
            steps += count * bool(self.step)
        for each, width, depth in shapes:
            rate = costs.MATRIX_PRODUCTS_PER_CYCLE if each.instruction else costs.PRODUCTS_PER_CYCLE
            load = costs.MATRIX_LOAD_CYCLES if each.instruction else costs.SHARED_LOAD_CYCLES
            work += depth * (self.rows * width / rate + (self.rows + warps * width) * load)
            loaded += width * depth * each.right
        waiting = costs.BARRIER_CYCLES + costs.MEMORY_LATENCY_CYCLES * (self.stages == 1) / resident
        from_global = loaded / costs.CACHE_BYTES_PER_CYCLE
        work *= max(costs.SCHEDULERS / (warps * resident), 1) * (1 + 1 / (warps * resident))
        tile = max(work + costs.EXPOSED_LOAD_SHARE * from_global, from_global) + steps * waiting
        total = blocks * ceildiv(problem.length, pieces * self.terms) * tile
        return total if pieces == 1 else costs.PIECES_SLOWDOWN * (total + costs.LAUNCH_CYCLES)


def stream_tilings(gpu: Gpu, problem: StreamProblem) -> Iterator[StreamTiling]:
    """Those that fit the registers and the shared memory."""
    local = int(costs.SUMS_LOCAL_SHARE * gpu.capabilities.max_local_bytes_per_thread) // costs.WORD_BYTES
    most_sums = min(gpu.block_registers // costs.REGISTERS_PER_SUM, costs.MAX_SUMS, local) * costs.STREAM_SUMS_GROWTH
    # Threads that multiply by themselves need registers for their operands too.
    most_sums *= 1 if all(p.instruction for p in (*problem.scoring, *problem.summing)) else costs.PLAIN_SUMS_SHARE
    room = max(gpu.capabilities.max_dynamic_shared_bytes - costs.ALIGNMENT_BYTES - costs.REDUCTION_BYTES, 0)
    widths = [n for n in costs.STREAM_COLUMNS if n <= max(round_up(problem.columns), costs.STREAM_COLUMNS[-1])]
    steps = [*[0] * all(each.is_fixed for each in problem.scoring), *costs.STREAM_DEPTHS]
    for (block, rows, run), terms, columns, step, stages in itertools.product(
        _layouts(gpu, problem), costs.STREAM_TERMS, widths if problem.columns else [0], steps, (2, 1)
    ):
        width = max(columns, block.x) if columns else 0
        tiling = StreamTiling(problem, block, rows, terms, width, max(min(run, width // block.x), 1), step, stages)
        scratch = tiling.scratch_bytes(gpu)
        fits = tiling.shared_bytes + scratch <= room and tiling.weights_bytes + scratch <= gpu.shared_bytes
        if fits and terms >= block.x and tiling.sums <= most_sums:
            yield tiling


def _layouts(gpu: Gpu, problem: StreamProblem) -> Iterator[tuple[Block, int, int]]:
    """The threads of a block, its rows, and the neighbouring columns that a thread takes."""
    if instruction := problem.instruction:
        (lanes, _), (x, run) = (lanes_and_run(instruction.sums, axis) for axis in "mn")
        least = instruction.shape[0] // lanes
        shapes = [(Block(x, lanes * warps), each) for warps in costs.STREAM_WARPS for each in (2 * least, least)]
    else:
        run, x = costs.RUN, costs.STREAM_LANES
        blocks = [gpu.block(x, warps * WARP // x) for warps in costs.STREAM_WARPS] if problem.rows > 1 else []
        shapes = [(block, each) for block in blocks for each in costs.STREAM_ROWS] or [(gpu.block(WARP, 1), 1)]
    shapes = [(block, each) for block, each in dict.fromkeys(shapes) if gpu.block(*block) == block]
    tallest = max(round_up(problem.rows), min((block.y * each for block, each in shapes), default=0))
    return ((block, block.y * each, run) for block, each in shapes if block.y * each <= tallest)
