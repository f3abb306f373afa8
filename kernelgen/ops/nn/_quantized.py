"""Dense layers whose weights are small integers, with a scale for each group of inputs."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import converted
from kernelgen.ops._sizes import same, shape_of, tidy
from kernelgen.ops.nn._layers import bias_add, dense


def _per_byte(call: OpCall, bits: object) -> int:
    if (width := call.integer(bits, "bits")) not in (2, 4, 8):
        call.refuse(f"bits must be 2, 4 or 8, not {width}.")
    return 8 // width


def quantize_weights(
    weight: ArrayLike, bits: int = 8, group_size: int | None = None, symmetric: bool = True
) -> tuple[NDArray[np.int8 | np.uint8], NDArray[np.float32], NDArray[np.uint8] | None]:
    """The packed weight, scales and zero points that `quantized_dense` takes, from an array (outputs, inputs).

    Each weight is rounded to the nearest step of its group, which is a whole row by default. Symmetric groups need no
    zero points, and give None for them. With 8 bits they are `int8`. This runs at once, in NumPy.
    """
    call = OpCall("quantize_weights")
    per_byte, values = _per_byte(call, bits), np.asarray(weight, np.float32)
    if values.ndim != 2 or not values.size or not np.isfinite(values).all():
        call.refuse("The weight must be a matrix of finite numbers, and not empty.")
    (outputs, inputs), top, middle = values.shape, 2**bits - 1, 2 ** (bits - 1)
    size = inputs if group_size is None else min(call.integer(group_size, "group_size", 1), inputs)
    groups = np.pad(values, [(0, 0), (0, -inputs % size)]).reshape(outputs, -1, size)
    low, high = groups.min(-1, keepdims=True, initial=0), groups.max(-1, keepdims=True, initial=0)
    scales = np.maximum(-low / middle, high / (middle - 1)) if symmetric else high / top - low / top
    steps = np.where(scales > 0, scales, 1)
    zeros = middle if symmetric else np.clip(np.rint(-low / steps), 0, top)
    levels = np.clip(np.rint(groups / steps) + zeros, 0, top).astype(np.uint8).reshape(outputs, -1)[:, :inputs]
    levels = np.pad(levels, [(0, 0), (0, -inputs % per_byte)])
    packed = np.bitwise_or.reduce([levels[:, field::per_byte] << field * bits for field in range(per_byte)])
    packed = (packed ^ middle).view(np.int8) if symmetric and bits == 8 else packed
    return packed, scales[..., 0], None if symmetric else np.asarray(zeros, np.uint8)[..., 0]


def quantized_dense(
    x: object,
    weight: object,
    scales: object,
    zero_points: object = None,
    bias: object = None,
    *,
    bits: int = 8,
    group_size: int | None = None,
) -> Tensor:
    """`dense`, with the weights `(integer - zero_point) * scale`. `x` is not quantised, and gives the result its type.

    Each row of `weight` holds one output's integers, `8 // bits` to a byte and the first in the lowest bits. It may end
    in padding. They are signed in `int8`, and unsigned in `uint8`. `scales` and `zero_points` have the shape (outputs,
    groups). The zero point is the middle of the range by default, and the groups are equal.
    """
    call = OpCall("quantized_dense")
    data, packed, steps = map(call.tensor, (x, weight, scales))
    zeros, per_byte = None if zero_points is None else call.tensor(zero_points), _per_byte(call, bits)
    if not data.ndim or not types.type_of(data).is_float:
        call.refuse("The input must be floats, with an axis of features.")
    if packed.ndim != 2 or packed.dtype not in ("int8", "uint8"):
        call.refuse("The weight must be a matrix of int8 or uint8.", "quantize_weights makes one.")
    inputs, (outputs, row_bytes), middle = shape_of(data)[-1], shape_of(packed), 2 ** (bits - 1)
    call.require(inputs, "le", row_bytes * per_byte, "There are {0} inputs, but a row holds only {1} weights.")
    for each in (steps, steps if zeros is None else zeros):
        if each.ndim != 2:
            call.refuse("Scales and zero points must have the shape (outputs, groups).")
        call.agree(shape_of(each)[0], outputs, "The numbers of outputs")
        groups = call.agree(shape_of(each)[1], shape_of(steps)[1], "The numbers of groups")
    if group_size is None:
        size = tidy(inputs // call.integer(groups, "Without group_size, the number of groups", 1))
        call.require(inputs, "eq", size * groups, f"{{0}} inputs do not make {groups} equal groups. Give group_size.")
    else:
        size = call.integer(group_size, "group_size", 1)
        call.agree(groups, tidy((inputs + size - 1) // size), "The numbers of scales and of groups in a row")
    inner, is_signed = types.working(types.type_of(data)), packed.dtype == "int8"

    def element(j: Any, k: Any) -> Any:
        level, group = packed(j, k // per_byte).astype("int32"), 0 if same(groups, 1) else k // size
        if per_byte > 1:
            level = (level >> (k % per_byte * bits).astype("int32")) & (2**bits - 1)
            level = (level ^ middle) - middle if is_signed else level
        if zeros is not None:
            value = level.astype(inner) - zeros(j, group).astype(inner)
        else:
            value = (level if is_signed else level - middle).astype(inner)
        return value if same(groups, 1) else value * steps(j, group).astype(inner)

    result = sums = dense(data, call.compute([outputs, inputs], element, "weights"))
    if same(groups, 1):  # one product for each result, and not for each weight
        result = call.compute(shape_of(sums), lambda *i: sums(*i) * steps(i[-1], 0).astype(inner))
    if bias is not None:
        result = bias_add(result, converted(call.tensor(bias), inner), -1)
    return converted(result, types.type_of(data))
