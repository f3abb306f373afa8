"""The first and second derivatives of every operator that has them are PyTorch's, at zeros, ties and kinks too."""

import inspect
import pathlib
import re

import numpy as np
import pytest

from kernelgen import ops, te
from tests.ops.checking import integers, normal
from tests.ops.gradients.oracles import Gradients

with_torch = pytest.mark.needs("torch")


def check(expressions, symbolic=None, **arrays):
    import torch

    with Gradients(**arrays) as batch:
        for name, shape in (symbolic or {}).items():
            batch.tensor(arrays[name], shape)
        batch.all_agree(expressions, xp=torch, F=torch.nn.functional)


@with_torch
def test_math():
    check(
        """
        xp.sin(x); xp.cos(x); xp.tan(u); xp.sinh(x); xp.cosh(x); xp.tanh(x); xp.asin(u); xp.acos(u); xp.atan(x)
        xp.asinh(x); xp.acosh(p + 1); xp.atanh(u); xp.exp(x); xp.exp2(x); xp.expm1(x); xp.log(p); xp.log2(p)
        xp.log10(p); xp.log1p(p); xp.erf(x); xp.sqrt(p); xp.rsqrt(p); xp.square(x); xp.reciprocal(x); xp.deg2rad(x)
        xp.rad2deg(x); xp.negative(x); xp.positive(x); xp.abs(k); xp.sign(k); xp.floor(x); xp.ceil(x); xp.trunc(x)
        xp.round(x); xp.rint(x) -> xp.round(x); xp.cbrt(x) -> x.sign() * x.abs() ** (1 / 3); xp.sigmoid(far)
        xp.add(x, u); xp.subtract(x, u); xp.multiply(x, u); xp.divide(x, p); xp.pow(p, x); x ** 3; p ** 0.5; 2 ** x
        xp.pow(p, n) -> (n * p.log()).exp(); xp.remainder(x, p); xp.fmod(x, p); xp.atan2(x, u); xp.hypot(x, u)
        xp.copysign(x, u) -> x.abs() * u.sign()
        xp.floor_divide(x, p) + x -> x + 0 * p; xp.trunc_divide(x, p) -> xp.div(x, p, rounding_mode="trunc")
        xp.maximum(k, n); xp.minimum(k, n); xp.fmax(k, n); xp.fmin(k, n); xp.logaddexp(k, n); xp.nextafter(x, u)
        xp.clip(k, -1, 3); xp.clip(x, u - 1, p + 1); xp.where(k > 0, x, u); xp.nan_to_num(odd); xp.ldexp(x, i)
        xp.astype(x, "float64") -> x.double(); xp.copy(x) -> x.clone(); xp.asarray(x) -> x + 0
        """,
        x=normal(9),
        u=np.tanh(normal(9, seed=1)) * 0.9,
        p=abs(normal(9, seed=2)) + 0.5,
        k=np.float32([-3, -1, 0, 0, 1, 2, 3, 6, 0]),
        n=np.float32([1, 1, 0, 2, 1, 2, 0, 3, 1]),
        i=integers(9, low=0, high=4),
        far=np.float32([-200, -20, 0, 3, 200]),
        odd=np.float32([np.nan, np.inf, -np.inf, 2]),
    )


@with_torch
def test_math_at_special_points():
    unary = """sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh exp exp2 expm1 log log2 log10 log1p erf sqrt
        rsqrt square reciprocal abs sigmoid nan_to_num"""
    binary = "multiply divide remainder fmod atan2 hypot copysign maximum minimum fmax fmin logaddexp"
    a, b = np.float64(np.meshgrid([-2, -1, 0, 1, 2], [-2, -1, 0, 1, 2]))
    check(
        ";".join([*(f"xp.{f}(x)" for f in unary.split()), *(f"xp.{f}(a, b)" for f in binary.split())])
        + """
        x ** 0; x ** 1; x ** 2; x ** 3; x ** 5; x ** -2; x ** 0.5; x ** 1.5; 0 ** x; xp.pow(a, b + 3)
        xp.cbrt(a * a) -> (a * a) ** (1 / 3); xp.clip(a, b, b + 1); xp.logaddexp(far, far.T); xp.tanh(far)
        """,
        x=np.float64([-2, -1, -0.5, -0.0, 0, 0.5, 1, 2]),
        a=a,
        b=b,
        far=np.float64([[-800, 800], [-np.inf, 800]]),
    )


@with_torch
def test_rows_with_zeros_and_ties():
    orders = [0.5, 1, 1.5, 2, 3, -1, -2.5, -np.inf]
    check(
        ";".join(f"xp.norm(k, float('{p}'), 1) -> xp.linalg.vector_norm(k, float('{p}'), 1)" for p in orders)
        + """
        xp.prod(k, 1); xp.prod(k[:2, 1:3]); xp.cumprod(k, 1); xp.cumprod(k, 0); xp.logsumexp(k, 1)
        xp.cumprod(k, 1, reverse=True, exclusive=True) -> F.pad(k.flip(1), (1, -1), value=1).cumprod(1).flip(1)
        xp.scatter(k[:, 0], rows, k[:, 1:].ravel(), 0, "mul") -> k.prod(1)
        xp.var(k, 1) -> k.var(1, correction=0); xp.std(k, 1, ddof=1) -> k.std(1); xp.topk(k, 4)[0].sum(1) ** 2
        nn.softmax(k) -> k.softmax(1); nn.log_softmax(k) -> k.log_softmax(1); nn.layer_norm(k) -> F.layer_norm(k, (4,))
        nn.rms_norm(k) -> F.rms_norm(k, (4,), None, 1e-5); nn.softmax(k + hidden) -> (k + hidden).softmax(1)
        """,
        k=np.float64([[1, 2, 2, -2], [0, 3, 1, 3], [2, 0, -2, 0], [0, 0, 0, 5], [0, 0, 0, 0], [3, 3, 3, 3]]),
        rows=np.arange(6).repeat(3),
        hidden=np.float64([0, -np.inf, 0, 0]),
    )


@with_torch
def test_activations():
    check(
        """
        nn.relu(x) -> F.relu(x); nn.relu6(x) -> F.relu6(x); nn.hardtanh(x) -> F.hardtanh(x); nn.elu(x) -> F.elu(x)
        nn.leaky_relu(x) -> F.leaky_relu(x); nn.celu(x, 2.0) -> F.celu(x, 2.0); nn.selu(x) -> F.selu(x)
        nn.gelu(x) -> F.gelu(x); nn.gelu(x, "tanh") -> F.gelu(x, approximate="tanh"); nn.silu(x) -> F.silu(x)
        nn.softplus(x, 3) -> F.softplus(x, 3); nn.softsign(x) -> F.softsign(x); nn.mish(x) -> F.mish(x)
        nn.hardsigmoid(x) -> F.relu6(x + 3) / 6; nn.hardswish(x) -> F.hardswish(x); nn.glu(t) -> F.glu(t)
        nn.log_sigmoid(x) -> F.logsigmoid(x); nn.prelu(t, v) -> F.prelu(t, v)
        """,
        x=np.float32([*np.linspace(-7, 7, 29), -200, 200, 1e-5, -1e-5]),
        t=normal(2, 3, 4),
        v=normal(3),
    )


@with_torch
def test_reductions_and_products():
    check(
        """
        xp.sum(x); xp.sum(x, (0, 2), keepdims=True); xp.mean(x, 1); xp.prod(k, 1); xp.prod(x); xp.logsumexp(x, 1)
        xp.max(k, 1) -> k.amax(1); xp.min(k) -> k.amin(); xp.max(x, (0, 2)) -> x.amax((0, 2))
        xp.var(x, 1, ddof=1) -> x.var(1); xp.std(k, 1) -> k.std(1, correction=0); xp.norm(k, 2, 1); xp.norm(k, 1, 1)
        xp.norm(x, 3, 2); xp.norm(k, float("inf"), 1) -> xp.linalg.vector_norm(k, float("inf"), 1)
        xp.matmul(x, m); m.T @ v; xp.dot(v, v); xp.outer(v, m[0]); xp.trace(k); xp.tensordot(x, m, 1); k @ k
        x[:, None] @ x.mT; xp.einsum("ii,ij->j", k, m); xp.einsum("abc,cd,c->bd", x, m, v)
        nn.dense(x, k, v) -> F.linear(x, k, v); nn.bias_add(x, v, 2) -> x + v
        """,
        x=normal(2, 3, 4),
        k=np.float32([[1, 2, 2, -2], [0, 3, 1, 3], [0, 0, -2, 5], [0, 0, 0, 0]]),
        m=normal(4, 5),
        v=normal(4),
    )


@with_torch
def test_shapes():
    check(
        """
        xp.reshape(x, (4, 6)); xp.reshape(x, (3, 2, 2, 2)); xp.ravel(x); xp.swapaxes(x, 0, 2); xp.moveaxis(x, 0, 2)
        xp.transpose(x) -> x.permute(2, 1, 0); xp.matrix_transpose(x) -> x.mT; xp.expand_dims(x, 1) -> x[:, None]
        xp.squeeze(x[:1]); xp.broadcast_to(v, (3, 2, 4)); xp.broadcast_arrays(x, v)[1] -> xp.broadcast_tensors(x, v)[1]
        xp.flip(x, (0, 2)); xp.roll(x, 5); xp.roll(x, -1, 1); xp.tile(x, (2, 1, 3)); xp.diagonal(x, 1, 1, 2)
        xp.repeat(x, 3, 1) -> x.repeat_interleave(3, 1); xp.diag(v, 1); xp.tril(x); xp.triu(x, 1); xp.diff(x, 2)
        xp.repeat(v, [2, 0, 1, 3]) -> v.repeat_interleave(xp.tensor([2, 0, 1, 3])); xp.concatenate([x, x[:, 1:]], 1)
        xp.stack([v, v * v], 1); xp.hstack([v, v]); xp.vstack([v, x[0]]); xp.split(x, 2, 2)[1]; x[1, ::2, 1::3]
        xp.array_split(x, 3, 2)[0] -> x.tensor_split(3, 2)[0]; xp.unstack(x, 1)[2] -> x.unbind(1)[2]
        x[..., ::-2] -> x.flip(2)[..., ::2]; xp.meshgrid(v, x[0, 0], indexing="ij")[1]; xp.full_like(x, 2.0) * x
        xp.full((2, 3), v[1]) -> v[1].expand(2, 3); xp.pad(x, [(0, 0), (1, 2), (-1, 1)]) -> F.pad(x, (-1, 1, 1, 2))
        xp.pad(x, [(0, 0), (2, 1), (1, 3)], "edge") -> F.pad(x, (1, 3, 2, 1), "replicate")
        xp.pad(x, [(0, 0), (2, 1), (1, 3)], "reflect") -> F.pad(x, (1, 3, 2, 1), "reflect")
        xp.pad(x, [(0, 0), (2, 1), (1, 3)], "wrap") -> F.pad(x, (1, 3, 2, 1), "circular")
        xp.pad(v, (2, 9), "symmetric") -> v[[1, 0, 0, 1, 2, 3, 3, 2, 1, 0, 0, 1, 2, 3, 3]]
        xp.resize(x, (5, 7)) -> F.interpolate(x[None], (5, 7), mode="bilinear")[0]
        xp.resize(x, (6, 3), "nearest") -> F.interpolate(x[None], (6, 3))[0]
        xp.resize(x, (2, 3), "cubic", antialias=True, exclude_outside=True, cubic_coefficient=-0.5)
            -> F.interpolate(x[None], (2, 3), mode="bicubic", antialias=True)[0]
        """,
        x=normal(2, 3, 4),
        v=normal(4),
    )


@with_torch
def test_indices_and_order():
    check(
        """
        xp.take(x, i, 1) -> x[:, i]; xp.take(x, i); xp.take(x, i * 3, 1, mode="wrap") -> x[:, i * 3 % 5]; x[j % 3, j]
        xp.take_along_axis(x, j, 1) -> x.gather(1, j); nn.embedding(j % 3, x) -> F.embedding(j % 3, x)
        xp.scatter_add(x, j, u, 1) -> x.scatter_add(1, j, u); xp.scatter(x, once, u, 1) -> x.scatter(1, once, u)
        xp.scatter_add(x, i, u[:, :1], 1) -> x.index_add(1, i % 5, u[:, :1].expand(3, 4))
        xp.scatter(k, j, n, 1, "max") -> k.scatter_reduce(1, j, n, "amax")
        xp.scatter(k, j, n, 1, "min") -> k.scatter_reduce(1, j, n, "amin")
        xp.scatter(k, j, n, 1, "mul") -> k.scatter_reduce(1, j, n, "prod")
        xp.bincount(j[0], u[0], 5, dtype="float32") -> xp.zeros(5).index_add(0, j[0], u[0])
        xp.cumsum(x, 1); xp.cumsum(x, 0, reverse=True, exclusive=True) -> x.sum(0) - x.cumsum(0); xp.cumprod(k, 1)
        xp.cummax(k, 1) -> k.cummax(1)[0]; xp.cummin(k) -> k.ravel().cummin(0)[0]
        xp.sort(k) -> k.sort(stable=True)[0]; xp.sort(x, 0, descending=True) -> x.sort(0, descending=True)[0]
        xp.topk(x, 2)[0]
        """,
        x=normal(3, 5),
        u=normal(3, 4),
        k=np.float32([[1, 2, 2, -2, 3], [2, 0, 3, 1, 3], [-1, 0, 0, -2, 5]]),
        n=np.float32([[2, 1, 2, 3], [2, 0, 2, 3], [0, 0, -2, 1]]),
        i=np.int64([4, -1, 0, 2]),
        j=np.int64([[1, 0, 1, 4], [0, 0, 0, 2], [3, 1, 3, 4]]),
        once=np.int64([[1, 0, 2, 4], [0, 3, 1, 2], [3, 1, 0, 4]]),
    )


@with_torch
def test_convolutions():
    check(
        """
        nn.conv2d(x, w) -> F.conv2d(x, w); nn.conv2d(x, w, 2, 1) -> F.conv2d(x, w, None, 2, 1)
        nn.conv2d(x, w, (3, 2), (1, 2), (2, 2)) -> F.conv2d(x, w, None, (3, 2), (1, 2), (2, 2))
        nn.conv2d(x, w, 1, 2, 2) -> F.conv2d(x, w, None, 1, 2, 2); nn.conv2d(x, w, 3) -> F.conv2d(x, w, None, 3)
        nn.conv2d(x, w[:, :2], 1, 1, 1, 2) -> F.conv2d(x, w[:, :2], None, 1, 1, 1, 2)
        nn.conv2d(x, w[:, :2], 2, 1, 1, 2) -> F.conv2d(x, w[:, :2], None, 2, 1, 1, 2)
        nn.conv2d(x, w[..., :1, :1], 2) -> F.conv2d(x, w[..., :1, :1], None, 2)
        nn.conv2d(x[..., :4, :3], w) -> F.conv2d(x[..., :4, :3], w)
        nn.depthwise_conv2d(x, d, 2, 1) -> F.conv2d(x, d, None, 2, 1, 1, 4)
        nn.depthwise_conv2d(x, d[:4], 1, 1) -> F.conv2d(x, d[:4], None, 1, 1, 1, 4)
        nn.conv2d(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), 2, layout="NHWC")
            -> F.conv2d(x, w, None, 2).permute(0, 2, 3, 1)
        nn.conv1d(x[0], w[:2, :1, 0].repeat(7, 1), 2) -> F.conv1d(x[0], w[:2, :1, 0].repeat(1, 7, 1), None, 2)
        nn.conv3d(x[:, None], w[:, None, :2], (1, 2, 1)) -> F.conv3d(x[:, None], w[:, None, :2], None, (1, 2, 1))
        nn.conv2d_transpose(x, w[:4], 2, 1, 1) -> F.conv_transpose2d(x, w[:4], None, 2, 1, 1)
        nn.conv2d_transpose(x, w[:4], (3, 1), 1, 0, 2, 2) -> F.conv_transpose2d(x, w[:4], None, (3, 1), 1, 0, 2, 2)
        """,
        x=normal(2, 4, 7, 8),
        w=normal(6, 4, 3, 3),
        d=normal(8, 1, 3, 3),
    )


@with_torch
def test_pooling_and_norms():
    check(
        """
        nn.max_pool2d(k, 2) -> F.max_pool2d(k, 2); nn.max_pool2d(k, 3, 2, 1) -> F.max_pool2d(k, 3, 2, 1)
        nn.max_pool1d(k[0], 2, 3, 0, 2, True) -> F.max_pool1d(k[0], 2, 3, 0, 2, True)
        nn.avg_pool2d(x, 3, 1, 1) -> F.avg_pool2d(x, 3, 1, 1); nn.avg_pool2d(x, 2) -> F.avg_pool2d(x, 2)
        nn.avg_pool2d(x, 3, 2, 1, 1, True, count_include_pad=False) -> F.avg_pool2d(x, 3, 2, 1, True, False)
        nn.adaptive_avg_pool2d(x, (3, 4)) -> F.adaptive_avg_pool2d(x, (3, 4))
        nn.adaptive_max_pool2d(k, (3, 4)) -> F.adaptive_max_pool2d(k, (3, 4))
        nn.global_max_pool(k) -> F.adaptive_max_pool2d(k, 1); nn.global_avg_pool(x) -> F.adaptive_avg_pool2d(x, 1)
        nn.softmax(x, 1) -> x.softmax(1); nn.log_softmax(x) -> x.log_softmax(-1)
        nn.layer_norm(x, r, r * r) -> F.layer_norm(x, (6,), r, r * r); nn.rms_norm(x, r) -> F.rms_norm(x, (6,), r, 1e-5)
        nn.batch_norm(x, c, c * c) -> F.batch_norm(x, None, None, c, c * c, True)
        nn.batch_norm(x, c, None, c * 2, c * c + 1) -> (x.mT.swapaxes(1, 3) - c * 2).swapaxes(1, 3).mT
            * (c / (c * c + 1 + 1e-5).sqrt())[:, None, None]
        nn.group_norm(x, 2, c) -> F.group_norm(x, 2, c); nn.instance_norm(x, c) -> F.instance_norm(x, weight=c)
        nn.attention(x, x * x, k) -> F.scaled_dot_product_attention(x, x * x, k)
        nn.attention(x, k, x, causal=True) -> F.scaled_dot_product_attention(x, k, x, is_causal=True)
        nn.attention(x, k[:, :2], x[:, :2], mask)
            -> F.scaled_dot_product_attention(x, k[:, :2], x[:, :2], mask, enable_gqa=True)
        """.replace(".mT\n", ".mT"),
        x=normal(2, 4, 5, 6),
        k=integers(2, 4, 5, 6, low=-1, high=2, dtype="float32"),
        r=normal(6),
        c=normal(4),
        mask=np.tril(np.ones((5, 5), bool), -1),
    )


@with_torch
def test_statistics_and_sampled_functions():
    check(
        """
        xp.cov(x); xp.corrcoef(x); xp.cross(x[:, :3], x[:, 1:]) -> xp.linalg.cross(x[:, :3], x[:, 1:]); xp.kron(v, v)
        xp.gradient(v) -> xp.gradient(v)[0]; xp.quantile(v, 0.4); xp.percentile(v, 40) -> v.quantile(0.4); xp.real(v)
        xp.conjugate(v) -> v + 0; xp.interp(u, xp.arange(4.0), v) -> v[1] + (u - 1) * (v[2] - v[1])
        xp.histogram(u, 2, (1, 2), weights=v[:2])[0] -> v[:2]
        """,
        x=normal(2, 4),
        v=normal(4),
        u=np.float32([1.25, 1.75]),
    )


@with_torch
def test_quantized_weights():
    check(
        "nn.quantized_dense(x, q, s) -> x @ (q * s.repeat_interleave(3, 1)).T",
        x=normal(2, 6),
        q=integers(4, 6, dtype="int8"),
        s=normal(4, 2),
    )


@with_torch
def test_symbolic_sizes():
    n, h = te.var("n"), te.var("h")
    check(
        """
        nn.conv2d(x, w, 1, 1) -> F.conv2d(x, w, None, 1, 1); nn.conv2d(x, w, 2, 1) -> F.conv2d(x, w, None, 2, 1)
        nn.max_pool2d(x, 2) -> F.max_pool2d(x, 2); x.reshape(-1, 6) @ w.reshape(6, -1); xp.roll(x, 2, 2)
        nn.softmax(x, 2) -> x.softmax(2); xp.max(x, 2) -> x.amax(2); xp.concatenate([x, x[:, :, 1:]], 2)
        xp.prod(x, (0, 2)) -> x.prod(2).prod(0)
        """,
        {"x": (n, 2, h, 6)},
        x=normal(2, 2, 5, 6),
        w=normal(3, 2, 3, 3),
    )


@with_torch
def test_half_precision():
    check(
        "x @ x.T; xp.tanh(x) * x; nn.softmax(x) -> x.softmax(-1); xp.max(x, 1) -> x.amax(1); xp.cumsum(x, 1); x[i]",
        x=normal(4, 6, dtype="float16"),
        i=np.int64([3, 3, 0]),
    )


def test_no_operator_is_left_out():
    without_gradient = """
        all any arange argmax argmin argsort bitwise_and bitwise_count bitwise_or bitwise_xor count_nonzero equal eye
        greater greater_equal invert isclose isfinite isinf isnan left_shift less less_equal linspace logical_and
        logical_not logical_or logical_xor not_equal one_hot ones ones_like reinterpret right_shift searchsorted signbit
        quantize_weights zeros zeros_like angle argwhere complex flatnonzero imag nonzero unique
    """
    checked = {*re.findall(r"(?:xp|nn)\.(\w+)\(", pathlib.Path(__file__).read_text()), *without_gradient.split()}

    def family(name):
        """Aliases, and the forms for each number of dimensions, have one body."""
        function = getattr(ops, name, None) or getattr(ops.nn, name, None)
        return re.sub(r"[123]d", "", function.__name__) if inspect.isfunction(function) else None

    assert set(map(family, [*ops.__all__, *ops.nn.__all__])) - {None} <= set(map(family, checked))
