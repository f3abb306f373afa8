"""What `pack` refuses."""

from kernelgen import te
from tests.language.errors.messages import refused
from tests.language.errors.subjects import chain, matmul


def test_a_loop_that_the_read_needs_is_left_out():
    s, _, B, C, k = matmul()
    with refused(
        "s.pack(B, ...)", "What C reads of B also depends on j.", "Give a dimension to each loop that it depends on."
    ):
        s.pack(B, "global", C, [k])  # blamed


def test_a_loop_is_given_twice():
    s, _, B, C, k = matmul()
    with refused("s.pack(B, ...)", "k is given twice."):
        s.pack(B, "global", C, [k, C.op.axis[1], k])  # blamed


def test_a_sum_of_loops_with_gaps():
    s, _, B, C, k = matmul()
    with refused(
        "s.pack(B, ...)",
        "... is not a loop of C of fixed extent, or a sum of such loops.",
        "In a sum, one loop must have the factor 1, as in 2*y + dy.",
    ):
        s.pack(B, "global", C, [2 * k + 4 * C.op.axis[1]])  # blamed


def test_a_tensor_that_is_not_read():
    s, A, _, C = chain()
    with refused("s.pack(A, ...)", "C does not read A in its body."):
        s.pack(A, "global", C, C.op.axis)  # blamed


def test_recomputing_what_is_read_twice():
    _, _, B, _ = chain()
    C = te.compute(B.shape, lambda i, j: B[i, j] + B[j, i], name="C")
    s = te.create_schedule(C.op)
    with refused(
        "s.pack(B, ...)", "C reads B in several places, or where data says.", "Leave recompute= out, to copy it."
    ):
        s.pack(B, "global", C, C.op.axis, recompute=True)  # blamed
