"""The types in which operators compute, and those that they give."""

from __future__ import annotations

import functools
from typing import Any

from kernelgen import te
from kernelgen._core.dtype import FLOAT32, FLOAT64, INT64, UINT64, DType, parse_dtype
from kernelgen._language.tensor import context, promote
from kernelgen._language.tensor.expression import PrimExpr, node_of
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen._language.tensor.type_names import parse_numpy_dtype


def type_of(value: Any) -> DType:
    return buffer_of(value).dtype if isinstance(value, Tensor) else node_of(value).dtype


def cast(value: Any, dtype: object) -> PrimExpr:
    return value.astype(dtype) if isinstance(value, PrimExpr) else te.const(value, dtype)


def common(*dtypes: DType) -> DType:
    """As `np.result_type`: an integer with a float gives a float that holds it. The classic rule gives that float."""
    if any(dtype.is_complex for dtype in dtypes):
        return common(*(dtype.part for dtype in dtypes)).as_complex
    floats = [dtype for dtype in dtypes if dtype.is_float]
    if floats and not context.current().is_classic:
        wide = [floating(dtype) for dtype in dtypes if dtype.is_integer and dtype.bits > 8]
        return functools.reduce(promote.common_type, floats + wide)
    return functools.reduce(promote.common_type, dtypes)


def floating(dtype: DType) -> DType:
    """The type of a math function's result: a float that holds every value of a small integer."""
    return dtype if dtype.is_inexact else (FLOAT32 if dtype.bits <= 16 else FLOAT64).with_lanes(dtype.lanes)


def quotient(dtype: DType) -> DType:
    """The type of a true quotient or a mean."""
    return dtype if dtype.is_inexact else FLOAT64.with_lanes(dtype.lanes)


def total(dtype: DType) -> DType:
    """The type of a sum or a product of many."""
    return dtype if dtype.is_inexact else (UINT64 if dtype.kind == "uint" else INT64).with_lanes(dtype.lanes)


def working(dtype: DType) -> DType:
    """The type of intermediate values, so that a 16-bit result is rounded once."""
    return FLOAT32.with_lanes(dtype.lanes) if dtype.is_small_float else dtype


def parsed(dtype: object) -> DType:
    return parse_dtype(dtype) if context.current().is_classic or context.is_in_element() else parse_numpy_dtype(dtype)


def chosen(dtype: object, default: DType) -> DType:
    return default if dtype is None else parsed(dtype)
