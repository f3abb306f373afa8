"""kernelgen's ROCm back end, through AMD's binding and compiler, on the double of the runtime."""

import gc
import importlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen.backends.rocm import compiler
from tests.backends.rocm_double.attach import attach

pytestmark = pytest.mark.needs("rocm-double")


def row_sums(target, threads=64):
    A = te.placeholder((3, threads), "float16", name="A")
    k = te.reduce_axis((0, threads), "k")
    B = te.compute((3,), lambda i: te.sum(A[i, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("blockIdx.x"))
    s[B].bind(k, te.thread_axis("threadIdx.x"))
    return kg.build(s, [A, B], target)


def run(module, device):
    values, sums = np.arange(192, dtype=np.float16).reshape(3, 64) % 7, kg.nd.empty((3,), "float16", device)
    module(kg.nd.array(values, device), sums)
    np.testing.assert_array_equal(sums.numpy(), values.sum(1))


def test_limits_come_from_the_device():
    targets = [kg.target.Target.from_device(kg.rocm(index)) for index in range(2)]
    assert [(t.mcpu, t.thread_warp_size, t.attrs["num-cores"]) for t in targets] == [
        ("gfx90a", 64, 104),
        ("gfx1030", 32, 40),
    ]
    device = kg.rocm()
    assert (device.device_name, device.compute_version) == ("ROCm test double", "9.0")
    assert (device.max_threads_per_block, device.max_shared_memory_per_block) == (1024, 65536)
    assert not kg.rocm(2).exist


@pytest.mark.parametrize(("index", "has_barrier"), [(0, False), (1, True)])
def test_a_wavefront_of_64_lanes_adds_64_values_alone(index, has_barrier):
    module = row_sums(kg.rocm(index))
    assert "__shfl_down(" in module.get_source()
    assert ("__syncthreads" in module.get_source()) == has_barrier
    run(module, kg.rocm(index))


def test_narrow_shuffles_run_on_wide_wavefronts_and_wide_ones_are_refused_on_narrow():
    run(row_sums("rocm -mcpu=gfx1030"), kg.rocm(0))
    with pytest.raises(kg.DeviceError, match="built for wavefronts of 64 lanes"):
        run(row_sums("rocm -mcpu=gfx90a"), kg.rocm(1))


def test_threads_keep_their_current_device():
    hip, module = importlib.import_module("hip").hip, row_sums(kg.rocm(1))

    def work(current):
        hip.hipSetDevice(current)
        run(module, kg.rocm(1))
        return hip.hipGetDevice()[1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [0, 1] * 10)) == [0, 1] * 10


def test_memory_is_freed_and_a_lack_of_it_is_reported():
    gc.collect()
    before = attach().rocm_double_allocated_bytes()
    array = kg.nd.empty((1000,), "int8", kg.rocm())
    assert attach().rocm_double_allocated_bytes() >= before + 1000
    del array
    assert attach().rocm_double_allocated_bytes() == before
    with pytest.raises(kg.DeviceError, match="hipErrorOutOfMemory"):
        kg.nd.empty((2**34,), "int8", kg.rocm())


def scatter():
    at = te.var("at")

    def write(_, outs):
        ib = kg.tir.ir_builder.create()
        ib.scope_attr(block := te.thread_axis("blockIdx.x"), "thread_extent", at)
        ib.scope_attr(te.thread_axis("threadIdx.x"), "thread_extent", 1024)
        ib.buffer_ptr(outs[0])[block.var] = 1.0
        return ib.get()

    B = te.extern((1,), [], write, dtype="float32")
    module = kg.build(te.create_schedule(B.op), [B, at], "rocm", check_indices=False)
    return lambda blocks: module(kg.nd.empty((1,), "float32", kg.rocm()), blocks)


def test_a_kernels_fault_is_reported(take_rocm_fault):
    scatter()(2)
    with pytest.raises(kg.DeviceError, match="hipErrorLaunchFailure"):
        kg.rocm().sync()
    assert b"out of bounds" in take_rocm_fault()


def test_more_threads_than_hip_can_count_are_refused():
    with pytest.raises(kg.DeviceError, match="4,294,967,296 threads along one axis"):
        scatter()(2**22)


def test_a_forked_child_is_told_why_and_leaves_its_parents_memory():
    script = """
import os, kernelgen as kg
array = kg.nd.array([1.0], kg.rocm())
if os.fork():
    os.wait()
    print(array.numpy())
else:
    del array
    kg.rocm().sync()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[1.]\n"
    assert done.stderr.count("Traceback") == 1
    assert "does not survive a fork" in done.stderr


def test_the_real_compiler_is_cached_and_its_errors_are_reported(monkeypatch):
    compile_code_object, source = compiler.compile_code_object.real, row_sums("rocm").get_source()
    code = compile_code_object(source, "gfx90a")
    assert code.startswith(b"\x7fELF")
    with pytest.raises(kg.CompileError, match="undeclared_name"):
        compile_code_object('extern "C" __global__ void k() { undeclared_name = 1; }', "gfx90a")
    with pytest.raises(kg.CompileError, match="skylake is not an AMD GPU"):
        compile_code_object(source, "skylake")
    monkeypatch.setattr(compiler.Hiprtc, "compile", None)
    assert compile_code_object(source, "gfx90a") == code


def test_hipcc_compiles_the_source_too(tmp_path):
    (tmp_path / "sums.hip").write_text(row_sums("rocm").get_source("hip"))
    command = ["hipcc", "--genco", "--offload-arch=gfx90a", "sums.hip", "-o", "sums.co"]
    environment = {name: value for name, value in os.environ.items() if name != "ROCM_PATH"}
    subprocess.run(command, cwd=tmp_path, env=environment | {"HIP_PLATFORM": "amd"}, check=True)
    assert b"default_function_kernel" in (tmp_path / "sums.co").read_bytes()
