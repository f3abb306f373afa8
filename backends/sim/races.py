"""Finds accesses that nothing puts in order.

Rivals are things that run at once: the blocks of a launch, the threads of a block between two
barriers, or the iterations of a loop. One mechanism serves them all. Each access leaves a mark on its
element that says which rival made it, and in which statement. Rivals are numbered upward, so a mark
is forgotten by raising the least number that still counts.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from typing import Literal, NamedTuple

import numpy as np

from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.stmt import For, is_parallel
from kernelgen.backends.sim.launch import SimulatedLaunch
from kernelgen.backends.sim.points import BLOCK, BLOCK_IN_BATCH, THREAD, Points, at, first

Kind = Literal["read", "write", "atomic"]
_CONFLICTS: dict[Kind, tuple[Kind, ...]] = {
    "read": ("write", "atomic"),
    "write": ("read", "atomic"),
    "atomic": ("read", "write"),
}
# The low bits of a mark are the number of the statement.
_STATEMENT_BITS = 20


class Dependence(Exception):
    """The iterations of a serial loop were run at once, and one needs another to have finished."""

    def __init__(self, loop: For) -> None:
        self.loop = loop


class Rivals(ABC):
    # Rivals that never run at the same time may have the same key, and then share their marks.
    key: Hashable
    # The buffers that are written, and that more than one rival can reach.
    watched: Collection[Buffer]
    # How many low bits of a number only say more about one rival.
    detail_bits = 0

    @abstractmethod
    def numbers(self, points: Points, buffer: Buffer) -> tuple[Value, Value]:
        """The number of each point's rival, and the least number that is not ordered before it."""

    @abstractmethod
    def name(self, number: int, points: Points, point: int) -> str:
        """The rival with some number, for a message about a point."""

    @abstractmethod
    def rule(self, buffer: Buffer) -> str: ...


class Blocks(Rivals):
    key = "blocks"

    def __init__(self, launch: SimulatedLaunch, written: Collection[Buffer]) -> None:
        self._launch, self.detail_bits = launch, (launch.threads - 1).bit_length()
        self.watched = {buffer for buffer in written if buffer.scope == "global" and launch.blocks > 1}

    def numbers(self, points: Points, buffer: Buffer) -> tuple[Value, Value]:
        return ((points[BLOCK] + 1) << self.detail_bits) + points[THREAD], np.int64(1)

    def name(self, number: int, points: Points, point: int) -> str:
        block, thread = divmod(number, 1 << self.detail_bits)
        return self._launch.name(block - 1, thread)

    def rule(self, buffer: Buffer) -> str:
        return "Nothing orders the blocks of a launch."


class Threads(Rivals):
    """The threads of each block in a batch. They get new numbers at each barrier."""

    key = "threads"

    def __init__(self, launch: SimulatedLaunch, written: Collection[Buffer], blocks: int) -> None:
        self._launch = launch
        self.watched = {buffer for buffer in written if buffer.scope != "local" and launch.threads > 1}
        self._least = {scope: np.full(blocks, launch.threads) for scope in ("shared", "global")}

    def pass_barrier(self, blocks: Value, covers_global: bool) -> None:
        self._least["shared"][blocks] += self._launch.threads
        if covers_global:
            self._least["global"][blocks] += self._launch.threads

    def numbers(self, points: Points, buffer: Buffer) -> tuple[Value, Value]:
        least = self._least[buffer.scope][points[BLOCK_IN_BATCH]]
        return least + points[THREAD], least

    def name(self, number: int, points: Points, point: int) -> str:
        return self._launch.name(at(points[BLOCK], point), number % self._launch.threads)

    def rule(self, buffer: Buffer) -> str:
        barrier = "barrier that covers global memory" if buffer.scope == "global" else "barrier"
        return f"No {barrier} lies between the two."


class Iterations(Rivals):
    """The iterations of one run of a loop, for each point that entered it."""

    def __init__(self, loop: For, watched: Collection[Buffer], depth: int, least: int, span: range) -> None:
        self.loop, self.watched, self.key = loop, watched, depth
        self._least, self._span = np.int64(least), span

    def number(self, points: Points, entrants: Value) -> None:
        points[self] = self._least - self._span.start + entrants * len(self._span) + points[self.loop]

    def numbers(self, points: Points, buffer: Buffer) -> tuple[Value, Value]:
        return points[self], self._least

    def name(self, number: int, points: Points, point: int) -> str:
        start = at(points[self.loop.var], point) - at(points[self.loop], point)
        return f"iteration {self.loop.var.name}={start + self._span[(number - self._least) % len(self._span)]}"

    def rule(self, buffer: Buffer) -> str:
        kind = "parallel" if is_parallel(self.loop) else "vectorized"
        return f"The iterations of a {kind} loop must be independent ({self.loop.origin})."


class Conflict(NamedTuple):
    """A point, and the access by a rival that it conflicts with."""

    point: int
    kind: Kind
    rival: int
    statement: int


class Marks:
    """For each element of one storage and each kind of access: the latest mark, and one by another rival."""

    def __init__(self, elements: int) -> None:
        self._elements = elements
        self._latest: dict[Kind, Value] = {}
        self._other: dict[Kind, Value] = {}

    def add(
        self, kind: Kind, position: Value, numbers: Value, least: Value, detail_bits: int, statement: int
    ) -> Conflict | None:
        """Records an access by each point. `position` has an entry for every one."""
        marks, least = (numbers << _STATEMENT_BITS) + statement, least << _STATEMENT_BITS
        grain = 1 << (_STATEMENT_BITS + detail_bits)

        def conflict(kind: Kind, found: Value) -> Conflict | None:
            is_rival = (found >= least) & ((found ^ marks) >= grain)
            if not is_rival.any():
                return None
            point = first(is_rival)
            return Conflict(point, kind, *divmod(int(found[point]), 1 << _STATEMENT_BITS))

        for earlier in _CONFLICTS[kind]:
            for table in (self._latest, self._other):
                if earlier in table and (found := conflict(earlier, table[earlier][position])):
                    return found

        latest = self._table(self._latest, kind)
        before = latest[position]
        latest[position] = marks
        # Of the points that share an element, one has left its mark.
        after = latest[position]
        if kind == "write":
            return conflict(kind, before) or conflict(kind, after)
        displaced = np.where((after ^ marks) >= grain, marks, before)
        is_other = (displaced >= least) & ((displaced ^ after) >= grain)
        if is_other.any():
            self._table(self._other, kind)[position[is_other]] = displaced[is_other]
        return None

    def _table(self, tables: dict[Kind, Value], kind: Kind) -> Value:
        if kind not in tables:
            tables[kind] = np.zeros(self._elements, np.int64)
        return tables[kind]
