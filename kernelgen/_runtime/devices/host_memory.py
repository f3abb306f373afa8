"""The memory of the `cpu` device, which is NumPy's."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy import empty, ndarray  # for each call's sake: Python cannot speed up a look-up in NumPy's module

_WORD, _BYTE = ctypes.sizeof(ctypes.c_size_t), np.dtype(np.uint8)
# In NumPy's ABI, the pointer to an array's data comes right after the object's header. So these are the words of
# memory, moved by the size of that header.
_after_header = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
# A whole number of cache lines, and of the widest vectors.
_ALIGNMENT = 128


class HostMemory(int):
    """The address of a contiguous array, which it keeps alive. As an int, it can be passed to C as it is."""

    array: np.ndarray[Any, Any]

    @property
    def bytes(self) -> np.ndarray[Any, np.dtype[np.uint8]]:
        return np.asarray(self.array).reshape(-1).view(np.uint8)


def address_of(array: np.ndarray[Any, Any]) -> int:
    # `array.ctypes.data` gives the same address, and takes ten times as long.
    return _after_header[id(array) // _WORD]  # type: ignore[no-any-return]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> np.ndarray[Any, Any]:
    block = empty(nbytes + _ALIGNMENT, _BYTE)
    return ndarray(shape, dtype, block, -_after_header[id(block) // _WORD] % _ALIGNMENT)


def memory_of(array: np.ndarray[Any, Any]) -> HostMemory:
    memory = HostMemory(address_of(array))
    memory.array = array
    return memory
