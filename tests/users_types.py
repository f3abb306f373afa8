"""What a user's type checker sees. `make lint` checks this file with mypy, and nothing runs it."""

from typing import assert_type

import kernelgen as kg
from kernelgen import te, tir

A = assert_type(te.placeholder((4, 4)), te.Tensor)
assert_type(te.exp(A(0, 0)) + te.var("x"), tir.PrimExpr)
s = assert_type(te.create_schedule(A.op), te.Schedule)
assert_type(s[A].split(te.reduce_axis((0, 4)), factor=2), tuple[tir.IterVar, tir.IterVar])
assert_type(kg.build(s, [A], "c"), kg.runtime.Module)
assert_type(kg.nd.empty((4,), "float32", kg.cpu()).shape, tuple[int, ...])
assert_type(kg.lower(s, [A]), kg.Lowered)
first, second = te.compute((4,), lambda i: (A[i, 0], A[i, 1] + 1))
s[first].vectorize(te.compute((4,), lambda i: first[i]).op.axis[0])

# These load at their first use.
assert_type(kg.auto_schedule(A), te.Schedule)
assert_type(kg.ops.nn.conv2d(A, A), te.Tensor)
assert_type(kg.explain(assert_type(kg.jit(abs), kg.Jitted)), kg.Explanation)
assert_type(kg.graph.var("x"), kg.graph.Var)
assert_type(kg.tune.tune(A), kg.tune.Result)

# Mistakes are seen: an ignore that is not needed is an error.
kg.biuld(s, [A])  # type: ignore[attr-defined]
te.compute((4,), lambda i: A[i, i]).shpe  # type: ignore[union-attr]  # noqa: B018
kg.ops.nn.relu(A @ A + 1).reshap(16)  # type: ignore[union-attr]
kg.ops.exp(A).smu()  # type: ignore[union-attr]
kg.ops.matmul(A)  # type: ignore[call-arg]
