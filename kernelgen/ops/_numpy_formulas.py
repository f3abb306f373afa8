"""NumPy's functions, and options of them, that are short formulas of the operators. They have no name in `kg.ops`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen._language.tensor.whole import Whole, held_type
from kernelgen.ops import _creation, _joining, _math, _reductions, _shapes
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall, listed
from kernelgen.ops._elementwise import asarray
from kernelgen.ops._sizes import shape_of, tidy

Formula = Callable[..., Any]

FUNCTIONS: dict[str, Formula] = {}
# By name, the keywords that the operator lacks, and what takes them.
WITH_OPTIONS: dict[str, tuple[set[str], Formula]] = {}


class UnsupportedError(Exception):
    """The caller adds the user's line."""


def _numpys(formula: Formula) -> Formula:
    FUNCTIONS[formula.__name__.lstrip("_")] = formula
    return formula


def _array(value: Any) -> Any:
    """NumPy's functions take a tensor, though their annotations do not say so."""
    return asarray(value)


def _real(value: Any) -> Any:
    """In the type of a mean."""
    return asarray(value, types.quotient(held_type(asarray(value))))


def _last(a: Any, axis: Any) -> Any:
    """With some axes made one, the last."""
    axes = OpCall("np").axes(axis, a.ndim)
    kept = [d for d in range(a.ndim) if d not in axes]
    return _shapes.transpose(a, [*kept, *axes]).reshape(
        *(a.shape[d] for d in kept), math.prod(a.shape[d] for d in axes)
    )


def _kept(result: Any, a: Any, axis: Any, keepdims: bool) -> Any:
    return _shapes.expand_dims(result, OpCall("np").axes(axis, a.ndim)) if keepdims else result


def _or(a: Any, where: Any, other: Any) -> Any:
    return a if where is True else np.where(_shapes.broadcast_to(where, a.shape), a, asarray(other, a.dtype))


def _total(reduce: Formula, combine: Formula, identity: int) -> Formula:
    def total(
        a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        result = reduce(_or(_array(a), where, identity), axis, dtype, keepdims=keepdims)
        return result if initial is None else combine(result, asarray(initial, result.dtype))

    return total


def _extreme(reduce: Formula, combine: Formula) -> Formula:
    def extreme(a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any, where: Any = True) -> Any:
        a = _array(a)
        start = asarray(initial, a.dtype)
        if a.size == 0:
            return _creation.full_like(_reductions.sum(a, axis, keepdims=keepdims), start, a.dtype)
        return combine(reduce(_or(a, where, start), axis, keepdims=keepdims), start)

    return extreme


def _test(reduce: Formula, identity: bool) -> Formula:
    return lambda a, axis=None, *, keepdims=False, where: reduce(
        _or(_array(a), where, identity), axis, keepdims=keepdims
    )


def _moment(power: float, skips_nan: bool = False) -> Formula:
    """The mean of some elements for a power of 0, and else that power of their variance."""

    def moment(
        a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False, where: Any = True
    ) -> Any:
        a = _array(a)
        result = types.chosen(dtype, types.quotient(held_type(a)))
        if not result.is_float:
            raise UnsupportedError("dtype= must be a float. Use .astype on the result.")
        where = _shapes.broadcast_to(np.logical_and(where, ~np.isnan(a)) if skips_nan else where, a.shape)
        a = asarray(a, inner := types.working(result))

        def mean(values: Any, lost: Any, keep: bool) -> Any:
            count = _array(_reductions.count_nonzero(where, axis, keepdims=keep)).astype(inner) - asarray(lost, inner)
            least = asarray(math.nan if skips_nan else 0, inner)
            return _or(values, where, 0).sum(axis, keepdims=keep) / np.where(count > 0, count, least)

        found = mean((a - mean(a, 0, True)) ** 2, ddof, keepdims) ** power if power else mean(a, 0, keepdims)
        return found.astype(result)

    return moment


def _without_nan(reduce: Formula, identity: float) -> Formula:
    def apply(a: Any, axis: Any = None, **options: Any) -> Any:
        return reduce(_or(a, ~np.isnan(a), identity) if held_type(a).is_float else a, axis, **options)

    return apply


def _extreme_number(reduce: Formula, identity: float) -> Formula:
    def extreme(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        found = _without_nan(reduce, identity)(a, axis, keepdims=keepdims)
        return (
            np.where(np.isnan(a).all(axis, keepdims=keepdims), math.nan, found)[()] if held_type(a).is_float else found
        )

    return extreme


def _reshape(a: Any, shape: Any = -1, *, order: str) -> Any:
    if order != "F":
        raise UnsupportedError("A tensor's elements have no order in memory. Give order='C' or order='F'.")
    return _shapes.reshape(_array(a).T, listed(shape)[::-1]).T


def _diff(a: Any, n: int = 1, axis: int = -1, *, prepend: Any = None, append: Any = None) -> Any:
    a = _array(a)
    edge = [1 if d == axis % a.ndim else size for d, size in enumerate(a.shape)]
    parts = [_array(part) for part in (prepend, a, append) if part is not None]
    joined = _joining.concatenate([x if x.ndim else _shapes.broadcast_to(x, edge) for x in parts], axis)
    return _joining.diff(joined if n else a, n, axis)


def _like(value: int) -> Formula:
    return lambda a, dtype=None, *, shape: _creation.full(a.shape if shape is None else shape, value, dtype or a.dtype)


_MASKS = {"where", "initial"}
WITH_OPTIONS |= {
    "sum": (_MASKS, _total(_reductions.sum, np.add, 0)),
    "prod": (_MASKS, _total(_reductions.prod, np.multiply, 1)),
    "max": (_MASKS, _extreme(_reductions.max, np.maximum)),
    "min": (_MASKS, _extreme(_reductions.min, np.minimum)),
    "any": (_MASKS, _test(_reductions.any, False)),
    "all": (_MASKS, _test(_reductions.all, True)),
    **{name: (_MASKS, _moment(power)) for name, power in (("mean", 0), ("var", 1), ("std", 0.5))},
    "reshape": ({"order"}, _reshape),
    "ravel": ({"order"}, _reshape),
    "diff": ({"prepend", "append"}, _diff),
    "zeros_like": ({"shape"}, _like(0)),
    "ones_like": ({"shape"}, _like(1)),
}
FUNCTIONS |= {
    **{f"nan{name}": _moment(power, skips_nan=True) for name, power in (("mean", 0), ("var", 1), ("std", 0.5))},
    "nansum": _without_nan(np.sum, 0),
    "nanprod": _without_nan(np.prod, 1),
    "nancumsum": _without_nan(np.cumsum, 0),
    "nanmax": _extreme_number(_reductions.max, -math.inf),
    "nanmin": _extreme_number(_reductions.min, math.inf),
    "ptp": lambda a, axis=None, *, keepdims=False: a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims),
    "allclose": lambda a, b, rtol=1e-5, atol=1e-8, equal_nan=False: _array(
        np.isclose(a, b, rtol, atol, equal_nan)
    ).all(),
    "isposinf": lambda x: np.isinf(x) & (x > 0),
    "isneginf": lambda x: np.isinf(x) & (x < 0),
    "real": lambda val: val,
    "conjugate": lambda x: x.astype("int8" if held_type(x).is_bool else x.dtype),
    "float_power": lambda x1, x2: asarray(x1, "float64") ** asarray(x2, "float64"),
    "flipud": lambda m: m[::-1],
    "fliplr": lambda m: m[:, ::-1],
    "atleast_1d": lambda a: _shapes.expand_dims(a, range(max(1 - _array(a).ndim, 0))),
    "atleast_2d": lambda a: _shapes.expand_dims(a, range(max(2 - _array(a).ndim, 0))),
    "append": lambda arr, values, axis=None: _joining.concatenate([arr, values], axis),
    "column_stack": lambda tup: _joining.concatenate(
        [x if x.ndim > 1 else x.reshape(-1, 1) for x in map(_array, tup)], 1
    ),
    "dstack": lambda tup: _joining.concatenate(map(_atleast_3d, tup), 2),
    "hsplit": lambda ary, indices_or_sections: _joining.split(ary, indices_or_sections, min(ary.ndim - 1, 1)),
    "vsplit": lambda ary, indices_or_sections: _joining.split(ary, indices_or_sections, 0),
    "vdot": lambda a, b: _array(a).ravel() @ _array(b).ravel(),
    "vecdot": lambda x1, x2, axis=-1: (_last(_array(x1), axis)[..., None, :] @ _last(_array(x2), axis)[..., None])[
        ..., 0, 0
    ],
    "isin": lambda element, test_elements: np.equal(_array(element)[..., None], _array(test_elements).ravel()).any(-1),
}


@_numpys
def _reciprocal(x: Any) -> Any:
    """For the integer 0, NumPy gives whatever this processor makes of an infinity."""
    found = _math.reciprocal(x)
    if not (isinstance(found, Whole) and held_type(found).is_integer):
        return found
    with np.errstate(all="ignore"):
        [of_zero] = np.reciprocal(np.zeros(1, held_type(found).numpy()))
    return np.where(np.equal(x, 0), of_zero, found)[()] if of_zero else found


@_numpys
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    """Ours crops where a width is negative."""
    call = OpCall("np.pad")
    for ends in _joining.pad_widths(call, pad_width, _array(array).ndim):
        for width in ends:
            call.require(width, "ge", 0, "A width is {0}, and NumPy takes none below 0. To crop, slice the array.")
    return _joining.pad(array, pad_width, mode, constant_values=constant_values)


@_numpys
def _atleast_3d(a: Any) -> Any:
    return _shapes.expand_dims(a, {0: (0, 1, 2), 1: (0, 2), 2: (2,)}.get(_array(a).ndim, ()))


@_numpys
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    flipped = _shapes.flip(m, [(), axes[1], axes, axes[0]][k % 4])
    return _shapes.swapaxes(flipped, *axes) if k % 2 else flipped


@_numpys
def _inner(a: Any, b: Any) -> Any:
    a, b = _array(a), _array(b)
    return np.dot(a, np.swapaxes(b, -1, -2) if a.ndim and b.ndim > 1 else b)


@_numpys
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = _last(_array(a), axis), _last(_array(b), axis)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise UnsupportedError("The vectors must have 3 elements. Write other products out.")
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@_numpys
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    dtype = np.result_type(*(_array(x) if isinstance(x, list | tuple) else x for x in (*choicelist, default)))
    pairs = reversed(list(zip(condlist, choicelist, strict=True)))
    return functools.reduce(
        lambda rest, pair: np.where(pair[0], asarray(pair[1], dtype), rest), pairs, _array(asarray(default, dtype))
    )


@_numpys
def _polyval(p: Any, x: Any) -> Any:
    p, x = _array(p), _array(x)
    return functools.reduce(lambda y, k: y * x + p[k], range(len(p)), np.zeros_like(x))


@_numpys
def _sinc(x: Any) -> Any:
    angle = math.pi * x
    return np.where(x, np.sin(angle) / np.where(x, angle, 1), 1)[()]


@_numpys
def _heaviside(x1: Any, x2: Any) -> Any:
    step = np.where(np.equal(x1, 0), x2, np.where(np.isnan(x1), x1, np.greater(x1, 0)))
    return asarray(step, _array(np.hypot(x1, x2)).dtype)[()]


@_numpys
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = _array(a)
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    dtype = np.result_type(_real(a), _array(weights))
    weights = asarray(_array(weights), dtype)
    if weights.ndim != a.ndim:
        if weights.ndim != 1 or not isinstance(axis, int):
            raise UnsupportedError("Give weights of the array's shape, or a vector of them and one axis.")
        weights = weights.reshape([-1 if d == axis % a.ndim else 1 for d in range(a.ndim)])
    return (a * weights).sum(axis, keepdims=keepdims) / _shapes.broadcast_to(weights, a.shape).sum(
        axis, keepdims=keepdims
    )


@_numpys
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    ordered = np.sort(_last(a, axis))
    count = ordered.shape[-1]
    found = ordered[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    return _kept(np.where(np.isnan(ordered[..., -1]), math.nan, found), a, axis, keepdims)[()]


@_numpys
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    call = OpCall("sliding_window_view", gives_a_view=True, is_writable=False)
    x, widths = call.tensor(x), call.sizes(window_shape, "A window's size")
    shape, axes = list(shape_of(x)), [call.axis(d, x.ndim) for d in listed(range(x.ndim) if axis is None else axis)]
    if len(axes) != len(widths):
        call.refuse("Give the window a size for each axis, or name its axes with axis=.")
    for width, d in zip(widths, axes, strict=True):
        call.require(width, "le", shape[d], "A window of {0} does not fit an axis of {1}.")
        shape[d] = tidy(shape[d] - width + 1)

    def element(*i: Any) -> Any:
        return x(*(sum((k for k, e in zip(i[x.ndim :], axes, strict=True) if e == d), i[d]) for d in range(x.ndim)))

    return call.compute([*shape, *widths], element)


@_numpys
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = _array(a), _array(v)
    if (a.ndim, v.ndim) != (1, 1) or mode not in ("full", "same", "valid"):
        raise UnsupportedError("Give two vectors, and the mode 'full', 'same' or 'valid'.")
    a, v = (v, a) if v.shape[0] > a.shape[0] else (a, v)
    width = v.shape[0]
    ends = {"full": (width - 1, width - 1), "same": (width // 2, (width - 1) // 2), "valid": (0, 0)}[mode]
    # Zeros past the ends would make NaN of an infinite weight.
    is_inside = mode == "valid" or _sliding_window_view(np.pad(np.ones_like(a, bool), ends), width)
    terms = _sliding_window_view(np.pad(a, ends), width) * v[::-1]
    return _or(terms, is_inside, 0).sum(-1, terms.dtype)


@_numpys
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f, axes = _real(f), OpCall("np.gradient").axes(axis, f.ndim)
    if len(spacings) not in (0, 1, len(axes)) or any(isinstance(step, Whole) or np.ndim(step) for step in spacings):
        raise UnsupportedError("Give the spacing as one number, or as one for each axis.")
    slopes = []
    for d, step in zip(axes, (spacings or (1.0,)) * len(axes), strict=False):
        if f.shape[d] < 2:
            raise UnsupportedError(f"Axis {d} needs at least 2 elements.")
        g = np.moveaxis(f, d, 0)
        parts = [(g[1:2] - g[:1]) / step, (g[2:] - g[:-2]) / (2.0 * step), (g[-1:] - g[-2:-1]) / step]
        slopes.append(np.moveaxis(np.concatenate(parts), 0, d).astype(f.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@_numpys
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = _last(_array(y), axis)
    steps = dx if x is None else np.diff(_last(_array(x), axis if _array(x).ndim > 1 else 0))
    return (steps * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)
