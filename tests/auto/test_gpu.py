"""The rules for GPUs: their results, their traffic on `sim`, and that no target refuses them."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import kernelgen as kg
from kernelgen import te
from kernelgen.ops import nn
from tests.auto import random_programs
from tests.auto.programs import blur, repeated, scheduled

HALF, BFLOAT = "float16", "bfloat16"
PRODUCTS = ("matmul", "convolution", "attention")


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def layer_norm(x, gamma, beta):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gamma + beta


def attention(q, k, v):
    return softmax(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])) @ v


def convolution(x, w, pattern="nchwuv,fcuv->nfhw", axes=(2, 3)):
    padded = np.pad(x, [(int(axis in axes),) * 2 for axis in range(4)])
    return np.einsum(pattern, sliding_window_view(padded, (3, 3), axes), w, optimize=True)


class Case(NamedTuple):
    function: object
    specs: list
    # In NumPy, where the function itself does not work there.
    oracle: object = None
    kernels: int = 1
    # The widest access to each argument that is not tiny, in bytes.
    width: int = 16


def product(x, y):
    return x @ y


ALIGNED = {
    "chain": Case(lambda x, y: (x * y + 1) * x, [(16, 512), (16, 512)]),
    "bias": Case(lambda x, y: x + y, [(32, 256, HALF), (256, HALF)]),
    "transpose": Case(lambda x, y: x.T + y, [(64, 128), (128, 64)]),
    "transpose-halves": Case(lambda x: x.T, [(64, 128, HALF)]),
    "transpose-bytes": Case(lambda x: x.T, [(128, 256, "uint8")]),
    "channels-last": Case(lambda x: x.transpose(0, 2, 3, 1), [(2, 64, 4, 16)]),
    "sum-rows": Case(lambda x: x.sum(axis=1), [(16, 1024)]),
    "sum-short-rows": Case(lambda x: x.sum(axis=1), [(64, 32)]),
    "sum-columns": Case(lambda x: x.sum(axis=0), [(512, 128)], kernels=2),
    "sum-all": Case(lambda x: x.sum(), [(64, 1024)], kernels=2),
    "argmax": Case(lambda x: x.argmax(axis=1), [(16, 512)]),
    "matrix-vector": Case(product, [(32, 512), (512,)]),
    "softmax": Case(nn.softmax, [(8, 1024)], softmax),
    "softmax-short": Case(nn.softmax, [(128, 64)], softmax),
    "softmax-columns": Case(lambda x: nn.softmax(x, axis=0), [(128, 64)], lambda x: softmax(x, 0)),
    "layer-norm": Case(nn.layer_norm, [(8, 768), (768,), (768,)], layer_norm),
    "matmul": Case(lambda x, y, z: abs(x @ y + z), [(64, 64), (64, 128), (128,)]),
    "matmul-transposed": Case(lambda x, y: x.T @ y.T, [(64, 64), (64, 64)]),
    "matmul-deep": Case(product, [(16, 2048), (2048, 16)], kernels=2),
    "matmul-halves": Case(lambda x, y, z: x @ y + z, [(64, 128, HALF), (128, 128, HALF), (128, HALF)]),
    "matmul-halves-transposed": Case(lambda x, y: x.T @ y.T, [(96, 32, HALF), (32, 96, HALF)]),
    "matmul-bfloats": Case(product, [(2, 32, 64, BFLOAT), (2, 64, 64, BFLOAT)]),
    "convolution": Case(lambda x, w: nn.conv2d(x, w, padding=1), [(1, 8, 8, 16), (16, 8, 3, 3)], convolution, width=4),
    "convolution-halves": Case(
        lambda x, w: nn.conv2d(x, w, padding=1, layout="NHWC"),
        [(1, 4, 16, 32, HALF), (3, 3, 32, 32, HALF)],
        lambda x, w: convolution(x, w, "nhwcuv,uvcf->nhwf", (1, 2)),
    ),
    "attention": Case(nn.attention, [(1, 32, 32), (1, 64, 32), (1, 64, 32)], attention, width=4),
    "attention-halves": Case(
        nn.attention, [(1, 32, 32, HALF), (1, 64, 32, HALF), (1, 64, 32, HALF)], attention, width=8
    ),
}
ODD = {
    "stencils": Case(repeated(blur, 3), [(45, 150)]),
    "matmul-primes": Case(product, [(37, 41), (41, 67)]),
    "matmul-halves-primes": Case(product, [(37, 71, HALF), (71, 67, HALF)]),
    "matmul-halves-deep": Case(product, [(17, 3001, HALF), (3001, 19, HALF)], kernels=2),
    "matmul-halves-packed": Case(product, [(9, 35, HALF), (35, 520, HALF)], kernels=2),
    "softmax-long": Case(nn.softmax, [(2, 20011)], softmax),
}


def run(case, target, call=lambda module, *arrays: module(*arrays)):
    """Checks the result. Gives the module, and what `call` does."""
    s, args = scheduled(target, case.function, *case.specs)
    module, device, rng = kg.build(s, args, target), kg.device(target), np.random.default_rng(0)
    arrays = [kg.nd.empty([int(size) for size in arg.shape], arg.dtype, device) for arg in args]
    for array in arrays[:-1]:
        array.copyfrom(rng.uniform(0, 255, array.shape) if array.dtype == "uint8" else rng.standard_normal(array.shape))
    outcome = call(module, *arrays)
    expected = (case.oracle or case.function)(*(array.numpy().astype(np.float64) for array in arrays[:-1]))
    tolerance = {HALF: 2e-3, BFLOAT: 8e-3}.get(args[-1].dtype, 2e-5) * max(np.abs(expected).max(), 1e-3)
    np.testing.assert_allclose(arrays[-1].numpy().astype(np.float64), expected, rtol=0, atol=tolerance)
    return module, outcome


def has_tensor_cores(module):
    return bool(re.search(r"multiply_b?float16\(", module.get_source()))


def kernels_in(module):
    return len(re.findall(r"^ +kernel ", module.get_source(), re.MULTILINE))


@pytest.mark.parametrize("name", ALIGNED)
def test_accesses_are_wide_coalesced_and_free_of_bank_conflicts(name):
    case = ALIGNED[name]
    module, profile = run(case, "sim", kg.testing.profile)
    assert (profile.excess_sectors, profile.bank_conflicts) == (0, 0), profile
    assert min(access.width for access in profile.accesses if access.tensor in "xyz") >= case.width, profile
    assert kernels_in(module) == case.kernels
    assert ("workspace" in module.get_source()) == (case.kernels > 1)
    assert has_tensor_cores(module) == (name.startswith(PRODUCTS) and case.specs[0][-1] in (HALF, BFLOAT))


@pytest.mark.parametrize(("dtype", "depth"), [("float32", 32), (HALF, 128)])
def test_the_tiles_of_a_busy_device_are_large_and_have_no_conflicts_either(dtype, depth):
    case = Case(product, [(128, depth, dtype), (depth, 256, dtype)])
    _, profile = run(case, "sim -num-cores=1 -max_dynamic_shared_memory_per_block=232448", kg.testing.profile)
    assert (profile.excess_sectors, profile.bank_conflicts) == (0, 0), profile
    loaded = sum(access.bytes for access in profile.accesses if access.tensor in "xy")
    assert loaded <= 2 * (128 + 256) * depth * np.dtype(dtype).itemsize


@pytest.mark.parametrize("name", ["softmax", "layer-norm"])
def test_a_row_is_read_once(name):
    _, profile = run(ALIGNED[name], "sim", kg.testing.profile)
    assert sum(access.bytes for access in profile.accesses if access.tensor == "x") == 4 * np.prod(
        ALIGNED[name].specs[0]
    )


@pytest.mark.parametrize("name", ODD)
def test_odd_sizes(name):
    module, _ = run(ODD[name], "sim")
    assert kernels_in(module) == ODD[name].kernels
    assert has_tensor_cores(module) == ("halves" in name)


@pytest.mark.needs("cuda")
@pytest.mark.parametrize("name", ALIGNED | ODD)
def test_results_on_cuda(name):
    run((ALIGNED | ODD)[name], "cuda")


@pytest.mark.needs("cuda")
@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_the_largest_tiles_on_cuda(arch):
    run(Case(product, [(130, 200, HALF), (200, 264, HALF)]), f"cuda -arch={arch} -num-cores=1")


@pytest.mark.parametrize("name", ["transpose", "sum-columns", "softmax", "matmul-halves", "attention"])
def test_results_through_opencl_without_shuffles_or_tensor_cores(name):
    run(ALIGNED[name], "opencl -device=mali")


@pytest.mark.parametrize("shape", [(2**19,), (2**16, 2), (te.var("n"),)], ids=str)
def test_long_sums_are_added_in_blocks(shape):
    x = te.placeholder(shape, name="x")
    total, values = x.sum(axis=0), np.full((2**16, 2) if len(shape) > 1 else 2**19, 0.1, np.float32)
    # With one core and few threads, each would have thousands of terms.
    target, device = "sim -num-cores=1 -max_num_threads=32", kg.device("sim")
    result = kg.nd.empty(values.shape[1:], "float32", device)
    kg.build(kg.auto_schedule(total, target), [x, total], target)(kg.nd.array(values, device), result)
    np.testing.assert_allclose(result.numpy(), values.sum(axis=0, dtype=np.float64), rtol=2e-6)


SMALL_DEVICES = [
    "sim -num-cores=1",
    "sim -num-cores=4 -max_num_threads=256 -supports_warp_shuffle=0",
    "sim -max_num_threads=64 -max_shared_memory_per_block=4096",
    "sim -max_num_threads=24 -max_shared_memory_per_block=256",
    "sim -max_block_size=64,2,1 -max_grid_size=50,500,65535",
]


@pytest.mark.parametrize("size", [0, 1, 3000, 70_000])
def test_a_small_grid_takes_any_size_and_launches_few_idle_blocks(size):
    target, device = "sim -max_num_threads=32 -max_grid_size=50,4,65535", kg.device("sim")
    s, args = scheduled(target, lambda x: x + 1, ("n",))
    assert "nparts" in s.as_python()
    x, result = np.arange(size, dtype=np.float32), kg.nd.empty((size,), "float32", device)
    kg.build(s, args, target)(kg.nd.array(x, device), result)
    np.testing.assert_array_equal(result.numpy(), x + 1)


@pytest.mark.parametrize("seed", range(15))
def test_random_programs_are_right_within_any_limits(seed):
    target = SMALL_DEVICES[seed % len(SMALL_DEVICES)]
    random_programs.check(seed, target, target)
