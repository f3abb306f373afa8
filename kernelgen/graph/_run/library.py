"""What `build` gives: a model's kernels, its list of calls and its weights."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelgen._core import locks
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.expr import Buffer, int_value
from kernelgen._core.ir.model import Invoke, Model
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.executor import Precompiled
from kernelgen._runtime.calls.function import ModuleFunction
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import Device, device
from kernelgen._runtime.devices.ndarray import NDArray, array
from kernelgen.errors import ArgumentError
from kernelgen.graph._run.instance import Instance

_GRAPH_FORMAT = 1


class Library(Module):
    """`lib["default"](device)` puts the model on a device, for `GraphModule`. It unpacks as `graph, lib, params`."""

    _model: Model
    _weights: list[NDArray]

    def __init__(
        self,
        artifacts: Sequence[Artifact],
        target: Target,
        model: Model,
        weights: Sequence[NDArray],
        precompiled: Mapping[Variant, Precompiled] | None = None,
        name: str = "default",
    ) -> None:
        super().__init__(artifacts, target, precompiled)
        self._model, self._weights, self._name = model, list(map(_read_only, weights)), name
        self._whole = ModuleFunction(artifacts, target, precompiled or {}, model)
        self._placed: dict[Device, list[NDArray]] = {}
        self._lock = locks.lock()

    @property
    def entry_name(self) -> str:
        """The name of the model."""
        return self._name

    def __getitem__(self, name: str) -> Any:
        if name not in (self._name, "default"):
            raise ArgumentError(f"A model has no function {name!r}. Use GraphModule(lib[{self._name!r}](device)).")
        return self._instantiate

    def __contains__(self, name: str) -> bool:
        return name in (self._name, "default")

    def __call__(self, *args: Any) -> None:
        raise ArgumentError(f"A model is not called. Use GraphModule(lib[{self._name!r}](device)).")

    def _instantiate(self, dev: Device | str | None = None, *others: Device) -> Instance:
        kind = self._target.kind.device_kind
        given = [device(each) for each in (self._target if dev is None else dev, *others)]
        if (where := next((each for each in given if each.kind == kind), None)) is None:
            raise ArgumentError(f"The model was built for {kind}, so it cannot run on {given[0]}.")
        return Instance(self._whole, where, self._weights_on)

    def _weights_on(self, where: Device) -> list[NDArray]:
        """They move one at a time, so that the host does not keep a copy."""
        with self._lock:
            if where not in self._placed:
                for position, weight in enumerate(self._weights):
                    self._weights[position] = weight if weight.device is where else _read_only(array(weight, where))
                self._placed[where] = list(self._weights)
            return self._placed[where]

    def get_params(self) -> dict[str, NDArray]:
        """The weights, as they have been folded and packed. They are read-only."""
        return {buffer.name: weight for buffer, weight in zip(self._model.weights, self._weights, strict=True)}

    def get_lib(self) -> Library:
        """The library itself, which holds the code."""
        return self

    def get_graph_json(self) -> str:
        """The inputs, outputs, weights, blocks of memory and calls, for people and their tools."""
        model, names = self._model, list(self._functions)
        calls = [
            {
                **({"function": names[c.function]} if isinstance(c, Invoke) else {"library": c.library}),
                "operators": c.label,
                "args": [arg.name for arg in c.args if arg is not None],
            }
            for c in model.calls
        ]
        tensors = {
            "inputs": model.inputs,
            "outputs": model.interface.outputs,
            "weights": model.weights,
            "memory": model.interface.workspaces,
        }
        described = {key: list(map(_described, buffers)) for key, buffers in tensors.items()}
        return json.dumps({"format": _GRAPH_FORMAT, **described, "calls": calls}, indent=1)

    lib, params, graph_json = property(get_lib), property(get_params), property(get_graph_json)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.get_graph_json(), self, self.get_params()))

    def __repr__(self) -> str:
        return f"<Model of {len(self._model.calls)} calls for {self._target.kind}>"


def _read_only(weight: NDArray) -> NDArray:
    return NDArray(replace(weight._layout, is_writable=False), weight._memory)


def _described(buffer: Buffer) -> dict[str, Any]:
    shape = [format_expr(extent) if int_value(extent) is None else int_value(extent) for extent in buffer.shape]
    return {"name": buffer.name, "dtype": str(buffer.dtype), "shape": shape}
