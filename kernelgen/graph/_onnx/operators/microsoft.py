"""The nodes of ONNX Runtime's own domain that its quantisers write."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx import helper
from onnx.defs import OpSchema

from kernelgen.graph._ir import quantized
from kernelgen.graph._ir.expr import call
from kernelgen.graph._onnx.folding import F, along, cast, scalar
from kernelgen.graph._onnx.node import CONVERTERS, Node, converts
from kernelgen.graph._onnx.operators.quantized import dequantized, requantized, spread
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.values import FourBits, Value, expression_of, is_float, rank_of, shape_of
from kernelgen.ops._sizes import ceildiv

DOMAIN = "com.microsoft"
# The onnx package has none for this domain.
SCHEMAS: dict[str, OpSchema] = {}

_KINDS, _TYPES = OpSchema.FormalParameterOption, OpSchema.AttrType
_REQUIRED_INT, _REQUIRED_INTS, _INTS = (_TYPES.INT, True), (_TYPES.INTS, True), (_TYPES.INTS, False)


def _declare(operator: str, inputs: str, **attributes: Any) -> str:
    """An input that ends in ? is optional, and one that ends in * is variadic. An attribute is given by its default."""
    formals = [
        OpSchema.FormalParameter(
            name.rstrip("?*"),
            f"T{position}",
            param_option={"?": _KINDS.Optional, "*": _KINDS.Variadic}.get(name[-1], _KINDS.Single),
            is_homogeneous=False,
        )
        for position, name in enumerate(inputs.split())
    ]
    declared = [
        OpSchema.Attribute(name, given[0], required=given[1])
        if isinstance(given, tuple)
        else OpSchema.Attribute(name, helper.make_attribute(name, given))
        for name, given in attributes.items()
    ]
    types = [(formal.type_str, ["tensor(float)"], "") for formal in formals]
    output = OpSchema.FormalParameter("y", "T0")
    SCHEMAS[operator] = OpSchema(
        operator, DOMAIN, 1, inputs=formals, outputs=[output], type_constraints=types, attributes=declared
    )
    return f"{DOMAIN}.{operator}"


_declare("QuantizeLinear", "x scale zero?", axis=1)
_declare("DequantizeLinear", "x scale zero?", axis=1)
_UNARY, _BINARY = "x x_scale x_zero? y_scale y_zero?", "a a_scale a_zero? b b_scale b_zero? y_scale y_zero?"
_WINDOW = {"kernel_shape": _REQUIRED_INTS, "strides": _INTS, "pads": _INTS, "auto_pad": "NOTSET", "ceil_mode": 0}


def _between_integers(node: Node, operands: Any, scale: Value, zero: Value, *plain: Value) -> Value:
    """The standard operator of the same name, on operands that each come with a scale and a zero point."""
    reals = [dequantized(*operands[first : first + 3]) for first in range(0, len(operands), 3)]
    name, is_last = node.operator.removeprefix("QLinear"), node["channels_last"]
    standard = replace(node, operator=name, version=node["opset"] or 13, inputs={})
    result = CONVERTERS[name](standard, *plain, *(F.moveaxis(x, -1, 1) if is_last else x for x in reals))
    return requantized(F.moveaxis(result, 1, -1) if is_last else result, scale, zero, operands[0].dtype)


@converts(
    _declare("QLinearAdd", _BINARY),
    _declare("QLinearMul", _BINARY),
    _declare("QLinearSigmoid", _UNARY),
    _declare("QLinearLeakyRelu", _UNARY, alpha=0.01),
    _declare("QLinearSoftmax", _UNARY, axis=-1, opset=_REQUIRED_INT),
    _declare("QLinearGlobalAveragePool", _UNARY, channels_last=0),
    _declare("QLinearAveragePool", _UNARY, channels_last=0, count_include_pad=0, **_WINDOW),
)
def _quantized_operator(node: Node, *inputs: Value) -> Value:
    return _between_integers(node, inputs[:-2], *inputs[-2:])


@converts(_declare("QLinearWhere", "condition a a_scale a_zero b b_scale b_zero y_scale y_zero"))
def _where(node: Node, condition: Value, *inputs: Value) -> Value:
    return _between_integers(node, inputs[:-2], inputs[-2], inputs[-1], condition)


@converts(_declare("QLinearConcat", "y_scale y_zero inputs*", axis=_REQUIRED_INT))
def _concatenate(node: Node, scale: Value, zero: Value, *inputs: Value) -> Value:
    return _between_integers(node, inputs, scale, zero)


@converts(_declare("QGemm", "a a_scale a_zero b b_scale b_zero c? y_scale? y_zero?", alpha=1.0, transA=0, transB=0))
def _gemm(node: Node, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, c, scale, zero = inputs
    rows = dequantized(F.matrix_transpose(a) if node["transA"] else a, None, a_zero, 0)
    columns = dequantized(b, None, b_zero, 0 if node["transB"] else 1)
    total = (F.nn.dense if node["transB"] else F.matmul)(rows, columns)
    total = cast(total if c is None else F.add(total, c), "float32")
    factor = F.multiply(F.multiply(spread(a_scale, total, 0), node["alpha"]), spread(b_scale, total, 1))
    if scale is None:
        return F.multiply(total, factor)
    real = F.multiply(total, F.divide(factor, spread(scale, total, 0)))
    return requantized(real, None, zero, (a if zero is None else zero).dtype)


def _unpacked(packed: Value, bits: int, length: int) -> Value:
    """Along the last axis."""
    if packed.dtype != "uint8" or shape_of(packed)[-1] * 8 < length * bits:
        raise ValueError(f"{length} integers of {bits} bits are not in rows of {shape_of(packed)[-1]} {packed.dtype}.")
    if bits == 8:
        return along(packed, rank_of(packed) - 1, slice(length) if shape_of(packed)[-1] > length else slice(None))
    return call(quantized.unpack, expression_of(packed), bits, length, "uint8")


@converts(
    _declare(
        "MatMulNBits",
        "a b scales zeros? g_idx? bias?",
        **dict.fromkeys(["K", "N", "block_size"], _REQUIRED_INT),
        bits=4,
        accuracy_level=0,
        weight_prepacked=0,
    )
)
def _few_bits(node: Node, a: Value, b: Value, scales: Value, zeros: Value, order: Value, bias: Value) -> Value:
    """`accuracy_level` only allows a runtime to round the activations."""
    if order is not None or node["weight_prepacked"] or (zeros is not None and is_float(zeros)):
        raise Unsupported("g_idx, weight_prepacked, or zero points that are floats")
    bits, block = node.choice("bits", {2: 2, 4: 4, 8: 8}), node["block_size"]
    codes, groups = _unpacked(F.reshape(b, (node["N"], -1)), bits, node["K"]), ceildiv(node["K"], block)
    middle = scalar(2 ** (bits - 1), "uint8")
    zero = middle if zeros is None else _unpacked(F.reshape(zeros, (node["N"], -1)), bits, groups)
    result = F.nn.dense(a, dequantized(codes, F.reshape(scales, (node["N"], groups)), zero, 1, block))
    return result if bias is None else F.add(result, bias)


@converts(
    _declare(
        "GatherBlockQuantized", "data indices scales zeros?", bits=4, block_size=128, quantize_axis=1, gather_axis=0
    )
)
def _gather(node: Node, data: Value, indices: Value, scales: Value, zero: Value) -> Value:
    axis = node.axis(rank_of(data), node["quantize_axis"])
    if not isinstance(data, FourBits):
        if axis != rank_of(data) - 1:
            raise Unsupported("bytes that are quantised along another axis than the last")
        bits = node.choice("bits", {2: 2, 4: 4, 8: 8})
        data = _unpacked(data, bits, shape_of(data)[-1] * 8 // bits)
        zero = scalar(2 ** (bits - 1), "uint8") if zero is None else _unpacked(zero, bits, shape_of(scales)[-1])
    table = dequantized(data, scales, zero, axis, node["block_size"])
    return CONVERTERS["Gather"](
        replace(node, operator="Gather", attributes={"axis": node["gather_axis"]}), table, indices
    )
