"""Reductions over any axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen import te
from kernelgen._core.dtype import INT64, DType
from kernelgen._core.ir.varying import is_varying
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import value_type
from kernelgen._language.tensor.gradients import differentiated_as, held_constant
from kernelgen._language.tensor.reducers import identity_value
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import Axes, OpCall
from kernelgen.ops._elementwise import converted
from kernelgen.ops._sizes import flatten, holds, index, is_known, product, shape_of, wide

product_of = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype), "prod")


def identity_of(reducer: Any, dtype: DType) -> Any:
    return types.cast(identity_value(reducer, dtype), dtype)


def _squared(value: Any) -> Any:
    """The square of the magnitude."""
    return value.real**2 + value.imag**2 if types.type_of(value).is_complex else value * value


def _flat_at_zero(r: Reducing, total: Tensor, root: Callable[[Any], Any]) -> Tensor:
    """A root of a sum of powers has a kink where the sum is zero, and no slope there."""
    stage = r.finish(lambda *i: root(total(*i)))
    return differentiated_as(stage, lambda: r.finish(lambda *i: te.if_then_else(total(*i) == 0, 0, root(total(*i)))))


class Reducing:
    """Makes the stages of an operator that reduces a tensor over some axes."""

    def __init__(self, name: str, x: object, axis: Axes, keepdims: bool = False) -> None:
        self.call = OpCall(name)
        self.x = self.call.tensor(x)
        self.dtype, self.shape = types.type_of(self.x), shape_of(self.x)
        self.axes = sorted(self.call.axes(axis, self.x.ndim))
        self.count = wide(product(self.shape[d] for d in self.axes))
        self._kept = [d for d in range(self.x.ndim) if keepdims or d not in self.axes]
        self.reduced_shape = [1 if d in self.axes else self.shape[d] for d in self._kept]

    def reduce(self, reducer: Callable[..., Any], term: Callable[..., Any], name: str = "") -> Tensor:
        """`term` takes the indices of an element of the input."""

        def element(*outer: Any) -> Any:
            inner = {d: te.reduce_axis((0, self.shape[d]), f"term{d if self.axes[1:] else ''}") for d in self.axes}
            indices = dict(zip(self._kept, outer, strict=True)) | inner
            value = term(*(indices[d] for d in range(self.x.ndim)))
            return reducer(value, axis=list(inner.values())) if inner else value

        return self.call.compute(self.reduced_shape, element, name)

    def at(self, reduced: Tensor, indices: Sequence[Any]) -> Any:
        """The result of the reduction that the input's element at `indices` is part of."""
        return reduced(*(0 if d in self.axes else indices[d] for d in self._kept))

    def finish(self, element: Callable[..., Any], name: str = "") -> Tensor:
        return self.call.compute(self.reduced_shape, element, name)

    def mean(self, term: Callable[..., Any], name: str) -> Tensor:
        total = self.reduce(te.sum, term, f"{name}_sum")
        return self.finish(lambda *i: total(*i) / types.cast(self.count, total.dtype), name)

    def squared_deviations(self, dtype: DType) -> tuple[Tensor, Tensor]:
        """The mean, and the sum of the squares of the distances from it."""
        mean = self.mean(lambda *i: self.x(*i).astype(dtype), f"{self.call.name}_mean")
        squares = self.reduce(
            te.sum, lambda *i: _squared(self.x(*i).astype(dtype) - self.at(mean, i)), f"{self.call.name}_squares"
        )
        return mean, squares


def _accumulate(name: str, reducer: Callable[..., Any], x: object, axis: Axes, dtype: object, keep: bool) -> Tensor:
    r = Reducing(name, x, axis, keep)
    result = types.chosen(dtype, types.total(r.dtype))
    # te.sum keeps 16-bit floats wide by itself.
    inner = result if reducer is te.sum else types.working(result)
    return converted(r.reduce(reducer, lambda *i: r.x(*i).astype(result).astype(inner)), result)


def sum(x: object, axis: Axes = None, dtype: object = None, *, keepdims: bool = False) -> Tensor:
    """The sum. Integers are added in 64 bits, unless `dtype` says otherwise."""
    return _accumulate("sum", te.sum, x, axis, dtype, keepdims)


def prod(x: object, axis: Axes = None, dtype: object = None, *, keepdims: bool = False) -> Tensor:
    """The product. Integers are multiplied in 64 bits, unless `dtype` says otherwise."""
    return _accumulate("prod", product_of, x, axis, dtype, keepdims)


def _extreme(r: Reducing, reducer: Callable[..., Any]) -> Tensor:
    if context.current().trace is not None and holds(r.count, "eq", 0):
        r.call.refuse("There are no elements to choose from.", "Test the size first.")
    if context.current().trace is not None and is_varying(index(r.count)):
        r.call.require(r.count, "gt", 0, "There are no elements to choose from.")
    return r.reduce(reducer, r.x)


def max(x: object, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The greatest element, or NaN if there is one. Of no elements outside `kg.jit`, the least value of the type."""
    return _extreme(Reducing("max", x, axis, keepdims), te.max)


def min(x: object, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The least element, or NaN if there is one. Of no elements outside `kg.jit`, the greatest value of the type."""
    return _extreme(Reducing("min", x, axis, keepdims), te.min)


def any(x: object, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    r = Reducing("any", x, axis, keepdims)
    return r.reduce(te.max, lambda *i: r.x(*i).astype("bool"))


def all(x: object, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    r = Reducing("all", x, axis, keepdims)
    return r.reduce(te.min, lambda *i: r.x(*i).astype("bool"))


def count_nonzero(x: object, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    r = Reducing("count_nonzero", x, axis, keepdims)
    return r.reduce(te.sum, lambda *i: r.x(*i).astype("bool").astype(INT64))


def _quotient_type(r: Reducing, dtype: object) -> DType:
    result, rules = types.chosen(dtype, types.quotient(r.dtype)), context.current()
    if not result.is_inexact and rules.trace is not None and not rules.is_classic:
        r.call.refuse(
            f"NumPy would add in {result}, which may wrap.", "Leave out dtype=, and use .astype on the result."
        )
    return result


def mean(x: object, axis: Axes = None, dtype: object = None, *, keepdims: bool = False) -> Tensor:
    """The mean. That of integers is float64, unless `dtype` says otherwise."""
    r = Reducing("mean", x, axis, keepdims)
    result = _quotient_type(r, dtype)
    inner = types.working(types.quotient(result))
    return converted(r.mean(lambda *i: r.x(*i).astype(inner), "mean"), result)


def _spread(r: Reducing, dtype: object, ddof: float, is_root: bool) -> Tensor:
    result = _quotient_type(r, dtype)
    inner = types.working(types.quotient(result))
    _, squares = r.squared_deviations(inner)
    freedom, result = types.cast(r.count, inner.part), result.part if dtype is None else result
    freedom = te.max(freedom - types.cast(ddof, inner.part), 0) if not isinstance(ddof, int) or ddof else freedom
    if is_root:
        return _flat_at_zero(r, squares, lambda total: te.sqrt(total / freedom).astype(result))
    return r.finish(lambda *i: (squares(*i) / freedom).astype(result))


def var(x: object, axis: Axes = None, dtype: object = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance: the squared distances from the mean, over their number less `ddof`."""
    return _spread(Reducing("var", x, axis, keepdims), dtype, ddof, is_root=False)


def std(x: object, axis: Axes = None, dtype: object = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return _spread(Reducing("std", x, axis, keepdims), dtype, ddof, is_root=True)


def logsumexp(x: object, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    r = Reducing("logsumexp", x, axis, keepdims)
    result = types.floating(r.dtype)
    inner = types.working(result)
    top = r.reduce(te.max, lambda *i: r.x(*i).astype(inner), "logsumexp_max")
    shift = held_constant(r.finish(lambda *i: te.if_then_else(te.isinf(top(*i)), 0, top(*i)), "logsumexp_shift"))
    total = r.reduce(te.sum, lambda *i: te.exp(r.x(*i).astype(inner) - r.at(shift, i)), "logsumexp_sum")
    return r.finish(lambda *i: (te.log(total(*i)) + shift(*i)).astype(result))


def norm(x: object, ord: float = 2, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The vector norm of order `ord`, over all of `axis` at once."""
    r = Reducing("norm", x, axis, keepdims)
    result = types.quotient(r.dtype)
    reducer = {math.inf: te.max, -math.inf: te.min}.get(ord, te.sum)

    def term(*i: Any) -> Any:
        value = r.x(*i).astype(types.working(result))
        if ord in (0, 2):
            return _squared(value) if ord else (value != 0).astype(types.working(result).part)
        if ord in (1, math.inf, -math.inf):
            return te.abs(value)
        # A zero is a constant, since the slope of a low power is infinite there.
        return te.if_then_else(value == 0, 0 if ord > 0 else math.inf, te.abs(value) ** ord)

    def root(total: Any) -> Any:
        return total if ord in (0, 1, math.inf, -math.inf) else te.sqrt(total) if ord == 2 else total ** (1 / ord)

    powers = r.reduce(reducer, term, "norm_powers")
    return _flat_at_zero(r, powers, lambda total: root(total).astype(result.part))


def position_reducer(name: str, largest: bool, last: bool = False) -> Callable[..., Any]:
    """Reduces `(position, value)` to the extreme value's. NaN beats every number."""

    def combine(a: Any, b: Any) -> Any:
        wins_a_tie = a[0] > b[0] if last else a[0] < b[0]
        wins = te.any(a[1] > b[1] if largest else a[1] < b[1], te.all(a[1] == b[1], wins_a_tie))
        if types.type_of(a[1]).is_float:
            wins = te.any(wins, te.all(te.isnan(a[1]), te.any(wins_a_tie, ~te.isnan(b[1]))))
        return te.if_then_else(wins, a[0], b[0]), te.if_then_else(wins, a[1], b[1])

    def identity(position: str, value: str) -> Any:
        return -1 if last else te.max_value(position), types.chosen(value, INT64).limits[not largest]

    return te.comm_reducer(combine, identity, name)


def _position(name: str, x: object, axis: Axes, keepdims: bool, last: bool, dtype: object) -> Tensor:
    r = Reducing(name, x, axis, keepdims)
    r.call.require(r.count, "gt", 0, "There are no elements to choose from.")
    result = types.chosen(dtype, INT64)
    if not r.axes:
        return r.finish(lambda *i: te.const(0, result))
    # Narrow positions take half the lanes and registers.
    sizes = [r.shape[d] for d in r.axes]
    counter = value_type(index(product(sizes))) if len(sizes) == 1 or is_known(*sizes) else INT64

    def term(*i: Any) -> Any:
        return flatten([i[d].astype(counter) for d in r.axes], sizes).astype(counter), r.x(*i)

    found = r.reduce(position_reducer(name, name == "argmax", last), term, f"{name}_search")
    return r.finish(lambda *i: found(*i).astype(result))


def argmax(x: object, axis: Axes = None, *, keepdims: bool = False, last: bool = False, dtype: object = None) -> Tensor:
    """Where the greatest element is, as int64: the first of a tie, or the `last`. Several axes count as one."""
    return _position("argmax", x, axis, keepdims, last, dtype)


def argmin(x: object, axis: Axes = None, *, keepdims: bool = False, last: bool = False, dtype: object = None) -> Tensor:
    """Where the least element is, as int64: the first of a tie, or the `last`. Several axes count as one."""
    return _position("argmin", x, axis, keepdims, last, dtype)
