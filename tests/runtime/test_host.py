"""The C back end: NumPy's memory, the compiler, the processor, threads and forks."""

import ctypes
import gc
import threading
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.program import Binding, Kernel
from kernelgen._core.target import processors
from kernelgen._runtime.calls.module import Module
from kernelgen.backends.cpu import features
from kernelgen.backends.cpu.compiler import compile_for_host
from kernelgen.backends.cpu.flags import processor_flags
from kernelgen.backends.cpu.library import SharedLibrary
from kernelgen.target import Target
from tests.runtime import handmade
from tests.runtime.programs import add_and_reverse, run_python

X86, ARM = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"


def doubling(dtype="float32"):
    """B = 2 * A, and C = A."""
    A = te.placeholder((te.var("m"), te.var("n")), dtype, name="A")
    B = te.compute(A.shape, lambda i, j: A[i, j] * 2, name="B")
    C = te.compute(A.shape, lambda i, j: A[i, j], name="C")
    s = te.create_schedule([B.op, C.op])
    s[B].parallel(B.op.axis[0])
    return kg.build(s, [A, B, C], "c")


def written_in_c(body):
    """A function of two float32 arrays, `a` and `b`."""
    bindings = tuple(Binding(buffer, buffer) for buffer in (handmade.A, handmade.B))
    kernels = (Kernel("k", bindings, (), (), handmade.ORIGIN),)
    program = replace(handmade.variant("opencl").program, kernels=kernels)
    source = f"void k(volatile float *a, volatile float *b) {{ {body} }}"
    return Module([Artifact(Variant(program, source), None, None)], Target("c"))


def misaligned(values):
    result = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    result[...] = values
    return result


@pytest.mark.parametrize("share", [np.asarray, kg.nd.from_dlpack])
def test_a_kernel_gets_numpys_own_memory(share):
    a, b = np.zeros((2, 4), np.float32)
    a.flags.writeable = False
    written_in_c("((void **)b)[0] = (void *)a; ((void **)b)[1] = (void *)b;")(share(a), share(b))
    assert b.view(np.uintp).tolist() == [a.ctypes.data, b.ctypes.data]


@pytest.mark.parametrize(
    "arrange", [np.asfortranarray, misaligned, lambda x: x.astype(">f4"), lambda x: np.repeat(x, 2, 1)[:, ::2]]
)
def test_any_layout_is_read_and_written(arrange):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    a, b, c = arrange(values), arrange(values), kg.nd.empty(values.shape)
    doubling()(a, b, c)
    np.testing.assert_array_equal([a, b, c.numpy()], [values, 2 * values, values])


def test_bfloat16_arrays_need_no_wrapper():
    a, b, c = np.full((3, 1, 2), 1.5, ml_dtypes.bfloat16)
    doubling("bfloat16")(a, b, c)
    assert b.astype(float).tolist() == [[3, 3]]


def test_bad_numpy_arrays_are_refused():
    module, block = doubling(), np.ones((8, 2), np.float32)
    a, b, c = np.ones((3, 2, 2), np.float32)
    calls = {
        r"\(B\) is written, and overlaps argument 1": (block[:2], block[1:3], c),
        r"\(C\) is written, and overlaps argument 2": (a, b.T, b),
        r"\(B\) is written, but the array is read-only": (a, np.broadcast_to(np.float32(0), (2, 2)), c),
        "must have dtype float32, but has float64": (a.astype(float), b, c),
        "must have dtype float32, but has object": (a.astype(object), b, c),
        "must be an NDArray or a NumPy array, but is of type list": (a.tolist(), b, c),
    }
    for message, args in calls.items():
        with pytest.raises(kg.ArgumentError, match=message):
            module(*args)
    module(block[:2], block[2:6:2], block[3:7:2])
    assert block[:, 0].tolist() == [1, 1, 2, 1, 2, 1, 1, 1]


def test_a_python_function_reads_and_writes_numpy_arguments():
    kg.register_func("host.negate", lambda a, b: b.copyfrom(-a.numpy()), override=True)
    A = te.placeholder((2,), name="A")
    B = te.extern((2,), [A], lambda ins, outs: kg.tir.call_packed("host.negate", *ins, *outs), name="B")
    a, b = np.float32([[1, 2], [0, 0]])
    kg.build(te.create_schedule(B.op), [A, B], "c")(a, b)
    assert b.tolist() == [-1, -2]


def test_a_device_does_not_take_numpy_arrays():
    with pytest.raises(kg.ArgumentError, match="array on opencl, but is of type ndarray"):
        add_and_reverse("opencl")(*np.ones((2, 3), np.float32))


def test_a_call_on_numpy_arrays_raises_its_own_fault():
    A, where = te.placeholder((2,), name="A"), te.placeholder((1,), "int32", name="where")
    B = te.compute((1,), lambda i: A[where[i]], name="B")
    module = kg.build(te.create_schedule(B.op), [A, where, B], "c")
    with pytest.raises(kg.ArgumentError, match="out of range"):
        module(np.float32([1, 2]), np.int32([2]), np.float32([0]))
    module(np.float32([1, 2]), np.int32([1]), np.float32([0]))


def test_a_kernel_may_have_more_parameters_than_ctypes_allows():
    scalars = [te.var(f"x{number}") for number in range(1100)]
    B, result = te.compute((1,), lambda i: sum(scalars), name="B"), np.int32([0])
    kg.build(te.create_schedule(B.op), [*scalars, B], "c")(*range(1100), result)
    assert result[0] == sum(range(1100))


def test_python_runs_while_a_kernel_does():
    module = written_in_c("b[0] = 1; for (long long i = 0; i < 50000000000 && !a[0]; i++); b[0] = 2 + a[0];")
    a, b = np.zeros((2, 1), np.float32)
    thread = threading.Thread(target=module, args=(a, b))
    thread.start()
    while thread.is_alive() and not b[0]:
        thread.join(0.01)
    a[0] = 1
    thread.join()
    assert b[0] == 3


def test_a_forked_child_runs_parallel_loops_and_so_does_its_parent():
    script = """
        import os, signal, warnings
        import numpy as np
        from tests.runtime.test_host import doubling

        def count_threads():
            a, b, c = np.ones((3, 64, 2), np.float32)
            module(a, b, c)
            assert (b == 2).all()
            return len(os.listdir("/proc/self/task"))

        module = doubling()
        count_threads()
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            signal.alarm(120)
            os._exit(count_threads())
        count_threads()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(script, OMP_NUM_THREADS=3) == "3\n"


def test_a_library_is_unloaded_when_it_is_dropped():
    def mappings():
        return set(Path("/proc/self/maps").read_text().splitlines())

    contents = compile_for_host('__attribute__((visibility("default"))) void f(void) {}', Target("c"))
    library = SharedLibrary(contents)
    address = ctypes.cast(library.function("f"), ctypes.c_void_p).value
    [line] = [m for m in mappings() if int(m.split("-")[0], 16) <= address < int(m.split()[0].split("-")[1], 16)]
    del library
    gc.collect()
    assert line not in mappings()


@pytest.fixture
def compiler_log(tmp_path, monkeypatch):
    """Puts a compiler that has no OpenMP in CC, and gives the commands that built libraries."""
    script = (
        f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; *-shared*) echo "$*" >> {tmp_path}/log;; esac\nexec cc "$@"\n'
    )
    (tmp_path / "no openmp").write_text(script)
    (tmp_path / "no openmp").chmod(0o755)
    monkeypatch.setenv("CC", f"'{tmp_path}/no openmp' -w")
    return lambda: (tmp_path / "log").read_text().splitlines()


def test_a_compiler_without_openmp_will_do(compiler_log):
    a, b, c = np.ones((3, 2, 2), np.int16)
    doubling("int16")(a, b, c)
    assert (b == 2).all()
    assert {command.split()[0] for command in compiler_log()} == {"-w"}


def test_the_cache_is_for_one_processor(compiler_log, monkeypatch):
    for flags in ({"old"}, {"old"}, {"new"}):
        monkeypatch.setattr(processors, "host_features", lambda flags=flags: flags)
        compile_for_host("int x;", Target("c"))
    assert len(compiler_log()) == 2


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    assert kg.runtime.enabled("llvm")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert not kg.runtime.enabled("llvm")
    with pytest.raises(kg.CompileError, match="Install gcc or clang"):
        written_in_c("b[0] = 41;")(*np.ones((2, 1), np.float32))
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(kg.CompileError, match="'absent-cc', which CC names, was not found"):
        written_in_c("b[0] = 41;")(*np.ones((2, 1), np.float32))


@pytest.mark.parametrize("body", ["b[0] = absent();", "float absent(void); b[0] = absent();"])
def test_a_missing_function_is_named(body):
    with pytest.raises(kg.CompileError, match="absent"):
        written_in_c(body)(*np.ones((2, 1), np.float32))


def test_code_for_another_processor_is_refused_at_the_call(monkeypatch):
    arrays = np.ones((2, 3), np.float32)
    with pytest.raises(kg.DeviceError, match="needs a processor of the kind s390x"):
        add_and_reverse("llvm -mtriple=s390x-linux-gnu")(*arrays)
    monkeypatch.setattr(features, "host_features", lambda: {"fpu"})
    attribute, name = {"x86_64": ("+avx2", "avx2"), "aarch64": ("+v8.2a", "atomics")}[processors.host_machine()]
    with pytest.raises(kg.DeviceError, match=f"needs a processor with .*{name}"):
        add_and_reverse(f"llvm -mattr={attribute}")(*arrays)


def test_a_system_that_lists_no_extensions_still_gets_wide_vectors(monkeypatch):
    listed = processors.vector_bytes({}), processors.has_half_conversions({})
    monkeypatch.setattr(processors, "_listed_features", frozenset)
    monkeypatch.setattr(processors, "host_features", processors.host_features.__wrapped__)
    assert (processors.vector_bytes({}), processors.has_half_conversions({})) == listed
    assert features.Processor(processors.host_machine(), ("beyond NumPy",)).why_not_here() is None


def test_a_wide_literal_meets_a_vector():
    x = np.arange(4096)
    assert (kg.jit(lambda x: x + kg.ops.arange(4096).astype("int64") * 2**40, target="c")(x) == x + (x << 40)).all()


@pytest.mark.parametrize(
    ("target", "flags", "vector_bytes"),
    [
        (X86, "", 16),
        (f"{X86} -mcpu=core-avx2", "-march=core-avx2", 32),
        (f"{X86} -mcpu=alderlake", "-march=alderlake", 32),
        (f"{X86} -mcpu=skx", "-march=skylake-avx512", 64),
        (f"{X86} -mcpu=cascadelake -mattr=-avx512f", "-march=cascadelake -mno-avx512f", 32),
        (f"{X86} -mattr=+avx2,+fma", "-mavx2 -mfma", 32),
        (f"{ARM} -mattr=+v8.2a,+neon,+fullfp16,+bf16", "-march=armv8.2-a+simd+fp16+bf16", 16),
        (f"{ARM} -mcpu=cortex-a72 -mattr=-crc", "-mcpu=cortex-a72+nocrc", 16),
        (f"{ARM} -mcpu=cortex-a76 -mattr=+v8.1a,+v8.2a", "-march=armv8.2-a -mtune=cortex-a76", 16),
        ("llvm -mtriple=armv7l-linux-gnueabihf -mattr=+neon -mfloat-abi=hard", "-mfpu=neon -mfloat-abi=hard", 16),
    ],
)
def test_classic_spellings_of_processors(target, flags, vector_bytes):
    assert processor_flags(Target(target)) == flags.split()
    assert [Target(target).attrs[name] for name in ("vector_bytes", "max_vector_lanes")] == [
        vector_bytes,
        vector_bytes // 4,
    ]
