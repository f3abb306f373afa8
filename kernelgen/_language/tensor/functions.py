"""Constants, conditions and math functions of expressions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from kernelgen._core.dtype import BFLOAT16, FLOAT32, INT32, DType, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr
from kernelgen._language.tensor import arithmetic, complex_math, promote
from kernelgen._language.tensor.expression import PrimExpr, named, node_of, operand
from kernelgen.errors import DefinitionError

_BFLOAT16_MAX = float.fromhex("0x1.fep127")


def const(value: object, dtype: object = None) -> PrimExpr:
    """A constant: int32, float32 or bool unless `dtype` says otherwise. A vector type broadcasts."""
    given = operand(value)
    if dtype is None:
        return PrimExpr(promote.typed(given))
    target = parse_dtype(dtype)
    if isinstance(given, float) and target.is_integer and math.isfinite(given):
        given = int(given)
    return PrimExpr(promote.convert(bool(given) if target.is_bool and not isinstance(given, Expr) else given, target))


def complex(real: object, imag: object = 0.0) -> PrimExpr:
    """The complex number that has these two real parts: complex128 if one is float64, and else complex64."""
    a, b = map(_floating, promote.unify(operand(real), operand(imag)))
    dtype = a.dtype.as_complex
    return PrimExpr(promote.convert(make.pair(make.cast(a, dtype.part), make.cast(b, dtype.part)), dtype))


def _finite_limits(dtype: DType) -> tuple[float, float]:
    if dtype.is_complex:
        raise DefinitionError("Complex numbers have no order, and so no least or greatest value.")
    if not dtype.is_float:
        return dtype.limits
    greatest = _BFLOAT16_MAX if dtype.scalar == BFLOAT16 else float(np.finfo(dtype.numpy()).max)
    return -greatest, greatest


def min_value(dtype: object) -> PrimExpr:
    """The least finite value of a type."""
    return const(_finite_limits(parse_dtype(dtype))[0], dtype)


def max_value(dtype: object) -> PrimExpr:
    """The greatest finite value of a type."""
    return const(_finite_limits(parse_dtype(dtype))[1], dtype)


def if_then_else(cond: object, t: object, f: object) -> PrimExpr:
    """`t` where `cond` holds, else `f`. Only the side that is taken is evaluated."""
    return PrimExpr(arithmetic.choose(operand(cond), operand(t), operand(f)))


def _connect(name: str, conditions: tuple[object, ...], empty: Expr) -> PrimExpr:
    tests = [arithmetic.condition(operand(condition)) for condition in conditions]
    return PrimExpr(functools.reduce(lambda a, b: arithmetic.binary(name, a, b), tests, empty))


def all(*conditions: object) -> PrimExpr:
    """Whether every condition holds. Each is evaluated only if those before it hold."""
    return _connect("bit_and", conditions, make.TRUE)


def any(*conditions: object) -> PrimExpr:
    """Whether some condition holds. Each is evaluated only if none before it holds."""
    return _connect("bit_or", conditions, make.FALSE)


def _binary(name: str, operation: str, doc: str) -> Callable[..., PrimExpr]:
    return named(name, lambda a, b: PrimExpr(arithmetic.binary(operation, operand(a), operand(b))), doc)


floordiv = indexdiv = _binary("floordiv", "floordiv", "The quotient, rounded down: `a // b`.")
floormod = indexmod = _binary("floormod", "floormod", "The remainder with the sign of `b`: `a % b`.")
truncdiv = _binary("truncdiv", "truncdiv", "The quotient, rounded towards zero.")
truncmod = fmod = _binary("truncmod", "truncmod", "The remainder with the sign of `a`.")
power = _binary("power", "pow", "`a` to the power of `b`. On integers, a negative power is truncated.")


def div(a: object, b: object) -> PrimExpr:
    """Division as in C: true for floats, and rounded towards zero for integers."""
    x, y = promote.unify(operand(a), operand(b))
    return PrimExpr(arithmetic.binary("div" if x.dtype.is_inexact else "truncdiv", x, y))


def ceildiv(a: object, b: object) -> PrimExpr:
    """The quotient of two integers, rounded up."""
    x, y = map(PrimExpr, promote.unify(operand(a), operand(b)))
    return x // y + if_then_else((x % y).equal(0), const(0, x.dtype), 1)


def abs(x: object) -> PrimExpr:
    """The magnitude. The least integer of a signed type is its own magnitude, as in NumPy."""
    return PrimExpr(arithmetic.unary("abs", operand(x)))


def _floating(value: Expr) -> Expr:
    return value if value.dtype.is_inexact else make.cast(value, FLOAT32)


def _math(name: str, what: str) -> Callable[..., PrimExpr]:
    return named(name, lambda x: PrimExpr(complex_math.apply(name, _floating(node_of(x)))), f"The {what} of `x`.")


def _math_of_two(name: str, doc: str) -> Callable[..., PrimExpr]:
    return named(
        name, lambda a, b: PrimExpr(make.op(name, *map(_floating, promote.unify(operand(a), operand(b))))), doc
    )


def _rounding(name: str, operation: str, direction: str) -> Callable[..., PrimExpr]:
    def apply(x: object) -> PrimExpr:
        value = node_of(x)
        return PrimExpr(complex_math.apply(operation, value) if value.dtype.is_inexact else value)

    return named(name, apply, f"`x` rounded {direction}, in its own type.")


floor, ceil = _rounding("floor", "floor", "down"), _rounding("ceil", "ceil", "up")
trunc = _rounding("trunc", "trunc", "towards zero")
round = nearbyint = _rounding("round", "rint", "to the nearest integer, and to even on a tie")
sqrt, rsqrt = _math("sqrt", "square root"), _math("rsqrt", "reciprocal of the square root")
exp, log = _math("exp", "exponential"), _math("log", "natural logarithm")
exp2, log2 = _math("exp2", "base-2 exponential"), _math("log2", "base-2 logarithm")
exp10, log10 = _math("exp10", "base-10 exponential"), _math("log10", "base-10 logarithm")
log1p, erf = _math("log1p", "natural logarithm of one more than the value"), _math("erf", "error function")
sin, asin = _math("sin", "sine"), _math("asin", "inverse sine")
cos, acos = _math("cos", "cosine"), _math("acos", "inverse cosine")
tan, atan = _math("tan", "tangent"), _math("atan", "inverse tangent")
sinh, asinh = _math("sinh", "hyperbolic sine"), _math("asinh", "inverse hyperbolic sine")
cosh, acosh = _math("cosh", "hyperbolic cosine"), _math("acosh", "inverse hyperbolic cosine")
tanh, atanh = _math("tanh", "hyperbolic tangent"), _math("atanh", "inverse hyperbolic tangent")
atan2 = _math_of_two("atan2", "The angle of the point whose y is `a` and whose x is `b`.")
hypot = _math_of_two("hypot", "The length of the vector `(a, b)`.")
copysign = _math_of_two("copysign", "The magnitude of `a` with the sign of `b`.")
nextafter = _math_of_two("nextafter", "The value next to `a` in the direction of `b`.")


def sigmoid(x: object) -> PrimExpr:
    """`1 / (1 + exp(-x))`."""
    value = _floating(node_of(x))
    wide = PrimExpr(make.cast(value, FLOAT32) if value.dtype.is_small_float else value)
    return (1 / (1 + exp(-wide))).astype(value.dtype)


def ldexp(x: object, exponent: object) -> PrimExpr:
    """`x` times two to the power of `exponent`."""
    value, power_of_two = _floating(node_of(x)), node_of(exponent)
    if not INT32.holds(*power_of_two.dtype.limits):
        low = 0 if power_of_two.dtype.kind == "uint" else -4096  # far past the range of any float
        power_of_two = make.op("max", make.op("min", power_of_two, 4096), low)
    lanes = max(value.dtype.lanes, power_of_two.dtype.lanes)
    operands = (
        promote.convert(value, value.dtype.with_lanes(lanes)),
        promote.convert(power_of_two, INT32.with_lanes(lanes)),
    )
    return PrimExpr(make.op("ldexp", *operands))


def isnan(x: object) -> PrimExpr:
    """Whether `x` is not a number."""
    value = _floating(node_of(x))
    return PrimExpr(make.op("ne", value, value))


def _sizes_of_parts(x: object) -> list[Expr]:
    value = _floating(node_of(x))
    return [make.op("abs", part) for part in (make.parts(value) if value.dtype.is_complex else [value])]


def isinf(x: object) -> PrimExpr:
    """Whether `x`, or a part of it, is an infinity."""
    return any(*(PrimExpr(size).equal(math.inf) for size in _sizes_of_parts(x)))


def isfinite(x: object) -> PrimExpr:
    """Whether `x` is neither an infinity nor NaN."""
    return all(*(PrimExpr(size) < math.inf for size in _sizes_of_parts(x)))


def _bit_count(name: str, doc: str) -> Callable[..., PrimExpr]:
    def apply(x: object) -> PrimExpr:
        value = node_of(x)
        if not value.dtype.is_integer:
            raise DefinitionError(f"{name} needs an integer, not {value.dtype}.")
        return PrimExpr(make.op(name, value))

    return named(name, apply, doc)


popcount = _bit_count("popcount", "How many bits of `x` are set.")
clz = _bit_count("clz", "How many zero bits lead `x`; its whole width if it is zero.")


def reinterpret(dtype: object, value: object) -> PrimExpr:
    """The same bits as another type of the same size. Lanes are in little-endian order."""
    source, target = node_of(value), parse_dtype(dtype)
    if source.dtype.itemsize != target.itemsize or {source.dtype.kind, target.kind} & {"bool", "complex"}:
        raise DefinitionError(f"{source.dtype} cannot be reinterpreted as {target}: use real numbers of the same size.")
    if source.dtype.lanes == target.lanes:
        return PrimExpr(make.reinterpret(source, target))
    old, new = DType("uint", source.dtype.bits), DType("uint", target.bits)
    words = [make.reinterpret(make.lane(source, k), old) for k in range(source.dtype.lanes)]
    if old.bits > new.bits:
        lanes = [
            make.cast(make.op("shr", word, shift), new) for word in words for shift in range(0, old.bits, new.bits)
        ]
    else:
        shifted = [make.op("shl", make.cast(word, new), k * old.bits % new.bits) for k, word in enumerate(words)]
        group = new.bits // old.bits
        join = functools.partial(make.op, "bit_or")
        lanes = [functools.reduce(join, shifted[k : k + group]) for k in range(0, len(words), group)]
    return PrimExpr(make.pack([make.reinterpret(lane, target.scalar) for lane in lanes]))


def likely(cond: object) -> PrimExpr:
    """The condition itself. Loops are split on conditions of their indices without being asked."""
    return PrimExpr(node_of(cond))
