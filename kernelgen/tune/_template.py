"""Schedules that are written by hand, with knobs."""

from __future__ import annotations

import contextvars
import functools
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from kernelgen._auto.logs.log import Log, Record, standing_choices
from kernelgen._auto.logs.lookup import applicable
from kernelgen._auto.logs.task import describe_shapes, outputs_of, short_digest
from kernelgen._core.files import PathLike
from kernelgen._core.origin import user_origin
from kernelgen._core.target.target import Target, TargetLike
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.stored import fingerprint
from kernelgen._runtime.devices.device import Device, device
from kernelgen.backends import resolve_target
from kernelgen.errors import ArgumentError, KernelgenError, ScheduleError
from kernelgen.tune._tree import Descent, Junction, Value, following

Option = TypeVar("Option")
Scheduled = tuple[Schedule, list[Any]]


class Config:
    """What a template asks for the values of its knobs."""

    def __init__(self, walk: Descent) -> None:
        self._walk = walk

    def choose(self, name: str, default: Option, options: Iterable[Option]) -> Option:
        """`default`, unless a tuner or a log picks another of the options. They may depend on earlier choices."""
        listed = list(options)
        if not any(option is default or _label(option, 0) == _label(default, 1) for option in listed):
            listed.append(default)
        by_label = {_label(option, position): option for position, option in enumerate(listed)}
        usual = next((label for label, option in by_label.items() if option is default), _label(default, 0))
        return by_label[self._walk.choose(str(name), usual, by_label)]

    def reject(self, reason: str) -> NoReturn:
        """Drops the candidate before it is compiled."""
        raise ScheduleError(user_origin("reject").explain(str(reason)))


class Template:
    """A function from a `Config` and its own arguments, to a schedule and the arguments of its build."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        if not callable(function):
            raise ArgumentError(f"A template is a function, not {function!r}.")
        functools.update_wrapper(self, function)
        self._function, self.name = function, name or str(getattr(function, "__name__", "template"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Scheduled:
        """With every knob at its default."""
        return self._run(args, kwargs, None, Descent(Junction(), following({})))

    def tuned(
        self, /, *args: Any, log: PathLike, target: TargetLike | Device | None = None, **kwargs: Any
    ) -> Scheduled:
        """With the best knobs that a log has for these arguments, this target and its device."""
        resolved, found = self._logged(args, kwargs, Log(log), target)
        return found or self._run(args, kwargs, resolved, Descent(Junction(), following({})))

    def __repr__(self) -> str:
        return f"<template {self.name}>"

    def _logged(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], log: Log, target: Any
    ) -> tuple[Target, Scheduled | None]:
        logged = (record.key.target for record in reversed(log.records) if record.name == self.name)
        resolved = resolve_target(target or Target.current() or next(logged, None))
        definition, _ = self._identify(args, kwargs, resolved)
        if log.records and not log.records_of(definition):
            log.warn(f"It has no record of {self.name} with this definition, so the default knobs are used.")
        where = target if isinstance(target, Device) else device(resolved)
        for record in best_records(applicable(log, self.name, definition, resolved, where)):
            walk = Descent(Junction(), following(dict(record.knobs)))
            try:
                scheduled = self._run(args, kwargs, resolved, walk)
                if walk.taken == record.knobs:
                    return resolved, scheduled
                reason = "the template has other knobs now."
            except KernelgenError as error:
                reason = str(error)
            log.warn(f"Its knobs for {self.name} no longer apply, and are skipped: {reason}")
        return resolved, None

    def _identify(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: Target) -> tuple[str, str]:
        """The definition and the shapes that its records are filed under."""
        given = [self.name, [_label(arg, 0) for arg in args], sorted((k, _label(v, 0)) for k, v in kwargs.items())]
        try:
            schedule, tensors = self._run(args, kwargs, target, Descent(Junction(), following({})))
        except ScheduleError:
            return short_digest(given), ""
        return short_digest([given, fingerprint(outputs_of(schedule), tensors)]), describe_shapes(tensors, {})

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: Target | None, walk: Descent) -> Scheduled:
        def run() -> Any:
            if target is not None:
                target.__enter__()  # only in this copy of the context
            try:
                return self._function(Config(walk), *args, **kwargs)
            except AssertionError as error:
                raise ScheduleError(f"An assertion in {self.name} failed. {error}".strip()) from error

        match contextvars.copy_context().run(run):
            case Schedule() as schedule, list() | tuple() as tensors:
                return schedule, list(tensors)
            case other:
                raise ArgumentError(f"{self.name} must return a schedule and a list of tensors, not {other!r}.")


def template(function: Callable[..., Any]) -> Template:
    """Makes `function(config, *args)`, which returns a schedule and the arguments of its build, tunable."""
    return Template(function)


def best_records(records: Sequence[Record]) -> list[Record]:
    """The standing choices or, where no run has finished, the best trial: a template's default is no safer."""
    latest = {record.schedule: record for record in records}.values()
    timed = [record for record in latest if record.outcome == "ok"]
    return standing_choices(records) or sorted(timed, key=lambda record: -(record.speedup or 0))[:1]


def _label(option: object, position: int) -> Value:
    """How a log spells an option. Anything that might be code goes by its position."""
    if isinstance(option, numbers.Integral):
        return int(option)
    if isinstance(option, str) and re.fullmatch(r"[\w.+-]{1,40}", option):
        return option
    if option is None or isinstance(option, float):
        return str(option)
    if isinstance(option, tuple | list):
        return f"({', '.join(str(_label(item, position)) for item in option)})"
    return f"#{position}"
