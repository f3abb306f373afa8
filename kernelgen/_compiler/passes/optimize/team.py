"""Keeps a host's threads together for all the parallel loops of a kernel."""

from __future__ import annotations

import itertools
from dataclasses import replace

from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Body, Let, Single, Stmt, Team, is_parallel
from kernelgen._core.ir.walk import (
    inner_statements,
    own_expressions,
    statements,
    with_bodies,
)


def form_team(kernel: Kernel) -> Kernel:
    """Starts the threads once, and not at every parallel loop. They wait for each other after each."""
    declarations: dict[Buffer, Allocate] = {}

    def has_parallel_loop(stmt: Stmt) -> bool:
        return any(map(is_parallel, statements((stmt,))))

    def is_for_all(stmt: Stmt) -> bool:
        return isinstance(stmt, Let) or has_parallel_loop(stmt)

    def is_shareable(body: Body) -> bool:
        """Whether every thread can follow the control flow without reading what another may be writing."""
        control = [stmt for stmt in body if is_for_all(stmt)]
        return all(expr.is_pure for stmt in control for expr in own_expressions(stmt)) and all(
            is_parallel(stmt) or is_shareable(inner_statements(stmt)) for stmt in control
        )

    def share(body: Body) -> Body:
        declarations.update({stmt.buffer: stmt for stmt in body if isinstance(stmt, Allocate)})
        result: list[Stmt] = []
        rest = [stmt for stmt in body if not isinstance(stmt, Allocate)]
        for is_shared, run in itertools.groupby(rest, is_for_all):
            if is_shared:
                result += [stmt if is_parallel(stmt) else with_bodies(stmt, share) for stmt in run]
            else:
                result.append(Single(tuple(run)))
        return tuple(result)

    if not (kernel.has_team and any(map(has_parallel_loop, kernel.body)) and is_shareable(kernel.body)):
        return kernel
    team = Team(share(kernel.body))
    return replace(kernel, body=(*declarations.values(), team))
