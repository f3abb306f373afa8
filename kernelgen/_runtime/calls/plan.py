"""A call, worked out ahead of time for all arguments of the same shapes.

A plan runs on a list of slots: the call's arguments, then the fault flags, then scratch memory.
Its actions name those by position, so running one evaluates nothing. Host loops are written out,
unless that would take too much memory: then each call works its actions out as it goes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.dtype import DType, Number
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Expr, Var, is_op
from kernelgen._core.ir.program import (
    FaultFlags,
    HostCall,
    Kernel,
    Launch,
    Program,
    Repeat,
    ScalarPack,
    Step,
    nested_steps,
)
from kernelgen._core.ir.walk import variables
from kernelgen._runtime.calls.registry import registered_function
from kernelgen._runtime.calls.scalars import scalar_carrier
from kernelgen._runtime.devices.backend import BackendKernel, Extents
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import Layout, NDArray

# A plan keeps this many actions, besides one launch of each kernel.
MAX_KEPT_ACTIONS = 1024

Action = Callable[[Sequence[Any]], object]
Counters = Mapping[Var, int]
# Gives the kernel for a launch, from its block and its bytes of dynamic shared memory.
Loader = Callable[[Kernel, Extents, int], BackendKernel]


class Values(NamedTuple):
    """A list in which some entries are known, and the others are taken from a call's slots."""

    known: list[Any]
    # A position in the list, its slot, and what converts the slot, if it is not right already.
    taken: list[tuple[int, int, Callable[[Any], Any] | None]]

    def add(self, value: object) -> None:
        self.known.append(value)

    def take(self, slot: int, convert: Callable[[Any], Any] | None = None) -> None:
        self.taken.append((len(self.known), slot, convert))
        self.known.append(None)

    def fill(self, slots: Sequence[Any]) -> list[Any]:
        values = self.known.copy()
        for position, slot, convert in self.taken:
            values[position] = convert(slots[slot]) if convert else slots[slot]
        return values


class _Launching(NamedTuple):
    kernel: BackendKernel
    grid: Extents
    block: Extents
    args: Values

    def run(self, slots: Sequence[Any]) -> None:
        kernel, grid, block, args = self
        kernel.launch(grid, block, args.fill(slots))


class Plan:
    def __init__(self, program: Program, values: Mapping[Var, Number], device: Device, load: Loader) -> None:
        self._program, self._values, self._device, self._load = program, values, device, functools.cache(load)
        # The values of the expressions that use no loop's counter.
        self._fixed: dict[Expr, Number] = {}
        bindings = [binding for kernel in program.kernels for binding in kernel.bindings]
        packs = {b.source: b.param.dtype for b in bindings if isinstance(b.source, ScalarPack)}
        owners = (*program.params, program.faults, *program.workspaces, *packs)
        self._slots: dict[object, int] = {owner: slot for slot, owner in enumerate(owners)}

        # The size of each workspace and then of each scalar pack, in the order of their slots.
        self.scratch_bytes = [buffer.dtype.itemsize * math.prod(self._shape(buffer)) for buffer in program.workspaces]
        self.scratch_bytes += [dtype.itemsize * len(pack.values) for pack, dtype in packs.items()]
        limit = MAX_KEPT_ACTIONS + len(program.kernels) + len(packs)
        kept = list(itertools.islice(self, limit))
        self.actions: Iterable[Action] = kept if len(kept) < limit else self

    def __iter__(self) -> Iterator[Action]:
        return self._actions(self._program.steps, {})

    def bind(self, slots: Sequence[Any]) -> list[Callable[[], object]]:
        """The actions for slots that stay the same from call to call, with all that can be done ahead done."""

        def bound(action: Action) -> Callable[[], object]:
            if isinstance(launch := getattr(action, "__self__", None), _Launching):
                return launch.kernel.bind(launch.grid, launch.block, launch.args.fill(slots))
            return functools.partial(action, slots)

        def run_all() -> None:
            for action in self:
                action(slots)

        return [run_all] if self.actions is self else list(map(bound, self.actions))

    def _actions(self, steps: Iterable[Step], counters: Counters) -> Iterator[Action]:
        for step in steps:
            if isinstance(step, Launch):
                yield from self._launch(self._program.kernels[step.kernel], counters)
            elif isinstance(step, Repeat):
                for count in range(*self._extents((step.start, step.stop), counters)):
                    yield from self._actions(step.steps, {**counters, step.var: count})
            elif self._value(step.condition, counters):
                yield self._host_call(step, counters)

    def _launch(self, kernel: Kernel, counters: Counters) -> Iterator[Action]:
        if not self._value(kernel.condition, counters):
            return
        grid, block = self._extents(kernel.grid, counters), self._extents(kernel.block, counters)
        if min(*grid, *block) <= 0:
            return
        args = Values([], [])
        for binding in kernel.bindings:
            if isinstance(binding.source, ScalarPack):
                yield self._write_pack(binding.source, binding.param.dtype, counters)
            self._pass(args, binding.source, binding.param.dtype, counters)
        shared_bytes = max(int(self._value(kernel.dynamic_shared_bytes, counters)), 0)
        yield _Launching(self._load(kernel, block, shared_bytes), grid, block, args).run

    def _write_pack(self, pack: ScalarPack, dtype: DType, counters: Counters) -> Action:
        scalars, slot, write = Values([], []), self._slots[pack], self._device._driver().write
        for value in pack.values:
            self._pass(scalars, value, dtype, counters)
        return lambda slots: write(slots[slot], np.array(scalars.fill(slots), scalar_carrier(dtype)).view(np.uint8))

    def _pass(
        self, into: Values, source: Buffer | Expr | ScalarPack | FaultFlags, dtype: DType, counters: Counters
    ) -> None:
        if not isinstance(source, Expr):
            into.take(self._slots[source])
        elif (variable := _widened_variable(source)) is not None and variable in self._slots:
            into.take(
                self._slots[variable],
                None if scalar_carrier(dtype) is scalar_carrier(variable.dtype) else scalar_carrier(dtype),
            )
        else:
            into.add(scalar_carrier(dtype)(dtype.convert(self._value(source, counters))))

    def _host_call(self, call: HostCall, counters: Counters) -> Action:
        program, args = self._program, Values([], [])
        registered_function(call)  # refuses the call before anything is launched
        for arg in call.args:
            if isinstance(arg, Buffer):
                is_writable = arg in program.outputs or arg in program.workspaces
                layout = Layout(self._device, arg.dtype, self._shape(arg), is_writable)
                args.take(self._slots[arg], functools.partial(NDArray, layout))
            elif isinstance(arg, str):
                args.add(arg)
            elif (variable := _widened_variable(arg)) in self._slots and variable is not None:
                args.take(self._slots[variable], np.generic.item)
            else:
                args.add(self._value(arg, counters))
        return lambda slots: registered_function(call)(*args.fill(slots))

    def _shape(self, buffer: Buffer) -> Extents:
        return tuple(max(extent, 0) for extent in self._extents(buffer.shape, {}))

    def _extents(self, extents: Iterable[Expr], counters: Counters) -> Extents:
        return tuple(int(self._value(extent, counters)) for extent in extents)

    def _value(self, expr: Expr, counters: Counters) -> Number:
        if expr in self._fixed:
            return self._fixed[expr]
        if isinstance(expr, Var) and expr in counters:
            return counters[expr]
        value = evaluate(expr, {**self._values, **counters} if counters else self._values)
        if not counters or counters.keys().isdisjoint(variables(expr)):
            self._fixed[expr] = value
        return value


def shaping_variables(program: Program) -> set[Var]:
    """The variables whose values a plan depends on. Any other scalar is only handed on."""
    shapes = [buffer.shape for buffer in (*program.params, *program.workspaces) if isinstance(buffer, Buffer)]
    used = [extent for shape in shapes for extent in shape]
    used += [part for rule in program.sizes for part in (rule.offset, rule.scale)]
    used += [check.condition for check in program.checks]
    passed: list[object] = []
    for kernel in program.kernels:
        used += [kernel.condition, *kernel.grid, *kernel.block, kernel.dynamic_shared_bytes]
        for binding in kernel.bindings:
            passed += binding.source.values if isinstance(binding.source, ScalarPack) else [binding.source]
    for step in nested_steps(program.steps):
        if isinstance(step, Repeat):
            used += [step.start, step.stop]
        elif isinstance(step, HostCall):
            used.append(step.condition)
            passed += step.args
    used += [value for value in passed if isinstance(value, Expr) and _widened_variable(value) is None]
    return set(variables(*used))


def _widened_variable(value: Expr) -> Var | None:
    """The variable that `value` equals, if it is one under casts that lose nothing."""
    types = []
    while is_op(value, "cast"):
        types.append(value.dtype)
        value = value.args[0]
    own = value.dtype
    is_exact = all(
        not (dtype.is_small_float or dtype.is_bool)
        and dtype.is_float == own.is_float
        and np.can_cast(scalar_carrier(own), scalar_carrier(dtype))
        for dtype in types
    )
    return value if isinstance(value, Var) and is_exact else None
