"""The `dtype` that users see."""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any

import numpy as np

from kernelgen._core.dtype import BFLOAT16, DType, parse_dtype
from kernelgen.errors import DefinitionError


class TypeName(str):
    """The name of a type, which also equals NumPy's spellings of it and has the attributes of a NumPy dtype."""

    __slots__ = ()

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, str) and (isinstance(other, TypeName) or str.__eq__(self, other)):
            return str.__eq__(self, other)
        if other is None or isinstance(other, tuple):
            return False
        try:
            return str.__eq__(self, str(parse_numpy_dtype(other)))
        except DefinitionError:
            return False

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = str.__hash__

    # NumPy orders types by whether one holds the other.
    def __lt__(self, other: Any) -> bool:
        return bool(_numpy(self) < other)

    def __le__(self, other: Any) -> bool:
        return bool(_numpy(self) <= other)

    def __gt__(self, other: Any) -> bool:
        return bool(_numpy(self) > other)

    def __ge__(self, other: Any) -> bool:
        return bool(_numpy(self) >= other)

    @property
    def name(self) -> str:
        return str(self)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") or not hasattr(np.dtype, attribute):
            raise AttributeError(f"A dtype has no attribute {attribute!r}.")
        return getattr(_numpy(self), attribute)


def _numpy(name: TypeName) -> np.dtype[Any]:
    return parse_dtype(str(name)).numpy()


class _ArrayType:
    """NumPy's dtype even as a key, which no string can be. It keeps the methods of its name."""

    def __init__(self, name: TypeName) -> None:
        self._name, self.dtype = name, _numpy(name)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(f"A dtype has no attribute {attribute!r}.")
        return getattr(self._name, attribute)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.dtype)

    def __hash__(self) -> int:
        return hash(self.dtype)


for _special in ("eq", "ne", "lt", "le", "gt", "ge", "str", "repr", "format", "contains", "add"):
    setattr(_ArrayType, f"__{_special}__", property(operator.attrgetter(f"_name.__{_special}__")))


@functools.cache
def type_name(dtype: DType, is_of_array: bool = False) -> Any:
    name = TypeName(dtype)
    return _ArrayType(name) if is_of_array and dtype.lanes == 1 and dtype != BFLOAT16 else name


def parse_numpy_dtype(spec: object) -> DType:
    """As `parse_dtype`, but a string means what it does to NumPy, if anything: "float" has 64 bits."""
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        return parse_dtype(np.dtype(spec) if type(spec) is str else spec)
    return parse_dtype(spec)
