"""Complex numbers in jitted functions, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelgen as kg
from kernelgen import te
from kernelgen.errors import DefinitionError
from tests.jit.helpers import may_be_serial

pytestmark = [may_be_serial, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def waves(*shape, dtype="complex64", seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1]).astype(dtype)


def check(function, target, *args, tolerance=None):
    for position, (actual, wanted) in enumerate(zip(kg.jit(function, target)(*args), function(*args), strict=True)):
        limit = tolerance or (3e-5 if np.asarray(wanted).real.itemsize == 4 else 1e-12)
        assert_allclose(actual, np.asarray(wanted), limit, limit, strict=True, err_msg=f"result {position}")


def arithmetic(z, w):
    x = w.real
    return (
        *(z + w, z - 1, 2j - z, z * w, z * x, 1j * x, z / w, 1 / z, z / 3, x / z, -z, +z, z.conj(), np.conj(z), z.imag),
        *(z**2, z**-3, z**0, z**0.5, z**w, 2**z, z**1.5, np.square(z), np.reciprocal(z), abs(z), np.angle(z, deg=True)),
        *(z == w, z != z[0], z == 1, np.where(x > 0, z, 1j), np.where(z, 1, x), np.sign(z), z.round(1), np.angle(x)),
        *(np.isclose(z, w), np.iscomplex(z), x.imag, z.astype("c16"), z.astype("F"), z.astype(bool), x.astype(complex)),
    )


def promotion(z, w):
    small, whole = (z.real * 9).astype("int8"), (z.real * 9).astype("int32")
    return (
        *(z + small, z + whole, small * 1j, (small > 0) * 1j, z.real.astype("f2") * 1j, z * np.float64(2), z * [1j]),
        *(z.real * np.complex64(1j), z.real * np.complex128(1j), z + w.astype("c16"), z.real.astype("f8") * z),
        *(np.full_like(z, 2j), np.zeros_like(z), np.concatenate([z, whole]), z[0, 0] * w[1, 1], abs(z[0, 0])),
    )


UNARY = [np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sqrt, np.sin, np.cos, np.tan, np.sinh]
UNARY += [np.cosh, np.tanh, np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh]


def functions(z, w):
    return [function(z) for function in UNARY]


def reductions(z, w):
    return (
        *(z.sum(), z.sum(0), z.mean(1), z.prod(0), z.cumsum(1), z.cumprod(0), z.var(), z.std(0, ddof=1), z.any()),
        *(np.linalg.norm(z), np.linalg.norm(z, 1, 1), np.linalg.norm(z, np.inf), np.nansum(z), np.nanstd(z)),
        *(z @ w.T, z.real @ w.T, z @ w.imag.T, z @ w[0], np.dot(z[0], w[0]), np.vdot(z, w), np.vecdot(z, w)),
        *(np.einsum("ij,kj,kl->il", z, w, z), np.outer(z[0], w[1]), np.trace(z), np.kron(z[:2, :2], w)),
        *(np.convolve(z[0], w[0, :3]), np.correlate(z[0, :2], w[0], "same"), np.count_nonzero(z)),
    )


def shapes(z, w):
    return (
        *(z.T, z[::-1, 1::2], z.reshape(-1), np.roll(z, 1, 1), np.pad(z, 1), np.stack([z, w], -1), np.triu(z)),
        *(z[[2, 0]], z[0][np.argsort(w[0].real)], np.diff(z), np.diag(z[0]), z[1, 2], np.tile(z, 2)),
    )


@pytest.mark.parametrize("dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [arithmetic, promotion, functions, reductions, shapes])
def test_like_numpy(function, dtype):
    check(function, "sim", waves(3, 5, dtype=dtype), waves(3, 5, dtype=dtype, seed=1))


def test_parts_are_views():
    def assign(z, x):
        real, early = z.real, z.imag[::-1].reshape(-1, 1)
        z[1:] *= 2j
        real[0] = x[1]
        z.imag[x > 0] += 1
        z[2:].real = z.imag[:2]
        np.add.at(z.imag, [1, 1], 3)
        made = np.zeros(4, complex)
        made.imag = x
        return real + 0, early + 0, made

    ours, theirs, x = waves(4), waves(4), waves(4, seed=1).real
    for actual, wanted in zip((*kg.jit(assign, "sim")(ours, x), ours), (*assign(theirs, x), theirs), strict=True):
        assert_allclose(actual, wanted, 1e-6, strict=True)


def test_large_products():
    check(lambda z, w: (z @ w, z.real @ w, z.conj().T @ w.imag), "sim", waves(32, 32), waves(32, 33, seed=1))


def test_on_each_target(target):
    def mixed(z, w, scale):
        return np.exp(z * scale) / (w + 3), (z * w.conj()).sum(1), z.T[::-1] + 1, z @ w.T, z.real

    check(mixed, target, waves(19, 37), waves(19, 37, seed=1), 0.5 - 0.25j)


@pytest.mark.parametrize("dtype", [pytest.param("complex64", marks=pytest.mark.slow), "complex128"])
def test_ends_of_the_range_and_cuts(dtype):
    huge, tiny = np.finfo(dtype).max / 4, np.finfo(dtype).tiny * 4
    pairs = [(huge, huge), (tiny, -tiny), (huge, 1), (0, 0), (-4, 0.0), (-4, -0.0), (1, 1e-9), (0.0, 2), (-0.0, 2)]
    z = np.array([complex(*pair) for pair in pairs], dtype)
    odd = np.array([complex(np.inf, np.nan), complex(1, -np.inf), complex(np.nan, 0), 0], dtype)

    def edges(z, odd):
        inverses = (function(z[3:]) for function in (np.arcsin, np.arccos, np.arcsinh, np.arccosh, np.arctan))
        tests = np.isnan(odd), np.isinf(odd), np.isfinite(odd), abs(odd), np.nan_to_num(odd)
        return abs(z), z / z.conj(), np.sqrt(z), np.log(z), np.sqrt(-1 * z), z[3:] ** z[3:, None], *inverses, *tests

    for position, (actual, wanted) in enumerate(zip(kg.jit(edges, "c")(z, odd), edges(z, odd), strict=True)):
        assert_allclose(actual, wanted, 2e-5, 1e-6 * (position > 4), strict=True, err_msg=f"result {position}")


def test_scalars_change_without_a_new_build():
    traces = []

    def scaled(x, s, t):
        return x * s + s.conjugate() ** 2 * abs(s), x * (2j * t) + s.imag, np.exp(s) * x

    jitted, x = kg.jit(lambda *args: print(end="x") or scaled(*args), "sim"), np.float32([1, 2])
    for s in (1 + 2j, -3j, np.complex64(1j), np.complex128(2 - 1j)):
        traces.append(jitted.module(x, s, 0.5))
        for actual, wanted in zip(jitted(x, s, 0.5), scaled(x, s, 0.5), strict=True):
            assert_allclose(actual, wanted, 1e-6, strict=True)
    assert traces[0] is traces[1]
    assert "double" not in kg.jit(lambda x, s: x * s, "c").source(x, 1j)


def test_arrays_of_ours(device):
    z = waves(4, 3)
    on_device = kg.nd.array(z, device)
    assert on_device.dtype == "complex64"
    assert_allclose(kg.jit(lambda z: z * z)(on_device).numpy(), z * z, 1e-6, strict=True)
    with pytest.raises(kg.errors.ArgumentError, match="imaginary"):
        kg.nd.empty((4, 3), "float32", device).copyfrom(z)


REFUSED = {
    "no order": [lambda z: z < 1, lambda z: z.max(), np.sort, np.argmax, lambda z: np.maximum(z, 0), np.median],
    "imaginary part": [lambda z: z.astype("float32"), lambda z: z.sum(dtype=float)],
    "no (floor|remainder)": [np.floor, lambda z: z % 2],
    "gradient": [lambda z: te.gradient(z.sum(), z), lambda z: te.gradient(abs((x := z.real) * 1j).sum(), x)],
}


@pytest.mark.parametrize(("message", "function"), [(text, each) for text, row in REFUSED.items() for each in row])
def test_refused(message, function):
    with pytest.raises(DefinitionError, match=rf"(?s)test_complex.py:\d+.*{message}"):
        kg.jit(lambda z: function(z), "sim")(waves(4))
