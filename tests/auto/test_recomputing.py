"""Gradients over a large product take memory linear in the length, however they are spelled."""

import math

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import ops, te
from kernelgen._auto import costs
from kernelgen.ops import nn
from tests.auto.programs import define
from tests.ops.checking import normal


def by_operator(q, k, v):
    return nn.attention(q, k, v, causal=True)


def by_hand(q, k, v):
    i, j = ops.arange(q.shape[2])[:, None], ops.arange(k.shape[2])
    scores = ops.tanh(q @ ops.repeat(k, 2, 1).mT / 30) * 30
    scores = ops.where((j <= i) & (i - j < 20), scores, -np.inf)
    powers = ops.exp(scores - ops.max(scores, -1, keepdims=True))
    return powers / ops.sum(powers, -1, keepdims=True) @ ops.repeat(v, 2, 1)


def in_one_sum(q, k, v):
    scores, j = q @ ops.repeat(k, 2, 1).mT, te.reduce_axis((0, k.shape[2]), "j")
    top = ops.max(scores, -1)
    total = ops.sum(ops.exp(scores - top[..., None]), -1)

    def element(b, h, i, f):
        return te.sum(te.exp(scores[b, h, i, j] - top[b, h, i]) * v[b, h // 2, j, f] / total[b, h, i], j)

    return te.compute(q.shape, element)


def by_log_sum_exp(q, k, v):
    return ops.logsumexp(q @ ops.repeat(k, 2, 1).mT, -1)[..., None] * ops.repeat(v, 2, 1)


def by_cross_entropy(q, k, v):
    labels = (ops.abs(q[..., :1]) > 1).astype("int32")
    return ops.take_along_axis(nn.log_softmax(q @ k[0, 0].mT), labels, -1) * ops.repeat(v, 2, 1)


def with_a_temperature(q, k, v):
    return nn.softmax(q @ ops.repeat(k, 2, 1).mT * v[0, 0, 0, 0]) @ ops.repeat(v, 2, 1)


def gradients(spelling, length, features):
    def backward(q, k, v, head):
        return te.gradient(spelling(q, k, v), [q, k, v], head)

    return define(backward, *((1, heads, length, features) for heads in (4, 2, 2, 4)))


@pytest.mark.parametrize(
    ("spelling", "target", "length"),
    [
        (by_operator, "c", "n"),
        (by_hand, "c", 8192),
        (in_one_sum, "c", 8192),
        (by_log_sum_exp, "c", 8192),
        (by_cross_entropy, "c", 8192),
        (with_a_temperature, "c", 8192),
        (by_operator, "cuda -arch=sm_90", 8192),
        (by_log_sum_exp, "cuda -arch=sm_90", "n"),
    ],
)
def test_no_workspace_has_the_length_twice(spelling, target, length):
    outputs, args = gradients(spelling, length, 64)
    program = kg.lower(kg.auto_schedule(outputs, target), args)
    lines = [line.split("[", 1)[1] for line in str(program).splitlines() if line.split()[0] == "workspace"]
    sizes = [math.prod(eval(f"[{line}".replace("()", ""), {"n": 8192})) for line in lines]
    assert 0 < max(sizes) <= 4 * 8192 * 64


def check(spelling, target, monkeypatch):
    monkeypatch.setattr(costs, "LEAST_RECOMPUTED_BYTES", 0)
    monkeypatch.setattr(costs, "LEAST_GROWTH", 1)
    outputs, args = gradients(spelling, 34, 4)
    s = kg.auto_schedule(outputs, target)
    assert "share_tiles" in str(s)
    inputs, device = [normal(1, heads, 34, 4, seed=k) for k, heads in enumerate((4, 2, 2, 4))], kg.device(target)
    plain = [np.empty_like(each) for each in inputs[:3]]
    kg.build(te.create_schedule(outputs), args, "c")(*inputs, *plain)
    arrays = [kg.nd.array(each, device) for each in (*inputs, *map(np.ones_like, plain))]
    kg.build(s, args, target)(*arrays)
    for found, expected in zip(arrays[4:], plain, strict=True):
        np.testing.assert_allclose(found.numpy(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_tiles_give_the_values_of_the_plain_schedule(target, monkeypatch):
    check(by_hand, target, monkeypatch)
