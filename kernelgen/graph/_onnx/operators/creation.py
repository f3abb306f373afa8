"""Constants, and tensors that are made from sizes."""

from __future__ import annotations

import math

import numpy as np

from kernelgen.graph._onnx.folding import MOST_ELEMENTS, F, along, cast, scalar
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.reading import dtype_of
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.values import Known, Value, is_float, rank_of, shape_of
from kernelgen.ops._sizes import inserted, is_known


@converts("Constant")
def _constant(node: Node) -> Value:
    if len(node.attributes) != 1:
        node.reject("A constant must have exactly one value.")
    ((form, value),) = node.attributes.items()
    if "string" in form:
        raise Unsupported("the element type STRING")
    return value if isinstance(value, Known) else Known(value, "float32" if "float" in form else "int64")


@converts("ConstantOfShape")
def _filled(node: Node, shape: Value) -> Value:
    value = scalar(0, "float32") if node["value"] is None else F.reshape(node["value"], ())
    return F.broadcast_to(value, node.sizes("input"))


@converts("Shape")
def _shape(node: Node, x: Value) -> Value:
    return Known.of_sizes(shape_of(x)[node["start"] : node["end"]])


@converts("Size")
def _size(node: Node, x: Value) -> Value:
    return scalar(math.prod(shape_of(x)), "int64")


@converts("Range")
def _range(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    (step,), is_symbolic = node.numbers("delta"), any(getattr(end, "is_symbolic", False) for end in (start, limit))
    if step == 0:
        node.reject("The step cannot be zero.")
    if is_symbolic or not is_float(start):
        ends = [*node.sizes("start"), *node.sizes("limit")]
        fractions = [item for name in ("start", "limit", "delta") for item in node.items(name) or () if _is_part(item)]
        if fractions:
            raise Unsupported("fractions beside a symbolic size, which shape= can bind")
        if is_known(*ends) and abs((ends[1] - ends[0]) // step) <= MOST_ELEMENTS:
            return Known(list(range(ends[0], ends[1], int(step))), start.dtype)
        return F.arange(*ends, int(step), start.dtype)
    (first,), (last,) = node.numbers("start"), node.numbers("limit")
    inner = "float64" if start.dtype == "float64" else "float32"
    count = max(math.ceil(np.dtype(inner).type(last - first) / np.dtype(inner).type(step)), 0)
    return cast(F.add(F.multiply(F.arange(count, dtype=inner), float(step)), float(first)), start.dtype)


def _is_part(item: object) -> bool:
    return isinstance(item, float) and not item.is_integer()


@converts("EyeLike")
def _eye(node: Node, x: Value) -> Value:
    rows, columns = shape_of(x)
    return F.eye(rows, columns, node["k"], x.dtype if node["dtype"] is None else dtype_of(node["dtype"]))


@converts("Trilu")
def _triangle(node: Node, x: Value, k: Value) -> Value:
    if k is None or isinstance(k, Known):
        return (F.triu if node["upper"] else F.tril)(x, *(node.sizes("k") or [0]))
    rows, columns = shape_of(x)[-2:]
    diagonals = F.subtract(F.arange(columns), F.expand_dims(F.arange(rows), 1))
    is_kept = (F.greater_equal if node["upper"] else F.less_equal)(diagonals, F.reshape(k, ()))
    return F.where(is_kept, x, scalar(0, x.dtype))


@converts("OneHot")
def _one_hot(node: Node, indices: Value, depth: Value, values: Value) -> Value:
    (count,), axis = node.sizes("depth"), node.axis(rank_of(indices) + 1)
    places = F.expand_dims(cast(indices, "int64"), axis)
    if node.version >= 11:
        places = F.where(F.less(places, 0), F.add(places, scalar(count, "int64")), places)
    classes = F.reshape(F.arange(count), inserted([1] * rank_of(indices), axis, count))
    return F.where(F.equal(places, classes), along(values, 0, 1), along(values, 0, 0))
