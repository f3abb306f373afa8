"""Keeps in a register the element that one pass of a loop stores and the next one reads.

A recurrence runs at the speed of its chain of operations, of which a trip through memory would be the longest link.
"""

from __future__ import annotations

from dataclasses import replace

from kernelgen._compiler.lower.plain_kernels import harmless
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.scoped import inner_facts, with_scoped_bodies
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Body, For, Stmt, Store
from kernelgen._core.ir.walk import (
    bound_variable,
    expressions,
    loads,
    mentions,
    statements,
    substitute,
    substitute_in,
    synchronizes,
    written_buffers,
)


def forward_stores(kernel: Kernel, facts: Facts, simplify: Simplifier) -> Kernel:
    def changed(body: Body, known: Facts) -> Body:
        result: list[Stmt] = []
        for stmt in (with_scoped_bodies(each, inner_facts(each, known), changed) for each in body):
            for position in reversed(range(len(stmt.body))) if isinstance(stmt, For) and stmt.kind == "serial" else ():
                assert isinstance(stmt, For)
                if forwarded := _forwarded(stmt, position, known, simplify):
                    *before, stmt = forwarded
                    result += before
            result.append(stmt)
        return tuple(result)

    return kernel if kernel.is_imperative else replace(kernel, body=changed(kernel.body, facts))


def _forwarded(loop: For, position: int, facts: Facts, simplify: Simplifier) -> Body:
    """The loop with one of its stores forwarded, after what that needs. Nothing if no pass reads what it stores."""
    store = loop.body[position]
    if not isinstance(store, Store) or store.buffer.scope != "global" or store.value.dtype.lanes > 1:
        return ()
    buffer, index, origin = store.buffer, store.indices[0], store.origin
    if not index.is_pure or not loop.start.is_pure or not mentions(index, {loop.var}):
        return ()
    earlier = Poly.of(substitute(index, {loop.var: make.op("sub", loop.var, 1)}))
    reads = [r for r in loads(*expressions(loop.body)) if r.buffer is buffer and r.dtype.lanes == 1]
    if not (reads := [read for read in reads if Poly.of(read.args[0]) == earlier]):
        return ()
    # No other store may come between, and no variable of the pass may decide the place.
    others = [stmt for stmt in loop.body[:position] if buffer in written_buffers((stmt,))]
    is_apart = all(isinstance(s, Store) and (Poly.of(s.indices[0]) - earlier).constant for s in (*others, store))
    own = set(filter(None, map(bound_variable, statements(loop.body))))
    if not is_apart or buffer in written_buffers(loop.body[position + 1 :]) or mentions(index, own):
        return ()
    if synchronizes(loop.body):
        return ()
    last, now = (Buffer(f"{buffer.name}.{role}", buffer.dtype, (), "local") for role in ("last", "now"))
    first = harmless(Load(buffer, [substitute(earlier.expr(), {loop.var: loop.start})]))
    stores = Store(now, (), store.value, origin), replace(store, value=Load(now, ()))
    body = (*loop.body[:position], Allocate(now, origin), *stores, *loop.body[position + 1 :])
    values: dict[Expr, Expr] = {read: Load(last, ()) for read in reads}
    body = substitute_in(body, values)
    passes = replace(loop, body=(*body, Store(last, (), Load(now, ()), origin)))
    return Allocate(last, origin), Store(last, (), simplify(first, facts), origin), passes
