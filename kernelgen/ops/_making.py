"""NumPy's functions that make an array and never ask their arguments how, for when those are traced.

Each gives None if NumPy's own should be called after all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen._language.tensor.expression import ExprLike
from kernelgen._language.tensor.memory import lies_in_rows, set_order
from kernelgen._language.tensor.tensor import Tensor, buffer_of, memory_of, unshared
from kernelgen._language.tensor.whole import Whole, is_array
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import asarray, astype, copy, is_scalar
from kernelgen.ops._numpy import numpy_function
from kernelgen.ops._promotion import kind_of
from kernelgen.ops._shapes import expand_dims, is_dense


def _as_array(made: Tensor) -> Tensor:
    memory_of(made).is_array = True
    return made


def _in_order(made: Tensor, order: Any) -> Tensor:
    """A copy, of which `order` says how it lies."""
    new = _as_array(copy(made))
    set_order(buffer_of(new), order == "C" or (order != "F" and lies_in_rows(buffer_of(made))))
    return new


def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = None, subok: Any = 0, ndmin: int = 0
) -> Any:
    given = OpCall("np.array").tensor(object)
    made = astype(given, dtype, copy=False) if dtype is not None else given
    is_same = made is given and isinstance(object, Whole) and is_array(object)
    if not is_same or copy:
        made = _in_order(made, order) if order else _as_array(unshared(made))
    elif order in ("C", "F") and (is_kept := is_dense(made if order == "C" else made.T)) is not True:
        made = _in_order(made, order)
        if is_kept is None:
            memory_of(given).may_be(memory_of(made))
    elif made.ndim >= ndmin:
        return object
    return expand_dims(made, range(max(ndmin - made.ndim, 0)))


def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return _array(a, dtype, copy=copy, order=order)


def _filled(function: Any, *args: Any, order: Any = "C", **options: Any) -> Any:
    made = _as_array(asarray(numpy_function(function, args, options)))
    set_order(buffer_of(made), order != "F")
    return made


def _arange(*args: Any, **options: Any) -> Any:
    """Floats would decide the size."""
    are_whole = all(is_scalar(x) and (kind_of(x) is int or getattr(kind_of(x), "is_integer", 0) is True) for x in args)
    is_even = not any(isinstance(step, ExprLike) for step in args[2:])
    return _filled(np.arange, *args, **options) if are_whole and is_even and options.keys() <= {"dtype"} else None


def _linspace(start: Any, stop: Any, num: Any = 50, *more: Any, **options: Any) -> Any:
    is_plain = not more and options.keys() <= {"endpoint", "dtype"} and is_scalar(start) and is_scalar(stop)
    return _filled(np.linspace, start, stop, num, **options) if is_plain else None


MAKERS: dict[Any, Callable[..., Any]] = {
    **{function: functools.partial(_filled, function) for function in (np.zeros, np.ones, np.full, np.eye)},
    np.identity: lambda n, dtype=None: _filled(np.eye, n, dtype=dtype),
    np.arange: _arange,
    np.linspace: _linspace,
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.ascontiguousarray: lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1),
    np.asfortranarray: lambda a, dtype=None: _array(a, dtype, copy=None, order="F", ndmin=1),
}
