"""kernelgen's CUDA back end runs what either compiler makes. These tests hold on a GPU too."""

import functools
import shutil
import subprocess

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te

pytestmark = pytest.mark.needs("cuda")


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.needs(name)) for name in ("nvrtc", "nvcc")])
def run(request, monkeypatch, tmp_path):
    """Builds and calls a schedule, and checks which compiler did the work."""
    compiler = request.param
    monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KERNELGEN_NVCC", shutil.which("nvcc") if compiler == "nvcc" else "")
    commands = []

    @functools.wraps(subprocess.run)
    def recording_run(command, **options):
        commands.append(command)
        return recording_run.__wrapped__(command, **options)

    monkeypatch.setattr(subprocess, "run", recording_run)

    def build_and_call(schedule, tensors, *inputs):
        device = kg.cuda()
        output = kg.nd.empty(tuple(map(int, tensors[-1].shape)), tensors[-1].dtype, device)
        # The name keeps one compiler's test from reusing the other's code.
        kg.build(schedule, tensors, "cuda", name=compiler)(*(kg.nd.array(x, device) for x in inputs), output)
        assert any("--cubin" in command for command in commands) == (compiler == "nvcc")
        return output.numpy()

    return build_and_call


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_vector_accesses_with_a_tail(run, dtype):
    A = te.placeholder((1001,), dtype, name="A")
    B = te.compute(A.shape, lambda i: A[i] * A[i] + 1, name="B")
    s = te.create_schedule(B.op)
    rest, lanes = s[B].split(B.op.axis[0], factor=4)
    block, thread = s[B].split(rest, factor=64)
    s[B].bind(block, te.thread_axis("blockIdx.x"))
    s[B].bind(thread, te.thread_axis("threadIdx.x"))
    s[B].vectorize(lanes)
    a = (np.arange(1001) % 23).astype(dtype)
    np.testing.assert_array_equal(run(s, [A, B], a), a * a + 1)


@pytest.mark.parametrize("threads", [32, 100])
def test_reduction_across_threads(run, threads):
    A = te.placeholder((5, threads), name="A")
    k = te.reduce_axis((0, threads), "k")
    B = te.compute((5,), lambda i: te.sum(te.exp(A[i, k]), axis=k), name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("blockIdx.x"))
    s[B].bind(k, te.thread_axis("threadIdx.x"))
    a = np.random.default_rng(0).random((5, threads), np.float32)
    np.testing.assert_allclose(run(s, [A, B], a), np.exp(a).sum(1), rtol=1e-5)
