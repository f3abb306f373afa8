"""Sets of points that run a statement together. A point is a thread, in one iteration of its loops."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.stmt import For

# Each point's block, by its number in the grid and in the batch of blocks that is running, and its thread.
BLOCK, BLOCK_IN_BATCH, THREAD = "block", "block in batch", "thread"


class Points:
    """What is known of each point: the values of variables, and whatever else is kept under some key.

    A set that is derived from another takes each value from it when that is first asked for.
    """

    __slots__ = ("_parent", "_taken", "_values", "count", "loops")

    def __init__(self, count: int, values: Mapping[Any, Value]) -> None:
        self.count = count
        # The loops around the points. Under each, as a key, is the number of the iteration.
        self.loops: tuple[For, ...] = ()
        self._values = dict(values)
        self._parent: Points | None = None
        self._taken: Value | None = None

    def __getitem__(self, key: Hashable) -> Value:
        value = self._values.get(key)
        if value is None:
            assert self._parent is not None, key
            value = self._values[key] = self.inherit(self._parent[key])
        return value

    def __setitem__(self, key: Hashable, value: Value) -> None:
        self._values[key] = value

    def inherit(self, value: Value) -> Value:
        """A value of the points that these were derived from, for these."""
        return value if self._taken is None or not value.ndim else value[self._taken]

    def derive(self, taken: Value | None = None) -> Points:
        """The points at some positions, which may repeat; or all of them, in a scope of their own."""
        points = Points(self.count if taken is None else len(taken), {})
        points.loops, points._parent, points._taken = self.loops, self, taken
        return points

    def enter(self, loop: For, start: Value, entrants: Value | None, iteration: Value) -> Points:
        """The points at some positions, each in one iteration of a loop."""
        points = self.derive(entrants)
        points.loops += (loop,)
        points[loop] = iteration
        points[loop.var] = (points.inherit(start).astype(np.int64) + iteration).astype(start.dtype)
        return points

    def where(self, condition: Value) -> Points | None:
        """The points at which a condition holds, if there are any."""
        if not condition.ndim:
            return self.derive() if condition else None
        taken = condition.nonzero()[0]
        return self.derive(None if len(taken) == self.count else taken) if len(taken) else None

    def each(self, value: Value) -> Value:
        """An entry for each point, even where they all agree."""
        return value if value.ndim else np.full(self.count, value)


def at(value: Value, point: int) -> int:
    return int(value[point] if value.ndim else value)


def first(condition: Value) -> int:
    """The first point at which a condition holds."""
    return int(np.argmax(condition))
