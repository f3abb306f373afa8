"""What a loop under `kg.jit` does once, before its passes, and what its passes share a kernel with."""

import numpy as np

import kernelgen as kg
from benchmarks.programs.networks import lstm
from benchmarks.rows import BY_NAME
from tests.jit.helpers import may_be_serial, random


def orthogonalise(A):
    lengths = np.zeros(A.shape[1])
    for k in range(A.shape[1]):
        lengths[k] = np.linalg.norm(A[:, k])
        A[:, k] /= lengths[k]
        for j in range(k + 1, A.shape[1]):
            if (overlap := A[:, k] @ A[:, j]) != 0:
                A[:, j] -= overlap * A[:, k]
    return lengths


def test_a_loop_over_columns_carries_the_transpose():
    A, jitted = random(40, 24, dtype="float64"), kg.jit(orthogonalise)
    expected = A.copy()
    np.testing.assert_allclose(jitted(A), orthogonalise(expected))
    np.testing.assert_allclose(A, expected, atol=1e-9)
    assert "A[row, column] = A[column, row]" in jitted.source(A)


def test_weights_are_packed_before_the_loop():
    shapes = (20, 24, 32), (32, 128), (32, 128), (128,)
    source = kg.jit(lstm, "c").source(*(random(*shape) for shape in shapes))
    steps = [line.split("[")[0] for line in source.splitlines() if line.startswith("//   ")]
    assert steps.index("//   Wh_panels") < min(k for k, step in enumerate(steps) if "matmul" in step)


def test_passes_that_invert_small_matrices_share_the_cores():
    row = BY_NAME["program-greens-function"]
    source = kg.jit(row.spellings["kernelgen"], "c -num-cores=2").source(*row.arguments())
    assert source.count("// Called as") == 2 and "The cores share" in source


@may_be_serial
def test_the_rows_of_a_sparse_matrix_each_have_a_thread():
    row = BY_NAME["small-program-conjugate-gradients"]
    source = kg.jit(row.spellings["kernelgen"], "cuda -arch=sm_80").source(*row.arguments())
    assert "long long end," not in source  # as it would be if the host read each row's ends back
