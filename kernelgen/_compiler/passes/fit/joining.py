"""Runs a chain of small updates, such as a grid's boundary conditions, in one launch.

On a GPU, one block does the work of each kernel's few blocks in turn, and waits at a barrier before the next kernel's.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelgen._compiler.lower.unroll import trip_count
from kernelgen._compiler.passes.fit.launch import linear_index
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.scoped import kernel_facts
from kernelgen._core.arith.simplify import Simplifier, guarded
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var, int_value
from kernelgen._core.ir.program import GRID_TAGS, Kernel, Launch, LaunchAxis, Program, Repeat, Step
from kernelgen._core.ir.signature import bind_parameters
from kernelgen._core.ir.stmt import VECTOR_KINDS, Barrier, Body, For, Stmt, While, is_parallel
from kernelgen._core.ir.walk import (
    allocations,
    inner_statements,
    statements,
    substitute_in,
    synchronizes,
    written_buffers,
)
from kernelgen._core.target.capabilities import Capabilities

# A thread takes about as long over so many steps as a launch does.
_MOST_STEPS = 8
# These keep a joined kernel within every target's limits, and quick to compile.
_MOST_KERNELS, _MOST_PARAMETERS = 16, 24


def join_small_kernels(program: Program, facts: Facts, capabilities: Capabilities) -> Program:
    writers = collections.Counter(b for kernel in program.kernels for b in written_buffers(kernel.body))
    changed = {buffer for buffer, count in writers.items() if count > 1 and buffer.scope == "global"}
    if not changed or not capabilities.has_blocks:
        return program
    kernels: list[Kernel] = []
    most = min(_MOST_PARAMETERS, (capabilities.max_buffers or _MOST_PARAMETERS) - 2)

    def runs(given: Sequence[Kernel]) -> Iterator[list[Kernel]]:
        run: list[Kernel] = []
        for kernel in given:
            sources = {binding.source for each in (*run, kernel) for binding in each.bindings}
            fits = len(run) < _MOST_KERNELS and len(sources) <= most
            if run and not (fits and all(_is_small(each, capabilities) for each in (run[-1], kernel))):
                yield run
                run = []
            run.append(kernel)
        yield run

    def joined(steps: Sequence[Step]) -> Iterator[Step]:
        for are_launches, group in itertools.groupby(steps, lambda step: isinstance(step, Launch)):
            if not are_launches:
                yield from (replace(s, steps=(*joined(s.steps),)) if isinstance(s, Repeat) else s for s in group)
                continue
            for run in runs([program.kernels[step.kernel] for step in group if isinstance(step, Launch)]):
                is_update = any(not changed.isdisjoint(written_buffers(kernel.body)) for kernel in run)
                for kernel in [_one_after_another(run, facts)] if is_update and len(run) > 1 else run:
                    kernels.append(kernel)
                    yield Launch(len(kernels) - 1)

    steps = tuple(joined(program.steps))
    return bind_parameters(replace(program, kernels=tuple(kernels), control=program.control and steps))


def _is_small(kernel: Kernel, capabilities: Capabilities) -> bool:
    is_plain = not kernel.is_imperative and all(
        b.param is b.source for b in kernel.bindings if isinstance(b.param, Buffer)
    )
    if not is_plain or any(map(is_parallel, statements(kernel.body))) or synchronizes(kernel.body):
        return False
    if not kernel.axes or not capabilities.is_gpu:
        return not kernel.axes
    blocks, threads = (int_value(make.product(extents)) for extents in (kernel.grid, kernel.block))
    is_private = all(each.buffer.scope == "local" and not each.buffer.may_spill for each in allocations(kernel.body))
    fits = threads is not None and threads <= capabilities.max_block[0]
    return is_private and fits and blocks is not None and (blocks == 1 or blocks * _steps(kernel.body) <= _MOST_STEPS)


def _steps(body: Body) -> float:
    """How often a thread runs its innermost statement."""

    def times(stmt: Stmt) -> float:
        if isinstance(stmt, For) and stmt.kind not in VECTOR_KINDS:
            return trip_count(stmt) or math.inf
        return math.inf if isinstance(stmt, While) else 1

    return max((times(stmt) * _steps(inner_statements(stmt)) for stmt in body), default=1)


def _one_after_another(kernels: Sequence[Kernel], facts: Facts) -> Kernel:
    first, thread = kernels[0], Var("thread", INDEX)
    threads = max(int_value(make.product(kernel.block)) or 1 for kernel in kernels)
    body: list[Stmt] = []
    for kernel in kernels:
        block, values = Var("block", INDEX), dict[Var, Expr]()
        grid = [axis for axis in kernel.axes if axis.tag in GRID_TAGS]
        for number, axes in ((block, grid), (thread, kernel.thread_axes)):
            outer_first = sorted(axes, key=lambda axis: axis.tag, reverse=True)
            parts = make.unflatten(number, [axis.extent for axis in outer_first])
            values.update(zip((axis.var for axis in outer_first), parts, strict=True))
        own = (
            For(block, make.ZERO, linear_index(grid)[1], substitute_in(kernel.body, values), "serial", kernel.origin),
        )
        takes_part = make.op("lt", thread, make.product(kernel.block)) if threads > 1 else make.TRUE
        body += [Barrier(kernel.origin, covers_global=True)] if body and threads > 1 else []
        body += guarded(make.op("and", kernel.condition, takes_part), own)
    if threads == 1:
        body = list(substitute_in(tuple(body), {thread: make.ZERO}))
    is_bound = any(kernel.axes for kernel in kernels)
    axes = (LaunchAxis("threadIdx.x", thread, make.index(threads), first.origin),) * is_bound
    summary = tuple(line for kernel in kernels for line in kernel.summary)
    condition = make.any_of(dict.fromkeys(kernel.condition for kernel in kernels))
    made = Kernel(first.name, (), axes, tuple(body), first.origin, condition, summary=summary)
    return replace(made, body=Simplifier().body(made.body, kernel_facts(made, facts)))
