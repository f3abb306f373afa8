"""Checks a call's scalar arguments, and gives each the type of its variable."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen._core.dtype import BFLOAT16, FLOAT32, DType
from kernelgen._core.ir.expr import Var
from kernelgen._core.ir.program import Kernel
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen.errors import ArgumentError

ScalarReader = Callable[[Any], np.generic]


def scalar_carrier(dtype: DType) -> type[Any]:
    """The NumPy type that holds a scalar of `dtype` on its way to a kernel."""
    return (FLOAT32 if dtype == BFLOAT16 else dtype).numpy().type


def struct_format(kernel: Kernel) -> str:
    """With which `struct` lays out a kernel's arguments, as C does."""
    params = [binding.param for binding in kernel.bindings]
    return "".join(np.dtype(scalar_carrier(param.dtype)).char if isinstance(param, Var) else "P" for param in params)


def scalar_reader(dtype: DType, label: str) -> ScalarReader:
    """A function that converts one argument, or raises an `ArgumentError` that opens with `label`."""
    make = scalar_carrier(dtype)
    least, greatest = dtype.limits
    # NumPy rounds floats up to this size directly and without overflow.
    plain_limit = float(np.finfo(make).max) if dtype.is_float and dtype != BFLOAT16 else -1

    def read_integer(value: Any) -> np.generic:
        number = value if type(value) is int else _number(value)
        if not isinstance(number, int):
            raise wrong_type(value)
        if not least <= number <= greatest:
            raise ArgumentError(f"{label} is {number}, which does not fit {dtype}: {least} to {greatest}.")
        return make(number)  # type: ignore[no-any-return]

    def read_float(value: Any) -> np.generic:
        number = value if type(value) is float else _number(value)
        if number is None:
            raise wrong_type(value)
        if not abs(number) <= plain_limit:
            rounded = dtype.convert(number)
            if math.isinf(rounded) and rounded != number:
                raise ArgumentError(f"{label} is {number}, which does not fit {dtype}.")
            number = rounded
        return make(number)  # type: ignore[no-any-return]

    def wrong_type(value: object) -> ArgumentError:
        given = "an array" if isinstance(value, NDArray | np.ndarray) else f"the {type(value).__name__} {value!r:.40}"
        return ArgumentError(f"{label} must be a scalar of type {dtype}, but is {given}.")

    return read_float if dtype.is_float else read_integer


def _number(value: Any) -> int | float | None:
    if isinstance(value, np.generic):
        value = value.item() if value.dtype.kind in "biuf" or value.dtype.name == "bfloat16" else None
    elif not isinstance(value, numbers.Number):
        value = getattr(value, "value", None)  # a constant expression
    if isinstance(value, numbers.Integral):
        return operator.index(value)
    return float(value) if isinstance(value, numbers.Real) else None
