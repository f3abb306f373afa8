"""Runs the passes of a loop in the lanes of vectors, although each has a `while` loop of its own length.

The lanes go round together until the last has finished, and one that has finished keeps its values.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelgen._compiler.lower.plain_kernels import harmless
from kernelgen._core.arith.simplify import guarded
from kernelgen._core.dtype import BOOL, INDEX, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Extern, Fault, Load, Var, int_value
from kernelgen._core.ir.stmt import Allocate, Body, For, If, Let, Stmt, Store, While
from kernelgen._core.ir.walk import (
    allocations,
    expressions,
    loads,
    map_expressions,
    map_statements,
    postorder,
    rewrite,
    statements,
    substitute,
    substitute_in,
    written_buffers,
)
from kernelgen._core.origin import Origin

# Asking whether any lane goes on costs about as much as a short pass.
_PASSES_BETWEEN_TESTS = 4


def in_masked_lanes(loop: For) -> Body | None:
    """For a vectorized loop. None unless its `while` changes only scalars, and reads no array at a changing index."""
    guard, body, width = make.TRUE, loop.body, int_value(loop.stop)
    if len(body) == 1 and isinstance(first := body[0], If) and not first.otherwise and first.condition.is_pure:
        guard, body = first.condition, first.body
    body = tuple(each for stmt in _without_lets(body, loop.origin) for each in _with_stores_after(stmt))
    found = [(position, stmt) for position, stmt in enumerate(body) if isinstance(stmt, While)]
    if width is None or len(found) != 1 or any(a.buffer.shape for a in allocations(body)):
        return None
    [(position, inner)] = found
    if not _is_plain(inner):
        return None
    return _MaskedWhile(loop, width, guard, body).around(body[:position], inner, body[position + 1 :])


def _without_lets(body: Body, origin: Origin) -> Body:
    cells = {s.var: Buffer(s.var.name, s.var.dtype, (), "local") for s in statements(body) if isinstance(s, Let)}

    def stored(stmt: Stmt) -> Body:
        if not isinstance(stmt, Let):
            return (stmt,)
        return Allocate(cells[stmt.var], origin), Store(cells[stmt.var], (), stmt.value, origin)

    return substitute_in(map_statements(body, stored), {var: Load(cell, ()) for var, cell in cells.items()})


def _with_stores_after(loop: Stmt) -> Body:
    """A `while` that stores to one element of an array, as it may before a `break`, leaves that until it has ended."""
    if not isinstance(loop, While):
        return (loop,)
    places = {s.buffer: s.indices for s in statements(loop.body) if isinstance(s, Store) and s.indices}
    stores = [stmt for stmt in statements(loop.body) if isinstance(stmt, Store) and stmt.indices]
    is_fixed = all(s.indices == places[s.buffer] and all(index.is_pure for index in s.indices) for s in stores)
    if not is_fixed or any(read.buffer in places for read in loads(*expressions((loop,)))):
        return (loop,)
    origin = loop.origin
    values = {array: Buffer(f"{array.name}.value", array.dtype, (), "local") for array in places}
    flags = {array: Buffer(f"{array.name}.is_set", BOOL, (), "local") for array in places}

    def kept(stmt: Stmt) -> Body:
        if not isinstance(stmt, Store) or stmt.buffer not in places:
            return (stmt,)
        return Store(values[stmt.buffer], (), stmt.value, origin), Store(flags[stmt.buffer], (), make.TRUE, origin)

    return (
        *(Allocate(cell, origin) for cell in (*values.values(), *flags.values())),
        *(Store(flag, (), make.FALSE, origin) for flag in flags.values()),
        replace(loop, body=map_statements(loop.body, kept)),
        *(If(Load(flags[a], ()), (Store(a, at, Load(values[a], ()), origin),)) for a, at in places.items()),
    )


def _is_plain(loop: While) -> bool:
    nodes = list(postorder(expressions((loop,))))
    reads = [node for node in nodes if isinstance(node, Load)]
    return (
        all(isinstance(stmt, Allocate | Store | If) for stmt in statements(loop.body))
        and all(buffer.scope == "local" and not buffer.shape for buffer in written_buffers(loop.body))
        and all(index.is_pure for read in reads for index in read.args)
        and not any(isinstance(node, Extern | Fault) or node.dtype.lanes > 1 for node in nodes)
    )


class _MaskedWhile:
    def __init__(self, loop: For, width: int, guard: Expr, body: Body) -> None:
        self._loop, self._width, self._guard, self._origin = loop, width, guard, loop.origin
        values = [node.dtype for node in postorder(expressions(body)) if node.dtype.is_float]
        # A truth is kept in as many bits as a comparison gives it.
        self._truth = DType("int", max([32, *(dtype.part.bits for dtype in values)]))
        self._arrays = {a.buffer: self._array(a.buffer.name, a.buffer.dtype) for a in allocations(body)}

    def around(self, before: Body, inner: While, after: Body) -> Body:
        origin, width = self._origin, self._width
        outside = [each for each in loads(*expressions((inner,))) if each.buffer not in self._arrays]
        kept: dict[Expr, Load] = {load: self._scalar(load.buffer.name, load.dtype) for load in outside}
        start = [Store(scalar.buffer, (), harmless(load), origin) for load, scalar in kept.items()]
        condition, body = substitute(inner.condition, kept), substitute_in(inner.body, kept)
        active = self._scalar("is_active", BOOL)
        start.append(Store(active.buffer, (), condition, origin))
        step = [*self._masked(body, active), Store(active.buffer, (), make.op("and", active, condition), origin)]
        zeros = [Store(scalar, (), make.constant(0, scalar.dtype), origin) for scalar in self._arrays]
        truths: list[Expr] = [Load(self._arrays[active.buffer], [make.index(lane)]) for lane in range(width)]
        is_any_active = make.op("ne", functools.reduce(functools.partial(make.op, "bit_or"), truths), 0)
        rounds = make.index(_PASSES_BETWEEN_TESTS)
        passes = For(Var("round", INDEX), make.ZERO, rounds, (self._in_lanes(step),), "serial", origin)
        return (
            *(Allocate(array, origin) for array in self._arrays.values()),
            self._in_lanes(zeros),
            *(
                self._in_lanes(guarded(self._guard, (stmt,)))
                for stmt in (*before, *start)
                if not isinstance(stmt, Allocate)
            ),
            While(is_any_active, (passes,), origin),
            *(self._in_lanes(guarded(self._guard, (stmt,))) for stmt in after if not isinstance(stmt, Allocate)),
        )

    def _array(self, name: str, dtype: DType) -> Buffer:
        return Buffer(name, self._truth if dtype.is_bool else dtype, (make.index(self._width),), "local")

    def _scalar(self, name: str, dtype: DType) -> Load:
        scalar = Buffer(name, dtype, (), "local")
        self._arrays[scalar] = self._array(name, dtype)
        return Load(scalar, ())

    def _masked(self, body: Body, mask: Expr) -> Iterator[Store]:
        """What a body declares needs no mask in it, since nothing reads that where the body is not run."""
        own = {stmt.buffer for stmt in body if isinstance(stmt, Allocate)}
        for stmt in body:
            if isinstance(stmt, Store):
                old = Load(stmt.buffer, ())
                yield stmt if stmt.buffer in own else replace(stmt, value=make.select(mask, stmt.value, old))
            elif isinstance(stmt, If):
                holds = self._scalar("holds", BOOL)
                yield Store(holds.buffer, (), stmt.condition, self._origin)
                yield from self._masked(stmt.body, make.op("and", mask, holds))
                yield from self._masked(stmt.otherwise, make.op("and", mask, make.op("not", holds)))

    def _in_lanes(self, body: Sequence[Stmt]) -> For:
        """With each scalar replaced by a lane's element of its array."""
        at = (self._loop.var,)

        def read(node: Expr) -> Expr:
            if not isinstance(node, Load) or node.buffer not in self._arrays:
                return node
            element = Load(self._arrays[node.buffer], at)
            return make.op("ne", element, 0) if node.dtype.is_bool else element

        def moved(stmt: Stmt) -> Body:
            if isinstance(stmt, Store) and (array := self._arrays.get(stmt.buffer)):
                return (Store(array, at, make.cast(stmt.value, array.dtype), stmt.origin),)
            return () if isinstance(stmt, Allocate) else (stmt,)

        inside = map_statements(map_expressions(tuple(body), lambda expr: rewrite(expr, read)), moved)
        return replace(self._loop, body=inside)
