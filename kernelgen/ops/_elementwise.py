"""Broadcasting: how a function of scalars becomes a function of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen import te
from kernelgen._dtype import FLOAT32, DType, Number, parse_dtype
from kernelgen._tensor import promote
from kernelgen._tensor.expression import PrimExpr, operand
from kernelgen._tensor.gradients import differentiated_as
from kernelgen._tensor.tensor import Tensor
from kernelgen._tensor.whole import UsuallyTensor, Whole, uses_an_axis
from kernelgen.ops import _types as types
from kernelgen.ops._call import Call
from kernelgen.ops._sizes import broadcast_read, shape_of


def is_scalar(value: object) -> bool:
    return isinstance(value, PrimExpr) or promote.number(value) is not None


def _is_bare(value: object) -> bool:
    """Whether a scalar takes the type of what it meets."""
    return isinstance(operand(value), Number | promote.WeakFloat)


def elementwise(name: str, function: Callable[..., Any], *operands: object) -> Any:
    """The tensor of `function` at each element of the broadcast operands. Scalars alone give an expression."""
    if all(is_scalar(x) or (isinstance(x, Whole) and not x._is_whole_beside(*operands)) for x in operands):
        return function(*(PrimExpr(x._as_node()) if isinstance(x, Whole) else x for x in operands))
    call = Call(name)
    given: list[Any] = [x if is_scalar(x) and not uses_an_axis(x) else call.tensor(x) for x in operands]
    tensors = [x for x in given if isinstance(x, Tensor)]
    floats = [dtype for dtype in map(types.type_of, tensors) if dtype.is_float]
    given = [weak(x, types.common(*floats) if floats else FLOAT32) for x in given]
    shape = call.broadcast(*map(shape_of, tensors))
    return call.compute(
        shape, lambda *i: function(*(broadcast_read(x, i) if isinstance(x, Tensor) else x for x in given))
    )


def weak(value: Any, dtype: DType) -> Any:
    """An expression of sizes, such as `n ** -0.5`, made to mix with tensors of `dtype` as a Python number would."""
    if not isinstance(value, PrimExpr) or _is_bare(value) or not value._node.is_pure:
        return value
    if value.dtype == "int32" and value._constant() is not None:
        return int(value)
    return value.astype(dtype.scalar) if value.dtype == "float32" else value


def unified(*values: Any) -> list[PrimExpr]:
    """Scalars in the type that they have in common."""
    ordered = sorted(values, key=_is_bare)
    widest = te.const(ordered[0])
    for value in ordered[1:]:
        widest = te.if_then_else(True, widest, value)
    return [types.cast(value, widest.dtype) for value in values]


def in_floats(name: str, function: Callable[..., Any], *operands: object) -> Any:
    """`elementwise` for a formula of floats, whose result is rounded once."""

    def element(*values: Any) -> Any:
        values = tuple(unified(*values))
        dtype = types.type_of(values[0])
        # A size or an axis, as in `sqrt(n)`, should not make everything that it meets float64.
        is_size = dtype.is_integer and all(value._node.is_pure for value in values)
        dtype = FLOAT32 if is_size else types.floating(dtype)
        return function(*(value.astype(types.working(dtype)) for value in values)).astype(dtype)

    return elementwise(name, element, *operands)


def asarray(x: object, dtype: object = None) -> Tensor:
    """A tensor from a tensor, a part of one, a scalar, or a small constant array or list."""
    if dtype is not None and is_scalar(x):
        x = types.cast(x, dtype)
    elif dtype is not None and isinstance(x, list | tuple):
        x = np.asarray(x, parse_dtype(dtype).numpy())
    tensor = Call("asarray").tensor(x)
    return tensor if dtype is None else converted(tensor, parse_dtype(dtype))


def converted(x: Tensor, dtype: DType, name: str = "astype") -> Tensor:
    if types.type_of(x).scalar == dtype.scalar:
        return x
    return Call(name).compute(shape_of(x), lambda *i: x(*i).astype(dtype))


def astype(x: object, dtype: object) -> UsuallyTensor:
    """Converted to another type, as by NumPy. A float that is out of an integer's range gives an unspecified value."""
    return types.cast(x, dtype) if is_scalar(x) else converted(asarray(x), parse_dtype(dtype))


def copy(x: object) -> Tensor:
    """A new stage with the same values."""
    call = Call("copy")
    tensor = call.tensor(x)
    return call.compute(shape_of(tensor), lambda *i: tensor(*i))


def where(condition: object, x: object, y: object) -> UsuallyTensor:
    """`x` where `condition` holds, else `y`."""
    return elementwise("where", te.if_then_else, condition, x, y)


def clip(x: object, min: object = None, max: object = None) -> UsuallyTensor:
    """Limited to a range. Either end may be None."""
    limits = [(limit, choose) for limit, choose in ((min, te.max), (max, te.min)) if limit is not None]

    def element(value: Any, *ends: Any) -> Any:
        for end, (_, choose) in zip(ends, limits, strict=True):
            low, high = types.type_of(value).limits
            # As in NumPy, an end that the type cannot reach does nothing.
            if not (type(end) is int and (end < low if choose is te.max else end > high)):
                value = choose(value, end)
        return value

    def inside_at_the_ends(value: Any, *ends: Any) -> Any:
        for end, (_, choose) in zip(ends, limits, strict=True):
            value = te.if_then_else(value < end if choose is te.max else value > end, end, value)
        return value

    operands = x, *(limit for limit, _ in limits)
    return differentiated_as(
        elementwise("clip", element, *operands), lambda: elementwise("clip", inside_at_the_ends, *operands)
    )
