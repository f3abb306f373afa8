"""Arrays as one run of bytes: little-endian, row-major, and each at a multiple of 128."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kernelgen._dtype import DType
from kernelgen._runtime.ndarray import HostArray

ALIGNMENT = 128

Shaped = tuple[DType, tuple[int, ...]]


def join_arrays(arrays: Iterable[HostArray]) -> Iterator[bytes]:
    for values in arrays:
        yield values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
        yield bytes(-values.nbytes % ALIGNMENT)


def spans(types: Sequence[Shaped]) -> list[tuple[int, int]]:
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
        for (dtype, shape), (start, size) in zip(types, spans(types), strict=True)
    ]
