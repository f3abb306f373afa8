"""Products, softmax and normalisation."""

from __future__ import annotations

from typing import Any

from kernelgen import ops
from kernelgen.graph._ir.expr import call
from kernelgen.graph._onnx.folding import F, cast, scalar
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.reading import dtype_of
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.values import Value, expression_of, is_float, rank_of, shape_of
from kernelgen.ops._sizes import product, tidy


@converts("MatMul")
def _matmul(node: Node, a: Value, b: Value) -> Value:
    return F.matmul(a, b)


@converts("Einsum")
def _einsum(node: Node, *operands: Value) -> Value:
    return F.einsum(node["equation"], *operands)


@converts("Gemm")
def _gemm(node: Node, a: Value, b: Value, c: Value) -> Value:
    if rank_of(b) != 2 or (rank_of(a) != 2 and node.version < 29):
        node.reject(f"It cannot multiply operands of the shapes {shape_of(a)} and {shape_of(b)}.")

    def scaled(x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        if is_float(x) or factor.is_integer():
            return F.multiply(x, factor if is_float(x) else scalar(int(factor), x.dtype))
        return F.multiply(cast(x, "float64"), factor)

    rows = F.matrix_transpose(a) if node["transA"] and rank_of(a) > 1 else a
    result = scaled(F.nn.dense(rows, b) if node["transB"] else F.matmul(rows, b), node["alpha"])
    return cast(result if c is None or node["beta"] == 0 else F.add(result, scaled(c, node["beta"])), a.dtype)


def _trailing_axes(node: Node, x: Value) -> tuple[int, ...]:
    return tuple(range(node.axis(rank_of(x)), rank_of(x)))


def softmax_by_steps(x: Any, axes: tuple[int, ...]) -> Any:
    """Each step is rounded to float16, as ONNX's own cases expect, but for a sum that would overflow."""
    powers = ops.exp(x - ops.max(x, axes, keepdims=True))
    total = ops.sum(powers, axes, "float32", keepdims=True)
    rounded = total.astype(x.dtype)
    return (powers / ops.where(ops.isinf(rounded), total, rounded)).astype(x.dtype)


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node, x: Value) -> Value:
    # Before opset 13, the axes from `axis` on count as one.
    axes = (node.axis(rank_of(x)),) if node.version >= 13 else _trailing_axes(node, x)
    if node.operator == "Softmax" and x.dtype == "float16":
        return call(softmax_by_steps, expression_of(x), axes)
    if node.operator != "Hardmax":
        return (F.nn.softmax if node.operator == "Softmax" else F.nn.log_softmax)(x, axes if axes[1:] else axes[0])
    sizes = [size if d in axes else 1 for d, size in enumerate(shape_of(x))]
    places = F.reshape(F.arange(product(sizes)), sizes)
    return cast(F.equal(places, F.argmax(x, axes, keepdims=True)), x.dtype)


@converts("LayerNormalization")
def _layer_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    axes = _trailing_axes(node, x)
    result = F.nn.layer_norm(x, scale, bias, axes if axes[1:] else axes[0], node["epsilon"])
    if not any(node.outputs[1:]):
        return result
    stashed = cast(x, dtype_of(node["stash_type"]))
    variance = F.var(stashed, axes, keepdims=True)
    return result, F.mean(stashed, axes, keepdims=True), F.rsqrt(F.add(variance, node["epsilon"]))


@converts("RMSNormalization")
def _rms_norm(node: Node, x: Value, scale: Value) -> Value:
    return cast(F.nn.rms_norm(x, scale, _trailing_axes(node, x), node["epsilon"]), scale.dtype)


@converts("InstanceNormalization")
def _instance_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    return F.nn.instance_norm(x, scale, bias, 1, node["epsilon"])


@converts("GroupNormalization")
def _group_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    groups = node["num_groups"]
    if node.version < 21:  # there is one value for each group
        scale, bias = (F.repeat(vector, tidy(shape_of(x)[1] // groups)) for vector in (scale, bias))
    return F.nn.group_norm(x, groups, scale, bias, 1, node["epsilon"])


@converts("BatchNormalization")
def _batch_norm(node: Node, x: Value, scale: Value, bias: Value, mean: Value, variance: Value) -> Value:
    if node["spatial"] == 0 or (node.version < 14 and any(node.outputs[1:])):
        raise Unsupported("spatial=0" if node["spatial"] == 0 else "training before opset 14")
    shape = shape_of(x)
    x = x if shape[1:] else F.expand_dims(x, 1)
    if not node["training_mode"]:
        return F.reshape(batch_norm(x, scale, bias, mean, variance, node["epsilon"]), shape)
    axes, kept = (0, *range(2, rank_of(x))), node["momentum"]
    own = F.mean(x, axes), F.var(x, axes)
    running = [
        cast(F.add(F.multiply(old, kept), F.multiply(new, 1 - kept)), old.dtype)
        for old, new in zip((mean, variance), own, strict=True)
    ]
    return F.reshape(batch_norm(x, scale, bias, *own, node["epsilon"]), shape), *running


def batch_norm(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    return F.nn.batch_norm(x, scale, bias, mean, variance, 1, epsilon)


@converts("LpNormalization")
def _lp_norm(node: Node, x: Value) -> Value:
    norm = F.norm(x, node["p"], node.axis(rank_of(x)), True)
    return F.where(F.equal(norm, 0), 0.0, F.divide(x, norm))


@converts("LRN")
def _local_response_norm(node: Node, x: Value) -> Value:
    size, (batch, channels, *rest) = node["size"], shape_of(x)
    squares = F.reshape(F.square(x), (batch, 1, channels, product(rest)))
    means = F.nn.avg_pool2d(squares, (size, 1), 1, [((size - 1) // 2, size // 2), (0, 0)])
    factor = F.power(F.add(F.multiply(F.reshape(means, shape_of(x)), node["alpha"]), node["bias"]), -node["beta"])
    return F.multiply(x, factor)
