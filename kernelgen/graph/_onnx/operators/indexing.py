"""Reads and writes at indices that are data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen.graph._onnx.folding import F, along, cast, scalar
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.values import Known, Value, is_constant, is_float, rank_of, shape_of
from kernelgen.ops._sizes import Size, product, replaced, same, tidy


def positions(shape: Sequence[Size], axis: int) -> Value:
    """Each element's index along an axis, shaped to be broadcast against `shape`."""
    return F.reshape(F.arange(shape[axis]), replaced([1] * len(shape), axis, shape[axis]))


@converts("Gather")
def _gather(node: Node, x: Value, indices: Value) -> Value:
    axis = node.axis(rank_of(x))
    if isinstance(indices, Known) and indices.expression is None and indices.ndim == 0:
        return along(x, axis, node.sizes("indices")[0])
    size = shape_of(x)[axis]
    if is_constant(indices) and isinstance(size, int) and ((indices.array >= size) | (indices.array < -size)).any():
        node.reject(f"An index is out of range for an axis of {size} elements.")
    return F.take(x, indices, axis)


@converts("GatherElements")
def _gather_elements(node: Node, x: Value, indices: Value) -> Value:
    axis, pairs = node.axis(rank_of(x)), zip(shape_of(indices), shape_of(x), strict=True)
    key = tuple(slice(None if d == axis or same(own, size) else own) for d, (own, size) in enumerate(pairs))
    return F.take_along_axis(F.index(x, key), indices, axis)


def _components(indices: Value) -> tuple[Value, ...]:
    return tuple(along(indices, rank_of(indices) - 1, k) for k in range(shape_of(indices)[-1]))


@converts("GatherND")
def _gather_slices(node: Node, x: Value, indices: Value) -> Value:
    batches = [positions(shape_of(indices)[:-1], axis) for axis in range(node["batch_dims"] or 0)]
    return F.index(x, (*batches, *_components(indices)))


def _scatter(node: Node, x: Value, indices: Any, updates: Value, axis: int) -> Value:
    names = {"none": None, **{name: name for name in ("add", "mul", "min", "max", "mean")}}
    if (reduction := node.choice("reduction", names, "none")) != "mean":
        return F.scatter(x, indices, updates, axis, reduction)
    # The sum may not fit the type that its mean has.
    wide = {"float16": "float32", "bfloat16": "float32"}.get(x.dtype, "float64") if is_float(x) else "int64"
    total = F.scatter(cast(x, wide), indices, cast(updates, wide), axis, "add")
    count = F.scatter(F.ones(shape_of(x), "int32"), indices, F.ones(shape_of(updates), "int32"), axis, "add")
    return cast((F.divide if is_float(x) else F.floor_divide)(total, cast(count, wide)), x.dtype)


@converts("ScatterElements", "Scatter")
def _scatter_elements(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    return _scatter(node, x, indices, updates, node.axis(rank_of(x)))


@converts("ScatterND")
def _scatter_slices(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    if components := _components(indices):
        return _scatter(node, x, components, updates, 0)
    # An index of no components names the whole tensor.
    return along(_scatter(node, F.expand_dims(x, 0), (F.zeros(shape_of(indices)[:-1], "int32"),), updates, 0), 0, 0)


@converts("TensorScatter")
def _update_cache(node: Node, cache: Value, update: Value, starts: Value) -> Value:
    shape, axis = shape_of(cache), node.axis(rank_of(cache))
    offsets = positions(shape, axis)
    if starts is not None:
        offsets = F.subtract(offsets, F.reshape(starts, replaced([1] * len(shape), 0, shape[0])))
    if node.choice("mode", {"linear": False, "circular": True}):
        offsets = F.remainder(offsets, scalar(shape[axis], "int64"))
    is_new = F.logical_and(F.greater_equal(offsets, 0), F.less(offsets, scalar(shape_of(update)[axis], "int64")))
    return F.where(is_new, F.take_along_axis(update, F.where(is_new, offsets, 0), axis), cache)


@converts("ReverseSequence")
def _reverse_sequences(node: Node, x: Value, lengths: Value) -> Value:
    return reversed_within(x, lengths, node["time_axis"], node["batch_axis"])


def reversed_within(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """With the first `lengths` steps of each sequence in reverse order."""
    shape = shape_of(x)
    steps = positions(shape, time_axis)
    ends = F.reshape(cast(lengths, "int64"), replaced([1] * len(shape), batch_axis, shape[batch_axis]))
    return F.take_along_axis(x, F.where(F.less(steps, ends), F.subtract(F.subtract(ends, 1), steps), steps), time_axis)


@converts("MaxUnpool")
def _unpool(node: Node, x: Value, indices: Value, output_shape: Value) -> Value:
    (batch, channels, *sizes), taps = shape_of(x), node["kernel_shape"]
    strides, pads = node["strides"] or [1] * len(taps), node["pads"] or [0] * 2 * len(taps)
    spatial = [(n - 1) * strides[d] + taps[d] - pads[d] - pads[d + len(taps)] for d, n in enumerate(sizes)]
    shape = node.sizes("output_shape") or [batch, channels, *spatial]
    return F.reshape(F.scatter(F.zeros([product(shape)], x.dtype), F.ravel(indices), F.ravel(x)), shape)


@converts("Col2Im")
def _fold_columns(node: Node, x: Value, image: Value, block: Value) -> Value:
    sizes, taps = node.sizes("image_shape"), node.numbers("block_shape")
    rank, batch = len(sizes), shape_of(x)[0]
    strides, gaps = (node[name] or [1] * rank for name in ("strides", "dilations"))
    pads = node["pads"] or [0] * 2 * rank
    padded = [tidy(size + pads[d] + pads[rank + d]) for d, size in enumerate(sizes)]
    windows = [*taps, *(tidy((size - (taps[d] - 1) * gaps[d] - 1) // strides[d] + 1) for d, size in enumerate(padded))]
    columns = F.reshape(x, (batch, -1, *windows))
    shape = shape_of(columns)
    places = [
        F.add(F.multiply(positions(shape, 2 + d), gaps[d]), F.multiply(positions(shape, 2 + rank + d), strides[d]))
        for d in range(rank)
    ]
    where = positions(shape, 0), positions(shape, 1), *places
    whole = F.scatter(F.zeros((*shape[:2], *padded), x.dtype), where, columns, 0, "add")
    return F.index(whole, (slice(None), slice(None), *(slice(pads[d], pads[d] + n) for d, n in enumerate(sizes))))


@converts("NonZero")
def _nonzero(node: Node, x: Value) -> Value:
    if not is_constant(x) or not x.ndim:
        raise Unsupported("the shape of its result depends on data")
    return Known(np.stack(np.nonzero(x.array)), "int64")
