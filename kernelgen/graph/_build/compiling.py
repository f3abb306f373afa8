"""Compiles a model's tasks, several at a time."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from kernelgen._auto import dispatch
from kernelgen._auto.logs.log import Log
from kernelgen._auto.logs.lookup import tuned_schedule
from kernelgen._auto.logs.recipe import Json, Unpacked, pack
from kernelgen._auto.logs.task import Task
from kernelgen._compiler.cached_build import CachedBuild
from kernelgen._compiler.export.contents import target_fields
from kernelgen._compiler.fitting import within_driver_limits
from kernelgen._compiler.preparation import WithConstants, is_prepared, prepared
from kernelgen._core.origin import automatic_calls
from kernelgen._core.progress import Progress
from kernelgen._core.target.dispatch import GenericFunction
from kernelgen._core.target.target import Target
from kernelgen._core.workers import Failure, Pool, Service
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.expression import PrimExpr, held_node
from kernelgen._runtime.devices.device import device
from kernelgen.errors import KernelgenError
from kernelgen.graph._passes.folding import host_target

# Starting a process takes about as long as generating two small kernels.
_LEAST_TASKS_FOR_HELPERS = 6
_MOST_HELPERS = 16


class _Job:
    def __init__(self, task: Task, identity: str, schedule: Schedule | None) -> None:
        self.task, self._identity, self._schedule = task, identity, schedule
        key = f"{identity} {list(_typical(task).values())}"
        self.build = CachedBuild(schedule or task.schedule, task.args, task.target, task.name, key)

    def generate(self, host: Target) -> WithConstants:
        with automatic_calls():
            return prepared(self.build, self.task.constant_positions, host)

    def fitted(self, first: WithConstants, host: Target) -> WithConstants:
        def again(smaller: Target) -> WithConstants:
            task = replace(self.task, target=smaller)
            return _Job(task, self._identity, _chosen_schedule(task, None)).generate(host)

        target = self.task.target
        return within_driver_limits(first, again, lambda built: built.each_call._artifacts[0], target, device(target))

    def to_json(self, host: Target) -> Json:
        task = self.task
        recipe = pack(task.name, self._schedule or task.outputs, task.args, _typical(task), task.constant_positions)
        return {"recipe": recipe, "identity": self._identity, "targets": list(map(target_fields, (task.target, host)))}


def _typical(task: Task) -> dict[Any, int]:
    sizes: list[Any] = [held_node(arg) for arg in task.args if isinstance(arg, PrimExpr)]
    return {size: task.typical[size] for size in sizes}


def _chosen_schedule(task: Task, log: Log | None) -> Schedule | None:
    """None where kernelgen's own rules decide, so that the schedule follows from the task."""
    if log and (tuned := tuned_schedule(log, task)):
        return tuned
    with task.target:
        rules = [each.get_packed_func() for each in vars(dispatch).values() if isinstance(each, GenericFunction)]
    return None if all(str(rule.__module__).startswith("kernelgen.") for rule in rules) else task.schedule()


def compile_tasks(tasks: Mapping[str, Task], log: Log | None, progress: Progress) -> dict[str, WithConstants]:
    """By identity. Helpers only fill the cache, so a build is the same without them, and gives the same errors."""
    host, jobs = host_target(), dict[str, _Job]()
    for identity, task in progress.over(list(tasks.items()), "scheduling kernels"):
        jobs[identity] = _Job(task, identity, _chosen_schedule(task, log))
    missing = [job for job in jobs.values() if not is_prepared(job.build, job.task.constant_positions)]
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


def _load(compiled: WithConstants) -> None:
    """Compiles source for the device, if that is present and can run it. If not, the first run says why."""
    for module in filter(None, compiled):
        if (where := device(module._target)).exist:
            with suppress(KernelgenError):
                module[module.entry_name]._executor(where).kernels()


class _Helper(Service):
    def fill_cache(self, recipe: Json, identity: str, targets: list[Json]) -> None:
        with suppress(Exception):
            given, (target, host) = Unpacked(recipe), map(Target, targets)
            weights, typical = [given.args[k] for k in given.constants], {k: int(n) for k, n in given.values.items()}
            task = Task(given.name, given.outputs, given.args, target, weights, typical=typical)
            _load(_Job(task, identity, recipe["trace"] and given.schedule(target)).generate(host))


def _with_helpers(jobs: Sequence[Json], count: int, progress: Progress) -> None:
    def hand_over(job: Json) -> None:
        with helpers.worker() as helper:
            helper.ask(math.inf, "fill_cache", **job)

    # Once a helper has crashed, or cannot start, the build does the rest itself.
    with ThreadPoolExecutor(count) as threads, closing(Pool(_Helper)) as helpers, suppress(Failure, OSError):
        for future in progress.over([threads.submit(hand_over, job) for job in jobs], "compiling kernels"):
            future.result()
