"""NumPy arithmetic that carries its own error bound.

A value is the range of results that a right kernel may give. The ends have the value's own type and
rounding never changes an order, so whatever is exact on a device stays exact here.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.dtype import BFLOAT16, FLOAT32, DType
from kernelgen._core.ir.operations import COMPARISONS, LIBRARY_FUNCTIONS, MEANINGS

Array = np.ndarray[Any, Any]

_EXACT_FUNCTIONS = ("floor", "ceil", "trunc", "rint", "copysign", "ldexp", "nextafter", "fmod")
# How many units in the last place OpenCL allows a function to be off by, and NumPy's own error.
_ULPS = {name: 10 for name in LIBRARY_FUNCTIONS if name not in _EXACT_FUNCTIONS}
_ULPS |= {"div": 3, "sqrt": 3, "pow": 20, "erf": 20}
# On integers that are not known exactly, any other operation might wrap.
_ORDERLY = (*COMPARISONS, "min", "max", "and", "or", "not")


class Bounds(NamedTuple):
    """NaN at both ends stands for NaN. A type's whole range stands for any value, NaN included."""

    low: Array
    high: Array

    @staticmethod
    def exactly(values: Array) -> Bounds:
        return Bounds(values, values)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    @property
    def is_open(self) -> Array:
        """Where more than one value is possible."""
        return np.asarray(self.low < self.high)

    @property
    def is_unbounded(self) -> Array:
        return np.asarray((self.low == -np.inf) & (self.high == np.inf))

    def map(self, change: Callable[[Array], Array]) -> Bounds:
        return Bounds.exactly(change(self.low)) if self.is_exact else Bounds(change(self.low), change(self.high))

    def admits(self, values: Array) -> Array:
        both_nan = (values != values) & (self.low != self.low)
        return np.asarray((self.low <= values) & (values <= self.high) | both_nan | self.is_unbounded)


def carrier(dtype: DType) -> np.dtype[Any]:
    """The NumPy type that holds a value while it is worked on."""
    return (FLOAT32 if dtype.is_small_float else dtype.part).numpy()


def rounded(values: Array, dtype: DType) -> Array:
    if dtype.scalar == BFLOAT16:  # NumPy would go through float32, and so round twice
        wide = values.astype(np.float64)
        quantum = np.maximum(np.frexp(wide)[1], -125) - 8
        return np.asarray(np.ldexp(np.rint(np.ldexp(wide, -quantum)), quantum), np.float32)
    return values.astype(dtype.numpy(), copy=False).astype(carrier(dtype), copy=False)


def joined(parts: Sequence[Bounds], join: Callable[[list[Array]], Array]) -> Bounds:
    low = join([part.low for part in parts])
    return Bounds(low, low if all(part.is_exact for part in parts) else join([part.high for part in parts]))


def unknown_where(mask: Array, bounds: Bounds, dtype: DType) -> Bounds:
    if not mask.any():
        return bounds
    least, greatest = (np.array(end, carrier(dtype)) for end in dtype.limits)
    return Bounds(np.where(mask, least, bounds.low), np.where(mask, greatest, bounds.high))


def hull(candidates: Sequence[Array], dtype: DType) -> Bounds:
    low, high = functools.reduce(np.minimum, candidates), functools.reduce(np.maximum, candidates)
    if not dtype.is_inexact:
        return Bounds.exactly(low) if (low == high).all() else Bounds(low, high)
    may_be_number = ~np.isnan(functools.reduce(np.fmin, candidates))
    return unknown_where(np.isnan(low) & may_be_number, Bounds(low, high), dtype)


def select(condition: Bounds, then: Bounds, otherwise: Bounds, dtype: DType) -> Bounds:
    if condition.is_exact:
        return joined([then, otherwise], lambda sides: np.where(condition.low, *sides))
    return hull([np.where(test, *sides) for test in condition for sides in zip(then, otherwise, strict=True)], dtype)


def cast(value: Bounds, source: DType, dtype: DType) -> Bounds:
    result = _at_corners(lambda a: rounded(a, dtype), [value], dtype)
    if dtype.is_float or dtype.is_bool:
        return result
    if not source.is_float:
        return result if value.is_exact else unknown_where(value.is_open, result, dtype)
    least, greatest = dtype.limits  # a float that does not fit an integer has no defined value
    return unknown_where(~((np.trunc(value.low) >= least) & (value.high < float(greatest + 1))), result, dtype)


def reinterpret(value: Bounds, source: DType, dtype: DType) -> Bounds:
    bits = value.low.astype(source.numpy()).view(dtype.numpy()).astype(carrier(dtype))
    return unknown_where(value.low != value.high, Bounds.exactly(bits), dtype)  # NaN has many patterns


def apply(name: str, operands: Sequence[Bounds], source: DType, dtype: DType, slack: int = 0) -> Bounds:
    """An operation on operands of type `source`. `slack` is how many ulps any arithmetic may be off by."""
    function = MEANINGS[name]
    if name == "nextafter":
        function = functools.partial(_next_after, source)
    if name in ("eq", "ne") and operands[0] is operands[1]:  # a test for NaN
        function, operands = lambda a: MEANINGS[name](a, a), operands[:1]
    result = _at_corners(function, operands, dtype)
    if not all(operand.is_exact for operand in operands):
        result = _between_corners(name, operands, result, source, dtype)
    if not dtype.is_float:
        return result
    if ulps := _ULPS.get(name):
        result = _widened(result, ulps, carrier(dtype))
    elif name == "mul" and not dtype.is_small_float and (inexact := _may_be_rounded(*operands)).any():
        result = _widened(result, inexact, carrier(dtype))  # a product that is fused with a sum is not rounded
    if slack and name in ("add", "sub", "mul", "div"):
        result = _widened(result, slack << (np.finfo(carrier(dtype)).nmant + 1 - _precision(dtype)), carrier(dtype))
    return result.map(lambda end: rounded(end, dtype))


def total(terms: Bounds, dtype: DType) -> Bounds:
    """The sum of floats along axis 1, in any order."""
    wide = terms.map(lambda end: end.astype(np.float64))
    sizes = np.nan_to_num(np.maximum(np.abs(wide.low), np.abs(wide.high)), posinf=0)
    magnitude, unit = sizes.sum(axis=1, keepdims=True), 2.0 ** -_precision(dtype)
    # On a grid this coarse no partial sum is rounded, however many terms there are.
    grid = np.ldexp(unit, np.frexp(magnitude)[1])
    is_exact = ((wide.low == wide.high) & ~(np.fmod(sizes, grid) > 0)).all(axis=1, keepdims=True)
    # Each addition rounds once on the device, and once here.
    margin = np.where(is_exact, 0, np.count_nonzero(sizes, axis=1, keepdims=True) * (unit + 2.0**-53) * magnitude)
    low, high = wide.map(lambda end: end.sum(axis=1, keepdims=True))
    result = hull([rounded(low - margin, dtype), rounded(high + margin, dtype)], dtype)
    return unknown_where(np.isinf(rounded(magnitude + margin, dtype)), result, dtype)


def _precision(dtype: DType) -> int:
    return 8 if dtype.scalar == BFLOAT16 else int(np.finfo(dtype.numpy()).nmant) + 1


def _next_after(dtype: DType, a: Array, b: Array) -> Any:
    return np.nextafter(a.astype(dtype.numpy()), b.astype(dtype.numpy())).astype(carrier(dtype))


def _at_corners(function: Callable[..., Any], operands: Sequence[Bounds], dtype: DType) -> Bounds:
    """Most functions are monotone on either side of zero, so their extremes lie there or at an end."""
    if all(operand.is_exact for operand in operands):
        return Bounds.exactly(function(*(operand.low for operand in operands)))
    points = [
        [low] if low is high else [low, high, np.minimum(np.maximum(low, np.zeros_like(low)), high)]
        for low, high in operands
    ]
    result = hull([function(*corner) for corner in itertools.product(*points)], dtype)
    return unknown_where(functools.reduce(np.logical_or, [each.is_unbounded for each in operands]), result, dtype)


def _between_corners(name: str, operands: Sequence[Bounds], result: Bounds, source: DType, dtype: DType) -> Bounds:
    """Adds what the other functions do between the ends of their operands."""
    a, b = operands[0], operands[-1]
    is_open = a.is_open | b.is_open
    if name in ("eq", "ne") and len(operands) == 2:
        return unknown_where(is_open & (a.low <= b.high) & (b.low <= a.high), result, dtype)
    if not source.is_float:
        return result if name in _ORDERLY else unknown_where(is_open, result, dtype)
    if name in ("sin", "cos"):
        width = np.where(is_open, a.high - a.low, 0)
        return Bounds(result.low - width, result.high + width)
    if name == "tan":
        return unknown_where((a.high - a.low > 1) | (np.tan(a.low) > np.tan(a.high)), result, dtype)
    if name in ("div", "floordiv"):
        return unknown_where(b.is_open & (b.low <= 0) & (b.high >= 0), result, dtype)
    if name in ("floormod", "fmod"):
        return unknown_where(apply("floordiv", operands, source, dtype).is_open, result, dtype)
    return result


def _may_be_rounded(a: Bounds, b: Bounds) -> Array:
    if a.low.dtype == np.float32:
        is_exact = a.low.astype(np.float64) * b.low == a.low * b.low
    else:
        is_exact = (a.low.astype(np.float32) == a.low) & (b.low.astype(np.float32) == b.low)
    return np.asarray(a.is_open | b.is_open | ~is_exact)


def _widened(bounds: Bounds, ulps: int | Array, held_as: np.dtype[Any]) -> Bounds:
    """Errors are relative, so an end keeps its sign, and zero and the infinities stay."""

    def lowered(end: Array) -> Array:
        moved = (end - np.spacing(np.abs(end)) * ulps).astype(held_as)
        return np.where(np.isfinite(end) & (end != 0), np.where(end > 0, np.maximum(moved, 0), moved), end)

    return Bounds(lowered(bounds.low), -lowered(-bounds.high))
