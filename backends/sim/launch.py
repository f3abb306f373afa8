"""How the threads of a launch are numbered and named. In a block and in the grid, x runs fastest."""

from __future__ import annotations

import math

import numpy as np

from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.program import BLOCK_TAGS, GRID_TAGS, Kernel
from kernelgen._runtime.devices.backend import Extents
from kernelgen.backends.sim.points import BLOCK, BLOCK_IN_BATCH, THREAD, Points, at

WARP_SIZE = 32


class SimulatedLaunch:
    def __init__(self, kernel: Kernel, grid: Extents, block: Extents) -> None:
        self.kernel, self.grid, self.block = kernel, grid, block
        self.blocks, self.threads = math.prod(grid), math.prod(block)

    def batch(self, outer: Points, blocks: range) -> Points:
        """Every thread of some blocks. `outer` is one point that holds what they all know."""
        count, zero = len(blocks) * self.threads, np.int64(0)
        points = outer.derive(np.zeros(count, np.int64))
        in_batch, thread = np.divmod(np.arange(count), self.threads)
        points[BLOCK_IN_BATCH] = in_batch if len(blocks) > 1 else zero
        points[BLOCK] = points[BLOCK_IN_BATCH] + blocks.start
        points[THREAD] = thread if self.threads > 1 else zero
        coordinates = self._coordinates(points[BLOCK], points[THREAD])
        for axis in self.kernel.axes:
            points[axis.var] = coordinates[axis.tag].astype(axis.var.dtype.numpy())
        return points

    def name(self, block: int, thread: int) -> str:
        coordinates, tags = self._coordinates(block, thread), {axis.tag for axis in self.kernel.axes}
        listed = ", ".join(f"{tag}={value}" for tag, value in coordinates.items() if tag in tags)
        return f"thread ({listed})" if listed else "the only thread"

    def describe(self, points: Points, point: int) -> str:
        """A point's thread, and where it is in its loops."""
        place = ", ".join(f"{loop.var.name}={at(points[loop.var], point)}" for loop in points.loops)
        return self.name(at(points[BLOCK], point), at(points[THREAD], point)) + (f" at {place}" if place else "")

    def _coordinates(self, block: Value, thread: Value) -> dict[str, Value]:
        numbers = (*np.unravel_index(block, self.grid, "F"), *np.unravel_index(thread, self.block, "F"))
        return dict(zip(GRID_TAGS + BLOCK_TAGS, numbers, strict=True))
