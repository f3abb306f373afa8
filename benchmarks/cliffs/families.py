"""The families of programs, as users of NumPy write them. Most centres take about a megabyte."""

from __future__ import annotations

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.cliffs import programs
from benchmarks.cliffs.family import Family
from kernelgen import ops
from kernelgen.ops import nn

SQUARE, LINE = {"m": 512, "n": 512}, {"n": 2**18}
SHORT_ROWS, FEW_ROWS = ({"m": 2**16, "n": 3}, {"m": 2**14, "n": 12}), ({"m": 3, "n": 2**16},)
THIN = (*SHORT_ROWS, *FEW_ROWS)
ALL, WHOLE = ("float32", "float64", "float16", "int32"), ("float32", "int32", "uint8")
IMAGES = {"c": 32, "h": 32, "w": 32}
# A core makes about this many products in the time that it takes to move an element.
PRODUCTS = 16

MAPS = [
    Family("map", "m n, m n", SQUARE, {"plain": lambda x, y: np.maximum(x * y + x, y)}, THIN[:1], (*ALL, "uint8")),
    Family(
        "functions", "n", LINE,
        {"exp": lambda x: 1 / (1 + np.exp(-x)), "tanh": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
         "power": lambda x: (1 + math.e**-x) ** -1},
    ),
    Family(
        "choices", "n", LINE,
        {"where": lambda x: np.where(x < 0, 0, np.where(x > 1, 1, x)), "clip": lambda x: np.clip(x, 0, 1),
         "masks": programs.clipped_by_masks},
        dtypes=("float32", "int32"),
    ),
    Family("broadcast", "m n, n, m 1", SQUARE, {"plain": lambda x, row, column: (x - row) * column}, THIN),
    Family(
        "costly-scalar", "m n, 100", SQUARE,
        {"array": lambda x, c: x * np.exp(c).sum(), "terms": lambda x, c: x * sum(np.exp(c[i]) for i in range(100))},
        dtypes=("float32",),
    ),
    Family(
        "outer", "m, n", SQUARE,
        {"outer": lambda a, b: np.outer(a, b), "matmul": lambda a, b: a[:, None] @ b[None]}, THIN, ("float32",),
    ),
]  # fmt: skip

MOVES = [
    Family("transpose", "m n", SQUARE, {"plain": lambda x: x.T.copy()}, THIN, ("float32", "float64", "uint8")),
    Family(
        "permute", "a b c", {"a": 64, "b": 64, "c": 64}, {"plain": lambda x: x.transpose(2, 0, 1) + 1},
        ({"a": 256, "b": 256, "c": 3}, {"a": 2**12, "b": 8, "c": 8}), ("float32", "uint8"),
    ),
    Family(
        "join", "m n, m n", SQUARE,
        {"concatenate": lambda x, y: np.concatenate([x, y], 1),
         "stack": lambda x, y: np.stack([x, y], 1).reshape(x.shape[0], -1), "assigned": programs.joined},
        SHORT_ROWS, ("float32",),
    ),
    Family(
        "roll", "m n", SQUARE,
        {"roll": lambda x: np.roll(x, 1, 1) + x, "slices": lambda x: np.concatenate([x[:, -1:], x[:, :-1]], 1) + x,
         "take": lambda x: x[:, (ops.arange(x.shape[1]) - 1) % x.shape[1]] + x},
        SHORT_ROWS, ("float32",),
    ),
    Family("flip", "m n", SQUARE, {"plain": lambda x: x[::-1, ::-1] + x}, SHORT_ROWS, ("float32", "uint8")),
    Family(
        "gather", "v n, m<v", {**SQUARE, "v": 512},
        {"index": lambda x, i: x[i], "take": lambda x, i: np.take(x, i, 0)}, SHORT_ROWS[1:], ("float32",),
    ),
    Family(
        "scatter", "m n, m<v", {**SQUARE, "v": 64}, {"at": programs.added_at}, SHORT_ROWS[1:], ("float32", "int32"),
        fixed="v",
    ),
    Family(
        "histogram", "n<v", {**LINE, "v": 64},
        {"bincount": lambda i: np.bincount(i, minlength=64), "loop": programs.counted}, dtypes=("int32",), fixed="v",
    ),
]  # fmt: skip

REDUCTIONS = [
    Family(
        "sum-rows", "m n", SQUARE,
        {"sum": lambda x: x.sum(1), "einsum": lambda x: np.einsum("ij->i", x), "loops": programs.row_sums}, THIN, ALL,
    ),
    Family(
        "sum-columns", "m n", SQUARE,
        {"sum": lambda x: x.sum(0), "ones": lambda x: ops.ones(x.shape[0], x.dtype) @ x}, THIN, WHOLE,
    ),
    Family(
        "sum-middle", "a b c", {"a": 64, "b": 64, "c": 64}, {"sum": lambda x: x.sum(1)},
        ({"a": 1024, "c": 3}, {"a": 1024, "b": 3}), ("float32",),
    ),
    Family(
        "dot", "m n, m n", SQUARE,
        {"sum": lambda x, y: (x * y).sum(), "flat": lambda x, y: x.ravel() @ y.ravel(),
         "twice": lambda x, y: (x * y).sum(1).sum()},
        SHORT_ROWS[:1],
    ),
    Family("max-rows", "m n", SQUARE, {"max": lambda x: x.max(1)}, THIN, WHOLE),
    Family("argmax-rows", "m n", SQUARE, {"argmax": lambda x: x.argmax(1)}, THIN, WHOLE),
    Family(
        "variance", "m n", SQUARE,
        {"var": lambda x: x.var(0), "spelled": lambda x: ((x - x.mean(0)) ** 2).mean(0)}, THIN, ("float32",),
    ),
    Family(
        "masked-sum", "n, n?", LINE,
        {"where": lambda x, m: np.where(m, x, 0).sum(), "index": lambda x, m: x[m].sum(),
         "product": lambda x, m: (x * m).sum()},
        dtypes=("float32",),
    ),
    Family(
        "softmax", "m n", SQUARE, {"spelled": programs.softmax, "operator": nn.softmax}, THIN,
        ("float32", "float64", "float16"),
    ),
    Family(
        "layer-norm", "m n", SQUARE,
        {"spelled": lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5),
         "operator": nn.layer_norm},
        THIN, ("float32", "float16"),
    ),
    Family("scan-rows", "m n", SQUARE, {"cumsum": lambda x: np.cumsum(x, 1)}, THIN, ("float32", "int32")),
    Family("scan-columns", "m n", SQUARE, {"cumsum": lambda x: np.cumsum(x, 0)}, THIN[:1], ("float32",)),
    Family(
        "sort", "m n", {"m": 128, "n": 256}, {"sort": lambda x: np.sort(x, 0)},
        ({"m": 3, "n": 2**13}, {"m": 2**15, "n": 1}), ("uint8", "float32"), lambda s: s.m * s.n * math.log2(s.m),
    ),
    Family(
        "top-k", "m n", {"m": 64, "n": 1024},
        {"topk": lambda x: ops.topk(x, 5)[0], "sort": lambda x: np.sort(x)[:, :-6:-1]},
        dtypes=("float32",), reference=lambda x: np.sort(x)[:, :-6:-1],
    ),
]  # fmt: skip

PRODUCT_FAMILIES = [
    Family(
        "matmul", "m k, k n", {"m": 256, "k": 256, "n": 256},
        {"matmul": lambda a, b: a @ b, "broadcast": lambda a, b: (a[:, :, None] * b).sum(1),
         "swapped": lambda a, b: (b.T @ a.T).T, "loops": programs.matmul},
        ({"m": 1}, {"n": 1}, {"k": 3}, {"m": 2**14, "k": 8, "n": 8}, {"m": 8, "k": 2**14, "n": 8}), ALL,
        lambda s: s.m * s.k * s.n / PRODUCTS,
    ),
    Family(
        "batched-matmul", "b n n, b n n", {"b": 64, "n": 32},
        {"matmul": lambda a, b: a @ b, "einsum": lambda a, b: np.einsum("bij,bjk->bik", a, b)},
        ({"b": 2**13, "n": 3}, {"b": 1024, "n": 8}), ("float32", "complex64"), lambda s: s.b * s.n**3 / PRODUCTS,
    ),
    Family(
        "convolution", "1 c h w, f c 3 3", {**IMAGES, "f": 32}, {"conv2d": lambda x, w: nn.conv2d(x, w, padding=1)},
        ({"c": 3, "h": 128}, {"f": 1, "h": 128}, {"c": 128, "f": 128, "h": 7, "w": 7}), ("float32",),
        lambda s: 9 * s.c * s.f * s.h * s.w / PRODUCTS, programs.convolution, "cf",
    ),
    Family(
        "pool", "1 c h w", {"c": 32, "h": 64, "w": 64},
        {"pool": lambda x: nn.max_pool2d(x, 2), "reshape": programs.pooled}, ({"c": 2048, "h": 8, "w": 8},),
        ("float32", "uint8"), reference=programs.pooled,
    ),
    Family(
        "filter", "n, k", {"n": 2**16, "k": 16},
        {"convolve": lambda x, w: np.convolve(x, w, "valid"),
         "windows": lambda x, w: sliding_window_view(x, w.shape[0]) @ w[::-1]},
        ({"k": 3}, {"k": 255}), ("float32",), lambda s: s.n * s.k / 4,
    ),
    Family(
        "attention", "1 h n d, 1 g n d, 1 g n d", {"h": 4, "g": 4, "n": 256, "d": 32},
        {"spelled": programs.attention, "operator": nn.attention}, ({"g": 1}, {"d": 8}, {"h": 64, "g": 64, "n": 16}),
        ("float32", "float16"), lambda s: s.h * s.n**2 * (2 * s.d / PRODUCTS + 2), fixed="d",
    ),
    Family(
        "attention-gradient", "1 2 n d, 1 2 n d, 1 2 n d", {"n": 256, "d": 32}, {"keys": programs.slope_of_keys},
        dtypes=("float32",), work=lambda s: s.n**2 * s.d, reference=programs.slope_of_keys_by_hand, fixed="d",
    ),
    Family(
        "distances", "m d, n d", {**SQUARE, "d": 3},
        {"spelled": lambda a, b: np.sqrt(((a[:, None] - b) ** 2).sum(-1)),
         "norm": lambda a, b: np.linalg.norm(a[:, None] - b, axis=-1)},
        ({"d": 8}, {"d": 64}), ("float32",), lambda s: s.m * s.n * s.d / 4,
    ),
    Family(
        "nearest", "m d, n d", {**SQUARE, "d": 32},
        {"broadcast": lambda a, b: ((a[:, None] - b) ** 2).sum(-1).min(1),
         "expanded": lambda a, b: ((a * a).sum(1)[:, None] - 2 * a @ b.T + (b * b).sum(1)).min(1)},
        ({"d": 3}, {"m": 2**13, "n": 8}), ("float32",), lambda s: s.m * s.n * s.d / 4, fixed="d",
    ),
    Family("n-body", "n 3, n", {"n": 512}, {"broadcast": programs.forces}, work=lambda s: s.n**2),
    Family(
        "fft", "m n", {"m": 64, "n": 1024}, {"fft": lambda x: np.fft.fft(x)},
        ({"n": 1000}, {"n": 1021}, {"m": 2**12, "n": 16}), ("complex64",), lambda s: s.m * s.n * math.log2(s.n),
        fixed="n",
    ),
    Family("gates", "n", {"n": 2**10}, {"tensordot": programs.gates}, dtypes=("complex128", "float32"), fixed="n"),
]  # fmt: skip

STENCILS = [
    Family(
        "stencil", "m n", SQUARE,
        {"slices": programs.neighbours, "rolls": programs.neighbours_by_rolls, "loops": programs.neighbours_in_loops},
        ({"m": 2**14, "n": 12},), ("float32", "float64", "uint8"),
    ),
    Family(
        "blur", "m n c", {"m": 256, "n": 256, "c": 3}, {"padded": programs.blurred}, ({"c": 1}, {"c": 4}), ("float32",)
    ),
    Family("lattice", "9 m n", {"m": 128, "n": 256}, {"rolls": programs.lattice_step}, dtypes=("float32",)),
    Family("time-steps", "m n", {"m": 128, "n": 128}, {"slices": programs.relaxed}, work=lambda s: 100 * s.m * s.n),
    Family(
        "iterated-map", "n", {"n": 2**14}, {"where": programs.iterated}, dtypes=("float32",), work=lambda s: 200 * s.n
    ),
    Family("recurrence", "m n", SQUARE, {"rows": programs.smoothed}, SHORT_ROWS[1:], ("float32",)),
]  # fmt: skip

FAMILIES = {family.name: family for family in (*MAPS, *MOVES, *REDUCTIONS, *PRODUCT_FAMILIES, *STENCILS)}
