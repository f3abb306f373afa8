"""What a primitive refuses as soon as it is called."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from tests.language.errors.messages import refused
from tests.language.errors.subjects import BLOCK_X, THREAD_X, THREAD_Y, chain, matmul, prefix_sum

RACE = "k is a reduction axis of C: all of its iterations write C[i, j]."
LOOPS = "The loops of C are {}; s[C].leaf_iter_vars lists them."


def test_parallel_on_a_reduction_axis():
    s, _, _, C, k = matmul()
    with refused("s[C].parallel(k)", RACE, "Use s.rfactor(C, k) first, or run i or j in parallel."):
        s[C].parallel(k)  # blamed


def test_vectorize_on_a_reduction_axis():
    s, _, _, C, k = matmul()
    with refused("s[C].vectorize(k)", RACE, "Use s.rfactor(C, k) first, or vectorize i or j."):
        s[C].vectorize(k)  # blamed


def test_a_block_on_part_of_a_reduction_axis():
    s, _, _, C, k = matmul()
    outer, _ = s[C].split(k, factor=8)
    with refused(
        "s[C].bind(k.outer, blockIdx.x)",
        "k.outer is a reduction axis of C: all of its iterations write C[i, j].",
        "Use s.rfactor(C, k.outer) first, or bind i or j to blockIdx.x.",
    ):
        s[C].bind(outer, BLOCK_X)  # blamed


def test_an_axis_that_has_been_split():
    s, _, _, C, k = matmul()
    s[C].split(k, factor=8)
    with refused(
        "s[C].unroll(k)",
        "k is no longer a loop of C: it was replaced by test_primitive_errors.py:...: s[C].split(k, factor=8).",
        LOOPS.format("i, j, k.outer and k.inner"),
    ):
        s[C].unroll(k)  # blamed


def test_an_axis_that_a_cache_has_taken():
    s, _, _, C, k = matmul()
    s.cache_write(C, "local")
    with refused(
        "s[C].split(k, factor=8)",
        "k is no longer a loop of C: it was replaced by ...: s.cache_write(C, 'local').",
        LOOPS.format("i and j"),
    ):
        s[C].split(k, factor=8)  # blamed


def test_an_axis_of_another_stage():
    s, _, B, C = chain()
    with refused("s[C].parallel(y)", "This y belongs to another stage, not to C.", LOOPS.format("i and j")):
        s[C].parallel(B.op.axis[0])  # blamed


@pytest.mark.parametrize("value", [0, THREAD_X])
def test_something_that_is_no_axis(value):
    s, _, _, C = chain()
    with refused(f"s[C].unroll({value})", f"{value} is not an axis of a stage.", LOOPS.format("i and j")):
        s[C].unroll(value)  # blamed


def test_a_stage_without_loops():
    C = te.compute((), lambda: 1, name="C")
    with refused("s[C].unroll(0)", "...", "C has no loops; s[C].fuse() makes one of a single iteration."):
        te.create_schedule(C.op)[C].unroll(0)  # blamed


def test_scheduling_an_input():
    s, A, _, _ = chain()
    with refused(
        "s[A].set_scope('shared')",
        "A is an input, so it has no loops or storage to schedule.",
        "Use s.cache_read(A, scope, readers) to make a copy that has.",
    ):
        s[A].set_scope("shared")  # blamed


def test_two_axes_on_one_tag():
    s, _, _, C = chain()
    s[C].bind(C.op.axis[0], THREAD_X)
    with refused(
        "s[C].bind(j, threadIdx.x)",
        "threadIdx.x already runs i of C, so only points where the two are equal would be computed.",
        "Fuse i and j and bind the result, or use another tag.",
    ):
        s[C].bind(C.op.axis[1], te.thread_axis("threadIdx.x"))  # blamed


def test_one_axis_on_two_tags():
    s, _, _, C = chain()
    s[C].bind(C.op.axis[0], THREAD_X)
    with refused(
        "s[C].bind(i, threadIdx.y)",
        "i is already bound to threadIdx.x, by ...: s[C].bind(i, threadIdx.x).",
        "Split it to use both.",
    ):
        s[C].bind(C.op.axis[0], THREAD_Y)  # blamed


def test_binding_to_a_string():
    s, _, _, C = chain()
    with refused(
        "s[C].bind(i, 'threadIdx.x')",
        "'threadIdx.x' is not a thread axis.",
        'Make one with te.thread_axis("threadIdx.x").',
    ):
        s[C].bind(C.op.axis[0], "threadIdx.x")  # blamed


def test_an_unknown_tag():
    with refused("te.thread_axis('threadIdx.w')", "'threadIdx.w' is not a thread tag.", "Use one of blockIdx.x, ..."):
        te.thread_axis("threadIdx.w")  # blamed


def test_splitting_a_bound_axis():
    s, _, _, C = chain()
    s[C].bind(C.op.axis[0], BLOCK_X)
    with refused(
        "s[C].tile(j, i, 2, 2)", "i is bound to blockIdx.x, by ...", "Split and fuse loops before binding them."
    ):
        s[C].tile(*C.op.axis[::-1], 2, 2)  # blamed
    assert s[C].leaf_iter_vars == C.op.axis


@pytest.mark.parametrize(
    ("sizes", "rule"),
    [
        ({}, "A split needs exactly one of factor= and nparts=."),
        ({"factor": 2, "nparts": 2}, "A split needs exactly one of factor= and nparts=."),
        ({"factor": 0}, "The size of a split must be a positive number or a symbolic size, not 0."),
        ({"nparts": -4}, "The size of a split must be a positive number or a symbolic size, not -4."),
        ({"factor": 2.5}, "The size of a split must be an integer, but 2.5 is a fraction."),
    ],
)
def test_the_size_of_a_split(sizes, rule):
    s, _, _, C = chain()
    with refused("s[C].split(i...)", rule):
        s[C].split(C.op.axis[0], **sizes)  # blamed


def test_fusing_loops_that_are_apart():
    s, _, _, C = chain()
    i_outer, _, i_inner, _ = s[C].tile(*C.op.axis, 8, 8)
    with refused(
        "s[C].fuse(i.outer, i.inner)",
        "Only adjacent loops can be fused, and j.outer lies between these.",
        "Use reorder first.",
    ):
        s[C].fuse(i_outer, i_inner)  # blamed


def test_fusing_a_reduction_axis_with_another_kind():
    s, _, _, C, k = matmul()
    fused = s[C].fuse(C.op.axis[1], k)
    rule = "j.k.fused holds both data axes and the reduction axis k, so it can only run in order."
    with refused("s[C].parallel(j.k.fused)", rule, "Fuse data axes only with data axes, ..."):
        s[C].parallel(fused)  # blamed


def test_an_axis_given_twice():
    s, _, _, C, k = matmul()
    with refused("s[C].reorder(k, k)", "k is given twice."):
        s[C].reorder(k, k)  # blamed


def test_inlining_a_reduction():
    s, _, _, C, _ = matmul()
    cache = s.cache_write(C, "local")
    with refused(
        "s[C.local].compute_inline()",
        "C.local is a reduction, which needs a loop of its own and so cannot be inlined.",
        "Use s[C.local].compute_at to compute it inside its consumer.",
    ):
        s[cache].compute_inline()  # blamed


def test_inlining_an_output():
    s, _, _, C = chain()
    with refused(
        "s[C].compute_inline()",
        "C is an output of the schedule, so it must be stored.",
        "Inline only the stages before it.",
    ):
        s[C].compute_inline()  # blamed


def test_attaching_to_a_tensor():
    s, _, B, C = chain()
    with refused(
        "s[B].compute_at(C, i)",
        "... is not a stage of this schedule.",
        "Pass s[tensor], for a tensor that reads this one.",
    ):
        s[B].compute_at(C, C.op.axis[0])  # blamed


def test_attaching_a_stage_to_itself():
    s, _, B, _ = chain()
    with refused(
        "s[B].compute_at(s[B], y)", "B cannot be computed inside its own loops.", "Use a loop of a stage that reads it."
    ):
        s[B].compute_at(s[B], B.op.axis[0])  # blamed


def test_an_unknown_scope():
    s, _, B, _ = chain()
    with refused("s[B].set_scope('texture')", "'texture' is not a storage scope.", "Use global, shared... or ..."):
        s[B].set_scope("texture")  # blamed


def test_a_cache_for_a_stage_that_does_not_read_it():
    s, A, _, C = chain()
    with refused("s.cache_read(A, 'shared', [C])", "C does not read A.", "A is read by B."):
        s.cache_read(A, "shared", [C])  # blamed


def test_a_cache_for_no_reader():
    s, A, _, _ = chain()
    with refused("s.cache_read(A, 'shared', [])", "No reader is given.", "A is read by B."):
        s.cache_read(A, "shared", [])  # blamed


def test_one_cache_write_for_two_stages():
    s, _, B, C = chain()
    with refused(
        "s.cache_write([B, C], 'local')",
        "One cache_write takes the outputs of exactly one operation.",
        "Call it once for each.",
    ):
        s.cache_write([B, C], "local")  # blamed


def test_rfactor_of_an_output_axis():
    s, _, _, C, _ = matmul()
    with refused("s.rfactor(C, i)", "i is not a reduction axis of C.", "Use k."):
        s.rfactor(C, C.op.axis[0])  # blamed


def test_rfactor_into_a_dimension_that_is_not_there():
    s, _, _, C, k = matmul()
    with refused("s.rfactor(C, k, factor_axis=3)", "The new stage has 3 dimensions, so factor_axis is from -3 to 2."):
        s.rfactor(C, k, factor_axis=3)  # blamed


def test_rfactor_of_a_range_that_varies():
    s, _, B = prefix_sum()
    with refused(
        "s.rfactor(B, k)",
        "The extent of k differs from one element of B to the next, so it cannot be a dimension.",
        "Split k by a factor, and use rfactor on the inner loop.",
    ):
        s.rfactor(B, B.op.reduce_axis[0])  # blamed


def test_a_tensor_that_is_not_in_the_schedule():
    _, _, B, C = chain()
    with refused("s[C]", "C is not part of this schedule, which computes B.", "Add it to te.create_schedule."):
        te.create_schedule(B.op)[C]  # blamed


def test_a_stage_asked_for_by_name():
    s, *_ = chain()
    with refused("s['C']", "'C' is not a tensor or an operation.", "To go by name, use s.find('C')."):
        s["C"]  # blamed


def test_a_schedule_of_nothing():
    with refused("schedule", "A schedule is made for tensors or operations, such as C or [B.op, C.op], not for []."):
        te.create_schedule([])  # blamed


def test_an_automatic_schedule_of_an_array():
    with refused("schedule", "A schedule is made for tensors ..., not for a NumPy array of the shape (9, 9)."):
        kg.auto_schedule(np.ones((9, 9)), "c")  # blamed


def test_a_tensor_in_place_of_its_stage():
    s, _, B, C = chain()
    with refused("s[B].compute_at(C, ...)", "The tensor C is not a stage of this schedule.", "Pass s[tensor], ..."):
        s[B].compute_at(C, C.op.axis[0])  # blamed


def test_a_predicate_that_is_no_expression():
    s, *_, C = chain()
    with refused("s[C].set_store_predicate('x')", "Expected a number or an expression, not 'x'."):
        s[C].set_store_predicate("x")  # blamed
