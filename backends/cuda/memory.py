"""A pool of device memory, since the driver is slow to allocate and waits for the device to free.

A block that is dropped may still be in use by queued work. So it is given out again only for the stream that it was
first given out for, and not at all if another stream may have used it. pycuda's own pool knows nothing of streams.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from pycuda import driver

from kernelgen.backends.cuda import raw
from kernelgen.backends.cuda.context import Context
from kernelgen.errors import DeviceError

_LEAST_BYTES = 512
# Sizes are rounded up to this many leading bits, which wastes under an eighth.
_SIZE_BITS = 4


@dataclass(eq=False, slots=True)
class _Allocation:
    handle: Any
    address: int
    nbytes: int
    stream: Hashable


class Block(int):
    """The address of some memory, which goes back to its pool when this is dropped. Borrowed memory is a plain int."""

    pool: Pool
    allocation: _Allocation
    is_reusable = True

    def __del__(self) -> None:
        self.pool.take_back(self)


class Pool:
    """It takes no lock, because a finalizer can run anywhere. Whoever pops an allocation from `_idle` owns it."""

    def __init__(self, context: Context, max_idle_bytes: int) -> None:
        self._context, self._max_idle_bytes = context, max_idle_bytes
        # Oldest first, and again by stream and size.
        self._idle: dict[_Allocation, bool] = {}
        self._shelves: dict[tuple[Hashable, int], list[_Allocation]] = {}
        self._idle_bytes = 0

    def allocate(self, nbytes: int, stream: Hashable) -> Block:
        if self._max_idle_bytes:
            step = max(1 << nbytes.bit_length() >> _SIZE_BITS, _LEAST_BYTES)
            rounded = nbytes + -nbytes % step
            nbytes = rounded if rounded <= self._max_idle_bytes else nbytes
        allocation = self._reused(nbytes, stream) or self._new(nbytes, stream)
        block = Block(allocation.address)
        block.pool, block.allocation = self, allocation
        return block

    def take_back(self, block: Block) -> None:
        allocation = block.allocation
        if (not block.is_reusable or allocation.nbytes > self._max_idle_bytes) and self._context.is_live:
            self._context.release(allocation.handle.free)
            return
        self._idle_bytes += allocation.nbytes
        self._idle[allocation] = True
        self._shelves.setdefault((allocation.stream, allocation.nbytes), []).append(allocation)
        if self._idle_bytes > self._max_idle_bytes:
            self._trim(self._max_idle_bytes)

    def _reused(self, nbytes: int, stream: Hashable) -> _Allocation | None:
        try:
            allocation = self._shelves[stream, nbytes][-1]
        except LookupError:
            return None
        return allocation if self._claim(allocation) else None

    def _new(self, nbytes: int, stream: Hashable) -> _Allocation:
        try:
            handle = self._context.call(raw.beside_captures, driver.mem_alloc, nbytes)
        except DeviceError:
            gc.collect()
            self._trim(0)
            handle = self._context.call(raw.beside_captures, driver.mem_alloc, nbytes)
        return _Allocation(handle, int(handle), nbytes, stream)

    def _claim(self, allocation: _Allocation) -> bool:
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
        for allocation in list(self._idle) if self._context.is_live else ():
            if self._idle_bytes <= nbytes:
                break
            if self._claim(allocation):
                self._context.release(allocation.handle.free)

    def __del__(self) -> None:
        self._trim(0)
        if not self._context.is_live:
            self._context.abandon()
