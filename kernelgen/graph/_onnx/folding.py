"""`F` has the operators of `kg.ops`, for values. On small tensors that are known, NumPy gives the result at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen import ops
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir.meanings import converter
from kernelgen._core.ir.operations import MEANINGS
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen.graph._ir.expr import Expr, call
from kernelgen.graph._ir.operator import leaves, map_leaves
from kernelgen.graph._ir.types import TupleType
from kernelgen.graph._onnx.rounding import note_rounding, with_narrow_factors
from kernelgen.graph._onnx.symbolic import ARITHMETIC, Inexact, calculate, item_of
from kernelgen.graph._onnx.values import Known, Value, expression_of
from kernelgen.ops._sizes import index

# Shapes, pads and axes are far smaller. Larger constants are left to the graph's own folding.
MOST_ELEMENTS = 256

_TRUTHS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
# These only move elements, which may therefore be symbolic.
_MOVES: dict[str, Callable[..., Any]] = {
    "index": lambda x, key: x[(*key, ...)],
    "take": lambda x, indices, axis: np.take(x, indices, axis),
    "ravel": np.ravel,
    **{name: getattr(np, name) for name in ("concatenate", "stack", "reshape", "squeeze", "expand_dims", "transpose")},
    **{name: getattr(np, name) for name in ("broadcast_to", "tile", "flip", "moveaxis")},
}
# These round nothing either.
_CHOICES = ("where", "minimum", "maximum", "pad", "take_along_axis", "matrix_transpose", "repeat", "zeros", "ones")
# For those that can give more elements than they take, the argument that says how many.
_GROWTH = {"broadcast_to": 1, "tile": 1}
# The others that NumPy computes exactly as a kernel would.
_NUMERIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ARITHMETIC if hasattr(np, name)},
    **{name: getattr(np, name) for name in ("sqrt", "round", "sign", "clip", "any", "all")},
    "trunc_divide": MEANINGS["truncdiv"],
}
_REDUCTIONS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


def _each(name: str, operands: Any, extents: Any, dtype: str) -> Any:
    return np.frompyfunc(lambda *items: calculate(name, items, extents, dtype), len(operands), 1)(*operands)


def _fold(name: str, known: list[Known], arguments: Any, options: dict[str, Any]) -> Known:
    """Raises `Inexact` for what it leaves to a kernel."""
    extents = [extent for one in known for extent in one.extents]
    arrays, dtype = map_leaves(arguments, lambda each: each.array, Known), known[0].dtype
    if name in _MOVES:
        if name in _GROWTH and math.prod(arrays[_GROWTH[name]]) > MOST_ELEMENTS:
            raise Inexact
        if name == "take" and known[-1].is_symbolic:
            raise Inexact
        return Known(_MOVES[name](*arrays, **options), dtype, extents)
    if name == "astype":
        result = parse_dtype(arguments[1])
        if not extents:
            return Known(converter(parse_dtype(dtype), result)(arrays[0]))
        if result.is_bool:
            return Known(_each("not_equal", (arrays[0], 0), extents, dtype), "bool", extents)
        if result.bits < 32:
            raise Inexact
        return Known(arrays[0] if result.is_float else _each("trunc", arrays[:1], extents, dtype), str(result), extents)
    if name in _REDUCTIONS and known[0].array.size and not parse_dtype(dtype).is_float:
        exact = np.frompyfunc(lambda a, b: calculate(_REDUCTIONS[name], (a, b), extents, dtype), 2, 1)
        items = arrays[0].astype(object)
        for axis in arguments[1]:
            items = (exact if extents else getattr(np, _REDUCTIONS[name])).reduce(items, axis, keepdims=True)
        reduced = Known(items if extents else _wrapped(items), dtype, extents)
        return reduced if options.get("keepdims") else Known(np.squeeze(reduced.array, arguments[1]), dtype, extents)
    if not extents and name in _NUMERIC:
        return Known(_NUMERIC[name](*arrays, **options))
    if name not in ARITHMETIC:
        raise Inexact
    items = _each(name, [np.asarray(array).astype(object) for array in arrays], extents, known[-1].dtype)
    return Known(items, "bool" if name in _TRUTHS else known[-1].dtype, extents)


def _wrapped(integers: Any) -> Any:
    return np.asarray(integers % 2**64, object).astype(np.uint64)


def _call(name: str, arguments: Any, options: dict[str, Any]) -> Any:
    arguments, options = map_leaves((arguments, options), expression_of)
    if name == "index":
        is_whole = all(isinstance(part, slice) and part == slice(None) for part in arguments[1])
        return arguments[0] if is_whole else arguments[0][arguments[1]]
    define: Any = functools.reduce(getattr, name.split("."), ops)
    result = with_narrow_factors(call(define, *arguments, **options))
    if name in ("reshape", "broadcast_to") and result.checked_type == arguments[0].checked_type:
        return arguments[0]
    return tuple(result) if isinstance(result.checked_type, TupleType) else result


class _Operators:
    def __init__(self, name: str = "") -> None:
        self._name = name

    def __getattr__(self, name: str) -> _Operators:
        return _Operators(f"{self._name}.{name}".lstrip("."))

    def __call__(self, *arguments: Any, **options: Any) -> Value:
        result = self._apply(arguments, options)
        if self._name not in (*_MOVES, *_CHOICES):
            note_rounding(*result if isinstance(result, tuple) else [result])
        return result

    def _apply(self, arguments: Any, options: dict[str, Any]) -> Value:
        given = leaves((arguments, options))
        known = [leaf for leaf in given if isinstance(leaf, Known)]
        is_open = any(isinstance(leaf, Expr | PrimExpr) for leaf in given)
        if is_open or not known or any(one.array.size > MOST_ELEMENTS for one in known):
            return _call(self._name, arguments, options)
        try:
            with np.errstate(all="ignore"):
                result = _fold(self._name, known, arguments, options)
        except (Inexact, ValueError, IndexError):  # the operator itself says what is wrong with its operands
            return _call(self._name, arguments, options)
        if any(one.expression is not None for one in known):
            result.expression = _call(self._name, arguments, options)
        return result


F = _Operators()


def scalar(number: Any, dtype: str) -> Known:
    """A number, or the size of an axis."""
    if isinstance(number, PrimExpr):
        return Known(np.array(item_of(number), object), dtype, [index(number)])
    return Known(number, dtype)


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else F.astype(x, dtype)


def along(x: Value, axis: int, part: Any) -> Value:
    """`x` at a position or a slice of one axis."""
    return F.index(x, (*[slice(None)] * axis, part))
