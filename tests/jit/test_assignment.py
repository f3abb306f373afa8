"""Functions that change arrays, beside NumPy. None has source, so this also shows that none is needed."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from tests.jit.helpers import Counter, may_be_serial, random


def defined(code, parameters="a, b, v, k", **names):
    body = code.replace("; ", "\n ")
    exec(f"def f({parameters}):\n {body}", scope := {"np": np, **names})
    return scope["f"]


def operands():
    return [random(4, 4) * 4, random(4, 5)[:, :4].T.copy() * 4, random(4, dtype="float64") * 4, np.array([3, -4, 3, 1])]


def agrees(function, args, target="sim", **options):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    found, wanted = kg.jit(function, target, **options)(*ours), function(*theirs)
    found, wanted = ([] if x is None else list(x) if isinstance(x, tuple) else [x] for x in (found, wanted))
    for actual, expected in zip([*found, *ours], [*wanted, *theirs], strict=True):
        assert_allclose(actual, np.asarray(expected), rtol=1e-5, strict=True)


WRITES = [
    "a[1:-1, 1:-1] = a[:-2, 1:-1] + a[2:, 1:-1]; a[0] = a[1]; v[1:] += v[:-1]; b += b.T; k[::-1] = k",
    "a[0, 0] = 7; a[-1] //= v[0]; b[:, None, 2] = v[None, :, None]; k[1] = 2.9; k <<= 1; v[...] = k; b @= a",
    "t = a[0, 1]; r = a[0]; c = r.copy(); a[0] = 0; return t, r * 1, c",
    "a[[0, 2]] = a[[2, 0]]; v[0], v[3] = v[3], v[0]; b[0], b[1] = b[1], b[0]; p = v.argmax(); a[[p, 1]] = a[[1, p]]",
    "a[k] = b; v[k] += 1; b[k, k[::-1]] = v; b[k[3]][1:] = 0; a[1:][k[3]] = -1",
    "np.add.at(a, k, b); np.maximum.at(v, k, a[0]); np.subtract.at(b, (k, 0), 2); np.multiply.at(k, [0, 0], 2)",
    "a[a > 6] = 0; b[b > 6] = -b[b > 6] * 2; m = v > 6; v[m] += k[m]; a[:, m] *= 2; b[m] = a[m] * v[m][:, None]",
    "v[k > 1] = a[0, :2]; a[k > 1, 1] = 0; b[np.eye(4) > 0] = v; k[[True, False, True, False]] = 8, 9",
    "a.T[1] = v; a.reshape(2, 8)[1, ::3] = 0; a.ravel()[5] = 1; b.T.ravel()[:] = 0; b[:, :2].reshape(-1)[0] = 0",
    "for row in a: row /= row.sum(); x, y = np.split(b, 2); x -= y; np.flip(v)[0] = 0; np.einsum('ii->i', b)[:] = 3",
    "np.add(a, v, out=b); np.sqrt(v, v); np.negative(a, out=a, where=b > 12); np.dot(a, b, out=b); a.sum(0, out=v)",
    "a[0].fill(2); np.fill_diagonal(b, v); np.copyto(a, b, where=a > 7); np.putmask(v, k > 1, [1, 2, 3]); k.sort()",
    "a.flat[::5] += 1; b.T.flat[1:6] = 1, 2; np.put(v, [0, 5], 9, mode='wrap'); np.place(b, a > 7, [4, 5])",
    "y = np.empty((2, 4)); y[0] = v; y[1] = 1; z = np.zeros_like(a); w = z[1:]; w += b[1:]; return y, z",
    "y = z = np.linspace(0, 1, 4) ** 2; r = y[::-1]; y[0] = 5; n = int(y.max()); z += v; return r * n",
    "y = np.ndarray((4, 2), 'f', order='F'); y[:] = a[:, :2]; y.T.ravel()[1] = 0; e = np.eye(4); e[k] = 2; return y, e",
    "y = np.array(a); y[0] = 0; np.asarray(b)[0] = 0; z = np.array([v[0], 1]); z[1] = 2; return y, z",
    "from numpy import ones; y = ones(4); np.multiply(y, v, out=y); x, _ = np.mgrid[:4, :4]; x[0] = k; return x, y",
    "z = a * 1j; r = z.real; r[1:] = b[1:]; z[0] *= 1j; y = np.zeros(4, complex); y.imag[k] = v; return z, r, y",
    "m = k > -4; k[1] = 99; a[k[m]] += b[m]; np.subtract.at(v, k[m], v[m]); b[k[m], k[m]] = 1",
    "y = a[k > 1]; c, r = y[:, 0], y[1:]; y += 1; c *= 2; y.T[2] = 0; np.sqrt(y, y); return y, c, r",
    "y = v[k > 0]; y[y > v[0]] = 0; y[1:] += y[:-1]; return y, y[y > 0]",
    "z = (v * 1j)[k > 0]; z.imag -= 1; z.real[0] = 2; z.astype(complex, copy=False)[1] = 3; return z",
    "v[k[3] : k[0]] = 0; a[k[1] :, : -k[3]] += 1; b[0, :: k[0]] = 0; return v[k[3] : 9 * k[0]].sum()",
    "y = np.concatenate([a]); y[0] = 0; y = a.astype('f'); y[1] = 0; y = a[k]; y[2] = 0; y = +a; y[3] = 0; return y",
]


@pytest.mark.parametrize("code", WRITES)
def test_writes_are_as_in_numpy(code):
    agrees(defined(code), operands())


def test_writes_on_a_target(target):
    agrees(
        defined("; ".join(WRITES[k] for k in (4, 5, 0))),
        [x.astype("f") for x in operands()[:3]] + operands()[3:],
        target,
    )


@may_be_serial
def test_an_array_of_a_dynamic_size_is_built_once():
    function = defined("n = v.shape[0]; y = np.zeros(n + 1); y[1:] = v; y[-1] = n; v[n // 2 :] = 0; return y", "v")
    jitted = kg.jit(function, "sim", dynamic={"v": [0]}, schedule=(builds := Counter()))
    for size in (3, 6):
        assert_array_equal(jitted(ours := random(size)), function(theirs := random(size)), strict=True)
        assert_array_equal(ours, theirs)
    assert builds.count == 1


REFUSED = {
    "k += 0.5": "does not store in an array of int64",
    "a[0] += b": "does not fit an array",
    "a[:2] = b": "size of 4, which cannot be broadcast to 2",
    "a[0, 0] = v": "One element cannot take an array",
    "a[4] = 0": "index 4 is out of range",
    "np.diagonal(a)[0] = 1": "read-only",
    "y = a.T + 1; y.ravel()[0] = 0; return y": "depends on the order in memory",
    "np.divide.at(a, k, 2)": "have .at",
}


@pytest.mark.parametrize("code", REFUSED)
def test_what_is_refused_changes_nothing(code):
    with pytest.raises(kg.DefinitionError, match=rf"(?s)^<string>:\d: .*{REFUSED[code]}"):
        kg.jit(defined(f"v[0] = 0; {code}"), "sim")(*(args := operands()))
    assert_array_equal(args[2], operands()[2])


@pytest.mark.parametrize("code", ["v[:] = a[0][k + 2]", "a[1:][k[0]] = 0", "v[k > 1] = b[0, :3]"])
@pytest.mark.parametrize("target", ["c", "sim"])
def test_an_error_in_the_data_leaves_the_arrays_alone(code, target):
    with pytest.raises(IndexError if "k >" not in code else kg.ArgumentError, match=r"out of range|more or fewer"):
        kg.jit(defined(code), target)(*(args := operands()))
    for found, wanted in zip(args, operands(), strict=True):
        assert_array_equal(found, wanted)


def shift(x, y):
    x[1:] += y[:-1]
    y[0] = x[-1]
    return x, y[::-1]


@pytest.mark.parametrize("target", ["c", "sim"])
@pytest.mark.parametrize(
    "parts",
    ["z[0], z[1]", "z[:, 0], z[::-1, 1]", "z.T[:2].T, z[:, 2:] * 1", "z.T, z.T.copy()", "z, z", "z[0], z[:, 1]"],
)
def test_arguments_change_where_they_lie(target, parts):
    jitted = kg.jit(shift, target)
    for _ in range(2):
        found, wanted = random(4, 4), random(4, 4)
        ours, theirs = (eval(parts, {"z": z}) for z in (found, wanted))
        results = jitted(*ours), shift(*theirs)
        assert_array_equal(found, wanted)
        for first, second in zip(*results, strict=True):
            assert_array_equal(first, second)
        assert all(np.shares_memory(*pair) for pair in zip(results[0], ours, strict=True))


def test_a_warm_call_still_checks_its_arrays():
    jitted, x, z = kg.jit(shift, "c"), random(4), random(8)
    assert jitted(x, random(4))[0] is x
    jitted(z[:4], z[2:6])
    shift((wanted := random(8))[:4], wanted[2:6])
    assert_array_equal(z, wanted)
    x.flags.writeable = False
    with pytest.raises(kg.ArgumentError, match="changes y, which is read-only"):
        jitted(z[:4], x)
    with pytest.raises(kg.ArgumentError, match="changes x, which shares memory with y"):
        jitted(z[:4], z.view("int32")[:4])
    assert_array_equal(z, wanted)


def test_arrays_on_a_device_change(target, device):
    ours, theirs = [kg.nd.array(random(n)[:4], device) for n in (4, 5)], [random(n)[:4] for n in (4, 5)]
    out = kg.nd.empty((4,), "float32", device)
    first, second = kg.jit(shift, target)(*ours, out=out)
    assert first is ours[0] and second is out
    for found, wanted in zip([out, *ours], [shift(*theirs)[1], *theirs], strict=True):
        assert_array_equal(found.numpy(), wanted)


def test_a_function_may_have_its_own_out():
    jitted = kg.jit(defined("np.negative(x, out=out)", "x, out"), "sim")
    jitted(x := random(4), out := np.zeros(4))
    jitted(x, out=x)
    assert_array_equal([out, x], [-random(4)] * 2)


class Rod:
    def __init__(self):
        self.u, self.ends, self.rate = random(20), np.zeros(2), 0.25

    def step(self):
        self.u[1:-1] += self.rate * np.diff(self.u, 2)
        self.ends += self.u[[0, -2]]

    def fails(self, x):
        self.u[0] = 0
        self.u[1] = x.no_such_attribute


def test_captured_arrays_change():
    ours, theirs = Rod(), Rod()
    step = kg.jit(ours.step, "c", schedule=(builds := Counter()))
    for _ in range(3):
        assert step() is theirs.step() is None
    with pytest.raises(kg.DefinitionError, match="no_such"):
        kg.jit(ours.fails, "c")(random(2))
    assert_allclose([*ours.u, *ours.ends], [*theirs.u, *theirs.ends], rtol=1e-6)
    assert builds.count == 1 and "self_u" in step.source()


def test_a_function_with_no_arguments_runs_where_its_arrays_are():
    kg.jit(defined("u[1:] = 0", "", u=(u := kg.nd.array(np.ones(3), kg.device("sim")))))()
    assert_array_equal(u.numpy(), [1, 0, 0])


def test_random_numbers_are_not_compiled_into_a_write():
    function = kg.jit(defined("u[:] = np.random.default_rng().random(20)", "", u=(u := np.zeros(20))), "sim")
    function()
    first = u.copy()
    function()
    assert (u != first).all()


def test_an_argument_that_is_also_captured_is_refused():
    for size in (4, 40):
        with pytest.raises(kg.ArgumentError, match="shares memory with table"):
            kg.jit(defined("x[0] = 0; return x + table", "x", table=(table := random(size))), "sim")(table)


def test_a_made_array_that_is_kept_is_numpys():
    function = defined(
        "x[0] = 0; kept[0] = kept[0] or (np.arange(3.0),); return x + kept[0][0]", "x", kept=(kept := [()])
    )
    assert_array_equal(kg.jit(function, "sim")(np.ones(3)), [0, 2, 3])
    assert type(kept[0][0]) is np.ndarray


def test_a_gradient_sees_the_values_from_before_a_write():
    def slope(x):
        y = x * 1
        z = kg.ops.clip(y, 0, 1.5)
        y[:] = 9
        z[1:] *= z[:-1]
        return kg.te.gradient(z.sum(), [x])[0]

    assert_allclose(kg.jit(slope, "sim")(np.float32([1, 2, 1.25])), [2.5, 0, 1.5])
