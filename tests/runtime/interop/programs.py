"""What the tests of other libraries' arrays call. Sizes are symbolic, so each is built once for a target."""

import functools

import numpy as np

import kernelgen as kg
from kernelgen import te
from tests.conformance.harness import build, spread

GRID = np.arange(32 * 32, dtype=np.float32).reshape(32, 32)


@functools.cache
def increment(target):
    """`B = A + 1`, through a workspace."""
    A = te.placeholder((te.var("m"), te.var("n")), name="A")
    half = te.compute(A.shape, lambda i, j: A[i, j] + 0.5)
    B = te.compute(A.shape, lambda i, j: half[i, j] + 0.5, name="B")
    return build(spread(half, B), [A, B], target)


def plainly(outputs):
    s = spread(*outputs)
    te.schedule.AutoInlineInjective(s)
    return s


@kg.jit(dynamic={"x": {0: "m", 1: "n"}, "y": {0: "m", 1: "n"}}, schedule=plainly)
def add(x, y):
    return x + y


@kg.jit(schedule=plainly)
def pick(x, rows):
    return kg.ops.take(x, rows, 0)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
