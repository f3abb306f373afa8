"""Libraries for aarch64, run under qemu-user."""

import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from tests.compiler.export.c_caller import describe

pytestmark = pytest.mark.needs("aarch64")

CC = "aarch64-linux-gnu-gcc"
TARGET = "llvm -mtriple=aarch64-linux-gnu -mattr=+v8.2a,+neon"


def export(target, dtype, folder, **options):
    """C = max(A @ B, 0) * A, in parallel and in vectors, and a program that calls it."""
    n = te.var("n")
    A, B = (te.placeholder((n, n), dtype, name=name) for name in "AB")
    k = te.reduce_axis((0, n), "k")
    P = te.compute((n, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="P")
    C = te.compute((n, n), lambda i, j: te.max(P[i, j], 0) * A[i, j], name="C")
    s = te.create_schedule(C.op)
    for tensor in (P, C):
        s[tensor].parallel(tensor.op.axis[0])
        s[tensor].vectorize(s[tensor].split(tensor.op.axis[1], factor=4)[1])
    link(kg.build(s, [A, B, C], target, name="f"), folder, **options)


def link(module, folder, **options):
    module.export_library(folder / "libt.so", **options)
    program = Path(__file__).with_name("run_on_files.c")
    subprocess.run([CC, program, "-I.", "-L.", "-lt", "-Wl,-rpath,$ORIGIN", "-o", "run"], cwd=folder, check=True)


def run(folder, a, b, processor="max"):
    emulator = ["qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu"]
    words = map(str, (describe(a).dtype, a.itemsize, len(a)))
    return subprocess.run([*emulator, folder / "run", *words], input=a.tobytes() + b.tobytes(), capture_output=True)


@pytest.mark.parametrize(
    ("attributes", "dtype"),
    [("", np.float32), ("", np.int8), (",+fullfp16", np.float16), (",+bf16", ml_dtypes.bfloat16), ("", np.float16)],
)
def test_the_numbers_are_numpys(attributes, dtype, tmp_path):
    export(TARGET + attributes, np.dtype(dtype).name, tmp_path, cc=CC)
    # Sums of these are exact in float32, so every bit of the result is known.
    a, b = np.random.default_rng(0).integers(-100, 100, (2, 19, 19)) / (1 if dtype is np.int8 else 16)
    a, b = a.astype(dtype), b.astype(dtype)
    product = a @ b if dtype is np.int8 else (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype)
    done = run(tmp_path, a, b)
    assert (done.returncode, done.stderr) == (0, b"")
    result, expected = np.frombuffer(done.stdout, dtype).reshape(a.shape), np.maximum(product, dtype(0)) * a
    np.testing.assert_array_equal(result.astype(np.float64), expected.astype(np.float64))


def test_other_processors_refuse_it(tmp_path):
    export(TARGET, "float32", tmp_path)
    done = run(tmp_path, *np.ones((2, 3, 3), np.float32), processor="cortex-a53")
    assert (done.returncode, done.stderr) == (2, b"This library needs a processor with atomics, which this one lacks.")
    with pytest.raises(kg.FormatError, match="needs a processor of the kind aarch64"):
        kg.runtime.load_module(tmp_path / "libt.so")


@pytest.mark.parametrize(
    ("attribute", "dtype", "instruction", "feature"),
    [
        ("dotprod", np.int8, "sdot", "asimddp"),
        ("dotprod", np.uint8, "udot", "asimddp"),
        ("bf16", ml_dtypes.bfloat16, "bfdot", "bf16"),
    ],
)
def test_dot_instructions(attribute, dtype, instruction, feature, tmp_path):
    target = f"llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a55 -mattr=+{attribute}"
    A, B = (te.placeholder((19, 19), np.dtype(dtype).name, name=name) for name in "AB")
    C = A @ B
    module = kg.build(kg.auto_schedule(C, target), [A, B, C], target, name="f")
    link(module, tmp_path, cc=CC)
    listing = subprocess.run(["aarch64-linux-gnu-objdump", "-d", tmp_path / "libt.so"], capture_output=True, text=True)
    assert f"\t{instruction}\t" in listing.stdout
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 19, 19)).astype(dtype)
    done = run(tmp_path, a, b)
    assert (done.returncode, done.stderr) == (0, b"")
    expected = a @ b if feature == "asimddp" else (a.astype(np.float32) @ b.astype(np.float32)).astype(dtype)
    np.testing.assert_array_equal(np.frombuffer(done.stdout, dtype).reshape(a.shape), expected)
    if feature == "bf16":
        assert b"needs a processor with bf16" in run(tmp_path, a, b, processor="neoverse-n1").stderr
