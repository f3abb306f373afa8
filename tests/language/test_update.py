"""`te.update` gives what NumPy's assignment does, and copies no more than it must."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from kernelgen import te
from kernelgen._core.ir.expr import int_value
from kernelgen._core.ir.make import product

N = 12
INDICES = np.int32([3, 7, 3, 0, 11, 7, 3, 5])


def numbers(*shape):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(np.float32)


def row(a, index, f):
    return te.update(a, (a.shape[1],), f, at=lambda j: (index, j))


def interior(a, _):
    size = (a.shape[0] - 2, a.shape[1] - 2)
    return te.update(a, size, lambda i, j: a[i, j + 1] + a[i + 2, j + 1] + a[i + 1, j], at=lambda i, j: (i + 1, j + 1))


def numpy_interior(a):
    a[1:-1, 1:-1] = a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2]


def swap(a, idx):
    return row(row(a, idx[1], lambda j: a[2, j]), 2, lambda j: a[idx[1], j])


def trailing(a, _):
    k = te.reduce_axis((0, 4))
    total = te.compute((8, 8), lambda i, j: te.sum(a[i + 4, k] * a[k, j + 4], axis=k))
    return te.update(a, (8, 8), lambda i, j: a[i + 4, j + 4] - total[i, j], at=lambda i, j: (i + 4, j + 4))


def sums(a, _):
    k = te.reduce_axis((0, N))
    return row(a, 1, lambda j: te.sum(a[k, j], axis=k))


def stored(key, value):
    return lambda a: a.__setitem__(key, value(a))


def scattered(combine):
    return lambda a, idx: te.update(
        a, (8, N), lambda k, j: (k * j % 3).astype("float32"), lambda k, j: (idx[k], j), combine=combine
    )


SCATTERED = np.float32(np.arange(8)[:, None] * np.arange(N) % 3)
# A definition, the same in NumPy, and the most elements that it may keep aside when it runs in place.
CASES = {
    "a row": (lambda a, _: row(a, 0, lambda j: a[1, j] + a[0, j]), stored(0, lambda a: a[0] + a[1]), 0),
    "a shifted row": (
        lambda a, _: te.update(a, (N - 1,), lambda j: a[2, j], at=lambda j: (2, j + 1)),
        stored(np.s_[2, 1:], lambda a: a[2, :-1].copy()),
        N - 1,
    ),
    "a stencil": (interior, numpy_interior, N * N),
    "odd rows from even ones": (
        lambda a, _: te.update(a, (N // 2, N), lambda i, j: a[2 * i, j], at=lambda i, j: (2 * i + 1, N - 1 - j)),
        stored(np.s_[1::2, ::-1], lambda a: a[::2]),
        0,
    ),
    "a diagonal": (
        lambda a, _: te.update(a, (N,), lambda i: 2.0, at=lambda i: (i, i), combine="mul"),
        stored(np.diag_indices(N), lambda a: a.diagonal() * 2),
        0,
    ),
    "a flat run": (
        lambda a, _: te.update(a, (30,), lambda i: i, at=lambda i: ((i + 5) // N, (i + 5) % N)),
        lambda a: a.ravel().__setitem__(np.s_[5:35], np.arange(30)),
        0,
    ),
    "a triangle": (
        lambda a, _: te.update(a, (N, N), lambda i, j: a[j, i], where=lambda i, j: j < i),
        stored(np.tril_indices(N, -1), lambda a: a.T[np.tril_indices(N, -1)]),
        0,
    ),
    "a pivot's row and column": (
        lambda a, _: te.update(
            a, (N - 1, N), lambda i, j: a[i + 1, j] - a[i + 1, 0] * a[1, j] * a[2, 2], lambda i, j: (i + 1, j)
        ),
        stored(np.s_[1:], lambda a: a[1:] - np.outer(a[1:, 0], a[1]) * a[2, 2]),
        2 * N + 1,
    ),
    "a mask": (
        lambda a, _: te.update(a, (N, N), lambda i, j: -a[i, j], where=lambda i, j: a[i, j] < 0),
        lambda a: np.abs(a, out=a),
        0,
    ),
    "rows that swap": (swap, stored([7, 2], lambda a: a[[2, 7]]), 2 * N),
    "a product": (trailing, stored(np.s_[4:, 4:], lambda a: a[4:, 4:] - a[4:, :4] @ a[:4, 4:]), 64),
    "a sum that reads its row": (sums, stored(1, lambda a: a.sum(0)), N),
    "the last wins": (scattered(None), stored(INDICES, lambda a: SCATTERED), 0),
    "all are added": (scattered("add"), lambda a: np.add.at(a, INDICES, SCATTERED), 0),
    "all are multiplied": (scattered("mul"), lambda a: np.multiply.at(a, INDICES, SCATTERED), 0),
    "the greatest wins": (scattered("max"), lambda a: np.maximum.at(a, INDICES, SCATTERED), 0),
}


def inputs():
    return te.placeholder((N, N), name="a"), te.placeholder((8,), "int32", "idx")


def kept_aside(lowered):
    return sum(int_value(product(buffer.shape)) for buffer in lowered._programs[0].workspaces)


@pytest.mark.parametrize("name", CASES)
def test_an_update_in_place_or_not_is_numpys_assignment(name):
    define, assign, most = CASES[name]
    (a, idx), expected = inputs(), numbers(N, N)
    assign(expected)
    s = kg.auto_schedule(u := define(a, idx), "sim")
    x, y, indices = (kg.nd.array(each, "sim") for each in (numbers(N, N), np.zeros_like(expected), INDICES))
    kg.build(s, [a, idx, u], "sim")(x, indices, y)
    assert_array_equal(y.numpy(), expected)
    kg.build(s, [u, idx], "sim")(x, indices)
    assert_array_equal(x.numpy(), expected)
    assert kept_aside(kg.lower(s, [u, idx])) <= most


def test_a_chain_of_updates_on_every_target(device):
    (a, idx), expected = inputs(), numbers(N, N)
    u = a
    for name in ("a row", "a stencil", "rows that swap", "a shifted row", "the last wins", "all are added", "a mask"):
        u = CASES[name][0](u, idx)
        CASES[name][1](expected)
    x = kg.nd.array(numbers(N, N), device)
    kg.build(kg.auto_schedule(u, device), [u, idx], device)(x, kg.nd.array(INDICES, device))
    assert_array_equal(x.numpy(), expected)


@pytest.mark.parametrize(
    "name", ["a stencil", "a triangle", "rows that swap", "the last wins", "all are added", "the greatest wins"]
)
def test_verify_knows_updates(name):
    a, idx = inputs()
    u = CASES[name][0](a, idx)
    kg.testing.verify(kg.auto_schedule(u, "sim"), [u, idx], "sim")


@pytest.mark.parametrize("combine", [None, "add", "mul", "max"])
def test_gradients(combine):
    a, v, idx = te.placeholder((N, 3), "float64", "a"), te.placeholder((8, 3), "float64", "v"), inputs()[1]
    u = te.update(a, v.shape, lambda k, j: v[k, j] * a[k, j], lambda k, j: (idx[k], j), lambda k, j: k != 1, combine)
    u = row(u, 3, lambda j: u[3, j] * u[7, j])
    loss = kg.ops.sum(u * u)
    outputs = [loss, *te.gradient(loss, [a, v])]
    module = kg.build(te.create_schedule(outputs), [a, v, idx, *outputs], "c")

    def run(*values):
        results = [np.zeros(()), *map(np.zeros_like, values)]
        module(*values, INDICES, *results)
        return results

    rng = np.random.default_rng(0)
    values, steps = ([rng.normal(size=(n, 3)) * scale for n in (N, 8)] for scale in (1, 1e-6))
    up, down = (run(*(x + sign * dx for x, dx in zip(values, steps, strict=True)))[0] for sign in (1, -1))
    assert_allclose(
        sum(np.vdot(*pair) for pair in zip(run(*values)[1:], steps, strict=True)), (up - down) / 2, rtol=1e-5
    )


def test_the_parts_of_a_constant_that_are_overwritten_are_not_filled():
    a, _ = inputs()
    framed = te.update(kg.ops.ones((N, N)), (N - 2, N), lambda i, j: a[i, j], at=lambda i, j: (i + 1, j))
    framed = row(framed, 0, lambda j: a[5, j])
    s, result = kg.auto_schedule(framed, "sim"), kg.nd.empty((N, N), "float32", "sim")
    kg.build(s, [a, framed], "sim")(kg.nd.array(numbers(N, N), "sim"), result)
    assert_array_equal(result.numpy(), np.vstack([numbers(N, N)[5], numbers(N, N)[:-2], np.ones(N)]))
    assert f"[{N - 1}, column] = 1.0" in str(kg.lower(s, [a, framed]))
    whole = row(framed, N - 1, lambda j: a[0, j])
    lowered = kg.lower(te.create_schedule(whole), [a, whole])
    assert "1.0" not in str(lowered) and not kept_aside(lowered)


def test_small_updates_share_a_launch():
    a, _ = inputs()
    u = te.update(row(a, 0, lambda j: a[1, j]), (N,), lambda i: 0.0, at=lambda i: (i, 0))
    u = row(u, N - 1, lambda j: u[0, j])
    assert kg.build(kg.auto_schedule(u, "cuda"), [u], "cuda").get_source().count("__global__") == 1


def smoothed(u, other):
    n = u.shape[0]
    return te.update(u, (n - 2,), lambda i: (u[i] + u[i + 2]) // 2 - other[i + 1] % 5, at=lambda i: i + 1)


def numpy_smoothed(u, other):
    return np.concatenate([u[:1], (u[:-2] + u[2:]) // 2 - other[1:-1] % 5, u[-1:]])


@pytest.mark.parametrize("kind", ["one grid", "three grids", "until a test", "copied back", "copied back until a test"])
def test_the_grids_of_a_loop_change_places(kind, device):
    a, b, steps = te.placeholder((40000,), "int32", "a"), te.placeholder((40000,), "int32", "b"), te.var("steps")
    if kind.startswith("copied back"):

        def step(u, new):
            return [te.update(new, (39998,), lambda i: (u[i] + u[i + 2]) // 2 - b[i + 1] % 5, at=lambda i: i + 1)] * 2

        start = [a, kg.ops.copy(a)]
        if kind == "copied back":
            ends = te.loop(steps, start, lambda _, *grids: step(*grids))
        else:
            ends = te.while_loop(lambda *x: x[2][()] < steps, [*start, 0], lambda *x: [*step(*x[:2]), x[2][()] + 1])
        result = te.update(ends[0], a.shape, lambda i: 2 * ends[1][i] - ends[0][i])
    elif kind == "until a test":
        result = te.while_loop(lambda _, k: k[()] < steps, [a, 0], lambda u, k: [smoothed(u, b), k[()] + 1])[0]
    elif kind == "one grid":
        result = te.loop(steps, a, lambda _, u: smoothed(u, b))
    else:
        result = te.loop(steps, [a, b], lambda _, u, before: [smoothed(u, before), u])[0]
    s = kg.auto_schedule(result, device)
    assert "change places" in str(kg.lower(s, [result, b, steps]))
    module = kg.build(s, [result, b, steps], device)
    for count in range(5):
        u, before = np.random.default_rng(0).integers(0, 1000, (2, 40000), np.int32)
        module(x := kg.nd.array(u, device), kg.nd.array(before, device), count)
        for _ in range(count):
            u, before = numpy_smoothed(u, before), u if kind == "three grids" else before
        assert_array_equal(x.numpy(), u)
