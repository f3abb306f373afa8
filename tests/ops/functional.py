"""Oracles for `nn` with the signatures of `torch.nn.functional`: in NumPy, and PyTorch's own."""

import functools
import math

import numpy as np


class Torch:
    """Takes and gives NumPy arrays."""

    def __getattr__(self, name):
        import torch

        def call(*args, **options):
            def wrap(value):
                return torch.tensor(value) if isinstance(value, np.ndarray) else value

            function = getattr(torch.nn.functional, name)
            result = function(*map(wrap, args), **{key: wrap(value) for key, value in options.items()})
            return [each.numpy() for each in result] if isinstance(result, tuple) else result.numpy()

        return call


def _each(value, rank):
    return np.broadcast_to(value, rank)


def _conv(x, w, stride=1, padding=0, dilation=1, groups=1):
    rank = x.ndim - 2
    stride, padding, dilation = (_each(value, rank) for value in (stride, padding, dilation))
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])
    sizes = (x.shape[2:] - dilation * (np.array(w.shape[2:]) - 1) - 1) // stride + 1
    result = np.zeros((len(x), len(w), *sizes), x.dtype)
    for o, c, *tap in np.ndindex(w.shape):
        places = [
            slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in zip(tap, dilation, sizes, stride, strict=True)
        ]
        result[:, o] += x[:, o // (len(w) // groups) * w.shape[1] + c, *places] * w[o, c, *tap]
    return result


def _conv_transpose(x, w, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    rank, sizes = x.ndim - 2, np.array(x.shape[2:])
    stride, padding, dilation = (_each(value, rank) for value in (stride, padding, dilation))
    full = (sizes - 1) * stride + dilation * (np.array(w.shape[2:]) - 1) + 1 + output_padding
    result = np.zeros((len(x), w.shape[1] * groups, *full), x.dtype)
    for c, o, *tap in np.ndindex(w.shape):
        places = [
            slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in zip(tap, dilation, sizes, stride, strict=True)
        ]
        result[:, c // (len(w) // groups) * w.shape[1] + o, *places] += x[:, c] * w[c, o, *tap]
    return result[..., *(slice(p, n - p) for p, n in zip(padding, full, strict=True))]


def _windows(x, kernel_size, stride, padding, dilation, ceil_mode):
    """For each axis and output, the positions of a window that are in the padded input."""
    rank, result = x.ndim - 2, []
    options = (_each(value, rank) for value in (kernel_size, stride or kernel_size, padding, dilation))
    for n, k, s, p, d in zip(x.shape[2:], *options, strict=True):
        last = (math.ceil if ceil_mode else math.floor)((n + 2 * p - d * (k - 1) - 1) / s)
        starts = [start for start in range(-p, last * s - p + 1, s) if start < n]
        result.append([[i for i in range(start, start + k * d, d) if i < n + p] for start in starts])
    return result


def _pool(x, windows, function, dtype=None):
    """`function` takes the elements of a window, their flat positions, and their number with the padding."""
    result = np.zeros((*x.shape[:2], *map(len, windows)), dtype or x.dtype)
    flat, numbers = x.reshape(*x.shape[:2], -1), np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:])
    for at in np.ndindex(result.shape[2:]):
        places = [window[i] for window, i in zip(windows, at, strict=True)]
        inside = numbers[
            np.ix_(*([i for i in each if 0 <= i < n] for each, n in zip(places, x.shape[2:], strict=True)))
        ]
        result[..., *at] = function(flat[..., inside.ravel()], inside.ravel(), math.prod(map(len, places)))
    return result


def _max_pool(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    windows = _windows(x, kernel_size, stride, padding, dilation, ceil_mode)
    values = _pool(x, windows, lambda values, *_: values.max(-1))
    return (values, _pool(x, windows, lambda v, at, _: at[v.argmax(-1)], "int64")) if return_indices else values


def _avg_pool(x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
    windows = _windows(x, kernel_size, stride, padding, 1, ceil_mode)
    return _pool(x, windows, lambda values, at, count: values.sum(-1) / (count if count_include_pad else len(at)))


def _adaptive(function, x, sizes):
    pairs = zip(x.shape[2:], _each(sizes, x.ndim - 2), strict=True)
    windows = [[range(i * n // m, math.ceil((i + 1) * n / m)) for i in range(m)] for n, m in pairs]
    return _pool(x, windows, lambda values, *_: function(values, -1))


def _standardize(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def _channels(x, vector):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _softmax(x, dim):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(dim, keepdims=True))
    return powers / powers.sum(dim, keepdims=True)


def _attention(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) if enable_gqa else x for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    mask = np.tri(*scores.shape[-2:], dtype=bool) if is_causal else attn_mask
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return np.nan_to_num(_softmax(scores, -1)) @ v


def _cubic(distance, a):
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _interpolate(x, size, mode, align_corners=None, antialias=False):
    for axis, new in enumerate(size, 2):
        old, i = x.shape[axis], np.arange(new)
        if mode.startswith("nearest"):
            x = x.take((2 * i + (mode != "nearest")) * old // (2 * new), axis)
            continue
        centers = i * (old - 1) / max(new - 1, 1) if align_corners else (i + 0.5) * old / new - 0.5
        samples = np.arange(old) if antialias else np.arange(-3, old + 3)
        distances = abs(centers[:, None] - samples) / (max(old / new, 1) if antialias else 1)
        weights = _cubic(distances, -0.5 if antialias else -0.75) if mode == "bicubic" else np.maximum(1 - distances, 0)
        weights = (weights / weights.sum(1, keepdims=True)).astype(x.dtype)
        x = np.moveaxis(np.tensordot(weights, x.take(samples, axis, mode="clip"), (1, axis)), 0, axis)
    return x


def _gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf, [x.dtype])(x / math.sqrt(2)))


def _batch_norm(x, mean, var, weight, bias, training=False):
    if training:
        return _standardize(x, (0, *range(2, x.ndim))) * _channels(x, weight) + _channels(x, bias)
    return (x - _channels(x, mean)) * _channels(x, weight / np.sqrt(var + 1e-5)) + _channels(x, bias)


def _group_norm(x, groups, weight, bias):
    return _standardize(x.reshape(len(x), groups, -1), -1).reshape(x.shape) * _channels(x, weight) + _channels(x, bias)


def _elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


NUMPY = {
    **{f"conv{rank}d": _conv for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _conv_transpose for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": _max_pool for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": _avg_pool for rank in (1, 2, 3)},
    "adaptive_avg_pool2d": functools.partial(_adaptive, np.mean),
    "adaptive_max_pool2d": functools.partial(_adaptive, np.max),
    "interpolate": _interpolate,
    "linear": lambda x, w, bias=0: x @ w.T + bias,
    "embedding": lambda indices, w: w[indices],
    "softmax": _softmax,
    "log_softmax": lambda x, dim: x - np.logaddexp.reduce(x, dim, keepdims=True),
    "scaled_dot_product_attention": _attention,
    "layer_norm": lambda x, shape, weight=1, bias=0: _standardize(x, tuple(range(-len(shape), 0))) * weight + bias,
    "rms_norm": lambda x, shape, weight, eps: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight,
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "instance_norm": lambda x, weight, bias: _group_norm(x, x.shape[1], weight, bias),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: x.clip(0, 6),
    "hardtanh": lambda x: x.clip(-1, 1),
    "leaky_relu": lambda x, slope=0.01: np.where(x > 0, x, x * slope),
    "prelu": lambda x, weight: np.where(x > 0, x, x * _channels(x, weight)),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: alpha * _elu(x / alpha),
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "gelu": _gelu,
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "softplus": lambda x, beta=1: np.logaddexp(0, beta * x) / beta,
    "logsigmoid": lambda x: -np.logaddexp(0, -x),
    "softsign": lambda x: x / (1 + abs(x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "hardsigmoid": lambda x: (x / 6 + 0.5).clip(0, 1),
    "hardswish": lambda x: x * (x / 6 + 0.5).clip(0, 1),
    "glu": lambda x: x[..., : x.shape[-1] // 2] / (1 + np.exp(-x[..., x.shape[-1] // 2 :])),
}
