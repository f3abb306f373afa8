"""The adapters are called directly, since `install` changes the process. tests/compat runs a classic program."""

import types

import numpy as np

from kernelgen.compat import _topi
from tests.ops.checking import Batch, integers, normal
from tests.ops.functional import NUMPY

F = types.SimpleNamespace(**NUMPY)
topi, nn, image, testing = (
    types.SimpleNamespace(**_topi.namespaces()[f"tvm.topi{name}"]) for name in ("", ".nn", ".image", ".testing")
)


def test_classic_arguments_and_types():
    with Batch(topi=topi, a=normal(3, 4), i=integers(3, 4), p=np.int32([[2, 0], [1, 1]])) as batch:
        batch.like_numpy(
            """
            topi.sum(i, 1, True) -> i.sum(1, "int32", keepdims=True); topi.max(a, []) -> a.max()
            topi.multiply(i, 0.5) -> np.float32(i * 0.5); topi.add(i, a) -> np.float32(i) + a
            topi.argmax(a, 1) -> np.int32(a.argmax(1)); topi.divide(i, 4) -> np.int32(i / 4)
        topi.mod(i, 4) -> np.fmod(i, 4)
            topi.matmul(a, a, True) -> a.T @ a; topi.expand_dims(a, -1, 2) -> a[..., None, None]
        topi.flip(a) -> a[::-1]
            topi.strided_slice(a, [1, 3], [9, 0], [1, -2]) -> a[1:, 3:0:-2]
        topi.take(a, i, 1) -> a.take(i, 1, mode="clip")
            topi.strided_slice(a, [1], [2], axes=[1], slice_mode="size") -> a[:, 1:3]; topi.gather_nd(a, p) -> a[*p]
            topi.gather(a, 1, p) -> np.take_along_axis(a[:2], p, 1); topi.full((2,), "int8", 3) -> np.int8([3, 3])
            topi.cumsum(i, 0, None, True) -> i.cumsum(0, "int32") - i; topi.layout_transform(a, "HW", "WH") -> a.T
            topi.argsort(a, is_ascend=False) -> np.float32(np.argsort(-a))
        topi.topk(a, 2, 0, "values") -> -np.sort(-a, 0)[:2]
            topi.one_hot(p, 1, 0, 3, -1, "int8") -> np.eye(3, dtype="int8")[p]
        topi.clip(a, a_min=0, a_max=1) -> a.clip(0, 1)
            topi.scatter_nd(a * 0, p[:1], a[:2], "add") -> np.stack([a[1], a[2] * 0, a[0]])
            """
        )


def test_classic_layers():
    arrays = {"x": normal(2, 4, 6, 6), "w": normal(4, 4, 3, 3), "c": normal(4) ** 2}
    with Batch(nn=nn, image=image, F=F, last=lambda x: x.transpose(0, 2, 3, 1), **arrays) as batch:
        batch.like_numpy(
            """
            nn.conv2d(x, w, 2, 1, 1) -> F.conv2d(x, w, 2, 1)
        nn.conv2d_nchw(x, w, 1, "SAME", 2) -> F.conv2d(x, w, 1, 2, 2)
            nn.conv2d_nhwc(last(x), w.transpose(2, 3, 1, 0), 1, "VALID", 1) -> last(F.conv2d(x, w))
            nn.depthwise_conv2d_nchw(x, w[:, :2], 1, 0, 1) -> F.conv2d(x, w[:, :2].reshape(8, 1, 3, 3), groups=4)
            nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (1, 1)) -> F.conv_transpose2d(x, w, 2, 1, 1)
            nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "avg") -> F.avg_pool2d(x, 3, 2, 1)
            nn.pool(x, (2, 2), (2, 2), (0, 0, 0, 0), "max") -> F.max_pool2d(x, 2)
            nn.flatten(nn.global_pool(x, "avg")) -> x.mean((2, 3)); nn.batch_matmul(x[0], x[1]) -> x[0] @ x[1].mT
            nn.pad(w[0, 0], [1, 0], [0, 2], 7) -> np.pad(w[0, 0], [(1, 0), (0, 2)], constant_values=7)
            nn.dilate(c, [2]) -> np.insert(c, [1, 2, 3], 0); nn.upsampling(x, 2, 2) -> x.repeat(2, 2).repeat(2, 3)
            nn.batch_norm(x, c, c, c, c)[0] -> F.batch_norm(x, c, c, c, c)
            image.resize2d(x, [0] * 4, (9, 4)) -> F.interpolate(x, (9, 4), "bilinear")
            """
        )


def test_references():
    x, w = normal(2, 4, 7, 6, dtype="float64"), normal(4, 2, 3, 3, dtype="float64")
    np.testing.assert_allclose(testing.conv2d_nchw_python(x, w, (2, 1), 1, 2), F.conv2d(x, w, (2, 1), 1, groups=2))
    depthwise = F.conv2d(x, w.reshape(8, 1, 3, 3), padding=1, groups=4)
    np.testing.assert_allclose(testing.depthwise_conv2d_python_nchw(x, w, 1, "SAME"), depthwise)
    np.testing.assert_allclose(testing.softmax_python(x), F.softmax(x, 1))
    assert testing.dilate_python(np.array([1, 2]), [3]).tolist() == [1, 0, 0, 2]
