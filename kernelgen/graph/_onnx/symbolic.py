"""Arithmetic on sizes that are known only at the call: exact, unless the model's own floats would round."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from kernelgen import ops, te
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, int_value
from kernelgen._language.tensor.expression import PrimExpr, constant_of, value_of
from kernelgen.ops._sizes import Size, exact_quotient, index

# With a finer factor, such as 0.7, the model's own rounding to float32 could move a result across a whole number.
_FINEST_FACTOR = 1024
_TO_WHOLE = ("floor", "ceil", "trunc")


class Inexact(Exception):
    """The result is not a fraction of sizes, so it is left to a kernel."""


@dataclass(frozen=True)
class Ratio:
    """An expression of sizes over a positive integer. Exporters scale and divide sizes as floats. True is 1."""

    above: Expr
    below: int = 1

    @staticmethod
    def of(item: Any) -> Ratio:
        if isinstance(item, Ratio):
            return item
        if isinstance(item, Rounded):
            raise Inexact
        try:
            fraction = Fraction(item)
        except (ValueError, OverflowError):
            raise Inexact from None
        if fraction.denominator > _FINEST_FACTOR:
            raise Inexact
        return Ratio(make.index(fraction.numerator), fraction.denominator)

    @property
    def size(self) -> Size:
        """The numerator, as operators take it."""
        return value_of(self.above)

    def times(self, factor: int) -> Expr:
        return make.op("mul", self.above, factor)


@dataclass(frozen=True, eq=False)
class Rounded:
    """A float of sizes, which each run rounds as the model would. A plain quotient is also known `exactly`."""

    size: PrimExpr
    exactly: Ratio | None = None


Symbolic = Ratio | Rounded


def item_of(size: Size) -> int | Ratio:
    return size if isinstance(size, int) else Ratio(index(size))


def _truth(condition: Expr) -> Ratio:
    return Ratio(make.select(condition, make.index(1), make.index(0)))


def _aligned(name: str) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: Ratio(make.op(name, a.times(b.below), b.times(a.below)), a.below * b.below)


def _comparison(name: str) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: _truth(make.op(name, a.times(b.below), b.times(a.below)))


def _negative(a: Ratio) -> Ratio:
    return Ratio(a.times(-1), a.below)


def _cancelled(a: Ratio, b: Ratio) -> tuple[Ratio, Ratio]:
    """The same quotient, without a symbolic divisor if that is a factor. A model that divides by zero means nothing."""
    if int_value(b.above) is None and (whole := exact_quotient(a.size, b.size)) is not None:
        return Ratio(index(whole), a.below), Ratio(make.index(1), b.below)
    return a, b


def _divide(a: Ratio, b: Ratio) -> Ratio:
    a, b = _cancelled(a, b)
    if not (divisor := int_value(b.above)):
        raise Inexact
    return Ratio(a.times(b.below if divisor > 0 else -b.below), a.below * abs(divisor))


def _floor(a: Ratio) -> Ratio:
    return Ratio(make.op("floordiv", a.above, a.below))


def _where(condition: Ratio, a: Ratio, b: Ratio) -> Ratio:
    return Ratio(make.select(make.op("ne", condition.above, 0), a.times(b.below), b.times(a.below)), a.below * b.below)


def _truncated(above: Expr, below: Expr) -> Expr:
    def of_positive_divisor(a: Expr, b: Expr) -> Expr:
        return make.select(make.op("ge", a, 0), make.op("floordiv", a, b), make.ceildiv(a, b))

    flipped = of_positive_divisor(make.op("mul", above, -1), make.op("mul", below, -1))
    return make.select(make.op("ge", below, 0), of_positive_divisor(above, below), flipped)


def _trunc_divide(a: Ratio, b: Ratio) -> Ratio:
    a, b = _cancelled(a, b)
    return Ratio(_truncated(a.times(b.below), b.times(a.below)))


def _multiply(a: Ratio, b: Ratio) -> Ratio:
    return Ratio(make.op("mul", a.above, b.above), a.below * b.below)


# By the name of the operator.
ARITHMETIC: dict[str, Callable[..., Ratio]] = {
    "add": _aligned("add"),
    "subtract": _aligned("sub"),
    "minimum": _aligned("min"),
    "maximum": _aligned("max"),
    "remainder": _aligned("floormod"),
    "fmod": lambda a, b: _aligned("sub")(a, _multiply(_trunc_divide(a, b), b)),
    "multiply": _multiply,
    "divide": _divide,
    "trunc_divide": _trunc_divide,
    "negative": _negative,
    "abs": lambda a: _aligned("max")(a, _negative(a)),
    "floor": _floor,
    "ceil": lambda a: _negative(_floor(_negative(a))),
    "trunc": lambda a: a if a.below == 1 else _trunc_divide(a, Ratio.of(1)),
    "equal": _comparison("eq"),
    "not_equal": _comparison("ne"),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "greater": _comparison("gt"),
    "greater_equal": _comparison("ge"),
    "logical_not": lambda a: _comparison("eq")(a, Ratio.of(0)),
    "logical_and": _aligned("min"),
    "logical_or": _aligned("max"),
    "logical_xor": _comparison("ne"),
    "where": _where,
}


def _as_float(item: Any, dtype: str) -> PrimExpr:
    if isinstance(item, Ratio):
        above = PrimExpr(make.cast(item.above, parse_dtype(dtype)))
        return above if item.below == 1 else above / te.const(item.below, dtype)
    if not isinstance(item, Rounded) and not abs(item) < 2**31:
        raise Inexact
    return item.size.astype(dtype) if isinstance(item, Rounded) else te.const(item, dtype)


def _of_floats(name: str, items: Sequence[Any], dtype: str) -> Symbolic:
    exact = None
    with contextlib.suppress(Inexact):
        # Rounding moves no quotient of integers across a whole number.
        given = [getattr(item, "exactly", None) or item for item in items] if name in _TO_WHOLE else items
        exact = ARITHMETIC[name](*map(Ratio.of, given))
        if exact.below.bit_count() == 1:
            return exact
        if (whole := exact_quotient(exact.size, exact.below)) is not None:
            return Ratio(index(whole))
    value = getattr(ops, name)(*(_as_float(item, dtype) for item in items))
    return Ratio(index(value.astype("int64"))) if name in _TO_WHOLE or value.dtype == "bool" else Rounded(value, exact)


def calculate(name: str, items: Sequence[Any], extents: Iterable[Expr], dtype: str) -> Any:
    """One element of a result, as a number if it is one, given that none of `extents` is negative."""
    is_float = parse_dtype(dtype).is_float
    result = _of_floats(name, items, dtype) if is_float else ARITHMETIC[name](*map(Ratio.of, items))
    if isinstance(result, Rounded):
        return result if (constant := constant_of(result.size)) is None else constant
    above = simplify(result.above, Facts().assume(make.all_of(make.op("ge", extent, 0) for extent in extents)))
    if (number := int_value(above)) is None:
        return Ratio(above, result.below)
    return number if result.below == 1 else number / result.below
