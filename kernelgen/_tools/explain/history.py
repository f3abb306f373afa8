"""Builds a function again, and keeps what each step made of it."""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from kernelgen._compiler.build import Recipe, Scheduled, _generate, _lower
from kernelgen._core.ir.artifact import Artifact
from kernelgen._core.ir.printer import format_kernel, format_program
from kernelgen._core.ir.program import Kernel, Program
from kernelgen._core.ir.watch import watcher
from kernelgen._core.origin import automatic_calls
from kernelgen._core.target.target import Target
from kernelgen._language.schedule.replay import replay, trace_to_json
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._tools.explain.definition import format_definition
from kernelgen.errors import KernelgenWarning

Result = TypeVar("Result")
Seen = tuple[str, Kernel]

# What the target's passes start from. It is shown only where lowering's own steps did not end with it.
_LOWERED = "lower"


class PassRecord(NamedTuple):
    title: str
    # Empty if the pass changed nothing that can be seen.
    text: str
    # The positions of the lines that the kernel did not have before, and how many of its old ones are gone.
    added: frozenset[int] = frozenset()
    removed: int = 0


class History(NamedTuple):
    recipe: Recipe
    program: Program
    # Both are empty for a program that was not made by `lower` itself.
    definition: str
    schedule: str
    lowered: str
    # By the name of each kernel.
    passes: dict[str, list[PassRecord]]
    # Each kernel after its last pass.
    finished: list[Kernel]
    warnings: list[str]
    # Whether this build gave the source that the module holds.
    is_same: bool


def follow(artifact: Artifact, target: Target) -> History | None:
    if (recipe := artifact.recipe) is None:
        return None
    definition, script, early = "", "", dict[str, list[Seen]]()
    with warnings.catch_warnings(record=True) as caught, automatic_calls():
        warnings.simplefilter("always", KernelgenWarning)
        if scheduled := recipe.scheduled:
            schedule = _as_it_was(scheduled)
            definition, script = format_definition(schedule.outputs), schedule.as_python()
            early = _lowering(schedule, scheduled)
        program = recipe.program()
        again, seen = _watched(lambda: _generate(program, target, recipe.check_indices))
    lowered = {kernel.name: [*early.get(kernel.name, ()), (_LOWERED, kernel)] for kernel in program.kernels}
    steps: dict[str, list[Seen]] = {}
    for title, kernel in seen:  # `fit` starts by making several kernels of some, and one of others
        steps.setdefault(kernel.name, lowered.get(kernel.name, [])).append((title, kernel))
    return History(
        recipe,
        program,
        definition,
        script,
        format_program(program),
        {name: list(_passes(name, each)) for name, each in steps.items()},
        [each[-1][1] for each in steps.values()],
        list(dict.fromkeys(str(each.message) for each in caught if each.category is KernelgenWarning)),
        again.default.source == artifact.default.source,
    )


def _as_it_was(scheduled: Scheduled) -> Schedule:
    schedule = scheduled.schedule()
    if scheduled.steps in (None, len(planning_of(schedule).trace.steps)):
        return schedule
    stored = trace_to_json(schedule, scheduled.args)
    stored["steps"] = stored["steps"][: scheduled.steps]
    return replay(stored, schedule.outputs, scheduled.args, allow_code=True)


def _lowering(schedule: Schedule, scheduled: Scheduled) -> dict[str, list[Seen]]:
    """Kernels are named once all are lowered, so each is matched with its steps by the body that the last one gave."""
    _, args, name, origin, binds, _ = scheduled
    program, seen = _watched(lambda: _lower(schedule, args, name, binds, origin))
    runs: list[list[Seen]] = []
    for title, kernel in seen:
        if title == seen[0][0]:
            runs.append([])
        runs[-1].append((title, kernel))
    by_body = {id(run[-1][1].body): run for run in runs}
    return {kernel.name: by_body.get(id(kernel.body), []) for kernel in program.kernels}


def _watched(work: Callable[[], Result]) -> tuple[Result, list[Seen]]:
    seen: list[Seen] = []

    def run() -> Result:
        watcher.set(lambda title, kernel: seen.append((title, kernel)))
        return work()

    return contextvars.copy_context().run(run), seen


def _passes(name: str, steps: Sequence[Seen]) -> Iterator[PassRecord]:
    last: Kernel | None = None
    before = ""
    for title, kernel in steps:
        is_same = last is not None and kernel.body is last.body and kernel.axes == last.axes
        text = before if is_same else format_kernel(replace(kernel, name=name))
        if text != before:
            old, new = ([line.strip() for line in each.split("\n")] for each in (before or text, text))
            had, has = set(old), set(new)
            added = frozenset(position for position, line in enumerate(new) if line not in had)
            yield PassRecord(title, text, added, sum(line not in has for line in old))
        elif title != _LOWERED:
            yield PassRecord(title, "")
        last, before = kernel, text
