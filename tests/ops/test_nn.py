import types

import ml_dtypes
import numpy as np
import pytest

from kernelgen import ops, te
from tests.ops.checking import Batch, integers, normal
from tests.ops.functional import NUMPY, Torch


@pytest.fixture(params=["numpy", pytest.param("torch", marks=pytest.mark.needs("torch"))])
def F(request):
    return types.SimpleNamespace(**NUMPY) if request.param == "numpy" else Torch()


def check(F, expressions, symbolic=None, **arrays):
    """Each line is `ours -> oracle`."""
    with Batch(nn=ops.nn, F=F, **arrays) as batch:
        for name, shape in (symbolic or {}).items():
            batch.tensor(arrays[name], shape)
        batch.like_numpy(expressions)


def test_activations(F):
    names = "relu relu6 hardtanh leaky_relu elu celu selu gelu silu softplus softsign mish hardsigmoid hardswish"
    check(
        F,
        "".join(f"nn.{name}(x) -> F.{name}(x);" for name in names.split())
        + """
        nn.gelu(x, "tanh") -> F.gelu(x, approximate="tanh"); nn.log_sigmoid(x) -> F.logsigmoid(x); nn.glu(t) -> F.glu(t)
        nn.elu(x, 0.3) -> F.elu(x, 0.3); nn.celu(x, 2.0) -> F.celu(x, 2.0); nn.softplus(x, 3) -> F.softplus(x, 3)
        nn.prelu(t, v) -> F.prelu(t, v); nn.gelu(x.astype("float16")) -> np.float16(F.gelu(np.float32(np.float16(x))))
        """,
        x=np.float32([*np.linspace(-7, 7, 41), -200, 200, 1e-5, -1e-5]),
        t=normal(2, 3, 4),
        v=normal(3),
    )


def test_convolutions(F):
    check(
        F,
        """
        nn.conv2d(x, w) -> F.conv2d(x, w)
        nn.conv2d(x, w, (2, 1), (1, 2), (1, 2)) -> F.conv2d(x, w, stride=(2, 1), padding=(1, 2), dilation=(1, 2))
        nn.conv2d(x, w[:, :2], groups=2) -> F.conv2d(x, w[:, :2], groups=2)
        nn.conv2d(x, w[..., :1, :1], 2) -> F.conv2d(x, w[..., :1, :1], stride=2)
        nn.depthwise_conv2d(x, d, padding=1) -> F.conv2d(x, d, padding=1, groups=4)
        nn.conv2d(x, w, 1, (0, 1, 2, 3)) -> F.conv2d(np.pad(x, [(0, 0), (0, 0), (0, 2), (1, 3)]), w)
        nn.conv2d(x, w, 1, [(0, 1), (2, 3)]) -> F.conv2d(np.pad(x, [(0, 0), (0, 0), (0, 1), (2, 3)]), w)
        nn.conv2d(x, w, (2, 1), "SAME") -> F.conv2d(np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1)]), w, stride=(2, 1))
        nn.conv2d(x, w, 1, "same_lower") -> F.conv2d(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 0)]), w)
        nn.conv2d(last(x), w.transpose(2, 3, 1, 0), 2, 1, layout="NHWC") -> last(F.conv2d(x, w, stride=2, padding=1))
        nn.conv2d(last(x), last(d), groups=4, layout="NHWC", kernel_layout="OHWI") -> last(F.conv2d(x, d, groups=4))
        nn.conv1d(x[:, :, 0], w[..., 0], 2, 1) -> F.conv1d(x[:, :, 0], w[..., 0], stride=2, padding=1)
        nn.conv(x[None], w[None, :2], 1, (0, 1, 0)) -> F.conv3d(x[None], w[None, :2], padding=(0, 1, 0))
        nn.conv2d(i, i[..., :2], out_dtype="int32") -> np.int32(F.conv2d(np.float32(i), np.float32(i[..., :2])))
        """,
        x=normal(2, 4, 7, 6),
        w=normal(6, 4, 3, 2),
        d=normal(8, 1, 3, 3),
        i=integers(2, 3, 2, 5, low=-128, high=128, dtype="int8"),
        last=lambda x: x.transpose(0, 2, 3, 1),
    )


def test_transposed_convolutions(F):
    x = normal(2, 4, 5, 4)
    x[0, 0, 2, 2] = np.inf
    check(
        F,
        """
        nn.conv2d_transpose(x, w) -> F.conv_transpose2d(x, w)
        nn.conv2d_transpose(x, w, 2, 1, 1) -> F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=1)
        nn.conv2d_transpose(x, w, (4, 3), (0, 4), groups=2)
            -> F.conv_transpose2d(x, w, stride=(4, 3), padding=(0, 4), groups=2)
        nn.conv2d_transpose(x, w, (3, 4), 3, 1, (2, 6))
            -> F.conv_transpose2d(x, w, stride=(3, 4), padding=3, output_padding=1, dilation=(2, 6))
        nn.conv2d_transpose(x, w, (1, 2), dilation=2) -> F.conv_transpose2d(x, w, stride=(1, 2), dilation=2)
        nn.conv2d_transpose(x, w, 2, "same") -> F.conv_transpose2d(x, w, stride=2)[..., :-1, 1:-1]
        nn.conv2d_transpose(x, w, 2, (-1, 0, 0, 0))
            -> np.pad(F.conv_transpose2d(x, w, stride=2), [(0, 0), (0, 0), (1, 0), (0, 0)])
        nn.conv2d_transpose(last(x), w.transpose(2, 3, 1, 0), 2, layout="NHWC")
            -> last(F.conv_transpose2d(x, w, stride=2))
        nn.conv1d_transpose(x[1, None, :, 0], w[..., :1, 0], 2)
            -> F.conv_transpose1d(x[1, None, :, 0], w[..., :1, 0], stride=2)
        nn.conv_transpose(x[None], w[:2, None], 2) -> F.conv_transpose3d(x[None], w[:2, None], stride=2)
        """,
        x=x,
        w=normal(4, 3, 3, 4),
        last=lambda x: x.transpose(0, 2, 3, 1),
    )


def test_pooling(F):
    check(
        F,
        """
        nn.max_pool2d(x, 2) -> F.max_pool2d(x, 2); nn.avg_pool2d(x, (3, 2)) -> F.avg_pool2d(x, (3, 2))
        nn.max_pool2d(x, 3, 2, 1, 2, True) -> F.max_pool2d(x, 3, 2, 1, 2, True)
        nn.max_pool2d(x, 2, 2, 1, ceil_mode=True) -> F.max_pool2d(x, 2, 2, 1, ceil_mode=True)
        nn.max_pool2d(x.round(), 3, 2, 1, return_indices=True) -> F.max_pool2d(x.round(), 3, 2, 1, return_indices=True)
        nn.max_pool2d((x * 9).astype("int8"), 3, 1, 1) -> np.int8(F.max_pool2d(np.trunc(x * 9), 3, 1, 1))
        nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True) -> F.avg_pool2d(x, 3, 2, 1, True)
        nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False) -> F.avg_pool2d(x, 3, 2, 1, True, False)
        nn.avg_pool2d(x, 7, 3, ceil_mode=True) -> F.avg_pool2d(x, 7, 3, 0, True)
        nn.avg_pool2d(x, 2, 2, dilation=2) -> F.avg_pool2d(x[..., ::2, ::2], 2, 1)
        nn.avg_pool2d(last(x), 2, layout="NHWC") -> last(F.avg_pool2d(x, 2))
        nn.max_pool1d(x[0], 3, 1) -> F.max_pool1d(x[0], 3, 1); nn.avg_pool(x[None], 2) -> F.avg_pool3d(x[None], 2)
        nn.adaptive_avg_pool2d(x, (3, 4)) -> F.adaptive_avg_pool2d(x, (3, 4))
        nn.adaptive_max_pool2d(x, (9, 3)) -> F.adaptive_max_pool2d(x, (9, 3))
        nn.global_avg_pool(x) -> F.adaptive_avg_pool2d(x, 1); nn.global_max_pool2d(x) -> F.adaptive_max_pool2d(x, 1)
        """,
        x=normal(2, 3, 7, 6),
        last=lambda x: x.transpose(0, 2, 3, 1),
    )


def test_norms_and_softmax(F):
    masked = normal(3, 5) * 60
    masked[0, 1:3], masked[1] = -np.inf, -np.inf
    check(
        F,
        """
        nn.softmax(m) -> F.softmax(m, -1); nn.softmax(x, 1) -> F.softmax(x, 1)
        nn.log_softmax(m, 0) -> F.log_softmax(m, 0)
        nn.softmax(x, (2, 3)) -> F.softmax(x.reshape(2, 6, -1), -1).reshape(x.shape)
        nn.layer_norm(x, g[0], g[1]) -> F.layer_norm(x, (5,), g[0], g[1])
        nn.layer_norm(x, g, axis=(-2, -1)) -> F.layer_norm(x, (3, 5), g)
        nn.rms_norm(x, g[0], epsilon=0.1) -> F.rms_norm(x, (5,), g[0], 0.1)
        nn.batch_norm(x, c[0], c[1], c[2], c[3] ** 2) -> F.batch_norm(x, c[2], c[3] ** 2, c[0], c[1])
        nn.batch_norm(x, c[0], c[1]) -> F.batch_norm(x, None, None, c[0], c[1], training=True)
        nn.group_norm(x, 3, c[0], c[1]) -> F.group_norm(x, 3, c[0], c[1])
        nn.instance_norm(x, c[0], c[1]) -> F.instance_norm(x, weight=c[0], bias=c[1])
        nn.softmax(h) -> np.float16(F.softmax(np.float32(h), -1))
        nn.layer_norm(h * 300) -> np.float16(F.layer_norm(np.float32(h * 300), (900,)))
        nn.softmax(b) -> F.softmax(np.float32(b), -1).astype(b.dtype)
        """,
        x=normal(2, 6, 3, 5),
        m=masked,
        g=normal(3, 5),
        c=normal(4, 6),
        h=normal(2, 900, dtype="float16"),
        b=normal(2, 900, dtype=ml_dtypes.bfloat16),
    )


def test_layers_and_attention(F):
    mask = normal(5, 7) > 0
    mask[2] = False
    check(
        F,
        """
        nn.dense(q, k[0, 0], b[0]) -> F.linear(q, k[0, 0], b[0]); nn.embedding(i, b) -> F.embedding(i, b)
        nn.bias_add(q, b[0, :4]) -> q + b[0, :4, None, None]
        nn.attention(q, k, v) -> attention(q, k, v)
        nn.attention(q, k, v, mask, 0.3) -> attention(q, k, v, mask, scale=0.3)
        nn.attention(q, k, v, b) -> attention(q, k, v, b)
        nn.attention(q, k[:, :2], v[:, :2], causal=True)
            -> attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)
        nn.attention(q[0, 0], k[0, 0], v[0, 0]) -> attention(q[0, 0], k[0, 0], v[0, 0])
        """,
        q=normal(2, 4, 5, 8),
        k=normal(2, 4, 7, 8),
        v=normal(2, 4, 7, 3),
        b=normal(5, 7),
        i=integers(2, 3, low=0, high=5),
        mask=mask,
        attention=F.scaled_dot_product_attention,
    )


def test_resize(F):
    check(
        F,
        """
        xp.resize(x, (11, 4), "nearest") -> F.interpolate(x, (11, 4), mode="nearest")
        xp.resize(x, (9, 4), "nearest", coordinates="half_pixel") -> F.interpolate(x, (9, 4), mode="nearest-exact")
        xp.resize(x, (11, 4)) -> F.interpolate(x, (11, 4), mode="bilinear")
        xp.resize(x, (1, 9), coordinates="align_corners")
            -> F.interpolate(x, (1, 9), mode="bilinear", align_corners=True)
        xp.resize(x, (11, 4), "cubic") -> F.interpolate(x, (11, 4), mode="bicubic")
        xp.resize(x, scales=(2, 0.5)) -> F.interpolate(x, (14, 3), mode="bilinear")
        xp.resize(x, scales=(0.6, 1.7), coordinates="align_corners")
            -> F.interpolate(x, (4, 10), mode="bilinear", align_corners=True)
        xp.resize(last(x), 5, axes=(1, 2)) -> last(F.interpolate(x, (5, 5), mode="bilinear"))
        xp.resize(x, (2, 9), antialias=True, exclude_outside=True)
            -> F.interpolate(x, (2, 9), mode="bilinear", antialias=True)
        xp.resize(u, (7, 12), "cubic")
            -> np.uint8(F.interpolate(np.float32(u), (7, 12), mode="bicubic").round().clip(0, 255))
        """,
        x=normal(1, 2, 7, 6),
        u=np.uint8(255 * (normal(1, 1, 7, 6) > 0)),
        last=lambda x: x.transpose(0, 2, 3, 1),
    )


def test_symbolic_sizes(F):
    n, h, w = te.var("n"), te.var("h"), te.var("w")
    check(
        F,
        """
        nn.conv2d(x, w, 1, 1) + x -> F.conv2d(x, w, padding=1) + x; nn.conv2d(x, w, 2) -> F.conv2d(x, w, stride=2)
        nn.conv2d_transpose(x, w, 2, 1) -> F.conv_transpose2d(x, w, stride=2, padding=1)
        nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True) -> F.avg_pool2d(x, 3, 2, 1, True)
        nn.adaptive_max_pool2d(x, 2) -> F.adaptive_max_pool2d(x, 2); nn.layer_norm(x) -> F.layer_norm(x, (6,))
        nn.attention(x, x, x, causal=True) -> F.scaled_dot_product_attention(x, x, x, is_causal=True)
        xp.resize(x, (5, 9)) -> F.interpolate(x, (5, 9), mode="bilinear")
        xp.resize(x, method="nearest", scales=(2, 2)) -> F.interpolate(x, (14, 12), mode="nearest")
        """,
        symbolic={"x": (n, 2, h, w)},
        x=normal(3, 2, 7, 6),
        w=normal(2, 2, 3, 3),
    )
