"""CUDA's pool of memory."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from pycuda import driver

from kernelgen.backends._pool import Allocation, MemoryPool
from kernelgen.backends.cuda import raw
from kernelgen.backends.cuda.context import CudaContext


class CudaAllocation(int):
    """The address of some memory, which goes back to its pool when this is dropped. Borrowed memory is a plain int."""

    pool: CudaPool
    allocation: Allocation
    is_reusable = True

    def __del__(self) -> None:
        self.pool.take_back(self.allocation, self.is_reusable)


class CudaPool(MemoryPool):
    def __init__(self, context: CudaContext, max_idle_bytes: int) -> None:
        super().__init__(max_idle_bytes)
        self._context = context
        # What was dropped once the driver could no longer be called. pycuda would try to free it.
        self._stranded: list[Allocation] = []

    def allocate(self, nbytes: int, stream: Hashable) -> CudaAllocation:
        allocation = self.take(nbytes, stream)
        block = CudaAllocation(allocation.handle)
        block.pool, block.allocation = self, allocation
        return block

    def _create(self, nbytes: int) -> Any:
        return self._context.call(raw.beside_captures, driver.mem_alloc, nbytes)

    def _release(self, allocation: Allocation) -> None:
        if self._context.is_live:
            self._context.release(allocation.handle.free)
        else:
            self._stranded.append(allocation)

    def __del__(self) -> None:
        if self._context.is_live:
            self._trim(0)
        else:
            self._context.abandon()
