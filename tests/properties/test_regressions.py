"""Cases that the fuzzer found."""

import pytest

from kernelgen import te, tir
from kernelgen.testing import verify

pytestmark = pytest.mark.filterwarnings("ignore::kernelgen.errors.KernelgenWarning")


def test_guarded_lanes_that_share_an_address(target):
    A, k = te.placeholder((4, 4), "int32", "A"), te.reduce_axis((0, 4), "k")
    B = te.compute((4,), lambda i: te.sum(A[k, i], axis=k), "B")
    C = te.compute((4,), lambda i: B[i], "C")
    s, threads = te.create_schedule(C.op), te.thread_axis("threadIdx.x")
    partials = s.rfactor(B, k)
    i, across = s[B].leaf_iter_vars
    inner = s[C].split(C.op.axis[0], factor=16)[1]
    s[C].bind(inner, threads)
    s[B].compute_at(s[C], inner)
    s[B].set_scope("shared")
    s[partials].compute_at(s[B], s[B].fuse(*s[B].split(across, factor=16)))
    outer, single = s[B].split(i, nparts=16)
    s[B].bind(outer, threads)
    s[B].vectorize(s[B].split(single, factor=8)[1])
    verify(s, [A, C], target)


def test_region_of_a_range_from_data(target):
    n = te.var("n")
    A, ends = te.placeholder((n,), "int32", "A"), te.placeholder((5,), "int32", "ends")
    B = te.compute((n, 4), lambda i, j: A[i], "B")

    def segment(i, j):
        k = te.reduce_axis((ends[i], ends[i + 1]), "k")
        return te.sum(B[k, j], axis=k)

    C = te.compute((4, 4), segment, "C")
    s = te.create_schedule(C.op)
    s[C].bind(C.op.axis[0], te.thread_axis("threadIdx.x"))
    s[C].bind(C.op.axis[1], te.thread_axis("threadIdx.y"))
    s[B].compute_at(s[C], C.op.axis[0])
    verify(s, [A, ends, C], target)


@pytest.mark.parametrize("is_cached", [False, True])
def test_range_that_depends_on_a_virtual_thread(target, is_cached):
    A = te.placeholder((4,), "int32", "A")

    def prefix(i):
        k = te.reduce_axis((0, i + 1), "k")
        return te.sum(A[k], axis=k)

    B = te.compute((4,), prefix, "B")
    s = te.create_schedule(B.op)
    s[B].bind(s[B].split(B.op.axis[0], nparts=2)[0], te.thread_axis("vthread"))
    if is_cached:
        s[s.cache_read(A, "local", [B])].compute_at(s[B], s[B].leaf_iter_vars[-1])
    verify(s, [A, B], target)


def test_prefetch_under_a_virtual_thread(target):
    A = te.placeholder((12,), "int32", "A")
    B = te.compute((12,), lambda i: A[i], "B")
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[0], nparts=3)
    s[B].bind(outer, te.thread_axis("vthread"))
    s[B].prefetch(A, inner, 2)
    verify(s, [A, B], target)


def test_dynamic_shared_memory_beside_a_shared_stage_of_symbolic_size(target):
    n = te.var("n")
    A = te.placeholder((2, n), "int32", "A")
    B = te.compute((2, n), lambda i, j: A[i, j] + 1, "B")
    C = te.compute((2, n), lambda i, j: B[i, j] * 2, "C")
    s = te.create_schedule(C.op)
    s[s.cache_read(A, "shared", [B])].compute_at(s[C], C.op.axis[0])
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].set_scope("shared.dyn")
    verify(s, [A, C], target)


def test_a_split_that_overshoots_the_step_of_a_scan(target):
    X, state = te.placeholder((5, 6), "int32", "X"), te.placeholder((5, 6), "int32", "state")
    init = te.compute((1, 6), lambda t, i: X[0, i], "init")
    P = te.compute((5, 6), lambda t, i: state[t - 1, i] + X[t, i], "P")
    Q = te.compute((5, 6), lambda t, i: P[t, i] * 3, "Q")
    update = te.compute((5, 6), lambda t, i: Q[t, i] + 1, "update")
    result = te.scan(init, update, state)
    s = te.create_schedule(result.op)
    s[Q].compute_at(s[update], s[update].split(update.op.axis[0], factor=4)[1])
    verify(s, [X, result], target)


def copy_intrinsic(size):
    x = te.placeholder((size,))
    y = te.compute((size,), lambda i: x[i])

    def code(ins, outs):
        ib = tir.ir_builder.create()
        with ib.for_range(0, size) as i:
            ib.emit(outs[0].vstore([i], ins[0].vload([i])))
        return ib.get()

    binds = {t: tir.decl_buffer(t.shape, strides=[te.var()], offset_factor=1) for t in (x, y)}
    return te.decl_tensor_intrin(y.op, code, binds=binds)


@pytest.mark.parametrize("is_bound", [False, True])
def test_an_intrinsic_on_an_empty_axis(target, is_bound):
    A = te.placeholder((0,), name="A")
    B = te.compute((0,), lambda i: A[i], "B")
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[0], factor=4)
    if is_bound:
        s[B].bind(outer, te.thread_axis("blockIdx.x"))
    s[B].tensorize(inner, copy_intrinsic(4))
    verify(s, [A, B], target)


def test_an_intrinsic_reads_a_column_of_a_cache_of_symbolic_width(target):
    n = te.var("n")
    A = te.placeholder((3, n), name="A")
    B = te.compute((3, n), lambda i, j: A[i, j], "B")
    s = te.create_schedule(B.op)
    cache = s.cache_read(A, "shared", [B])
    outer, inner = s[B].split(B.op.axis[0], factor=3)
    s[B].reorder(outer, B.op.axis[1], inner)
    s[B].bind(B.op.axis[1], te.thread_axis("threadIdx.x"))
    s[cache].compute_at(s[B], outer)
    s[B].tensorize(inner, copy_intrinsic(3))
    verify(s, [A, B], target, sizes={n: 5})


def copies(count, shape=(8, 6)):
    """An input, and stages that each add one to the one before."""
    tensors = [te.placeholder(shape, "int32", "A")]
    for _ in range(count):
        tensors.append(te.compute(shape, lambda i, j: tensors[-1][i, j] + 1))
    return te.create_schedule(tensors[-1].op), tensors


def test_a_double_buffer_inside_another(target):
    s, (A, inner, outer, B) = copies(3)
    s[outer].compute_at(s[B], B.op.axis[0])
    s[inner].compute_at(s[outer], outer.op.axis[1])
    s[outer].double_buffer()
    s[inner].double_buffer()
    verify(s, [A, B], target)


def test_a_double_buffer_whose_producer_reads_the_same_iteration(target):
    s, (A, beside, inner, outer, B) = copies(4)
    s[outer].compute_at(s[B], B.op.axis[0])
    s[inner].compute_at(s[outer], outer.op.axis[1])
    s[beside].compute_at(s[B], B.op.axis[0])
    s[outer].double_buffer()
    verify(s, [A, B], target)


def test_an_overhang_does_not_read_the_padding_of_an_aligned_stage(target):
    s, (A, aligned, overhanging, B) = copies(3, (4, 2))
    s[B].bind(s[B].split(B.op.axis[1], factor=4)[1], te.thread_axis("threadIdx.x"))
    s[overhanging].compute_at(s[B], B.op.axis[0])
    s[overhanging].set_scope("local")
    s[aligned].compute_at(s[B], B.op.axis[0])
    s[aligned].set_scope("shared")
    s[aligned].storage_align(aligned.op.axis[0], 4, 0)
    verify(s, [A, B], target)


def test_an_overhang_is_guarded_where_its_reduction_is_empty(target):
    A = te.placeholder((17,), "int32", "A")

    def rest(i):
        k = te.reduce_axis((i, 17), "k")
        return te.sum(A[k], axis=k, init=A[i])

    sums = te.compute((17,), rest, "sums")
    B = te.compute((17,), lambda i: sums[i], "B")
    s = te.create_schedule(B.op)
    s[sums].compute_at(s[B], s[B].split(B.op.axis[0], factor=3)[0])
    verify(s, [A, B], target)


def test_a_region_in_a_scan_does_not_grow_with_the_step(target):
    n = te.var("n")
    X, state = te.placeholder((n, 4), "int32", "X"), te.placeholder((n, 4), "int32", "state")
    init = te.compute((1, 4), lambda _, i: i, "init")
    update = te.compute((n, 4), lambda t, i: state[t - 1, i] + X[t, i] - X[0, i], "update")
    result = te.scan(init, update, state)
    s = te.create_schedule(result.op)
    s[s.cache_read(X, "local", [update])].compute_at(s[update], update.op.axis[1])
    verify(s, [X, result], target, sizes={n: 6})


def test_a_group_that_is_one_thread_wide(target):
    A = te.placeholder((9, 5), "int32x2", "A")
    B = te.compute((9, 5), lambda i, j: A[i, j] // 3, "B")
    s = te.create_schedule(B.op)
    cache = s.cache_write(B, "shared")
    s[B].split(B.op.axis[1], nparts=4)
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.y"))
    s[cache].compute_at(s[B], B.op.axis[0])
    verify(s, [A, B], target)


def test_a_kernel_whose_addresses_gcc_bases_on_null_is_still_called(target):
    A = te.placeholder((60, 3), "bool", "A")
    B = te.compute((3, 120), lambda i, j: A[j % 60, i] | ~A[i, i], "B")
    s = te.create_schedule(B.op)
    s[B].vectorize(s[B].split(B.op.axis[1], factor=60)[1])
    verify(s, [A, B], target)
