"""Adds the last terms of a sum as one vector, where its length changes from pass to pass.

Lanes past the end read the elements that follow, if the array has them, and keep their old sums. Short sums, such as
those of a triangular solve, would otherwise spend most of their time on single lanes.
"""

from __future__ import annotations

from kernelgen._compiler.passes.optimize import interior
from kernelgen._compiler.passes.optimize.vector_values import VectorValues
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import Simplifier, at_least_zero, iterations_where
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Extern, Fault, Load, Op, Var
from kernelgen._core.ir.stmt import If, Stmt, Store
from kernelgen._core.ir.walk import loads, postorder, variables


def masked_tail(
    stmt: Stmt, lanes: interior.Range, values: VectorValues, facts: Facts, simplify: Simplifier
) -> tuple[Expr, Store] | None:
    """The condition under which all lanes may read, and the store for that case."""
    if not (isinstance(stmt, If) and not stmt.otherwise and len(stmt.body) == 1 and _has_moving_end(stmt, lanes[0])):
        return None
    if not isinstance(store := stmt.body[0], Store) or store.buffer.scope != "local" or not store.indices:
        return None
    old, reads = Load(store.buffer, store.indices), [read for read in loads(store.value) if read.args]
    may_fail = any(isinstance(node, Fault | Extern) for node in postorder([store.value]))
    address = values.address(store.buffer, store.indices[0])
    if address is None or may_fail or old not in reads or not all(read.args[0].is_pure for read in reads):
        return None
    ends = [end for read in reads for end in (Poly.of(read.args[0]), Poly.of(read.buffer.shape[0]) - read.args[0] - 1)]
    margins = [interior.everywhere(interior.Test(end, ()), [lanes], facts, simplify) for end in ends]
    if None in margins:
        return None
    condition = simplify(make.all_of(map(at_least_zero, interior.strongest(list(filter(None, margins)), facts))), facts)
    mask, new, kept = map(values.vector, (stmt.condition, store.value, old))
    return condition, Store(store.buffer, (address,), Op("select", new.dtype, mask, new, kept), store.origin)


def _has_moving_end(guard: If, lane: Var) -> bool:
    """Whether it is a limit that rises or falls with something besides the call's sizes and the vector's own place."""
    stop = iterations_where(guard.condition, lane)[1]
    terms = Poly.of(stop).terms.items() if stop else ()
    used = variables(*(atom for monomial, factor in terms if factor > 0 for atom in monomial))
    return any(var.dtype.is_index or not var.is_from_host for var in used)
