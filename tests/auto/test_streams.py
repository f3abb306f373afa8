"""Attention and losses over a large product store no scores, however they are spelled."""

import math
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelgen as kg
from kernelgen import ops, te
from kernelgen.ops import nn

HEADS, QUERIES, KEYS, WIDTH = 4, 70, 270, 8


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def plain(q, k, v, keep=True):
    k, v = (np.repeat(x, q.shape[0] // k.shape[0], 0) for x in (k, v))
    return softmax(np.where(keep, q @ k.mT / math.sqrt(q.shape[-1]), -np.inf)) @ v


def seen(q, k, at_end=False):
    return np.tri(q.shape[-2], k.shape[-2], (k.shape[-2] - q.shape[-2]) * at_end, bool)


def after(q, k, v):
    scores = np.einsum("hid,hjd->hij", q, k)
    powers = np.exp(scores - scores.max(-1)[..., None])
    return np.einsum("hij,hjd->ihd", powers, v) / powers.sum(-1).T[..., None]


def merged_heads(q, k, v):
    q, k, v = (x.reshape(-1, HEADS, WIDTH).transpose(1, 0, 2) for x in (q, k, v))
    return (softmax(q @ k.mT) @ v).transpose(1, 0, 2).reshape(QUERIES, -1) + 1


def broadcast_groups(q, k, v):
    scores = 5 * np.tanh(q.reshape(2, 2, QUERIES, WIDTH) @ k[:2, None].mT / 5)
    return (softmax(scores) @ v[:2, None]).reshape(q.shape)


def added(q, k, v):
    return softmax(q @ k.mT + np.triu(np.full((QUERIES, KEYS), -np.inf, np.float32), 1)) @ v


def biased(q, k, v):
    return softmax(q @ k.mT + q[:, :, :1] * v[:, None, :, 0]) @ v


def by_length(q, k, v):
    lengths = (k[:, :1, :1] > 0) * 70 + 20
    return softmax(np.where(np.arange(KEYS) < lengths, q @ k.mT, -1e9)) @ v


def loss(q, k, v):
    logits, labels = q[0] @ k[0].T + v[0, :, 0], (q[1, :, 0] > 0) * 100
    top = logits.max(-1)
    return (np.log(np.exp(logits - top[:, None]).sum(-1)) + top - logits[np.arange(QUERIES), labels]).mean()


def picked(q, k, v):
    return -nn.log_softmax(q[0] @ k[0].T)[np.arange(QUERIES), (q[1, :, 0] > 0) * 100].mean()


def with_statistics(q, k, v):
    scores = q @ k.mT
    top = scores.max(-1, keepdims=True)
    powers = np.exp(scores - top)
    total = powers.sum(-1, keepdims=True)
    return powers @ v / total, np.log(total) + top


# Each with the same in NumPy, if that differs.
SPELLINGS = {
    "causal": (lambda q, k, v: nn.attention(q, k, v, causal=True), lambda q, k, v: plain(q, k, v, seen(q, k))),
    "grouped_at_end": (
        lambda q, k, v: nn.attention(q, k[:2], v[:2], causal="end"),
        lambda q, k, v: plain(q, k[:2], v[:2], seen(q, k, True)),
    ),
    "after": (after, None),
    "merged_heads": (merged_heads, None),
    "broadcast_groups": (broadcast_groups, None),
    "tril": (lambda q, k, v: plain(q, k, v, seen(q, k)), None),
    "added": (added, None),
    "biased": (biased, None),
    "by_length": (by_length, None),
    "twice": (lambda q, k, v: plain(plain(q, k, v), k, v) + plain(q, v, k), None),
    "loss": (loss, None),
    "picked": (
        picked,
        lambda q, k, v: -np.log(softmax(q[0] @ k[0].T))[np.arange(QUERIES), (q[1, :, 0] > 0) * 100].mean(),
    ),
    "logsumexp": (lambda q, k, v: ops.logsumexp(q @ k.mT, -1), lambda q, k, v: np.log(np.exp(q @ k.mT).sum(-1))),
    "with_statistics": (with_statistics, None),
}


def arrays(queries=QUERIES, keys=KEYS, heads=HEADS, groups=HEADS, dtype=np.float32):
    shapes = [(heads, queries, WIDTH), (groups, keys, WIDTH), (groups, keys, WIDTH)]
    return [np.random.default_rng(seed).normal(size=shape).astype(dtype) for seed, shape in enumerate(shapes)]


def check(function, in_numpy, given, target, tolerance=2e-5, **options):
    jitted = kg.jit(function, target, **options)
    results, expected = jitted(*given), (in_numpy or function)(*(x.astype(np.float64) for x in given))
    for result, wanted in zip(*((x if isinstance(x, tuple) else (x,)) for x in (results, expected)), strict=True):
        assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)
    assert ".stream(" in str(jitted.schedule(*given))
    return jitted


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_streamed(name):
    check(*SPELLINGS[name], arrays(), "c")


def test_entropy_where_the_first_tiles_are_masked_by_the_least_float():
    def entropy(q, k, v):
        scores = np.where(np.arange(KEYS) >= 200, q @ k.mT, np.finfo(np.float32).min)
        scores = scores - scores.max(-1, keepdims=True)
        logs = scores - np.log(np.exp(scores).sum(-1, keepdims=True))
        return -(np.exp(logs) * logs).sum(-1)

    check(entropy, None, arrays(16, heads=1, groups=1), "c")


def test_a_count_of_scores_includes_those_that_are_only_low():
    def counted(q, k, v):
        scores = np.where(seen(q, k), q @ k.mT, -1e4)
        return np.exp(scores - scores.max(-1, keepdims=True)).sum(-1) + (scores > -1e5).sum(-1)

    check(counted, None, arrays(16, heads=1, groups=1), "c")


def test_weights_that_are_chosen_in_one_tile_alone():
    def masked_again(q, k, v):
        keep = np.arange(k.shape[1]) <= np.arange(q.shape[1])[:, None]
        return np.where(keep, softmax(np.where(keep, q @ k.mT, -np.inf)), 0) @ v

    def on_tensors(q, k, v):
        keep = ops.arange(k.shape[1]) <= ops.arange(q.shape[1])[:, None]
        return ops.where(keep, softmax(ops.where(keep, q @ k.mT, -np.inf)), 0) @ v

    check(on_tensors, masked_again, arrays(32, 192, heads=1, groups=1), "c")
    q, k, v = (te.placeholder((1, length, WIDTH)) for length in (32, 4096, 4096))
    assert ".stream(" not in str(kg.auto_schedule(on_tensors(q, k, v), "c"))


@pytest.mark.parametrize(("queries", "heads", "groups"), [(3, 4, 1), (1, 1, 1)])
def test_cores_share_the_keys_of_few_queries(queries, heads, groups):
    function, in_numpy = SPELLINGS["grouped_at_end"]
    given = arrays(queries, 4100, heads, groups)
    assert "pieces=" in str(check(function, in_numpy, given, "c -num-cores=4").schedule(*given))


@pytest.mark.large
def test_lengths_may_be_dynamic(target):
    function, in_numpy = SPELLINGS["grouped_at_end"]
    jitted = kg.jit(function, target, dynamic={"q": {1: "queries"}, "k": {1: "keys"}, "v": {1: "keys"}})
    for queries, keys in [(70, 150), (1, 3), (33, 64), (130, 131)]:
        given = arrays(queries, keys)
        assert_allclose(jitted(*given), in_numpy(*given), rtol=2e-5, atol=2e-5)


def test_keys_beyond_the_cache_are_fetched_ahead():
    given = arrays(keys=1001)
    assert ".prefetch(" in str(check(*SPELLINGS["causal"], given, "c -l2_cache_size_bytes=32768").schedule(*given))


@pytest.mark.parametrize("queries", [2, 32])
def test_narrow_floats(queries):
    check(nn.attention, plain, arrays(queries, 600, dtype=np.float16), "c", 2e-3)


def test_the_score_of_a_label_is_equal_to_the_maximum_where_it_is_the_greatest():
    x, w = (np.random.default_rng(n).normal(size=(n, 100)).astype(np.float32) for n in (32, 200))
    jitted = kg.jit(lambda x, w, labels: nn.log_softmax(x @ w.T * 1e4)[np.arange(32), labels], "c")
    given = x, w, (x @ w.T).argmax(-1)
    assert not jitted(*given).any() and ".stream(" in str(jitted.schedule(*given))


@pytest.mark.parametrize("target", ["c", "opencl -device=cpu"])
def test_memory_is_linear_in_the_length(target):
    q, k, v = (te.placeholder((1, heads, 16384, 64)) for heads in (8, 2, 2))
    out = nn.attention(q, k, v, causal=True)
    lowered = str(kg.lower(kg.auto_schedule(out, target), [q, k, v, out]))
    shapes = re.findall(r"(?:workspace|local) \S+ \w+\[(.*)\]", lowered)
    assert shapes and max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes) <= 2**13
