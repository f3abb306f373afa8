"""Broadcasting: how a function of scalars becomes a function of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelgen import te
from kernelgen._core.dtype import BOOL, FLOAT32, FLOAT64, DType
from kernelgen._language.tensor import context, promote
from kernelgen._language.tensor.expression import (
    PrimExpr,
    constant_of,
    expr_of,
    held_node,
    is_whole_beside,
    node_of,
    operand,
    uses_an_axis,
)
from kernelgen._language.tensor.gradients import differentiated_as
from kernelgen._language.tensor.scalars import Element, HostScalar, MixedElement, WeakElement, is_known_now, unwrapped
from kernelgen._language.tensor.tensor import Tensor, memory_of, unshared
from kernelgen._language.tensor.whole import UsuallyTensor, Whole, held_type, is_array
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._masks import Masked, unmasked
from kernelgen.ops._promotion import common_type, is_plain_expression, kind_of, promoted
from kernelgen.ops._sizes import broadcast_read, shape_of


def is_scalar(value: object) -> bool:
    return isinstance(value, PrimExpr) or promote.number(value) is not None


def _is_bare(value: object) -> bool:
    """Whether a scalar takes the type of what it meets."""
    return promote.bare_number(operand(value)) is not None


def elementwise(name: str, function: Callable[..., Any], *operands: object) -> Any:
    """The tensor of `function` at each element of the broadcast operands. Scalars alone give an expression."""
    if found := unmasked(operands):
        return found[0].like(elementwise(name, function, *found[1]))
    are_scalars = all(is_scalar(x) or (isinstance(x, Whole) and not is_whole_beside(x, *operands)) for x in operands)
    if are_scalars and (not context.stands_for_arrays() or any(map(uses_an_axis, operands))):
        return function(*(PrimExpr(expr_of(x)) if isinstance(x, Whole) else x for x in operands))
    if are_scalars and not any(isinstance(x, Element) for x in operands):
        return _of_numbers(name, function, operands)
    call = OpCall(name)
    given: list[Any] = [x if is_scalar(x) and not uses_an_axis(x) else call.tensor(x) for x in operands]
    shape = call.broadcast(*(shape_of(x) for x in given if isinstance(x, Tensor)))

    def value_at(i: Sequence[Any], *given: Any) -> Any:
        values, dtypes = _classic(given) if context.current().is_classic else promoted(name, given)
        values = [broadcast_read(x, i) if isinstance(x, Tensor) else x for x in values]
        return function(
            *(x if dtype is None else types.cast(x, dtype) for x, dtype in zip(values, dtypes, strict=True))
        )

    def element(*i: Any) -> Any:
        mixed = next((x for x in given if isinstance(x, MixedElement)), None)
        if mixed is None or context.current().is_classic:
            return value_at(i, *given)
        number = mixed.over_cases(lambda *case: Element(node_of(value_at(i, *case))), *given)
        return number if are_scalars else PrimExpr(node_of(number))

    if are_scalars:
        with context.changed(is_in_element=True):
            return scalar if isinstance(scalar := element(), MixedElement) else Element(node_of(scalar))
    return call.compute(shape, element)


def _of_numbers(name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """In a jitted function, `ops.sqrt(2.0)` is computed by the host, and mixes with tensors as a Python float does."""
    if any(map(is_plain_expression, operands)) or not (
        name == "where" or isinstance(getattr(np, name, None), np.ufunc)
    ):
        return function(*operands)
    result = getattr(np, name)(*operands)
    is_bare = all(kind_of(x) in (int, float, complex, BOOL) for x in operands)
    return result.item() if is_bare else result


def _classic(operands: Sequence[Any]) -> tuple[list[Any], list[DType | None]]:
    """An expression of sizes, such as `n ** -0.5`, mixes with tensors as a Python number would."""
    floats = [held_type(x) for x in operands if isinstance(x, Tensor) and held_type(x).is_float]

    def weak(value: Any) -> Any:
        if isinstance(value, WeakElement):
            others = [held_type(x).scalar for x in operands if isinstance(x, Whole) and not isinstance(x, WeakElement)]
            dtype = common_type([*others, kind_of(value)])
            is_default = dtype == FLOAT64 and others and FLOAT64 not in others
            return value.astype(FLOAT32 if is_default else dtype)
        if not isinstance(value, PrimExpr) or _is_bare(value) or not held_node(value).is_pure:
            return value
        if value.dtype == "int32" and constant_of(value) is not None:
            return int(value)
        if value.dtype == "int32" and floats and isinstance(value, HostScalar):
            return PrimExpr(unwrapped(held_node(value)))
        return value.astype(types.common(*floats).scalar) if value.dtype == "float32" and floats else value

    return [weak(x) if isinstance(x, PrimExpr) else x for x in operands], [None] * len(operands)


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
        is_size = dtype.is_integer and all(held_node(value).is_pure for value in values)
        dtype = FLOAT32 if is_size else types.floating(dtype)
        return function(*(value.astype(types.working(dtype)) for value in values)).astype(dtype)

    return elementwise(name, element, *operands)


def asarray(x: object, dtype: object = None) -> Tensor:
    """A tensor from a tensor, a part of one, a scalar, or a small constant array or list."""
    if dtype is not None and is_scalar(x):
        x = types.cast(x, types.parsed(dtype))
    elif dtype is not None and isinstance(x, list | tuple):
        x = np.asarray(x, types.parsed(dtype).numpy())
    tensor = OpCall("asarray").tensor(x)
    return tensor if dtype is None else converted(tensor, types.parsed(dtype))


def converted(x: Tensor, dtype: DType, name: str = "astype") -> Tensor:
    if types.type_of(x).scalar == dtype.scalar:
        return x
    result = OpCall(name).compute(shape_of(x), lambda *i: x(*i).astype(dtype))
    memory_of(result).is_array = is_array(x)
    return result


def astype(x: object, dtype: object, *, copy: bool = True) -> UsuallyTensor:
    """Converted to another type, as by NumPy. A float that is out of an integer's range gives an unspecified value."""
    if isinstance(x, Masked):
        return x if (full := astype(x.full, dtype, copy=copy)) is x.full else x.like(full)
    if isinstance(x, Element):
        own = x if isinstance(x, MixedElement) else PrimExpr(held_node(x))
        return Element(node_of(own.astype(types.parsed(dtype))))
    if is_scalar(x):
        return types.cast(x, dtype)
    result = converted(tensor := asarray(x), types.parsed(dtype))
    return unshared(result) if copy and result is tensor else result


def copy(x: object) -> Tensor:
    """A new stage with the same values."""
    call = OpCall("copy")
    tensor = call.tensor(x)
    result = call.compute(shape_of(tensor), lambda *i: tensor(*i))
    memory_of(result).is_array = is_array(tensor)
    return result


def where(condition: object, x: object, y: object) -> UsuallyTensor:
    """`x` where `condition` holds, else `y`."""
    return elementwise("where", te.if_then_else, condition, x, y)


def clip(x: object, min: object = None, max: object = None) -> UsuallyTensor:
    """Limited to a range. Either end may be None."""
    limits = [(limit, choose) for limit, choose in ((min, te.max), (max, te.min)) if limit is not None]
    if isinstance(x, Whole | PrimExpr) and isinstance(kind := kind_of(x), DType) and kind.is_integer:
        limits = [(limit, choose) for limit, choose in limits if not _is_beyond(limit, kind, choose is te.min)]

    def element(value: Any, *ends: Any) -> Any:
        for end, (_, choose) in zip(ends, limits, strict=True):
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


def _is_beyond(end: Any, dtype: DType, is_upper: bool) -> bool:
    """As in NumPy, an end that the type cannot reach does nothing."""
    if not (type(end) is int or (isinstance(end, HostScalar) and is_known_now(end) and kind_of(end) is int)):
        return False
    return bool(end > dtype.limits[1] if is_upper else end < dtype.limits[0])
