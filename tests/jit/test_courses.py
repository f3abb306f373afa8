"""A traced function takes the course that it takes with arrays, whatever it catches and however it is passed things."""

import collections
import contextlib
import functools
import logging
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
        lambda x: x * [1, 2][int(x.sum()) % 2 :][0],
        lambda x: x[1:] if x.sum() > 0 else x,
        lambda x: np.linalg.eigvals(np.diag(x)),
        lambda x: x * x.strides[0],
        lambda x: operator.setitem(np.zeros(3), 0, x[0]),
        lambda x: np.sort(x * 1j).real,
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


@pytest.mark.parametrize("text", ["str(s)", "f'{s:.3f}'", "'%s' % s", "repr([s])", "print(1) or 'a{}'.format(s * 2)"])
def test_the_text_of_a_float_cannot_steer(text):
    with pytest.raises(kg.DefinitionError, match=r"(?s)^<string>:1: .*inside print"):
        kg.jit(eval(f"lambda x, s: x * len({text})"), "sim")(X, 0.5)


def test_a_float_can_be_printed_logged_and_raised(capsys, caplog):
    def function(x, s):
        print("rate", s, f"{s:.1f}" if x.ndim else "", [s])
        logging.getLogger().warning(
            "logged %s " + f"{s}",
            s,
        )
        if x.ndim > 1:
            raise ValueError(f"no matrix with {s}")
        return x * s

    assert_array_equal(kg.jit(function, "sim")(X, 0.5), X / 2)
    assert capsys.readouterr().out == "rate s s [s]\n" and caplog.messages == ["logged s s"]
    with pytest.raises(ValueError, match="no matrix with s"):
        kg.jit(function, "sim")(X[None], 0.5)


def has_an_op(x, s):
    try:
        return x.op is not None
    except AttributeError:
        return False


PROBES = "hasattr(x, 'name'); hasattr(x, word); getattr(x, 'op', 0) == 0; hasattr(x, '__array_interface__')"
PROBES += "; hasattr(s, 'astype'); hasattr(s, 'name'); has_an_op(x, s)"


@pytest.mark.parametrize("test", PROBES.split("; "))
def test_a_probe_that_a_stand_in_would_answer_wrongly(test):
    with pytest.raises(kg.DefinitionError, match=r"(?s)^(<string>|test_courses.py):\d+: .*isinstance"):
        kg.jit(eval(f"lambda x, s, word='name': x + ({test})"), "sim")(X, 0.5)


def test_other_probes_are_answered():
    def function(x, s):
        flags = [hasattr(x, "shape"), hasattr(x, "detach"), hasattr(x.dtype, "name"), hasattr(s, "dtype")]
        return x * (s.item() if hasattr(s, "item") else -s) + sum(flag << k for k, flag in enumerate(flags))

    same(function, [X, 0.5], [X, np.float32(0.5)])


@pytest.mark.parametrize("test", ["x == None", "None != x", "x[0] == None", "(x == 'a') | (x > 3)"])
def test_nothing_equals_none_or_text(test):
    same(eval(f"lambda x: x * ({test}) + np.ndim({test})"), [X])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x == None else -x, "is not None"),  # noqa: E711
        (lambda x: (x[[0, 5]], x)[1], "index 5 is out of range"),
        (lambda x: (x[np.array([[-6]])], x)[1], "index -6 is out of range"),
        (lambda x: (np.take(x, 7), x)[1], "index 7 is out of range"),
        (lambda x: (np.take_along_axis(x, np.arange(6), 0), x)[1], "index 5 is out of range"),
        (lambda x: np.pad(x, (1, -1)), "A width is -1"),
        (lambda x: np.round(x, 400), "400 places"),
        (lambda x: x / x.size(0), r"x.shape\[0\]"),
    ],
)
def test_what_numpy_would_not_do_is_refused(function, message):
    with pytest.raises(kg.DefinitionError, match=AT_THIS_FILE + ".*" + message):
        kg.jit(function, "sim")(X)


def test_a_power_that_stops_being_an_integer_names_its_line():
    jitted = kg.jit(lambda x, s: x * 2 ** (-1 * (s > 0)), "sim")
    assert_array_equal(jitted(X, -1.0), X)
    with pytest.raises(kg.ArgumentError, match=AT_THIS_FILE + ".*computes 0.5"):
        jitted(X, 1.0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_numpys_answers_at_the_edges_of_a_type():
    same(lambda x: np.reciprocal(x), *([np.array([0, 1, 2], dtype)] for dtype in ("i1", "i4", "u4", "i8")))
    for options in ({}, {"axis": 0}, {"ord": 3, "keepdims": True}):
        norm = functools.partial(lambda x, **options: np.linalg.norm(x, **options), **options)
        same(norm, *([np.full(1 + 63 * (value > 1), value, np.float16)] for value in (100, 1e-5, 1)))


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
