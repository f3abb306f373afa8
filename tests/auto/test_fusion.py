"""Broadcasts that are reduced again, short axes and rolls: what is stored, and that the results are NumPy's."""

import math
import re

import numpy as np
import pytest

import kernelgen as kg
from benchmarks.rows.simulations import k_means, lattice_boltzmann, n_body
from kernelgen import te
from kernelgen._auto import costs
from kernelgen.errors import ScheduleError
from tests.auto.programs import placeholders
from tests.auto.test_structure import AVX512, HOST, built, program_of, workspace_bytes

CUDA = "cuda -arch=sm_80"


def by_norm(p, m):
    d, own = p[None] - p[:, None], np.arange(p.shape[0])
    r = np.where(own[:, None] == own, np.inf, np.linalg.norm(d, axis=2))
    return np.sum(m[None, :, None] * d / r[:, :, None] ** 3, axis=1)


def with_a_filled_diagonal(p, m):
    d = p[None] - p[:, None]
    r = np.linalg.norm(d, axis=-1)
    np.fill_diagonal(r, np.inf)
    return (d * (m / r**3)[..., None]).sum(1)


def by_einsum(p, m):
    d = p[None] - p[:, None]
    return np.einsum("ij,ijk,j->ik", (np.einsum("ijk,ijk->ij", d, d) + 0.1) ** -1.5, d, m)


def with_energy(p, m):
    r = np.sqrt(((p[None] - p[:, None]) ** 2).sum(-1) + 0.1)
    weights = m / r**3
    return weights @ p - weights.sum(1)[:, None] * p + (m[:, None] * m / r).mean()


def spread_around_the_nearest(p, m):
    """The second pass needs the finished first."""
    r2 = ((p[None] - p[:, None] + m[:, None]) ** 2).sum(-1)
    return np.exp(r2.min(1)[:, None] - r2).sum(1) + r2.max(1) + r2.argmin(1)


FORCES = {
    "broadcast": n_body("", 1).spellings["kernelgen"],
    "coordinates": n_body("", 1, is_by_coordinate=True).spellings["kernelgen"],
    "norm": by_norm,
    "einsum": by_einsum,
    "diagonal": with_a_filled_diagonal,
    "energy": with_energy,
    "two-passes": spread_around_the_nearest,
}


def lowered(target, function, *specs):
    inputs = placeholders(specs)
    output = function(*inputs)
    return kg.lower(kg.auto_schedule(output, target), [*inputs, output])


@pytest.mark.parametrize("dialect", [HOST, CUDA], ids=["c", "cuda"])
@pytest.mark.parametrize("name", [name for name in FORCES if name not in ("norm", "diagonal")])
def test_no_pair_of_bodies_is_stored(name, dialect):
    text = str(lowered(dialect, FORCES[name], (50_000, 3), (50_000,)))
    shapes = re.findall(r"(?:workspace|local|shared) [\w.]+: \w+\[([\d, ]+)\]", text)
    assert 0 < max(math.prod(map(int, shape.split(","))) for shape in shapes) <= 4 * 50_000
    if name in ("broadcast", "coordinates", "einsum"):
        assert text.count("kernel ") == 2


@pytest.mark.parametrize("name", FORCES)
def test_forces_are_numpys(name):
    p, m = np.random.default_rng(0).random((70, 3)), np.random.default_rng(1).random(70)
    np.testing.assert_allclose(kg.jit(FORCES[name], "c")(p, m), FORCES[name](p, m), rtol=1e-9, atol=1e-9)


def nearest(a, b):
    return ((a[:, None] - b[None]) ** 2).sum(-1).argmin(1)


def test_distances_among_long_vectors_are_kept_a_piece_of_a_row_at_a_time(monkeypatch):
    for dialect in (HOST, CUDA):
        assert workspace_bytes(built(dialect, nearest, (50_000, 64), (50_000, 64))) < 50_000**2 / 10
    monkeypatch.setattr(costs, "LEAST_HUGE_ELEMENTS", 2**15)
    a, b = np.split(np.random.default_rng(0).random((2200, 20)), [100])
    jitted = kg.jit(nearest, "c")
    assert (jitted(a, b) == nearest(a, b)).all() and "per_piece" in jitted.source(a, b)


@pytest.mark.parametrize(
    "reduced",
    [lambda p: np.sqrt(abs(p)).sum(1), lambda p: (p[:, 1:] - p[:, :-1]).max(1), lambda p: np.pad(p + 1, 2).sum()],
)
def test_a_huge_product_in_pieces_has_register_tiles(monkeypatch, reduced):
    monkeypatch.setattr(costs, "LEAST_HUGE_ELEMENTS", 2**15)
    a, b = np.split(np.random.default_rng(0).random((2150, 20)), [50])
    np.testing.assert_allclose(kg.jit(lambda a, b: reduced(a @ b.T), "c")(a, b), reduced(a @ b.T))
    assert "panel" in built(HOST, nearest, (50, 20), (2100, 20)).get_source()


def check(row, target):
    *inputs, _ = row.arrays()
    result = kg.jit(row.spellings["kernelgen"], target)(*inputs)
    np.testing.assert_allclose(np.asarray(result), row.reference(inputs), rtol=1e-4, atol=1e-4)


def test_sums_by_cluster_share_a_pass(target):
    check(k_means("", 300, 2, clusters=30), target)


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "streams_first"), [(0, True), (0, False), (-1, True)])
def test_a_lattice_step_is_one_kernel(axis, streams_first):
    check(lattice_boltzmann("", 30, 48, axis, streams_first), "c")
    row = lattice_boltzmann("", 1000, 1200, axis, streams_first)
    for dialect in (HOST, CUDA):
        assert (
            str(lowered(dialect, row.spellings["kernelgen"], row.inputs[0], (1000, 1200, "uint8"))).count("kernel ")
            == 1
        )


def test_assignments_to_a_diagonal_and_to_planes_store_nothing():
    def stepped(f):
        new = f * 2
        for i in range(3):
            new[..., i] = np.roll(new[..., i], i + 1, 0) + new[..., 2 - i]
        return new

    jitted, f = kg.jit(stepped, "c"), np.random.default_rng(0).random((40, 40, 4))
    np.testing.assert_allclose(jitted(f), stepped(f))
    assert jitted.source(f).count("// Computes") == 1
    assert kg.jit(with_a_filled_diagonal, CUDA).source(np.ones((9000, 3)), np.ones(9000)).count("// Computes") == 2


def test_tiles_of_rolled_stages_wrap_round(target):
    def smoothed(x):
        for _ in range(2):
            x = np.sqrt(np.roll(x, 1, 0) + np.roll(x, -2, 0) + np.roll(x, 1, 1) + np.roll(x, (1, -1), (0, 1)))
        return x

    x = np.random.default_rng(0).random((300, 203), np.float32)
    np.testing.assert_allclose(np.asarray(kg.jit(smoothed, target)(x)), smoothed(x), rtol=1e-5)


def test_a_short_last_axis_is_stored_in_whole_vectors():
    source = built(AVX512, lambda x, y: np.stack([x + y, x - y, x * y], -1), (4096,), (4096,)).get_source()
    assert "permute(" in source and not re.search(r"\] = \w+\[\d+\];", source)


def test_no_threads_share_three_coordinates():
    for function in (lambda x: (x * x).sum(-1), lambda x: ((x[:, None] - x) ** 2).sum(-1)):
        assert "shfl" not in built(CUDA, function, (4096, 3)).get_source()


def test_a_costly_scalar_is_computed_once():
    def scaled(x, c):
        return x * sum(np.exp(c[i]) for i in range(20))

    jitted, x, c = kg.jit(scaled, "c"), np.ones((200, 200)), np.linspace(0, 1, 20)
    np.testing.assert_allclose(jitted(x, c), scaled(x, c))
    assert "exp" not in jitted.source(x, c).rpartition("// Computes")[2].partition("kg__")[0]


def test_a_transposed_block_of_bytes_is_not_gathered():
    module = built(AVX512, lambda x: x.T + 1, ("n", 31, "uint8"))
    assert len(program_of(module).kernels) == 1 and workspace_bytes(module) == 0
    assert "(uint8x32){" not in module.get_source()


@pytest.mark.parametrize("moved", [lambda x: x[::-1, ::-1].T + 1, lambda x: np.roll(x.T, 3, 1)], ids=["flip", "roll"])
def test_a_transposition_that_also_moves_elements_is_done_in_registers(moved):
    x = np.random.default_rng(0).random((75, 37), np.float32)
    jitted = kg.jit(moved, "c")
    assert (jitted(x) == moved(x)).all() and "_mixed" in jitted.source(x)


def test_a_sum_over_two_dynamic_axes_gathers_nothing():
    assert not re.search(r"x16\)\{\s*\w+\[", built(AVX512, lambda x: x.sum(), ("m", "n")).get_source())


def test_reductions_are_written_out_and_merged_by_hand():
    A, k = te.placeholder((6, 2, 5), "int32", name="A"), te.reduce_axis((1, 5), name="k")
    S = te.compute((6, 2), lambda i, c: te.sum(A[i, c, k], axis=k, where=A[i, c, k] > 0), name="S")
    W = te.compute((6, 5), lambda i, j: A[i, 0, j] * 2, name="W")
    M = te.compute((6, 1), lambda i, _: te.max(W[i, k], axis=k), name="M")
    c = te.reduce_axis((0, 2), name="c")
    T = te.compute((6,), lambda i: te.sum(S[i, c] * M[i, 0], axis=c, init=7), name="T")
    s = te.create_schedule(T.op)
    with pytest.raises(ScheduleError, match="do not have the extents"):
        s.merge([S, M])
    with pytest.raises(ScheduleError, match="W is not a reduction"):
        s[W].write_out()
    assert len(s.merge([S, M], [S.op.axis[1]])) == 3
    s[T].write_out()
    a, out = np.random.default_rng(0).integers(-9, 9, (6, 2, 5), "int32"), np.empty(6, "int32")
    kg.build(s, [A, T], "c")(a, out)
    assert (out == 7 + a[..., 1:].clip(0).sum((1, 2)) * 2 * a[:, 0, 1:].max(1)).all()


def test_a_reduction_is_not_merged_with_one_that_it_waits_for():
    x = te.placeholder((8, 9))
    top = x.max(1)
    total = (x - top[:, None]).sum(1)
    with pytest.raises(ScheduleError, match="needs the finished"):
        te.create_schedule(total.op).merge([top, total])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constant_powers_are_products_and_roots(dtype):
    exponents, limits = (-12, -3.5, -3, -1.5, -0.5, 1.5, 2.5, 6, 7), np.finfo(dtype)
    sizes = np.exp2(np.linspace(math.log2(limits.smallest_subnormal), limits.maxexp - 0.01, 6001))
    sizes = np.concatenate([[0, np.inf, np.nan], sizes, np.random.default_rng(0).random(2000) + 0.5]).astype(dtype)
    x = np.concatenate([sizes, -sizes])
    jitted = kg.jit(lambda x: [*(x**e for e in exponents), (x * x + 0.25) ** -1.5], "c")
    assert not re.search(r"\bpow(er)?\w*\(", re.sub("//.*", "", jitted.source(x)))
    with np.errstate(all="ignore"):
        bases = [*((x, e) for e in exponents), (x * x + 0.25, -1.5)]
        for result, (base, exponent) in zip(jitted(x), bases, strict=True):
            exact = np.power(base.astype(np.longdouble), np.full(x.shape, exponent)).astype(dtype)
            is_close = np.abs(result - exact) <= (3 if base is x else 5) * np.spacing(np.abs(exact))
            is_same = (is_close | (result == exact)) & (np.signbit(result) == np.signbit(exact))
            assert np.where(np.isnan(exact), np.isnan(result), is_same).all(), exponent
