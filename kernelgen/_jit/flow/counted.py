"""What a `for` loop can run over with a symbolic index: a range, the rows of an array, and what is made of those."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir.expr import int_value
from kernelgen._jit.flow.functions import extreme, length, to_int
from kernelgen._jit.flow.scopes import as_traced
from kernelgen._jit.flow.values import array_of, is_an_array, is_traced, scalar_kind
from kernelgen._jit.numbers import RuntimeNumber
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen._language.tensor.looping import facts_about
from kernelgen.ops._sizes import index


@dataclass(frozen=True)
class Counted:
    """`item(k)` for each `k` from `start` to below `stop`, which is None if there is no end."""

    start: Any
    stop: Any
    item: Callable[[Any], Any]

    @property
    def fixed_count(self) -> int | None:
        if type(self.start) is int and type(self.stop) is int:
            return max(self.stop - self.start, 0)
        if self.stop is None:
            return None
        count = index(self.stop - self.start)
        found = int_value(simplify(count, facts_about(count)))
        return found and max(found, 0)

    @property
    def can_be_unrolled(self) -> bool:
        return self.fixed_count is not None or not (is_traced(self.start) or is_traced(self.stop))

    def __iter__(self) -> Iterator[Any]:
        """This needs the count, and so a build for each."""
        count = self.fixed_count
        if count is None and self.stop is not None:
            count = as_traced(operator.index, self.stop - self.start)
        return (self.at(_settled(self.start) + k) for k in (itertools.count() if count is None else range(count)))

    def at(self, k: Any) -> Any:
        """An unrolled pass has numbers, and no symbolic sizes."""
        return _settled(self.item(k)) if type(k) is int else self.item(k)

    def from_zero(self) -> Counted:
        return Counted(
            0, self.stop if self.stop is None else self.stop - self.start, lambda k: self.item(self.start + k)
        )


@dataclass(frozen=True)
class Grid:
    """`item` of a tuple, for nested loops."""

    axes: Sequence[Counted]
    item: Callable[[tuple[Any, ...]], Any] = tuple

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, itertools.product(*self.axes))


def _settled(item: Any) -> Any:
    if type(item) is tuple:
        return tuple(map(_settled, item))
    return (
        operator.index(item)
        if isinstance(item, RuntimeNumber) and scalar_kind(item) is int and not is_traced(item)
        else item
    )


def counted(items: Any) -> Counted | None:
    if type(items) is range:
        return _range(items.start, items.stop, items.step)
    if is_an_array(items) and items.ndim:

        def row(k: Any) -> Any:
            return (items if type(k) is int else array_of(items))[k]

        return Counted(0, length(items), row)
    return items if type(items) is Counted else None


def _integer(value: Any) -> Any:
    """As a Python int."""
    if not isinstance(value, PrimExpr) and not (is_traced(value) and not value.ndim):
        return as_traced(operator.index, value)
    if scalar_kind(value) is float or "float" in str(scalar_kind(value)):
        raise TypeError("'float' object cannot be interpreted as an integer")
    return to_int(value)


def _range(*args: Any) -> Counted | None:
    if not 1 <= len(args) <= 3:
        return None
    start, stop, step = map(_integer, (0, *args, 1) if len(args) == 1 else (*args, 1)[:3])
    if type(step := _settled(step)) is int:
        range(0, 0, step)  # Python's own error, for zero
    if type(step) is int and abs(step) == 1:
        return Counted(start, stop, lambda k: k) if step == 1 else Counted(0, start - stop, lambda k: start - k)
    return Counted(0, -((start - stop) // step), lambda k: start + k * step)


def _reversed(items: Any) -> Counted | None:
    found = counted(items)
    if found is None or found.stop is None:
        return None
    return Counted(0, found.stop - found.start, lambda k: found.item(found.stop - 1 - k))


def _enumerate(iterable: Any, start: Any = 0) -> Counted | None:
    found = counted(iterable)
    return found and _zip(Counted(_integer(start), None, lambda k: k), found)


def _zip(*iterables: Any, strict: bool = False) -> Counted | None:
    found = [each.from_zero() for each in map(counted, iterables) if each]
    stops = [each.stop for each in found if each.stop is not None]
    if not found or len(found) < len(iterables):
        return None
    if strict and (len(stops) < len(found) or not all((stop == stops[0]) is True for stop in stops)):
        return None
    stop = functools.reduce(functools.partial(extreme, min), stops) if stops else None
    return Counted(0, stop, lambda k: tuple(each.item(k) for each in found))


def _count(start: Any = 0, step: Any = 1) -> Counted | None:
    return Counted(0, None, lambda k: start + k * step) if scalar_kind(start) is scalar_kind(step) is int else None


def _product(*iterables: Any, repeat: int = 1) -> Grid | None:
    """Of ranges only: `itertools.product` takes the elements of an array before the first pass."""
    are_ranges = all(
        type(each) is range or (type(each) is Counted and scalar_kind(each.item(each.start)) is int)
        for each in iterables
    )
    return Grid(list(filter(None, map(counted, iterables))) * repeat) if are_ranges else None


def _ndindex(*shape: Any) -> Grid | None:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    is_refused = any(type(size) is int and size < 0 for size in sizes)
    return None if is_refused else Grid(list(filter(None, map(_range, sizes))))


def _ndenumerate(arr: Any) -> Grid | None:
    grid = _ndindex(arr.shape) if is_an_array(arr) else None
    return grid and Grid(grid.axes, lambda at: (at, (array_of(arr) if any(map(is_traced, at)) else arr)[at]))


_MAKERS: dict[Any, Callable[..., Counted | Grid | None]] = {
    range: _range,
    reversed: _reversed,
    enumerate: _enumerate,
    zip: _zip,
    itertools.count: _count,
    itertools.product: _product,
    np.ndindex: _ndindex,
    np.ndenumerate: _ndenumerate,
}


def maker_of(function: Any) -> Callable[..., Counted | Grid | None] | None:
    """It gives None for arguments that it cannot count."""
    if not isinstance(function, type):
        return None
    is_prange = function.__name__ == "prange" and function.__module__.startswith("numba")
    return _MAKERS.get(range if is_prange else function)


def as_plain(value: Any, function: Any) -> Any:
    """An argument for one of Python's own functions."""
    if type(value) is not Counted and type(value) is not Grid:
        return value
    return iter(value) if function in (zip, enumerate) or getattr(value, "stop", 0) is None else list(value)
