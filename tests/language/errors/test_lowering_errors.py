"""What is refused only once the whole schedule is known. The message still points at the line that caused it."""

import pytest

import kernelgen as kg
from kernelgen import te
from tests.language.errors.messages import refused
from tests.language.errors.subjects import BLOCK_X, BLOCK_Y, THREAD_X, THREAD_Y, chain, matmul, prefix_sum, sum_up_to


def test_attached_where_a_second_consumer_would_miss_values():
    _, A, B, C = chain()
    D = te.compute(A.shape, lambda p, q: B[q, p] + C[p, q], name="D")
    s = te.create_schedule(D.op)
    s[B].compute_at(s[C], C.op.axis[0])  # blamed
    with refused(
        "s[B].compute_at(s[C], i)",
        "D reads B outside the loop i of C, so it would miss values.",
        "No loop is around all of its readers: use s[B].compute_root().",
    ):
        kg.lower(s, [A, D])


def test_attached_further_in_than_its_consumer():
    s, A, B, C = chain()
    cache = s.cache_read(A, "local", [B])
    s[B].compute_at(s[C], C.op.axis[0])
    s[cache].compute_at(s[C], C.op.axis[1])  # blamed
    with refused(
        "s[A.local].compute_at(s[C], j)",
        "B reads A.local outside the loop j of C, so it would miss values.",
        "Attach A.local at (s[B], x), (s[B], y) or (s[C], i), or use s[A.local].compute_root().",
    ):
        kg.lower(s, [A, C])


def test_attached_to_an_inlined_stage():
    s, A, B, C = chain()
    s[s.cache_read(A, "local", [B])].compute_at(s[B], B.op.axis[0])  # blamed
    s[B].compute_inline()
    with refused(
        "s[A.local].compute_at(s[B], y)",
        "B has no loops, because it is inlined by ...: s[B].compute_inline().",
        "Attach to a stage that reads B.",
    ):
        kg.lower(s, [A, C])


def test_attached_to_a_loop_that_is_split_later():
    s, A, B, C = chain()
    s[B].compute_at(s[C], C.op.axis[0])  # blamed
    s[C].split(C.op.axis[0], factor=8)
    with refused(
        "s[B].compute_at(s[C], i)",
        "i is no longer a loop of C: it was replaced by ...: s[C].split(i, factor=8).",
        "The loops of C are i.outer, i.inner and j; ...",
    ):
        kg.lower(s, [A, C])


def test_attached_inside_the_reduction_that_it_starts():
    _, A, B, _ = chain()
    k = te.reduce_axis((0, 64), name="k")
    C = te.compute((64,), lambda i: te.sum(A[i, k], axis=k, init=B[i, 0]), name="C")
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], k)  # blamed
    with refused(
        "s[B].compute_at(s[C], k)",
        "C reads B before its reduction starts, so it would miss values.",
        "Attach B outside the reduction axes.",
    ):
        kg.lower(s, [A, C])


def test_a_private_stage_spread_over_threads():
    s, A, B, C = chain()
    s[C].bind(C.op.axis[0], BLOCK_X)
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].set_scope("local")
    s[B].bind(B.op.axis[1], THREAD_X)  # blamed
    with refused(
        "s[B].bind(x, threadIdx.x)",
        "B is in local memory, which is private to a thread: each would compute a part of its own copy ...",
        'Use s[B].set_scope("shared") to compute it together, or leave x unbound.',
    ):
        kg.lower(s, [A, C])


def test_a_shared_stage_spread_over_blocks():
    s, A, B, C = chain()
    s[C].bind(C.op.axis[0], BLOCK_X)
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].bind(B.op.axis[1], BLOCK_Y)  # blamed
    with refused(
        "s[B].bind(x, blockIdx.y)",
        "B is attached to C, so each block keeps its own copy in shared memory and cannot read the part ...",
        "Leave x unbound or bind it to a threadIdx, or use s[B].compute_root().",
    ):
        kg.lower(s, [A, C])


@pytest.mark.parametrize(("scope", "owner"), [("shared", "block"), ("local", "thread")])
def test_memory_of_one_kernel_read_by_another(scope, owner):
    s, A, B, C = chain()
    s[C].bind(C.op.axis[0], BLOCK_X)
    s[B].set_scope(scope)  # blamed
    with refused(
        f"s[B].set_scope('{scope}')",
        f"B is in {scope} memory, which belongs to one {owner}, but it is computed at the root: "
        f"the {owner}s of C run in another kernel and could not read it.",
        'Use s[B].compute_at(s[C], axis), or the scope "global".',
    ):
        kg.lower(s, [A, C])


def test_threads_that_both_divide_a_stage_and_reduce_it():
    s, A, B, C, k = matmul()
    cache = s.cache_write(C, "local")
    s[C].bind(C.op.axis[1], THREAD_X)
    s[cache].compute_at(s[C], C.op.axis[1])
    s[cache].bind(k, THREAD_X)  # blamed
    with refused(
        "s[C.local].bind(k, threadIdx.x)",
        "Each threadIdx.x needs other elements of C.local, so those threads cannot also share one reduction.",
        'Use s[C.local].set_scope("shared"), or attach C.local where the threads need the same elements.',
    ):
        kg.lower(s, [A, B, C])


def test_threads_for_a_range_that_varies():
    s, A, B = prefix_sum()
    s[B].bind(B.op.reduce_axis[0], THREAD_X)  # blamed
    with refused(
        "s[B].bind(k, threadIdx.x)",
        "The extent of k differs from one element of B to the next, but a block has one size.",
        "Split k by a factor, and bind the inner loop.",
    ):
        kg.lower(s, [A, B])


def test_a_range_outside_the_loop_that_it_depends_on():
    A = te.placeholder((64,), name="A")
    B = te.compute((64,), lambda i: sum_up_to(A, i), name="B")  # blamed
    s = te.create_schedule(B.op)
    s[B].reorder(*B.op.reduce_axis, *B.op.axis)
    with refused(
        "B", "The range of k depends on i, whose loop is inside it.", "Reorder the loops so that i is outside k."
    ):
        kg.lower(s, [A, B])


def test_a_barrier_that_only_some_threads_reach():
    A = te.placeholder((64,), name="A")
    B = te.compute((64,), lambda i: sum_up_to(A, i), name="B")  # blamed
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], THREAD_X)
    s[s.cache_read(A, "shared", [B])].compute_at(s[B], B.op.reduce_axis[0])
    with refused(
        "B",
        "The threads of a block run the loop k different numbers of times, so only some would reach the barrier ...",
        "Attach shared stages and reductions across threads outside k.",
    ):
        kg.lower(s, [A, B])


def test_a_store_predicate_that_leaves_elements_out():
    s, A, B, C, k = matmul()
    s[C].bind(s[C].split(C.op.axis[1], factor=4)[1], THREAD_Y)
    s[C].bind(k, THREAD_X)
    s[C].set_store_predicate(THREAD_Y.var.equal(0))  # blamed
    with refused(
        "s[C].set_store_predicate(...threadIdx.y... == 0)",
        "... would leave elements of C unwritten: a predicate may only choose among threads that hold the same value.",
        "Here those differ in threadIdx.x alone. Remove it: one of them is chosen anyway.",
    ):
        kg.lower(s, [A, B, C])


def test_a_store_predicate_where_no_threads_agree():
    s, A, _, C = chain()
    s[C].set_store_predicate(C.op.axis[0] < 10)  # blamed
    with refused(
        "s[C].set_store_predicate(...)", "`i < 10` would leave elements of C ...", "Here no two do. Remove it."
    ):
        kg.lower(s, [A, C])


@pytest.mark.parametrize("error", [kg.ScheduleError, kg.DefinitionError])
@pytest.mark.parametrize(
    ("index", "spelled", "reached"),
    [(lambda i: i + 1, "i + 1", 64), (lambda i: i - 1, "i - 1", -1), (lambda i: i * i % 65, "i*i % 65", 64)],
    ids=["above", "below", "not linear"],
)
def test_a_read_that_is_provably_out_of_range(index, spelled, reached, error):
    A = te.placeholder((64,), name="A")
    B = te.compute((64,), lambda i: A[index(i)], name="B")  # blamed
    with refused(
        "B",
        f"A[{spelled}] is out of range: it reads index {reached} in dimension 0 of A, which has 64 elements.",
        "Guard the read with te.if_then_else, or change the shapes.",
        error=error,
    ):
        kg.lower(te.create_schedule(B.op), [A, B])


def test_a_read_that_is_out_of_range_at_every_size():
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: te.if_then_else(i >= 0, A[i + 1], 0), name="B")  # blamed
    with refused(
        "B", "A[i + 1] is out of range: it reads index n in dimension 0 of A, which has n elements.", "Guard ..."
    ):
        kg.lower(te.create_schedule(B.op), [A, B])


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        (lambda A, C: C, "The arguments must be a list of tensors and variables, such as [A, B, C], not the tensor C."),
        (lambda A, C: [A, C, 3], "Each argument must be a tensor or a te.var, not 3."),
        (lambda A, C: [A, A, C], "A is listed twice among the arguments."),
        (lambda A, C: [C], "The input A is read, but is not among the arguments."),
        (
            lambda A, C: [A, C, te.compute((1,), lambda i: i, name="D")],
            "The schedule does not compute the argument D. Add its op to te.create_schedule.",
        ),
    ],
)
def test_a_wrong_list_of_arguments(arguments, rule):
    s, A, _, C = chain()
    with refused("build", rule, error=kg.DefinitionError):
        kg.build(s, arguments(A, C), "opencl")  # blamed


def test_a_variable_that_no_call_could_give():
    scale = te.var("scale")
    B = te.compute((4,), lambda i: i * scale, name="B")
    with refused(
        "lower",
        "The variable scale is used, but is not an argument and cannot be found from their shapes.",
        "Add scale to the arguments.",
        error=kg.DefinitionError,
    ):
        kg.lower(te.create_schedule(B.op), [B])  # blamed


def test_lowering_a_tensor():
    _, A, _, C = chain()
    with refused("lower", "Expected a schedule from te.create_schedule, not the tensor C.", error=kg.DefinitionError):
        kg.lower(C, [A, C])  # blamed
