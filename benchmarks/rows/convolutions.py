"""Convolutions of NCHW images, padded by half a window. The weights are an input of every call."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import kernelgen as kg
from benchmarks.rows import in_halide
from benchmarks.workload import Array, Spelling, Workload
from kernelgen import te


def _windows(x: Array, window: int, stride: int) -> Array:
    """A view by channel, place in the window, and place in the output."""
    padded = np.pad(x[0], [(0, 0), (window // 2,) * 2, (window // 2,) * 2]) if window > 1 else x[0]
    return sliding_window_view(padded, (window, window), axis=(1, 2))[:, ::stride, ::stride].transpose(0, 3, 4, 1, 2)


def convolution(name: str, channels: int, filters: int, size: int, window: int, stride: int = 1) -> Workload:
    padding, side = window // 2, (size - 1) // stride + 1

    def in_numpy(x: Array, w: Array, out: Array) -> None:
        columns = np.ascontiguousarray(_windows(x, window, stride)).reshape(-1, side * side)
        np.matmul(w.reshape(filters, -1), columns, out=out.reshape(filters, -1))

    def as_matmul(torch: Any, x: Any, w: Any, out: Any) -> None:
        columns = x[0, :, ::stride, ::stride].reshape(channels, -1)
        torch.mm(w.view(filters, channels), columns, out=out.view(filters, -1))

    in_torch: Spelling = lambda torch, x, w, out: torch.conv2d(x, w, None, stride, padding)  # noqa: E731
    return Workload(
        name,
        "general",
        inputs=((1, channels, size, size), (filters, channels, window, window)),
        output=(1, filters, side, side),
        operations=2 * filters * side**2 * channels * window**2,
        spellings={
            "kernelgen": lambda x, w: kg.ops.nn.conv2d(x, w, strides=stride, padding=padding),
            "NumPy": in_numpy,
            "PyTorch": (in_torch, as_matmul) if window == 1 else in_torch,
            "torch.compile": lambda torch, x, w: torch.conv2d(x, w, None, stride, padding),
            "Halide": in_halide.convolution(channels, size, window, stride),
            "tinygrad": lambda x, w: x.conv2d(w, stride=stride, padding=padding),
        },
    )


def in_a_batch(one: Workload, batch: int) -> Workload:
    """A convolution with a window of more than one element, of several images."""

    def in_numpy(x: Array, w: Array, out: Array) -> None:
        for n in range(batch):
            one.spelled_for("NumPy")[0](x[n : n + 1], w, out[n : n + 1])

    (_, *image), weights = one.inputs
    return replace(
        one,
        inputs=((batch, *image), weights),
        output=(batch, *one.output[1:]),
        operations=batch * one.operations,
        spellings={**one.spellings, "NumPy": in_numpy, "Halide": ()},
    )


def convolution_in_te(name: str, channels: int, size: int) -> Workload:
    def convolve(x: Any, w: Any) -> Any:
        def bordered(n: Any, c: Any, i: Any, j: Any) -> Any:
            return te.if_then_else(te.all(i >= 1, i <= size, j >= 1, j <= size), x[n, c, i - 1, j - 1], 0.0)

        padded = te.compute((1, channels, size + 2, size + 2), bordered)
        c, u, v = te.reduce_axis((0, channels)), te.reduce_axis((0, 3)), te.reduce_axis((0, 3))
        return te.compute(
            x.shape, lambda n, f, i, j: te.sum(padded[n, c, i + u, j + v] * w[f, c, u, v], axis=[c, u, v])
        )

    plain = convolution(name, channels, channels, size, window=3)
    return replace(plain, spellings={**plain.spellings, "kernelgen": convolve})


def depthwise(name: str, channels: int, size: int) -> Workload:
    def in_numpy(x: Array, w: Array, out: Array) -> None:
        columns = _windows(x, 3, 1).reshape(channels, 9, -1)
        np.matmul(w.reshape(channels, 1, 9), columns, out=out.reshape(channels, 1, -1))

    shape = (1, channels, size, size)
    return Workload(
        name,
        "general",
        inputs=(shape, (channels, 1, 3, 3)),
        output=shape,
        operations=2 * 9 * channels * size**2,
        spellings={
            "kernelgen": lambda x, w: kg.ops.nn.conv2d(x, w, padding=1, groups=channels),
            "NumPy": in_numpy,
            "PyTorch": lambda torch, x, w, out: torch.conv2d(x, w, None, 1, 1, 1, channels),
            "torch.compile": lambda torch, x, w: torch.conv2d(x, w, None, 1, 1, 1, channels),
            "Halide": in_halide.depthwise(size),
            "tinygrad": lambda x, w: x.conv2d(w, padding=1, groups=channels),
        },
    )
