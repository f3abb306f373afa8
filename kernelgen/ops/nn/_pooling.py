"""Pooling over windows that slide, or that share out the whole input."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen import te
from kernelgen._language.tensor.expression import named
from kernelgen._language.tensor.gradients import differentiated_as
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall, listed
from kernelgen.ops._joining import padded
from kernelgen.ops._reductions import position_reducer
from kernelgen.ops._sizes import Size, ceildiv, flatten, greatest, is_known, least, same, tidy, unflatten, wide
from kernelgen.ops.nn._windows import AxisOrder, SlidingWindow, each_axis, windows


class _Pooling:
    def __init__(self, name: str, x: object, layout: str | None, rank: int | None) -> None:
        self.call = OpCall(name)
        self.x = self.call.tensor(x)
        self.dtype, self.form = types.type_of(self.x), AxisOrder(self.call, self.x, layout, "NC", rank)
        self.batch, self.channels, self.sizes = self.form.sizes(self.x)

    def slide(
        self, kernel_size: Any, strides: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> list[SlidingWindow]:
        taps = each_axis(self.call, kernel_size, self.form.rank, "The size of a window")
        return windows(self.call, self.sizes, taps, taps if strides is None else strides, padding, dilation, ceil_mode)

    def pad(self, slides: Sequence[SlidingWindow], counts: Sequence[Size], fill: Any) -> Tensor:
        """As far as the last window reaches."""
        widths = [
            (w.before, tidy(greatest((count - 1) * w.stride + w.reach - w.size - w.before, 0)))
            for w, count in zip(slides, counts, strict=True)
        ]
        return padded(self.call, self.x, self.form.join((0, 0), (0, 0), widths), fill, name=f"{self.call.name}_pad")

    def stage(self, counts: Sequence[Size], element: Callable[..., Any], suffix: str = "") -> Tensor:
        """`element` takes a function that reads a tensor's spatial positions, and the output's positions."""

        def at(*i: Any) -> Any:
            n, c, positions = self.form.split(i)
            return element(lambda tensor, spatial: tensor(*self.form.join(n, c, list(spatial))), positions)

        return self.call.compute(self.form.join(self.batch, self.channels, counts), at, self.call.name + suffix)

    def axes(self, extents: Sequence[Size]) -> list[Any]:
        return [te.reduce_axis((0, n), f"r{l.lower()}") for n, l in zip(extents, self.form.spatial, strict=True)]

    def positions(self, counts: Sequence[Size], window: Callable[..., Any]) -> Tensor:
        """Where the first maximum of each window is. `window` gives a tap's place, the taps, and whether it counts."""

        def position(read: Any, positions: Any) -> Any:
            at, taps, is_inside = window(positions)
            found = flatten([i.astype("int64") for i in at], self.sizes), read(self.x, at)
            return position_reducer("argmax", largest=True)(found, axis=taps, where=is_inside)

        return self.stage(counts, position, "_indices")

    def from_first_maximum(self, values: Tensor, counts: Sequence[Size], window: Callable[..., Any]) -> Tensor:
        """Gives all of a window's gradient to the first of its maxima."""

        def picked() -> Tensor:
            places = self.positions(counts, window)

            def element(read: Any, positions: Any) -> Any:
                place = read(places, positions)
                is_found = place < wide(math.prod(self.sizes))
                return te.if_then_else(is_found, read(self.x, unflatten(place, self.sizes)), -math.inf)

            return self.stage(counts, element)

        return differentiated_as(values, picked)

    def average(self, counts: Sequence[Size], terms: Callable[..., Any], number: Callable[..., Any]) -> Tensor:
        """`terms` gives a value and the axes to sum it over, and `number` how many there are along each axis."""
        inner = types.working(types.total(self.dtype))

        def total(read: Any, positions: Any) -> Any:
            value, axes = terms(read, positions)
            return te.sum(value.astype(inner), axis=axes)

        def mean(read: Any, positions: Any) -> Any:
            return te.div(read(sums, positions), types.cast(math.prod(number(positions)), inner)).astype(self.dtype)

        sums = self.stage(counts, total, "_sum")
        return self.stage(counts, mean)


def _taps_inside(w: SlidingWindow, position: Any, counts_padding: bool, may_overhang: bool) -> Any:
    if (counts_padding or (same(w.before, 0) and same(w.after, 0))) and not may_overhang:
        return w.taps
    low, high = (0, w.before + w.size + w.after) if counts_padding else (w.before, w.before + w.size)
    start = position * w.stride
    return greatest(least(ceildiv(high - start, w.dilation), w.taps) - greatest(ceildiv(low - start, w.dilation), 0), 0)


def _max_pool(name: str, rank: int | None) -> Callable[..., Any]:
    def pool(
        x: object,
        kernel_size: Any,
        strides: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        layout: str | None = None,
        return_indices: bool = False,
    ) -> Any:
        """The maximum of each window. `strides` is `kernel_size` by default, and `padding` is as for `conv2d`.

        With `return_indices`, also where each maximum is among the row-major spatial positions.
        """
        p = _Pooling(name, x, layout, rank)
        slides = p.slide(kernel_size, strides, padding, dilation, ceil_mode)
        counts = [w.count(ceil_mode) for w in slides]
        source = p.pad(slides, counts, p.dtype.limits[0])

        def maximum(read: Any, positions: Any) -> Any:
            taps = p.axes([w.taps for w in slides])
            return te.max(read(source, map(SlidingWindow.source, slides, positions, taps)), axis=taps)

        def window(positions: Any) -> Any:
            taps = p.axes([w.taps for w in slides])
            at = [w.source(i, tap) - w.before for w, i, tap in zip(slides, positions, taps, strict=True)]
            return at, taps, te.all(*(te.all(i >= 0, i < size) for i, size in zip(at, p.sizes, strict=True)))

        values = p.from_first_maximum(p.stage(counts, maximum), counts, window)
        return (values, p.positions(counts, window)) if return_indices else values

    return named(name, pool)


def _avg_pool(name: str, rank: int | None) -> Callable[..., Tensor]:
    def pool(
        x: object,
        kernel_size: Any,
        strides: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        layout: str | None = None,
        count_include_pad: bool = True,
    ) -> Tensor:
        """The mean of each window, with the arguments of `max_pool`. That of integers is rounded towards zero."""
        p = _Pooling(name, x, layout, rank)
        slides = p.slide(kernel_size, strides, padding, dilation, ceil_mode)
        counts = [w.count(ceil_mode) for w in slides]
        source = p.pad(slides, counts, 0)

        def terms(read: Any, positions: Any) -> Any:
            taps = p.axes([w.taps for w in slides])
            return read(source, map(SlidingWindow.source, slides, positions, taps)), taps

        def number(positions: Any) -> list[Any]:
            each = zip(slides, positions, counts, strict=True)
            return [_taps_inside(w, i, count_include_pad, not same(count, w.count())) for w, i, count in each]

        return p.average(counts, terms, number)

    return named(name, pool)


def _share(position: Any, size: Size, count: Size) -> tuple[Any, Any]:
    """The start and extent of one of `count` windows that cover an axis."""
    if same(count, 1):
        return 0, size
    if same(size, count) or (is_known(size, count) and size % count == 0):
        each = 1 if same(size, count) else size // count
        return position * each, each
    start = position * size // count
    return start, ceildiv((position + 1) * size, count) - start


def _adaptive(name: str, rank: int | None) -> Callable[..., Tensor]:
    def pool(x: object, output_size: Any, layout: str | None = None) -> Tensor:
        """Pools over windows that cover the input and give `output_size`, in which None keeps a size."""
        p = _Pooling(name, x, layout, rank)
        wanted = listed(output_size)
        if len(wanted) not in (1, p.form.rank):
            p.call.refuse(f"The output's size must be one number or {p.form.rank}, not {output_size!r}.")
        pairs = zip(wanted * p.form.rank, p.sizes, strict=False)
        counts = [size if count is None else p.call.size(count, "The output's size") for count, size in pairs]
        for count in counts:
            p.call.require(count, "gt", 0, "The output's size must be positive, not {0}.")

        def window(positions: Any) -> Any:
            starts, extents = zip(*map(_share, positions, p.sizes, counts), strict=True)
            taps = p.axes(extents)
            return [start + tap for start, tap in zip(starts, taps, strict=True)], taps, None

        def terms(read: Any, positions: Any) -> Any:
            at, taps, _ = window(positions)
            return read(p.x, at), taps

        if "max" in name:
            values = p.stage(counts, lambda read, positions: te.max(*terms(read, positions)))
            return p.from_first_maximum(values, counts, window)
        return p.average(counts, terms, lambda positions: [n for _, n in map(_share, positions, p.sizes, counts)])

    return named(name, pool)


def _global(name: str, rank: int | None) -> Callable[..., Tensor]:
    def pool(x: object, layout: str | None = None) -> Tensor:
        """Pools over all the spatial positions. Their axes stay, with size 1."""
        return _adaptive(name, rank)(x, 1, layout)

    return named(name, pool)


def _family(make: Callable[[str, int | None], Callable[..., Any]], name: str) -> list[Callable[..., Any]]:
    """The function for any number of dimensions, and those for one, two and three."""
    return [make(name, None), *(make(f"{name}{rank}d", rank) for rank in (1, 2, 3))]


max_pool, max_pool1d, max_pool2d, max_pool3d = _family(_max_pool, "max_pool")
avg_pool, avg_pool1d, avg_pool2d, avg_pool3d = _family(_avg_pool, "avg_pool")
adaptive_max_pool, adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _family(
    _adaptive, "adaptive_max_pool"
)
adaptive_avg_pool, adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _family(
    _adaptive, "adaptive_avg_pool"
)
global_max_pool, global_max_pool2d = _global("global_max_pool", None), _global("global_max_pool2d", 2)
global_avg_pool, global_avg_pool2d = _global("global_avg_pool", None), _global("global_avg_pool2d", 2)
