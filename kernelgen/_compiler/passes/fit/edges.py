"""Keeps the code for the way out of a CPU's register tile short, since compiling it costs more than running it.

An array stays in registers only while every loop that indexes it is unrolled. So an edge, or a store that
transposes, copies the tile to memory and loops over the copy.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kernelgen._compiler.lower.unroll import trip_count
from kernelgen._compiler.passes.fit.storage import size_in_bytes
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, int_value
from kernelgen._core.ir.stmt import Allocate, Body, For, Stmt, Store
from kernelgen._core.ir.walk import (
    allocations,
    expressions,
    inner_statements,
    loads,
    map_statements,
    mentions,
    relocate,
    statements,
    written_buffers,
)

# A larger array cannot live in registers.
LARGE_BYTES = 2048


def tile_elements(body: Body) -> int:
    """How many elements the largest register tile stores; 0 if there is none."""

    def stored(stmt: Stmt) -> int:
        count = (trip_count(stmt) or 1) if isinstance(stmt, For) else 1
        return isinstance(stmt, Store) + count * sum(map(stored, inner_statements(stmt)))

    return max((stored(stmt) for stmt in statements(body) if isinstance(stmt, For) and stmt.is_tile), default=0)


def rolled(body: Body) -> Body:
    """The same stores, by plain loops. Unchanged unless it is one tile that can be read from memory."""
    loop = body[0] if len(body) == 1 else None
    if not isinstance(loop, For) or not loop.is_tile:
        return body

    def roll(stmt: Stmt) -> list[Stmt]:
        return [
            replace(stmt, kind="rolled", is_tile=False) if isinstance(stmt, For) and stmt.kind == "unrolled" else stmt
        ]

    moved = from_memory(loop)
    return body if moved is None else (*moved[:-1], *map_statements(moved[-1:], roll))


def from_memory(loop: For) -> Body | None:
    """Copies of the arrays in registers that a loop reads, then the loop, reading those. None if it writes to one."""
    body = (loop,)
    if allocations(body) or any(map(_is_small, written_buffers(body))):
        return None
    tiles = dict.fromkeys(load.buffer for load in loads(*expressions(body)) if load.args and _is_small(load.buffer))
    copies = {tile: replace(tile, name=f"{tile.name}.stored") for tile in tiles}
    fills = [stmt for tile, copy in copies.items() for stmt in _fill(copy, tile, loop)]
    return (*fills, *relocate(body, copies, lambda _, indices: indices))


def lanes_in_memory(loop: For, vectors: Mapping[Buffer, Expr]) -> Body:
    """A loop over lanes, which works on a copy of the one vector that it touches of each array in registers."""
    copies = {array: replace(array, name=f"{array.name}.lanes", shape=(loop.stop,)) for array in vectors}
    whole = make.ramp(make.ZERO, make.ONE, trip_count(loop) or 0)
    before, after = list[Stmt](), list[Stmt]()
    for array, copy in copies.items():
        before += [Allocate(copy, loop.origin), Store(copy, (whole,), Load(array, [vectors[array]]), loop.origin)]
        if array in written_buffers(loop.body):
            after.append(Store(array, (vectors[array],), Load(copy, [whole]), loop.origin))
    return (*before, *relocate((loop,), copies, lambda *_: [loop.var]), *after)


def in_memory(body: Body) -> set[Buffer]:
    """The local arrays that no compiler can keep in registers."""
    found = {allocation.buffer for allocation in allocations(body) if not _is_small(allocation.buffer)}
    for loop in statements(body):
        if isinstance(loop, For) and loop.kind == "rolled":
            found |= {load.buffer for load in loads(*expressions(loop.body)) if mentions(load, {loop.var})}
    return found


def _is_small(buffer: Buffer) -> bool:
    return buffer.scope == "local" and size_in_bytes(buffer) <= LARGE_BYTES


def _fill(copy: Buffer, tile: Buffer, loop: For) -> Body:
    size, rows = int_value(tile.shape[0]) or 0, trip_count(loop) or 1
    rows = rows if size % rows == 0 else 1
    row, column = Var("row", INDEX), Var("column", INDEX)
    index = make.flatten([row, column], [make.index(rows), make.index(size // rows)])
    store = Store(copy, (index,), Load(tile, [index]), loop.origin)
    vector = For(column, make.ZERO, make.index(size // rows), (store,), "vectorized", loop.origin)
    fill = For(row, make.ZERO, make.index(rows), (vector,), "unrolled", loop.origin, is_tile=True)
    return Allocate(copy, loop.origin), fill
