"""What a function of a host's kernel is passed, and which of its arrays stay off the stack.

A parallel loop is a function of its own, so that any thread can be handed a piece of it. A thread's
stack may be of any size, so large arrays lie in memory that the thread borrows.
"""

from __future__ import annotations

from collections.abc import Collection

from kernelgen._core.ir.expr import Buffer, Var, int_value
from kernelgen._core.ir.stmt import Allocate, Body, is_parallel
from kernelgen._core.ir.walk import (
    allocations,
    bound_variable,
    expressions,
    inner_statements,
    statements,
    used_buffers,
    variables,
)

# An array that is larger than the first cannot live in registers. The second is for all those of one function.
_MOST_ARRAY_BYTES, _MOST_STACK_BYTES = 2048, 8192
_ALIGNMENT = 64


def free_in(body: Body) -> list[Var | Buffer]:
    """What the code uses, and does not declare."""
    declared = {*(allocation.buffer for allocation in allocations(body)), *map(bound_variable, statements(body))}
    used: list[Var | Buffer] = [*used_buffers(body), *variables(*expressions(body))]
    return [item for item in dict.fromkeys(used) if item not in declared]


def borrowed_arrays(body: Body) -> tuple[dict[Buffer, int], int]:
    """The offset of each, and the bytes of all. Those of parallel loops inside are not among them."""
    offsets, on_stack, borrowed = {}, 0, 0
    for buffer in sorted(_own_arrays(body), key=_bytes):
        on_stack += _bytes(buffer)
        if _bytes(buffer) > _MOST_ARRAY_BYTES or on_stack > _MOST_STACK_BYTES:
            offsets[buffer] = borrowed
            borrowed += -(-_bytes(buffer) // _ALIGNMENT) * _ALIGNMENT
    return offsets, borrowed


def _own_arrays(body: Body) -> Collection[Buffer]:
    arrays = dict.fromkeys(stmt.buffer for stmt in body if isinstance(stmt, Allocate) and stmt.buffer.shape)
    for stmt in body:
        arrays |= dict.fromkeys(() if is_parallel(stmt) else _own_arrays(inner_statements(stmt)))
    return arrays


def _bytes(buffer: Buffer) -> int:
    return max(1, int_value(buffer.shape[0]) or 0) * buffer.dtype.itemsize
