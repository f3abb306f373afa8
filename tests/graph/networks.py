"""Small networks, each with its weights and its meaning in NumPy."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import graph
from kernelgen.graph import nn
from kernelgen.graph._ir.walk import operands_first
from tests.ops.functional import _conv as conv
from tests.ops.functional import _max_pool as max_pool
from tests.ops.functional import _softmax as softmax
from tests.ops.functional import _standardize as standardize


def longer(*values):
    """A case that is left to CI."""
    return pytest.param(*values, marks=pytest.mark.needs("long-models"))


class Network(NamedTuple):
    mod: graph.IRModule
    params: dict
    reference: object


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights_for(body, *inputs):
    weights = [each for each in graph.free_vars(body) if each not in inputs]
    params = {each.name_hint: normal(*each.shape, seed=k) / 4 for k, each in enumerate(weights)}
    return {name: np.abs(values) + 0.5 if "variance" in name else values for name, values in params.items()}


def normalized(x, name):
    return nn.batch_norm(x, *(graph.var(f"{name}.{part}") for part in ("gamma", "beta", "mean", "variance")))[0]


def batch_norm(x, p, name):
    gamma, beta, mean, variance = (p[f"{name}.{part}"][:, None, None] for part in ("gamma", "beta", "mean", "variance"))
    return (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta


@functools.cache
def residual():
    x = graph.var("x", shape=(1, 3, 6, 6))
    stem = nn.relu(normalized(nn.conv2d(x, graph.var("w0"), channels=8, kernel_size=3, padding=1), "n0"))
    inner = normalized(nn.conv2d(stem, graph.var("w1"), channels=8, kernel_size=(3, 3), padding=(1, 1)), "n1")
    pooled = nn.max_pool2d(nn.relu(inner + stem), pool_size=(3, 3), strides=(3, 3))
    logits = nn.bias_add(nn.dense(nn.batch_flatten(pooled), graph.var("w2"), units=5), graph.var("b2"))
    p = weights_for(logits, x)

    def reference(x):
        stem = np.maximum(batch_norm(conv(x, p["w0"], padding=1), p, "n0"), 0)
        pooled = max_pool(np.maximum(batch_norm(conv(stem, p["w1"], padding=1), p, "n1") + stem, 0), 3)
        return pooled.reshape(1, -1) @ p["w2"].T + p["b2"]

    return Network(graph.IRModule.from_expr(logits), p, reference)


@functools.cache
def encoder(attends=True):
    """For any batch and length."""
    tokens, table = graph.var("tokens", shape=("batch", "length"), dtype="int64"), graph.var("table", shape=(11, 4))
    x = nn.dense(nn.embedding(tokens, table), graph.var("w"), units=8)
    y = nn.layer_norm(nn.softmax(nn.batch_matmul(x, x)) @ x if attends else x, graph.var("gamma"), graph.var("beta"))
    p = weights_for(y, tokens)

    def reference(tokens):
        x = p["table"][tokens] @ p["w"].T
        return standardize(softmax(x @ x.swapaxes(1, 2), -1) @ x if attends else x, (2,)) * p["gamma"] + p["beta"]

    return Network(graph.IRModule.from_expr(y), p, reference)


embedder = functools.partial(encoder, attends=False)


@functools.cache
def built(network, target):
    return graph.build(network().mod, target, params=network().params)


def run(lib, target, **inputs):
    module = graph.GraphModule(lib["default"](kg.device(target)))
    module.run(**inputs)
    outputs = [module.get_output(k).numpy() for k in range(module.get_num_outputs())]
    return outputs if outputs[1:] else outputs[0]


def operators(mod):
    body = mod["main"].body if isinstance(mod, graph.IRModule) else mod
    return [node.op.name for node in operands_first(body) if isinstance(node, graph.Call)]


def value_of(expr, **inputs):
    """By folding constants, which compiles only what has a reduction."""
    function = graph.bind_params_by_name(expr, inputs)
    return graph.transform.FoldConstant()(function).body.data.numpy()


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual.astype(np.float64) - expected) <= tolerance * np.linalg.norm(expected)
