"""The untimed part of the hunt for cliffs: workspaces, numbers of kernels and sizes of source."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.cliffs.families import FAMILIES
from benchmarks.cliffs.family import CENTRE
from benchmarks.cliffs.judge import cliffs
from benchmarks.cliffs.measure import measure
from benchmarks.workload import BenchmarkError
from tests.auto.test_structure import AVX512

# The points of each family that are built, beside its centre.
BUILT = {AVX512: ("huge", "huge-dynamic"), "cuda -arch=sm_80": ("huge",)}
# These have tests of their own that bound their workspaces or kernels.
SLOW_TO_BUILD = ("attention", "attention-gradient", "convolution", "fft", "lattice")
# docs/benchmarks.md gives their causes.
KNOWN = {(f"{name}/huge-dynamic", "source") for name in ("transpose", "permute", "sort")}
KNOWN |= {(f"{name}/{point}", "memory") for name in ("top-k", "nearest") for point in BUILT[AVX512]}


@pytest.mark.slow
@pytest.mark.parametrize("dialect", BUILT, ids=["c", "cuda"])
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in SLOW_TO_BUILD])
def test_large_and_dynamic_sizes_bring_no_new_cliff(name, dialect):
    points = [point for point in FAMILIES[name].points() if point.name in (CENTRE, *BUILT[dialect])]
    figures = {point.key: measure(point, dialect, is_run=False) for point in points}
    assert {(cliff.point, cliff.figure) for cliff in cliffs(figures)} <= KNOWN, figures


def test_a_point_is_judged_by_the_centre_and_the_centre_by_the_others():
    def flagged(**times):
        return [cliff.point for cliff in cliffs({f"f/{name}": {"time": time} for name, time in times.items()})]

    assert flagged(centre=1, a=2.9, b=3.1, c=0.1) == ["f/b"]
    assert flagged(centre=10, a=1, b=2, c=12) == ["f/centre"]
    assert flagged(centre=10) == []


def test_a_slow_first_call_is_a_cliff_even_among_its_like():
    assert len(list(cliffs({"f/centre": {"first call": 6}, "f/a": {"first call": 7}}))) == 2


def test_a_wrong_result_fails_its_point():
    family = replace(FAMILIES["transpose"], sizes={"m": 8, "n": 8}, reference=np.asarray)
    with pytest.raises(BenchmarkError, match="not NumPy's"):
        measure(next(family.points()), "sim", is_run=True)


def test_the_simulator_counts_traffic_for_each_element_moved():
    centre = next(FAMILIES["map"].points(shrink=16))
    assert measure(centre, "sim", is_run=True)["traffic"] == centre.arrays(False)[0].itemsize
