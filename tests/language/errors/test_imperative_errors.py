"""What is refused in externs, scans and tensor intrinsics, and the hints that cannot be honoured."""

import pytest

import kernelgen as kg
from kernelgen import te, tir
from tests.language.errors.messages import refused, warned
from tests.language.errors.subjects import BLOCK_X, THREAD_X, chain, matmul


def lower_extern(write, inputs=()):
    def code(ins, outs):
        ib = tir.ir_builder.create()
        write(ib, *map(ib.buffer_ptr, ins + outs))
        return ib.get()

    B = te.extern((8,), inputs, code, name="B", dtype="float32")
    return kg.lower(te.create_schedule(B.op), [*inputs, B])


def test_a_barrier_that_only_some_threads_reach():
    def write(ib, out):
        ib.scope_attr(THREAD_X, "thread_extent", 8)
        with ib.if_scope(THREAD_X < 4):
            ib.barrier()  # blamed
        out[THREAD_X] = 0

    rule = "Only some threads of a block would reach this barrier: it depends on `threadIdx.x < 4`."
    with refused("ib.barrier()", rule, "Move it out of that condition or loop."):
        kg.build(lower_extern(write), target="cuda")


def test_a_thread_axis_without_an_extent():
    def write(ib, out):
        out[THREAD_X] = 0  # blamed

    with refused("B", "threadIdx.x has no value here.", "Give it a ...", error=kg.DefinitionError):
        lower_extern(write)


def test_a_loop_around_kernels_that_reads_a_tensor():
    def write(ib, counts, out):
        with ib.for_range(0, counts[0]):  # blamed
            ib.scope_attr(THREAD_X, "thread_extent", 8)
            out[THREAD_X] = 0

    with refused("ib.for_range(name='i')", "... cannot read tensors.", "Put it inside ...", error=kg.DefinitionError):
        lower_extern(write, [te.placeholder((1,), "int32")])


def test_a_tensor_that_is_not_an_input_of_the_extern():
    stranger = te.placeholder((8,), name="stranger")
    with pytest.raises(kg.DefinitionError, match="stranger is used, but is not among the inputs"):
        lower_extern(lambda ib, out: out.__setitem__(0, stranger[0]))


def test_call_packed_inside_a_kernel():
    def write(ib, out):
        ib.scope_attr(THREAD_X, "thread_extent", 8)
        ib.emit(tir.call_packed("anything"))

    with pytest.raises(kg.DefinitionError, match="call_packed runs on the host"):
        lower_extern(write)


def test_an_atomic_operation_on_a_narrow_type():
    ib = tir.ir_builder.create()
    counts = ib.allocate("int8", 4, scope="shared")
    with refused("ib.atomic_add", "There is no such operation on int8.", "Use ...", error=kg.DefinitionError):
        ib.atomic_add(counts[0], 1)  # blamed


def test_an_extern_has_no_loops_to_place():
    A = te.placeholder((8,), name="A")
    B = te.extern((8,), [A], lambda ins, outs: tir.call_packed("anything", *ins, *outs), name="B")
    s = te.create_schedule(te.compute((8,), lambda i: B[i]).op)
    with refused("s[B].compute_inline()", "B is a te.extern, which runs as a whole, at the root.", "Schedule ..."):
        s[B].compute_inline()  # blamed


def running_sums(distance=1):
    X, state = te.placeholder((8, 4), name="X"), te.placeholder((8, 4), name="state")
    init = te.compute((1, 4), lambda _, i: X[0, i])
    return X, te.scan(init, te.compute((8, 4), lambda t, i: state[t - distance, i] + X[t, i]), state, name="sums")


def test_a_step_that_reads_its_own_row():
    with pytest.raises(kg.DefinitionError, match=r"state\[t, i\] may read a row of the state that is not computed yet"):
        running_sums(distance=0)


def test_a_step_that_reads_before_the_first_row():
    X, sums = running_sums(distance=2)
    with pytest.raises(kg.ScheduleError, match="it reads index -1 in dimension 0 of state"):
        kg.lower(te.create_schedule(sums.op), [X, sums])


def test_steps_spread_over_threads():
    _, sums = running_sums()
    s = te.create_schedule(sums.op)
    rule = "sums.idx counts the steps of sums, and each step reads the ones before it."
    with refused("s[sums].bind(sums.idx, threadIdx.x)", rule, "Run the other axes of its update in parallel."):
        s[sums].bind(sums.op.scan_axis, THREAD_X)  # blamed


def test_a_cache_that_splits_the_time_of_a_step():
    X, sums = running_sums()
    s, (update,) = te.create_schedule(sums.op), sums.op.update
    s[update].split(update.op.axis[0], factor=2)
    s.cache_write(update, "global")
    with pytest.raises(kg.ScheduleError, match="Call cache_write before the time axis is split"):
        kg.lower(s, [X, sums])


def doubling(size=8, body=lambda x: x * 2, **buffer):
    x = te.placeholder((size,), name="x")
    y = te.compute((size,), lambda t: body(x[t]), name="y")

    def code(ins, outs):
        return tir.call_extern("int32", "twice", outs[0].access_ptr("w"), ins[0].access_ptr("r"))

    return te.decl_tensor_intrin(y.op, code, name="twice", default_buffer_params=buffer)


@pytest.mark.parametrize(
    ("intrinsic", "columns", "is_column", "lines"),
    [
        (doubling(size=4), 64, False, ["Its axes are (t: 4), but they cover (j: 8)."]),
        (doubling(body=lambda x: x * 3), 64, False, ["It computes `x[t] * 3.0` of float32, but they compute ..."]),
        (doubling(), 60, False, ["Some tiles are partial: they need the guard ...", "Use a factor that divides ..."]),
        (doubling(), 64, True, ["x is declared with the stride 1, but the memory has 64.", "Declare its strides ..."]),
        (doubling(offset_factor=16), 64, False, ["The tile of B starts at ..., which is no multiple of its ..."]),
    ],
)
def test_an_intrinsic_that_does_not_match(intrinsic, columns, is_column, lines):
    s, A, _, C = chain(columns=columns)
    tiled, other = C.op.axis if is_column else C.op.axis[::-1]
    outer, inner = s[C].split(tiled, factor=8)
    s[C].reorder(other, outer, inner)
    s[C].tensorize(inner, intrinsic)  # blamed
    with refused("s[C].tensorize(....inner, twice)", "twice does not match the loops from ....inner inward.", *lines):
        kg.lower(s, [A, C])


def test_an_intrinsic_with_no_update_inside_a_reduction():
    a, b, r = te.placeholder((8,)), te.placeholder((8,)), te.reduce_axis((0, 8))
    dot = te.decl_tensor_intrin(te.compute((), lambda: te.sum(a[r] * b[r], axis=r)).op, lambda ins, outs: 0, name="dot")
    s, A, B, C, k = matmul()
    s[C].tensorize(s[C].split(k, factor=8)[1], dot)  # blamed
    with refused("s[C].tensorize(k.inner, dot)", "dot does not match ...", "... must give (body, reset, update)."):
        kg.lower(s, [A, B, C])


def test_a_double_buffer_with_no_loop_around_it():
    s, A, B, C = chain()
    s[C].bind(C.op.axis[0], BLOCK_X)
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].double_buffer()  # blamed
    with warned(
        "s[B].double_buffer()", "B has one buffer, because it is not attached inside a loop that runs in order."
    ):
        kg.lower(s, [A, C])


def test_a_prefetch_of_a_tensor_that_is_not_read():
    s, A, _, C = chain()
    s[C].prefetch(A, C.op.axis[0], 1)  # blamed
    with warned("s[C].prefetch(A, i, 1)", "Nothing is prefetched, because A is not read from device memory inside it."):
        kg.lower(s, [A, C])


def test_a_pragma_that_does_not_exist():
    s, _, _, C = chain()
    with warned("s[C].pragma(i, 'faster')", "There is no pragma 'faster', so it is ignored.", "Use ..."):
        s[C].pragma(C.op.axis[0], "faster")  # blamed


def test_too_much_dynamic_shared_memory():
    s, A, B, C = chain(columns=2**16)
    s[C].bind(C.op.axis[0], BLOCK_X)
    s[B].set_scope("shared.dyn")
    s[B].compute_at(s[C], C.op.axis[0])  # blamed
    with refused("s[B].compute_at(s[C], i)", "The shared memory of a block, in bytes, is 262144, but ...", "Use ..."):
        kg.build(s, [A, C], "cuda")


def test_branches_that_multiply_an_expression():
    def shifted(X):
        return te.compute(
            X.shape, lambda i, j: sum(map(te.if_then_else, (i > 0, j > 0), (X[i - 1, j], X[i, j - 1]), (0, 0)))
        )

    A = X = te.placeholder((50, 50))
    for _ in range(20):
        X = shifted(X)
    s = te.create_schedule(X.op)
    te.schedule.AutoInlineInjective(s)
    with pytest.raises(kg.ScheduleError, match="more than 40,000 operations"):
        kg.lower(s, [A, X])
