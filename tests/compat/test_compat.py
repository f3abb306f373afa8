"""Each test has a process of its own, because `install` changes the one that it runs in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime.programs import ROOT, run_python

CLASSIC = Path(__file__).parent / "classic"

INSTALLED = """
        import sys, numpy as np, pytest, kernelgen as kg
        kg.compat.install()
        kg.compat.install()
        import tvm
"""

CLASSIC_SCRIPT = """
import sys
import numpy as np
import tvm
import tvm.testing
from neighbour import FACTOR
from tvm import te

n = te.var("n")
A = te.placeholder((n,), name="A")
B = tvm.compute(A.shape, lambda i: tvm.select(A[i] > 0, tvm.sqrt(A[i]), 0.0), name="B")
s = te.create_schedule(B.op)
bx, tx = s[B].split(B.op.axis[0], factor=FACTOR)
s[B].bind(bx, te.thread_axis("blockIdx.x"))
s[B].bind(tx, tvm.thread_axis("threadIdx.x"))
assert "blockIdx.x" in str(tvm.lower(s, [A, B], simple_mode=True))
root = tvm.build(s, [A, B], sys.argv[2], target_host="stackvm")
ctx = tvm.context(sys.argv[2], 0)
b = tvm.nd.empty((3,), ctx=ctx)
root(tvm.nd.array(np.array([4, -1, 9], A.dtype), ctx=ctx), b)
tvm.testing.assert_allclose(b.asnumpy(), [2, 0, 3], rtol=1e-6)
print(__name__, sys.argv[1])
sys.exit(3)
"""


def run_compat(*args, **environment):
    command = [sys.executable, "-m", "kernelgen.compat", *args]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def check_suite(*command, target, selection):
    """The classic tests have none of this project's fixtures, but its settings: a warning fails them."""
    done = run_compat(*command, "--noconftest", "-pno:cacheprovider", "-k", selection, TVM_TEST_TARGETS=target)
    assert done.returncode == 0 and " passed" in done.stdout and " skipped" not in done.stdout, (
        done.stdout + done.stderr
    )


SUITES = [CLASSIC / f"{name}.py" for name in ("first_steps", "optimising", "codegen", "hybrid")]


def test_classic_tests_that_take_a_target(target):
    check_suite("-m", "pytest", *SUITES, target=target, selection=f"[{target.split()[0]}")


def test_classic_tests_that_choose_their_own_target():
    check_suite("-m", "pytest", *SUITES, target="sim", selection="not [sim")


def test_a_classic_test_file_runs_itself():
    check_suite(CLASSIC / "codegen.py", target="sim", selection="sort")


def test_the_operator_library():
    done = run_compat(CLASSIC / "operators.py", "llvm")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.needs("long-tuning")
def test_autotvm(tmp_path):
    done = run_compat(CLASSIC / "tuning.py", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_graphs():
    done = run_compat(CLASSIC / "models.py", "llvm")
    assert done.returncode == 0, done.stderr


def test_the_oldest_programs_need_integer_division(target):
    done = run_compat("--integer-division", CLASSIC / "oldest.py", target)
    assert (done.stderr, done.stdout) == ("", "-1 0 0 1 2 1 3 1 3 1 3 2\n")


def test_integer_division_is_off_until_it_is_asked_for():
    run_python(f"""{INSTALLED}
        with pytest.raises(kg.DefinitionError, match="ambiguous"):
            tvm.const(-7) / 2
        kg.compat.install(integer_division=True)
        kg.compat.install()
        assert int(tvm.const(-7) / 2) == -3
    """)


def test_a_classic_script_runs_unchanged(target, tmp_path):
    (tmp_path / "classic.py").write_text(CLASSIC_SCRIPT)
    (tmp_path / "neighbour.py").write_text("FACTOR = 2")
    done = run_compat(tmp_path / "classic.py", "--help", target)
    assert (done.stderr, done.stdout, done.returncode) == ("", "__main__ --help\n", 3)


def test_a_missing_script_is_named():
    done = run_compat("nowhere.py")
    assert done.returncode == 2
    assert "there is no file nowhere.py" in done.stderr


def test_submodules_import_in_every_way():
    run_python(f"""{INSTALLED}
        import importlib.util, tvm.te.schedule, tvm.runtime.ndarray
        from tvm import nd, runtime, target, testing, tir
        from tvm._ffi.runtime_ctypes import Device
        from tvm.target import Target
        assert importlib.util.find_spec("tvm") is not None
        assert all(Device.STR2MASK[kind] == Target(kind).get_target_device_type() for kind in Target.list_kinds())
        from tvm.te import *
        assert (scan, tir.Select, nd.NDArray) == (kg.te.scan, kg.tir.Select, kg.nd.NDArray)
        assert (runtime.Module, testing.requires_gpu) == (kg.runtime.Module, kg.testing.requires_gpu)
    """)


def test_what_is_left_out_is_named_with_an_alternative():
    run_python(f"""{INSTALLED}
        import inspect, pydoc
        for name, advice in {{
            "tvm.rpc": "export_library",
            "tvm.script": "ir_builder",
            "tvm.ir_pass": "tvm.lower",
            "tvm.tir.transform": "internal passes",
            "tvm.tir.call_llvm_intrin": "call_extern",
            "tvm.tir.Schedule": "te.create_schedule",
            "tvm.contrib.cudnn": "call_packed",
            "tvm.te.placehodler": "nearest is tvm.te.placeholder",
            "tvm.runtime.build": "nearest is tvm.build",
            "tvm.topi.vision": "kernelgen.ops",
            "tvm.nothing": "from-tvm.md",
        }}.items():
            parent, _, last = name.rpartition(".")
            assert not hasattr(sys.modules[parent], last)
            for code in (name, f"import {{name}}", f"from {{parent}} import {{last}}"):
                error = AttributeError if code == name else ImportError
                with pytest.raises(error, match=f"has no {{name}}\\\\. .*{{advice}}") as raised:
                    exec(code)
                assert isinstance(raised.value, kg.KernelgenError)
        for name in [name for name in sys.modules if name.startswith("tvm")]:
            assert inspect.unwrap(sys.modules[name]) and inspect.getmembers(sys.modules[name])
        assert "placeholder" in pydoc.render_doc(tvm.te) and inspect.getmodule(sys._getframe()) is not tvm

        A = tvm.placeholder((1,))
        B = tvm.compute((1,), lambda i: A[i])
        s = tvm.create_schedule(B.op)
        for code, message in {{
            "s[B].env_threads([])": "Stage.env_threads. .*compute_at",
            "tvm.lower(s, [A, B])['main'].body": "Lowered.body. The internal passes",
            "tvm.call_intrin('int32', 'tir.call_llvm_intrin')": "LLVM IR and intrinsics",
            "tvm.transform.PassContext(config={{'tir.add_lower_pass': [(1, print)]}})": "add_lower_pass. The internal",
            "tvm.build({{'c': None, 'cuda': None}})": "one target",
            "tvm.build(s, [A, B]).export_library('unwritten.so', print)": "fcompile",
        }}.items():
            with pytest.raises(tvm.TVMError, match=message):
                exec(code)
    """)


def test_a_package_that_is_imported_out_of_habit_fails_only_when_used():
    run_python(f"""{INSTALLED}
        import tvm.auto_scheduler.measure
        from tvm.relay.testing import mlp
        for use in (lambda: tvm.auto_scheduler.measure.LocalRunner, lambda: mlp.get_workload, lambda: mlp(1)):
            with pytest.raises(tvm.TVMError, match="has no tvm.(relay|auto_scheduler)"):
                use()
    """)


def test_small_helpers():
    run_python(f"""{INSTALLED}
        import os
        from tvm.contrib import cc, dlpack, nvcc, utils
        assert [nvcc.have_fp16(version) for version in ("5.2", "5.3", "10.0")] == [False, True, True]
        assert nvcc.get_target_compute_version("cuda -arch=sm_100a") == "10.0"
        assert not nvcc.have_bf16("7.5") and not nvcc.have_tensorcore("9.0")

        A = tvm.placeholder((2,))
        B = tvm.compute((2,), lambda i: A[i] + 1)
        built, b = tvm.build(tvm.create_schedule(B.op), [A, B], "stackvm"), np.zeros(2, "float32")
        dlpack.to_pytorch_func(built)(np.ones(2, "float32"), b)
        assert b.tolist() == [2, 2]

        temp = utils.tempdir()
        built.export_library(temp / "f.so", cc.create_shared)
        with pytest.raises(tvm.TVMError, match="no-such-compiler"):
            built.export_library(temp / "g.so", cc.cross_compiler("no-such-compiler"))
        assert "f.so" in temp.listdir()
        path = temp.temp_dir
        del temp
        assert not os.path.exists(path)
    """)


def test_old_spellings():
    run_python(f"""{INSTALLED}
        assert tvm.gpu(1) == tvm.context("gpu", 1) == tvm.cuda(1) == kg.cuda(1)
        assert (tvm.cl(), tvm.device("cl"), tvm.mtl()) == (kg.opencl(), kg.opencl(), kg.metal())
        assert not (tvm.vpi(0).exist or tvm.device("vpi").exist or tvm.device(tvm.target.vta()).exist)
        assert tvm.module.enabled("cl") and tvm.runtime.enabled("stackvm") and not tvm.module.enabled("vpi")
        assert tvm.nd.array([1], tvm.cl()).ctx == kg.opencl()
        with tvm.target.create("cuda") as entered:
            assert tvm.target.current_target() is entered
        old = tvm.target.Target("llvm --system-lib -target=aarch64-linux-gnu", host="stackvm")
        assert old == kg.target.Target("llvm -mtriple=aarch64-linux-gnu", "llvm") and isinstance(old, tvm.target.Target)
        assert tvm.cpu(dev_id=0) == tvm.context("stackvm") and tvm.device("nvptx") == kg.cuda()
        a = tvm.nd.empty((2,))
        shared = tvm.nd.from_dlpack(a.to_dlpack())
        a[:] = [3, 4]
        assert shared.asnumpy().tolist() == [3, 4]
        with pytest.raises(tvm.TVMError, match="only as a whole"):
            a[1:] = [3, 4]
        with pytest.raises(tvm.TVMError):
            tvm.nd.empty((-1,))
    """)


def test_build_with_no_target_means_llvm():
    run_python(f"""{INSTALLED}
        kg.build = lambda schedule, args, target, host, name, binds: target
        assert tvm.build(None) == "llvm"
        with tvm.target.cuda() as entered:
            assert tvm.build(None) is entered
    """)


def test_nothing_changes_before_install_and_another_tvm_is_not_replaced():
    run_python("""
        import sys, types, pytest, kernelgen as kg, kernelgen.compat
        assert "tvm" not in sys.modules and not hasattr(kg.nd.NDArray, "asnumpy")
        sys.modules["tvm"] = types.ModuleType("tvm")
        with pytest.raises(kg.KernelgenError, match="Another tvm"):
            kg.compat.install()
    """)
