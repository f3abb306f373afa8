"""A function that is called often launches its kernels from C, with the results that Python's launches give."""

import pkgutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import graph, te
from kernelgen._core.dtype import FLOAT16, FLOAT32, INDEX, INT32, INT64
from kernelgen._core.ir.expr import Var
from kernelgen._core.ir.make import ONE, ZERO, cast, index, op
from kernelgen._core.ir.program import Launch, Repeat
from kernelgen._runtime.calls import in_c
from kernelgen.backends.cpu.device import HostKernel
from tests.graph.networks import assert_close, built, embedder
from tests.runtime.handmade import B, kernel, module, size
from tests.runtime.programs import add_and_reverse
from tests.runtime.test_launch_contract import run, spy

DEVICES = ["opencl", pytest.param("cuda", marks=pytest.mark.needs("cuda"))]
on_devices, everywhere = (pytest.mark.parametrize("kind", kinds) for kinds in (DEVICES, ["c", *DEVICES]))
t, u, k = Var("t", INDEX), Var("u", INDEX), Var("k", INT32)


@pytest.fixture
def from_python(kind, monkeypatch):
    """The launches that Python makes, of which a function is allowed four."""
    monkeypatch.setattr(in_c, "LAUNCHES_BEFORE_COMPILING", 4)
    if kind != "c":
        name = {"opencl": "opencl.device.OpenCLKernel", "cuda": "cuda.device.CudaKernel"}[kind]
        return spy(monkeypatch, pkgutil.resolve_name(f"kernelgen.backends.{name}"), "launch")
    launches, load = [], HostKernel.__init__

    def load_counting(loaded, *args):
        load(loaded, *args)
        loaded.pack = lambda *values, pack=loaded.pack: launches.append(values) or pack(*values)

    monkeypatch.setattr(HostKernel, "__init__", load_counting)
    return launches


def check_reversal(function, kind, count):
    values = np.arange(count, dtype="float32")
    result = kg.nd.empty((count,), device=kg.device(kind))
    function(kg.nd.array(values, result.device), result)
    np.testing.assert_array_equal(result.numpy(), values[::-1] + 1)


@everywhere
def test_any_size_and_any_thread_once_a_function_is_hot(kind, from_python):
    function = add_and_reverse(kind)
    for count in (5, 9, 5):
        check_reversal(function, kind, count)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda count: check_reversal(function, kind, count), [0, 1, 7, 130] * 10))
    assert len(from_python) == 4


@on_devices
def test_devices_need_no_compiler(kind, from_python, monkeypatch, tmp_path):
    function = add_and_reverse(kind)
    check_reversal(function, kind, 5)
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    for _ in range(4):
        check_reversal(function, kind, 5)
    assert len(from_python) == 10


@pytest.mark.parametrize("kind", ["c"])
def test_a_library_brings_its_launches(kind, from_python, monkeypatch, tmp_path):
    add_and_reverse(kind).export_library(tmp_path / "libf.so")
    built(embedder, kind).export_library(tmp_path / "libmodel.so")
    from_python.clear()  # the build packs weights
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    check_reversal(kg.runtime.load_module(tmp_path / "libf.so"), kind, 5)
    model = graph.GraphModule(kg.runtime.load_module(tmp_path / "libmodel.so")["default"](kg.cpu()))
    for tokens in (np.array([[1, 2, 3]]), np.array([[4], [10]])):
        model.run(tokens=tokens)
        assert_close(model.get_output(0).numpy(), embedder().reference(tokens))
    with pytest.raises(kg.ArgumentError, match=r"networks\.py"):
        model.run(tokens=[[11]]), model.get_output(0).numpy()
    assert not from_python


@on_devices
def test_counters_reach_conditions_shapes_and_scalars(kind, from_python):
    h = Var("h", FLOAT16)
    passed = {"t": (INT32, t), "p": (INT64, op("floordiv", op("mul", u, 300), 3)), "h": (FLOAT32, cast(h, FLOAT32))}
    add = kernel("add", "b[i] += t + p + h;", b=B, blocks=op("add", u, 1), condition=op("ne", t, 2), **passed)
    loops = Repeat(t, ONE, cast(k, INDEX), (Repeat(u, ZERO, size, (Launch(0),)),))
    function = module(kind, add, scalars=(k, h), control=(loops,))
    for stop, half in ((4, 0.5), (0, 1), (400, -2), (4, 0.25)):
        steps = [step for step in range(1, stop) if step != 2]
        expected = [sum(step + 100 * last + half for step in steps for last in range(i, 3)) - 1 for i in range(3)]
        assert run(function, kind, 3, stop, half) == expected
    assert not from_python


@on_devices
def test_each_size_has_its_shared_memory_and_is_held_to_the_limit(kind, from_python):
    described, text = kernel("touch", "SHARED s[k - 1] = 7; b[i] += s[k - 1];", b=B, k=(INT32, k))
    if kind == "opencl":
        text = text.replace(") {", ", __local char* s) {").replace("SHARED", "")
    else:
        text = text.replace("SHARED", "extern __shared__ char s[];")
    sized = replace(described, dynamic_shared_bytes=cast(k, INDEX))
    function = module(kind, (sized, text), scalars=(k,), control=(Repeat(t, ZERO, index(5), (Launch(0),)),))
    assert run(function, kind, 1, 1) == run(function, kind, 1, 16384) == [34]
    with pytest.raises(kg.DeviceError, match="needs 1,073,741,824 bytes of shared memory"):
        run(function, kind, 1, 2**30)
    assert not from_python


@pytest.mark.parametrize("kind", ["opencl"])
def test_a_launch_that_the_driver_refuses_is_named(kind, from_python):
    described, text = kernel("fill", "b[i] = 1;", b=B, threads=cast(k, INDEX))
    fixed = described, text.replace("fill(", "__attribute__((reqd_work_group_size(2, 1, 1))) fill(")
    function = module(kind, fixed, scalars=(k,), control=(Repeat(t, ZERO, index(5), (Launch(0),)),))
    with pytest.raises(kg.DeviceError, match=r"launch fill as \(3, 1, 1\) blocks of \(1, 1, 1\) threads: INVALID_WORK"):
        run(function, kind, 3, 1)
    assert (run(function, kind, 3, 2), from_python) == ([1, 1, 1], [])


@pytest.mark.parametrize("kind", ["opencl"])
def test_what_c_might_round_otherwise_stays_in_python(kind, from_python):
    add = kernel("add", "b[i] += x;", b=B, x=(FLOAT32, op("exp2", cast(t, FLOAT32))))
    assert run(module(kind, add, control=(Repeat(t, ZERO, index(5), (Launch(0),)),)), kind, 1) == [30]
    assert len(from_python) == 5


@pytest.mark.parametrize("kind", ["c"])
def test_timing_compiles_before_it_measures(kind, from_python):
    arrays = np.ones((2, 3), "float32")
    add_and_reverse(kind).time_evaluator("f", kg.cpu(), number=1)(*arrays)
    assert (arrays[1].tolist(), from_python) == ([2, 2, 2], [])


def test_a_function_of_a_model_may_be_called_with_other_sizes():
    def total(x):
        r = te.reduce_axis((0, x.shape[0]))
        return te.compute((1,), lambda _: te.sum(x[r], axis=r))

    x, y = graph.var("x", shape=("n",)), graph.var("y", shape=("m",))
    library = graph.build(graph.Tuple([graph.call(total, x), graph.call(total, y)]), "sim")
    model = graph.GraphModule(library["default"](kg.device("sim")))
    model.run(x=[1, 2], y=[1, 2, 3])
    assert (len(library._artifacts), model.get_output(0).numpy(), model.get_output(1).numpy()) == (1, 3, 6)
