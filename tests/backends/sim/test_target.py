"""The simulator as users meet it: a target and a device like any other."""

import ast
import pathlib

import numpy as np
import pytest

import kernelgen as kg
from examples.gpu_matmul import matmul
from kernelgen import te
from kernelgen.backends import sim

SIM = kg.device("sim")


def on_blocks(output, *inputs):
    s = te.create_schedule(output.op)
    s[output].bind(output.op.axis[0], te.thread_axis("blockIdx.x"))
    return kg.build(s, [*inputs, output], "sim")


def test_it_has_the_limits_of_a_gpu():
    assert (SIM.warp_size, SIM.max_threads_per_block, SIM.max_shared_memory_per_block) == (32, 1024, 48 * 1024)
    assert kg.runtime.enabled("sim")
    assert not kg.device("sim", 1).exist


@pytest.mark.parametrize("shape", [(64, 64, 64), (65, 30, 17)])
def test_a_shared_memory_matmul(shape):
    m, n, k = shape
    function = kg.build(*matmul(te.size_var("m"), n, k), "sim")
    a, b = (np.random.default_rng(0).integers(-9, 9, size).astype(np.float32) for size in [(m, k), (k, n)])
    args = kg.nd.array(a, SIM), kg.nd.array(b, SIM), kg.nd.empty((m, n), device=SIM)
    assert function.time_evaluator(function.entry_name, SIM, number=1)(*args).mean > 0
    np.testing.assert_array_equal(args[2].numpy(), a @ b)
    assert "barrier()" in function.get_source()


def test_a_size_that_outgrows_its_variable_is_exact_as_an_index_and_wraps_as_a_value():
    n = te.size_var("n", "int8")
    A = te.placeholder((n,), "int8", name="A")
    function = on_blocks(te.compute((n,), lambda i: A[i] + n), A)
    b = kg.nd.empty(200, "int8", SIM)
    function(kg.nd.array(np.ones(200, np.int8), SIM), b)
    assert (b.numpy() == 201 - 256).all()


def test_an_index_from_data_is_flagged_as_on_any_device():
    A, ids = te.placeholder((4,), name="A"), te.placeholder((2,), "int32", name="ids")
    function = on_blocks(te.compute((2,), lambda i: A[ids[i]]), A, ids)
    a, b = kg.nd.array(np.float32([1, 2, 3, 4]), SIM), kg.nd.empty(2, device=SIM)
    function(a, kg.nd.array(np.int32([3, 4]), SIM), b)
    with pytest.raises(kg.ArgumentError, match="A"):
        SIM.sync()
    assert b.numpy().tolist() == [4, 0]


def test_it_shares_no_logic_with_the_compiler():
    trees = [ast.parse(path.read_text()) for path in pathlib.Path(sim.__file__).parent.glob("*.py")]
    imported = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    paths = [name.removeprefix("kernelgen.") for name in imported if name.startswith("kernelgen.")]
    layers = {path.removeprefix("_core.").split(".")[0] for path in paths}
    assert layers == {"dtype", "ir", "origin", "printable", "target", "_runtime", "backends", "errors"}
