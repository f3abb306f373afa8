"""A stable merge sort, and what is built on it.

Short runs are sorted by counting. Each later kernel merges pairs of runs: a work-item finds by bisection where its
piece of the result starts in both, and merges from there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelgen import te, tir
from kernelgen._tensor.builder import IRBuilder
from kernelgen._tensor.expression import value_type
from kernelgen._tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import Call
from kernelgen.ops._elementwise import converted
from kernelgen.ops._launch import around, is_for_cpu, wide, work_items
from kernelgen.ops._shapes import ravel
from kernelgen.ops._sizes import Size, ceildiv, flatten, index, is_known, least, product, replaced, shape_of, tidy

_RUN = 16


def _precedes(a: Any, b: Any, descending: bool = False, nan_first: bool = False) -> Any:
    ordered = a > b if descending else a < b
    if not types.type_of(a).is_float:
        return ordered
    return te.any(ordered, te.all(te.isnan(a), b == b) if nan_first else te.all(te.isnan(b), a == a))


def _bisect(ib: IRBuilder, low: Any, high: Any, is_before: Callable[[Any], Any]) -> Any:
    """The first position in a range that is not before the one sought."""
    ends = ib.allocate(low.dtype, 2, "ends", "local")
    ends[0], ends[1] = low, high
    with ib.while_loop(ends[0] < ends[1]):
        middle = ib.let("middle", ends[0] + ((ends[1] - ends[0]) >> 1))
        goes_on = ib.let("goes_on", is_before(middle))
        ends[0], ends[1] = te.if_then_else(goes_on, middle + 1, ends[0]), te.if_then_else(goes_on, ends[1], middle)
    return ib.let("found", ends[0])


class _Sort:
    """Sorts the first `wanted` places of each line, and keeps no more than that many of any run."""

    def __init__(self, call: Call, x: Tensor, axis: int, wanted: Size, descending: bool, nan_first: bool) -> None:
        self._call, self._x, self._axis, self._wanted = call, x, axis, wanted
        self._precedes: Callable[[Any, Any], Any] = lambda a, b: _precedes(a, b, descending, nan_first)
        outer, self._length, self._stride = around(shape_of(x), axis)
        self._lines, self._counter = product([outer, self._stride]), value_type(index(self._length))
        runs = (self._length - 1) // _RUN
        if is_known(runs):
            self._passes = max(runs, 0).bit_length()
        else:
            self._passes = sum(
                te.if_then_else(runs >= 1 << bit, 1, 0) for bit in range(min(self._counter.bits, 48) - 4)
            )

    def results(self, with_positions: bool) -> list[Tensor]:
        """The values, and where they were."""
        dtypes = [self._x.dtype, str(self._counter)][: 1 + with_positions]
        # The passes go back and forth between two halves, and end in the first.
        shape = (1 if is_known(self._passes) and not self._passes else 2, self._lines, self._length)
        made = te.extern([shape] * len(dtypes), [self._x], self._code, name=f"{self._call.name}_runs", dtype=dtypes)
        others = replaced(shape_of(self._x), self._axis)

        def in_place(halves: Tensor) -> Tensor:
            return self._call.compute(
                replaced(shape_of(self._x), self._axis, self._wanted),
                lambda *i: halves(0, flatten(replaced(i, self._axis), others), i[self._axis]),
            )

        return list(map(in_place, made if with_positions else [made]))

    def _start(self, passes_done: Any, line: Any) -> Any:
        return ((self._passes - passes_done) % 2 * wide(self._lines) + line) * self._length

    def _code(self, ins: Any, outs: Any) -> Any:
        ib = tir.ir_builder.create()
        arrays = list(map(ib.buffer_ptr, outs))
        self._sort_runs(ib, ib.buffer_ptr(ins[0]), *arrays)
        if not is_known(self._passes) or self._passes:
            with ib.for_range(0, self._passes, "passes_done", "int64") as passes_done:
                self._merge_runs(ib, passes_done, arrays)
        return ib.get()

    def _sort_runs(self, ib: IRBuilder, source: Any, keys: Any, positions: Any = None) -> None:
        length, stride = self._length, self._stride
        with work_items(ib, (self._lines, length)) as (line, place):
            first = place // _RUN * _RUN

            def read(position: Any) -> Any:
                return ib.let("key", source[(line // stride * length + position) * stride + line % stride])

            own, rank = read(place), ib.allocate("int32", 1, "rank", "local")
            rank[0] = 0
            with ib.for_range(0, least(length - first, _RUN), "k") as k:
                other = read(first + k)
                is_ahead = te.if_then_else(k < place % _RUN, ~self._precedes(own, other), self._precedes(other, own))
                rank[0] += is_ahead.astype("int32")
            at = self._start(0, line) + first + rank[0]
            keys[at] = own
            if positions is not None:
                positions[at] = place.astype(self._counter)

    def _merge_runs(self, ib: IRBuilder, passes_done: Any, arrays: list[Any]) -> None:
        keys, length, wanted = arrays[0], wide(self._length), wide(self._wanted)
        width, piece = wide(_RUN) << passes_done, 4096 if is_for_cpu() else 16
        shape = self._lines, ceildiv(length, 2 * width), ceildiv(te.min(2 * width, wanted), piece)
        with work_items(ib, shape) as (line, pair, part):
            first, done = pair * 2 * width, part * piece
            left = self._start(passes_done, line) + first
            right, out = left + width, self._start(passes_done + 1, line) + first
            lefts, rights = (te.max(te.min(length - first - gap, width, wanted), 0) for gap in (0, width))
            stop = te.min(done + piece, lefts + rights, wanted)
            with ib.if_scope(done < stop):

                def is_taken(count: Any) -> Any:
                    return ~self._precedes(keys[right + done - 1 - count], keys[left + count])

                taken = ib.allocate("int64", 1, "taken", "local")
                taken[0] = _bisect(ib, te.max(done - rights, 0), te.min(done, lefts), is_taken)
                with ib.for_range(done, stop, "k", "int64") as k:
                    a = ib.let("a", taken[0])
                    b = k - a
                    is_right_first = te.all(b < rights, self._precedes(keys[right + b], keys[left + a]))
                    is_right = ib.let("is_right", te.any(a >= lefts, is_right_first))
                    at = ib.let("at", te.if_then_else(is_right, right + b, left + a))
                    for array in arrays:
                        array[out + k] = array[at]
                    taken[0] = a + (~is_right).astype("int64")


def _whole_sort(name: str, x: object, axis: int | None, descending: bool) -> _Sort:
    call = Call(name)
    tensor = call.tensor(ravel(x) if axis is None else x)
    d = call.axis(axis or 0, tensor.ndim)
    return _Sort(call, tensor, d, shape_of(tensor)[d], descending, nan_first=False)


def sort(
    x: object, axis: int | None = -1, kind: object = None, *, stable: object = None, descending: bool = False
) -> Tensor:
    """Sorted along an axis, or flattened. NaN comes last in both directions. Every `kind` is stable."""
    return _whole_sort("sort", x, axis, descending).results(with_positions=False)[0]


def argsort(
    x: object,
    axis: int | None = -1,
    kind: object = None,
    *,
    stable: object = None,
    descending: bool = False,
    dtype: object = "int64",
) -> Tensor:
    """The positions from which `sort` takes its elements. Equal ones keep their order."""
    positions = _whole_sort("argsort", x, axis, descending).results(with_positions=True)[1]
    return converted(positions, types.chosen(dtype, types.type_of(positions)))


def topk(x: object, k: Any, axis: int = -1, largest: bool = True, *, dtype: object = "int64") -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along an axis, in order, and their positions.

    NaN counts as the largest, and of equal elements the first comes first.
    """
    call = Call("topk")
    tensor, count = call.tensor(x), call.size(k, "k")
    d = call.axis(axis, tensor.ndim)
    call.require(count, "ge", 0, "k cannot be negative, but is {0}.")
    call.require(count, "le", shape_of(tensor)[d], "k is {0}, but the axis has only {1} elements.")
    values, positions = _Sort(call, tensor, d, tidy(count), largest, nan_first=largest).results(with_positions=True)
    return values, converted(positions, types.chosen(dtype, types.type_of(positions)))


def searchsorted(a: object, v: object, side: str = "left") -> Tensor:
    """For each value, the first place where it could be inserted in the sorted vector `a`, or else the last."""
    call = Call("searchsorted")
    table, values, side = call.tensor(a), call.tensor(v), call.choice(side, ("left", "right"), "The side")
    if table.ndim != 1:
        call.refuse("The sorted tensor must be a vector.")
    dtype = types.common(types.type_of(table), types.type_of(values))

    def code(ins: Any, outs: Any) -> Any:
        ib = tir.ir_builder.create()
        entries, sought, places = map(ib.buffer_ptr, [*ins, *outs])
        with work_items(ib, [product(shape_of(values))]) as (i,):
            value = ib.let("value", sought[i].astype(dtype))

            def is_before(position: Any) -> Any:
                entry = entries[position].astype(dtype)
                return _precedes(entry, value) if side == "left" else ~_precedes(value, entry)

            places[i] = _bisect(ib, wide(0), wide(shape_of(table)[0]), is_before)
        return ib.get()

    found: Tensor = te.extern([shape_of(values)], [table, values], code, name=call.name, dtype="int64")
    return found
