"""Writes at indices that are data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelgen import te
from kernelgen._core.arith.exact import as_given
from kernelgen._core.dtype import FLOAT64, INT32, INT64, DType
from kernelgen._core.ir.expr import Fault
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import PrimExpr, value_type
from kernelgen._language.tensor.tensor import Tensor
from kernelgen._language.tensor.update import COMBINATIONS
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import asarray, converted, is_scalar
from kernelgen.ops._indexing import from_the_end, index_tensor
from kernelgen.ops._sizes import (
    Shape,
    Size,
    broadcast_read,
    greatest,
    holds,
    index,
    length_of,
    replaced,
    shape_of,
    wide,
)

# The shape of the updates, and the indices of the element that each one goes to.
_Places = tuple[Shape, Callable[..., Sequence[Any]]]
_MOST_UNSTATED_BINS = 2**16


def checked_position(call: OpCall, position: Any, size: Size) -> Any:
    message = f"{call.origin} was given an index that is out of range for an axis of {size} elements."
    position = wide(position)
    fault = Fault(message, INT64, [as_given(index(position))])
    return te.if_then_else(te.all(position >= 0, position < size), position, PrimExpr(fault))


def _along_axis(call: OpCall, shape: Shape, axis: int, indices: Tensor) -> _Places:
    for d, (own, size) in enumerate(zip(shape_of(indices), shape, strict=True)):
        if d != axis:
            call.require(own, "le", size, f"The indices have {{0}} places along axis {d}, and the tensor only {{1}}.")
    return shape_of(indices), lambda *point: replaced(point, axis, from_the_end(indices(*point), shape[axis]))


def _of_slices(call: OpCall, shape: Shape, axis: int, indices: Sequence[Tensor]) -> _Places:
    block = call.broadcast(*map(shape_of, indices))
    sizes, end = shape[axis : axis + len(indices)], axis + len(block)
    if not indices or len(sizes) < len(indices):
        call.refuse(f"{len(indices)} tensors of indices do not fit the axes from {axis} on.")

    def place(*point: Any) -> Sequence[Any]:
        chosen = [
            from_the_end(broadcast_read(each, point[axis:end]), n) for each, n in zip(indices, sizes, strict=True)
        ]
        return [*point[:axis], *chosen, *point[end:]]

    return (*shape[:axis], *block, *shape[axis + len(indices) :]), place


def _combined_as(dtype: DType) -> DType:
    """A type that a GPU can update atomically."""
    return types.working(dtype) if not (dtype.is_integer or dtype.is_bool) or dtype.bits >= 32 else INT32


def _scatter(name: str, x: object, indices: object, updates: object, axis: int, reduce: str | None) -> Tensor:
    call = OpCall(name)
    tensor = call.tensor(x)
    d, shape, dtype = call.axis(axis, tensor.ndim), shape_of(tensor), types.type_of(tensor)
    chosen = [index_tensor(call, each) for each in (indices if isinstance(indices, tuple) else [indices])]
    values = call.tensor(asarray(updates, dtype) if is_scalar(updates) else updates)
    is_along_axis = not isinstance(indices, tuple) and chosen[0].ndim == tensor.ndim >= values.ndim
    points, place = _along_axis(call, shape, d, chosen[0]) if is_along_axis else _of_slices(call, shape, d, chosen)
    call.broadcast_to(shape_of(values), points, "The tensor of updates")
    combine = reduce and call.choice(reduce, COMBINATIONS, "reduce")
    if combine and dtype.is_bool:
        combine = {"add": "max", "mul": "min"}.get(combine, combine)
    base = converted(tensor, _combined_as(dtype)) if combine else tensor
    result = te.update(base, points, lambda *i: broadcast_read(values, i).astype(dtype), place, None, combine, name)
    return converted(call.guard(result), dtype)


def scatter(x: object, indices: object, updates: object, axis: int = 0, reduce: str | None = None) -> Tensor:
    """`x` with `updates` at `indices`. The last of several wins, unless `reduce` is "add", "mul", "min" or "max".

    Indices with as many dimensions as `x` name elements, as for `take_along_axis`. Others name slices, as for `take`,
    and a tuple of them stands for the axes from `axis` on. One out of range is an error at the next synchronisation.
    """
    return _scatter("scatter", x, indices, updates, axis, reduce)


def scatter_add(x: object, indices: object, updates: object, axis: int = 0) -> Tensor:
    """`scatter` that adds every update, in any order, as `np.add.at` and PyTorch's `scatter_add` do."""
    return _scatter("scatter_add", x, indices, updates, axis, "add")


def bincount(x: object, weights: object = None, minlength: Any = None, *, dtype: object = None) -> Tensor:
    """How often each number occurs, as int64, or the sum of its weights, as float64.

    With `minlength` the result has exactly so many elements. Without, it has one more than the greatest number, and
    at most as many as there are numbers, or 65,536. A number outside is an error at the next synchronisation.
    """
    call = OpCall("bincount")
    numbers = call.tensor(x)
    numbers = index_tensor(call, converted(numbers, INT32) if numbers.dtype == "bool" else numbers)
    if numbers.ndim != 1:
        call.refuse("The numbers must be a vector.")
    if minlength is None or (type(minlength) is int and not minlength):
        k, (count,) = te.reduce_axis((0, shape_of(numbers)[0]), "k"), shape_of(numbers)
        end = call.compute((), lambda: te.max(numbers(k).astype(INT64) + 1, axis=k), "bins")
        minlength = length_of(end(), greatest(count, _MOST_UNSTATED_BINS))
    bins, shape = call.size(minlength, "minlength"), shape_of(numbers)

    def sums(inner: DType, value: Callable[[Any], Any]) -> Tensor:
        zeros = call.compute((bins,), lambda _: te.const(0, inner))
        return call.guard(te.update(zeros, shape, value, numbers, combine="add", name=call.name))

    if weights is None:
        return converted(sums(value_type(index(shape[0])), lambda _: 1), types.chosen(dtype, INT64))
    given, result = call.tensor(weights), types.chosen(dtype, FLOAT64)
    call.broadcast_to(shape_of(given), shape, "The tensor of weights")
    if given.ndim and context.stands_for_arrays():
        call.agree(shape_of(given)[0], shape[0], "The lengths of the weights and the numbers")
        if dtype is None and holds(shape[0], "eq", 0):
            return bincount(numbers, None, minlength)  # NumPy ignores the weights of nothing, and their type
    return converted(sums(_combined_as(result), lambda k: broadcast_read(given, [k])), result)
