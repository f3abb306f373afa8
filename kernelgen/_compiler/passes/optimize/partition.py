"""Gives the interior of a loop nest a copy of its own, free of guards, padding tests and clamps.

Working inward, each body is asked whether its tests pass all through its loops. A serial loop whose
variable decides that is cut into an edge, an interior and an edge; otherwise the body branches once.
Where a barrier is inside, the branch is the same for the whole block; CPU drivers compile such
branches slowly and not always rightly, so there only the code between barriers is copied. On a
CPU, each nest beside a register tile branches by itself, so that no tile is copied for another's tests.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from kernelgen._compiler.lower.unroll import unrolled_size
from kernelgen._compiler.passes.fit import edges
from kernelgen._compiler.passes.fit.overlap import is_pipelined
from kernelgen._compiler.passes.fit.storage import size_in_bytes
from kernelgen._compiler.passes.optimize import interior
from kernelgen._compiler.passes.optimize.interior import Range
from kernelgen._core.arith.facts import Facts, negate
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.scoped import inner_facts, with_scoped_bodies
from kernelgen._core.arith.simplify import Simplifier, at_least_zero, iterations_where
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.instructions import takes_whole_warp
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.size import size_of
from kernelgen._core.ir.stmt import VECTOR_KINDS, Allocate, Body, For, If, Let, Stmt, is_parallel
from kernelgen._core.ir.walk import (
    allocations,
    expressions,
    inner_statements,
    map_statements,
    mentions,
    statements,
    substitute_in,
    synchronizes,
    used_buffers,
)
from kernelgen._core.target.capabilities import Capabilities

# The most copies of any one statement, and the most nodes that copying may add to a kernel.
_MAX_COPIES, _MAX_ADDED_NODES = 9, 6000
# Cutting a shorter loop gains less than its edges cost.
_MIN_CUT_ITERATIONS = 9
# In statements, once unrolled. Copies of a longer kernel cost more time to compile than its guards cost to run.
_LONG_KERNEL = 800


def partition(kernel: Kernel, facts: Facts, simplify: Simplifier, capabilities: Capabilities) -> Kernel:
    nodes = size_of(expressions(kernel.body))
    threads = tuple((axis.var, make.ZERO, axis.extent) for axis in kernel.thread_axes)
    copies = min(_MAX_COPIES, 1 + _MAX_ADDED_NODES // max(nodes, 1))
    partitioner = _Partitioner(threads, simplify, _may_copy_barriers(kernel, capabilities), capabilities)
    body, large = _without_large_arrays(kernel.body)
    body = partitioner.branch(body, facts, (), copies)
    return replace(kernel, body=_declared_once(body, large, kernel.body))


def _without_large_arrays(body: Body) -> tuple[Body, list[Allocate]]:
    """Takes out their declarations, since a compiler may give each copy of one its own room on the stack."""
    large = [a for a in allocations(body) if a.buffer.scope == "local" and size_in_bytes(a.buffer) > edges.LARGE_BYTES]
    buffers = {allocation.buffer for allocation in large}

    def drop(stmt: Stmt) -> list[Stmt]:
        return [] if isinstance(stmt, Allocate) and stmt.buffer in buffers else [stmt]

    return map_statements(body, drop) if large else body, large


def _declared_once(body: Body, large: list[Allocate], original: Body) -> Body:
    """Puts each declaration first in the kernel, or first in the parallel loop that it was in."""
    if not large:
        return body
    per_iteration = {a.buffer for loop in statements(original) if is_parallel(loop) for a in allocations((loop,))}

    def declare(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, For) or not is_parallel(stmt):
            return [stmt]
        used = per_iteration.intersection(used_buffers(stmt.body))
        return [replace(stmt, body=(*(a for a in large if a.buffer in used), *stmt.body))]

    return (*(a for a in large if a.buffer not in per_iteration), *map_statements(body, declare))


def _with_own_names(body: Body) -> Body:
    """A piece of one iteration is no loop, so what it binds is still in scope for the pieces after it."""
    own = {stmt.var: Var(stmt.var.name, stmt.var.dtype) for stmt in statements(body) if isinstance(stmt, Let)}

    def renamed(stmt: Stmt) -> list[Stmt]:
        return [replace(stmt, var=own[stmt.var]) if isinstance(stmt, Let) else stmt]

    return substitute_in(map_statements(body, renamed), {**own}) if own else body


def _may_copy_barriers(kernel: Kernel, capabilities: Capabilities) -> bool:
    """The branch around the fill of a pipelined buffer keeps a compiler from moving its loads down to their stores.

    Only tensor cores, which are fed by asynchronous copies, gain from losing it.
    """
    is_fed = capabilities.has_async_copy and any(map(takes_whole_warp, expressions(kernel.body)))
    return capabilities.is_gpu and (is_fed or not is_pipelined(kernel)) and unrolled_size(kernel.body) <= _LONG_KERNEL


class _Partitioner:
    """`lanes` are the enclosing vector loops, whose iterations must all take the same path."""

    def __init__(
        self, threads: tuple[Range, ...], simplify: Simplifier, may_copy_barriers: bool, capabilities: Capabilities
    ) -> None:
        self._threads, self._simplify, self._may_copy_barriers = threads, simplify, may_copy_barriers
        self._is_cpu = not capabilities.is_gpu

    def branch(self, body: Body, facts: Facts, lanes: tuple[Range, ...], copies: int) -> Body:
        if self._goes_nest_by_nest(body):
            if len(body) == 1:
                return self._inside(body, facts, lanes, copies)
            nests = [(self.branch if isinstance(s, For) else self._inside)((s,), facts, lanes, copies) for s in body]
            return tuple(stmt for nest in nests for stmt in nest)
        tests = [test for test in self._tests(body, facts) if test.ranges] if copies > 1 else []
        margins = self._margins(body, tests, facts, lanes)
        condition = self._simplify(make.all_of(map(at_least_zero, margins)), facts)
        if not margins or condition is make.FALSE or condition is make.TRUE:
            return self._inside(body, facts, lanes, copies)
        fast, slow = facts.assume(condition), facts.assume(negate(condition))
        share = 1 if synchronizes(body) else max(1, copies // 3)
        middle, edge = self._simplify.body(body, fast), self._simplify.body(body, slow)
        if self._is_cpu and interior.tests_in(edge) and (short := edges.rolled(edge)) is not edge:
            edge, share = short, 1
        then, otherwise = self._inside(middle, fast, lanes, copies - share), self._inside(edge, slow, lanes, share)
        return (If(condition, then, otherwise),)

    def _tests(self, body: Body, facts: Facts) -> list[interior.Test]:
        return [*interior.tests_in(body), *dict.fromkeys(interior.wraps_in(body, facts) if self._is_cpu else ())]

    def _goes_nest_by_nest(self, body: Body) -> bool:
        if not (self._is_cpu and edges.tile_elements(body)):
            return False
        bodies = [body, *(inner_statements(stmt) for stmt in statements(body))]
        return any(sum(isinstance(stmt, For | If) for stmt in each) > 1 for each in bodies)

    def _margins(self, body: Body, tests: list[interior.Test], facts: Facts, lanes: tuple[Range, ...]) -> list[Poly]:
        """What must be non-negative for as many as possible of the tests to pass."""
        is_synchronized = bool(tests) and synchronizes(body)
        if is_synchronized and not self._may_copy_barriers:
            return []
        together, margins = (*(self._threads if is_synchronized else ()), *lanes), []
        for test in tests:
            margin = interior.everywhere(test, together, facts, self._simplify)
            # A margin of sizes alone only says that a tile divides, which is left to a loop further in.
            if margin is not None and not is_invariant(margin.expr()) and not facts.positive(-margin):
                margins.append(margin)
        return interior.strongest(margins, facts)

    def _inside(self, body: Body, facts: Facts, lanes: tuple[Range, ...], copies: int) -> Body:
        if copies < 2:
            return body
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, For):
                result.extend(self._loop(stmt, facts, lanes, copies))
            else:
                change = functools.partial(self.branch, lanes=lanes, copies=copies)
                result.append(with_scoped_bodies(stmt, inner_facts(stmt, facts), change))
        return tuple(result)

    def _loop(self, loop: For, facts: Facts, lanes: tuple[Range, ...], copies: int) -> Body:
        inside = inner_facts(loop, facts)[0]
        if loop.kind in VECTOR_KINDS:
            lanes = (*lanes, (loop.var, loop.start, loop.stop))
            return (replace(loop, body=self._inside(loop.body, inside, lanes, copies)),)
        may_cut = loop.kind == "serial" and not self._goes_nest_by_nest(loop.body)
        pieces = self._cut(loop, facts, lanes) if may_cut else []
        if not 2 <= len(pieces) <= copies:
            return (replace(loop, body=self.branch(loop.body, inside, lanes, copies)),)
        result: list[Stmt] = []
        share = 1 if synchronizes(loop.body) else max(1, copies // len(pieces))
        for start, stop, condition in pieces:
            allowed = share if condition is make.TRUE else copies - share * (len(pieces) - 1)
            # The bounds imply the condition, but through minima that a proof may not see past.
            body = self._simplify.body(_with_own_names(loop.body), inside.assume(condition))
            for piece in self._simplify.body((replace(loop, start=start, stop=stop, body=body),), facts):
                change = functools.partial(self.branch, lanes=lanes, copies=allowed)
                result.append(with_scoped_bodies(piece, inner_facts(piece, facts), change))
        return tuple(result)

    def _cut(self, loop: For, facts: Facts, lanes: tuple[Range, ...]) -> list[tuple[Expr, Expr, Expr]]:
        """The start and stop of each piece, and what holds in it."""
        if facts.interval(Poly.of(loop.stop) - loop.start)[1] < _MIN_CUT_ITERATIONS or not loop.stop.is_pure:
            return []
        start, stop, conditions = loop.start, loop.stop, []
        inside = inner_facts(loop, facts)[0]
        for margin in self._margins(loop.body, self._tests(loop.body, inside), inside, lanes):
            first, last = iterations_where(condition := at_least_zero(margin), loop.var)
            if first or last:
                start, stop = make.op("max", start, first or start), make.op("min", stop, last or stop)
                conditions.append(condition)
        if not conditions:
            return []
        # The interior must lie within the loop, even where it is empty.
        if start is not loop.start:
            start = self._simplify(make.op("min", start, loop.stop), facts)
        if not facts.nonnegative(Poly.of(start) - loop.start):
            start = make.op("max", start, loop.start)
        start = self._simplify(start, facts)
        if stop is not loop.stop:
            stop = self._simplify(make.op("max", stop, start), facts)
        differs_by_lane = any(mentions(end, {var for var, _, _ in lanes}) for end in (start, stop))
        if differs_by_lane or facts.nonnegative(Poly.of(start) - stop):
            return []
        pieces = [(loop.start, start, make.TRUE), (start, stop, make.all_of(conditions)), (stop, loop.stop, make.TRUE)]
        return [piece for piece in pieces if not facts.nonnegative(Poly.of(piece[0]) - piece[1])]
