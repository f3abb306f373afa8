"""Asking for a gradient, and stating one where a tensor's definition does not give it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from kernelgen._core import hooks
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor import context
from kernelgen._language.tensor.declare import compute
from kernelgen._language.tensor.memory import as_of, now
from kernelgen._language.tensor.one_or_many import as_list
from kernelgen._language.tensor.producers import TensorBuffer
from kernelgen._language.tensor.tensor import Tensor, buffer_of, tensor_of
from kernelgen._language.tensor.whole import Whole, as_tensor
from kernelgen._language.tensor.wording import shown
from kernelgen.errors import DefinitionError

Value = TypeVar("Value")


class Rule(NamedTuple):
    """`backward` takes the gradient of a tensor, and gives that of each input or None. All may have more axes first."""

    inputs: Sequence[Tensor]
    backward: Callable[[Tensor], Any]


def with_rule(tensor: Value, make_rule: Callable[[], Rule]) -> Value:
    """Marks a tensor that has just been made. An expression is left alone, and so is a second face of a tensor."""
    if isinstance(tensor, Tensor) and tensor_of(buffer := buffer_of(tensor)) is tensor:
        assert isinstance(buffer, TensorBuffer)
        moment = now()

        @context.changed(is_classic=context.current().is_classic)
        @as_of(moment)  # the arrays that it speaks of may be written before it is wanted
        def made() -> Rule:
            inputs, backward = make_rule()
            # A scan knows a twin by that very function.
            timely = backward if backward is passed_on else as_of(moment)(backward)
            return Rule([tensor_of(buffer_of(each)) for each in inputs], timely)

        buffer.gradient_rule = made
    return tensor


def rule_of(buffer: Buffer) -> Callable[[], Rule] | None:
    assert isinstance(buffer, TensorBuffer)
    return buffer.gradient_rule


def passed_on(head: Tensor) -> list[Tensor]:
    return [head]


def differentiated_as(tensor: Value, make_twin: Callable[[], Tensor]) -> Value:
    """The twin has the same values, and is defined only if a gradient is wanted."""
    return with_rule(tensor, lambda: Rule([make_twin()], passed_on))


def held_constant(tensor: Value) -> Value:
    return with_rule(tensor, lambda: Rule([], lambda head: []))


def gradient(output: Any, inputs: Any, head: Any = None) -> list[Tensor]:
    """For each of `inputs`, the gradient of `sum(head * output)`, as an ordinary tensor.

    `head` has the shape `prefix + output.shape`, and each result the shape `prefix + input.shape`. With no head it is
    the identity, which gives the plain gradient of a scalar and the Jacobian of anything else. `output` and `head` may
    be lists, whose gradients are added.
    """
    with context.changed(trace=None):
        found: list[Tensor] = hooks.gradients().gradient(output, inputs, head)
    return found


def custom_gradient(output: Any, inputs: Any, backward: Callable[[Tensor], Any]) -> Tensor:
    """A copy of `output` whose gradient goes to `inputs` alone, as `backward(head)` says.

    `backward` returns a tensor or None for each input. It is how a `te.extern` gets a gradient.
    """
    listed = as_list(inputs)
    if not all(isinstance(each, Whole) for each in (output, *listed)) or not callable(backward):
        rule = "te.custom_gradient takes a tensor, the tensors that it depends on, and a function of its gradient."
        raise DefinitionError(user_origin("custom_gradient").explain(rule))
    sources = [as_tensor(each) for each in listed]
    as_written = context.changed(**context.current()._asdict())(backward)
    return with_rule(_copy(as_tensor(output)), lambda: Rule(sources, as_written))


def stop_gradient(x: Any) -> Tensor:
    """A copy of `x` that counts as a constant."""
    if not isinstance(x, Whole):
        raise DefinitionError(user_origin("stop_gradient").explain(f"te.stop_gradient takes a tensor, not {shown(x)}."))
    return held_constant(_copy(as_tensor(x)))


def _copy(tensor: Tensor) -> Tensor:
    copy: Tensor = compute(tensor.shape, lambda *i: tensor(*i), name=tensor.name)
    return copy
