"""Every copy of a tensor has the same value, and the products that only feed a sum still fuse with it."""

import re
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from kernelgen import graph, te
from kernelgen._core.target.target import capabilities_of
from kernelgen.backends.cpu.compiler import find_compiler
from tests.jit.helpers import mapped

pytestmark = pytest.mark.filterwarnings("ignore::kernelgen.errors.KernelgenWarning")

# With a tail at every width.
X = np.random.default_rng(0).uniform(3, 5, (2, 37)).astype(np.float32)


def least_taken_away(y):
    return y - y.min(axis=1, keepdims=True)


def exact_zeros(x):
    y, z = x * 0.1, x * 0.7 + 0.3
    return [
        np.sqrt(least_taken_away(y)),
        x * 0.3 - (x * 0.3).min(axis=1, keepdims=True),
        x * 0.9 - x.min(axis=1, keepdims=True) * 0.9,
        least_taken_away(z),
        least_taken_away(np.exp(x) * 1.1),
        x * x[::-1] - x[::-1] * x,
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_value_less_itself_is_zero(target, dtype):
    x = X.astype(dtype)
    if dtype == "float64" and not capabilities_of(kg.target.Target(target)).has_float64:
        x = X
    for result, expected in zip(kg.jit(exact_zeros, target)(x), exact_zeros(x), strict=True):
        assert_array_equal(result == 0, expected == 0)
        assert_allclose(result, expected, atol=1e-3)


def test_softmax_of_huge_values(target):
    for result in kg.jit(lambda x: [kg.ops.nn.softmax(y) for y in (x * 1e10, x * 3e10 + 7e9)], target)(X):
        assert_array_equal(result, X.max(axis=1, keepdims=True) == X)


@pytest.mark.parametrize("names", ["exp log tanh erf sin cos log1p", "sinh cosh tan atan asinh exp10 log10"])
def test_a_lane_has_the_value_of_a_scalar(target, names):
    x = te.placeholder((64,), name="x")
    terms = [mapped(lambda a, name=name: getattr(te, name)(a) * a + 0.1, x) for name in names.split()]
    outputs = [te.compute(x.shape, lambda i, term=term: term[i]) for term in terms for _ in range(2)]
    s = te.create_schedule([output.op for output in outputs])
    for term, output in zip(terms, outputs[::2], strict=True):
        s[term].compute_inline()
        s[output].vectorize(s[output].split(output.op.axis[0], 4)[1])
    device = kg.device(target)
    arrays = [kg.nd.empty(64, device=device) for _ in outputs]
    kg.build(s, [x, *outputs], target)(kg.nd.array(X.ravel()[:64] - 2.9, device), *arrays)
    assert_array_equal([each.numpy() for each in arrays[::2]], [each.numpy() for each in arrays[1::2]])


def test_a_product_that_two_kernels_of_a_model_compute(target):
    values = np.tile(X, (50, 9))
    x = graph.var("x", shape=values.shape)
    y = x * graph.const(np.float32(0.1))
    built = graph.build(graph.Function([x], graph.sqrt(y - graph.min(y, keepdims=True))), target)
    model = graph.GraphModule(built["default"](kg.device(target)))
    model.run(x=values)
    assert_allclose(model.get_output(0).numpy(), np.sqrt(values * 0.1 - (values * 0.1).min()), atol=1e-5)


def by_hand(x):
    def code(ins, outs):
        builder = kg.tir.ir_builder.create()
        source, result = builder.buffer_ptr(ins[0]), builder.buffer_ptr(outs[0])
        result[0] = source[0] * source[1] - source[2]
        return builder.get()

    return te.extern((1,), [x], code)


def masked_sum(x):
    k = te.reduce_axis((0, 37))
    return te.compute((2,), lambda i: te.sum(te.if_then_else(k > i, x[i, k] * x[0, k], 0), axis=k))


FUSED = {
    "matmul": lambda x: x @ x.T,
    "stencil": lambda x: 0.25 * x[:, :-2] + 0.5 * x[:, 1:-1] + 0.25 * x[:, 2:],
    "difference": lambda x: 1 - (x * x).T,
    "math": lambda x: np.exp(x),
    "imperative": by_hand,
    "masked sum": masked_sum,
}


@pytest.mark.parametrize("case", FUSED)
def test_what_fuses(case):
    assert "fma_float32" in kg.jit(FUSED[case], "c").source(X)
    assert case == "math" or "fmaf(" in kg.jit(FUSED[case], "cuda").source(X)


def test_a_product_that_is_a_result_is_rounded():
    assert "fma" not in kg.jit(lambda x: (y := x * 0.1, y + 1), "c").source(X)


def test_a_processor_without_the_instruction_never_calls_the_library():
    compiler, target = find_compiler(), kg.target.Target("c")
    source = kg.jit(lambda x: np.exp(x @ x.T), target).source(X)
    flags = [*compiler.kernel_flags(target), *["-mno-fma", "-mno-avx512f"] * (compiler.machine == "x86_64")]
    command = [*compiler._command, *flags, "-S", "-xc", "-", "-o", "-"]
    assembly = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    assert "fma_float32" in source and not re.search(r"(call|bl)q?\s+_?fma", assembly)


@pytest.mark.needs("torch")
def test_the_backward_pass_finds_the_maximum():
    import torch

    def function(x):
        y = x * 0.1
        return y.sum(), kg.ops.max(y - 0.3, axis=1)

    x = torch.tensor(X, requires_grad=True)
    kg.torch.custom_op(kg.jit(function))(x)[1].sum().backward()
    assert_allclose(x.grad, (X.max(axis=1, keepdims=True) == X) * 0.1)
