"""All that a schedule has decided, as a plain record. `Schedule` and `Stage` are its faces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.trace import Trace
from kernelgen._language.tensor.control import Path, find_paths
from kernelgen._language.tensor.producers import Producer, definitions_of, host_variables, producers_first
from kernelgen._language.tensor.recurrence import Recurrence


class Planning:
    def __init__(self, outputs: Sequence[Producer]) -> None:
        self.outputs, self.trace = list(outputs), Trace()
        # Producers first.
        self.plans: list[Plan] = []
        # In the order in which the stages were made.
        self.by_buffer: dict[Buffer, Plan] = {}
        # If rules made it: after how many steps they ended, and how to make the schedule for another target.
        self.rules: tuple[int, Callable[[Any], Any]] | None = None
        producers = producers_first(outputs)
        needed = {
            definition: each.is_running(definition, rows)
            for each in producers
            if isinstance(each, Recurrence)
            for definition, rows in each.cell(definitions_of(producers)).items()
        }
        paths = find_paths(producers, [buffer for each in outputs for buffer in each.outputs])
        for each in producers:
            self.insert(len(self.plans), Plan.default(each, each in self.outputs, needed, paths[each]))

    def insert(self, position: int, plan: Plan) -> None:
        self.plans.insert(position, plan)
        self.by_buffer.update(dict.fromkeys(plan.outputs, plan))

    def move_after(self, last: Plan, plans: Sequence[Plan]) -> None:
        """Moves some earlier plans behind `last`, along with all that must follow them."""
        end, moved = self.plans.index(last) + 1, list[Plan]()
        for plan in self.plans[: end - 1]:
            if plan in plans or any(self.by_buffer[buffer] in moved for buffer in plan.inputs):
                moved.append(plan)
        self.plans[:end] = [*(plan for plan in self.plans[:end] if plan not in moved), *moved]

    def remaker(self, steps: int | None = None) -> Callable[[Any], Any] | None:
        """None unless it is as rules left it, now or after so many steps."""
        return self.rules[1] if self.rules and self.rules[0] == (steps or len(self.trace.steps)) else None

    def findable(self) -> list[Buffer | Var]:
        """What `Schedule.find` chooses from. Primitives only add to its end."""
        return [*self._variables, *self.by_buffer]

    @functools.cached_property
    def _variables(self) -> list[Var]:
        return host_variables(producers_first(self.outputs))


def paths_of(plans: Sequence[Plan], arguments: Collection[Buffer] = ()) -> dict[Plan, Path]:
    """The loops around each stage, as a schedule has left them."""
    results = [buffer for plan in plans for buffer in plan.outputs if plan.is_output or buffer in arguments]
    added = {plan.producer for plan in plans if plan.definition and not plan.reads}
    paths = find_paths([plan.producer for plan in plans], results, added)
    return {plan: paths[plan.producer] for plan in plans}


def sources_of_sizes(plans: Sequence[Plan]) -> set[Buffer]:
    """The scalars that sizes are read from, and so must be stored."""
    return {var.source for plan in plans for var in plan.producer.varyings if var.source}
