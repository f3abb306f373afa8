"""A jitted function gives what the function gives, or is refused at the user's line."""

import functools
import math
import numbers

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from kernelgen import ops, te
from tests.jit.helpers import Counter, may_be_serial, random

pytestmark = may_be_serial

U8, I64, F32, F64 = np.uint8([255, 0, 7]), np.int64([1700000001, 1700000050]), random(3), np.array([1.0, -1e300])


def same(function, *calls, dynamic=None, target="sim"):
    """The number of builds."""
    jitted = kg.jit(function, target, dynamic=dynamic, schedule=(builds := Counter()))
    for args in calls:
        actual, expected = jitted(*args), function(*args)
        for pair in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
            result, wanted = map(np.asarray, pair)
            assert_allclose(result, wanted, rtol=4 * np.finfo(wanted.dtype).eps if wanted.dtype.kind == "f" else 0)
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    return builds.count


def refused(function, *args, match, **options):
    with pytest.raises(kg.KernelgenError, match=rf"(?s)^test_like_numpy.py:\d+: .*{match}"):
        kg.jit(function, "sim", **options)(*args)


def test_types():
    same(lambda x: (x - 1.7e9, x > 1700000001.5, np.searchsorted(x, 1700000020.0), x[0] * 0.5), [I64])
    same(lambda x: (x * np.where(x > 0, 0.1, 0.7), x * [0.1, 1], x / math.sqrt(2)), [F64])
    same(lambda x: (x + np.int64(10), x + 1, np.sqrt(x), x / 255.0, x.astype("float"), (x > 0) ** 2), [U8])
    same(lambda x: (x / np.sqrt(x.shape[0]), x * x.shape[0] ** -0.5, np.dot(2.0, x), x[np.array(0)].reshape(1)), [F32])
    for scalar in (0.1, np.float64(0.1), np.float16(0.1), np.array(0.1), np.int64(3), True):
        same(lambda x, u, s: (x * s, u * s, x * (s * 2), x * np.sqrt(s), np.where(u, s, 1)), [F32, U8, scalar])


def test_the_host_computes_in_a_numpy_scalars_own_type():
    same(lambda x, s: (x * (s == 0.1), x * np.float64(1) * (s * s)), [F32, np.float32(0.1)], [F32, np.float16(0.1)])


def test_a_dtype_is_a_name_and_numpys():
    def scaled(x):
        assert x.dtype in (np.uint8, np.float32) and x.dtype == x.dtype.name and x.dtype.startswith(("u", "f"))
        assert isinstance(x.dtype, np.dtype) and np.issubdtype(x.dtype, np.number) and x.dtype <= np.float32
        assert f"{x.dtype}" == np.dtype(x.dtype).name and x.dtype != float
        return (x / 255.0 if x.dtype == np.uint8 else x) * {np.dtype("uint8"): 2}.get(x.dtype, x.dtype.itemsize)

    for x, expected in ((U8, U8 / 255 * 2), (F32, F32 * 4)):
        assert_array_equal(kg.jit(scaled, "sim")(x), expected, strict=True)
    A = te.placeholder((3,), "uint8")
    assert A.dtype == np.uint8 == A[0].dtype and {"uint8": 1}[A.dtype] and A.dtype.kind == "u" and A.dtype != "int8"


def test_the_body_of_a_stage_and_graphs_keep_the_classic_types():
    halves = kg.jit(lambda x: te.compute(x.shape, lambda i: x[i] * 0.5 + np.float64(1)), "sim")
    assert_array_equal(halves(U8), U8 * np.float32(0.5) + 1, strict=True)
    assert (kg.graph.var("x", shape=(3,), dtype="int32") * 0.5).checked_type.dtype == "float32"
    assert kg.graph.sqrt(kg.graph.var("x", shape=(3,), dtype="uint8")).checked_type.dtype == "float32"


@pytest.mark.needs("torch")
def test_pytorchs_tensors_keep_its_types():
    import torch

    x = torch.arange(4)
    for function in (jitted := kg.jit(lambda x: x / 255.0), kg.torch.custom_op(jitted)):
        torch.testing.assert_close(function(x), x / 255.0)


def test_a_device_without_float64():
    def on_it(function, *args):
        return kg.jit(function, "opencl -supports_float64=0", dynamic={"x": [0]}).source(*args)

    assert "double" not in on_it(lambda x, u: (x * x.shape[0] ** -0.5 / x.size + 1 / x.shape[0], u > 0.1), F32, U8)
    with pytest.raises(kg.CompileError, match=r'(?s)test_like_numpy.py.*float64.*astype\("float32"\)'):
        on_it(lambda x: x / 255.0, U8)


@pytest.mark.parametrize("dynamic", [None, {"x": [0]}])
def test_arithmetic_on_sizes_is_exact(dynamic):
    def of_pairs(x):
        n = x.shape[0]
        assert isinstance(n, int) and isinstance(n / 2, numbers.Real)
        pairs = n * (n - 1)
        inside = te.compute((), lambda: x[0] / pairs) if isinstance(x, te.Tensor) else x[0] / pairs
        return x.sum() / pairs, x[:2] * (1 / n), x[:2] / np.sqrt(n), x[n // 2] * n**3, x[:1] * n**5, inside

    same(of_pairs, [np.ones(100_000, np.float32)], [F32], dynamic=dynamic, target="c")


def test_a_size_must_fit_the_type_that_it_meets():
    added = kg.jit(lambda x: x + x.shape[0], "sim", dynamic={"x": [0]})
    assert_array_equal(added(U8), U8 + 3, strict=True)
    with pytest.raises(OverflowError, match=r"(?s)test_like_numpy.py.*300, which does not fit uint8"):
        added(np.zeros(300, np.uint8))
    same(lambda x: (x < x.shape[0], x.clip(0, x.shape[0])), [U8], [np.tile(U8, 100)], dynamic={"x": [0]})


def test_a_branch_on_a_dynamic_size_takes_a_build_for_each_way():
    def median(x):
        ordered, n = np.sort(x), x.shape[0]
        return ordered[n // 2] if n % 2 == 1 else (ordered[n // 2 - 1] + ordered[n // 2]) / 2

    assert same(median, *([random(n)] for n in (3, 4, 5, 2, 1)), dynamic={"x": [0]}) == 2
    columns = [[random(n, 2, 1)] for n in (3, 1, 4)]
    assert same(lambda x: np.squeeze(x) + 1, *columns, dynamic={"x": [0]}) == 2
    assert same(lambda x: x / len(x), *columns, dynamic={"x": [0]}) == 1
    assert same(lambda x: x * sum([1] * len(x)), *columns, dynamic={"x": [0]}) == 3
    assert (
        same(lambda x: x * (1 / x.shape[0] if x.shape[0] else 0), *columns, [random(0, 2, 1)], dynamic={"x": [0]}) == 2
    )


def test_an_exception_that_a_size_causes_is_a_branch():
    def mean(x):
        try:
            return x.sum() * (1 / x.shape[0])
        except ZeroDivisionError:
            return x.sum() - 1

    for sizes in ((0, 2), (2, 0)):
        same(mean, *([random(n)] for n in sizes), dynamic={"x": [0]})


def test_a_dynamic_size_of_one_is_broadcast():
    calls = [[random(n), random(m)] for n, m in ((3, 3), (3, 1), (1, 4), (5, 1), (1, 1), (2, 2))]
    dynamic = {"x": [0], "y": [0]}
    assert same(lambda x, y: (x + y, x * (x - y).shape[0]), *calls, dynamic=dynamic) == 3
    refused(lambda x, y: x + y, random(2), random(3), match="are 2 and 3", dynamic=dynamic)
    with pytest.raises(kg.ArgumentError, match="are 1 and 3"):
        kg.jit(lambda x, y: x @ y, dynamic=dynamic)(random(1), random(3))


def test_isinstance_sees_the_real_arguments():
    def kinds(x, s, t):
        given = (x, x[0], x.sum(), s, t, s * 2, np.sqrt(s), s > 0, x.shape[0])
        classes = (np.ndarray, np.floating, float, int, numbers.Number)
        return x * 0 + np.float32([[isinstance(each, cls)] for each in given for cls in classes])

    same(kinds, [F32, 0.5, np.float32(2)], dynamic={"x": [0]})


def test_the_type_of_a_stand_in_cannot_be_tested():
    def doubled(value):
        return [*map(doubled, value)] if type(value) in (list, tuple) else value * 2

    def scaled(x, s):
        return x * s if type(s) is float else x

    same(lambda x: doubled([x])[0], [F32])
    same(scaled, [F32, 2], [F32, np.float32(2)])
    refused(lambda x, s: scaled(x, s * 2), F32, 0.5, match="Use isinstance")
    refused(lambda x: x + (type(x) is np.ndarray), F32, match="Use isinstance")


def test_is_cannot_tell_that_an_array_is_passed_twice():
    def distance(x, y):
        return x * 0 if x is y else abs(x - y) + 1

    same(distance, [F32, F32.copy()])
    refused(distance, F32, F32, match="one array for both")


def test_a_size_is_a_key_but_cannot_be_kept():
    same(lambda x: x * {3: 2, 4: 5}.get(x.shape[0], 1), [random(4)], [F32], [F32[:2]], dynamic={"x": [0]})
    window = functools.cache(lambda n: np.hanning(int(n)))
    refused(lambda x: x * window(x.shape[0]), F32, match="keeps a value", dynamic={"x": [0]})


def test_a_size_can_be_formatted():
    same(lambda x: x * len(f"{x.shape} {x.shape[0]:x}" + str(x.size)), [F32], [random(20)], dynamic={"x": [0]})


TESTS = "x.sum() == y.sum(); x[0] == y[0]; x[:1]; x != y; x[0]; 1 in x; x.max() in {1}; x[0] in {1}; max(x[0], y[0])"
TESTS += "; x in [y]; s == 1.0; s in {1.0}; s == s; float(x[0]); np.float32(1) == x"


@pytest.mark.parametrize("test", TESTS.split("; "))
def test_values_cannot_be_tested(test):
    function = eval(f"lambda x, y, s: x + 1 if {test} else x")
    with pytest.raises(kg.DefinitionError, match=r"(?s)^<string>:1: .*(when the kernel runs|until the call)"):
        kg.jit(function, "sim")(F32, F32.copy(), 1.0)


def test_an_array_with_one_name_is_updated():
    def accumulate(x, u):
        total, fresh, narrow, alone = np.zeros(3), x.astype(np.float32), u.copy(), x.sum()
        before, earlier = total + x, alone
        for row in np.stack([x, x * 2]):
            total += row
            fresh -= row.astype(np.float64)
            narrow *= 2
            alone += row
        fresh /= x.shape[0]
        return total, fresh, narrow, alone, before, earlier, x

    same(accumulate, [F32, U8], dynamic={"x": [0]})


def test_a_gradient_passes_through_an_update():
    def slope(x):
        y = ops.clip(x, 0, 1.5)
        y *= y
        return te.gradient(y.sum(), x)[0]

    assert_allclose(kg.jit(slope, "sim")(F32), np.where(F32 > 1.5, 0, 2 * F32))


def test_what_else_is_refused():
    refused(lambda given: given.update(w=given["w"] + 1) or given, {"w": F32}, match="changes a list or a dict")
    refused(lambda x: x.argmax() * [2], F32, match="repeats a list")
    refused(lambda x: x.mean(dtype=np.uint8), U8, match="may wrap")
    refused(lambda x, s: x * np.hanning(s), F32, 0.5, match="float argument")
    refused(lambda x: x.reshape(3, order="A"), F32, match="no order in memory")
    refused(lambda x: setattr(x, "shape", (3, 1)), F32, match="part of NumPy's interface")
    refused(lambda x: x + hasattr(x, "tolist"), F32, match="has no .tolist")
    refused(lambda x: np.bincount(x, x[:1], 256), U8, match="lengths of the weights")
    refused(lambda x: x.max(), F32[:0], match="no elements")
    refused(lambda x: x**-1, I64, match="no negative powers")
    refused(lambda x: x**-x, I64 % 5, match="no negative powers")
    refused(lambda x: te.compute((1,), lambda i: i / 2), F32, match="ambiguous")
