"""Padded products, the pragma "tensor_core" and overlapped double buffers, in schedules that are written by hand."""

import numpy as np
import pytest

import kernelgen as kg
from examples.tensor_core_matmul import matmul
from kernelgen import te

# The double is an A100, and runs the source of any architecture.
ARCHITECTURES = [
    pytest.param("sim", "float16"),
    pytest.param("sim", "bfloat16"),
    pytest.param("cuda -arch=sm_75", "float16", marks=pytest.mark.needs("cuda")),
    pytest.param("cuda -arch=sm_80", "float16", marks=pytest.mark.needs("cuda")),
    pytest.param("cuda -arch=sm_80", "bfloat16", marks=pytest.mark.needs("cuda")),
]


def whole_numbers(shape, dtype, seed=0):
    """Their sums of products are exact in float32, in any order."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(kg.nd.empty((), dtype).numpy().dtype)


def call(function, target, inputs, shape, dtype):
    device = kg.device(target)
    result = kg.nd.empty(shape, dtype, device)
    function(*(kg.nd.array(values, device) for values in inputs), result)
    return result.numpy()


@pytest.mark.parametrize(("target", "dtype"), ARCHITECTURES)
def test_tensor_cores_sum_in_float32_and_round_once(target, dtype):
    function = kg.build(*matmul(te.var("m"), te.var("n"), te.var("k"), dtype), target)
    assert f"multiply_{dtype}" in function.get_source()
    for m, n, k in [(64, 64, 96), (67, 5, 41), (3, 72, 8), (2, 2, 0)]:
        a, b = whole_numbers((m, k), dtype), whole_numbers((k, n), dtype, 1) * 7
        expected = (a.astype(np.float32) @ b.astype(a.dtype).astype(np.float32)).astype(a.dtype)
        np.testing.assert_array_equal(call(function, target, [a, b.astype(a.dtype)], (m, n), dtype), expected)


def test_padding_meets_no_infinity():
    a, b = np.ones((3, 37), np.float16), np.ones((37, 3), np.float16)
    a[1, 36] = b[36, 2] = np.inf
    np.testing.assert_array_equal(call(kg.build(*matmul(3, 3, 37), "sim"), "sim", [a, b], (3, 3), "float16"), a @ b)


@pytest.mark.parametrize(
    ("target", "dtype", "why"),
    [
        ("opencl", "float16", "the target has no matrix instructions for float16"),
        ("sim -supports_bfloat16_matrices=0", "bfloat16", "the target has no matrix instructions for bfloat16"),
        ("sim", "float32", "it does not sum products of two values of 8 or 16 bits"),
    ],
)
def test_without_tensor_cores_the_loop_stays_plain(target, dtype, why):
    with pytest.warns(
        kg.KernelgenWarning, match=f"(?s)tensor_core_matmul.py.*k.inner stays a plain loop, because {why}"
    ):
        function = kg.build(*matmul(20, 24, 40, dtype), target)
    a, b = whole_numbers((20, 40), dtype), whole_numbers((40, 24), dtype, 1)
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)
    np.testing.assert_array_equal(call(function, target, [a, b], (20, 24), dtype), expected)


def one_warp(k=16, lanes=(8, 4), pitch=8, scope="shared", rows=16):
    """A product of two plain `cache_read` tiles. The defaults suit tensor cores."""
    A, B = te.placeholder((rows, k), "float16", name="A"), te.placeholder((16, k), "float16", name="B")
    r = te.reduce_axis((0, k), name="k")
    C = te.compute((rows, 16), lambda i, j: te.sum(A[i, r].astype("float32") * B[j, r].astype("float32"), axis=r))
    s = te.create_schedule(C.op)
    tiles = [s.cache_read(operand, scope, [C]) for operand in (A, B)]
    sums = s.cache_write(C, "local")
    virtual_i, virtual_j, g, j = s[C].tile(*C.op.axis, lanes[0], 2 * lanes[1])
    t, _ = s[C].split(j, factor=2)
    for axis, tag in [(virtual_i, "vthread"), (virtual_j, "vthread"), (g, "threadIdx.y"), (t, "threadIdx.x")]:
        s[C].bind(axis, te.thread_axis(tag))
    s[sums].compute_at(s[C], t)
    outer, inner = s[sums].split(r, factor=16)
    s[sums].reorder(outer, inner, *sums.op.axis)
    s[sums].pragma(inner, "tensor_core")
    for tile in tiles:
        s[tile].compute_at(s[sums], outer)
        s[tile].storage_align(tile.op.axis[0], 8, pitch)
    return s, [A, B, C]


def run_one_warp(function, k=16, rows=16, **_):
    a, b = whole_numbers((rows, k), "float16"), whole_numbers((16, k), "float16", 1)
    np.testing.assert_array_equal(call(function, "sim", [a, b], (rows, 16), "float32"), a.astype(np.float32) @ b.T)


def test_plain_tiles_that_divide_need_no_padding():
    function = kg.build(*one_warp(k=48), "sim")
    assert "load_matrices(" in function.get_source()
    run_one_warp(function, k=48)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"k": 20}, "it holds a guard"),
        ({"lanes": (4, 8)}, "a thread's rows must depend on its lane // 4 alone"),
        ({"lanes": (4, 4)}, "do not make whole warps"),
        ({"pitch": 4}, "does not read A.shared in aligned runs"),
        ({"scope": "local"}, "plain reads of shared memory"),
        ({"rows": 24}, "must be multiples of 16"),
    ],
)
def test_a_loop_that_does_not_suit_tensor_cores_warns_and_is_right(options, why):
    with pytest.warns(kg.KernelgenWarning, match=why):
        function = kg.build(*one_warp(**options), "sim")
    run_one_warp(function, **options)


def one_warp_of_bytes(dtypes, transposed):
    """A transposed operand comes in pairs of bytes, so each lane has twice as many neighbouring results on its side."""
    shapes = [(64, 32) if each else (32, 64) for each in transposed]
    A, B = (te.placeholder(*each) for each in zip(shapes, dtypes, strict=True))
    r = te.reduce_axis((0, 64), name="k")

    def term(i, j):
        a, b = A[(r, i) if transposed[0] else (i, r)], B[(r, j) if transposed[1] else (j, r)]
        return te.sum(b.astype("int32") * a.astype("int32"), axis=r, init=2**31 - 9)

    C = te.compute((32, 32), term)
    s = te.create_schedule(C.op)
    tiles = [s.cache_read(operand, "shared", [C]) for operand in (A, B)]
    sums = s.cache_write(C, "local")
    rows, columns = 1 << transposed[0], 2 << transposed[1]
    virtual_i, virtual_j, i, j = s[C].tile(*C.op.axis, 8 * rows, 4 * columns)
    g, t, _, _ = s[C].tile(i, j, rows, columns)
    for axis, tag in [(virtual_i, "vthread"), (virtual_j, "vthread"), (g, "threadIdx.y"), (t, "threadIdx.x")]:
        s[C].bind(axis, te.thread_axis(tag))
    s[sums].compute_at(s[C], t)
    outer, inner = s[sums].split(r, factor=64)
    s[sums].reorder(outer, inner, *sums.op.axis)
    s[sums].pragma(inner, "tensor_core")
    for tile in tiles:
        s[tile].compute_at(s[sums], outer)
    return s, [A, B, C]


@pytest.mark.parametrize("where", ["sim", pytest.param("cuda -arch=sm_80", marks=pytest.mark.needs("cuda"))])
@pytest.mark.parametrize(
    ("dtypes", "transposed"),
    [
        (("int8", "int8"), (False, False)),
        (("uint8", "int8"), (False, True)),
        (("int8", "uint8"), (True, False)),
        (("uint8", "uint8"), (True, True)),
    ],
)
def test_bytes_of_either_sign_lie_either_way_and_their_sums_wrap(where, dtypes, transposed):
    function = kg.build(*one_warp_of_bytes(dtypes, transposed), where)
    assert f"multiply_{'_'.join(dict.fromkeys(dtypes))}(" in function.get_source()
    a, b = (np.random.default_rng(k).integers(0, 256, (32, 64)).astype(dtype) for k, dtype in enumerate(dtypes))
    inputs = [each.T.copy() if is_transposed else each for each, is_transposed in zip((a, b), transposed, strict=True)]
    expected = (a.astype(np.int64) @ b.T + (2**31 - 9)).astype(np.int32)
    np.testing.assert_array_equal(call(function, where, inputs, (32, 32), "int32"), expected)


def test_only_a_reduction_axis_takes_the_pragma():
    s, [_, _, C] = one_warp()
    with pytest.raises(kg.ScheduleError, match="is not a reduction axis"):
        s[C].pragma(s[C].leaf_iter_vars[-1], "tensor_core")


def test_the_next_tile_is_loaded_before_the_arithmetic_and_stored_after_it():
    loop = kg.build(*matmul(64, 64, 256), "sim").get_source().split("for k.outer")[1]
    assert (
        loop.index("= A[") < loop.index("multiply_float16") < loop.index("= A.padded.next[") < loop.index("barrier()")
    )
    source = kg.build(*matmul(64, 64, 256), "cuda -arch=sm_80").get_source().split("for (int k_outer")[1]
    assert source.index("copy_async_16(") < source.index("wait_for_copies_0();") < source.index("__syncthreads();")


X, Y = te.placeholder((2, 5, 7), name="X"), te.placeholder((7, 3), name="Y")
K = te.reduce_axis((1, 7), name="k")
REDUCTIONS = {
    "product": lambda b, i, j: te.sum(X[b, i, K] * Y[K, j], axis=K, init=1.5),
    "masked": lambda b, i, j: te.sum(X[b, i, K] * Y[K, j], axis=K, where=b + 2 < K),
    "distance": lambda b, i, j: te.sum((X[b, i, K] - Y[K, j] + 1) * (X[b, i, K] + i), axis=K),
    "tropical": lambda b, i, j: te.min(X[b, i, K] + Y[K, j] * Y[K - 1, j], axis=K),
}


def test_as_matmul_keeps_the_meaning(target):
    outputs = [te.compute((2, 5, 3), body, name=name) for name, body in REDUCTIONS.items()]
    s = te.create_schedule([output.op for output in outputs])
    for number, output in enumerate(outputs):
        b, i, j = output.op.axis
        rows = [i] if output.name == "masked" else [i, b]
        product, left, right = s.as_matmul(output, rows, [j], (4, 2, 4), transposed=(number % 2, number // 2))
        for stage in (output, product, *left, *right):
            s[stage].parallel(s[stage].op.axis[0])
    kg.testing.verify(s, [X, Y, *outputs], target)


@pytest.mark.parametrize(
    ("body", "groups", "why"),
    [
        (lambda b, i, j: X[b, i, j], (1, 2), "it is not a reduction"),
        (lambda b, i, j: te.sum(X[b, i, j] * Y[K, j], axis=K), (1, 2), "depends on both a row and a column"),
        (lambda b, i, j: te.sum(X[b, i, K] * Y[K, j], axis=K, where=i > K), (1, 2), "differs from one element"),
        (lambda b, i, j: te.sum(te.if_then_else(i < j, X[b, i, K], 0), axis=K), (1, 2), "decides whether X"),
        (REDUCTIONS["product"], (1, 1), "must be different axes"),
    ],
)
def test_as_matmul_refuses_what_is_no_product(body, groups, why):
    C = te.compute((2, 5, 3), body, name="C")
    with pytest.raises(kg.ScheduleError, match=f"(?s)test_tensor_cores.py.*{why}"):
        te.create_schedule(C.op).as_matmul(C, *([C.op.axis[position]] for position in groups))
