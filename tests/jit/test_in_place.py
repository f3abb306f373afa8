"""`out=` may overlap an input. The answer is the same, and there is no temporary where that can be proved safe."""

import contextlib
import random as choices
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from kernelgen import te
from kernelgen._compiler.lower.plain_kernels import PlainKernel
from kernelgen._core.origin import user_origin
from kernelgen._runtime.calls.module import Module
from kernelgen.backends import resolve_target
from tests.jit.helpers import mapped, may_be_serial, numpy_softmax, random, softmax

pytestmark = may_be_serial


def copies_back(program):
    return isinstance(program.kernels[-1], PlainKernel)


def ran_in_place(function, *args):
    [module] = [module for pairs, module in function._specialisation(args, {})._modules.items() if pairs]
    return not copies_back(module._artifacts[0].recipe.program())


def by_rows(outputs):
    s, [y] = te.create_schedule(outputs), outputs
    outer, row = s[y].split(y.op.axis[0], factor=4)
    s[y].vectorize(s[y].split(y.op.axis[1], factor=4)[1])
    s[y].parallel(outer)
    for name in ("peak", "total"):
        s[s.find(name)].compute_at(s[y], row)
    return s


def by_threads(outputs):
    s, [y] = te.create_schedule(outputs), outputs
    block, thread = s[y].split(s[y].fuse(*y.op.axis), factor=8)
    s[y].bind(block, te.thread_axis("blockIdx.x"))
    s[y].bind(thread, te.thread_axis("threadIdx.x"))
    return s


def by_tiles(outputs):
    s, [y] = te.create_schedule(outputs), outputs
    io, jo, _, ji = s[y].tile(*y.op.axis, 2, 4)
    s[y].parallel(s[y].fuse(io, jo))
    s[y].vectorize(ji)
    return s


def by_elements(outputs):
    s, [y] = te.create_schedule(outputs), outputs
    s[s.find("peak")].compute_at(s[y], y.op.axis[1])
    s[s.find("total")].compute_at(s[y], y.op.axis[1])
    return s


def square(x):
    return mapped(lambda a: a * a, x)


def product(x):
    k = te.reduce_axis((0, x.shape[0]))
    return te.compute(x.shape, lambda i, j: te.sum(x[i, k] * x[k, j], axis=k))


def twice(x):
    k = te.reduce_axis((0, 2))
    return te.compute(x.shape, lambda i, j: te.sum(x[i, j], axis=k))


def transpose(x):
    return te.compute(x.shape, lambda i, j: x[j, i])


CASES = {
    "threads": (square, by_threads, np.square, True),
    "tiles": (square, by_tiles, np.square, True),
    "softmax by rows": (softmax, by_rows, numpy_softmax, True),
    "softmax in three kernels": (softmax, by_threads, numpy_softmax, True),
    "read by an earlier kernel": (lambda x: transpose(square(x)), by_threads, lambda x: x.T**2, True),
    "softmax by elements": (softmax, by_elements, numpy_softmax, False),
    "transpose": (transpose, by_tiles, np.transpose, False),
    "product": (product, by_threads, lambda x: x @ x, False),
    "a sum that starts by writing": (twice, by_threads, lambda x: x * 2, False),
}


@pytest.mark.parametrize("name", CASES)
def test_an_input_is_overwritten_where_that_is_safe(name, device):
    function, schedule, expected, is_safe = CASES[name]
    jitted, values = kg.jit(function, schedule=schedule), random(11, 11)
    x = kg.nd.array(values, device)
    for _ in range(2):
        assert jitted(x, out=x) is x
        assert_allclose(x.numpy(), values := expected(values), rtol=1e-5)
    assert ran_in_place(jitted, x) or not is_safe
    # A sum may be kept in a register until its end, which makes that case safe too.
    assert is_safe or not ran_in_place(jitted, x) or function is twice


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: x * x + 1, lambda x: x * x + 1), (lambda x: kg.ops.nn.softmax(x), numpy_softmax)],
)
def test_automatic_schedules_update_in_place(function, expected, device):
    jitted, x = kg.jit(function), kg.nd.array(random(13, 67), device)
    assert_allclose(jitted(x, out=x).numpy(), expected(random(13, 67)), rtol=1e-5)
    assert ran_in_place(jitted, x)


@pytest.mark.parametrize(("shift", "is_safe"), [(0, True), (1, False)])
def test_a_block_that_stages_its_rows_may_overwrite_them(shift, is_safe):
    def staged(outputs):
        s, [y] = te.create_schedule(outputs), outputs
        tile = s.cache_read(s.find("x"), "shared", [y])
        s[y].bind(y.op.axis[0], te.thread_axis("blockIdx.x"))
        s[tile].compute_at(s[y], y.op.axis[0])
        for tensor in (y, tile):
            s[tensor].bind(tensor.op.axis[1], te.thread_axis("threadIdx.x"))
        return s

    jitted = kg.jit(lambda x: te.compute(x.shape, lambda i, j: x[(i + shift) % 3, 7 - j]), schedule=staged)
    x = kg.nd.array(random(3, 8), "sim")
    assert_array_equal(jitted(x, out=x).numpy(), np.roll(random(3, 8), -shift, 0)[:, ::-1])
    assert ran_in_place(jitted, x) == is_safe


def test_symbolic_sizes_can_be_in_place():
    jitted = kg.jit(softmax, dynamic={"x": [0, 1]}, schedule=by_rows)
    for shape in [(5, 9), (2, 3)]:
        x = random(*shape)
        assert_allclose(jitted(x, out=x), numpy_softmax(random(*shape)), rtol=1e-5)
    assert ran_in_place(jitted, x)


def test_every_kind_of_overlap_gives_numpys_answer():
    add = kg.jit(lambda x, y: mapped(lambda a, b: a + b, x, y))
    views = [
        lambda m: m[:16].reshape(4, 4),
        lambda m: m[:16].reshape(4, 4).T,
        lambda m: m[1:17].reshape(4, 4),
        lambda m: m[::2].reshape(4, 4),
        lambda m: m[15::-1].reshape(4, 4),
        lambda m: kg.nd.from_dlpack(m[:16].reshape(4, 4)),
    ]
    for first in views:
        for second in views:
            for out in views:
                memory, expected = random(32), random(32)
                np.add(*(np.asarray(view(expected), copy=False) for view in (first, second, out)))
                add(first(memory), second(memory), out=out(memory))
                assert_array_equal(memory, expected)


def test_several_outputs(device):
    swap = kg.jit(lambda x, y: (y, mapped(lambda a: a + 1, x)))
    x, y = kg.nd.array(random(9), device), kg.nd.array(random(9) * 5, device)
    swap(x, y, out=(x, y))
    assert_array_equal(x.numpy(), random(9) * 5)
    assert_array_equal(y.numpy(), random(9) + 1)
    with pytest.raises(kg.ArgumentError, match=r"out\[0\] and out\[1\] share memory"):
        swap(x, y, out=(x, x))


def test_imperative_code_is_not_overwritten_while_it_reads():
    def reverse(x):
        def code(ins, outs):
            ib = kg.tir.ir_builder.create()
            with ib.for_range(0, 6) as i:
                ib.buffer_ptr(outs[0])[i] = ib.buffer_ptr(ins[0])[5 - i]
            return ib.get()

        return te.extern(x.shape, [x], code)

    for function, is_safe in [(reverse, False), (lambda x: mapped(abs, reverse(x)), True)]:
        jitted, x = kg.jit(function, schedule=te.create_schedule), random(6)
        assert_array_equal(jitted(x, out=x), random(6)[::-1])
        assert ran_in_place(jitted, x) == is_safe


def random_case(rng):
    n = rng.choice([4, 5, 6])
    x, k = te.placeholder((n, n), "int32", "x"), te.reduce_axis((0, n), "k")
    reads = [lambda i, j: x[i, j]] * 12 + [lambda i, j: x[j, i], lambda i, j: x[i, (j + 1) % n]]
    reads += [lambda i, j: x[te.max(i - 1, 0), j], lambda i, j: x[i, j // 2 * 2], lambda i, j: x[i, 0]]
    rows, columns = (te.compute((n,), lambda i, f=f: te.sum(f(i, k), axis=k)) for f in (x, lambda i, j: x[j, i]))
    copy = te.compute((n, n), rng.choice(reads))
    reads += [lambda i, j: rows[i], lambda i, j: columns[j], copy] * 2
    first, second = rng.choice(reads), rng.choice(reads)
    y = te.compute((n, n), lambda i, j: first(i, j) * 3 + second(i, j))
    s, tags = te.create_schedule(y.op), ["blockIdx.x", "threadIdx.x", "blockIdx.y", "vthread"]
    moves = [
        lambda a, b: s[y].split(a, factor=rng.choice([2, 3, 4])),
        lambda a, b: s[y].split(a, nparts=2),
        lambda a, b: s[y].fuse(a, b),
        lambda a, b: s[y].reorder(a, b),
        lambda a, b: s[y].bind(a, te.thread_axis(rng.choice(tags))),
        lambda a, b: s[y].vectorize(a),
    ]
    for move in rng.choices(moves, k=rng.randrange(5)):
        with contextlib.suppress(kg.ScheduleError):
            move(*rng.choices(s[y].leaf_iter_vars, k=2))
    for stage in s.stages[:-1]:
        if isinstance(stage.op, te.ComputeOp):
            stage.compute_at(s[y], rng.choice(s[y].leaf_iter_vars))
    programs = [
        kg._compiler.build._lower(s, [x, y], "main", None, user_origin("lower"), pairs) for pairs in ([], [(0, 1)])
    ]
    return programs, np.arange(n * n, dtype=np.int32).reshape(n, n) ** 2


def test_what_is_proved_safe_has_no_race_and_the_same_answer():
    verdicts, target = [], resolve_target("sim")
    for seed in range(100):
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(kg.ScheduleError):
            programs, values = random_case(choices.Random(seed))
            verdicts.append(not copies_back(programs[1]))
            if verdicts[-1]:
                apart, merged = (
                    Module([kg._compiler.build._generate(program, target, True)], target) for program in programs
                )
                x, y = kg.nd.array(values, "sim"), kg.nd.array(values, "sim")
                apart(x, y)
                merged(x)
                assert_array_equal(x.numpy(), y.numpy(), f"seed {seed}")
    assert verdicts.count(True) > 15 and verdicts.count(False) > 25
