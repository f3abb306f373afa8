"""Reductions and element-wise work, which memory bounds."""

from __future__ import annotations

from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks.rows import in_halide
from benchmarks.workload import Array, Workload

EPSILON = 1e-5


def softmax(name: str, rows: int, columns: int) -> Workload:
    def in_numpy(x: Array, out: Array) -> None:
        np.subtract(x, x.max(axis=-1, keepdims=True), out=out)
        np.exp(out, out=out)
        out *= 1 / out.sum(axis=-1, keepdims=True)

    return Workload(
        name,
        "memory",
        inputs=((rows, columns),),
        output=(rows, columns),
        operations=5 * rows * columns,
        spellings={
            "kernelgen": lambda x: kg.ops.nn.softmax(x, axis=-1),
            "NumPy": in_numpy,
            "PyTorch": lambda torch, x, out: torch.softmax(x, -1, out=out),
            "torch.compile": lambda torch, x: torch.softmax(x, -1),
            "Numba": lambda loops: loops.softmax,
            "Halide": in_halide.softmax(columns),
            "tinygrad": lambda x: x.softmax(-1),
        },
    )


def layer_norm(name: str, rows: int, columns: int) -> Workload:
    def in_numpy(x: Array, gamma: Array, beta: Array, out: Array) -> None:
        np.subtract(x, x.mean(axis=-1, keepdims=True), out=out)
        out *= (np.vecdot(out, out)[:, None] / columns + EPSILON) ** -0.5
        out *= gamma
        out += beta

    return Workload(
        name,
        "memory",
        inputs=((rows, columns), (columns,), (columns,)),
        output=(rows, columns),
        operations=7 * rows * columns,
        spellings={
            "kernelgen": lambda x, gamma, beta: kg.ops.nn.layer_norm(x, gamma, beta, epsilon=EPSILON),
            "NumPy": in_numpy,
            "PyTorch": lambda torch, x, gamma, beta, out: torch.layer_norm(x, (columns,), gamma, beta, EPSILON),
            "torch.compile": lambda torch, x, gamma, beta: torch.layer_norm(x, (columns,), gamma, beta, EPSILON),
            "Numba": lambda loops: loops.layer_norm,
            "Halide": in_halide.layer_norm(columns, EPSILON),
            "tinygrad": lambda x, gamma, beta: x.layernorm(-1, EPSILON) * gamma + beta,
        },
    )


def sums(name: str, rows: int, columns: int, axis: int | None) -> Workload:
    def by_blas(library: Any, a: Any, out: Any, **where: Any) -> None:
        """A product with ones runs on every core."""
        matrix = a.T if axis == 0 else a
        ones = library.ones(matrix.shape[1], dtype=a.dtype, **where)
        if axis is None:
            out[...] = (matrix @ ones).sum()
        else:
            library.matmul(matrix, ones, out=out)

    return Workload(
        name,
        "memory",
        inputs=((rows, columns),),
        output={0: (columns,), 1: (rows,), None: ()}[axis],
        operations=rows * columns,
        spellings={
            "kernelgen": lambda a: kg.ops.sum(a, axis=axis),
            "NumPy": (lambda a, out: np.sum(a, axis=axis, out=out), lambda a, out: by_blas(np, a, out)),
            "PyTorch": (
                lambda torch, a, out: torch.sum(a, dim=axis, out=out),
                lambda torch, a, out: by_blas(torch, a, out, device=a.device),
            ),
            "torch.compile": lambda torch, a: torch.sum(a, dim=axis),
            "Numba": (lambda loops: loops.sum_rows) if axis == 1 else (),
            "Halide": in_halide.sums(rows, columns, axis),
            "tinygrad": lambda a: a.sum(axis),
        },
        scale=(rows * columns) ** 0.5 if axis is None else 0,
    )


def chain(name: str, length: int) -> Workload:
    """The peers run it one operator at a time, in place where they can."""

    def in_numpy(a: Array, b: Array, out: Array) -> None:
        np.multiply(a, b, out=out)
        np.subtract(-0.5, out, out=out)
        np.exp(out, out=out)
        out += 1
        np.divide(a, out, out=out)
        out += np.maximum(b, 0)

    def in_torch(torch: Any, a: Any, b: Any, out: Any) -> None:
        gate = torch.addcmul(a.new_full((), 0.5), a, b).sigmoid_()
        torch.clamp_min(b, 0, out=out).addcmul_(gate, a)

    return Workload(
        name,
        "chain",
        inputs=((length,), (length,)),
        output=(length,),
        operations=8 * length,
        spellings={
            "kernelgen": lambda a, b: kg.ops.nn.sigmoid(a * b + 0.5) * a + kg.ops.maximum(b, 0.0),
            "NumPy": in_numpy,
            "PyTorch": in_torch,
            "torch.compile": lambda torch, a, b: torch.sigmoid(a * b + 0.5) * a + torch.relu(b),
            "Numba": lambda loops: loops.chain,
            "Halide": in_halide.chain,
            "tinygrad": lambda a, b: (a * b + 0.5).sigmoid() * a + b.relu(),
        },
    )
