"""A pool of device memory, since drivers are slow to allocate and may wait for the device to free.

Memory that is dropped may still be in use by queued work. So it is given out again only for the stream that it was
first given out for, and not at all if another stream may have used it. The bindings' own pools know nothing of streams.
"""

from __future__ import annotations

import contextlib
import gc
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from kernelgen.errors import DeviceError

_LEAST_BYTES = 512
# Sizes are rounded up to this many leading bits, which wastes under an eighth.
_SIZE_BITS = 4


@dataclass(eq=False, slots=True)
class Allocation:
    handle: Any
    nbytes: int
    stream: Hashable


class MemoryPool(ABC):
    """It takes no lock, because a finalizer can run anywhere. Whoever pops an allocation from `_idle` owns it."""

    def __init__(self, max_idle_bytes: int) -> None:
        self._max_idle_bytes = max_idle_bytes
        # Oldest first, and again by stream and size.
        self._idle: dict[Allocation, bool] = {}
        self._shelves: dict[tuple[Hashable, int], list[Allocation]] = {}
        self._idle_bytes = 0

    @abstractmethod
    def _create(self, nbytes: int) -> Any:
        """The driver's handle, or a `DeviceError`."""

    @abstractmethod
    def _release(self, allocation: Allocation) -> None: ...

    def take(self, nbytes: int, stream: Hashable) -> Allocation:
        if self._max_idle_bytes:
            step = max(1 << nbytes.bit_length() >> _SIZE_BITS, _LEAST_BYTES)
            rounded = nbytes + -nbytes % step
            nbytes = rounded if rounded <= self._max_idle_bytes else nbytes
        return self._reused(nbytes, stream) or Allocation(self._new(nbytes), nbytes, stream)

    def take_back(self, allocation: Allocation, is_reusable: bool) -> None:
        if not is_reusable or allocation.nbytes > self._max_idle_bytes:
            self._release(allocation)
            return
        self._idle_bytes += allocation.nbytes
        self._idle[allocation] = True
        self._shelves.setdefault((allocation.stream, allocation.nbytes), []).append(allocation)
        if self._idle_bytes > self._max_idle_bytes:
            self._trim(self._max_idle_bytes)

    def _reused(self, nbytes: int, stream: Hashable) -> Allocation | None:
        try:
            allocation = self._shelves[stream, nbytes][-1]
        except LookupError:
            return None
        return allocation if self._claim(allocation) else None

    def _new(self, nbytes: int) -> Any:
        try:
            return self._create(nbytes)
        except DeviceError:
            self._make_room()
            return self._create(nbytes)

    def _make_room(self) -> None:
        gc.collect()
        self._trim(0)

    def _claim(self, allocation: Allocation) -> bool:
        key = allocation.stream, allocation.nbytes
        shelf = self._shelves.get(key, [])
        with contextlib.suppress(ValueError):
            shelf.remove(allocation)
        if not shelf:
            self._shelves.pop(key, None)
        if not self._idle.pop(allocation, False):
            return False
        self._idle_bytes -= allocation.nbytes
        return True

    def _trim(self, nbytes: int) -> None:
        for allocation in list(self._idle):
            if self._idle_bytes <= nbytes:
                break
            if self._claim(allocation):
                self._release(allocation)
