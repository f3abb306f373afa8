"""Division and the math functions of complex numbers, as formulas of their parts.

None has a branch that a vector could not take. Cuts are where NumPy has them, and the sign of a zero picks the side.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr

# Up to here, as in NumPy, a whole power is a chain of products.
_MOST_FACTORS = 100


def _operator(name: str, is_reflected: bool = False) -> Callable[[_Real, Any], _Real]:
    def apply(self: _Real, other: Any) -> _Real:
        operands = [self.expr, self.like(other)]
        return _Real(make.op(name, *(operands[::-1] if is_reflected else operands)))

    return apply


class _Real:
    """A real expression with Python's operators. `x.name(y)` is the IR's operation of that name."""

    __add__, __sub__, __mul__, __truediv__, __lt__, __gt__ = map(_operator, ("add", "sub", "mul", "div", "lt", "gt"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(name, True) for name in ("add", "sub", "mul", "div"))
    __and__, __or__ = map(_operator, ("and", "or"))

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def like(self, other: _Real | float) -> Expr:
        return other.expr if isinstance(other, _Real) else make.constant(other, self.expr.dtype)

    def where(self, condition: _Real, other: _Real | float) -> _Real:
        """Replaced by the other where the condition holds."""
        return _Real(make.select(condition.expr, self.like(other), self.expr))

    def __neg__(self) -> _Real:
        return self.neg()

    def __getattr__(self, name: str) -> Callable[..., _Real]:
        return lambda *others: _Real(make.op(name, self.expr, *map(self.like, others)))


_Pair = tuple[_Real, _Real]


def _parts(z: Expr) -> _Pair:
    real, imag = make.parts(z)
    return _Real(real), _Real(imag)


def _joined(z: _Pair) -> Expr:
    return make.pair(z[0].expr, z[1].expr)


def _size(a: _Real, b: _Real) -> _Real:
    """Parts whose squares would overflow or vanish are scaled by a power of two first."""
    limit, step = (2.0**60, 2.0**90) if a.expr.dtype.bits == 32 else (2.0**500, 2.0**600)
    rough, one = a.abs() + b.abs(), _Real(a.like(1))
    down, up = (one.where(rough > limit, 1 / by).where(rough < 1 / limit, by) for by in (step, 1 / step))
    x, y = a * down, b * down
    return ((x * x + y * y).sqrt() * up).where(a.abs().eq(math.inf) | b.abs().eq(math.inf), math.inf)


def _quotient(a: _Real, b: _Real, c: _Real, d: _Real) -> _Pair:
    """Smith's method, which divides by the larger part of the divisor, and squares nothing."""
    swaps = c.abs() < d.abs()
    large, small, p, q = c.where(swaps, d), d.where(swaps, c), a.where(swaps, b), b.where(swaps, a)
    ratio = small / large.where(large.eq(0), 1)
    scale, crossed = 1 / (large + small * ratio), p * ratio
    return (p + q * ratio) * scale, (q - crossed).where(swaps, crossed - q) * scale


def _times(size: _Real, sine: _Real) -> _Real:
    """On the real axis the result is real, even where it overflows."""
    return (size * sine).where(sine.eq(0), sine * _Real(size.like(1)).copysign(size))


def _exp(a: _Real, b: _Real) -> _Pair:
    size = a.exp()
    return size * b.cos(), (size * b.sin()).where(b.eq(0), b)


def _log(a: _Real, b: _Real) -> _Pair:
    size, large, small = _size(a, b), a.abs().max(b.abs()), a.abs().min(b.abs())
    near_one = 0.5 * ((large - 1) * (large + 1) + small * small).log1p()
    return size.log().where((size > 0.71) & (size < 1.73), near_one), b.atan2(a)


def _log1p(a: _Real, b: _Real) -> _Pair:
    real, imag = _log(a + 1, b)
    return real.where(a.abs() + b.abs() < 0.5, 0.5 * (a * (a + 2) + b * b).log1p()), imag


def _sqrt(a: _Real, b: _Real) -> _Pair:
    large = (0.5 * a.abs() + 0.5 * _size(a, b)).sqrt().where(b.abs().eq(math.inf), math.inf)
    small = (b.abs() / (2 * large.where(large.eq(0), 1))).where(b.abs().eq(math.inf), math.inf)
    return large.where(a < 0, small), small.where(a < 0, large).copysign(b)


def _hyperbolic(x: _Real) -> _Pair:
    """sinh and cosh, from functions that a CPU has for vectors."""
    root = (0.5 * x.abs()).exp()
    half = 0.5 * root * root
    cosh = half + 0.25 / half
    return x.tanh() * cosh, cosh


def _sinh(a: _Real, b: _Real) -> _Pair:
    sinh, cosh = _hyperbolic(a)
    return sinh * b.cos(), _times(cosh, b.sin())


def _cosh(a: _Real, b: _Real) -> _Pair:
    sinh, cosh = _hyperbolic(a)
    return cosh * b.cos(), _times(sinh, b.sin())


def _tanh(a: _Real, b: _Real) -> _Pair:
    tanh, sine, cosine, cosh = a.tanh(), b.sin(), b.cos(), _hyperbolic(a)[1]
    below = cosine * cosine + (tanh * sine) * (tanh * sine)
    return tanh / below, sine * cosine / (below * cosh * cosh)


# The inverse functions are Kahan's, from "Branch cuts for complex elementary functions".
def _asin(a: _Real, b: _Real) -> _Pair:
    (p, q), (r, s) = _sqrt(1 - a, -b), _sqrt(1 + a, b)
    return a.atan2(p * r - q * s), (p * s - q * r).asinh()


def _acos(a: _Real, b: _Real) -> _Pair:
    (p, q), (r, s) = _sqrt(1 - a, -b), _sqrt(1 + a, b)
    return 2 * p.atan2(r), (r * q - s * p).asinh()


def _acosh(a: _Real, b: _Real) -> _Pair:
    (p, q), (r, s) = _sqrt(a - 1, b), _sqrt(a + 1, b)
    return (p * r + q * s).asinh(), 2 * q.atan2(r)


def _atanh(a: _Real, b: _Real) -> _Pair:
    x = a.abs()
    real = 0.25 * (4 * x / ((1 - x) * (1 - x) + b * b)).log1p()
    return real.copysign(a), 0.5 * (2 * b).atan2((1 - x) * (1 + x) - b * b)


def _turned(function: Callable[[_Real, _Real], _Pair]) -> Callable[[_Real, _Real], _Pair]:
    """-i f(iz)."""

    def turned(a: _Real, b: _Real) -> _Pair:
        real, imag = function(-b, a)
        return imag, -real

    return turned


def _scaled(z: _Pair, factor: float) -> _Pair:
    return z[0] * factor, z[1] * factor


_FORMULAS: dict[str, Callable[..., _Pair]] = {
    "div": _quotient,
    "sqrt": _sqrt,
    "rsqrt": lambda a, b: _quotient(_Real(a.like(1)), _Real(a.like(0)), *_sqrt(a, b)),
    "exp": _exp,
    "exp2": lambda a, b: _exp(*_scaled((a, b), math.log(2))),
    "exp10": lambda a, b: _exp(*_scaled((a, b), math.log(10))),
    "log": _log,
    "log2": lambda a, b: _scaled(_log(a, b), 1 / math.log(2)),
    "log10": lambda a, b: _scaled(_log(a, b), 1 / math.log(10)),
    "log1p": _log1p,
    "rint": lambda a, b: (a.rint(), b.rint()),
    **{"sinh": _sinh, "cosh": _cosh, "tanh": _tanh, "asin": _asin, "acos": _acos, "acosh": _acosh, "atanh": _atanh},
    **{"sin": _turned(_sinh), "tan": _turned(_tanh), "asinh": _turned(_asin), "atan": _turned(_atanh)},
    "cos": lambda a, b: _cosh(-b, a),
}


def _power(z: Expr, exponent: Expr) -> Expr:
    (a, b), (c, d), one = _parts(z), _parts(exponent), make.constant(1, z.dtype)
    known = c.expr.value if isinstance(c.expr, Const) and isinstance(d.expr, Const) and not d.expr.value else math.nan
    if known == 0.5:
        return apply("sqrt", z)
    if abs(known) < _MOST_FACTORS and known == (count := int(known)):
        squares = [z]
        while len(squares) < count.bit_length():
            squares.append(make.op("mul", squares[-1], squares[-1]))
        factors = [square for bit, square in enumerate(squares) if abs(count) >> bit & 1]
        product = functools.reduce(functools.partial(make.op, "mul"), factors or [one])
        return product if count >= 0 else apply("div", one, product)
    real, imag = _exp(*_parts(make.op("mul", exponent, apply("log", z))))
    is_zero, is_flat, of_zero = a.eq(0) & b.eq(0), c.eq(0) & d.eq(0), _Real(a.like(math.nan)).where(c > 0, 0)
    return _joined((real.where(is_zero, of_zero).where(is_flat, 1), imag.where(is_zero, of_zero).where(is_flat, 0)))


def apply(name: str, *operands: Expr) -> Expr:
    """As `make.op`, which has only the sums, products and equality of complex numbers."""
    if not operands[0].dtype.is_complex:
        return make.op(name, *operands)
    parts = [part for z in operands for part in _parts(z)]
    if name == "abs":
        return _size(*parts).expr
    if name == "pow":
        return _power(*operands)
    return _joined(_FORMULAS[name](*parts)) if name in _FORMULAS else make.op(name, *operands)
