"""Math functions for CPUs, whose libraries take one lane at a time or are slow on vectors, and for shaders.

Each is defined once, for scalars and vectors of float32 and float64, in arithmetic, selects and bit operations. Each
keeps its accuracy whether or not a multiply and an add are fused.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from kernelgen._compiler.passes.functions.formulas import Value, on_values
from kernelgen._compiler.passes.functions.helpers import EXACT, Helper
from kernelgen._core.dtype import FLOAT64, UINT32, DType
from kernelgen._core.ir import make

LOG2_E = 1 / math.log(2)
# Up to here an angle has under 2^13 quadrants, whose products with the short terms of pi / 2 are exact.
LARGEST_ANGLE = 12000.0


def nearest(x: Value, offset: int) -> tuple[Value, Value]:
    """The whole number nearest to a small `x`, and an integer whose low bits are that number plus the offset."""
    shift = 3 * 2 ** (x.fraction_bits - 1) + offset  # Beside this, a float's last bit is worth 1.
    total = (x + shift).named("rounded")
    return (total - shift).named("whole"), total.bits().named("whole_bits")


def power_of_two(biased: Value) -> Value:
    return (biased << biased.fraction_bits).as_float().named("scale")


def scaled(value: Value, twice_biased: Value) -> Value:
    """Two factors, each a normal number, let the product overflow or round to a subnormal as it should."""
    half = (twice_biased >> 1).named("half_exponent")
    return value * power_of_two(half) * power_of_two(twice_biased - half)


def small_exp_less_one(r: Value) -> Value:
    return r * r * r.polynomial("exp") + r


def exp_less_one(x: Value) -> Value:
    """With nothing cancelled, for an `x` from 0 to 40."""
    n, exponent = nearest(x * LOG2_E, x.bias)
    scale = power_of_two(exponent)
    return scale * small_exp_less_one(x.less_multiple(n, "ln2")) + (scale - 1)


def _exp(x: Value) -> Value:
    # At the lowest, both scales are zero. So a masked score, -inf, is spared an underflow, which some CPUs are slow at.
    x = x.at_least(-2 * x.bias / LOG2_E).at_most((x.bias + 2) / LOG2_E).named("clamped")
    n, exponent = nearest(x * LOG2_E, 2 * x.bias)
    return scaled(small_exp_less_one(x.less_multiple(n, "ln2")) + 1, exponent)


def _exp2(x: Value) -> Value:
    x = x.at_least(-(x.bias + x.fraction_bits + 2)).at_most(x.bias + 2).named("clamped")
    n, exponent = nearest(x, 2 * x.bias)
    return scaled((x - n).polynomial("exp2") * (x - n) + 1, exponent)


def _tanh(x: Value) -> Value:
    less_one = exp_less_one(x.magnitude().at_most(20) * 2).named("exp_less_one")
    return (less_one / (less_one + 2)).times_sign_of(x)


def _erf(x: Value) -> Value:
    size = x.magnitude().at_most(4 if x.dtype.bits == 32 else 6).named("size")
    near = size * (size * size).polynomial("erf_near") + size
    logarithm = (size - 1).polynomial("erf_far")
    n, exponent = nearest(logarithm, x.bias)
    far = 1 - ((logarithm - n).polynomial("exp2") * (logarithm - n) + 1) * power_of_two(exponent)
    return near.where(size > 1, far).times_sign_of(x)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """For a positive, finite `x = 2^e m`, with `m` within a factor of sqrt(2) from 1: `e` and `m`."""
    unit, is_subnormal = 2**x.fraction_bits, x < 2.0 ** (1 - x.bias)
    root_half = np.array(math.sqrt(0.5), f"float{x.dtype.bits}").view(f"uint{x.dtype.bits}").item()
    bits = (x.where(is_subnormal, x * unit).bits() + (x.bias * unit - root_half)).named("bits")
    # The exponent's field becomes the last bits of the float `unit`.
    field = ((bits >> x.fraction_bits) | ((x.bias + x.fraction_bits) * unit)).as_float()
    exponent = field - x.like(unit + x.bias).where(is_subnormal, unit + x.bias + x.fraction_bits)
    return exponent.named("exponent"), ((bits & (unit - 1)) + root_half).as_float()


def split_logarithm(x: Value) -> tuple[Value, Value]:
    """Those `e` and `ln(m)`."""
    exponent, mantissa = split_exponent(x)
    f = (mantissa - 1).named("fraction")
    s = (f / (f + 2)).named("ratio")
    # ln(1 + f) is 2 atanh(s), and 2s is f - sf: the largest term is exact.
    return exponent, f - s * (f - s * s * (s * s).polynomial("log"))


def in_domain(logarithm: Value, x: Value) -> Value:
    outside = x.where(x < 0, math.nan).where(x.equals(0), -math.inf)
    return outside.where((x > 0).both(x < math.inf), logarithm)


def _log(x: Value, correction: Value | None = None) -> Value:
    exponent, rest = split_logarithm(x)
    high, low = x.constants("ln2")
    small = exponent * low + (rest if correction is None else rest + correction)
    return in_domain(exponent * high + small, x)


def _log2(x: Value) -> Value:
    exponent, rest = split_logarithm(x)
    return in_domain(exponent + rest * LOG2_E, x)


def _log1p(x: Value) -> Value:
    total = x + 1
    return _log(total, (x - (total - 1)) / total).where(x.equals(0), x)


def _power(x: Value, y: Value) -> Value:
    """In float64, which has the bits that the product of `y` and a logarithm needs. So 3^2 is exactly 9."""
    size = (x.magnitude().cast(FLOAT64).apply("log2") * y.cast(FLOAT64)).apply("exp2").cast(x.dtype)
    return signed_power(size.where(x.magnitude().equals(1).both(y.magnitude().equals(math.inf)), 1), x, y)


def signed_power(size: Value, x: Value, y: Value) -> Value:
    """`x` to the `y`, given that power of its magnitude."""
    is_whole, half = y.apply("rint").equals(y), y * 0.5
    signed = size.where(is_whole.both(half.apply("rint").differs(half)), size.times_sign_of(x))
    has_no_root = (x < 0).both(x > -math.inf).both(y.apply("rint").differs(y))
    return signed.where(has_no_root, math.nan).where(x.equals(1).either(y.equals(0)), 1)


def sine_in(quadrant: Value, r: Value) -> Value:
    """The sine of `quadrant * pi/2 + r`."""
    z = r * r
    value = (r * z * z.polynomial("sin") + r).where((quadrant & 1).equals(1), z * z.polynomial("cos") + 1)
    return value.times_sign_of((quadrant << (r.dtype.bits - 2)).as_float())


def _circular(name: str, x: Value) -> Value:
    """A lane with a huge angle is left to the library, whose call is the one branch."""
    n, quadrant = nearest(x.magnitude() * (2 / math.pi), 1 if name == "cos" else 0)
    value = sine_in(quadrant, x.magnitude().less_multiple(n, "half_pi"))
    value = value.times_sign_of(x) if name == "sin" else value
    is_huge = x.magnitude() > LARGEST_ANGLE
    patched = value.where(is_huge, x.apply(EXACT + name))
    if x.dtype.lanes == 1:
        return patched
    flags = (Value(make.lane(is_huge.cast(UINT32).expr, lane)) for lane in range(x.dtype.lanes))
    return value.where(functools.reduce(lambda a, b: a | b, flags).differs(0), patched)


_ON_FLOATS: dict[str, tuple[str, Callable[..., Value]]] = {
    "exp": ("exponential", _exp),
    "exp2": ("two_to_the", _exp2),
    "log": ("logarithm", _log),
    "log2": ("binary_logarithm", _log2),
    "log1p": ("logarithm_of_one_plus", _log1p),
    "sin": ("sine", functools.partial(_circular, "sin")),
    "cos": ("cosine", functools.partial(_circular, "cos")),
    "tanh": ("hyperbolic_tangent", _tanh),
    "erf": ("error_function", _erf),
    "rsqrt": ("reciprocal_root", lambda x: 1 / x.apply("sqrt")),
    "abs": ("absolute", Value.magnitude),
    "copysign": ("with_sign", lambda a, b: a.magnitude().times_sign_of(b)),
    # One instruction deals with a NaN in `a`. The test of `b` vanishes where that is a constant.
    "min": ("minimum", lambda a, b: a.at_most(b).where(b.differs(b), b)),
    "max": ("maximum", lambda a, b: a.at_least(b).where(b.differs(b), b)),
}


def helper(name: str, dtype: DType, has_float64: bool) -> Helper | None:
    if name == "pow" and dtype.bits == 32 and has_float64:
        return on_values("power", _power)
    return on_values(*_ON_FLOATS[name]) if name in _ON_FLOATS else None
