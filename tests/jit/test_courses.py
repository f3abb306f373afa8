"""A traced function takes the course that it takes with arrays, whatever it catches and however it is passed things."""

import collections
import contextlib
import operator
import os
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelgen as kg
from kernelgen import te
from tests.jit.helpers import may_be_serial

pytestmark = may_be_serial

X = np.float32([2, 3, 4, 5, 6])
AT_THIS_FILE = r"(?s)^test_courses.py:\d+: "


def same(function, *calls):
    jitted = kg.jit(function, "sim")
    for args in calls:
        assert_array_equal(jitted(*args), function(*args), strict=True)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: x * float(x.sum()),
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: np.linalg.solve(np.diag(x), x),
        lambda x: x * x.strides[0],
        lambda x: np.arange(9.0)[x.astype(int)],
        lambda x: operator.setitem(np.zeros(3), 0, x[0]),
        lambda x: abs(x * 1j),
        lambda x: x.sum(0, "f8", np.zeros(())),
    ],
)
def test_a_refusal_that_is_caught_still_counts(attempt):
    def function(x):
        with contextlib.suppress(Exception):
            return attempt(x)
        return x

    with pytest.raises(kg.DefinitionError, match=AT_THIS_FILE + ".*catches this error"):
        kg.jit(function, "sim")(X)


def test_what_numpy_raises_too_can_be_caught():
    def function(x, s):
        for attempt in (len, iter, operator.index):
            for value in (x.sum(), s)[attempt is operator.index :]:
                with contextlib.suppress(TypeError):
                    attempt(value)
                    x = x * 2
        return x + np.iterable(x.sum()) + hasattr(x.sum(), "__len__") + 2 * hasattr(x, "__len__")

    same(function, [X, 0.5])


def test_a_captured_array_keeps_its_values_for_code_that_may_fail():
    weights = np.ones((4, 5))

    def function(x):
        try:
            return x * float(weights.sum()) + weights
        except TypeError:
            return x + weights

    same(function, [X])


def test_what_a_tensors_class_would_answer_wrongly():
    def of_a_scalar(x):
        total = x.sum()
        return x * isinstance(total, Iterable)

    def of_an_array(x, dtype=None):
        dtype = dtype if dtype is not None else x.dtype
        return x.astype(dtype) * isinstance(x, Iterable) + (x.dtype.type is np.float32) + callable(x.sum)

    for function in (of_a_scalar, lambda x: x + callable(x), lambda x: x + (x.dtype is np.dtype("f4"))):
        with pytest.raises(kg.DefinitionError, match=AT_THIS_FILE):
            kg.jit(function, "sim")(X)
    same(of_an_array, [X])
    weights = np.ones((4, 5))
    same(lambda x: x * weights * (2 if callable(weights) else 3), [X])


def test_text_cannot_hold_values():
    for function in (lambda x, s: (x, f"{x.sum():.2f}"), lambda x, s: (x, f"rate {s}")):
        with pytest.raises(kg.DefinitionError, match=AT_THIS_FILE + ".*after the call"):
            kg.jit(function, "sim")(X, 0.5)


def test_floating_point_errors_cannot_be_caught():
    def function(x):
        try:
            with np.errstate(divide="raise"):
                return 1 / x
        except FloatingPointError:
            return x

    with pytest.raises(kg.DefinitionError, match=AT_THIS_FILE + ".*np.isfinite"):
        kg.jit(function, "sim")(X)
    with pytest.raises(ZeroDivisionError, match=AT_THIS_FILE):
        kg.jit(lambda x, s: x * (1 / s), "sim")(X, 0.0)


@pytest.mark.parametrize(
    "read",
    [lambda x: x[5], lambda x: x[-6], lambda x: x[None][0][9], lambda x: te.compute((3,), lambda i: x[i] + x[5])],
)
def test_a_fixed_index_is_checked(read):
    with pytest.raises(kg.DefinitionError, match=AT_THIS_FILE + ".*out of range"):
        kg.jit(read, "sim")(X)


def test_containers_keep_their_classes():
    class Options(dict):
        __getattr__ = dict.__getitem__

    same(lambda x, options: x * options.gain, [X, Options(gain=2.0)], [X, Options(gain=3.0)])
    counts = collections.Counter(q=3), collections.Counter()
    same(lambda x, d: x * d["q"], *([X, d] for d in counts))
    same(lambda x, part: x[part], [X, slice(1, 3)], [X, slice(None, None, -2)])
    ordered = kg.jit(lambda x: collections.OrderedDict(b=x, a=-x), "sim")(X)
    assert type(ordered) is collections.OrderedDict and list(ordered) == ["b", "a"]


def test_what_the_standard_library_reads_for_the_function(monkeypatch):
    options, gain = SimpleNamespace(), operator.attrgetter("gain")
    jitted = kg.jit(lambda x: x * gain(options) + int(os.getenv("OFFSET_OF_A_TEST")), "sim")
    for options.gain, offset in ((1, 0), (2, 0), (2, 5)):
        monkeypatch.setenv("OFFSET_OF_A_TEST", str(offset))
        assert_array_equal(jitted(X), X * options.gain + offset)
