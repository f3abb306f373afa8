"""What C's library has, for shading languages. Their own functions are few, rough, and for float32 alone.

With `elementary.py` and `angles.py` it needs only arithmetic, square roots and rounding from the device.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelgen._compiler.passes.functions import angles, elementary
from kernelgen._compiler.passes.functions.elementary import (
    LOG2_E,
    in_domain,
    nearest,
    power_of_two,
    scaled,
    small_exp_less_one,
)
from kernelgen._compiler.passes.functions.formulas import Value, on_values
from kernelgen._compiler.passes.functions.helpers import EXACT, Helper, next_after, unsigned
from kernelgen._core.dtype import INT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Extern, Load, Op
from kernelgen._core.ir.operations import LIBRARY_FUNCTIONS
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Body, Store, While
from kernelgen._core.ir.walk import map_expressions, rewrite
from kernelgen._core.origin import Origin

_NOWHERE = Origin("", 0, "fmod")


def answer_calls(kernel: Kernel, imports: Sequence[str]) -> Kernel:
    """An external call of C's `expf`, or one of its kin, becomes the operation."""
    imported = {word for text in imports for word in re.findall(r"\w+", text)}

    def answer(node: Expr) -> Expr:
        if not isinstance(node, Extern) or node.name in imported or not node.dtype.is_float:
            return node
        known = [name for name in (*LIBRARY_FUNCTIONS, "fabs", "fma") if node.name in (name, f"{name}f")]
        if not known or len(node.args) != _OPERANDS.get(name := known[0], 1):
            return node
        types = (node.dtype, INT32 if name == "ldexp" else node.dtype, node.dtype)
        return Op("abs" if name == "fabs" else name, node.dtype, *map(make.cast, node.args, types))

    return replace(kernel, body=map_expressions(kernel.body, lambda expr: rewrite(expr, answer)))


def operator(node: Op, args: Sequence[Expr]) -> Expr | None:
    """C's operators that shaders leave undefined: `%` of a negative, and the lesser of a number and a NaN."""
    if node.name == EXACT + "truncmod" and node.dtype.kind == "int":
        a, b = (make.cast(arg, DType("int", max(node.dtype.bits, 32))) for arg in args)
        return make.cast(Op("sub", a.dtype, a, Op("mul", a.dtype, Op("truncdiv", a.dtype, a, b), b)), node.dtype)
    # Mesa 22.3's OpenGL also crashes on the maximum of a minimum of 64-bit integers.
    is_long = node.name in ("min", "max") and args[0].dtype.is_integer and args[0].dtype.bits == 64
    if is_long or (node.name in (EXACT + "min", EXACT + "max") and node.dtype.is_float):
        return make.select(make.op("lt" if node.name.endswith("min") else "gt", *args), *args)
    return None


def _rounded(name: str, x: Value) -> Value:
    """Mesa's OpenGL rounds a double in several steps, which lose the sign of a zero, and spoil a large odd number."""
    unit = x.like(2.0**52).where(x < 0, -(2.0**52))
    whole = (x + unit - unit).where(x.apply("abs") > 2.0**52 - 0.5, x) if name == "rint" else x.apply(EXACT + name)
    return whole.where(whole.equals(0), x * 0)


def _exp10(x: Value) -> Value:
    x = x.at_least(-(x.bias + x.fraction_bits + 2) * math.log10(2)).at_most((x.bias + 2) * math.log10(2))
    n, exponent = nearest(x * math.log2(10), 2 * x.bias)
    return scaled(small_exp_less_one(x.less_multiple(n, "log10_2") * math.log(10)) + 1, exponent)


def _log10(x: Value) -> Value:
    (exponent, rest), (high, low) = elementary.split_logarithm(x), x.constants("log10_2")
    return in_domain(exponent * high + (exponent * low + rest * math.log10(math.e)), x)


def _half_exp(x: Value) -> Value:
    """Of an `x` from 0. It is finite a little further than the whole."""
    x = x.at_most((x.bias + 3) / LOG2_E)
    n, exponent = nearest(x * LOG2_E, 2 * x.bias - 1)
    return scaled(small_exp_less_one(x.less_multiple(n, "ln2")) + 1, exponent)


def _cosh(x: Value) -> Value:
    half = _half_exp(x.magnitude())
    return half + 0.25 / half


def _sinh(x: Value) -> Value:
    size = x.magnitude()
    less_one = elementary.exp_less_one(size.at_most(20))
    return ((less_one + less_one / (less_one + 1)) * 0.5).where(size > 20, _half_exp(size)).times_sign_of(x)


def _area(size: Value, less_one: Value) -> Value:
    """The logarithm of `1 + less_one`. That is `2 * size` for a large one, whose square could overflow."""
    is_large = size > 2**28
    return less_one.where(is_large, size).apply("log1p") + size.like(0).where(is_large, math.log(2))


def _asinh(x: Value) -> Value:
    size = x.magnitude()
    return _area(size - 1, size + size * size / ((size * size + 1).apply("sqrt") + 1)).times_sign_of(x)


def _acosh(x: Value) -> Value:
    t = x - 1
    return _area(t, t + (t * t + t * 2).apply("sqrt")).where(x < 1, math.nan)


def _atanh(x: Value) -> Value:
    size = x.magnitude()
    return ((size * 2 / (1 - size)).apply("log1p") * 0.5).where(size > 1, math.nan).times_sign_of(x)


def _ratio(x: Value, y: Value) -> tuple[Value, Value]:
    """The lesser magnitude over the greater, and the greater. The ratio is a NaN only if one of them is."""
    a, b = x.magnitude(), y.magnitude()
    less, more = a.where(a > b, b), b.where(a > b, a)
    return (less / more).where(a.equals(b), a.like(1).where(a.equals(0), 0)), more


def _atan2(y: Value, x: Value) -> Value:
    ratio, _ = _ratio(x, y)
    is_steep = ratio > math.tan(math.pi / 8)
    t = ratio.where(is_steep, (ratio - 1) / (ratio + 1))
    angle = t * (t * t) * (t * t).polynomial("atan") + t + t.like(0).where(is_steep, math.pi / 4)
    angle = angle.where(y.magnitude() > x.magnitude(), math.pi / 2 - angle)
    return angle.where(x.like(1).times_sign_of(x) < 0, math.pi - angle).magnitude().times_sign_of(y)


def _other_leg(x: Value) -> Value:
    return ((1 - x) * (1 + x)).apply("sqrt").where(x.magnitude() > 1, math.nan)


def _hypot(x: Value, y: Value) -> Value:
    ratio, more = _ratio(x, y)
    is_infinite = x.magnitude().equals(math.inf).either(y.magnitude().equals(math.inf))
    return (more * (ratio * ratio + 1).apply("sqrt")).where(is_infinite, math.inf)


def _ldexp(x: Value, exponent: Value) -> Value:
    """The largest factor comes last, so that only it can round a subnormal result."""
    factors = []
    for _ in range(3):
        part = exponent.at_least(1 - x.bias).at_most(x.bias)
        factors.append(power_of_two((part + x.bias).cast(unsigned(x.dtype))))
        exponent = exponent - part
    return functools.reduce(lambda product, factor: product * factor, reversed(factors), x)


def _next_after(x: Value, y: Value) -> Value:
    infinity = (2 * x.bias + 1) << x.fraction_bits
    return Value(
        next_after(x.bits().expr, y.bits().expr, lambda bits: Value(bits).as_float().expr, infinity)
    ).as_float()


def _head(x: Value) -> Value:
    """So few leading bits that the product of two heads is exact."""
    bits: Value = x.bits() & (2**x.dtype.bits - 2 ** (x.fraction_bits // 2 + 1))
    return bits.as_float()


def _long_logarithm(x: Value) -> tuple[Value, Value]:
    """A head and a rest, whose sum has about eight bits more than a float."""
    exponent, mantissa = elementary.split_exponent(x)
    below_high, below_low, above_high, above_low = x.constants("centres")

    def chosen(below: float, middle: float, above: float) -> Value:
        return x.like(middle).where(mantissa < 0.884, below).where(mantissa > 1.132, above)

    # The logarithm is that of the centre, plus 2 atanh(s).
    centre = chosen(25 / 32, 1, 41 / 32)
    difference, total = mantissa - centre, mantissa + centre
    s = difference / total
    s_rest = (difference - _head(s) * _head(total) - _head(s) * (centre - _head(total) + mantissa)) / total
    high, low = x.constants("ln2")
    whole = exponent * high + chosen(below_high, 0, above_high)
    small = exponent * low + s_rest * 2 + s * (s * s) * (s * s).polynomial("log_fine")
    centre_rest = chosen(below_low, 0, above_low)
    head = _head(whole + _head(s) * 2 + small)
    return head, whole - head + _head(s) * 2 + centre_rest + small


def _power(x: Value, y: Value) -> Value:
    # Beyond this, every base but 1 gives zero or infinity.
    most, size = 2.0 ** (x.fraction_bits + 12), x.magnitude()
    (head, rest), factor = _long_logarithm(size), y.at_least(-most).at_most(most)
    high = (_head(factor) * head).where(size.equals(0).either(size.differs(size)), factor * in_domain(head, size))
    high = high.where(size.equals(math.inf), factor * size)
    inside = high.at_least(-(x.bias + x.fraction_bits + 3) / LOG2_E).at_most((x.bias + 3) / LOG2_E)
    low = ((factor - _head(factor)) * head + factor * rest).where(inside.differs(high), 0)
    n, exponent = nearest((inside + low) * LOG2_E, 2 * x.bias)
    return elementary.signed_power(scaled(small_exp_less_one(inside.less_multiple(n, "ln2") + low) + 1, exponent), x, y)


def _fmod(a: Expr, b: Expr) -> tuple[Body, Expr]:
    """Long division, in which every subtraction is exact."""
    x, divisor = Value(a), Value(b).magnitude()
    buffers = [Buffer(name, a.dtype, (), "local") for name in ("rest", "multiple")]
    rest, multiple = (Value(Load(buffer, ())) for buffer in buffers)

    def assign(position: int, value: Value) -> Store:
        return Store(buffers[position], (), value.expr, _NOWHERE)

    def at_least(left: Value, right: Value) -> Expr:
        return make.op("ge", left.expr, right.expr)

    is_defined = (x.magnitude() < math.inf).both(divisor > 0)
    body: Body = (
        *(Allocate(buffer, _NOWHERE) for buffer in buffers),
        assign(0, x.like(math.nan).where(is_defined, x.magnitude())),
        assign(1, divisor),
        While(at_least(rest, multiple * 2), (assign(1, multiple * 2),), _NOWHERE),
        While(
            at_least(rest, divisor),
            (assign(0, rest.where(Value(at_least(rest, multiple)), rest - multiple)), assign(1, multiple * 0.5)),
            _NOWHERE,
        ),
    )
    return body, rest.times_sign_of(x).expr


_OPERANDS = dict.fromkeys(("atan2", "hypot", "copysign", "ldexp", "nextafter", "fmod", "pow"), 2) | {"fma": 3}
_FUNCTIONS: dict[str, tuple[str, Callable[..., Value]]] = {
    "exp10": ("ten_to_the", _exp10),
    "log10": ("decimal_logarithm", _log10),
    "sin": ("sine", angles.sine),
    "cos": ("cosine", angles.cosine),
    "tan": ("tangent", angles.tangent),
    "quadrant": ("quadrant_of_huge", angles.quadrant_of),
    "angle_in_quadrant": ("rest_of_huge", angles.angle_in_quadrant),
    "asin": ("arc_sine", lambda x: x.apply("atan2", _other_leg(x))),
    "acos": ("arc_cosine", lambda x: _other_leg(x).apply("atan2", x)),
    "atan": ("arc_tangent", lambda x: x.apply("atan2", 1)),
    "atan2": ("angle_of", _atan2),
    "sinh": ("hyperbolic_sine", _sinh),
    "cosh": ("hyperbolic_cosine", _cosh),
    "asinh": ("area_sine", _asinh),
    "acosh": ("area_cosine", _acosh),
    "atanh": ("area_tangent", _atanh),
    "hypot": ("hypotenuse", _hypot),
    "ldexp": ("times_two_to_the", _ldexp),
    "nextafter": ("next_after", _next_after),
    "pow": ("power", _power),
}


def helper(name: str, dtype: DType) -> Helper | None:
    if name == "fmod":
        return "remainder", _fmod
    if name in ("ceil", "trunc", "rint") and dtype.bits == 64:
        return on_values(name, functools.partial(_rounded, name))
    if name in _FUNCTIONS:
        return on_values(*_FUNCTIONS[name])
    return None if name == "abs" else elementary.helper(name, dtype, has_float64=False)
