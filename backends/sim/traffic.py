"""Counts what each access would cost on a GPU. Nothing here runs unless a profile is being taken.

A request is one access by one warp: the points that share a warp and an iteration of every loop, or
a vector's worth of the iterations of a vectorized one.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from kernelgen._core.ir.expr import Load, int_value
from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.stmt import VECTOR_KINDS, For, Stmt
from kernelgen._core.ir.walk import statements, used_buffers
from kernelgen._core.origin import setting
from kernelgen.backends.sim.launch import WARP_SIZE
from kernelgen.backends.sim.points import BLOCK_IN_BATCH, THREAD, Points
from kernelgen.backends.sim.races import Kind
from kernelgen.backends.sim.referee import PointAccess
from kernelgen.backends.sim.report import SECTOR_BYTES, AccessProfile, Profile
from kernelgen.backends.sim.script import WIDEST_VECTOR, KernelScript

_BANKS, _BANK_BYTES = 32, 4
_WIDEST_ACCESS_BYTES = 16
_SUMMED = ("requests", "bytes", "transactions", "ideal_transactions")
_Totals = dict[AccessProfile, AccessProfile]

# The traffic of each launch since `recording` began, in this thread or task.
recorded: ContextVar[list[Traffic] | None] = ContextVar("kernelgen_traffic", default=None)


class Traffic:
    """The counts of one launch."""

    def __init__(self, script: KernelScript) -> None:
        self._script = script
        self._lanes = functools.cache(_lanes_of_a_vector)
        self._site = functools.cache(self._describe)
        # Under each access with nothing counted, the same with its counts.
        self.totals: _Totals = {}

    def count(self, access: PointAccess, element: Load, run: int = 1) -> None:
        """`run` is how many elements each thread is known to move at once."""
        storage, points = access.storage, access.points
        if storage.buffer.scope == "local":
            return
        itemsize, position = storage.buffer.dtype.itemsize, points.each(access.position) % max(storage.size, 1)
        warp, lane = np.divmod(points.each(points[THREAD]), WARP_SIZE)
        turn, lanes = self._turns(points, position)
        lanes = lanes * run
        request = _groups(points, points[BLOCK_IN_BATCH], warp, turn, lanes)
        if storage.buffer.scope == "global":
            transactions, ideal = _sectors(points, request, position, itemsize)
        else:
            transactions, ideal = _passes(points, request, position, itemsize, lane, lanes)
        site = self._site(access.stmt, access.kind, element)
        counts = replace(
            site,
            width=int(lanes.max()) * itemsize,
            requests=_size(request),
            bytes=_size(_groups(points, request, lane, position)) * itemsize,
            transactions=transactions,
            ideal_transactions=ideal,
        )
        _add(self.totals, site, counts)

    def _turns(self, points: Points, position: Value) -> tuple[Value, Value]:
        """A number that is the same for what a warp does at once, and how many elements a thread then moves."""
        turn = _groups(points, *(points[loop] for loop in points.loops))
        lanes = np.ones(points.count, np.int64)
        for loops in self._vector_loops(points.loops):
            number, width = _lane_numbers(points, loops, self._lanes(loops[-1]))
            offset = number % width
            shared_turn = _groups(
                points, *(points[loop] for loop in points.loops if loop not in loops), number - offset
            )
            vector = _groups(points, points[BLOCK_IN_BATCH], points[THREAD], shared_turn)
            is_whole = np.bincount(vector)[vector] == width
            is_wide = is_whole & _agree(vector, position - offset) & ((position - offset) % width == 0)
            is_one = is_wide | (is_whole & _agree(vector, position))
            turn = np.where(is_one, shared_turn + turn.max() + 1, turn)
            lanes = np.where(is_wide, width, lanes)
        return turn, lanes

    def _vector_loops(self, around: Sequence[For]) -> Iterator[tuple[For, ...]]:
        """The innermost vector loop; then that and the one around it, if it is too short to fill a vector."""
        *_, outer, inner = None, None, *(loop for loop in around if loop.kind in VECTOR_KINDS)
        if inner and self._lanes(inner) > 1:
            yield (inner,)
            if outer and outer.body == (inner,) and 0 < (_trips(inner) or 0) < self._lanes(inner):
                yield outer, inner

    def _describe(self, stmt: Stmt, kind: Kind, element: Load) -> AccessProfile:
        kernel, origin = self._script.kernel, self._script.origins[stmt]
        text = format_expr(element, {axis.var: axis.tag for axis in kernel.axes})
        line = f"{os.path.basename(origin.file)}:{origin.line}"
        return AccessProfile(kernel.name, line, kind, element.buffer.scope, element.buffer.name, text)


def recording() -> contextlib.AbstractContextManager[list[Traffic]]:
    return setting(recorded, [])


def summarize(launches: Sequence[Traffic]) -> Profile:
    totals: _Totals = {}
    for launch in launches:
        for site, counts in launch.totals.items():
            _add(totals, site, counts)
    return Profile(tuple(totals.values()))


def _add(totals: _Totals, site: AccessProfile, counts: AccessProfile) -> None:
    total = totals.get(site, site)
    sums = {field: getattr(total, field) + getattr(counts, field) for field in _SUMMED}
    totals[site] = replace(site, width=max(total.width, counts.width), **sums)


def _sectors(points: Points, request: Value, position: Value, itemsize: int) -> tuple[int, int]:
    touched = _size(_groups(points, request, position * itemsize // SECTOR_BYTES))
    distinct_bytes = itemsize * np.bincount(request[_one_of_each(_groups(points, request, position))])
    return touched, int((-(-distinct_bytes // SECTOR_BYTES)).sum())


def _passes(
    points: Points, request: Value, position: Value, itemsize: int, lane: Value, lanes: Value
) -> tuple[int, int]:
    """Wide accesses are served a half or a quarter of a warp at a time. Threads may share a word."""
    row_bytes, word_bytes = _BANKS * _BANK_BYTES, max(itemsize, _BANK_BYTES)
    phase = _groups(points, request, lane * lanes * itemsize // row_bytes)
    word = position * itemsize // word_bytes
    distinct = _one_of_each(_groups(points, phase, word))
    depth = np.zeros((_size(phase), _BANKS), np.int32)
    np.add.at(depth, (phase[distinct], word[distinct] % (row_bytes // word_bytes)), 1)
    return int(depth.max(axis=1).sum()), _size(phase)


def _trips(loop: For) -> int | None:
    start, stop = int_value(loop.start), int_value(loop.stop)
    return None if start is None or stop is None else stop - start


def _lanes_of_a_vector(loop: For) -> int:
    """The widest element that the loop moves sets how many iterations fit one access."""
    if any(isinstance(stmt, For) and stmt.kind in VECTOR_KINDS for stmt in statements(loop.body)):
        return 1
    itemsize = max((b.dtype.itemsize for b in used_buffers(loop.body) if b.scope != "local"), default=1)
    return min(WIDEST_VECTOR, _WIDEST_ACCESS_BYTES // itemsize)


def _lane_numbers(points: Points, loops: Sequence[For], widest: int) -> tuple[Value, Value]:
    """Each point's iteration of the loops taken as one, and the width of the vector that it falls in."""
    number, total = np.zeros(points.count, np.int64), 1
    for loop in loops:
        trips = _trips(loop) or 0
        number, total = number * trips + points[loop], total * trips
    # What is left of a known extent goes in ever shorter vectors, one for each bit of it.
    highest_difference = np.frexp(number ^ total)[1].astype(np.int64) - 1
    return number, np.minimum(widest, 1 << highest_difference) if total else np.int64(widest)


def _groups(points: Points, *columns: Value) -> Value:
    """Numbers the points from 0, alike where they agree in every column."""
    key = np.zeros(points.count, np.int64)
    for column in columns:
        column = column - column.min()
        key = key * (column.max() + 1) + column
    return np.unique(key, return_inverse=True)[1]


def _size(groups: Value) -> int:
    return int(groups.max()) + 1


def _one_of_each(groups: Value) -> Value:
    members = np.empty(_size(groups), np.int64)
    members[groups] = np.arange(len(groups))
    return members


def _agree(groups: Value, values: Value) -> Value:
    """For each point, whether all of its group have one value."""
    return np.bincount(groups, values != values[_one_of_each(groups)][groups])[groups] == 0
