"""Recurrent layers, unrolled over a length that is known at import."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kernelgen.graph._onnx.folding import F, along
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.operators.control import stacked, steps_of
from kernelgen.graph._onnx.refusals import Unsupported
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
    weights: Value
    bias: Value
    peepholes: Value
    activations: Sequence[Activation]

    def _activate(self, which: int, x: Value) -> Value:
        limit = self.node["clip"]
        return self.activations[which](x if limit is None else F.clip(x, -limit, limit))

    def _gate(self, x: Value, first: int, count: int = 1, axis: int = 1) -> Value:
        size = shape_of(self.weights)[1]
        return along(x, axis, slice(first * size, (first + count) * size))

    def _recur(self, h: Value, first: int, count: int = 1) -> Value:
        product = F.nn.dense(h, self._gate(self.weights, first, count, 0))
        return product if self.bias is None else F.add(product, self._gate(self.bias, first, count, 0))

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self._activate(0, F.add(x, self._recur(h, 0)))]

    def gru(self, x: Value, h: Value) -> list[Value]:
        gates = self._activate(0, F.add(self._gate(x, 0, 2), self._recur(h, 0, 2)))
        update, reset = self._gate(gates, 0), self._gate(gates, 1)
        is_late = self.node["linear_before_reset"]
        memory = F.multiply(reset, self._recur(h, 2)) if is_late else self._recur(F.multiply(reset, h), 2)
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
    steps, batch = steps_of(shape_of(x)[1 - batch_axis]), shape_of(x)[batch_axis]
    activations, each = list(_activations(node, len(backwards))), len(_USUAL[node.operator])
    _, rows, size = shape_of(r)
    outputs, finals = [], []
    for d, is_backward in enumerate(backwards):
        shares = F.nn.dense(x, along(w, 0, d))
        shares = shares if b is None else F.add(shares, F.index(b, (d, slice(rows))))
        bias = None if b is None else F.index(b, (d, slice(rows, None)))
        peepholes = along(others[2], 0, d) if others[2:] and others[2] is not None else None
        cell = _Cell(node, along(r, 0, d), bias, peepholes, activations[d * each : (d + 1) * each])
        state = [F.zeros((batch, size), x.dtype) if s is None else along(s, 1 - batch_axis, d) for s in others[:2]]
        history = {}
        for step in reversed(steps) if is_backward else steps:
            new = getattr(cell, node.operator.lower())(along(shares, 1 - batch_axis, step), *state)
            if lengths is None:
                history[step], state = new[0], new
                continue
            is_running = F.expand_dims(F.greater(lengths, step), 1)
            history[step] = F.where(is_running, new[0], 0.0)
            state = [F.where(is_running, after, before) for after, before in zip(new, state, strict=True)]
        ordered = [history[step] for step in steps]
        outputs.append(stacked(ordered, 1 - batch_axis, lambda: F.zeros((batch, size), x.dtype)))
        finals.append(state)
    everything = F.stack(outputs, 2 if node["layout"] else 1) if node.wants(0) else None
    return everything, *(F.stack(list(states), 1 - batch_axis) for states in zip(*finals, strict=True))
