"""Whole builds: several outputs, several kernels, the workspaces between them, and what a call may pass."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from tests.conformance.harness import Built, assert_same, build, check, held, like, sample, spread, spread_stage
from tests.conformance.sizes import awkward_sizes, every_size


@awkward_sizes
@pytest.mark.parametrize("place", ["root", "inline", "attached", "cached"])
def test_a_stage_with_two_outputs(target, size, place):
    A = te.placeholder((size.m,), name="A")
    Twice, Sign = te.compute(A.shape, lambda i: (A[i] * 2, A[i] > 0), name="B")
    C = te.compute(A.shape, lambda i: te.if_then_else(Sign[size.m - 1 - i], Twice[i], 0.5), name="C")
    s = te.create_schedule(C.op)
    block, _ = spread_stage(s[C])
    if place == "inline":
        s[Twice].compute_inline()
    elif place == "attached":
        s[Twice].compute_at(s[C], block)
    elif place == "cached":
        caches = s.cache_write([Twice, Sign], "local")
        s[caches[0]].compute_at(s[Twice], spread_stage(s[Twice])[1])
    size.check(target, s, [A, C], lambda a: np.where(a[::-1] > 0, a * 2, 0.5))


@every_size
def test_a_workspace_is_kept_until_its_last_reader(target, size):
    """Every stage reads in reverse, so one that shared memory with its input would overwrite it."""
    last = size.m - 1
    A = te.placeholder((size.m,), name="A")
    B = te.compute(A.shape, lambda i: A[last - i] + 1, name="B")
    C = te.compute(A.shape, lambda i: (B[last - i] * 2).astype("int8"), name="C")
    D = te.compute(A.shape, lambda i: C[last - i].astype(held(target, ["int64", "float64"])[-1]) + 3, name="D")
    E = te.compute(A.shape, lambda i: (D[last - i] * 5).astype("int16"), name="E")
    F = te.compute(A.shape, lambda i: E[last - i] + B[i], name="F")
    size.check(target, spread(B, C, D, E, F), [A, F], lambda a: (((a + 1) * 2 + 3) * 5 + a + 1)[::-1])


def test_calls_in_a_row_do_not_disturb_each_others_workspaces(target, device):
    n = te.var("n")
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: A[i] + 1, name="B")
    C = te.compute((n,), lambda i: B[n - 1 - i], name="C")
    s = spread(C)
    spread_stage(s[B])
    module = build(s, [A, C], target)
    inputs = [sample(length, seed=length) for length in (5, 300, 40, 300, 1000, 1)]
    calls = [(kg.nd.array(a, device), kg.nd.array(np.full_like(a, np.nan), device)) for a in inputs]
    for call in calls:
        module(*call)
    for a, (_, c) in zip(inputs, calls, strict=True):
        assert_same(c.numpy(), a[::-1] + 1)


def test_softmax_in_three_kernels_on_rows_that_hold_minus_infinity(target):
    a = sample((5, 37))
    a[1, :20] = a[3, 5] = -np.inf
    A, k = like(a), te.reduce_axis((0, 37), name="k")
    Peak = te.compute((5,), lambda i: te.max(A[i, k], axis=k), name="peak")
    Exp = te.compute(a.shape, lambda i, j: te.exp(A[i, j] - Peak[i]), name="exp")
    Total = te.compute((5,), lambda i: te.sum(Exp[i, k], axis=k), name="total")
    B = te.compute(a.shape, lambda i, j: Exp[i, j] / Total[i], name="B")
    s = spread(B)
    s[Exp].compute_inline()
    for stage in (Peak, Total):
        spread_stage(s[stage])
    weights = np.exp(a.astype("float64") - a.max(1, keepdims=True))
    check(target, s, {A: a, B: np.float32(weights / weights.sum(1, keepdims=True))}, ulps=32)


def test_sizes_that_are_expressions(target):
    n = te.var("n")
    A, Unused = te.placeholder((2 * n + 1,), name="A"), te.placeholder((n, 2), name="unused")
    B = te.compute((n,), lambda i: A[2 * i] + A[2 * i + 2] + n, name="B")
    built = Built(spread(B), [B, Unused, A], target)
    for count in (0, 1, 12):
        a = sample(2 * count + 1)
        built.check(a[:-1:2] + a[2::2] + count, sample((count, 2)), a)


def test_host_arrays_of_any_memory_order_or_byte_order(target):
    a = sample((6, 4))
    A = like(a)
    B = te.compute(a.shape, lambda i, j: A[i, j] + 1, name="B")
    built = Built(spread(B), [A, B], target)
    for same in (np.asfortranarray(a), a.astype(">f4"), a[::-1].copy()[::-1], a.repeat(2, 1)[:, ::2]):
        built.check(same, a + 1)


def test_an_in_place_call_that_would_be_wrong_is_refused(target, device):
    a = sample(100)
    A = like(a)
    B = te.compute(a.shape, lambda i: A[99 - i], name="B")
    array = kg.nd.array(a, device)
    with pytest.raises(kg.ArgumentError, match="overlaps"):
        build(spread(B), [A, B], target)(array, array)
    assert_same(array.numpy(), a)


def test_a_lowered_program_can_be_built(target, device):
    a = sample(10)
    A = like(a)
    B = te.compute(a.shape, lambda i: A[i] + 1, name="B")
    b = kg.nd.array(a, device)
    kg.build(kg.lower(spread(B), [A, B], name="increment"), target=target)["increment"](kg.nd.array(a, device), b)
    assert_same(b.numpy(), a + 1)


def test_a_long_inlined_chain_of_conditions_is_visited_once(target):
    a = sample(12)
    A = X = like(a)
    expected = a
    for step in range(40):
        X = te.compute(
            (12,),
            lambda i, X=X, step=step: te.if_then_else(i > step % 12, X[i], 1) - te.if_then_else(X[i] > 0, X[i], 2),
        )
        expected = np.where(np.arange(12) > step % 12, expected, 1) - np.where(expected > 0, expected, 2)
    s = te.create_schedule(X.op)
    te.schedule.AutoInlineInjective(s)
    check(target, s, {A: a, X: expected})


def test_a_choice_among_many_reads_stays_flat(target):
    a = sample((150, 2))
    A = like(a)

    def choose(i):
        chosen = 0.0
        for row in range(150):
            chosen = te.if_then_else(i // 2 == row, A[row, i % 2] * A[row, i % 2], chosen)
        return chosen

    B = te.compute((300,), choose)
    check(target, te.create_schedule(B.op), {A: a, B: (a * a).ravel()})
