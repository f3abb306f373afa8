"""Joining, splitting and padding."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from kernelgen import te
from kernelgen._language.tensor.tensor import Tensor
from kernelgen._language.tensor.whole import Whole
from kernelgen.ops import _math
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall, listed
from kernelgen.ops._indexing import select, take
from kernelgen.ops._shapes import expand_dims, ravel
from kernelgen.ops._sizes import Size, greatest, is_known, least, replaced, same, shape_of, tidy


def _tensors(call: OpCall, tensors: Iterable[object]) -> list[Tensor]:
    if isinstance(tensors, Whole) or not isinstance(tensors, Iterable):
        call.refuse("The tensors must be given as one list or tuple.")
    given = [call.tensor(x) for x in tensors]
    if not given or len({x.ndim for x in given}) > 1:
        call.refuse("The tensors must have the same number of dimensions." if given else "There are no tensors.")
    return given


def concatenate(tensors: Iterable[object], axis: int | None = 0) -> Tensor:
    """The tensors one after another along an axis, or flattened."""
    call = OpCall("concatenate")
    given = _tensors(call, tensors if axis is not None else map(ravel, tensors))
    d, dtype = call.axis(axis or 0, given[0].ndim), types.common(*map(types.type_of, given))
    shape = list(shape_of(given[0]))
    for tensor, other in itertools.product(given[1:], range(len(shape))):
        if other != d:
            shape[other] = call.agree(shape[other], shape_of(tensor)[other], f"The sizes along axis {other}")
    parts = [x for x in given if not same(shape_of(x)[d], 0)] or given[:1]
    starts = [tidy(start) for start in itertools.accumulate((shape_of(x)[d] for x in parts), initial=0)]

    def element(i: Sequence[Any], low: int, high: int) -> Any:
        if high - low == 1:
            return parts[low](*replaced(i, d, i[d] - starts[low])).astype(dtype)
        middle = (low + high) // 2
        return te.if_then_else(i[d] < starts[middle], element(i, low, middle), element(i, middle, high))

    return call.compute(replaced(shape, d, starts[-1]), lambda *i: element(i, 0, len(parts)))


def stack(tensors: Iterable[object], axis: int = 0) -> Tensor:
    """Tensors of one shape, along a new axis."""
    call = OpCall("stack")
    given = _tensors(call, tensors)
    return concatenate([expand_dims(x, call.axis(axis, x.ndim + 1)) for x in given], axis)


def _at_least(x: object, rank: int) -> Tensor:
    tensor = OpCall("stack").tensor(x)
    return expand_dims(tensor, range(max(rank - tensor.ndim, 0)))


def hstack(tensors: Iterable[object]) -> Tensor:
    """Joined along the second axis, or the first of vectors."""
    given = [_at_least(x, 1) for x in tensors]
    return concatenate(given, 1 if given and given[0].ndim > 1 else 0)


def vstack(tensors: Iterable[object]) -> Tensor:
    """Joined along the first axis. A vector is one row."""
    return concatenate([_at_least(x, 2) for x in tensors], 0)


def _along(x: Tensor, axis: int, part: object) -> Tensor:
    return select(x, (*[slice(None)] * axis, part))


def _split(name: str, x: object, where: Any, axis: int) -> list[Tensor]:
    call = OpCall(name, gives_a_view=True)
    tensor = call.tensor(x)
    d, shape = call.axis(axis, tensor.ndim), shape_of(tensor)
    if _is_row(where):
        return [_along(tensor, d, slice(*ends)) for ends in itertools.pairwise([0, *where, None])]
    count = call.integer(where, "The number of parts", 1)
    each, extra = tidy(shape[d] // count), tidy(shape[d] % count)
    if name == "split":
        call.require(shape[d], "eq", each * count, f"{{0}} elements cannot be split into {count} equal parts.")
        extra = 0

    def part(k: int) -> Tensor:
        start, length = k * each + least(k, extra), each + least(k + 1, extra) - least(k, extra)
        return call.compute(replaced(shape, d, length), lambda *i: tensor(*replaced(i, d, i[d] + start)))

    return [part(k) for k in range(count)]


def split(x: object, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """So many equal parts along an axis, or the parts between these positions."""
    return _split("split", x, indices_or_sections, axis)


def array_split(x: object, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """As `split`, but the first parts are one longer where the size does not divide."""
    return _split("array_split", x, indices_or_sections, axis)


def unstack(x: object, axis: int = 0) -> tuple[Tensor, ...]:
    """The tensor at each position along an axis."""
    call = OpCall("unstack")
    tensor = call.tensor(x)
    d = call.axis(axis, tensor.ndim)
    return tuple(_along(tensor, d, k) for k in range(call.integer(shape_of(tensor)[d], "The size of the axis")))


def repeat(x: object, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element `repeats` times along an axis, or of the flattened tensor. A list gives a number for each."""
    call = OpCall("repeat")
    tensor = call.tensor(ravel(x) if axis is None else x)
    d, shape = call.axis(axis or 0, tensor.ndim), shape_of(tensor)
    counts = call.counts(repeats, "A number of repetitions")
    if len(counts) != 1:
        call.agree(shape[d], len(counts), "The size of the axis and the number of counts")
        known = [call.integer(count, "A number of repetitions", 0) for count in counts]
        return take(call.unchanged(tensor), np.repeat(np.arange(len(known), dtype=np.uint32), known), d)
    return call.compute(replaced(shape, d, shape[d] * counts[0]), lambda *i: tensor(*replaced(i, d, i[d] // counts[0])))


def diff(x: object, n: int = 1, axis: int = -1) -> Tensor:
    """Each element less the one before it along an axis, `n` times over."""
    call = OpCall("diff")
    tensor = call.tensor(x)
    d, difference = call.axis(axis, tensor.ndim), _math.not_equal if tensor.dtype == "bool" else _math.subtract
    for _ in range(call.integer(n, "The order", 0)):
        tensor = difference(_along(tensor, d, slice(1, None)), _along(tensor, d, slice(None, -1)))
    return tensor


def _mirrored(position: Any, size: Size, reach: Size, repeats_edge: int) -> Any:
    """`reach` is how far the position may be outside."""
    period = 2 * (size - 1 + repeats_edge)
    if is_known(size, reach) and reach < size:
        # One reflection at each end, as clamps that are plain indices in the interior.
        folded = te.max(position, -position - repeats_edge)
        return te.min(folded, period - repeats_edge - folded)
    if same(period, 0):
        return 0
    folded = position % (period if is_known(period) else te.max(period, 1))
    return te.min(folded, period - repeats_edge - folded)


_SOURCES: dict[str, Callable[[Any, Size, Size], Any]] = {
    "constant": lambda position, size, reach: position,
    "edge": lambda position, size, reach: te.max(te.min(position, size - 1), 0),
    "reflect": lambda position, size, reach: _mirrored(position, size, reach, 0),
    "symmetric": lambda position, size, reach: _mirrored(position, size, reach, 1),
    "wrap": lambda position, size, reach: position % size,
}


def pad_widths(call: OpCall, given: Any, rank: int) -> list[tuple[Any, Any]]:
    pairs = _pairs(call, given, rank, "The widths")
    return [(call.size(before, "A width"), call.size(after, "A width")) for before, after in pairs]


def _pairs(call: OpCall, given: Any, rank: int, what: str) -> list[tuple[Any, Any]]:
    """A value for each end of each axis, broadcast as by `np.pad`."""
    rows = [listed(row) for row in given] if any(map(_is_row, listed(given))) else [listed(given)]
    if rank and (len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows)):
        call.refuse(f"{what} must be one value, one pair (before, after), or {rank} such pairs; not {given!r}.")
    return [(row[0], row[-1]) for row in (rows * rank)[:rank]]


def _is_row(item: object) -> bool:
    return isinstance(item, list | tuple | range) or (isinstance(item, np.ndarray) and item.ndim > 0)


def padded(
    call: OpCall, x: Tensor, widths: Sequence[tuple[Size, Size]], fill: Any = 0, mode: str = "constant", name: str = ""
) -> Tensor:
    """`fill` is one value, or a list with a pair for each axis."""
    shape, source = shape_of(x), _SOURCES[mode]
    axes = [d for d, ends in enumerate(widths) if not all(same(end, 0) for end in ends)]
    if not axes:
        return x

    def constant(value: Any) -> Any:
        return types.cast(value() if isinstance(value, Tensor) else value, x.dtype)

    def element(*i: Any) -> Any:
        indices, tests = list(i), []
        for d in axes:
            before, after = widths[d]
            position = i[d] - before
            indices[d] = source(position, shape[d], greatest(before, after))
            ends = ((0, before, position >= 0), (1, after, position < shape[d]))
            tests += [(d, end, test) for end, width, test in ends if not is_known(width) or width > 0]
        value = x(*indices)
        if mode != "constant":
            return value
        if not isinstance(fill, list):
            return te.if_then_else(te.all(*(test for *_, test in tests)), value, constant(fill))
        for d, end, test in tests:
            value = te.if_then_else(test, value, constant(fill[d][end]))
        return value

    return call.compute([size + sum(ends) for size, ends in zip(shape, widths, strict=True)], element, name)


def pad(x: object, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """With more elements before and after each axis. A negative width crops.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    call = OpCall("pad")
    tensor, mode = call.tensor(x), call.choice(mode, _SOURCES, "The mode")
    widths = pad_widths(call, pad_width, tensor.ndim)
    for size, ends in zip(shape_of(tensor), widths, strict=True):
        if mode != "constant" and not all(same(end, 0) for end in ends):
            call.require(size, "gt", 0, "An empty axis can only be padded with a constant.")
    if _is_row(constant_values):
        constant_values = _pairs(call, constant_values, tensor.ndim, "The constants")
    return padded(call, tensor, widths, constant_values, mode)
