"""A host program on one device: its compiled kernels, its scratch memory, and the calls that it has bound."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen._core.cache import MemoryCache
from kernelgen._core.ir.artifact import Variant
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.make import ZERO
from kernelgen._core.ir.model import Offloaded
from kernelgen._core.ir.program import HostCall, Kernel
from kernelgen._core.locks import lock
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.in_c import CompiledProgram
from kernelgen._runtime.calls.in_python import Prepared, PythonProgram, Shapes
from kernelgen._runtime.calls.registry import registered_function
from kernelgen._runtime.devices.backend import BackendDevice, BackendKernel, CapturedQueue, Code, Memory
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.faults import FaultMemory
from kernelgen._runtime.devices.limits import check_device_limits, check_own_limits, outline
from kernelgen._runtime.devices.ndarray import Layout, NDArray, allocate

# In a list, because a back end's code may be None.
_loaded_code: MemoryCache[list[Code]] = MemoryCache(capacity=128)

# Calls on other libraries' queues may run side by side, so each queue has scratch memory of its own.
_MAX_QUEUES = 8
_MAX_LAUNCH_SHAPES = 4096

# Gives a variant's code from an exported library, or None if that holds none for the device.
Precompiled = Callable[[BackendDevice], Code | None]
# Gives the function that computes a region on some arrays, of which the last is the output.
Offloader = Callable[[Offloaded, Sequence[NDArray]], Callable[[], object]]


def compile_kernels(variant: Variant, target: Target, device: Device) -> Code:
    driver = device._driver()
    key = (device, target, source := driver.complete(variant))
    [code] = _loaded_code.get(key) or _loaded_code.put(key, [driver.load(source, target)])
    return code


class Scratch:
    """The memory that one call at a time uses for its workspaces. It only grows."""

    def __init__(self) -> None:
        self.memory: list[Memory] = []
        self._capacities: list[int] = []
        self._last_sizes: Sequence[int] = ()

    def fit(self, device: Device, sizes: Sequence[int]) -> list[Memory]:
        if sizes is not self._last_sizes:
            self._last_sizes, more = (), len(sizes) - len(self.memory)
            self.memory += [None] * more
            self._capacities += [-1] * more
            for position, nbytes in enumerate(sizes):
                if self._capacities[position] < nbytes:
                    self.memory[position], self._capacities[position] = None, -1  # there may not be room for both
                    self.memory[position], self._capacities[position] = allocate(device, nbytes), nbytes
            self._last_sizes = sizes
        return self.memory[: len(sizes)]


class Executor:
    def __init__(
        self,
        python: PythonProgram,
        variants: Sequence[Variant],
        target: Target,
        device: Device,
        precompiled: Mapping[Variant, Precompiled],
    ) -> None:
        self.device, self.python, self._host = device, python, python.host
        self._variants, self._target, self._precompiled = variants, target, precompiled
        self._loading = lock()
        self._code: dict[int, Code] = {}
        self._kernels: dict[int, BackendKernel] = {}
        self._outlines: dict[int, Kernel] = {}
        self._checked: MemoryCache[BackendKernel] = MemoryCache(_MAX_LAUNCH_SHAPES)
        self.compiled = CompiledProgram(python, device)
        self._of_thread = threading.local()
        # A call holds one of these while it queues its launches. The queue is ordered, so the
        # next call may have it as soon as they are all queued.
        self._idle_scratch: list[Scratch] = []
        self._idle_by_queue: MemoryCache[list[Scratch]] = MemoryCache(_MAX_QUEUES)

    def bind(
        self, shapes: Shapes, scalars: Sequence[Any], offload: Offloader | None, python: PythonProgram | None = None
    ) -> tuple[Prepared, list[int]] | None:
        """With the size of each piece of scratch memory. None if the call needs the wide variant."""
        scratch_bytes: list[int] = []
        services = scratch_bytes.append, self._load, functools.partial(self._find, offload), self._upload
        prepared = (python or self.python).bind(shapes, scalars, *services, self._fetch)
        return prepared and (prepared, scratch_bytes)

    def run(
        self, launches: Callable[..., object], scratch_bytes: Sequence[int], idle: list[Scratch] | None, *slots: Any
    ) -> None:
        """Gives the launches their scratch memory and flags. `idle` is a caller's own memory, if it has any."""
        driver = self.device._driver()  # this raises in a forked child
        faults = self._own_flags(driver) if self._host.faults else ()
        scratch, more = None, []
        try:
            if scratch_bytes:
                if (queue := driver.current.queue) is not None:
                    idle = self._idle_on(queue)
                elif idle is None:
                    idle = self._idle_scratch
                try:
                    scratch = idle.pop()
                except IndexError:
                    scratch = Scratch()
                more = scratch.fit(self.device, scratch_bytes)
                for memory in more:
                    driver.discard(memory)
            if faults:
                more += [flags.memory for flags in faults]
            launches(*slots, *more)
        finally:
            if scratch is not None and idle is not None:
                idle.append(scratch)
            if faults:
                self.device._faults.add(faults)

    def kernels(self) -> dict[Kernel, BackendKernel]:
        """Compiles them, the first time."""
        return {kernel: self._kernel(number) for number, (_, kernel) in enumerate(self._host.kernels)}

    def _kernel(self, number: int) -> BackendKernel:
        driver, (function, kernel) = self.device._driver(), self._host.kernels[number]
        with self._loading:
            if function not in self._code:
                variant = self._variants[function]
                if code := variant in self._precompiled and self._precompiled[variant](driver):
                    self.compiled.look_in(code)
                self._code[function] = code or compile_kernels(variant, self._target, self.device)
            if number not in self._kernels:
                self._kernels[number] = driver.kernel(self._code[function], kernel)
            return self._kernels[number]

    def _load(self, number: int, may_run: bool, threads: int, shared_bytes: int) -> BackendKernel | None:
        if not may_run:
            return None
        if loaded := self._checked.get(key := (number, threads, shared_bytes)):
            return loaded
        kernel = self._host.kernels[number][1]
        if is_dynamic := kernel.dynamic_shared_bytes is not ZERO:  # then each new size may be checked
            kernel = self._outlines.get(number) or self._outlines.setdefault(number, outline(kernel))
        check_device_limits(kernel, threads, shared_bytes, self._target, self.device)
        loaded = self._kernel(number)
        check_own_limits(kernel, loaded.limits, threads, shared_bytes, self.device)
        return self._checked.put(key, loaded.with_shared_memory(shared_bytes) if is_dynamic else loaded)

    def _find(self, offload: Offloader | None, number: int, may_run: bool, *extents: int) -> Callable[..., object]:
        (step, arrays), rest = self._host.python_steps[number], iter(extents)
        layouts = [
            Layout(self.device, buffer.dtype, tuple(itertools.islice(rest, len(buffer.shape))), is_writable)
            for buffer, is_writable in arrays
        ]
        if isinstance(step, Offloaded):
            assert offload is not None
            return _once_prepared(lambda memory: offload(step, list(map(NDArray, layouts, memory))))
        if may_run:
            registered_function(step)  # refuses the call before anything is launched
        return functools.partial(_call_registered, step, layouts)

    def _upload(self, memory: Memory, values: Sequence[np.generic]) -> None:
        self.device._driver().write(memory, np.array(values).view(np.uint8))

    def _fetch(self, memory: Memory, nbytes: int) -> int:
        driver, value = self.device._driver(), np.empty(nbytes, np.uint8)
        if isinstance(queue := driver.current.queue, CapturedQueue):
            raise queue.refusal("its data decide which kernels it launches", "Use a loop with a count, or np.where.")
        driver.read(memory, value)
        return int.from_bytes(value.tobytes(), sys.byteorder, signed=True)

    def _own_flags(self, driver: BackendDevice) -> Sequence[FaultMemory]:
        if isinstance(queue := driver.current.queue, CapturedQueue):
            raise queue.refusal(
                "it reads at indices that are data, and a replay could not report one that is out of range",
                'Use take with mode="clip" or "wrap", which needs no check.',
            )
        if not hasattr(self._of_thread, "flags"):
            self._of_thread.flags = [FaultMemory(driver, faults.messages) for faults in self._host.faults]
        flags: list[FaultMemory] = self._of_thread.flags
        return flags

    def _idle_on(self, queue: Any) -> list[Scratch]:
        idle = self._idle_by_queue.get(queue)
        return self._idle_by_queue.put(queue, []) if idle is None else idle


def _once_prepared(prepare: Callable[[Sequence[Memory]], Callable[[], object]]) -> Callable[..., object]:
    """Whoever binds a program that offloads keeps its memory the same, and binds again to change it."""
    prepared: list[Callable[[], object]] = []

    def run(*memory: Memory) -> None:
        if not prepared:
            prepared.append(prepare(memory))
        prepared[0]()

    return run


def _call_registered(call: HostCall, layouts: Sequence[Layout], *given: Any) -> None:
    values, arrays = iter(given), iter(layouts)

    def passed(arg: object) -> object:
        value = arg if isinstance(arg, str) else next(values)
        if isinstance(arg, Buffer):
            return NDArray(next(arrays), value)
        return value.item() if isinstance(value, np.generic) else value

    registered_function(call)(*map(passed, call.args))
