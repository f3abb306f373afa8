"""Places a barrier between a write of a shared buffer and a read of it, in either order.

The back edge of a loop counts. Two writes need none, because an element of a stage's storage is
always written by the same thread. A barrier that only some threads would reach is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from kernelgen._core.arith.facts import Facts
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Barrier, Body, For, Stmt
from kernelgen._core.ir.walk import (
    postorder,
    statements,
    synchronizes,
    used_buffers,
    written_buffers,
)
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.plan import refuse


@dataclass(frozen=True)
class _Accesses:
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()

    def __or__(self, other: _Accesses) -> _Accesses:
        return _Accesses(self.reads | other.reads, self.writes | other.writes)

    def conflicts_with(self, other: _Accesses) -> bool:
        return not (self.writes.isdisjoint(other.reads) and self.reads.isdisjoint(other.writes))


@dataclass(frozen=True)
class _Summary:
    """The accesses before a piece of code's first barrier, and those after its last."""

    head: _Accesses
    tail: _Accesses
    always_waits: bool = False


def place_barriers(kernel: Kernel, facts: Facts, filled_ahead: Mapping[Buffer, Var]) -> Kernel:
    """`filled_ahead` has the loop in which each pipelined buffer is written for a later iteration."""
    threads = [axis.var for axis in kernel.thread_axes if facts.interval(axis.extent)[1] > 1]
    if not threads:
        return kernel
    body = _Placer(facts, kernel.origin, filled_ahead).body(kernel.body)[0]
    _check_uniform(body, threads)
    return replace(kernel, body=body)


class _Placer:
    def __init__(self, facts: Facts, origin: Origin, filled_ahead: Mapping[Buffer, Var]) -> None:
        self._facts, self._origin, self._filled_ahead = facts, origin, filled_ahead
        # Within one iteration, the stages of a pipelined buffer do not meet.
        self._ignored: set[Buffer] = set()

    def body(self, body: Body) -> tuple[Body, _Summary]:
        placed: list[Stmt] = []
        head, pending, has_waited = _Accesses(), _Accesses(), False
        for original in body:
            stmt, summary = self._statement(original)
            if pending.conflicts_with(summary.head):
                placed.append(Barrier(getattr(stmt, "origin", self._origin)))
                pending, has_waited = _Accesses(), True
            placed.append(stmt)
            head = head if has_waited else head | summary.head
            pending = summary.tail if summary.always_waits else pending | summary.tail
            has_waited |= summary.always_waits
        return tuple(placed), _Summary(head, pending, has_waited)

    def _statement(self, stmt: Stmt) -> tuple[Stmt, _Summary]:
        if not isinstance(stmt, For):  # a guard holds the stores of one stage, and never a barrier
            everything = self._accesses((stmt,))
            return stmt, _Summary(everything, everything)
        doubled = frozenset(b for b, var in self._filled_ahead.items() if var is stmt.var and b.scope == "shared")
        doubled = doubled and doubled.intersection(used_buffers(stmt.body))
        self._ignored |= doubled
        body, inner = self.body(stmt.body)
        self._ignored -= doubled
        if doubled or inner.tail.conflicts_with(inner.head):
            body = (*body, Barrier(stmt.origin))
            inner = _Summary(inner.head | _Accesses(doubled), _Accesses(), True)
        bounds = self._accesses((replace(stmt, body=()),))
        always_waits = inner.always_waits and self._facts.positive(make.op("sub", stmt.stop, stmt.start))
        return replace(stmt, body=body), _Summary(bounds | inner.head, bounds | inner.tail, always_waits)

    def _accesses(self, body: Body) -> _Accesses:
        writes = frozenset(b for b in written_buffers(body) if b.scope == "shared" and b not in self._ignored)
        used = frozenset(b for b in used_buffers(body) if b.scope == "shared" and b not in self._ignored)
        # What a stage reads of its own storage, the same thread wrote.
        return _Accesses(used - writes, writes)


def _check_uniform(body: Body, threads: Collection[Var]) -> None:
    for loop in statements(body):
        if isinstance(loop, For) and _differs_between_threads(loop.stop, threads) and synchronizes(loop.body):
            raise refuse(
                loop.origin,
                f"The threads of a block run the loop {loop.var.name} different numbers of times, "
                "so only some would reach the barrier that a stage inside it needs.",
                f"Attach shared stages and reductions across threads outside {loop.var.name}.",
            )


def _differs_between_threads(expr: Expr, threads: Collection[Var]) -> bool:
    return any(
        node in threads or (isinstance(node, Load) and node.buffer.scope == "local") for node in postorder([expr])
    )
