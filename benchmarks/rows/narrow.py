"""Products of 8-bit integers and of bfloat16, and matrix-vector products with small weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks.rows.convolutions import convolution
from benchmarks.rows.products import matmul, matrix_vector
from benchmarks.workload import Array, Spelling, Workload

# NumPy widens this many rows of weights at a time, so that they stay in the cache.
_ROWS_AT_ONCE = 16
_SCALE = 2.0**-10


def _widened(spelling: Spelling, least: type = np.float32) -> Spelling:
    """BLAS has no narrow types."""

    def in_numpy(a: Array, b: Array, out: Array) -> None:
        wide: Array = np.empty(out.shape, np.float64 if out.dtype == np.float64 else least)
        spelling(a.astype(wide.dtype), b.astype(wide.dtype), wide)
        out[...] = wide

    return in_numpy


def _packed_once(pack: Callable[..., Any]) -> Callable[..., Any]:
    """Some of PyTorch's kernels take only weights that it has packed ahead. Tensors are hashed by identity."""
    return functools.lru_cache(maxsize=1)(pack)


def in_bfloat16(plain: Workload) -> Workload:
    """A matmul or a convolution."""
    spellings = {name: plain.spellings[name] for name in ("kernelgen", "PyTorch", "torch.compile")}
    spellings["NumPy"] = _widened(plain.spelled_for("NumPy")[0])
    return replace(plain, kind="narrow", spellings=spellings, dtype="bfloat16")


def int8_matmul(name: str, m: int, n: int, k: int) -> Workload:
    spellings: dict[str, Spelling] = {
        "kernelgen": lambda a, b: kg.ops.matmul(a, b, out_dtype="int32"),
        "NumPy": _widened(np.matmul, np.float64),
        "PyTorch": lambda torch, a, b, out: torch._int_mm(a, b, out=out),
        "torch.compile": lambda torch, a, b: torch._int_mm(a, b),
    }
    return replace(matmul(name, m, n, k), kind="narrow", spellings=spellings, dtype="int32", input_dtypes=("int8",) * 2)


def int8_convolution(name: str, channels: int, filters: int, size: int, window: int, stride: int = 1) -> Workload:
    """Of a uint8 image, with the sums scaled to float32. PyTorch has no convolution that gives the integers."""
    plain = convolution(name, channels, filters, size, window, stride)
    geometry = [stride] * 2, [window // 2] * 2, [1, 1], 1

    def in_kernelgen(x: Any, w: Any) -> Any:
        sums = kg.ops.nn.conv2d(x, w, strides=stride, padding=window // 2, out_dtype="int32")
        return sums.astype("float32") * _SCALE

    @_packed_once
    def packed(torch: Any, w: Any) -> Any:
        scales, zeros = torch.ones(filters), torch.zeros(filters, dtype=torch.int64)
        return torch.ops.onednn.qconv_prepack(w, scales, _SCALE, 0, *geometry, plain.inputs[0]), scales, zeros

    def in_torch(torch: Any, x: Any, w: Any, out: Any) -> Any:
        result: tuple[object, ...] = 1.0, 0, torch.float32, "none", [], ""
        return torch.ops.onednn.qconv2d_pointwise(x, _SCALE, 0, *packed(torch, w), None, *geometry, *result)

    in_numpy = _widened(lambda x, w, out: plain.spelled_for("NumPy")[0](x, w * _SCALE, out))
    spellings: dict[str, Spelling] = {"kernelgen": in_kernelgen, "NumPy": in_numpy, "PyTorch": in_torch}
    return replace(plain, kind="narrow", spellings=spellings, input_dtypes=("uint8", "int8"))


def half_matrix_vector(name: str, rows: int, columns: int, dtype: str) -> Workload:
    def in_numpy(a: Array, x: Array, out: Array) -> None:
        for first in range(0, rows, _ROWS_AT_ONCE):
            _widened(np.matmul)(a[first : first + _ROWS_AT_ONCE], x, out[first : first + _ROWS_AT_ONCE])

    plain = matrix_vector(name, rows, columns)
    spellings = {name: plain.spellings[name] for name in ("kernelgen", "torch.compile")}
    spellings["NumPy"] = in_numpy
    spellings["PyTorch"] = (*plain.spelled_for("PyTorch"), lambda torch, a, x, out: (x[None] @ a.T)[0])
    return replace(plain, kind="small weights", spellings=spellings, dtype=dtype)


def quantized_matrix_vector(
    name: str, rows: int, columns: int, bits: int, group: int, is_spelled_out: bool = False
) -> Workload:
    """The vector is float32 for everyone. Each group of a row has a scale."""

    def spelled_out(library: Any, x: Any, packed: Any, scales: Any) -> Any:
        levels = library.stack([packed & 15, packed >> 4], -1) if bits == 4 else packed
        floats = levels.astype("float32") if library is np else levels.float()
        weights = (floats - 8 if bits == 4 else floats).reshape(*scales.shape, group) * scales[:, :, None]
        return weights.reshape(-1, columns) @ x

    def in_numpy(x: Array, packed: Array, scales: Array, out: Array) -> None:
        for first in range(0, rows, _ROWS_AT_ONCE):
            some = slice(first, first + _ROWS_AT_ONCE)
            out[some] = spelled_out(np, x, packed[some], scales[some])

    @_packed_once
    def for_torch(torch: Any, packed: Any, scales: Any) -> Any:
        if bits == 8:
            return packed, scales[:, 0].contiguous()
        levels = torch.stack([packed & 15, packed >> 4], -1).reshape(rows, columns).int()
        with_offsets = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
        return torch._convert_weight_to_int4pack_for_cpu(levels, 1), group, with_offsets

    def in_torch(torch: Any, x: Any, packed: Any, scales: Any, out: Any) -> Any:
        if bits == 8 and group < columns:  # its kernel has one scale for a row
            return spelled_out(torch, x, packed, scales)
        kernel = torch._weight_int8pack_mm if bits == 8 else torch._weight_int4pack_mm_for_cpu
        return kernel(x[None], *for_torch(torch, packed, scales))[0]

    by_operator = functools.partial(kg.ops.nn.quantized_dense, bits=bits)
    return Workload(
        name,
        "small weights",
        inputs=((columns,), (rows, columns * bits // 8), (rows, columns // group)),
        output=(rows,),
        operations=2 * rows * columns,
        spellings={
            "kernelgen": lambda x, w, s: spelled_out(np, x, w, s) if is_spelled_out else by_operator(x, w, s),
            "NumPy": in_numpy,
            "PyTorch": in_torch,
            "torch.compile": spelled_out,
            "Numba": lambda loops: loops.nibbles_by_vector if bits == 4 else loops.bytes_by_vector,
        },
        input_dtypes=("float32", "uint8" if bits == 4 else "int8", "float32"),
    )
