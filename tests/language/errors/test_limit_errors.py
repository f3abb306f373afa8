"""The limits of a target, which need no device to check, and the compiler's own."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from tests.language.errors.messages import refused
from tests.language.errors.subjects import BLOCK_X, BLOCK_Y, THREAD_X, THREAD_Y, THREAD_Z, chain

CUDA = "cuda -arch=sm_75"


def inlined_chain(*shape):
    s, A, B, C = chain(*shape)
    s[B].compute_inline()
    return s, A, C


@pytest.mark.parametrize(
    ("thread", "limit", "remedy"),
    [
        (THREAD_X, 1024, "Split the loop, and bind only one part of it."),
        (THREAD_Z, 64, "Split the loop, and bind only one part of it."),
        (BLOCK_Y, 65535, "Bind the loop to blockIdx.x, or split it."),
    ],
    ids=["threads", "threads in z", "grid"],
)
def test_the_extent_of_a_tag(thread, limit, remedy):
    def build(extent):
        s, A, C = inlined_chain(extent, 1)
        s[C].bind(C.op.axis[0], thread)  # blamed
        kg.build(s, [A, C], CUDA)

    build(limit)
    with refused(
        f"s[C].bind(i, {thread})", f"The extent of {thread} is {limit + 1}, but the target's limit is {limit}.", remedy
    ):
        build(limit + 1)


def test_threads_in_a_block():
    s, A, C = inlined_chain()
    s[C].bind(C.op.axis[1], THREAD_X)
    s[C].bind(C.op.axis[0], THREAD_Y)  # blamed
    with refused(
        "s[C].bind(i, threadIdx.y)",
        "The number of threads in a block (threadIdx.x x threadIdx.y) is 4096, but the target's limit is 1024.",
        "Bind shorter loops to threads.",
    ):
        kg.build(s, [A, C], CUDA)


def test_a_symbolic_number_of_threads_is_refused_at_the_call(target, device):
    s, A, C = inlined_chain(te.var("n"), 1)
    s[C].bind(C.op.axis[0], THREAD_X)  # blamed
    module = kg.build(s, [A, C], target)
    a, c = (kg.nd.array(np.ones((100_000, 1), "float32"), device) for _ in range(2))
    if device == kg.cpu():  # there threads are a loop, of any length
        module(a, c)
        assert (c.numpy() != 1).all()
        return
    with refused(
        "s[C].bind(i, threadIdx.x)",
        "The extent of threadIdx.x is 100000, but the target's limit is .... Split the loop, ...",
        error=kg.ArgumentError,
    ):
        module(a, c)


@pytest.mark.parametrize(("scope", "owner", "limit"), [("shared", "block", 49152), ("local", "thread", 524288)])
def test_memory(scope, owner, limit):
    s, A, B, C = chain(2, 2**18)
    s[C].bind(C.op.axis[0], BLOCK_X)
    s[B].set_scope(scope)
    s[B].compute_at(s[C], C.op.axis[0])  # blamed
    with refused(
        "s[B].compute_at(s[C], i)",
        f"Each {owner} needs 1048576 bytes of {scope} memory, but the target's limit is {limit}: B takes 1048576.",
        'Use smaller tiles, attach the stage at a loop further in, or give it the scope "global".',
    ):
        kg.build(s, [A, C], CUDA)
    s[B].set_scope("global")
    kg.build(s, [A, C], CUDA)


def test_float64_on_a_target_without_it():
    B = te.compute((), lambda: te.const(1, "float64"), name="B")  # blamed
    with refused("B", "This kernel uses float64, which the target does not have.", error=kg.CompileError):
        kg.build(te.create_schedule(B.op), [B], kg.target.mali())


def test_more_arrays_than_a_kernel_can_take():
    inputs = [te.placeholder(()) for _ in range(512)]
    B = te.compute((), lambda: sum(A() for A in inputs), name="B")  # blamed
    with refused(
        "B",
        "This kernel uses 513 arrays, but the target can pass only 512.",
        "Compute it in several stages that each read fewer tensors.",
        error=kg.CompileError,
    ):
        kg.build(te.create_schedule(B.op), [*inputs, B], CUDA)


def test_rank():
    assert te.placeholder((1,) * 32).ndim == 32
    with pytest.raises(kg.DefinitionError, match=r"A has 33 dimensions; the limit is 32\."):
        te.placeholder((1,) * 33, name="A")


def test_loops_of_one_stage():
    s, _, C = inlined_chain()
    with refused("s[C].split(j..., factor=1)", "C would have more than 64 loops, which is the limit."):
        for _ in range(100):
            s[C].split(s[C].leaf_iter_vars[-1], factor=1)  # blamed
    assert len(s[C].leaf_iter_vars) == 64


def test_unrolled_size():
    s, A, C = inlined_chain(2, 2**20)
    s[C].bind(C.op.axis[0], BLOCK_X)
    s[C].unroll(C.op.axis[1])  # blamed
    with refused(
        "s[C].unroll(j)",
        "Unrolling j gives 1,048,576 statements, and the limit is 32,768.",
        "Split the loop, and unroll the inner part.",
    ):
        kg.build(s, [A, C], CUDA)


def test_expression_size():
    """Every path through the stages reaches another element, so nothing can be shared."""
    stages = [te.placeholder((2**20,), name="A")]
    for level in reversed(range(20)):
        stages.append(te.compute((2**level,), lambda i: stages[-1][2 * i] + stages[-1][2 * i + 1]))
    B = te.compute((), lambda: stages[-1][0], name="B")  # blamed
    s = te.create_schedule(B.op)
    te.schedule.AutoInlineInjective(s)
    with refused(
        "B",
        "The expression has more than 40,000 operations, inlined stages included.",
        "Store some of its parts, with compute_root or compute_at.",
    ):
        kg.lower(s, [stages[0], B])


def test_nesting_of_loops():
    axes = [te.reduce_axis((0, 2)) for _ in range(41)]
    A = te.placeholder((), name="A")
    B = te.compute((), lambda: te.sum(A(), axis=axes), name="B")
    C = te.compute((), lambda: te.sum(B(), axis=axes), name="C")  # blamed
    s = te.create_schedule(C.op)
    s[B].compute_at(s[C], axes[-1])
    with refused("C", "Loops are nested more than 80 deep.", "Attach fewer stages inside one another."):
        kg.lower(s, [A, C])


def test_nesting_of_conditions():
    A = te.placeholder((200,), name="A")

    def first_positive():
        value = A[0]
        for k in range(1, 200):
            value = te.if_then_else(A[k] > 0, A[k], value * value)
        return value

    B = te.compute((), first_positive, name="B")  # blamed
    with refused(
        "B",
        "Loops and conditions are nested more than 120 deep.",
        "Store some parts of the expression, with compute_root or compute_at.",
    ):
        kg.build(te.create_schedule(B.op), [A, B], CUDA)
