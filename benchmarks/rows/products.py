"""Matrix products, and attention."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks.rows import in_halide
from benchmarks.workload import Array, Workload
from kernelgen import te

LARGE = 1024


def matmul(name: str, m: int, n: int, k: int, transposed: str = "") -> Workload:
    """The operand that is named in `transposed` is stored the other way round."""

    def operands(a: Any, b: Any) -> tuple[Any, Any]:
        return a.T if transposed == "a" else a, b.T if transposed == "b" else b

    def product(a: Any, b: Any) -> Any:
        left, right = operands(a, b)
        return left @ right

    return Workload(
        name,
        "large matmul" if min(m, n, k) >= LARGE else "general",
        inputs=((k, m) if transposed == "a" else (m, k), (n, k) if transposed == "b" else (k, n)),
        output=(m, n),
        operations=2 * m * n * k,
        spellings={
            "kernelgen": product,
            "NumPy": lambda a, b, out: np.matmul(*operands(a, b), out=out),
            "PyTorch": lambda torch, a, b, out: torch.matmul(*operands(a, b), out=out),
            "torch.compile": lambda torch, a, b: product(a, b),
            "Halide": in_halide.matmul(k, transposed),
            "tinygrad": product,
        },
    )


def batched_matmul(name: str, batch: int, size: int) -> Workload:
    shape = (batch, size, size)
    one = matmul(name, size, size, size)
    return replace(one, inputs=(shape, shape), output=shape, operations=batch * one.operations)


def half_matmul(name: str, size: int) -> Workload:
    def in_numpy(a: Array, b: Array, out: Array) -> None:
        wide = np.promote_types(a.dtype, np.float32)  # BLAS has no float16.
        out[...] = a.astype(wide) @ b.astype(wide)

    plain = matmul(name, size, size, size)
    spellings = {**plain.spellings, "NumPy": in_numpy, "Halide": ()}
    return replace(plain, kind="half matmul", spellings=spellings, dtype="float16")


def matmul_in_te(name: str, size: int) -> Workload:
    def product(a: Any, b: Any) -> Any:
        k = te.reduce_axis((0, size))
        return te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))

    plain = matmul(name, size, size, size)
    return replace(plain, spellings={**plain.spellings, "kernelgen": product})


def matrix_vector(name: str, rows: int, columns: int) -> Workload:
    return Workload(
        name,
        "memory",
        inputs=((rows, columns), (columns,)),
        output=(rows,),
        operations=2 * rows * columns,
        spellings={
            "kernelgen": lambda a, x: a @ x,
            "NumPy": np.matmul,
            "PyTorch": lambda torch, a, x, out: torch.mv(a, x, out=out),
            "torch.compile": lambda torch, a, x: a @ x,
            "Numba": lambda loops: loops.matrix_vector,
            "Halide": in_halide.matrix_vector(columns),
            "tinygrad": lambda a, x: a @ x,
        },
    )


def attention(name: str, heads: int, length: int, width: int) -> Workload:
    shape, scale = (1, heads, length, width), width**-0.5

    def in_numpy(q: Array, k: Array, v: Array, out: Array) -> None:
        for head in range(heads):  # One head's scores stay in the cache.
            scores = (q[0, head] * scale) @ k[0, head].T
            scores -= scores.max(axis=-1, keepdims=True)
            np.exp(scores, out=scores)
            np.divide(scores @ v[0, head], scores.sum(axis=-1, keepdims=True), out=out[0, head])

    return Workload(
        name,
        "general",
        inputs=(shape, shape, shape),
        output=shape,
        operations=heads * length * length * (4 * width + 5),
        spellings={
            "kernelgen": lambda q, k, v: kg.ops.nn.attention(q, k, v),
            "NumPy": in_numpy,
            "PyTorch": (
                lambda torch, q, k, v, out: torch.nn.functional.scaled_dot_product_attention(q, k, v),
                lambda torch, q, k, v, out: torch.matmul(torch.softmax((q * scale) @ k.mT, -1), v, out=out),
            ),
            "torch.compile": lambda torch, q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v),
            "Halide": in_halide.attention(length, width),
            "tinygrad": lambda q, k, v: q.scaled_dot_product_attention(k, v),
        },
    )
