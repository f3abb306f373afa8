"""What a back end provides. The runtime does the rest: checks, sizes, workspaces, faults and caching.

The back end for a kind of device is `BACKEND` in the module `kernelgen.backends.<kind>`, or what another
package's entry point names. Its module must import without its driver. Every method may be called from several
threads at once, and reports a failure of the driver as a `DeviceError` or a `CompileError`.
"""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelgen._core.ir.artifact import Variant
from kernelgen._core.ir.program import Kernel, Program
from kernelgen._core.target.instructions import MatrixInstruction
from kernelgen._core.target.target import Target
from kernelgen.errors import CompileError, DeviceError

# Whatever `BackendDevice.allocate` and `BackendDevice.load` give. Both are released when dropped.
Memory: TypeAlias = Any
Code: TypeAlias = Any
# Contiguous host memory, with one axis.
HostBytes: TypeAlias = NDArray[np.uint8]
Extents: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class DeviceInfo:
    """What a device says of itself."""

    name: str
    compute_version: str
    multi_processor_count: int
    # The device's limits and features, as options.
    target: Target
    # A GPU's last cache, which timing empties before each call. Zero for a processor, and where it is not known.
    cache_bytes: int = 0


@dataclass(frozen=True)
class KernelLimits:
    """What a driver allows one compiled kernel, which may be less than it allows any."""

    threads: int
    # What its own arrays and the driver's leave of the shared memory. Negative if they do not fit.
    spare_shared_bytes: int


class BackendKernel(ABC):
    """A compiled kernel on one device."""

    limits: KernelLimits | None = None

    @abstractmethod
    def launch(self, grid: Extents, block: Extents, args: Sequence[Memory | np.generic]) -> None:
        """Queues a run of `grid` blocks, each of `block` threads. Both have three positive extents.

        `args` follow the kernel's bindings: memory, or a NumPy scalar of the parameter's type.
        """

    def bind(self, grid: Extents, block: Extents, args: Sequence[Memory | np.generic]) -> Callable[[], object]:
        """A launch that is made many times. The caller keeps the memory and this kernel alive."""
        return functools.partial(self.launch, grid, block, args)

    def with_shared_memory(self, nbytes: int) -> BackendKernel:
        """This kernel, for launches with that much dynamic shared memory. Called only if it has any."""
        return self


# A host program's launches as machine code. It takes a frame, the driver's queue, and None or room for the first
# nine words of a launch that fails. It gives the driver's status.
NativeLaunches: TypeAlias = Callable[[bytes, Any, Any], int]


class NativeQueue(ABC):
    """How a host program that is compiled as C reaches a device. One serves one function's kernels."""

    # The addresses of the driver's functions that `launcher/driver.j2` lists as `launching`.
    functions: Sequence[int] = ()

    @abstractmethod
    def handle(self, kernel: Any) -> int:
        """What the driver knows a `BackendKernel` by."""

    @abstractmethod
    def bind(
        self, launches: NativeLaunches, pack: Callable[..., bytes], fixed: bytes, kernels: Sequence[Any], count: int
    ) -> Callable[..., object]:
        """A function of memory and scalars, which makes about `count` launches of these kernels.

        The frame is what `pack` makes of its arguments, with memory as the driver knows it, and then `fixed`.
        """

    def find(self, code: Code, symbol: str) -> NativeLaunches | None:
        """Launches that were exported with the kernels."""
        return None


class CurrentQueue(threading.local):
    """Another library's queue, while a thread makes a call with that library's arrays."""

    queue: Any = None
    # Whether the device's own queue is being timed, and so must wait for the work of any other.
    is_timed = False


class CapturedQueue:
    """Marks a queue whose work is not run, but recorded in a graph that is replayed later."""

    def refusal(self, reason: str, remedy: str) -> CaptureError:
        return CaptureError(f"cannot be captured in a graph, because {reason}. {remedy}")


class CaptureError(DeviceError):
    """Its text lacks the name of the function, which the caller puts in front."""


class BackendDevice(ABC):
    """A device with one queue. Copies and launches take effect in the order in which they were made."""

    info: DeviceInfo
    # A `SharingDevice` has its own.
    current = CurrentQueue()

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """At least one byte, aligned for any vector. Dropping it must not harm work that is queued."""

    @abstractmethod
    def write(self, memory: Memory, source: HostBytes) -> None:
        """Fills the start of `memory`. `source` may be changed once this returns."""

    @abstractmethod
    def read(self, memory: Memory, destination: HostBytes) -> None:
        """Waits for the queue, and fills `destination`."""

    @abstractmethod
    def copy(self, destination: Memory, source: Memory, nbytes: int) -> None:
        """Queues a copy from the start of one memory to the start of another."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for the queue."""

    def seconds(self, run: Callable[[], object]) -> float:
        """Waits for the work that `run` queues, and gives its time, without that of what was queued before.

        A device with a clock of its own uses that, and does not drain its queue first.
        """
        self.synchronize()
        start = perf_counter()
        run()
        self.synchronize()
        return perf_counter() - start

    def complete(self, variant: Variant) -> str:
        """The source that `load` is given: the kernels, and whatever this back end calls them through."""
        return variant.source

    @abstractmethod
    def load(self, source: str, target: Target) -> Code:
        """Compiles source for this device. The runtime keeps recent results, by source and target."""

    def load_binary(self, binary: bytes, target: Target) -> Code | None:
        """Loads what `Backend.compile` gave. None if it does not suit this device, whose source is then compiled."""
        return None

    @abstractmethod
    def kernel(self, code: Code, kernel: Kernel) -> BackendKernel:
        """The kernel whose name in the source is `kernel.name`."""

    def _native_queue(self) -> NativeQueue | None:
        """None where only Python can launch."""
        return None

    def locate(self, memory: Memory) -> tuple[Hashable, int]:
        """A space of addresses, and where in it the memory starts. Memories in different spaces never overlap."""
        return id(memory), 0

    def discard(self, memory: Memory) -> None:  # noqa: B027
        """A hint that the contents of `memory` are undefined from now on."""


class Backend(ABC):
    """A kind of device, and the language of its kernels."""

    # The name of the template that spells this back end's source, or None if it runs the loop program itself.
    # Another package's template is "package:name".
    dialect: str | None
    # For a back end from another package: how the defaults of its targets differ from OpenCL's.
    target_options: Mapping[str, Any] = MappingProxyType({})
    # And the instructions that its template spells, besides kernelgen's own.
    instructions: Sequence[MatrixInstruction] = ()
    # Whether a forked child may use devices that its parent has listed.
    survives_fork = False
    # Whether an exported library holds what `compile` gives, so that it loads where there is no compiler.
    compiles_ahead = False

    @abstractmethod
    def devices(self) -> Sequence[BackendDevice]:
        """At least one device, best first, or a `DeviceError` that says what to install. Called once."""

    def adopt(self, program: Program) -> Program:
        """Without a dialect: the program as `fit` left it, with whatever else its kernels need to be passed."""
        return program

    def check_compiler(self, target: Target) -> str | None:
        """Names the compiler that is needed besides the device's driver, if any. `CompileError` if it is missing."""
        return None

    def compile(self, source: str, target: Target) -> bytes:
        """Machine code for `target`, made without a device."""
        raise CompileError(f"{target.kind} source is compiled by the device's driver, at the first call.")
