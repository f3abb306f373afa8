"""NumPy's functions, methods and keywords on tensors, against the same calls on arrays."""

import copy

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from tests.jit.helpers import may_be_serial, random

pytestmark = [may_be_serial, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SPECIAL = np.float32([[np.nan, 1, 4, -2], [np.nan] * 4, [0, np.inf, 3, 3]])
BYTES = np.uint8([[200, 255, 0, 7], [1, 1, 250, 9], [3, 128, 129, 0]])


def keywords(x):
    keep = x > 0.5
    return (
        *(x.sum(0, None, None, True), x.sum(where=keep, initial=3), np.prod(x, 1, where=keep), x.sum(out=None)),
        *(x.max(1, where=keep, initial=2), x[:0].min(0, initial=5), keep.all(0, where=x > 1), x.mean(1, where=keep)),
        *(x.std(1, ddof=1, where=keep), np.add(x, x, dtype="f8"), np.subtract.outer(x[0], x[:, 1]), x.copy("F")),
        *(np.divide(1, x, out=np.zeros_like(x, "f8"), where=keep), x.flatten("F"), x.reshape(2, -1, order="F")),
        *(np.diff(x, prepend=0), np.ones_like(x, shape=2), x.astype("f8", order="C", casting="safe")),
    )


def statistics(x):
    return (
        *(np.median(x, 1), np.median(x[:, 1:], 0, keepdims=True), np.median(x), np.ptp(x, 0), np.nansum(x, 1)),
        *(np.nanmean(x, 1), np.nanstd(x, 0, ddof=1), np.nanmax(x, 1), np.nanmin(x), np.average(x, 1, [1, 2, 3, 4])),
        *(np.allclose(x, x), np.isin(x, [1, 3]), *np.gradient(x, 0.5), np.trapezoid(x), np.trapezoid(x, x[2])),
    )


def formulas(x):
    return (
        *(np.select([x > 3, x > 0], [x, 2 * x], 1), np.polyval([1, 2, 3], x), np.sinc(x / 3), np.heaviside(x, 0.5)),
        *(np.cross(x[:, 1:], x[2, :3]), np.inner(x, x), np.vecdot(x, x, axis=0), np.vdot(x, x), np.fix(x / 3)),
        *(np.convolve(x[2], x[0, 1:], mode) for mode in ("full", "same", "valid")),
        *(np.convolve([1, 2], x[2], "same"), x.real + x.conj(), round(x[0, 1] / 3, 2), x * x.nbytes * np.size(x, 1)),
    )


def shapes(x):
    return (
        *(np.rot90(x, k) for k in range(4)),
        *(np.fliplr(x), np.flipud(x), np.atleast_2d(x[0]), np.dstack([x, x]), np.column_stack([x[:, 0], x])),
        *(np.append(x, 1), *np.hsplit(x, 2), sliding_window_view(x, (2, 3)), sliding_window_view(x, 2, 0)),
        *(x[np.array([True, False, True])], x[range(2)], x + range(4), x * [x[0, 1], 1, 2, 3], copy.deepcopy(x)),
    )


@pytest.mark.parametrize("x", [random(3, 4), SPECIAL, BYTES], ids=["floats", "special", "bytes"])
@pytest.mark.parametrize("function", [keywords, statistics, formulas, shapes])
def test_like_numpy(function, x):
    for position, (actual, wanted) in enumerate(zip(kg.jit(function, "sim")(x), function(x), strict=True)):
        assert_allclose(actual, np.asarray(wanted), rtol=1e-5, atol=1e-6, strict=True, err_msg=f"result {position}")


def test_out_changes_an_array():
    def kept(x):
        y = -x
        y = np.exp(y, out=y)
        return np.clip(y, 0, 0.7, out=y)

    def dropped(x):
        np.exp(y := -x, out=y)
        return y

    assert_allclose(kg.jit(kept, "sim")(x := random(4)), kept(x), rtol=1e-6, strict=True)
    assert_allclose(kg.jit(dropped, "sim")(x), dropped(x), rtol=1e-6, strict=True)


def test_a_copy_can_be_updated():
    def function(x):
        y = copy.copy(x)
        y += 1
        return x, y

    assert_array_equal(kg.jit(function, "sim")(BYTES), function(BYTES), strict=True)
