"""A CUDA device and its kernels. Importing this file imports pycuda.

Work goes to the default stream of the primary context, which PyTorch and CuPy use too, unless a call is given arrays
of another stream or context.
"""

from __future__ import annotations

import copy
import functools
import string
import struct
import threading
from collections.abc import Hashable, Sequence
from typing import Any

from pycuda import driver

from kernelgen._ir.program import Kernel
from kernelgen._runtime.backend import BackendKernel, DeviceInfo, Extents, HostBytes
from kernelgen._runtime.device import Device
from kernelgen._runtime.host_memory import address_of
from kernelgen._runtime.scalars import struct_format
from kernelgen._runtime.sharing import SharingDevice, in_context
from kernelgen._target.target import Target
from kernelgen.backends.cuda import raw
from kernelgen.backends.cuda.compiler import compile_cubin
from kernelgen.backends.cuda.context import Context, Resource
from kernelgen.errors import DeviceError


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
    return DeviceInfo(options["device_name"], f"{major}.{minor}", options["num-cores"], Target(options))


# All of which any pointer is a part.
ADDRESS_SPACE = Resource.at(0)


class _Code(Resource):
    def __init__(self, context: Context, cubin: bytes) -> None:
        super().__init__(context, driver.module_from_buffer, cubin)
        self._context, self._cubin = context, cubin
        self._for_streams: Resource | None = None
        self._lock = threading.Lock()

    def function_for_streams(self, name: str, dynamic_shared_bytes: int) -> Any:
        with self._lock:
            self._for_streams = self._for_streams or Resource(self._context, raw.Module, self._cubin)
        return self._context.call(self._for_streams.handle.function, name, dynamic_shared_bytes)


class CudaDevice(SharingDevice):
    # That of the widest load.
    alignment = 16

    def __init__(self, handle: Any, context: Any = None) -> None:
        super().__init__()
        self.info = _describe(handle)
        self._context = Context(handle, self.info.name, context)

    def allocate(self, nbytes: int) -> Resource:
        return Resource(self._context, driver.mem_alloc, nbytes)

    def write(self, memory: Resource, source: HostBytes) -> None:
        if (stream := self.current.queue) is None:
            self._context.call(driver.memcpy_htod, int(memory.handle), source)
        else:
            self._context.call(raw.copy, "HtoD", int(memory.handle), address_of(source), source.nbytes, stream)

    def read(self, memory: Resource, destination: HostBytes) -> None:
        if (stream := self.current.queue) is None:
            self._context.call(driver.memcpy_dtoh, destination, int(memory.handle))
        else:
            self._context.call(
                raw.copy, "DtoH", address_of(destination), int(memory.handle), destination.nbytes, stream
            )

    def copy(self, destination: Resource, source: Resource, nbytes: int) -> None:
        self._context.call(raw.copy, "DtoD", int(destination.handle), int(source.handle), nbytes, self.current.queue)

    def synchronize(self) -> None:
        self._context.call(driver.Context.synchronize)

    def locate(self, memory: Resource) -> tuple[Hashable, int]:
        return None, int(memory.handle)

    def part(self, memory: Resource, start: int, nbytes: int) -> Resource:
        return Resource.at(int(memory.handle) + start)

    def order(self, first: raw.Stream, then: raw.Stream) -> None:
        self._context.call(raw.order, first, then)

    def finish(self, queue: raw.Stream) -> None:
        self._context.call(raw.finish, queue)

    def load(self, source: str, target: Target) -> _Code:
        return _Code(self._context, compile_cubin(source, self._arch_for(target)))

    def load_binary(self, binary: bytes, target: Target) -> _Code | None:
        is_suited = target.arch == self._arch_for(target)
        return _Code(self._context, binary) if is_suited else None

    def _arch_for(self, target: Target) -> str:
        # A cubin runs on one architecture, so the device's decides. The target's may add a suffix: sm_90a.
        own = self.info.target.arch
        return target.arch if target.arch.rstrip(string.ascii_lowercase) == own else own

    def kernel(self, code: _Code, kernel: Kernel) -> BackendKernel:
        return CudaKernel(self, code, kernel)


class CudaKernel(BackendKernel):
    def __init__(self, device: CudaDevice, code: _Code, kernel: Kernel) -> None:
        self._context, self._current, self._code, self._name = device._context, device.current, code, kernel.name
        self._max_shared_bytes = device.info.target._capabilities.max_dynamic_shared_bytes
        # The dynamic shared memory of a launch, and the most that the kernel has opted in to.
        self._shared_bytes = self._room = 0
        # pycuda keeps a module loaded for as long as one of its functions lives.
        self._function = Resource(self._context, code.handle.get_function, kernel.name)
        self._function.handle.prepare(struct_format(kernel))
        self._pack = struct.Struct(struct_format(kernel)).pack
        self._for_streams: Any = None

    def with_shared_memory(self, nbytes: int) -> BackendKernel:
        # A kernel must opt in to more than 48 KiB. It takes all there is, since other threads may launch it too.
        function, attributes = self._function.handle, driver.function_attribute
        room = self._max_shared_bytes - self._context.call(function.get_attribute, attributes.SHARED_SIZE_BYTES)
        self._context.call(function.set_attribute, attributes.MAX_DYNAMIC_SHARED_SIZE_BYTES, room)
        sized = copy.copy(self)
        sized._shared_bytes, sized._room, sized._for_streams = nbytes, room, None
        return sized

    def launch(self, grid: Extents, block: Extents, args: Sequence[Any]) -> None:
        values = [int(arg.handle) if type(arg) is Resource else arg.item() for arg in args]
        if (stream := self._current.queue) is None:
            launch = functools.partial(self._function.handle.prepared_async_call, shared_size=self._shared_bytes)
            self._context.call(launch, grid, block, None, *values)
            return
        self._for_streams = self._for_streams or self._code.function_for_streams(self._name, self._room)
        self._context.call(raw.launch, self._for_streams, grid, block, self._shared_bytes, stream, self._pack(*values))
