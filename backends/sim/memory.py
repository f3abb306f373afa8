"""Memory that knows which of its bytes have been written, and a buffer's view of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.meanings import Value
from kernelgen.errors import DeviceError

# What a value that is undefined is made of. In a float it gives NaN.
UNDEFINED_BYTE = 0xFF
_WIDEST_ELEMENT = 16


class SimMemory:
    def __init__(self, nbytes: int) -> None:
        # Never empty, so that even an access out of range has somewhere to go.
        self.nbytes, padded = nbytes, max(nbytes, _WIDEST_ELEMENT)
        try:
            self.data, self.written = np.zeros(padded, np.uint8), np.zeros(padded, np.bool_)
        except MemoryError:
            raise DeviceError("The host is out of memory.") from None

    def fill_from(self, source: SimMemory, nbytes: int) -> None:
        self.data[:nbytes], self.written[:nbytes] = source.data[:nbytes], source.written[:nbytes]

    def copy(self) -> SimMemory:
        twin = SimMemory(self.nbytes)
        twin.fill_from(self, self.nbytes)
        return twin


class Storage:
    """The elements of a buffer, once for each of its owners: the device, the blocks or the threads."""

    def __init__(self, buffer: Buffer, shape: Sequence[int], owners: int = 1, memory: SimMemory | None = None) -> None:
        self.buffer, self.shape = buffer, tuple(shape)
        self.size = math.prod(shape)
        self._dimensions = (owners, *shape)
        itemsize, elements = buffer.dtype.itemsize, max(owners * self.size, 1)
        memory = memory or SimMemory(elements * itemsize)
        self.values = memory.data[: elements * itemsize].view(buffer.dtype.numpy())
        self._written = memory.written[: elements * itemsize].view(f"u{itemsize}" if itemsize <= 8 else f"c{itemsize}")
        self._whole_element = np.frombuffer(b"\1" * itemsize, self._written.dtype)[0]
        self._is_all_written = bool(self._written.all())
        # Which elements an asynchronous copy may still write, once there has been one.
        self.in_flight: Value | None = None

    def locate(self, owner: Value, indices: Sequence[Value]) -> tuple[Value, Value | None]:
        """The position of each element. If some are out of range, also which ones: those get position 0."""
        try:
            return np.ravel_multi_index((owner, *indices), self._dimensions), None
        except ValueError:
            position, is_outside = owner, np.False_
            for index, extent in zip(indices, self.shape, strict=True):
                position = position * extent + index
                is_outside = is_outside | (index < 0) | (index >= extent)
            return np.where(is_outside, 0, position), is_outside

    def unwritten(self, position: Value) -> Value | None:
        """Which of the elements have never been written, if any."""
        if self._is_all_written:
            return None
        written = self._written[position]
        return None if written.all() else written == 0

    def write(self, position: Value, value: Value) -> None:
        self.values[position] = value
        self.mark_written(position)

    def mark_written(self, position: Value) -> None:
        if not self._is_all_written:
            self._written[position] = self._whole_element

    def forget(self, owners: Value) -> None:
        if self.size:
            self._written.reshape(-1, self.size)[owners] = 0

    def element(self, position: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(position, self._dimensions)[1:])) if self.size else ()
