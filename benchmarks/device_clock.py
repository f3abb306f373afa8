"""Times a GPU's work by its own events, on data that its cache does not hold."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

import kernelgen as kg
from benchmarks import timing
from benchmarks.schedules import is_cpu
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.timing import cache_bytes, seconds_on

Call = Callable[[], object]

BATCH_SECONDS = 0.01
# A driver queues about a thousand launches, and then makes the host wait.
MOST_CALLS, MOST_DELAYS = 100, 300
MOST_SETS = 256
# Even the fastest memory takes longer to copy this than the host takes to queue the copy.
DELAY_BYTES = 2**27
_SHORTEST = 1e-9


def in_rotation(calls: Sequence[Call]) -> Call:
    """Makes the next of them each time."""
    turns = itertools.cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(turns)()


class DeviceClock:
    """For work on the device's own queue, which on CUDA is PyTorch's default stream too."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def sets_for(self, nbytes: int) -> int:
        """So many sets of arrays, used in rotation, fill the cache twice between two uses of one."""
        return min(1 + math.ceil(2 * cache_bytes(self._device) / nbytes), MOST_SETS)

    @functools.cached_property
    def _delay(self) -> tuple[Call, float]:
        """Something that keeps the device busy, and for how long."""
        source, to = (kg.nd.array(np.zeros(DELAY_BYTES, np.uint8), self._device) for _ in range(2))
        copy = functools.partial(to.copyfrom, source)
        return copy, max(min(seconds_on(self._device, copy) for _ in range(3)), _SHORTEST)

    def seconds_per_call(self, call: Call, count: int) -> float:
        """The device is held up until the host has queued every call, or a short kernel would time the host."""

        def run() -> None:
            for _ in range(count):
                call()

        delay, seconds = self._delay
        on_host = timing.seconds_for(run)
        self._device.sync()
        for _ in range(min(math.ceil(2 * on_host / seconds), MOST_DELAYS)):
            delay()
        return max(seconds_on(self._device, run), _SHORTEST) / count

    def batched(self, call: Call, batch_seconds: float | None = None) -> timing.Sampler:
        count = math.ceil((batch_seconds or BATCH_SECONDS) / self.seconds_per_call(call, 1))
        return functools.partial(self.seconds_per_call, call, min(count, MOST_CALLS))


@functools.cache
def clock_for(target: str) -> DeviceClock | None:
    """None for a processor, and for a back end that has no events."""
    device = kg.device(target)
    return DeviceClock(device) if device.kind in ("cuda", "opencl") and not is_cpu(target) else None
