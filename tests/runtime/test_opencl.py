"""What only OpenCL's drivers need: roomy stacks, care with barriers, and vectors that are known to be aligned."""

import re

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen.testing import verify
from tests.compiler.export.conftest import opencl_loader  # noqa: F401
from tests.conformance.harness import bind, check, like, sample
from tests.runtime.programs import add_and_reverse, run_python
from tests.runtime.test_host_threads import reverse_rows

GPU = "opencl -device=mali"
# Source for a GPU keeps its barriers, whichever device runs it.
either_target = pytest.mark.parametrize("name", ["opencl", GPU])


@either_target
def test_barriers_under_loops_with_short_guarded_ones(name):
    a = sample((7, 12))
    A, k = like(a), te.reduce_axis((0, 12), name="k")
    M = te.compute((7,), lambda i: te.max(A[i, k], axis=k), name="M")
    B = te.compute(a.shape, lambda i, j: A[i, j] - M[i], name="B")
    s = te.create_schedule(B.op)
    rest, thread = s[B].split(s[B].fuse(*B.op.axis), factor=2)
    rest, inner = s[B].split(rest, factor=3)
    bind(s[B], bx=s[B].split(rest, factor=4)[0], tx=thread)
    s[M].set_scope("shared")
    s[M].compute_at(s[B], inner)
    s[M].split(s[M].split(s[M].split(M.op.axis[0], factor=4)[0], factor=3)[0], factor=4)
    check(name, s, {A: a, B: a - a.max(1, keepdims=True)})


@either_target
def test_a_group_of_symbolic_extents_that_is_one_thread_wide(name):
    rows, columns = te.var("rows"), te.var("columns")
    A = te.placeholder((rows, columns, 5), "int32x2", "A")
    B = te.compute(A.shape, lambda i, j, k: A[i, j, k] // 3, "B")
    s = te.create_schedule(B.op)
    cache = s.cache_write(B, "shared.dyn")
    s[B].split(B.op.axis[2], nparts=4)
    bind(s[B], ty=B.op.axis[0], tx=B.op.axis[1])
    s[cache].compute_at(s[B], B.op.axis[1])
    verify(s, [A, B], name, sizes={rows: 9, columns: 1})


@pytest.mark.parametrize(("lanes", "shift", "loads"), [(4, 0, 0), (4, 8, 0), (8, 4, 0), (4, 2, 1), (2, 1, 1)])
def test_a_gpu_gets_pointers_to_the_vectors_that_are_aligned(lanes, shift, loads):
    a = sample((4, 72))
    A = like(a)
    B = te.compute((4, 64), lambda i, j: A[i, j + shift] * 2, name="B")
    s = te.create_schedule(B.op)
    thread, lane = s[B].split(B.op.axis[1], factor=lanes)
    bind(s[B], bx=B.op.axis[0], tx=thread)
    s[B].vectorize(lane)
    assert re.findall("vload|vstore", kg.build(s, [A, B], GPU).get_source()) == ["vload"] * loads
    check(GPU, s, {A: a, B: a[:, shift : shift + 64] * 2})


ON_SMALL_STACKS = """
    import ctypes, os, pathlib, resource, sys, threading
    from concurrent.futures import ThreadPoolExecutor
    if resource.getrlimit(resource.RLIMIT_STACK)[0] != 512 << 10:
        resource.setrlimit(resource.RLIMIT_STACK, (512 << 10, 512 << 10))
        os.execv(sys.executable, sys.orig_argv)
    from tests.compiler.export.c_caller import as_argument
    from tests.runtime.test_host_threads import *

    path, caller, is_started = sys.argv[1:]
    if is_started:
        import pyopencl
        pyopencl.get_platforms()[0].get_devices()

    def in_python(a, b):
        result = kg.nd.empty(b.shape, device="opencl")
        kg.runtime.load_module(path)(kg.nd.array(a, "opencl"), result)
        b[...] = result.numpy()

    def in_c(*arrays):
        library = ctypes.CDLL(path)
        library.t_error.restype = ctypes.c_char_p
        if library.t_f(*map(as_argument, arrays)):
            raise kg.DeviceError(library.t_error().decode())

    threading.stack_size(128 << 10)
    print(ThreadPoolExecutor().submit(check, globals()[caller]).exception())
"""


@pytest.mark.slow
@pytest.mark.parametrize("caller", ["in_python", "in_c"])
def test_no_stack_is_too_small(caller, tmp_path, opencl_loader):  # noqa: F811
    reverse_rows("opencl").export_library(path := tmp_path / "t.so")
    environment = {"LD_LIBRARY_PATH": opencl_loader, "POCL_CACHE_DIR": tmp_path}
    assert run_python(ON_SMALL_STACKS, path, caller, "", **environment) == "None\n"
    # Threads that another library has started cannot grow.
    assert re.search("800,?000 bytes of local memory", run_python(ON_SMALL_STACKS, path, caller, "yes", **environment))


def test_verify_admits_zero_for_a_subnormal_only_where_the_device_flushes(monkeypatch):
    A = te.placeholder((4,), name="A")
    B, flushed = te.compute((4,), lambda i: A[i] / 4, name="B"), te.compute((4,), lambda i: A[i] * 0, name="B")
    module = kg.build(te.create_schedule(flushed.op), [A, flushed], "c")
    monkeypatch.setattr("kernelgen.testing._verify.build", lambda *_: module)
    arguments, inputs = (te.create_schedule(B.op), [A, B], "c"), {A: np.full(4, 2e-38)}
    with pytest.raises(AssertionError, match="its definition gives"):
        verify(*arguments, inputs=inputs)
    monkeypatch.setattr(type(kg.cpu()), "_target", lambda _: kg.target.Target("c -supports_subnormals=0"))
    verify(*arguments, inputs=inputs)


def test_work_is_timed_by_the_devices_own_clock(monkeypatch):
    monkeypatch.delattr("kernelgen._runtime.devices.backend.perf_counter")
    arrays = [kg.nd.array(np.ones(1000, "float32"), "opencl") for _ in range(2)]
    # No device copies 4 kB in a nanosecond, which is what events without times would give.
    assert add_and_reverse("opencl").time_evaluator("f", kg.opencl(), number=1)(*arrays).min > 1e-9
