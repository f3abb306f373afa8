"""A model on a device: its arrays, and the model's function as it is bound to them."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen._core import hooks
from kernelgen._core.ir.expr import Buffer, int_value
from kernelgen._core.ir.model import Offloaded
from kernelgen._runtime.calls.executor import Scratch
from kernelgen._runtime.calls.function import BoundCall, ModuleFunction, pass_on_faults
from kernelgen._runtime.devices.device import Device, device
from kernelgen._runtime.devices.ndarray import Layout, NDArray, allocate
from kernelgen._runtime.devices.timing import Timing, evaluator
from kernelgen.errors import ArgumentError
from kernelgen.graph._offload.plugins import OpenPlugin, open_plugin


class Instance:
    """What `GraphModule.module` is. One thread may use it at a time."""

    def __init__(self, function: ModuleFunction, where: Device, weights: Callable[[Device], list[NDArray]]) -> None:
        self._function, self._device = function, where
        self._model = model = function._model
        offloaded = [call for call in model.calls if isinstance(call, Offloaded)]
        needed = {call.library: call.version for call in sorted(offloaded, key=lambda call: call.version)}
        self._libraries = {name: open_plugin(name, version, where) for name, version in needed.items()}
        self._offload = functools.partial(_prepare, self._libraries)
        self._inputs, self._outputs = model.inputs, model.interface.outputs
        # Of the weights, the inputs that have been set, and the outputs of the last run.
        self._arrays: dict[Buffer, NDArray] = dict(zip(model.weights, weights(where), strict=True))
        # Their memory, in the order in which the launches take it.
        self._positions = {buffer: k for k, buffer in enumerate((*model.interface.params, *model.weights))}
        self._slots = [None] * len(model.interface.params) + [weight._memory for weight in self._arrays.values()]
        self._scratch: list[Scratch] = []
        # None while some array has been replaced since it was bound.
        self._bound: BoundCall | None = None
        self._has_run = False

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name == "run":
            return self._run
        graph_module = hooks.model_executor().GraphModule
        if name.startswith("_") or not callable(getattr(graph_module, name, None)):
            raise ArgumentError(f"A model has no function {name!r}. It has 'run', and the methods of GraphModule.")
        return getattr(graph_module(self), name)  # type: ignore[no-any-return]

    def time_evaluator(
        self, name: str, dev: Device, number: int = 10, repeat: int = 1, min_repeat_ms: float = 0
    ) -> Callable[..., Timing]:
        """As `Module.time_evaluator`, for "run". An input that has not been set is zeros."""
        if device(dev) is not self._device:
            raise ArgumentError(f"The evaluator times {device(dev)}, but the model is on {self._device}.")
        measure = evaluator(self[name], self._device, number, repeat, min_repeat_ms)
        self._function.expect_many_calls(self._device)

        def measured(*args: Any) -> Timing:
            self._fill_inputs()
            return measure(*args)

        return measured

    def _fill_inputs(self) -> None:
        for buffer in self._inputs:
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
            self._bound = None  # a library may have packed the old values
        if kept is None or kept.shape != shape or not kept._layout.is_writable:
            self._bound = None
            layout = Layout(self._device, buffer.dtype, shape, True)
            kept = self._arrays[buffer] = NDArray(layout, allocate(self._device, layout.nbytes))
            self._slots[self._positions[buffer]] = kept._memory
        return kept

    def _run(self) -> None:
        bound = self._bound or self._bind()
        try:
            bound.launch(*self._slots)
        finally:
            if self._device._faults.by_thread:
                outputs = [self._arrays[output] for output in self._outputs]
                pass_on_faults(self._device, self._arrays.values(), outputs, bool(bound.executor.python.host.faults))
        self._has_run = True

    def _bind(self) -> BoundCall:
        arrays, self._has_run = self._arrays, False
        if unset := [buffer for buffer in self._inputs if buffer not in arrays]:
            self._require(unset)
        layouts = [arrays[buffer]._layout for buffer in self._inputs]
        bound = self._function.bind(layouts, (), self._device, self._scratch, self._offload)
        for output, shape in zip(self._outputs, bound.shapes[len(layouts) :], strict=True):
            self._array(output, shape or ())
        self._bound = bound
        return bound

    def _require(self, unset: Sequence[Buffer]) -> None:
        """An input that nothing reads, and whose shape is known, may be left as zeros."""
        used = {arg for call in self._model.calls for arg in call.args}
        if missing := [repr(b.name) for b in unset if b in used or None in map(int_value, b.shape)]:
            listed = ", ".join(missing[:8]) + f" and {len(missing) - 8} more" * (len(missing) > 8)
            raise ArgumentError(f"The model cannot run before set_input has given it {listed}.")
        self._fill_inputs()


def _prepare(libraries: Mapping[str, OpenPlugin], call: Offloaded, arrays: Sequence[NDArray]) -> Callable[[], object]:
    return libraries[call.library].prepare(json.loads(call.region), arrays[:-1], arrays[-1])
