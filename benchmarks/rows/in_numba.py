"""Loops as a user of Numba would write them. Each takes the inputs and the output. Only the peer imports this."""

import math
from typing import Any, TypeVar

import numpy as np
from numba import njit, prange

from benchmarks.rows import simulations
from benchmarks.rows.streams import EPSILON

# Python's floats would make the arithmetic float64.
ZERO, FIFTH, HALF, ONE = map(np.float32, (0, 0.2, 0.5, 1))
SOFTENING, OMEGA, THREE, SQUARED, KINETIC = map(np.float32, (simulations.SOFTENING, simulations.OMEGA, 3, 4.5, 1.5))
WEIGHTS = tuple(map(np.float32, simulations.WEIGHTS))
_Function = TypeVar("_Function")
_BLOCK, _POINTS, _PIECES = 64, 256, 16


def matrix_vector(a: Any, x: Any, out: Any) -> None:
    for i in prange(len(a)):
        total = ZERO
        for k in range(len(x)):
            total += a[i, k] * x[k]
        out[i] = total


def bytes_by_vector(x: Any, packed: Any, scales: Any, out: Any) -> None:
    size = len(x) // scales.shape[1]
    for i in prange(len(packed)):
        total = ZERO
        for group in range(scales.shape[1]):
            weights, inputs, part = packed[i, group * size :], x[group * size :], ZERO
            for k in range(size):
                part += np.float32(weights[k]) * inputs[k]
            total += part * scales[i, group]
        out[i] = total


def nibbles_by_vector(x: Any, packed: Any, scales: Any, out: Any) -> None:
    size, even, odd, middle = packed.shape[1] // scales.shape[1], x[::2].copy(), x[1::2].copy(), np.float32(8)
    for i in prange(len(packed)):
        total = ZERO
        for group in range(scales.shape[1]):
            weights, first, second, part = packed[i, group * size :], even[group * size :], odd[group * size :], ZERO
            for k in range(size):
                low, high = np.float32(weights[k] & 15), np.float32(weights[k] >> 4)
                part += (low - middle) * first[k] + (high - middle) * second[k]
            total += part * scales[i, group]
        out[i] = total


def softmax(x: Any, out: Any) -> None:
    for i in prange(len(x)):
        top, total = x[i, 0], ZERO
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total


def layer_norm(x: Any, gamma: Any, beta: Any, out: Any) -> None:
    columns = len(gamma)
    for i in prange(len(x)):
        total, squares = ZERO, ZERO
        for j in range(columns):
            total += x[i, j]
        mean = np.float32(total / columns)
        for j in range(columns):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = np.float32(1 / math.sqrt(squares / columns + EPSILON))
        for j in range(columns):
            out[i, j] = (x[i, j] - mean) * scale * gamma[j] + beta[j]


def sum_rows(a: Any, out: Any) -> None:
    for i in prange(len(a)):
        total = ZERO
        for j in range(a.shape[1]):
            total += a[i, j]
        out[i] = total


def transpose(a: Any, out: Any) -> None:
    rows, columns = a.shape
    for block in prange((columns + _BLOCK - 1) // _BLOCK):
        for first in range(0, rows, _BLOCK):
            for j in range(block * _BLOCK, min((block + 1) * _BLOCK, columns)):
                for i in range(first, min(first + _BLOCK, rows)):
                    out[j, i] = a[i, j]


def stencil(a: Any, out: Any) -> None:
    for i in prange(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = (a[i + 1, j + 1] + a[i, j + 1] + a[i + 2, j + 1] + a[i + 1, j] + a[i + 1, j + 2]) * FIFTH


def chain(a: Any, b: Any, out: Any) -> None:
    for i in prange(len(a)):
        out[i] = a[i] / (ONE + math.exp(-(a[i] * b[i] + HALF))) + max(b[i], ZERO)


def n_body(p: Any, m: Any, out: Any) -> None:
    x, y, z = p[:, 0].copy(), p[:, 1].copy(), p[:, 2].copy()
    for i in prange(len(p)):
        ax, ay, az = ZERO, ZERO, ZERO
        for j in range(len(p)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            r2 = dx * dx + dy * dy + dz * dz + SOFTENING
            weight = m[j] / (r2 * np.sqrt(r2))
            ax, ay, az = ax + weight * dx, ay + weight * dy, az + weight * dz
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az


def distances(a: Any, b: Any, out: Any) -> None:
    x, y, z = b[:, 0].copy(), b[:, 1].copy(), b[:, 2].copy()
    for i in prange(len(a)):
        ax, ay, az = a[i, 0], a[i, 1], a[i, 2]
        for j in range(len(b)):
            out[i, j] = np.sqrt((ax - x[j]) ** 2 + (ay - y[j]) ** 2 + (az - z[j]) ** 2)


def k_means(points: Any, centres: Any, out: Any) -> None:
    """Vectors run along a point's coordinates, which suits many of them."""
    sums, counts = np.zeros((_PIECES, len(out), out.shape[1]), np.float32), np.zeros((_PIECES, len(out)), np.float32)
    for piece in prange(_PIECES):
        for i in range(piece * len(points) // _PIECES, (piece + 1) * len(points) // _PIECES):
            least, label = np.float32(3e38), 0
            for k in range(len(centres)):
                total = ZERO
                for d in range(points.shape[1]):
                    total += (points[i, d] - centres[k, d]) ** 2
                if total < least:
                    least, label = total, k
            counts[piece, label] += ONE
            for d in range(points.shape[1]):
                sums[piece, label, d] += points[i, d]
    for k in range(len(out)):
        for d in range(out.shape[1]):
            out[k, d] = sums[:, k, d].sum() / max(counts[:, k].sum(), ONE)


def k_means_in_blocks(points: Any, centres: Any, out: Any) -> None:
    """Vectors run along a transposed block of points."""
    sums, counts = np.zeros((_PIECES, len(out), out.shape[1]), np.float32), np.zeros((_PIECES, len(out)), np.float32)
    for piece in prange(_PIECES):
        block, labels = np.zeros((points.shape[1], _POINTS), np.float32), np.zeros(_POINTS, np.int32)
        least, total = np.empty(_POINTS, np.float32), np.empty(_POINTS, np.float32)
        for first in range(piece * _POINTS, len(points), _PIECES * _POINTS):
            count = min(_POINTS, len(points) - first)
            for i in range(count):
                least[i] = 3e38
                for d in range(points.shape[1]):
                    block[d, i] = points[first + i, d]
            for k in range(len(centres)):
                for i in range(_POINTS):
                    total[i] = ZERO
                for d in range(points.shape[1]):
                    centre = centres[k, d]
                    for i in range(_POINTS):
                        total[i] += (block[d, i] - centre) ** 2
                for i in range(_POINTS):
                    labels[i] = np.int32(k) if total[i] < least[i] else labels[i]
                    least[i] = min(least[i], total[i])
            for i in range(count):
                counts[piece, labels[i]] += ONE
                for d in range(points.shape[1]):
                    sums[piece, labels[i], d] += points[first + i, d]
    for k in range(len(out)):
        for d in range(out.shape[1]):
            out[k, d] = sums[:, k, d].sum() / max(counts[:, k].sum(), ONE)


def _compiled(function: _Function, inline: str = "never") -> _Function:
    compiled: _Function = njit(inline=inline, fastmath=True, error_model="numpy")(function)
    return compiled


def _inlined(function: _Function) -> _Function:
    return _compiled(function, "always")


@_inlined
def _relaxed(f: Any, weighted: Any, along: Any, kinetic: Any) -> Any:
    return f + OMEGA * (weighted * (ONE + THREE * along + SQUARED * along * along - kinetic) - f)


@_inlined
def _collided(f: Any, is_solid: Any) -> Any:
    a, b, c, d, e, g, h, i, j = f
    rho = a + b + c + d + e + g + h + i + j
    u, v = (b - d + g - h - i + j) / rho, (c - e + g + h - i - j) / rho
    kinetic, straight, diagonal = KINETIC * (u * u + v * v), WEIGHTS[1] * rho, WEIGHTS[5] * rho
    return (
        a if is_solid else _relaxed(a, WEIGHTS[0] * rho, ZERO, kinetic),
        d if is_solid else _relaxed(b, straight, u, kinetic),
        e if is_solid else _relaxed(c, straight, v, kinetic),
        b if is_solid else _relaxed(d, straight, -u, kinetic),
        c if is_solid else _relaxed(e, straight, -v, kinetic),
        i if is_solid else _relaxed(g, diagonal, u + v, kinetic),
        j if is_solid else _relaxed(h, diagonal, v - u, kinetic),
        g if is_solid else _relaxed(i, diagonal, -u - v, kinetic),
        h if is_solid else _relaxed(j, diagonal, u - v, kinetic),
    )


def lattice_boltzmann(axis: int, streams_first: bool) -> Any:
    """One pass. The ends of a row are apart, and indices are unsigned, so that the rest of it can be vectors."""
    at: Any = _inlined((lambda i, y, x: (i, y, x)) if axis == 0 else (lambda i, y, x: (y, x, i)))
    unsigned = np.uint64

    @_inlined
    def cell(f: Any, solid: Any, out: Any, y: Any, up: Any, down: Any, x: Any, left: Any, right: Any) -> None:
        n, s, w, e = (up, down, left, right) if streams_first else (y, y, x, x)
        given = (
            f[at(0, y, x)], f[at(1, n, x)], f[at(2, y, w)], f[at(3, s, x)], f[at(4, y, e)],
            f[at(5, n, w)], f[at(6, s, w)], f[at(7, s, e)], f[at(8, n, e)],
        )  # fmt: skip
        new = _collided(given, solid[y, x])
        n, s, w, e = (y, y, x, x) if streams_first else (down, up, right, left)
        out[at(0, y, x)], out[at(1, n, x)], out[at(2, y, w)], out[at(3, s, x)], out[at(4, y, e)] = new[:5]
        out[at(5, n, w)], out[at(6, s, w)], out[at(7, s, e)], out[at(8, n, e)] = new[5:]

    @_compiled
    def one_row(f: Any, solid: Any, out: Any, row: Any) -> None:
        rows, columns = solid.shape
        y, up, down = unsigned(row), unsigned((row - 1) % rows), unsigned((row + 1) % rows)
        for x in range(1, columns - 1):
            cell(f, solid, out, y, up, down, unsigned(x), unsigned(x - 1), unsigned(x + 1))
        for x in range(0, columns, columns - 1):
            cell(f, solid, out, y, up, down, unsigned(x), unsigned((x - 1) % columns), unsigned((x + 1) % columns))

    def step(f: Any, solid: Any, out: Any) -> None:
        for row in prange(len(solid)):
            one_row(f, solid, out, np.int64(row))

    return step
