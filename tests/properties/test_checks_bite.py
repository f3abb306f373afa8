"""With a safeguard of the compiler switched off, each of the checks notices."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from tests.properties.fuzz import fuzz

SWITCHES = {
    "tail guards": ("kernelgen._language.schedule.relations.tail_guards", lambda *_: {}),
    "barriers": ("kernelgen._compiler.lower.kernel.place_barriers", lambda kernel, *_: kernel),
}


def run_kernels(target):
    """B needs a barrier, and C a tail guard."""
    A = te.placeholder((30,), name="A")
    B = te.compute((30,), lambda i: A[29 - i], name="B")
    k = te.reduce_axis((0, 30), "k")
    C = te.compute((1,), lambda i: te.sum(A[k], axis=k), name="C")
    s = te.create_schedule([B.op, C.op])
    cache, threads = s.cache_read(A, "shared", [B]), te.thread_axis("threadIdx.x")
    s[B].bind(B.op.axis[0], threads)
    s[cache].compute_at(s[B], B.op.axis[0])
    s[cache].bind(cache.op.axis[0], threads)
    s[C].bind(s[C].split(k, factor=8)[1], threads)
    device = kg.device(target)
    arrays = [kg.nd.array(np.ones(size, "float32"), device) for size in (30, 30, 1)]
    kg.build(s, [A, B, C], target)(*arrays)
    device.sync()


@pytest.mark.filterwarnings("ignore::kernelgen.errors.KernelgenWarning")
@pytest.mark.parametrize("safeguard", SWITCHES)
def test_the_fuzzer_fails(monkeypatch, safeguard):
    monkeypatch.setattr(*SWITCHES[safeguard])
    with pytest.raises(AssertionError, match=r"^# wrong: ") as failure:
        fuzz("sim", is_legal=True, count=500, shrinks=False)
    monkeypatch.undo()
    exec(str(failure.value), {})  # the same script passes with the safeguard back on


@pytest.mark.parametrize(("safeguard", "report"), [("tail guards", "Out of range"), ("barriers", "race|never written")])
def test_the_simulator_fails(monkeypatch, safeguard, report):
    run_kernels("sim")
    monkeypatch.setattr(*SWITCHES[safeguard])
    with pytest.raises(kg.SimulationError, match=report):
        run_kernels("sim")


@pytest.mark.needs("oclgrind")
@pytest.mark.parametrize(("safeguard", "report"), [("tail guards", "Invalid read"), ("barriers", "data race")])
def test_oclgrind_fails(monkeypatch, take_oclgrind_reports, safeguard, report):
    run_kernels("opencl")
    assert not take_oclgrind_reports()
    monkeypatch.setattr(*SWITCHES[safeguard])
    run_kernels("opencl")
    assert report in take_oclgrind_reports()
