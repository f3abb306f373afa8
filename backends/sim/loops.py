"""What can be told about a loop by looking at it: whether its iterations may run at once, and how."""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from kernelgen._core.ir.expr import Buffer, Expr, Load, Op, int_value, is_op
from kernelgen._core.ir.instructions import orders_copies
from kernelgen._core.ir.operations import MEANINGS
from kernelgen._core.ir.stmt import PARALLEL_KINDS, VECTOR_KINDS, Atomic, For, If, Let, Stmt, Store, While
from kernelgen._core.ir.walk import (
    allocations,
    bound_variable,
    expressions,
    loads,
    mentions,
    own_expressions,
    statements,
    synchronizes,
    written_buffers,
)

_COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "bit_and", "bit_or", "bit_xor")


def is_declared_independent(loop: For) -> bool:
    return loop.kind in VECTOR_KINDS + PARALLEL_KINDS


def accumulation(store: Store) -> tuple[np.ufunc, Expr, Expr] | None:
    """For `X[i] = X[i] + term` and its kin: the operation, `X[i]` and the term."""
    old, value = Load(store.buffer, store.indices), store.value
    if not (isinstance(value, Op) and value.name in _COMMUTATIVE and old in value.args):
        return None
    function, term = MEANINGS[value.name], value.args[1] if value.args[0] is old else value.args[0]
    assert isinstance(function, np.ufunc)
    return function, old, term


def is_stream(loop: For) -> bool:
    """Whether this is a serial nest around one store, which reads what it writes at most to accumulate.

    NumPy makes the stores of such a nest in order, so it needs no other proof.
    """
    stmt: Stmt = loop
    read: list[Expr] = []
    while isinstance(stmt, For | If) and stmt.body:
        *lets, last = stmt.body
        is_plain = not (is_declared_independent(stmt) if isinstance(stmt, For) else stmt.otherwise)
        if not (is_plain and all(isinstance(let, Let) for let in lets)):
            return False
        read += [*own_expressions(stmt), *expressions(tuple(lets))]
        stmt = last
    if not isinstance(stmt, Store) or synchronizes(loop.body):
        return False
    parts = accumulation(stmt)
    read += [*stmt.indices, parts[2] if parts else stmt.value]
    return all(load.buffer is not stmt.buffer for load in loads(*read))


def meeting_places(loop: For, shared: Container[Buffer]) -> frozenset[Buffer] | None:
    """The buffers in which iterations that run at once could meet, or None if they must go in turn."""
    inside = list(statements(loop.body))
    private = {allocation.buffer for allocation in allocations(loop.body) if allocation.buffer not in shared}
    outside = set(written_buffers(loop.body)) - private
    waits = synchronizes(loop.body) or any(map(orders_copies, expressions(loop.body)))
    if waits or not (is_declared_independent(loop) or _is_worth_a_guess(loop, outside)):
        return None
    accesses = [(load.buffer, load.args) for load in loads(*expressions(loop.body))]
    accesses += [(stmt.buffer, stmt.indices) for stmt in inside if isinstance(stmt, Store | Atomic)]
    changing: set[Expr] = {loop.var, *filter(None, map(bound_variable, inside))}

    def is_kept_apart(buffer: Buffer) -> bool:
        dimensions = zip(*(indices for accessed, indices in accesses if accessed is buffer), strict=True)
        return any(len(set(indices)) == 1 and _never_repeats(indices[0], loop, changing) for indices in dimensions)

    return frozenset(buffer for buffer in outside if not is_kept_apart(buffer))


def _is_worth_a_guess(loop: For, outside: Container[Buffer]) -> bool:
    varying = {loop.var}
    for stmt in statements(loop.body):
        # A wrong guess could keep a while loop going, and no check sees the order of atomics.
        if isinstance(stmt, While | Atomic):
            return False
        if isinstance(stmt, For | Let) and any(mentions(expr, varying) for expr in own_expressions(stmt)):
            varying.add(stmt.var)
        if isinstance(stmt, Store) and stmt.buffer in outside and not any(mentions(i, varying) for i in stmt.indices):
            return False
    return True


def _never_repeats(index: Expr, loop: For, changing: Container[Expr]) -> bool:
    """Whether an index is a multiple of the loop's variable, plus what is fixed all through the loop."""
    while index.dtype.is_index and index.is_pure and is_op(index, "add", "sub", "mul"):
        moving, fixed = sorted(index.args, key=lambda arg: not mentions(arg, changing))
        if mentions(fixed, changing) or (is_op(index, "mul") and not int_value(fixed)):
            return False
        index = moving
    return index is loop.var
