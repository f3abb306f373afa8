"""Layouts of storage, and pipelined loops."""

from dataclasses import replace

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._compiler.lower import stages
from kernelgen._core.ir.instructions import Instruction
from kernelgen._core.ir.stmt import Evaluate
from kernelgen._language.schedule.replay import replay, trace_to_json
from tests.backends.sim.handmade import allocate, barrier, buffer, line, load, op, run, store, thread
from tests.conformance.harness import Built, bind, sample

ASYNCHRONOUS = "sim -supports_async_copy=1"
LAYOUTS = {
    "swizzled": lambda i, j: (i, (j // 4 ^ i % 2) * 4 + j % 4),
    "interleaved": lambda i, j: (j // 4, i, j % 4),
    "skewed": lambda i, j: (i * 9 + j,),
}


def tiled(m, n, k, count=1, layout=None, scope="shared"):
    """A product of 8 x 8 tiles, whose threads copy a vector each."""
    A, B = te.placeholder((m, k), name="A"), te.placeholder((k, n), name="B")
    r = te.reduce_axis((0, k), name="k")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, r] * B[r, j], axis=r), name="C")
    s = te.create_schedule(C.op)
    tiles = [s.cache_read(operand, scope, [C]) for operand in (A, B)]
    row, column, i, j = s[C].tile(*C.op.axis, 8, 8)
    steps, _ = s[C].split(r, factor=8)
    bind(s[C], by=row, bx=column, ty=i, tx=j)
    s[C].pipeline(steps, count)
    for tile in tiles:
        s[tile].compute_at(s[C], steps)
        if scope == "shared":
            vector, lane = s[tile].split(tile.op.axis[1], factor=4)
            bind(s[tile], ty=tile.op.axis[0], tx=vector)
            s[tile].vectorize(lane)
        if layout:
            s[tile].storage_layout(*layout(*tile.op.axis))
    return s, [A, B, C]


def multiply(built, *sizes):
    for m, n, k in sizes:
        a, b = sample((m, k)), sample((k, n), seed=1)
        built.check(a, b, a @ b)


SIZES = (8, 16, 56), (5, 9, 19), (3, 4, 4), (3, 3, 0)


@pytest.mark.parametrize(("count", "layout"), [(2, "skewed"), (3, "swizzled"), (4, "interleaved")])
def test_a_pipeline_of_tiles_with_a_layout(target, count, layout):
    multiply(Built(*tiled(*map(te.var, "mnk"), count, LAYOUTS[layout]), target), *SIZES)


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize(
    "where", [ASYNCHRONOUS, pytest.param("cuda -arch=sm_80", marks=pytest.mark.needs("cuda"))], ids=["sim", "cuda"]
)
def test_asynchronous_copies_are_waited_for(where, count):
    built = Built(*tiled(*map(te.var, "mnk"), count, LAYOUTS["swizzled"]), where)
    assert f"wait_for_copies_{count - 2}()" in built.module.get_source()
    multiply(built, *SIZES)


def test_a_pipeline_in_local_memory_needs_no_waits():
    built = Built(*tiled(5, 9, 43, 3, scope="local"), ASYNCHRONOUS)
    assert "copies" not in built.module.get_source()
    multiply(built, (5, 9, 43))


def test_the_simulator_finds_a_wait_that_lets_too_much_stay_in_flight(monkeypatch):
    monkeypatch.setattr(stages, "WAIT", "wait_for_copies_1")  # eleven groups, and not one
    with pytest.raises(kg.SimulationError, match=r"(?s)reads A.shared\[0, .*no wait has covered the asynchronous copy"):
        multiply(Built(*tiled(8, 8, 40, 3), ASYNCHRONOUS), (8, 8, 40))


def test_the_simulator_finds_a_wait_that_comes_after_its_barrier():
    x, y, tile = buffer("x", 4), buffer("y", 4), replace(buffer("tile", 4, scope="shared"), stages=2)
    commit, wait = (Evaluate(Instruction.of(name), line(2)) for name in ("commit_copies", "wait_for_copies_0"))

    def reverse(*between):
        fill, use = store(tile, [thread], load(x, thread)), store(y, [thread], load(tile, op("sub", 3, thread)))
        return run({x: np.arange(4), y: None}, allocate(tile), fill, *between, use, threads=4)[1]

    assert reverse(commit, wait, barrier()).tolist() == [3, 2, 1, 0]
    with pytest.raises(kg.SimulationError, match="No barrier lies between"):
        reverse(commit, barrier(), wait)
    with pytest.raises(kg.SimulationError, match="no wait has covered"):
        reverse(wait, commit, barrier())


def test_both_are_stored_and_printed():
    s, args = tiled(8, 8, 40, 3, LAYOUTS["swizzled"])
    text = str(kg.lower(s, args))
    assert "A.shared: float32[3, 8, 8]" in text
    assert str(kg.lower(replay(trace_to_json(s), [args[-1].op]), args)) == text
    names = {arg.name: arg for arg in args}
    exec(s.as_python(), names)
    assert str(kg.lower(names["s"], args)) == text


def test_a_library_for_the_simulator_keeps_its_waits(tmp_path):
    built = Built(*tiled(8, 8, 40, 3), ASYNCHRONOUS)
    built.module.export_library(tmp_path / "product.kg")
    built.module = kg.runtime.load_module(tmp_path / "product.kg")
    multiply(built, (8, 8, 40))


@pytest.mark.parametrize(
    ("layout", "why"),
    [
        (lambda i, j: (i, j // 2), r"puts both \w.shared\[0, 0\] and \w.shared\[0, 1\] at \[0, 0\]"),
        (lambda i, j: (), "puts both"),
        (lambda i, j: (i - j, j), r"\[0, 1\] at \[-1, 1\], which is outside"),
        (lambda i, j: (i, j + te.var("n")), "may depend only on"),
        (lambda i, j: (i, j * 0.5), "must be an integer"),
    ],
)
def test_a_wrong_layout_is_refused(layout, why):
    with pytest.raises(kg.ScheduleError, match=f"(?s)test_storage.py.*{why}"):
        kg.lower(*tiled(8, 8, 16, layout=layout))


def doubled_rows(width):
    A = te.placeholder((4, width), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] * 2, name="B")
    C = te.compute(A.shape, lambda i, j: B[i, j] + 1, name="C")
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], C.op.axis[0])
    return s, A, B, C


def test_a_layout_needs_storage_of_a_fixed_size():
    s, A, B, C = doubled_rows(te.var("n"))
    s[B].storage_layout(*B.op.axis)
    with pytest.raises(kg.ScheduleError, match="needs a fixed number of elements"):
        kg.lower(s, [A, C])
    s[B].compute_root()
    with pytest.warns(kg.KernelgenWarning, match="B keeps its layout"):
        kg.lower(s, [A, C])


def test_a_pipeline_needs_a_loop_in_order_and_something_to_fill():
    s, A, _, C = doubled_rows(4)
    s[C].pipeline(C.op.axis[1], 3)
    with pytest.warns(kg.KernelgenWarning, match="nothing is attached at j"):
        kg.lower(s, [A, C])
    s[C].parallel(C.op.axis[1])
    with pytest.raises(kg.ScheduleError, match="j does not run in order"):
        kg.lower(s, [A, C])
    with pytest.raises(kg.ScheduleError, match="at least 1"):
        s[C].pipeline(C.op.axis[0], 0)
