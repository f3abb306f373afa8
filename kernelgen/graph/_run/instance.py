"""A model on a device: its inputs, its memory, and the launches for the shapes that it was last given."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.cache import MemoryCache
from kernelgen._core.dtype import Number
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Var, int_value
from kernelgen._core.ir.model import Invoke, Model, Offloaded
from kernelgen._core.ir.program import Program
from kernelgen._runtime.calls import arguments
from kernelgen._runtime.calls.executor import Executor
from kernelgen._runtime.calls.function import Function
from kernelgen._runtime.calls.plan import Plan
from kernelgen._runtime.calls.scalars import scalar_carrier
from kernelgen._runtime.devices.backend import Memory
from kernelgen._runtime.devices.device import Device, device
from kernelgen._runtime.devices.faults import FaultMemory
from kernelgen._runtime.devices.ndarray import Layout, NDArray, allocate, empty
from kernelgen._runtime.devices.timing import Timing, evaluator
from kernelgen.errors import ArgumentError
from kernelgen.graph._offload.plugins import open_plugin

_MOST_PLANS = 64

Action = Callable[[], object]


class _Sized(NamedTuple):
    """All that follows from the shapes of the inputs."""

    values: Mapping[Var, Number]
    # For each call that is not offloaded.
    plans: dict[Invoke, tuple[Executor, Plan]]
    shapes: dict[Buffer, tuple[int, ...]]


class Instance:
    """What `GraphModule.module` is. One thread may use it at a time."""

    def __init__(
        self, model: Model, functions: Sequence[Function], where: Device, weights: Callable[[Device], list[NDArray]]
    ) -> None:
        self._model, self._functions, self._device = model, functions, where
        offloaded = [call for call in model.calls if isinstance(call, Offloaded)]
        needed = {call.library: call.version for call in sorted(offloaded, key=lambda call: call.version)}
        self._libraries = {name: open_plugin(name, version, where) for name, version in needed.items()}
        # Of the weights, the inputs that have been set, and the outputs of the last run.
        self._arrays: dict[Buffer, NDArray] = dict(zip(model.weights, weights(where), strict=True))
        self._blocks: dict[Buffer, tuple[int, Memory]] = {}
        self._sized: MemoryCache[_Sized] = MemoryCache(_MOST_PLANS)
        # For each call, and for all of them; None while some array has been replaced since they were bound.
        self._steps: list[list[Action]] = []
        self._actions: list[Action] | None = None
        self._alive: list[object] = []
        self._flags: dict[Executor, FaultMemory] = {}
        self._values: Mapping[Var, Number] = {}
        self._has_run = False

    def __getitem__(self, name: str) -> Callable[..., Any]:
        from kernelgen.graph._run.executor import GraphModule

        if name == "run":
            return self._run
        if name.startswith("_") or not callable(getattr(GraphModule, name, None)):
            raise ArgumentError(f"A model has no function {name!r}. It has 'run', and the methods of GraphModule.")
        return getattr(GraphModule(self), name)  # type: ignore[no-any-return]

    def time_evaluator(
        self, name: str, dev: Device, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0
    ) -> Callable[..., Timing]:
        """As `Module.time_evaluator`, for "run". An input that has not been set is zeros."""
        if device(dev) is not self._device:
            raise ArgumentError(f"The evaluator times {device(dev)}, but the model is on {self._device}.")
        measure = evaluator(self[name], self._device, number, repeat, min_repeat_ms)

        def measured(*args: Any) -> Timing:
            self._fill_inputs()
            return measure(*args)

        return measured

    def _fill_inputs(self) -> None:
        for buffer in self._model.inputs:
            self._input(buffer)

    def _input(self, buffer: Buffer) -> NDArray:
        if buffer not in self._arrays:
            if None in (shape := list(map(int_value, buffer.shape))):
                raise ArgumentError(f"The input {buffer.name!r} has a symbolic shape, so it must be set first.")
            zeros = np.zeros([size or 0 for size in shape], buffer.dtype.numpy())
            self._array(buffer, zeros.shape).copyfrom(zeros)
        return self._arrays[buffer]

    def _array(self, buffer: Buffer, shape: tuple[int, ...]) -> NDArray:
        """One to write a tensor's values into. A weight is shared with the library until then."""
        kept = self._arrays.get(buffer)
        if self._libraries and buffer in self._model.weights:
            self._actions = None  # a library may have packed the old values
        if kept is None or kept.shape != shape or not kept._layout.is_writable:
            self._actions = None
            kept = self._arrays[buffer] = empty(shape, str(buffer.dtype), self._device)
        return kept

    def _run(self) -> None:
        self._device._driver()  # this raises in a forked child
        actions = self._bind() if self._actions is None else self._actions
        try:
            for action in actions:
                action()
        finally:
            if self._flags or self._device._faults.by_thread:
                self._pass_on_faults()
        self._has_run = True

    def _pass_on_faults(self) -> None:
        faults = self._device._faults
        inherited = [flags for array in self._arrays.values() for flags in list(array._unread or ())]
        if inherited or self._flags:
            faults.add(inherited, are_own=False)
            unread = faults.add(self._flags.values())
            for output in self._model.interface.outputs:
                self._arrays[output]._unread = unread

    def _bind(self) -> list[Action]:
        model, self._has_run = self._model, False
        self._require_inputs()
        key = tuple(self._arrays[buffer].shape for buffer in model.inputs)
        sized = self._sized.get(key) or self._sized.put(key, self._size(dict(zip(model.inputs, key, strict=True))))
        self._steps, self._alive, self._values = [], [sized], sized.values
        for block in model.interface.workspaces:
            if block not in self._blocks or self._blocks[block][0] < sized.shapes[block][0]:
                self._blocks.pop(block, None)  # the device may not have room for both
                self._blocks[block] = sized.shapes[block][0], allocate(self._device, sized.shapes[block][0])
        for output in model.interface.outputs:
            self._array(output, sized.shapes[output])
        memory: dict[object, Any] = {buffer: array._memory for buffer, array in self._arrays.items()}
        memory |= {block: kept for block, (_, kept) in self._blocks.items()}
        memory |= {size: scalar_carrier(size.dtype)(value) for size, value in sized.values.items()}
        self._steps = [self._bind_call(call, sized, memory) for call in model.calls]
        self._actions = [action for step in self._steps for action in step]
        return self._actions

    def _require_inputs(self) -> None:
        used = {arg for call in self._model.calls for arg in call.args}
        unset = [buffer for buffer in self._model.inputs if buffer not in self._arrays]
        if missing := [repr(b.name) for b in unset if b in used or None in map(int_value, b.shape)]:
            listed = ", ".join(missing[:8]) + f" and {len(missing) - 8} more" * (len(missing) > 8)
            raise ArgumentError(f"The model cannot run before set_input has given it {listed}.")
        self._fill_inputs()

    def _size(self, shapes: Mapping[Buffer, tuple[int, ...]]) -> _Sized:
        interface = self._model.interface
        values = arguments.bind_sizes(interface, shapes, {})

        @functools.cache
        def planned(position: int, sizes: tuple[Number, ...]) -> tuple[Executor, Plan]:
            function = self._functions[position]
            own = dict(zip(_scalars(function._program), sizes, strict=True))
            executor = function._executor_for(self._device, own)
            return executor, executor.plan(own)

        invoked = [call for call in self._model.calls if isinstance(call, Invoke)]
        plans = {c: planned(c.function, tuple(values[arg] for arg in c.args if isinstance(arg, Var))) for c in invoked}
        tensors = [tensor for call in self._model.calls if isinstance(call, Offloaded) for tensor in call.tensors]
        buffers = (*interface.outputs, *interface.workspaces, *tensors)
        return _Sized(values, plans, {b: tuple(int(evaluate(n, values)) for n in b.shape) for b in buffers})

    def _bind_call(self, call: Invoke | Offloaded, sized: _Sized, memory: Mapping[object, Any]) -> list[Action]:
        args = [memory.get(arg) for arg in call.args]
        if isinstance(call, Offloaded):
            layouts = [Layout(self._device, t.dtype, sized.shapes[t], t is call.tensors[-1]) for t in call.tensors]
            *inputs, output = map(NDArray, layouts, args)
            if not layouts[-1].nbytes:
                return []
            return [self._libraries[call.library].prepare(json.loads(call.region), inputs, output)]
        executor, plan = sized.plans[call]
        if executor.checks_indices and executor not in self._flags:
            self._flags[executor] = executor.new_flags()
        slots = executor.slots(plan, args, self._flags.get(executor), [memory[block] for block in call.workspaces])
        self._alive.append(slots)
        return plan.bind(slots)


def _scalars(program: Program) -> list[Var]:
    return [param for param in program.params if isinstance(param, Var)]
