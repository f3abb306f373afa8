"""A hint that cannot be honoured gives a warning that says why."""

import pytest

import kernelgen as kg
from kernelgen import te
from tests.language.errors.messages import warned
from tests.language.errors.subjects import BLOCK_X, BLOCK_Y, THREAD_X, chain, prefix_sum

CUDA, OPENCL = "cuda -arch=sm_75", "opencl -device=mali"


def rows_on_blocks(*shape):
    """The chain in one kernel, with a block for each row."""
    s, A, B, C = chain(*shape)
    s[C].bind(C.op.axis[0], BLOCK_X)
    s[B].compute_inline()
    return s, A, B, C


def test_a_mark_on_a_loop_that_is_split_later():
    s, _, _, C = chain()
    s[C].vectorize(C.op.axis[1])  # blamed
    with warned(
        "s[C].vectorize(j)",
        "This has no effect, because j is replaced by ...: s[C].split(j, factor=4).",
        "Mark one of the new loops.",
    ):
        s[C].split(C.op.axis[1], factor=4)


def test_a_mark_on_a_bound_axis():
    s, _, _, C = rows_on_blocks()
    with warned("s[C].unroll(i)", "This has no effect, because i is bound to blockIdx.x and so is not a loop."):
        s[C].unroll(C.op.axis[0])  # blamed


@pytest.mark.parametrize("target", [CUDA, OPENCL])
def test_a_stage_with_no_bound_axis_on_a_gpu(target):
    B = te.compute((64,), lambda i: i, name="B")  # blamed
    with warned(
        "B", "No loop of B is bound or parallel, so one thread of the GPU computes all of it.", "...auto_schedule..."
    ):
        kg.build(te.create_schedule(B.op), [B], target)


def test_unrolling_a_symbolic_extent():
    s, A, _, C = rows_on_blocks(64, te.var("n"))
    s[C].unroll(C.op.axis[1])  # blamed
    with warned(
        "s[C].unroll(j)",
        "j stays a plain loop, because its extent is not known until the call; split it, and unroll the inner loop.",
    ):
        kg.build(s, [A, C], CUDA)


@pytest.mark.parametrize(
    ("threads", "reason"),
    [
        (True, "threads wait for each other inside it"),
        (False, "B is computed inside it, and is shared or too large ..."),
    ],
)
def test_a_shared_stage_inside_a_vector_loop(threads, reason):
    s, A, B, C = rows_on_blocks()
    lane, inner = s[C].split(C.op.axis[1], nparts=4)
    if threads:
        s[C].bind(inner, THREAD_X)
    s[B].compute_at(s[C], lane)
    s[C].vectorize(lane)  # blamed
    with warned("s[C].vectorize(j.outer)", f"j.outer stays a plain loop, because {reason}."):
        kg.build(s, [A, C], OPENCL)


def test_lanes_that_loop_different_numbers_of_times():
    s, A, B = prefix_sum()
    block, lane = s[B].split(B.op.axis[0], factor=4)
    s[B].bind(block, BLOCK_X)
    s[B].vectorize(lane)  # blamed
    with warned(
        "s[B].vectorize(i.inner)", "i.inner runs one element at a time, because which iterations run differs ..."
    ):
        kg.build(s, [A, B], OPENCL)


def test_strided_lanes_on_a_target_without_vector_arithmetic():
    s, A, _, C = rows_on_blocks()
    s[C].vectorize(s[C].split(C.op.axis[1], nparts=4)[0])  # blamed
    with warned(
        "s[C].vectorize(j.outer)",
        "j.outer runs one element at a time, because this target has vector loads and stores only, "
        "and none of its accesses is contiguous and aligned.",
    ):
        kg.build(s, [A, C], CUDA)


def test_a_parallel_loop_in_an_attached_stage():
    s, A, B, C = rows_on_blocks()
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].parallel(B.op.axis[1])  # blamed
    with warned(
        "s[B].parallel(x)", "On a device this loop runs in order, because one block runs all of the code around it."
    ):
        kg.build(s, [A, C], CUDA)


def test_a_parallel_loop_with_no_grid_axis_left():
    s, A, _, C = rows_on_blocks(2, 2**18)
    outer, inner = s[C].split(C.op.axis[1], nparts=2)
    s[C].bind(outer, BLOCK_Y)
    s[C].parallel(inner)  # blamed
    with warned(
        "s[C].parallel(j.inner)", "... runs in order, because no block axis that is large enough is left for it."
    ):
        kg.build(s, [A, C], CUDA)
