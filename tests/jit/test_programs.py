"""The harness's scientific programs, at small sizes, give what NumPy gives."""

import numpy as np
import pytest

import kernelgen as kg
from benchmarks.compare import check
from benchmarks.programs.stencils import heat_3d
from benchmarks.rows import SMALL_PROGRAMS
from benchmarks.rows.programs import outcome
from tests.jit.helpers import may_be_serial

pytestmark = may_be_serial
ROWS = {row.name.removeprefix("small-program-"): row for row in SMALL_PROGRAMS}
HANDFUL = ["heat-2d", "substitution", "knapsack", "mandelbrot"]


def assert_like_numpy(name, target):
    row = ROWS[name]
    arguments = row.arguments()
    expected = row.reference(arguments)
    check(name, outcome(kg.jit(row.spellings["kernelgen"], target)(*arguments), arguments), expected)


@pytest.mark.parametrize("name", HANDFUL)
def test_a_handful(name, target):
    assert_like_numpy(name, target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["c", "opencl", pytest.param("cuda", marks=pytest.mark.needs("cuda"))])
@pytest.mark.parametrize("name", [name for name in ROWS if name not in HANDFUL])
def test_the_others(name, target):
    assert_like_numpy(name, target)


def test_the_source_does_not_depend_on_the_number_of_steps():
    grids = np.zeros((8, 8, 8)), np.zeros((8, 8, 8))
    assert kg.jit(heat_3d).source(*grids, 0.1, 2) == kg.jit(heat_3d).source(*grids, 0.1, 5000)
