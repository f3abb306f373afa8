"""What threads do together: barriers and shuffles."""

from __future__ import annotations

import numpy as np

from kernelgen._core.ir.expr import Expr, is_op
from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.stmt import Stmt
from kernelgen.backends.sim.launch import WARP_SIZE, SimulatedLaunch
from kernelgen.backends.sim.memory import UNDEFINED_BYTE
from kernelgen.backends.sim.points import BLOCK, BLOCK_IN_BATCH, THREAD, Points, at, first
from kernelgen.backends.sim.referee import Referee


def arrive(stmt: Stmt, points: Points, launch: SimulatedLaunch, referee: Referee) -> Value:
    """The blocks of the batch that reach a barrier. All of their threads must."""
    block = points.each(points[BLOCK_IN_BATCH])
    arrivals = np.bincount(block)
    if (is_split := arrivals[block] < launch.threads).any():
        point = first(is_split)
        absent = np.setdiff1d(np.arange(launch.threads), points.each(points[THREAD])[block == block[point]])
        referee.fail(
            stmt,
            f"Divergent barrier: {launch.describe(points, point)} waits here,",
            f"but {launch.name(at(points[BLOCK], point), absent[0])} does not. "
            f"Only {arrivals[block[point]]} of the block's {launch.threads} threads arrive.",
        )
    return arrivals.nonzero()[0]


class Shuffle:
    """An exchange of values in each warp. What comes from a lane that takes no part is undefined."""

    def __init__(
        self, node: Expr, args: list[Value], points: Points, stmt: Stmt, launch: SimulatedLaunch, referee: Referee
    ) -> None:
        self._stmt, self._launch, self._referee = stmt, launch, referee
        self._mask, offered, where = args
        warp, lane = self._places(points)
        lanes = np.full((warp.max() + 1, WARP_SIZE * offered.itemsize), UNDEFINED_BYTE, np.uint8).view(offered.dtype)
        lanes[warp, lane] = offered
        if is_op(node, "shuffle_down"):
            source = np.where((where >= 0) & (lane + where < WARP_SIZE), lane + where, lane)
        else:
            source = where % WARP_SIZE
        self.value = lanes[warp, source]

    def check(self, points: Points) -> None:
        warp, lane = self._places(points)
        present = np.bincount(warp, 1 << lane).astype(np.int64)[warp]
        first_thread = points[THREAD] - lane
        existing = (1 << np.minimum(self._launch.threads - first_thread, WARP_SIZE)) - 1
        named = points.inherit(self._mask).astype(np.int64) & existing
        if (is_unnamed := ((named >> lane) & 1) == 0).any():
            who = self._launch.describe(points, first(is_unnamed))
            self._referee.fail(self._stmt, f"Divergent shuffle: {who} takes part, but its mask leaves it out.")
        if (missing := named & ~present).any():
            point = first(missing != 0)
            absent = int(first_thread[point]) + int(missing[point] & -missing[point]).bit_length() - 1
            self._referee.fail(
                self._stmt,
                f"Divergent shuffle: {self._launch.describe(points, point)} waits here,",
                f"but {self._launch.name(at(points[BLOCK], point), absent)}, which its mask names, does not.",
            )

    def _places(self, points: Points) -> tuple[Value, Value]:
        """Each point's warp, numbered through the batch, and its lane."""
        warp, lane = np.divmod(points.each(points[THREAD]), WARP_SIZE)
        return points[BLOCK_IN_BATCH] * -(-self._launch.threads // WARP_SIZE) + warp, lane
