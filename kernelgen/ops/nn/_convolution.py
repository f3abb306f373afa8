"""Convolutions and transposed convolutions. Each is one `te.sum` over a padded input."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelgen import te
from kernelgen._language.tensor.expression import named
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import converted
from kernelgen.ops._joining import padded
from kernelgen.ops._products import product_types, sum_of_products
from kernelgen.ops._sizes import Size, ceildiv, greatest, same, shape_of, tidy
from kernelgen.ops.nn._windows import AxisOrder, SlidingWindow, each_axis, explicit_padding, shared_out, windows


def _layouts(
    call: OpCall, x: Tensor, w: Tensor, layout: str | None, kernel_layout: str | None, rank: int | None, named: str
) -> tuple[AxisOrder, AxisOrder]:
    data = AxisOrder(call, x, layout, "NC", rank)
    if kernel_layout is None:
        kernel_layout = data.spatial + named[::-1] if data.text.endswith("C") else named + data.spatial
    return data, AxisOrder(call, w, kernel_layout, "OI", data.rank)


def _per_group(call: OpCall, channels: Size, groups: Size, what: str) -> Size:
    each = 1 if same(channels, groups) else tidy(channels // groups)
    call.require(channels, "eq", each * groups, f"{{0}} {what} channels cannot be split into {groups} equal groups.")
    return each


def _groups(call: OpCall, groups: Any) -> Size:
    count = call.size(groups, "The number of groups")
    call.require(count, "ge", 1, "There must be at least one group, not {0}.")
    return count


def _tap_axes(sizes: Sequence[Size], names: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """An index for each size, and those that are axes to sum over. A size of 1 needs none."""
    indices = [
        0 if same(size, 1) else te.reduce_axis((0, size), f"r{n.lower()}") for size, n in zip(sizes, names, strict=True)
    ]
    return indices, [index for index in indices if not isinstance(index, int)]


def _convolve(
    name: str,
    rank: int | None,
    x: object,
    w: object,
    geometry: tuple[Any, Any, Any],
    groups: Any,
    layouts: Any,
    out_dtype: object,
) -> Tensor:
    call = OpCall(name)
    data, weights, groups = call.tensor(x), call.tensor(w), _groups(call, groups)
    form, kernel_form = _layouts(call, data, weights, layouts[0], layouts[1], rank, "OI")
    (batch, channels, sizes), (filters, depth, taps) = form.sizes(data), kernel_form.sizes(weights)
    call.agree(channels, depth * groups, "The input's channels and the weight's, times the groups,")
    filters_each = _per_group(call, filters, groups, "output")
    slides = windows(call, sizes, taps, *geometry)
    source = padded(call, data, form.join((0, 0), (0, 0), [(s.before, s.after) for s in slides]), name=f"{name}_pad")
    inner, result = product_types([data, weights], out_dtype)

    def element(*i: Any) -> Any:
        n, o, positions = form.split(i)
        indices, axes = _tap_axes(form.join(1, depth, taps), form.text)
        _, c, offsets = form.split(indices)
        channel = c if same(groups, 1) else o // filters_each * depth + c
        at = form.join(n, channel, list(map(SlidingWindow.source, slides, positions, offsets)))
        return sum_of_products([source(*at), weights(*kernel_form.join(o, c, offsets))], axes, inner)

    return converted(call.compute(form.join(batch, filters, [s.count() for s in slides]), element), result)


def _convolution(name: str, rank: int | None) -> Callable[..., Tensor]:
    def convolution(
        x: object,
        w: object,
        strides: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        layout: str | None = None,
        kernel_layout: str | None = None,
        out_dtype: object = None,
    ) -> Tensor:
        """The correlation of `x` with the filters `w`, as in PyTorch.

        `padding` is one number, one for each axis, a pair for each, all the starts and then all the ends, "valid",
        "same" or "same_lower". `layout` is such as "NCHW", the default, or "NHWC". `kernel_layout` is "OIHW" by
        default, and "HWIO" where channels come last. I counts the input channels of one group.
        """
        return _convolve(name, rank, x, w, (strides, padding, dilation), groups, (layout, kernel_layout), out_dtype)

    return named(name, convolution)


class _Phases(NamedTuple):
    """A transposed convolution along one axis, as an ordinary one for each remainder of a position by the stride.

    The output's position `y` is row `q` and phase `r`, where `y + before == q * stride + r`. It takes the taps
    `j` for which `j * dilation` leaves the remainder `r`, so no product with an inserted zero is ever computed.
    """

    window: SlidingWindow
    length: Size

    @property
    def _shared(self) -> int:
        return math.gcd(self.window.stride, self.window.dilation)

    @property
    def _period(self) -> int:
        return self.window.stride // self._shared

    @property
    def steps(self) -> Size:
        """The most taps that one phase has."""
        return tidy(ceildiv(self.window.taps, self._period))

    @property
    def first_row(self) -> Size:
        return tidy(self.window.before // self.window.stride)

    @property
    def rows(self) -> Size:
        return tidy(ceildiv(self.length + self.window.before, self.window.stride) - self.first_row)

    @property
    def padding(self) -> tuple[Size, Size]:
        w = self.window
        farthest = (self.steps * self._period - 1) * w.dilation // w.stride
        return tidy(greatest(farthest - self.first_row, 0)), tidy(greatest(self.first_row + self.rows - w.size, 0))

    def term(self, row: Any, phase: Any, step: Any) -> tuple[Any, Any, list[Any]]:
        """The index in the padded input, the tap, and the conditions under which there is such a tap."""
        w, period = self.window, self._period
        gap = w.dilation // self._shared
        first = phase if w.dilation == 1 else phase // self._shared * pow(gap, -1, period) % period
        back = step * gap + (0 if w.dilation == 1 else first * w.dilation // w.stride)
        tap = step * period + first
        tests = [] if same(self.steps * period, w.taps) else [tap < w.taps]
        tests += [phase % self._shared == 0] if self._shared > 1 else []
        return row + self.first_row + self.padding[0] - back, tap, tests

    def place(self, position: Any) -> tuple[Any, Any]:
        shifted = position + self.window.before % self.window.stride
        return shifted // self.window.stride, shifted % self.window.stride


def _phases(call: OpCall, sizes: Sequence[Size], taps: Sequence[Size], geometry: Sequence[Any]) -> list[_Phases]:
    strides, padding, output_padding, dilation = geometry
    rank = len(sizes)
    steps, gaps = each_axis(call, strides, rank, "A stride"), each_axis(call, dilation, rank, "A dilation")
    bare, extras = (
        list(map(SlidingWindow, sizes, taps, steps, gaps)),
        each_axis(call, output_padding, rank, "output_padding", 0),
    )
    if isinstance(padding, str):
        ends = [shared_out(call, padding, w.reach + extra - w.stride) for w, extra in zip(bare, extras, strict=True)]
    else:
        ends = explicit_padding(call, padding, rank)
    return [
        _Phases(w._replace(before=before), tidy((w.size - 1) * w.stride + w.reach + extra - before - after))
        for w, extra, (before, after) in zip(bare, extras, ends, strict=True)
    ]


def _transposed(
    name: str,
    rank: int | None,
    x: object,
    w: object,
    geometry: Sequence[Any],
    groups: Any,
    layouts: Any,
    out_dtype: object,
) -> Tensor:
    call = OpCall(name)
    data, weights, groups = call.tensor(x), call.tensor(w), _groups(call, groups)
    form, kernel_form = _layouts(call, data, weights, layouts[0], layouts[1], rank, "IO")
    (batch, channels, sizes), (filters_each, inputs, taps) = form.sizes(data), kernel_form.sizes(weights)
    depth = _per_group(call, call.agree(channels, inputs, "The input's channels and the weight's"), groups, "input")
    axes = _phases(call, sizes, taps, geometry)
    for axis in axes:
        call.require(axis.length, "ge", 0, "The padding leaves an output of size {0}.")
    source = padded(call, data, form.join((0, 0), (0, 0), [axis.padding for axis in axes]), name=f"{name}_pad")
    inner, result = product_types([data, weights], out_dtype)

    def phase_element(*i: Any) -> Any:
        n, o, rows = form.split(i[form.rank :])
        indices, summed = _tap_axes(form.join(1, depth, [axis.steps for axis in axes]), form.text)
        _, c, steps = form.split(indices)
        at, offsets, tests = zip(*map(_Phases.term, axes, rows, i[: form.rank], steps), strict=True)
        channel, own = (c, o) if same(groups, 1) else (o // filters_each * depth + c, o % filters_each)
        factors = [source(*form.join(n, channel, at)), weights(*kernel_form.join(own, channel, offsets))]
        exists = [test for each in tests for test in each]
        return sum_of_products(factors, summed, inner, te.all(*exists) if exists else None)

    def element(*i: Any) -> Any:
        n, o, positions = form.split(i)
        rows, phases = zip(*map(_Phases.place, axes, positions), strict=True)
        return by_phase(*phases, *form.join(n, o, rows)).astype(result)

    filters = tidy(filters_each * groups)
    shape = [*(axis.window.stride for axis in axes), *form.join(batch, filters, [axis.rows for axis in axes])]
    by_phase = call.compute(shape, phase_element, f"{name}_phases")
    return call.compute(form.join(batch, filters, [axis.length for axis in axes]), element)


def _transposed_convolution(name: str, rank: int | None) -> Callable[..., Tensor]:
    def convolution(
        x: object,
        w: object,
        strides: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        layout: str | None = None,
        kernel_layout: str | None = None,
        out_dtype: object = None,
    ) -> Tensor:
        """The transposed convolution, as in PyTorch. `padding` crops the result, and `output_padding` extends it.

        `kernel_layout` is "IOHW" by default, and "HWOI" where channels come last. O counts the outputs of one group.
        """
        geometry = strides, padding, output_padding, dilation
        return _transposed(name, rank, x, w, geometry, groups, (layout, kernel_layout), out_dtype)

    return named(name, convolution)


conv, conv_transpose = _convolution("conv", None), _transposed_convolution("conv_transpose", None)
conv1d, conv2d, conv3d = (_convolution(f"conv{rank}d", rank) for rank in (1, 2, 3))
conv1d_transpose, conv2d_transpose, conv3d_transpose = (
    _transposed_convolution(f"conv{rank}d_transpose", rank) for rank in (1, 2, 3)
)


def depthwise_conv2d(
    x: object, w: object, strides: Any = 1, padding: Any = 0, dilation: Any = 1, layout: str = "NCHW", **options: Any
) -> Tensor:
    """`conv2d` with a group for each input channel, so the weight's I is 1."""
    call = OpCall("depthwise_conv2d")
    data = call.tensor(x)
    _, channels, _ = AxisOrder(call, data, layout, "NC", 2).split(shape_of(data))
    return conv2d(data, w, strides, padding, dilation, channels, layout, **options)
