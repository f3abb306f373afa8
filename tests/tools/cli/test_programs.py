"""`compile`, `run` and `tune`."""

import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from kernelgen._tools.cli.values import Shape, parse_values

KERNELS = """\
import kernelgen as kg
from kernelgen import te

print("chatter")

@kg.jit
def axpy(x, y, alpha=2.0):
    return x * alpha + y

def both(x):
    return {"file": x + 1, "less": x - 1}

def by_hand(n, target):
    A = te.placeholder((n,), name="A")
    B = te.compute((n,), lambda i: A[i] + 1, name="B")
    s = te.create_schedule(B.op)
    if "gpu" in target.keys:
        s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    return s, [A, B]

def typo(x):
    return x.shape.rank

def mismatch(x):
    return x @ x

def tensors():
    return te.placeholder((4,), name="A") + 1

s, (A, B) = by_hand(4, kg.target.Target("cuda"))

if __name__ == "__main__":
    raise SystemExit("the main program ran")
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def files(cli):
    Path("k.py").write_text(KERNELS)
    text = """<ir_version: 8, opset_import: ["": 17]>
        net (float[batch, 3] x, int64[batch, 3] n) => (float[batch, 3] sum, int64[batch, 3] twice) {
            m = Cast<to=1>(n)
            sum = Add(x, m)
            twice = Add(n, n)
        }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    np.save("x.npy", X)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1x3X4\xd75", Shape((1, 3, 4, 5), None)),
        (" 64 x 64 : FP16 ", Shape((64, 64), "float16")),
        ("1024:i8", Shape((1024,), "int8")),
        ("float64[n, 8]", Shape(("n", 8), "float64")),
        ("[max_length]", Shape(("max_length",), None)),
        ("(5,)", Shape((5,), None)),
        ("1,-1", Shape((1, ""), None)),
        ("-1x3", Shape(("", 3), None)),
        ("batchx3", Shape(("batch", 3), None)),
        ("bool[]", Shape((), "bool")),
        *[("1024", 1024), ("-1e-3", -0.001), ("TRUE", True), ("max", "max"), ("relu6", "relu6")],
    ],
)
def test_values_as_typed(typed, meant):
    [given] = parse_values([f"v={typed}"])
    assert (given.name, given.value, type(given.value)) == ("v", meant, type(meant))


def test_compile_prints_only_source(cli):
    done = cli("compile k.py 2x3 --target CUDA -arch=sm_90 y=x.npy alpha=-1e-3")
    assert "__global__" in done.out and "chatter" not in done.out and "chatter" in done.err
    report = cli("compile k.py:axpy 2x3 2x3 -1e-3 --json -t cuda -arch=sm_90").data
    assert report["source"] == done.out and "sm_90" in report["target"]


def test_compile_a_library_with_a_symbolic_size(cli):
    text = cli("compile k.py float32[n,3] nx3 -o libaxpy.so").out
    assert "axpy(x: float32[n, 3], y: float32[n, 3], alpha: float" in text and Path("libaxpy.h").exists()
    out = np.empty_like(X)
    kg.runtime.load_module("libaxpy.so")(X, X, 3.0, out)
    assert_array_equal(out, 4 * X)


@pytest.mark.parametrize("what", ["by_hand 4", "by_hand n=4", "s", "s A B", "tensors", "both 4:f32"])
def test_compile_each_form_of_kernel(cli, what):
    cli(f"compile k.py:{what} -o out.CU")
    assert "__global__" in Path("out.CU").read_text() and "threadIdx.x" in Path("out.CU").read_text()


def test_compile_a_built_module_for_another_target_and_explain_it(cli):
    Path("built.py").write_text("from k import *\ndel axpy\nf = kg.build(s, [A, B], 'cuda')")
    assert "__global__" in cli("compile built.py").out
    assert "__kernel" in cli("compile built.py -t opencl -device=mali").out
    cli("compile built.py -o page.html")
    assert "Simulator" in Path("page.html").read_text()


def test_a_template_and_a_graph_in_a_file(cli):
    Path("more.py").write_text(
        "from k import by_hand, kg\n"
        "knobs = kg.tune.template(lambda config, n: by_hand(n, kg.target.Target.current()))\n"
        "net = kg.graph.IRModule.from_expr(kg.graph.var('x', ('n', 3)) * kg.graph.var('w', (3,))), {'w': [1, 2, 3]}\n"
    )
    assert "A: float32[8]" in cli("compile more.py:knobs 8 -o out.cu").out
    cli("run more.py:net x.npy -t sim --typical n=2 -o out.npy")
    assert_array_equal(np.load("out.npy"), X * [1, 2, 3])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(cli, encoding):
    Path("my kernels.PY").write_bytes(KERNELS.replace("\n", "\r\n").encode(encoding))
    assert "__global__" in cli("compile -t cuda", "my kernels.PY:by_hand", "4").out


def test_mistakes_in_a_file_or_a_command(refused):
    refused("compile k.py:axpi", "It has axpy, both")
    refused("compile k.py", "Give values after the file")
    refused("compile k.py:by_hand", "missing a required argument: 'n'")
    refused("compile k.py:typo 2x3", "k.py:22: AttributeError", 1)
    refused("compile k.py:mismatch 2x3", "k.py:25: ", 1)
    refused("compile k.py 2x3:float33 2x3", "not a dtype")
    refused("compile k.py 2x3.5x1 2x3", "not a shape")
    refused("compile k.py 2x3 2x3 --log absent.jsonl", "no file absent.jsonl")
    refused("compile k.py 2x3 2x3 -o lib.so --cc absent-cc", "absent-cc", 3)
    refused("compile x.npy", "not a Python file, an ONNX model or a library")
    refused("run k.py:by_hand 4", "not a model or a jitted function")
    refused("tune k.py:by_hand 4", "has its schedule already")
    for text, words, code in [
        ("def f(:", "bad.py:1: SyntaxError", 2),
        ("import absent", "bad.py:1: ModuleNotFoundError", 3),
        ("raise SystemExit(0)", "exits as it is imported", 2),
        ("f = g = lambda x: x", "has f, g. Name one", 2),
        ("", "defines no", 2),
    ]:
        Path("bad.py").write_text(text)
        refused("compile bad.py", words, code)


def test_no_file_is_lost(cli, refused, monkeypatch):
    os.mkfifo("pipe.c")
    os.symlink("kept.c", "link.c")
    Path("kept.c").write_text("old")
    before = sorted(os.listdir())
    for output, words in [("k.py", "would be lost"), ("pipe.c", "not a plain file"), ("a/b.c", "no folder a")]:
        refused(f"compile k.py:tensors -o {output}", words)
    refused("compile k.py:tensors -o kernel.exe", "must be one of")
    refused("run k.py x.npy x.npy -o x.npy", "would be lost")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", os.listdir)  # fails, once the data has been written
        refused("compile k.py:tensors -o kept.c", "cannot be written")
    assert Path("kept.c").read_text() == "old" and sorted(os.listdir()) == before
    cli("compile k.py:tensors -o link.c")
    assert Path("link.c").is_symlink() and "tensors_kernel" in Path("kept.c").read_text()


def test_run_a_function(cli, refused):
    assert "ms on sim" in cli("run k.py:both x.npy -t sim -o out.npz --time").out
    with np.load("out.npz") as saved:
        assert_array_equal([saved["file"], saved["less"]], [X + 1, X - 1])
    refused("run k.py:both x.npy -t sim -o out.npy", "Write a .npz")
    [output] = cli("run k.py x.npy x.npy nan -t sim --json").data["outputs"]
    assert output["max"] == "nan"


def test_run_a_model_on_arrays_however_they_were_saved(cli):
    n = np.int32([[1, 2, 3], [4, 5, 6]])
    np.savez_compressed("named.npz", n=n, x=np.asfortranarray(X, ">f8"), labels=n)
    np.savez("unnamed.npz", X, n)
    np.savez("one.npz", anything=n)
    for inputs in ("named.npz", "unnamed.npz", "n=one.npz x.npy", "x=named.npz n=named.npz"):
        done = cli(f"run net.onnx {inputs} -t sim -o out.npz --json")
        with np.load("out.npz") as saved:
            assert_array_equal([saved["sum"], saved["twice"]], [X + n, 2 * n])
        assert ("'labels' in named.npz is not an input" in done.err) == (inputs == "named.npz")
    summary = {"name": "twice", "dtype": "int64", "shape": [2, 3], "min": 2, "mean": 7, "max": 12}
    assert done.data["outputs"][1] == summary | {"first": [2, 4, 6, 8, 10]}


def test_compile_a_model_and_run_its_library(cli, refused):
    assert "x: float32[5, 3]" in cli("compile net.onnx batch=5 -o net.cu").out
    assert "x: float32[batch, 3]" in cli("compile net.onnx -o libnet.so").out
    cli("run libnet.so x.npy n=2x3 -o out.npz")
    with np.load("out.npz") as saved:
        assert_allclose(saved["output0"], X)
    refused("run libnet.so x.npy x.npy -t sim", "built already, for c")
    Path("libnet.so").write_bytes(Path("libnet.so").read_bytes()[:-50])
    refused("run libnet.so x.npy x.npy", "truncated")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_bad_inputs_are_named_and_never_unpickled(refused):
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", x=np.array([Trap()]))
    np.save("words.npy", np.array(["a"]))
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    Path("short.npz").write_bytes(Path("objects.npz").read_bytes()[:-30])
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps(Trap()))
    Path("text.csv").write_text("1,2,3")
    for inputs, words in {
        "objects.npy": "never loads one",
        "objects.npz": "never loads one",
        "pickle.npy": "never loads one",
        "x.pt": "from torch.save",
        "xx=x.npy": "Did you mean 'x'?",
        "words.npy": "has the dtype",
        "short.npy": "cut short",
        "short.npz": "cut short",
        "text.csv": "not a .npy or .npz file",
        "absent.npy": "no file absent.npy",
        "x.npy": "No value is given for 'n'",
        "y=x.npy": "The inputs are 'x', 'n'",
        "x.npy x.npy x.npy": "too many",
        "x=x.npy x=x.npy": "given twice",
    }.items():
        refused(f"run net.onnx {inputs} -t sim", words)
    refused("run x.pt x.npy", "torch.onnx.export")
    assert not Path("unpickled").exists()
    refused("run net.onnx 2x4 2x3 -t sim", "(2, 4)", 1)
    Path("net.onnx").write_bytes(Path("net.onnx").read_bytes()[:40])
    refused("run net.onnx x.npy", "damaged or cut short")


@pytest.mark.needs("long-tuning")
@pytest.mark.parametrize("subject", ["k.py 64x64 64x64", "net.onnx batch=64"])
def test_tune_writes_a_log_that_compile_uses(cli, subject):
    report = cli(f"tune {subject} --trials 2 --workers 1 --plot trials.svg --json").data
    assert report["speedup"] >= 1 and report["kernels"] and Path(report["log"]).stat().st_size
    assert "<svg" in Path("trials.svg").read_text()
    assert "warning" not in cli(f"compile {subject} --log tuning.jsonl").err
    assert "warning" in cli(f"compile {subject} --log tuning.jsonl -t cuda").err
