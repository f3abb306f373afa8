"""Builds the loop nest of one stage, around the nests of the stages that are attached to it.

In a kernel with threads, guards go around stores and never around attached stages, so a thread that
is past the edge still joins cooperative loads and barriers.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kernelgen._compiler.lower.bounds import KernelBounds, NestLoop, StageBounds
from kernelgen._compiler.lower.predicates import check_store_predicate
from kernelgen._core.arith.facts import Facts, slack
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.scoped import ScopedRewriter
from kernelgen._core.arith.simplify import at_least_zero, guarded
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Extern, Fault, Load, Var, int_value
from kernelgen._core.ir.stmt import Allocate, Body, Combiner, For, Stmt, Store, ThreadReduce
from kernelgen._core.ir.walk import convert, mentions, postorder, rebuild, substitute, variables
from kernelgen._core.origin import Origin
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.plan import refuse
from kernelgen._language.tensor.definition import Reduction

# A reduction over a larger tile accumulates in its output, since it would not stay in registers.
_MAX_ACCUMULATOR_ELEMENTS = 256
_SHORT_LOOP = 16


def combine_into(
    combiner: Combiner, buffers: Sequence[Buffer], indices: Sequence[Expr], values: Sequence[Expr], origin: Origin
) -> Body:
    """Statements for `buffers[indices] = combiner(buffers[indices], values)`."""
    results = combined(combiner, old := [Load(buffer, indices) for buffer in buffers], values)
    if not any(mentions(result, old[:k]) for k, result in enumerate(results) if k):
        return _stores(buffers, indices, results, origin)
    # Some results need the old values, so all are computed before one is stored.
    pending = [Buffer(f"{buffer.name}.next", buffer.dtype, (), "local") for buffer in buffers]
    return (
        *(Allocate(buffer, origin) for buffer in pending),
        *_stores(pending, (), results, origin),
        *_stores(buffers, indices, [Load(buffer, ()) for buffer in pending], origin),
    )


def combined(combiner: Combiner, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    operands = dict(zip((*combiner.left, *combiner.right), (*left, *right), strict=True))
    return [substitute(result, operands) for result in combiner.results]


def _stores(buffers: Sequence[Buffer], indices: Sequence[Expr], values: Sequence[Expr], origin: Origin) -> Body:
    return tuple(
        Store(buffer, tuple(indices), make.cast(value, buffer.dtype), origin)
        for buffer, value in zip(buffers, values, strict=True)
    )


def _at_first_iteration(guard: Expr, loops: Collection[Var]) -> Expr:
    """A condition without some loops' variables, where the guard fails in all of their iterations unless it holds."""
    margin = slack(guard)
    for var in loops:
        step, rest = margin.split(var) if margin is not None else (None, None)
        margin = rest if step is not None and step.constant is not None and step.constant <= 0 else None
    weaker = guard if margin is None or not mentions(guard, loops) else at_least_zero(margin)
    return make.TRUE if mentions(weaker, loops) else weaker


def wrap(
    loops: Sequence[NestLoop], body: Body, attached: Mapping[int, Body] | None = None, first_slot: int = 0
) -> Body:
    """The loops around a body, each opening with the stages that are attached to it."""
    for slot, loop in reversed(list(enumerate(loops, first_slot + 1))):
        inside = (*(attached or {}).get(slot, ()), *body)
        body = (For(loop.var, make.ZERO, loop.extent, inside, loop.kind, loop.origin),)
    return body


class Nest:
    """`attached` holds the finished nests of the attached stages, by the loop that they stand before."""

    def __init__(
        self, bounds: StageBounds, kernel: KernelBounds, attached: Mapping[int, Body], innermost_slot: int | None = None
    ) -> None:
        self._bounds, self._kernel, self._attached = bounds, kernel, attached
        site = bounds.site
        self._origin, self._buffers = site.definition.origin, list(bounds.storage.values())
        self._memo = bounds.replacements(bounds.positions)
        self._definition = site.definition.map(self._in_loops)

        tails = relations.tail_guards(site.plan.relations, bounds.extents, bounds.positions)
        threads = [make.op("lt", var, extent) for var, extent in bounds.threads.items()]
        if site.scope != "local":  # of the threads that the stage does not tell apart, one writes
            threads += [
                make.op("lt", a.var, 1) for a in kernel.axes if a.var in kernel.threads and a.var not in bounds.threads
            ]
        is_reduced = [mentions(guard, bounds.reduced_threads) for guard in threads]
        # Whether the loops are at an element of the storage; then, whether that is in the tensor.
        self._in_storage = [guard for guard, reduced in zip(threads, is_reduced, strict=True) if not reduced]
        self._in_storage += [guard for axis, guard in tails.items() if not axis.is_reduction]
        in_tensor = [*bounds.domain_guards(), *make.conjuncts(self._definition.domain)]
        self._in_tensor = [g for g in in_tensor if kernel.simplify(g, self._facts()) is not make.TRUE]
        self._in_reduction = [guard for guard, reduced in zip(threads, is_reduced, strict=True) if reduced]
        self._in_reduction += [self._to_storage(guard) for axis, guard in tails.items() if axis.is_reduction]
        check_store_predicate(bounds, kernel, self._facts(*self._in_tensor))

        # Virtual threads go inside the reduction, so that what they share is loaded once.
        reducing = [slot for slot, loop in enumerate(bounds.loops, 1) if loop.is_reduction]
        last = max([*attached, *reducing], default=0) if innermost_slot is None else innermost_slot
        self._loops = [*bounds.loops[:last], *bounds.virtual.values(), *bounds.loops[last:]]
        self._loops = [self._with_safe_extent(position) for position in range(len(self._loops))]
        self._drop_needless_guards()

    def opening(self) -> Body:
        """The declarations of its storage, and the first values of a carry."""
        site, reduction = self._bounds.site, self._definition.reduction
        declarations = [Allocate(buffer, site.placed_by) for buffer in self._buffers if buffer.scope != "global"]
        if not (site.plan.carry and reduction):
            return tuple(declarations)
        loops = [loop for loop in self._loops if not loop.is_reduction]
        return (*declarations, *wrap(loops, self._write(reduction.combiner.identities)))

    def build(self) -> Body:
        return (*self._attached.get(0, ()), *self._loop_nest())

    def _loop_nest(self) -> Body:
        reduction = self._definition.reduction
        if reduction and self._bounds.site.plan.carry:
            address, combiner = self._bounds.own_address, reduction.combiner
            so_far = {var: Load(buffer, address) for var, buffer in zip(combiner.left, self._buffers, strict=True)}
            values = [substitute(value, so_far) for value in self._definition.values]
            step = combine_into(combiner, self._buffers, address, values, self._origin)
            step = guarded(make.all_of([*self._in_storage, *self._in_tensor]), step)
            return self._wrap(self._loops, step, 0, self._in_storage)
        outer = next((k for k, loop in enumerate(self._loops) if loop.is_reduction), len(self._loops))
        body = self._reduce(reduction, outer) if reduction else self._write(self._definition.values)
        return self._wrap(self._loops[:outer], body, 0, self._in_storage)

    def _wrap(self, loops: Sequence[NestLoop], body: Body, first_slot: int, guards: Sequence[Expr]) -> Body:
        """Where no threads must keep in step, an iteration wholly past a tail is skipped, attached stages too."""
        has_threads = any(axis.var in self._kernel.threads for axis in self._kernel.axes)
        is_ahead = any(stage.filled_ahead_in for stage in self._kernel.stages.values())
        tails = [] if has_threads or is_ahead else [guard for guard in guards if guard.is_pure]
        for slot, loop in reversed(list(enumerate(loops, first_slot + 1))):
            inner = {other.var for other in self._loops[slot:]}
            is_plain = all(other.kind != "vectorized" for other in self._loops[:slot])
            has_stages = is_plain and any(self._attached.get(k) for k in range(slot, len(self._loops) + 1))
            is_long = loop.kind == "serial" and (int_value(loop.extent) or math.inf) > _SHORT_LOOP
            is_worth_it = (has_stages or is_long) and slot > self._bounds.shared_slot
            wanted = [guard for guard in tails if is_worth_it and mentions(guard, {loop.var})]
            ready = [_at_first_iteration(guard, inner) for guard in wanted]
            inside = guarded(make.all_of(ready), (*self._attached.get(slot, ()), *body))
            body = (For(loop.var, make.ZERO, loop.extent, inside, loop.kind, loop.origin),)
        return body

    def _facts(self, *guards: Expr) -> Facts:
        return self._bounds.element_facts.assume(make.all_of([*self._in_storage, *guards]))

    def _in_loops(self, expr: Expr) -> Expr:
        """A part of the definition, in terms of loop variables and storage."""
        return self._to_storage(convert(expr, rebuild, self._memo))

    def _to_storage(self, expr: Expr) -> Expr:
        def relocate(node: Expr, args: list[Expr]) -> Expr:
            if isinstance(node, Load) and (owner := self._kernel.owners.get(node.buffer)):
                return Load(owner.storage[node.buffer], owner.address(args))
            return rebuild(node, args)

        return expr if expr.is_pure else convert(expr, relocate)

    def _with_safe_extent(self, position: int) -> NestLoop:
        """The loop, with an extent that can be evaluated where the loop stands."""
        loop = self._loops[position]
        if is_invariant(loop.extent):
            return loop
        inner = {other.var: other for other in self._loops[position:]}
        if late := [var.name for var in variables(loop.extent) if var in inner]:
            rule = f"The range of {loop.var.name} depends on {late[0]}, whose loop is inside it."
            raise refuse(self._origin, rule, f"Reorder the loops so that {late[0]} is outside {loop.var.name}.")
        extent, used = self._to_storage(loop.extent), set(variables(loop.extent))
        needed = [g for g in (*self._in_storage, *self._in_tensor) if mentions(g, used) and not mentions(g, inner)]
        return replace(loop, extent=extent if extent.is_pure else make.select(make.all_of(needed), extent, make.ZERO))

    @property
    def _is_padded(self) -> bool:
        """Whether the overhang of the storage is filled too, so that attached readers need no guard."""
        site = self._bounds.site
        has_attached_reader = any(consumer.parent for consumer in site.consumers)
        return site.definition.domain is not make.TRUE or (site.parent is not None and has_attached_reader)

    def _drop_needless_guards(self) -> None:
        """An attached stage may compute its overhang, if that reads only what exists. Nobody uses the result."""
        if not self._in_tensor or not self._bounds.parent or not all(is_invariant(loop.extent) for loop in self._loops):
            return
        definition = self._bounds.site.definition.map(lambda expr: convert(expr, rebuild, self._memo))
        expressions = (*definition.inner_expressions, *definition.outer_expressions)
        if any(isinstance(node, Fault | Extern) for node in postorder(expressions)):
            return
        for guard in list(self._in_tensor):
            others = [other for other in self._in_tensor if other is not guard]
            in_body = self._bounds.facts.assume(make.all_of([*self._in_storage, *others, *self._in_reduction]))
            where = definition.reduction.where if definition.reduction else make.TRUE
            reads = [(where, in_body), *((value, in_body.assume(where)) for value in definition.values)]
            reads += [(expr, self._facts(*others)) for expr in definition.outer_expressions]
            if all(self._reads_what_exists(*read) for read in reads):
                self._in_tensor = others

    def _reads_what_exists(self, expr: Expr, facts: Facts) -> bool:
        proofs = []

        def check(node: Expr, known: Facts) -> Expr:
            if isinstance(node, Load):
                owner = self._kernel.owners.get(node.buffer)
                in_tensor = make.all_of(map(make.in_range, node.args, node.buffer.shape))
                proofs.append(self._kernel.simplify(owner.layout.holds(node.args) if owner else in_tensor, known))
            return node

        ScopedRewriter(check)(expr, facts)
        return all(proof is make.TRUE for proof in proofs)

    def _write(self, values: Sequence[Expr], *guards: Expr) -> Body:
        """Stores the element that the loops are at."""
        in_tensor = make.all_of(self._in_tensor)
        if self._is_padded:
            values = [
                value if value.is_pure else make.select(in_tensor, value, make.constant(0, value.dtype))
                for value in values
            ]
        condition = make.all_of([*guards, *self._in_storage, make.TRUE if self._is_padded else in_tensor])
        address, stores = self._bounds.own_address, list[Stmt]()
        for buffer, value in zip(self._buffers, values, strict=True):
            # An output of a stream may have one element along an axis, which the first iteration writes.
            own = [
                i if n is full else make.ZERO
                for i, n, full in zip(address, buffer.shape, self._buffers[0].shape, strict=True)
            ]
            is_first = make.all_of(make.op("lt", i, 1) for i, j in zip(address, own, strict=True) if i is not j)
            stores += guarded(is_first, _stores([buffer], own, [value], self._origin))
        return guarded(condition, tuple(stores))

    def _reduce(self, reduction: Reduction, outer: int) -> Body:
        values, combiner, origin = self._definition.values, reduction.combiner, self._origin
        tile = [loop for loop in self._loops[outer:] if not loop.is_reduction]
        condition = make.all_of([*self._in_storage, *self._in_tensor, *self._in_reduction, reduction.where])

        def accumulate(buffers: Sequence[Buffer], indices: Sequence[Expr]) -> Body:
            update = guarded(condition, combine_into(combiner, buffers, indices, values, origin))
            return self._wrap(self._loops[outer:], update, outer, make.conjuncts(condition))

        if self._accumulates_in_place(tile):
            start = wrap(tile, self._write(reduction.init or combiner.identities))
            return (*start, *accumulate(self._buffers, self._bounds.own_address))

        shape, indices = tuple(loop.extent for loop in tile), tuple(loop.var for loop in tile)
        sums = [
            Buffer(f"{buffer.name}.acc", value.dtype, shape, "local", may_spill=bool(tile))
            for buffer, value in zip(self._buffers, values, strict=True)
        ]
        results: Sequence[Expr] = [Load(buffer, indices) for buffer in sums]
        results = combined(combiner, reduction.init, results) if reduction.init else results
        start = wrap(tile, _stores(sums, indices, combiner.identities, origin))
        if threads := tuple(self._bounds.reduced_threads):
            first_thread = [make.op("lt", var, 1) for var in threads if self._bounds.site.scope != "local"]
            finish = (
                ThreadReduce(combiner, tuple(sums), indices, threads, origin),
                *self._write(results, *first_thread),
            )
            tile = [replace(loop, kind="unrolled") if loop.kind == "vectorized" else loop for loop in tile]
        else:
            finish = self._write(results)
        return (
            *(Allocate(buffer, origin) for buffer in sums),
            *start,
            *accumulate(sums, indices),
            *wrap(tile, finish),
        )

    def _accumulates_in_place(self, tile: Sequence[NestLoop]) -> bool:
        scope = self._bounds.site.scope
        is_rounded = any(
            b.dtype != value.dtype for b, value in zip(self._buffers, self._definition.values, strict=True)
        )
        if self._bounds.reduced_threads or is_rounded or scope == "shared":
            return False
        size = int_value(make.product(loop.extent for loop in tile))
        return scope == "local" or (math.inf if size is None else size) > _MAX_ACCUMULATOR_ELEMENTS
