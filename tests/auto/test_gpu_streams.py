"""Attention and losses over a large product on GPUs: their results, their traffic on `sim`, and their memory."""

import math
import re

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import ops, te
from kernelgen.ops import nn
from tests.auto.programs import scheduled
from tests.auto.test_gpu import HALF, Case, attention, kernels_in, run
from tests.auto.test_streams import KEYS, QUERIES, SPELLINGS, arrays, check, plain, seen, softmax

SIM = "sim -supports_async_copy=1"
BUSY = f"{SIM} -num-cores=1"
SMALL = "sim -supports_warp_shuffle=0 -max_shared_memory_per_block=16384 -max_num_threads=64"


def has_scores_in_registers(source):
    """Only the queries, the keys and the values are in shared memory, and both products use matrix instructions."""
    return len(re.findall(r"^ +shared", source, re.MULTILINE)) == 3 and source.count("multiply_float16(") == 2


def windowed(q, k, v):
    return plain(q, k, v, seen(q, k, True) & ~np.tri(QUERIES, KEYS, KEYS - QUERIES - 9, bool))


def padded(q, k, v):
    return plain(q, k, v, np.arange(KEYS) // 64 != (k[:, :1, :1] > 0))


def squared(q, k, v):
    scores = -((q[:, :, None] - k[:, None]) ** 2).sum(-1)
    return (softmax(scores)[..., None] * (q[:, :, None] - v[:, None])).sum(2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["after", "merged_heads", "biased", "loss", "with_statistics"])
def test_spellings(name):
    check(*SPELLINGS[name], arrays(), SIM)


@pytest.mark.parametrize("function", [windowed, padded])
def test_a_pipeline_skips_tiles(function):
    check(function, None, arrays(dtype=np.float16), BUSY, 4e-3)


def test_a_sum_that_is_no_matrix_product():
    check(squared, None, arrays(heads=1, groups=1), SIM)


@pytest.mark.parametrize(
    ("queries", "groups", "dtype", "target"), [(1, 1, HALF, SIM), (3, 2, HALF, SIM), (1, 4, "float32", SMALL)]
)
def test_blocks_share_the_keys_of_few_queries(queries, groups, dtype, target):
    given = arrays(queries, 1100, groups=groups, dtype=dtype)
    jitted = check(nn.attention, plain, given, target, 2e-3 if dtype == HALF else 2e-5)
    assert "pieces=" in str(jitted.schedule(*given))


def test_blocks_share_a_cache_that_may_grow():
    jitted = kg.jit(nn.attention, SIM, dynamic={"k": {1: "keys"}, "v": {1: "keys"}})
    for keys in (300, 3):
        given = arrays(4, keys, groups=1)
        np.testing.assert_allclose(jitted(*given), plain(*given), atol=2e-5)
    assert "pieces=" in str(jitted.schedule(*given))


def test_the_heads_of_a_group_fill_a_matrix_together():
    specs = [(8, 3, 32, HALF), (2, 200, 32, HALF), (2, 200, 32, HALF)]
    assert has_scores_in_registers(run(Case(nn.attention, specs, plain), SIM)[0].get_source())


def test_lengths_may_be_dynamic():
    function, in_numpy = SPELLINGS["grouped_at_end"]
    jitted = kg.jit(function, SIM, dynamic={"q": {1: "queries"}, "k": {1: "keys"}, "v": {1: "keys"}})
    for queries, keys in [(70, 150), (1, 3), (33, 64)]:
        given = arrays(queries, keys, dtype=np.float16)
        np.testing.assert_allclose(jitted(*given), in_numpy(*(x.astype(float) for x in given)), atol=3e-3)


@pytest.mark.parametrize("dtype", ["float32", HALF])
def test_a_deep_product_is_taken_in_steps(dtype):
    def in_numpy(x, w):
        return np.log(np.exp(x @ w.T / 32).sum(-1))

    case = Case(lambda x, w: ops.logsumexp(x @ w.T / 32, -1), [(40, 520, dtype), (110, 520, dtype)], in_numpy)
    module, _ = run(case, SIM)
    assert kernels_in(module) == 1 and "depth_block" in module.get_source()


def test_the_score_of_a_label_is_equal_to_the_maximum_where_it_is_the_greatest():
    x, w = (np.random.default_rng(n).normal(size=(n, 100)).astype(np.float32) for n in (32, 200))
    jitted = kg.jit(lambda x, w, labels: nn.log_softmax(x @ w.T * 1e4)[np.arange(32), labels], SIM)
    given = x, w, (x @ w.T).argmax(-1)
    assert not jitted(*given).any() and ".stream(" in str(jitted.schedule(*given))


@pytest.mark.parametrize("dtype", ["float32", HALF])
def test_loads_are_wide_and_free_of_bank_conflicts(dtype):
    module, profile = run(Case(nn.attention, [(1, 128, 32, dtype)] * 3, attention), BUSY, kg.testing.profile)
    read = [access for access in profile.accesses if access.tensor in "xyz"]
    assert profile.bank_conflicts == 0 and {access.width for access in read} == {16}, profile
    assert kernels_in(module) == 1 and has_scores_in_registers(module.get_source()) == (dtype == HALF)


def test_a_causal_mask_saves_the_loads_of_the_keys_that_it_hides():
    def loaded(causal):
        def oracle(q, k, v):
            return plain(q, k, v, seen(q, k) | (not causal))

        case = Case(lambda *x: nn.attention(*x, causal=causal), [(1, 256, 16, HALF)] * 3, oracle)
        return sum(a.bytes for a in run(case, SIM, kg.testing.profile)[1].accesses if a.tensor == "y")

    assert loaded(True) < 0.85 * loaded(False)


@pytest.mark.parametrize("target", ["cuda -arch=sm_90", "opencl -device=mali", "vulkan", "metal", "rocm"])
def test_memory_is_linear_in_the_length(target):
    q, k, v = (te.placeholder((1, heads, 16384, 64)) for heads in (8, 2, 2))
    out = nn.attention(q, k, v, causal=True)
    lowered = str(kg.lower(kg.auto_schedule(out, target), [q, k, v, out]))
    shapes = re.findall(r"(?:workspace|local|shared) \S+ \w+\[(.*)\]", lowered)
    assert shapes and max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes) <= 2**14


def test_long_attention_is_one_kernel():
    s, args = scheduled("cuda -arch=sm_90", nn.attention, *[(16, 4096, 128, HALF)] * 3)
    lowered = str(kg.lower(s, args))
    assert lowered.count("kernel ") == 1 and "workspace" not in lowered


@pytest.mark.needs("cuda")
@pytest.mark.parametrize("dtype", ["float32", HALF])
def test_results_on_cuda(dtype):
    spelling = (padded, None) if dtype == HALF else SPELLINGS["grouped_at_end"]
    check(*spelling, arrays(dtype=dtype), "cuda", 4e-3 if dtype == HALF else 2e-5)


def test_results_through_opencl_without_shuffles_or_tensor_cores():
    check(padded, None, arrays(), "opencl -device=mali")
