"""The launches that a GPU allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.gpu import costs
from kernelgen._auto.machine import Machine
from kernelgen._core.dtype import INT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import int_value
from kernelgen._language.schedule.stage import Stage
from kernelgen._language.tensor.axis import IterVar, axis_of, thread_axis
from kernelgen._language.tensor.expression import PrimExpr


def round_up(count: float) -> int:
    """To a power of two."""
    return 1 << max(math.ceil(count) - 1, 0).bit_length()


def round_down(count: float) -> int:
    """To a power of two, which is at least 1."""
    return 1 << max(int(count).bit_length() - 1, 0)


class Block(NamedTuple):
    """Its threads along threadIdx.x and threadIdx.y."""

    x: int
    y: int = 1

    @property
    def threads(self) -> int:
        return self.x * self.y


class Gpu(Machine):
    def __init__(self) -> None:
        super().__init__()
        allowed = self.capabilities
        self.most_threads = round_down(min(allowed.max_threads_per_block, allowed.max_block[0], costs.MAX_THREADS))
        self.threads = min(self.most_threads, costs.THREADS)
        self.busy_threads = costs.BUSY_THREADS_PER_CORE * self.cores
        self.shared_bytes = int(allowed.max_shared_bytes * costs.SHARED_MEMORY_SHARE)

    def block(self, x: int, y: int) -> Block:
        """The largest that is allowed, up to these powers of two."""
        x = max(min(x, self.most_threads), 1)
        return Block(x, round_down(min(y, self.most_threads // x, self.capabilities.max_block[1])))

    def lanes(self, itemsize: int) -> int:
        """How many elements one access moves."""
        lanes = min(costs.VECTOR_BYTES, self.vector_bytes) // itemsize
        return round_down(min(lanes, self.capabilities.max_vector_lanes))

    def would_idle(self, blocks: int, points: int, most_points: int) -> bool:
        """Whether most cores would have nothing to do, while each block does more than `most_points`."""
        return 2 * blocks < self.cores and points > most_points * blocks

    def shared_scope(self, nbytes: float) -> str:
        """For a kernel that needs so much shared memory in all."""
        return "shared" if nbytes + costs.ALIGNMENT_BYTES <= self.capabilities.max_shared_bytes else "shared.dyn"

    def bind_blocks(self, stage: Stage, loops: Sequence[IterVar]) -> IterVar:
        """Runs some adjacent loops on the grid, and gives the loop at which a block's own stages are attached."""
        *others, last = [int_value(axis_of(loop).extent) or math.inf for loop in loops] or [1]
        if 1 < last <= self.capabilities.max_grid[0] and 1 < math.prod(others) <= self.capabilities.max_grid[1]:
            # An axis of its own needs no remainder, which could hide from the vectorizer that stores are contiguous.
            stage.bind(stage.fuse(*loops[:-1], name="block_row"), thread_axis("blockIdx.y"))
            stage.bind(loops[-1], thread_axis("blockIdx.x"))
            return loops[-1]
        rest, bound, room = stage.fuse(*loops, name="block"), [], 1
        for letter, limit in zip("xyz", self.capabilities.max_grid, strict=True):
            extent, room = axis_of(rest).extent, room * limit
            count = int_value(extent)
            is_enough = letter == "z" or (room >= INT32.limits[1] if count is None else count <= limit)
            # In equal parts, so that a small symbolic size does not launch a whole row of idle blocks.
            parts = PrimExpr(make.ceildiv(extent, limit)) if count is None else ceildiv(count, limit)
            rest, block = (rest, rest) if is_enough else stage.split(rest, nparts=parts, names=("grid_row", "block"))
            stage.bind(block, thread_axis(f"blockIdx.{letter}"))
            bound.append(block)
            if is_enough:
                break
        return bound[0]


def own_loops(stage: Stage, unit: Unit) -> list[IterVar]:
    """The loops of a unit that have several iterations, once the others have been moved outside them."""
    ordered = sorted(unit.loops, key=unit.axes.__contains__)
    if ordered != unit.loops:
        stage.reorder(*(axis.public for axis in ordered))
    return [axis.public for axis in unit.axes]


def bind(stage: Stage, loop: IterVar, letter: str) -> None:
    stage.bind(loop, thread_axis(f"threadIdx.{letter}"))
