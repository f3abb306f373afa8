"""A stable merge sort, and what is built on it.

Short runs are sorted by counting. Each later kernel merges pairs of runs: a work-item finds by bisection where its
piece of the result starts in both, and merges from there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelgen import te, tir
from kernelgen._core.dtype import DType, parse_dtype
from kernelgen._language.tensor.builder import IRBuilder
from kernelgen._language.tensor.expression import value_type
from kernelgen._language.tensor.gradients import differentiated_as
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.errors import DefinitionError
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import converted
from kernelgen.ops._indexing import take_along_axis
from kernelgen.ops._launch import is_for_cpu, kept, work_items
from kernelgen.ops._shapes import ravel
from kernelgen.ops._sizes import (
    Size,
    ceildiv,
    flatten,
    index,
    inserted,
    is_known,
    least,
    product,
    replaced,
    shape_of,
    wide,
)

_RUN = 16


def _flipped(bits: Any) -> Any:
    """The bits of a float as an integer that has the same order, and back."""
    return bits ^ (bits >> types.type_of(bits).bits - 1 & te.max_value(bits.dtype))


def _key(value: Any, descending: bool = False, nan_first: bool = False, joins_zeros: bool = True) -> Any:
    """An integer that is less for a value that comes earlier. Those compare without a branch."""
    dtype = types.type_of(value)
    if dtype.is_complex:
        raise DefinitionError("Complex numbers have no order. Use their .real, .imag or abs().")
    if not dtype.is_float:
        whole = value.astype("uint8") if dtype.is_bool else value
        return ~whole if descending else whole
    bits = te.reinterpret(DType("int", dtype.bits), value)
    key = _flipped(te.if_then_else(te.all(joins_zeros, value == 0), 0, bits))
    end = (te.min_value if nan_first else te.max_value)(key.dtype)
    return te.if_then_else(te.isnan(value), end, ~key if descending else key)


def _value(key: Any, dtype: DType, descending: bool) -> Any:
    key = ~key if descending else key
    return te.reinterpret(dtype, _flipped(key)) if dtype.is_float else key.astype(dtype)


def _count(condition: Any) -> Any:
    return condition.astype("int32")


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

    def __init__(self, call: OpCall, x: Tensor, axis: int, wanted: Size, key: Callable[[Any], Any]) -> None:
        self._call, self._axis, self._wanted = call, axis, wanted
        self._others, self._length = replaced(shape_of(x), axis), shape_of(x)[axis]
        self._lines, self._counter = product(self._others), value_type(index(self._length))
        self._keys = call.compute(
            [*self._others, self._length], lambda *i: key(x(*inserted(i[:-1], axis, i[-1]))), f"{call.name}_keys"
        )
        runs = (self._length - 1) // _RUN
        if is_known(runs):
            self._passes = max(runs, 0).bit_length()
        else:
            self._passes = sum(
                te.if_then_else(runs >= 1 << bit, 1, 0) for bit in range(min(self._counter.bits, 48) - 4)
            )

    def result(self, with_positions: bool, finish: Callable[[Any], Any]) -> Tensor:
        """`finish` of each key in order, or of where it was."""
        dtypes = [self._keys.dtype, str(self._counter)][: 1 + with_positions]
        # The passes go back and forth between two halves, and end in the first.
        shape = (1 if is_known(self._passes) and not self._passes else 2, self._lines, self._length)
        made = te.extern([shape] * len(dtypes), [self._keys], self._code, name=f"{self._call.name}_runs", dtype=dtypes)
        halves, axis = made[1] if with_positions else made, self._axis
        return self._call.compute(
            inserted(self._others, axis, self._wanted),
            lambda *i: finish(halves(0, flatten(replaced(i, axis), self._others), i[axis])),
        )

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
        with work_items(ib, (self._lines, ceildiv(self._length, _RUN), _RUN)) as (line, run, place):
            first = run * _RUN
            count, start = least(self._length - first, _RUN), line * self._length + first
            with ib.if_scope(place < count):
                own, rank = ib.let("own", source[start + place]), ib.allocate("int32", 1, "rank", "local")
                rank[0] = 0
                with ib.for_range(0, count, "k") as k:
                    other = ib.let("other", source[start + k])
                    rank[0] += _count(other < own) + (_count(other == own) & _count(k < place))
                at = self._start(0, line) + first + rank[0]
                keys[at] = own
                if positions is not None:
                    positions[at] = (first + place).astype(self._counter)

    def _merge_runs(self, ib: IRBuilder, passes_done: Any, arrays: list[Any]) -> None:
        keys, length, wanted = arrays[0], wide(self._length), wide(self._wanted)
        width, piece = wide(_RUN) << passes_done, 512 if is_for_cpu() else 16
        shape = self._lines, ceildiv(length, 2 * width), ceildiv(te.min(2 * width, wanted), piece)
        with work_items(ib, shape) as (line, pair, part):
            first, done = kept(ib, "first", pair * 2 * width), kept(ib, "done", part * piece)
            left = kept(ib, "left", self._start(passes_done, line)) + first
            right, out = left + width, kept(ib, "out", self._start(passes_done + 1, line)) + first
            lefts = ib.let("lefts", te.min(length - first, width, wanted))
            rights = ib.let("rights", te.max(te.min(length - first - width, width, wanted), 0))
            stop = ib.let("stop", te.min(done + piece, lefts + rights, wanted))
            with ib.if_scope(done < stop):

                def is_taken(count: Any) -> Any:
                    return keys[left + count] <= keys[right + done - 1 - count]

                taken = ib.allocate("int64", 1, "taken", "local")
                taken[0] = _bisect(ib, te.max(done - rights, 0), te.min(done, lefts), is_taken)
                last = ib.let("last", te.if_then_else(rights > 0, right + rights - 1, left))
                with ib.for_range(done, stop, "k", "int64") as k:
                    # A run that is used up is read at its end, and arithmetic chooses: a branch would be a coin toss.
                    a = ib.let("a", taken[0])
                    here = ib.let("here", left + te.min(a, lefts - 1))
                    there = ib.let("there", te.min(right + k - a, last))
                    is_less = _count(keys[there] < keys[here])
                    is_right = ib.let("is_right", _count(a >= lefts) | _count(k - a < rights) & is_less)
                    at = ib.let("at", here + is_right * (there - here))
                    for array in arrays:
                        array[out + k] = array[at]
                    taken[0] = a + 1 - is_right


def _operand(name: str, x: object, axis: int | None) -> tuple[OpCall, Tensor, int, Size]:
    call = OpCall(name)
    tensor = call.tensor(ravel(x) if axis is None else x)
    d = call.axis(axis or 0, tensor.ndim)
    return call, tensor, d, shape_of(tensor)[d]


def sort(
    x: object, axis: int | None = -1, kind: object = None, *, stable: object = None, descending: bool = False
) -> Tensor:
    """Sorted along an axis, or flattened. NaN comes last in both directions. Every `kind` is stable."""
    call, tensor, d, length = _operand("sort", x, axis)
    keys = _Sort(call, tensor, d, length, lambda value: _key(value, descending, joins_zeros=False))
    result = keys.result(with_positions=False, finish=lambda key: _value(key, types.type_of(tensor), descending))
    return differentiated_as(result, lambda: take_along_axis(tensor, argsort(tensor, d, descending=descending), d))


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
    keys = _Sort(*_operand("argsort", x, axis), lambda value: _key(value, descending))
    return keys.result(with_positions=True, finish=lambda position: position.astype(dtype))


def topk(x: object, k: Any, axis: int = -1, largest: bool = True, *, dtype: object = "int64") -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along an axis, in order, and their positions.

    NaN counts as the largest, and of equal elements the first comes first.
    """
    call = OpCall("topk")
    tensor, count = call.tensor(x), call.size(k, "k")
    d = call.axis(axis, tensor.ndim)
    call.require(count, "ge", 0, "k cannot be negative, but is {0}.")
    call.require(count, "le", shape_of(tensor)[d], "k is {0}, but the axis has only {1} elements.")
    keys = _Sort(call, tensor, d, count, lambda value: _key(value, largest, nan_first=largest))
    positions = keys.result(with_positions=True, finish=lambda position: position)
    values = call.compute(shape_of(positions), lambda *i: tensor(*replaced(i, d, positions(*i))), "topk_values")
    return values, converted(positions, parse_dtype(dtype))


def searchsorted(a: object, v: object, side: str = "left") -> Tensor:
    """For each value, the first place where it could be inserted in the sorted vector `a`, or else the last."""
    call = OpCall("searchsorted")
    table, values, side = call.tensor(a), call.tensor(v), call.choice(side, ("left", "right"), "The side")
    if table.ndim != 1:
        call.refuse("The sorted tensor must be a vector.")
    dtype = types.common(types.type_of(table), types.type_of(values))

    def code(ins: Any, outs: Any) -> Any:
        ib = tir.ir_builder.create()
        entries, sought, places = map(ib.buffer_ptr, [*ins, *outs])
        with work_items(ib, [product(shape_of(values))]) as (i,):
            value = ib.let("value", _key(sought[i].astype(dtype)))

            def is_before(position: Any) -> Any:
                entry = _key(entries[position].astype(dtype))
                return entry < value if side == "left" else entry <= value

            places[i] = _bisect(ib, wide(0), wide(shape_of(table)[0]), is_before)
        return ib.get()

    found: Tensor = te.extern([shape_of(values)], [table, values], code, name=call.name, dtype="int64")
    return found
