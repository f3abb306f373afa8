"""Sorts, scans and scatters. Their code is the same on every target, and `sim` looks for races in it."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import ops, te
from tests.ops.checking import Batch, integers, like_numpy, normal


def with_ties(*shape):
    x = integers(*shape).astype("float32")
    x[x == 7], x[x == 8], x[x == -8], x[x == 1] = np.nan, np.inf, -np.inf, -0.0
    return x


def test_sorts(target):
    like_numpy(
        """
        xp.argsort(t, 1, descending=True) -> np.argsort(-t, 1, stable=True)
        xp.topk(i, 20) -> (-np.sort(-i)[:20], np.argsort(-i, stable=True)[:20])
        """,
        target,
        t=with_ties(2, 37, 3),
        i=integers(150, dtype="int8"),
    )


def test_sorts_of_every_kind():
    like_numpy(
        """
        xp.argsort(long, stable=True); xp.sort(x.astype("float64"), None)
        xp.sort(x, 0, descending=True) -> -np.sort(-x, 0)
        xp.sort(x[:0])
        xp.sort(x[:, :0]); xp.argsort(x > 0, stable=True); xp.sort(x.astype("float16")); xp.sort(x[:, :1])
        xp.sort(x > 0, descending=True) -> np.sort(x > 0)[:, ::-1]
        xp.topk(long, 5000, largest=False)[1] -> np.argsort(long, stable=True)[:5000]; xp.topk(x, 0)[0] -> x[:, :0]
        xp.topk(x, 9)[0] -> np.sort(x)[:, :-10:-1]; xp.searchsorted(xp.sort(x[0]), x); xp.searchsorted(y, x, "right")
        """,
        long=with_ties(20001),
        x=with_ties(3, 33),
        y=np.sort(with_ties(40)),
    )


def test_scans(target):
    like_numpy(
        "i.cumsum(0); xp.cumsum(x, -1)", target, i=integers(300, 2, dtype="int8"), x=np.float32(integers(2, 130))
    )


def test_scans_of_every_kind():
    like_numpy(
        """
        long.cumsum(); long.reshape(-1, 2).cumsum(0, "int16"); (x > 0).cumsum(1); x.cumprod(0); x[:0].cumsum(0)
        long[:39000].reshape(130, 300).cumsum(0); x[:, :0].cumsum(0)
        x[:0].cumsum(1); x.cumsum(); xp.cummin(long) -> np.minimum.accumulate(long)
        xp.cumsum(x, 1, reverse=True) -> x[:, ::-1].cumsum(1)[:, ::-1]; np.maximum.accumulate(x)
        xp.cumsum(long, exclusive=True) -> long.cumsum() - long; h.cumsum() -> np.float16(h.cumsum(dtype="float32"))
        """,
        long=integers(40000),
        x=normal(4, 5),
        h=np.full(5000, 0.1, "float16"),
    )


def scattered(x, index, updates, ufunc=np.add):
    result = x.copy()
    ufunc.at(result, index, updates)
    return result


def assigned(x, index, updates):
    result = x.copy()
    result[index] = updates
    return result


def test_scatters(target):
    x, rows, updates = np.float32(integers(5, 3)), integers(40, low=-5, high=5), np.float32(integers(40, 3))
    with Batch(target, n=integers(300, low=0, high=6, dtype="uint8")) as batch:
        tensors = list(map(batch.tensor, (x, rows, updates)))
        batch.expect("add", ops.scatter_add(*tensors), scattered(x, rows, updates))
        batch.expect("last", ops.scatter(*tensors), assigned(x, rows, updates))
        signs = np.where(updates > 0, np.float32(2), np.float32(-1))
        multiplied = ops.scatter(*tensors[:2], batch.tensor(signs), reduce="mul")
        batch.expect("mul", multiplied, scattered(x, rows, signs, np.multiply))
        batch.like_numpy("xp.bincount(n, minlength=256)")


def test_scatters_of_every_kind():
    x, places, updates = normal(4, 6), integers(3, 9, low=-4, high=4), normal(3, 9)
    rows, small, big = np.arange(3)[:, None], integers(4, 6, dtype="int8"), np.float32(integers(9000))
    many = integers(5000, low=0, high=9000)
    with Batch(n=integers(20000, low=0, high=6), w=np.float32(integers(20000))) as batch:
        X, P, U = map(batch.tensor, (x, places, updates))
        batch.expect("elements", ops.scatter_add(X, P, U, axis=1), scattered(x, (rows, places), updates))
        batch.expect("max", ops.scatter(X, P, U, -1, "max"), scattered(x, (rows, places), updates, np.maximum))
        batch.expect("pairs", ops.scatter(X, (P, P[0]), U), assigned(x, (places, places[0]), updates))
        batch.expect("columns", ops.scatter(X, P[0], 7, 1), assigned(x, (slice(None), places[0]), 7))
        batch.expect("rows", ops.scatter_add(X, P, U[..., None]), scattered(x, places, updates[..., None]))
        batch.expect("int8", ops.scatter_add(batch.tensor(small), P[0], 100), scattered(small, places[0], 100))
        batch.expect("bool", ops.scatter_add(X > 1, P[0, :2], True), scattered(x > 1, places[0, :2], True))
        batch.expect("none", [ops.scatter(X, P[0, :0], 1), ops.scatter_add(X, P[0, :0], 1)], [x, x])
        batch.expect("atomic", ops.scatter_add(batch.tensor(big), batch.tensor(many), 1), scattered(big, many, 1))
        batch.like_numpy("xp.bincount(n, minlength=6); np.bincount(n, w, 8); xp.bincount(n[:0], minlength=2)")


@pytest.mark.parametrize("target_name", [None, "sim"])
def test_symbolic_sizes(target_name):
    x = te.placeholder((te.var("m"), te.var("n")), "int32")
    with kg.target.Target(target_name or "c"):
        results = [ops.argsort(x), x.cumsum(1), ops.bincount(x.ravel() + 9, minlength=19)]
    module = kg.build(te.create_schedule([result.op for result in results]), [x, *results], "c")
    for shape in [(0, 3), (2, 0), (3, 1), (2, 16), (2, 17), (3, 129), (1, 40000)]:
        values = integers(*shape)
        expected = [np.argsort(values, stable=True), values.cumsum(1), np.bincount(values.ravel() + 9, minlength=19)]
        arrays = [np.full_like(each, -7) for each in expected]
        module(values, *arrays)
        assert all(map(np.array_equal, arrays, expected)), shape


def test_an_index_out_of_range_is_caught(target):
    message = r"test_imperative.py:\d+: bincount was given an index that is out of range for an axis of 4"
    with pytest.raises(kg.ArgumentError, match=message), Batch(target) as batch:
        batch.expect("", ops.bincount(batch.tensor(np.int32([1, 10**9, -1])), minlength=4), np.zeros(4, "int64"))
