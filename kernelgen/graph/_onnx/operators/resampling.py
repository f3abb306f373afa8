"""Resizing, and sampling at coordinates that are data."""

from __future__ import annotations

import itertools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from kernelgen.graph._onnx.folding import F, along, cast, scalar
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.operators.indexing import positions
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.symbolic import calculate, item_of
from kernelgen.graph._onnx.values import Value, rank_of, shape_of
from kernelgen.ops._sizes import Size, is_known, same, tidy

_COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
_METHODS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}


def _scaled(size: Size, scale: float) -> Size:
    """The product is a float32, so 90 times 1.3 is 116."""
    if is_known(size):
        return math.floor(np.float32(scale) * np.float32(size))
    return tidy(calculate("floor", [calculate("multiply", [item_of(size), scale], (), "float32")], (), "float32").size)


@converts("Resize", "Upsample")
def _resize(node: Node, x: Value, *others: Value) -> Value:
    shape = shape_of(x)
    axes = [node.axis(len(shape), axis) for axis in node["axes"] or range(len(shape))]
    sizes: Any = node.sizes("sizes") or None
    scales = None if sizes else node.numbers("scales")
    if len(sizes or scales or ()) != len(axes):
        node.reject(f"There must be a size or a scale for each of {len(axes)} axes.")
    old = [shape[axis] for axis in axes]
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    if sizes and (choose := node.choice("keep_aspect_ratio_policy", policies, "stretch")):
        if not is_known(*sizes, *old):
            raise Unsupported("keep_aspect_ratio_policy with symbolic sizes, which shape= can bind")
        scale = choose(map(Fraction, sizes, old))
        sizes, scales = [math.floor(scale * size + Fraction(1, 2)) for size in old], [scale] * len(axes)
    elif scales:
        sizes = list(map(_scaled, old, scales))
    changed = [k for k in range(len(axes)) if (scales[k] != 1 if scales else not same(sizes[k], old[k]))]
    options = {
        "method": node.choice("mode", _METHODS),
        "coordinates": node.choice("coordinate_transformation_mode", {m: m for m in _COORDINATES}, "asymmetric"),
        "rounding": node["nearest_mode"] or "floor",
        "cubic_coefficient": node["cubic_coeff_a"] or 0.0,
        "antialias": bool(node["antialias"]),
        "exclude_outside": bool(node["exclude_outside"]),
    }

    def of_changed(values: Any) -> Any:
        return values and [values[k] for k in changed]

    return F.resize(x, of_changed(sizes), scales=of_changed(scales), axes=of_changed(axes), **options) if changed else x


def _reflected(place: Value, low: Any, high: Value) -> Value:
    span = F.subtract(high, low)
    folded = F.abs(F.subtract(F.remainder(F.subtract(place, low), F.multiply(span, 2.0)), span))
    return F.where(F.greater(span, 0), F.subtract(high, folded), 0.0)


def _cubic_weight(distance: Value, is_near: bool) -> Value:
    weight: Value = None
    for coefficient in (1.25, -2.25, 0.0, 1.0) if is_near else (-0.75, 3.75, -6.0, 3.0):
        weight = coefficient if weight is None else F.add(F.multiply(distance, weight), coefficient)
    return weight


def _taps(node: Node, coordinate: Value, size: Size) -> list[tuple[Value, Value]]:
    """The index and the weight of each sample along one axis that a point takes."""
    method = node.choice("mode", _METHODS)
    padding = node.choice("padding_mode", {name: name for name in ("zeros", "border", "reflection")})
    last, margin = F.subtract(scalar(size, coordinate.dtype), 1.0), 0.0 if node["align_corners"] else 0.5
    place = F.subtract(F.multiply(F.multiply(F.add(coordinate, 1.0), 0.5), F.add(last, 2 * margin)), margin)

    def inside(at: Value) -> Value:
        at = _reflected(at, -margin, F.add(last, margin)) if padding == "reflection" else at
        # Unlike the plain ones, these take NaN to a place that can be read.
        return F.fmin(F.fmax(at, 0.0), last)

    place = inside(place) if padding != "zeros" and method != "cubic" else place
    first = F.round(place) if method == "nearest" else F.floor(place)
    taps = []
    for step in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[method]:
        at = F.add(first, float(step))
        distance = F.abs(F.subtract(place, at))
        weight = _cubic_weight(distance, step in (0, 1)) if method == "cubic" else F.subtract(1.0, distance)
        weight = scalar(1, place.dtype) if method == "nearest" else weight
        weight = F.where(F.equal(inside(at), at), weight, 0.0) if padding == "zeros" else weight
        taps.append((cast(F.round(inside(at)), "int32"), weight))
    return taps


@converts("GridSample")
def _grid_sample(node: Node, x: Value, grid: Value) -> Value:
    (batch, channels, *sizes), points = shape_of(x), F.expand_dims(grid, 1)
    shape = (batch, channels, *shape_of(grid)[1:-1])
    # A point lists its coordinates from the last axis to the first.
    axes = [_taps(node, along(points, rank_of(grid), -1 - d), size) for d, size in enumerate(sizes)]
    total = None
    for corner in itertools.product(*axes):
        term = cast(F.index(x, (positions(shape, 0), positions(shape, 1), *(at for at, _ in corner))), points.dtype)
        for _, weight in corner:
            term = F.multiply(term, weight)
        total = term if total is None else F.add(total, term)
    return cast(total, x.dtype)
