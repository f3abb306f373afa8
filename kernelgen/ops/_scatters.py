"""Writes at indices that are data. The updates are combined in a table, which is then merged with the tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelgen import te, tir
from kernelgen._core.arith.exact import as_given
from kernelgen._core.dtype import FLOAT64, INT32, INT64, DType
from kernelgen._core.ir.expr import Fault
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import PrimExpr, value_type
from kernelgen._language.tensor.gradients import Rule, held_constant, with_rule
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._creation import zeros_like
from kernelgen.ops._elementwise import asarray, converted, copy, is_scalar
from kernelgen.ops._indexing import from_the_end, index_tensor
from kernelgen.ops._launch import is_for_cpu, work_items
from kernelgen.ops._reductions import identity_of, product_of
from kernelgen.ops._shapes import broadcast_to
from kernelgen.ops._sizes import (
    Shape,
    Size,
    broadcast_read,
    ceildiv,
    flatten,
    greatest,
    holds,
    index,
    is_known,
    least,
    product,
    replaced,
    same,
    shape_of,
    tidy,
    unflatten,
    wide,
)

_REDUCERS: dict[str, Any] = {"add": te.sum, "mul": product_of, "min": te.min, "max": te.max}
_MOST_TABLES, _LEAST_UPDATES_OF_A_TABLE = 16, 4096

# Gives the element of an input at some indices, with broadcasting.
Read = Callable[[Tensor, Sequence[Any]], Any]


class Updates(NamedTuple):
    """The points of `shape` each update one element of a tensor of the shape `target`."""

    shape: Shape
    target: Shape
    indices: Sequence[Tensor]
    # The element's indices, from a way to read the tensors above and from the point.
    place: Callable[[Read, Sequence[Any]], Sequence[Any]]
    # Opens any loops and conditions around a point's updates, and gives the point with those loops' counters.
    scope: Callable[..., Any] = lambda ib, read, point: contextlib.nullcontext(point)


def checked_position(call: OpCall, position: Any, size: Size) -> Any:
    message = f"{call.origin} was given an index that is out of range for an axis of {size} elements."
    position = wide(position)
    fault = Fault(message, INT64, [as_given(index(position))])
    return te.if_then_else(te.all(position >= 0, position < size), position, PrimExpr(fault))


def combined(
    call: OpCall, updates: Updates, operation: str, dtype: DType, values: Sequence[Tensor], value: Callable[..., Any]
) -> Tensor:
    """For each element, the combination of `value(read, point)` over its updates."""
    reducer, count, size = _REDUCERS[operation], product(updates.shape), product(updates.target)
    # Atomic operations are slow on a CPU, the more so where they collide. There each work-item gets a table.
    is_private = is_for_cpu() and (not is_known(count, size) or count >= 2 * size or count < _LEAST_UPDATES_OF_A_TABLE)
    copies = least(greatest(count // greatest(size, _LEAST_UPDATES_OF_A_TABLE), 1), _MOST_TABLES)
    copies = tidy(copies) if is_private else 1
    inputs = list(dict.fromkeys([*updates.indices, *values]))

    def code(ins: Any, outs: Any) -> Any:
        ib = tir.ir_builder.create()
        table, pointers = ib.buffer_ptr(outs[0]), dict(zip(inputs, map(ib.buffer_ptr, ins), strict=True))

        def read(tensor: Tensor, at: Sequence[Any]) -> Any:
            shape = shape_of(tensor)
            own = [0 if same(n, 1) else i for n, i in zip(shape, at[len(at) - len(shape) :], strict=True)]
            return pointers[tensor][flatten(own, shape)]

        def update(copy: Any, outer: Sequence[Any]) -> None:
            with updates.scope(ib, read, outer) as point:
                update_once(copy, point)

        def update_once(copy: Any, point: Sequence[Any]) -> None:
            at = ib.let("at", wide(flatten(updates.place(read, point), updates.target))) + copy * wide(size)
            given = types.cast(value(read, point), dtype)
            with ib.if_scope(wide(size) > 0):
                if is_private:
                    table[at] = reducer(table[at], given)
                else:
                    ib._atomic(operation, (table[at], given))  # noqa: SLF001 (products have no public method)

        with work_items(ib, [copies * wide(size)]) as (i,):
            table[i] = identity_of(reducer, dtype)
        if is_private:
            each = ceildiv(wide(count), copies)
            with (
                work_items(ib, [copies], is_long=True) as (copy,),
                ib.for_range(copy * each, te.min(copy * each + each, count), "k", "int64") as k,
            ):
                update(copy, unflatten(k, updates.shape))
        else:
            with work_items(ib, updates.shape) as point:
                update(0, point)
        return ib.get()

    tables = te.extern([(copies, *updates.target)], inputs, code, name=f"{call.name}_tables", dtype=str(dtype))

    def merged(*i: Any) -> Any:
        k = te.reduce_axis((0, copies), "table")
        return tables(0, *i) if same(copies, 1) else reducer(tables(k, *i), axis=k)

    return call.compute(updates.target, merged, f"{call.name}_updates")


def _along_axis(call: OpCall, shape: Shape, axis: int, indices: Tensor) -> Updates:
    for d, (own, size) in enumerate(zip(shape_of(indices), shape, strict=True)):
        if d != axis:
            call.require(own, "le", size, f"The indices have {{0}} places along axis {d}, and the tensor only {{1}}.")

    def place(read: Read, point: Sequence[Any]) -> Sequence[Any]:
        return replaced(
            point, axis, checked_position(call, from_the_end(read(indices, point), shape[axis]), shape[axis])
        )

    return Updates(shape_of(indices), shape, [indices], place)


def _of_slices(call: OpCall, shape: Shape, axis: int, indices: Sequence[Tensor]) -> Updates:
    block = call.broadcast(*map(shape_of, indices))
    sizes, end = shape[axis : axis + len(indices)], axis + len(block)
    if not indices or len(sizes) < len(indices):
        call.refuse(f"{len(indices)} tensors of indices do not fit the axes from {axis} on.")

    def place(read: Read, point: Sequence[Any]) -> Sequence[Any]:
        each = zip(indices, sizes, strict=True)
        chosen = [checked_position(call, from_the_end(read(tensor, point[axis:end]), n), n) for tensor, n in each]
        return [*point[:axis], *chosen, *point[end:]]

    return Updates((*shape[:axis], *block, *shape[axis + len(indices) :]), shape, indices, place)


def _scatter(name: str, x: object, indices: object, updates: object, axis: int, reduce: str | None) -> Tensor:
    call = OpCall(name)
    tensor = call.tensor(x)
    d, shape, dtype = call.axis(axis, tensor.ndim), shape_of(tensor), types.type_of(tensor)
    chosen = [index_tensor(call, each) for each in (indices if isinstance(indices, tuple) else [indices])]
    values = call.tensor(asarray(updates, dtype) if is_scalar(updates) else updates)
    is_along_axis = not isinstance(indices, tuple) and chosen[0].ndim == tensor.ndim >= values.ndim
    plan = _along_axis(call, shape, d, chosen[0]) if is_along_axis else _of_slices(call, shape, d, chosen)
    call.broadcast_to(shape_of(values), plan.shape, "The tensor of updates")
    if reduce is None:
        # The last update of each element is found by its number, so the result does not depend on timing.
        counter = value_type(index(product(plan.shape))) if is_known(*plan.shape) else INT64
        last = combined(call, plan, "max", counter, [], lambda read, point: flatten(point, plan.shape))
        spread = broadcast_to(converted(values, dtype), plan.shape)
        if any(same(size, 0) for size in plan.shape):
            return call.compute(shape, lambda *i: te.if_then_else(last(*i) < 0, tensor(*i), te.const(0, dtype)))
        return call.compute(
            shape, lambda *i: te.if_then_else(last(*i) < 0, tensor(*i), spread(*unflatten(last(*i), plan.shape)))
        )
    operation = call.choice(reduce, _REDUCERS, "reduce")
    inner = types.working(dtype) if dtype.is_float or dtype.bits >= 32 else INT32
    if dtype.is_bool:
        operation = {"add": "max", "mul": "min"}.get(operation, operation)
    table = combined(call, plan, operation, inner, [values], lambda read, point: read(values, point).astype(dtype))
    result = call.compute(shape, lambda *i: _REDUCERS[operation](tensor(*i).astype(inner), table(*i)).astype(dtype))
    return with_rule(result, lambda: _rule(call, plan, operation, tensor, converted(values, dtype), result))


def _rule(call: OpCall, plan: Updates, operation: str, start: Tensor, values: Tensor, result: Tensor) -> Rule:
    """The gradient of a tensor whose elements each combine one of `start` with their updates."""
    spread, inner = broadcast_to(values, plan.shape), types.working(types.type_of(result))

    def of_each(how: str, term: Callable[[Any, Any], Any]) -> Tensor:
        """Combines `term(value, result)` over all that an element is made of."""

        def given(read: Read, point: Sequence[Any]) -> Any:
            return term(read(values, point), read(result, plan.place(read, point)))

        table = combined(call, plan, how, inner, [values, result], given)
        return call.compute(
            plan.target, lambda *i: _REDUCERS[how](term(start(*i), result(*i)).astype(inner), table(*i))
        )

    def rule(part: Callable[[Any, Any, Sequence[Any]], Any]) -> Rule:
        """`part(head, value, at)` is the gradient of a value that goes to the element `at`."""

        def backward(head: Tensor) -> list[Tensor]:
            count = head.ndim - len(plan.target)

            def of_update(*i: Any) -> Any:
                at = plan.place(broadcast_read, i[count:])
                return part(head(*i[:count], *at), spread(*i[count:]), at)

            of_start = call.compute(shape_of(head), lambda *i: part(head(*i), start(*i[count:]), i[count:]))
            return [of_start, call.compute([*shape_of(head)[:count], *plan.shape], of_update)]

        return Rule([start, spread], backward)

    if operation == "add":
        return rule(lambda head, value, at: head)
    if operation != "mul":
        ties = held_constant(of_each("add", lambda value, best: value == best))
        return rule(lambda head, value, at: te.if_then_else(value == result(*at), head / ties(*at), 0))

    def only_zero(value: Any, kept: Any) -> Any:
        return te.if_then_else(value == 0, kept, 0)

    # A lone zero among the other factors stays in the product, which is then exact to the second order. The table
    # behind `nonzero` has no gradient, so the third is refused.
    table, zeros = of_each("mul", lambda v, _: te.if_then_else(v == 0, 1, v)), of_each("add", lambda v, _: v == 0)
    nonzero = with_rule(copy(table), lambda: rule(lambda h, v, at: te.if_then_else(v == 0, 0, h * table(*at) / v)))
    zero = with_rule(of_each("add", lambda v, _: only_zero(v, v)), lambda: rule(lambda h, v, at: only_zero(v, h)))

    def of_factor(head: Any, value: Any, at: Sequence[Any]) -> Any:
        others = zeros(*at) - (value == 0).astype(inner)
        rest = te.if_then_else(others == 0, 1, te.if_then_else(others == 1, zero(*at) - only_zero(value, value), 0))
        return head * (nonzero(*at) / te.if_then_else(value == 0, 1, value) * rest)

    held_constant(zeros)
    return rule(of_factor)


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

    The result has exactly `minlength` elements: a number outside is an error at the next synchronisation.
    """
    call = OpCall("bincount")
    numbers = call.tensor(x)
    numbers = index_tensor(call, converted(numbers, INT32) if numbers.dtype == "bool" else numbers)
    if minlength is None or numbers.ndim != 1:
        call.refuse("Give a vector of numbers, and minlength=, since the size of the result cannot depend on data.")
    bins, shape = call.size(minlength, "minlength"), shape_of(numbers)
    plan = Updates(shape, (bins,), [numbers], lambda read, point: [checked_position(call, read(numbers, point), bins)])
    if weights is None:
        counts = combined(call, plan, "add", value_type(index(shape[0])), [], lambda read, point: 1)
        return converted(counts, types.chosen(dtype, INT64))
    given, result = call.tensor(weights), types.chosen(dtype, FLOAT64)
    call.broadcast_to(shape_of(given), shape, "The tensor of weights")
    if given.ndim and context.stands_for_arrays():
        call.agree(shape_of(given)[0], shape[0], "The lengths of the weights and the numbers")
        if dtype is None and holds(shape[0], "eq", 0):
            return bincount(numbers, None, minlength)  # NumPy ignores the weights of nothing, and their type
    inner = types.working(result) if result.is_float or result.bits >= 32 else INT32
    sums = combined(call, plan, "add", inner, [given], lambda read, point: read(given, point))
    return converted(with_rule(sums, lambda: _rule(call, plan, "add", zeros_like(sums), given, sums)), result)
