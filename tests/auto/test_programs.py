"""Automatic schedules compute their definitions."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen.ops import nn
from kernelgen.testing import verify
from tests.auto import random_programs
from tests.auto.programs import PROGRAMS, scheduled
from tests.conformance.harness import SPEED_ADVICE


@pytest.mark.large
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_program(name, target):
    verify(*scheduled(target, *PROGRAMS[name]), target)


@pytest.mark.filterwarnings(f"ignore:{SPEED_ADVICE}")
@pytest.mark.parametrize(("rules", "runner", "seeds"), [("c", "c", range(320, 326)), ("c", "sim", range(12, 18))])
def test_random_programs_on_random_processors(rules, runner, seeds):
    for seed in seeds:
        random_programs.check(seed, rules, runner)


@pytest.mark.large
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_long_sums_stay_accurate(axis, target):
    shape = {None: (2**25,), 0: (2**22, 8), 1: (2, 2**24)}[axis]
    tenths = np.full(shape, 0.1, np.float32)
    total = kg.jit(lambda x: x.sum(axis=axis), target)(tenths)
    np.testing.assert_allclose(total, tenths.sum(axis=axis, dtype=np.float64), rtol=1e-5)


@pytest.mark.large
def test_a_long_product_stays_accurate(target):
    tenths, ones = np.full((16, 2**18), 0.1, np.float32), np.ones((2**18, 32), np.float32)
    product = kg.jit(lambda x, y: x @ y, target)(tenths, ones)
    np.testing.assert_allclose(product, np.float64(tenths[0, 0]) * 2**18, rtol=2e-5)


def test_norms_of_data_far_from_zero(target):
    x = (np.random.default_rng(0).standard_normal((3, 500)) + 1e4).astype(np.float32)
    ones = np.ones(500, np.float32)
    normed = kg.jit(nn.layer_norm, target)(x, ones, 0 * ones)
    exact = x.astype(np.float64)
    expected = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    np.testing.assert_allclose(normed, expected, atol=5e-3)


def test_softmax_of_masked_rows(target):
    x = np.random.default_rng(0).standard_normal((4, 300), np.float32)
    x[0, :299], x[1, 1:], x[2, ::2] = -np.inf, -np.inf, -np.inf
    powers = np.exp(x - x.max(1, keepdims=True))
    np.testing.assert_allclose(kg.jit(nn.softmax, target)(x), powers / powers.sum(1, keepdims=True), rtol=1e-5)
