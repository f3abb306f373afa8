"""Python floats are passed at run time, and behave as they do in NumPy."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelgen as kg
from kernelgen import te
from tests.jit.helpers import Counter, mapped, may_be_serial, random

pytestmark = may_be_serial

FORMULAS = [
    lambda x, s: x * s,
    lambda x, s: s / x,
    lambda x, s: x * (1 - s) ** 2,
    lambda x, s: x / np.sqrt(abs(-s) + s % 3) if x.dtype == "float64" else x / s**0.5,
    lambda x, s: x * (np.float32(3) * s),
    lambda x, s: x * (s * np.float32(3)),
    lambda x, s: x * (s > 1e-60),
    lambda x, s: x < s,
]


def test_a_float_takes_the_type_that_it_meets(target):
    @kg.jit(target=target, schedule=(builds := Counter()))
    def apply(xs, s):
        return [te.compute(x.shape, lambda i, x=x: tuple(formula(x[i], s) for formula in FORMULAS)) for x in xs]

    xs = [random(7, dtype=dtype) for dtype in ("float16", "float32", "float64")]
    with np.errstate(all="ignore"):
        for s in (0.1, 1.5, 1e-50, 1e5, 1e39, math.nan):
            for x, results in zip(xs, apply(xs, s), strict=True):
                for formula, result in zip(FORMULAS, results, strict=True):
                    assert_array_equal(result, formula(x, float(s)), strict=True)
    assert builds.count == 1


def test_integers_and_numpy_scalars():
    @kg.jit(schedule=(builds := Counter()))
    def scale(x, s):
        return mapped(lambda a: a * s, x)

    x = random(5, dtype="float16")
    for s in (0.1, 0.7):
        assert_array_equal(scale(x, np.float32(s)), x * np.float32(s), strict=True)
        assert_array_equal(scale(np.arange(5), s), np.arange(5, dtype=np.float32) * s, strict=True)
    assert builds.count == 2


def test_a_device_without_float64_is_given_none():
    shrink = kg.jit(lambda x, s: mapped(lambda a: te.max(a, s) * (1 / s) + te.exp(s), x), "opencl -supports_float64=0")
    assert "double" not in shrink.source(random(4), 0.3)


@pytest.mark.parametrize("use", [math.sqrt, float, int, bool, lambda s: max(s, 1.0), lambda s: 1 if s > 0 else 2])
def test_python_cannot_use_a_float(use):
    with pytest.raises(kg.DefinitionError, match=r"test_floats.py:\d+: s\n  s is a float argument"):
        kg.jit(lambda x, s: mapped(lambda a: a * use(s), x))(random(3), 4.0)


def test_a_partial_fixes_a_float():
    def divide(x, s=1.0, t=1.0):
        return x / math.sqrt(s) * t

    fixed = kg.jit(functools.partial(divide, s=4.0))
    assert_array_equal(fixed(random(3)), random(3) / 2)
    assert_array_equal(fixed(random(3), t=4.0), random(3) * 2)


def test_arithmetic_on_the_host_fails_as_python_does():
    root = kg.jit(lambda x, s: mapped(lambda a: a * (1 / s) ** 0.5, x))
    assert_array_equal(root(random(3), 4.0), random(3) / 2)
    with pytest.raises(ZeroDivisionError):
        root(random(3), 0.0)
    with pytest.raises(kg.ArgumentError, match="not real"):
        root(random(3), -1.0)
