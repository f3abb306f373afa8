"""An OpenCL device and its kernels. Importing this file imports pyopencl."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

import pyopencl as cl
from pyopencl._cl import _Program

from kernelgen._core import locks
from kernelgen._core.cache import DiskEntry
from kernelgen._core.ir.expr import Var
from kernelgen._core.ir.make import ZERO
from kernelgen._core.ir.program import Kernel
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.scalars import scalar_carrier
from kernelgen._runtime.devices.backend import (
    BackendKernel,
    CurrentQueue,
    Extents,
    HostBytes,
    KernelLimits,
    NativeLaunches,
    NativeQueue,
)
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.host_memory import address_of
from kernelgen._runtime.devices.sharing import SharingDevice, in_context
from kernelgen.backends.cpu.library import address_of_function
from kernelgen.backends.opencl.info import describe, miscompiles_barriers, pocl_version, preference
from kernelgen.backends.opencl.memory import OpenCLPool, keep_from_pool
from kernelgen.backends.opencl.stacks import ROOMY_BYTES, on_roomy_stack, roomy_threads, worker_stack_bytes
from kernelgen.errors import CompileError, DeviceError

# A queue takes memory for every launch in it, so at most two such batches of one kernel may be waiting.
_BATCH = 512
_TIMED = cl.command_queue_properties.PROFILING_ENABLE


def list_devices() -> list[OpenCLDevice]:
    with roomy_threads():
        handles = on_roomy_stack(_start_drivers)
    return [OpenCLDevice(handle) for handle in sorted(handles, key=preference)]


def _start_drivers() -> list[cl.Device]:
    found: list[cl.Device] = []
    # No platform at all, and a platform without devices, are both reported as errors.
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += [each for each in platform.get_devices() if each.available and each.compiler_available]
    return found


def _binary_of(program: _Program) -> bytes:
    [binary] = cast("list[bytes]", program.get_info(cl.program_info.BINARIES))
    return binary


def device_of(context: cl.Context, handle: cl.Device) -> Device:
    """Where a call runs on memory of this context. A part of a device counts as the first."""
    Device("opencl")._driver()  # this raises in a forked child
    present = itertools.takewhile(lambda each: each.exist, (Device("opencl", id) for id in itertools.count()))
    plain = next((each for each in present if cast("OpenCLDevice", each._driver()).handle == handle), Device("opencl"))
    own = cast("OpenCLDevice", plain._driver())
    if own._queue is not None and own._context == context:
        return plain
    return in_context(plain, (context.int_ptr, handle.int_ptr), lambda: OpenCLDevice(handle, context))


def whole_buffer(buffer: cl.Buffer) -> tuple[cl.Buffer, int]:
    """The buffer that this is a part of, and where it starts there."""
    try:
        whole = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    except cl.LogicError:  # for shared virtual memory, Intel's runtime names an object of its own
        whole = vars(buffer).get("whole")
    return (buffer, 0) if whole is None else (cast("cl.Buffer", whole), buffer.offset)


class OpenCLDevice(SharingDevice):
    def __init__(self, handle: cl.Device, context: cl.Context | None = None) -> None:
        super().__init__()
        is_host, is_pocl = bool(handle.type & cl.device_type.CPU), pocl_version(handle) is not None
        self.info = describe(handle, worker_stack_bytes(handle) if is_host and is_pocl else ROOMY_BYTES)
        self._works_while_waiting = is_host and not is_pocl
        self.handle, self.alignment = handle, handle.mem_base_addr_align // 8
        # A queue need not keep its context alive, and Intel's does not.
        self._own_context = context
        self._queue = None if context is None else cl.CommandQueue(context, handle, _TIMED)
        self._lock, self._largest_buffer = locks.lock(), handle.max_mem_alloc_size

    @property
    def queue(self) -> cl.CommandQueue:
        with self._lock:
            if self._queue is None:
                self._own_context = on_roomy_stack(lambda: cl.Context([self.handle]))
                self._queue = cl.CommandQueue(self._own_context, self.handle, _TIMED)
            return self._queue

    def _named(self, queue: cl.CommandQueue | None) -> cl.CommandQueue:
        return self.queue if queue is None else queue

    @functools.cached_property
    def _context(self) -> cl.Context:
        return self.queue.context

    @functools.cached_property
    def _pool(self) -> OpenCLPool:
        with self._reporting():
            return OpenCLPool(self._context, self.queue)

    def allocate(self, nbytes: int) -> cl.Buffer:
        if nbytes > self._largest_buffer:
            raise DeviceError(f"Its largest buffer has {self._largest_buffer:,} bytes.")
        return self._pool.allocate(nbytes, is_for_own_queue=self.current.queue is None)

    def lend(self, memory: cl.Buffer) -> None:
        keep_from_pool(memory)

    def write(self, memory: cl.Buffer, source: HostBytes) -> None:
        self._wait(cl.enqueue_copy, self._named(self.current.queue), memory, source)

    def read(self, memory: cl.Buffer, destination: HostBytes) -> None:
        self._wait(cl.enqueue_copy, self._named(self.current.queue), destination, memory)

    def copy(self, destination: cl.Buffer, source: cl.Buffer, nbytes: int) -> None:
        with self._reporting():
            cl.enqueue_copy(self._named(self.current.queue), destination, source, byte_count=nbytes)

    def synchronize(self) -> None:
        self.finish(None)

    def _wait(self, blocking: Callable[..., object], *args: object) -> None:
        try:
            on_roomy_stack(lambda: blocking(*args)) if self._works_while_waiting else blocking(*args)
        except cl.Error as error:
            raise self._failure(error) from None

    def seconds(self, run: Callable[[], object]) -> float:
        with self._reporting():
            start = cl.enqueue_marker(self.queue)
        run()
        with self._reporting():
            end = cl.enqueue_marker(self.queue)
            self._wait(end.wait)
            return max(end.profile.end - start.profile.end, 1) / 1e9

    def locate(self, memory: cl.Buffer) -> tuple[Hashable, int]:
        whole, start = whole_buffer(memory)
        if whole.flags & cl.mem_flags.USE_HOST_PTR:  # several buffers may stand for one piece of memory
            return None, address_of(whole.get_host_array((1,), "uint8")) + start
        return whole.int_ptr, start

    def part(self, memory: cl.Buffer, start: int, nbytes: int) -> cl.Buffer:
        if not start and nbytes <= memory.size:
            return memory
        with self._reporting():
            part = memory.get_sub_region(start, nbytes)
        vars(part)["whole"] = memory
        return part

    def is_own(self, queue: cl.CommandQueue) -> bool:
        return self._queue is not None and queue == self._queue

    def is_in_order(self, queue: cl.CommandQueue | None) -> bool:
        return queue is None or not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE

    def order(self, first: cl.CommandQueue | None, then: cl.CommandQueue | None) -> None:
        with self._reporting():
            cl.enqueue_barrier(self._named(then), wait_for=[self._mark(self._named(first))])

    def wait_for(self, events: Sequence[cl.Event]) -> None:
        with self._reporting():
            cl.enqueue_barrier(self._named(self.current.queue), wait_for=events)

    def mark(self) -> cl.Event:
        with self._reporting():
            return self._mark(self._named(self.current.queue))

    def _mark(self, queue: cl.CommandQueue) -> cl.Event:
        event = cl.enqueue_marker(queue)
        queue.flush()  # or another queue that waits for the event might wait for ever
        return event

    def finish(self, queue: cl.CommandQueue | None) -> None:
        self._wait(self._named(queue).finish)

    def load(self, source: str, target: Target) -> _Program:
        return on_roomy_stack(lambda: self._load(source))

    def _load(self, source: str) -> _Program:
        # `_Program` is pyopencl's plain wrapper. `Program` adds a cache of pickles, and warns of any log.
        handle = self.handle
        options = "-w"
        if handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options += " -cl-fp32-correctly-rounded-divide-sqrt"
        # Only source for another device has barriers here. It is the optimiser that tangles them.
        if miscompiles_barriers(handle) and "barrier(CLK_" in source:
            options += " -cl-opt-disable"
        entry = DiskEntry(
            [handle.platform.version, handle.name, handle.version, handle.driver_version, options, source]
        )
        # PoCL has a cache of its own, and would generate every kernel once more to make a binary.
        has_own_cache = pocl_version(handle) is not None and os.environ.get("POCL_KERNEL_CACHE") != "0"
        with self._reporting():
            context = self.queue.context
            if not has_own_cache and (binary := entry.read()):
                with contextlib.suppress(cl.Error, CompileError):
                    return self._build(_Program(context, [handle], [binary]), options)
            program = self._build(_Program(context, source), options)
        if not has_own_cache:
            with contextlib.suppress(cl.Error):
                entry.write(_binary_of(program))
        return program

    def kernel(self, code: _Program, kernel: Kernel) -> BackendKernel:
        with self._reporting():
            handle = cl.Kernel(code, kernel.name)
            params = [binding.param for binding in kernel.bindings]
            dtypes = [scalar_carrier(param.dtype) if isinstance(param, Var) else None for param in params]
            if kernel.dynamic_shared_bytes is not ZERO:
                dtypes.append(None)
            # With the types known, pyopencl packs scalars several times faster.
            handle.set_scalar_arg_dtypes(dtypes)
            threads, shared_bytes = (
                handle.get_work_group_info(query, self.handle)
                for query in (cl.kernel_work_group_info.WORK_GROUP_SIZE, cl.kernel_work_group_info.LOCAL_MEM_SIZE)
            )
        loaded = OpenCLKernel(self.queue, self.current, handle)
        loaded.limits = KernelLimits(threads, self.handle.local_mem_size - shared_bytes)
        return loaded

    def _native_queue(self) -> NativeQueue | None:
        # pyopencl is linked to the driver's functions, but Windows does not look for a name in what a library links to.
        return None if sys.platform == "win32" else OpenCLQueue(self)

    def _build(self, program: _Program, options: str) -> _Program:
        try:
            program._build(options=options.encode())
        except cl.Error as error:
            log = program.get_build_info(self.handle, cl.program_build_info.LOG)
            raise CompileError(f"The OpenCL compiler of {self.info.name} failed: {error}\n{log}") from None
        return program

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            raise self._failure(error) from None

    def _failure(self, error: cl.Error) -> DeviceError:
        return DeviceError(f"The OpenCL driver of {self.info.name} failed: {error}")


class _Backlog:
    """Keeps a queue from growing without end. One thread may use it at a time."""

    def __init__(self) -> None:
        self.launches = 0
        self._previous_batch: cl.Event | None = None

    def end_batch(self, event: cl.Event) -> None:
        if self._previous_batch is not None:
            on_roomy_stack(self._previous_batch.wait)
        self.launches, self._previous_batch = 0, event


class OpenCLKernel(BackendKernel):
    def __init__(self, queue: cl.CommandQueue, current: CurrentQueue, handle: cl.Kernel) -> None:
        self._queue, self._current, self.handle = queue, current, handle
        # A kernel object holds its arguments, so only one thread may use it at a time.
        self._lock, self._backlog = locks.lock(), _Backlog()

    def with_shared_memory(self, nbytes: int) -> BackendKernel:
        return _WithSharedMemory(self, cl.LocalMemory(max(nbytes, 1)))

    def launch(self, grid: Extents, block: Extents, args: Sequence[Any]) -> None:
        items = (grid[0] * block[0], grid[1] * block[1], grid[2] * block[2])
        try:
            with self._lock:
                event = self.handle(self._current.queue or self._queue, items, block, *args)
                self._backlog.launches += 1
                if self._backlog.launches >= _BATCH:
                    self._backlog.end_batch(event)
        except cl.Error as error:
            raise _not_launched(self._queue, self.handle, grid, block, error) from None


class _WithSharedMemory(BackendKernel):
    def __init__(self, kernel: OpenCLKernel, memory: cl.LocalMemory) -> None:
        self._kernel, self._memory, self.handle = kernel, memory, kernel.handle

    def launch(self, grid: Extents, block: Extents, args: Sequence[Any]) -> None:
        self._kernel.launch(grid, block, [*args, self._memory])


class OpenCLQueue(NativeQueue):
    def __init__(self, device: OpenCLDevice) -> None:
        linked, self._device = ctypes.CDLL(cl._cl.__file__), device
        names = "clSetKernelArg", "clEnqueueNDRangeKernel", "clFinish"
        self.functions = [address_of_function(linked[name]) for name in names]
        # It has kernel objects of its own, under its own lock, since another thread may be launching from Python.
        self._twins: dict[cl.Kernel, cl.Kernel] = {}
        self._lock, self._backlog, self._failed = locks.lock(), _Backlog(), (ctypes.c_int64 * 9)()

    def handle(self, kernel: OpenCLKernel | _WithSharedMemory) -> int:
        if (original := kernel.handle) not in self._twins:
            with self._device._reporting():
                self._twins.setdefault(original, cl.Kernel(original.program, original.function_name))
        return self._twins[original].int_ptr

    def bind(
        self, launches: NativeLaunches, pack: Callable[..., bytes], fixed: bytes, kernels: Sequence[Any], count: int
    ) -> Callable[..., object]:
        device, own_queue = self._device, self._device.queue

        def run(*slots: Any) -> None:
            frame = pack(*[0 if slot is None else getattr(slot, "int_ptr", slot) for slot in slots]) + fixed
            queue = device.current.queue or own_queue
            launch = functools.partial(launches, frame, ctypes.c_void_p(queue.int_ptr), self._failed)
            with self._lock:
                # A long loop waits for the queue now and then.
                if status := on_roomy_stack(launch) if device._works_while_waiting else launch():
                    raise self._failure(queue, status)
                self._backlog.launches += count
                if self._backlog.launches >= _BATCH:
                    with device._reporting():
                        self._backlog.end_batch(cl.enqueue_marker(queue))

        return run

    def _failure(self, queue: cl.CommandQueue, status: int) -> DeviceError:
        [kernel] = (twin for twin in self._twins.values() if twin.int_ptr == self._failed[0])
        grid, block = tuple(self._failed[2:5]), tuple(self._failed[5:8])
        return _not_launched(queue, kernel, grid, block, cast("Any", cl.status_code).to_string(status, "%d"))


def _not_launched(queue: cl.CommandQueue, kernel: cl.Kernel, grid: Extents, block: Extents, why: object) -> DeviceError:
    return DeviceError(
        f"{queue.device.name} could not launch {kernel.function_name} as {grid} blocks of {block} threads: {why}"
    )
