"""Histograms, covariances and quantiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen import te
from kernelgen._core.dtype import FLOAT64, INT32, INT64, DType
from kernelgen._core.ir.expr import Fault
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen._language.tensor.tensor import Tensor
from kernelgen._language.tensor.whole import Whole
from kernelgen.ops import _creation, _joining, _math, _shapes, _sorting
from kernelgen.ops import _types as types
from kernelgen.ops._call import Axes, OpCall
from kernelgen.ops._elementwise import asarray, clip, converted, is_scalar, where
from kernelgen.ops._promotion import kind_of
from kernelgen.ops._scatters import bincount
from kernelgen.ops._sizes import holds, product, shape_of


def _even_edges(call: OpCall, x: Any, count: Any, ends: Any, dtype: DType) -> Any:
    if ends is None:
        ends = (0, 1) if holds(shape_of(x)[0], "eq", 0) else (x.min(), x.max())
    # As in NumPy, Python's floats keep their bits until the edges are found.
    is_narrow = any(kind_of(end) == dtype for end in ends) and FLOAT64 not in map(kind_of, ends)
    inner = dtype if is_narrow else FLOAT64
    low, high = (asarray(end, inner) for end in ends)
    fault = PrimExpr(Fault(call.origin.explain("The range of the bins must be finite, and must not descend."), inner))

    def edge(i: Any) -> Any:
        half = te.if_then_else(low() == high(), te.const(0.5, inner), 0)
        first, last = low() - half, high() + half
        # The product is read twice, so that it is rounded as NumPy's is.
        offset = i.astype(inner) * ((last - first) / types.cast(count, inner))
        value = te.if_then_else(te.any(i == count, te.isnan(offset)), last, offset + first)
        return te.if_then_else(te.all(first <= last, te.isfinite(first), te.isfinite(last)), value, fault).astype(dtype)

    return call.compute([count + 1], edge, "edges")


def _binned(call: OpCall, x: Any, bins: Any, ends: Any) -> tuple[Any, Any]:
    """The edges, and the bin of each element of a vector, or -1 if it is in none."""
    if isinstance(bins, str):
        call.refuse("The number of bins cannot be estimated from data.", "Give a number, or the edges.")
    if not (is_scalar(bins) or (isinstance(bins, Whole | np.ndarray) and not bins.ndim)):
        if (given := call.tensor(bins)).ndim != 1:
            call.refuse("The edges must be a vector.")
        message = call.origin.explain("The edges of the bins must not descend.")
        edges: Any = call.compute(
            shape_of(given),
            lambda i: te.if_then_else(
                given(te.max(i - 1, 0)) > given(i), PrimExpr(Fault(message, types.type_of(given))), given(i)
            ),
            "edges",
        )
        places = _sorting.searchsorted(edges[:-1], x, "right") - 1
        return edges, where(x <= edges[-1], places, -1)
    count = call.size(bins, "The number of bins")
    call.require(count, "gt", 0, "There must be at least one bin, not {0}.")
    given_types = [kind for kind in map(kind_of, () if ends is None else ends) if isinstance(kind, DType)]
    dtype = types.quotient(types.common(types.type_of(x), *given_types))
    edges = _even_edges(call, x, count, ends, dtype)

    def place(i: Any) -> Any:
        value, inner = x(i).astype(dtype), types.working(dtype)
        share = (value.astype(inner) - edges(0)) * (types.cast(count, inner) / (edges(count).astype(inner) - edges(0)))
        guess = te.max(te.min(te.if_then_else(share > 0, te.min(share, count), 0).astype(INT32), count - 1), 0)
        found = guess - (value < edges(guess)) + te.all(value >= edges(guess + 1), guess < count - 1)
        return te.if_then_else(te.all(value >= edges(0), value <= edges(count)), found, -1)

    return edges, call.compute(shape_of(x), place, "bin")


def _counted(call: OpCall, axes: Sequence[tuple[Any, Any]], weights: Any, density: Any, dtype: DType | None) -> Any:
    place: Any = 0
    shape, inside = [shape_of(edges)[0] - 1 for edges, _ in axes], True
    for size, (_, places) in zip(shape, axes, strict=True):
        place, inside = _math.add(_math.multiply(place, size), places), (places >= 0) & inside
    weights = None if weights is None else _shapes.ravel(call.tensor(weights))
    dtype = dtype or (INT64 if weights is None else types.type_of(weights))
    spare = product(shape)
    wide = types.common(dtype, FLOAT64) if dtype.is_inexact and weights is not None else dtype
    counts: Any = converted(bincount(where(inside, place, spare), weights, spare + 1, dtype=wide)[:-1], dtype)
    counts = counts.reshape(shape)
    if not density:
        return counts
    volumes = (
        _joining.diff(edges).astype("float64").reshape([-1 if d == k else 1 for d in range(len(axes))])
        for k, (edges, _) in enumerate(axes)
    )
    return functools.reduce(_math.divide, volumes, counts) / counts.sum()


def histogram(
    a: object, bins: Any = 10, range: Any = None, density: bool | None = None, weights: object = None
) -> tuple[Tensor, Tensor]:
    """The count, or the sum of the weights, in each bin; and the edges. `bins` is their number or their edges."""
    call = OpCall("histogram")
    edges, places = _binned(call, _shapes.ravel(call.tensor(a)), bins, range)
    return _counted(call, [(edges, places)], weights, density, None), edges


def histogram2d(
    x: object, y: object, bins: Any = 10, range: Any = None, density: bool | None = None, weights: object = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The same for points in a plane, as float64, with the edges along each axis."""
    call = OpCall("histogram2d")
    both = bins if not is_scalar(bins) and len(bins) == 2 else (bins, bins)
    points = _joining.stack([call.tensor(x), call.tensor(y)])
    axes = [_binned(call, asarray(points[d]), both[d], None if range is None else range[d]) for d in (0, 1)]
    return _counted(call, axes, weights, density, FLOAT64), axes[0][0], axes[1][0]


def cov(
    m: object,
    y: object = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: object = None,
    aweights: object = None,
    *,
    dtype: object = None,
) -> Tensor:
    """The covariance of each row with each, or of the columns. It is float64, unless `dtype` says otherwise."""
    call = OpCall("cov")
    given = [call.tensor(each) for each in (m, y) if each is not None]
    if any(each.ndim not in (1, 2) for each in given):
        call.refuse("The observations must be a vector or a matrix.")
    result = types.chosen(dtype, types.common(FLOAT64, *map(types.type_of, given)))
    # NumPy leaves a second matrix of one row as it is.
    rows = [x if rowvar or (k and x.shape[0] == 1) else x.T for k, x in enumerate(given)]
    x: Any = converted(_joining.vstack(rows), result)
    lost = int(not bias) if ddof is None else ddof
    frequency, reliability = (1 if w is None else asarray(call.tensor(w), result.part) for w in (fweights, aweights))
    weights = _creation.ones(shape_of(x)[1], result.part) * frequency * reliability
    total: Any = weights.sum()
    centred = x - (x * weights).sum(1, keepdims=True) / total
    freedom = _math.maximum(total - lost * (1 if aweights is None else (weights * reliability).sum() / total), 0)
    return _shapes.squeeze(centred @ (centred * weights).conj().T * (1 / freedom))


def corrcoef(x: object, y: object = None, rowvar: bool = True, *, dtype: object = None) -> Tensor:
    """Pearson's coefficient of each row with each, or of the columns."""
    covariance: Any = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return asarray(covariance / covariance)
    spread = _math.sqrt(_shapes.diagonal(covariance).real)
    scaled = covariance / spread[:, None] / spread
    real = clip(scaled.real, -1, 1)
    return asarray(_math.complex(real, clip(scaled.imag, -1, 1)) if types.type_of(scaled).is_complex else real)


def quantile(a: object, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The values below which the shares `q` of the elements lie, interpolated linearly."""
    call = OpCall("quantile")
    x, _ = call.tensor(a), call.choice(method, ["linear"], "The method")
    axes = call.axes(axis, x.ndim)
    shape = [size for d, size in enumerate(shape_of(x)) if d not in axes]
    count, shares = product(shape_of(x)[d] for d in axes), call.tensor(asarray(q, FLOAT64))
    call.require(count, "gt", 0, "There are no elements to choose from.")
    ordered = _sorting.sort(_shapes.moveaxis(x, axes, range(-len(axes), 0)).reshape([*shape, count]))
    dtype = types.quotient(types.common(types.type_of(x), *[k for k in [kind_of(q)] if isinstance(k, DType)]))
    dtype = types.common(dtype, FLOAT64) if isinstance(q, list | tuple) else dtype
    fault = PrimExpr(Fault(call.origin.explain("A share must be from 0 to 1, and a percentage to 100."), FLOAT64))

    def element(*i: Any) -> Any:
        share, line = shares(*i[: shares.ndim]), i[shares.ndim :]
        place = te.if_then_else(te.all(share >= 0, share <= 1), share, fault) * (count - 1)
        low, high = (ordered(*line, te.min(place.astype(INT64) + k, count - 1)).astype(dtype) for k in (0, 1))
        part = (place - te.floor(place)).astype(dtype)
        value = te.if_then_else(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))
        return te.if_then_else(te.isnan(ordered(*line, count - 1)), math.nan, value)

    result = call.compute([*shape_of(shares), *shape], element)
    return _shapes.expand_dims(result, [shares.ndim + d for d in axes]) if keepdims else result


def percentile(a: object, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile`, with the shares in hundredths."""
    return quantile(a, q / 100 if is_scalar(q) else asarray(q) / 100, axis, method=method, keepdims=keepdims)
