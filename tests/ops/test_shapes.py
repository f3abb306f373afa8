import itertools

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import ops, te
from tests.conformance.harness import build
from tests.ops.checking import Batch, integers, like_numpy, normal


def test_rearranging():
    like_numpy(
        """
        a.reshape(6, 4); a.reshape((-1,)); a.reshape(4, 1, -1, 2); a.reshape(2, 3, 2, 2); s.reshape(1, 1); a.ravel()
        e.reshape(5, 0, 7); e.reshape(-1, 2); a[:1, :1, 0].reshape(()); a.T; a.mT; a.transpose(1, -1, 0)
        a.swapaxes(0, 1)
        xp.moveaxis(a, (0, 1), (-1, 0)); xp.expand_dims(a, (0, -1)); a[:1, :, :1].squeeze(); a[:1, :, :1].squeeze(-1)
        xp.broadcast_to(a[:, :1], (2, 2, 5, 4)); xp.broadcast_arrays(a[0, 0], a[..., :1]); xp.flip(a); xp.flip(a, 1)
        xp.roll(a, 5); xp.roll(a, (1, -6), (1, 2)); xp.roll(e, 1, 0); xp.tile(a, 2); xp.tile(a[0], (2, 1, 3))
        a.repeat(2); a.repeat(3, 1); a.repeat([2, 0, 1], 1); a.repeat(0, 0); a.diagonal(1, 1, 2); a.diagonal(-5)
        xp.tril(a); xp.triu(a, -1); xp.diag(a[0]); xp.diag(a[0, 0], -2); xp.diff(a, 2); xp.diff(a > 0, axis=1)
        """,
        a=normal(2, 3, 4),
        s=normal(),
        e=normal(0, 3),
    )


def test_joining_and_padding():
    like_numpy(
        """
        xp.concatenate([a, a[:1], a[:0], a * 2, a])
        xp.concatenate((a, i), -1)
        xp.concatenate([a, a[0]], None); xp.stack([a, -a], -1); xp.stack([a[0, 0], a.sum()]); xp.hstack([a, a])
        xp.vstack([a[0], a]); xp.split(a, 2, 1); xp.split(a, [1, 3, 9], -1); xp.array_split(a, 3, 1); xp.unstack(a)
        xp.pad(a, 1); xp.pad(a, (1, 2), constant_values=7)
        xp.pad(i, ((0, 2), (1, 0)), constant_values=((1, 2), (3, 4)))
        xp.pad(a, [(1,), (2,)], "edge"); xp.pad(a, 2, "reflect"); xp.pad(a, (9, 7), "reflect")
        xp.pad(a, 2, "symmetric")
        xp.pad(a, (9, 7), "symmetric"); xp.pad(a, (9, 2), "wrap"); xp.pad(a[:1], 2, "reflect"); xp.pad(a[:0], 1)
        xp.pad(a, ((-1, 1), (0, -2))) -> np.pad(a[1:, :-2], ((0, 1), (0, 0)))
        """,
        a=normal(3, 4),
        i=integers(3, 4),
    )


def test_indexing():
    like_numpy(
        """
        a[1:-1, ::2, None, ...]; a[..., ::-1]; a[-1]; a[1][2]; a[1][:, -2]; a[-1, -1, -1]; a[:, 1]; a[None]; a[9:]
        a[3:0:-2, -9:9, 4::-3]; a[i]; a[:, i]; a[i, i]; a[i, :, i[0]]; a[:, i, i[0]]; a[1, :, i]; a[:, 1, i]; a[[2, 0]]
        a[:, i, ..., i]; a[:, i, None, i]; a[..., [0, -1]]; a[i[0, 0], :]; a[:, u]; a[np.array([1, 1]), 2:]; a[:, []]
        a.take(i); a.take(i, 1); a.take(i * 9, -1, mode="wrap"); a.take(i * 9, 0, mode="clip"); a.take(2, 1)
        xp.take_along_axis(a, i[None, :1], 2); xp.take_along_axis(a[0, :2], i, 1); xp.take_along_axis(a, u, None)
        xp.one_hot(i, 3) -> np.float32(i[..., None] == np.arange(3))
        xp.one_hot(u, 4, 0, "int8", 5, -1) -> np.int8(np.where(np.arange(4)[:, None] == u, 5, -1))
        """,
        a=normal(4, 5, 6),
        i=integers(2, 3, low=-4, high=4, dtype="int8"),
        u=np.uint64([4, 0, 2]),
    )


def test_creation():
    like_numpy(
        """
        xp.zeros((2, 3), "int8"); xp.ones(3) -> np.ones(3, "float32"); xp.full((), 7); xp.full((2, 4), a[0])
        xp.full_like(a, 2.5); xp.ones_like(a, "bool"); xp.arange(5); xp.arange(9, -3, -4, dtype="int8"); xp.arange(3, 1)
        xp.arange(0, 1, 0.3) -> np.float32(np.arange(0, 1, 0.3)); xp.linspace(-1, 2, 7, dtype="float64")
        xp.linspace(0, 1, 4, False, dtype="float32"); xp.linspace(3, 4, 1, dtype="float32"); xp.eye(3, 4, 1, "int32")
        xp.meshgrid(a[0], a[:, 0]); xp.meshgrid(a[0], a[:, 0], indexing="ij"); xp.asarray([[1, 2], [3, 4]], "uint8")
        """,
        a=normal(3, 4),
    )


def test_symbolic_sizes():
    n, m = te.var("n"), te.var("m")
    with Batch(a=(a := normal(6, 4)), b=(b := normal(6, 4, seed=1)), t=(t := normal(6, 4, 6))) as batch:
        batch.tensor(a, (n, m)), batch.tensor(b, (te.var("rows"), 4)), batch.tensor(t, (n, m, 6))
        batch.like_numpy(
            """
            a + b; a.T @ b; a[2:] - a[:-2] + a[1:-1]; a[-1] * a[0]; a[: a.shape[0] // 2]; a.reshape(-1)
        a.reshape(-1, 3)
            t.reshape(t.shape[0], -1, 3); t.reshape(-1, 6).reshape(t.shape); a.mean(0); a.var(); a.argmax()
        xp.split(a, 2)
            xp.concatenate([a, b, a]); xp.pad(a, 7, "reflect"); xp.pad(a, 1); xp.roll(a, 1, 0); xp.tile(a, 2)
        xp.tril(a)
            xp.arange(a.shape[1]) * (a > 0); a.diagonal(); a.repeat(2, 0); xp.array_split(a, 4); a.T.reshape(a.shape)
            """
        )


def test_slices_of_a_symbolic_size_are_pythons():
    x = te.placeholder((te.var("n"),), "int32")
    ends = [None, -3, 0, 2]
    slices = [slice(*parts) for parts in itertools.product(ends, ends, [1, -2])] + [slice(1, 2**63 - 1, 3)]
    joined = ops.concatenate([ops.pad(x[part], (0, 1), constant_values=-1) for part in slices[::4]])
    results = [joined, *(ops.copy(x[part]) for part in slices)]
    module = build(te.create_schedule([result.op for result in results]), [x, *results], "sim")
    for size in (0, 1, 2, 5):
        values, device = np.arange(size, dtype="int32"), kg.device("sim")
        expected = [np.concatenate([np.append(values[part], np.int32(-1)) for part in slices[::4]])]
        expected += [values[part] for part in slices]
        arrays = [kg.nd.empty(each.shape, "int32", device) for each in expected]
        module(kg.nd.array(values, device), *arrays)
        assert [array.numpy().tolist() for array in arrays] == [each.tolist() for each in expected]


def test_what_changes_nothing_is_the_same_tensor():
    x = te.placeholder((te.var("n"), 4))
    unchanged = [x.reshape(-1, 4), x.astype("float32"), x.transpose(0, 1), x[:], x[..., :4], ops.pad(x, 0), x.squeeze()]
    assert all(result is x for result in unchanged)


@pytest.mark.parametrize("bad", [4, -5])
def test_an_index_out_of_range_is_caught(bad):
    with pytest.raises(kg.ArgumentError, match=r"test_shapes.py:\d+: take read .* out of range"), Batch() as batch:
        batch.expect("", ops.take(batch.tensor(normal(4)), batch.tensor(np.int32([0, bad]))), normal(2))
