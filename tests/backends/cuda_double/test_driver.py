"""The double refuses what NVIDIA's driver refuses."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytestmark = pytest.mark.needs("cuda-double")


@pytest.mark.parametrize(
    ("allowed", "refused"),
    [
        ({"block": (1024, 1, 1)}, {"block": (1025, 1, 1)}),
        ({"block": (32, 32, 1)}, {"block": (32, 33, 1)}),
        ({"block": (1, 1, 64)}, {"block": (1, 1, 65)}),
        ({"grid": (1, 65535, 1)}, {"grid": (1, 65536, 1)}),
        ({"grid": (1, 1, 65535)}, {"grid": (1, 1, 65536)}),
        ({"grid": (65536, 1, 1)}, {"grid": (2**31, 1, 1)}),
        ({"grid": (1, 1, 1)}, {"grid": (0, 1, 1)}),
        ({"shared": 49152}, {"shared": 49153}),
    ],
)
def test_launch_limits(cuda, load, allowed, refused):
    kernel = load("", "")
    kernel(**{"block": (1, 1, 1)} | allowed)
    with pytest.raises(cuda.LogicError, match="INVALID_VALUE"):
        kernel(**{"block": (1, 1, 1)} | refused)


def test_more_shared_memory_must_be_asked_for(cuda, load):
    kernel = load("int* out", "__shared__ int s[256]; s[t] = t; __syncthreads(); out[t] = s[*out];")
    out = cuda.to_device(np.zeros(1, np.int32))
    assert kernel.get_attribute(cuda.function_attribute.SHARED_SIZE_BYTES) == 1024
    with pytest.raises(cuda.LogicError, match="INVALID_VALUE"):
        kernel(out, block=(1, 1, 1), shared=47 * 1024 + 1)
    with pytest.raises(cuda.LogicError, match="INVALID_VALUE"):
        kernel.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, 162 * 1024 + 1)
    kernel.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, 162 * 1024)
    kernel(out, block=(1, 1, 1), shared=162 * 1024)


def test_launch_bounds_hold(cuda, load):
    kernel = load("", "", bounds="__launch_bounds__(64)")
    kernel(block=(8, 8, 1))
    with pytest.raises(cuda.LogicError, match="INVALID_VALUE"):
        kernel(block=(65, 1, 1))


@pytest.mark.parametrize("arguments", [(), (np.int64(1),), (np.int32(1), np.int32(2))])
def test_arguments_must_fill_the_parameters(cuda, load, arguments):
    with pytest.raises(cuda.LogicError, match="INVALID_VALUE"):
        load("int n", "")(*arguments, block=(1, 1, 1))


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90"])
def test_cubin_must_suit_the_device(cuda, load, arch):
    with pytest.raises(cuda.Error, match="NO_BINARY_FOR_GPU"):
        load("", "", arch=arch)


@pytest.mark.parametrize("finish", [lambda cubin, source: cubin, lambda cubin, source: source.encode()])
def test_image_must_be_a_cubin_with_a_host_build(cuda, load, finish):
    with pytest.raises(cuda.Error, match="INVALID_IMAGE"):
        load("", "", finish=finish)


def test_copies_stay_inside_an_allocation(cuda):
    memory, larger = cuda.mem_alloc(8), cuda.mem_alloc(9)
    for copy in (
        lambda: cuda.memcpy_htod(memory, bytes(9)),
        lambda: cuda.memcpy_dtoh(bytearray(8), int(memory) + 1),
        lambda: cuda.memcpy_dtod(larger, memory, 9),
        lambda: cuda.memcpy_dtod(memory, larger, 9),
        lambda: cuda.memset_d32(memory, 0, 3),
    ):
        with pytest.raises(cuda.LogicError, match="INVALID_VALUE"):
            copy()


def test_allocation_limits(cuda):
    with pytest.raises(cuda.LogicError, match="INVALID_VALUE"):
        cuda.mem_alloc(0)
    with pytest.raises(cuda.MemoryError):
        cuda.mem_alloc(cuda.Device(0).total_memory() + 1)


def test_a_context_is_current_only_in_the_thread_that_pushed_it(cuda):
    with ThreadPoolExecutor(1) as pool, pytest.raises(cuda.LogicError, match="INVALID_CONTEXT"):
        pool.submit(cuda.Context.synchronize).result()
    cuda.Context.synchronize()


def test_host_threads_launch_at_once(cuda, load):
    context = cuda.Context.get_current()
    kernel = load("int* out, int n", "__shared__ int s[64]; s[t] = n; __syncthreads(); out[t] = s[63 - t];")

    def launch(n):
        context.push()
        try:
            out = np.zeros(64, np.int32)
            kernel(cuda.Out(out), np.int32(n), block=(64, 1, 1))
            return set(out)
        finally:
            context.pop()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(launch, range(200))) == [{n} for n in range(200)]


def test_a_started_process_has_the_driver_and_its_forked_child_has_not():
    script = """
import os
import pycuda.driver as cuda

cuda.init()
print(cuda.Device(0).name(), flush=True)
if os.fork():
    os.wait()
else:
    cuda.Device.count()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "CUDA test double\n"
    assert "NOT_INITIALIZED" in done.stderr
