"""Layouts and sliding windows, for convolution and pooling in any number of dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops._call import OpCall, listed
from kernelgen.ops._sizes import Size, ceildiv, greatest, least, shape_of, tidy

_SPATIAL = "DHW"


class AxisOrder:
    """Where a tensor keeps two named axes, such as N and C, and the spatial ones."""

    def __init__(self, call: OpCall, x: Tensor, text: str | None, named: str, rank: int | None = None) -> None:
        rank = x.ndim - 2 if rank is None else rank
        if x.ndim != rank + 2 or not 1 <= rank <= len(_SPATIAL):
            expected = rank + 2 if 1 <= rank <= len(_SPATIAL) else "from 3 to 5"
            call.refuse(f"{x.name} must have {expected} dimensions: {named[0]}, {named[1]} and the spatial ones.")
        self.rank, self.spatial = rank, _SPATIAL[-rank:]
        usual = named + self.spatial
        self.text = usual if text is None else str(text).strip().upper().replace("L", "W")
        if sorted(self.text) != sorted(usual):
            call.refuse(f"The layout must be the letters {usual} in some order, not {text!r}.")
        self._places = [self.text.index(letter) for letter in usual]

    def split(self, items: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
        """The items of the two named axes, and those of the spatial ones."""
        first, second, *spatial = (items[place] for place in self._places)
        return first, second, spatial

    def join(self, first: Any, second: Any, spatial: Sequence[Any]) -> list[Any]:
        items = [first, second, *spatial]
        return [items[self._places.index(place)] for place in range(len(items))]

    def sizes(self, x: Tensor) -> tuple[Size, Size, list[Size]]:
        return self.split(shape_of(x))


class SlidingWindow(NamedTuple):
    """A window that slides along one axis, which is padded `before` and `after`."""

    size: Size
    taps: Size
    stride: int
    dilation: int
    before: Size = 0
    after: Size = 0

    @property
    def reach(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    def count(self, ceil_mode: bool = False) -> Size:
        """In `ceil_mode` the last window may overhang, if it starts before the padding at the end."""
        room = self.size + self.before + self.after - self.reach
        if not ceil_mode:
            return tidy(room // self.stride + 1)
        last = ceildiv(room, self.stride)
        return tidy(greatest(last, least(last + 1, ceildiv(self.size + self.before, self.stride))))

    def source(self, position: Any, tap: Any) -> Any:
        """The index in the padded input."""
        return position * self.stride + tap * self.dilation


def each_axis(call: OpCall, given: Any, rank: int, what: str, minimum: int = 1) -> list[int]:
    values = listed(given)
    if len(values) not in (1, rank):
        call.refuse(f"{what} must be one number or {rank}, not {given!r}.")
    return [call.integer(value, what, minimum) for value in (values * rank)[:rank]]


def explicit_padding(call: OpCall, padding: Any, rank: int) -> list[tuple[Size, Size]]:
    """From one number, one for each axis, a pair for each, or all the starts and then all the ends."""
    given = listed(padding)
    if len(given) == rank and all(isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2 for pair in given):
        given = (*(pair[0] for pair in given), *(pair[1] for pair in given))
    if len(given) not in (1, rank, 2 * rank):
        call.refuse(f"The padding must be 1, {rank} or {2 * rank} numbers, or {rank} pairs; not {padding!r}.")
    ends = call.sizes((given * 2 * rank)[: 2 * rank], "The padding")
    return list(zip(ends[:rank], ends[rank:], strict=True))


def shared_out(call: OpCall, padding: str, total: Size) -> tuple[Size, Size]:
    """The padding that a word asks for, where "same" needs `total`."""
    word = call.choice(padding, ("valid", "same", "same_upper", "same_lower"), "A padding that is a word")
    half = tidy(total // 2)
    ends = half, tidy(total - half)
    return (0, 0) if word == "valid" else ends[::-1] if word == "same_lower" else ends


def windows(
    call: OpCall,
    sizes: Sequence[Size],
    taps: Sequence[Size],
    strides: Any,
    padding: Any,
    dilation: Any,
    slack: bool = False,
) -> list[SlidingWindow]:
    """With `slack`, a window may overhang the padded input by less than a stride."""
    rank = len(sizes)
    steps, gaps = each_axis(call, strides, rank, "A stride"), each_axis(call, dilation, rank, "A dilation")
    bare = list(map(SlidingWindow, sizes, taps, steps, gaps))
    if isinstance(padding, str):
        totals = [greatest(w.reach - 1 - (w.size - 1) % w.stride, 0) for w in bare]
        ends = [shared_out(call, padding, tidy(total, taps)) for total in totals]
    else:
        ends = explicit_padding(call, padding, rank)
    result = [w._replace(before=before, after=after) for w, (before, after) in zip(bare, ends, strict=True)]
    for w in result:
        room = w.size + w.before + w.after + slack * (w.stride - 1)
        call.require(w.reach, "le", room, "A window of {0} does not fit an input that is {1} with its padding.")
    return result
