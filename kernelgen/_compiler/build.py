"""`lower` and `build`: from a schedule to a loop program, and on to a module that can be called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kernelgen._compiler.emit.source import emit
from kernelgen._compiler.entry import lower_schedule
from kernelgen._compiler.fitting import within_driver_limits
from kernelgen._compiler.passes import pipeline
from kernelgen._compiler.passes.fit.limits import check_barriers
from kernelgen._core.dtype import INT32, INT64, DType
from kernelgen._core.ir.artifact import MAX_NARROW_INDEX, Artifact, Variant
from kernelgen._core.ir.expr import int_value
from kernelgen._core.ir.printer import format_program
from kernelgen._core.ir.program import Program
from kernelgen._core.origin import Origin, user_origin
from kernelgen._core.target.target import Target, TargetLike, capabilities_of
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.tensor.pointers import Buffer
from kernelgen._language.tensor.tensor import Tensor
from kernelgen._language.tensor.wording import shown
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import Device, device
from kernelgen.backends import backend_for, resolve_target
from kernelgen.errors import DefinitionError

_DEFAULT_NAME = "default_function"


class Scheduled(NamedTuple):
    """What a program was lowered from."""

    schedule: Callable[[], Schedule]
    args: Sequence[object]
    name: str
    origin: Origin
    binds: object = None
    # How many steps the schedule had then, if its owner may add more.
    steps: int | None = None


class Recipe(NamedTuple):
    """How to generate a function again."""

    program: Callable[[], Program]
    scheduled: Scheduled | None
    check_indices: bool = True


class Lowered:
    """Loop programs for no target in particular. Print it, or hand it to `build`."""

    def __init__(self, *programs: Program) -> None:
        self._programs = programs
        self._scheduled: dict[Program, Scheduled] = {}

    def update(self, other: Lowered) -> None:
        """Adds the functions of another, so that one module will hold them all."""
        self._programs += other._programs
        self._scheduled |= other._scheduled

    def __repr__(self) -> str:
        return "\n".join(map(format_program, self._programs))


def lower(
    schedule: Schedule,
    args: Sequence[object],
    name: str = "main",
    simple_mode: bool = False,
    *,
    binds: Mapping[Tensor, Buffer] | None = None,
) -> Lowered:
    """The loop nest of a schedule, whose parameters are the tensors and variables in `args`.

    `simple_mode` is accepted from classic programs; there is only the one, readable, form.
    """
    return _lowered(schedule, args, name, binds, user_origin("lower"))


def build(
    schedule: Schedule | Lowered | Sequence[Lowered],
    args: Sequence[object] | None = None,
    target: TargetLike | Device | None = None,
    target_host: TargetLike | None = None,
    name: str = _DEFAULT_NAME,
    *,
    binds: Mapping[Tensor, Buffer] | None = None,
    check_indices: bool = True,
) -> Module:
    """A module that runs a schedule, to be called with arrays and scalars in the order of `args`.

    In place of a schedule it takes the result of `lower`, or a list of them for several functions.
    Without a target it is built for the one in force, else for the best device present. That needs
    no driver: source is compiled at the first call.

    A kernel checks each index that could not be proved in range, such as one loaded from data.
    `check_indices=False` leaves those checks out.
    """
    origin, given = user_origin("build"), list(schedule) if isinstance(schedule, list | tuple) else [schedule]
    if given and all(isinstance(each, Lowered) for each in given):
        if target is None and isinstance(args, str | dict | Target | Device):
            target = args
        parts = [each for each in given if isinstance(each, Lowered)]
    else:
        parts = [_lowered(schedule, args, name, binds, origin)]
    programs = [program for part in parts for program in part._programs]
    schedules = [part._scheduled.get(program) for part in parts for program in part._programs]
    if len(programs) == 1 and name != _DEFAULT_NAME and programs[0].name == "main":
        programs = [replace(programs[0], name=str(name))]
    names = [program.name for program in programs]
    if repeated := next((each for each in names if names.count(each) > 1), None):
        raise DefinitionError(
            origin.explain(f"Two functions are named {repeated!r}.", "Give each its own name= in lower.")
        )
    resolved = resolve_target(target, target_host)

    def artifact(program: Program, scheduled: Scheduled | None, limits: Target = resolved) -> Artifact:
        recipe = Recipe(lambda: program, scheduled, check_indices)
        return replace(_generate(program, limits, check_indices), recipe=recipe)

    def fitted(program: Program, scheduled: Scheduled | None) -> Artifact:
        if not scheduled or not (remake := planning_of(scheduled.schedule()).remaker(scheduled.steps)):
            return artifact(program, scheduled)

        def again(smaller: Target) -> Artifact:
            lowered = _lowered(remake(smaller), scheduled.args, program.name, scheduled.binds, scheduled.origin)
            return artifact(*lowered._scheduled.popitem(), smaller)

        on = target if isinstance(target, Device) else device(resolved)
        return within_driver_limits(artifact(program, scheduled), again, lambda built: built, resolved, on)

    return Module(list(map(fitted, programs, schedules)), resolved)


def _lowered(schedule: Any, args: Any, name: object, binds: Any, origin: Origin) -> Lowered:
    args = list(args) if isinstance(args, Iterable) and not isinstance(args, Tensor | str) else args
    lowered = Lowered(program := _lower(schedule, args, name, binds, origin))
    lowered._scheduled[program] = Scheduled(
        lambda: schedule, args, program.name, origin, binds and dict(binds), len(planning_of(schedule).trace.steps)
    )
    return lowered


def _lower(
    schedule: object, args: object, name: object, binds: object, origin: Origin, merged: Sequence[tuple[int, int]] = ()
) -> Program:
    if not isinstance(schedule, Schedule):
        raise DefinitionError(origin.explain(f"Expected a schedule from te.create_schedule, not {shown(schedule)}."))
    return lower_schedule(schedule, args, str(name), binds, origin, merged)


def _generate(program: Program, target: Target, check_indices: bool) -> Artifact:
    backend, capabilities = backend_for(target), capabilities_of(target)
    if backend.dialect is not None:  # the simulator shows which threads diverge
        for kernel in program.kernels:
            check_barriers(kernel)
    fitted = pipeline.fit(program, capabilities, check_indices)
    if (dialect := backend.dialect) is None:
        only = Variant(backend.adopt(fitted), format_program(fitted))
        return Artifact(only, None, lambda: only)
    optimized, largest_index = pipeline.optimize(fitted, capabilities)

    def variant(index_type: DType) -> Variant:
        return emit(pipeline.finish(optimized, capabilities, index_type), dialect, capabilities)

    constant = MAX_NARROW_INDEX + 1 if pipeline.prefers_wide_indices(fitted, capabilities) else int_value(largest_index)
    default = variant(INT64 if constant is not None and constant > MAX_NARROW_INDEX else INT32)
    return Artifact(default, largest_index if constant is None else None, lambda: variant(INT64))
