"""NumPy's functions, and options of them, that are short formulas of the operators. They have no name in `kg.ops`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen._core.dtype import INT64
from kernelgen._language.tensor.scalars import HostScalar, example_of
from kernelgen._language.tensor.whole import Whole, held_type
from kernelgen.ops import _creation, _joining, _math, _reductions, _shapes
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall, listed
from kernelgen.ops._elementwise import asarray, is_scalar
from kernelgen.ops._sizes import holds, product, shape_of, tidy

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


def _at_least(value: Any, dtype: str) -> Any:
    return asarray(value, types.common(held_type(asarray(value)), types.parsed(dtype)))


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
        if holds(product(shape_of(a)), "eq", 0):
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
        if not result.is_inexact:
            raise UnsupportedError("dtype= must be a float. Use .astype on the result.")
        where = _shapes.broadcast_to(np.logical_and(where, ~np.isnan(a)) if skips_nan else where, a.shape)
        a, part = asarray(a, types.working(result)), types.working(result).part

        def mean(values: Any, lost: Any, keep: bool) -> Any:
            count = _array(_reductions.count_nonzero(where, axis, keepdims=keep)).astype(part) - asarray(lost, part)
            least = asarray(math.nan if skips_nan else 0, part)
            return _or(values, where, 0).sum(axis, keepdims=keep) / np.where(count > 0, count, least)

        found = mean(abs(a - mean(a, 0, True)) ** 2, ddof, keepdims) ** power if power else mean(a, 0, keepdims)
        return found.astype(result.part if power else result)

    return moment


def _without_nan(reduce: Formula, identity: float) -> Formula:
    def apply(a: Any, axis: Any = None, **options: Any) -> Any:
        return reduce(_or(a, ~np.isnan(a), identity) if held_type(a).is_inexact else a, axis, **options)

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
    "isreal": lambda x: x.imag == 0,
    "iscomplex": lambda x: x.imag != 0,
    "float_power": lambda x1, x2: _at_least(x1, "float64") ** _at_least(x2, "float64"),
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
    "vdot": lambda a, b: _array(a).ravel().conj() @ _array(b).ravel(),
    "vecdot": lambda x1, x2, axis=-1: (
        _last(_array(x1).conj(), axis)[..., None, :] @ _last(_array(x2), axis)[..., None]
    )[..., 0, 0],
    "matvec": lambda x1, x2: (x1 @ _array(x2)[..., None])[..., 0],
    "vecmat": lambda x1, x2: (_array(x1).conj()[..., None, :] @ x2)[..., 0, :],
    "multi_dot": lambda arrays: functools.reduce(np.dot, map(_array, arrays)),
    "correlate": lambda a, v, mode="valid": _correlate(_array(a), _array(v), mode),
    "array_equal": lambda a1, a2: np.shape(a1) == np.shape(a2) and np.equal(a1, a2).all(),
    "divmod": lambda x1, x2: (np.floor_divide(x1, x2), np.remainder(x1, x2)),
    "modf": lambda x: (np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(_real(x))),
    "logaddexp2": lambda x1, x2: np.logaddexp(x1 * math.log(2), x2 * math.log(2)) / math.log(2),
    "ediff1d": lambda ary: np.diff(ary.ravel()),
    "diagflat": lambda v, k=0: _creation.diag(v.ravel(), k),
    "nancumprod": _without_nan(np.cumprod, 1),
    "vander": lambda x, N=None, increasing=False: _vander(_array(x), len(x) if N is None else N)[
        :, :: 1 if increasing else -1
    ],
    "logspace": lambda start, stop, num=50, endpoint=True, base=10.0: base ** _linspace(start, stop, num, endpoint),
    "extract": lambda condition, arr: _array(arr).ravel()[np.flatnonzero(condition)],
    "compress": lambda condition, a, axis=None: np.take(_array(a), np.flatnonzero(_array(condition)), axis),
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


def _correlate(a: Any, v: Any, mode: str) -> Any:
    if v.shape[0] > a.shape[0]:
        return _correlate(v, a, mode)[::-1].conj()
    return _convolve(a, v[::-1].conj(), mode)


def _vander(x: Any, count: int) -> Any:
    return np.cumprod(
        np.where(_creation.arange(count) == 0, 1, asarray(x, types.common(held_type(x), INT64))[:, None]), 1
    )


@_numpys
def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    """The ends may be arrays."""
    inner = np.result_type(*(example_of(x) if isinstance(x, HostScalar) else x for x in (start, stop)), 1.0)
    first, last = asarray(start, inner), asarray(stop, inner)
    step = (last - first) / (num - endpoint)
    values: Any
    if first.ndim or last.ndim:
        counts = _creation.arange(num, dtype=held_type(first).part).reshape(-1, *[1] * step.ndim)
        values = np.moveaxis(
            np.where(counts == 0, first, np.where(endpoint & (counts == num - 1), last, counts * step + first)), 0, axis
        )
        values = (
            values if dtype is None else (np.floor(values) if np.dtype(dtype).kind in "iu" else values).astype(dtype)
        )
    else:
        ends = [x if is_scalar(x) else _array(x)() for x in (start, stop)]
        values = _creation.linspace(ends[0], ends[1], num, endpoint, dtype=inner if dtype is None else dtype)
    return (values, step) if retstep else values


@_numpys
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    grids = _creation.meshgrid(*(_array(x).ravel() for x in xi), indexing=indexing)
    if not copy:
        raise UnsupportedError("The grids cannot be views. Leave out copy=False.")
    axes = [1 - d if indexing == "xy" and d < 2 <= len(xi) else d for d in range(len(xi))]
    keys = (tuple(slice(None if d == own else 1) for d in range(len(xi))) for own in axes)
    return tuple(grid[key] for grid, key in zip(grids, keys, strict=True)) if sparse else grids


@_numpys
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    side: Any = "left" if right else "right"
    bins = _array(bins)
    return np.where(
        bins[0] > bins[-1], bins.size - np.searchsorted(bins[::-1], x, side), np.searchsorted(bins, x, side)
    )


@_numpys
def _unravel_index(indices: Any, shape: Any) -> Any:
    flat, sizes = (
        _creation.arange(math.prod(listed(shape)))[np.where(indices < 0, 2**62, indices.astype("int64"))],
        listed(shape),
    )
    return tuple(flat // math.prod(sizes[d + 1 :]) % size for d, size in enumerate(sizes))


@_numpys
def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Any:
    if not held_type(p).is_float:
        raise UnsupportedError("The angles must be floats. Convert with .astype.")
    p = np.moveaxis(p, axis, -1)
    steps = np.diff(p, prepend=p[..., :1])
    wrapped = (steps + period / 2) % period - period / 2
    wrapped = np.where((wrapped == -period / 2) & (steps > 0), period / 2, wrapped)
    corrections = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    return np.moveaxis(p + corrections.cumsum(-1), -1, axis)


@_numpys
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    if isinstance(obj, Whole):
        raise UnsupportedError("The places must be known before the call. Select what stays with a mask.")
    return np.take(arr, np.delete(np.arange(int(arr.size if axis is None else arr.shape[axis])), obj), axis)


@_numpys
def _block(arrays: Any) -> Any:
    def depth(nest: Any) -> int:
        return 1 + depth(nest[0]) if isinstance(nest, list) else 0

    def rank(nest: Any) -> int:
        return max(depth(nest), *map(rank, nest)) if isinstance(nest, list) else _array(nest).ndim

    def joined(nest: Any) -> Any:
        if isinstance(nest, list):
            return _joining.concatenate(map(joined, nest), -depth(nest))
        return _shapes.expand_dims(nest, range(rank(arrays) - rank(nest)))

    return joined(arrays)


@_numpys
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = _last(_array(y), axis)
    steps = dx if x is None else np.diff(_last(_array(x), axis if _array(x).ndim > 1 else 0))
    return (steps * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)
