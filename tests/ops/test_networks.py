"""Operators together, through `kg.jit` and its schedules."""

import types

import numpy as np

import kernelgen as kg
from kernelgen import ops
from kernelgen.ops import nn
from tests.ops.checking import assert_close, integers, normal
from tests.ops.functional import NUMPY

F = types.SimpleNamespace(**NUMPY)


def test_a_convolutional_block(target):
    def block(image, w):
        x = nn.relu(nn.conv2d(image / np.float32(255), w, padding=1))
        return nn.log_softmax(nn.global_avg_pool(nn.max_pool2d(x, 3, 2, 1)).squeeze((2, 3)))

    image, w = integers(2, 3, 9, 9, low=0, high=256, dtype="uint8"), normal(5, 3, 3, 3)
    x = F.relu(F.conv2d(np.float32(image / 255), w, padding=1))
    expected = F.log_softmax(F.max_pool2d(x, 3, 2, 1).mean((2, 3)), -1)
    assert_close(kg.jit(block, target)(image, w), expected, "scores")


def test_a_transformer_block(target):
    def block(tokens, table, w):
        x = nn.layer_norm(table[tokens])
        q, k, v = (part.reshape(-1, 2, 4).swapaxes(0, 1) for part in ops.split(x @ w, 3, -1))
        return x + nn.gelu(nn.attention(q, k, v, causal=True).swapaxes(0, 1).reshape(x.shape))

    tokens, table, w = integers(5, low=0, high=11), normal(11, 8), normal(8, 24) / 3
    x = F.layer_norm(table[tokens], (8,))
    q, k, v = (part.reshape(-1, 2, 4).swapaxes(0, 1) for part in np.split(x @ w, 3, -1))
    expected = x + F.gelu(F.scaled_dot_product_attention(q, k, v, is_causal=True).swapaxes(0, 1).reshape(x.shape))
    assert_close(kg.jit(block, target)(tokens, table, w), expected, "features")


def test_floats_that_come_with_the_call_keep_the_tensors_type():
    def uses(xp, x, c):
        padded = xp.pad(x, 1, constant_values=c)[1:, 1:-1][:-1]
        return (
            xp.where(x > c, c, padded)
            + xp.clip(x, -c, c) * xp.full_like(x, c)
            + abs(x) ** c / np.sqrt(x.shape[1]).item()
        )

    def layers(x, c):
        return uses(ops, x, c), nn.leaky_relu(nn.rms_norm(x, epsilon=c), c), nn.attention(x, x, x, scale=c)

    function = kg.jit(layers, "c")
    for x, c in [(normal(3, 4, dtype="float64"), 0.1), (normal(3, 4, dtype="float16"), 0.75)]:
        expected = uses(np, x, c), F.leaky_relu(F.rms_norm(x, (4,), 1, c), c)
        expected += (F.scaled_dot_product_attention(x, x, x, scale=c),)
        for actual, wanted in zip(function(x, c), expected, strict=True):
            assert_close(actual, wanted, str(x.dtype), 4 * np.finfo(x.dtype).eps)
