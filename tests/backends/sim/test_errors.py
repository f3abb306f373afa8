"""Each fault is reported, with its place; and the nearest right program is not."""

import numpy as np
import pytest

import kernelgen as kg
from examples.gpu_matmul import matmul
from kernelgen import te
from kernelgen._compiler.lower import bounds
from kernelgen._core.dtype import INT32, UINT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Op
from kernelgen._core.ir.stmt import If
from kernelgen._language.schedule import relations
from kernelgen.backends.sim import machine, races
from tests.backends.sim.handmade import (
    allocate,
    arrays_for,
    barrier,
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
S, L = buffer("S", 64, scope="shared"), buffer("L", 4, scope="local")
DATA = {A: np.arange(64), B: None}
mirror = op("sub", 63, thread)


def failure(*body, values=DATA, **launch):
    with pytest.raises(kg.SimulationError) as caught:
        run(values, *body, **launch)
    return str(caught.value)


def test_a_read_past_the_end():
    assert failure(store(B, [thread], load(A, op("add", thread, 1)), at=7), threads=64) == (
        "hand.py:7: step\n  Out of range: thread (threadIdx.x=63) reads A[64], but A has shape (64,)."
    )


def test_a_write_before_the_start():
    message = failure(loop(i, 4, store(B, [op("sub", block, i)], 0)), blocks=2)
    assert "thread (blockIdx.x=0) at i=1 writes B[-1]" in message


def test_an_index_that_spills_into_the_next_row():
    M = buffer("M", 4, 4)
    assert "reads M[0, 4], but M has shape (4, 4)" in failure(store(B, [0], load(M, 0, 4)), values={M: 0, B: None})


def test_a_read_of_an_empty_array():
    E = buffer("E", 0)
    assert "reads E[0], but E has shape (0,)" in failure(store(B, [0], load(E, 0)), values={E: 0, B: None})


@pytest.mark.parametrize("limit", [63, 64])
@pytest.mark.parametrize("form", ["then", "else", "and", "or"])
def test_a_lazy_operand_is_checked_only_where_it_is_taken(form, limit):
    inside, following, zero = op("lt", thread, limit), load(A, op("add", thread, 1)), make.constant(0, A.dtype)
    outside, is_positive = op("ge", thread, limit), op("gt", following, 0)
    value = {
        "then": make.select(inside, following, zero),
        "else": make.select(outside, zero, following),
        "and": make.cast(op("and", inside, is_positive), A.dtype),
        "or": make.cast(op("or", outside, is_positive), A.dtype),
    }[form]
    if limit == 64:
        assert "reads A[64]" in failure(store(B, [thread], value), threads=64)
    else:
        assert run(DATA, store(B, [thread], value), threads=64)[1][:63].all()


def test_a_load_that_is_both_guarded_and_not():
    following = load(A, op("add", thread, 1))
    value = op("add", make.select(op("lt", thread, 63), following, load(A, 0)), following)
    assert "reads A[64]" in failure(store(B, [thread], value), threads=64)


def test_a_condition_takes_the_line_of_what_it_guards():
    assert failure(If(op("gt", load(A, 64), 0), (store(B, [0], 0, at=12),))).startswith("hand.py:12:")


def test_an_output_that_was_never_written():
    assert failure(store(B, [thread], op("add", load(B, thread), 1)), threads=2).endswith(
        "Undefined value: thread (threadIdx.x=0) reads B[0], which was never written."
    )


def test_what_is_unwritten_stays_so_in_a_copy_and_reaches_the_host_as_nan():
    a, b = arrays_for(DATA)
    module([B], store(B, [thread], 1), threads=63)(b)
    np.testing.assert_array_equal(b.numpy(), [1] * 63 + [np.nan])
    with pytest.raises(kg.SimulationError, match=r"reads A\[63\], which was never written"):
        module([A, B], store(B, [thread], load(A, thread)), threads=64)(a.copyfrom(b), b)


def test_a_workspace_keeps_nothing_from_an_earlier_call():
    W = buffer("W", 1)
    body = If(op("gt", load(A, 0), 0), (store(W, [0], 5),)), store(B, [0], load(W, 0))
    function = module([A, B], *body, workspaces=(W,))
    function(*arrays_for({A: 1, B: None}))
    with pytest.raises(kg.SimulationError, match=r"reads W\[0\], which was never written"):
        function(*arrays_for({A: 0, B: None}))


@pytest.mark.parametrize("scope", ["local", "shared"])
def test_an_allocation_in_a_loop_starts_unwritten_again(scope):
    T = buffer("T", 2, scope=scope)
    body = allocate(T), If(op("eq", i, 0), (store(T, [thread], 1),)), store(B, [thread], load(T, thread))
    assert "at i=1 reads T[0], which was never written" in failure(loop(i, 2, *body), threads=2)


def test_a_thread_does_not_see_the_local_memory_of_another():
    body = allocate(L), If(op("eq", thread, 0), (store(L, [0], 1),)), barrier(), store(B, [thread], load(L, 0))
    assert "thread (threadIdx.x=1) reads L[0], which was never written" in failure(*body, threads=2)


def test_a_block_does_not_see_the_shared_memory_of_another():
    body = allocate(S), If(op("eq", block, 0), (store(S, [thread], 1),)), store(S, [thread], load(S, thread))
    assert "(blockIdx.x=1, threadIdx.x=0) reads S[0], which was never written" in failure(*body, blocks=2, threads=2)


def test_a_read_after_a_write_needs_a_barrier():
    fill, use = store(S, [thread], load(A, thread), at=3), store(B, [thread], load(S, mirror), at=4)
    assert failure(allocate(S), fill, use, threads=64) == (
        "hand.py:4: step\n"
        "  Data race: thread (threadIdx.x=0) reads S[63],\n"
        "  and thread (threadIdx.x=63) writes it (hand.py:3: step).\n"
        "  No barrier lies between the two."
    )
    np.testing.assert_array_equal(run(DATA, allocate(S), fill, barrier(), use, threads=64)[1], np.arange(64)[::-1])


def test_a_write_after_a_read_needs_a_barrier_on_the_back_edge():
    body = allocate(S), store(S, [thread], load(A, thread)), barrier(), store(B, [thread], load(S, mirror))
    message = failure(loop(i, 2, *body), threads=64)
    assert "(threadIdx.x=0) at i=1 writes S[0],\n  and thread (threadIdx.x=63) reads it" in message
    run(DATA, loop(i, 2, *body, barrier()), threads=64)


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize("at_once", [True, False])
def test_the_writer_is_only_one_of_the_readers(writer, at_once):
    read = store(B, [thread], load(A, 0))
    reads = [read] if at_once else [If(op("eq", thread, reader), (read,)) for reader in (0, 1, 1)]
    message = failure(*reads, If(op("eq", thread, writer), (store(A, [0], 1),)), threads=2)
    assert f"(threadIdx.x={writer}) writes A[0],\n  and thread (threadIdx.x={1 - writer}) reads it" in message


def test_two_threads_write_one_element():
    message = failure(store(B, [op("floordiv", thread, 2)], 1), threads=2)
    assert "(threadIdx.x=0) writes B[0],\n  and thread (threadIdx.x=1) writes it" in message


def test_a_barrier_orders_global_memory_only_if_it_covers_it():
    fill, use = store(A, [thread], 1), store(B, [thread], load(A, mirror))
    assert "No barrier that covers global memory" in failure(fill, barrier(), use, threads=64)
    assert run(DATA, fill, barrier(covers_global=True), use, threads=64)[1].all()


@pytest.mark.parametrize("points_at_once", [2, 1024])
@pytest.mark.parametrize(("early", "late"), [("writes", "writes"), ("writes", "reads"), ("reads", "writes")])
def test_no_barrier_orders_blocks(monkeypatch, points_at_once, early, late):
    monkeypatch.setattr(machine, "MAX_POINTS", points_at_once)
    deeds = {"writes": store(A, [5], 1), "reads": store(B, [block], load(A, 5))}
    one, other = (
        If(op("eq", op("mul", op("add", block, 1), thread), k + 1), (deeds[d],)) for k, d in enumerate([early, late])
    )
    message = failure(one, barrier(covers_global=True), other, blocks=2, threads=2)
    assert (
        f"(blockIdx.x=1, threadIdx.x=1) {late} A[5],\n  and thread (blockIdx.x=0, threadIdx.x=1) {early} it" in message
    )
    assert message.endswith("Nothing orders the blocks of a launch.")


def test_a_barrier_in_one_block_does_nothing_for_another():
    T = buffer("T", 2, 64)
    wait = If(op("eq", block, 0), (barrier(),))
    body = allocate(S), store(S, [thread], 1), wait, store(T, [block, thread], load(S, mirror))
    assert "Data race: thread (blockIdx.x=1, " in failure(*body, values={T: None}, blocks=2, threads=64)


@pytest.mark.parametrize("kind", ["vectorized", "parallel"])
@pytest.mark.parametrize(
    ("statement", "words"),
    [
        (store(A, [i], load(A, op("sub", i, 1))), "at i=1 writes A[1],\n  and iteration i=2 reads it"),
        (store(A, [op("floordiv", i, 2)], 0), "at i=2 writes A[1],\n  and iteration i=3 writes it"),
    ],
)
def test_iterations_that_are_not_independent(kind, statement, words):
    message = failure(loop(i, 4, statement, kind=kind, start=1))
    assert words in message
    assert f"The iterations of a {kind} loop must be independent (hand.py:90: step)." in message
    run(DATA, loop(i, 4, statement, start=1))


def test_iterations_that_are_far_apart(monkeypatch):
    monkeypatch.setattr(machine, "MAX_POINTS", 16)
    message = failure(loop(i, 64, store(B, [op("floormod", i, 48)], 0), kind="vectorized"))
    assert "at i=48 writes B[0],\n  and iteration i=0 writes it" in message


def test_lanes_share_a_local_buffer_only_if_it_is_declared_outside():
    body = store(L, [0], load(A, i)), store(B, [i], load(L, 0))
    assert "writes L[0]" in failure(allocate(L), loop(i, 4, *body, kind="vectorized"))
    np.testing.assert_array_equal(run(DATA, loop(i, 64, allocate(L), *body, kind="vectorized"))[1], np.arange(64))


def test_one_run_of_a_vector_loop_is_ordered_before_the_next():
    rotate = store(A, [op("floormod", op("add", i, j), 4)], make.cast(j, A.dtype))
    np.testing.assert_array_equal(run(DATA, loop(i, 2, loop(j, 4, rotate, kind="vectorized")))[0][:4], [3, 0, 1, 2])


def test_a_barrier_under_a_condition():
    assert failure(If(op("lt", thread, 5), (barrier(),)), threads=8) == (
        "hand.py:92: step\n"
        "  Divergent barrier: thread (threadIdx.x=0) waits here,\n"
        "  but thread (threadIdx.x=5) does not. Only 5 of the block's 8 threads arrive."
    )


def test_a_barrier_in_a_loop_whose_length_differs():
    assert "(threadIdx.x=1) at i=1 waits here" in failure(loop(i, op("add", thread, 1), barrier()), threads=2)


def shuffled(mask):
    value = Op("shuffle_down", A.dtype, make.constant(mask, UINT32), load(A, thread), make.constant(1, INT32))
    return If(op("lt", op("floormod", thread, 32), 4), (store(B, [thread], value),))


def test_a_shuffle_needs_exactly_the_lanes_of_its_mask():
    assert "but thread (threadIdx.x=4), which its mask names, does not" in failure(shuffled(0xFF), threads=64)
    assert "thread (threadIdx.x=3) takes part, but its mask leaves it out" in failure(shuffled(0x7), threads=64)
    np.testing.assert_array_equal(run(DATA, shuffled(0xF), threads=64)[1][32:36], [33, 34, 35, np.nan])


def test_a_matmul_whose_barriers_do_nothing(monkeypatch):
    monkeypatch.setattr(races.Threads, "pass_barrier", lambda *_: None)
    function = kg.build(*matmul(64, 64, 32), "sim")
    with pytest.raises(kg.SimulationError, match=r"gpu_matmul.py:\d+: .*\n  Data race: .* reads [AB].shared\["):
        function(*arrays_for({buffer("A", 64, 32): 1, buffer("B", 32, 64): 1, buffer("C", 64, 64): None}))


def test_a_split_without_its_tail_guard(monkeypatch):
    monkeypatch.setattr(relations, "tail_guards", lambda *_: {})
    monkeypatch.setattr(bounds.StageBounds, "domain_guards", lambda _: [])
    ones = te.compute((64,), lambda _: 1.0, name="B")
    s = te.create_schedule(ones.op)
    s[ones].bind(s[ones].split(ones.op.axis[0], factor=5)[1], te.thread_axis("threadIdx.x"))
    with pytest.raises(kg.SimulationError, match=r"test_errors.py:\d+: .*\n  Out of range: .* writes B\[64\]"):
        kg.build(s, [ones], "sim")(*arrays_for({B: None}))
