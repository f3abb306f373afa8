"""Builds a model as one program, and runs it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernelgen import nd, ops
from kernelgen._autoschedule.driver import schedule_automatically
from kernelgen._cached_build import CachedBuild
from kernelgen._ir.evaluate import evaluate
from kernelgen._ir.expr import Var
from kernelgen._tensor.tensor import PlaceholderOp, Tensor, producers_first
from kernelgen.backends import resolve_target
from kernelgen.graph._function import as_function, bind_arrays
from kernelgen.graph._lowering import leaves, to_tensors
from kernelgen.graph._operator import placeholders


class Library:
    def __init__(self, mod: Any, target: Any = None, params: Mapping[str, Any] | None = None) -> None:
        function, resolved = bind_arrays(as_function(mod), params, False)._checked(), resolve_target(target)
        self._inputs = {p.name_hint: placeholders(p.checked_type, p.name_hint) for p in function.params}
        self._outputs: list[Tensor] = []
        with resolved:
            for tensor in leaves(to_tensors(function.body, {p: self._inputs[p.name_hint] for p in function.params})):
                is_new = not isinstance(tensor.op, PlaceholderOp) and tensor not in self._outputs
                self._outputs.append(tensor if is_new else ops.copy(tensor))
        stages = producers_first([tensor.op for tensor in self._outputs])
        self._weights = [op.output(0) for op in stages if isinstance(op, PlaceholderOp) and op._values is not None]
        args = [*self._inputs.values(), *self._weights, *self._outputs]
        self._module = CachedBuild(schedule_automatically(self._outputs, resolved), args, resolved, "run").module()

    def __getitem__(self, name: str) -> Any:
        return lambda device: (self, device)


class GraphModule:
    def __init__(self, module: Any) -> None:
        self._library, self._device = module
        self._weights = [nd.array(tensor.op._values, self._device) for tensor in self._library._weights]
        self._inputs: dict[str, nd.NDArray] = {}

    def set_input(self, key: Any = None, value: Any = None, **params: Any) -> None:
        for name, array in ({} if key is None else {key: value} | params).items() or params.items():
            self._inputs[name] = nd.array(array, self._device)

    def run(self, **inputs: Any) -> None:
        self.set_input(**inputs)
        library, sizes = self._library, dict[Var, Any]()
        for rule in library._module._artifacts[0].default.program.sizes:
            sizes[rule.var] = self._inputs[rule.buffer.name].shape[rule.dimension]
        named = {var.name: size for var, size in sizes.items()}
        from kernelgen._ir.walk import variables

        shapes = [
            [evaluate(n, {v: named[v.name] for v in variables(n)}) for n in t._buffer.shape] for t in library._outputs
        ]
        self._outputs = [nd.empty(s, t.dtype, self._device) for s, t in zip(shapes, library._outputs, strict=True)]
        library._module(*(self._inputs[name] for name in library._inputs), *self._weights, *self._outputs)

    def get_num_outputs(self) -> int:
        return len(self._library._outputs)

    def get_output(self, index: int) -> nd.NDArray:
        return self._outputs[index]


build = Library
