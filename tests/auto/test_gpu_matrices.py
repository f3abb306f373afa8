"""Automatic schedules on tensor cores behind asynchronous copies, and on dot products of bytes."""

import re

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen.ops import nn
from tests.auto.programs import scheduled
from tests.auto.test_gpu import ALIGNED, BFLOAT, HALF, Case, convolution, product, run

# With one core, the rules choose the tiles of a busy device.
SIM = "sim -supports_async_copy=1 -num-cores=1"
AMPERE = pytest.param("cuda -arch=sm_80 -num-cores=1", marks=pytest.mark.needs("cuda"), id="cuda")
SIMULATED = [pytest.param(SIM, id="sim"), AMPERE]


def widened(x, y):
    return x.astype("int32") @ y.astype("int32")


def channels_last(x, w):
    return nn.conv2d(x, w, padding=1, layout="NHWC", out_dtype="int32")


def exact(function, specs, target, oracle=None, sizes=({},), call=lambda module, *arrays: module(*arrays)):
    """Checks a function of whole numbers at some values of its named sizes. Gives the source, and what `call` does."""
    s, args = scheduled(target, function, *specs)
    module, device, rng = kg.build(s, args, target), kg.device(target), np.random.default_rng(0)
    for named in sizes:
        values = [rng.integers(-128, 128, [named.get(n, n) for n in shape]).astype(dtype) for *shape, dtype in specs]
        expected = (oracle or function)(*values)
        result = kg.nd.empty(expected.shape, args[-1].dtype, device)
        outcome = call(module, *(kg.nd.array(each, device) for each in values), result)
        np.testing.assert_array_equal(result.numpy(), expected)
    return module.get_source(), outcome


def is_deep(source):
    return bool(re.search(r"multiply_\w+\(", source) and re.search(r"wait_for_copies_[12]\(", source))


FLOATS = {
    "halves": Case(product, [(128, 256, HALF), (256, 128, HALF)]),
    "bfloats-transposed": Case(lambda x, y: x.T @ y.T, [(192, 64, BFLOAT), (32, 192, BFLOAT)]),
    "halves-narrow": Case(product, [(16, 192, HALF), (192, 16, HALF)]),
    "halves-widened": Case(lambda x, y: x.astype("float32") @ y.astype("float32"), [(32, 192, HALF), (192, 64, HALF)]),
    "convolution": ALIGNED["convolution-halves"],
}
BYTES = {
    "rows": (lambda x, y: widened(x, y.T), [(64, 384, "uint8"), (128, 384, "int8")]),
    "plain": (widened, [(128, 384, "int8"), (384, 64, "int8")]),
    "columns": (lambda x, y: widened(x.T, y), [(384, 64, "int8"), (384, 128, "uint8")]),
    "requantised": (lambda x, y: (widened(x, y) >> 12).astype("int8"), [(64, 384, "int8"), (384, 128, "int8")]),
    "convolution": (
        channels_last,
        [(1, 4, 8, 64, "uint8"), (3, 3, 64, 64, "int8")],
        lambda x, w: convolution(x.astype("int32"), w.astype("int32"), "nhwcuv,uvcf->nhwf", (1, 2)),
    ),
}


@pytest.mark.parametrize("name", FLOATS)
def test_floats_flow_through_a_deep_pipeline_without_bank_conflicts(name):
    module, profile = run(FLOATS[name], SIM, kg.testing.profile)
    assert is_deep(module.get_source())
    assert (profile.excess_sectors, profile.bank_conflicts) == (0, 0), profile


@pytest.mark.parametrize("name", BYTES)
def test_so_do_bytes(name):
    function, specs, *oracle = BYTES[name]
    source, profile = exact(function, specs, SIM, *oracle, call=kg.testing.profile)
    assert is_deep(source)
    assert (profile.excess_sectors, profile.bank_conflicts) == (0, 0), profile


@pytest.mark.needs("cuda")
@pytest.mark.parametrize("name", ["columns", "convolution"])
def test_bytes_on_cuda(name):
    function, specs, *oracle = BYTES[name]
    assert is_deep(exact(function, specs, "cuda -arch=sm_80", *oracle)[0])


SIZES = [dict(zip("mkn", each, strict=True)) for each in [(70, 400, 80), (37, 131, 67), (1, 16, 16), (2, 0, 3)]]


@pytest.mark.parametrize("where", SIMULATED)
@pytest.mark.parametrize(("dtype", "sums"), [("int8", "int32"), (HALF, "float32")])
def test_sizes_may_be_odd_and_unknown(where, dtype, sums):
    specs = [("m", "k", dtype), ("k", "n", dtype)]
    assert is_deep(exact(lambda x, y: x.astype(sums) @ y.astype(sums), specs, where, sizes=SIZES)[0])


@pytest.mark.parametrize(
    "specs",
    [
        [(37, 71, "int8"), (71, 67, "uint8")],
        [(17, 3008, "int8"), (3008, 16, "int8")],
        [(9, 35, "int8"), (35, 520, "int8")],
    ],
    ids=["primes", "in-pieces", "packed"],
)
def test_odd_products_of_bytes(specs):
    assert "multiply_int8" in exact(widened, specs, "sim -supports_async_copy=1")[0]


def test_a_convolution_of_planes_of_bytes():
    def oracle(x, w):
        return convolution(x.astype("int32"), w.astype("int32"))

    specs = [(1, 5, 7, 9, "int8"), (19, 5, 3, 3, "int8")]
    assert "multiply_int8" in exact(lambda x, w: nn.conv2d(x, w, padding=1, out_dtype="int32"), specs, SIM, oracle)[0]


def test_attention_waits_for_its_copies():
    case = ALIGNED["attention-halves"]._replace(specs=[(1, 32, 32, HALF), (1, 200, 32, HALF), (1, 200, 32, HALF)])
    assert "wait_for_copies" in run(case, SIM)[0].get_source()


def test_the_stages_fit_a_small_shared_memory():
    assert is_deep(run(FLOATS["halves"], f"{SIM} -max_shared_memory_per_block=8192")[0].get_source())


def test_blocks_that_start_together_cover_a_patch():
    s, args = scheduled("cuda -arch=sm_80", product, *[(8192, 8192, HALF)] * 2)
    assert 's[matmul].bind(patch_row, te.thread_axis("blockIdx.x"))' in s.as_python()
    assert "Launched as 8 x " in kg.build(s, args, "cuda -arch=sm_80").get_source()
    specs = [(128, 16, HALF), (16, 640, HALF)]
    assert "patch_row" in scheduled("sim", product, *specs)[0].as_python()
    run(Case(product, specs), "sim")


def test_narrowing_must_lose_nothing():
    A, B = te.placeholder((4, 4), "uint8"), te.placeholder((4, 4), "int8")
    C = widened(A, B)
    i, j = C.op.axis
    with pytest.raises(kg.ScheduleError, match="factors fit int8, int8"):
        te.create_schedule(C.op).as_matmul(C, [i], [j], dtypes=("int8", "int8"))
    _, [left], [right] = te.create_schedule(C.op).as_matmul(C, [i], [j], dtypes=("int16", "int8"))
    assert (left.dtype, right.dtype) == ("int16", "int8")


def with_zero_points(x, y):
    return (x.astype("int32") - 300) @ (y.astype("int32") + 1)


OPENCL = "opencl -device=mali -supports_integer_dot_product=1"


@pytest.mark.parametrize(
    ("where", "function", "dtypes"),
    [
        (OPENCL, widened, ("uint8", "int8")),
        pytest.param("cuda -arch=sm_75", widened, ("int8", "uint8"), marks=pytest.mark.needs("cuda")),
        pytest.param("cuda -arch=sm_80", with_zero_points, ("uint8", "int8"), marks=pytest.mark.needs("cuda")),
    ],
)
def test_dot_products_serve_where_tensor_cores_cannot(where, function, dtypes):
    assert "dp4a_" in exact(function, [(37, 71, dtypes[0]), (71, 67, dtypes[1])], where)[0]
