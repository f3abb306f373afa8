"""Kinds of fault that users of kernel compilers have met, each on the small input that shows it."""

import math

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen.backends import resolve_target
from tests.conformance.elementwise import Case, check_elementwise, every_form
from tests.conformance.harness import (
    FLOATS,
    Built,
    batches,
    bind,
    build,
    check,
    held,
    like,
    most_arrays,
    sample,
    spread,
    spread_stage,
)


def reduce_rows(reducer, A):
    k = te.reduce_axis((0, A.shape[1]), name="k")
    return te.compute(A.shape[:1], lambda i: reducer(A[i, k], axis=k), name="B"), k


def padded(A):
    n = A.shape[0]
    return te.compute((n + 2,), lambda i: te.if_then_else(te.all(i >= 1, i <= n), A[i - 1], 0), name="padded")


def test_rfactor_twice_keeps_the_tail_guard(target):
    a = sample(129)
    A, k = like(a), te.reduce_axis((0, 129), name="k")
    B = te.compute((), lambda: te.sum(A[k], axis=k), name="B")
    s = te.create_schedule(B.op)
    partials = s.rfactor(B, s[B].split(k, factor=8)[1])
    s.rfactor(partials, s[partials].split(partials.op.reduce_axis[0], factor=2)[1])
    check(target, s, {A: a, B: a.sum()})


@pytest.mark.parametrize("is_argument", [False, True])
def test_the_first_store_of_a_reduction_keeps_the_tail_guard(target, is_argument):
    a = sample((101, 101))
    A = like(a)
    B, _ = reduce_rows(te.sum, A)
    C = te.compute((101,), lambda i: B[i] + 1, name="C")
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], s[C].split(C.op.axis[0], factor=100)[0])
    check(target, s, {A: a, C: a.sum(1) + 1} | ({B: a.sum(1)} if is_argument else {}))


@pytest.mark.parametrize("scope", ["shared", "local"])
def test_a_cache_of_padded_input_guards_its_lower_bound(target, scope):
    a = sample(64)
    A = like(a)
    B = padded(A)
    s = te.create_schedule(B.op)
    cache = s.cache_read(A, scope, [B])
    block, thread = spread_stage(s[B])
    s[cache].compute_at(s[B], block if scope == "shared" else thread)
    check(target, s, {A: a, B: np.pad(a, 1)})


def test_a_private_stage_on_a_thread_axis_is_right_or_refused(target):
    a = sample(64)
    A = like(a)

    def program(element):
        B = te.compute((64,), element, name="B")
        s = te.create_schedule(B.op)
        cache = s.cache_read(A, "local", [B])
        s[cache].compute_at(s[B], spread_stage(s[B])[0])
        bind(s[cache], tx=cache.op.axis[0])
        return s, [A, B]

    Built(*program(lambda i: A[i]), target).check(a, a)
    with pytest.raises(kg.ScheduleError, match="private to a thread"):
        build(*program(lambda i: A[i] + A[i // 8 * 8]), target)


def test_a_vector_tail_inside_a_guarded_tile(target):
    a = sample((30, 31))
    A = like(a)
    B = te.compute(a.shape, lambda i, j: A[i, j] + 1, name="B")
    s = te.create_schedule(B.op)
    by, bx, ty, j = s[B].tile(*B.op.axis, 8, 8)
    tx, lane = s[B].split(j, factor=4)
    bind(s[B], by=by, bx=bx, ty=ty, tx=tx)
    s[B].vectorize(lane)
    check(target, s, {A: a, B: a + 1})


@pytest.mark.parametrize("is_cached", [False, True])
def test_idle_threads_add_the_identity_and_not_a_function_of_padding(target, is_cached):
    a = 2 ** sample(17)
    A, k = like(a), te.reduce_axis((0, 17), name="k")
    B = te.compute((1,), lambda i: te.sum(1 / A[k], axis=k), name="B")
    s = te.create_schedule(B.op)
    outer, thread = s[B].split(k, factor=32)
    bind(s[B], tx=thread)
    if is_cached:
        s[s.cache_read(A, "shared", [B])].compute_at(s[B], outer)
    check(target, s, {A: a, B: (1 / a).sum(keepdims=True)})


@pytest.mark.parametrize(("threads", "rows"), [(11, 1), (26, 16)])
def test_inactive_lanes_stay_out_of_a_maximum(target, threads, rows):
    a = -np.random.default_rng(0).uniform(1, 2, (16, threads)).astype("float32")
    A = like(a)
    B, k = reduce_rows(te.max, A)
    s = te.create_schedule(B.op)
    block, row = s[B].split(B.op.axis[0], factor=rows)
    bind(s[B], bx=block, ty=row, tx=k)
    check(target, s, {A: a, B: a.max(1)})


def test_scratch_is_not_reused_too_early(target):
    a = sample((20, 64))
    A = like(a)
    B, k = reduce_rows(te.sum, A)
    s = te.create_schedule(B.op)
    bind(s[B], tx=k)
    built = Built(s, [A, B], target)
    for _ in range(5):
        built.check(a, a.sum(1))


def test_no_barrier_is_under_a_tail_guard(target):
    A, B = te.placeholder((te.var("rows"), 16), name="A"), te.placeholder((16, 8), name="B")
    k = te.reduce_axis((0, 16), name="k")
    C = te.compute((A.shape[0], 8), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    s = te.create_schedule(C.op)
    by, bx, ty, tx = s[C].tile(*C.op.axis, 4, 4)
    bind(s[C], by=by, bx=bx, ty=ty, tx=tx)
    k_outer, _ = s[C].split(k, factor=4)
    for operand in (A, B):
        cache = s.cache_read(operand, "shared", [C])
        s[cache].compute_at(s[C], k_outer)
        bind(s[cache], ty=cache.op.axis[0], tx=cache.op.axis[1])
    built, b = Built(s, [A, B, C], target), sample((16, 8), seed=1)
    for rows in range(10):
        built.check(a := sample((rows, 16)), b, a @ b)


@pytest.mark.parametrize("is_one_kernel", [False, True])
def test_each_time_step_of_a_stencil_waits_for_the_one_before(target, is_one_kernel):
    a = expected = sample(40)
    steps = [like(a)]
    for time in range(4):
        steps.append(te.compute((40,), lambda i: steps[-1][(i - 1) % 40] + steps[-1][(i + 1) % 40], name=f"t{time}"))
        expected = np.roll(expected, 1) + np.roll(expected, -1)
    s = te.create_schedule(steps[-1].op)
    block, _ = spread_stage(s[steps[-1]])
    for step in steps[1:-1]:
        if is_one_kernel:
            s[step].compute_at(s[steps[-1]], block)
            bind(s[step], tx=s[step].split(step.op.axis[0], factor=8)[1])
        else:
            spread_stage(s[step])
    check(target, s, {steps[0]: a, steps[-1]: expected})


@every_form
def test_division_rounds_down(target, form):
    halve = Case(lambda x: x // 2)
    check_elementwise(target, form, {"halve": halve}, np.int32([-5, -4, -3, -2]))


def test_a_remainder_in_an_index_is_not_taken_for_a_ramp(target):
    a = np.arange(6, dtype="float32")
    A = like(a)
    B = te.compute((24,), lambda i: A[i % 6], name="B")
    check(target, spread(B, lanes=4), {A: a, B: np.tile(a, 4)})


@pytest.mark.large
@pytest.mark.parametrize("count", [2**31 + 1024, te.var("n")], ids=["constant", "symbolic"])
def test_writes_beyond_32_bit_offsets(target, device, count):
    B = te.compute((count,), lambda i: (i % 128 | 1).astype("int8"), name="B")
    s = te.create_schedule(B.op)
    block, rest = s[B].split(B.op.axis[0], factor=2**14)
    bind(s[B], bx=block)
    s[B].vectorize(s[B].split(rest, factor=16)[1])
    b = kg.nd.array(np.zeros(2**31 + 1024, "int8"), device)
    build(s, [B], target)(b)
    for part in np.array_split(b.numpy().reshape(-1, 128), 64):
        assert (part == np.arange(128, dtype="int8") | 1).all()


@pytest.mark.parametrize("lanes", [1, 4])
def test_small_integers_are_not_promoted(target, lanes):
    a = np.int8([100, -100, 5])
    A = like(a)
    B = te.compute((3,), lambda i: te.max(A[i] + A[i], 0), name="B")
    check(target, spread(B, lanes=lanes), {A: a, B: np.int8([0, 56, 10])})


@pytest.mark.parametrize("lanes", [1, 4])
def test_literals_keep_their_bits(target, lanes):
    literals = [(value, dtype) for value in (math.inf, -math.inf, math.nan, -0.0, 0.1) for dtype in FLOATS]
    literals += [(value, "float64") for value in (math.pi, 1e-20, 2e50, 5e-324)]
    literals += [(-(2**31), "int32"), (-(2**63), "int64"), (2**64 - 1, "uint64")]
    for batch in batches([each for each in literals if held(target, each[1:])], most_arrays(target)):
        outputs = te.compute((4,), lambda i, batch=batch: [te.const(*literal) for literal in batch])
        expected = [np.full(4, *literal) for literal in batch]
        results = Built(spread(outputs[0], lanes=lanes), outputs, target).run(*expected)
        assert [x.tobytes().hex() for x in results] == [x.tobytes().hex() for x in expected]


@every_form
def test_conversion_to_bfloat16_rounds(target, form):
    narrow = Case(lambda x: x.astype("bfloat16"), lambda x: np.full(x.shape, 1.0078125, "bfloat16"))
    check_elementwise(target, form, {"narrow": narrow}, np.float32([1.005859375]))
    assert te.const(1.005859375, "bfloat16").value == 1.0078125


@pytest.mark.parametrize("threads", [1, 5, 32])
@pytest.mark.parametrize(("reducer", "reference"), [(te.max, np.max), (te.min, np.min)], ids=["max", "min"])
def test_a_nan_anywhere_in_a_row_reaches_its_extreme(target, reducer, reference, threads):
    a = sample((4, 41))
    a[[0, 1, 2], [0, 20, 40]] = np.nan
    A = like(a)
    B, k = reduce_rows(reducer, A)
    s = te.create_schedule(B.op)
    bind(s[B], bx=B.op.axis[0], tx=s[B].split(k, factor=threads)[1])
    check(target, s, {A: a, B: reference(a, 1)})


def test_a_mask_that_is_wider_than_its_data(target):
    a = sample(21, "uint8")
    A = like(a)
    B = padded(A)
    check(target, spread(B, lanes=4), {A: a, B: np.pad(a, 1)})


NAMES = ["kernel", "half", "min", "a.b", "", "twin", "twin", "int", "float4", "threadIdx", "barrier", "get_group_id"]
NAMES += ["NAN", "M_PI", "NULL", "linux", "__global", "class", "1st", "größe", "名", "x; y */ //\n#z", "{{ x }}", "tx"]
NAMES += ["in", "vec4", "gl_Position", "Array0", "fma", "length", "floatBitsToUint", "100%d"]
NAMES += ["device", "scalars", "hipSuccess", "warpSize"]


@pytest.mark.parametrize("function_name", ["dot", "main", "a b; /*"])
def test_any_string_is_a_name(target, function_name):
    for names in batches(NAMES, most_arrays(target) - 1):
        check_names(target, function_name, names)


def check_names(target, function_name, names):
    size, k = te.var("for"), te.reduce_axis((0, 2), name="while")
    inputs = [te.placeholder((size,), name=name) for name in names]
    total = te.compute((size,), lambda signed: te.min(sum(A[signed] for A in inputs), 99), name="local")
    B = te.compute((size,), lambda double: te.sum(total[double] * k, axis=k), name="min")
    s = te.create_schedule(B.op)
    s[total].compute_at(s[B], spread_stage(s[B])[0])
    arrays = [sample(13, seed=seed) for seed in range(len(names))]
    Built(s, [*inputs, B], target, name=function_name).check(*arrays, np.minimum(sum(arrays), 99))


def test_more_rows_than_a_grid_axis_may_have(target):
    a = sample(65536)
    A = like(a)
    B = te.compute(a.shape, lambda i: A[i] + 1, name="B")
    s = te.create_schedule(B.op)
    bind(s[B], by=B.op.axis[0])
    if resolve_target(target).attrs["max_grid_size"][1] < 65536:
        with pytest.raises(kg.ScheduleError, match=r"blockIdx.y is 65536, but the target's limit is 65535"):
            build(s, [A, B], target)
    else:
        check(target, s, {A: a, B: a + 1})


def test_inlining_does_not_grow_exponentially(target):
    stages = [te.placeholder((1,), name="A")]
    for _ in range(40):
        stages.append(te.compute((1,), lambda i: stages[-1][i] + stages[-1][i]))
    s = spread(stages[-1])
    te.schedule.AutoInlineInjective(s)
    built = Built(s, [stages[0], stages[-1]], target)
    built.check(np.float32([1]), np.float32([2**40]))
    assert len(built.module.get_source()) < 5000


def test_sizes_that_disagree_are_refused_before_the_launch(target, device):
    n = te.var("n")
    A, B = te.placeholder((n, 3), name="A"), te.placeholder((n, 3), name="B")
    C = te.compute((n, 3), lambda i, j: A[i, j] + B[i, j], name="C")
    a, b, c = (kg.nd.array(np.ones((rows, 3), "float32"), device) for rows in (1, 4, 4))
    with pytest.raises(kg.ArgumentError, match=r"\(B\) must have shape \(1, 3\), but has \(4, 3\)"):
        build(spread(C), [A, B, C], target)(a, b, c)
    assert (c.numpy() == 1).all()
