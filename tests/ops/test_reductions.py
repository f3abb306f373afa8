import ml_dtypes
import numpy as np

from kernelgen import ops, te
from tests.ops.checking import Batch, integers, like_numpy, normal

NAN, INF = np.nan, np.inf


def test_axes_and_types():
    like_numpy(
        """
        a.sum(); a.sum(1); a.sum((0, -1), keepdims=True); a.sum(()); a.prod(0); a.mean((1, 2)); a.max(-1); a.min((0, 1))
        a.var(); a.var(1, ddof=1, keepdims=True); a.std((0, 2)); (a > 1).any(0); (a > -1).all(axis=(1, 2)); s.sum()
        b.sum(1); u.sum(); (b > 0).sum(0); b.sum(dtype="int8"); b.prod(0); b.mean(); u.var(0); b.max(0); u.min()
        s.mean()
        a.sum(0, "float64"); u.mean(0, "float32"); xp.count_nonzero(b // 100, 1); (b > 0).max(1); b.any(); s.argmax()
        e.sum(0); e.sum(1); e.prod(0); e.mean(0); e.any(); e.all(); e.max(0) -> e.max(0, initial=-np.inf)
        xp.logsumexp(a * 50, 1) -> np.logaddexp.reduce(a * 50, 1); xp.norm(a, 1, 0) -> np.linalg.norm(a, 1, 0)
        xp.norm(a, 3, 0) -> np.linalg.norm(a, 3, 0); xp.norm(a, np.inf, 2, True) -> np.linalg.norm(a, np.inf, 2, True)
        """,
        a=normal(3, 4, 5),
        b=integers(4, 6, low=-128, high=128, dtype="int8"),
        u=integers(4, 6, low=0, high=256, dtype="uint8"),
        s=normal(),
        e=normal(0, 3),
    )


def test_positions_take_the_first_tie_or_nan(target):
    x = np.float32([[1, 3, 3, 1], [2, NAN, 5, NAN], [-INF] * 4, [INF] * 4, [0, -0.0, -1, -1]])
    like_numpy(
        """
        x.argmax(1); x.argmin(1); x.argmax(0, keepdims=True); x.argmin(); i.argmax(1); (i > 0).argmin(0)
        xp.argmax(x, 1, last=True) -> 3 - x[:, ::-1].argmax(1); xp.logsumexp(x, 1) -> np.logaddexp.reduce(x, 1)
        """,
        target,
        x=x,
        i=integers(3, 70, low=-2, high=3, dtype="int8"),
    )


def test_nothing_is_lost_in_narrow_floats_or_to_a_large_mean():
    far = normal(2000) + np.float32(1e4)
    with Batch() as batch:
        batch.expect("var", batch.tensor(far).var(), np.float32(far.astype("float64").var()), 1e-3)
        for dtype in (np.float16, ml_dtypes.bfloat16):
            x = (normal(5000) * 40 + 100).astype(dtype)
            tensor, exact = batch.tensor(x), x.astype("float64")
            batch.expect("mean", tensor.mean(), exact.mean().astype(dtype))
            batch.expect("var", tensor.var(), exact.var().astype(dtype))
            batch.expect("sum", tensor[:500].sum(), exact[:500].sum().astype(dtype))


def test_products():
    like_numpy(
        """
        a @ b; v @ b; a @ v; v @ v; a @ a.T; t @ b; a[:2, :3] @ t; t[:, None] @ t.mT; t[:1] @ t.mT; v @ t.mT; e.T @ e
        e @ b
        i @ i.T; (i > 5) @ (i < 0).T; xp.matmul(i, i.T, out_dtype="int32") -> np.int32(i) @ i.T; a @ d
        h @ h.T -> np.float16(np.float32(h) @ h.T); xp.matmul(h, h.T, out_dtype="float32") -> np.float32(h) @ h.T
        xp.dot(t, t.mT); xp.dot(t, v); xp.dot(2, v) -> 2 * v; xp.outer(v, b); xp.tensordot(t, a[:3])
        xp.trace(t, 1, 1, 2)
        xp.tensordot(t, t, ([2, 0], [2, 0]))
        """,
        a=normal(4, 5),
        b=normal(5, 3),
        v=normal(5),
        t=normal(2, 3, 5),
        e=normal(0, 5),
        i=integers(3, 9, low=-100, high=100, dtype="int8"),
        h=normal(3, 300, dtype="float16"),
        d=normal(5, 2, dtype="float64"),
    )


def test_einsum():
    like_numpy(
        """
        xp.einsum("ij,jk->ki", a, b); xp.einsum("ij, jk", a, b); xp.einsum("ji", a); xp.einsum("bA", a)
        xp.einsum("ii", q); xp.einsum("ii->i", q); xp.einsum("ij->", a); xp.einsum("ij,kl->il", a, b)
        xp.einsum("...j,jk", t, b); xp.einsum("i...,...->...i", t, a[:1]); xp.einsum("ij,ij->i", a, a[:, :1])
        xp.einsum("ij,jk,lk,ml->mi", a, b, b, a); xp.einsum("bij,kj,kk,->bik", t, a, q, q[0, 0])
        xp.einsum("i,j,k", a[0], b[0], q[0]); xp.einsum("ij,jk,kl", i, i, i)
        """,
        tolerance=1e-5,
        a=normal(4, 5),
        b=normal(5, 3),
        q=normal(4, 4),
        t=normal(2, 3, 5),
        i=integers(3, 3, dtype="int8"),
    )


def test_einsum_multiplies_the_cheap_pair_first():
    a, b, v = te.placeholder((500, 500)), te.placeholder((500, 500)), te.placeholder((500,))
    stages = te.create_schedule(ops.einsum("ij,jk,k->i", a, b, v).op).stages
    assert [len(stage.op.axis) for stage in stages if isinstance(stage.op, te.ComputeOp)] == [1, 1]
