"""The primitives that made a schedule, in order, so that they can be printed, stored and replayed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from kernelgen._core.ir.expr import Var
from kernelgen._core.ir.walk import variables
from kernelgen._language.tensor.axis import TAG_VARIABLES, Axis, IterVar, axis_of
from kernelgen._language.tensor.expression import ExprLike
from kernelgen._language.tensor.tensor import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])

# Where a stage lists its axes, as the attributes that lead there.
AXIS_LISTS = ("op.axis", "op.reduce_axis", "leaf_iter_vars")
PRIMITIVES: set[str] = set()


class Step(NamedTuple):
    """A call of a primitive, or a look at one of `AXIS_LISTS`. Every axis that a step takes is an earlier result."""

    # None for a primitive of the schedule itself.
    stage: Any
    action: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


class Trace:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.is_in_primitive = False
        self._known: set[Axis | Var] = set()

    def add(self, steps: Sequence[Step]) -> None:
        self.steps += steps
        for step in steps:
            self._known.update(_axes_and_variables(step.result))

    def looks_for(self, arguments: Sequence[Any], stages: Callable[[], Sequence[Any]]) -> list[Step]:
        """The steps that would make the axes in some arguments known."""
        missing = {each for value in flattened(arguments) for each in _used(value)} - self._known
        looks: list[Step] = []
        for stage in stages() if missing else ():
            for path in AXIS_LISTS:
                if found := missing.intersection(_axes_and_variables(axes := listed_axes(stage, path))):
                    looks.append(Step(stage, path, (), {}, axes))
                    missing -= found
            if not missing:
                break
        return looks


def recorded(method: Method) -> Method:
    """Makes a method of a stage or a schedule a primitive. A call is recorded unless it is refused or nested."""
    PRIMITIVES.add(method.__name__)

    @functools.wraps(method)
    def call(self: Any, *args: Any, **options: Any) -> Any:
        schedule = getattr(self, "_schedule", self)
        trace, stage = schedule._planning.trace, None if self is schedule else self  # noqa: SLF001
        if trace.is_in_primitive:
            return method(self, *args, **options)
        given = [*args, *options.values()]
        looks = trace.looks_for(given, lambda: _likeliest_first(schedule, [stage, *flattened(given)]))
        trace.is_in_primitive = True
        try:
            result = method(self, *args, **options)
        finally:
            trace.is_in_primitive = False
        named = {name: _copied(value) for name, value in options.items()}
        trace.add([*looks, Step(stage, method.__name__, _copied(args), named, _copied(result))])
        return result

    return cast(Method, call)


def listed_axes(stage: Any, path: str) -> list[IterVar]:
    return list(functools.reduce(lambda owner, name: getattr(owner, name, ()), path.split("."), stage))


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from flattened(item)
    elif value is not None:
        yield value


def _likeliest_first(schedule: Any, values: Sequence[Any]) -> list[Any]:
    stages = schedule.stages
    mentioned = [value for value in values if isinstance(value, type(stages[0]))]
    return [*mentioned, *(schedule[value] for value in values if value in schedule), *stages]


def _copied(value: Any) -> Any:
    """The caller may change a list afterwards."""
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    return list(map(_copied, value)) if isinstance(value, list) else value


def _axes_and_variables(result: Any) -> list[Axis | Var]:
    axes = [axis_of(value) for value in flattened(result) if isinstance(value, IterVar)]
    return [*axes, *(axis.var for axis in axes)]


def _used(value: object) -> list[Axis | Var]:
    if isinstance(value, IterVar):
        return [] if axis_of(value).kind == "thread" else [axis_of(value)]
    if isinstance(value, ExprLike) and not isinstance(value, Tensor) and (node := getattr(value, "_node", None)):
        return [var for var in variables(node) if var.dtype.is_index and var not in TAG_VARIABLES.values()]
    return []
