"""Resampling, one axis at a time. Coordinates are exact fractions, so no rounding moves a sample to another pixel."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from kernelgen import te
from kernelgen._core.dtype import DType
from kernelgen._language.tensor.tensor import Tensor
from kernelgen._language.tensor.wording import counted
from kernelgen.ops import _types as types
from kernelgen.ops._call import Axes, OpCall, listed
from kernelgen.ops._sizes import Size, ceildiv, greatest, is_known, least, replaced, same, shape_of, tidy

_METHODS = {"nearest": 0, "linear": 1, "bilinear": 1, "trilinear": 1, "cubic": 2, "bicubic": 2}
_COORDINATES = ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel", "half_pixel_symmetric")
# Of the fraction n / d.
_ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "floor": lambda n, d: n // d,
    "ceil": ceildiv,
    "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
    "round_prefer_floor": lambda n, d: ceildiv(2 * n - d, 2 * d),
}
# Sums of no more terms are written out, so that they can be inlined.
_FEW_TAPS = 4


class _Resampling(NamedTuple):
    """An axis of `old` samples that becomes `new`, at a scale of `up / down`."""

    position: int
    old: Size
    new: Size
    up: Size
    down: Size

    def coordinate(self, mode: str, i: Any) -> tuple[Any, Any]:
        """The place of an output in the input, as a numerator and a denominator."""
        old, new, up, down = self[1:]
        is_small = is_known(*self) and (old + new + 8) * (up + down) * 8 + old * new < 2**31
        i = i if is_small else i.astype("int64")
        if mode == "asymmetric":
            return i * down, up
        if mode == "align_corners":
            return i * (old - 1), greatest(new - 1, 1)
        if mode == "half_pixel_symmetric":
            return (2 * i + 1 - new) * down + (old - 1) * up, 2 * up
        centered = (2 * i + 1) * down - up
        return (te.if_then_else(new > 1, centered, 0) if mode == "pytorch_half_pixel" else centered), 2 * up

    def read(self, x: Tensor, i: Any, source: Any) -> Any:
        return x(*replaced(i, self.position, greatest(least(source, self.old - 1), 0)))


class _Filter(NamedTuple):
    radius: int
    cubic_coefficient: float
    antialias: bool
    exclude_outside: bool

    def weight(self, distance: Any) -> Any:
        if self.radius == 1:
            return te.max(1 - distance, 0)
        a = self.cubic_coefficient
        near, far = (
            ((a + 2) * distance - (a + 3)) * distance * distance + 1,
            (((distance - 5) * distance + 8) * distance - 4) * a,
        )
        return te.if_then_else(distance <= 1, near, te.if_then_else(distance < 2, far, 0))


def _sum_over(taps: Size, term: Callable[[Any], Any]) -> Any:
    if is_known(taps) and taps <= _FEW_TAPS:
        return sum(map(term, range(1, taps)), term(0))
    tap = te.reduce_axis((0, taps), "tap")
    return te.sum(term(tap), axis=tap)


def _interpolated(call: OpCall, x: Tensor, axis: _Resampling, mode: str, kernel: _Filter, dtype: DType) -> Tensor:
    # Against aliasing, the filter is as wide as an output sample is.
    width = greatest(axis.down, axis.up) if kernel.antialias else axis.up
    reach = tidy(ceildiv(kernel.radius * width, axis.up)) if kernel.antialias else kernel.radius

    def source(i: Any, tap: Any) -> Any:
        numerator, denominator = axis.coordinate(mode, i)
        return numerator // denominator + 1 - reach + tap

    def weight(i: Any, tap: Any) -> Any:
        numerator, denominator = axis.coordinate(mode, i)
        fraction = (numerator % denominator).astype(dtype) / types.cast(denominator, dtype)
        distance = te.abs(types.cast(tap + 1 - reach, dtype) - fraction)
        if kernel.antialias:
            distance = distance * (types.cast(axis.up, dtype) / types.cast(width, dtype))
        is_inside = te.all(source(i, tap) >= 0, source(i, tap) < axis.old) if kernel.exclude_outside else True
        return te.if_then_else(is_inside, kernel.weight(distance), 0)

    weights = raw = call.compute([axis.new, 2 * reach], weight, "resize_weights")
    if kernel.antialias or kernel.exclude_outside:
        totals = call.compute([axis.new], lambda i: _sum_over(2 * reach, lambda tap: raw(i, tap)), "resize_totals")
        weights = call.compute([axis.new, 2 * reach], lambda i, tap: raw(i, tap) / totals(i), "resize_shares")

    def element(*i: Any) -> Any:
        own = i[axis.position]
        return _sum_over(2 * reach, lambda tap: axis.read(x, i, source(own, tap)).astype(dtype) * weights(own, tap))

    return call.compute(replaced(shape_of(x), axis.position, axis.new), element)


def _nearest(call: OpCall, x: Tensor, axis: _Resampling, mode: str, rounding: str) -> Tensor:
    return call.compute(
        replaced(shape_of(x), axis.position, axis.new),
        lambda *i: axis.read(x, i, _ROUNDINGS[rounding](*axis.coordinate(mode, i[axis.position]))),
    )


def _axes(call: OpCall, x: Tensor, size: Any, scales: Any, axes: Axes) -> list[_Resampling]:
    if size is None and scales is None:
        call.refuse("Give the new size, or scales=.")
    count = len(listed(scales if size is None else size))
    positions = call.axes(range(-count, 0) if axes is None else axes, x.ndim)
    found = []
    for k, position in enumerate(positions):
        old, (new, scale) = shape_of(x)[position], (_one_of(call, given, k, len(positions)) for given in (size, scales))
        if scale is None:
            new = call.size(new, "A size")
            common = math.gcd(new, old) or 1 if is_known(new, old) else 1
            up, down = (new // common, old // common) if common > 1 else (new, old)
        else:
            if not isinstance(scale, numbers.Real) or not 0 < float(scale) < math.inf:
                call.refuse(f"A scale must be a positive number that is known before the call, not {scale!r}.")
            up, down = Fraction(float(scale)).limit_denominator(1 << 16).as_integer_ratio()
            new = tidy(old * up // down) if new is None else call.size(new, "A size")
        call.require(least(old, new), "gt", 0, "An axis that is resized cannot be empty, before or after.")
        found.append(_Resampling(position, old, new, up, down))
    return found


def _one_of(call: OpCall, given: Any, position: int, count: int) -> Any:
    values = listed(given)
    if len(values) not in (1, count):
        call.refuse(f"{given!r} must be one number, or one for each of {counted(count, 'axis')}.")
    return values[position % len(values)]


def resize(
    x: object,
    size: Any = None,
    method: str = "linear",
    *,
    scales: Any = None,
    axes: Axes = None,
    coordinates: str | None = None,
    rounding: str | None = None,
    cubic_coefficient: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Tensor:
    """Resampled to `size`, or by `scales`, along `axes`: by default the last ones. Integers are rounded and clipped.

    `method` is "nearest", "linear" or "cubic". The defaults are those of PyTorch's `interpolate`, and the options
    are those of ONNX's Resize. `coordinates` is "half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel" or
    "half_pixel_symmetric". `rounding`, for "nearest", is "floor", "ceil", "round_prefer_floor" or "round_prefer_ceil".
    """
    call = OpCall("resize")
    tensor = call.tensor(x)
    radius, dtype = _METHODS[call.choice(method, _METHODS, "The method")], types.type_of(tensor)
    mode = call.choice(coordinates or ("half_pixel" if radius else "asymmetric"), _COORDINATES, "coordinates")
    rounding = call.choice(
        rounding or ("floor" if mode == "asymmetric" else "round_prefer_ceil"), _ROUNDINGS, "rounding"
    )
    kernel, inner = _Filter(radius, cubic_coefficient, antialias, exclude_outside), types.working(types.floating(dtype))
    result = tensor
    for axis in _axes(call, tensor, size, scales, axes):
        if not same(axis.old, axis.new) or not same(axis.up, axis.down):
            result = (
                _interpolated(call, result, axis, mode, kernel, inner)
                if radius
                else _nearest(call, result, axis, mode, rounding)
            )
    if result.dtype == tensor.dtype:
        return call.unchanged(result) if result is tensor else result
    return call.compute(shape_of(result), lambda *i: _rounded(result(*i), dtype))


def _rounded(value: Any, dtype: DType) -> Any:
    low, high = map(float, dtype.limits)
    high = math.nextafter(high, 0) if dtype.is_integer and dtype.bits == 64 else high
    return (value if dtype.is_float else te.min(te.max(te.round(value), low), high)).astype(dtype)
