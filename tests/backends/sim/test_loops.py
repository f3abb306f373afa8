"""Serial loops run many iterations at once, and give what they would give one at a time."""

import tracemalloc

import numpy as np
import pytest

import kernelgen as kg
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Var
from kernelgen._core.ir.stmt import If, Let
from kernelgen.backends.sim import formula, machine
from tests.backends.sim.handmade import (
    allocate,
    arrays_for,
    block,
    buffer,
    i,
    j,
    load,
    loop,
    module,
    op,
    run,
    store,
    thread,
)

A, B = buffer("A", 64), buffer("B", 64)
previous = op("sub", i, 1)


@pytest.fixture(params=[5, 24, machine.MAX_POINTS])
def any_room(request, monkeypatch):
    monkeypatch.setattr(machine, "MAX_POINTS", request.param)


@pytest.fixture
def evaluations(monkeypatch):
    """The number of points in each evaluation of a statement."""
    counts, evaluate = [], formula.Formula.evaluate

    def counted(self, points, begin):
        counts.append(points.count)
        return evaluate(self, points, begin)

    monkeypatch.setattr(formula.Formula, "evaluate", counted)
    return counts


def test_a_scan_reads_what_the_last_iteration_wrote(any_room):
    scan = loop(i, 64, store(B, [i], op("add", load(B, previous), load(A, i))), start=1)
    np.testing.assert_array_equal(run({A: np.arange(64), B: None}, store(B, [0], 0), scan)[1], np.arange(64).cumsum())


def test_a_wrong_guess_leaves_no_trace(any_room):
    doubled = loop(i, 64, store(A, [i], op("mul", load(A, i), 2)))
    shifted = loop(i, 64, store(B, [i], load(A, i)), store(A, [i], op("add", load(A, previous), 1)), start=1)
    a, b = run({A: 1, B: 0}, doubled, shifted)
    np.testing.assert_array_equal(a, np.arange(2, 66))
    np.testing.assert_array_equal(b, [0] + [2] * 63)


def test_a_stale_index_is_not_an_error(any_room):
    N = buffer("N", 64, dtype="int32")
    body = store(B, [i], load(A, make.cast(load(N, previous), INDEX))), store(N, [i], make.cast(i, N.dtype))
    b = run({A: np.arange(64), B: 0, N: [0] + [1000] * 63}, loop(i, 64, *body, start=1))[1]
    np.testing.assert_array_equal(b[1:], np.arange(63))


def test_an_error_survives_a_guess_that_was_right(any_room):
    half = op("floordiv", op("add", i, i), 2)
    with pytest.raises(kg.SimulationError, match=r"at i=63 reads A\[64\]"):
        run({A: 0, B: 0}, loop(i, 64, store(B, [half], load(A, op("add", i, 1))), store(B, [half], 0)))


def test_the_last_write_wins(any_room):
    nest = loop(i, 8, loop(j, 8, store(B, [op("add", i, j)], make.cast(i, B.dtype))))
    np.testing.assert_array_equal(run({B: 0}, nest)[0][:15], np.minimum(np.arange(15), 7))


def test_an_index_whose_other_term_changes_too(any_room):
    back = Var("back", INDEX)
    place = op("add", i, back)
    body = Let(back, op("neg", i)), store(B, [place], op("sub", load(A, i), load(B, place)))
    assert run({A: np.arange(64), B: 0}, loop(i, 64, *body))[1][0] == 32


def test_shared_memory_in_a_loop_is_the_same_memory_each_time(any_room):
    S, T = buffer("S", 2, scope="shared"), buffer("T", 2, 64)
    body = allocate(S), store(S, [thread], load(A, i)), store(T, [thread, i], load(S, thread))
    np.testing.assert_array_equal(run({A: np.arange(64), T: None}, loop(i, 64, *body), threads=2)[1][1], np.arange(64))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_sum_rounds_in_the_order_of_its_loops(any_room, dtype):
    X, total = buffer("X", 9, 11, dtype=dtype), buffer("total", dtype=dtype)
    x = (np.random.default_rng(0).standard_normal((9, 11)) * 100).astype(X.dtype.numpy())
    nest = loop(i, 9, loop(j, 11, store(total, [], op("add", load(total), load(X, i, j)))))
    assert run({X: x, total: 0}, nest)[1] == sum(x.flat, x.dtype.type(0))


@pytest.mark.parametrize("statements", [1, 2])
def test_loop_bounds_that_come_from_data(any_room, statements):
    ends, sums = buffer("ends", 5, dtype="int32"), buffer("sums", 4)
    start, stop = (make.cast(load(ends, op("add", thread, k)), INDEX) for k in (0, 1))
    add = store(sums, [thread], op("add", load(sums, thread), load(A, i)))
    values = {A: np.arange(64), B: 0, ends: [0, 3, 3, 60, 64], sums: 0}
    _, b, _, result = run(values, loop(i, stop, *[add, store(B, [i], 1)][:statements], start=start), threads=4)
    np.testing.assert_array_equal(result, [3, 0, sum(range(3, 60)), sum(range(60, 64))])
    assert b.sum() == 64 * (statements - 1)


def test_a_plain_nest_takes_a_few_steps(evaluations):
    M, C, k = buffer("M", 24, 24), buffer("C", 24, 24), Var("k", INDEX)
    row, column = op("floordiv", i, 24), op("floormod", i, 24)
    add = store(C, [row, column], op("add", load(C, row, column), op("mul", load(M, row, k), load(M, k, column))))
    m = np.arange(24 * 24).reshape(24, 24) % 7
    c = run({M: m, C: None}, loop(i, 24 * 24, store(C, [row, column], 0), loop(k, 24, add)))[1]
    np.testing.assert_array_equal(c, m @ m)
    assert len(evaluations) < 10


def test_a_deep_graph_of_lazy_choices():
    """Each level uses the one below on both sides, so a walk of the tree would take 2**3000 steps."""
    value = load(A, thread)
    for _ in range(3000):
        value = make.select(op("lt", value, 2000), op("add", value, 1), op("sub", value, 0))
    b = run({A: np.arange(64) * -32, B: None}, store(B, [thread], value), threads=64)[1]
    np.testing.assert_array_equal(b, np.minimum(np.arange(64) * -32 + 3000, 2000))


def test_memory_does_not_grow_with_the_launch():
    L = buffer("L", 4096, scope="local")
    body = allocate(L), store(L, [thread], 1), If(op("eq", op("add", block, thread), 0), (store(B, [0], load(L, 0)),))
    function, [b] = module([B], *body, blocks=512, threads=128), arrays_for({B: None})
    tracemalloc.start()
    try:
        function(b)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert b.numpy()[0] == 1
    assert peak < 3 * machine.MAX_BYTES  # all of the threads' arrays would take 16 times as much
