"""Loops and branches give what Python's do, in as few kernels as their stages allow."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelgen as kg
from kernelgen import te
from kernelgen._core.ir.program import Fetch, Repeat, nested_steps
from kernelgen._language.tensor.stored import definition_from_json, definition_to_json, fingerprint
from kernelgen.errors import ArgumentError, DefinitionError, ScheduleError

N = 12
CPU = "c -num-cores=4"


def numbers(*shape):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(np.float32)


def put(a, at, value):
    return te.update(a, (), lambda: value, at=lambda: at)


def dot(count, term):
    k = te.reduce_axis((0, count), "k")
    return te.compute((), lambda: te.sum(term(k), axis=k), "dot")


def relax(u, steps):
    def step(_, u):
        inner = (u.shape[0] - 2, u.shape[1] - 2)
        u = te.update(u, inner, lambda i, j: (u[i, j + 1] + u[i + 2, j + 1]) / 2, at=lambda i, j: (i + 1, j + 1))
        return te.update(u, (u.shape[1],), lambda j: u[1, j], at=lambda j: (0, j))

    return te.loop(steps, u, step)


def numpy_relax(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1]) / 2
        u[0] = u[1]
    return u


def substitution(a, x):
    return te.loop(N, x, lambda i, x: put(x, i, (x[i] - dot(i, lambda k: a[i, k] * x[k])[()]) / 8))


def numpy_substitution(a, x):
    for i in range(N):
        x[i] = (x[i] - a[i, :i] @ x[:i]) / 8
    return x


def prefix_norms(x):
    def step(i, out):
        part = te.compute((i + 1,), lambda k: te.exp(x[k] / 4), "part")
        total = dot(i + 1, lambda k: part[k])
        return put(out, i, dot(i + 1, lambda k: part[k] / total[()] * x[k])[()])

    return te.loop((N - 1, -1, -2), x, step)


def numpy_prefix_norms(x):
    out = x.copy()
    for i in range(N - 1, -1, -2):
        out[i] = np.exp(x[: i + 1] / 4) @ x[: i + 1] / np.exp(x[: i + 1] / 4).sum()
    return out


def sparse_rows(starts, values, y):
    def row(i, y):
        first, last = (te.size_from(starts[i + k], values.shape[0]) for k in (0, 1))
        return put(y, i, dot(last - first, lambda k: values[first + k])[()])

    return te.loop(y.shape[0], y, row)


def numpy_sparse_rows(starts, values, y):
    return np.float32([values[starts[i] : starts[i + 1]].sum() for i in range(len(y))])


def collatz(starts):
    def count(n):
        def halve(n, steps):
            return te.cond(n[()] % 2 == 0, lambda: n[()] // 2, lambda: 3 * n[()] + 1), steps[()] + 1

        return te.while_loop(lambda n, _: n[()] > 1, [n, 0], halve)[1][()]

    def row(i, out):
        return te.loop(out.shape[1], out, lambda j, out: put(out, (i, j), count(starts[i, j])), "j")

    return te.loop(starts.shape[0], te.compute(starts.shape, lambda i, j: 0), row)


@np.vectorize
def numpy_collatz(n):
    steps = 0
    while n > 1:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


def insertion_sort(x):
    def insert(i, x):
        def shift(j, y):
            return j[()] - 1, put(y, j[()], y[j[()] - 1])

        j, moved = te.while_loop(lambda j, y: te.all(j[()] > 0, y[j[()] - 1] > x[i]), [i, x], shift)
        return put(moved, j[()], x[i])

    return te.loop((1, N), x, insert)


def halve_until_small(x):
    def largest(x):
        k = te.reduce_axis((0, x.shape[0]))
        return te.compute((), lambda: te.max(te.abs(x[k]), axis=k))[()]

    return te.while_loop(lambda x: largest(x) > 0.2, x, lambda x: te.compute(x.shape, lambda i: x[i] / 2))


def leapfrog(a, b, steps):
    def step(t, a, b):
        def mixed(b):
            return te.compute(b.shape, lambda i: a[(i + 1) % a.shape[0]] - b[i])

        return b, te.cond(b[0] > t, mixed, lambda b: put(b, 0, b[0] + 4), b)

    return te.loop(steps, [a, b], step)[1]


def numpy_leapfrog(a, b, steps):
    for t in range(steps):
        a, b = b, np.roll(a, -1) - b if b[0] > t else np.r_[b[0] + 4, b[1:]]
    return b


def first_few(x, count):
    size = te.size_from(count[0], x.shape[0])
    part = te.compute((size,), lambda i: te.exp(x[i] / 4))
    total = dot(size, lambda k: part[k])
    return te.update(x, (size,), lambda i: part[size - 1 - i] / total[()])


def numpy_first_few(x, count):
    x[: count[0]] = np.exp(x[: count[0]] / 4)[::-1] / np.exp(x[: count[0]] / 4).sum()
    return x


STARTS = np.int32([0, 3, 3, 40, 41, 90])
LONG = 300_000
CASES = {
    "relax": (relax, numpy_relax, numbers(9, 20), 5),
    "no steps": (relax, numpy_relax, numbers(9, 20), 0),
    "substitution": (substitution, numpy_substitution, numbers(N, N), numbers(N)),
    "prefix norms": (prefix_norms, numpy_prefix_norms, numbers(N)),
    "sparse rows": (sparse_rows, numpy_sparse_rows, STARTS, numbers(90), numbers(5)),
    "collatz": (collatz, numpy_collatz, np.arange(1, 31, dtype=np.int32).reshape(5, 6)),
    "insertion sort": (insertion_sort, np.sort, numbers(N)),
    "small leapfrog": (leapfrog, numpy_leapfrog, numbers(7), numbers(8)[1:], 6),
    "first few": (first_few, numpy_first_few, numbers(50), np.int32([31])),
    # These have stages that are spread over the device, and so the host runs the loop.
    "large relax": (relax, numpy_relax, numbers(500, 700), 3),
    "halving": (halve_until_small, lambda x: x / 16, numbers(LONG)),
    "large leapfrog": (leapfrog, numpy_leapfrog, numbers(LONG), numbers(LONG + 1)[1:], 5),
}
ON_THE_HOST = list(CASES)[-3:]


def defined(function, *given):
    args = [te.var("steps") if isinstance(x, int) else te.placeholder(x.shape, x.dtype.name, "x") for x in given]
    return [*args, function(*args)]


def run(module, device, given, result):
    args = [x if isinstance(x, int) else kg.nd.array(x, device) for x in given]
    module(*args, out := kg.nd.empty(tuple(map(int, result.shape)), result.dtype, device))
    return out.numpy()


def lowered(function, *given, target=CPU):
    args = defined(function, *given)
    return kg.lower(kg.auto_schedule(args[-1], target), args)


@pytest.mark.parametrize("case", CASES)
def test_a_loop_gives_what_pythons_does(case, target, device):
    function, oracle, *given = CASES[case]
    args = defined(function, *given)
    module = kg.build(kg.auto_schedule(args[-1], target), args, target)
    expected = oracle(*(x if isinstance(x, int) else x.copy() for x in given))
    assert_allclose(run(module, device, given, args[-1]), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ON_THE_HOST])
def test_verify_follows_each_pass_of_a_stored_definition(case):
    function, _, *given = CASES[case]
    original = defined(function, *given)
    [result], args = definition_from_json(json.loads(json.dumps(definition_to_json(original[-1:], original))))
    assert fingerprint([result], args) == fingerprint(original[-1:], original)
    pairs = list(zip(args, given, strict=False))
    inputs, sizes = ({arg: x for arg, x in pairs if isinstance(x, int) == is_size} for is_size in (False, True))
    kg.testing.verify(te.create_schedule(result.op), args, "sim", inputs=inputs, sizes=sizes)


@pytest.mark.parametrize("case", CASES)
def test_the_host_runs_only_loops_whose_stages_are_spread(case):
    function, _, *given = CASES[case]
    steps = list(nested_steps(lowered(function, *given)._programs[0].steps))
    assert any(isinstance(step, Repeat) for step in steps) == (case in ON_THE_HOST)
    assert any(isinstance(step, Fetch) for step in steps) == (case == "large leapfrog")


def test_elements_that_were_read_before_a_loop_need_no_copy_of_their_array():
    printed = str(lowered(insertion_sort, numbers(N)))
    assert "[12]" not in printed.split("\n", 1)[1]


@pytest.mark.parametrize(
    ("target", "spread"), [(CPU, "parallel(300)"), ("cuda", "blockIdx.y < 300, threadIdx.x < 128")]
)
def test_independent_passes_are_one_kernel(target, spread):
    printed = str(lowered(collatz, np.ones((300, 400), np.int32), target=target))
    assert spread in printed.split("kernel main_kernel")[-1] and "while" in printed.split("kernel main_kernel")[-1]


def test_passes_that_depend_on_each_other_cannot_be_spread():
    args = defined(substitution, numbers(N, N), numbers(N))
    s = te.create_schedule(args[-1].op)
    s[args[-1]].parallel(args[-1].op.axis[0])
    with pytest.raises(ScheduleError, match="must run in order"):
        kg.lower(s, args)


def test_a_value_of_one_pass_cannot_be_used_after_the_loop():
    x, kept = te.placeholder((N,)), []
    result = te.loop(3, x, lambda i, x: kept.append(x * 2) or put(x, i, x[i + 1]))
    with pytest.raises(DefinitionError, match="used outside that loop"):
        te.create_schedule((result + kept[0]).op)
    with pytest.raises(DefinitionError, match="must keep its dtype and shape"):
        te.loop(3, x, lambda i, x: x[1:])


def test_a_read_out_of_range_counts_only_in_a_pass_that_is_run(target, device):
    def search(x, wanted):
        found = te.while_loop(lambda i: x[i[()]] != wanted, 0, lambda i: i[()] + 1)
        return te.cond(wanted == 2, lambda: put(x, 0, x[N]), lambda: put(x, 0, found[()].astype("float32")))

    x = np.arange(N, dtype=np.float32)
    args = defined(search, x, 0)
    module = kg.build(kg.auto_schedule(args[-1], target), args, target)
    assert run(module, device, [x, 5], args[-1])[0] == 5
    for wanted in (2, 99):
        with pytest.raises(ArgumentError, match="out of range"):
            run(module, device, [x, wanted], args[-1])


def escape_times(xs, limit):
    def count(x):
        def step(z, n):
            return te.cond(z[()] > 1, lambda: z[()] * z[()] / 2, lambda: z[()] + x), n[()] + 1

        return te.while_loop(lambda z, n: te.all(n[()] < limit, z[()] < 9), [te.const(0.0), 0], step)[1][()]

    return te.loop(xs.shape[0], te.compute(xs.shape, lambda i: 0), lambda i, out: put(out, i, count(xs[i])))


@np.vectorize
def numpy_escape_times(x, limit):
    z = n = 0
    while n < limit and z < 9:
        z, n = np.float32(z * z / 2 if z > 1 else z + x), n + 1
    return n


def test_while_loops_of_different_lengths_share_a_vector(target, device):
    xs = np.arange(45, dtype=np.float32) / 16
    assert "is_active" in str(lowered(escape_times, xs, 0))
    args = defined(escape_times, xs, 0)
    module = kg.build(kg.auto_schedule(args[-1], target), args, target)
    for limit in (0, 21):
        assert_allclose(run(module, device, [xs, limit], args[-1]), numpy_escape_times(xs, limit))


def test_a_lane_stores_its_result_once_the_others_have_ended():
    def first_large(xs, out):
        for i in range(len(xs)):
            z = 0.0
            for n in range(30):
                z = z * z + xs[i]
                if z > 2:
                    out[i] = n
                    break

    xs, out, expected = np.arange(45) / 64, np.full(45, -1), np.full(45, -1)
    kg.jit(first_large, "c")(xs, out)
    first_large(xs, expected)
    assert_allclose(out, expected)
    assert "is_active" in kg.jit(first_large, "c").source(xs, out)


def test_an_array_that_is_only_scratch_does_not_tie_passes_together():
    def norms(a):
        out, scratch = np.zeros(len(a)), np.zeros(a.shape[1])
        for i in range(len(a)):
            scratch[:] = a[i] ** 2
            while scratch.sum() > 1:
                scratch /= 2
            out[i] = scratch.sum()
        return out

    assert "parallel_for" in kg.jit(norms, CPU).source(np.ones((500, 300)))


def test_a_row_is_read_at_an_offset_from_data_and_a_recurrence_stays_in_a_register(target):
    def best(weights, values, table):
        for i in range(1, len(table)):
            for room in range(table.shape[1]):
                table[i, room] = table[i - 1, room]
                if weights[i] <= room:
                    table[i, room] = max(table[i, room], table[i - 1, room - weights[i]] + values[i])
        for j in range(1, table.shape[1]):
            table[0, j] += table[0, j - 1]
            table[0, j] = min(table[0, j], table[-1, j]) + table[0, j - 1] % 3

    weights = np.int64([0, 5, 2**40, 33, 0, 70, 2**32 + 3, 17] * 8)
    given = weights, np.arange(64, dtype=np.float32), np.ones((64, 75), np.float32)
    table, jitted = given[2].copy(), kg.jit(best, target)
    jitted(*given[:2], table)
    source = kg.jit(best, CPU).source(*given)
    best(*given)
    assert_allclose(table, given[2])
    assert "weights_value" in source and "table_last" in source


def test_a_view_that_is_taken_in_a_branch_can_be_scheduled():
    def least(x, out):
        for i in range(len(x)):
            if i > 2:
                out[i] += x[2:i].min()

    x, out, expected = numbers(40), numbers(40), numbers(40)
    kg.jit(least, "sim")(x, out)
    least(x, expected)
    assert_allclose(out, expected)


def test_a_while_loop_that_reads_a_private_array_at_a_changing_index_is_right():
    def walks(a, out):
        for i in range(len(a)):
            sums = np.zeros(8)
            for k in range(1, 8):
                sums[k] = sums[k - 1] + a[i, k]
            for j in range(out.shape[1]):
                left, steps = j * 1.0, 0
                while left > 0:
                    left, steps = left - sums[steps % 8], steps + 1
                out[i, j] = steps

    a, out, expected = numbers(600, 8) + 5.0, np.zeros((600, 20)), np.zeros((600, 20))
    kg.jit(walks, "c")(a, out)
    walks(a, expected)
    assert_allclose(out, expected)
