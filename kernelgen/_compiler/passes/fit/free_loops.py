"""Spreads over the device the kernels that lowering made by itself, to copy and to scatter.

A CPU cuts the outermost loop into tasks, if its iterations are free. A GPU gives each point a thread. Where points may
name one element, they combine their values atomically, or else agree on the last of them before it stores.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from kernelgen._compiler.lower.plain_kernels import PlainKernel
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.scoped import kernel_facts
from kernelgen._core.arith.simplify import Simplifier, guarded, simplify
from kernelgen._core.dtype import INDEX, INT32, INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Op, Var, int_value
from kernelgen._core.ir.program import Kernel, Launch, LaunchAxis, Program, Repeat, Step
from kernelgen._core.ir.signature import bind_parameters
from kernelgen._core.ir.stmt import Atomic, Body, For, If, Stmt, Store
from kernelgen._core.ir.walk import loads, map_statements, statements, substitute_in
from kernelgen._core.target.capabilities import Capabilities

_THREADS, _MOST_TASKS, _LEAST_TASK_POINTS = 256, 32, 2**15


class _FreeNest(NamedTuple):
    condition: Expr
    loops: Sequence[For]
    body: Body

    @property
    def extents(self) -> list[Expr]:
        return [make.op("max", make.op("sub", loop.stop, loop.start), 0) for loop in self.loops]


def spread_free_loops(program: Program, facts: Facts, capabilities: Capabilities) -> Program:
    if not any(isinstance(kernel, PlainKernel) for kernel in program.kernels):
        return program
    kernels, launches, tables = list[Kernel](), list[range](), list[Buffer]()
    for kernel in program.kernels:
        made = _spread(kernel, facts, capabilities, tables) if isinstance(kernel, PlainKernel) else [kernel]
        launches.append(range(len(kernels), len(kernels) + len(made)))
        kernels += made

    def renumbered(steps: Sequence[Step]) -> tuple[Step, ...]:
        found: list[Step] = []
        for step in steps:
            if isinstance(step, Launch):
                found += map(Launch, launches[step.kernel])
            else:
                found.append(replace(step, steps=renumbered(step.steps)) if isinstance(step, Repeat) else step)
        return tuple(found)

    control, workspaces = program.control and renumbered(program.control), (*program.workspaces, *tables)
    return bind_parameters(replace(program, kernels=tuple(kernels), control=control, workspaces=workspaces))


def _spread(plain: PlainKernel, facts: Facts, capabilities: Capabilities, tables: list[Buffer]) -> list[Kernel]:
    free, nests = set(plain.free_loops), list(map(_taken_apart, plain.body))
    kernel = Kernel(**{field.name: getattr(plain, field.name) for field in fields(Kernel)})
    if not capabilities.is_gpu:
        made = [_in_tasks(kernel, nests, free, facts)]
    elif all(loop.var in free for nest in nests for loop in nest.loops):
        made = [_in_threads(kernel, nests, facts, capabilities)]
    else:
        [nest] = nests
        rounds = _without_order(nest, free, capabilities, tables)
        names = [f"{kernel.name}_{k}" if len(rounds) > 1 else kernel.name for k in range(len(rounds))]
        made = [
            _in_threads(replace(kernel, name=n), [each], facts, capabilities)
            for n, each in zip(names, rounds, strict=True)
        ]
    return [replace(each, body=Simplifier().body(each.body, kernel_facts(each, facts))) for each in made]


def _taken_apart(stmt: Stmt) -> _FreeNest:
    """The loops of a nest, as far in as their bounds are the same throughout."""
    outside, inside, loops = list[Expr](), list[Expr](), list[For]()
    body: Body = (stmt,)
    while len(body) == 1:
        if isinstance(first := body[0], If) and not first.otherwise:
            (outside if is_invariant(first.condition) else inside).append(first.condition)
        elif isinstance(first, For) and is_invariant(first.start) and is_invariant(first.stop):
            loops.append(first)
        else:
            break
        body = first.body
    return _FreeNest(make.all_of(outside), loops, guarded(make.all_of(inside), body))


def _in_tasks(kernel: Kernel, nests: Sequence[_FreeNest], free: set[Var], facts: Facts) -> Kernel:
    if not all(nest.loops and nest.loops[0].var in free for nest in nests):
        return kernel
    points = functools.reduce(functools.partial(make.op, "add"), (make.product(nest.extents) for nest in nests))
    count = make.op("min", make.op("floordiv", points, _LEAST_TASK_POINTS), _MOST_TASKS)
    if (count := simplify(make.op("max", count, 1), facts)) is make.ONE:
        return kernel
    task, body = Var("task", INDEX), list[Stmt]()
    for nest in nests:
        (first, *others), inner = nest.loops, nest.body
        for loop in reversed(others):
            inner = (replace(loop, body=inner),)
        share = make.ceildiv(nest.extents[0], count)
        start, var = make.op("add", first.start, make.op("mul", task, share)), Var(first.var.name, INDEX)
        length = make.op("min", share, make.op("sub", first.stop, start))
        inner = substitute_in(inner, {first.var: make.op("add", start, var)})
        body += guarded(nest.condition, (replace(first, var=var, start=make.ZERO, stop=length, body=inner),))
    return replace(kernel, body=(For(task, make.ZERO, count, tuple(body), "parallel", kernel.origin),))


def _in_threads(kernel: Kernel, nests: Sequence[_FreeNest], facts: Facts, capabilities: Capabilities) -> Kernel:
    counts = [simplify(make.product(nest.extents), facts) for nest in nests]
    most = simplify(functools.reduce(functools.partial(make.op, "max"), counts), facts)
    threads = min(_THREADS, capabilities.max_threads_per_block, capabilities.max_block[0], int_value(most) or _THREADS)
    block, thread = Var("block", INDEX), Var("thread", INDEX)
    item, body = make.flatten([block, thread], [make.ONE, make.index(threads)]), list[Stmt]()
    for nest, count in zip(nests, counts, strict=True):
        point = zip(nest.loops, make.unflatten(item, nest.extents), strict=True)
        inner = substitute_in(nest.body, {loop.var: make.op("add", loop.start, i) for loop, i in point})
        body += guarded(make.op("and", nest.condition, make.op("lt", item, count)), inner)
    axes = (
        LaunchAxis("blockIdx.x", block, make.ceildiv(most, threads), kernel.origin),
        LaunchAxis("threadIdx.x", thread, make.index(threads), kernel.origin),
    )
    return replace(kernel, axes=axes, body=tuple(body))


def _without_order(
    nest: _FreeNest, free: set[Var], capabilities: Capabilities, tables: list[Buffer]
) -> list[_FreeNest]:
    """Nests of free loops that do the same, one after another."""
    [store] = [stmt for stmt in statements(nest.body) if isinstance(stmt, Store)]
    value, dtype, origin = store.value, store.buffer.dtype, store.origin

    def instead(make_body: Callable[[], Body]) -> _FreeNest:
        return nest._replace(body=map_statements(nest.body, lambda s: make_body() if isinstance(s, Store) else (s,)))

    ordered = [loop for loop in nest.loops if loop.var not in free]
    is_box = not any(isinstance(stmt, For) for stmt in statements(nest.body))
    if isinstance(value, Op) and value.args[0] is Load(store.buffer, store.indices):
        is_wide = dtype.bits == 32 or (dtype.bits == 64 and capabilities.has_int64_atomics)
        if is_wide and dtype.lanes == 1 and (dtype.is_float or dtype.is_integer):
            return [instead(lambda: (Atomic(value.name, store.buffer, store.indices, value.args[1], None, origin),))]
    elif is_box and all(load.buffer is not store.buffer for load in loads(value)):
        own = nest._replace(loops=ordered).extents
        number = make.flatten([make.op("sub", loop.var, loop.start) for loop in ordered], own)
        counter = INT64 if (int_value(make.product(own)) or 0) >= 2**31 else INT32
        # Only the entries that are named are ever touched, so the size of the table costs no time.
        tables.append(table := Buffer(f"{store.buffer.name}.last", counter, store.buffer.shape))
        mine, at = make.cast(number, counter), store.indices
        return [
            instead(lambda: (Atomic("exchange", table, at, mine, None, origin),)),
            instead(lambda: (Atomic("max", table, at, mine, None, origin),)),
            instead(lambda: guarded(make.op("eq", Load(table, at), mine), (store,))),
        ]
    body = nest.body
    for loop in reversed(ordered):
        body = (replace(loop, body=body),)
    return [nest._replace(loops=[loop for loop in nest.loops if loop.var in free], body=body)]
