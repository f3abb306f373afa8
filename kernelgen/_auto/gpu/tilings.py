"""The shapes into which a matrix product can be cut, and a model of the cycles that each takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from kernelgen._auto.gpu.device import SECTOR_BYTES, WARP, Block, Gpu, ceildiv, round_up

Pair = tuple[int, int]

_SIDES = (16, 32, 64, 128, 256)
# What one core does in a cycle: multiply-adds without and with tensor cores, and bytes from the second-level cache.
_PLAIN_RATE, _TENSOR_RATE, _CACHE_BYTES = 128, 1600, 24
# Each runs one warp at a time.
_SCHEDULERS = 4
# In cycles.
_MEMORY_LATENCY, _LAUNCH = 700, 4000
# Loads that wait in registers, for each thread.
_MAX_STAGED = 32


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
    has_tensor_cores: bool
    # Whether tiles reach shared memory without passing through registers.
    is_copied: bool


@dataclass(frozen=True)
class Tiling:
    block: Pair
    warp: Pair
    # A warp's lanes form a grid, and each has runs of neighbouring rows and columns all over the warp's tile.
    lanes: Pair
    run: Pair
    depth: int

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
        """Both operands, padded and double-buffered."""
        sides = zip(self.block, (problem.left, problem.right), strict=True)
        if problem.has_tensor_cores:
            return 2 * sum(max(side * (self.depth + 8), self.depth * (side + 8)) * size for side, size in sides)
        return 2 * sum((max(side, WARP) + 4) * self.depth * size for side, size in sides)


def tilings(gpu: Gpu, problem: Problem, room: float) -> list[Tiling]:
    """Those that fit the registers and `room` bytes of shared memory, and load whole sectors if any does."""
    fitting = list(_fitting(gpu, problem, room))
    least = min(SECTOR_BYTES // min(problem.left, problem.right), problem.depth)
    return [tiling for tiling in fitting if tiling.depth >= least] or fitting


def _fitting(gpu: Gpu, problem: Problem, room: float) -> Iterator[Tiling]:
    most_sums = min(gpu.registers // 512, 128) * 4 // max(problem.accumulator, 4)
    most_sums = min(most_sums, gpu.capabilities.max_local_bytes_per_thread // 4 // problem.accumulator)
    for block in itertools.product(_sides_for(problem.rows), _sides_for(problem.columns)):
        shape = _warp_shape(block, problem, most_sums)
        for depth in _depths(block, problem):
            tiling = Tiling(block, *shape, depth)
            staged = 0 if problem.is_copied else sum(block) * depth // tiling.threads
            fits = (
                tiling.threads <= gpu.threads
                and gpu.block(*tiling.warps) == tiling.warps
                and tiling.sums <= most_sums
                and staged <= _MAX_STAGED
            )
            if fits and tiling.sums + 2 * staged <= 160 and tiling.shared_bytes(problem) <= room:
                yield tiling
                break


def _sides_for(size: int) -> list[int]:
    return [side for side in _SIDES if side <= max(round_up(size), _SIDES[0])]


def _warp_shape(block: Pair, problem: Problem, most_sums: int) -> tuple[Pair, Pair, Pair]:
    """The tile of a warp, its lanes and their runs."""
    rows, columns = block
    while rows * columns > max(_SIDES[0] ** 2, min(block[0] * block[1] // _SCHEDULERS, WARP * most_sums)):
        rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
    if problem.has_tensor_cores:
        return (rows, columns), (8, 4), (1, 2)
    lanes = (4, 8) if columns >= 32 else (8, 4)
    return (rows, columns), lanes, (min(4, rows // lanes[0]), 4)


def _depths(block: Pair, problem: Problem) -> Iterator[int]:
    """From the best down. A step should outlast the latency of the next one's loads, and use whole sectors."""
    if problem.has_tensor_cores:
        best, least = 64, 16
    else:
        sector = SECTOR_BYTES // min(problem.left, problem.right)
        best, least = max(min(2**17 // (block[0] * block[1]), 32), 8, sector), 4
    depth = max(min(best, round_up(problem.depth)), least)
    while depth >= least:
        yield depth
        depth //= 2


def cycles(gpu: Gpu, problem: Problem, tiling: Tiling, pieces: int) -> float:
    """With the depth cut into pieces, each of which has its own blocks."""
    (rows, columns), warps = tiling.block, tiling.threads // WARP
    blocks = ceildiv(
        problem.batch * ceildiv(problem.rows, rows) * ceildiv(problem.columns, columns) * pieces, gpu.cores
    )
    room = max(gpu.capabilities.max_dynamic_shared_bytes, 2 * gpu.capabilities.max_shared_bytes)
    resident = min(blocks, room // tiling.shared_bytes(problem), gpu.registers // (tiling.threads * (tiling.sums + 80)))
    resident = max(resident, 1)
    arithmetic = rows * columns / (_TENSOR_RATE if problem.has_tensor_cores else _PLAIN_RATE)
    from_shared = warps * sum(tiling.warp) * (1 / 128 if problem.has_tensor_cores else 6 / 128)
    from_global = (rows * problem.left + columns * problem.right) / _CACHE_BYTES
    step = tiling.depth * max(arithmetic + from_shared + 0.4 * from_global, from_global) + 40
    # A scheduler needs a second warp to hide what the first waits for.
    step *= max(_SCHEDULERS / (warps * resident), 1) * (1 + 1 / (warps * resident))
    steps = ceildiv(problem.depth, pieces * tiling.depth) + 1
    stores = blocks * rows * columns * problem.accumulator / _CACHE_BYTES
    total = steps * max(blocks * step, ceildiv(blocks, resident) * _MEMORY_LATENCY) + stores
    # A second kernel and a workspace must clearly pay.
    return total if pieces == 1 else 1.2 * (total + _LAUNCH + stores)
