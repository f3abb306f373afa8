"""What a tensor is besides a NumPy-like value, and what is refused."""

import re

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import ops, te
from kernelgen.ops import nn
from tests.language.errors.messages import refused
from tests.ops.checking import Batch, normal

n, m = te.var("n"), te.var("m")
A, B = te.placeholder((3, 4), name="A"), te.placeholder((5, 2), name="B")
X, W = te.placeholder((1, 4, 5, 5), name="X"), te.placeholder((6, 4, 3, 3), name="W")
Ids, Scalar, Rows = (
    te.placeholder((3,), "int32", "Ids"),
    te.placeholder((), name="s"),
    te.placeholder((n, 4), name="Rows"),
)


def test_tensors_work_in_lists_and_dicts():
    items = [None, "A", 3, n, Scalar, B, A]
    assert items.index(A) == 6 and X not in items and Scalar in [n, A, Scalar] and n in [A, Scalar, n]
    assert {A: 1, B: 2}[B] == 2 and A == A and A != B and [A, B] == [A, B]
    assert (len(A), A.size, A[0].shape, str(Rows.size)) == (3, 12, (4,), "n * 4")


def test_an_equality_is_an_ordinary_tensor():
    same = A[0] == A
    assert isinstance(same, te.Tensor) and same.op.output(0) is same and (same.dtype, same.shape) == ("bool", (3, 4))


def test_inside_a_compute_elements_and_scalars_make_no_stage():
    a, s = normal(3, 4), normal()
    with Batch() as batch:
        x, scale = batch.tensor(a), batch.tensor(s)

        def element(i, j):
            return nn.relu(x[i][j] * (scale + 1)) - ops.exp(-scale) * (scale == 0).astype("float32") + x[[i, j]]

        result = te.compute(x.shape, element)
        assert set(result.op.input_tensors) == {x, scale}
        batch.expect("scalars", result, np.maximum(a * (s + 1), 0) + a)
        batch.expect("a whole tensor, then one element", te.compute((4,), lambda j: (x + x).T[j, 1]), 2 * a[1])


def test_a_shape_error_names_the_line_and_both_shapes():
    lines = (
        "The sizes that are summed over must be equal, but are 4 and 5.",
        "A has the shape (3, 4), B has the shape (5, 2).",
    )
    with refused("matmul", *lines, error=kg.DefinitionError):
        A @ B  # blamed


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda x, y: x + y, "add\n  Sizes that are broadcast together must be equal, but are 4 and 6"),
        (lambda x, y: y @ x, "matmul\n  The sizes that are summed over must be equal, but are 6 and 4"),
        (lambda x, y: y.reshape(x.shape), "reshape\n  6 elements do not fit the shape"),
        (lambda x, y: y.reshape(-1, 4), "reshape\n  6 elements do not fit the shape"),
        (lambda x, y: ops.split(y, 4)[0], "split\n  6 elements cannot be split into 4 equal parts"),
        (lambda x, y: ops.topk(x, 5)[0], "topk\n  k is 5, but the axis has only 4 elements"),
    ],
)
def test_symbolic_sizes_are_checked_at_the_call(define, message):
    x, y = te.placeholder((n,)), te.placeholder((m,))
    total = define(x, y).sum()
    module = kg.build(te.create_schedule(total.op), [x, y, total], "c")
    with pytest.raises(kg.ArgumentError, match=rf"test_tensors.py:\d+: {message}"):
        module(normal(4), normal(6), normal())


REFUSED = {
    "A + B": "broadcast together must be equal, but are 4 and 2",
    "(A == B).shape": "broadcast together must be equal",
    "A & 1": "`&` needs integers",
    "Ids.astype('uint8') + 300": "300 does not fit uint8",
    "A.sum(2)": "There is no axis 2 among 2 dimensions",
    "A.sum((0, -2))": "An axis is repeated",
    "A[:0].argmax()": "no elements to choose from",
    "A.reshape(5, -1)": "12 elements do not fit the shape (5, -1)",
    "A.reshape(-1, -1)": "only one size may be -1",
    "A.transpose(0)": "must list all 2 axes",
    "A.squeeze(0)": "has the size 3, so it cannot be squeezed out",
    "A[3] + 1": "The index 3 is out of range for axis 0",
    "A[-4] + 1": "The index -4 is out of range for axis 0",
    "A[:, :, 0]": "3 indices are too many",
    "A[::0]": "step of a slice cannot be zero",
    "A[:Ids[0]]": "must be an integer or an expression of sizes",
    "A[A > 0]": "A mask cannot be an index",
    "A.__setitem__(0, 1)": "cannot be changed",
    "1 if A.sum() > 0 else 0": "cannot test a tensor",
    "1 if Scalar == 0 else 0": "cannot test a tensor",
    "np.asarray(A)": "holds no values",
    "np.trim_zeros(A)": "has no counterpart",
    "np.add(A, A, out=np.zeros(1))": "cannot be stored in this NumPy array",
    "np.add(A, A, where=A > 0)": "On tensors this is add(x1, x2)",
    "np.linalg.norm(A, 2)": "needs singular values",
    "te.compute((3,), lambda i: A + i)": "cannot be mixed with a whole tensor",
    "ops.exp('A')": "Expected a tensor, not str",
    "ops.sum([A, [A]])": "kg.ops.stack",
    "ops.concatenate([A, B])": "The sizes along axis 1 must be equal, but are 4 and 2",
    "ops.pad(A, [1, 2, 3])": "one value, one pair (before, after), or 2 such pairs",
    "ops.pad(A, 1, 'mirror')": "must be one of constant, edge, reflect, symmetric, wrap",
    "ops.broadcast_to(A, (3, 8))": "a size of 4, which cannot be broadcast to 8",
    "ops.einsum('ij,jk->il', A, A.T)": "belong to an operand",
    "ops.einsum('ijk', A)": "does not name 2 axes",
    "ops.einsum('ii', A)": "must be equal, but are 3 and 4",
    "ops.take(A, A)": "Indices must be integers, not float32",
    "ops.bincount(Ids[None])": "must be a vector",
    "ops.scatter_add(A, Ids, B)": "updates has a size of 2, which cannot be broadcast to 4",
    "ops.resize(X)": "Give the new size",
    "ops.random.normal(0.5, 3)": "A seed must be one integer",
    "ops.random.integers(0, 3, 5, 5)": "is empty",
    "nn.conv2d(X, W, groups=2)": "must be equal, but are 4 and 8",
    "nn.conv2d(X, W, dilation=3)": "A window of 7 does not fit an input that is 5",
    "nn.conv2d(X, W, 0)": "A stride must be at least 1",
    "nn.conv2d(X, W, padding=(1, 2, 3))": "The padding must be 1, 2 or 4 numbers",
    "nn.conv2d(X, W, layout='NCHH')": "the letters NCHW in some order",
    "nn.conv2d(A, W)": "A must have 4 dimensions",
    "nn.layer_norm(A, Ids)": "gamma has a size of 3, which cannot be broadcast to 4",
    "nn.group_norm(X, 3)": "4 channels cannot be split into 3 equal groups",
    "nn.attention(A, A, A, B)": "The mask has a size of 2",
}


@pytest.mark.parametrize("code", REFUSED)
def test_refusals(code):
    with pytest.raises(kg.DefinitionError, match=f"(?s)^<string>:1: .*{re.escape(REFUSED[code])}"):
        eval(code)


def test_a_symbolic_size_has_no_len():
    with pytest.raises(TypeError, match=r"Rows has the shape \(n, 4\)"):
        len(Rows)
