"""One callable program: checks each call, and finds the plan that runs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from kernelgen._core import hooks
from kernelgen._core.cache import MemoryCache
from kernelgen._core.dtype import Number
from kernelgen._core.ir.artifact import MAX_NARROW_INDEX, Artifact, Variant
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.program import HostCall, Program, nested_steps
from kernelgen._core.ir.walk import variables
from kernelgen._core.subclasses import refuse_subclass
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls import arguments
from kernelgen._runtime.calls.executor import Executor, Precompiled
from kernelgen._runtime.calls.plan import Plan, shaping_variables
from kernelgen._runtime.calls.scalars import scalar_reader
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.host_memory import address_of, memory_of
from kernelgen._runtime.devices.ndarray import Layout, NDArray, numpy_layout
from kernelgen._runtime.devices.sharing import Queue, in_step_with
from kernelgen.errors import ArgumentError

MAX_PLANS = 256

# Two arguments that must not share memory. On the host, they do if the second's address less the
# first's lies between the two numbers that follow their positions.
Apart = tuple[int, int, int, int]


class _WithBorrowed:
    """On a device, two arrays of ours overlap only if they are one. Those that are borrowed may overlap in part."""

    def __init__(self, executor: Executor, program: Program, apart: list[Apart], homes: list[Queue]) -> None:
        self._homes = homes
        self.device, self._executor, self._program, self._apart = executor.device, executor, program, apart

    def run(self, plan: Plan, slots: list[Any]) -> None:
        locate = self.device._driver().locate
        for first, second, low, high in self._apart:
            (space, start), (other_space, other_start) = locate(slots[first]), locate(slots[second])
            if space == other_space and low < other_start - start < high:
                raise arguments.overlap_error(self._program, first, second)
        if self._homes:
            with in_step_with(self.device, self._homes):
                self._executor.run(plan, slots)
        else:
            self._executor.run(plan, slots)


class Function:
    """Called with arrays and scalars in the order of the build's `args`. Returns once the work is queued."""

    def __init__(self, artifact: Artifact, target: Target, precompiled: Mapping[Variant, Precompiled]) -> None:
        self._artifact, self._target, self._precompiled = artifact, target, precompiled
        self._program = program = artifact.default.program
        self._is_on_host = target.kind.device_kind == "cpu"
        # A kernel needs only an array's address, which is quicker to make.
        calls_python = any(isinstance(step, HostCall) for step in nested_steps(program.steps))
        self._share: Callable[[Any], int] = memory_of if calls_python else address_of
        params = list(enumerate(program.params))
        self._arrays = [position for position, param in params if isinstance(param, Buffer)]
        self._scalars = [
            (position, scalar_reader(param.dtype, arguments.label(program, position)))
            for position, param in params
            if isinstance(param, Var)
        ]
        shaping = shaping_variables(program)
        if artifact.largest_index is not None:
            shaping.update(variables(artifact.largest_index))
        self._shaping_scalars = [position for position, param in params if param in shaping]
        self._plans: MemoryCache[tuple[Executor | _WithBorrowed, Plan, list[Apart]]] = MemoryCache(MAX_PLANS)
        # Most calls repeat the one before, and comparing is quicker than looking up.
        self._last: tuple[list[Any], tuple[Executor | _WithBorrowed, Plan, list[Apart]]] | None = None
        self._executors: dict[tuple[Device, bool], Executor] = {}

    def __call__(self, *args: Any) -> None:
        self.run(args)

    def run(self, args: Sequence[Any]) -> None:
        if len(args) != len(self._program.params):
            raise arguments.count_error(self._program, len(args))
        slots = list(args)
        # Calls with one signature pass the same checks, and share a plan. It opens with the arrays' layouts.
        signature: list[Any] = []
        has_numpy = False
        layout: Layout | None
        for position in self._arrays:
            array = args[position]
            if isinstance(array, NDArray):
                layout, slots[position] = array._layout, array._memory
            elif self._is_on_host and isinstance(array, np.ndarray):
                if type(array) is not np.ndarray:
                    refuse_subclass(array)
                has_numpy, layout = True, numpy_layout(array.dtype, array.shape, array.flags.num)
                if layout is None:
                    return self._run_on_copies(args)
                slots[position] = self._share(array)
            else:
                hooks.interop().run(self, args)
                return None
            signature.append(layout)
        for position, read in self._scalars:
            slots[position] = read(args[position])
        for position in self._shaping_scalars:
            signature.append(slots[position].tobytes())
        if (last := self._last) is None or last[0] != signature:
            key = tuple(signature)
            last = self._last = signature, self._plans.get(key) or self._plans.put(key, self._plan(signature, slots))
        executor, plan, apart = last[1]
        for first, second, low, high in apart:
            if low < slots[second] - slots[first] < high if self._is_on_host else slots[first] is slots[second]:
                raise arguments.overlap_error(self._program, first, second)
        executor.run(plan, slots)
        if executor.device._faults.by_thread:
            self._pass_on_faults(executor.device, args, has_numpy)
        return None

    def _pass_on_faults(self, device: Device, args: Sequence[Any], has_numpy: bool) -> None:
        """The outputs are spoilt by a fault of this call, and by one in any call that an argument comes from."""
        program, faults = self._program, device._faults
        ours = [(args[p], program.params[p] in program.outputs) for p in self._arrays if isinstance(args[p], NDArray)]
        inherited = [flags for array, _ in ours for flags in list(array._unread or ())]
        unread = faults.add(inherited, are_own=False) if inherited or program.faults else None
        for array, is_output in ours:
            if is_output and unread:
                array._unread = unread
        # Nothing synchronises before a NumPy array is read.
        if has_numpy and unread:
            faults.check()

    def _run_on_copies(self, args: Sequence[Any]) -> None:
        """Copies the NumPy arrays that kernels cannot use as they lie, and copies the outputs back."""
        program, passed = self._program, list(args)
        given = {p: args[p] for p in self._arrays if isinstance(args[p], np.ndarray)}
        for position, array in given.items():
            if numpy_layout(array.dtype, array.shape, array.flags.num) is None:
                copy = passed[position] = np.array(array, array.dtype.newbyteorder("="), order="C")
                copy.flags.writeable = array.flags.writeable
                if numpy_layout(copy.dtype, copy.shape, copy.flags.num) is None:
                    wanted = program.params[position].dtype
                    raise ArgumentError(
                        f"{arguments.label(program, position)} must have dtype {wanted}, but has {array.dtype}."
                    )
        outputs = [position for position in given if program.params[position] in program.outputs]
        for position, array in ((position, given[position]) for position in outputs):
            if array.flags.writeable and arguments.repeats_elements(array.shape, array.strides, array.itemsize):
                raise ArgumentError(
                    f"{arguments.label(program, position)} is written, but its elements may share memory."
                )
        for first, second in combinations(outputs, 2):
            if np.shares_memory(given[first], given[second]):
                raise arguments.overlap_error(program, first, second)
        self.run(passed)
        for position in outputs:
            if passed[position] is not given[position]:
                np.copyto(given[position], passed[position])

    def _plan(
        self, layouts: Sequence[Layout], slots: Sequence[Any]
    ) -> tuple[Executor | _WithBorrowed, Plan, list[Apart]]:
        program = self._program
        device, shapes = arguments.check_arrays(program, self._target.kind.device_kind, layouts)
        scalars = {
            param: slot.item() for param, slot in zip(program.params, slots, strict=True) if isinstance(param, Var)
        }
        values = arguments.bind_sizes(program, shapes, scalars)
        executor = self._executor_for(device, values)
        plan, apart = executor.plan(values), self._apart(layouts)
        if borrowed := [layout for layout in layouts[: len(self._arrays)] if layout.is_borrowed]:
            homes = list(dict.fromkeys(home for layout in borrowed for home in layout.homes))
            return _WithBorrowed(executor, program, apart, homes), plan, []
        return executor, plan, apart

    def _executor_for(self, device: Device, values: Mapping[Var, Number]) -> Executor:
        largest_index = self._artifact.largest_index
        return self._executor(device, largest_index is not None and evaluate(largest_index, values) > MAX_NARROW_INDEX)

    def _executor(self, device: Device, is_wide: bool = False) -> Executor:
        if (device, is_wide) not in self._executors:
            variant = self._wide if is_wide else self._artifact.default
            executor = Executor(variant, self._target, device, self._precompiled.get(variant))
            self._executors.setdefault((device, is_wide), executor)
        return self._executors[device, is_wide]

    def _apart(self, layouts: Sequence[Layout]) -> list[Apart]:
        program = self._program
        sizes = {p: layout.nbytes for p, layout in zip(self._arrays, layouts, strict=False) if layout.nbytes}
        outputs = [position for position in sizes if program.params[position] in program.outputs]
        pairs = {(min(output, other), max(output, other)) for output in outputs for other in sizes if other != output}
        return [(first, second, -sizes[second], sizes[first]) for first, second in sorted(pairs)]

    @cached_property
    def _wide(self) -> Variant:
        return self._artifact.make_wide()

    def __repr__(self) -> str:
        return f"<function {self._program.name} for {self._target.kind}>"
