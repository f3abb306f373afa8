"""The external functions that the simulator knows: those of C's math library."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from kernelgen._core.dtype import FLOAT32, FLOAT64
from kernelgen._core.ir.expr import Extern
from kernelgen._core.ir.meanings import Function, Value, converter
from kernelgen._core.ir.operations import LIBRARY_FUNCTIONS


def _elementwise(function: Callable[[float], float]) -> Function:
    def total(value: float) -> float:
        try:
            return function(value)
        except OverflowError:
            return math.inf
        except ValueError:  # a pole
            return math.nan if function is math.gamma and value else math.inf

    return np.vectorize(total, otypes=[np.float64])


# Of float64 values, by name and number of arguments.
_FUNCTIONS: dict[tuple[str, int], Function] = {
    **{(name, getattr(function, "nin", 1)): function for name, function in LIBRARY_FUNCTIONS.items() if name != "pow"},
    ("cbrt", 1): np.cbrt,
    ("erfc", 1): _elementwise(math.erfc),
    ("expm1", 1): np.expm1,
    ("fabs", 1): np.fabs,
    ("lgamma", 1): _elementwise(math.lgamma),
    ("nearbyint", 1): np.rint,
    ("round", 1): lambda a: np.where(np.abs(a - np.trunc(a)) == 0.5, a + np.copysign(0.5, a), np.rint(a)),
    ("tgamma", 1): _elementwise(math.gamma),
    ("fdim", 2): lambda a, b: np.maximum(a - b, 0),
    ("fmax", 2): np.fmax,
    ("fmin", 2): np.fmin,
    ("ldexp", 2): lambda a, exponent: np.ldexp(a, exponent.astype(np.int32)),
    ("pow", 2): np.power,
    ("fma", 3): lambda a, b, c: a * b + c,
}


def library_function(call: Extern) -> Function | None:
    """`exp`, `expf` and CUDA's `__expf` are all understood."""
    name, arity = call.name.removeprefix("__"), len(call.args)
    is_single = (name, arity) not in _FUNCTIONS or call.dtype == FLOAT32
    name = name if (name, arity) in _FUNCTIONS else name.removesuffix("f")
    if (name, arity) not in _FUNCTIONS or not all(n.dtype.is_float or n.dtype.is_integer for n in (call, *call.args)):
        return None
    own = FLOAT32 if is_single else FLOAT64
    # Only the next value depends on the width that it is computed in.
    working = (own if name == "nextafter" else FLOAT64).numpy()
    function, dtype, to_result = _FUNCTIONS[name, arity], own.numpy(), converter(own, call.dtype)

    def compute(*args: Value) -> Value:
        return to_result(function(*(arg.astype(dtype).astype(working) for arg in args)).astype(dtype))

    return compute
