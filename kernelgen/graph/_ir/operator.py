"""An operator is a function of `te` tensors. Its type is whatever that function gives for placeholders."""

from __future__ import annotations

import functools
import inspect
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen import ops, te
from kernelgen._core.cache import MemoryCache
from kernelgen._core.origin import Origin, attributed_to
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, held_node
from kernelgen.errors import DefinitionError
from kernelgen.graph._ir.types import TensorType, TupleType, Type

_known_types: MemoryCache[Type] = MemoryCache(4096)


class OperandSlot(NamedTuple):
    """Stands, among a call's arguments, for one of its `args`."""

    position: int


class Operator:
    def __init__(self, define: Callable[..., Any], name: str = "") -> None:
        self.define, self.name = define, name or _name_of(define)
        self._signature = inspect.signature(define)

    def bind(self, args: Sequence[Any], options: Mapping[str, Any], origin: Origin) -> dict[str, Any]:
        """Every parameter's value, by name."""
        try:
            bound = self._signature.bind(*args, **options)
        except TypeError as error:
            raise DefinitionError(origin.explain(f"{self.name} cannot take these arguments: {error}.")) from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def apply(self, arguments: Mapping[str, Any], operands: Sequence[Any], origin: Origin) -> Any:
        """A tensor, or a tuple of them."""
        filled = map_leaves(dict(arguments), lambda slot: operands[slot.position], OperandSlot)
        bound = inspect.BoundArguments(self._signature, filled)
        with attributed_to(origin), context.changed(is_classic=True, trace=None):
            return self._tensors(self.define(*bound.args, **bound.kwargs), origin)

    def infer(self, arguments: Mapping[str, Any], types: Sequence[Type], names: Sequence[str], origin: Origin) -> Type:
        key = self.define, frozen(arguments), tuple(types)
        return _known_types.get(key) or _known_types.put(
            key, type_of(self.apply(arguments, list(map(placeholders, types, names)), origin))
        )

    def _tensors(self, result: Any, origin: Origin) -> Any:
        if isinstance(result, tuple | list):
            return tuple(self._tensors(each, origin) for each in result)
        if not isinstance(result, ExprLike | np.ndarray | np.generic | int | float):
            raise DefinitionError(origin.explain(f"{self.name} must give tensors, not {type(result).__name__}."))
        return ops.asarray(result)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and self.define == other.define

    def __hash__(self) -> int:
        return hash(self.define)

    def __repr__(self) -> str:
        return self.name


def _name_of(define: Callable[..., Any]) -> str:
    name = str(getattr(define.func if isinstance(define, functools.partial) else define, "__name__", "operator"))
    family = next((module for module in (ops, ops.nn, ops.random) if getattr(module, name, None) is define), ops)
    return f"{family.__name__}.{name.strip('_<>')}".removeprefix("kernelgen.ops.")


def placeholders(kind: Type, name: str) -> Any:
    if isinstance(kind, TupleType):
        return tuple(placeholders(field, f"{name}.{position}") for position, field in enumerate(kind.fields))
    assert isinstance(kind, TensorType)
    return te.placeholder(kind.shape, kind.dtype, name)


def type_of(value: Any) -> Type:
    return TupleType(map(type_of, value)) if isinstance(value, tuple) else TensorType._of(value)


def map_leaves(value: Any, change: Callable[[Any], Any], kind: type = object) -> Any:
    """Changes whatever is of one kind, in any lists, tuples, dicts and slices."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change, kind) for item in value)
    if type(value) is dict:
        return {key: map_leaves(item, change, kind) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_leaves((value.start, value.stop, value.step), change, kind))
    return change(value) if isinstance(value, kind) else value


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


class _Identity:
    """Keeps a value alive, so that its `id` is not reused."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)


def frozen(value: Any) -> object:
    """Equal only for values that mean the same: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, list | tuple):
        return type(value), *map(frozen, value)
    if isinstance(value, dict):
        return dict, *((key, frozen(item)) for key, item in value.items())
    if isinstance(value, slice):
        return slice, frozen((value.start, value.stop, value.step))
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):
        return float, struct.pack("d", value)
    if isinstance(value, PrimExpr):
        return held_node(value)
    return (type(value), value) if isinstance(value, int | str | np.dtype | range) else _Identity(value)
