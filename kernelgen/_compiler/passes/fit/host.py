"""Runs a kernel on a host's cores, where there are loops but no blocks or threads.

Blocks become one parallel loop. The code between two barriers becomes a loop over the threads, and
what a thread keeps across a barrier gets one more dimension.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._compiler.passes.fit.launch import linear_index
from kernelgen._compiler.passes.fit.tensor_cores import use_tensor_cores
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.program import GRID_TAGS, Kernel, LaunchAxis
from kernelgen._core.ir.stmt import Allocate, Barrier, Body, For, Stmt, Store, is_parallel
from kernelgen._core.ir.walk import (
    allocations,
    bound_variable,
    map_statements,
    relocate,
    substitute,
    substitute_in,
    synchronizes,
    with_bodies,
    with_bound_variable,
    with_expressions,
)
from kernelgen._core.target.capabilities import Capabilities


def without_barriers(kernel: Kernel, facts: Facts, capabilities: Capabilities) -> Kernel:
    """For a driver that has blocks, but cannot be given barriers."""
    if capabilities.has_barriers or not synchronizes(kernel.body):
        return kernel
    return _without_threads(use_tensor_cores(kernel, facts, capabilities))  # while it can still say why there are none


def _without_threads(kernel: Kernel) -> Kernel:
    """Each block has one thread, which never waits."""
    body = kernel.body
    if threads := [axis for axis in kernel.thread_axes if axis.extent is not make.ONE]:
        body = _thread_loops(body, threads)
    body = map_statements(body, lambda stmt: [] if isinstance(stmt, Barrier) else [stmt])
    body = substitute_in(body, {axis.var: make.ZERO for axis in kernel.axes if axis.extent is make.ONE})
    return replace(kernel, axes=tuple(axis for axis in kernel.axes if axis.tag in GRID_TAGS), body=body)


def without_blocks(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    if capabilities.has_blocks:
        return kernel
    body = _without_threads(kernel).body
    if blocks := [axis for axis in reversed(kernel.axes) if axis.tag in GRID_TAGS and axis.extent is not make.ONE]:
        block, extents = blocks[0].var if len(blocks) == 1 else Var("block", INDEX), [axis.extent for axis in blocks]
        body = substitute_in(
            body, dict(zip((axis.var for axis in blocks), make.unflatten(block, extents), strict=True))
        )
        body = (For(block, make.ZERO, make.product(extents), body, "parallel", blocks[0].origin),)
    # All memory is alike here, so any buffer that is too large for the stack may leave it.
    moved = {
        a.buffer: Buffer(a.buffer.name, a.buffer.dtype, a.buffer.shape, "local", may_spill=True)
        for a in allocations(body)
    }
    return replace(kernel, axes=(), body=_one_level_of_parallelism(relocate(body, moved, lambda _, indices: indices)))


def _thread_loops(body: Body, threads: Sequence[LaunchAxis]) -> Body:
    thread, count = linear_index(threads)

    def as_loop(stmts: Body) -> Body:
        for axis in threads if stmts else ():
            stmts = (For(axis.var, make.ZERO, axis.extent, stmts, "serial", axis.origin),)
        return stmts

    def split(stmts: Body) -> Body:
        stmts = _store_variables(stmts, threads[0])
        declared = [stmt for stmt in stmts if isinstance(stmt, Allocate)]
        copies = {
            a.buffer: replace(a.buffer, shape=(count, *a.buffer.shape), may_spill=True)
            for a in declared
            if a.buffer.scope == "local"
        }
        stmts = relocate(stmts, copies, lambda _, indices: [thread, *indices])
        result: list[Stmt] = [stmt for stmt in stmts if isinstance(stmt, Allocate)]
        rest = [stmt for stmt in stmts if not isinstance(stmt, Allocate)]
        for waits, group in itertools.groupby(rest, lambda stmt: synchronizes((stmt,))):
            run = tuple(group)
            result += [with_bodies(uniform(stmt), split) for stmt in run] if waits else as_loop(run)
        return tuple(result)

    def uniform(stmt: Stmt) -> Stmt:
        """All threads agree on the control around a barrier, so the first one speaks for them."""
        stmt = with_expressions(stmt, lambda expr: substitute(expr, {axis.var: make.ZERO for axis in threads}))
        return replace(stmt, kind="serial") if isinstance(stmt, For) and stmt.kind == "vectorized" else stmt

    cooperates = synchronizes(body) or any(a.buffer.scope == "shared" for a in allocations(body))
    return split(body) if cooperates else as_loop(body)


def _store_variables(body: Body, axis: LaunchAxis) -> Body:
    """Keeps in local buffers the variables that a body declares, since they may outlive a thread loop."""
    result: list[Stmt] = []
    kept: dict[Var, Expr] = {}
    for stmt in body:
        (stmt,) = substitute_in((stmt,), kept) if kept else (stmt,)
        var = None if isinstance(stmt, For) else bound_variable(stmt)
        if var is None:
            result.append(stmt)
            continue
        buffer, value = Buffer(var.name, var.dtype, (), "local"), Var(var.name, var.dtype)
        result += [Allocate(buffer, axis.origin), with_bound_variable(stmt, {var: value}.__getitem__)]
        result.append(Store(buffer, (), value, axis.origin))
        kept[var] = Load(buffer, ())
    return tuple(result)


def _one_level_of_parallelism(body: Body) -> Body:
    """Parallel loops directly inside one another become one; any other inner one runs in order."""

    def in_order(stmt: Stmt) -> list[Stmt]:
        return [replace(stmt, kind="serial") if isinstance(stmt, For) and is_parallel(stmt) else stmt]

    result: list[Stmt] = []
    for stmt in body:
        if not isinstance(stmt, For) or not is_parallel(stmt):
            result.append(with_bodies(stmt, _one_level_of_parallelism))
            continue
        while len(stmt.body) == 1 and isinstance(inner := stmt.body[0], For) and is_parallel(inner):
            if not (stmt.start is inner.start is make.ZERO and is_invariant(inner.stop)):
                break
            var, extents = Var(f"{stmt.var.name}.{inner.var.name}", INDEX), [stmt.stop, make.op("max", inner.stop, 0)]
            values = dict(zip((stmt.var, inner.var), make.unflatten(var, extents), strict=True))
            stmt = replace(stmt, var=var, stop=make.product(extents), body=substitute_in(inner.body, values))
        result.append(replace(stmt, body=map_statements(stmt.body, in_order)))
    return tuple(result)
