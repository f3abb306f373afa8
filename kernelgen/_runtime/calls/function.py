"""One callable program, or a whole model: checks each call, and binds the host's program to its shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from kernelgen._core import hooks
from kernelgen._core.cache import MemoryCache
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.model import Model
from kernelgen._core.ir.program import HostCall, Program, nested_steps
from kernelgen._core.subclasses import refuse_subclass
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls import arguments
from kernelgen._runtime.calls.executor import Executor, Offloader, Precompiled, Scratch
from kernelgen._runtime.calls.host_program import as_model, lower_host
from kernelgen._runtime.calls.in_python import Prepared, PythonProgram, Shapes
from kernelgen._runtime.calls.scalars import scalar_reader
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.host_memory import address_of, memory_of
from kernelgen._runtime.devices.ndarray import Layout, NDArray, numpy_layout
from kernelgen._runtime.devices.sharing import in_step_with
from kernelgen.errors import ArgumentError

MAX_BOUND_CALLS = 256


class BoundCall:
    """A function's calls with arrays of certain layouts, which have passed every check that depends on those.

    A call is given slots: the memory of each array and the value of each scalar, in order, and then any weights.
    `launch(*slots)` does the least that it can, and `run(slots)` all that a caller's own arrays need.
    """

    def __init__(
        self,
        program: Program,
        layouts: Mapping[int, Layout],
        shapes: Shapes,
        executor: Executor,
        prepared: Prepared,
        scratch_bytes: Sequence[int],
        scratch: list[Scratch] | None,
    ) -> None:
        self._program, self.executor, self.device = program, executor, executor.device
        self._layouts, self.shapes, self.sizes = layouts, shapes, prepared.sizes
        self._is_on_host = self.device.kind == "cpu"
        self.launch = executor.compiled.launches(prepared)
        if scratch_bytes or executor.python.host.faults or not self._is_on_host:
            self.launch = functools.partial(executor.run, self.launch, scratch_bytes, scratch)
        borrowed = [layout for layout in layouts.values() if layout.is_borrowed]
        self._has_borrowed = bool(borrowed)
        self._homes = list(dict.fromkeys(home for layout in borrowed for home in layout.homes))

    @functools.cached_property
    def _apart(self) -> list[tuple[int, int, int, int]]:
        """Two positions, which overlap if the second's address less the first's lies between the two numbers."""
        sizes = {position: nbytes for position, layout in self._layouts.items() if (nbytes := layout.nbytes)}
        outputs = [position for position in sizes if self._program.params[position] in self._program.outputs]
        pairs = {(min(output, other), max(output, other)) for output in outputs for other in sizes if other != output}
        return [(first, second, -sizes[second], sizes[first]) for first, second in sorted(pairs)]

    def run(self, slots: Sequence[Any]) -> None:
        self.check_overlap(slots)
        if self._homes:
            with in_step_with(self.device, self._homes):
                self.launch(*slots)
        else:
            self.launch(*slots)

    def check_overlap(self, slots: Sequence[Any]) -> None:
        """On a device, two arrays of ours overlap only if they are one. Those that are borrowed may overlap in part."""
        for first, second, low, high in self._apart:
            if self._is_on_host:
                overlaps = low < slots[second] - slots[first] < high
            elif self._has_borrowed:
                locate = self.device._driver().locate
                (space, start), (other_space, other_start) = locate(slots[first]), locate(slots[second])
                overlaps = space == other_space and low < other_start - start < high
            else:
                overlaps = slots[first] is slots[second]
            if overlaps:
                raise arguments.overlap_error(self._program, first, second)


def pass_on_faults(device: Device, arrays: Iterable[NDArray], outputs: Iterable[NDArray], has_own: bool) -> bool:
    """The outputs are spoilt by a fault of this call, and by one in any call that an array comes from.

    Gives whether there may be one.
    """
    inherited = [flags for array in arrays if array._unread for flags in list(array._unread)]
    if unread := device._faults.add(inherited, are_own=False) if inherited or has_own else None:
        for array in outputs:
            array._unread = unread
    return bool(unread)


class ModuleFunction:
    """Called with arrays and scalars in the order of the build's `args`. Returns once the work is queued."""

    def __init__(
        self,
        artifacts: Sequence[Artifact],
        target: Target,
        precompiled: Mapping[Variant, Precompiled],
        model: Model | None = None,
    ) -> None:
        """Without a model that calls them, there is one artifact."""
        self._artifacts, self._target, self._precompiled = artifacts, target, precompiled
        self._model = model or as_model(artifacts[0].default.program)
        self._program = program = self._model.interface
        self._is_on_host = target.kind.device_kind == "cpu"
        # A kernel needs only an array's address, which is quicker to make.
        calls_python = any(isinstance(step, HostCall) for step in nested_steps(program.steps))
        self.share: Callable[[Any], int] = memory_of if calls_python else address_of
        params = list(enumerate(program.params))
        self._arrays = [position for position, param in params if isinstance(param, Buffer)]
        self.scalar_readers = [
            (position, scalar_reader(param.dtype, arguments.label(program, position)))
            for position, param in params
            if isinstance(param, Var)
        ]
        self._bound: MemoryCache[BoundCall] = MemoryCache(MAX_BOUND_CALLS)
        # Most calls repeat the one before, and comparing is quicker than looking up.
        self._last: tuple[list[Any], BoundCall] | None = None
        self._executors: dict[tuple[Device, bool], Executor] = {}

    @functools.cached_property
    def shaping_scalars(self) -> tuple[int, ...]:
        """The positions of the scalars whose values a bound call depends on."""
        return self._default[0].host.shaping_scalars

    def __call__(self, *args: Any) -> None:
        self.run(args)

    def run(self, args: Sequence[Any]) -> None:
        if len(args) != len(self._program.params):
            raise arguments.count_error(self._program, len(args))
        slots = list(args)
        # Calls with one signature pass the same checks, and share a bound call. It opens with the arrays' layouts.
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
                slots[position] = self.share(array)
            else:
                hooks.interop().run(self, args)
                return None
            signature.append(layout)
        if self.scalar_readers:
            for position, read in self.scalar_readers:
                slots[position] = read(args[position])
            signature += [slots[position].tobytes() for position in self.shaping_scalars]
        if (last := self._last) is None or last[0] != signature:
            key = tuple(signature)
            last = self._last = signature, self._bound.get(key) or self._bound.put(key, self.bind(signature, slots))
        (bound := last[1]).run(slots)
        if bound.device._faults.by_thread:
            self.pass_on_faults(bound.device, args, has_numpy)
        return None

    def bind(
        self,
        layouts: Sequence[Layout],
        slots: Sequence[Any],
        device: Device | None = None,
        scratch: list[Scratch] | None = None,
        offload: Offloader | None = None,
    ) -> BoundCall:
        """Checks arrays of these layouts, and of the slots reads only the `shaping_scalars`.

        Outputs at the end may be left out, for the caller to make in the `shapes` that it is told.
        """
        found, shapes = arguments.check_arrays(self._program, self._target.kind.device_kind, layouts)
        executor = self._executor(device or found)
        if (bound := executor.bind(shapes, slots, offload)) is None:
            executor = self._executor(executor.device, is_wide=True)
            bound = executor.bind(shapes, slots, offload)
        assert bound is not None
        given = dict(zip(self._arrays, layouts, strict=False))
        return BoundCall(self._program, given, shapes, executor, *bound, scratch)

    def expect_many_calls(self, device: Device) -> None:
        """The next call on the device compiles the launches, so that no later one stops to."""
        if device.kind == self._target.kind.device_kind and device.exist:
            self._executor(device).compiled.patience = 0

    def pass_on_faults(self, device: Device, args: Sequence[Any], has_numpy: bool) -> None:
        program, ours = self._program, {p: args[p] for p in self._arrays if isinstance(args[p], NDArray)}
        outputs = [array for position, array in ours.items() if program.params[position] in program.outputs]
        # Nothing synchronises before a NumPy array is read.
        if pass_on_faults(device, ours.values(), outputs, bool(program.faults)) and has_numpy:
            device._faults.check()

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

    def _executor(self, device: Device, is_wide: bool = False) -> Executor:
        if (device, is_wide) not in self._executors:
            executor = Executor(*(self._wide if is_wide else self._default), self._target, device, self._precompiled)
            self._executors.setdefault((device, is_wide), executor)
        return self._executors[device, is_wide]

    @functools.cached_property
    def _default(self) -> tuple[PythonProgram, list[Variant]]:
        return self._printed([each.default for each in self._artifacts], [a.largest_index for a in self._artifacts])

    @functools.cached_property
    def _wide(self) -> tuple[PythonProgram, list[Variant]]:
        """Where one of a model's functions needs 64-bit indices, all that may need them have them."""
        return self._printed([a.default if a.largest_index is None else a.make_wide() for a in self._artifacts], [])

    def _printed(self, variants: list[Variant], largest: list[Expr | None]) -> tuple[PythonProgram, list[Variant]]:
        host = lower_host(self._model, [each.program for each in variants], largest)
        return PythonProgram(host, self._target.kind.device_kind), variants

    def __repr__(self) -> str:
        return f"<function {self._program.name} for {self._target.kind}>"
