"""The pool, local memory and timing, seen through the double's counters and history."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelgen as kg
from kernelgen import te
from tests.backends.cuda_double.attach import attach
from tests.backends.cuda_double.streams import described, history
from tests.runtime.interop.programs import GRID, add, increment

pytestmark = pytest.mark.needs("cuda", "cuda-double")


def allocator_calls(work):
    gc.collect()
    before = attach().cuda_double_allocator_calls()
    work()
    return attach().cuda_double_allocator_calls() - before


def test_results_come_from_the_pool_even_as_their_size_drifts():
    inputs = [kg.nd.array(np.ones((rows, 2), "float32"), "cuda") for rows in range(1000, 1020)]
    add(inputs[0], inputs[0])
    assert allocator_calls(lambda: [add(x, x).shape for x in inputs]) == 0


def test_the_pool_keeps_a_small_share_and_gives_way_when_memory_is_short(cuda):
    pool, (free, total) = kg.cuda()._driver()._pool, cuda.mem_get_info()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_max_idle_bytes", 1 << 20)
        for size in range(1, 40):
            kg.nd.empty((size << 15,), "uint8", "cuda")
        assert cuda.mem_get_info()[0] >= free - (1 << 20)
    with pytest.raises(kg.DeviceError, match="cannot allocate"):
        kg.nd.empty((total + 1,), "uint8", "cuda")
    assert pool._idle_bytes == 0


@pytest.mark.parametrize("way", ["interface", "dlpack", "argument"])
def test_memory_that_another_stream_may_be_using_is_not_reused(cuda, gpuarray, way):
    stream, held = cuda.Stream(), [kg.nd.array(GRID, "cuda")]
    if way == "interface":
        assert held[0].__cuda_array_interface__
    elif way == "dlpack":
        held[0].__dlpack__(stream=stream.handle)
    else:
        increment("cuda")(held[0], described(gpuarray.to_gpu(GRID), stream=stream.handle))
    assert allocator_calls(held.clear) == 1


def test_each_threads_default_stream_has_its_own_workspace(cuda, gpuarray):
    x, out = (described(gpuarray.to_gpu(GRID), stream=2) for _ in range(2))
    increment("cuda")(x, out)
    assert allocator_calls(lambda: increment("cuda")(x, out)) == 0
    with ThreadPoolExecutor(1) as pool:
        assert allocator_calls(lambda: pool.submit(increment("cuda"), x, out).result()) >= 1


@pytest.mark.parametrize("scope", ["global", "local"])
def test_large_arrays_of_a_few_threads_are_not_reserved_for_all_that_the_gpu_holds(scope):
    A = te.placeholder((4, 1 << 15), name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] * 2, name="B")
    C = te.compute(A.shape, lambda i, j: B[i, j] + B[i, (1 << 15) - 1 - j], name="C")
    s = te.create_schedule(C.op)
    s[C].bind(C.op.axis[0], te.thread_axis("threadIdx.x"))
    s[B].compute_at(s[C], C.op.axis[0])
    s[B].set_scope(scope)
    a, c = np.arange(4 << 15, dtype="float32").reshape(4, -1), kg.nd.empty((4, 1 << 15), device="cuda")
    kg.build(s, [A, C], "cuda")(kg.nd.array(a, "cuda"), c)
    assert_array_equal(c, 2 * (a + a[:, ::-1]))


def test_the_double_reserves_local_memory_for_all_that_the_gpu_holds(cuda, load):
    kernel = load("int* p", "int own[32768]; for (int i = 0; i < 32768; ++i) own[i] = p[i % 2]; *p = own[p[1]];")
    assert kernel.get_attribute(cuda.function_attribute.LOCAL_SIZE_BYTES) >= 128 << 10
    with pytest.raises(cuda.MemoryError):
        kernel(cuda.to_device(np.zeros(2, np.int32)), block=(1, 1, 1))


def test_each_timed_call_follows_a_copy_and_the_events_cover_its_stream(cuda, gpuarray):
    module, stream = increment("cuda"), cuda.Stream()
    x, out = (described(gpuarray.to_gpu(GRID), stream=stream.handle) for _ in range(2))
    module(x, out)
    with history() as calls:
        timing = module.time_evaluator(module.entry_name, kg.cuda(), number=2)(x, out)
    call = [("order", 0, stream.handle), *[("launch", stream.handle)] * 2, ("order", stream.handle, 0)]
    assert calls == call + [("copy", 0), *call] * 2
    assert timing.mean > 0


def test_a_process_and_its_forked_child_end_quietly_with_memory_in_use():
    script = """
import atexit, os, sys
atexit.register(lambda: os.getpid() == parent and print(kept.numpy()[0, 1]))
import kernelgen as kg
from tests.runtime.interop.programs import GRID, add

parent, x = os.getpid(), kg.nd.array(GRID, "cuda")
kept, dropped = add(x, x), add(x, x)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
del dropped
"""
    done = subprocess.run([sys.executable, "-W", "ignore::DeprecationWarning", "-c", script], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"2.0\n", b"")
