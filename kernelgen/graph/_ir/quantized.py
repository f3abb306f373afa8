"""The operators of quantised models. Each is one call, so that passes can recognise it.

A scale or a zero point is None, a scalar, or a tensor of the operand's rank. Along each axis, it has one element for
all of the operand's, or else one for each `blocks[axis]` of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen import ops, te
from kernelgen._core.dtype import parse_dtype
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops._call import OpCall
from kernelgen.ops._joining import padded
from kernelgen.ops._sizes import Size, ceildiv, same, shape_of
from kernelgen.ops.nn._windows import windows

# The names of two kinds of stage that a build looks for, to choose what is stored.
QUANTIZE, INTEGER_PADDING = "quantize", "conv_codes"


def _reader(call: OpCall, parameter: Any, x: Tensor, blocks: Sequence[int] | None, absent: int) -> Any:
    """A function of an element's indices and a dtype, which gives that element's scale or zero point."""
    if parameter is None:
        return lambda indices, dtype: te.const(absent, dtype)
    if parameter.ndim not in (0, x.ndim):
        call.refuse(f"A scale or a zero point must have one element, or one axis, or {x.ndim} axes.")
    axes = list(zip(shape_of(parameter), shape_of(x), blocks or [1] * x.ndim, strict=False))
    for own, size, block in axes:
        if not same(own, 1):
            call.require(own, "eq", ceildiv(size, block), "There are {0} scales or zero points where {1} are needed.")

    def read(indices: Sequence[Any], dtype: str) -> Any:
        at = [0 if same(own, 1) else i // block for (own, _, block), i in zip(axes, indices, strict=False)]
        return parameter(*at).astype(dtype)

    return read


def dequantize(x: Any, scale: Any, zero: Any, dtype: str, blocks: Sequence[int] | None = None) -> Tensor:
    """`(x - zero) * scale`. Without a scale, it is the difference in int32."""
    call = OpCall("dequantize")
    scale_at, zero_at = _reader(call, scale, x, blocks, 1), _reader(call, zero, x, blocks, 0)

    def element(*i: Any) -> Any:
        centered = x(*i).astype("int32") - zero_at(i, "int32")
        return (centered if scale is None else centered.astype("float32") * scale_at(i, "float32")).astype(dtype)

    return call.compute(shape_of(x), element)


def quantize(
    x: Any,
    scale: Any,
    zero: Any,
    dtype: str,
    blocks: Sequence[int] | None = None,
    bits: int | None = None,
    precision: str = "float32",
) -> Tensor:
    """`round(x / scale) + zero`, held within the range of `dtype`, or of its lowest `bits`."""
    call, kind = OpCall(QUANTIZE), parse_dtype(dtype)
    scale_at, zero_at = _reader(call, scale, x, blocks, 1), _reader(call, zero, x, blocks, 0)
    low, high = (int(limit) >> (kind.bits - (bits or kind.bits)) for limit in kind.limits)
    wide = "float64" if precision == "float64" or kind.bits > 16 else "float32"

    def element(*i: Any) -> Any:
        real = x(*i).astype(precision)
        real = real if scale is None else real / scale_at(i, precision)
        shifted = te.round(real.astype(wide)) + zero_at(i, wide)
        return te.min(te.max(shifted, low), high).astype(dtype)

    return call.compute(shape_of(x), element)


def unpack(packed: Any, bits: int, length: Size, dtype: str) -> Tensor:
    """The first `length` integers of each row of bytes, which hold them from their low bits up."""
    count, sign = 8 // bits, (dtype == "int8") << (bits - 1)

    def element(*i: Any) -> Any:
        byte = packed(*i[:-1], i[-1] // count).astype("int32")
        code = (byte >> (i[-1] % count * bits).astype("int32")) & (2**bits - 1)
        return ((code ^ sign) - sign).astype(dtype)

    return OpCall("unpack").compute((*shape_of(packed)[:-1], length), element)


def unpack_array(packed: Any, bits: int, length: int, dtype: str) -> Any:
    """The same in NumPy."""
    fields = np.stack([(packed << (8 - bits - shift)).view(dtype) >> (8 - bits) for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], -1)[..., :length]


def pack(codes: Any, bits: int) -> Any:
    """The inverse of `unpack_array`, in the dtype of the integers."""
    count = 8 // bits
    whole = np.pad(codes.view(np.uint8), [*[(0, 0)] * (codes.ndim - 1), (0, -codes.shape[-1] % count)]) & (2**bits - 1)
    fields = [whole[..., field::count] << field * bits for field in range(count)]
    return np.ascontiguousarray(np.bitwise_or.reduce(fields)).view(codes.dtype)


def value_range(x: Any) -> tuple[Tensor, Tensor]:
    """The least and the greatest of zero and some float32 elements, in one pass.

    Their bits are compared, which is quicker. The most negative has the greatest as a uint32, and the most positive as
    an int32.
    """
    both = te.comm_reducer(
        lambda a, b: (te.max(a[0], b[0]), te.max(a[1], b[1])),
        lambda low, high: (te.const(2**31, low), te.const(0, high)),
        "range",
    )
    x = x if x.ndim else ops.ravel(x)
    axes = [te.reduce_axis((0, size), f"k{d}") for d, size in enumerate(shape_of(x))]
    bits = tuple(te.reinterpret(dtype, x(*axes)) for dtype in ("uint32", "int32"))
    low, high = te.compute((), lambda: both(bits, axis=axes), name="range")
    return ops.reinterpret(low, "float32"), ops.reinterpret(high, "float32")


def integer_conv(x: Any, w: Any, fill: Any, strides: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    """Sums in int32, over an input that is padded with `fill`, the integer that stands for zero."""
    call = OpCall("conv")
    slides = windows(call, shape_of(x)[2:], shape_of(w)[2:], strides, padding, dilation)
    source = padded(call, x, [(0, 0), (0, 0), *((s.before, s.after) for s in slides)], fill, name=INTEGER_PADDING)
    return ops.nn.conv(source, w, strides, 0, dilation, groups, out_dtype="int32")
