"""`pack`, and the vector accesses that packed and transposed layouts need."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from tests.conformance.harness import Built, check, like, sample, spread_stage


def product(A, B, term=lambda a, b: a * b):
    k = te.reduce_axis((0, B.shape[0]), "k")
    return te.compute((A.shape[0], B.shape[1]), lambda i, j: te.sum(term(A[i, k], B[k, j]), axis=k), "C"), k


def test_panels_with_a_padded_tail(target):
    m, n = te.var("m"), te.var("n")
    A, B = te.placeholder((5, m), name="A"), te.placeholder((m, n), name="B")
    C, k = product(A, B)
    s = te.create_schedule(C.op)
    panel, column = s[C].split(C.op.axis[1], factor=8)
    packed = s.pack(B, "global", C, [panel, k, column])
    assert packed.ndim == 3 and packed.shape[2] == 8
    built = Built(s, [A, B, C], target)
    for shape in [(3, 21), (4, 8), (1, 1), (0, 3)]:
        a, b = sample((5, shape[0])), sample(shape, seed=1)
        built.check(a, b, a @ b)


@pytest.mark.parametrize(("alone", "dtype"), [(False, "int32"), (True, "int8")])
def test_arithmetic_around_the_read_moves_along(alone, dtype, target):
    a, b = sample((4, 6), "int32"), sample((6, 10), "int8", 1)
    A, B = like(a), like(b, "B")
    C, k = product(A, B, lambda a, b: a * (b.astype("int32") - 100))
    s = te.create_schedule(C.op)
    assert s.pack(B, "global", C, [C.op.axis[1], k], alone=alone).dtype == dtype
    check(target, s, {A: a, B: b, C: a @ (b.astype("int32") - 100)})


def test_a_sum_of_loops_keeps_windows_overlapping(target):
    a, w = sample(20), sample(3, seed=1)
    A, W, d = like(a), like(w, "W"), te.reduce_axis((0, 3), "d")
    padded = te.compute((22,), lambda i: te.if_then_else(te.all(i >= 1, i < 21), A[i - 1], 0.0), "padded")
    C = te.compute((10,), lambda y: te.sum(padded[2 * y + d] * W[d], axis=d), "C")
    s = te.create_schedule(C.op)
    s[padded].compute_inline()
    assert s.pack(A, "global", C, [2 * C.op.axis[0] + d]).shape == (21,)
    check(target, s, {A: a, W: w, C: np.correlate(np.pad(a, 1), w)[::2]})


def test_recomputing_a_reduction_in_the_shape_of_a_tile(target):
    a, b = sample((7, 5)), sample((5, 9), seed=1)
    A, B = like(a), like(b, "B")
    C, _ = product(A, B)
    D = te.compute(C.shape, lambda i, j: C[i, j] + 1, "D")
    s = te.create_schedule(D.op)
    block, thread = spread_stage(s[D])
    tile = s.pack(C, "local", D, [block, thread], recompute=True)
    s[tile].compute_at(s[D], thread)
    assert tile.shape == (8, 8) and len(tile.op.reduce_axis) == 1
    check(target, s, {A: a, B: b, D: a @ b + 1})


@pytest.mark.parametrize(("dtype", "side"), [("float32", 8), ("float32", 16), ("uint8", 16), ("float64", 4)])
def test_a_block_that_is_transposed_in_registers(dtype, side, target):
    a = np.arange(35 * 37).reshape(35, 37).astype(dtype)
    A = like(a)
    B = te.compute((37, 35), lambda i, j: A[j, i], "B")
    s = te.create_schedule(B.op)
    *_, row, column = s[B].tile(*B.op.axis, side, side)
    s[B].unroll(row)
    s[B].vectorize(column)
    check(target, s, {A: a, B: a.T})


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_strided_vectors_read_nothing_past_the_last_element(dtype, target):
    steps = (2, 3, 4)
    arrays = [np.arange(63 * step + 1).astype(dtype) for step in steps]
    inputs = [like(array, f"A{step}") for array, step in zip(arrays, steps, strict=True)]
    B = te.compute((64,), lambda i: sum(A[i * step] for A, step in zip(inputs, steps, strict=True)), "B")
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[0])
    expected = sum(array[::step] for array, step in zip(arrays, steps, strict=True))
    check(target, s, dict(zip(inputs, arrays, strict=True)) | {B: expected})


def test_streaming_stores_to_rows_of_any_alignment(target):
    a = sample((9, 67))
    A = like(a)
    B = te.compute(a.shape, lambda i, j: A[i, j] * 2, "B")
    C = te.compute(a.shape, lambda i, j: B[8 - i, j] + 1, "C")
    s = te.create_schedule(C.op)
    s[B].parallel(B.op.axis[0])
    s[B].vectorize(B.op.axis[1])
    s[B].pragma(B.op.axis[0], "streaming_stores")
    assert "stream" in kg.build(s, [A, C], "c -mtriple=x86_64-linux-gnu -mcpu=haswell").get_source()
    check(target, s, {A: a, C: a[::-1] * 2 + 1})
