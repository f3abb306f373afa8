"""Programs to schedule wrongly."""

from kernelgen import te

BLOCK_X, BLOCK_Y = te.thread_axis("blockIdx.x"), te.thread_axis("blockIdx.y")
THREAD_X, THREAD_Y, THREAD_Z = (te.thread_axis(f"threadIdx.{dimension}") for dimension in "xyz")


def matmul():
    A, B = te.placeholder((64, 64), name="A"), te.placeholder((64, 64), name="B")
    k = te.reduce_axis((0, 64), name="k")
    C = te.compute((64, 64), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    return te.create_schedule(C.op), A, B, C, k


def chain(rows=64, columns=64):
    """C reads B, which reads A."""
    A = te.placeholder((rows, columns), name="A")
    B = te.compute(A.shape, lambda y, x: A[y, x] + 1, name="B")
    C = te.compute(A.shape, lambda i, j: B[i, j] * 2, name="C")
    return te.create_schedule(C.op), A, B, C


def sum_up_to(A, i):
    """A reduction whose range depends on an index."""
    k = te.reduce_axis((0, i + 1), name="k")
    return te.sum(A[k], axis=k)


def prefix_sum():
    A = te.placeholder((64,), name="A")
    B = te.compute((64,), lambda i: sum_up_to(A, i), name="B")
    return te.create_schedule(B.op), A, B
