"""Compiles a model's tasks, several at a time. Run as a program, it is one of the processes that help."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from kernelgen._core.origin import PACKAGE_FOLDER
from kernelgen._auto import dispatch
from kernelgen._compiler.cached_build import CachedBuild
from kernelgen._compiler.export.contents import target_fields
from kernelgen._compiler.fitting import within_driver_limits
from kernelgen._core.ir.program import Program
from kernelgen._core.origin import automatic_calls
from kernelgen._compiler.preparation import split_constant_work
from kernelgen._runtime.devices.device import device
from kernelgen._runtime.calls.module import Module
from kernelgen._language.schedule.replay import replay, trace_to_json
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._core.target.dispatch import GenericFunction
from kernelgen._core.target.target import Target
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen._language.tensor.stored import definition_from_json, definition_to_json
from kernelgen._auto.logs.log import Log
from kernelgen._auto.logs.lookup import tuned_schedule
from kernelgen._auto.logs.task import Task
from kernelgen.errors import KernelgenError
from kernelgen.graph._passes.folding import host_target
from kernelgen.graph._build.progress import Progress

# Starting a process takes about as long as generating two small kernels.
_LEAST_TASKS_FOR_HELPERS = 6
_MOST_HELPERS = 16
_EACH_CALL = "each call"


class Compiled(NamedTuple):
    # Takes the task's arguments, and then the weights that `once` makes.
    each_call: Module
    once: Module | None


class _Job:
    def __init__(self, task: Task, identity: str, schedule: Schedule | None) -> None:
        self.task, self._identity, self._schedule = task, identity, schedule
        key = f"{identity} {_typical(task)}"
        self.build = CachedBuild(schedule or task.schedule, task.args, task.target, task.name, key)

    def generate(self, host: Target) -> Compiled:
        task, constants = self.task, {tensor._buffer for tensor in self.task.constants}

        def once(program: Program) -> Program:
            return split_constant_work(program, constants)[0] or program

        with automatic_calls():
            each_call = self.build.module(_EACH_CALL, lambda program: split_constant_work(program, constants)[1])
            has_once = len(each_call._artifacts[0].default.program.params) > len(task.args)
            return Compiled(each_call, self.build.module("once", once, host) if has_once else None)

    def fitted(self, first: Compiled, host: Target) -> Compiled:
        def again(smaller: Target) -> Compiled:
            task = replace(self.task, target=smaller)
            return _Job(task, self._identity, _chosen_schedule(task, None)).generate(host)

        target = self.task.target
        return within_driver_limits(first, again, lambda built: built.each_call._artifacts[0], target, device(target))

    def to_json(self, host: Target) -> str:
        task = self.task
        targets = [target_fields(task.target), target_fields(host)]
        trace = self._schedule and trace_to_json(self._schedule, task.args)
        stored = [definition_to_json(task.outputs, task.args), trace]
        return json.dumps([task.name, self._identity, task.constant_positions, _typical(task), *targets, *stored])

    @classmethod
    def from_json(cls, line: str) -> tuple[_Job, Target]:
        name, identity, constants, sizes, target, host, definition, trace = json.loads(line)
        outputs, args = definition_from_json(definition)
        weights: list[Any] = [args[position] for position in constants]
        typical = dict(zip(_scalars(args), sizes, strict=True))
        task = Task(name, outputs, args, Target(target), weights, typical=typical)
        with task.target, automatic_calls():
            return cls(task, identity, trace and replay(trace, outputs, args)), Target(host)


def _scalars(args: Sequence[Any]) -> list[Any]:
    return [arg._node for arg in args if isinstance(arg, PrimExpr)]


def _typical(task: Task) -> list[int]:
    return [task.typical[size] for size in _scalars(task.args)]


def _chosen_schedule(task: Task, log: Log | None) -> Schedule | None:
    """None where kernelgen's own rules decide, so that the schedule follows from the task."""
    if log and (tuned := tuned_schedule(log, task)):
        return tuned
    with task.target:
        rules = [each.get_packed_func() for each in vars(dispatch).values() if isinstance(each, GenericFunction)]
    return None if all(str(rule.__module__).startswith("kernelgen.") for rule in rules) else task.schedule()


def compile_tasks(tasks: Mapping[str, Task], log: Log | None, progress: Progress) -> dict[str, Compiled]:
    """By identity. Helpers only fill the cache, so a build is the same without them, and gives the same errors."""
    host, jobs = host_target(), dict[str, _Job]()
    for identity, task in progress.over(list(tasks.items()), "scheduling kernels"):
        jobs[identity] = _Job(task, identity, _chosen_schedule(task, log))
    missing = [job for job in jobs.values() if not job.build.has(_EACH_CALL)]
    cores = _cores()
    if len(missing) >= _LEAST_TASKS_FOR_HELPERS and cores > 1 and sys.executable and not hasattr(sys, "frozen"):
        missing.sort(key=lambda job: -job.task.cost)
        _with_helpers([job.to_json(host) for job in missing], min(cores, len(missing) // 2), progress)
    with ThreadPoolExecutor(cores) as pool:
        compiled, loading = {}, []
        for identity, job in progress.over(list(jobs.items()), "generating kernels"):
            compiled[identity] = job.generate(host)
            loading.append(pool.submit(_load, compiled[identity]))
        for future in progress.over(loading, "loading kernels"):
            future.result()
    return {identity: jobs[identity].fitted(first, host) for identity, first in compiled.items()}


def _cores() -> int:
    return min(device("cpu").multi_processor_count, _MOST_HELPERS)


def _load(compiled: Compiled) -> None:
    """Compiles source for the device, if that is present and can run it. If not, the first run says why."""
    for module in filter(None, compiled):
        if (where := device(module._target)).exist:
            with contextlib.suppress(KernelgenError):
                module[module.entry_name]._executor(where).kernels()


def _with_helpers(lines: Sequence[str], count: int, progress: Progress) -> None:
    helpers: list[subprocess.Popen[str]] = []
    idle: queue.SimpleQueue[subprocess.Popen[str]] = queue.SimpleQueue()

    def hand_over(line: str) -> None:
        helper = idle.get()
        assert helper.stdin and helper.stdout
        with contextlib.suppress(OSError, ValueError):
            print(line, file=helper.stdin, flush=True)
            helper.stdout.readline()
        idle.put(helper)

    root = os.path.dirname(PACKAGE_FOLDER)
    command = [
        sys.executable,
        "-P",
        "-c",
        f"import sys; sys.path[:0] = sys.argv[1:]; import {__name__} as c; c.serve()",
    ]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with ThreadPoolExecutor(count) as pool:
        try:
            with contextlib.suppress(OSError):
                for _ in range(count):
                    helpers.append(subprocess.Popen([*command, root], text=True, **pipes))
                    idle.put(helpers[-1])
            futures = [pool.submit(hand_over, line) for line in lines] if helpers else []
            for future in progress.over(futures, "compiling kernels"):
                future.result()
        finally:
            for helper in helpers:
                helper.kill()
    for helper in helpers:
        with contextlib.suppress(OSError), helper:
            pass  # closes its pipes, and waits for it


def serve() -> None:
    for line in sys.stdin:
        with contextlib.suppress(Exception):
            job, host = _Job.from_json(line)
            _load(job.generate(host))
        print(flush=True)
