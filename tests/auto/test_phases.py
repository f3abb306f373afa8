"""Strided transposed convolutions multiply no zeros, however they are spelled."""

import math

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._language.schedule.schedule import planning_of
from kernelgen.errors import ScheduleError
from kernelgen.ops import nn
from tests.auto.programs import define, scheduled
from tests.ops.checking import normal

TAPS, PADDING = 3, 1


def _length(x, stride):
    return (x.shape[1] - 1) * stride + TAPS - 2 * PADDING


def _window(x, w, stride, term):
    c, u, v = (te.reduce_axis((0, n), name) for n, name in zip((x.shape[0], TAPS, TAPS), "cuv", strict=True))
    return te.compute((w.shape[1], *[_length(x, stride)] * 2), lambda f, i, j: term(f, i, j, c, u, v))


def _source(x, stride, *places):
    tests = [test for p in places for test in (p % stride == 0, p >= 0, p // stride < x.shape[1])]
    return te.all(*tests), [p // stride for p in places]


def filtered(x, w, stride):
    def term(f, i, j, c, u, v):
        exists, at = _source(x, stride, i + PADDING - u, j + PADDING - v)
        return te.sum(x[c, *at] * w[c, f, u, v], axis=[c, u, v], where=exists)

    return _window(x, w, stride, term)


def chosen(x, w, stride):
    def term(f, i, j, c, u, v):
        exists, at = _source(x, stride, i + PADDING - u, j + PADDING - v)
        return te.sum(te.if_then_else(exists, x[c, *at], 0) * w[c, f, u, v], axis=[c, u, v])

    return _window(x, w, stride, term)


def with_zeros_inserted(x, w, stride):
    def element(c, i, j):
        return te.if_then_else(te.all(i % stride == 0, j % stride == 0), x[c, i // stride, j // stride], 0)

    spread = te.compute((x.shape[0], *[(x.shape[1] - 1) * stride + 1] * 2), element)
    padded = kg.ops.pad(spread, [(0, 0), *[(TAPS - 1 - PADDING,) * 2] * 2])

    def term(f, i, j, c, u, v):
        return te.sum(padded[c, i + u, j + v] * w[c, f, TAPS - 1 - u, TAPS - 1 - v], axis=[c, u, v])

    return _window(x, w, stride, term)


def by_the_operator(x, w, stride):
    return nn.relu(nn.conv2d_transpose(x[None], w, stride, PADDING)[0] + 1e3) - 1e3


def expected(x, w, stride):
    size = x.shape[1]
    out = np.zeros((w.shape[1], *[(size - 1) * stride + TAPS] * 2))
    for u, v in np.ndindex(TAPS, TAPS):
        out[:, u::stride, v::stride][:, :size, :size] += np.einsum("cij,cf->fij", x, w[:, :, u, v])
    return out[:, PADDING:-PADDING, PADDING:-PADDING]


SPELLINGS = [filtered, chosen, with_zeros_inserted]


def test_values_are_right_for_any_stride_and_size(target):
    x, w = normal(3, 17, 17), normal(3, 4, TAPS, TAPS)
    cases = [(filtered, 2), (chosen, 3), (with_zeros_inserted, 2), (by_the_operator, 2)]
    found = kg.jit(lambda x, w: [spelling(x, w, stride) for spelling, stride in cases], target)(x, w)
    for result, (_, stride) in zip(found, cases, strict=True):
        np.testing.assert_allclose(result, expected(x, w, stride), atol=1e-3)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_infinite_weight_still_meets_the_zeros_that_are_written(spelling):
    x, w = normal(2, 3, 3), normal(2, 2, TAPS, TAPS)
    w[0, 1, 0, 1] = np.inf
    [out], args = define(lambda x, w: spelling(x, w, 2), (2, "n", "n"), w.shape)
    plain, split = te.create_schedule(out), te.create_schedule(out)
    split[out].split_phases()
    results = [np.zeros((2, 5, 5), "float32") for _ in range(2)]
    for s, result in zip((plain, split), results, strict=True):
        kg.build(s, args, "c")(x, w, result)
    np.testing.assert_allclose(*results, atol=1e-5)
    assert np.isnan(results[1]).any() == (spelling is not filtered)


@pytest.mark.parametrize("spelling", [*SPELLINGS, by_the_operator])
def test_the_longest_sum_has_a_step_for_each_tap_of_one_phase(spelling):
    s, _ = scheduled("c", lambda x, w: spelling(x, w, 2), (32, 32, 32), (32, 32, TAPS, TAPS))
    tile = [plan.definition for plan in planning_of(s).plans if plan.attachment and plan.name.endswith(".tile")]
    assert [math.prod(n.value for n in each.reduction.extents) for each in tile] == [32 * 2 * 2]


def test_a_sum_whose_other_terms_matter_is_refused():
    x, r = te.placeholder((20,), name="x"), te.reduce_axis((0, 3))
    y = te.compute((16,), lambda i: te.sum(te.if_then_else((i + r) % 2 == 0, x[i + r], -x[i]), r), name="y")
    with pytest.raises(ScheduleError, match="must not depend on y"):
        te.create_schedule(y)[y].split_phases()
