"""Loops as a user of Numba would write them. Each takes the inputs and the output. Only the peer imports this."""

import math
from typing import Any

import numpy as np
from numba import prange

from benchmarks.rows.streams import EPSILON

# Python's floats would make the arithmetic float64.
ZERO, FIFTH, HALF, ONE = map(np.float32, (0, 0.2, 0.5, 1))
_BLOCK = 64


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
