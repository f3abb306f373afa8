"""A definition that a jitted function has made, on one target: its schedule and its modules."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from kernelgen._auto.logs.task import Task
from kernelgen._compiler.cached_build import CachedBuild
from kernelgen._compiler.fitting import within_driver_limits
from kernelgen._core.ir.artifact import Artifact
from kernelgen._core.ir.expr import Var, int_value
from kernelgen._core.ir.walk import variables
from kernelgen._core.locks import reentrant_lock
from kernelgen._core.origin import user_origin
from kernelgen._core.target.target import Target
from kernelgen._jit.tracing import Traced
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.tensor.producers import Input
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producers_behind
from kernelgen._runtime.calls.function import ModuleFunction
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import Device
from kernelgen.errors import CompileError, ScheduleError

Scheduler = Callable[[list[Tensor]], Schedule]
# The positions of an input and of an output among a module's arguments.
Pair = tuple[int, int]

_TYPICAL_ELEMENTS, _LEAST_TYPICAL_SIZE = 2**20, 512


class Specialisation:
    def __init__(self, traced: Traced, scheduler: Callable[[Task], Schedule], target: Target, device: Device) -> None:
        self.target, self.device = target, device
        self.task = Task(traced.name, traced.outputs, traced.args, target, typical=typical_sizes(traced), place=device)
        self._chosen = scheduler(self.task)
        if not isinstance(self._chosen, Schedule):
            raise ScheduleError(
                user_origin(traced.name).explain(f"schedule= must return a schedule, not {self._chosen!r}.")
            )
        self._modules: dict[tuple[Pair, ...], Module] = {}
        self._lock = reentrant_lock()

    def module(self, merged: tuple[Pair, ...] = ()) -> Module:
        """Where an input is `merged` with an output, the module takes only the output, and updates it in place."""
        if merged not in self._modules:
            with self._lock:
                if merged not in self._modules:
                    self._modules[merged] = self._built(merged)
        return self._modules[merged]

    def function(self, merged: Sequence[Pair] = ()) -> ModuleFunction:
        module = self.module(tuple(merged))
        return module[module.entry_name]

    def _built(self, merged: tuple[Pair, ...]) -> Module:
        try:
            return self._build.merged(merged)
        except CompileError as error:
            stages = producers_behind(self.task.outputs)
            first = next((op for op in stages if str(op.outputs[0].dtype) == "float64"), None)
            if "uses float64" not in str(error) or isinstance(first, Input):
                raise
            rule = "As in NumPy, a float with integers gives float64, and so do np.sqrt(2) and a list of floats."
            remedy = 'Convert first, as in image.astype("float32") / 255.'
            place = first.origin.explain("This gives float64, which the target does not have.") if first else error
            raise CompileError(f"{place}\n  {rule}\n  {remedy}") from None

    def can_merge(self, pairs: Sequence[Pair]) -> bool:
        """Dynamic sizes that are equal in one call may differ in the next."""
        buffers = ([buffer_of(self.task.args[position]) for position in pair] for pair in pairs)
        return all((source.dtype, source.shape) == (result.dtype, result.shape) for source, result in buffers)

    @property
    def schedule(self) -> Schedule:
        return self._build.made_schedule() if planning_of(self._chosen).remaker() else self._chosen

    @functools.cached_property
    def _build(self) -> CachedBuild:
        def build(schedule: Schedule, target: Target) -> CachedBuild:
            return CachedBuild(schedule, self.task.args, target, self.task.name)

        def plain(built: CachedBuild) -> Artifact:
            return built.merged(())._artifacts[0]

        first, remake = build(self._chosen, self.target), planning_of(self._chosen).remaker()
        if remake is None:
            return first
        return within_driver_limits(first, lambda less: build(remake(less), less), plain, self.target, self.device)


def typical_sizes(traced: Traced) -> dict[Var, int]:
    """Sizes that make every input large. They owe nothing to the first call, which may be unlike the rest."""
    typical: dict[Var, int] = {}
    for shape in (buffer_of(tensor).shape for tensor in traced.inputs):
        fixed, sizes = math.prod(int_value(extent) or 1 for extent in shape), variables(*shape)
        for size in sizes:
            share = round((_TYPICAL_ELEMENTS / fixed) ** (1 / len(sizes)))
            typical[size] = min(max(share, _LEAST_TYPICAL_SIZE), typical.get(size, _TYPICAL_ELEMENTS))
    return typical
