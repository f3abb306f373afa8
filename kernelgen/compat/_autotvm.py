"""`tvm.autotvm`, over `kg.tune`."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kernelgen._auto.decisions import Decisions
from kernelgen._auto.logs import task as tuning
from kernelgen._auto.logs.log import Log, Record
from kernelgen._auto.logs.lookup import log_in_force
from kernelgen._core.files import PathLike
from kernelgen._core.origin import setting
from kernelgen._runtime.devices.device import device
from kernelgen.backends import resolve_target
from kernelgen.compat import _autotvm_space as space
from kernelgen.compat._autotvm_space import ConfigEntity, ConfigSpace, Entity, OtherOptionEntity
from kernelgen.compat._hardware import OldTarget
from kernelgen.compat._left_out import MissingNameError, explain
from kernelgen.errors import ArgumentError, ScheduleError
from kernelgen.graph._build.tasks import tasks_of
from kernelgen.tune import Config, Result, Template, Trial
from kernelgen.tune._session import Budget
from kernelgen.tune._spaces import RuleSpace
from kernelgen.tune._template import best_records
from kernelgen.tune._tree import Descent, Junction, following
from kernelgen.tune._tune import Settings, Subject, run, template_subject
from kernelgen.tune._writer import append, opened

_config = contextvars.ContextVar[ConfigEntity | None]("kernelgen_autotvm_config", default=None)
_applied = contextvars.ContextVar[ConfigEntity | None]("kernelgen_autotvm_applied", default=None)
_templates: dict[str, OldTemplate] = {}
_ERROR_NUMBERS = {"ok": 0, "refused": 1, "compile error": 2, "crash": 4, "error": 4, "wrong": 5, "timeout": 7}
_UNKNOWN_ERROR = 8


def get_config() -> ConfigEntity:
    config = _config.get()
    return ConfigEntity() if config is None else config


class OldTemplate:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        functools.update_wrapper(self, function)
        self._function, self.name, self.template = function, name, Template(self._with_knobs, name)
        # Of the last run.
        self.config = ConfigEntity()
        _templates[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (applied := _applied.get()) is not None:
            return self.instantiate(applied, args, kwargs)
        log = log_in_force.get()
        found = log and _config.get() is None and self.template._logged(args, kwargs, log, None)[1]
        return found or self._run(ConfigEntity(), args, kwargs)

    def instantiate(self, given: ConfigEntity, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._run(ConfigEntity(lambda name, listed: given[name] if name in given else listed[0]), args, kwargs)

    def _with_knobs(self, config: Config, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(ConfigEntity(functools.partial(_choose, config)), args, kwargs)

    def _run(self, config: ConfigEntity, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.config = config
        with setting(_config, config):
            return self._function(*args, **kwargs)


def _choose(config: Config, name: str, entities: Sequence[Entity]) -> Entity:
    """Each factor of a split is a knob of its own, so that the search can tell which splits are alike."""
    if (count := len(entities[0]._parts())) == 1:
        values = [entity._parts()[0] for entity in entities]
        chosen = config.choose(name, values[0], values)
        return next(entity for entity, value in zip(entities, values, strict=True) if value is chosen)
    for position in range(count):
        values = list(dict.fromkeys(entity._parts()[position] for entity in entities))
        chosen = config.choose(f"{name}.{position}", values[0], values)
        entities = [entity for entity in entities if entity._parts()[position] == chosen]
    return entities[0]


def template(task_name: Any, func: Callable[..., Any] | None = None) -> Any:
    if callable(task_name):  # before 0.7 it took no name
        return OldTemplate(task_name, task_name.__name__)
    return OldTemplate(func, task_name) if func else lambda function: OldTemplate(function, task_name)


class Task:
    def __init__(self, task_name: Any, args: Sequence[Any], target: Any, target_host: Any = None) -> None:
        found = task_name if isinstance(task_name, OldTemplate) else _templates.get(task_name)
        if found is None:
            raise ArgumentError(f"No template is named {task_name!r}. There are {sorted(_templates)}.")
        self._template, self.name, self.args, self.target = found, found.name, tuple(args), OldTarget(target)
        self.workload, self._subject = (self.name, *args), template_subject(found.template, args, {}, self.target)
        first = self._config_of({})
        self.config_space, self.flop = ConfigSpace(first), first.flop

    def instantiate(self, config: ConfigEntity) -> Any:
        with self.target:
            return self._template.instantiate(config, self.args, {})

    def _config_of(self, knobs: Mapping[str, int | str]) -> ConfigEntity:
        with contextlib.suppress(ScheduleError):
            self._template.template._run(
                self.args, {}, self._subject.target, Descent(Junction(), following(dict(knobs)))
            )
        return self._template.config

    def __repr__(self) -> str:
        return f"Task(func_name={self.name}, args={self.args})"


class _KernelTask(Task):
    """One kernel of a model. Its knobs are the decisions of `auto_schedule`."""

    def __init__(self, task: tuning.Task) -> None:
        self._task, self.name, self.target, self.flop = task, task.name, task.target, 2 * task.cost
        self.args = tuple(tuning.describe_shapes(task.args, task.typical).split())
        self.workload, self.config_space = (self.name, *self.args), ConfigSpace(self._config_of({}))
        self._subject = Subject(
            task.target, device(task.target), lambda on: [RuleSpace(dataclasses.replace(task, target=on), task.typical)]
        )

    def instantiate(self, config: ConfigEntity) -> Any:
        knobs = {name: entity._parts()[0] for name, entity in config._entities.items()}
        return self._task.schedule(Decisions(knobs)), list(self._task.args)

    def _config_of(self, knobs: Mapping[str, int | str]) -> ConfigEntity:
        decisions, config = Decisions(knobs), ConfigEntity()
        self._task.schedule(decisions)
        for name, decision in decisions.made.items():
            config.define_knob(name, decision.options)
            config[name] = OtherOptionEntity(decision.taken)
        return config


def extract_from_program(mod: Any, params: Any, target: Any, target_host: Any = None, ops: Any = None) -> list[Task]:
    tasks = map(_KernelTask, tasks_of(mod, resolve_target(OldTarget(target)), params))
    return [task for task in tasks if len(task.config_space) > 1]


class MeasureInput(NamedTuple):
    target: Any
    task: Any
    config: Any


class MeasureResult(NamedTuple):
    costs: tuple[float, ...]
    error_no: int


def _measured(trial: Trial | Record) -> MeasureResult:
    return MeasureResult((trial.seconds or math.inf,), _ERROR_NUMBERS.get(trial.outcome, _UNKNOWN_ERROR))


class _MeasureStep:
    """A builder or a runner. How often to run a candidate is the tuner's own business."""

    def __init__(self, timeout: float = 10, n_parallel: int | None = None, **ignored: Any) -> None:
        self.timeout, self.n_parallel = timeout, n_parallel


def _local_runner(timeout: float = 10, *ignored: Any, **also_ignored: Any) -> _MeasureStep:
    return _MeasureStep(timeout)


def _rpc_runner(*args: Any, **options: Any) -> None:
    raise MissingNameError(explain("tvm.autotvm.RPCRunner"))


def measure_option(builder: Any = "local", runner: Any = "local") -> dict[str, _MeasureStep]:
    steps = {"builder": builder, "runner": runner}
    for name, step in steps.items():
        if step != "local" and not isinstance(step, _MeasureStep):
            raise ArgumentError(f'The {name} is "local" or a Local{name.title()}, and not {step!r}.')
    return {name: _MeasureStep() if step == "local" else step for name, step in steps.items()}


class _LogToFile(NamedTuple):
    path: PathLike


class _ProgressBar:
    def __init__(self, total: int = 0, prefix: str = "", si_prefix: str = "G") -> None:
        """The tuner draws its own."""


def log_to_file(file_out: Any, protocol: str = "json") -> _LogToFile:
    return _LogToFile(file_out if isinstance(file_out, str | os.PathLike) else file_out.name)


class Tuner:
    _search = "guided"

    def __init__(self, task: Task, *ignored: Any, **also_ignored: Any) -> None:
        self.task, self.best_flops = task, 0.0
        self.best_config: ConfigEntity | None = None
        self.result: Result | None = None

    def load_history(self, data_set: Any, min_seed_records: int = 0) -> None:
        """A run resumes from its log by itself."""

    def tune(
        self,
        n_trial: int,
        measure_option: Mapping[str, _MeasureStep],
        early_stopping: int | None = None,
        callbacks: Iterable[Any] = (),
        si_prefix: str = "G",
    ) -> None:
        start, task, callbacks = time.monotonic(), self.task, list(callbacks)
        builder, runner = measure_option["builder"], measure_option["runner"]

        def tell(trial: Trial) -> None:
            for callback in filter(callable, callbacks):
                callback(self, [MeasureInput(task.target, task, task._config_of(trial.knobs))], [_measured(trial)])

        settings = Settings(
            Budget(trials=max(n_trial, 1), patience=early_stopping or math.inf),
            logs=[callback.path for callback in callbacks if isinstance(callback, _LogToFile)],
            workers=builder.n_parallel,
            timeout=builder.timeout + runner.timeout,
            search=self._search,
            progress=any(isinstance(callback, _ProgressBar) for callback in callbacks),
            on_trial=tell,
        )
        self.result = run(task._subject, settings, start)
        self.best_config = task._config_of(self.result.best.knobs)
        self.best_flops = task.flop / self.result.best.seconds


class RandomTuner(Tuner):
    _search = "random"


class GridSearchTuner(Tuner):
    _search = "grid"


def apply_history_best(records: PathLike | None) -> contextlib.AbstractContextManager[Any]:
    return _BestOfLog(None if records is None else Log(records))


class _BestOfLog(contextlib.ExitStack):
    def __init__(self, log: Log | None) -> None:
        super().__init__()
        self._log = log

    def __enter__(self) -> _BestOfLog:
        self.enter_context(setting(log_in_force, self._log))
        return self

    def query(self, target: Any, workload: Sequence[Any]) -> ConfigEntity:
        name, *args = workload
        if name not in _templates:
            raise ArgumentError(f"No template is named {name!r}. A model's kernels are looked up by its build.")
        with OldTarget(target), setting(log_in_force, self._log):
            _templates[name](*args)
        return _templates[name].config


def load_from_file(filepath: PathLike) -> Iterator[tuple[MeasureInput, MeasureResult]]:
    trials = [record for record in Log(filepath).records if record.kind == "trial"]
    return ((MeasureInput(each.key.target, each.name, dict(each.knobs)), _measured(each)) for each in trials)


def pick_best(in_file: PathLike, out_file: PathLike) -> None:
    by_key: dict[tuning.Key, list[Record]] = {}
    for record in Log(in_file).records:
        by_key.setdefault(record.key, []).append(record)
    append(opened(out_file).path, [best for records in by_key.values() for best in best_records(records)[:1]])


def namespaces() -> dict[str, dict[str, Any]]:
    classes = ("AnnotateEntity", "InstantiationError", "OtherOptionEntity", "ReorderEntity", "SplitEntity")
    knobs = {name: getattr(space, name) for name in (*classes, "ConfigEntity", "ConfigSpace")}
    knobs["FallbackConfigEntity"] = ConfigEntity
    history = {"ApplyHistoryBest": apply_history_best, "ApplyConfig": functools.partial(setting, _applied)}
    tasks = {"Task": Task, "create": Task, "get_config": get_config, "template": template, **knobs, **history}
    measure: dict[str, Any] = {"LocalBuilder": _MeasureStep, "LocalRunner": _local_runner, "RPCRunner": _rpc_runner}
    measure |= {"MeasureInput": MeasureInput, "MeasureResult": MeasureResult, "measure_option": measure_option}
    tuners = dict.fromkeys(("Tuner", "GATuner", "XGBTuner", "DropletTuner"), Tuner)
    callbacks = {"log_to_file": log_to_file, "progress_bar": _ProgressBar}
    return {
        "tvm.autotvm": tasks | measure | {"apply_history_best": apply_history_best},
        "tvm.autotvm.callback": callbacks,
        "tvm.autotvm.measure": measure,
        "tvm.autotvm.record": {"load_from_file": load_from_file, "pick_best": pick_best},
        "tvm.autotvm.task": tasks | {"extract_from_program": extract_from_program},
        "tvm.autotvm.task.space": knobs,
        "tvm.autotvm.tuner": tuners | {"GridSearchTuner": GridSearchTuner, "RandomTuner": RandomTuner},
        "tvm.autotvm.tuner.callback": callbacks,
    }
