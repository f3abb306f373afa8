"""Linear quantization to integers of 4 bits or more. A build turns the products among these into integer kernels."""

from __future__ import annotations

from typing import Any

from kernelgen.graph._ir import quantized
from kernelgen.graph._ir.expr import call
from kernelgen.graph._onnx.folding import F, cast, scalar
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.operators.windows import convolve
from kernelgen.graph._onnx.reading import FOUR_BITS, dtype_of
from kernelgen.graph._onnx.values import FourBits, Value, expression_of, rank_of, shape_of
from kernelgen.ops._sizes import product, replaced, same


def spread(parameter: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point, as a scalar or with the rank of `x`."""
    if parameter is None:
        return None
    shape, ones = shape_of(parameter), [1] * rank_of(x)
    if same(product(shape), 1):
        return F.reshape(parameter, ())
    if not -len(ones) <= axis < len(ones):
        raise ValueError(f"there is no axis {axis} among {len(ones)} dimensions.")
    return F.reshape(parameter, (*ones[len(shape) :], *shape) if shape[1:] else replaced(ones, axis % len(ones), -1))


def _applied(define: Any, x: Value, scale: Value, zero: Value, dtype: str, axis: int, block: int, *more: Any) -> Value:
    x, scale, zero = (each.widened() if isinstance(each, FourBits) else each for each in (x, scale, zero))
    operands = [x, spread(scale, x, axis), spread(zero, x, axis)]
    blocks = replaced([1] * rank_of(x), axis % rank_of(x), block) if block and rank_of(operands[1]) else None
    return call(define, *map(expression_of, operands), dtype, blocks, *more)


def dequantized(x: Value, scale: Value, zero: Value, axis: int = 1, block: int = 0, dtype: str | None = None) -> Value:
    dtype = dtype or ("int32" if scale is None else scale.dtype)
    return _applied(quantized.dequantize, x, scale, zero, dtype, axis, block)


def requantized(real: Value, scale: Value, zero: Value, dtype: str, axis: int = 1) -> Value:
    return _applied(quantized.quantize, real, scale, zero, dtype, axis, 0)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(node: Node, x: Value, scale: Value, zero: Value) -> Value:
    code = node["output_dtype"]
    dtype = zero.dtype if zero is not None else FOUR_BITS.get(code) or dtype_of(code) if code else "uint8"
    precision = dtype_of(node["precision"]) if node["precision"] else "float64" if "int" in scale.dtype else "float32"
    bits, place = 4 if dtype in FOUR_BITS.values() else None, (node.attributes.get("axis", 1), node["block_size"])
    codes = _applied(quantized.quantize, x, scale, zero, dtype[:-1] + "8" if bits else dtype, *place, bits, precision)
    return FourBits(codes, dtype, shape_of(codes)) if bits else codes


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(node: Node, x: Value, scale: Value, zero: Value) -> Value:
    dtype = dtype_of(node["output_dtype"]) if node["output_dtype"] else None
    return dequantized(x, scale, zero, node.attributes.get("axis", 1), node["block_size"], dtype)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, x: Value) -> Value:
    """A tensor of zeros has the scale 1, as in ONNX Runtime. The specification's own body would divide by zero."""
    low, high = call(quantized.value_range, expression_of(cast(x, "float32")))
    scale = F.where(F.equal(low, high), scalar(1, "float32"), F.divide(F.subtract(high, low), 255.0))
    zero = requantized(F.negative(low), scale, None, "uint8")
    return requantized(x, scale, zero, "uint8"), scale, zero


@converts("MatMulInteger")
def integer_matmul(node: Node, a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    return F.matmul(dequantized(a, None, a_zero, -2), dequantized(b, None, b_zero, -1))


@converts("ConvInteger")
def _integer_convolution(node: Node, x: Value, w: Value, x_zero: Value, w_zero: Value, bias: Value = None) -> Value:
    return convolve(node, dequantized(x, None, x_zero, 1), dequantized(w, None, w_zero, 0), bias)


@converts("QLinearMatMul", "QLinearConv")
def _quantized_product(node: Node, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero, *bias = inputs
    if node.operator == "QLinearConv":
        total, rows, columns = _integer_convolution(node, a, b, a_zero, b_zero, *bias), 1, 1
    else:
        total, rows, columns = integer_matmul(node, a, b, a_zero, b_zero), -2, -1
    factor = F.multiply(spread(a_scale, total, rows), spread(b_scale, total, columns))
    factor = F.divide(factor, spread(scale, total, rows))
    return requantized(F.multiply(cast(total, "float32"), factor), None, zero, zero.dtype, rows)
