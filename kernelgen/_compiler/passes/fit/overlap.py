"""Keeps the loads that fill a pipelined buffer in flight while a GPU computes on another of its stages.

Nothing reads what a fill stores before the next barrier, so the stores may wait until then. A plain copy of whole
vectors becomes asynchronous where the target has such copies. Any other fill loads into registers first.
"""

from __future__ import annotations

import math
from dataclasses import replace

from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Expr, Load, int_value, is_op
from kernelgen._core.ir.instructions import ASYNC_COPIES, Instruction, orders_copies
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Barrier, Body, Evaluate, For, If, Stmt, Store
from kernelgen._core.ir.walk import allocations, inner_statements, map_statements, statements, with_bodies
from kernelgen._core.target.capabilities import Capabilities

# For each thread and buffer. More would push the arithmetic's own values out of the registers.
_MAX_STAGED_ELEMENTS = 64


def settle_waits(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """Takes out the commits and waits, where no copy can be asynchronous."""
    return kernel if capabilities.has_async_copy and capabilities.has_barriers else _without_waits(kernel)


def overlap_fills(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    def overlap(body: Body) -> Body:
        result: list[Stmt] = []
        # The fills that the next piece of work hides, and the stores that wait for the barrier after it.
        fills: list[Stmt] = []
        delayed: list[Stmt] = []
        for stmt in (with_bodies(each, overlap) for each in body):
            if _fill(stmt):
                fills.append(stmt)
            elif isinstance(stmt, Allocate):
                result.append(stmt)
            elif _has_barrier(stmt) or _orders_copies(stmt):
                result, fills, delayed = [*result, *delayed, *fills, stmt], [], []
            else:
                copies = [fill for fill in fills if capabilities.has_async_copy and _copies_vectors(fill)]
                for early, late in (_staged(fill) for fill in fills if fill not in copies):
                    result, delayed = [*result, *early], [*delayed, *late]
                result, fills = [*result, *copies, stmt], []
        return (*result, *delayed, *fills)

    is_useful = capabilities.is_gpu and is_pipelined(kernel) and any(map(_has_barrier, kernel.body))
    return replace(kernel, body=overlap(kernel.body)) if is_useful else kernel


def copy_asynchronously(kernel: Kernel) -> Kernel:
    """For a kernel whose buffers are flat, and whose loops are vectorized."""

    def start(stmt: Stmt) -> Body:
        if not isinstance(stmt, Store) or stmt.buffer.stages == 1 or stmt.value.dtype.itemsize not in ASYNC_COPIES:
            return (stmt,)
        value = stmt.value
        if is_op(value, "select") and value.args[0].dtype.lanes == 1 and _is_global(value.args[1]):
            return (
                If(value.args[0], start(replace(stmt, value=value.args[1])), (replace(stmt, value=value.args[2]),)),
            )
        if not _is_global(value):
            return (stmt,)
        assert isinstance(value, Load)
        target = Address(stmt.buffer, [make.lane(stmt.indices[0], 0)], True)
        source = Address(value.buffer, [make.lane(value.args[0], 0)], False)
        return (Evaluate(Instruction.of(ASYNC_COPIES[value.dtype.itemsize], target, source), stmt.origin),)

    if not any(map(_orders_copies, statements(kernel.body))):
        return kernel
    body = map_statements(kernel.body, start)
    calls = [stmt.expr for stmt in statements(body) if isinstance(stmt, Evaluate)]
    is_used = any(isinstance(call, Instruction) and call.name in ASYNC_COPIES.values() for call in calls)
    return replace(kernel, body=body) if is_used else _without_waits(kernel)


def is_pipelined(kernel: Kernel) -> bool:
    return any(allocation.buffer.stages > 1 for allocation in allocations(kernel.body))


def _orders_copies(stmt: Stmt) -> bool:
    return isinstance(stmt, Evaluate) and orders_copies(stmt.expr)


def _without_waits(kernel: Kernel) -> Kernel:
    if not any(map(_orders_copies, statements(kernel.body))):
        return kernel
    return replace(kernel, body=map_statements(kernel.body, lambda stmt: () if _orders_copies(stmt) else (stmt,)))


def _has_barrier(stmt: Stmt) -> bool:
    return any(isinstance(each, Barrier) for each in statements((stmt,)))


def _is_global(value: Expr) -> bool:
    return isinstance(value, Load) and value.buffer.scope == "global"


def _fill(stmt: Stmt) -> tuple[list[For], Store] | None:
    """The loops and the store of a plain nest that fills a pipelined buffer."""
    loops = []
    while isinstance(stmt, For | If) and len(inner := inner_statements(stmt)) == 1:
        if isinstance(stmt, For):
            loops.append(stmt)
        elif not stmt.condition.is_pure:
            return None
        stmt = inner[0]
    is_plain = all(loop.start is make.ZERO and int_value(loop.stop) for loop in loops)
    return (loops, stmt) if is_plain and isinstance(stmt, Store) and stmt.buffer.stages > 1 else None


def _copies_vectors(stmt: Stmt) -> bool:
    loops, store = _fill(stmt) or ([], None)
    if not (store and loops and loops[-1].kind == "vectorized"):
        return False
    source = store.value.args[1] if is_op(store.value, "select") else store.value
    if not (isinstance(source, Load) and _is_global(source)):
        return False
    ends = (source, Load(store.buffer, store.indices))
    strides = [Poly.of(make.flatten(end.args, end.buffer.shape)).split(loops[-1].var)[0] for end in ends]
    size = (int_value(loops[-1].stop) or 0) * source.dtype.itemsize
    return all(stride.constant == 1 for stride in strides) and size % min(ASYNC_COPIES) == 0


def _staged(stmt: Stmt) -> tuple[Body, Body]:
    """What loads registers, and what stores them."""
    loops, store = _fill(stmt) or ([], None)
    if store is None or math.prod(int_value(loop.stop) or 0 for loop in loops) > _MAX_STAGED_ELEMENTS:
        return (stmt,), ()
    registers = Buffer(f"{store.buffer.name}.next", store.buffer.dtype, tuple(loop.stop for loop in loops), "local")
    indices = tuple(loop.var for loop in loops)

    def around(innermost: Store) -> Body:
        def change(each: Stmt) -> Body:
            if isinstance(each, For) and each.kind == "serial":
                return (replace(each, kind="unrolled"),)
            return (innermost if isinstance(each, Store) else each,)

        return map_statements((stmt,), change)

    load = around(Store(registers, indices, store.value, store.origin))
    return (Allocate(registers, store.origin), *load), around(replace(store, value=Load(registers, indices)))
