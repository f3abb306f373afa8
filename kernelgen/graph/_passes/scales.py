"""Folds batch norms, and other constant factors of each channel, into the weights of the layer before them."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from kernelgen import ops
from kernelgen._core.dtype import parse_dtype
from kernelgen.graph._ir.expr import Call, Constant, Expr
from kernelgen.graph._ir.layers import TRANSPOSED, applied, is_call, layer_of
from kernelgen.graph._ir.operator import Operator
from kernelgen.graph._ir.walk import rewrite, use_counts
from kernelgen.ops import nn


def fold_scales(root: Expr) -> Expr:
    old_uses, uses = use_counts(root), Counter[Expr]()

    def change(node: Expr, old: Expr) -> Expr:
        result = (isinstance(node, Call) and _folded(node, uses)) or node
        uses[result] += old_uses[old]
        return result

    return rewrite(root, change)


def _folded(node: Call, uses: Counter[Expr]) -> Expr | None:
    if is_call(node, nn.batch_norm):
        return _batch_norm(node, uses)
    if (scaled := applied(node, ops.multiply)) and scaled.values is not None and scaled.axis is not None:
        return _absorbed(scaled.source, scaled.axis, scaled.values.astype(np.float64), None, uses, node)
    if (shifted := applied(node, ops.add)) and shifted.values is not None and shifted.axis is not None:
        is_second = applied(shifted.source, ops.add) is not None
        return _absorbed(shifted.source, shifted.axis, None, shifted.values, uses, node) if is_second else None
    return None


def _batch_norm(node: Call, uses: Counter[Expr]) -> Expr | None:
    attrs = node.attrs
    x, axis, given = attrs["x"], attrs["axis"] % node.ndim, [attrs[n] for n in ("gamma", "beta", "mean", "variance")]
    is_constant = all(each is None or (isinstance(each, Constant) and each.ndim == 1) for each in given)
    if not is_constant or given[3] is None or not isinstance(x, Expr) or x._type != node._type:
        return None
    if not isinstance(attrs["epsilon"], int | float | np.floating):
        return None
    gamma, beta, mean, variance = (
        np.full(1, default) if each is None else each._values.astype(np.float64)
        for each, default in zip(given, (1.0, 0.0, 0.0, 1.0), strict=True)
    )
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + attrs["epsilon"])
        if folded := _absorbed(x, axis, scale, beta - mean * scale, uses, node):
            return folded
    # The mean is subtracted first, since it may be far larger than the spread.
    inner = "float64" if node.dtype == "float64" else "float32"
    center, factor, shift = (_along(values, axis, node.ndim, inner) for values in (mean, scale, beta))
    value = _call(node, ops.subtract, x if x.dtype == inner else _call(node, ops.astype, x, inner), center)
    value = _call(node, ops.add, _call(node, ops.multiply, value, factor), shift)
    return value if node.dtype == inner else _call(node, ops.astype, value, node.dtype)


def _absorbed(source: Expr, axis: int, scale: Any, shift: Any, uses: Counter[Expr], place: Call) -> Expr | None:
    """`source * scale + shift` as one layer and its bias. None unless it is a layer that nothing else reads."""
    biases = []
    if (biased := applied(source, ops.add)) and biased.values is not None and biased.axis in (axis, None):
        if uses[source] > 1:
            return None
        source, biases = biased.source, [biased.values]
    layer = layer_of(source)
    # In 16 bits, scaled weights could underflow, and the scaled sum or the bias overflow.
    if not layer or layer.channel != axis or not {layer.weight.dtype, source.dtype} <= {"float32", "float64"}:
        return None
    changes: dict[str, Any] = {}
    if (own := layer.call.attrs.get("bias")) is not None:
        if not isinstance(own, Constant):
            return None
        changes, biases = {"bias": None}, [*biases, own._values.reshape(-1)]
    if scale is not None:
        is_grouped = is_call(source, *TRANSPOSED) and layer.call.attrs["groups"] != 1
        if not isinstance(layer.weight, Constant) or is_grouped:
            return None
        weights = layer.weight._values
        with np.errstate(all="ignore"):
            scaled = weights * _along(scale, layer.kernel_layout.index("O"), weights.ndim, layer.weight.dtype)._values
        if not np.isfinite(scaled).all():
            return None
        changes[layer.weight_name] = Constant._sharing(scaled)
    if changes and uses[source] > 1:
        return None
    result = layer.call._changed(**changes) if changes else source
    terms = [bias.astype(np.float64) * (1 if scale is None else scale) for bias in biases]
    terms += [] if shift is None else [shift.astype(np.float64)]
    if not terms:
        return result
    return _call(place, nn.bias_add, result, _along(sum(terms), 0, 1, result.dtype), axis)


def _along(values: Any, axis: int, rank: int, dtype: str) -> Constant:
    return Constant(values.astype(parse_dtype(dtype).numpy()).reshape([-1 if d == axis else 1 for d in range(rank)]))


def _call(place: Call, define: Any, *args: Any) -> Call:
    op = Operator(define)
    return Call._of(op, op.bind(args, {}, place._origin), place._origin._replace(action=op.name))
