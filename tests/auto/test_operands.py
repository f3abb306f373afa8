"""One analysis of a contraction's operands serves the rules of CPUs and of GPUs."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te

RANDOM = np.random.default_rng(0)
a, b, scale = (RANDOM.random(shape, np.float32) for shape in ((20, 24), (24, 20), (24,)))
order = RANDOM.permutation(24).astype("int32")
A, B, SCALE, ORDER = INPUTS = [te.placeholder(each.shape, each.dtype) for each in (a, b, scale, order)]
upper = np.triu(np.ones((20, 20)), 1)

# A term, NumPy's result, and how many operands a CPU packs and whether a GPU sees a product.
TERMS = {
    "scaled": (lambda i, j, k: A[i, k] * (SCALE[k] * B[k, j]), a * scale @ b, 1, True),
    "gathered": (lambda i, j, k: A[i, ORDER[k]] * B[ORDER[k], j], a @ b, 2, True),
    "distance": (lambda i, j, k: te.abs(A[i, k] - B[k, j]), np.abs(a[:, :, None] - b).sum(1), 1, True),
    "masked": (lambda i, j, k: te.if_then_else(i < j, A[i, k] * B[k, j], 0), upper * (a @ b), 1, False),
    "masked-gather": (
        lambda i, j, k: te.if_then_else(i < j, A[i, k] * B[ORDER[k], j], 0),
        upper * (a @ b[order]),
        0,
        False,
    ),
}


@pytest.mark.parametrize("name", TERMS)
def test_operands_are_stored_only_where_that_is_safe(name):
    term, expected, packed, is_product = TERMS[name]
    k = te.reduce_axis((0, 24))
    C = te.compute((20, 20), lambda i, j: te.sum(term(i, j, k), axis=k))
    schedules = {target: kg.auto_schedule(C, target) for target in ("c", "sim")}
    assert sum(stage.op.name.endswith((".panels", ".stored")) for stage in schedules["c"].stages) == packed
    assert ("as_matmul" in str(schedules["sim"])) == is_product
    for target, s in schedules.items():
        arrays = [kg.nd.array(each, kg.device(target)) for each in (a, b, scale, order, np.zeros((20, 20), "float32"))]
        kg.build(s, [*INPUTS, C], target)(*arrays)
        np.testing.assert_allclose(arrays[-1].numpy(), expected, rtol=1e-5)
