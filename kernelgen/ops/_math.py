"""NumPy's element-wise functions."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from kernelgen import te
from kernelgen._core.dtype import FLOAT32, DType, parse_dtype
from kernelgen._core.ir.expr import Fault
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import PrimExpr, constant_of, named, node_of
from kernelgen._language.tensor.gradients import Rule, differentiated_as, with_rule
from kernelgen._language.tensor.whole import UsuallyTensor, Whole, held_type, is_array
from kernelgen.errors import DefinitionError
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import asarray, elementwise, in_floats, unified
from kernelgen.ops._masks import Masked
from kernelgen.ops._sizes import shape_of

Unary = Callable[[object], UsuallyTensor]
Binary = Callable[[object, object], UsuallyTensor]

_BEYOND_NUMPY = {
    "erf": "The error function of each element.",
    "rsqrt": "`1 / sqrt(x)` of each element.",
    "sigmoid": "`1 / (1 + exp(-x))` of each element.",
    "trunc_divide": "The quotient of each pair of elements, rounded towards zero.",
}


def _named(name: str, function: Any) -> Any:
    return named(name, function, _BEYOND_NUMPY.get(name, f"`{name}` of each element, as NumPy defines it."))


def _expression(value: Any) -> PrimExpr:
    return PrimExpr(node_of(value))


def _unary(name: str, function: Callable[[Any], Any], apply: Callable[..., Any] = elementwise) -> Unary:
    result: Unary = _named(name, lambda x: apply(name, lambda value: function(_expression(value)), x))
    return result


def _binary(name: str, function: Callable[[Any, Any], Any], apply: Callable[..., Any] = elementwise) -> Binary:
    def element(a: Any, b: Any) -> Any:
        return function(*unified(a, b))

    result: Binary = _named(name, lambda x1, x2: apply(name, element, x1, x2))
    return result


def _comparison(name: str, compare: Callable[[Any, Any], Any]) -> Binary:
    def element(a: Any, b: Any) -> Any:
        for number, other in ((a, b), (b, a)):
            if type(number) is int and isinstance(other, PrimExpr) and not types.type_of(other).holds(number, number):
                return te.const(compare(a, 0) if number is a else compare(0, b))
        return compare(a, b) if isinstance(a, PrimExpr) or isinstance(b, PrimExpr) else compare(*unified(a, b))

    result: Binary = _named(name, lambda x1, x2: elementwise(name, element, x1, x2))
    return result


def _library(name: str, function: Callable[[Any], Any]) -> Unary:
    return _unary(name, function, in_floats)


def _true_quotient(a: Any, b: Any) -> Any:
    dtypes = [types.type_of(value) for value in (a, b)]
    if not any(dtype.is_inexact for dtype in dtypes):
        dtype = FLOAT32 if all(node_of(value).is_pure for value in (a, b)) else types.quotient(dtypes[0])
        a, b = types.cast(a, dtype), types.cast(b, dtype)
    return operator.truediv(*unified(a, b))


def divide(x1: object, x2: object) -> UsuallyTensor:
    """The true quotient. Two integers give float64."""
    return elementwise("divide", _true_quotient, x1, x2)


def _not_negative(exponent: PrimExpr) -> Any:
    rule = "Integers have no negative powers in NumPy. Convert the base to a float with .astype."
    if (known := constant_of(exponent)) is not None and known < 0:
        raise DefinitionError(rule)
    fault = PrimExpr(Fault(user_origin("power").explain(rule), types.type_of(exponent)))
    return te.if_then_else(exponent < 0, fault, exponent)


def _power(base: PrimExpr, exponent: PrimExpr) -> Any:
    rules = context.current()
    if rules.trace is not None and not rules.is_classic and exponent.dtype in ("int8", "int16", "int32", "int64"):
        exponent = _not_negative(exponent)
    # A small whole power is a few multiplications, where the library's function takes dozens.
    whole = constant_of(exponent) if types.type_of(base).is_float else None
    if whole not in (-2, -1, 1, 3, 4):
        return te.sqrt(base) if whole == 0.5 else base**exponent
    x = base.astype(types.working(types.type_of(base)))
    return {-2: 1 / x * (1 / x), -1: 1 / x, 1: x, 3: x * x * x, 4: x * x * (x * x)}[int(whole)].astype(base.dtype)


def _sign(x: Any) -> Any:
    if types.type_of(x).is_complex:
        size = te.if_then_else(x == 0, 1, te.abs(x))
        return te.complex(x.real / size, x.imag / size)
    one = te.const(1, x.dtype)
    below = te.if_then_else(x < 0, -one, te.abs(x)) if types.type_of(x).limits[0] < 0 else x
    return te.if_then_else(x > 0, one, below)


def expm1_of(x: Any) -> Any:
    # exp(x) - 1 = 2 t / (1 - t) for t = tanh(x / 2), which does not cancel near zero.
    half = te.tanh(x * 0.5)
    return te.if_then_else(te.abs(x) < 0.5, 2 * half / (1 - half), te.exp(x) - 1)


def _cbrt(x: Any) -> Any:
    size = te.abs(x)
    guess = te.power(size, 1 / 3)
    refined = guess - (guess - size / (guess * guess)) / 3  # 1 / 3 is rounded, which shows in large powers
    return te.copysign(te.if_then_else(te.all(size > 0, te.isfinite(size)), refined, size), x)


def cbrt(x: object) -> UsuallyTensor:
    """The cube root of each element."""
    root: UsuallyTensor = in_floats("cbrt", _cbrt, x)
    return with_rule(root, lambda: Rule([asarray(x)], lambda head: [head / (3 * root * root)]))


def log_sum_of(a: Any, b: Any) -> Any:
    """For all but equal infinities. Each side is smooth at a tie, where `max` and `abs` would lose the curvature."""
    return te.if_then_else(a > b, a, b) + te.log1p(te.exp(te.if_then_else(a > b, b - a, a - b)))


def logaddexp_of(a: Any, b: Any) -> Any:
    return te.if_then_else(te.all(a == b, te.isinf(a)), 0.5 * a + 0.5 * b, log_sum_of(a, b))


def _ignoring_nan(name: str, choose: Callable[..., Any], keeps: Callable[[Any, Any], Any]) -> Binary:
    plain = _binary(name, lambda a, b: te.if_then_else(te.isnan(a), b, te.if_then_else(te.isnan(b), a, choose(a, b))))
    first_of_a_tie = _binary(name, lambda a, b: te.if_then_else(te.any(keeps(a, b), te.isnan(b)), a, b))
    result: Binary = _named(name, lambda x1, x2: differentiated_as(plain(x1, x2), lambda: first_of_a_tie(x1, x2)))
    return result


def _signbit(x: Any) -> Any:
    dtype = types.type_of(x)
    return (te.reinterpret(DType("int", dtype.bits), x) if dtype.is_float else x) < 0


def _logical(name: str, connect: Callable[[Any, Any], Any]) -> Binary:
    def element(a: Any, b: Any) -> Any:
        return connect(types.cast(a, "bool"), types.cast(b, "bool"))

    result: Binary = _named(name, lambda x1, x2: elementwise(name, element, x1, x2))
    return result


def round(x: object, decimals: int = 0) -> UsuallyTensor:
    """Rounded to some decimal places, and to even on a tie."""
    if operator.abs(decimals) > sys.float_info.max_10_exp:
        rule = f"No float holds 10 ** {operator.abs(decimals)}, so nothing can be rounded to {decimals} places."
        raise DefinitionError(user_origin("round").explain(rule, "Give from -308 to 308 decimals."))
    scale = 10.0 ** operator.abs(decimals)
    if isinstance(x, Whole) and x.dtype == "bool" and not context.current().is_classic:
        return rint(x)

    def element(value: Any) -> Any:
        value = _expression(value)
        if types.type_of(value).is_complex:
            return te.complex(element(value.real), element(value.imag))
        if decimals == 0 or (decimals > 0 and not types.type_of(value).is_float):
            return te.round(value)
        real = value.astype(types.quotient(types.type_of(value)))
        return (te.round(real * scale) / scale if decimals > 0 else te.round(real / scale) * scale).astype(value.dtype)

    return elementwise("round", element, x)


def nan_to_num(
    x: object, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> UsuallyTensor:
    """With numbers in place of NaN and the infinities: by default zero and the ends of the finite range."""

    def element(value: Any) -> Any:
        if types.type_of(value).is_complex:
            return te.complex(element(value.real), element(value.imag))
        if not types.type_of(value).is_float:
            return value
        high = te.max_value(value.dtype) if posinf is None else types.cast(posinf, value.dtype)
        low = te.min_value(value.dtype) if neginf is None else types.cast(neginf, value.dtype)
        finite = te.if_then_else(te.isinf(value), te.if_then_else(value > 0, high, low), value)
        return te.if_then_else(te.isnan(value), types.cast(nan, value.dtype), finite)

    return elementwise("nan_to_num", element, x)


def isclose(a: object, b: object, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> UsuallyTensor:
    """Whether `|a - b| <= atol + rtol * |b|`."""

    def element(*values: Any) -> Any:
        x, y = (value.astype(types.floating(types.type_of(value))) for value in unified(*values))
        near = te.all(te.abs(x - y) <= atol + rtol * te.abs(y), te.isfinite(y))
        return te.any(x == y, near, te.all(equal_nan, te.isnan(x), te.isnan(y)))

    return elementwise("isclose", element, a, b)


def ldexp(x1: object, x2: object) -> UsuallyTensor:
    """`x1` times two to the power of the integer `x2`."""
    return elementwise("ldexp", te.ldexp, x1, x2)


def _part(name: str) -> Callable[..., Any]:
    plain = _unary(name, operator.attrgetter(name))

    @functools.wraps(plain)
    def part(x: Any) -> Any:
        if not (context.stands_for_arrays() and isinstance(x, Whole) and is_array(x)):
            return plain(x)
        if isinstance(x, Masked):
            return Masked(part(x.full), x.mask, x.axis, is_view=True)
        if not held_type(x).is_complex:
            return x if name == "real" else plain(x)
        call = OpCall(name, gives_a_view=True)
        tensor = call.tensor(x)
        return call.compute(shape_of(tensor), lambda *i: getattr(tensor(*i), name))

    return part


def complex(real: object, imag: object = 0.0) -> UsuallyTensor:
    """The complex numbers that have these real and imaginary parts."""
    return elementwise("complex", lambda *parts: te.complex(*(_as_float(x) for x in unified(*parts))), real, imag)


def _as_float(value: PrimExpr) -> PrimExpr:
    return value.astype(types.quotient(types.type_of(value)))


def angle(z: object, deg: bool = False) -> UsuallyTensor:
    """The angle of each element from the positive real axis, in radians or in degrees."""

    def element(value: Any) -> Any:
        value = _expression(value)
        dtype = types.floating(types.type_of(value)).part
        found = te.atan2(value.imag.astype(dtype), value.real.astype(dtype))
        return found * (180 / math.pi) if deg else found

    return elementwise("angle", element, z)


def reinterpret(x: object, dtype: object) -> UsuallyTensor:
    """The same bits as another type of the same size."""
    return elementwise("reinterpret", lambda value: te.reinterpret(parse_dtype(dtype), value), x)


add, subtract = _binary("add", operator.add), _binary("subtract", operator.sub)
multiply, power = _binary("multiply", operator.mul), _binary("power", _power)
floor_divide, remainder = _binary("floor_divide", operator.floordiv), _binary("remainder", operator.mod)
fmod, trunc_divide = _binary("fmod", te.truncmod), _binary("trunc_divide", te.truncdiv)
maximum, minimum = _binary("maximum", te.max), _binary("minimum", te.min)
fmax, fmin = _ignoring_nan("fmax", te.max, operator.ge), _ignoring_nan("fmin", te.min, operator.le)
bitwise_and, bitwise_or = _binary("bitwise_and", operator.and_), _binary("bitwise_or", operator.or_)
bitwise_xor, invert = _binary("bitwise_xor", operator.xor), _unary("invert", operator.invert)
left_shift, right_shift = _binary("left_shift", operator.lshift), _binary("right_shift", operator.rshift)
equal, not_equal = _comparison("equal", operator.eq), _comparison("not_equal", operator.ne)
less, less_equal = _comparison("less", operator.lt), _comparison("less_equal", operator.le)
greater, greater_equal = _comparison("greater", operator.gt), _comparison("greater_equal", operator.ge)
logical_and, logical_or = _logical("logical_and", operator.and_), _logical("logical_or", operator.or_)
logical_xor, logical_not = _logical("logical_xor", operator.xor), _unary("logical_not", lambda x: ~x.astype("bool"))
negative, positive = _unary("negative", operator.neg), _unary("positive", operator.pos)
abs, sign, signbit = _unary("abs", te.abs), _unary("sign", _sign), _unary("signbit", _signbit)
real, imag = _part("real"), _part("imag")
conjugate = _unary("conjugate", lambda z: z.conjugate())
square, reciprocal = _unary("square", lambda x: x * x), _unary("reciprocal", lambda x: te.div(1, x))
floor, ceil = _unary("floor", te.floor), _unary("ceil", te.ceil)
trunc, rint = _unary("trunc", te.trunc), _library("rint", te.round)
isnan, isinf, isfinite = _unary("isnan", te.isnan), _unary("isinf", te.isinf), _unary("isfinite", te.isfinite)
bitwise_count = _unary("bitwise_count", lambda x: te.popcount(te.abs(x)).astype("uint8"))
sqrt, rsqrt = _library("sqrt", te.sqrt), _library("rsqrt", te.rsqrt)
exp, exp2, expm1 = _library("exp", te.exp), _library("exp2", te.exp2), _library("expm1", expm1_of)
log, log2, log10 = _library("log", te.log), _library("log2", te.log2), _library("log10", te.log10)
log1p, erf, sigmoid = _library("log1p", te.log1p), _library("erf", te.erf), _library("sigmoid", te.sigmoid)
sin, cos, tan = _library("sin", te.sin), _library("cos", te.cos), _library("tan", te.tan)
sinh, cosh, tanh = _library("sinh", te.sinh), _library("cosh", te.cosh), _library("tanh", te.tanh)
asin, acos, atan = _library("asin", te.asin), _library("acos", te.acos), _library("atan", te.atan)
asinh, acosh, atanh = _library("asinh", te.asinh), _library("acosh", te.acosh), _library("atanh", te.atanh)
deg2rad = _library("deg2rad", lambda x: x * (math.pi / 180))
rad2deg = _library("rad2deg", lambda x: x * (180 / math.pi))
atan2, hypot = _binary("atan2", te.atan2, in_floats), _binary("hypot", te.hypot, in_floats)
copysign, nextafter = _binary("copysign", te.copysign, in_floats), _binary("nextafter", te.nextafter)
logaddexp = _binary("logaddexp", logaddexp_of, in_floats)

# NumPy's other spellings.
absolute, true_divide, mod, pow, bitwise_not, conj = abs, divide, remainder, power, invert, conjugate
arcsin, arccos, arctan, arcsinh, arccosh, arctanh, arctan2 = asin, acos, atan, asinh, acosh, atanh, atan2
