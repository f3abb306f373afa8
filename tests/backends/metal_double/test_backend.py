"""kernelgen's Metal back end on the double of its binding, and the checks of that double."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from tests.backends.metal_double import shaders
from tests.conformance.harness import bind, build, check, spread

pytestmark = pytest.mark.needs("metal-double")


@pytest.fixture
def binding():
    return importlib.import_module("Metal")


def increment(name="increment", threads=8):
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: A[i] + 1, name="B")
    return build(spread(B, threads=threads), [A, B], "metal", name=name)


def zeros(count=40):
    return kg.nd.array(np.zeros(count, np.float32), kg.metal())


def test_limits_come_from_the_device():
    device = kg.metal()
    assert (device.device_name, device.max_threads_per_block) == ("Metal test double", 1024)
    assert (device.max_shared_memory_per_block, device.warp_size) == (32768, 32)


def test_a_write_waits_for_the_launches_that_read_the_old_values():
    a, b = zeros(), zeros()
    increment()(a, b)
    a.copyfrom(np.full(40, 7, np.float32))
    assert set(b.numpy()) == {1}


def test_threads_queue_more_launches_than_the_queue_holds():
    module = increment()

    def work(_):
        a, b = zeros(), zeros()
        for _ in range(50):
            module(a, b)
            module(b, a)
        return set(a.numpy())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{100}] * 4


@pytest.mark.parametrize("count", [1, 4, 7])
def test_copies_of_any_size(count):
    values = np.arange(1, count + 1, dtype=np.int8)
    np.testing.assert_array_equal(kg.nd.array(values, kg.metal()).copyto(kg.metal()).numpy(), values)


def test_scalars_of_every_size_share_one_buffer():
    values = {
        te.var(f"x{k}", dtype): k + 1 for k, dtype in enumerate(["int8", "int64", "uint16", "float32", "uint8"] * 9)
    }
    B = te.compute((2,), lambda i: sum(x.astype("int64") * n for x, n in values.items()), name="B")
    check("metal", spread(B), {B: np.full(2, sum(n * n for n in values.values()))} | values)


def test_a_buffer_beyond_the_limit_is_refused():
    with pytest.raises(kg.DeviceError, match="no room"):
        kg.nd.empty((2**33,), "int8", kg.metal())


def test_a_failed_command_buffer_is_reported_once():
    A, at = te.placeholder((40,), name="A"), te.placeholder((1,), "int32", name="at")
    B = te.compute((1,), lambda i: A[at[i]], name="B")
    module = build(spread(B), [A, at, B], "metal", check_indices=False)
    module(zeros(), kg.nd.array(np.int32([40]), kg.metal()), zeros(1))
    with pytest.raises(kg.DeviceError, match="out of bounds"):
        kg.metal().sync()
    kg.metal().sync()


def test_a_compilers_error_is_reported():
    B = te.compute((1,), lambda i: kg.tir.call_extern("float32", "undeclared_name", i))
    with pytest.raises(kg.CompileError, match="undeclared_name"):
        build(spread(B), [B], "metal")(zeros(1))


def test_a_kernel_that_is_allowed_too_few_threads_is_refused(binding, monkeypatch):
    monkeypatch.setattr(binding.Pipeline, "maxTotalThreadsPerThreadgroup", lambda _: 32)
    with pytest.raises(kg.DeviceError, match="needs 64 threads per block, and Metal allows this kernel 32"):
        increment("greedy", threads=64)(zeros(), zeros())


def test_shuffles_are_refused_where_simd_groups_have_another_width(binding, monkeypatch):
    monkeypatch.setattr(binding.Pipeline, "threadExecutionWidth", lambda _: 16)
    A, k = te.placeholder((40,), name="A"), te.reduce_axis((0, 40), "k")
    B = te.compute((1,), lambda _: te.sum(A[k], axis=k), name="B")
    s = te.create_schedule(B.op)
    bind(s[B], tx=k)
    with pytest.raises(kg.DeviceError, match="SIMD-groups of 32 lanes"):
        build(s, [A, B], "metal")(zeros(), zeros(1))
    build(s, [A, B], "metal -supports_warp_shuffle=0")(zeros(), zeros(1))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("device float *p = a;", "threadgroup float *p = a;"),
        ("*reinterpret_cast<device float4 *>(a) = float4(0);", "*reinterpret_cast<thread float4 *>(a) = float4(0);"),
        ("float x = a[0];", "double x = a[0];"),
        ("a[0] = exp(a[0]);", "a[0] = erf(a[0]);"),
        ("a[0] = as_type<int>(a[0]);", "a[0] = as_type<long>(a[0]);"),
        ("a[0] = min(1, 2);", "a[0] = min(1, 2u);"),
        ("threadgroup float s[4];", "if (a[0]) { threadgroup float s[4]; }"),
    ],
)
def test_clang_refuses_what_metal_would(right, wrong):
    source = "using namespace metal; kernel void k(device float *a [[buffer(0)]]) {{ {} }}"
    shaders.check_with_clang(source.format(right))
    with pytest.raises(RuntimeError, match="error"):
        shaders.check_with_clang(source.format(wrong))
