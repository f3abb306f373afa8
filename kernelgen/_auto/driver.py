"""`auto_schedule`, as one list of steps: pack narrow types, inline, find units, group them, and apply rules."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from kernelgen._auto import cpu, dispatch, gpu
from kernelgen._auto.analysis.describe import Analysis
from kernelgen._auto.analysis.plans import open_plans, read_by_streams, streaming_plans
from kernelgen._auto.analysis.sizes import Sizes
from kernelgen._auto.costs import LEAST_HUGE_ELEMENTS
from kernelgen._auto.decisions import Decisions
from kernelgen._auto.dot_products import use_dot_products
from kernelgen._auto.fusion.broadcasts import Broadcasts
from kernelgen._auto.fusion.grouping import find_groups, find_units
from kernelgen._auto.fusion.groups import Group
from kernelgen._auto.fusion.inlining import Inlining
from kernelgen._auto.fusion.restating import restate
from kernelgen._auto.kernel import Assignment, Context
from kernelgen._auto.loops.spreading import LoopRules
from kernelgen._auto.loops.storing import stored_around_loops, stored_for_other_bodies
from kernelgen._auto.recomputing import NotSharedError, Recomputing
from kernelgen._auto.streams import Choose, find_streams
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.origin import automatic_calls, user_origin
from kernelgen._core.target.target import Target, TargetLike, capabilities_of, run_in_force
from kernelgen._language.schedule.phases import find_phases
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.planning import sources_of_sizes
from kernelgen._language.schedule.schedule import Schedule, create_schedule, planning_of
from kernelgen._language.tensor.expression import PrimExpr, expr_of
from kernelgen._language.tensor.producers import definitions_of
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producer_of, tensor_of
from kernelgen._runtime.devices.device import Device
from kernelgen.backends import resolve_target
from kernelgen.errors import ArgumentError

for _rules, _keys in ((cpu, ["cpu", "opencl_cpu"]), (gpu, ["gpu"])):
    for _name in ("elementwise", "reduction", "contraction", "fused"):
        dispatch.register(getattr(dispatch, _name), _keys, getattr(_rules, _name))
    dispatch.fusion_limits.register(_keys, _rules.fusion_limits)
    dispatch.share_tiles.register(_keys, _rules.share_tiles)
    dispatch.stream.register(_keys, _rules.stream)


def auto_schedule(
    outputs: Any, target: TargetLike | Device | None = None, *, sizes: Mapping[PrimExpr, int] | None = None
) -> Schedule:
    """A fast schedule for one or more tensors, chosen from their definitions and the target's capabilities.

    It is an ordinary schedule: print it to see its primitives, change it, and build it for the same
    target. `sizes` gives typical values of symbolic sizes; the result is right for any.
    """
    return schedule_automatically(outputs, target, typical=_typical_sizes(sizes or {}))


def schedule_automatically(
    outputs: Any,
    target: TargetLike | Device | None,
    *,
    typical: Mapping[Var, int] | None = None,
    decisions: Decisions | None = None,
    constants: Collection[Tensor] = (),
) -> Schedule:
    """`constants` are inputs whose values never change. What depends on them alone gets kernels of its own."""
    s, resolved = create_schedule(outputs), resolve_target(target)

    def run() -> None:
        with automatic_calls():
            _schedule(s, Sizes(typical or {}), decisions or Decisions(), frozenset(buffer_of(t) for t in constants))

    run_in_force(resolved, run)
    again = functools.partial(schedule_automatically, s.outputs, typical=typical, constants=constants)
    planning = planning_of(s)
    planning.rules = len(planning.trace.steps), again
    return s


def stored_by_kernels(s: Schedule, target: Target, typical: Mapping[Var, int]) -> set[Buffer]:
    """The tensors that kernels would hand to each other, scans' steps apart. It spends a new schedule to find them."""

    def run() -> set[Buffer]:
        with automatic_calls():
            _streams(s, Sizes(typical), Decisions(), frozenset())
            roots = [group.root for group in _groups(s, Sizes(typical))[1]]
        streamed = {buffer for plan in streaming_plans(s) if not plan.attachment for buffer in plan.outputs}
        return streamed | {
            buffer for root in roots if not root.is_stepped for buffer in producer_of(root.tensor).outputs
        }

    return run_in_force(target, run)


def _schedule(s: Schedule, sizes: Sizes, decisions: Decisions, constants: frozenset[Buffer]) -> None:
    plans = planning_of(s).plans
    for plan in () if _time_dimensions(plans) else find_phases(plans):
        s[tensor_of(plan.outputs[0])].split_phases()
    _streams(s, sizes, decisions, constants)
    words = use_dot_products(s, sizes, capabilities_of(Target.current(allow_none=False)), constants)
    analysis, groups = _groups(s, sizes, words)
    context = Context(analysis, decisions, constants | {plan.outputs[0] for plan in words if words[plan]})
    rules = LoopRules(s, groups, context)
    for position, group in enumerate(groups):
        name = f"kernel{position}"
        if group.members and not decisions.choose(f"{name}.fused", 1, [0, 1]):
            for number, unit in enumerate(reversed(group.units)):
                rules.hand_on(Group.of(unit), f"{name}.alone{number}")
        else:
            rules.hand_on(group, name)


def _streams(s: Schedule, sizes: Sizes, decisions: Decisions, constants: frozenset[Buffer]) -> None:
    def kernel_of(name: str, tensor: Tensor) -> Assignment:
        analysis = Analysis(s, sizes, {})
        return Assignment(Group.of(analysis.describe(tensor)), Context(analysis, decisions, constants), name)

    def choose(name: str, decision: str, default: int, options: Sequence[int]) -> int:
        return decisions.choose(f"{name}.{decision}", default, options)

    def helpers(name: str) -> tuple[Choose, Callable[[Tensor], Assignment]]:
        return functools.partial(choose, name), functools.partial(kernel_of, name)

    stepped, streams = _time_dimensions(planning_of(s).plans), itertools.count()
    recomputing = Recomputing(s, sizes, dispatch.fusion_limits(), stepped)
    for position in itertools.count():
        for chain in find_streams(s, sizes, stepped):
            dispatch.stream(chain, *helpers(f"stream{next(streams)}"))
        if (found := recomputing.next()) is None:
            return
        if choose(f"tiles{position}", "recomputed", 1, [0, 1]):
            with contextlib.suppress(NotSharedError):
                dispatch.share_tiles(found, *helpers(f"tiles{position}"))


def _groups(s: Schedule, sizes: Sizes, kept: Collection[Plan] = ()) -> tuple[Analysis, list[Group]]:
    plans, everything = open_plans(s), planning_of(s).plans
    opaque = {buffer for plan in plans if not plan.definition for buffer in plan.inputs}
    opaque |= sources_of_sizes(everything) | read_by_streams(s)
    whole = {plan for plan in plans if plan.is_output or plan in kept or not opaque.isdisjoint(plan.outputs)}
    whole |= stored_around_loops(everything)
    time_dimensions = _time_dimensions(plans)
    limits = dispatch.fusion_limits()
    broadcasts = Broadcasts(plans, whole, sizes)
    free = [plan for plan in plans if plan not in kept and plan.outputs[0] not in time_dimensions]
    defined = set(plans)
    short = restate(s, free, broadcasts, sizes)
    # What that adds has work for a kernel, and stores little unless it is a huge product in pieces.
    whole |= {plan for plan in {*open_plans(s)} - defined if sizes.elements(plan.outputs[0]) < LEAST_HUGE_ELEMENTS}
    plans = open_plans(s)
    inlining = Inlining(plans, whole, sizes, limits, broadcasts.passing, short)
    for plan in inlining.inlined:
        s[tensor_of(plan.outputs[0])].compute_inline()
    whole |= stored_for_other_bodies(everything)
    analysis = Analysis(s, sizes, time_dimensions, inlining.unrolled)
    units = find_units(analysis, whole)
    stored = {buffer for plan in whole for buffer in plan.outputs}
    return analysis, find_groups(units, stored, limits)


def _time_dimensions(plans: Sequence[Plan]) -> dict[Buffer, int]:
    ops = [plan.producer for plan in plans]
    cells = [op.cell(definitions_of(ops)) for op in ops if isinstance(op, Recurrence)]
    return {output: timing.dimension for cell in cells for stage, timing in cell.items() for output in stage.outputs}


def _typical_sizes(sizes: Mapping[PrimExpr, int]) -> dict[Var, int]:
    typical = {}
    for size, value in sizes.items():
        node = expr_of(size) if isinstance(size, PrimExpr) else None
        if not isinstance(node, Var) or not hasattr(value, "__index__"):
            rule = f"sizes= maps each te.var to a whole number, not {size!r} to {value!r}."
            raise ArgumentError(user_origin("auto_schedule").explain(rule))
        typical[node] = operator.index(value)
    return typical
