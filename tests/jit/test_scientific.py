"""Linear algebra, Fourier transforms, statistics and sparse matrices, against NumPy and SciPy."""

import importlib

import numpy as np
import pytest

import kernelgen as kg
from kernelgen.errors import ArgumentError, DefinitionError
from tests.jit.helpers import may_be_serial
from tests.jit.test_complex import check, waves

pytestmark = [may_be_serial, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def reals(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def solving(a, b):
    return np.linalg.solve(a, b), np.linalg.det(a / 3), np.linalg.cholesky(a @ a.mT.conj())


def more_solving(a, b):
    hermitian = a @ a.mT.conj()
    return (
        *(np.linalg.inv(a), np.linalg.solve(a, b[0, :, 0]), np.linalg.solve(a[0], b), *np.linalg.slogdet(a)),
        *(np.linalg.cholesky(np.triu(hermitian), upper=True), np.linalg.cholesky(np.tril(hermitian))),
        *(np.linalg.matrix_power(a, -3), np.linalg.matrix_power(a, 0), np.linalg.norm(a, 1, (1, 2))),
    )


@pytest.mark.parametrize("n", [3, pytest.param(33, marks=pytest.mark.slow)])
def test_solving(target, n):
    a = np.roll(reals(2, n, n) / n + 3 * np.eye(n), 1, 1).astype("float32")
    check(solving, target, a, reals(2, n, 2).astype("float32"), tolerance=1e-4)


def test_solving_other_types_and_shapes():
    check(more_solving, "sim", waves(2, 3, 3, dtype="complex128"), waves(2, 3, 2), tolerance=1e-10)
    check(lambda a: [np.linalg.inv(a), np.linalg.det(a), np.linalg.det(a * 0)], "sim", np.array([[0, 2], [3, 1]]))


@pytest.mark.parametrize(("function", "message"), [(np.linalg.inv, "singular"), (np.linalg.cholesky, "not positive")])
def test_a_bad_matrix_is_an_error(function, message):
    with pytest.raises(np.linalg.LinAlgError, match=f"(?s)test_scientific.py.*{message}"):
        kg.jit(lambda a: function(a), "sim")(np.array([np.eye(2), [[1, 2], [2, 4.0]]]))


def transforms(z):
    x, f = z.real, np.fft
    return (
        *(f.fft(z), f.ifft(z, axis=0, norm="ortho"), f.fft(x[0], 17), f.fft(z[0], 1), f.rfft(x, 7), f.irfft(z[0], 9)),
        *(f.irfft2(z[:2, :3]), f.rfftn(x[:, :2], norm="forward"), f.ifftn(z[:2], (4,), (1,)), f.fftshift(z)),
        f.ifftshift(z, 0),
    )


def test_transforms():
    check(transforms, "sim", waves(3, 12, dtype="complex128"))


def test_a_transform_on_each_target(target):
    check(lambda z: [np.fft.fft2(z)], target, waves(6, 80), tolerance=1e-4)


@pytest.mark.slow
def test_transforms_in_a_loop():
    def split_step(psi, kinetic, steps):
        for _ in range(steps):
            psi = np.fft.ifft(kinetic * np.fft.fft(psi * np.exp(0.1j * abs(psi) ** 2)))
        return [psi]

    check(split_step, "c", waves(256, dtype="complex128"), np.exp(1j * reals(256)), 9, tolerance=1e-9)


def test_frequencies_and_a_transform_without_jit():
    z, values = kg.te.placeholder((20,), "complex128"), waves(20, dtype="complex128")
    outputs = [kg.ops.fft.fft(z), kg.ops.fft.fftfreq(5, 0.1), kg.ops.fft.rfftfreq(6)]
    wanted = np.fft.fft(values), np.fft.fftfreq(5, 0.1), np.fft.rfftfreq(6)
    found = [kg.nd.empty(each.shape, each.dtype, "sim") for each in wanted]
    kg.build(kg.auto_schedule(outputs, "sim"), [z, *outputs], "sim")(kg.nd.array(values, "sim"), *found)
    for actual, each in zip(found, wanted, strict=True):
        np.testing.assert_allclose(actual.numpy(), each, atol=1e-13)


def histograms(x, w):
    tenths = np.arange(x.size).reshape(x.shape) / 10 + 0 * x
    return (
        *(*np.histogram(x), *np.histogram(x, 4, (-1, 1), weights=w), *np.histogram(x, [-1, 0, 0.5, 2], density=True)),
        *(*np.histogram(tenths, 17), *np.histogram((x * 3).astype(int), 3), *np.histogram(x * 0, 2)),
        *(*np.histogram2d(x[0], w[0], (2, 3), density=True), np.digitize(x, [1, 0, -1]), np.digitize(x, [0, 1], True)),
    )


def statistics(x, w):
    return (
        *(np.cov(x), np.cov(x, w, rowvar=False, bias=True), np.cov(x[0]), np.cov(x[0], w[0], ddof=2)),
        *(np.cov(x, fweights=[1, 2, 3, 1, 1, 2], aweights=abs(w[0])), np.corrcoef(x), np.corrcoef(x[0], w[0])),
        *(np.quantile(x, 0.3), np.percentile(x, [0, 45, 100], 1, keepdims=True), np.cov(x + 1j * w)),
    )


def calculus(x, w):
    places = np.cumsum(abs(w[0]) + 0.1)
    return (
        *(*np.gradient(x, 0.5, 2, edge_order=2), np.gradient(x, places, axis=1)),
        np.gradient(x[0], places, edge_order=2),
        *(np.gradient(x[0], w[0, 0]), np.interp(x + 1, places, w[1]), np.interp(places, places, w[1] * 1j)),
        *(np.interp(3 * x, [0, 1, 2], [5, 3, 4], -1, 9), np.interp(x, w[0], w[1], period=2), np.unwrap(x * 4)),
    )


def others(x, w):
    return (
        *(np.cross(x, w, axis=0), np.cross(x.T, w, axisb=0, axisc=0), np.kron(x, w[0]), np.matvec(x, w[0])),
        *(np.linalg.multi_dot([x, w.T, x]), np.correlate(x[0], w[0, :4], "full"), np.array_equal(x, w), *np.modf(x)),
        *(*np.divmod(x, w), np.vander(x[0], 3), np.linspace(x[0], 2, 4, axis=1)),
        *np.linspace(x[0, 0], 1, 3, False, True),
        *(np.logspace(x[0, 0], 1, 3), *np.meshgrid(x[0], w[0, :2], sparse=True)),
        *np.unravel_index(x.argmax(), x.shape),
        *(np.delete(x, [0, 2], 1), np.block([[x, w], [w[0], x[0]]]), np.ediff1d(x), np.diagflat(x[:, :1])),
        *(np.maximum.accumulate(x), np.multiply.outer(x[0], w), np.hypot.outer(x[0], w[0]), np.logaddexp2(x, w)),
    )


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "float64"])
@pytest.mark.parametrize("function", [histograms, statistics, calculus, others])
def test_like_numpy(function, dtype):
    tolerance = 3e-5 if dtype == "float32" else None
    check(function, "sim", reals(3, 6).astype(dtype), reals(3, 6, seed=1).astype(dtype), tolerance=tolerance)


@pytest.mark.parametrize("attempt", [lambda x: np.histogram(x / 0), lambda x: np.histogram(x, -np.sort(x))])
def test_bad_bins_are_an_error(attempt):
    with pytest.raises(ArgumentError, match="must not descend"):
        kg.jit(attempt, "sim")(reals(4))


def over_masks(x, w):
    m, rows = x > 0, w[:, 0] > -1
    return (
        *(x[m].mean(), x[m].sum(), x[m].max(), x[m].std(ddof=1), np.var(np.sqrt(x[m]) * w[m]), np.min(x[m] - 9)),
        *(x[m].size, x[m].prod(), (x[m] > 1).any(), np.count_nonzero(w[m] > 0), x[m] @ w[m], x[x > 9].mean()),
        *(x[rows].mean(0), x[rows].sum(1).max(), x[:, w[0] > 0].min(1), (x[m] - x[m].mean()).max(), x[rows].size),
    )


def test_reductions_over_a_mask_read_no_size():
    x, w = reals(3, 6), reals(3, 6, seed=1)
    check(over_masks, "sim", x, w)
    assert "nonzero_places" not in kg.jit(over_masks, "c").source(x, w)
    with pytest.raises(ArgumentError, match="leaves no elements"):
        kg.jit(lambda x: x[x > 9].max(), "sim")(x)


def picked(x, w):
    m, small = x > 0, abs(x * 3).astype(int).ravel()
    return (
        *(x[m], x[x > 9], x[:, w[0] > 0] * 2, *np.nonzero(m), *np.where(w[0] > 0), np.argwhere(m), w[np.where(m)]),
        *(np.flatnonzero(m)[-1], x[m][0], x[m].argmax(), np.cumsum(x[m]), np.diff(w[m]), np.extract(m, w)),
        *(*np.unique(small, True, True, True), np.bincount(small), np.bincount(small, w.ravel()), np.median(x[m])),
        *(np.sort(x[m]), np.histogram(x[m], 3)[0], x[w[:, 0] > 0] @ w.T, np.linalg.norm(x[m])),
    )


@pytest.mark.slow
def test_shapes_that_depend_on_data():
    check(picked, "sim", reals(3, 6), reals(3, 6, seed=1))


def test_a_long_selection_on_each_target(target, device):
    x = reals(9000).astype("float32")
    pick = kg.jit(lambda x, least: x[x > least] * 2, target)
    for least in (0.5, 9.0, -9.0):
        np.testing.assert_array_equal(pick(kg.nd.array(x, device), least).numpy(), x[x > least] * 2, strict=True)


def sparse_products(a, x):
    return a @ x, a.dot(x[:, 0]), (2 * a).T @ (a @ x), x[:4].T @ -a, a.diagonal()


@pytest.fixture
def sparse():
    """A GPU machine collects this file, and may have no SciPy."""
    return importlib.import_module("scipy.sparse")


@pytest.mark.parametrize("kind", ["csr_array", "csr_matrix", "csc_array"])
def test_sparse_products(kind, sparse):
    dense = reals(4, 5) * (reals(4, 5, seed=2) > 0) * [[1], [0], [1], [1]]
    check(sparse_products, "sim", getattr(sparse, kind)(dense), reals(5, 3))


def test_a_sparse_matrix_may_be_captured(sparse):
    a, x = sparse.csr_array(np.triu(reals(4, 4))), reals(4)
    jitted = kg.jit(lambda x: x @ a + a @ x if sparse.issparse(a) else x, "sim")
    for _ in range(2):
        np.testing.assert_allclose(jitted(x), x @ a + a @ x)
        a.data *= 2


def test_sparse_refusals(sparse):
    a = sparse.eye_array(3, format="csr")
    assert kg.jit(lambda a, x: a * x, "sim")(sparse.csr_matrix(a), np.ones(3)).shape == (3,)
    for attempt in (lambda a, x: a * x, lambda a, x: x + a, lambda a, x: a.sum()):
        with pytest.raises(DefinitionError, match="sparse matrix has no"):
            kg.jit(attempt, "sim")(a, np.ones(3))
    with pytest.raises(ArgumentError, match="tocsr"):
        kg.jit(lambda a, x: a @ x, "sim")(a.tocoo(), np.ones(3))
