"""The rows as Halide algorithms, with no schedule.

A spelling takes the `halide` module and the inputs, and gives the output's Func. Halide lists the contiguous axis
first, so indices here are NumPy's in reverse.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmarks.workload import Spelling


def _stage(hl: Any, rank: int, body: Callable[..., Any]) -> Any:
    axes, stage = tuple(hl.Var(f"i{axis}") for axis in range(rank)), hl.Func()
    stage[axes] = body(*axes)
    return stage


def _sum(hl: Any, rank: int, term: Callable[..., Any]) -> Any:
    axes, stage = tuple(hl.Var(f"i{axis}") for axis in range(rank)), hl.Func()
    stage[axes] = hl.f32(0)
    stage[axes] = stage[axes] + term(*axes)
    return stage


def _result(hl: Any, rank: int, total: Any) -> Any:
    """A copy as the last stage lets a schedule accumulate in registers."""
    return _stage(hl, rank, lambda *axes: total[axes])


def _range(hl: Any, *extents: int) -> Any:
    return hl.RDom([(0, extent) for extent in extents])


def matmul(depth: int, transposed: str) -> Spelling:
    def define(hl: Any, a: Any, b: Any) -> Any:
        k = _range(hl, depth).x

        def term(j: Any, i: Any, *batch: Any) -> Any:
            left = a[i, k, *batch] if transposed == "a" else a[k, i, *batch]
            return left * (b[k, j, *batch] if transposed == "b" else b[j, k, *batch])

        return _result(hl, a.dimensions(), _sum(hl, a.dimensions(), term))

    return define


def matrix_vector(columns: int) -> Spelling:
    def define(hl: Any, a: Any, x: Any) -> Any:
        k = _range(hl, columns).x
        return _result(hl, 1, _sum(hl, 1, lambda i: a[k, i] * x[k]))

    return define


def _padded(hl: Any, image: Any, size: int) -> Any:
    return hl.BoundaryConditions.constant_exterior(image, 0, [(0, size), (0, size)])


def convolution(channels: int, size: int, window: int, stride: int) -> Spelling:
    def define(hl: Any, image: Any, w: Any) -> Any:
        r, half = _range(hl, window, window, channels), window // 2
        padded = _padded(hl, image, size) if half else image

        def term(x: Any, y: Any, f: Any, n: Any) -> Any:
            return padded[x * stride + r.x - half, y * stride + r.y - half, r.z, n] * w[r.x, r.y, r.z, f]

        return _result(hl, 4, _sum(hl, 4, term))

    return define


def depthwise(size: int) -> Spelling:
    def define(hl: Any, image: Any, w: Any) -> Any:
        padded, taps = _padded(hl, image, size), [(u, v) for v in range(3) for u in range(3)]
        return _stage(
            hl, 4, lambda x, y, c, n: sum(padded[x + u - 1, y + v - 1, c, n] * w[u, v, 0, c] for u, v in taps)
        )

    return define


def _softmax(hl: Any, rank: int, x: Any, columns: int) -> Any:
    k, rows, largest = _range(hl, columns).x, tuple(hl.Var(f"i{axis}") for axis in range(rank - 1)), hl.Func()
    largest[rows] = hl.Float(32).min()
    largest[rows] = hl.max(largest[rows], x[k, *rows])
    weight = _stage(hl, rank, lambda j, *row: hl.exp(x[j, *row] - largest[row]))
    total = _sum(hl, rank - 1, lambda *row: weight[k, *row])
    return _stage(hl, rank, lambda j, *row: weight[j, *row] / total[row])


def softmax(columns: int) -> Spelling:
    return lambda hl, x: _softmax(hl, 2, x, columns)


def attention(length: int, width: int) -> Spelling:
    def define(hl: Any, q: Any, k: Any, v: Any) -> Any:
        d, t = _range(hl, width).x, _range(hl, length).x
        products = _sum(hl, 4, lambda j, i, *head: q[d, i, *head] * k[d, j, *head])
        weights = _softmax(hl, 4, _stage(hl, 4, lambda *axes: products[axes] * hl.f32(width**-0.5)), length)
        return _result(hl, 4, _sum(hl, 4, lambda j, i, *head: weights[t, i, *head] * v[j, t, *head]))

    return define


def layer_norm(columns: int, epsilon: float) -> Spelling:
    def define(hl: Any, x: Any, gamma: Any, beta: Any) -> Any:
        k = _range(hl, columns).x
        total = _sum(hl, 1, lambda i: x[k, i])
        centred = _stage(hl, 2, lambda j, i: x[j, i] - total[i] / columns)
        squares = _sum(hl, 1, lambda i: centred[k, i] * centred[k, i])
        scale = _stage(hl, 1, lambda i: 1 / hl.sqrt(squares[i] / columns + hl.f32(epsilon)))
        return _stage(hl, 2, lambda j, i: centred[j, i] * scale[i] * gamma[j] + beta[j])

    return define


def sums(rows: int, columns: int, axis: int | None) -> Spelling:
    def define(hl: Any, a: Any) -> Any:
        i, j = _range(hl, rows).x, _range(hl, columns).x
        if axis == 1:
            return _result(hl, 1, _sum(hl, 1, lambda row: a[j, row]))
        by_column = _sum(hl, 1, lambda column: a[column, i])
        # The autoschedulers do not split a reduction, so the full sum is written in two steps.
        return _result(hl, 1, by_column) if axis == 0 else _sum(hl, 0, lambda: by_column[j])

    return define


def chain(hl: Any, a: Any, b: Any) -> Any:
    return _stage(hl, 1, lambda i: a[i] / (1 + hl.exp(-(a[i] * b[i] + hl.f32(0.5)))) + hl.max(b[i], 0))


def transpose(hl: Any, a: Any) -> Any:
    return _stage(hl, 2, lambda x, y: a[y, x])


def stencil(hl: Any, a: Any) -> Any:
    points = [(1, 1), (1, 0), (1, 2), (0, 1), (2, 1)]
    return _stage(hl, 2, lambda x, y: sum(a[x + u, y + v] for u, v in points) * hl.f32(0.2))


def edges(hl: Any, image: Any) -> Any:
    def across(f: Any) -> Any:
        return _stage(hl, 2, lambda x, y: f[x, y] + f[x + 1, y] * 2 + f[x + 2, y])

    def down(f: Any) -> Any:
        return _stage(hl, 2, lambda x, y: f[x, y] + f[x, y + 1] * 2 + f[x, y + 2])

    total = down(across(_stage(hl, 2, lambda x, y: hl.i16(image[x, y]))))
    blurred = _stage(hl, 2, lambda x, y: (total[x, y] + 8) >> 4)
    gx = down(_stage(hl, 2, lambda x, y: blurred[x + 2, y] - blurred[x, y]))
    gy = across(_stage(hl, 2, lambda x, y: blurred[x, y + 2] - blurred[x, y]))
    return _stage(hl, 2, lambda x, y: hl.u8(hl.min(hl.abs(gx[x, y]) + hl.abs(gy[x, y]), 255)))
