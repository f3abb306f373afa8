"""Convolution and pooling."""

from __future__ import annotations

import math
from typing import Any

from kernelgen.graph._onnx.folding import F, scalar
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.operators.indexing import positions
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.values import Value, rank_of, shape_of
from kernelgen.ops._sizes import greatest, product, same_shape, tidy


def _layer(name: str, x: Value) -> Any:
    """`name` has `{}` for the number of spatial dimensions."""
    if rank_of(x) > 5:
        raise Unsupported("more than three spatial dimensions")
    return getattr(F.nn, name.format(max(rank_of(x) - 2, 1)))


def _geometry(node: Node) -> dict[str, Any]:
    words = {"NOTSET": node["pads"] or 0, "VALID": 0, "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
    padding = node.choice("auto_pad", words | {"": words["NOTSET"]})
    return {"strides": node["strides"] or 1, "padding": padding, "dilation": node["dilations"] or 1}


def _check_taps(node: Node, w: Value) -> None:
    if node["kernel_shape"] and not same_shape(node["kernel_shape"], shape_of(w)[2:]):
        node.reject(f"kernel_shape is {node['kernel_shape']}, but the weights have the shape {shape_of(w)}.")


@converts("Conv")
def convolve(node: Node, x: Value, w: Value, bias: Value) -> Value:
    _check_taps(node, w)
    result = _layer("conv{}d", x)(x, w, groups=node["group"], **_geometry(node))
    return result if bias is None else F.nn.bias_add(result, bias, 1)


@converts("ConvTranspose")
def _convolve_transposed(node: Node, x: Value, w: Value, bias: Value) -> Value:
    _check_taps(node, w)
    geometry, sizes, taps = _geometry(node), shape_of(x)[2:], shape_of(w)[2:]
    extras = node["output_padding"] or [0] * len(sizes)
    if wanted := (node["output_shape"] or [])[-len(sizes) :]:
        strides, gaps = (node[name] or [1] * len(sizes) for name in ("strides", "dilations"))
        totals = [
            tidy(strides[d] * (size - 1) + extras[d] + (taps[d] - 1) * gaps[d] + 1 - wanted[d])
            for d, size in enumerate(sizes)
        ]
        # An output that is longer than the full one is extended at its end.
        halves = [(total // 2 if node["auto_pad"] == "SAME_UPPER" else total - total // 2) for total in totals]
        geometry["padding"] = [
            (tidy(greatest(half, 0)), tidy(total - greatest(half, 0)))
            for half, total in zip(halves, totals, strict=True)
        ]
    result = _layer("conv{}d_transpose", x)(x, w, output_padding=extras, groups=node["group"], **geometry)
    return result if bias is None else F.nn.bias_add(result, bias, 1)


def _pool(node: Node, name: str, x: Value, **options: Any) -> Value:
    # With auto_pad, both of the specification's formulas for the output's size give the same.
    ceil_mode = bool(node["ceil_mode"]) and node["auto_pad"] in ("NOTSET", "")
    return _layer(name, x)(x, node["kernel_shape"], ceil_mode=ceil_mode, **_geometry(node), **options)


@converts("MaxPool")
def _max_pool(node: Node, x: Value) -> Value:
    if not node.wants(1):
        return _pool(node, "max_pool{}d", x)
    values, places = _pool(node, "max_pool{}d", x, return_indices=True)
    _, channels, *sizes = shape_of(x)
    if node["storage_order"]:
        rest, places = places, scalar(0, "int64")
        for size in (scalar(size, "int64") for size in reversed(sizes)):
            places, rest = F.add(F.multiply(places, size), F.remainder(rest, size)), F.floor_divide(rest, size)
    planes = F.add(F.multiply(positions(shape_of(x), 0), scalar(channels, "int64")), positions(shape_of(x), 1))
    return values, F.add(F.multiply(planes, scalar(product(sizes), "int64")), places)


@converts("AveragePool")
def _average_pool(node: Node, x: Value) -> Value:
    # ONNX's reference counts what a window overhangs as padding. PyTorch and ONNX Runtime do not, and are followed
    # where the node may be PyTorch's, whose windows have no gaps.
    if node["ceil_mode"] and node["count_include_pad"] and set(node["dilations"] or [1]) != {1}:
        raise Unsupported("ceil_mode with count_include_pad and dilations, on which implementations disagree")
    return _pool(node, "avg_pool{}d", x, count_include_pad=bool(node["count_include_pad"]))


@converts("LpPool")
def _lp_pool(node: Node, x: Value) -> Value:
    powers, taps = F.power(F.abs(x), float(node["p"])), node["kernel_shape"]
    if node["ceil_mode"] and node["auto_pad"] in ("NOTSET", ""):
        # A window that overhangs must still be divided by its whole size, so it is given zeros to cover.
        counts = shape_of(_pool(node, "max_pool{}d", x))[2:]
        strides, gaps = (node[name] or [1] * len(taps) for name in ("strides", "dilations"))
        before = (node["pads"] or [0] * len(taps))[: len(taps)]
        after = [
            tidy((counts[d] - 1) * strides[d] + (taps[d] - 1) * gaps[d] + 1 - size - before[d])
            for d, size in enumerate(shape_of(x)[2:])
        ]
        node.attributes |= {"ceil_mode": 0, "pads": [*before, *(greatest(end, 0) for end in after)]}
    total = F.multiply(_pool(node, "avg_pool{}d", powers, count_include_pad=True), float(math.prod(taps)))
    return F.power(total, 1 / node["p"])


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(node: Node, x: Value) -> Value:
    axes = tuple(range(2, rank_of(x)))
    if node.operator == "GlobalLpPool":
        return F.norm(x, node["p"], axes, True)
    return (F.max if node.operator == "GlobalMaxPool" else F.mean)(x, axes, keepdims=True)
