"""`tune`, and what it makes of a function, a model or a template."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from kernelgen._auto.logs.log import Record
from kernelgen._auto.logs.task import Task, describe_device
from kernelgen._core.files import PathLike
from kernelgen._core.progress import Progress
from kernelgen._core.target.target import Target, TargetLike
from kernelgen._jit.function import Jitted, jit
from kernelgen._runtime.devices.device import Device, device
from kernelgen.backends import resolve_target
from kernelgen.errors import ArgumentError
from kernelgen.tune._lab import Lab
from kernelgen.tune._result import Result, Trial
from kernelgen.tune._samplers import METHODS, Sampler
from kernelgen.tune._search import Search
from kernelgen.tune._session import Budget, Session
from kernelgen.tune._spaces import RuleSpace, Space, TemplateSpace
from kernelgen.tune._template import Template
from kernelgen.tune._writer import append, opened

_DEFAULT_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Subject:
    target: Target
    device: Device
    # Given the target of the device that the workers have.
    spaces: Callable[[Target], Sequence[Space]]
    adopt: Callable[[Record], None] | None = None


@dataclasses.dataclass(frozen=True)
class Settings:
    budget: Budget
    # The first is resumed from, and all are written.
    logs: Sequence[PathLike] = ()
    executor: Executor | None = None
    workers: int | None = None
    timeout: float = 15
    search: str = "guided"
    seed: int = 0
    progress: bool = False
    on_trial: Callable[[Trial], None] = lambda trial: None


def tune(
    subject: Any,
    /,
    *args: Any,
    trials: int | None = None,
    seconds: float | None = None,
    log: PathLike | None = None,
    executor: Executor | None = None,
    target: TargetLike | Device | None = None,
    kwargs: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    sizes: Mapping[Any, int] | None = None,
    workers: int | None = None,
    timeout: float = 15,
    search: str = "guided",
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Searches for a faster schedule, among those that are seen to be right.

    `subject` is a jitted function with example arguments, a template with its arguments, or a model with its
    `params`. The run ends after `trials` or `seconds`, by default 60 s. It is appended to `log`, and resumes from it.
    `timeout` limits each step of a trial, and `workers` is how many are in flight, here or on the `executor`.
    """
    start = time.monotonic()
    for name, value in {"trials": trials, "workers": workers, "seconds": seconds, "timeout": timeout}.items():
        kind = numbers.Integral if name in ("trials", "workers") else numbers.Real
        if (value is not None or name == "timeout") and not (isinstance(value, kind) and 0 < float(value) < math.inf):
            raise ArgumentError(
                f"{name}= takes a {'whole ' * (kind is numbers.Integral)}number above 0, not {value!r}."
            )
    if search not in METHODS:
        raise ArgumentError(f"search= is one of {', '.join(map(repr, METHODS))}, not {search!r}.")
    if _is_model(subject):
        if args or kwargs:
            raise ArgumentError("A model is tuned without examples. Give its weights as params=.")
        found = _model(subject, target, params, sizes)
    elif params is not None or sizes is not None:
        raise ArgumentError("params= and sizes= are for a model. Give a function's keywords as kwargs=.")
    elif isinstance(subject, Template):
        found = template_subject(subject, args, kwargs or {}, target)
    else:
        found = _function(subject, args, kwargs or {}, target)
        log = getattr(subject, "_log", None) if log is None else log
    budget = Budget(trials or math.inf, seconds or (math.inf if trials else _DEFAULT_SECONDS))
    logs = [] if log is None else [log]
    return run(found, Settings(budget, logs, executor, workers, timeout, search, seed, progress), start)


def run(subject: Subject, settings: Settings, start: float) -> Result:
    logs = [opened(path) for path in settings.logs]

    def write(record: Record) -> None:
        for each in logs:
            append(each.path, [record])

    def show(share: float) -> None:
        progress.say(f"tuning, {session.spent} trials, best so far {session.best_speedup:.2f}x", share)

    def observe(trial: Trial) -> None:
        settings.on_trial(trial)
        show(session.share_spent)

    lab = Lab(settings.executor, settings.workers, settings.timeout)
    with contextlib.closing(lab), Progress(settings.progress) as progress:
        spaces = subject.spaces(lab.locate(subject.target, subject.device))
        searches = [
            Search(space, lab, Sampler(settings.search, settings.seed, space.is_default_good), write)
            for space in spaces
        ]
        session = Session(searches, lab, settings.budget, start)
        result = session.run(logs[0] if logs else None, observe)
        show(1)
    if subject.adopt and result.device == describe_device(subject.device):
        subject.adopt(result.best._choice)
    if settings.progress:
        print(result, file=sys.stderr)
    return result


def template_subject(template: Template, args: Sequence[Any], kwargs: Mapping[str, Any], target: Any) -> Subject:
    resolved = resolve_target(target)
    where = target if isinstance(target, Device) else device(resolved)
    return Subject(resolved, where, lambda found: [TemplateSpace(template, args, kwargs, found)])


def _function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], target: Any) -> Subject:
    if not callable(function):
        raise ArgumentError(f"tune takes a jitted function, a template or a model, not {function!r}.")
    if isinstance(function, Jitted) and target is not None:
        raise ArgumentError(f"{function.__name__} is tuned for its own target. Give target= to kg.jit.")
    jitted = function if isinstance(function, Jitted) else jit(function, target)
    task, values, inputs = jitted._example(args, kwargs)
    hosted = (np.asarray(array) for array in inputs)
    examples = [array.astype(array.dtype.newbyteorder("="), copy=False).tobytes() for array in hosted]

    def spaces(found: Target) -> list[Space]:
        return [RuleSpace(dataclasses.replace(task, target=found), values, examples)]

    return Subject(task.target, task.device, spaces, lambda choice: jitted._adopt(task, choice))


def _is_model(subject: object) -> bool:
    from kernelgen import graph  # which the workers, who import this package too, do without

    return isinstance(subject, graph.IRModule | graph.Function | graph.Expr)


def _model(model: Any, target: Any, params: Mapping[str, Any] | None, sizes: Mapping[Any, int] | None) -> Subject:
    from kernelgen.graph._build.tasks import tasks_of

    resolved = resolve_target(target)

    def spaces(found: Target) -> list[Space]:
        merged, names = dict[str, Task](), Counter[str]()
        for task in tasks_of(model, found, params, sizes):
            if (first := merged.get(definition := task.definition)) is None:
                names[task.name] += 1
                name = task.name if names[task.name] == 1 else f"{task.name}_{names[task.name]}"
                first = dataclasses.replace(task, name=name, count=0)
            merged[definition] = dataclasses.replace(first, count=first.count + task.count)
        if not merged:
            raise ArgumentError("This model has no kernel to tune.")
        return [RuleSpace(task, task.typical) for task in merged.values()]

    return Subject(resolved, target if isinstance(target, Device) else device(resolved), spaces)
