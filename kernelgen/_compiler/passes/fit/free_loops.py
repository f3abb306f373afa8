"""Spreads over the device the kernels that lowering made by itself, to copy and to scatter.

A CPU cuts a free loop into tasks. If there is none, and many values are combined into few elements, each task gets a
table of its own. A GPU gives each point a thread. Where points may name one element, they combine their values
atomically, or else agree on the last of them before it stores.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from kernelgen._compiler.lower.plain_kernels import PlainKernel
from kernelgen._core.arith.facts import Facts, negate
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.scoped import kernel_facts
from kernelgen._core.arith.simplify import Simplifier, guarded, simplify
from kernelgen._core.dtype import INDEX, INT32, INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Op, Var, int_value
from kernelgen._core.ir.program import Kernel, Launch, LaunchAxis, Program, Repeat, Step
from kernelgen._core.ir.signature import bind_parameters
from kernelgen._core.ir.stmt import Atomic, Body, For, If, Stmt, Store
from kernelgen._core.ir.varying import is_varying
from kernelgen._core.ir.walk import loads, map_statements, mentions, statements, substitute_in
from kernelgen._core.target.capabilities import Capabilities

_THREADS, _TASKS, _LEAST_TASK_POINTS = 256, 32, 2**15
# An element of a column is a cache line of its own, which is best left with the core that has its row.
_COLUMN_POINTS = 192
# Tasks that cut a row share no more than the cache lines at its ends. Tables are this far apart too.
_LEAST_TASK_ROW, _MOST_TABLES = 64, 16


class _FreeNest(NamedTuple):
    condition: Expr
    loops: Sequence[For]
    body: Body

    @property
    def extents(self) -> list[Expr]:
        return [make.op("max", make.op("sub", loop.stop, loop.start), 0) for loop in self.loops]

    @property
    def work(self) -> Expr:
        is_column = all(
            index.is_pure and not mentions(index, {a.var for a in self.loops}) for index in self.store.indices[-1:]
        )
        return make.op("mul", make.product(self.extents), _COLUMN_POINTS if is_column and self.loops else 1)

    @property
    def store(self) -> Store:
        return next(stmt for stmt in statements(self.body) if isinstance(stmt, Store))

    @property
    def combination(self) -> Op | None:
        """What it stores, if that is an operation on the old element and a new value."""
        value = self.store.value
        return value if isinstance(value, Op) and value.args[0] is Load(self.store.buffer, self.store.indices) else None

    def instead(self, *body: Stmt) -> _FreeNest:
        """With something else in place of its store."""
        return self._replace(body=map_statements(self.body, lambda stmt: body if isinstance(stmt, Store) else (stmt,)))

    def whole(self) -> Body:
        body = self.body
        for loop in reversed(self.loops):
            body = (replace(loop, body=body),)
        return guarded(self.condition, body)

    def share(self, position: int, task: Expr, count: Expr) -> Body:
        """What one of some tasks does, if they cut one of the loops."""
        loop, length = self.loops[position], make.ceildiv(self.extents[position], count)
        start, var = make.op("add", loop.start, make.op("mul", task, length)), Var(loop.var.name, INDEX)
        cut = replace(loop, var=var, start=make.ZERO, stop=make.op("min", length, make.op("sub", loop.stop, start)))
        body = substitute_in(self.body, {loop.var: make.op("add", start, var)})
        return _FreeNest(self.condition, [cut if each is loop else each for each in self.loops], body).whole()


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
    if capabilities.is_gpu:
        is_free = all(loop.var in free for nest in nests for loop in nest.loops)
        rounds = [nests] if is_free else [[each] for each in _without_order(nests[0], free, capabilities, tables)]
        made = [_in_threads(kernel, each, facts, capabilities) for each in rounds]
    elif len(nests) == 1 and nests[0].loops and nests[0].loops[0].var not in free and nests[0].combination:
        made = _in_tables(kernel, nests[0], free, facts, tables)
    else:
        made = [_in_tasks(kernel, nests, free, facts)]
    made = [replace(each, name=f"{kernel.name}_{k}") for k, each in enumerate(made)] if len(made) > 1 else made
    return [replace(each, body=Simplifier().body(each.body, kernel_facts(each, facts))) for each in made]


def _taken_apart(stmt: Stmt) -> _FreeNest:
    """The loops of a nest, as far in as their bounds are the same throughout."""
    outside, inside, loops = list[Expr](), list[Expr](), list[For]()
    body: Body = (stmt,)
    while len(body) == 1:
        if isinstance(first := body[0], If) and not first.otherwise:
            (outside if is_invariant(first.condition) or not loops else inside).append(first.condition)
        elif isinstance(first, For) and is_invariant(first.start) and is_invariant(first.stop):
            loops.append(first)
        else:
            break
        body = first.body
    return _FreeNest(make.all_of(outside), loops, guarded(make.all_of(inside), body))


def _in_tasks(kernel: Kernel, nests: Sequence[_FreeNest], free: set[Var], facts: Facts) -> Kernel:
    cuts = [next((k for k, loop in enumerate(nest.loops) if loop.var in free), -1) for nest in nests]
    if -1 in cuts:
        return kernel
    points = functools.reduce(functools.partial(make.op, "add"), (nest.work for nest in nests))
    count = make.select(make.op("ge", points, 2 * _LEAST_TASK_POINTS), make.index(_TASKS), make.ONE)
    if cuts[0]:
        count = make.op("min", count, make.op("floordiv", nests[0].extents[cuts[0]], _LEAST_TASK_ROW))
    if (count := simplify(make.op("max", count, 1), facts)) is make.ONE:
        return kernel
    task = Var("task", INDEX)
    body = tuple(stmt for nest, cut in zip(nests, cuts, strict=True) for stmt in nest.share(cut, task, count))
    return replace(kernel, body=(For(task, make.ZERO, count, body, "parallel", kernel.origin),))


def _in_tables(kernel: Kernel, nest: _FreeNest, free: set[Var], facts: Facts, tables: list[Buffer]) -> list[Kernel]:
    store, combination, origin = nest.store, nest.combination, kernel.origin
    target, plain, size = store.buffer, _in_tasks(kernel, [nest], free, facts), make.product(store.buffer.shape)
    count = make.op("floordiv", make.product(nest.extents), make.op("max", make.op("mul", size, 2), _LEAST_TASK_POINTS))
    count = simplify(make.op("min", count, _MOST_TABLES), facts)
    pays = simplify(make.op("gt", count, 1), facts)
    if combination is None or pays is make.FALSE or is_varying(count) or target.dtype.is_small_float:
        return [plain]
    table = Buffer(f"{target.name}.tables", target.dtype, (count, make.op("add", size, _LEAST_TASK_ROW)))
    tables.append(table)
    task, element = Var("task", INDEX), Var("element", INDEX)
    at, own = tuple(make.unflatten(element, target.shape)), (task, make.flatten(store.indices, target.shape))
    identity = {"add": -0.0, "mul": 1}.get(combination.name)
    first = Load(target, at) if identity is None else make.constant(identity, target.dtype)
    start = For(element, make.ZERO, size, (Store(table, (task, element), first, origin),), "serial", origin)
    each = nest.instead(Store(table, own, combination.with_args([Load(table, own), combination.args[1]]), origin))
    fill = For(task, make.ZERO, count, (start, *each.share(0, task, count)), "parallel", origin)
    merged = Store(target, at, combination.with_args([Load(target, at), Load(table, (task, element))]), origin)
    merging = _FreeNest(make.TRUE, [replace(fill, kind="serial"), start], (merged,))
    with_tables = replace(kernel, condition=make.op("and", kernel.condition, pays))
    made = [
        replace(with_tables, body=(fill,)),
        _in_tasks(replace(with_tables, body=merging.whole()), [merging], {element}, facts),
    ]
    return (
        made if pays is make.TRUE else [*made, replace(plain, condition=make.op("and", kernel.condition, negate(pays)))]
    )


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
    store, combination, ordered = nest.store, nest.combination, [loop for loop in nest.loops if loop.var not in free]
    dtype, at, origin = store.buffer.dtype, store.indices, store.origin
    is_wide = dtype.bits == 32 or (dtype.bits == 64 and capabilities.has_int64_atomics)
    if combination and is_wide and dtype.lanes == 1 and (dtype.is_float or dtype.is_integer):
        return [nest.instead(Atomic(combination.name, store.buffer, at, combination.args[1], None, origin))]
    is_box = not any(isinstance(stmt, For) for stmt in statements(nest.body))
    if is_box and all(load.buffer is not store.buffer for load in loads(store.value)):
        extents = nest._replace(loops=ordered).extents
        number = make.flatten([make.op("sub", loop.var, loop.start) for loop in ordered], extents)
        counter = INT64 if (int_value(make.product(extents)) or 0) >= 2**31 else INT32
        # Only the entries that are named are ever touched, so the size of the table costs no time.
        tables.append(table := Buffer(f"{store.buffer.name}.last", counter, store.buffer.shape))
        mine = make.cast(number, counter)
        agreeing = [nest.instead(Atomic(name, table, at, mine, None, origin)) for name in ("exchange", "max")]
        return [*agreeing, nest.instead(If(make.op("eq", Load(table, at), mine), (store,)))]
    in_order = _FreeNest(make.TRUE, ordered, nest.body).whole()
    return [_FreeNest(nest.condition, [loop for loop in nest.loops if loop.var in free], in_order)]
