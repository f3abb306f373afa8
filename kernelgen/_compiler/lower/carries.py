"""Lowers the carries of a stream.

The last carry owns the loop over tiles. The others are attached to that loop and take a step in each of its iterations,
but their storage is made before it and outlives it. So the stages in the loop read their values so far.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from kernelgen._compiler.lower.bounds import KernelBounds, StageBounds
from kernelgen._core.arith.simplify import iterations_where
from kernelgen._core.dtype import BOOL, INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, is_op
from kernelgen._core.ir.stmt import Allocate, Body, For, If, Let, Stmt, Store
from kernelgen._core.ir.walk import loads, map_statements, mentions, substitute, written_buffers
from kernelgen._language.schedule.masks import somewhere, tests_indices, within
from kernelgen._language.schedule.plan import refuse


def skip_tiles(body: Body, owner: StageBounds, kernel: KernelBounds) -> Body:
    """Leaves out the iterations that no element of the maximum needs, in any thread of the block."""
    carries = [
        each
        for each in kernel.stages.values()
        if each.site.plan.carry and each.site.plan.carry.owner is owner.site.plan
    ]
    for carry in (each for each in carries if each.site.needed is not make.TRUE):
        if isinstance(tile := owner.tile_variable, Var):
            skipping = _Skipping(carry, tile, kernel)
            body = map_statements(body, skipping.shortened)
    return body


class _Skipping:
    def __init__(self, carry: StageBounds, tile: Var, kernel: KernelBounds) -> None:
        site, reduction = carry.site, carry.site.definition.reduction
        assert reduction is not None and site.plan.carry is not None
        self._tile, self._origin = tile, site.plan.carry.origin
        ahead = [each for each in kernel.stages.values() if each.filled_ahead_in and each.filled_ahead_in.var is tile]
        self._filled_ahead = {buffer for each in ahead for buffer in each.storage.values()}
        if inside := [load.buffer.name for load in loads(site.needed) if load.buffer in kernel.owners]:
            rule = f"{inside[0]} says which tiles to skip, so it must be computed before the kernel that has them."
            raise refuse(self._origin, rule, f"Use s[{inside[0]}].compute_root().")
        # A variable for each thread of the block, and for each dimension of the carry's storage.
        threads = {var: Var(var.name, INDEX) for var in carry.spread}
        axes = [site.definition.axes[window.dimensions[-1]] for window in carry.windows]
        positions = {axis: Var(axis.name, INDEX) for axis in axes}
        self._extents = {threads[var]: extent for var, extent in carry.spread.items()}
        self._extents |= {positions[axis]: window.extent for axis, window in zip(axes, carry.windows, strict=True)}
        self._facts = within(carry.scopes[0], self._extents)
        values = {var: substitute(value, threads) for var, value in carry.data_values(dict(positions)).items()}
        self._exists = [make.in_range(values[axis.var], axis.extent) for axis in site.definition.axes]
        self._simplify = functools.partial(kernel.simplify, facts=self._facts)

        so_far = reduction.combiner.left[0]
        values[reduction.axes[0].var] = tile
        self._has_threads = has_threads = any(axis.var in kernel.threads for axis in kernel.axes) or bool(threads)
        if not has_threads:
            values[so_far] = Load(
                carry.storage[site.definition.outputs[0]], carry.layout.of_positions(list(positions.values()))
            )
        reasons = [make.TRUE if has_threads and mentions(each, {so_far}) else each for each in _disjuncts(site.needed)]
        reasons = [self._simplify(substitute(each, values)) for each in reasons]
        moving = [each for each in reasons if mentions(each, {tile, *self._extents})]
        self._always = make.any_of(each for each in reasons if each not in moving)
        # With one reason, each of its conditions may bound the loop.
        parts = make.conjuncts(moving[0]) if len(moving) == 1 else [make.any_of(map(self._in_block, moving))]
        self._conditions = make.conjuncts(make.all_of(map(self._in_block, parts)))

    def _in_block(self, condition: Expr) -> Expr:
        is_plain = tests_indices(condition)
        return self._simplify(somewhere(condition, self._extents, self._facts)) if is_plain else condition

    def shortened(self, loop: Stmt) -> list[Stmt]:
        if not isinstance(loop, For) or loop.var is not self._tile:
            return [loop]
        start, stop, others = loop.start, loop.stop, []
        for condition in self._conditions:
            first, last = (
                (None, None) if mentions(condition, self._extents) else iterations_where(condition, self._tile)
            )
            start, stop = make.op("max", start, first or start), make.op("min", stop, last or stop)
            others += [] if first or last else [condition]
        if others:
            # A later iteration may need what a pipeline fills in this one.
            fills = [stmt for stmt in loop.body if not self._filled_ahead.isdisjoint(written_buffers((stmt,)))]
            work = tuple(stmt for stmt in loop.body if stmt not in fills)
            loop = replace(loop, body=(*fills, *self._guarded(make.all_of(others), work)))
        start = make.select(self._always, loop.start, self._simplify(start))
        return [replace(loop, start=start, stop=make.select(self._always, loop.stop, self._simplify(stop)))]

    def _guarded(self, condition: Expr, body: Body) -> Body:
        used = {var: extent for var, extent in self._extents.items() if mentions(condition, {var})}
        exists = [each for each in map(self._simplify, self._exists) if not mentions(each, self._extents.keys() - used)]
        flag = Buffer("is_needed", BOOL, (), "local")
        is_met = make.all_of([*exists, condition])
        search: Body = (Store(flag, (), make.op("or", Load(flag, ()), is_met), self._origin),)
        for var, extent in reversed(used.items()):
            search = (For(var, make.ZERO, extent, search, "serial", self._origin),)
        start = Allocate(flag, self._origin), Store(flag, (), self._always, self._origin)
        if not self._has_threads:
            return (*start, *search, If(Load(flag, ()), body))
        # Every thread finds the same answer. Barriers are placed in loops, and never in branches.
        found = Let(Var("has_work", BOOL), Load(flag, ()))
        once = make.select(found.var, make.ONE, make.ZERO)
        return (
            *start,
            *search,
            found,
            For(Var("if_needed", INDEX), make.ZERO, once, body, "serial", self._origin),
        )


def _disjuncts(condition: Expr) -> list[Expr]:
    return [part for arg in condition.args for part in _disjuncts(arg)] if is_op(condition, "or") else [condition]
