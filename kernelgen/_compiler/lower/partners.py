"""Lowers stages that share their outer loops: each makes its own nest, and the nests are then merged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelgen._compiler.lower.bounds import StageBounds
from kernelgen._core.arith.simplify import guarded
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.stmt import Body, For, Stmt
from kernelgen._core.ir.walk import mentions, substitute


def merged(nests: Mapping[StageBounds, Body], has_threads: bool) -> Body:
    """The leader comes first. Its iterations that are not needed are skipped, unless one must give first values."""
    leader = next(iter(nests))
    inner = {loop.var for loop in leader.loops[leader.shared_slot :]} | leader.spread.keys()
    needed = leader.simplified(substitute(leader.site.needed, leader.values))
    have_started = all(any(loop.is_reduction for loop in each.loops[: each.shared_slot]) for each in nests)
    needed = needed if have_started and not mentions(needed, inner) else make.TRUE

    def inside(bodies: Sequence[Body], loops: Sequence[Expr]) -> Body:
        if not loops:
            body = tuple(stmt for each in bodies for stmt in each)
            if needed is make.TRUE or not has_threads:
                return guarded(needed, body)
            # Barriers are placed in loops, and never in branches.
            once = make.select(needed, make.ONE, make.ZERO)
            return (For(Var("if_needed", INDEX), make.ZERO, once, body, "serial", leader.site.definition.origin),)
        before, after, found = list[Stmt](), list[Stmt](), list[For]()
        for body in bodies:
            [(place, loop)] = [(k, s) for k, s in enumerate(body) if isinstance(s, For) and s.var is loops[0]]
            before += body[:place]
            after += body[place + 1 :]
            found.append(loop)
        return (*before, replace(found[0], body=inside([loop.body for loop in found], loops[1:])), *after)

    return inside(list(nests.values()), [loop.var for loop in leader.loops[: leader.shared_slot]])
