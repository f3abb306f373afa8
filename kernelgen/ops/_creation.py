"""Tensors made from numbers."""

from __future__ import annotations

import math
from typing import Any

from kernelgen import te
from kernelgen._core.dtype import FLOAT32, FLOAT64, INT64
from kernelgen._language.tensor.expression import constant_of
from kernelgen._language.tensor.tensor import Tensor, unshared
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import asarray, is_scalar
from kernelgen.ops._indexing import index_tensor
from kernelgen.ops._promotion import alone, kind_of
from kernelgen.ops._shapes import broadcast_to, diagonal, expand_dims
from kernelgen.ops._sizes import ceildiv, greatest, inserted, is_known, replaced, shape_of, tidy


def full(shape: Any, fill_value: Any, dtype: object = None) -> Tensor:
    """Every element is `fill_value`. By default a Python float gives float32, and an int int64."""
    if not is_scalar(fill_value):
        return unshared(broadcast_to(asarray(fill_value, dtype), shape))
    call = OpCall("full")
    kind = kind_of(fill_value)
    own = types.type_of(fill_value if kind in (float, complex) else alone(fill_value))
    result = types.chosen(dtype, INT64 if kind is int else own)
    return call.compute(call.sizes(shape, "A size"), lambda *i: types.cast(fill_value, result))


def zeros(shape: Any, dtype: object = None) -> Tensor:
    """Zeros, of float32 by default."""
    return full(shape, 0, types.chosen(dtype, FLOAT32))


def ones(shape: Any, dtype: object = None) -> Tensor:
    """Ones, of float32 by default."""
    return full(shape, 1, types.chosen(dtype, FLOAT32))


def full_like(x: object, fill_value: Any, dtype: object = None) -> Tensor:
    """`fill_value` in the shape of `x`, and by default its type."""
    tensor = asarray(x)
    return full(shape_of(tensor), fill_value, types.chosen(dtype, types.type_of(tensor)))


def zeros_like(x: object, dtype: object = None) -> Tensor:
    """Zeros in the shape of `x`, and by default its type."""
    return full_like(x, 0, dtype)


def ones_like(x: object, dtype: object = None) -> Tensor:
    """Ones in the shape of `x`, and by default its type."""
    return full_like(x, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: object = None) -> Tensor:
    """From `start` to below `stop`: int64 from integers, which may be symbolic, and float32 from floats."""
    call = OpCall("arange")
    start, stop = (0, start) if stop is None else (start, stop)
    if any(types.type_of(value).is_float for value in (start, stop, step)):
        if not all(is_scalar(value) and constant_of(te.const(value)) is not None for value in (start, stop, step)):
            call.refuse("Floats must be known before the call, because they decide the size.", "Scale arange(n).")
        start, stop, step = map(float, (start, stop, step))
        if step == 0 or not math.isfinite((stop - start) / step):
            call.refuse(f"There is no range from {start} to {stop} in steps of {step}.")
        count, result = max(math.ceil((stop - start) / step), 0), types.chosen(dtype, FLOAT32)
        inner = FLOAT64 if result.bits == 64 else FLOAT32
    else:
        start, stop = call.sizes((start, stop), "An end of the range")
        if (step := call.integer(step, "The step")) == 0:
            call.refuse("The step cannot be zero.")
        count = ceildiv(stop - start if step > 0 else start - stop, abs(step))
        # `arange(n)` must have the very size `n`, to be broadcast with the tensor that `n` came from.
        count = tidy(greatest(count, 0), [end for end in (start, stop) if not is_known(end)])
        result, inner = types.chosen(dtype, INT64), INT64
    return call.compute([count], lambda i: (i.astype(inner) * step + start).astype(result))


def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: object = None) -> Tensor:
    """`num` evenly spaced values, of float32 by default."""
    call = OpCall("linspace")
    count, result = call.size(num, "The number of values"), types.chosen(dtype, FLOAT32)
    inner = types.working(types.quotient(result))
    first, last, steps = (types.cast(value, inner) for value in (start, stop, greatest(count - endpoint, 1)))

    def element(i: Any) -> Any:
        value = te.if_then_else(te.all(endpoint, i > 0, i == count - 1), last, i * ((last - first) / steps) + first)
        return (value if result.is_inexact else te.floor(value)).astype(result)

    return call.compute([count], element)


def eye(N: Any, M: Any = None, k: int = 0, dtype: object = None) -> Tensor:
    """An `N` by `M` matrix with ones on the diagonal `k` places right of the main one."""
    call = OpCall("eye")
    shape = call.sizes((N, N if M is None else M), "A size")
    return call.compute(shape, lambda i, j: (j - i == k).astype(types.chosen(dtype, FLOAT32)))


def _triangle(name: str, x: object, k: Any) -> Tensor:
    call = OpCall(name)
    tensor, offset = call.tensor(x), call.size(k, "The diagonal")
    if tensor.ndim < 2:
        call.refuse("The tensor must have at least two dimensions.")

    def element(*i: Any) -> Any:
        is_kept = i[-1] <= i[-2] + offset if name == "tril" else i[-1] >= i[-2] + offset
        return te.if_then_else(is_kept, tensor(*i), te.const(0, tensor.dtype))

    return call.compute(shape_of(tensor), element)


def tril(x: object, k: Any = 0) -> Tensor:
    """With zeros above the diagonal `k` of each matrix."""
    return _triangle("tril", x, k)


def triu(x: object, k: Any = 0) -> Tensor:
    """With zeros below the diagonal `k` of each matrix."""
    return _triangle("triu", x, k)


def diag(x: object, k: int = 0) -> Tensor:
    """The diagonal `k` of a matrix, or the matrix that has a vector there."""
    call = OpCall("diag")
    tensor = call.tensor(x)
    if tensor.ndim not in (1, 2):
        call.refuse("The tensor must be a vector or a matrix.")
    if tensor.ndim == 2:
        return diagonal(tensor, k)
    size, zero = shape_of(tensor)[0] + abs(k), te.const(0, tensor.dtype)
    return call.compute([size, size], lambda i, j: te.if_then_else(j == i + k, tensor(i if k >= 0 else j), zero))


def meshgrid(*vectors: object, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector, broadcast along its own axis of one grid. With "xy" the first two axes are exchanged."""
    call = OpCall("meshgrid")
    given = [call.tensor(x) for x in vectors]
    if any(x.ndim != 1 for x in given):
        call.refuse("Each tensor must be a vector.")
    axes = list(range(len(given)))
    if call.choice(indexing, ("xy", "ij"), "indexing") == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [shape_of(given[d])[0] for d in axes]
    return tuple(
        unshared(broadcast_to(expand_dims(x, [d for d in axes if d != own]), shape))
        for x, own in zip(given, axes, strict=True)
    )


def one_hot(
    indices: object, depth: Any, axis: int = -1, dtype: object = None, on_value: Any = 1, off_value: Any = 0
) -> Tensor:
    """A new axis of `depth` places, with `on_value` at each index, if it is in range. float32 by default."""
    call = OpCall("one_hot")
    chosen, result = index_tensor(call, indices), types.chosen(dtype, FLOAT32)
    d = call.axis(axis, chosen.ndim + 1)

    def element(*i: Any) -> Any:
        on, off = (
            types.cast(value() if isinstance(value, Tensor) else value, result) for value in (on_value, off_value)
        )
        return te.if_then_else(chosen(*replaced(i, d)) == i[d], on, off)

    return call.compute(inserted(shape_of(chosen), d, call.size(depth, "The depth")), element)
