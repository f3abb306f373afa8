"""Activation functions, as PyTorch defines them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from kernelgen import te
from kernelgen._language.tensor.gradients import differentiated_as
from kernelgen._language.tensor.whole import UsuallyTensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import asarray, clip, elementwise, in_floats, is_scalar
from kernelgen.ops._joining import split
from kernelgen.ops._math import expm1_of, log_sum_of, multiply, sigmoid
from kernelgen.ops.nn._layers import along

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _activation(name: str, formula: Callable[..., Any], x: object, *parameters: Any) -> Any:
    """The parameters take the type in which `x` is computed, so they neither widen it nor are rounded to 16 bits."""
    return in_floats(name, lambda value: formula(value, *(types.cast(p, value.dtype) for p in parameters)), x)


def _limited(value: Any, low: Any, high: Any) -> Any:
    """A clip that has no slope at its ends."""
    return te.if_then_else(value <= low, low, te.if_then_else(value >= high, high, value))


def relu(x: object) -> UsuallyTensor:
    """`max(x, 0)`."""
    result = elementwise("relu", lambda value: te.max(value, 0), x)
    return differentiated_as(result, lambda: elementwise("relu", lambda v: te.if_then_else(v <= 0, 0, v), x))


def relu6(x: object) -> UsuallyTensor:
    """`x`, limited to the range from 0 to 6."""
    return hardtanh(x, 0, 6)


def hardtanh(x: object, min_val: float = -1.0, max_val: float = 1.0) -> UsuallyTensor:
    """`x`, limited to a range."""
    return differentiated_as(clip(x, min_val, max_val), lambda: elementwise("hardtanh", _limited, x, min_val, max_val))


def leaky_relu(x: object, negative_slope: float = 0.01) -> UsuallyTensor:
    """`x`, times `negative_slope` where it is negative."""
    return _activation("leaky_relu", lambda v, slope: te.if_then_else(v > 0, v, v * slope), x, negative_slope)


def prelu(x: object, weight: object, axis: int = 1) -> UsuallyTensor:
    """`leaky_relu` with a slope for each position along `axis`, or slopes that are broadcast."""
    call = OpCall("prelu")
    tensor = call.tensor(x)
    slopes = call.tensor(asarray(weight, types.floating(types.type_of(tensor))) if is_scalar(weight) else weight)
    slopes = along(call, slopes, tensor, axis, "The slopes") if slopes.ndim == 1 < tensor.ndim else slopes
    return elementwise("prelu", lambda value, slope: te.if_then_else(value > 0, value, value * slope), tensor, slopes)


def _elu(value: Any, alpha: Any, power: Any = None) -> Any:
    """At zero it has the slope of the left side and the curvature of the right, as in PyTorch."""
    power = value if power is None else power
    return te.if_then_else(value > 0, value, alpha * te.if_then_else(value < 0, expm1_of(power), power))


def elu(x: object, alpha: float = 1.0) -> UsuallyTensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _activation("elu", _elu, x, alpha)


def celu(x: object, alpha: float = 1.0) -> UsuallyTensor:
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`."""
    return _activation("celu", lambda v, a: _elu(v, a, v / a), x, alpha)


def selu(x: object, alpha: float = _SELU_ALPHA, scale: float = _SELU_SCALE) -> UsuallyTensor:
    """`scale * elu(x, alpha)`."""
    return _activation("selu", lambda value, a, factor: factor * _elu(value, a), x, alpha, scale)


def gelu(x: object, approximate: str = "none") -> UsuallyTensor:
    """`x` times the normal distribution function of `x`, which "tanh" approximates."""
    if OpCall("gelu").choice(approximate, ("none", "tanh"), "approximate") == "none":
        return in_floats("gelu", lambda v: 0.5 * v * (1 + te.erf(v * math.sqrt(0.5))), x)
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel.
    return in_floats("gelu", lambda v: v * te.sigmoid(math.sqrt(8 / math.pi) * (v + 0.044715 * v * v * v)), x)


def silu(x: object) -> UsuallyTensor:
    """`x * sigmoid(x)`."""
    return in_floats("silu", lambda value: value / (1 + te.exp(-value)), x)


def _softplus(value: Any) -> Any:
    return log_sum_of(value, types.cast(0, value.dtype))


def softplus(x: object, beta: float = 1.0, threshold: float = 20.0) -> UsuallyTensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    return _activation(
        "softplus", lambda v, b, limit: te.if_then_else(v * b > limit, v, _softplus(v * b) / b), x, beta, threshold
    )


def log_sigmoid(x: object) -> UsuallyTensor:
    """`log(sigmoid(x))`, without overflow."""
    return in_floats("log_sigmoid", lambda value: -_softplus(-value), x)


def softsign(x: object) -> UsuallyTensor:
    """`x / (1 + |x|)`."""
    return in_floats("softsign", lambda value: value / (1 + te.abs(value)), x)


def mish(x: object) -> UsuallyTensor:
    """`x * tanh(softplus(x))`."""
    return in_floats("mish", lambda value: value * te.tanh(_softplus(value)), x)


def hardsigmoid(x: object, alpha: float = 1 / 6, beta: float = 0.5) -> UsuallyTensor:
    """`alpha * x + beta`, limited to the range from 0 to 1."""
    result = _activation("hardsigmoid", lambda value, a, b: te.min(te.max(value * a + b, 0), 1), x, alpha, beta)
    return differentiated_as(
        result, lambda: _activation("hardsigmoid", lambda v, a, b: _limited(v * a, -b, 1 - b) + b, x, alpha, beta)
    )


def hardswish(x: object) -> UsuallyTensor:
    """`x * hardsigmoid(x)`."""
    result = in_floats("hardswish", lambda value: value * te.min(te.max(value + 3, 0), 6) * (1 / 6), x)
    return differentiated_as(result, lambda: in_floats("hardswish", lambda v: v * _limited(v + 3, 0, 6) * (1 / 6), x))


def glu(x: object, axis: int = -1) -> UsuallyTensor:
    """The first half along an axis, times the sigmoid of the second."""
    value, gate = split(x, 2, axis)
    return multiply(value, sigmoid(gate))
