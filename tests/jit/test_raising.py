"""Loops whose passes are independent, or only accumulate, become stages. Others stay. Both give what Python does."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen._language.schedule.schedule import planning_of
from kernelgen._language.tensor.control import Loop

N, M = 35, 37


def product(a, b, k):
    c = np.zeros((N, N))
    for i in range(N):
        for m in range(M):
            for j in range(N):
                c[i, j] += a[i, m] * b[j, m]
    return c


def stencil_by_columns(a, b, k):
    for j in range(1, M - 1):
        for i in range(N - 1, 0, -1):
            left = a[i][j - 1]
            b[i][j] = left + a[i - 1][j + 1]


def statistics(a, b, k):
    total, count, top, bottom, last = 0.0, 0, -1.0, 2.0, 0.0
    for i in range(N):
        for j in range(M):
            last = a[i, j] - b[i, j]
            total -= last
            top, bottom = max(top, np.sqrt(last)), min(bottom, last)
            if last > 0:
                count += 1
    return total, count, top, bottom, last


def limited_step(a, b, k):
    fastest = 0
    for i in range(N):
        for j in range(M):
            fastest = max(fastest, a[i, j])
    return 0.5 / fastest


def clipped(a, b, k):
    for i in range(N):
        x = a[i, 0] - 0.5
        if x < 0:
            x = 0
        b[i, 0], k[i] = 2 * x, max(0, k[i] - 3)


def scatters(a, b, k):
    for i in range(N):
        a[k[i], 0] += b[i, 0]
    for i in range(N):
        b[k[i], 1] = a[i, 1]


def guarded(a, b, k):
    for i in range(N):
        if i > 0 and k[i] > 2:
            b[i, 0] = a[i - 1, 0]
        elif i + 1 < N:
            b[i, 1] *= a[i + 1, 1]


def sums_of_rows(a, b, k):
    for i in range(N):
        b[0] += a[i] * k[i]


def sweep_down(a, b, k):
    for j in range(M):
        carried = a[0, j]
        for i in range(1, N):
            carried = carried * 0.5 + a[i, j]
            b[i, j] = carried - b[i - 1, j]


def prefix(a, b, k):
    total = 0.0
    for i in range(N):
        total += a[i, 0]
        b[i, 0] = total


def shifted(a, b, k):
    for i in range(1, N):
        a[i] = a[i - 1] + 1


def chased(a, b, k):
    for i in range(N):
        a[k[i], 0] = a[i, 0] + 1


def scaled_sum(a, b, k):
    for i in range(N):
        b[0, 0] = b[0, 0] * 0.5 + a[i, 0]


def triangle(a, b, k):
    for i in range(N):
        for j in range(i):
            b[i, 0] += a[i, j]


LOOPS_LEFT = {
    **dict.fromkeys([product, stencil_by_columns, statistics, scatters, guarded, sums_of_rows], 0),
    **dict.fromkeys([limited_step, clipped], 0),
    **dict.fromkeys([sweep_down, prefix, shifted, chased, scaled_sum, triangle], 1),
}


def arguments():
    rng = np.random.default_rng(0)
    return rng.random((N, M)), rng.random((N, M)), rng.integers(0, 6, N)


@pytest.mark.parametrize("function", LOOPS_LEFT)
def test_loops_become_axes_where_that_keeps_the_result(function):
    jitted, ours, theirs = kg.jit(function, "c"), arguments(), arguments()
    with np.errstate(invalid="ignore"):
        expected = function(*theirs)
    result = jitted(*ours)
    for actual, wanted in zip([*ours, *[result] * (result is not None)], [*theirs, expected], strict=False):
        np.testing.assert_allclose(actual, wanted, rtol=1e-12)
    producers = [plan.producer for plan in planning_of(jitted.schedule(*ours)).plans]
    assert sum(isinstance(each, Loop) for each in producers) == LOOPS_LEFT[function]


def test_a_loop_of_no_passes_touches_nothing_and_one_too_long_is_an_error():
    @kg.jit
    def gather(a, out, count):
        for i in range(count):
            out[count - 1] += a[i]

    a, out = np.arange(30.0), np.zeros(40)
    for count in (0, 30):
        gather(a, out, count)
    assert out.tolist() == [0] * 29 + [a.sum()] + [0] * 10
    with pytest.raises((kg.KernelgenError, IndexError), match=r"range|bounds"):
        gather(a, out, 31)


def test_a_product_of_floats_keeps_its_order():
    def scaled(x, count):
        total = 1e-300
        for i in range(count):
            total *= x[i]
        return total

    np.testing.assert_allclose(kg.jit(scaled, "sim")(np.full(12, 1e40), 12), 1e180)


@pytest.mark.parametrize("where", ["c", "sim"])
def test_data_may_give_a_count_that_nothing_limits(where):
    def marks(x, ends):
        total = 0.0
        for _ in range(ends[0], ends[1]):
            total += x[0]
        for i in range(ends[1]):
            for j in ends:
                x[(i + j) % len(x)] = x.size
        return total

    x = np.arange(8.0) + 1
    assert kg.jit(marks, where)(x, np.array([1, 3])) == 2
    assert x.tolist() == [1, 8, 8, 8, 8, 8, 7, 8]


def test_the_first_pass_of_a_loop_keeps_its_sizes_to_itself():
    def spread(a, p):
        for i in range(1, len(a)):
            for j in range(i):
                a[p[j - 1] : p[j], 2 * i % len(a)] = a[1, p[j - 1] : p[j]].copy()

    ours, theirs = (np.arange(324.0).reshape(18, 18).T for _ in range(2))
    kg.jit(spread, "c")(ours, ends := np.arange(18) * 7 % 18)
    spread(theirs, ends)
    np.testing.assert_array_equal(ours, theirs)


def test_what_each_pass_stores_is_not_stored_for_all():
    def powers(a, out):
        for i in range(len(out)):
            out[i] = np.sin(np.exp(a * i) @ a).max()

    module = kg.jit(powers, "c").schedule(np.ones((300, 300)), np.ones(3000))
    assert any(isinstance(plan.producer, Loop) for plan in planning_of(module).plans)
