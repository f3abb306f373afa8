"""Work on a grid: a transpose, a stencil, and a pipeline of stencils."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks.rows import in_halide
from benchmarks.workload import Array, Workload


def transpose(name: str, rows: int, columns: int) -> Workload:
    """Both peers are quicker if the work is cut to suit the cache."""

    def in_bands(a: Any, out: Any) -> None:
        for row in range(0, rows, 8):
            out[:, row : row + 8] = a[row : row + 8].T

    def through_panels(pack: Any, a: Any, out: Any) -> None:
        width = math.gcd(columns, 32)
        out.reshape(-1, width, rows)[...] = pack(a.reshape(rows, -1, width).swapaxes(0, 1)).mT

    return Workload(
        name,
        "memory",
        inputs=((rows, columns),),
        output=(columns, rows),
        operations=0,
        spellings={
            "kernelgen": lambda a: a.T,
            "NumPy": (lambda a, out: np.copyto(out, a.T), in_bands, partial(through_panels, np.ascontiguousarray)),
            "PyTorch": (
                lambda torch, a, out: out.copy_(a.T),
                lambda torch, a, out: through_panels(torch.Tensor.contiguous, a, out),
            ),
            "torch.compile": lambda torch, a: a.T.contiguous(),
            "Numba": lambda loops: loops.transpose,
            "Halide": in_halide.transpose,
            "tinygrad": lambda a: a.T,
        },
    )


def stencil(name: str, rows: int, columns: int) -> Workload:
    """The mean of each interior point and its four neighbours."""

    def average(a: Any) -> Any:
        return (a[1:-1, 1:-1] + a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]) * 0.2

    def in_place(library: Any, a: Any, out: Any) -> None:
        library.add(a[1:-1, 1:-1], a[:-2, 1:-1], out=out)
        out += a[2:, 1:-1]
        out += a[1:-1, :-2]
        out += a[1:-1, 2:]
        out *= 0.2

    def as_convolution(torch: Any, a: Any, out: Any) -> Any:
        weights = a.new_tensor([[[[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]]]])
        return torch.conv2d(a[None, None], weights)[0, 0]

    return Workload(
        name,
        "memory",
        inputs=((rows, columns),),
        output=(rows - 2, columns - 2),
        operations=5 * (rows - 2) * (columns - 2),
        spellings={
            "kernelgen": average,
            "NumPy": lambda a, out: in_place(np, a, out),
            "PyTorch": (in_place, as_convolution),
            "torch.compile": lambda torch, a: average(a),
            "Numba": lambda loops: loops.stencil,
            "Halide": in_halide.stencil,
            "tinygrad": average,
        },
    )


def _gradient(image: Any) -> Any:
    """Of an int16 image: a blur in two passes, then the two parts of Sobel's gradient."""
    across = image[:, :-2] + image[:, 1:-1] * 2 + image[:, 2:]
    blurred = (across[:-2] + across[1:-1] * 2 + across[2:] + 8) >> 4
    dx, dy = blurred[:, 2:] - blurred[:, :-2], blurred[2:] - blurred[:-2]
    gx, gy = dx[:-2] + dx[1:-1] * 2 + dx[2:], dy[:, :-2] + dy[:, 1:-1] * 2 + dy[:, 2:]
    return gx, gy


def _gradient_in_place(image: Any) -> Any:
    def smooth(before: Any, middle: Any, after: Any) -> Any:
        total = before + after
        total += middle
        total += middle
        return total

    across = smooth(image[:, :-2], image[:, 1:-1], image[:, 2:])
    blurred = smooth(across[:-2], across[1:-1], across[2:])
    blurred += 8
    blurred >>= 4
    dx, dy = blurred[:, 2:] - blurred[:, :-2], blurred[2:] - blurred[:-2]
    return smooth(dx[:-2], dx[1:-1], dx[2:]), smooth(dy[:, :-2], dy[:, 1:-1], dy[:, 2:])


def edges(name: str, rows: int, columns: int) -> Workload:
    """Finds the edges of a uint8 image."""

    def in_kernelgen(image: Any) -> Any:
        gx, gy = _gradient(image.astype("int16"))
        return kg.ops.minimum(kg.ops.abs(gx) + kg.ops.abs(gy), 255).astype("uint8")

    def in_numpy(image: Array, out: Array) -> None:
        gx, gy = _gradient_in_place(image.astype(np.int16))
        np.add(np.abs(gx, out=gx), np.abs(gy, out=gy), out=gx)
        out[...] = gx.clip(0, 255, out=gx)

    def in_torch(torch: Any, image: Any, out: Any) -> None:
        gx, gy = _gradient_in_place(image.to(torch.int16))
        out.copy_(gx.abs_().add_(gy.abs_()).clamp_max_(255))

    def compiled(torch: Any, image: Any) -> Any:
        gx, gy = _gradient(image.to(torch.int16))
        return (gx.abs() + gy.abs()).clamp_max(255).to(torch.uint8)

    def in_tinygrad(image: Any) -> Any:
        gx, gy = _gradient(image.cast("int16"))
        return (gx.abs() + gy.abs()).minimum(255).cast("uint8")

    return Workload(
        name,
        "memory",
        inputs=((rows, columns),),
        output=(rows - 4, columns - 4),
        operations=20 * (rows - 4) * (columns - 4),
        spellings={
            "kernelgen": in_kernelgen,
            "NumPy": in_numpy,
            "PyTorch": in_torch,
            "torch.compile": compiled,
            "Halide": in_halide.edges,
            "tinygrad": in_tinygrad,
        },
        dtype="uint8",
    )
