"""What a worker process does: generates, checks and times candidates."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from kernelgen import nd
from kernelgen._auto.logs.recipe import Json, Unpacked
from kernelgen._auto.logs.task import describe_device, short_digest
from kernelgen._compiler.cached_build import CachedBuild
from kernelgen._compiler.preparation import WithConstants, prepared
from kernelgen._core.cache import MemoryCache
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.target.target import Target, completed_by, is_open_to_a_device
from kernelgen._core.workers import Service
from kernelgen._language.tensor.expression import held_node
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen._runtime.devices.device import Device, device
from kernelgen._runtime.devices.timing import seconds_per_call
from kernelgen.errors import CompileError, DefinitionError, ScheduleError, SimulationError
from kernelgen.tune._oracle import Case, Oracle, WrongError

# A call that takes longer than the first of these is a sample by itself. Shorter ones are repeated for the second.
_LONG_CALL_SECONDS, _SAMPLE_SECONDS = 0.03, 0.004
# A model's kernels take turns, and each has a default and four finalists.
_KEPT_RIGS, _KEPT_RUNNERS = 12, 5


class Rig:
    """The arrays of one definition on its device."""

    def __init__(self, oracle: Oracle, where: Device) -> None:
        self.oracle, self.device, self.has_witness = oracle, where, False
        self._arrays = {
            buffer: nd.empty(shape, str(buffer.dtype.as_lanes), where) for buffer, shape in oracle.shapes.items()
        }
        # Those that have passed the check.
        self.runners: MemoryCache[Runner] = MemoryCache(_KEPT_RUNNERS)
        recipe = oracle.recipe
        values: dict[Any, Any] = {**self._arrays, **recipe.values}
        self.args = [values[buffer_of(arg) if isinstance(arg, Tensor) else held_node(arg)] for arg in recipe.args]

    def check(self, runner: Runner) -> list[dict[Any, Any]]:
        """The outputs for each case. The first case is left on the device, to be timed on."""
        results = []
        for case in reversed(self.oracle.cases):
            self._load(case)
            runner.prepare()
            runner.call()
            self.device.sync()
            outputs = {b: self._arrays[b].numpy().reshape(-1, b.dtype.as_lanes.lanes) for b in self.oracle.outputs}
            self.oracle.judge(case, outputs)
            results.append({} if self.has_witness else outputs)
        return results[::-1]

    def adopt_witness(self, runner: Runner) -> None:
        for case, outputs in zip(self.oracle.cases, self.check(runner), strict=True):
            case.witness = outputs
        self.has_witness = True

    def _load(self, case: Case) -> None:
        poisoned = {buffer: self.oracle.poisoned(case, buffer) for buffer in self.oracle.outputs}
        for buffer, values in (case.inputs | poisoned).items():
            self._arrays[buffer].copyfrom(values)


class Runner:
    """A candidate's module, bound to a rig's arrays."""

    def __init__(self, built: WithConstants, rig: Rig) -> None:
        self.rig, (self._module, self._once) = rig, built
        self._packed = built.storage(rig.device)
        self._args = [*rig.args, *self._packed]

    def prepare(self) -> None:
        """Packs a model's weights, which its build does once, and so is not timed."""
        if self._once:
            self._once(*(self.rig.args[k] for k in self.rig.oracle.recipe.constants), *self._packed)

    def call(self) -> None:
        self._module(*self._args)

    def sample(self) -> float:
        """Seconds for a call."""
        start = perf_counter()
        first = self._seconds_for(1)  # refills a processor's caches, and wakes its threads
        spent = perf_counter() - start
        return first if first > _LONG_CALL_SECONDS else self._seconds_for(math.ceil(_SAMPLE_SECONDS / spent))

    def _seconds_for(self, count: int) -> float:
        return max(seconds_per_call(self.rig.device, self.call, count), 1e-9)


class Bench(Service):
    """Each public method is a request. What takes long to make is kept for the next."""

    causes = {  # noqa: RUF012
        "refused": (ScheduleError, DefinitionError),
        "compile error": (CompileError,),
        "wrong": (WrongError, SimulationError),
    }

    def __init__(self) -> None:
        self._modules: MemoryCache[WithConstants] = MemoryCache(8)
        self._rigs: MemoryCache[Rig] = MemoryCache(_KEPT_RIGS)
        self._entered: list[Runner] = []

    def describe(self, target: Json, device_id: int) -> Json:
        stated = Target(target)
        where = device(stated, device_id)
        if not where.exist:
            return {"device": "", "target": target}
        resolved = completed_by(stated, where._target()) if is_open_to_a_device(stated) else stated
        return {"device": describe_device(where), "target": resolved._fields()}

    def generate(self, recipe: Json, target: Json) -> str:
        """A digest of the source, and of how it is launched."""
        variant = self._module(recipe, target).each_call._artifacts[0].default
        launches = [list(map(format_expr, (*kernel.grid, *kernel.block))) for kernel in variant.program.kernels]
        return short_digest([variant.source, launches])

    def holds(self, standard: str) -> bool:
        return self._rigs.get(standard) is not None

    def study(self, *examples: bytes, standard: str, recipe: Json, target: Json, device_id: int) -> None:
        """Evaluates a definition, and runs nothing."""
        self._rigs.put(standard, Rig(Oracle(Unpacked(recipe), examples), device(Target(target), device_id)))

    def witness(self, standard: str, recipes: Sequence[Json], target: Json) -> None:
        """Takes the first of some schedules that builds, and passes what check there is without one."""
        rig = self._rig(standard)
        for recipe in recipes:
            if not rig.has_witness:
                with contextlib.suppress(CompileError, ScheduleError, WrongError):
                    rig.adopt_witness(Runner(self._module(recipe, target), rig))

    def vouch(self, standard: str) -> Json:
        """Whether NumPy could evaluate a definition, and whether some schedule of it has passed."""
        rig = self._rig(standard)
        return {"has_reference": rig.oracle.has_reference, "has_witness": rig.has_witness}

    def enter(self, position: int, standard: str, recipe: Json, target: Json, afresh: bool) -> None:
        """Compiles and checks a candidate for the next rounds."""
        key, rig = short_digest([recipe, target]), self._rig(standard)
        runner = rig.runners.get(key)
        if runner is None or afresh:
            runner = Runner(self._module(recipe, target), rig)
            try:
                rig.check(runner)
            except BaseException:
                rig.runners = MemoryCache(_KEPT_RUNNERS)  # so the next check loads the inputs again
                raise
        self._entered[position:] = [rig.runners.put(key, runner)]

    def time(self, first: int) -> list[float]:
        """One sample of each candidate that has been entered, starting with one of them."""
        count = len(self._entered)
        samples = {k % count: self._entered[k % count].sample() for k in range(first, first + count)}
        return [samples[k] for k in range(count)]

    def _rig(self, standard: str) -> Rig:
        rig = self._rigs.get(standard)
        assert rig is not None
        return rig

    def _module(self, packed: Json, target: Json) -> WithConstants:
        def build() -> WithConstants:
            recipe, resolved = Unpacked(packed), Target(target)
            cached = CachedBuild(recipe.schedule(resolved), recipe.args, resolved, recipe.name)
            return prepared(cached, recipe.constants) if recipe.constants else WithConstants(cached.module(), None)

        key = short_digest([packed, target])
        return self._modules.get(key) or self._modules.put(key, build())
