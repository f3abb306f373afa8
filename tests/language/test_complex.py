"""Complex numbers in definitions and under schedules."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelgen as kg
from kernelgen import te, tir
from kernelgen.errors import DefinitionError


def test_elements_mix_as_floats_do():
    z, x, n = (te.placeholder((1,), dtype)[0] for dtype in ("complex64", "float64", "int64"))
    values = z * 2.5, z + n, z * x, x * 1j, n * 1j, te.const(1j), te.complex(x, 1), te.complex(n), abs(z), z.imag
    assert "".join(value.dtype.char for value in values) == "FFDDFFDFff"


def test_a_schedule_by_hand(target):
    n, scale = te.var("n"), te.var("scale", "float32")
    A, k = te.placeholder((n, 64), "complex64", "A"), te.reduce_axis((0, 64), "k")
    B = te.compute((n, 64), lambda i, j: te.if_then_else(j > 0, A[i, j - 1], 1j) * te.complex(1, scale), name="B")
    C = te.compute((n,), lambda i: te.sum(B[i, k].conj() * A[i, k], axis=k), name="C")
    s, threads = te.create_schedule(C.op), te.thread_axis("threadIdx.x")
    s[C].bind(C.op.axis[0], te.thread_axis("blockIdx.x"))
    s[C].bind(s[C].split(k, factor=32)[1], threads)
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].set_scope("shared")
    thread, lane = s[B].split(B.op.axis[1], factor=2)
    s[B].bind(thread, threads)
    s[B].vectorize(lane)
    kg.testing.verify(s, [A, scale, C], target, sizes={n: 3})


def test_atomic_sums(target, device):
    def code(ins, outs):
        ib = tir.ir_builder.create()
        ib.buffer_ptr(outs[0])[0] = 1j
        with ib.new_scope():
            ib.scope_attr(block := te.thread_axis("blockIdx.x"), "thread_extent", 9)
            ib.atomic_add(ib.buffer_ptr(outs[0])[0], ib.buffer_ptr(ins[0])[block])
        return ib.get()

    A, values = te.placeholder((9,), "complex64"), np.arange(9, dtype="complex64") * (1 - 2j)
    total, out = te.extern((1,), [A], code), kg.nd.empty(1, "complex64", device)
    kg.build(te.create_schedule(total.op), [A, total], target)(kg.nd.array(values, device), out)
    assert_allclose(out.numpy(), [values.sum() + 1j])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda z: te.var("s", "complex64"), "te.complex"),
        (lambda z: te.max(z[0], z[1]), "no order"),
        (lambda z: z[z[0]], "must be an integer"),
        (lambda z: te.erf(z[0]), "no operation `erf`"),
        (lambda z: te.placeholder((1,), "complex64x2"), "not a dtype"),
        (lambda z: kg.graph.var("x", shape=(1,), dtype="complex64"), "graph cannot hold"),
    ],
)
def test_refused(attempt, message):
    with pytest.raises(DefinitionError, match=message):
        attempt(te.placeholder((2,), "complex64"))
