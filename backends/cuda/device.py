"""A CUDA device and its kernels. Importing this file imports pycuda.

Work goes to the default stream of the primary context, which PyTorch and CuPy use too, unless a call is given arrays
of another stream or context.
"""

from __future__ import annotations

import copy
import ctypes
import os
import string
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pycuda import driver

from kernelgen._core.ir.make import ZERO
from kernelgen._core.ir.program import Kernel
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._runtime.calls.scalars import struct_format
from kernelgen._runtime.devices.backend import (
    BackendKernel,
    DeviceInfo,
    Extents,
    HostBytes,
    NativeLaunches,
    NativeQueue,
)
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.host_memory import address_of
from kernelgen._runtime.devices.sharing import FIRST_CALL, SharingDevice, in_context
from kernelgen.backends.cpu.library import address_of_function
from kernelgen.backends.cuda import compiler, raw
from kernelgen.backends.cuda.context import CudaContext
from kernelgen.backends.cuda.memory import CudaAllocation, CudaPool
from kernelgen.backends.cuda.streams import CapturedStream, Streams
from kernelgen.errors import DeviceError

# The share of a device's memory that the pool may keep idle. Other libraries cannot ask it to give way.
_IDLE_SHARE = 1 / 16


def list_devices() -> list[CudaDevice]:
    try:
        driver.init()
        devices = [CudaDevice(driver.Device(index)) for index in range(driver.Device.count())]
    # Under the toolkit's stub library, pycuda fails to decode the text of the error.
    except (driver.Error, UnicodeDecodeError) as error:
        raise DeviceError(f"CUDA did not start ({error}). Install NVIDIA's driver, and check nvidia-smi.") from None
    if not devices:
        raise DeviceError("CUDA found no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return devices


def device_of(address: int) -> Device:
    """Where a call runs on this pointer, which is zero for an empty array."""
    current = driver.Context.get_current()
    ordinal, context = raw.owner_of(address) if address else _described(current)
    plain = Device("cuda", ordinal)
    own = plain._driver()
    assert isinstance(own, CudaDevice)
    # A primary context takes much memory, so it is not started just to compare it.
    if context is None or (raw.has_primary_context(ordinal) and context == own._context.handle):
        return plain
    if current is None or current.handle != context:
        raise DeviceError("Its context is neither the primary one nor pycuda's current one.")
    # The hash is of pycuda's own object, so it differs for a new context that has the handle of an old one.
    return in_context(plain, (context, hash(current)), lambda: CudaDevice(driver.Device(ordinal), current))


def _described(context: Any) -> tuple[int, int | None]:
    if context is None:
        return 0, None
    return next(n for n in range(driver.Device.count()) if driver.Device(n) == context.get_device()), context.handle


def _describe(handle: Any) -> DeviceInfo:
    def attribute(name: str) -> int:
        return int(handle.get_attribute(getattr(driver.device_attribute, name)))

    major, minor = handle.compute_capability()
    options = {
        "kind": "cuda",
        "device_name": handle.name(),
        "arch": f"sm_{major}{minor}",
        "num-cores": attribute("MULTIPROCESSOR_COUNT"),
        "max_num_threads": attribute("MAX_THREADS_PER_BLOCK"),
        "max_block_size": [attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ"],
        "max_grid_size": [attribute(f"MAX_GRID_DIM_{axis}") for axis in "XYZ"],
        "max_shared_memory_per_block": attribute("MAX_SHARED_MEMORY_PER_BLOCK"),
        "max_dynamic_shared_memory_per_block": attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        "thread_warp_size": attribute("WARP_SIZE"),
    }
    name, cores = options["device_name"], options["num-cores"]
    return DeviceInfo(name, f"{major}.{minor}", cores, Target(options), attribute("L2_CACHE_SIZE"))


class _CudaCode:
    def __init__(self, context: CudaContext, cubin: bytes) -> None:
        self._context, self.handle = context, None
        self.handle = context.call(raw.load_module, cubin)

    def __del__(self) -> None:
        if self.handle and self._context.is_live:
            self._context.release(raw.unload_module, self.handle)


def _note_use(stream: int, memories: Sequence[object]) -> None:
    """Of work that goes to another library's stream."""
    if type(stream) is CapturedStream:
        stream.held += memories
    for memory in memories:
        if type(memory) is CudaAllocation and (memory.allocation.stream != stream or type(stream) is CapturedStream):
            memory.is_reusable = False


def _refuse_if_captured(stream: raw.Stream, reason: str, remedy: str) -> None:
    if type(stream) is CapturedStream:
        raise stream.refusal(reason, remedy)


class CudaDevice(SharingDevice):
    """Its memory is addresses: a `CudaAllocation` if it is ours, and else a plain int."""

    # That of the widest load.
    alignment = 16

    def __init__(self, handle: Any, context: Any = None) -> None:
        super().__init__()
        self.info = _describe(handle)
        self._context, self._streams = CudaContext(handle, self.info.name, context), Streams()
        has_pool = os.environ.get("KERNELGEN_MEMORY_POOL", "").strip() != "0"
        self._pool = CudaPool(self._context, int(handle.total_memory() * _IDLE_SHARE) if has_pool else 0)

    def allocate(self, nbytes: int) -> CudaAllocation:
        return self._pool.allocate(nbytes, self.current.queue)

    def write(self, memory: int, source: HostBytes) -> None:
        if (stream := self.current.queue) is None:
            self._context.call(driver.memcpy_htod, memory, source)
            return
        _refuse_if_captured(stream, "it copies an array from the host", "Pass it as an array on the device.")
        self._context.call(raw.copy, "HtoD", memory, address_of(source), source.nbytes, stream)

    def read(self, memory: int, destination: HostBytes) -> None:
        if (stream := self.current.queue) is None:
            self._context.call(driver.memcpy_dtoh, destination, memory)
            return
        _refuse_if_captured(stream, "it copies an array to the host", "Keep its arrays on the device.")
        self._context.call(raw.copy, "DtoH", address_of(destination), memory, destination.nbytes, stream)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if (stream := self.current.queue) is not None:
            _note_use(stream, (destination, source))
        self._context.call(raw.copy, "DtoD", destination, source, nbytes, stream)

    def synchronize(self) -> None:
        _refuse_if_captured(self.current.queue, "it waits for the device", "Call it outside the graph.")
        self._context.call(driver.Context.synchronize)
        self._streams.release_ended_graphs()

    def seconds(self, run: Callable[[], object]) -> float:
        def measure() -> float:
            start, end = driver.Event(), driver.Event()
            try:
                start.record()
                run()
                return float(end.record().synchronize().time_since(start)) / 1e3
            finally:
                del start, end  # while their context is current

        seconds: float = self._context.call(measure)
        return seconds

    def locate(self, memory: int) -> tuple[Hashable, int]:
        return None, int(memory)

    def part(self, memory: int, start: int, nbytes: int) -> int:
        return memory + start

    def lend(self, memory: int) -> None:
        if type(memory) is CudaAllocation:
            memory.is_reusable = False

    def identify(self, queue: int) -> int:
        stream: int = self._context.call_raw(self._streams.identify, queue)
        return stream

    def order(self, first: raw.Stream, then: raw.Stream) -> None:
        self._context.call_raw(raw.order, first, then)

    def finish(self, queue: raw.Stream) -> None:
        self._context.call(raw.finish, queue)

    def load(self, source: str, target: Target) -> _CudaCode:
        _refuse_if_captured(self.current.queue, *FIRST_CALL)
        arch = self._arch_for(target)
        compiler.find_compiler(arch, is_for_this_driver=True)
        return _CudaCode(self._context, compiler.compile_cubin(source, arch))

    def load_binary(self, binary: bytes, target: Target) -> _CudaCode | None:
        try:
            return _CudaCode(self._context, binary) if target.arch == self._arch_for(target) else None
        except DeviceError:  # it is from a newer CUDA than this driver's
            return None

    def _arch_for(self, target: Target) -> str:
        # A cubin runs on one architecture, so the device's decides. The target's may add a suffix: sm_90a.
        own = self.info.target.arch
        return target.arch if target.arch.rstrip(string.ascii_lowercase) == own else own

    def kernel(self, code: _CudaCode, kernel: Kernel) -> BackendKernel:
        return CudaKernel(self, code, kernel)

    def _native_queue(self) -> NativeQueue:
        return CudaQueue(self)


class CudaKernel(BackendKernel):
    def __init__(self, device: CudaDevice, code: _CudaCode, kernel: Kernel) -> None:
        self._call, self._current, self._code = device._context.call_raw, device.current, code
        self._function = self._call(raw.find_function, code.handle, kernel.name)
        self._pack, self._shared_bytes = struct.Struct(struct_format(kernel)).pack, 0
        if kernel.dynamic_shared_bytes is not ZERO:
            # It takes all there is, since other threads may launch it with other sizes.
            most = capabilities_of(device.info.target).max_dynamic_shared_bytes
            self._call(raw.allow_shared_memory, self._function, most)

    def with_shared_memory(self, nbytes: int) -> BackendKernel:
        sized = copy.copy(self)
        sized._shared_bytes = nbytes
        return sized

    def launch(self, grid: Extents, block: Extents, args: Sequence[Any]) -> None:
        if (stream := self._current.queue) is not None:
            _note_use(stream, (self._code, *args))
        self._call(raw.launch, self._function, grid, block, self._shared_bytes, stream, self._pack(*args))


class CudaQueue(NativeQueue):
    def __init__(self, device: CudaDevice) -> None:
        self._call, self._current = device._context.call_raw, device.current
        self.functions = [address_of_function(raw._library().cuLaunchKernel)]

    def handle(self, kernel: CudaKernel) -> int:
        return int(kernel._function.value)

    def bind(
        self, launches: NativeLaunches, pack: Callable[..., bytes], fixed: bytes, kernels: Sequence[Any], count: int
    ) -> Callable[..., object]:
        def run(*slots: Any) -> None:
            if (stream := self._current.queue) is not None:
                _note_use(stream, (*(kernel._code for kernel in kernels), *slots))
            if status := self._call(launches, pack(*slots) + fixed, ctypes.c_void_p(stream), None):
                raise raw._failure("cuLaunchKernel", status)

        return run
