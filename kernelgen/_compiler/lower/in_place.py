"""Proves that a kernel can write its result over a tensor that it reads.

It can if every element of that tensor is read for the last time before that element of the result is first
written. The proof is made on the lowered loops, so it covers the schedule. One that fails says nothing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.interval import UNBOUNDED, intersect
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Expr, Var, int_value, is_op
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Barrier, Body, For, If, Stmt, Store
from kernelgen._core.ir.walk import (
    inner_statements,
    loads,
    own_expressions,
    postorder,
    statements,
    used_buffers,
    variables,
    written_buffers,
)


def may_overwrite(kernel: Kernel, source: Buffer, result: Buffer, facts: Facts) -> bool:
    if kernel.is_imperative or kernel.bindings:
        return False
    # Blocks and threads are loops whose iterations run in any order, which the proof assumes of every loop.
    body = kernel.body
    for axis in sorted(kernel.axes, key=lambda axis: (axis.tag.startswith("block"), axis.tag)):
        body = (For(axis.var, make.ZERO, axis.extent, body, "parallel", axis.origin),)
    threads = [axis.var for axis in kernel.thread_axes] if _fence(kernel.body, source, result) is not None else []
    return _Proof(source, result, threads).holds(body, frozenset(), facts)


def fenced(kernel: Kernel, source: Buffer, result: Buffer) -> Kernel:
    """The last barrier before the first write, which the proof may have relied on, must order device memory too."""
    before = list(itertools.takewhile(lambda stmt: result not in written_buffers((stmt,)), kernel.body))
    fence = max((position for position, stmt in enumerate(before) if isinstance(stmt, Barrier)), default=0)
    if source not in used_buffers(kernel.body[:fence]) or not isinstance(barrier := kernel.body[fence], Barrier):
        return kernel
    return replace(kernel, body=(*before[:fence], replace(barrier, covers_global=True), *kernel.body[fence + 1 :]))


def _fence(body: Body, source: Buffer, result: Buffer) -> int | None:
    """The position of a barrier that has every read before it and every write after it."""
    reads = [position for position, stmt in enumerate(body) if source in used_buffers((stmt,))]
    writes = [position for position, stmt in enumerate(body) if result in written_buffers((stmt,))]
    between = range(reads[-1] + 1, writes[0]) if reads and writes else ()
    return next((position for position in between if isinstance(body[position], Barrier)), None)


class _Subscript(NamedTuple):
    indices: Sequence[Expr]
    facts: Facts


class _Proof(NamedTuple):
    source: Buffer
    result: Buffer
    # The threads of a block, if they all finish reading before any writes.
    fenced: Sequence[Var]

    def holds(self, body: Body, fixed: frozenset[Var], facts: Facts) -> bool:
        """For one run of `body`, in which the variables of the loops around it are `fixed`."""
        has_written = False
        for stmt in body:
            reads, writes = self.source in used_buffers((stmt,)), self.result in written_buffers((stmt,))
            if reads and (has_written or (writes and not self._holds_inside(stmt, fixed, facts))):
                return False
            has_written |= writes
        return True

    def _holds_inside(self, stmt: Stmt, fixed: frozenset[Var], facts: Facts) -> bool:
        if self._lends_memory(stmt):
            return False
        if isinstance(stmt, If):
            return self.holds(stmt.body, fixed, facts) and self.holds(stmt.otherwise, fixed, facts)
        if isinstance(stmt, For) and stmt.var in self.fenced:
            return True
        if isinstance(stmt, For):
            inside = facts.within(stmt.var, stmt.start, stmt.stop)
            return self._keeps_apart(stmt, fixed, inside) and self.holds(stmt.body, fixed | {stmt.var}, inside)
        return isinstance(stmt, Store)

    def _lends_memory(self, stmt: Stmt) -> bool:
        """Whether either buffer is used in another way than by loads and stores."""
        nested = list(statements((stmt,)))
        users = [*postorder(expr for each in nested for expr in own_expressions(each) if not expr.is_pure)]
        pointers = [node.buffer for node in users if isinstance(node, Address)]
        updated = [
            b
            for each in nested
            if not isinstance(each, Store) and not inner_statements(each)
            for b in written_buffers((each,))
        ]
        return any(buffer in (self.source, self.result) for buffer in (*pointers, *updated))

    def _keeps_apart(self, loop: For, fixed: frozenset[Var], facts: Facts) -> bool:
        """Whether the element that is touched tells the iteration, so that no two iterations share one."""
        accesses = list(self._accesses(loop.body, facts))
        flat = [simplify(make.flatten(access.indices, self.result.shape), access.facts) for access in accesses]
        digits = []
        for indices in [*zip(*(access.indices for access in accesses), strict=True), flat]:
            if digit := _told_digit(
                loop.var, fixed, [(Poly.of(i), a.facts) for i, a in zip(indices, accesses, strict=True)], facts
            ):
                digits.append(digit)
        # The variable is known modulo this.
        modulus: float = 1
        for digit in sorted(digits):
            if modulus < digit.high and modulus % digit.low == 0:
                modulus = digit.high
        least, greatest = facts.interval(loop.var)
        return modulus == math.inf or greatest - least < modulus

    def _accesses(self, body: Body, facts: Facts) -> Iterator[_Subscript]:
        for stmt in body:
            for load in loads(*own_expressions(stmt)):
                if load.buffer is self.source:
                    yield _Subscript(load.args, facts)
            if isinstance(stmt, Store) and stmt.buffer is self.result:
                yield _Subscript(stmt.indices, facts)
            inside = facts.within(stmt.var, stmt.start, stmt.stop) if isinstance(stmt, For) else facts
            if isinstance(stmt, If) and stmt.condition.is_pure and not stmt.otherwise:
                inside = facts.assume(stmt.condition)
            yield from self._accesses(inner_statements(stmt), inside)


class _Digit(NamedTuple):
    """`var % high // low`, where `low` divides `high`."""

    low: int
    high: float


def _digit(atom: Expr, var: Var) -> _Digit | None:
    if atom is var:
        return _Digit(1, math.inf)
    if not is_op(atom, "floordiv", "floormod") or (divisor := int_value(atom.args[1]) or 0) <= 0:
        return None
    inner = _digit(atom.args[0], var)
    if inner is None or (inner.high < math.inf and inner.high % (inner.low * divisor)):
        return None
    return (
        _Digit(inner.low * divisor, inner.high) if is_op(atom, "floordiv") else _Digit(inner.low, inner.low * divisor)
    )


def _told_digit(var: Var, fixed: frozenset[Var], indices: Sequence[tuple[Poly, Facts]], facts: Facts) -> _Digit | None:
    """A digit of `var` that can be found from the value of any of some indices.

    Each must be `base + stride * digit + low + high`, with one base that is fixed. The low parts of them
    all span less than the stride, and the high parts are multiples of at least all that the rest spans.
    """
    atom = next((atom for atom in indices[0][0].atoms if _digit(atom, var)), None)
    if atom is None or not (stride := indices[0][0].terms.get((atom,), 0)):
        return None
    least, greatest = facts.interval(atom)
    span = abs(stride) * (greatest - least + 1)

    def is_fixed(monomial: Sequence[Expr]) -> bool:
        return bool(monomial) and all(
            part.is_pure and all(v in fixed or v.is_from_host for v in variables(part)) for part in monomial
        )

    bases, lows, period = set(), list[float](), 0
    for index, known in indices:
        base, rest = (index - Poly({(atom,): stride})).partition(is_fixed)
        high: Mapping[object, int] = {m: factor for m, factor in rest.terms.items() if m and abs(factor) >= span}
        bases.add(base)
        low = rest.partition(high.__contains__)[1]
        is_guarded = known.nonnegative(low) and known.positive(-low + abs(stride))
        lows += intersect(known.interval(low), (0, abs(stride) - 1) if is_guarded else UNBOUNDED)
        period = math.gcd(period, *high.values())
    is_told = len(bases) == 1 and max(lows) - min(lows) < abs(stride) and (period == 0 or period >= span)
    return _digit(atom, var) if is_told else None
