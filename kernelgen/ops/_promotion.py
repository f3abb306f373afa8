"""NumPy 2's rules for the types in which an element-wise function takes its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen._core.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, parse_dtype
from kernelgen._language.tensor import context, promote
from kernelgen._language.tensor.expression import PrimExpr, constant_of, expr_of, held_node
from kernelgen._language.tensor.scalars import Element, HostScalar, WeakElement, example_of, unwrapped
from kernelgen._language.tensor.whole import Whole, held_type
from kernelgen.errors import DefinitionError
from kernelgen.ops import _types as types
from kernelgen.ops._sizes import tidy

# A type, or the class of a Python number, which takes the type of what it meets if that is of its kind.
Kind = DType | type[int] | type[float] | type[complex]

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def kind_of(value: Any) -> Kind:
    if isinstance(value, HostScalar | WeakElement):
        value = example_of(value)
    if isinstance(value, Whole | PrimExpr):
        return held_type(value).scalar
    if isinstance(value, np.generic | np.ndarray):
        return parse_dtype(value.dtype)
    return (
        BOOL if isinstance(value, bool) else next((kind for kind in (int, complex) if isinstance(value, kind)), float)
    )


def alone(value: Any) -> Any:
    """A scalar in the type that NumPy gives it where it meets no other."""
    kind = kind_of(value)
    if context.current().is_classic or is_plain_expression(value):
        return value
    return types.cast(value, UINT64 if type(value) is int and value >= 2**63 else common_type([kind]))


def is_plain_expression(value: Any) -> bool:
    return isinstance(value, PrimExpr) and not isinstance(value, Element | HostScalar)


def promoted(name: str, operands: Sequence[Any]) -> tuple[list[Any], list[DType | None]]:
    """The operands, and the type to which each is to be converted, if any."""
    meets_floats = any(isinstance(x, Whole) and held_type(x).is_inexact for x in operands)
    values, kinds = map(list, zip(*(_as_number(x, meets_floats) for x in operands), strict=True))
    if name == "where":
        return values, [None, *[common_type(kinds[1:])] * 2]
    ufunc = getattr(np, name, None)
    loop: list[Any] = _loop(ufunc, kinds) if isinstance(ufunc, np.ufunc) else [common_type(kinds)] * len(kinds)
    if name == "isclose":
        loop = [common_type([*kinds, types.quotient(kinds[1]) if isinstance(kinds[1], DType) else float])] * 2
    if name in _COMPARISONS and int in kinds and loop[0].is_integer:
        # These are exact even where the integer does not fit the other's type.
        if any(isinstance(x, WeakElement) for x in values) and loop[0] != INT32 and loop[0].bits < 64:
            return values, [INT64, INT64]
        values = [PrimExpr(unwrapped(expr_of(x))) if isinstance(x, HostScalar) else x for x in values]
        return values, [None, None]
    if name in _COMPARISONS and (_is_decided_in_float32(*values) or _is_decided_in_float32(*values[::-1])):
        return values, [FLOAT32, FLOAT32]
    return values, loop


def _as_number(value: Any, meets_floats: bool) -> tuple[Any, Kind]:
    """An expression of sizes outside `kg.jit`, such as `n ** -0.5`, mixes with floats as a Python number would."""
    kind = kind_of(value)
    if not is_plain_expression(value) or not held_node(value).is_pure or held_node(value).dtype.lanes > 1:
        return value, kind
    dtype = held_node(value).dtype
    if value.dtype == "int32" and constant_of(value) is not None:
        return tidy(value), int
    if meets_floats and dtype.is_integer:
        return PrimExpr(unwrapped(held_node(value))), int
    return value, float if isinstance(held_node(value), promote.WeakFloat) or (
        meets_floats and dtype == FLOAT32
    ) else kind


def common_type(kinds: Sequence[Kind]) -> DType:
    dtype = types.common(BOOL, *(kind for kind in kinds if isinstance(kind, DType)))
    if complex in kinds:
        return types.quotient(dtype).as_complex
    if float in kinds and not dtype.is_inexact:
        return FLOAT64
    return INT64 if int in kinds and dtype.is_bool else dtype


def _loop(ufunc: np.ufunc, kinds: Sequence[Kind]) -> list[DType]:
    """NumPy knows nothing of bfloat16, which mixes as float16 does."""
    half = FLOAT16 if BFLOAT16 not in kinds else FLOAT32 if FLOAT16 in kinds else BFLOAT16
    given = [(FLOAT16 if kind == BFLOAT16 else kind).numpy() if isinstance(kind, DType) else kind for kind in kinds]
    try:
        found = map(parse_dtype, ufunc.resolve_dtypes((*given, None))[:-1])
    except TypeError:
        if any(isinstance(kind, DType) and kind.is_float for kind in kinds) and ufunc is not np.ldexp:
            return [common_type(kinds)] * len(kinds)  # the operation itself says that it needs integers
        names = " and ".join(str(kind) if isinstance(kind, DType) else kind.__name__ for kind in kinds)
        raise DefinitionError(f"NumPy has no {ufunc.__name__} of {names}. Convert with .astype first.") from None
    return [half if dtype == FLOAT16 else dtype for dtype in found]


def _is_decided_in_float32(tensor: Any, number: Any) -> bool:
    """Whether narrow integers compare with a float as with that float rounded. Some devices have no float64."""
    if (
        not isinstance(tensor, Whole)
        or held_type(tensor).is_float
        or held_type(tensor).bits > 16
        or type(number) is not float
    ):
        return False
    rounded = float(FLOAT32.convert(number))
    return rounded == number or not rounded.is_integer()
