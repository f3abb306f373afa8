"""Which subclasses of NumPy's array mean no more than their values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from kernelgen.errors import ArgumentError

# Overriding these changes how an array is made, stored or shown, and not what is computed from it.
_HARMLESS = {"__new__", "__init__", "__array_finalize__", "__array_wrap__", "__repr__", "__str__", "__format__"}
_HARMLESS |= {"__reduce__", "__reduce_ex__", "__setstate__", "__getstate__", "__setattr__", "__init_subclass__"}


def refuse_subclass(value: object) -> None:
    """Raises for a masked array, a matrix, an array with units and their like, in lists too."""
    cls: Any = type(value)
    if isinstance(value, list | tuple):
        for item in value if value and not isinstance(value[0], int | float) else ():
            refuse_subclass(item)
    elif isinstance(value, np.ndarray) and type(value) is not np.ndarray and (rule := _objection(cls)):
        raise ArgumentError(rule)


@functools.lru_cache(maxsize=256)
def _objection(cls: type) -> str | None:
    if hasattr(cls, "filled"):
        return "A kernel would ignore the mask of a masked array. Pass array.filled(value)."
    for base in (base for base in cls.__mro__ if base not in (np.ndarray, np.memmap, np.recarray, object)):
        for name, member in vars(base).items():
            is_code = callable(member) or isinstance(member, property) or member is None
            if is_code and name not in _HARMLESS and callable(getattr(np.ndarray, name, None)):
                return (
                    f"A {cls.__name__} has its own {name}, which a kernel would ignore. "
                    "Pass np.asarray(array) to compute with its values alone."
                )
    return None
