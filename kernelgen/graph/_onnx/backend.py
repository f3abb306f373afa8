"""The classes of `kernelgen.graph.onnx_backend`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from kernelgen._core import locks
from kernelgen._core.cache import MemoryCache
from kernelgen._runtime.devices.device import device as device_of
from kernelgen.errors import ArgumentError, DefinitionError, KernelgenError
from kernelgen.graph._build.build import build
from kernelgen.graph._onnx.definitions import opsets_of
from kernelgen.graph._onnx.inputs import InputTypes, declared_dtype
from kernelgen.graph._onnx.model import convert, required_inputs
from kernelgen.graph._onnx.reading import Array, Source, read
from kernelgen.graph._onnx.refusals import Refusals, Unsupported, UnsupportedModel
from kernelgen.graph._onnx.walk import Walk
from kernelgen.graph._run.executor import GraphModule

_TARGETS = {"CPU": "c", "CUDA": "cuda"}
_KEPT_BUILDS = 16


def _parse_device(device: str) -> tuple[str, int]:
    kind, _, number = device.strip().upper().partition(":")
    if kind not in _TARGETS or not (number or "0").isdecimal():
        raise ArgumentError(f'A device is "CPU", "CUDA" or such as "CUDA:1", not {device!r}. Give others as target=.')
    return _TARGETS[kind], int(number or 0)


def _survey(source: Source) -> Refusals:
    """What is unsupported whatever the inputs are."""
    walk = Walk(source)
    walk.survey(source.model.graph.node, opsets_of(source.model), enters_branches=False)
    for info in source.model.graph.input:
        try:
            declared_dtype(info)
        except Unsupported as cause:
            walk.refusals.add("An input", cause, repr(info.name))
    return walk.refusals


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, source: Source, target: Any, device_id: int) -> None:
        self._source, self._target, self._device = source, target, device_of(target, device_id)
        self._outputs = base.namedtupledict("Outputs", [info.name for info in source.model.graph.output])
        # The inputs whose values a build has needed.
        self._fixed: frozenset[str] = frozenset()
        self._builds: MemoryCache[Any] = MemoryCache(_KEPT_BUILDS)
        self._lock = locks.lock()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position and by name, for a list or a dict of arrays."""
        arrays = self._arrays(inputs)
        with self._lock:
            if (module := self._builds.get(self._key(arrays))) is None:
                mod, params = self._import(arrays)
                module = GraphModule(build(mod, self._target, params=params)["default"](self._device))
                self._builds.put(self._key(arrays), module)
            for name in arrays.keys() - self._fixed:
                module.set_input(name, arrays[name])
            module.run()
            return self._outputs(*(module.get_output(k).numpy() for k in range(module.get_num_outputs())))

    def _arrays(self, inputs: Any) -> dict[str, Array]:
        declared, required = {info.name: info for info in self._source.model.graph.input}, required_inputs(self._source)
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) not in (len(required), len(declared)):
                raise ArgumentError(f"The model's inputs are {required}, but {len(inputs)} arrays were given.")
            inputs = dict(zip(required if len(inputs) == len(required) else declared, inputs, strict=True))
        if not set(required) <= inputs.keys() <= declared.keys():
            raise ArgumentError(f"The model's inputs are {required}, but {list(inputs)} were given.")
        arrays = {}
        for name, value in inputs.items():
            array = self._source.array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
            if array.dtype.name != (dtype := declared_dtype(declared[name])):
                raise ArgumentError(f"The input {name!r} must be {dtype}, not {array.dtype}.")
            arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
        return arrays

    def _key(self, arrays: Mapping[str, Array]) -> tuple[object, ...]:
        return tuple((name, x.shape, name in self._fixed and x.tobytes()) for name, x in sorted(arrays.items()))

    def _import(self, arrays: Mapping[str, Array]) -> tuple[Any, dict[str, Array]]:
        shapes = {name: array.shape for name, array in arrays.items()}
        try:
            types = InputTypes(self._source.model.graph.input, list(arrays), shapes, None)
        except DefinitionError as error:
            raise ArgumentError(str(error)) from None
        while True:
            try:
                return convert(self._source, types, fixed={name: arrays[name] for name in self._fixed & arrays.keys()})
            except UnsupportedModel as error:
                if not (needed := error.inputs & arrays.keys() - self._fixed):
                    raise
                self._fixed |= needed


class Backend(base.Backend):
    """`device` is "CPU" or "CUDA". `target=` chooses any of kernelgen's targets in its place."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine has the device."""
        try:
            return device_of(*_parse_device(device)).exist
        except KernelgenError:
            return False

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether its operators and the types of its inputs are supported. A run may still refuse an attribute."""
        return not _survey(read(model))

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", target: Any = None, **kwargs: Any) -> BackendRep:
        """Reads a model, given as for `from_onnx`, and refuses the operators that are unsupported."""
        source, (usual, device_id) = read(model), _parse_device(device)
        if refusals := _survey(source):
            raise refusals.error()
        return BackendRep(source, target or usual, device_id)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version=` is by default the newest."""
        helper, names = onnx.helper, list(filter(None, node.input))
        if not isinstance(inputs, Mapping):
            given: Sequence[Any] = [value for value in inputs if value is not None]
            if len(given) != len(names):
                raise ArgumentError(f"The node's inputs are {names}, but {len(given)} arrays were given.")
            inputs = dict(zip(names, given, strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype), None)
            for name, value in inputs.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.run_model(model, inputs, device, **kwargs)
