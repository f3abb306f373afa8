"""The pragmas that unroll loops, the limit on how far, and the register tiles that unrolling makes."""

from __future__ import annotations

from dataclasses import replace

from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Var
from kernelgen._core.ir.stmt import VECTOR_KINDS, Allocate, Body, For, If, Stmt
from kernelgen._core.ir.walk import (
    bound_variable,
    inner_statements,
    map_statements,
    mentions,
    statements,
    substitute_in,
    with_bound_variable,
)
from kernelgen._language.schedule.plan import refuse

# Compilers take minutes, or all memory, well before a kernel is ten times this long.
MAX_UNROLLED_STATEMENTS = 2**15
# Loops that are written out also pass through every later pass, statement by statement.
_MAX_EXPANDED_STATEMENTS = 2**12


def trip_count(loop: For) -> int | None:
    return (Poly.of(loop.stop) - loop.start).constant


def unrolled_size(body: Body) -> int:
    """How many statements there are once loops are unrolled. Past the limit, that is refused."""
    total = 0
    for stmt in body:
        size = unrolled_size(inner_statements(stmt)) or 1
        if isinstance(stmt, For) and stmt.kind in ("unrolled", "expanded"):
            size *= trip_count(stmt) or 1
            limit = MAX_UNROLLED_STATEMENTS if stmt.kind == "unrolled" else _MAX_EXPANDED_STATEMENTS
            if size > limit:
                rule = f"Unrolling {stmt.var.name} gives {size:,} statements, and the limit is {limit:,}."
                raise refuse(stmt.origin, rule, "Split the loop, and unroll the inner part.")
        total += size
    return total


def mark_for_unrolling(body: Body, most_statements: int, is_explicit: bool) -> Body:
    """From the inside out, each loop that holds no plain loop and stays within the budget."""
    budget = min(most_statements, _MAX_EXPANDED_STATEMENTS if is_explicit else MAX_UNROLLED_STATEMENTS)

    def mark(loop: Stmt) -> list[Stmt]:
        if not isinstance(loop, For) or (count := trip_count(loop)) is None:
            return [loop]
        if loop.kind == "serial":
            holds_loop = any(
                isinstance(s, For) and s.kind in ("serial", "parallel", "strided") for s in statements(loop.body)
            )
            if holds_loop or count * unrolled_size(loop.body) > budget:
                return [loop]
        return [
            replace(loop, kind="expanded" if is_explicit else "unrolled")
            if loop.kind in ("serial", "unrolled")
            else loop
        ]

    return map_statements(body, mark)


def mark_register_tiles(body: Body) -> Body:
    """A schedule asks for one by unrolling loops around a vectorized one, with no plain loop among them."""

    def mark(loop: Stmt) -> list[Stmt]:
        if not isinstance(loop, For) or loop.kind != "unrolled" or trip_count(loop) is None:
            return [loop]
        inner = {stmt.kind for stmt in statements(loop.body) if isinstance(stmt, For)} - {"unrolled"}
        return [replace(loop, is_tile=True) if inner and inner.issubset(VECTOR_KINDS) else loop]

    return map_statements(body, mark)


def expand_loops(body: Body) -> Body:
    def expand(loop: Stmt) -> Body:
        if not isinstance(loop, For) or loop.kind != "expanded":
            return (loop,)
        match loop.body:
            case (If(condition, inner, ()),) if condition.is_pure and not mentions(condition, {loop.var}):
                return (If(condition, expand(replace(loop, body=inner))),)
        declarations = tuple(stmt for stmt in loop.body if isinstance(stmt, Allocate))
        rest = tuple(stmt for stmt in loop.body if not isinstance(stmt, Allocate))
        copies = [_copy(rest, loop, iteration) for iteration in range(trip_count(loop) or 0)]
        return (*declarations, *(stmt for copy in copies for stmt in copy))

    if not any(isinstance(stmt, For) and stmt.kind == "expanded" for stmt in statements(body)):
        return body
    unrolled_size(body)
    return map_statements(body, expand)


def _copy(body: Body, loop: For, iteration: int) -> Body:
    """The copies share one scope, so each has its own variables."""
    fresh = {
        var: Var(var.name, var.dtype) for stmt in body if not isinstance(stmt, For) and (var := bound_variable(stmt))
    }
    renamed = tuple(with_bound_variable(stmt, lambda var: fresh.get(var, var)) for stmt in body)
    return substitute_in(renamed, {loop.var: make.op("add", loop.start, iteration), **fresh})
