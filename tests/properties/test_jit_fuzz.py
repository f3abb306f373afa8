"""`kg.jit(f)` gives what `f` gives, on random NumPy programs. `make fuzz` runs many more."""

import collections

import numpy as np
import pytest

from kernelgen._language.tensor import context
from tests.properties.jit_run import REFUSED, RIGHT, WRONG, check, run_one
from tests.properties.numpy_programs import PAIRS, write


def verdicts(target, numbers, kind="reading"):
    results = [run_one(0, target, number, kind) for number in numbers]
    assert not [reason for verdict, reason in results if verdict == WRONG]
    return collections.Counter(verdict for verdict, _ in results)


def test_random_programs():
    tally = verdicts("sim", range(0, 40 * 37, 37))
    assert tally[RIGHT] > 4 * tally[REFUSED]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "count"), [("writing", 40), ("looping", 20)])
def test_random_programs_that_write(kind, count):
    tally = verdicts("sim", range(count), kind)
    assert tally[RIGHT] > 4 * tally[REFUSED]


@pytest.mark.slow
def test_every_pair_of_dtypes():
    assert verdicts("sim", range(len(PAIRS)))[RIGHT] > 0.8 * len(PAIRS)
    assert verdicts("c", range(1000, 1020))[RIGHT] >= 15


def test_the_classic_types_would_be_caught(monkeypatch):
    program = write(0, 0)
    program.lines, program.results = ["v = a.astype(np.uint8) * 0.5"], {"v": None}
    assert check(program, "sim") == (RIGHT, "")
    current = context.current
    monkeypatch.setattr(context, "current", lambda: current()._replace(is_classic=True))
    verdict, reason = check(program, "sim")
    assert verdict == WRONG and f"not {np.dtype(float)}" in reason
