"""Calling a module, and what is refused before anything runs."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelgen as kg
from kernelgen import te
from kernelgen._runtime.devices import timing
from tests.runtime.programs import add_and_reverse, build, check_add_and_reverse


@pytest.fixture
def add(target):
    n = te.var("n")
    A, B = te.placeholder((n, 3), name="A"), te.placeholder((n, 3), name="B")
    C = te.compute((n, 3), lambda i, j: A[i, j] + B[i, j], name="C")
    return build([C], [A, B, C], target, name="add")


@pytest.fixture
def ones(device):
    return lambda shape=(4, 3), dtype="float32": kg.nd.array(np.ones(shape, dtype), device)


def elsewhere(device):
    return kg.device("sim") if device == kg.cpu() else kg.cpu()


def fill(dtype, target):
    x = te.var("x", dtype)
    B = te.compute((1,), lambda i: x, name="B")
    return build([B], [x, B], target)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ones: [], "add(A, B, C) takes 3 arguments, but was given 2."),
        (lambda ones: [ones(dtype="int32")], "add: argument 2 (B) must have dtype float32, but has int32."),
        (lambda ones: [ones((12,))], "argument 2 (B) must have rank 2, but has shape (12,)."),
        (lambda ones: [ones((4, 2))], "argument 2 (B) must have shape (4, 3), but has (4, 2)."),
        (lambda ones: [ones((1, 3))], "must have shape (4, 3), but has (1, 3). n is 4, from axis 0 of A."),
        (lambda ones: [ones().copyto(elsewhere(ones().device))], "(0), but the module runs on"),
        (lambda ones: [1.0], "argument 2 (B) must be an NDArray"),
    ],
)
def test_a_wrong_array_is_named_and_nothing_runs(add, ones, spoil, message):
    add(ones(), ones(), ones())
    result = ones()
    with pytest.raises(kg.ArgumentError, match=re.escape(message)):
        add(ones(), *spoil(ones), result)
    assert (result.numpy() == 1).all()


def test_inputs_may_be_one_array_but_an_output_may_not(add, ones):
    a, c = ones(), ones()
    add(a, a, c)
    with pytest.raises(kg.ArgumentError, match=re.escape("argument 3 (C) is written, and overlaps argument 2 (B)")):
        add(a, c, c)
    assert (c.numpy() == 2).all()
    nothing = ones((0, 3))
    add(nothing, nothing, nothing)


def test_sizes_are_solved_from_shapes_and_scalars(target, ones):
    n, k = te.var("n"), te.var("k")
    A = te.placeholder((2 * n + k,), name="A")
    B = te.compute((2,), lambda i: n + i, name="B")
    module, b = build([B], [k, A, B], target), ones((2,), "int32")
    for given, expected in [(1, 3), (3, 2), (7, 0)]:
        module(given, ones((7,)), b)
        assert b.numpy().tolist() == [expected, expected + 1]
    with pytest.raises(kg.ArgumentError, match=r"must have shape \(6,\), but has \(7,\).*k is 2, as passed"):
        module(2, ones((7,)), b)
    with pytest.raises(kg.ArgumentError, match="would make the size n negative"):
        module(9, ones((7,)), b)


def test_a_call_is_not_asked_for_an_array_of_negative_size(target, ones):
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute((A.shape[0] - 4,), lambda i: A[i + 4], name="B")
    module = build([B], [A, B], target)
    module(ones((4,)), ones((0,)))
    with pytest.raises(
        kg.ArgumentError, match=r"\(B\) would have a negative size, in the shape \(-2,\)\. n is 2, from"
    ):
        module(ones((2,)), ones((0,)))
    with pytest.raises(kg.ArgumentError, match=r"\(B\) must have shape \(1,\), but has \(0,\)"):
        module(ones((5,)), ones((0,)))


def test_a_size_may_exceed_the_type_of_its_variable(target, device):
    A = te.placeholder((te.var("n", "int8"),), name="A")
    B = te.compute(A.shape, lambda i: A[i] + 1, name="B")
    b = kg.nd.empty((300,), device=device)
    build([B], [A, B], target)(kg.nd.array(np.arange(300, dtype="float32"), device), b)
    assert_array_equal(b, np.arange(1, 301))


def test_a_vector_argument_may_come_with_a_trailing_axis(target, device, ones):
    A = te.placeholder((5,), "float32x2", name="A")
    B = te.compute((5,), lambda i: A[i] + A[i], name="B")
    module, b = build([B], [A, B], target), kg.nd.empty((5,), "float32x2", device)
    module(ones((5, 2)), b)
    assert_array_equal(b.numpy(), np.full((5, 2), 2, "float32"), strict=True)
    with pytest.raises(kg.ArgumentError, match="must have dtype float32x2"):
        module(ones((5, 4)), b)


@pytest.mark.parametrize(
    ("dtype", "accepted", "refused"),
    [
        ("bool", [True, np.False_, 1], [2, 1.0]),
        ("int8", [-128, np.int64(127), True, te.const(5)], [128, np.uint8(200), 1.0, "1", None, np.ones(1, "int8")]),
        ("uint64", [2**64 - 1, np.int8(0)], [-1, 2**64]),
        ("float16", [0.1, 65519, np.float32(1e-7)], [65520.0]),
        ("bfloat16", [1.005859375, ml_dtypes.bfloat16(3)], [1e39]),
        ("float32", [0.1, -0.0, 7, np.nan, -np.inf, np.float64(1e-40)], [1e39, 10**400, 1j]),
        ("float64", [np.pi, 2e50, np.float16(0.5)], [10**400]),
    ],
)
def test_scalars_are_checked_against_their_variable(target, device, dtype, accepted, refused):
    module, b = fill(dtype, target), kg.nd.empty((1,), dtype, device)
    for value in accepted:
        module(value, b)
        assert b.numpy().tobytes() == np.array([getattr(value, "value", value)]).astype(dtype).tobytes()
    for value in refused:
        with pytest.raises(kg.ArgumentError, match=rf"argument 1 \(x\) .*{dtype}"):
            module(value, b)


def test_an_index_from_data_raises_at_the_next_synchronisation(target, device, ones):
    A, ids = te.placeholder((3,), name="A"), te.placeholder((2,), "int32", name="ids")
    B = te.compute((2,), lambda i: A[ids[i]], name="B")
    module, b = build([B], [A, ids, B], target), ones((2,))
    module(ones((3,)), kg.nd.array(np.array([0, 3], "int32"), device), b)
    with pytest.raises(kg.ArgumentError, match=r"\bA\b"):
        device.sync()
    module(ones((3,)), ones((2,), "int32"), b)
    assert b.numpy().tolist() == [1, 1]


def test_a_module_for_a_larger_device_is_refused_before_its_driver_sees_it():
    device = kg.opencl()
    count = device.max_shared_memory_per_block // 4 + 1
    A = te.placeholder((count,), name="A")
    k = te.reduce_axis((0, count), "k")
    B = te.compute((1,), lambda i: te.sum(A[k], axis=k), name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("blockIdx.x"))
    s[s.cache_read(A, "shared", [B])].compute_at(s[B], B.op.axis[0])
    module = kg.build(s, [A, B], f"opencl -max_shared_memory_per_block={8 * count}")
    with pytest.raises(kg.DeviceError, match=f"needs {4 * count:,} bytes of shared memory"):
        module(kg.nd.empty((count,), device=device), kg.nd.empty((1,), device=device))


def test_a_module_gives_its_function_and_its_source(target, device):
    module = add_and_reverse(target)
    check_add_and_reverse(module[module.entry_name], device)
    assert module.get_source() == module.imported_modules[0].get_source() != ""
    with pytest.raises(kg.ArgumentError, match=r"no function 'g'\. It has 'f'"):
        module["g"]
    with pytest.raises(kg.ArgumentError, match="has no 'ptx' form"):
        module.get_source("ptx")


def test_time_evaluator_runs_the_function(add, device, ones):
    c = ones()
    result = add.time_evaluator("add", device, number=2, repeat=3)(ones(), ones(), c)
    assert (c.numpy() == 2).all()
    assert result.median == sorted(result.results)[1]
    with pytest.raises(kg.ArgumentError, match="number must be"):
        add.time_evaluator("add", device, number=0)
    with pytest.raises(kg.ArgumentError, match=r"times \w+\(0\), but an argument is on"):
        add.time_evaluator("add", elsewhere(device))(ones(), ones(), c)


def test_timing_leaves_out_the_first_call_and_fills_the_least_time(monkeypatch):
    costs = []
    monkeypatch.setattr("kernelgen._runtime.devices.backend.perf_counter", lambda: sum(costs))
    measure = timing.evaluator(lambda: costs.append(0.25 if costs else 64), kg.cpu(), 1, 2, min_repeat_ms=10_000)
    result = measure()
    assert (result.results, result.mean, result.min, result.std) == ((0.25, 0.25), 0.25, 0.25, 0)
    assert len(costs) > 2 * 40


def test_convert_makes_constants():
    three, [half], name = kg.runtime.convert((3, [0.5], "x"))
    assert (three.dtype, three.value, half.dtype, half.value, name) == ("int32", 3, "float32", 0.5, "x")
