"""Settles the kinds of loops. A `vectorize` or an `unroll` that cannot be honoured gives a plain loop, and says why."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kernelgen._compiler.lower.unroll import trip_count, unrolled_size
from kernelgen._compiler.passes.fit.storage import choose_spills, size_in_bytes
from kernelgen._core.ir.expr import Buffer, Fault, Load, is_op
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Atomic, Body, Evaluate, For, Let, Stmt, Store, While
from kernelgen._core.ir.walk import (
    allocations,
    expressions,
    inner_statements,
    loads,
    map_statements,
    mentions,
    own_expressions,
    postorder,
    statements,
    synchronizes,
)
from kernelgen._core.target.capabilities import Capabilities

# Each lane gets its own copy of a local buffer that is declared inside a vector loop.
_MAX_WIDENED_BYTES = 1024
# gcc and clang leave a longer loop alone.
_MAX_PEELED = 32
# A body with this many stores is as long as an unrolled loop.
_MANY_STORES = 8
# llvmpipe makes a loop over its lanes of each access to memory, and takes quadratic time to compile them.
_MAX_PEELED_ACCESSES = 16


def settle_hints(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    spilled = choose_spills(kernel, capabilities)

    def settle(stmt: Stmt) -> Body:
        if isinstance(stmt, For) and (obstacle := _obstacle(stmt, spilled)):
            stmt.origin.warn(f"{stmt.var.name} stays a plain loop, because {obstacle}.")
            return (replace(stmt, kind="serial"),)
        # A CPU driver makes each copy of a barrier another loop over the threads, and takes minutes for many.
        if isinstance(stmt, For) and stmt.kind == "unrolled" and not capabilities.is_gpu and synchronizes(stmt.body):
            return (replace(stmt, kind="serial"),)
        return (stmt,)

    body = map_statements(kernel.body, settle)
    unrolled_size(body)
    return replace(kernel, body=body, streams_stores=kernel.streams_stores and not capabilities.is_gpu)


def keep_rolled(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """A CPU's compiler would unroll a short loop around many vectors, then spill them, and take its time."""

    def mark(stmt: Stmt) -> Body:
        if isinstance(stmt, For) and stmt.kind == "unrolled" and not stmt.is_tile and _checks_lanes(stmt.body):
            return (replace(stmt, kind="rolled"),)
        if not isinstance(stmt, For) or stmt.kind != "serial" or not 0 < (trip_count(stmt) or 0) <= _MAX_PEELED:
            return (stmt,)
        inside = list(statements(stmt.body))
        stores = [each for each in inside if isinstance(each, Store)]
        is_long = len(stores) >= _MANY_STORES or any(isinstance(s, For) and s.kind == "unrolled" for s in inside)
        # Unrolling is what lets a small array that the loop indexes live in registers.
        is_index = any(
            access.buffer.scope == "local" and size_in_bytes(access.buffer) <= _MAX_WIDENED_BYTES
            for access in (*(Load(each.buffer, each.indices) for each in stores), *loads(*expressions(stmt.body)))
            if mentions(access, {stmt.var})
        )
        has_vectors = any(each.value.dtype.lanes > 1 for each in stores)
        return (replace(stmt, kind="rolled") if is_long and has_vectors and not is_index else stmt,)

    if not capabilities.unrolls_cheaply:
        return replace(kernel, body=map_statements(kernel.body, _roll_many_accesses))
    return kernel if capabilities.is_gpu else replace(kernel, body=map_statements(kernel.body, mark))


def _checks_lanes(body: Body) -> bool:
    """Whether each lane of a vector branches on a check of its own. gcc takes many seconds over a long row of those."""
    packs = [node for node in postorder(expressions(body)) if is_op(node, "pack")]
    return any(isinstance(node, Fault) for node in postorder(packs))


def _roll_many_accesses(stmt: Stmt) -> Body:
    if not isinstance(stmt, For) or stmt.kind != "serial" or _copies(stmt) <= 1:
        return (stmt,)
    return (replace(stmt, kind="rolled") if _accesses(stmt) > _MAX_PEELED_ACCESSES else stmt,)


def _copies(stmt: Stmt) -> int:
    """Of its body, once a compiler has unrolled what it may."""
    count = (trip_count(stmt) or 1) if isinstance(stmt, For) and stmt.kind != "rolled" else 1
    return count if count <= _MAX_PEELED else 1


def _accesses(stmt: Stmt) -> int:
    own = [access.buffer for access in loads(*own_expressions(stmt))]
    own += [stmt.buffer] if isinstance(stmt, Store | Atomic) else []
    return sum(buffer.scope != "local" for buffer in own) + _copies(stmt) * sum(map(_accesses, inner_statements(stmt)))


def _obstacle(loop: For, spilled: Collection[Buffer]) -> str | None:
    if loop.kind == "unrolled" and trip_count(loop) is None:
        return "its extent is not known until the call; split it, and unroll the inner loop"
    if loop.kind != "vectorized":
        return None
    if synchronizes(loop.body):
        return "threads wait for each other inside it"
    if any(isinstance(stmt, While | Let | Atomic | Evaluate) for stmt in statements(loop.body)):
        return "it holds a while loop, a let, an atomic operation or a call"
    for allocation in allocations(loop.body):
        buffer = allocation.buffer
        if buffer.scope != "local" or buffer in spilled or size_in_bytes(buffer) > _MAX_WIDENED_BYTES:
            return f"{buffer.name} is computed inside it, and is shared or too large for each lane to have a copy"
    return None
