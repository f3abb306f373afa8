"""What each node computes on the host, as a device would: for the simulator, and for whatever a build evaluates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from kernelgen._core.dtype import BFLOAT16, INT64, DType
from kernelgen._core.ir.expr import Const, Op
from kernelgen._core.ir.operations import MEANINGS

# A NumPy scalar where all points agree, else an array with one entry for each point.
Value: TypeAlias = Any
Function: TypeAlias = Callable[..., Value]

_LOGIC = ("and", "or", "not")


def constant(node: Const) -> Value:
    least, greatest = INT64.limits
    # An index beyond 64 bits can only be a bound that nothing reaches.
    return node.dtype.numpy().type(min(max(node.value, least), greatest) if node.dtype.is_index else node.value)


def meaning(node: Op) -> Function:
    if node.name == "select":
        return np.where
    if node.name == "cast":
        return converter(node.args[0].dtype, node.dtype)
    if node.name == "reinterpret":
        return functools.partial(_reinterpret, node.dtype.numpy())
    return _operation(node.name, node.args[0].dtype, node.dtype)


def _operation(name: str, operand: DType, result: DType) -> Function:
    function, dtype = MEANINGS[name], result.numpy()
    if operand.is_small_float and name != "nextafter":
        # float32 has enough bits that rounding its result once more is still exact.
        small = operand.numpy()
        return lambda *args: function(*(a.astype(np.float32) if a.dtype == small else a for a in args)).astype(dtype)
    # NumPy divides and shifts booleans as int8.
    return (lambda *args: function(*args).astype(dtype)) if operand.is_bool and name not in _LOGIC else function


def converter(source: DType, target: DType) -> Function:
    dtype = target.numpy()
    if target == BFLOAT16 and source.bits >= 32:
        return lambda value: _rounded_to_odd(value).astype(dtype)
    if source.is_float and target.is_integer and target.bits < 32:
        return lambda value: value.astype(np.int32).astype(dtype)
    if source.is_small_float:
        return lambda value: value.astype(np.float32).astype(dtype)
    return lambda value: value.astype(dtype)


def _reinterpret(dtype: np.dtype[Any], value: Value) -> Value:
    return np.asarray(value).view(dtype)


def _rounded_to_odd(value: Value) -> Value:
    """A float32 that rounds to fewer bits just as the value itself does."""
    if value.dtype.kind in "iu" and value.itemsize == 8:
        # Without its 11 lowest bits, a long integer is exact as a float64.
        low = value & 0x7FF
        value = np.where((np.abs(value) > 2**53) & (low != 0), (value - low) | 0x800, value)
    double = np.asarray(value, np.float64)
    nearest = double.astype(np.float32)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(double))
    return np.asarray(toward_zero | (nearest != double)).view(np.float32)
