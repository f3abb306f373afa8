"""Times a function on its device."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import NDArray, allocate
from kernelgen.errors import ArgumentError


@dataclass(frozen=True)
class Timing:
    """Seconds per call. `results` has one average for each repeat."""

    results: tuple[float, ...]

    @property
    def mean(self) -> float:
        """The mean of `results`."""
        return float(np.mean(self.results))

    @property
    def median(self) -> float:
        """The median of `results`."""
        return float(np.median(self.results))

    @property
    def min(self) -> float:
        """The least of `results`."""
        return min(self.results)

    @property
    def max(self) -> float:
        """The greatest of `results`."""
        return max(self.results)

    @property
    def std(self) -> float:
        """The standard deviation of `results`."""
        return float(np.std(self.results))

    def __str__(self) -> str:
        return ", ".join(
            f"{name} {getattr(self, name) * 1e3:.4g} ms" for name in ("mean", "median", "min", "max", "std")
        )


def seconds_on(device: Device, run: Callable[[], object]) -> float:
    """The time of the work that `run` queues, by the device's own clock if it has one."""
    driver = device._driver()
    was_timed, driver.current.is_timed = driver.current.is_timed, True
    try:
        seconds = driver.seconds(run)
    finally:
        driver.current.is_timed = was_timed
    device.sync()  # this raises what a kernel has flagged
    return seconds


def cache_bytes(device: Device) -> int:
    return device._driver().info.cache_bytes


def seconds_per_call(device: Device, call: Callable[[], object], count: int) -> float:
    """On a GPU each call follows a copy that empties the cache, during which the host can queue the call's kernels."""

    def call_all() -> None:
        for _ in range(count):
            call()

    if not (nbytes := 2 * cache_bytes(device)):
        return seconds_on(device, call_all) / count
    ends, total = (allocate(device, nbytes), allocate(device, nbytes)), 0.0
    for _ in range(count):
        device._driver().copy(*ends, nbytes)
        total += seconds_on(device, call)
    return total / count


def evaluator(
    function: Callable[..., None], device: Device, number: int, repeat: int, min_repeat_ms: float
) -> Callable[..., Timing]:
    for name, count in (("number", number), ("repeat", repeat)):
        if not isinstance(count, numbers.Integral) or count < 1:
            raise ArgumentError(f"{name} must be a whole number of at least 1, not {count!r}.")
    if not isinstance(min_repeat_ms, numbers.Real) or not 0 <= min_repeat_ms < math.inf:
        raise ArgumentError(f"min_repeat_ms must be a finite number of at least 0, not {min_repeat_ms!r}.")

    def measure(*args: Any) -> Timing:
        # Waiting for another device would time only the queueing.
        if elsewhere := [arg.device for arg in args if isinstance(arg, NDArray) and arg.device is not device]:
            raise ArgumentError(f"The evaluator times {device}, but an argument is on {elsewhere[0]}.")
        call = functools.partial(function, *args)
        seconds_on(device, call)  # compiles
        calls, least = number, min_repeat_ms / 1e3
        results: list[float] = []
        while len(results) < repeat:
            start = perf_counter()
            seconds = seconds_per_call(device, call, calls)
            # A GPU's run also holds the copies between its calls.
            elapsed = perf_counter() - start if cache_bytes(device) else seconds * calls
            if elapsed >= least:
                results.append(seconds)
            else:
                calls = math.ceil(calls * min(1.2 * least / max(elapsed, 1e-9), 100))
        return Timing(tuple(results))

    return measure
