"""One variant of a program on one device: its compiled kernels and its scratch memory."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelgen._core.cache import MemoryCache
from kernelgen._core.dtype import Number
from kernelgen._core.ir.artifact import Variant
from kernelgen._core.ir.expr import Var
from kernelgen._core.ir.make import ZERO
from kernelgen._core.ir.program import Kernel
from kernelgen._core.locks import lock
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.plan import Plan
from kernelgen._runtime.devices.backend import BackendDevice, BackendKernel, CapturedQueue, Code, Extents, Memory
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.faults import FaultMemory
from kernelgen._runtime.devices.limits import check_device_limits, check_own_limits
from kernelgen._runtime.devices.ndarray import allocate

# In a list, because a back end's code may be None.
_loaded_code: MemoryCache[list[Code]] = MemoryCache(capacity=128)

# Calls on other libraries' queues may run side by side, so each queue has scratch memory of its own.
_MAX_QUEUES = 8

# The size and the memory of each scratch slot.
Scratch = dict[int, tuple[int, Memory]]
# Gives a variant's code from an exported library, or None if that holds none for the device.
Precompiled = Callable[[BackendDevice], Code | None]


class Executor:
    def __init__(self, variant: Variant, target: Target, device: Device, precompiled: Precompiled | None) -> None:
        self.device = device
        self._variant, self._target, self._precompiled = variant, target, precompiled
        self._kernels: dict[Kernel, BackendKernel] = {}
        self._loading = lock()
        self.checks_indices = bool(variant.program.faults)
        self._of_thread = threading.local()
        # A call holds one of these while it queues its launches. The queue is ordered, so the
        # next call may have it as soon as they are all queued.
        self._idle_scratch: list[Scratch] = []
        self._idle_by_queue: MemoryCache[list[Scratch]] = MemoryCache(_MAX_QUEUES)

    def plan(self, values: Mapping[Var, Number]) -> Plan:
        def load(kernel: Kernel, block: Extents, shared_bytes: int) -> BackendKernel:
            check_device_limits(kernel, math.prod(block), shared_bytes, values, self._target, self.device)
            loaded = self.kernels()[kernel]
            check_own_limits(kernel, loaded.limits, math.prod(block), shared_bytes, self.device)
            return loaded if kernel.dynamic_shared_bytes is ZERO else loaded.with_shared_memory(shared_bytes)

        return Plan(self._variant.program, values, self.device, load)

    def run(self, plan: Plan, slots: list[Any]) -> None:
        """Queues a plan's actions. `slots` holds the call's memory and scalars, and is extended."""
        driver = self.device._driver()  # this raises in a forked child
        faults = self._own_flags(driver) if self.checks_indices else None
        slots.append(faults and faults.memory)
        scratch = None
        try:
            if plan.scratch_bytes:
                idle = self._idle_scratch if (queue := driver.current.queue) is None else self._idle_on(queue)
                try:
                    scratch = idle.pop()
                except IndexError:
                    scratch = {}
                slots += self._reserve(driver, scratch, plan.scratch_bytes)
            for action in plan.actions:
                action(slots)
        finally:
            if scratch is not None:
                idle.append(scratch)
            if faults:
                self.device._faults.add([faults])

    def slots(
        self, plan: Plan, args: Sequence[Any], faults: FaultMemory | None, workspaces: Sequence[Memory]
    ) -> list[Any]:
        """For a caller that has flags, and memory for the workspaces, and runs a plan's actions itself."""
        packs = [allocate(self.device, nbytes) for nbytes in plan.scratch_bytes[len(workspaces) :]]
        return [*args, faults and faults.memory, *workspaces, *packs]

    def new_flags(self) -> FaultMemory:
        assert self._variant.program.faults
        return FaultMemory(self.device._driver(), self._variant.program.faults.messages)

    def _own_flags(self, driver: BackendDevice) -> FaultMemory:
        if isinstance(queue := driver.current.queue, CapturedQueue):
            raise queue.refusal(
                "it reads at indices that are data, and a replay could not report one that is out of range",
                'Use take with mode="clip" or "wrap", which needs no check.',
            )
        if not hasattr(self._of_thread, "flags"):
            self._of_thread.flags = self.new_flags()
        flags: FaultMemory = self._of_thread.flags
        return flags

    def kernels(self) -> Mapping[Kernel, BackendKernel]:
        """Compiles them, the first time."""
        driver = self.device._driver()
        with self._loading:
            if not self._kernels:
                code = (self._precompiled and self._precompiled(driver)) or self._compile(driver)
                self._kernels = {each: driver.kernel(code, each) for each in self._variant.program.kernels}
            return self._kernels

    def _compile(self, driver: BackendDevice) -> Code:
        source = driver.complete(self._variant)
        key = (self.device, self._target, source)
        [code] = _loaded_code.get(key) or _loaded_code.put(key, [driver.load(source, self._target)])
        return code

    def _idle_on(self, queue: Any) -> list[Scratch]:
        idle = self._idle_by_queue.get(queue)
        return self._idle_by_queue.put(queue, []) if idle is None else idle

    def _reserve(self, driver: BackendDevice, scratch: Scratch, sizes: list[int]) -> list[Memory]:
        for position, nbytes in enumerate(sizes):
            if position not in scratch or scratch[position][0] < nbytes:
                scratch.pop(position, None)  # the device may not have room for both
                scratch[position] = nbytes, allocate(self.device, nbytes)
            driver.discard(scratch[position][1])
        return [scratch[position][1] for position in range(len(sizes))]
