"""Says which points are cliffs."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benchmarks.cliffs.family import CENTRE
from benchmarks.cliffs.measure import Figures

FACTOR, MAX_FIRST_CALL_SECONDS = 3, 5
# A neighbour's figure counts as at least this, since nobody minds three times a trifle.
_FLOORS = {"time": 0, "traffic": 0, "memory": 1, "kernels": 2, "source": 25_000, "first call": 1}


class Cliff(NamedTuple):
    ratio: float
    point: str
    figure: str


def cliffs(family: Mapping[str, Figures]) -> Iterator[Cliff]:
    """Each point's neighbour is the centre, and the centre's is the median of the others."""
    for figure, floor in _FLOORS.items():
        values = {point: figures[figure] for point, figures in family.items() if figure in figures}
        centre = next((point for point in values if point.endswith(f"/{CENTRE}")), None)
        for point, value in values.items():
            others = [values[each] for each in values if each != point and centre in (each, point)]
            if others and (ratio := value / max(statistics.median(others), floor)) > FACTOR:
                yield Cliff(ratio, point, figure)
            elif figure == "first call" and value > MAX_FIRST_CALL_SECONDS:
                yield Cliff(value / MAX_FIRST_CALL_SECONDS, point, f"first call, of {MAX_FIRST_CALL_SECONDS} s")
