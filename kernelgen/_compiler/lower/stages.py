"""A loop whose attached stages are filled some iterations ahead. With n stages:

    for stage in range(n - 1): fill(stage); commit
    wait for all but n - 2 groups
    for k in range(extent):
        fill(k + n - 1); use(k); commit
        wait for all but n - 2 groups

A barrier is later placed after each wait. Groups that other loops commit in between only make a wait stricter.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from kernelgen._compiler.lower.bounds import NestLoop
from kernelgen._core.arith.simplify import guarded
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.instructions import COMMIT, WAIT, Instruction
from kernelgen._core.ir.stmt import Allocate, Body, Evaluate, For, Stmt
from kernelgen._core.ir.walk import substitute_in, used_buffers, written_buffers


class PipelinedLoop:
    def __init__(self, loop: NestLoop, stages: int, has_threads: bool) -> None:
        self._loop, self._stages, self._has_threads = loop, stages, has_threads
        self._declarations: list[Allocate] = []
        self._fills: list[Body] = []

    def add(self, nest: Body, storage: Collection[Buffer]) -> Body:
        """Takes the nest of an attached stage, and gives what stands in its place."""
        self._declarations += [stmt for stmt in nest if isinstance(stmt, Allocate) and stmt.buffer in storage]
        self._fills.append(tuple(stmt for stmt in nest if stmt not in self._declarations))
        return self._fill(self._fills[-1], make.op("add", self._loop.var, self._stages - 1))

    def _fill(self, fill: Body, iteration: Expr) -> Body:
        return guarded(make.op("lt", iteration, self._loop.extent), substitute_in(fill, {self._loop.var: iteration}))

    def around(self, stmt: Stmt) -> Body:
        """For `map_statements`. A reduction has several loops over one variable, and only one holds the fills."""
        buffers = [declaration.buffer for declaration in self._declarations]
        if not (isinstance(stmt, For) and stmt.var is self._loop.var and buffers[0] in used_buffers(stmt.body)):
            return (stmt,)
        is_shared = self._has_threads and any(buffer.stages > 1 for buffer in buffers)
        commit, wait = (
            (Evaluate(Instruction.of(name), stmt.origin),) * is_shared for name in (COMMIT, f"{WAIT}{self._stages - 2}")
        )
        stage = Var("stage", INDEX)
        ahead = make.op("add", stmt.start, stage)
        first = (*(each for fill in self._fills for each in self._fill(fill, ahead)), *commit)
        if self._stages > 2:
            first = (For(stage, make.ZERO, make.index(self._stages - 1), first, "serial", stmt.origin),)
        else:
            first = substitute_in(first, {stage: make.ZERO})
        # The sooner a fill starts, the more work hides it.
        body = sorted(stmt.body, key=lambda each: set(buffers).isdisjoint(written_buffers((each,))))
        return (*self._declarations, *first, *wait, replace(stmt, body=(*body, *commit, *wait)))
