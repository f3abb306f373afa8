"""The schedule that a log holds for a task."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar

from kernelgen._auto.decisions import Decisions
from kernelgen._auto.logs.log import Log, Record, standing_choices
from kernelgen._auto.logs.task import Task, describe_device, describe_shapes, schedule_digest, stated_target
from kernelgen._compiler.cached_build import CachedBuild
from kernelgen._core.origin import automatic_calls
from kernelgen._core.target.target import Target
from kernelgen._language.schedule.replay import replay
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._runtime.devices.device import Device
from kernelgen.errors import FormatError, KernelgenError

# For the builds of models and classic templates that are given no log.
log_in_force = ContextVar[Log | None]("kernelgen_log", default=None)


def tuned_schedule(log: Log, task: Task) -> Schedule | None:
    """None where the default schedule should be used."""
    records = applicable(log, task.name, task.definition, task.target, task.device)
    if records and not standing_choices(records):
        log.warn(f"The tuning of {task.name} was interrupted, so it keeps its default. Tune it again to resume.")
    if not log.records_of(task.definition) and task.name != "<lambda>":
        shapes = describe_shapes(task.args, {})
        if any((record.name, record.key.shapes) == (task.name, shapes) for record in log.records):
            log.warn(f"Its records of {task.name} are of another definition, and are skipped.")
    for choice in standing_choices(records):
        if choice.schedule == choice.baseline:
            return None
        try:
            schedule = chosen_schedule(choice, task)
            CachedBuild(schedule, task.args, task.target, task.name).module()
        except KernelgenError as error:
            log.warn(f"Its schedule of {task.name} no longer applies, and is skipped: {error}")
        else:
            return schedule
    return None


def applicable(log: Log, name: str, definition: str, target: Target, where: Device) -> Sequence[Record]:
    """The records of a definition for this target and device. Where the device is absent, those of any."""
    stated, described, records = str(stated_target(target, where)), describe_device(where), log.records_of(definition)
    found = [each for each in records if each.key.target == stated and described in (each.key.device, "")]
    if records and not found:
        key = records[-1].key
        here = f"{stated} on {described}" if described else stated
        log.warn(f"Its records of {name} are for {key.target} on {key.device}, not {here}, and are skipped.")
    elif not log.path.exists():
        log.warn("There is no such file, so default schedules are used.")
    return found


def chosen_schedule(record: Record, task: Task) -> Schedule:
    """A trace outlives changes to the rules. Without one, the rules must still make the schedule that was checked."""
    if record.trace is not None:
        with task.target, automatic_calls():
            return replay(record.trace, list(task.outputs), task.args)
    schedule = task.schedule(Decisions(record.knobs))
    if schedule_digest(schedule, task.args) != record.schedule:
        raise FormatError("The rules now make another schedule of its decisions.")
    return schedule
