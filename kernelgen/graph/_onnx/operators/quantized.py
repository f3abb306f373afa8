"""Linear quantization to integers of 8 bits or more."""

from __future__ import annotations

from kernelgen._core.dtype import parse_dtype
from kernelgen.graph._onnx.folding import F, along, cast
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.operators.windows import convolve
from kernelgen.graph._onnx.reading import dtype_of
from kernelgen.graph._onnx.values import Value, rank_of, shape_of
from kernelgen.ops._sizes import product, replaced, same


def _spread(parameter: Value, x: Value, axis: int, block: int | None = None) -> Value:
    """A scale or a zero point, shaped to be broadcast against `x`."""
    if same(product(shape_of(parameter)), 1):
        return F.reshape(parameter, ())
    axis %= rank_of(x)
    if block:
        return along(F.repeat(parameter, block, axis), axis, slice(shape_of(x)[axis]))
    return parameter if rank_of(parameter) > 1 else F.reshape(parameter, replaced([1] * rank_of(x), axis, -1))


def _centered(x: Value, zero: Value, axis: int, block: int | None = None) -> Value:
    wide = cast(x, "int32")
    return wide if zero is None else F.subtract(wide, cast(_spread(zero, x, axis, block), "int32"))


def _saturated(real: Value, zero: Value, dtype: str) -> Value:
    rounded = F.round(real if real.dtype == "float64" else cast(real, "float32"))
    shifted = rounded if zero is None else F.add(rounded, cast(zero, rounded.dtype))
    return cast(F.clip(shifted, *map(float, parse_dtype(dtype).limits)), dtype)


@converts("QuantizeLinear")
def _quantize(node: Node, x: Value, scale: Value, zero: Value) -> Value:
    axis, block = node.attributes.get("axis", 1), node["block_size"]
    dtype = zero.dtype if zero is not None else dtype_of(node["output_dtype"]) if node["output_dtype"] else "uint8"
    precision = dtype_of(node["precision"]) if node["precision"] else "float64" if "int" in scale.dtype else scale.dtype
    real = F.divide(cast(x, precision), cast(_spread(scale, x, axis, block), precision))
    return _saturated(real, None if zero is None else _spread(zero, x, axis, block), dtype)


@converts("DequantizeLinear")
def _dequantize(node: Node, x: Value, scale: Value, zero: Value) -> Value:
    axis, block = node.attributes.get("axis", 1), node["block_size"]
    real = F.multiply(cast(_centered(x, zero, axis, block), "float32"), _spread(scale, x, axis, block))
    return cast(real, dtype_of(node["output_dtype"]) if node["output_dtype"] else scale.dtype)


@converts("MatMulInteger")
def _integer_matmul(node: Node, a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    return F.matmul(_centered(a, a_zero, -2), _centered(b, b_zero, -1))


@converts("ConvInteger")
def _integer_convolution(node: Node, x: Value, w: Value, x_zero: Value, w_zero: Value, bias: Value = None) -> Value:
    return convolve(node, _centered(x, x_zero, 1), _centered(w, w_zero, 0), bias)


@converts("QLinearMatMul", "QLinearConv")
def _quantized_product(node: Node, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero, *bias = inputs
    if node.operator == "QLinearConv":
        total, rows, columns = _integer_convolution(node, a, b, a_zero, b_zero, *bias), 1, 1
    else:
        total, rows, columns = _integer_matmul(node, a, b, a_zero, b_zero), -2, -1
    factor = F.multiply(_spread(a_scale, total, rows), _spread(b_scale, total, columns))
    factor = F.divide(factor, _spread(scale, total, rows))
    return _saturated(F.multiply(cast(total, "float32"), factor), _spread(zero, total, rows), zero.dtype)
