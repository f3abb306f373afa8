"""Brings the operands of an operation to one type."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from kernelgen._core.dtype import BOOL, COMPLEX64, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, Number, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var, is_op
from kernelgen.errors import DefinitionError

# A bare Python number has no type until it meets an expression.
Operand = Expr | Number | complex


class WeakFloat(Var):
    """A Python float that is known at the call. Like a bare one, it has no type until it meets an expression."""

    __slots__ = ("rounded",)
    # Gives the variable that holds it in a scalar float type.
    rounded: Callable[[DType], Var]


def bare_number(operand: Operand) -> Number | complex | None:
    """The operand if it has no type yet, or a Python number of the same kind."""
    if not isinstance(operand, Expr):
        return operand
    if is_op(operand, "complex") and isinstance(operand.args[0], WeakFloat):
        return 0j
    return 0.0 if isinstance(operand, WeakFloat) else None


def literal(value: Number | complex, dtype: DType) -> Expr:
    """A constant. An integer must fit its type; a float is rounded to it."""
    if isinstance(value, complex):
        part = dtype.part if dtype.is_complex else FLOAT64
        return make.cast(make.pair(make.constant(value.real, part), make.constant(value.imag, part)), dtype)
    if not dtype.is_inexact and not (dtype.holds(value, value) and value == int(value)):
        least, greatest = dtype.limits
        raise DefinitionError(
            f"{value!r} does not fit {dtype.scalar}, which holds the integers from {least} to {greatest}. "
            "Use .astype to give the other operand a wider type."
        )
    return make.constant(value, dtype)


def number(value: object) -> Operand | None:
    """A Python or NumPy scalar as an operand. NumPy's default types count as bare numbers."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, np.generic) and not isinstance(
        value, np.float64 | np.complex128 | np.int64 | np.bool_ | np.str_
    ):
        return make.constant(value.item(), parse_dtype(value.dtype))
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, Number | complex) else None


def default_type(value: Number | complex) -> DType:
    if isinstance(value, complex):
        return COMPLEX64
    if isinstance(value, bool | float):
        return BOOL if isinstance(value, bool) else FLOAT32
    return next((dtype for dtype in (INT32, INT64) if dtype.holds(value, value)), UINT64)


def typed(operand: Operand) -> Expr:
    if (bare := bare_number(operand)) is not None:
        return convert(operand, default_type(bare))
    assert isinstance(operand, Expr)
    return operand


def convert(operand: Operand, dtype: DType) -> Expr:
    if dtype.is_complex and dtype.lanes > 1:
        raise DefinitionError("A vector type cannot be mixed with complex numbers. Use a tensor of scalars.")
    if not isinstance(operand, Expr):
        return literal(operand, dtype)
    if isinstance(operand, WeakFloat):
        operand = operand.rounded(dtype.part.scalar if dtype.is_inexact else FLOAT64)
    elif bare_number(operand) is not None:
        operand = make.pair(*(convert(part, dtype.part if dtype.is_complex else FLOAT64) for part in operand.args))
    if operand.dtype.lanes not in (1, dtype.lanes):
        raise DefinitionError(f"{operand.dtype} and {dtype} have different numbers of lanes.")
    return make.broadcast(make.cast(operand, dtype), dtype.lanes)


def unify(a: Operand, b: Operand) -> tuple[Expr, Expr]:
    x, y = (side if (number := bare_number(side)) is None else number for side in (a, b))
    if not isinstance(x, Expr) and not isinstance(y, Expr):
        x, y = a, b = typed(a), typed(b)
    if isinstance(x, Expr) and isinstance(y, Expr):
        dtype = common_type(x.dtype.scalar, y.dtype.scalar).with_lanes(max(x.dtype.lanes, y.dtype.lanes))
    else:
        expression, bare = (x, y) if isinstance(x, Expr) else (y, x)
        assert isinstance(expression, Expr) and not isinstance(bare, Expr)
        dtype = expression.dtype
        if dtype.is_bool or (isinstance(bare, float | complex) and not dtype.is_inexact):
            dtype = default_type(bare).with_lanes(dtype.lanes)
        dtype = dtype.as_complex if isinstance(bare, complex) else dtype
    return convert(a, dtype), convert(b, dtype)


def common_type(a: DType, b: DType) -> DType:
    if a == b or b.is_bool:
        return a
    if a.is_bool:
        return b
    if a.is_complex or b.is_complex:
        return common_type(a.part, b.part).as_complex
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.is_float:
        return FLOAT32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    if a.kind == b.kind:
        return max(a, b, key=lambda dtype: dtype.bits)
    signed, unsigned = (a, b) if a.kind == "int" else (b, a)
    return FLOAT64 if unsigned.bits == 64 else DType("int", max(signed.bits, 2 * unsigned.bits))
