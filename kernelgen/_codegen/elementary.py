"""Math functions for CPUs, whose libraries take one lane at a time or are slow on vectors.

Each is defined once, for scalars and vectors of float32 and float64, in arithmetic, selects and bit operations. Each
keeps its accuracy whether or not a multiply and an add are fused.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from kernelgen._codegen.coefficients import COEFFICIENTS
from kernelgen._codegen.helpers import EXACT, Helper, unsigned
from kernelgen._dtype import FLOAT64, UINT32, DType
from kernelgen._ir import make
from kernelgen._ir.expr import Expr, Op

_LOG2_E = 1 / math.log(2)
# Up to here an angle has under 2^13 quadrants, whose products with the 11-bit terms of pi / 2 are exact.
_LARGEST_ANGLE = 12000.0


def _operator(name: str, is_reflected: bool = False) -> Callable[[_Value, _Value | float], _Value]:
    def apply(self: _Value, other: _Value | float) -> _Value:
        operands = [self.expr, self.like(other).expr]
        return _Value(make.op(name, *(operands[::-1] if is_reflected else operands)))

    return apply


class _Value:
    """An expression with Python's operators. A number takes the type of the other operand."""

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rtruediv__ = (_operator(name, True) for name in ("add", "sub", "div"))
    __and__, __or__, __xor__ = map(_operator, ("bit_and", "bit_or", "bit_xor"))
    __lshift__, __rshift__ = map(_operator, (EXACT + "shl", EXACT + "shr"))
    __lt__, __gt__, equals, differs, both, either = map(_operator, ("lt", "gt", "eq", "ne", "and", "or"))

    def __init__(self, expr: Expr) -> None:
        self.expr, self.dtype = expr, expr.dtype

    def like(self, other: _Value | float) -> _Value:
        return other if isinstance(other, _Value) else _Value(make.constant(other, self.dtype))

    def apply(self, name: str) -> _Value:
        return _Value(Op(name, self.dtype, self.expr))

    def cast(self, dtype: DType) -> _Value:
        return _Value(make.cast(self.expr, dtype))

    def at_most(self, limit: _Value | float) -> _Value:
        """C's `limit < self ? limit : self`, which is itself if either is a NaN."""
        return _Value(make.op(EXACT + "min", self.like(limit).expr, self.expr))

    def at_least(self, limit: _Value | float) -> _Value:
        return _Value(make.op(EXACT + "max", self.like(limit).expr, self.expr))

    def where(self, condition: _Value, other: _Value | float) -> _Value:
        """Replaced by the other where the condition holds."""
        return _Value(make.select(condition.expr, self.like(other).expr, self.expr))

    def bits(self) -> _Value:
        return _Value(make.reinterpret(self.expr, unsigned(self.dtype)))

    def as_float(self) -> _Value:
        return _Value(make.reinterpret(self.expr, DType("float", self.dtype.bits, self.dtype.lanes)))

    def magnitude(self) -> _Value:
        bits: _Value = self.bits() & (2 ** (self.dtype.bits - 1) - 1)
        return bits.as_float()

    def times_sign_of(self, other: _Value) -> _Value:
        bits: _Value = self.bits() ^ (other.bits() & 2 ** (self.dtype.bits - 1))
        return bits.as_float()

    @property
    def fraction_bits(self) -> int:
        return 23 if self.dtype.bits == 32 else 52

    @property
    def bias(self) -> int:
        return 127 if self.dtype.bits == 32 else 1023

    def polynomial(self, name: str) -> _Value:
        """The higher terms go in pairs, which halves the chain of steps that wait for each other."""
        first, *rest = COEFFICIENTS[self.dtype.bits][name]
        pairs = [self * rest[k + 1] + rest[k] if rest[k + 1 :] else self.like(rest[k]) for k in range(0, len(rest), 2)]
        return functools.reduce(lambda total, pair: total * (self * self) + pair, reversed(pairs)) * self + first

    def less_multiple(self, count: _Value, constant: str) -> _Value:
        return functools.reduce(lambda rest, term: rest - count * term, COEFFICIENTS[self.dtype.bits][constant], self)


def _nearest(x: _Value, offset: int) -> tuple[_Value, _Value]:
    """The whole number nearest to a small `x`, and an integer whose low bits are that number plus the offset."""
    shift = 3 * 2 ** (x.fraction_bits - 1) + offset  # Beside this, a float's last bit is worth 1.
    total = x + shift
    return total - shift, total.bits()


def _power_of_two(biased: _Value) -> _Value:
    return (biased << biased.fraction_bits).as_float()


def _scaled(value: _Value, twice_biased: _Value) -> _Value:
    """Two factors, each a normal number, let the product overflow or round to a subnormal as it should."""
    half = twice_biased >> 1
    return value * _power_of_two(half) * _power_of_two(twice_biased - half)


def _exp(x: _Value) -> _Value:
    x = x.at_least(-(x.bias + x.fraction_bits + 2) / _LOG2_E).at_most((x.bias + 2) / _LOG2_E)
    n, exponent = _nearest(x * _LOG2_E, 2 * x.bias)
    r = x.less_multiple(n, "ln2")
    return _scaled(r * r * r.polynomial("exp") + r + 1, exponent)


def _exp2(x: _Value) -> _Value:
    x = x.at_least(-(x.bias + x.fraction_bits + 2)).at_most(x.bias + 2)
    n, exponent = _nearest(x, 2 * x.bias)
    return _scaled((x - n).polynomial("exp2") * (x - n) + 1, exponent)


def _tanh(x: _Value) -> _Value:
    doubled = x.magnitude().at_most(20) * 2
    n, exponent = _nearest(doubled * _LOG2_E, x.bias)
    r, scale = doubled.less_multiple(n, "ln2"), _power_of_two(exponent)
    less_one = scale * (r * r * r.polynomial("exp") + r) + (scale - 1)  # e^(2x) - 1, with nothing cancelled
    return (less_one / (less_one + 2)).times_sign_of(x)


def _erf(x: _Value) -> _Value:
    size = x.magnitude().at_most(4 if x.dtype.bits == 32 else 6)
    near = size * (size * size).polynomial("erf_near") + size
    logarithm = (size - 1).polynomial("erf_far")
    n, exponent = _nearest(logarithm, x.bias)
    far = 1 - ((logarithm - n).polynomial("exp2") * (logarithm - n) + 1) * _power_of_two(exponent)
    return near.where(size > 1, far).times_sign_of(x)


def _split_logarithm(x: _Value) -> tuple[_Value, _Value]:
    """For a positive, finite `x = 2^e m`, with `m` within a factor of sqrt(2) from 1: `e` and `ln(m)`."""
    unit, is_subnormal = 2**x.fraction_bits, x < 2.0 ** (1 - x.bias)
    root_half = np.array(math.sqrt(0.5), f"float{x.dtype.bits}").view(f"uint{x.dtype.bits}").item()
    bits = x.where(is_subnormal, x * unit).bits() + (x.bias * unit - root_half)
    # The exponent's field becomes the last bits of the float `unit`.
    field = (bits >> x.fraction_bits | (x.bias + x.fraction_bits) * unit).as_float()
    exponent = field - x.like(unit + x.bias).where(is_subnormal, unit + x.bias + x.fraction_bits)
    f = ((bits & unit - 1) + root_half).as_float() - 1
    s = f / (f + 2)
    # ln(1 + f) is 2 atanh(s), and 2s is f - sf: the largest term is exact.
    return exponent, f - s * (f - s * s * (s * s).polynomial("log"))


def _in_domain(logarithm: _Value, x: _Value) -> _Value:
    outside = x.where(x < 0, math.nan).where(x.equals(0), -math.inf)
    return outside.where((x > 0).both(x < math.inf), logarithm)


def _log(x: _Value, correction: _Value | None = None) -> _Value:
    exponent, rest = _split_logarithm(x)
    high, low = COEFFICIENTS[x.dtype.bits]["ln2"]
    small = exponent * low + (rest if correction is None else rest + correction)
    return _in_domain(exponent * high + small, x)


def _log2(x: _Value) -> _Value:
    exponent, rest = _split_logarithm(x)
    return _in_domain(exponent + rest * _LOG2_E, x)


def _log1p(x: _Value) -> _Value:
    total = x + 1
    return _log(total, (x - (total - 1)) / total).where(x.equals(0), x)


def _power(x: _Value, y: _Value) -> _Value:
    """In float64, which has the bits that the product of `y` and a logarithm needs. So 3^2 is exactly 9."""
    size = (x.magnitude().cast(FLOAT64).apply("log2") * y.cast(FLOAT64)).apply("exp2").cast(x.dtype)
    size = size.where(x.magnitude().equals(1).both(y.magnitude().equals(math.inf)), 1)
    is_whole, half = y.apply("rint").equals(y), y * 0.5
    signed = size.where(is_whole.both(half.apply("rint").differs(half)), size.times_sign_of(x))
    has_no_root = (x < 0).both(x > -math.inf).both(y.apply("rint").differs(y))
    return signed.where(has_no_root, math.nan).where(x.equals(1).either(y.equals(0)), 1)


def _circular(name: str, x: _Value) -> _Value:
    """A lane with a huge angle is left to the library, whose call is the one branch."""
    n, quadrant = _nearest(x.magnitude() * (2 / math.pi), 1 if name == "cos" else 0)
    r = x.magnitude().less_multiple(n, "half_pi")
    z = r * r
    value = (r * z * z.polynomial("sin") + r).where((quadrant & 1).equals(1), z * z.polynomial("cos") + 1)
    value = value.times_sign_of((quadrant << 30).as_float())
    value = value.times_sign_of(x) if name == "sin" else value
    is_huge = x.magnitude() > _LARGEST_ANGLE
    patched = value.where(is_huge, x.apply(EXACT + name))
    if x.dtype.lanes == 1:
        return patched
    flags = (_Value(make.lane(is_huge.cast(UINT32).expr, lane)) for lane in range(x.dtype.lanes))
    return value.where(functools.reduce(lambda a, b: a | b, flags).differs(0), patched)


_ON_FLOATS: dict[str, tuple[str, Callable[..., _Value]]] = {
    "exp": ("exponential", _exp),
    "exp2": ("two_to_the", _exp2),
    "log": ("logarithm", _log),
    "log2": ("binary_logarithm", _log2),
    "log1p": ("logarithm_of_one_plus", _log1p),
    "tanh": ("hyperbolic_tangent", _tanh),
    "erf": ("error_function", _erf),
    "rsqrt": ("reciprocal_root", lambda x: 1 / x.apply("sqrt")),
    "abs": ("absolute", _Value.magnitude),
    "copysign": ("with_sign", lambda a, b: a.magnitude().times_sign_of(b)),
    # One instruction deals with a NaN in `a`. The test of `b` vanishes where that is a constant.
    "min": ("minimum", lambda a, b: a.at_most(b).where(b.differs(b), b)),
    "max": ("maximum", lambda a, b: a.at_least(b).where(b.differs(b), b)),
}
_ON_FLOAT32: dict[str, tuple[str, Callable[..., _Value]]] = {
    "sin": ("sine", functools.partial(_circular, "sin")),
    "cos": ("cosine", functools.partial(_circular, "cos")),
    "pow": ("power", _power),
}


def helper(name: str, dtype: DType, has_float64: bool) -> Helper | None:
    table = _ON_FLOATS | _ON_FLOAT32 if dtype.bits == 32 else _ON_FLOATS
    if name not in table or (name == "pow" and not has_float64):
        return None
    label, define = table[name]
    return label, lambda *params: define(*map(_Value, params)).expr
