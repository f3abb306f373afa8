"""OpenCL's pool of memory, for the device's own queue. That waits for any other queue that uses one of its arrays."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass

import pyopencl as cl

from kernelgen.backends._pool import Allocation, MemoryPool
from kernelgen.errors import DeviceError

# Of the device's memory. Other libraries cannot ask the pool to give way.
_IDLE_SHARE, _MOST_IDLE_BYTES = 16, 1 << 30


@dataclass(slots=True)
class _Lease:
    """Lives as long as the buffer that it is put on."""

    pool: OpenCLPool
    allocation: Allocation
    is_reusable: bool = True

    def __del__(self) -> None:
        self.pool.take_back(self.allocation, self.is_reusable)


class OpenCLPool(MemoryPool):
    def __init__(self, context: cl.Context, queue: cl.CommandQueue) -> None:
        device = queue.device
        # Oclgrind would miss an access past the end of an array, or a read of one that was never written.
        is_off = os.environ.get("KERNELGEN_MEMORY_POOL", "").strip() == "0" or "Oclgrind" in device.name
        most = min(device.global_mem_size // _IDLE_SHARE, device.max_mem_alloc_size, _MOST_IDLE_BYTES)
        super().__init__(0 if is_off else most)
        self._context, self._queue, self._is_lazy = context, queue, not device.type & cl.device_type.CPU

    def allocate(self, nbytes: int, is_for_own_queue: bool) -> cl.Buffer:
        if not (is_for_own_queue and self._max_idle_bytes):
            buffer: cl.Buffer = self._new(nbytes)
            return buffer
        allocation = self.take(nbytes, None)
        buffer = cl.Buffer.from_int_ptr(allocation.handle.int_ptr)  # type: ignore[assignment]
        vars(buffer)["lease"] = _Lease(self, allocation)
        return buffer

    def _create(self, nbytes: int) -> cl.Buffer:
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
            if self._is_lazy:
                # A GPU's driver finds room at a buffer's first use, when it is too late for the pool to give way.
                cl.enqueue_migrate_mem_objects(self._queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED)
        except cl.Error as error:
            raise DeviceError(f"The OpenCL driver of {self._queue.device.name.strip()} failed: {error}") from None
        return buffer

    def _release(self, allocation: Allocation) -> None:
        """The driver frees it once it is dropped, and no queued work needs it."""

    def _make_room(self) -> None:
        super()._make_room()
        with contextlib.suppress(cl.Error):
            self._queue.finish()


def keep_from_pool(buffer: cl.Buffer) -> None:
    if lease := vars(buffer).get("lease"):
        lease.is_reusable = False
