"""Python's loops and tests: a jitted function gives what the plain one does, and its loops stay loops."""

import copy
import functools
import importlib.util
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelgen as kg
from kernelgen import te
from tests.jit.helpers import may_be_serial, random

pytestmark = may_be_serial

X = random(40, dtype="float64") - 1.5
AT_THIS_FILE = r"(?s)test_flow.py:\d+: .*"


def builds(function, *calls, target="c", **options):
    """Compares the results and the arguments, and counts the builds."""
    jitted, modules = kg.jit(function, target, **options), []
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        results = [each if isinstance(each, tuple) else (each,) for each in (jitted(*ours), function(*theirs))]
        for found, wanted in zip((*results[0], *ours), (*results[1], *theirs), strict=True):
            assert found is wanted or assert_allclose(found, wanted, 1e-5, 1e-6, strict=True) is None
        modules.append(jitted.module(*args))
    return len(set(map(id, modules)))


def relax(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u[0] = u[1]


def test_a_new_count_needs_no_new_build(target):
    assert builds(relax, *((random(6, 6), steps) for steps in (2, 0, 6, 11)), target=target) == 1


def test_counts_reach_helpers_and_may_be_sizes():
    def total(x, times):
        s, k = 0.0, 0
        while k < times:
            for i in reversed(range(len(x))):
                s += x[i] * i
            k += 1
        return s

    calls = (random(5), 2), (random(9), 3)
    assert builds(lambda x, n: total(x, n + 1), *calls, dynamic={"x": [0]}) == 1


def test_arrays_change_places_and_stay_the_callers():
    def smooth(u, new, rounds, steps):
        for _ in range(rounds):
            for _ in range(steps):
                new[1:-1] = (u[2:] + u[:-2]) / 2
                u, new = new, u
            u[0] += 1
        chosen = u if u.sum() > new.sum() else new
        chosen[1] = 9

    assert builds(smooth, *((X, -X, *counts) for counts in [(1, 1), (2, 3), (3, 2), (0, 1)])) == 1


def search(x, wanted):
    low, high = 0, len(x) - 1
    while low <= high:
        middle = (low + high) // 2
        if x[middle] == wanted:
            return middle
        low, high = (middle + 1, high) if x[middle] < wanted else (low, middle - 1)
    return -1


def jumps(x):
    best, previous, climbs = -math.inf, None, 0
    for i, value in enumerate(x):
        if previous is not None and not previous >= value:
            climbs += 1
        previous = value
        if not -0.3 < value < 0.4 or i in (1, 2):
            continue
        if value > best:
            best, where = value, i
        if climbs > 12:
            break
    else:
        climbs = -1
    return best, where, climbs, max(x), sum(math.sqrt(value) for value in x if value > 0)


def test_jumps_and_variables():
    assert builds(search, (np.arange(40.0), 7.0), (np.arange(40.0), 7.5)) == 1
    assert builds(jumps, (X,), (-np.sort(X),)) == 1


def test_is_follows_the_data():
    def settles(u, new, steps):
        first, found = u, False
        for _ in range(steps):
            u, new = new, u
            if u[0] > 0:
                found = True
        if u is not first:
            first[:] = u + 1
        return u * 2 if found is True else u * 3

    builds(settles, *((X[:3] * 0 + k, X[3:6] * 0 - 1, steps) for k in (-1, 1) for steps in (1, 2)), target="sim")


def test_a_test_guards_the_reads_after_it():
    def walk(a, i):
        total = 0.0
        while i > 0 and a[0, i - 1] > a[-i][i]:
            i -= 1
            total += a[0, i]
        return total

    builds(walk, (np.eye(6)[:, :1] + np.zeros(6), 2), target="sim", dynamic={"a": {0: "n", 1: "n"}})


def test_an_index_is_compared_with_narrow_integers_exactly():
    def count(x, steps):
        for i in range(steps):
            x[i] = (x > i * 200 - 100).sum() + (x[i] == i * 256)

    builds(count, (np.arange(4, dtype="uint8"), 3), target="sim")


def test_a_loop_of_no_steps_leaves_the_type_alone():
    def grow(x, n):
        s = 0
        for _ in range(n):
            s = s + x
        return s + x[0]

    builds(grow, (X, 0), (X, 1), (X, 5))


def test_floats_may_be_tested():
    def scale(x, s):
        if s > 9:
            raise ValueError("too large")
        return x * math.sqrt(s) if s > 0 else x / s if s else x + max(s, 0.5)

    assert builds(scale, (X, 2.0), (X, -2.0), (X, 0.0)) == 1
    with pytest.raises(ValueError, match="too large"):
        kg.jit(scale, "sim")(X, 10.0)


def test_what_needs_python_is_unrolled():
    def series(x, n):
        terms, factorial = [], 1
        for k in range(n):
            terms.append([np.sin, np.cos][k % 2](x))
        for k in range(n):
            factorial *= k + 1
        return terms[-1] / float(factorial), len(terms)

    def slope(x, n):
        y = x
        for _ in range(n):
            y = y * x
        return te.gradient(y.sum(), [x])[0]

    builds(series, (X, 25), target="sim")
    assert_allclose(kg.jit(slope, "sim")(X, 3), 4 * X**3)


def test_a_property_runs_in_every_pass():
    class Ticks:
        count = 0

        @property
        def another(self):
            self.count += 1
            return self.count

    def weighted(x):
        ticks = Ticks()
        return sum(value * ticks.another for value in x)

    builds(weighted, (X,), target="sim")


def test_a_class_of_the_functions_own_acts_in_every_pass():
    def by_property(x):
        class Ticks:
            count = 0

            @property
            def another(self):
                self.count += 1
                return self.count

        ticks = Ticks()
        return sum(value * ticks.another for value in x)

    def by_operator(x):
        class Ticks(list):
            def __neg__(self):
                self.append(0)
                return len(self)

        ticks = Ticks()
        return sum(value * -ticks for value in x)

    builds(by_property, (X,), target="sim")
    builds(by_operator, (X,), target="sim")


def of_narrow_integers(t, k, f, out):
    c, u = 100 if t else k[0], 3 if t else np.uint8(k[1])
    out[:8] = c * 3, c + c, -u, u - 5, np.square(c), max(k[0], 100) * 2, c * k[1], 120 // c
    out[8:10] = k[:2] * (100 if t else np.int64(3))


def of_bools(t, k, f, out):
    b = True if t else k[0] > 0
    out[:5] = b + b, ~b, b is True, isinstance(b, bool), (k[0] > 0 or t) + b


def of_floats(t, k, f, out):
    c, huge, half = 0.1 if t else f[0], 1e300 if t else f[0], 0.5 if t else k[0]
    out[0] = c
    out[1:8] = c * np.float64(f[1]), c * 3, huge * 2, float(c), math.sqrt(c), isinstance(c, float), half * 100
    out[8:10] = f[:2].astype("float64") * c


def of_passes(t, k, f, out):
    best, total = 100, 0.1
    for i in range(len(k)):
        best = max(best, k[i] - t * k[i])
        if t:
            total += 0.1
        else:
            total += f[i]
        out[0] += best * 3
    out[1:3] = best + best, total


@pytest.mark.parametrize("function", [of_narrow_integers, of_bools, of_floats, of_passes])
def test_a_number_is_pythons_or_numpys_as_the_data_decides(function):
    def run(t, k, f, out):
        function(bool(t[0]), k, f, out)

    jitted, k, f = kg.jit(run, "sim"), np.int8([90, 2, 120] * 4), np.float32([0.3, 0.7] * 6)
    for t in np.array([[True], [False]]):
        ours, theirs = np.zeros((2, 10))
        jitted(t, k, f, ours)
        with np.errstate(over="ignore"):
            run(t, k, f, theirs)
        assert_allclose(ours, theirs, 1e-12)


def test_a_function_that_reads_too_much_to_check_keeps_its_tests(monkeypatch):
    monkeypatch.setattr("kernelgen._jit.reach._MOST_NODES", 10)
    many = [[each] for each in range(20)]
    jitted = kg.jit(lambda x: x * len(many) if x[0] > 0 else x, "sim")
    for x in (abs(X), -abs(X)):
        assert_allclose(jitted(x), x * 20 if x[0] > 0 else x)


def test_a_short_loop_is_fused():
    def short(x):
        for _ in range(3):
            x = x * x + 1
        return x

    def spelled_out(x):
        return functools.reduce(lambda x, _: x * x + 1, range(3), x)

    assert kg.jit(short, "c").source(X).replace("short", "spelled_out") == kg.jit(spelled_out, "c").source(X)


def test_a_device_without_float64_leaves_floats_to_the_host():
    def drift(x, n):
        for t in range(n):
            x = x + t * 0.1
        return x

    assert "double" not in kg.jit(drift, "opencl -supports_float64=0").source(random(4), 3)


def overflows(x):
    h = 1
    for value in x:
        h = h * 31 + int(value)
    return h


def raises(x):
    while True:
        x = x * 2
        assert not x[0] > 1e6


def unbound(x):
    for value in x:
        if value > 9:
            found = value
    return found


def changes_either_list(x):
    first, second = [x[0]], [x[1]]
    (first if x[0] > 0 else second)[0] = x[2]
    return first, second


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (overflows, "63 bits"),
        (changes_either_list, "Which list"),
        (lambda x: x[x == x[0]].squeeze(), "Name the axes"),
        (lambda x: x * x[x == x[0]].squeeze().ndim, "Name the axes"),
        (lambda x: 1 / max(0.0, -abs(x[0])), "ZeroDivisionError"),
        (unbound, "UnboundLocalError"),
        (lambda x: raises(abs(x)) if x[0] else None, "raises an exception"),
        (lambda x: sum(math.sqrt(value) for value in x), "math.sqrt"),
        (lambda x: x if x[0] > 0 else x[1:], "one dtype and shape"),
        (lambda x: (x[0] > 0 and print(1), x), "Only Python"),
    ],
)
def test_refusals_name_the_line(function, message):
    with pytest.raises(kg.KernelgenError, match=AT_THIS_FILE + message):
        kg.jit(function, "c")(X)


def test_source_that_has_changed_is_not_used(tmp_path):
    file = tmp_path / "edited.py"
    file.write_text("def f(x):\n    for _ in range(2):\n        x = x + 1\n    return x\n")
    spec = importlib.util.spec_from_file_location("edited", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(file.read_text().replace("+ 1", "+ 100"))
    builds(module.f, (X,), target="sim")
