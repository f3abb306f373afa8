"""Which stages are left for the general rules, once streams have been scheduled."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.walk import sources_first
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.schedule import Schedule, planning_of


def reached(roots: Sequence[Plan], by_buffer: Mapping[Buffer, Plan], ends: Collection[Plan] = ()) -> set[Plan]:
    """Some stages and all that they need, but for what only the `ends` do."""

    def sources(plan: Plan) -> list[Plan]:
        return [] if plan in ends else [by_buffer[buffer] for buffer in plan.producer.sources]

    return set(sources_first(roots, sources))


def needed_plans(s: Schedule) -> list[Plan]:
    """Without those that a primitive has left with no reader."""
    planning = planning_of(s)
    needed = reached([plan for plan in planning.plans if is_needed_anyway(plan)], planning.by_buffer)
    return [plan for plan in planning.plans if plan in needed]


def is_needed_anyway(plan: Plan) -> bool:
    return plan.is_output or not plan.definition


def streaming_plans(s: Schedule) -> list[Plan]:
    """The stages of the kernels that hold a stream, or shared tiles."""

    def root(plan: Plan) -> Plan:
        while (place := plan.attachment or plan.sharing) and place.parent is not plan:
            plan = place.parent
        return plan

    plans = planning_of(s).plans
    roots = {root(plan) for plan in plans if plan.carry or plan.sharing}
    return [plan for plan in plans if root(plan) in roots] if roots else []


def open_plans(s: Schedule) -> list[Plan]:
    finished = set(streaming_plans(s))
    return [plan for plan in needed_plans(s) if plan not in finished] if finished else planning_of(s).plans


def read_by_streams(s: Schedule) -> set[Buffer]:
    plans, by_buffer = streaming_plans(s), planning_of(s).by_buffer
    stored = {plan for plan in by_buffer.values() if not plan.inlined_by}.difference(plans)
    return {output for plan in reached(plans, by_buffer, stored) & stored for output in plan.outputs}
