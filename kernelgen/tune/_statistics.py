"""How long to measure, and what the samples prove. A round has one sample of each candidate, taken in turn."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

Samples = Sequence[Sequence[float]]

# A winner must be faster than the default by this factor, with this chance of being so by luck.
LEAST_GAIN, _RISK = 1.02, 0.01


class Rounds(NamedTuple):
    fewest: int
    most: int
    seconds: float
    # The last candidate is given up once it is clearly short of this speed-up over the first.
    bar: float = 0

    def are_enough(self, samples: Samples, elapsed: float) -> bool:
        count = len(samples)
        if count and max(speedups(samples, -1)) * (1 + 1 / count**2) < self.bar:
            return True
        # A lead that is only luck would draw the search after it, so a leader is timed for longer.
        stretch = 3 if count and self.bar and speedup(samples, -1) > self.bar * LEAST_GAIN else 1
        return count >= stretch * self.most or (count >= stretch * self.fewest and elapsed >= stretch * self.seconds)


def speedups(samples: Samples, position: int) -> list[float]:
    """Over the first candidate, in each round. A slow spell of the machine falls on both."""
    return [row[0] / row[position] for row in samples]


def speedup(samples: Samples, position: int) -> float:
    return math.exp(statistics.median(map(math.log, speedups(samples, position))))


def seconds(samples: Samples, position: int) -> float:
    return statistics.median(row[position] for row in samples)


def is_faster(samples: Samples, position: int) -> bool:
    """Wilcoxon's signed-rank test, one-sided and exact."""
    gains = sorted((math.log(each / LEAST_GAIN) for each in speedups(samples, position)), key=abs)
    against = sum(rank for rank, gain in enumerate(gains, 1) if gain <= 0)
    # How many sets of ranks have each sum.
    ways = [1] + [0] * against
    for rank in range(1, len(gains) + 1):
        for total in range(against, rank - 1, -1):
            ways[total] += ways[total - rank]
    return bool(sum(ways) <= _RISK * 2 ** len(gains))
