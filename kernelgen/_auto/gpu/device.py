"""What the rules know of a GPU, and the launches that it allows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelgen._auto.analysis.units import Unit
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import int_value
from kernelgen._core.target.target import Target
from kernelgen._language.schedule.stage import Stage
from kernelgen._language.tensor.axis import IterVar, thread_axis
from kernelgen._language.tensor.expression import PrimExpr

VECTOR_BYTES, SECTOR_BYTES, WARP = 16, 32, 32
# One word in each bank of shared memory.
BANK_ROW_BYTES = 128


def round_up(count: float) -> int:
    """To a power of two."""
    return 1 << max(math.ceil(count) - 1, 0).bit_length()


def round_down(count: float) -> int:
    """To a power of two, which is at least 1."""
    return 1 << max(int(count).bit_length() - 1, 0)


def ceildiv(count: int, divisor: int) -> int:
    return -(-count // divisor)


class Block(NamedTuple):
    """Its threads along threadIdx.x and threadIdx.y."""

    x: int
    y: int = 1

    @property
    def threads(self) -> int:
        return self.x * self.y


class Gpu:
    def __init__(self) -> None:
        target = Target.current(allow_none=False)
        self.capabilities = capabilities = target._capabilities
        self.most_threads = round_down(min(capabilities.max_threads_per_block, capabilities.max_block[0], 1024))
        self.threads = min(self.most_threads, 256)
        # Without a device to ask, one that allows large blocks is taken for a desktop's, and any other for a phone's.
        is_large = capabilities.max_threads_per_block >= 1024
        self.cores = int(target.attrs.get("num-cores", 128 if is_large else 16))
        self.registers = int(target.attrs.get("registers_per_block", 2**16 if is_large else 2**14))
        # Enough threads to hide the latency of memory.
        self.busy_threads = 1024 * self.cores
        # Some is kept back for alignment, and for reductions across threads.
        self.shared_bytes = capabilities.max_shared_bytes * 7 // 8

    def block(self, x: int, y: int) -> Block:
        """The largest that is allowed, up to these powers of two."""
        x = max(min(x, self.most_threads), 1)
        return Block(x, round_down(min(y, self.most_threads // x, self.capabilities.max_block[1])))

    def lanes(self, itemsize: int) -> int:
        """How many elements one access moves."""
        capabilities = self.capabilities
        return round_down(min(min(VECTOR_BYTES, capabilities.vector_bytes) // itemsize, capabilities.max_vector_lanes))

    def shared_scope(self, nbytes: float) -> str:
        """For a kernel that needs so much shared memory in all."""
        return "shared" if nbytes + 256 <= self.capabilities.max_shared_bytes else "shared.dyn"

    def bind_blocks(self, stage: Stage, loops: Sequence[IterVar]) -> IterVar:
        """Runs some adjacent loops on the grid, and gives the loop at which a block's own stages are attached."""
        *others, last = [int_value(loop._axis.extent) or math.inf for loop in loops] or [1]
        if 1 < last <= self.capabilities.max_grid[0] and 1 < math.prod(others) <= self.capabilities.max_grid[1]:
            # An axis of its own needs no remainder, which could hide from the vectorizer that stores are contiguous.
            stage.bind(stage.fuse(*loops[:-1], name="block_row"), thread_axis("blockIdx.y"))
            stage.bind(loops[-1], thread_axis("blockIdx.x"))
            return loops[-1]
        rest, bound, room = stage.fuse(*loops, name="block"), [], 1
        for letter, limit in zip("xyz", self.capabilities.max_grid, strict=True):
            extent, room = rest._axis.extent, room * limit
            count = int_value(extent)
            is_enough = letter == "z" or (room >= 2**31 - 1 if count is None else count <= limit)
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
