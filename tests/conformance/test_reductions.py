"""What reductions mean: their types, identities, conditions and ranges, and reducers that users define."""

import numpy as np
import pytest

from kernelgen import te
from tests.conformance.harness import DTYPES, FLOATS, SMALL_FLOATS, bind, check, like, sample, spread
from tests.conformance.programs import plane_sum, row_sum
from tests.conformance.sizes import awkward_sizes, every_size


def in_order(s, B):
    bind(s[B], bx=B.op.axis[0])


def across_threads(s, B):
    bind(s[B], bx=B.op.axis[0], tx=s[B].split(B.op.reduce_axis[0], factor=6)[1])


def factored(s, B):
    partials = s.rfactor(B, s[B].split(B.op.reduce_axis[0], factor=4)[1])
    for stage in (s[partials[0] if isinstance(partials, list) else partials], s[B]):
        stage.parallel(stage.op.axis[0])


def cached(s, B):
    cache = s.cache_write(B, "local")
    outer, _ = s[B].split(B.op.axis[0], factor=2)
    s[B].parallel(outer)
    s[cache].compute_at(s[B], outer)


every_way = pytest.mark.parametrize("way", [in_order, across_threads, factored, cached])


def scheduled(way, *tensors):
    s = te.create_schedule([tensor.op for tensor in tensors])
    for tensor in tensors:
        way(s, tensor)
    return s


def rows(reducer, A, term=lambda x: x):
    k = te.reduce_axis((0, A.shape[1]), name="k")
    return te.compute(A.shape[:1], lambda i: reducer(term(A[i, k]), axis=k), name=reducer.__name__)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sum_min_and_max_across_threads_in_each_type(target, dtype):
    a = sample((3, 50), "int8").astype(dtype) if dtype != "bool" else sample((3, 50)) > [[-99], [0], [99]]
    A = like(a)
    if dtype in FLOATS:
        total = a.astype("float64").sum(1).astype(dtype)
    else:
        total = a.sum(1, dtype="int32" if dtype == "bool" else dtype)
    outputs = {rows(te.sum, A): total, rows(te.min, A): a.min(1), rows(te.max, A): a.max(1)}
    check(target, scheduled(across_threads, *outputs), {A: a, **outputs})


@pytest.mark.parametrize(("dtype", "least", "greatest"), [("float32", -np.inf, np.inf), ("int16", -32768, 32767)])
def test_an_empty_reduction_gives_its_identity(target, dtype, least, greatest):
    a = np.empty((3, 0), dtype)
    A = like(a)
    identities = {te.sum: 0, te.min: greatest, te.max: least}
    outputs = {rows(reducer, A): np.full(3, identity, dtype) for reducer, identity in identities.items()}
    check(target, scheduled(in_order, *outputs), {A: a, **outputs})


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_min_and_max_start_from_an_infinity(target, dtype):
    a = np.array([[np.inf] * 7, [-np.inf] * 7], dtype)
    A = like(a)
    outputs = {rows(te.min, A): a.min(1), rows(te.max, A): a.max(1)}
    check(target, scheduled(across_threads, *outputs), {A: a, **outputs})


@every_way
@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_a_sum_of_small_floats_is_rounded_once(target, dtype, way):
    """Neither the products nor the partial sums fit the type, but all of them fit float32."""
    a = np.random.default_rng(0).integers(40, 64, (16, 70)).astype(dtype) / np.array(8, dtype)
    A = like(a)
    B = rows(te.sum, A, lambda x: x * x)
    check(target, scheduled(way, B), {A: a, B: (a.astype("float64") ** 2).sum(1).astype(dtype)})


@every_way
@awkward_sizes
def test_where_and_init(target, size, way):
    A, first = te.placeholder((size.n, size.m), name="A"), te.placeholder((size.n,), name="first")
    k = te.reduce_axis((0, size.m), name="k")
    B = te.compute((size.n,), lambda i: te.sum(A[i, k], axis=k, where=A[i, k] > 2, init=first[i]), name="B")
    size.check(target, scheduled(way, B), [A, first, B], lambda a, first: a.sum(1, where=a > 2) + first)


@every_way
@awkward_sizes
def test_a_range_that_depends_on_the_index(target, size, way):
    A = te.placeholder((size.m,), name="A")

    def window(i):
        k = te.reduce_axis((i // 2, i + 1), name="k")
        return te.sum(A[k], axis=k)

    B = te.compute(A.shape, window, name="B")
    size.check(target, scheduled(way, B), [A, B], lambda a: [a[i // 2 : i + 1].sum() for i in range(len(a))])


@every_way
def test_a_range_that_depends_on_data(target, way):
    a, offsets = sample(40), np.int32([0, 3, 3, 20, 12, 40])
    A, Offsets = like(a), like(offsets, "offsets")

    def segment(i):
        k = te.reduce_axis((Offsets[i], Offsets[i + 1]), name="k")
        return te.sum(A[k], axis=k)

    B = te.compute((5,), segment, name="B")
    sums = np.float32([a[offsets[i] : offsets[i + 1]].sum() for i in range(5)])
    check(target, scheduled(way, B), {A: a, Offsets: offsets, B: sums})


@every_way
def test_a_range_that_starts_below_zero(target, way):
    a = sample(30)
    A, k = like(a), te.reduce_axis((-3, 4), name="k")
    B = te.compute((30,), lambda i: te.sum(A[i + k] * (k // 2), k, where=te.all(i + k >= 0, i + k < 30)), name="B")
    check(target, scheduled(way, B), {A: a, B: np.correlate(a, np.arange(-3, 4, dtype="float32") // 2, "same")})


def first_greatest(x, y):
    keeps = te.any(x[1] > y[1], te.all(x[1] == y[1], x[0] < y[0]))
    return te.if_then_else(keeps, x[0], y[0]), te.if_then_else(keeps, x[1], y[1])


@every_way
@awkward_sizes
def test_a_reducer_of_tuples(target, size, way):
    argmax = te.comm_reducer(first_greatest, lambda index, value: (te.max_value(index), te.const(-np.inf, value)))
    A, k = te.placeholder((size.n, 23), name="A"), te.reduce_axis((0, 23), name="k")
    index, value = te.compute((size.n,), lambda i: argmax((k, A[i, k]), axis=k), name="B")
    size.check(target, scheduled(way, index), [A, index, value], lambda a: (a.argmax(1), a.max(1)))


@every_way
def test_a_reducer_whose_identity_is_not_zero(target, way):
    product = te.comm_reducer(lambda x, y: x * y, lambda dtype: te.const(1, dtype), name="product")
    a = sample((3, 19), "int32")
    A = like(a)
    B = rows(product, A)
    check(target, scheduled(way, B), {A: a, B: a.prod(1, dtype="int32")})


@awkward_sizes
def test_a_reduction_to_a_scalar(target, size):
    A, k = te.placeholder((size.m,), name="A"), te.reduce_axis((0, size.m), name="k")
    total = te.compute((), lambda: te.sum(A[k], axis=k), name="total")
    B = te.compute(A.shape, lambda i: A[i] - total(), name="B")
    s = spread(B)
    bind(s[total], tx=s[total].split(k, factor=8)[1])
    size.check(target, s, [A, total, B], lambda a: (a.sum(), a - a.sum()))


@every_size
@pytest.mark.parametrize(("part", "factor_axis"), [(0, 0), (1, 1)], ids=["outer", "inner"])
def test_rfactor_of_fused_axes(target, size, part, factor_axis):
    s, B, p, q, check = plane_sum(size)
    partials = s.rfactor(B, s[B].split(s[B].fuse(p, q), factor=8)[part], factor_axis)
    s[partials].parallel(partials.op.axis[0])
    check(target)


@every_size
def test_rfactor_into_vector_lanes(target, size):
    s, B, k, check = row_sum(size)
    partials = s.rfactor(B, s[B].split(k, factor=8)[1], factor_axis=1)
    s[partials].compute_at(s[B], s[B].op.axis[0])
    s[partials].reorder(*partials.op.reduce_axis, partials.op.axis[1])
    s[partials].vectorize(partials.op.axis[1])
    check(target)


@pytest.mark.parametrize("is_reshaped", [False, True])
def test_a_data_axis_fused_with_a_reduction_axis_runs_in_order(target, is_reshaped):
    a = sample((3, 5, 7))
    A, k = like(a), te.reduce_axis((0, 7), name="k")
    B = te.compute((3, 5), lambda i, j: te.sum(A[i, j, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    cache = s.cache_read(A, "local", [B])
    fused = s[B].fuse(B.op.axis[1], k)
    if is_reshaped:
        outer, inner = s[B].split(fused, factor=4)
        s[B].reorder(outer, inner, B.op.axis[0])
        fused = s[B].fuse(inner, B.op.axis[0])
    s[cache].compute_at(s[B], fused)
    check(target, s, {A: a, B: a.sum(2)})
    assert ".fuse(" in s.as_python()
