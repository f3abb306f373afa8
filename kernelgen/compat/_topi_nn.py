"""`topi.nn`, `topi.image`, and the NumPy references of `topi.testing`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen import ops, te
from kernelgen.graph._ir.layers import SPATIAL
from kernelgen.ops import nn
from kernelgen.ops._call import OpCall, listed
from kernelgen.ops.nn._windows import explicit_padding, shared_out


def _layouts(rank: int) -> tuple[str, str]:
    return f"NC{SPATIAL[rank]}", f"N{SPATIAL[rank]}C"


def conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    dilation: Any,
    data_layout: str = "NCHW",
    kernel_layout: str = "",
    out_dtype: Any = None,
    layout: str = "",
) -> Any:
    layout = layout or data_layout
    kernel_layout = kernel_layout or ("HWIO" if layout == "HWCN" else "")
    return nn.conv2d(input, filter, strides, padding, dilation, 1, layout, kernel_layout or None, out_dtype or None)


def _convolution(layout: str, kernel_layout: str | None = None) -> Callable[..., Any]:
    def convolve(
        data: Any, kernel: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, out_dtype: Any = None, **old: Any
    ) -> Any:
        return _grouped(layout, kernel_layout)(
            data, kernel, old.pop("strides", stride), padding, dilation, 1, out_dtype, **old
        )

    return convolve


def _grouped(layout: str, kernel_layout: str | None = None) -> Callable[..., Any]:
    def convolve(
        data: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, groups: Any = 1, out_dtype: Any = None
    ) -> Any:
        return nn.conv(data, kernel, stride, padding, dilation, groups, layout, kernel_layout, out_dtype or None)

    return convolve


def _depthwise(layout: str) -> Callable[..., Any]:
    """The classic filter has an axis for the channels, and one for the outputs of each."""

    def convolve(data: Any, kernel: Any, stride: Any, padding: Any, dilation: Any = 1, out_dtype: Any = None) -> Any:
        shape = (-1, 1, *kernel.shape[2:]) if layout == "NCHW" else (*kernel.shape[:2], 1, -1)
        return nn.depthwise_conv2d(
            data, kernel.reshape(shape), stride, padding, dilation, layout, out_dtype=out_dtype or None
        )

    return convolve


def conv_transpose(
    data: Any, kernel: Any, strides: Any, padding: Any, out_dtype: Any = None, output_padding: Any = 0, groups: int = 1
) -> Any:
    return nn.conv_transpose(data, kernel, strides, padding, output_padding, 1, groups, out_dtype=out_dtype or None)


def _pool(default_layout: str) -> Callable[..., Any]:
    def pool(
        data: Any,
        kernel: Any,
        stride: Any,
        dilation: Any,
        padding: Any,
        pool_type: str,
        ceil_mode: bool = False,
        layout: str = default_layout,
        count_include_pad: bool = True,
    ) -> Any:
        if _is_max(pool_type):
            return nn.max_pool(data, kernel, stride, padding, dilation, ceil_mode, layout)
        return nn.avg_pool(data, kernel, stride, padding, dilation, ceil_mode, layout, count_include_pad)

    return pool


def _is_max(pool_type: str) -> bool:
    return OpCall("pool").choice(pool_type, ("max", "avg"), "pool_type") == "max"


def adaptive_pool(data: Any, output_size: Any, pool_type: str, layout: str | None = None) -> Any:
    return (nn.adaptive_max_pool if _is_max(pool_type) else nn.adaptive_avg_pool)(data, output_size, layout)


def pad(data: Any, pad_before: Any, pad_after: Any = None, pad_value: Any = 0.0, name: str = "PadInput") -> Any:
    """Always a stage of its own, since classic schedules inline it."""
    padded = ops.pad(data, list(zip(pad_before, pad_after or pad_before, strict=True)), constant_values=pad_value)
    return ops.copy(data) if padded is data else padded


def dilate(data: Any, strides: Any, dilation_value: Any = 0.0, name: str = "DilatedInput") -> Any:
    def element(*i: Any) -> Any:
        is_kept = te.all(*(j % step == 0 for j, step in zip(i, strides, strict=True) if step != 1))
        value = data(*(j // step for j, step in zip(i, strides, strict=True)))
        return te.if_then_else(is_kept, value, te.const(dilation_value, data.dtype))

    return te.compute([(size - 1) * step + 1 for size, step in zip(data.shape, strides, strict=True)], element, name)


def get_pad_tuple(padding: Any, kernel: Any) -> tuple[Any, ...]:
    """All the starts, and then all the ends."""
    call = OpCall("get_pad_tuple")
    if isinstance(padding, str):
        ends = [shared_out(call, padding, size - 1)[::-1] for size in kernel]
    else:
        ends = explicit_padding(call, padding, len(kernel))
    return tuple(pair[end] for end in (0, 1) for pair in ends)


def matmul(
    tensor_a: Any,
    tensor_b: Any,
    bias: Any = None,
    out_dtype: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Any:
    a, b = ("ki" if transpose_a else "ik"), ("jk" if transpose_b else "kj")
    product = ops.einsum(f"...{a},...{b}->...ij", tensor_a, tensor_b, out_dtype=out_dtype or None)
    return product if bias is None else product + bias.astype(product.dtype)


def batch_matmul(
    tensor_a: Any,
    tensor_b: Any,
    oshape: Any = None,
    out_dtype: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = True,
) -> Any:
    return matmul(tensor_a, tensor_b, None, out_dtype, transpose_a, transpose_b)


def batch_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    moving_mean: Any,
    moving_var: Any,
    axis: int | None = None,
    epsilon: float | None = None,
    center: bool | None = None,
    scale: bool | None = None,
) -> list[Any]:
    parameters = None if scale is False else gamma, None if center is False else beta, moving_mean, moving_var
    normal = nn.batch_norm(data, *parameters, 1 if axis is None else axis, 1e-5 if epsilon is None else epsilon)
    return [normal, ops.copy(moving_mean), ops.copy(moving_var)]


def resize2d(
    data: Any,
    roi: Any,
    size: Any,
    layout: str = "NCHW",
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "",
    bicubic_alpha: float = -0.5,
    bicubic_exclude: int = 0,
) -> Any:
    is_aligned = coordinate_transformation_mode == "align_corners"
    rounding = rounding_method or ("round" if is_aligned else "floor")
    return ops.resize(
        data,
        size,
        method.removesuffix("_neighbor"),
        axes=[layout.index(letter) for letter in SPATIAL[data.ndim - 2]],
        coordinates=coordinate_transformation_mode,
        rounding="round_prefer_ceil" if rounding == "round" else rounding,
        cubic_coefficient=bicubic_alpha,
        exclude_outside=bool(bicubic_exclude),
    )


def upsampling(
    data: Any,
    scale_h: Any,
    scale_w: Any,
    layout: str = "NCHW",
    method: str = "nearest_neighbor",
    align_corners: bool = False,
) -> Any:
    size = [round(int(data.shape[layout.index(letter)]) * scale) for letter, scale in (("H", scale_h), ("W", scale_w))]
    return resize2d(data, None, size, layout, method, "align_corners" if align_corners else "asymmetric")


IMAGE = {"resize2d": resize2d}


def operators() -> dict[str, Any]:
    names: dict[str, Any] = {f.__name__: f for f in (adaptive_pool, batch_matmul, batch_norm, conv2d, dilate)}
    names |= {f.__name__: f for f in (get_pad_tuple, matmul, pad, upsampling)}
    names |= {name: getattr(nn, name) for name in ("bias_add", "layer_norm", "log_softmax", "prelu", "relu", "softmax")}
    for rank in SPATIAL:
        names[f"pool{rank}d"] = _pool(_layouts(rank)[0])
        names[f"conv{rank}d_transpose_{_layouts(rank)[0].lower()}"] = conv_transpose
        for layout in _layouts(rank):
            names[f"conv{rank}d_{layout.lower()}"] = (_grouped if rank == 3 else _convolution)(layout)
            names[f"group_conv{rank}d_{layout.lower()}"] = _grouped(layout)
    return names | {
        "conv2d_hwcn": _convolution("HWCN", "HWIO"),
        "dense": lambda data, weight, bias=None, out_dtype=None: nn.dense(data, weight, bias, out_dtype or None),
        "depthwise_conv2d_nchw": _depthwise("NCHW"),
        "depthwise_conv2d_nhwc": _depthwise("NHWC"),
        "fast_softmax": nn.softmax,
        "flatten": lambda data: data.reshape(data.shape[0], -1),
        "global_pool": lambda data, pool_type, layout="NCHW": adaptive_pool(data, 1, pool_type, layout),
        "group_conv2d_transpose_nchw": conv_transpose,
        "group_norm": lambda data, gamma, beta, num_groups, channel_axis, axes, epsilon=1e-5: nn.group_norm(
            data, num_groups, gamma, beta, channel_axis, epsilon
        ),
        "leaky_relu": lambda x, alpha: nn.leaky_relu(x, alpha),
        "pool": lambda data, kernel, stride, *rest, **options: names["pool2d"](
            data, kernel, stride, 1, *rest, **options
        ),
        "rms_norm": nn.rms_norm,
    }


def conv2d_nchw_python(a_np: Any, w_np: Any, stride: Any, padding: Any, groups: int = 1) -> Any:
    top, left, bottom, right = get_pad_tuple(padding, w_np.shape[2:])
    down, across = (listed(stride) * 2)[:2]
    padded = np.pad(a_np, [(0, 0), (0, 0), (top, bottom), (left, right)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w_np.shape[2:], (2, 3))[:, :, ::down, ::across]
    pairs = zip(np.split(windows, groups, 1), np.split(w_np, groups), strict=True)
    return np.concatenate([np.einsum("nchwyx,ocyx->nohw", x, w, optimize=True) for x, w in pairs], 1)


def conv2d_nhwc_python(a_np: Any, w_np: Any, stride: Any, padding: Any, groups: int = 1) -> Any:
    result = conv2d_nchw_python(a_np.transpose(0, 3, 1, 2), w_np.transpose(3, 2, 0, 1), stride, padding, groups)
    return result.transpose(0, 2, 3, 1)


def depthwise_conv2d_python_nchw(input_np: Any, filter_np: Any, stride: Any, padding: Any) -> Any:
    filters = filter_np.reshape(math.prod(filter_np.shape[:2]), 1, *filter_np.shape[2:])
    return conv2d_nchw_python(input_np, filters, stride, padding, input_np.shape[1])


def dilate_python(input_np: Any, strides: Any, dilation_value: float = 0.0) -> Any:
    shape = [(size - 1) * step + 1 for size, step in zip(input_np.shape, strides, strict=True)]
    result = np.full(shape, dilation_value, input_np.dtype)
    result[tuple(slice(None, None, step) for step in strides)] = input_np
    return result


def log_softmax_python(a_np: Any, axis: int = 1) -> Any:
    return a_np - np.logaddexp.reduce(a_np, axis, keepdims=True)


def softmax_python(a_np: Any, axis: int = 1) -> Any:
    return np.exp(log_softmax_python(a_np, axis))


def references() -> dict[str, Any]:
    functions = (conv2d_nchw_python, conv2d_nhwc_python, depthwise_conv2d_python_nchw, dilate_python)
    return {f.__name__: f for f in (*functions, log_softmax_python, softmax_python)}
