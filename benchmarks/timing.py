"""Takes samples from several contestants in turn, so that a change in the machine's load falls on all of them."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# Each call gives one measurement, in seconds.
Sampler = Callable[[], float]

# OpenBLAS, PyTorch and PoCL keep their threads spinning after a call, which would slow whoever is next.
PAUSE_SECONDS = 0.2
BATCH_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    median: float
    # The distance between the quartiles, as a share of the median.
    spread: float
    samples: tuple[float, ...]

    @staticmethod
    def of(samples: Sequence[float]) -> Timing:
        low, median, high = statistics.quantiles(samples, method="inclusive") if samples[1:] else [samples[0]] * 3
        return Timing(median, (high - low) / median, tuple(samples))


def seconds_for(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def batched(call: Callable[[], object], wait: Callable[[], object]) -> Sampler:
    """Samples the time of a call. `wait` returns once every call so far has finished."""

    def seconds_per_call(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    def sample() -> float:
        seconds_per_call(1)  # Wakes the threads and refills the caches after the pause.
        return seconds_per_call(math.ceil(BATCH_SECONDS / seconds_per_call(1)))

    return sample


def one_by_one(call: Callable[[], object], wait: Callable[[], object], restore: Callable[[], object]) -> Sampler:
    """The same for a call that changes its inputs. Restoring them before each call is not timed."""

    def seconds_for_one() -> float:
        restore()
        wait()
        return seconds_for(lambda: (call(), wait()))

    def sample() -> float:
        if (first := seconds_for_one()) > PAUSE_SECONDS:  # Waking the threads is nothing beside this.
            return first
        return statistics.fmean(seconds_for_one() for _ in range(math.ceil(BATCH_SECONDS / seconds_for_one())))

    return sample


def _turns(count: int, round_number: int) -> list[int]:
    """A row of a balanced Latin square: over the rounds, each takes every place and follows every other equally."""
    offsets = [(k + 1) // 2 if k % 2 else -k // 2 for k in range(count)]
    turns = [(round_number + offset) % count for offset in offsets]
    return turns[::-1] if count % 2 and round_number // count % 2 else turns


def interleave(samplers: Mapping[str, Sampler], rounds: int, pauses: bool = True) -> dict[str, Timing]:
    """One more round comes first, to warm up. Work on a GPU needs no pauses, which would only let its clock drop."""
    names = list(samplers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(1 + rounds):
        for name in (names[turn] for turn in _turns(len(names), round_number)):
            time.sleep(PAUSE_SECONDS if pauses else 0)
            samples[name].append(samplers[name]())
    return {name: Timing.of(taken[1:]) for name, taken in samples.items()}
