"""Python's built-in functions and those of `math`, for numbers that only a call can tell."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen import ops
from kernelgen._core.arith.exact import as_index
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import BOOL, COMPLEX128, FLOAT32, FLOAT64, INT64, DType, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, is_op
from kernelgen._jit.flow import mixed, values
from kernelgen._jit.flow.branches import choice
from kernelgen._jit.flow.python_numbers import (
    checked,
    magnitude,
    node_as,
    number_of,
    python_type,
    unless_out_of_range,
    within_limit,
)
from kernelgen._jit.flow.scopes import as_traced
from kernelgen._jit.flow.values import is_an_array, is_traced, scalar_kind, truth
from kernelgen._jit.numbers import RuntimeNumber
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import expr_of
from kernelgen._language.tensor.looping import facts_about
from kernelgen._language.tensor.scalars import Element
from kernelgen._language.tensor.whole import Whole

_NUMPYS_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
_NUMPYS_NAMES |= {"asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh"}
# Python raises no error in the first for a finite number, and may in the others.
_TOTAL = "sin cos tan tanh atan atan2 asinh fabs copysign degrees radians cbrt erf erfc isnan isinf isfinite"
_PARTIAL = "exp exp2 expm1 log log2 log10 log1p asin acos acosh atanh sinh cosh pow fmod"
_OF_COMPLEX = "exp log sqrt sin cos tan sinh cosh tanh isnan isinf isfinite"
_OUT_OF_RANGE = "Python raises ValueError or OverflowError here, as math.{} has no finite result."


def length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Whole) and value.ndim else as_traced(len, value)


def extreme(function: Any, a: Any, b: Any) -> Any:
    """`min` or `max`. As in Python, the first wins unless the second is beyond it."""
    kind = values.common_kind(a, b) if scalar_kind(a) and scalar_kind(b) else float
    if values.dtype_of(kind).is_integer and any(is_traced(x) and not isinstance(x, RuntimeNumber) for x in (a, b)):
        node = make.op(function.__name__, *(node_as(each, values.dtype_of(kind)) for each in (a, b)))
        if node.is_pure and kind is int:
            node = simplify(as_index(node), facts_about(node))
        if mixed.are_mixed(a, b):
            is_beyond = node_as(b < a if function is min else b > a, BOOL)
            return mixed.one_of(node, kind, [(is_beyond, b), (make.op("not", is_beyond), a)])
        return values.scalar_of(node, kind, max(magnitude(a), magnitude(b)))
    return choice(b < a if function is min else b > a, lambda: b, lambda: a)


def to_int(value: Any, rounding: str = "trunc") -> Any:
    kind = scalar_kind(value)
    if kind is int:
        return value
    if isinstance(value, RuntimeNumber):
        return value.derived(round if rounding == "rint" else int if rounding == "trunc" else getattr(math, rounding))
    node = expr_of(value)
    if node.dtype.is_float:
        whole = make.op(rounding, make.cast(node, FLOAT32) if node.dtype.is_small_float else node)
        return within_limit(make.cast(whole, INT64), whole)
    if node.dtype.kind == "uint" and node.dtype.bits == 64:
        return within_limit(make.cast(node, INT64), make.cast(node, FLOAT32))
    return number_of(make.cast(node, INT64))


def _round(value: Any, digits: Any = None) -> Any:
    if digits is None:
        return to_int(value, "rint")
    return (
        as_traced(round, value, digits) if python_type(value) is None else _to_float(np.round(_strong(value), digits))
    )


def _to_index(value: Any) -> Any:
    if not values.dtype_of(scalar_kind(value) or float).is_integer:
        raise TypeError(f"{value.dtype!r} cannot be interpreted as an integer")
    return to_int(value)


def _to_float(value: Any) -> Any:
    return number_of(node_as(value, FLOAT64))


def _strong(value: Any) -> Any:
    return Element(node_as(value, FLOAT64))


def _is_never_negative(node: Expr) -> bool:
    if is_op(node, "add", "cast") and node.args[0].dtype.is_float:
        return all(map(_is_never_negative, node.args))
    is_square = is_op(node, "mul") and node.dtype.is_float and node.args[0] is node.args[1]
    return is_square or is_op(node, "abs", "exp", "sqrt") or getattr(node, "value", -1) >= 0


def _sqrt(value: Any) -> Any:
    node = node_as(value, FLOAT64)
    is_inside = make.TRUE if _is_never_negative(node) else make.op("not", make.op("lt", node, 0))
    return number_of(make.op("sqrt", checked(node, is_inside, _OUT_OF_RANGE.format("sqrt"))))


def _from_numpy(name: str, *args: Any) -> Any:
    if name == "log" and len(args) == 2:
        return _from_numpy(name, args[0]) / _from_numpy(name, args[1])
    operands = list(map(_strong, args))
    with context.changed(is_classic=False):
        node = expr_of((getattr(np, _NUMPYS_NAMES.get(name, name), None) or getattr(ops, name))(*operands))
    if name in _PARTIAL.split():
        node = unless_out_of_range(node, list(map(expr_of, operands)), _OUT_OF_RANGE.format(name))
    return number_of(node)


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    a, b = _to_float(a), _to_float(b)
    gap = abs(a - b)
    return (a == b) | ((gap < math.inf) & (gap <= extreme(max, rel_tol * extreme(max, abs(a), abs(b)), abs_tol)))


def _to_complex(real: Any = 0.0, imag: Any = 0.0) -> Any:
    a, b = (number_of(node_as(each, COMPLEX128)) for each in (real, imag))
    if any(values.dtype_of(scalar_kind(each) or float).is_complex for each in (real, imag)):
        return a + b * 1j
    return number_of(make.pair(node_as(real, FLOAT64), node_as(imag, FLOAT64)))


def _of_complex(function: Any, value: Any) -> Any:
    with context.changed(is_classic=False):
        return number_of(expr_of(function(Element(node_as(value, COMPLEX128)))))


def _as_numpys(dtype: DType, value: Any) -> Any:
    return Element(node_as(value, dtype))


_OF_SCALARS: dict[Any, Callable[..., Any]] = {
    int: to_int,
    float: _to_float,
    bool: truth,
    complex: _to_complex,
    cmath.phase: functools.partial(_of_complex, np.angle),
    cmath.rect: lambda size, angle: _to_complex(size * _from_numpy("cos", angle), size * _from_numpy("sin", angle)),
    **{getattr(cmath, x): functools.partial(_of_complex, getattr(np, x)) for x in _OF_COMPLEX.split()},
    round: _round,
    operator.index: _to_index,
    math.sqrt: _sqrt,
    math.isclose: _isclose,
    math.hypot: lambda *sides: _to_float(functools.reduce(np.hypot, map(_strong, (*sides, 0.0)))),
    **{getattr(math, name): functools.partial(to_int, rounding=name) for name in ("floor", "ceil", "trunc")},
    **{getattr(math, name): functools.partial(_from_numpy, name) for name in f"{_TOTAL} {_PARTIAL}".split()},
}


def for_scalars(function: Any) -> Callable[..., Any] | None:
    """What stands for a built-in function or class, if it needs the values of its arguments."""
    is_numpys = isinstance(function, type) and issubclass(function, np.number | np.bool_)
    if not (is_numpys or function in _OF_SCALARS or function.__module__ in ("math", "cmath")):
        return None

    def call(*args: Any, **options: Any) -> Any:
        is_later = [isinstance(each, RuntimeNumber) or is_traced(each) for each in args]
        are_numbers = all(scalar_kind(each) or (is_an_array(each) and not each.ndim) for each in args)
        if not any(is_later) or not (are_numbers or function is bool or is_numpys) or context.is_in_element():
            return as_traced(function, *args, **options)
        if are_numbers and any(isinstance(each, mixed.MixedNumber) for each in args):
            return mixed.over_cases(functools.partial(call, **options), *args)
        if are_numbers and not any(is_traced(each) and not isinstance(each, RuntimeNumber) for each in args):
            if scalar_kind(args[0]) is function:
                return args[0]
            return args[is_later.index(True)].derived(lambda _, *each: function(*each, **options), *args)
        if is_numpys:
            return _as_numpys(parse_dtype(function), *args) if are_numbers else ops.astype(args[0], function)
        return _OF_SCALARS.get(function, functools.partial(as_traced, function))(*args, **options)

    return call
