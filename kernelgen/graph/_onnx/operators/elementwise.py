"""Operators on each element."""

from __future__ import annotations

import functools
import math
from typing import Any

from kernelgen.graph._onnx.folding import F, cast, scalar
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.reading import dtype_of
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.values import Value, is_constant, is_float, rank_of, shape_of

_SAME_NAME = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Erf Exp Expm1 Floor Greater IsNaN Less Log
    Log1p Reciprocal Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Where"""
# The operator of `kg.ops`, and the attributes that follow its operands.
_PLAIN: dict[str, tuple[Any, ...]] = {
    **{name: (getattr(F, name.lower()),) for name in _SAME_NAME.split()},
    **{name: (getattr(F, f"logical_{name.lower()}"),) for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": (getattr(F, f"bitwise_{name.lower()}"),) for name in ("And", "Or", "Xor", "Not")},
    **{name: (getattr(F.nn, name.lower()),) for name in ("Relu", "HardSwish", "Mish", "Softsign")},
    "Sub": (F.subtract,),
    "Mul": (F.multiply,),
    "Neg": (F.negative,),
    "GreaterOrEqual": (F.greater_equal,),
    "LessOrEqual": (F.less_equal,),
    "LeakyRelu": (F.nn.leaky_relu, "alpha"),
    "Elu": (F.nn.elu, "alpha"),
    "Celu": (F.nn.celu, "alpha"),
    "Selu": (F.nn.selu, "alpha", "gamma"),
    "HardSigmoid": (F.nn.hardsigmoid, "alpha", "beta"),
    "Gelu": (F.nn.gelu, "approximate"),
}


@converts(*_PLAIN)
def _plain(node: Node, *operands: Value) -> Value:
    function, *attributes = _PLAIN[node.operator]
    result = function(*operands, *(node[name] for name in attributes))
    # Erf takes integers too.
    return cast(result, operands[0].dtype) if node.operator == "Erf" else result


@converts("Identity")
def _identity(node: Node, x: Value) -> Value:
    return x


@converts("Softplus")
def _softplus(node: Node, x: Value) -> Value:
    return F.nn.softplus(x, 1.0, math.inf)


@converts("Div")
def _divide(node: Node, a: Value, b: Value) -> Value:
    return F.divide(a, b) if is_float(a) else F.trunc_divide(a, b)


@converts("Mod")
def _modulo(node: Node, a: Value, b: Value) -> Value:
    return node.choice("fmod", {0: F.remainder, 1: F.fmod})(a, b)


@converts("BitShift")
def _shift(node: Node, x: Value, places: Value) -> Value:
    return node.choice("direction", {"LEFT": F.left_shift, "RIGHT": F.right_shift})(x, places)


@converts("Pow")
def _power(node: Node, base: Value, exponent: Value) -> Value:
    is_literal = is_constant(exponent) and exponent.array.size == 1 and exponent.ndim <= rank_of(base)
    if is_literal and is_float(base):
        power = float(exponent.array.item())
        if power == 2 or (power == 3 and base.dtype == "float32"):
            return functools.reduce(F.multiply, [base] * int(power))
        return F.sqrt(base) if power == 0.5 else F.power(base, power)
    if base.dtype != exponent.dtype:
        common = "float64" if "64" in base.dtype + exponent.dtype or not is_float(base) else "float32"
        common = common if is_float(base) or is_float(exponent) else base.dtype
        return cast(F.power(cast(base, common), cast(exponent, common)), base.dtype)
    return F.power(base, exponent)


@converts("Sum", "Mean", "Min", "Max")
def _of_several(node: Node, *operands: Value) -> Value:
    result = functools.reduce({"Min": F.minimum, "Max": F.maximum}.get(node.operator, F.add), operands)
    return F.divide(result, float(len(operands))) if node.operator == "Mean" else result


@converts("Clip")
def _clip(node: Node, x: Value, low: Value = None, high: Value = None) -> Value:
    for limit, name, choose in ((low, "min", F.maximum), (high, "max", F.minimum)):
        limit = limit if node[name] is None else scalar(node[name], x.dtype)
        x = x if limit is None else choose(x, F.reshape(limit, ()))
    return x


@converts("PRelu")
def _prelu(node: Node, x: Value, slope: Value) -> Value:
    return F.nn.prelu(x, slope, -1)


@converts("IsInf")
def _is_infinite(node: Node, x: Value) -> Value:
    if node["detect_positive"] == node["detect_negative"]:
        return F.isinf(x) if node["detect_positive"] else F.zeros(shape_of(x), "bool")
    return F.equal(x, math.inf if node["detect_positive"] else -math.inf)


@converts("Cast")
def _cast(node: Node, x: Value) -> Value:
    return cast(x, dtype_of(node["to"]))


@converts("CastLike")
def _cast_like(node: Node, x: Value, like: Value) -> Value:
    return cast(x, like.dtype)


@converts("BitCast")
def _reinterpret(node: Node, x: Value) -> Value:
    dtype = dtype_of(node["to"])
    if "bool" in (x.dtype, dtype):
        return cast(x, dtype)
    return F.reinterpret(x, dtype)


@converts("Dropout")
def _dropout(node: Node, x: Value, ratio: Value = None, training: Value = None) -> Value:
    if training is not None and any(node.numbers("training_mode")) and any(node.numbers("ratio") or [0.5]):
        raise Unsupported("training_mode, in which it is random")
    return x, F.ones(shape_of(x), "bool" if node.version >= 10 else x.dtype) if node.wants(1) else None
