"""The shapes into which a matrix product can be cut, and a model of the cycles that each takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.gpu import costs
from kernelgen._auto.gpu.costs import SECTOR_BYTES, WARP
from kernelgen._auto.gpu.device import Block, Gpu, round_up

Pair = tuple[int, int]


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    # Bytes for each element of the left operands, of the right ones, and of a sum.
    left: int
    right: int
    accumulator: int
    # Whether tiles reach shared memory without passing through registers.
    is_copied: bool
    # On tensor cores: the depth of an instruction, and the `lanes` and the `run` that every tiling must have.
    matrix_depth: int = 0
    lanes: Pair = (1, 1)
    run: Pair = (1, 1)
    # For the rows and for the columns, whether they are bytes that are loaded transposed.
    is_shuffled: tuple[bool, bool] = (False, False)

    @property
    def has_tensor_cores(self) -> bool:
        return self.matrix_depth > 0


@dataclass(frozen=True)
class Tiling:
    block: Pair
    warp: Pair
    # A warp's lanes form a grid, and each has runs of neighbouring rows and columns all over the warp's tile.
    lanes: Pair
    run: Pair
    depth: int
    stages: int = 2

    @property
    def threads(self) -> int:
        return WARP * self.block[0] // self.warp[0] * self.block[1] // self.warp[1]

    @property
    def warps(self) -> Block:
        return Block(WARP, self.threads // WARP)

    @property
    def sums(self) -> int:
        """For each thread."""
        return self.warp[0] * self.warp[1] // WARP

    def __str__(self) -> str:
        return f"{self.block[0]}x{self.block[1]}x{self.depth}"

    def shared_bytes(self, problem: Problem) -> int:
        """Every stage of both operands. Those of tensor cores are swizzled, and the others padded."""
        sides = zip(self.block, (problem.left, problem.right), strict=True)
        if problem.has_tensor_cores:
            return self.stages * self.depth * sum(side * size for side, size in sides)
        return self.stages * sum((max(side, WARP) + costs.PLAIN_PADDING) * self.depth * size for side, size in sides)


def tilings(gpu: Gpu, problem: Problem, room: float) -> list[Tiling]:
    """Those that fit the registers and `room` bytes of shared memory, and load whole sectors if any does."""
    fitting = list(_fitting(gpu, problem, room))
    least = min(SECTOR_BYTES // min(problem.left, problem.right), problem.depth)
    return [tiling for tiling in fitting if tiling.depth >= least] or fitting


def _fitting(gpu: Gpu, problem: Problem, room: float) -> Iterator[Tiling]:
    registers = min(gpu.block_registers // costs.REGISTERS_PER_SUM, costs.MAX_SUMS)
    local_bytes = int(costs.SUMS_LOCAL_SHARE * gpu.capabilities.max_local_bytes_per_thread)
    most_sums = min(registers // ceildiv(problem.accumulator, costs.WORD_BYTES), local_bytes // problem.accumulator)
    rows, columns = map(_sides_for, (problem.rows, problem.columns), problem.is_shuffled)
    for block in itertools.product(rows, columns):
        shape = _warp_shape(block, problem, most_sums)
        for depth, stages in _steps(block, problem):
            tiling = Tiling(block, *shape, depth, stages)
            staged = 0 if problem.is_copied else sum(block) * depth // tiling.threads
            fits = (
                tiling.threads <= gpu.threads
                and gpu.block(*tiling.warps) == tiling.warps
                and tiling.sums <= most_sums
                and staged <= costs.MAX_STAGED
            )
            if fits and tiling.sums + 2 * staged <= costs.MAX_TILE_REGISTERS and tiling.shared_bytes(problem) <= room:
                yield tiling
                if stages == 2:
                    break


def _sides_for(size: int, is_shuffled: bool) -> list[int]:
    least = costs.LEAST_TRANSPOSED_BYTES if is_shuffled else costs.TILE_SIDES[0]
    return [side for side in costs.TILE_SIDES if least <= side <= max(round_up(size), least)]


def _warp_shape(block: Pair, problem: Problem, most_sums: int) -> tuple[Pair, Pair, Pair]:
    """The tile of a warp, its lanes and their runs."""
    rows, columns = block
    while rows * columns > max(
        costs.TILE_SIDES[0] ** 2, min(block[0] * block[1] // costs.SCHEDULERS, WARP * most_sums)
    ):
        rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
    if problem.has_tensor_cores:
        return (rows, columns), problem.lanes, problem.run
    lanes = costs.LANE_GRID if columns >= costs.LANE_GRID[1] * costs.RUN else costs.LANE_GRID[::-1]
    return (rows, columns), lanes, (min(costs.RUN, rows // lanes[0]), costs.RUN)


def _steps(block: Pair, problem: Problem) -> Iterator[Pair]:
    """Depths and stages, from the best down. A step should outlast the latency of loads, and use whole sectors."""
    if problem.has_tensor_cores:
        best, least = costs.MATRIX_STEP_BYTES // problem.left, problem.matrix_depth
    else:
        sector = SECTOR_BYTES // min(problem.left, problem.right)
        (short, long), least = costs.STEP_DEPTHS, costs.LEAST_STEP_DEPTH
        best = max(min(costs.STEP_PRODUCTS // (block[0] * block[1]), long), short, sector)
    depth = max(min(best, round_up(problem.depth)), least)
    while depth >= least:
        # Only asynchronous copies can be several steps ahead, since the others wait in registers.
        is_deep = problem.has_tensor_cores and problem.is_copied and problem.depth > 2 * depth
        for stages in (costs.MATRIX_STAGES[: 1 + (depth < best)] if is_deep else (2,))[::-1]:
            yield depth, stages
        depth //= 2


def cycles(gpu: Gpu, problem: Problem, tiling: Tiling, pieces: int) -> float:
    """With the depth cut into pieces, each of which has its own blocks."""
    (rows, columns), warps = tiling.block, tiling.threads // WARP
    blocks = ceildiv(
        problem.batch * ceildiv(problem.rows, rows) * ceildiv(problem.columns, columns) * pieces, gpu.cores
    )
    room = max(gpu.capabilities.max_dynamic_shared_bytes, 2 * gpu.capabilities.max_shared_bytes)
    registers = tiling.threads * (tiling.sums + costs.OTHER_REGISTERS)
    resident = max(min(blocks, room // tiling.shared_bytes(problem), gpu.block_registers // registers), 1)
    is_matrix = problem.has_tensor_cores
    arithmetic = rows * columns / (costs.MATRIX_PRODUCTS_PER_CYCLE if is_matrix else costs.PRODUCTS_PER_CYCLE)
    from_shared = warps * sum(tiling.warp) * (costs.MATRIX_LOAD_CYCLES if is_matrix else costs.SHARED_LOAD_CYCLES)
    if is_matrix:
        arithmetic, from_shared = (each * problem.left / 2 for each in (arithmetic, from_shared))
    from_global = (rows * problem.left + columns * problem.right) / costs.CACHE_BYTES_PER_CYCLE
    term = max(arithmetic + from_shared + costs.EXPOSED_LOAD_SHARE * from_global, from_global)
    step = tiling.depth * term + costs.BARRIER_CYCLES
    # A scheduler needs a second warp to hide what the first waits for.
    step *= max(costs.SCHEDULERS / (warps * resident), 1) * (1 + 1 / (warps * resident))
    steps = ceildiv(problem.depth, pieces * tiling.depth) + 1
    stores = blocks * rows * columns * problem.accumulator / costs.CACHE_BYTES_PER_CYCLE
    latency = ceildiv(blocks, resident) * costs.MEMORY_LATENCY_CYCLES / (tiling.stages - 1)
    total = steps * max(blocks * step, latency) + stores
    return total if pieces == 1 else costs.PIECES_SLOWDOWN * (total + costs.LAUNCH_CYCLES + stores)
