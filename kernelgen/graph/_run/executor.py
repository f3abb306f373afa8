"""`GraphModule`, through which a built model is given inputs and run."""

from __future__ import annotations

import json
import numbers
from typing import Any

import numpy as np

from kernelgen._core.ir.expr import Buffer, int_value
from kernelgen._core.ir.printer import format_expr
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import NDArray, array
from kernelgen._runtime.devices.timing import Timing
from kernelgen.errors import ArgumentError, FormatError
from kernelgen.graph._ir.expr import host_array
from kernelgen.graph._ir.parameters import checksum, converted, load_param_dict
from kernelgen.graph._run.instance import Instance
from kernelgen.graph._run.library import Library
from kernelgen.graph._run.profile import ModelProfile, profile


class GraphModule:
    """`GraphModule(lib["default"](device))`. Modules of one library share its weights; give each thread its own."""

    def __init__(self, module: Instance) -> None:
        if not isinstance(module, Instance):
            raise ArgumentError(f'GraphModule takes lib["default"](device), and not a {type(module).__name__}.')
        self.module, model = module, module._model
        self._inputs, self._outputs = model.inputs, model.interface.outputs
        self._named = {buffer.name: buffer for buffer in (*model.weights, *self._inputs)}
        self._fixed = {buffer: list(map(int_value, buffer.shape)) for buffer in self._named.values()}
        self._bound = {name: (dtype, crc) for name, dtype, crc in model.bound}

    def set_input(self, /, key: str | int | None = None, value: Any = None, **params: Any) -> None:
        """Copies arrays from any device, by name or by position. Values are converted to the input's dtype."""
        if key is not None and not isinstance(key, str | numbers.Integral) and "key" in self._named:
            key, params = None, params | {"key": key}
        if key is None and value is not None:
            params = params | {"value": value}
        if key is not None:
            self._set(key, value)
        for name, given in params.items():
            self._set(name, given)

    def _set(self, key: str | int, value: Any) -> None:
        if isinstance(key, str) and key in self._bound:
            dtype, crc = self._bound[key]
            if checksum(converted(host_array(value, f"The parameter {key!r}"), dtype, key)) != crc:
                raise ArgumentError(
                    f"{key!r} was given other values in build's params, and those are compiled into the model. "
                    "Build again, or leave it out of params to keep it an input."
                )
            return
        buffer, module = self._buffer(key), self.module
        if value is module._arrays.get(buffer) and value is not None:
            return
        if not (isinstance(value, NDArray) and value._layout.dtype == buffer.dtype):
            is_ready = type(value) is np.ndarray and value.dtype == buffer.dtype.numpy()
            what = f"The input {buffer.name!r}"
            value = value if is_ready else converted(host_array(value, what), str(buffer.dtype), what)
        shape, fixed = tuple(value.shape), self._fixed[buffer]
        if len(shape) != len(fixed) or any(size not in (None, given) for size, given in zip(fixed, shape, strict=True)):
            wanted = ", ".join(map(format_expr, buffer.shape)) + "," * (len(fixed) == 1)
            raise ArgumentError(f"The input {buffer.name!r} must have shape ({wanted}), but has {shape}.")
        module._array(buffer, shape).copyfrom(value)

    def _buffer(self, key: object) -> Buffer:
        if isinstance(key, str) and key in self._named:
            return self._named[key]
        if isinstance(key, int | np.integer) and 0 <= key < len(self._inputs):
            return self._inputs[key]
        names = ", ".join(repr(buffer.name) for buffer in self._inputs[:12]) + ", ..." * (len(self._inputs) > 12)
        shown = repr(key) if isinstance(key, str | numbers.Integral) else f"that a {type(key).__name__} names"
        raise ArgumentError(f"The model has no input {shown}. It has {names or 'none'}.")

    def run(self, /, **inputs: Any) -> None:
        """Sets these inputs, and queues the model's kernels."""
        for name, value in inputs.items():
            self._set(name, value)
        self.module._run()

    def get_output(self, index: int, out: NDArray | None = None) -> NDArray:
        """A copy of an output of the last run, on the device or in `out`. Nested tuples are flattened."""
        if not isinstance(index, int | np.integer) or not -len(self._outputs) <= index < len(self._outputs):
            raise ArgumentError(f"The model has {len(self._outputs)} outputs, and so no output {index!r}.")
        if not self.module._has_run:
            raise ArgumentError("The model has no output before it has run.")
        result = self.module._arrays[self._outputs[index]]
        return array(result, result.device) if out is None else result.copyto(out)

    def get_input(self, index: str | int, out: NDArray | None = None) -> NDArray:
        """The model's own array for an input, which is zeros until it is set."""
        kept = self.module._input(self._buffer(index))
        return kept if out is None else kept.copyto(out)

    def get_num_inputs(self) -> int:
        """How many inputs the model has."""
        return len(self._inputs)

    def get_num_outputs(self) -> int:
        """How many outputs the model has."""
        return len(self._outputs)

    def get_input_index(self, name: str) -> int:
        """-1 if there is no such input."""
        return next((position for position, buffer in enumerate(self._inputs) if buffer.name == name), -1)

    def get_input_info(self) -> tuple[dict[str, tuple[int | str, ...]], dict[str, str]]:
        """The shapes of the inputs by name, with symbolic sizes as text, and their dtypes."""
        shapes = {
            buffer.name: tuple(format_expr(n) if (size := int_value(n)) is None else size for n in buffer.shape)
            for buffer in self._inputs
        }
        return shapes, {buffer.name: str(buffer.dtype) for buffer in self._inputs}

    def load_params(self, params_bytes: Any) -> None:
        """Sets inputs and weights from what `save_param_dict` stored."""
        for name, value in load_param_dict(params_bytes).items():
            self._set(name, value)

    def benchmark(
        self,
        device: Device | None = None,
        func_name: str = "run",
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float | None = None,
        **inputs: Any,
    ) -> Timing:
        """The time of a run, in seconds."""
        self.set_input(**inputs)
        return self.module.time_evaluator(
            func_name, device or self.module._device, number, repeat, min_repeat_ms or 0
        )()

    def profile(self, /, repeat: int = 10, **inputs: Any) -> ModelProfile:
        """The median time of each kernel over some whole runs, waiting for the device after each. Print it."""
        self.set_input(**inputs)
        return profile(self.module, repeat)

    def __getitem__(self, name: str) -> Any:
        return self.module[name]


def create(graph_json_str: str, libmod: Library, device: Any = None, ctx: Any = None) -> GraphModule:
    """The module for the `graph` and `lib` of `graph, lib, params = build(...)`. It has the weights already."""
    if not isinstance(libmod, Library):
        raise ArgumentError(f"create takes a library from graph.build, and not a {type(libmod).__name__}.")
    try:
        text = graph_json_str.lstrip("\ufeff") if isinstance(graph_json_str, str) else graph_json_str
        is_own = json.loads(text) == json.loads(libmod.get_graph_json())
    except (TypeError, ValueError) as error:
        raise FormatError(f"The graph is not the JSON text that build gave: {error}") from None
    if not is_own:
        raise FormatError("The graph is not that of this library. Use the two that one build gave.")
    where = ctx if device is None else device
    return GraphModule(libmod["default"](*where if isinstance(where, list | tuple) else [where]))
