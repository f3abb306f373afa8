"""Backward passes: the gradient of one operand of a product, from the other and from the gradient of the result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import kernelgen as kg
from benchmarks.workload import Array, Shape, Spelling, Workload
from kernelgen import te

# NumPy takes so many queries at a time, so that its scores fit in memory.
_BLOCK = 256


def _derived(product: Callable[[Any, Any], Any], wanted: int, shape: Shape) -> Spelling:
    """A product is linear in each operand, so the one that is differentiated needs no values."""

    def backward(other: Any, head: Any) -> Any:
        operand = te.placeholder(shape, other.dtype)
        return te.gradient(product(other, operand) if wanted else product(operand, other), operand, head)[0]

    return backward


def matmul_backward(name: str, m: int, n: int, k: int) -> list[Workload]:
    shapes = (m, k), (k, n)

    def row(wanted: int, operands: Callable[[Any, Any], tuple[Any, Any]]) -> Workload:
        return Workload(
            f"{name}-{'ab'[wanted]}",
            "backward",
            inputs=(shapes[1 - wanted], (m, n)),
            output=shapes[wanted],
            operations=2 * m * n * k,
            spellings={
                "kernelgen": _derived(kg.ops.matmul, wanted, shapes[wanted]),
                "NumPy": lambda other, head, out: np.matmul(*operands(other, head), out=out),
                "PyTorch": lambda torch, other, head, out: torch.mm(*operands(other, head), out=out),
            },
        )

    return [row(0, lambda b, head: (head, b.T)), row(1, lambda a, head: (a.T, head))]


def convolution_backward(
    name: str,
    batch: int,
    channels: int,
    filters: int,
    size: int,
    window: int,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> list[Workload]:
    padding, side = window // 2 * dilation, (size - 1) // stride + 1
    shapes = (batch, channels, size, size), (filters, channels // groups, window, window)
    border = [(0, 0), (0, 0), (padding, padding), (padding, padding)]

    def of_input(w: Array, head: Array, out: Array) -> None:
        by_group = w.reshape(groups, filters // groups, -1).mT @ head.reshape(batch, groups, -1, side * side)
        columns = by_group.reshape(batch, channels, window, window, side, side)
        padded = np.pad(np.zeros_like(out), border)
        for u, v in np.ndindex(window, window):
            padded[..., u * dilation :: stride, v * dilation :: stride][..., :side, :side] += columns[:, :, u, v]
        out[...] = padded[..., padding : padding + size, padding : padding + size]

    def of_weights(x: Array, head: Array, out: Array) -> None:
        reaches = sliding_window_view(np.pad(x, border), (2 * padding + 1,) * 2, axis=(2, 3))
        windows = reaches[:, :, ::stride, ::stride, ::dilation, ::dilation].transpose(0, 1, 4, 5, 2, 3)
        columns = windows.reshape(batch, groups, -1, side * side)
        out[...] = (head.reshape(batch, groups, -1, side * side) @ columns.mT).sum(axis=0).reshape(out.shape)

    def row(wanted: int, in_numpy: Spelling) -> Workload:
        def in_torch(torch: Any, other: Any, head: Any, out: Any) -> Any:
            x, w = (other, out) if wanted else (out, other)
            geometry = [stride] * 2, [padding] * 2, [dilation] * 2, False, [0, 0], groups
            mask = [not wanted, bool(wanted), False]
            return torch.ops.aten.convolution_backward(head, x, w, None, *geometry, mask)[wanted]

        def forward(x: Any, w: Any) -> Any:
            return kg.ops.nn.conv2d(x, w, stride, padding, dilation, groups)

        return Workload(
            f"{name}-{'xw'[wanted]}",
            "backward",
            inputs=(shapes[1 - wanted], (batch, filters, side, side)),
            output=shapes[wanted],
            operations=2 * batch * filters * side**2 * channels // groups * window**2,
            spellings={"kernelgen": _derived(forward, wanted, shapes[wanted]), "NumPy": in_numpy, "PyTorch": in_torch},
        )

    return [row(0, of_input), row(1, of_weights)]


def attention_backward(
    name: str, heads: int, length: int, width: int, groups: int = 0, causal: bool = False
) -> Workload:
    """The forward pass and all three gradients, which are added to make one result."""
    groups = groups or heads
    step, scale = heads // groups, width**-0.5

    def ours(q: Any, k: Any, v: Any, head: Any) -> Any:
        dq, dk, dv = te.gradient(kg.ops.nn.attention(q, k, v, causal=causal), [q, k, v], head)
        return dq[:, ::step] + dk + dv

    def in_numpy(q: Array, k: Array, v: Array, head: Array, out: Array) -> None:
        out[...] = 0
        for h, start in np.ndindex(heads, -(-length // _BLOCK)):
            rows, g = slice(start * _BLOCK, (start + 1) * _BLOCK), h // step
            scores = q[0, h, rows] @ k[0, g].T * scale
            if causal:
                scores[~np.tri(len(scores), scores.shape[1], rows.start, dtype=bool)] = -np.inf
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights /= weights.sum(axis=-1, keepdims=True)
            of_weights = head[0, h, rows] @ v[0, g].T
            of_scores = weights * (of_weights - (of_weights * weights).sum(axis=-1, keepdims=True)) * scale
            out[0, g] += of_scores.T @ q[0, h, rows] + weights.T @ head[0, h, rows]
            out[0, g, rows] += 0 if h % step else of_scores @ k[0, g]

    def in_torch(torch: Any, q: Any, k: Any, v: Any, head: Any, out: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            given = [each.detach().requires_grad_() for each in (q, k, v)]
            found = torch.nn.functional.scaled_dot_product_attention(*given, is_causal=causal, enable_gqa=step > 1)
            dq, dk, dv = torch.autograd.grad(found, given, head)
        return dq[:, ::step] + dk + dv

    queries, keys = (1, heads, length, width), (1, groups, length, width)
    return Workload(
        name,
        "backward",
        inputs=(queries, keys, keys, queries),
        output=keys,
        operations=14 * heads * length * ((length + 1) // 2 if causal else length) * width,
        spellings={"kernelgen": ours, "NumPy": in_numpy, "PyTorch": in_torch},
    )
