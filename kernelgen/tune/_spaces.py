"""Where candidates come from: the decisions of `auto_schedule`, or a template's knobs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelgen._auto.driver import schedule_automatically
from kernelgen._auto.logs.log import Record
from kernelgen._auto.logs.lookup import chosen_schedule
from kernelgen._auto.logs.recipe import Json, is_computed, pack
from kernelgen._auto.logs.task import Task, describe_shapes, outputs_of, schedule_digest
from kernelgen._core.dtype import Number
from kernelgen._core.ir.expr import Var
from kernelgen._core.target.target import Target
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.expression import PrimExpr, held_node
from kernelgen._language.tensor.producers import host_variables
from kernelgen._language.tensor.tensor import producers_behind
from kernelgen.errors import ArgumentError, KernelgenError
from kernelgen.tune._template import Template
from kernelgen.tune._tree import Descent, Junction, Knobs, following

# For a float that no example gives.
_ANY_FLOAT = 0.75


@dataclass
class Candidate:
    name: str
    schedule: Schedule
    args: Sequence[Any]
    values: Mapping[Var, Number]
    constants: Sequence[int] = ()
    knobs: Knobs = field(default_factory=dict)

    @functools.cached_property
    def recipe(self) -> Json:
        return pack(self.name, self.schedule, self.args, self.values, self.constants)

    @functools.cached_property
    def id(self) -> str:
        return schedule_digest(self.schedule, self.args)

    @property
    def signature(self) -> tuple[Any, ...]:
        """Candidates that take the same arguments must compute the same."""
        return describe_shapes(self.args, self.values), *map(is_computed, self.args)


class Space(ABC):
    name: str
    definition: str
    shapes: str
    # Whether the default is the work of rules. It then has to run, and the search stays near it.
    is_default_good: bool
    # The bytes of each input, if the user gave any.
    examples: Sequence[bytes] = ()
    count: int = 1
    cost: float = 1.0

    @functools.cached_property
    def examples_id(self) -> list[str]:
        return [hashlib.sha256(example).hexdigest() for example in self.examples]

    @abstractmethod
    def make(self, walk: Descent) -> Candidate: ...

    @abstractmethod
    def witnesses(self, candidate: Candidate) -> list[Json]:
        """Schedules of a candidate's definition whose whole outputs others are compared with, the best first."""

    @abstractmethod
    def remake(self, record: Record) -> Candidate | None:
        """The candidate of a record, if it can still be made."""

    def with_trace(self, choice: Record, winner: Candidate) -> Record:
        """A choice as it is logged."""
        return choice


class RuleSpace(Space):
    is_default_good = True

    def __init__(self, task: Task, values: Mapping[Var, Number], examples: Sequence[bytes] = ()) -> None:
        self._task, self._values, self.examples = task, _completed(values, task.name, task.outputs, task.args), examples
        self.name, self.definition, self.count, self.cost = task.name, task.definition, task.count, task.cost
        self.shapes = describe_shapes(task.args, self._values)

    def make(self, walk: Descent) -> Candidate:
        return self._candidate(self._task.schedule(walk), walk.taken)

    def witnesses(self, candidate: Candidate) -> list[Json]:
        return [candidate.recipe]

    def remake(self, record: Record) -> Candidate | None:
        with contextlib.suppress(KernelgenError):
            return self._candidate(chosen_schedule(record, self._task), dict(record.knobs))
        return None

    def with_trace(self, choice: Record, winner: Candidate) -> Record:
        traced = dataclasses.replace(choice, trace=winner.recipe["trace"])
        # One that holds code cannot be read back.
        return traced if choice.schedule != choice.baseline and self.remake(traced) else choice

    def _candidate(self, schedule: Schedule, knobs: Knobs) -> Candidate:
        return Candidate(self.name, schedule, self._task.args, self._values, self._task.constant_positions, knobs)


class TemplateSpace(Space):
    is_default_good = False

    def __init__(self, template: Template, args: Sequence[Any], kwargs: Mapping[str, Any], target: Target) -> None:
        self._run = functools.partial(template._run, args, kwargs, target)
        self.name, self._target = template.name, target
        self.definition, self.shapes = template._identify(args, kwargs, target)

    def make(self, walk: Descent) -> Candidate:
        schedule, args = self._run(walk)
        values = _completed({}, self.name, outputs_of(schedule), args)
        return Candidate(self.name, schedule, args, values, (), walk.taken)

    def witnesses(self, candidate: Candidate) -> list[Json]:
        # A template may tensorize wrongly, which the rules' own schedule would show.
        with contextlib.suppress(KernelgenError):
            automatic = schedule_automatically(list(filter(is_computed, candidate.args)), self._target)
            return [pack(self.name, automatic, candidate.args, candidate.values), candidate.recipe]
        return [candidate.recipe]

    def remake(self, record: Record) -> Candidate | None:
        with contextlib.suppress(KernelgenError):
            candidate = self.make(Descent(Junction(), following(dict(record.knobs))))
            if candidate.id == record.schedule:
                return candidate
        return None


def _completed(
    values: Mapping[Var, Number], name: str, outputs: Sequence[Any], args: Sequence[Any]
) -> dict[Var, Number]:
    scalars = [node for arg in args if isinstance(arg, PrimExpr) and isinstance(node := held_node(arg), Var)]
    completed = dict(values)
    for var in [*host_variables(producers_behind(outputs)), *scalars]:
        if var not in completed and not var.dtype.is_float:
            raise ArgumentError(f"{name} cannot be timed, since {var.name} has no value. Tune it with fixed sizes.")
        completed.setdefault(var, _ANY_FLOAT)
    return completed
