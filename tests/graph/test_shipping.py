"""Exported models and saved parameters."""

import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kernelgen as kg
from kernelgen import graph
from kernelgen._runtime.calls import host_program
from tests.compiler.export.c_caller import Library, Refused, describe
from tests.compiler.export.conftest import opencl_loader  # noqa: F401
from tests.graph.networks import assert_close, built, conv, longer, normal, residual, run
from tests.runtime.programs import run_python

HERE = Path(__file__).parent
ARM = "llvm -mtriple=aarch64-linux-gnu -mattr=+v8.2a,+neon"

IN_NEW_PROCESS = """
    import sys, numpy as np, kernelgen as kg
    module = kg.graph.GraphModule(kg.runtime.load_module(sys.argv[1])["default"](kg.cpu()))
    module.run(x=np.ones((1, 3, 6, 6)))
    print(*module.get_output(0).numpy().ravel())
"""


def test_a_new_process_needs_only_the_library(tmp_path):
    built(residual, "c").export_library(tmp_path / "model.so")
    printed = run_python(IN_NEW_PROCESS, tmp_path / "model.so", CC=tmp_path / "cc", KERNELGEN_CACHE_DIR=tmp_path)
    assert_close(np.array([printed.split()], float), residual().reference(np.ones((1, 3, 6, 6), np.float32)))


def test_a_model_for_a_target_with_no_launcher_is_stored_too(tmp_path):
    built(residual, "sim").export_library(tmp_path / "model.so")
    x = normal(1, 3, 6, 6)
    assert_close(run(kg.runtime.load_module(tmp_path / "model.so"), "sim", x=x), residual().reference(x))


@pytest.mark.usefixtures("opencl_loader")
@pytest.mark.parametrize(("target", "narrow_limit"), [("c", 2**31 - 1), ("c", 10), longer("opencl", 2**31 - 1)])
def test_c_runs_any_size_and_reports_errors(target, narrow_limit, tmp_path, monkeypatch):
    monkeypatch.setattr(host_program, "MAX_NARROW_INDEX", narrow_limit)
    tokens, table = graph.var("tokens", shape=("n",), dtype="int32"), normal(5, 4)
    rows = graph.nn.embedding(tokens, graph.const(table))
    library = Library(graph.build(rows - graph.max(rows, 0), target), tmp_path)
    for chosen in (np.int32([4, 0, 2]), np.int32([1, 3] * 20)):
        library("run", chosen, result := np.empty((len(chosen), 4), np.float32))
        np.testing.assert_array_equal(result, table[chosen] - table[chosen].max(0))
    with pytest.raises(Refused, match=r"must have shape \(2, 4\)"):
        library("run", np.int32([0, 1]), result)
    with pytest.raises(Refused, match=r"test_shipping\.py"):
        library("run", np.int32([5] * 40), result)
    assert run(kg.runtime.load_module(library.path), target, tokens=[3]).tolist() == [[0] * 4]


def convolve_in_a_c_program(target, dtype, folder, cc, emulator=()):
    x, w = normal(1, 28, 28, 3).astype(dtype), normal(3, 3, 3, 16, seed=1).astype(dtype)
    data = graph.var("data", shape=x.shape, dtype=x.dtype)
    options = {"channels": 16, "kernel_size": (3, 3), "data_layout": "NHWC", "kernel_layout": "HWIO"}
    y = graph.nn.conv2d(data, graph.var("weight"), padding=1, **options)
    graph.build(y, target, params={"weight": w}).export_library(folder / "libmodel.so", cc=cc)
    link = [cc, HERE / "run_model.c", "-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN", "-o", "run"]
    subprocess.run(link, cwd=folder, check=True)
    words = map(str, (describe(x).dtype, x.itemsize, *x.shape, *y.shape))
    done = subprocess.run([*emulator, folder / "run", *words], input=x.tobytes(), capture_output=True, check=True)
    expected = conv(x.astype(float).transpose(0, 3, 1, 2), w.astype(float).transpose(3, 2, 0, 1), padding=1)
    result = np.frombuffer(done.stdout, dtype).reshape(y.shape)
    assert_close(
        result, expected.transpose(0, 2, 3, 1), float(ml_dtypes.finfo(dtype).eps) * (2 if x.itemsize > 2 else 0.5)
    )


@pytest.mark.needs("long-models")
def test_a_plain_c_program(tmp_path):
    convolve_in_a_c_program("c", np.float32, tmp_path, "cc")


@pytest.mark.needs("aarch64")
@pytest.mark.parametrize(
    ("more", "dtype"), [("", np.float32), (",+fullfp16", np.float16), (",+bf16", ml_dtypes.bfloat16)]
)
def test_aarch64_under_qemu(more, dtype, tmp_path):
    emulator = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]
    convolve_in_a_c_program(ARM + more, dtype, tmp_path, "aarch64-linux-gnu-gcc", emulator)


def test_a_model_of_format_1_still_opens():
    """It computes `relu(dense(x, w) + b)` for any batch."""
    w, b, x = np.arange(6.0).reshape(2, 3) - 2, np.array([1.0, -1.0]), normal(5, 3)
    lib = kg.runtime.load_module(HERE / "samples" / "model_1.bin")
    assert_close(run(lib, "c", x=x), np.maximum(x @ w.T + b, 0))


PARAMETERS = {
    "dense/weight": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "große": np.array([1.5, -2], ml_dtypes.bfloat16),
    "swapped": np.array(7, ">i8"),
    "empty": np.zeros((0, 2), bool),
}


@pytest.mark.parametrize(
    "stored", [graph.save_param_dict(PARAMETERS), HERE / "samples" / "parameters_1.bin"], ids=["new", "1"]
)
def test_parameters_come_back(stored):
    loaded = graph.load_param_dict(stored)
    assert list(loaded) == list(PARAMETERS)
    for name, values in PARAMETERS.items():
        assert (loaded[name].dtype, loaded[name].shape) == (values.dtype.name, values.shape)
        assert loaded[name].numpy().tolist() == values.tolist()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "truncated"),
        (lambda data: b"\1" + data[1:], "checksum"),
        (lambda data: data[:-2] + b"2\n", "version 2"),
        (lambda data: b"PK", "not from save_param_dict"),
        (lambda data: (HERE / "samples" / "model_1.bin").read_bytes(), "not from save_param_dict"),
    ],
)
def test_damaged_parameters_are_refused(damage, message):
    with pytest.raises(kg.FormatError, match=message):
        graph.load_param_dict(damage(graph.save_param_dict(PARAMETERS)))
