"""The generated text reads as if written by hand. None of this needs a device."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

import kernelgen as kg
from kernelgen import te
from tests.conformance.harness import bind, build, spread, spread_stage
from tests.conformance.programs import matmul, row_sum, stencil
from tests.conformance.sizes import SIZES, Size

OPENCL, CUDA = "opencl -device=intel_graphics", "cuda -arch=sm_75"
each_dialect = pytest.mark.parametrize("dialect", [OPENCL, CUDA], ids=["opencl", "cuda"])


def source(program, dialect):
    """Without its comments."""
    return re.sub(r"(?m)^// .*\n", "", build(*program, dialect, name="f").get_source())


def barriers(text):
    return len(re.findall(r"\b(barrier|__syncthreads)\(", text))


def doubling(size, lanes=1):
    prices = te.placeholder((size,), name="prices")
    doubled = te.compute((size,), lambda item: prices[item] * 2, name="doubled")
    return spread(doubled, threads=64, lanes=lanes), [prices, doubled]


def tiled_matmul(size, scope="shared"):
    s, A, B, C, k, _ = matmul(size)
    by, bx, ty, tx = s[C].tile(*C.op.axis, 4, 4)
    bind(s[C], by=by, bx=bx, ty=ty, tx=tx)
    k_outer, _ = s[C].split(k, factor=4)
    for operand in (A, B):
        cache = s.cache_read(operand, scope, [C])
        s[cache].compute_at(s[C], k_outer)
        if scope == "shared":
            bind(s[cache], ty=cache.op.axis[0], tx=cache.op.axis[1])
    return s, [A, B, C]


def row_sum_on(threads):
    s, B, k, _ = row_sum(Size(8, 256, 0, ()))
    bind(s[B], bx=B.op.axis[0], tx=s[B].split(k, factor=threads)[1])
    return s, [*B.op.input_tensors, B]


@each_dialect
def test_the_names_are_the_users(dialect):
    assert "doubled[item] = prices[item] * 2.0f;" in source(doubling(1024), dialect)
    step = "(A_shared[ty * 4 + k_inner], B_shared[k_inner * 4 + tx], C_acc);"
    assert re.search(r"C_acc = fma\w*" + re.escape(step), source(tiled_matmul(SIZES["even"]), dialect))


@each_dialect
def test_a_name_never_reaches_the_source_as_code(dialect):
    A = te.placeholder((8,), name="A[0] = 1; */ #define")
    B = te.compute((8,), lambda i: A[i], name="B\n#error")
    assert not re.search(r"#define|#error|= 1;|\*/", build(spread(B), [A, B], dialect).get_source())


@each_dialect
def test_a_fused_index_is_put_back_together(dialect):
    A = te.placeholder((6, 10, 14), name="A")
    B = te.compute(A.shape, lambda i, j, k: A[i, j, k] + 1, name="B")
    assert not re.search("[/%]", source((spread(B), [A, B]), dialect))


@each_dialect
def test_an_index_that_cannot_be_negative_divides_as_in_c(dialect):
    A = te.placeholder((6, 10), name="A")
    B = te.compute((60,), lambda i: A[i % 6, i // 6], name="B")
    assert "B[i] = A[i % 6 * 10 + i / 6];" in source((spread(B, threads=4), [A, B]), dialect)


@each_dialect
def test_guards_stand_only_where_tiles_do_not_divide(dialect):
    for program in (doubling(1024), doubling(1024, lanes=4), tiled_matmul(SIZES["even"])):
        assert not re.search(r"\bif\b|\?", source(program, dialect))
    assert re.findall(r"if \((.*)\)", source(doubling(1000), dialect)) == ["item < 1000"]


@each_dialect
def test_indices_are_32_bits_where_they_fit(dialect):
    assert "long" not in source(doubling(te.var("n")), dialect)
    assert "long" in source(doubling(2**31 + 1024), dialect)


def test_opencl_computes_in_vectors():
    assert re.search(
        r"float8\w* \*\)&doubled.* =\s.*float8\w* \*\)&prices\[.*\] \* 2.0f", source(doubling(1024, 8), OPENCL)
    )


@pytest.mark.parametrize("size", [1024, 1001, te.var("n")], ids=str)
@pytest.mark.parametrize(
    ("dialect", "load", "store"),
    [
        (OPENCL, "const float4 *)&prices[", "float4 *)&doubled["),
        (CUDA, "*(const float4 *)&prices[", "*(float4 *)&doubled["),
    ],
    ids=["opencl", "cuda"],
)
def test_a_tail_does_not_cost_the_vector_accesses(dialect, load, store, size):
    text = source(doubling(size, lanes=4), dialect)
    assert load in text
    assert store in text


def test_the_interior_of_a_padded_stencil_is_read_in_vectors():
    s, A, B, C, _ = stencil(SIZES["even"])
    s[B].compute_inline()
    s[C].parallel(C.op.axis[0])
    s[C].vectorize(s[C].split(C.op.axis[1], factor=4)[1])
    assert len(re.findall(r"(vload4\(0, |float4 \*\))&A\[", source((s, [A, C]), OPENCL))) >= 3


def test_one_warp_reduces_with_shuffles_alone():
    text = source(row_sum_on(32), CUDA)
    assert text.count("__shfl_down_sync") == 5
    assert "__shared__" not in text
    assert barriers(text) == 0


def test_several_warps_shuffle_and_then_meet_in_shared_memory():
    text = source(row_sum_on(128), CUDA)
    assert "__shfl_down_sync" in text
    assert re.search(r"__shared__ float \w+\[4\];", text)
    assert 1 <= barriers(text) <= 2


@each_dialect
def test_a_loop_over_shared_tiles_waits_twice(dialect):
    assert barriers(source(tiled_matmul(SIZES["even"]), dialect)) == 2


@each_dialect
def test_a_shared_stage_that_is_written_once_waits_once(dialect):
    A = te.placeholder((65,), name="A")
    B = te.compute((64,), lambda i: A[i + 1] - A[i], name="B")
    s = te.create_schedule(B.op)
    s[s.cache_read(A, "shared", [B])].compute_at(s[B], spread_stage(s[B])[0])
    assert barriers(source((s, [A, B]), dialect)) == 1


@each_dialect
def test_private_stages_never_wait(dialect):
    assert barriers(source(tiled_matmul(SIZES["ragged"], "local"), dialect)) == 0


def test_every_process_gives_the_same_source(pytestconfig):
    script = (
        f"import {__name__} as m; print([m.source(m.tiled_matmul(m.SIZES['symbolic']), d) for d in (m.OPENCL, m.CUDA)])"
    )
    ours = str([source(tiled_matmul(SIZES["symbolic"]), dialect) for dialect in (OPENCL, CUDA)])
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        output = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath, env=environment)
        assert output.decode().strip() == ours


def test_the_lowered_form_reads_like_python():
    expected = """
        def main(A: float32[16, 16], B: float32[16, 32], C: float32[16, 32]):
            kernel main_kernel(blockIdx.x < 8, blockIdx.y < 4, threadIdx.x < 4, threadIdx.y < 4):
                local C.acc: float32[()]
                C.acc[()] = 0.0
                for k.outer in range(4):
                    shared A.shared: float32[4, 4]
                    A.shared[threadIdx.y, threadIdx.x] = A[blockIdx.y*4 + threadIdx.y, k.outer*4 + threadIdx.x]
                    shared B.shared: float32[4, 4]
                    B.shared[threadIdx.y, threadIdx.x] = B[k.outer*4 + threadIdx.y, blockIdx.x*4 + threadIdx.x]
                    barrier()
                    for k.inner in range(4):
                        C.acc[()] = C.acc[()] + A.shared[threadIdx.y, k.inner] * B.shared[k.inner, threadIdx.x]
                    barrier()
                C[blockIdx.y*4 + threadIdx.y, blockIdx.x*4 + threadIdx.x] = C.acc[()]
    """
    assert str(kg.lower(*tiled_matmul(SIZES["even"]))).strip() == textwrap.dedent(expected).strip()
