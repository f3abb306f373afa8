"""Slopes and interpolation of sampled functions."""

from __future__ import annotations

from typing import Any

from kernelgen import te
from kernelgen._core.dtype import FLOAT64
from kernelgen._language.tensor.tensor import Tensor
from kernelgen._language.tensor.whole import UsuallyTensor
from kernelgen.ops import _joining, _math, _sorting
from kernelgen.ops import _types as types
from kernelgen.ops._call import Axes, OpCall
from kernelgen.ops._elementwise import asarray, converted, is_scalar
from kernelgen.ops._promotion import kind_of
from kernelgen.ops._sizes import replaced, shape_of


def _slope(call: OpCall, f: Tensor, axis: int, spacing: Any, order: int) -> Tensor:
    n, places = shape_of(f)[axis], None if is_scalar(spacing) else call.tensor(spacing)
    call.require(n, "gt", order, f"Axis {axis} has {{0}} elements, and needs at least {order + 1}.")
    if places is not None and places.ndim:
        if places.ndim > 1:
            call.refuse("A spacing must be a number, or a vector of coordinates.")
        call.agree(shape_of(places)[0], n, "The numbers of coordinates and of values")
    kind = kind_of(spacing if places is None else places)
    dtype = f.dtype if isinstance(kind, type) else types.common(types.type_of(f), types.quotient(kind))

    def gap(k: Any) -> Any:
        if places is None or not places.ndim:
            return types.cast(spacing if places is None else places(), types.parsed(dtype).part)
        return (places(k + 1).astype(dtype) - places(k).astype(dtype)).real

    def element(*i: Any) -> Any:
        def value(k: Any) -> Any:
            return f(*replaced(i, axis, k)).astype(dtype)

        def secant(k: Any) -> Any:
            return (value(k + 1) - value(k)) / gap(k)

        def bend(k: Any) -> Any:
            """Half the curvature of the parabola through the points from `k` on."""
            return (secant(k + 1) - secant(k)) / (gap(k) + gap(k + 1))

        k, first, last = i[axis], secant(0), secant(n - 2)
        if order == 2:
            first, last = first - bend(0) * gap(0), last + bend(n - 3) * gap(n - 2)
        is_even = places is None or not places.ndim
        inside = (value(k + 1) - value(k - 1)) / (2 * gap(k)) if is_even else secant(k - 1) + bend(k - 1) * gap(k - 1)
        return te.if_then_else(k < 1, first, te.if_then_else(k < n - 1, inside, last)).astype(f.dtype)

    return call.compute(shape_of(f), element)


def gradient(f: object, *spacings: Any, axis: Axes = None, edge_order: int = 1) -> UsuallyTensor:
    """Central differences along each axis, and one-sided ones at its ends. For derivatives, see `te.gradient`.

    A spacing is a number, or the coordinates along its axis.
    """
    call = OpCall("gradient")
    values = call.tensor(f)
    values, axes = converted(values, types.quotient(types.type_of(values))), call.axes(axis, values.ndim)
    if len(spacings) not in (0, 1, len(axes)) or edge_order not in (1, 2):
        call.refuse("Give one spacing, or one for each axis, and an edge_order of 1 or 2.")
    steps = zip(axes, (spacings or (1.0,)) * len(axes), strict=False)
    slopes = tuple(_slope(call, values, d, spacing, edge_order) for d, spacing in steps)
    return slopes[0] if len(slopes) == 1 else slopes


def interp(x: object, xp: object, fp: object, left: Any = None, right: Any = None, period: Any = None) -> Tensor:
    """At each `x`, the straight line between the nearest two points `(xp, fp)`, as float64. `xp` must ascend."""
    call = OpCall("interp")
    given: list[Any] = [call.tensor(each) for each in (x, xp, fp)]
    at, places, values = (converted(each, types.common(types.type_of(each), FLOAT64)) for each in given)
    if (places.ndim, values.ndim) != (1, 1):
        call.refuse("xp and fp must be vectors.")
    call.require(
        call.agree(shape_of(places)[0], shape_of(values)[0], "The lengths of xp and fp"), "gt", 0, "xp is empty."
    )
    if period is not None:
        at, places, left, right = at % abs(period), places % abs(period), None, None
        places, values = (each[_sorting.argsort(places)] for each in (places, values))
        places = _joining.concatenate([places[-1:] - abs(period), places, _math.add(places[:1], abs(period))])
        values = _joining.concatenate([values[-1:], values, values[:1]])
    (n,), after = shape_of(places), _sorting.searchsorted(places, at, "right")
    below, above = (asarray(values[k] if end is None else end, values.dtype) for k, end in ((0, left), (-1, right)))

    def element(*i: Any) -> Any:
        a, b = (te.max(te.min(after(*i) - k, n - 1), 0) for k in (1, 0))
        line = (values(b) - values(a)) / (places(b) - places(a)) * (at(*i) - places(a)) + values(a)
        inside = te.if_then_else(
            at(*i) == places(a), values(a), te.if_then_else(values(a) == values(b), values(a) + at(*i) * 0, line)
        )
        return te.if_then_else(at(*i) < places(0), below(), te.if_then_else(at(*i) > places(n - 1), above(), inside))

    return call.compute(shape_of(at), element)
