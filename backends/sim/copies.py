"""Asynchronous copies. One may write its element at any time from its start to the wait that covers it.

So nothing may touch the element in between, and the wait counts as a second write, which only a barrier orders before
the reads of other threads.
"""

from __future__ import annotations

import numpy as np

from kernelgen._core.ir.instructions import COMMIT, WAIT
from kernelgen._core.ir.meanings import Value
from kernelgen.backends.sim.launch import SimulatedLaunch
from kernelgen.backends.sim.points import BLOCK_IN_BATCH, THREAD, Points
from kernelgen.backends.sim.referee import PointAccess, Referee


class Copies:
    """Those of a batch of blocks."""

    def __init__(self, launch: SimulatedLaunch, blocks: int, referee: Referee) -> None:
        self._launch, self._referee = launch, referee
        # For each thread, how many groups it has made, and how many of those it has waited for.
        self._committed, self._finished = np.zeros((2, blocks * launch.threads), np.int64)
        # Each with the number of its group.
        self._pending: list[tuple[PointAccess, Value]] = []

    def start(self, access: PointAccess) -> None:
        storage, position = access.storage, access.points.each(access.position)
        if storage.in_flight is None:
            storage.in_flight = np.zeros(storage.values.size, np.bool_)
        storage.in_flight[position] = True
        self._pending.append((access._replace(position=position), self._committed[self._threads(access.points)]))

    def order(self, instruction: str, points: Points) -> None:
        threads = self._threads(points)
        if instruction == COMMIT:
            self._committed[threads] += 1
            return
        self._finished[threads] = self._committed[threads] - int(instruction.removeprefix(WAIT))
        pending, self._pending = self._pending, []
        for access, group in pending:
            is_done = group < self._finished[self._threads(access.points)]
            if done := _part(access, is_done):
                assert done.storage.in_flight is not None
                done.storage.in_flight[done.position] = False
                self._referee.check_order(done)
            if left := _part(access, ~is_done):
                self._pending.append((left, group[~is_done]))

    def _threads(self, points: Points) -> Value:
        return points.each(points[BLOCK_IN_BATCH] * self._launch.threads + points[THREAD])


def _part(access: PointAccess, is_taken: Value) -> PointAccess | None:
    points = access.points.where(is_taken)
    return access._replace(position=access.position[is_taken], points=points) if points else None
