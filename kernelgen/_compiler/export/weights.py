"""Arrays as one run of bytes: little-endian, row-major, and each at a multiple of 128."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kernelgen._core.dtype import DType
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.model import Model
from kernelgen._runtime.devices.ndarray import HostArray, NDArray, array

ALIGNMENT = 128

Shaped = tuple[DType, tuple[int, ...]]


def join_arrays(arrays: Iterable[HostArray]) -> Iterator[bytes]:
    for values in arrays:
        yield values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
        yield bytes(-values.nbytes % ALIGNMENT)


def _spans(types: Sequence[Shaped]) -> list[tuple[int, int]]:
    """The offset and the size of each array."""
    found, end = [], 0
    for dtype, shape in types:
        found.append((end, math.prod(shape) * dtype.itemsize))
        end += found[-1][1] + -found[-1][1] % ALIGNMENT
    return found


def split_arrays(stored: memoryview, types: Sequence[Shaped]) -> list[HostArray]:
    """Views of what is stored."""
    return [
        np.frombuffer(stored[start : start + size], dtype.numpy().newbyteorder("<")).reshape(shape)
        for (dtype, shape), (start, size) in zip(types, _spans(types), strict=True)
    ]


def store_weights(weights: Iterable[NDArray]) -> tuple[str, bytes]:
    """A mark by which they are found wherever a linker puts them, and their bytes, which open with it."""
    joined = b"".join(join_arrays(weight.numpy() for weight in weights))
    mark = f"kernelgen weights {hashlib.sha256(joined).hexdigest()}"
    return mark, mark.encode().ljust(ALIGNMENT, b"\0") + joined


def weight_spans(model: Model) -> list[tuple[int, int]]:
    """Counted from the mark."""
    return [(ALIGNMENT + start, size) for start, size in _spans(_types(model))]


def find_weights(stored: bytes, mark: str, model: Model) -> list[NDArray]:
    return list(map(array, split_arrays(memoryview(stored)[stored.index(mark.encode()) + ALIGNMENT :], _types(model))))


def _types(model: Model) -> list[Shaped]:
    return [(weight.dtype, tuple(int(evaluate(n, {})) for n in weight.shape)) for weight in model.weights]
