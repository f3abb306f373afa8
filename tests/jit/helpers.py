"""Definitions in plain `te`, and a schedule that counts how often a function is built."""

import numpy as np
import pytest

from kernelgen import te

may_be_serial = pytest.mark.filterwarnings("ignore:(?s).*one thread of the GPU")


def mapped(function, *tensors):
    return te.compute(tensors[0].shape, lambda *i: function(*(tensor(*i) for tensor in tensors)), name="mapped")


def softmax(x):
    rows, k, j = x.shape[0], te.reduce_axis((0, x.shape[1]), "k"), te.reduce_axis((0, x.shape[1]), "j")
    peak = te.compute((rows,), lambda i: te.max(x[i, k], axis=k), name="peak")
    total = te.compute((rows,), lambda i: te.sum(te.exp(x[i, j] - peak[i]), axis=j), name="total")
    return te.compute(x.shape, lambda i, c: te.exp(x[i, c] - peak[i]) / total[i], name="y")


def numpy_softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def random(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).uniform(1, 2, shape).astype(dtype)


class Counter:
    """For `schedule=`."""

    def __init__(self):
        self.count = 0

    def __call__(self, outputs):
        self.count += 1
        return te.create_schedule(outputs)
