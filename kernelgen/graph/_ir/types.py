"""The types of values in a graph."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any as Anything

import numpy as np

from kernelgen import te
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir.expr import Expr as Node
from kernelgen._core.ir.expr import int_value
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor.declare import parse_shape
from kernelgen._language.tensor.expression import PrimExpr, value_of
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen.errors import DefinitionError


def Any() -> PrimExpr:
    """A size that each run finds from its inputs."""
    return te.var("any")


@functools.cache
def _named_size(name: str) -> PrimExpr:
    return te.var(name)


class Type:
    """Types are compared by value."""

    _key: tuple[object, ...]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class TensorType(Type):
    """A size is a number, an expression of `te.var`, or a name. Sizes of one name are equal."""

    def __init__(self, shape: Anything, dtype: object = "float32") -> None:
        is_single = isinstance(shape, str | numbers.Number | PrimExpr) or not isinstance(shape, Iterable)
        sizes = [_named_size(n) if isinstance(n, str) else n for n in ([shape] if is_single else shape)]
        self._set(parse_shape([Any() if n is None else n for n in sizes], "a tensor"), str(parse_dtype(dtype)))

    def _set(self, extents: Sequence[Node], dtype: str) -> None:
        if dtype.startswith("complex"):
            raise DefinitionError(f"A graph cannot hold {dtype}. Give the parts an axis of their own, or use kg.jit.")
        self._extents, self.dtype = tuple(extents), dtype
        # An int where a size is known, and else an expression.
        self.shape: tuple[Anything, ...] = tuple(value_of(n) if int_value(n) is None else int_value(n) for n in extents)
        self._key = self._extents, dtype

    @classmethod
    def _of(cls, tensor: Tensor) -> TensorType:
        made = cls.__new__(cls)
        made._set(buffer_of(tensor).shape, tensor.dtype)
        return made

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def _is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def concrete_shape(self) -> tuple[int, ...]:
        """The shape as integers. It is an error if a size is symbolic."""
        if not self._is_static:
            raise DefinitionError(user_origin("concrete_shape").explain(f"{self} has sizes that only a run knows."))
        return self.shape

    @property
    def _numpy(self) -> np.dtype[Anything]:
        return parse_dtype(self.dtype).numpy()

    def __repr__(self) -> str:
        return f"Tensor[({', '.join(map(str, self.shape))}), {self.dtype}]"


class TupleType(Type):
    """The types of a tuple's `fields`."""

    def __init__(self, fields: Iterable[Type]) -> None:
        self.fields = tuple(fields)
        self._key = self.fields

    def __repr__(self) -> str:
        return f"({', '.join(map(str, self.fields))}{',' * (len(self.fields) == 1)})"


class FuncType(Type):
    """The types of a function's parameters, `arg_types`, and of its result, `ret_type`."""

    def __init__(self, arg_types: Iterable[Type], ret_type: Type) -> None:
        self.arg_types, self.ret_type = tuple(arg_types), ret_type
        self._key = self.arg_types, ret_type

    def __repr__(self) -> str:
        return f"fn ({', '.join(map(str, self.arg_types))}) -> {self.ret_type}"
