"""The host as a device. It has no queue: a launch has run when it returns."""

from __future__ import annotations

import functools
import os
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.ir.artifact import Variant
from kernelgen._core.ir.program import Kernel
from kernelgen._core.target.processors import host_machine
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.scalars import struct_format
from kernelgen._runtime.devices.backend import (
    BackendDevice,
    BackendKernel,
    DeviceInfo,
    Extents,
    HostBytes,
    NativeLaunches,
    NativeQueue,
)
from kernelgen._runtime.devices.host_memory import HostMemory, aligned_empty, memory_of
from kernelgen.backends.cpu.compiler import compile_for_host, compile_support
from kernelgen.backends.cpu.library import SharedLibrary, address_of_function
from kernelgen.errors import DeviceError
from kernelgen.templates.loader import render

# Local arrays stay in their core's cache from one task to the next. A workspace does not.
_MOST_LOCAL_BYTES = 2 << 20
_PREFIX = "kg__"
_DEFINITION = re.compile(r"[\w*]\s*\b(?!(?:if|for|while|switch)\b)(\w+)\s*\([^(){};]*\)\s*\{")


class HostCode(NamedTuple):
    library: SharedLibrary
    # What the entry point of each kernel has in front of the kernel's name.
    prefix: str = _PREFIX


def with_entry_points(variant: Variant, prefix: str = _PREFIX, lender: str = "") -> str:
    """`lender` names the threads and memory that it is linked with. Without one, `load` supplies the process's."""
    program = variant.program
    imported = {name for text in program.imports for name in _DEFINITION.findall(text)} if lender else ()
    values = {"kernels": program.kernels, "imported": sorted(imported), "prefix": prefix, "lender": lender}
    return render("support/c_entries", source=variant.source, **values)


@functools.cache
def _lender() -> SharedLibrary:
    return SharedLibrary(compile_support(render("support/c_threads", name="kg__lent", is_public=True)))


class HostKernel(BackendKernel):
    """The host's program calls `entry(pack(...))` itself, which saves a call of `launch`."""

    def __init__(self, code: HostCode, kernel: Kernel) -> None:
        self._library = code.library
        self.entry = code.library.function(code.prefix + kernel.name)
        self.address = address_of_function(self.entry)
        self.pack = struct.Struct(struct_format(kernel)).pack

    def launch(self, grid: Extents, block: Extents, args: Sequence[Any]) -> None:
        self.entry(self.pack(*args))


class HostQueue(NativeQueue):
    def handle(self, kernel: HostKernel) -> int:
        return kernel.address

    def bind(
        self, launches: NativeLaunches, pack: Callable[..., bytes], fixed: bytes, kernels: Sequence[Any], count: int
    ) -> Callable[..., object]:
        return lambda *slots: launches(pack(*slots) + fixed, None, None)

    def find(self, code: HostCode, symbol: str) -> NativeLaunches | None:
        return code.library.status_function(symbol) if code.library.has(symbol) else None


class HostDevice(BackendDevice):
    def __init__(self) -> None:
        name = host_machine() or "host"
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        memory = dict.fromkeys(("max_local_memory_per_thread", "max_local_memory_per_block"), _MOST_LOCAL_BYTES)
        self.info = DeviceInfo(
            name, "", cores, Target({"kind": "c", "device_name": name, "num-cores": cores, **memory})
        )

    def allocate(self, nbytes: int) -> HostMemory:
        try:
            return memory_of(aligned_empty((nbytes,), np.dtype(np.uint8), nbytes))
        except MemoryError:
            raise DeviceError("The host is out of memory.") from None

    def write(self, memory: HostMemory, source: HostBytes) -> None:
        memory.bytes[: source.size] = source

    def read(self, memory: HostMemory, destination: HostBytes) -> None:
        destination[:] = memory.bytes[: destination.size]

    def copy(self, destination: HostMemory, source: HostMemory, nbytes: int) -> None:
        destination.bytes[:nbytes] = source.bytes[:nbytes]

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def complete(self, variant: Variant) -> str:
        return with_entry_points(variant)

    def load(self, source: str, target: Target) -> HostCode:
        library = SharedLibrary(compile_for_host(source, target))
        if library.has("kg__lender"):
            library.point("kg__lender", _lender(), "kg__lent")
        return HostCode(library)

    def kernel(self, code: HostCode, kernel: Kernel) -> BackendKernel:
        return HostKernel(code, kernel)

    def _native_queue(self) -> NativeQueue:
        return HostQueue()
