"""The stages that must be stored because of where they stand beside a loop."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._auto.analysis.sizes import operations_in
from kernelgen._auto.loops import costs
from kernelgen._core.ir.expr import Buffer
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.planning import paths_of
from kernelgen._language.tensor.control import Loop, Path


def stored_around_loops(plans: Sequence[Plan]) -> set[Plan]:
    """What must not be inlined into a loop, whose every pass would compute it, or past one that changes its input."""
    paths, kept = paths_of(plans), set[Plan]()
    if not any(paths.values()):
        return kept
    readers, cost = _readers(plans), dict[Buffer, int]()
    plain = [(plan, plan.definition) for plan in plans if plan.definition and not plan.definition.reduction]
    for plan, definition in plain:
        own = operations_in(definition.values) + sum(cost.get(buffer, 0) for buffer in definition.inputs)
        is_repeated = any(depth_of(paths[reader]) > depth_of(paths[plan]) for reader in readers[plan])
        # A C compiler moves a scalar that reads no memory out of the loop by itself.
        if is_repeated and own > costs.MAX_REPEATED_OPERATIONS and (definition.axes or definition.inputs):
            kept.add(plan)
        else:
            cost.update(dict.fromkeys(plan.outputs, own))
    for loop in (plan for plan in plans if isinstance(plan.producer, Loop)):
        stale, later = set(loop.producer.overwrites.values()), {plan for plan in plans if loop.producer in paths[plan]}
        for plan in plans:
            later.update(readers[plan] if plan in later or plan is loop else ())
        for plan, definition in plain:
            if plan not in later and plan not in kept and not stale.isdisjoint(definition.inputs):
                stale.update(plan.outputs)
                kept.update([plan] if not later.isdisjoint(readers[plan]) else ())
    return kept


def stored_for_other_bodies(plans: Sequence[Plan]) -> set[Plan]:
    """Once stages are inlined: those that must not share a kernel with their readers, which run in another body."""
    paths, readers, places = paths_of(plans), _readers(plans), dict[Plan, set[Path]]()
    for plan in reversed(plans) if any(paths.values()) else ():
        places[plan] = {path for each in readers[plan] for path in (places[each] if each.inlined_by else [paths[each]])}
    return {plan for plan, found in places.items() if plan.definition and not plan.inlined_by and found - {paths[plan]}}


def _readers(plans: Sequence[Plan]) -> dict[Plan, list[Plan]]:
    owners = {output: plan for plan in plans for output in plan.outputs}
    readers: dict[Plan, list[Plan]] = {plan: [] for plan in plans}
    for plan in plans:
        for buffer in plan.inputs:
            readers[owners[buffer]].append(plan)
    return readers


def depth_of(path: Path) -> int:
    return sum(loop.arm is None for loop in path)
