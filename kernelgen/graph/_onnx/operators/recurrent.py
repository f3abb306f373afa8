"""Recurrent layers. The input's share of the gates is one product for all steps, before the loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kernelgen.graph._onnx.folding import F, along, scalar
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.repeating import TRUE, Repetition
from kernelgen.graph._onnx.values import Value, shape_of

Activation = Callable[[Value], Value]

# Each with the defaults of the parameters that it takes, which are alpha and then beta.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": (F.nn.relu,),
    "tanh": (F.tanh,),
    "sigmoid": (F.sigmoid,),
    "softsign": (F.nn.softsign,),
    "softplus": (lambda x: F.nn.softplus(x, 1.0, math.inf),),
    "leakyrelu": (F.nn.leaky_relu, 0.01),
    "elu": (F.nn.elu, 1.0),
    "thresholdedrelu": (lambda x, alpha: F.where(F.greater(x, alpha), x, 0.0), 1.0),
    "hardsigmoid": (F.nn.hardsigmoid, 0.2, 0.5),
    "affine": (lambda x, alpha, beta: F.add(F.multiply(x, alpha), beta), 1.0, 0.0),
    "scaledtanh": (lambda x, alpha, beta: F.multiply(F.tanh(F.multiply(x, beta)), alpha), 1.0, 1.0),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(node: Node, directions: int) -> Iterator[Activation]:
    sources = iter(node["activation_alpha"] or ()), iter(node["activation_beta"] or ())
    for name in node["activations"] or _USUAL[node.operator] * directions:
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"the activation {name}")
        function, *defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(source, default) for source, default in zip(sources, defaults, strict=False)]
        yield lambda x, function=function, parameters=parameters: function(x, *parameters)  # type: ignore[misc]


class _Cell(NamedTuple):
    """One direction's weights of the state, and its activations. A step takes the input's share of the gates."""

    node: Node
    # With the gates along the last axis, where a vector takes several at once.
    weights: Value
    bias: Value
    peepholes: Value
    activations: Sequence[Activation]
    lengths: Value

    def step(self, index: Value, *given: Value) -> list[Value]:
        *states, x = given
        nexts = getattr(self, self.node.operator.lower())(x, *states)
        row = nexts[0]
        if self.lengths is not None:
            is_running = F.expand_dims(F.greater(self.lengths, index), 1)
            row = F.where(is_running, row, 0.0)
            nexts = [F.where(is_running, after, before) for after, before in zip(nexts, states, strict=True)]
        return [TRUE, *nexts, *[row] * self.node.wants(0)]

    def _activate(self, which: int, x: Value) -> Value:
        limit = self.node["clip"]
        return self.activations[which](x if limit is None else F.clip(x, -limit, limit))

    def _gate(self, x: Value, first: int, count: int = 1, axis: int = 1) -> Value:
        size = shape_of(self.weights)[0]
        return along(x, axis, slice(first * size, (first + count) * size))

    def _recur(self, h: Value, first: int, count: int = 1) -> Value:
        product = F.matmul(h, self._gate(self.weights, first, count))
        return product if self.bias is None else F.add(product, self._gate(self.bias, first, count, 0))

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self._activate(0, F.add(x, self._recur(h, 0)))]

    def gru(self, x: Value, h: Value) -> list[Value]:
        is_late = self.node["linear_before_reset"]
        products = self._recur(h, 0, 3 if is_late else 2)
        gates = self._activate(0, F.add(self._gate(x, 0, 2), self._gate(products, 0, 2)))
        update, reset = self._gate(gates, 0), self._gate(gates, 1)
        memory = F.multiply(reset, self._gate(products, 2)) if is_late else self._recur(F.multiply(reset, h), 2)
        candidate = self._activate(1, F.add(self._gate(x, 2), memory))
        return [F.add(F.multiply(F.subtract(1.0, update), candidate), F.multiply(update, h))]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        gates = F.add(x, self._recur(h, 0, 4))

        def opening(which: int, cell: Value) -> Value:
            gate = self._gate(gates, which)
            if self.peepholes is not None:
                gate = F.add(gate, F.multiply(self._gate(self.peepholes, which, axis=0), cell))
            return self._activate(0, gate)

        taken = opening(0, c)
        kept = F.subtract(1.0, taken) if self.node["input_forget"] else opening(2, c)
        c = F.add(F.multiply(kept, c), F.multiply(taken, self._activate(1, self._gate(gates, 3))))
        return [F.multiply(opening(1, c), self.activations[2](c)), c]


@converts("RNN", "GRU", "LSTM")
def _recurrent(node: Node, x: Value, w: Value, r: Value, b: Value, lengths: Value, *others: Value) -> Value:
    backwards = node.choice("direction", {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    batch_axis = 0 if node["layout"] else 1
    x = F.swapaxes(x, 0, 1) if node["layout"] else x
    (length, batch, _), (_, rows, size) = shape_of(x), shape_of(r)
    activations, each = list(_activations(node, len(backwards))), len(_USUAL[node.operator])
    outputs, finals = [], []
    for d, is_backward in enumerate(backwards):
        shares = F.nn.dense(x, along(w, 0, d))
        shares = shares if b is None else F.add(shares, F.index(b, (d, slice(rows))))
        bias = None if b is None else F.index(b, (d, slice(rows, None)))
        peepholes = along(others[2], 0, d) if others[2:] and others[2] is not None else None
        cell = _Cell(
            node, F.transpose(along(r, 0, d)), bias, peepholes, activations[d * each : (d + 1) * each], lengths
        )
        first = [scalar(0, x.dtype) if s is None else along(s, 1 - batch_axis, d) for s in others[:2]]
        first = [F.broadcast_to(state, (batch, size)) for state in first]
        results = Repetition(node, cell.step, length, first, [shares], backwards=is_backward).results(False)
        finals.append(results[: len(first)])
        outputs += results[len(first) :]
    everything = F.stack(outputs, 1) if outputs else None
    everything = F.moveaxis(everything, 2, 0) if outputs and node["layout"] else everything
    return everything, *(F.stack(list(states), 1 - batch_axis) for states in zip(*finals, strict=True))
