"""Lowers loops and branches, from the inside out.

The stages of a body are lowered like those of a program, and are given their memory. If none of their kernels is spread
over the device, or if the loop itself is, they are pasted into one kernel with the loop. Otherwise the host runs it.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kernelgen._compiler.lower import pasting
from kernelgen._compiler.lower.finals import with_rings
from kernelgen._compiler.lower.imperative import on_its_tensors
from kernelgen._compiler.lower.masked import in_masked_lanes
from kernelgen._compiler.lower.steps import HostLoop, Overwrite, Work, map_kernels, relocated, uses_of, with_values
from kernelgen._compiler.lower.storage import assign_storage
from kernelgen._compiler.lower.varying_sizes import bounded, fetched, values_for
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.ranges import within_ranges
from kernelgen._core.arith.simplify import guarded, simplify
from kernelgen._core.dtype import BOOL, INDEX, INT32, INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Fault, Load, Var
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import Check, Kernel, LaunchAxis
from kernelgen._core.ir.stmt import Allocate, Body, For, Let, LoopKind, Store, While
from kernelgen._core.ir.walk import expressions, statements, substitute_in, variables
from kernelgen._core.origin import Origin, without_warnings
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.control import Loop, Path, is_checked_by_the_call
from kernelgen._language.tensor.independence import conflicts, is_independent, versions
from kernelgen._language.tensor.producers import Imperative, made_by

# Where the host's loop would stop, if only its flag ends it.
_NEVER = make.index(2**62)


class NestedLowering:
    """`lower_plan` gives the work of any plan that is not a loop."""

    def __init__(self, paths: Mapping[Plan, Path], lower_plan: Callable[[Plan, Facts], list[Work]]) -> None:
        self._lower_plan, self._paths = lower_plan, paths
        self._plans = collections.defaultdict[Path, list[Plan]](list)
        for plan, path in paths.items():
            self._plans[path].append(plan)
        self._sizes = {var.source: var for plan in paths for var in plan.producer.varyings if var.source}
        self._is_plain = not self._sizes and not any(isinstance(plan.producer, Loop) for plan in paths)

    def program(
        self, facts: Facts, finals: Mapping[Buffer, Buffer], origin: Origin, twins: Mapping[Buffer, Buffer]
    ) -> list[Work]:
        work = self._body((), facts, finals, origin, False, twins)
        if self._is_plain:
            return work
        return [map_kernels(item, functools.partial(pasting.with_scalars_in_registers, facts=facts)) for item in work]

    def _body(
        self, path: Path, facts: Facts, finals: Mapping[Buffer, Buffer], origin: Origin, is_one_thread: bool,
        twins: Mapping[Buffer, Buffer] | None = None,
    ) -> list[Work]:  # fmt: skip
        plans = self._plans[path]
        sizes = [self._sizes[plan.outputs[0]] for plan in plans if plan.outputs[0] in self._sizes]
        # These are older than the variables of the loops that follow them, as proofs expect.
        copies = {var: Var(var.name, var.source.dtype) for var in sizes if var.source}
        facts, work = within_ranges(facts, sizes), list[Work]()
        for plan in plans:
            late = [c for c in made_by(plan.outputs[0]).requirements if not is_checked_by_the_call(c.condition, path)]
            work += [_test(check, facts, plan.producer.origin) for check in late]
            if isinstance(producer := plan.producer, Loop):
                work.append(self._loop(plan, producer, (*path, producer), facts, is_one_thread))
            elif path and isinstance(producer, Imperative) and producer.is_one_threads_work:
                work += [on_its_tensors(k, facts) for k in self._lower_plan(plan, facts) if isinstance(k, Kernel)]
            else:
                work += self._lower_plan(plan, facts)
        work = assign_storage(work, facts, finals, origin, twins)
        if self._is_plain:
            return work
        work = bounded(work, {*sizes, *(loop.index for loop in path[-1:])}, facts, origin)
        work = fetched(pasting.joined(work, is_one_thread, facts), copies, is_one_thread, facts)
        return pasting.with_private_arrays(work, finals, is_one_thread)

    def _loop(self, plan: Plan, loop: Loop, path: Path, facts: Facts, is_one_thread: bool) -> Overwrite:
        is_spread = _is_spread(plan, loop)
        leaves, counter = {axis: Var(axis.name, INDEX) for axis in plan.leaves}, Var(loop.name, INDEX)
        finals, inside = dict(zip(loop.states, loop.nexts, strict=True)), within_ranges(facts, [loop.index])
        work = self._body(path, inside, finals, loop.origin, is_one_thread or is_spread)
        kernel = work[0] if len(work) == 1 and isinstance(work[0], Kernel) else None
        if is_spread and kernel and _changes_only_its_elements(loop, kernel):
            work = [_spread(plan, loop, kernel, leaves, facts)]
        elif kernel and pasting.is_serial(kernel, facts):
            body = _in_order(plan, loop, pasting.body_of(kernel), counter, facts)
            work = [replace(kernel, body=body, condition=make.TRUE, origin=without_warnings(loop.origin))]
        elif work and (is_spread or is_one_thread):
            rule = "A stage in this loop is bound to threads, or calls Python, so one thread cannot run a whole pass."
            raise refuse(loop.origin, rule, "Spread either the loop or the stages in it.")
        elif work:
            work = [with_rings(_on_the_host(loop, work), has_stop=loop.stop is not None)]
        homes = dict(zip(loop.states, loop.outputs, strict=True))
        return Overwrite(loop.overwrites, [relocated(item, homes) for item in work], loop.origin)


def _test(check: Check, facts: Facts, origin: Origin) -> Kernel:
    text = "".join(piece if isinstance(piece, str) else format_expr(piece) for piece in check.message)
    unused = Buffer("refused", BOOL, (), "local")
    body = Allocate(unused, origin), Store(unused, (), Fault(text, BOOL), origin)
    return Kernel("", (), (), body, origin, simplify(make.op("not", check.condition), facts))


def _is_spread(plan: Plan, loop: Loop) -> bool:
    """Whether the schedule runs the passes in another order than their own."""
    asked = [mark.origin for mark in plan.marks.values() if mark.kind != "unrolled"] + list(plan.retired.values())
    if asked and not is_independent(loop):
        state = next(conflicts(loop), None)
        why = f"one may use an element of {state.name} that another writes" if state else "one may end it"
        raise refuse(asked[0], f"The passes of {loop.origin} must run in order, because {why}.", "Schedule its stages.")
    return bool(asked)


def _changes_only_its_elements(loop: Loop, kernel: Kernel) -> bool:
    """False if a pass has been given a whole copy of something that the loop carries."""
    later = {buffer for k, state in enumerate(loop.states) for buffer in versions(loop, k) or () if buffer is not state}
    return later.isdisjoint(uses_of(kernel).all | pasting.origins_of_private_arrays(kernel))


def _spread(plan: Plan, loop: Loop, kernel: Kernel, leaves: Mapping[Axis, Var], facts: Facts) -> Kernel:
    extents = relations.all_extents(plan.relations, {loop.axis: loop.axis.extent}, lambda e: simplify(e, facts))
    positions = relations.positions_from_leaves(plan.relations, extents, leaves)
    index, axes = make.op("add", loop.start, positions[loop.axis]), list(kernel.axes)
    body = substitute_in(pasting.body_of(kernel), values_for(loop.index, index))
    body = guarded(make.all_of(relations.tail_guards(plan.relations, extents, positions).values()), body)
    for axis in reversed(plan.leaves):
        if (mark := plan.marks.get(axis)) and (mark.is_block or mark.is_thread):
            axes.append(LaunchAxis(mark.tag, leaves[axis], extents[axis], mark.origin))
        else:
            kind = mark.kind if mark and mark.kind != "bound" else "serial"
            around = For(leaves[axis], make.ZERO, extents[axis], body, kind, mark.origin if mark else loop.origin)
            if kind == "vectorized" and any(isinstance(stmt, While) for stmt in statements(body)):
                body = in_masked_lanes(around) or (replace(around, kind="serial"),)
            else:
                body = (around,)
    if len({axis.tag for axis in axes}) < len(axes) or loop.index in variables(*kernel.grid, *kernel.block):
        rule = "This loop and one inside it are both bound, so they need different tags and extents that stay the same."
        raise refuse(loop.origin, rule)
    axes.sort(key=lambda axis: axis.tag)
    return replace(kernel, axes=tuple(axes), body=body, condition=make.TRUE, origin=loop.origin)


def _in_order(plan: Plan, loop: Loop, body: Body, counter: Var, facts: Facts) -> Body:
    start, stop, origin = loop.start, loop.stop, loop.origin
    if loop.arm and stop:
        return guarded(simplify(make.op("gt", stop, 0), facts), body)
    if loop.flag is None and stop:
        kind: LoopKind = "unrolled" if plan.marks else "serial"
        return (For(counter, start, stop, substitute_in(body, values_for(loop.index, counter)), kind, origin),)
    goes_on = Load(loop.states[loop.flag or 0], ())
    if stop is None and loop.index not in variables(*expressions(body)):
        return (While(goes_on, body, origin),)
    fits = stop is not None and all(INT32.holds(*facts.interval(end)) for end in (start, stop))
    count = Buffer(f"{loop.name}.next", INT32 if fits else INT64, (), "local")
    now, index = Load(count, ()), Var(loop.name, count.dtype)
    body = (
        Let(index, now),
        Store(count, (), make.op("add", index, 1), origin),
        *substitute_in(body, values_for(loop.index, make.cast(index, INDEX))),
    )
    is_left = make.op("lt", now, make.cast(stop, count.dtype)) if stop else make.TRUE
    first = Store(count, (), make.cast(start, count.dtype), origin)
    return Allocate(count, origin), first, While(make.op("and", goes_on, is_left), body, origin)


def _on_the_host(loop: Loop, work: Sequence[Work]) -> HostLoop:
    counter, stop = Var(loop.name, INDEX, is_from_host=True), loop.stop or _NEVER
    running = make.all_of([make.op("ge", counter, loop.start), make.op("lt", counter, stop)])

    def knowing_the_range(kernel: Kernel) -> Kernel:
        is_used = counter in variables(*kernel.grid, *kernel.block, *expressions(kernel.body))
        return replace(kernel, condition=make.op("and", running, kernel.condition)) if is_used else kernel

    values = values_for(loop.index, counter)
    body = [map_kernels(with_values(item, values), knowing_the_range) for item in work]
    return HostLoop(counter, loop.start, stop, body, None if loop.flag is None else loop.states[loop.flag])
