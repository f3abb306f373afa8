"""The gradients of a row's maximum and sum, and of a picked label, take no pass over a large tensor."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import ops, te
from kernelgen._language.tensor.producers import Imperative, definitions_of
from kernelgen._language.tensor.tensor import producers_behind
from tests.ops.checking import normal
from tests.ops.gradients.oracles import Gradients, by_torch

LENGTH = 6
SEEN = np.tril(np.ones((LENGTH, LENGTH), bool))


def by_division(xp, s):
    powers = xp.exp(s - xp.amax(s, -1)[..., None])
    return powers / powers.sum(-1)[..., None]


def by_reciprocal(xp, s):
    powers = xp.exp((s - xp.amax(s, -1)[..., None]) * 0.5)
    return powers * (1 / powers.sum(-1))[..., None]


def by_logarithm(xp, s):
    top = xp.amax(s, -1)
    return xp.exp(s - (top + xp.log(xp.exp(s - top[..., None]).sum(-1)))[..., None])


def masked_afterwards(xp, s):
    powers = xp.where(xp.asarray(SEEN), xp.exp(s - xp.amax(s, -1)[..., None]), 0.0)
    return powers / powers.sum(-1)[..., None] * xp.asarray(SEEN[::-1] + 1.0)


def unnormalized(xp, s):
    return xp.exp(s - xp.amax(s, -1)[..., None])


def with_a_floor(xp, s):
    powers = xp.exp(s - xp.amax(s, -1)[..., None])
    return powers / (1 + powers.sum(-1))[..., None]


SOFTMAXES = [by_division, by_reciprocal, by_logarithm, masked_afterwards]


class _Ops:
    """`kg.ops`, with the constants as inputs of a batch."""

    amax, exp, log, where = map(staticmethod, (ops.max, ops.exp, ops.log, ops.where))

    def __init__(self, asarray):
        self.asarray = asarray


@pytest.mark.needs("torch")
def test_first_and_second_derivatives_are_pytorchs_whether_or_not_the_statistics_cancel():
    import torch

    q, k, v = (normal(LENGTH, 2, dtype="float64", seed=seed) for seed in range(3))
    with Gradients() as batch:
        xp = _Ops(lambda array: batch.tensor(array))
        for weights in [*SOFTMAXES, unnormalized, with_a_floor]:
            functions = (lambda q, k, v, xp=xp, f=weights: f(xp, q @ k.T) @ v for xp in (xp, torch))
            batch.agree(weights.__name__, *functions, q, k, v, differentiate=by_torch)


def test_a_factor_of_zero_keeps_its_gradient_and_a_hidden_divisor_of_zero_has_none():
    x, v, factor = normal(LENGTH, LENGTH, dtype="float64"), normal(LENGTH, 2, dtype="float64"), np.arange(6.0)
    with Gradients() as batch:
        batch.agree("factor", *[lambda x, v, factor: (x * factor[:, None]) @ v] * 2, x, v, factor)
        tensors = [batch.tensor(each) for each in (x, v, factor)]
        quotient = te.compute(x.shape, lambda i, j: te.if_then_else(i > 0, tensors[0][i, j] / tensors[2][i], 0))
        [found] = te.gradient((quotient @ tensors[1]).sum(), tensors[2])
        batch.expect("divisor", found, np.r_[0, -(x @ v).sum(1)[1:] / factor[1:] ** 2])


def _sums_over(tensors, size):
    stages = definitions_of(producers_behind(tensors))
    return [each for each in stages if each.reduction and any(n.value == size for n in each.reduction.extents)]


@pytest.mark.parametrize("weights", [*SOFTMAXES, "operator"])
def test_attention_has_only_its_own_sums_over_the_length_and_one_for_each_gradient(weights):
    q, head = (te.placeholder((1, 4, LENGTH, 1)) for _ in range(2))
    k, v = (te.placeholder((1, 2, LENGTH, 1)) for _ in range(2))
    if weights == "operator":
        out = ops.nn.attention(q, k, v, SEEN)
    else:
        out = weights(_Ops(ops.asarray), q @ ops.repeat(k, 2, 1).mT) @ ops.repeat(v, 2, 1)
    gradients = te.gradient(out, [q, k, v], head)
    added = set(_sums_over(gradients, LENGTH)) - set(_sums_over([out], LENGTH))
    assert len(added) == 3
    assert all(each.op.reduce_axis for each in gradients)


def test_a_label_in_each_row_is_compared_and_not_scattered():
    def gradients(x, y):
        picks = x[np.arange(len(y)), y], x[ops.arange(len(y)), y], np.take_along_axis(x, y[:, None], 1)
        found = [te.gradient((picked * picked).sum(), x)[0] for picked in picks]
        assert not any(isinstance(op, Imperative) for op in producers_behind(found))
        return found

    logits, labels, jitted = normal(20, 7), np.arange(20) % 9 - 2, kg.jit(gradients, "c")
    for found in jitted(logits, labels):
        np.testing.assert_allclose(found, np.eye(7)[labels] * 2 * logits)
    with pytest.raises(kg.errors.KernelgenError, match="out of range"):
        jitted(logits, labels + 1)
