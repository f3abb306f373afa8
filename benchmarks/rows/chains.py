"""Chains of reductions over a large product: attention at any length, and a loss over a vocabulary."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks.workload import Array, Workload

# NumPy takes so many queries at a time, so that its scores fit in memory.
_BLOCK = 256


def long_attention(
    name: str, heads: int, length: int, width: int, groups: int = 0, causal: bool = False, queries: int = 0
) -> Workload:
    """`groups` heads of keys and values serve all the query's. Fewer `queries` than keys see all of them."""
    groups, queries = groups or heads, queries or length

    def in_numpy(q: Array, k: Array, v: Array, out: Array) -> None:
        for head, start in np.ndindex(heads, -(-queries // _BLOCK)):
            rows, group = np.arange(start * _BLOCK, min((start + 1) * _BLOCK, queries)), head * groups // heads
            seen = rows[-1] + 1 if causal else length
            scores = (q[0, head, rows] * width**-0.5) @ k[0, group, :seen].T
            if causal:
                scores[:, rows[0] :][~np.tri(len(rows), dtype=bool)] = -np.inf
            scores -= scores.max(axis=-1, keepdims=True)
            np.exp(scores, out=scores)
            out[0, head, rows] = scores @ v[0, group, :seen] / scores.sum(axis=-1, keepdims=True)

    def in_torch(torch: Any, q: Any, k: Any, v: Any, out: Any = None) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=groups < heads)

    keys = (1, groups, length, width)
    return Workload(
        name,
        "general",
        inputs=((1, heads, queries, width), keys, keys),
        output=(1, heads, queries, width),
        operations=heads * queries * ((length + 1) // 2 if causal else length) * (4 * width + 5),
        spellings={
            "kernelgen": lambda q, k, v: kg.ops.nn.attention(q, k, v, causal=causal),
            "NumPy": in_numpy,
            "PyTorch": in_torch,
            "torch.compile": in_torch,
        },
    )


def half_attention(name: str, heads: int, length: int, width: int, causal: bool = False) -> Workload:
    """Only the two products count as operations, as is usual for tensor cores."""
    plain = long_attention(name, heads, length, width, causal=causal)

    def in_numpy(*arrays: Array) -> None:
        wide = np.promote_types(arrays[0].dtype, np.float32)  # BLAS has no float16.
        plain.spelled_for("NumPy")[0](*(each.astype(wide) for each in arrays[:-1]), arrays[-1])

    operations = plain.operations // (4 * width + 5) * 4 * width
    spellings = {**plain.spellings, "NumPy": in_numpy}
    return replace(plain, kind="half attention", operations=operations, spellings=spellings, dtype="float16")


def log_sum_exp(name: str, rows: int, classes: int, depth: int) -> Workload:
    """What a cross-entropy needs of the logits `x @ w.T`."""
    scale = depth**-0.5

    def spelled(x: Any, w: Any) -> Any:
        logits = x @ w.T * scale
        top = logits.max(axis=-1, keepdims=True)
        return np.log(np.exp(logits - top).sum(axis=-1)) + top[:, 0]

    def in_torch(torch: Any, x: Any, w: Any, out: Any = None) -> Any:
        return torch.logsumexp((x * scale) @ w.T, -1)

    return Workload(
        name,
        "general",
        inputs=((rows, depth), (classes, depth)),
        output=(rows,),
        operations=rows * classes * (2 * depth + 5),
        spellings={
            "kernelgen": spelled,
            "NumPy": lambda x, w, out: np.copyto(out, spelled(x, w)),
            "PyTorch": in_torch,
            "torch.compile": in_torch,
        },
    )
