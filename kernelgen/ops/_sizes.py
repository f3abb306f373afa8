"""Sizes: Python ints where they are known, and expressions where they are symbolic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from kernelgen import te
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, int_value
from kernelgen._core.ir.varying import is_varying
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import PrimExpr, index_of, node_of, value_of
from kernelgen._language.tensor.looping import facts_about, known
from kernelgen._language.tensor.tensor import Tensor, buffer_of

# An int or a PrimExpr.
Size = Any
Shape = tuple[Size, ...]


def index(size: object) -> Expr:
    return index_of(size, "A size")


def _size(extent: Expr) -> Size:
    known = int_value(extent)
    return value_of(extent) if known is None else known


def shape_of(tensor: Tensor) -> Shape:
    return tuple(map(_size, buffer_of(tensor).shape))


def tidy(size: object, sizes: Iterable[Size] = ()) -> Size:
    """The simplest form of a size, given that none of `sizes` is negative."""
    if type(size) is int:
        return size
    return _size(simplest(index(size), *(make.op("ge", index(each), 0) for each in sizes)))


def simplest(expr: Expr, *given: Expr) -> Expr:
    """With what the loops and branches around it say of their indices."""
    facts = facts_about(expr) if is_varying(expr) else Facts()
    return simplify(expr, facts.assume(make.all_of(given)))


def wide(value: Any) -> Any:
    """An integer as int64. Arithmetic on sizes is exact, where as an int32 value it would wrap."""
    node = node_of(value)
    return PrimExpr(make.cast(index(value) if node.is_pure else node, INT64))


def length_of(count: Any, most: Size) -> Size:
    """An integer that is data, as a size from 0 to `most`."""
    return value_of(known(index(te.min(te.max(count, 0), most)), "length"))


def is_known(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in every call."""
    difference = tidy(a - b)
    return isinstance(difference, int) and difference == 0


def holds(a: Size, comparison: str, b: Size) -> bool:
    """Whether two sizes compare so in every call, or under `kg.jit`, in every call that is given this build."""
    condition = simplest(make.op(comparison, index(a), index(b)))
    return condition is make.TRUE or (condition is not make.FALSE and bool(context.decide(condition)))


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def product(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


def exact_quotient(above: Size, below: Size) -> Size | None:
    """If `below` is a factor. Unlike `above // below`, it has the other factor's value where `below` is zero."""
    if not (divisor := Poly.of(index(below))).terms:
        return None
    quotient, rest = Poly.of(index(above)).divide(divisor)
    return None if rest.terms else _size(quotient.expr())


def least(a: Size, b: Size) -> Size:
    return min(a, b) if is_known(a, b) else te.min(a, b)


def greatest(a: Size, b: Size) -> Size:
    return max(a, b) if is_known(a, b) else te.max(a, b)


def ceildiv(a: Size, b: Size) -> Size:
    """For a positive `b`."""
    return (a + b - 1) // b


def flatten(indices: Sequence[Any], shape: Sequence[Size]) -> Any:
    """The row-major position of an element."""
    position = 0
    for coordinate, size in zip(indices, shape, strict=True):
        position = position * size + coordinate
    return position


def unflatten(position: Any, shape: Sequence[Size]) -> list[Any]:
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(position % size)
        position = position // size
    return [position, *reversed(coordinates)][: len(shape)]


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    """With `new` in place of one item."""
    return (*items[:position], *new, *items[position + 1 :])


def inserted(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position:])


def broadcast_read(tensor: Tensor, indices: Sequence[Any]) -> Any:
    """The element that NumPy's broadcasting puts at `indices` of a larger shape."""
    last = indices[len(indices) - tensor.ndim :]
    return tensor(*(0 if same(size, 1) else i for size, i in zip(shape_of(tensor), last, strict=True)))
