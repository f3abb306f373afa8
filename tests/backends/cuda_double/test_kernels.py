"""The double runs a right kernel as a GPU would, and catches a wrong one."""

import numpy as np
import pytest

pytestmark = pytest.mark.needs("cuda-double")

POISON = -1
T = np.arange(64)
LANE = T % 32


@pytest.fixture
def run(cuda, load):
    """Runs a body on `int* out`, which has 65 elements, with `int zero` to hide a fault from the compilers."""

    def run_body(body, threads=64, blocks=1):
        out = cuda.mem_alloc(65 * 4)
        load("int* out, int zero", body)(out, np.int32(0), block=(threads, 1, 1), grid=(blocks, 1))
        return cuda.from_device(out, 65, np.int32)

    return run_body


def test_every_thread_of_every_block_runs(cuda, load):
    body = """
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        out[block * 105 + thread] += block * 105 + thread;
    """
    out = np.ones(24 * 105, np.int32)
    load("int* out", body)(cuda.InOut(out), block=(3, 5, 7), grid=(2, 3, 4))
    np.testing.assert_array_equal(out, np.arange(out.size) + 1)


def test_arguments_arrive_at_their_own_alignment(cuda, load):
    kernel = load(
        "signed char a, double b, short c, float d, double* __restrict__ out, long long e, int f",
        "out[0] = a; out[1] = b; out[2] = c; out[3] = d; out[4] = e; out[5] = f;",
    )
    out = np.zeros(6)
    scalars = np.int8(-1), np.float64(0.1), np.int16(-3), np.float32(0.5)
    kernel(*scalars, cuda.Out(out), np.int64(2**40), np.int32(7), block=(1, 1, 1))
    assert out.tolist() == [-1, 0.1, -3, 0.5, 2**40, 7]


def test_built_in_functions(cuda, load):
    expected = {
        "__half_as_ushort(__float2half_rn(1.00146484375f))": 0x3C02,  # A tie, which goes to even.
        "__half2float(__float2half_rn(65520.0f))": np.inf,
        "__half2float(__ushort_as_half(1))": 2.0**-24,
        "__float_as_uint(-2.0f)": 0xC0000000,
        "__longlong_as_double(__double_as_longlong(1.0) + 1)": 1 + 2.0**-52,
        "__clz(0) + __clzll(1) + __popc(7) + __popcll(~0ull)": 32 + 63 + 3 + 64,
        "min(-1, 1) + max(1ll << 40, 2ll)": 2**40 - 1,
        "rsqrtf(4.0f) + rintf(2.5f) + exp10f(2.0f)": 102.5,
    }
    body = "".join(f"out[{i}] = {value};" for i, value in enumerate(expected))
    out = np.zeros(len(expected))
    load("double* out", body, preamble="#include <cuda_fp16.h>\n")(cuda.Out(out), block=(1, 1, 1))
    assert dict(zip(expected, out, strict=True)) == expected


def test_vector_types_have_the_layout_that_cuda_gives_them(cuda, load):
    scalars = {"char": 1, "short": 2, "int": 4, "longlong": 8, "float": 4, "double": 8}
    scalars |= {f"u{name}": scalars[name] for name in ("char", "short", "int", "longlong")}
    # Both compilers must accept these.
    body = "".join(
        f"static_assert(sizeof({name}{lanes}) == {size * lanes} && alignof({name}{lanes}) == {min(size * lanes, 16)});"
        for name, size in scalars.items()
        for lanes in (2, 4)
    )
    load("", body)


def test_barriers_order_a_tree_sum(run):
    body = """
        __shared__ int s[1024];
        s[t] = t;
        for (int step = 512; step; step /= 2) {
            __syncthreads();
            if (t < step) s[t] += s[t + step];
        }
        if (t == 0) out[blockIdx.x] = s[0];
    """
    assert run(body, threads=1024, blocks=3)[:4].tolist() == [523776] * 3 + [POISON]


@pytest.mark.parametrize("step", [1, -1])
def test_missing_barrier_gives_a_wrong_value_whichever_way_data_moves(run, step):
    body = f"__shared__ int s[34]; s[t + 1] = 7; out[blockIdx.x * 32 + t] = s[t + 1 + {step}];"
    assert POISON in run(body, threads=32, blocks=2)[:64].reshape(2, 32)[:, 1:-1]


def test_memory_that_was_never_written_is_poisoned(run):
    body = """
        __shared__ int s[1];
        int local[2];
        out[blockIdx.x] = s[zero];
        s[zero] = 5;
        out[2] = local[zero];
    """
    first_block, second_block, local, untouched = run(body, threads=1, blocks=2)[:4]
    assert first_block == second_block == untouched == POISON
    assert local == -0x01010102


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("__shfl_sync(~0u, t, 3)", T - LANE + 3),
        ("__shfl_sync(~0u, t, 9, 8)", T // 8 * 8 + 1),
        ("__shfl_down_sync(~0u, t, 4)", np.where(LANE < 28, T + 4, T)),
        ("__shfl_down_sync(~0u, t, 1, 4)", np.where(T % 4 < 3, T + 1, T)),
        ("__shfl_up_sync(~0u, t, 2)", np.where(LANE >= 2, T - 2, T)),
        ("__shfl_xor_sync(~0u, t, 5)", T ^ 5),
        ("__shfl_xor_sync(~0u, (long long)t << 40, 1) >> 40", T ^ 1),
        ("__shfl_xor_sync(~0u, t + 0.5, 1) * 2", (T ^ 1) * 2 + 1),
        ("__shfl_xor_sync(t & 16 ? 0xffff0000 : 0xffff, t, 1)", T ^ 1),
        ("t % 32 < 4 ? __shfl_down_sync(0xf, t, 1) : 0", np.select([LANE < 3, LANE == 3], [T + 1, POISON])),
    ],
)
def test_shuffles(run, value, expected):
    np.testing.assert_array_equal(run(f"out[t] = {value};")[:64], expected)


def test_shuffle_from_a_lane_that_does_not_exist_is_poisoned(run):
    assert run("out[t] = __shfl_down_sync(~0u, t, 1);", threads=3)[:3].tolist() == [1, 2, POISON]


def test_aligned_vectors_move_between_all_kinds_of_memory(run):
    body = """
        __shared__ __align__(16) int s[64];
        __align__(16) int local[4];
        *(int4*)local = make_int4(4 * t, 4 * t + 1, 4 * t + 2, 4 * t + 3);
        *(int4*)(s + 4 * t) = *(int4*)local;
        *(int4*)(out + 4 * t) = *(int4*)(s + 4 * t);
    """
    np.testing.assert_array_equal(run(body, threads=16)[:64], T)


def test_atomics_update_and_give_the_old_value(run):
    body = """
        if (t == 0) for (int i = 0; i < 9; ++i) out[i] = 5;
        __syncthreads();
        atomicAdd(out, t), atomicAdd(out + 1, -t), atomicMin(out + 2, -t), atomicMax(out + 3, t);
        atomicAnd(out + 4, 6), atomicOr(out + 5, t), atomicXor(out + 6, t == 9);
        if (atomicCAS(out + 7, 5, 0) == 5) out[9] = atomicExch(out + 8, 2147483647), atomicAdd(out + 8, 1);
    """
    assert run(body)[:10].tolist() == [2021, -2011, -63, 63, 4, 63, 4, 0, -(2**31), 5]


def test_dynamic_shared_memory_has_the_size_of_the_launch(cuda, load, take_cuda_fault):
    kernel = load("int* out", "extern __shared__ int s[]; s[t] = t; __syncthreads(); out[t] = s[63 - t];")
    out = np.zeros(64, np.int32)
    kernel(cuda.Out(out), block=(64, 1, 1), shared=256)
    np.testing.assert_array_equal(out, T[::-1])
    kernel(cuda.mem_alloc(256), block=(64, 1, 1), shared=255)
    assert b"out of bounds, in thread (63, 0, 0)" in take_cuda_fault()


SHARED = "__shared__ __align__(16) int s[64], next[64]; next[t] = 0; "
WIDE = "struct __align__(16) Wide { short lanes[8]; }; "


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[t + 2] = 1;", r"ILLEGAL_ADDRESS: k: write of 4 bytes .* thread \(63, 0, 0\) of block \(0, 0, 0\)"),
        ("out[t] = out[t - 1];", r"ILLEGAL_ADDRESS: k: read of 4 bytes .* thread \(0, 0, 0\)"),
        ("((char*)out)[260] = 1;", "write of 1 bytes"),
        ("out[0] = ((int4*)out)[16].w;", "read of 4 bytes"),
        ("((int4*)out)[16] = make_int4(1, 2, 3, 4);", "write of 16 bytes"),
        ("*(int*)(long long)zero = 1;", "write of 4 bytes at 0 "),
        (SHARED + "s[t + 1] = 1;", "ILLEGAL_ADDRESS"),
        (SHARED + "*(int2*)(s + 2 * t) = make_int2(1, 2);", r"write of 8 bytes .* thread \(32, 0, 0\)"),
        ("int local[4] = {}; out[t] = local[t];", r"array index out of bounds on line 1, in thread \(4, 0, 0\)"),
        ("*(float4*)(out + 2) = make_float4(1, 2, 3, 4);", "MISALIGNED_ADDRESS"),
        ("int2 v = *(int2*)(out + 1); out[0] = v.x;", "MISALIGNED_ADDRESS"),
        (SHARED + "*(int4*)(s + 1 + zero) = make_int4(1, 2, 3, 4);", "MISALIGNED_ADDRESS"),
        (WIDE + "*(Wide*)out = *(Wide*)(out + 6);", "MISALIGNED_ADDRESS"),
        ("if (t < 63) __syncthreads();", r"barrier on line 1 is not reached, in thread \(63, 0, 0\)"),
        ("if (t < 32) __syncthreads();\n else __syncthreads();", "barrier on line 1 is not reached"),
        ("for (int i = 0; i < 1 + t / 32; ++i) __syncthreads();", "barrier on line 1 is not reached"),
        ("out[t] = __shfl_sync(0xffff, t, 0);", r"leaves its caller out of the mask, in thread \(16, 0, 0\)"),
        ("if (t < 8) out[t] = __shfl_sync(~0u, t, 0); __syncthreads();", "not every lane in the mask"),
        ("out[t] = __shfl_sync(t ? ~0u : 3, t, 0);", "not every lane in the mask"),
        ("out[t] = __shfl_sync(~0u, t, 0, 3 + zero);", "has a width of 3"),
        ("out[t] = 2147483647 + t;", "signed overflow"),
        ("out[t] = t / zero;", "undefined integer division"),
        ("out[t] = 1u << t;", "shift count out of range"),
    ],
)
def test_faults(cuda, run, take_cuda_fault, body, message):
    with pytest.raises(cuda.Error, match=message):
        run(body)
    assert take_cuda_fault()


def test_a_fault_surfaces_late_and_lasts_until_it_is_taken(cuda, load, run, take_cuda_fault):
    load("int* out", "out[1] = 0;")(cuda.mem_alloc(4), block=(1, 1, 1))
    for later_call in (cuda.Context.synchronize, lambda: cuda.mem_alloc(4)):
        with pytest.raises(cuda.Error, match="ILLEGAL_ADDRESS"):
            later_call()
    assert b"out of bounds" in take_cuda_fault()
    np.testing.assert_array_equal(run("__syncthreads(); out[t] = t;")[:64], T)


def test_freed_memory_is_out_of_bounds(cuda, load, take_cuda_fault):
    kernel = load("int* out", "out[0] = 0;")
    memory = cuda.mem_alloc(4)
    address = np.uintp(int(memory))
    memory.free()
    kernel(address, block=(1, 1, 1))
    assert b"out of bounds" in take_cuda_fault()
