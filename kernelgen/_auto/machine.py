"""The one record of a device that the rules read. What things cost on it is in the three `costs.py`."""

from __future__ import annotations

import sys

from kernelgen._core.target import processors
from kernelgen._core.target.kinds import KIB
from kernelgen._core.target.target import Target, capabilities_of

# The Xeons on which the rules were timed were given tiles for this much, and two must fit a thread's local memory.
_MOST_SECOND_CACHE_BYTES = KIB * KIB
# A guess. A virtual machine reports its host's whole last cache, and gets a part of it.
_MOST_LAST_CACHE_BYTES = 32 * KIB * KIB


class Machine:
    """What the current target states, or its device reports. For the rest, a guess at hardware of its class."""

    def __init__(self) -> None:
        target = Target.current(allow_none=False)
        self.capabilities = capabilities = capabilities_of(target)
        # A GPU that allows large blocks is taken for a desktop's, and any other for a phone's.
        is_desktop = capabilities.max_threads_per_block >= 1024
        self.cores: int = target.attrs.get("num-cores", (128 if is_desktop else 16) if capabilities.is_gpu else 8)
        self.block_registers: int = target.attrs.get("registers_per_block", 2**16 if is_desktop else 2**14)

        self.vector_bytes = capabilities.vector_bytes
        is_wide, is_x86 = self.vector_bytes >= 64, processors.machine_of(target.attrs) in ("x86_64", "i686")
        self.vector_registers = 16 if is_x86 and not is_wide else 32
        # The bytes that schedules count on: in a processor core's own two caches, and in the one that cores share.
        self.first_cache: int = target.attrs.get("l1_cache_size_bytes", 32 * KIB)
        second_cache = target.attrs.get("l2_cache_size_bytes", (1024 if is_wide else 512) * KIB)
        self.second_cache: int = min(second_cache, _MOST_SECOND_CACHE_BYTES)
        self.last_cache: int = min(target.attrs.get("l3_cache_size_bytes", sys.maxsize), _MOST_LAST_CACHE_BYTES)
