"""A jitted function for one kind of call, as functions of flat lists: forward, and backward to any order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from kernelgen import ops, te
from kernelgen._auto.analysis.sizes import Sizes
from kernelgen._auto.recomputing import is_best_recomputed
from kernelgen._core.ir.expr import Buffer, int_value
from kernelgen._jit.function import Jitted
from kernelgen._jit.signature import ArraySpec, Scalar, Size
from kernelgen._jit.tracing import Traced
from kernelgen._language.tensor.expression import value_type
from kernelgen._language.tensor.producers import Computed, Producer, TensorBuffer, definitions_of, made_by
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import (
    Tensor,
    buffer_of,
    outputs_of,
    producer_of,
    producers_behind,
)
from kernelgen._runtime.devices.device import Device
from kernelgen.errors import DefinitionError

# From tensors and floats to tensors.
Body = Callable[[Sequence[Tensor], Sequence[Any]], list[Tensor]]
Mask = tuple[bool, ...]
Saving = Literal["nothing", "outputs", "stages"]


class _Flat:
    def __init__(self, body: Body, tensors: int, name: str) -> None:
        self._body, self._tensors, self.__name__ = body, tensors, name

    def __call__(self, **values: Any) -> list[Tensor]:
        given = list(values.values())
        return self._body(given[: self._tensors], given[self._tensors :])


class TracedPass:
    """`inputs` say which sizes are symbolic. `run` takes arrays and floats, and gives a list of arrays."""

    def __init__(
        self, body: Body, inputs: Sequence[ArraySpec], floats: int, like: Jitted, device: Device, name: str
    ) -> None:
        self.body, self.inputs, self.floats, self.name = body, inputs, floats, name
        self._like, self._device = like, device
        names = [f"x{position}" for position in range(len(inputs) + floats)]
        # The operator checks what the user's function reads, so this must not look into the body.
        flat = _Flat(body, len(inputs), name)
        symbolic = [{d: n.name for d, n in enumerate(each.shape) if not isinstance(n, int)} for each in inputs]
        jitted = Jitted(flat, like._target, dict(zip(names, symbolic, strict=False)), None, like._log)
        self.run: Callable[[Sequence[Any]], list[Any]] = lambda values: jitted(**dict(zip(names, values, strict=True)))
        self._flat, self._names = flat, names

    @functools.cached_property
    def traced(self) -> Traced:
        arguments = [*self.inputs, *(Scalar(name, None) for name in self._names[len(self.inputs) :])]
        with self._like._target_on(self._device):
            traced = Traced(lambda _: [self._flat], self.name, arguments, self._names)
        if traced.changed:
            rule = "An operator of PyTorch's cannot change its arguments."
            raise DefinitionError(producer_of(traced.outputs[0]).origin.explain(rule, "Change a copy, and return it."))
        return traced

    def derived(self, body: Body, more_inputs: Sequence[Tensor], name: str) -> TracedPass:
        """A pass that takes these inputs, and then arrays like some tensors."""
        more = [_like(tensor, f"{name}.{k}") for k, tensor in enumerate(more_inputs, len(self.inputs))]
        return TracedPass(body, [*self.inputs, *more], self.floats, self._like, self._device, name)


def _like(tensor: Tensor, name: str) -> ArraySpec:
    shape = tuple(
        Size(f"{name}.{d}", value_type(extent)) if (fixed := int_value(extent)) is None else fixed
        for d, extent in enumerate(buffer_of(tensor).shape)
    )
    return ArraySpec(name, buffer_of(tensor).dtype, shape, None, True)


class Backward:
    """The gradients of the `wanted` inputs, from a head for each output that is of floats.

    What it needs of the forward pass is computed again if that is element by element. An output, a reduction or an
    imperative stage is `saved` instead, by its position among the `_savable`, unless tiles recompute it.
    """

    def __init__(self, forward: TracedPass, wanted: Mask, may_save: Saving) -> None:
        self._forward, self._wanted = forward, wanted
        traced = forward.traced
        self.outputs = len(traced.outputs)
        self._heads = [output for output in traced.outputs if buffer_of(output).dtype.is_inexact]
        heads = [te.placeholder(output.shape, output.dtype) for output in self._heads]
        with forward._like._target_on(forward._device):
            gradients = self._gradients(traced.inputs, traced.outputs, heads)
        savable = _savable(traced.inputs, traced.outputs)
        savable = {"nothing": [], "outputs": savable[: self.outputs], "stages": savable}[may_save]
        reached = set(_reached(gradients, {buffer_of(each) for each in savable}))
        self.saved = [k for k, each in enumerate(savable) if buffer_of(each) in reached]
        self.gradients = forward.derived(
            self._body, [*self._heads, *(savable[k] for k in self.saved)], f"{forward.name}_backward"
        )
        # The forward pass, which also gives what is saved and is not an output.
        saves_stages = any(position >= self.outputs for position in self.saved)
        self.saving = forward.derived(self._saving_body, [], forward.name) if saves_stages else forward

    def _gradients(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], heads: Sequence[Tensor]) -> list[Tensor]:
        floats = [output for output in outputs if buffer_of(output).dtype.is_inexact]
        return te.gradient(
            floats, [each for each, is_wanted in zip(inputs, self._wanted, strict=True) if is_wanted], list(heads)
        )

    def _saving_body(self, inputs: Sequence[Tensor], floats: Sequence[Any]) -> list[Tensor]:
        outputs = self._forward.body(inputs, floats)
        savable = _savable(inputs, outputs)
        return outputs + [savable[k] for k in self.saved if k >= self.outputs]

    def _body(self, given: Sequence[Tensor], floats: Sequence[Any]) -> list[Tensor]:
        count = len(self._wanted)
        inputs, heads, saved = given[:count], given[count : count + len(self._heads)], given[count + len(self._heads) :]
        outputs = self._forward.body(inputs, floats)
        savable, gradients = _savable(inputs, outputs), self._gradients(inputs, outputs, heads)
        for position, values in zip(self.saved, saved, strict=True):
            _redefine(savable[position], values)
        return gradients


def distinct(inputs: Sequence[Tensor], results: Sequence[Any]) -> list[Tensor]:
    """A stage of this trace's own for each result."""
    outputs: list[Tensor] = []
    for tensor in map(ops.asarray, results):
        is_own = tensor not in outputs and tensor not in inputs and producer_of(tensor) in _downstream(inputs, [tensor])
        outputs.append(tensor if is_own else ops.copy(tensor))
    return outputs


def _downstream(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[Producer, None]:
    """The stages between some inputs and outputs, producers first. Those of a scan's cell have no values as a whole."""
    given, found, stepwise = {producer_of(tensor) for tensor in inputs}, dict[Producer, None](), set[Producer]()
    stages = producers_behind(outputs)
    stepwise.update(made_by(each) for op in stages if isinstance(op, Recurrence) for each in (*op.states, *op.updates))
    for op in stages:
        sources = list(map(made_by, op.inputs))
        if not isinstance(op, Recurrence) and not stepwise.isdisjoint(sources):
            stepwise.add(op)
        if op not in given and any(source in given or source in found for source in sources):
            found[op] = None
    return {op: None for op in found if op not in stepwise}


def _savable(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, and then the tensors that would be costly to compute again, in the same order in every trace."""
    costly = [op for op in _downstream(inputs, outputs) if not isinstance(op, Computed) or op.definition.reduction_axes]
    costly = [op for op in costly if not (isinstance(op, Computed) and is_best_recomputed(op.definition, Sizes({})))]
    return [*outputs, *(tensor for op in costly for tensor in outputs_of(op) if tensor not in outputs)]


def _reached(tensors: Sequence[Tensor], stops: Collection[Buffer]) -> Iterator[Buffer]:
    pending, seen = list[Buffer](map(buffer_of, tensors)), set()
    while pending:
        if (buffer := pending.pop()) not in seen:
            seen.add(buffer)
            yield buffer
            pending += [] if buffer in stops else made_by(buffer).inputs


def _redefine(tensor: Tensor, values: Tensor) -> None:
    """Makes all that reads a tensor read other values. Only this trace holds the tensor."""
    [copy] = definitions_of([producer_of(te.compute(tensor.shape, lambda *i: values(*i), name=tensor.name))])
    buffer = buffer_of(tensor)
    assert isinstance(buffer, TensorBuffer)
    buffer.producer = Computed(tensor.name, replace(copy, outputs=(buffer,)))
