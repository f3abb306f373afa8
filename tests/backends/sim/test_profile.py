"""The profile's figures, against those worked out by hand."""

import pytest

import kernelgen as kg
from kernelgen._core.ir.stmt import If
from kernelgen.backends.sim import machine, traffic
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
    store,
    thread,
)


def profile(params, *body, **launch):
    return kg.testing.profile(module(params, *body, **launch), *arrays_for(dict.fromkeys(params, 0)))


def figures(access):
    return access.width, access.bytes, access.requests, access.transactions, access.ideal_transactions


def linear(stride, offset=0):
    return op("add", op("mul", thread, stride), offset)


def read(index, extent=1, kind="vectorized", dtype="float32", threads=32):
    """The figures of a read of global memory, in a loop over `i`."""
    A, L = buffer("A", 4096, dtype=dtype), buffer("L", 64, dtype=dtype, scope="local")
    body = loop(i, extent, store(L, [i], load(A, index)), kind=kind)
    [access] = profile([A], allocate(L), body, threads=threads).accesses
    return figures(access)


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (linear(1), (4, 128, 1, 4, 4)),
        (linear(-1, 31), (4, 128, 1, 4, 4)),
        (linear(1, 1), (4, 128, 1, 5, 4)),
        (linear(2), (4, 128, 1, 8, 4)),
        (linear(64), (4, 128, 1, 32, 4)),
        (linear(0), (4, 128, 1, 1, 1)),
    ],
)
def test_sectors(index, expected):
    assert read(index) == expected


def test_sectors_of_other_widths_and_of_a_part_of_a_warp():
    assert read(thread, dtype="int8") == (1, 32, 1, 1, 1)
    assert read(thread, dtype="float64") == (8, 256, 1, 8, 8)
    assert read(thread, threads=41) == (4, 164, 2, 4 + 2, 4 + 2)


@pytest.mark.parametrize(
    ("stride", "offset", "extent", "kind", "expected"),
    [
        (4, 0, 4, "vectorized", (16, 512, 1, 16, 16)),
        (4, 0, 4, "serial", (4, 512, 4, 4 * 16, 4 * 4)),
        (8, 0, 8, "vectorized", (16, 1024, 2, 2 * 32, 2 * 16)),
        (2, 0, 2, "vectorized", (8, 256, 1, 8, 8)),
        # Vectors of 4, 2 and 1.
        (8, 0, 7, "vectorized", (16, 896, 3, 3 * 32, 16 + 8 + 4)),
        # Not aligned, so one element at a time. The last of them reaches one more sector for thread 31 alone.
        (4, 1, 4, "vectorized", (4, 512, 4, 3 * 16 + 17, 4 * 4)),
    ],
)
def test_a_vector_loop_is_one_access_where_it_is_contiguous_and_aligned(stride, offset, extent, kind, expected):
    assert read(op("add", linear(stride, offset), i), extent, kind) == expected


def test_a_vector_loop_that_strides_or_stands_still():
    assert read(op("add", thread, op("mul", i, 32)), 4) == (4, 512, 4, 16, 16)
    assert read(thread, 4) == (4, 128, 1, 4, 4)


def test_short_vectors_in_a_vector_loop_are_joined():
    A = buffer("A", 32, 2, 2)
    nest = loop(i, 2, loop(j, 2, store(A, [thread, i, j], 0), kind="lanes"), kind="vectorized")
    assert figures(profile([A], nest, threads=32).accesses[0]) == (16, 512, 1, 16, 16)


@pytest.mark.parametrize(
    ("dtype", "stride", "lanes", "passes", "ideal"),
    [
        ("float32", 1, 1, 1, 1),
        ("float32", 2, 1, 2, 1),
        ("float32", 32, 1, 32, 1),
        ("float32", 33, 1, 1, 1),
        ("float32", 0, 1, 1, 1),
        ("int8", 1, 1, 1, 1),
        ("int8", 8, 1, 2, 1),
        ("float64", 1, 1, 2, 2),
        ("float64", 2, 1, 4, 2),
        ("float32", 4, 4, 4, 4),
        ("float32", 8, 4, 8, 4),
        ("float32", 32, 4, 32, 4),
        ("float32", 36, 4, 4, 4),
    ],
)
def test_banks(dtype, stride, lanes, passes, ideal):
    S, L = buffer("S", 2048, dtype=dtype, scope="shared"), buffer("L", 4, dtype=dtype, scope="local")
    fill = loop(j, 64, store(S, [op("add", op("mul", j, 32), thread)], 0))
    use = loop(i, lanes, store(L, [i], load(S, op("add", linear(stride), i))), kind="vectorized")
    report = profile([], allocate(S), allocate(L), fill, barrier(), use, blocks=3, threads=32)
    assert figures(report.accesses[1])[2:] == (3, 3 * passes, 3 * ideal)
    assert (report.bank_conflicts, report.excess_sectors, report.global_bytes) == (3 * (passes - ideal), 0, 0)


@pytest.mark.parametrize("points_at_once", [64, 200, 2**15])
def test_the_counts_do_not_depend_on_how_the_run_is_cut(monkeypatch, points_at_once):
    monkeypatch.setattr(machine, "MAX_POINTS", points_at_once)
    A, B = buffer("A", 3, 64, 10), buffer("B", 3, 64)
    add = store(B, [block, thread], op("add", load(B, block, thread), load(A, block, thread, i)))
    report = profile([A, B], loop(i, 10, If(op("lt", thread, 40), (add,))), blocks=3, threads=64)
    assert [(access.kind, access.tensor, *figures(access)) for access in report.accesses] == [
        ("read", "B", 4, 4800, 60, 150, 150),
        ("read", "A", 4, 4800, 60, 1200, 150),
        ("write", "B", 4, 4800, 60, 150, 150),
    ]


def test_a_wrong_guess_is_not_counted():
    A = buffer("A", 9)
    scan = loop(i, 8, store(A, [op("add", i, 1)], load(A, i)))
    assert [access.requests for access in profile([A], scan).accesses] == [8, 8]


def test_the_table():
    A, B = buffer("A", 32, 32), buffer("B", 32, 32)
    transpose = loop(i, 32, store(B, [i, thread], load(A, thread, i), at=8))
    assert str(profile([A, B], transpose, threads=32)).splitlines() == [
        "  line       scope   kind   width  bytes  requests  transactions  ideal  trouble         access",
        "kernel:",
        "  hand.py:8  global  read       4  4,096        32         1,024    128  8x uncoalesced  A[threadIdx.x, i]",
        "  hand.py:8  global  write      4  4,096        32           128    128                  B[i, threadIdx.x]",
        "36,864 bytes of global memory moved, 896 excess sectors, 0 bank conflicts",
    ]


def test_several_calls_add_up_and_later_ones_count_nothing(monkeypatch):
    A = buffer("A", 32)
    function, [a] = module([A], store(A, [thread], 1), threads=32), arrays_for({A: None})
    assert kg.testing.profile(lambda: [function(a), function(a)]).global_bytes == 256
    monkeypatch.delattr(traffic.Traffic, "count")
    function(a)


def test_a_function_that_does_not_use_the_simulator():
    with pytest.raises(kg.ArgumentError, match="launched nothing on the simulator"):
        kg.testing.profile(abs, 1)
