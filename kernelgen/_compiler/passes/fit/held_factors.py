"""Keeps a factor of a matrix instruction in the registers where it was computed, as attention's weights can be.

The schedule passes it through shared memory, which is right on any target. If no lane then needs another's element,
the buffer and its barrier are dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kernelgen._core.arith.poly import Poly
from kernelgen._core.dtype import UINT32, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Barrier, Body, For, Stmt, Store
from kernelgen._core.ir.walk import (
    allocations,
    loads,
    map_statements,
    mentions,
    own_expressions,
    statements,
    substitute,
    written_buffers,
)

# Simplifies an expression in terms of a thread's warp and lane.
_InWarp = Callable[[Expr], Expr]


@dataclass(frozen=True)
class HeldFactor:
    """A shared buffer that one unrolled nest writes, with a loop for each index at most, and that one loop reads."""

    store: Store
    loops: Sequence[For]
    # For each loop, the dimension that it moves along and its step there.
    steps: Sequence[tuple[int, int]]
    registers: Buffer

    @staticmethod
    def of(factor: Expr, reader: For, kernel: Kernel, in_warp: _InWarp) -> HeldFactor | None:
        assert isinstance(factor, Load)
        buffer, everything = factor.buffer, list(statements(kernel.body))
        readers = [stmt for stmt in everything if any(x.buffer is buffer for x in loads(*own_expressions(stmt)))]
        homes = [s.body for s in everything if isinstance(s, For) and buffer in _allocated_in(s.body)] or [kernel.body]
        nests = [stmt for stmt in homes[0] if buffer in written_buffers((stmt,))]
        if buffer.stages > 1 or len(nests) != 1 or not set(readers) <= set(statements((reader,))):
            return None
        *around, store = statements(tuple(nests))
        loops = [s for s in around if isinstance(s, For) and s.kind == "unrolled" and s.start is make.ZERO]
        if loops != around or not isinstance(store, Store) or not all(int_value(loop.stop) for loop in loops):
            return None
        steps = []
        for loop in loops:
            moved = [(d, index) for d, index in enumerate(store.indices) if mentions(index, {loop.var})]
            step, rest = Poly.of(in_warp(moved[0][1])).split(loop.var) if len(moved) == 1 else (Poly({}), Poly({}))
            if (step.constant or 0) < 1 or mentions(rest.expr(), {each.var for each in loops}):
                return None
            steps.append((moved[0][0], step.constant or 0))
        return HeldFactor(store, loops, steps, Buffer(buffer.name, buffer.dtype, tuple(x.stop for x in loops), "local"))

    def element(self, wanted: Expr, in_warp: _InWarp) -> Expr | None:
        """The register that holds an element of the buffer. None if another lane may have computed it."""
        first = {loop.var: make.ZERO for loop in self.loops}
        gaps = [make.op("sub", a, substitute(b, first)) for a, b in zip(wanted.args, self.store.indices, strict=True)]
        at = [in_warp(make.op("floordiv", gaps[dimension], step)) for dimension, step in self.steps]
        written = [substitute(index, dict(zip(first, at, strict=True))) for index in self.store.indices]
        tests = [make.op("eq", *pair) for pair in zip(written, wanted.args, strict=True)]
        tests += map(make.in_range, at, self.registers.shape)
        return Load(self.registers, at) if in_warp(make.all_of(tests)) is make.TRUE else None

    def in_registers(self, body: Body) -> Body:
        def change(stmt: Stmt) -> Body:
            if isinstance(stmt, Allocate) and stmt.buffer is self.store.buffer:
                return (Allocate(self.registers, stmt.origin),)
            if isinstance(stmt, Store) and stmt.buffer is self.store.buffer:
                return (replace(stmt, buffer=self.registers, indices=tuple(loop.var for loop in self.loops)),)
            if isinstance(stmt, For) and self.registers in written_buffers(stmt.body) and _needs_one_barrier(stmt.body):
                work = map_statements(stmt.body, lambda each: () if isinstance(each, Barrier) else (each,))
                return (replace(stmt, body=(*work, stmt.body[-1])),)
            return (stmt,)

        return map_statements(body, change)


def in_words(elements: Sequence[Expr]) -> list[Expr]:
    """The first of a word's elements is in its lowest bits."""
    bits = elements[0].dtype.bits
    wide = [make.cast(make.reinterpret(each, parse_dtype(f"uint{bits}")), UINT32) for each in elements]
    words, count = wide[:: UINT32.bits // bits], UINT32.bits // bits
    for place in range(1, count):
        moved = [make.op("shl", each, place * bits) for each in wide[place::count]]
        words = [make.op("bit_or", *pair) for pair in zip(words, moved, strict=True)]
    return words


def _allocated_in(body: Body) -> list[Buffer]:
    return [stmt.buffer for stmt in body if isinstance(stmt, Allocate)]


def _needs_one_barrier(body: Body) -> bool:
    """Whether a loop writes shared memory only to fill its own pipeline, which has a barrier around each iteration."""
    inner = {each.buffer for each in allocations(body)}
    shared = [buffer for buffer in written_buffers(body) if buffer.scope == "shared"]
    are_ahead = {buffer.stages > 1 and buffer not in inner for buffer in shared}
    return isinstance(body[-1], Barrier) and are_ahead == {True}
