"""While loops, atomics and external functions."""

import math

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te, tir
from kernelgen._core.dtype import FLOAT32, FLOAT64, INDEX, INT32, UINT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Extern, Var
from kernelgen._core.ir.stmt import Atomic, Evaluate, If, Let, Prefetch, While
from tests.backends.sim.handmade import allocate, barrier, block, buffer, line, load, op, run, store, thread

N, OLD, CELLS = (buffer(name, size, dtype="int32") for name, size in [("N", 100), ("OLD", 100), ("CELLS", 8)])
old = Var("old", INT32)


def atomic(operation, cell, value, result=None, expected=None):
    value, expected = (make.constant(x, INT32) if isinstance(x, int) else x for x in (value, expected))
    return Atomic(operation, CELLS, (make.index(cell),), value, result, line(5), expected)


def test_each_thread_loops_as_long_as_it_needs():
    n, half = load(N, thread), Var("half", INT32)
    step = store(N, [thread], make.select(op("eq", op("mul", half, 2), n), half, op("add", op("mul", n, 3), 1)))
    count = store(OLD, [thread], op("add", load(OLD, thread), 1))
    collatz = While(op("ne", n, 1), (Let(half, op("floordiv", n, 2)), step, count), line(2))
    assert run({N: np.arange(1, 101), OLD: 0}, collatz, threads=100)[1][[0, 1, 2, 26, 96]].tolist() == [
        0,
        1,
        7,
        111,
        118,
    ]


def test_threads_may_leave_a_long_loop_one_by_one():
    M = buffer("M", 1024, dtype="int32")
    climb = While(op("lt", load(M, thread), 1024), (store(M, [thread], op("add", load(M, thread), 1)),), line(2))
    assert (run({M: np.arange(1024)}, climb, threads=1024)[0] == 1024).all()


def test_a_spin_lock_is_reported_and_does_not_hang():
    held = buffer("held", dtype="int32", scope="local")
    spin = While(op("ne", load(held), 0), (atomic("exchange", 0, 1, old), store(held, [], old)), line(2))
    with pytest.raises(kg.SimulationError, match=r"hand.py:2: step\n  Endless loop: thread \(threadIdx.x=1\)"):
        run({CELLS: 0}, allocate(held), store(held, [], 1), spin, atomic("exchange", 0, 0), threads=2)


@pytest.mark.parametrize("operation", ["add", "min", "max", "bit_and", "bit_or", "bit_xor", "exchange"])
def test_atomics_take_effect_one_by_one(operation):
    rng = np.random.default_rng(0)
    # One crowded cell, and several quiet ones.
    n = np.where(rng.random(100) < 0.6, 0, rng.integers(1, 8, 100)) + 8 * rng.integers(-99, 99, 100)
    place = op("add", op("mul", block, 50), thread)
    update = atomic(operation, make.cast(op("floormod", load(N, place), 8), INDEX), load(N, place), old)
    _, found, cells = run({N: n, OLD: None, CELLS: 77}, update, store(OLD, [place], old), blocks=2, threads=50)
    meanings = {"add": np.add, "min": min, "max": max, "exchange": lambda _, new: new}
    meaning, expected = meanings.get(operation) or getattr(np, operation.replace("bit", "bitwise")), [77] * 8
    for value, seen in zip(n, found, strict=True):
        assert seen == expected[value % 8]
        expected[value % 8] = meaning(seen, value)
    assert cells.tolist() == expected


def test_one_thread_wins_a_compare_exchange():
    claim = atomic("compare_exchange", op("floormod", thread, 2), make.cast(thread, INT32), old, expected=-1)
    found, cells = run({OLD: None, CELLS: -1}, claim, store(OLD, [thread], old), threads=100)
    assert cells[:3].tolist() == [0, 1, -1]
    assert found.tolist() == [-1, -1] + [0, 1] * 49


def test_an_atomic_on_the_bits_of_a_float():
    F = buffer("F", 1)
    bits = [make.constant(int(np.float32(x).view(np.uint32)), UINT32) for x in (2.5, -0.0)]
    swap = Atomic("compare_exchange", F, (make.ZERO,), bits[0], None, line(5), bits[1])
    assert [run({F: start}, swap)[0][0] for start in (0.0, -0.0)] == [0, 2.5]


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("plain", [store(CELLS, [0], 1), store(OLD, [0], load(CELLS, 0))])
def test_an_atomic_races_with_a_plain_access(plain, is_first):
    first, second = [atomic("add", 0, 1), If(op("eq", thread, 3), (plain,))][:: 1 if is_first else -1]
    with pytest.raises(kg.SimulationError, match=r"(?s)Data race: .*atomically updates"):
        run({OLD: None, CELLS: 0}, first, second, threads=4)
    run({OLD: None, CELLS: 0}, first, barrier(covers_global=True), second, threads=4)


def test_an_atomic_reads_its_element_unless_it_only_replaces_it():
    with pytest.raises(kg.SimulationError, match=r"atomically updates CELLS\[0\], which was never written"):
        run({CELLS: None}, atomic("add", 0, 1))
    assert run({CELLS: None}, atomic("exchange", 0, 4), atomic("add", 0, 1))[0][0] == 5


def test_an_atomic_out_of_range():
    with pytest.raises(kg.SimulationError, match=r"Out of range: .* atomically updates CELLS\[8\]"):
        run({CELLS: 0}, atomic("add", thread, 1), threads=9)


@pytest.mark.parametrize(
    ("name", "dtype", "args", "expected"),
    [
        ("exp", FLOAT64, [1.0], math.e),
        ("expf", FLOAT64, [1.0], float(np.float32(math.e))),
        ("__expf", FLOAT32, [1.0], np.float32(math.e)),
        ("erf", FLOAT64, [0.5], math.erf(0.5)),
        ("erff", FLOAT32, [0.5], np.float32(math.erf(0.5))),
        ("round", FLOAT64, [-2.5], -3),
        ("fmaxf", FLOAT32, [math.nan, 2], 2),
        ("powf", FLOAT32, [2, 10], 1024),
        ("ldexp", FLOAT64, [3, 2], 12),
        ("nextafterf", FLOAT32, [1, 2], 1 + 2**-23),
        ("tgamma", FLOAT64, [200], math.inf),
        ("fma", FLOAT64, [2, 3, 4], 10),
    ],
)
def test_the_math_library(name, dtype, args, expected):
    F = buffer("F", 1, dtype=str(dtype))
    assert run({F: None}, store(F, [0], Extern(name, dtype, [make.constant(x, dtype) for x in args])))[0][0] == expected


def test_any_other_function_is_an_error_where_it_is_called():
    call = Evaluate(Extern("my_gemm", INT32, [Address(N, [make.ZERO], True)]), line(6))
    guarded = If(op("gt", load(N, 0), 0), (call,))
    run({N: 0}, guarded)
    with pytest.raises(kg.SimulationError, match=r"hand.py:6: step\n  The simulator cannot call my_gemm"):
        run({N: 1}, guarded)


def test_a_prefetch_touches_nothing():
    assert run({N: None}, Prefetch(N, (make.index(1000),), line(1)), store(N, [0], 3))[0][0] == 3


def histogram(count):
    """Counts the values 0, 1, 2, 3, 0, ... in shared memory. `count` adds one to a bin."""

    def kernel(inputs, outputs):
        ib, me = tir.ir_builder.create(), te.thread_axis("threadIdx.x")
        ib.scope_attr(me, "thread_extent", 64)
        values, totals = ib.buffer_ptr(inputs[0]), ib.buffer_ptr(outputs[0])
        bins = ib.allocate("int32", 4, name="bins", scope="shared")
        with ib.if_scope(me < 4):
            bins[me] = 0
        ib.barrier()
        count(ib, bins, values[me])
        ib.barrier()
        with ib.if_scope(me < 4):
            totals[me] = bins[me]
        return ib.get()

    X = te.placeholder((64,), "int32", name="X")
    H = te.extern((4,), [X], kernel, name="H", dtype="int32")
    h = kg.nd.empty(4, "int32", "sim")
    kg.build(te.create_schedule(H.op), [X, H], "sim")(kg.nd.array(np.arange(64, dtype=np.int32) % 4, "sim"), h)
    return h.numpy().tolist()


def test_a_race_in_a_kernel_from_ir_builder_names_its_line():
    def racy(ib, bins, value):
        bins[value] += 1

    assert histogram(lambda ib, bins, value: ib.atomic_add(bins[value], 1)) == [16] * 4
    place = f"test_imperative.py:{racy.__code__.co_firstlineno + 1}"
    with pytest.raises(kg.SimulationError, match=rf"{place}: .*\n  Data race: .* writes bins\["):
        histogram(racy)
