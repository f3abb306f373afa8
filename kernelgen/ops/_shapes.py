"""The same elements in another shape or order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kernelgen._core.ir import make
from kernelgen._core.ir.varying import is_varying
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import value_of
from kernelgen._language.tensor.memory import lies_in_rows
from kernelgen._language.tensor.tensor import Tensor, memory_of, unshared, view_in
from kernelgen._language.tensor.wording import counted
from kernelgen.ops._call import Axes, OpCall, listed
from kernelgen.ops._sizes import (
    Shape,
    Size,
    broadcast_read,
    exact_quotient,
    flatten,
    greatest,
    holds,
    index,
    inserted,
    is_known,
    least,
    product,
    same,
    same_shape,
    shape_of,
    tidy,
    unflatten,
)


def _runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of axes that hold equally many elements, so that indices stay simple."""
    left, right = ([d for d, size in enumerate(shape) if not same(size, 1)] for shape in (old, new))
    while left or right:
        lengths = sorted(((a + 1, b + 1) for a in range(len(left)) for b in range(len(right))), key=sum)
        a, b = next(
            (n for n in lengths if same(product(old[d] for d in left[: n[0]]), product(new[d] for d in right[: n[1]]))),
            (len(left), len(right)),
        )
        yield left[:a], right[:b]
        left, right = left[a:], right[b:]


def reshaped(call: OpCall, x: Tensor, shape: Sequence[Size]) -> Tensor:
    old, new = shape_of(x), tuple(shape)
    if same_shape(old, new):
        return call.unchanged(x)
    runs = list(_runs(old, new))

    def element(*i: Any) -> Any:
        indices: dict[int, Any] = {}
        for source, target in runs:
            position = flatten([i[d] for d in target], [new[d] for d in target])
            indices.update(zip(source, unflatten(position, [old[d] for d in source]), strict=True))
        return x(*(indices.get(d, 0) for d in range(len(old))))

    return call.compute(new, element)


def reshape(x: object, shape: Any) -> Tensor:
    """The elements in row-major order, in another shape. One size may be -1, for whatever is left."""
    call = OpCall("reshape", gives_a_view=True)
    tensor, new = call.tensor(x), list(call.sizes(shape, "A size"))
    count, wanted = product(shape_of(tensor)), tuple(new)
    unknown = [d for d, size in enumerate(new) if is_known(size) and size < 0]
    if unknown:
        rest = product(size for d, size in enumerate(new) if d != unknown[0])
        if len(unknown) > 1 or new[unknown[0]] != -1 or same(rest, 0):
            call.refuse(f"The shape {wanted} is ambiguous: only one size may be -1, and then no other may be 0.")
        new[unknown[0]] = _quotient(shape_of(tensor), [size for d, size in enumerate(new) if d != unknown[0]])
    call.require(count, "eq", product(new), f"{{0}} elements do not fit the shape {wanted}.")
    call.gives_a_view = bool(is_view := _merges_in_place(tensor, [old for old, _ in _runs(shape_of(tensor), (*new,))]))
    return _shared(reshaped(call, tensor, new), tensor, is_view)


def _merges_in_place(x: Tensor, runs: Sequence[Sequence[int]], without_gaps: bool = False) -> bool | None:
    """Whether NumPy can make one axis of each run without a copy. None if that depends on what is not known."""
    pairs = [pair for run in runs for pair in itertools.pairwise(run)]
    if not context.stands_for_arrays() or not any(len(run) > 1 - without_gaps for run in runs):
        return True
    whole, view, shape = memory_of(x).first, view_in(x), shape_of(x)
    if not lies_in_rows(whole):
        return None
    if view is None:
        return True
    if view.part and without_gaps:
        return False
    if (found := view.steps(view.address)) is None:
        return None
    strides = [tidy(value_of(step)) for step in found[1]]
    gaps = [tidy(strides[a] - strides[b] * shape[b]) for a, b in pairs]
    gaps += [tidy(strides[runs[-1][-1]] - 1)] if without_gaps else []
    if all(same(gap, 0) for gap in gaps):
        return True
    return False if is_known(*gaps, *shape) else None


def is_dense(x: Tensor) -> bool | None:
    """Whether NumPy's array has the order of C, and no gaps. None if that is not known."""
    return _merges_in_place(x, [[d for d, size in enumerate(shape_of(x)) if not same(size, 1)]], without_gaps=True)


def _shared(result: Tensor, x: Tensor, is_view: bool | None) -> Tensor:
    result = result if is_view else unshared(result)
    if is_view is None:
        memory_of(x).may_be(memory_of(result))
    return result


def _quotient(factors: Sequence[Size], divisors: Sequence[Size]) -> Size:
    """Symbolic sizes are cancelled by hand, because one that is zero would make the quotient zero."""
    above, below = list(factors), []
    for divisor in divisors:
        match = next((d for d, factor in enumerate(above) if same(factor, divisor)), None)
        if match is None:
            below.append(divisor)
        else:
            del above[match]
    whole = exact_quotient(product(above), product(below))
    return tidy(product(above) // product(below) if whole is None else whole, factors)


def ravel(x: object) -> Tensor:
    """All the elements along one axis."""
    tensor = OpCall("reshape").tensor(x)
    return _shared(reshape(tensor, -1), tensor, is_dense(tensor))


def _permuted(call: OpCall, x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x
    shape = shape_of(x)
    return call.compute([shape[d] for d in order], lambda *i: x(*(i[order.index(d)] for d in range(x.ndim))))


def transpose(x: object, axes: Sequence[int] | None = None) -> Tensor:
    """With the axes in the order given, or else reversed."""
    call = OpCall("transpose", gives_a_view=True)
    tensor = call.tensor(x)
    order = call.axes(axes, tensor.ndim)
    if len(order) != tensor.ndim:
        call.refuse(f"The order {axes} must list all {tensor.ndim} axes.")
    return _permuted(call, tensor, order[::-1] if axes is None else order)


def swapaxes(x: object, axis1: int, axis2: int) -> Tensor:
    """With two axes exchanged."""
    call = OpCall("transpose", gives_a_view=True)
    tensor = call.tensor(x)
    a, b = call.axis(axis1, tensor.ndim), call.axis(axis2, tensor.ndim)
    return _permuted(call, tensor, [{a: b, b: a}.get(d, d) for d in range(tensor.ndim)])


def matrix_transpose(x: object) -> Tensor:
    """With the last two axes exchanged."""
    return swapaxes(x, -1, -2)


def moveaxis(x: object, source: Axes, destination: Axes) -> Tensor:
    """With some axes in new places, and the others in their old order."""
    call = OpCall("moveaxis", gives_a_view=True)
    tensor = call.tensor(x)
    moved, places = call.axes(source, tensor.ndim), call.axes(destination, tensor.ndim)
    if len(moved) != len(places):
        call.refuse(f"{counted(len(moved), 'axis')} cannot move to {counted(len(places), 'place')}.")
    order = tuple(d for d in range(tensor.ndim) if d not in moved)
    for place, axis in sorted(zip(places, moved, strict=True)):
        order = inserted(order, place, axis)
    return _permuted(call, tensor, order)


def expand_dims(x: object, axis: int | Sequence[int]) -> Tensor:
    """With new axes of size 1, at these places of the result."""
    call = OpCall("expand_dims", gives_a_view=True)
    tensor = call.tensor(x)
    shape = shape_of(tensor)
    for place in sorted(call.axes(axis, tensor.ndim + len(listed(axis)))):
        shape = inserted(shape, place, 1)
    return reshaped(call, tensor, shape)


def squeeze(x: object, axis: Axes = None) -> Tensor:
    """Without these axes, or without every axis that has size 1."""
    call = OpCall("squeeze", gives_a_view=True)
    tensor = call.tensor(x)
    shape = shape_of(tensor)
    dropped = [d for d in call.axes(axis, tensor.ndim) if axis is not None or holds(shape[d], "eq", 1)]
    for d in dropped:
        call.require(shape[d], "eq", 1, f"Axis {d} has the size {{0}}, so it cannot be squeezed out.")
    kept = [d for d in range(tensor.ndim) if d not in dropped]
    # A rank cannot follow data. A model's is fixed, as is that of a PyTorch operator, which is traced with no sizes.
    is_fixed = context.current().is_classic and not context.decide(make.TRUE)
    for d in [d for d in kept if axis is None and (is_fixed or is_varying(index(shape[d])))]:
        rule = f"Axis {d} has the size 1 in this call, but was kept. Name the axes to squeeze."
        call.require(shape[d], "ne", 1, rule)
        if not is_fixed and (trace := context.current().trace):  # the function may read only the rank
            trace.require(make.op("ne", index(shape[d]), 1), rule)
    if not dropped:
        return call.unchanged(tensor)
    return call.compute(
        [shape[d] for d in kept], lambda *i: tensor(*(i[kept.index(d)] if d in kept else 0 for d in range(len(shape))))
    )


def broadcast_to(x: object, shape: Any) -> Tensor:
    """Repeated along new leading axes, and along those of size 1."""
    call = OpCall("broadcast_to", gives_a_view=True, is_writable=False)
    tensor, new = call.tensor(x), call.sizes(shape, "A size")
    call.broadcast_to(shape_of(tensor), new, "The tensor")
    return tensor if same_shape(shape_of(tensor), new) else call.compute(new, lambda *i: broadcast_read(tensor, i))


def broadcast_arrays(*tensors: object) -> tuple[Tensor, ...]:
    """Each tensor, broadcast to the shape that they have in common."""
    call = OpCall("broadcast_arrays")
    given = [call.tensor(x) for x in tensors]
    shape = call.broadcast(*map(shape_of, given))
    return tuple(broadcast_to(tensor, shape) for tensor in given)


def flip(x: object, axis: Axes = None) -> Tensor:
    """In reverse order along some axes, or all."""
    call = OpCall("flip", gives_a_view=True)
    tensor = call.tensor(x)
    shape, axes = shape_of(tensor), call.axes(axis, tensor.ndim)
    return call.compute(shape, lambda *i: tensor(*(shape[d] - 1 - j if d in axes else j for d, j in enumerate(i))))


def roll(x: object, shift: Any, axis: Axes = None) -> Tensor:
    """Shifted along some axes, or in row-major order. What leaves one end enters at the other."""
    call = OpCall("roll")
    tensor = call.tensor(x)
    shape, shifts = shape_of(tensor), call.sizes(shift, "A shift")
    if axis is None:
        return reshaped(call, roll(ravel(tensor), sum(shifts), 0), shape)
    axes = [call.axis(d, tensor.ndim) for d in listed(axis)]
    (count,) = call.broadcast([len(shifts)], [len(axes)])
    moves: dict[int, Size] = {}
    for k in range(count):
        moves[axes[k % len(axes)]] = moves.get(axes[k % len(axes)], 0) + shifts[k % len(shifts)]
    return call.compute(
        shape, lambda *i: tensor(*((j - moves[d]) % shape[d] if d in moves else j for d, j in enumerate(i)))
    )


def tile(x: object, reps: Any) -> Tensor:
    """The whole tensor, repeated `reps` times along each axis."""
    call = OpCall("tile")
    tensor, counts = call.tensor(x), call.counts(reps, "A number of repetitions")
    rank = max(tensor.ndim, len(counts))
    shape, counts = ((1,) * (rank - len(sizes)) + sizes for sizes in (shape_of(tensor), counts))

    def element(*i: Any) -> Any:
        return broadcast_read(
            tensor, [j if same(n, 1) else j % size for j, n, size in zip(i, counts, shape, strict=True)]
        )

    return call.compute([size * count for size, count in zip(shape, counts, strict=True)], element)


def diagonal(x: object, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements whose index along `axis2` is `offset` more than that along `axis1`, as a new last axis."""
    call = OpCall("diagonal", gives_a_view=True, is_writable=False)
    tensor, offset = call.tensor(x), call.integer(offset, "The offset")
    shape, (a, b) = shape_of(tensor), call.axes((axis1, axis2), tensor.ndim)
    starts = {a: max(-offset, 0), b: max(offset, 0)}
    kept = [d for d in range(tensor.ndim) if d not in starts]
    length = tidy(greatest(least(shape[a] - starts[a], shape[b] - starts[b]), 0), shape)
    return call.compute(
        [*(shape[d] for d in kept), length],
        lambda *i: tensor(*(i[-1] + starts[d] if d in starts else i[kept.index(d)] for d in range(tensor.ndim))),
    )
