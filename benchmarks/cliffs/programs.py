"""The programs of the families that take more than a line."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.rows.simulations import DIRECTIONS, WEIGHTS
from kernelgen import te
from kernelgen.ops import nn


def clipped_by_masks(x: Any) -> Any:
    y = x.copy()
    y[y < 0] = 0
    y[y > 1] = 1
    return y


def joined(x: Any, y: Any) -> Any:
    both = np.empty((x.shape[0], 2 * x.shape[1]), x.dtype)
    both[:, : x.shape[1]], both[:, x.shape[1] :] = x, y
    return both


def added_at(x: Any, rows: Any) -> Any:
    sums = np.zeros((64, x.shape[1]), x.dtype)
    np.add.at(sums, rows, x)
    return sums


def counted(values: Any) -> Any:
    counts = np.zeros(64, np.int64)
    for value in values:
        counts[value] += 1
    return counts


def row_sums(x: Any) -> Any:
    sums = np.zeros(x.shape[0], x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            sums[i] += x[i, j]
    return sums


def matmul(a: Any, b: Any) -> Any:
    c = np.zeros((a.shape[0], b.shape[1]), a.dtype)
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


def softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(q: Any, k: Any, v: Any) -> Any:
    return softmax(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5) @ v


def slope_of_keys(q: Any, k: Any, v: Any) -> Any:
    return te.gradient((nn.attention(q, k, v) ** 2).sum(), [k])[0]


def slope_of_keys_by_hand(q: Any, k: Any, v: Any) -> Any:
    scale = q.shape[-1] ** -0.5
    weights = softmax(q @ k.swapaxes(-1, -2) * scale)
    slopes = 2 * weights @ v @ v.swapaxes(-1, -2)
    return (weights * (slopes - (weights * slopes).sum(-1, keepdims=True))).swapaxes(-1, -2) @ q * scale


def convolution(x: Any, w: Any) -> Any:
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, w, optimize=True)


def pooled(x: Any) -> Any:
    n, c, h, w = x.shape
    return x[:, :, : h // 2 * 2, : w // 2 * 2].reshape(n, c, h // 2, 2, w // 2, 2).max((3, 5))


def forces(p: Any, m: Any) -> Any:
    d = p[None] - p[:, None]
    return (d * (m * ((d * d).sum(-1) + 0.5) ** -1.5)[..., None]).sum(1)


def gates(state: Any) -> Any:
    """A gate on each qubit of a quantum state."""
    qubits = state.size.bit_length() - 1
    gate, s = np.array([[0.6, 0.8], [0.8, -0.6]], state.dtype), state.reshape([2] * qubits)
    for qubit in range(qubits):
        s = np.moveaxis(np.tensordot(gate, s, ([1], [qubit])), 0, qubit)
    return s.ravel()


def neighbours(x: Any) -> Any:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]


def neighbours_by_rolls(x: Any) -> Any:
    return (np.roll(x, 1, 0) + np.roll(x, -1, 0) + np.roll(x, 1, 1) + np.roll(x, -1, 1))[1:-1, 1:-1]


def neighbours_in_loops(x: Any) -> Any:
    y = np.empty((x.shape[0] - 2, x.shape[1] - 2), x.dtype)
    for i in range(1, x.shape[0] - 1):
        for j in range(1, x.shape[1] - 1):
            y[i - 1, j - 1] = x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1]
    return y


def blurred(image: Any) -> Any:
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], "edge")
    rows = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    return (rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]) / 16


def lattice_step(f: Any) -> Any:
    f = np.stack([np.roll(f[i] + 9, step, (0, 1)) for i, step in enumerate(DIRECTIONS)])
    rho = f.sum(0)
    u, v = (sum(step[d] * f[i] for i, step in enumerate(DIRECTIONS) if step[d]) / rho for d in (0, 1))
    along, kinetic = [a * u + b * v for a, b in DIRECTIONS], 1.5 * (u**2 + v**2)
    balanced = [w * rho * (1 + 3 * c + 4.5 * c**2 - kinetic) for w, c in zip(WEIGHTS, along, strict=True)]
    return f + 1.6 * (np.stack(balanced) - f)


def relaxed(start: Any) -> Any:
    u = start.copy()
    for _ in range(100):
        u[1:-1, 1:-1] = neighbours(u) / 4
    return u


def iterated(x: Any) -> Any:
    for _ in range(200):
        x = np.where(x > 1, x - 1.5, x + 0.25)
    return x


def smoothed(x: Any) -> Any:
    y = x.copy()
    for t in range(1, x.shape[0]):
        y[t] = 0.75 * y[t - 1] + 0.25 * x[t]
    return y
