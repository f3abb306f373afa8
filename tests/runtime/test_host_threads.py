"""Threads and stacks on `c`: OpenMP's and our own, in this process and in exported libraries."""

import os
import subprocess

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from tests.runtime.programs import run_python

SHAPE = (8, 200_000)


def reverse_rows(target="c", is_parallel=True):
    """B = (A + 1)[:, ::-1], with a row of 800 kB in local memory."""
    A = te.placeholder(SHAPE, name="A")
    row = te.compute(SHAPE, lambda i, j: A[i, j] + 1, name="row")
    B = te.compute(SHAPE, lambda i, j: row[i, SHAPE[1] - 1 - j], name="B")
    s = te.create_schedule(B.op)
    s[row].compute_at(s[B], B.op.axis[0])
    if is_parallel:
        s[B].parallel(B.op.axis[0])
    module = kg.build(s, [A, B], target, name="f")
    assert not module._artifacts[0].default.program.workspaces
    return module


def check(function):
    a, b = np.random.default_rng(0).random((2, *SHAPE), np.float32)
    function(a, b)
    assert (b == a[:, ::-1] + 1).all()


def thread_count():
    return len(os.listdir("/proc/self/task"))


@pytest.fixture
def without_openmp(tmp_path):
    (tmp_path / "cc").write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec cc "$@"\n')
    (tmp_path / "cc").chmod(0o755)
    return tmp_path / "cc"


def test_tiles_are_larger_than_every_stack(tmp_path):
    script = """
        import functools, pathlib, sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from tests.compiler.export.c_caller import Library
        from tests.runtime.test_host_threads import *

        exported = Library(reverse_rows(), pathlib.Path(sys.argv[1]))
        functions = [reverse_rows(), reverse_rows(is_parallel=False), functools.partial(exported, "f")]
        functions.append(kg.runtime.load_module(exported.path))
        threading.stack_size(64 << 10)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, functions * 3))
    """
    run_python(script, tmp_path, OMP_STACKSIZE="64K", OMP_NUM_THREADS=3)


def test_our_own_threads_serve_several_callers_and_a_forked_child(without_openmp):
    script = """
        import signal, warnings
        from concurrent.futures import ThreadPoolExecutor
        from tests.runtime.test_host import doubling
        from tests.runtime.test_host_threads import *

        def double(count):
            for rows in range(count):
                a, b, c = np.arange(3 * rows * 50, dtype=np.float32).reshape(3, rows, 50)
                small(a, b, c)
                assert (b == 2 * a).all()

        small, large, before = doubling(), reverse_rows(), thread_count()
        double(9), check(large)
        print(thread_count() - before)
        warnings.simplefilter("ignore", DeprecationWarning)
        with ThreadPoolExecutor(4) as pool:
            callers = pool.map(double, [300] * 4)
            if not (child := os.fork()):
                signal.alarm(120)
                double(9), check(large)
                os._exit(thread_count())
            list(callers)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(script, CC=without_openmp, OMP_NUM_THREADS=4) == "3\n4\n"


def test_an_exported_library_starts_threads_and_ends_them_when_it_is_unloaded(without_openmp, tmp_path):
    reverse_rows().export_library(tmp_path / "f.so", cc=without_openmp)
    script = """
        import gc, sys, time
        from tests.runtime.test_host_threads import *

        before = thread_count()
        for _ in range(2):
            check(module := kg.runtime.load_module(sys.argv[1]))
            print(thread_count() - before + 1)
            del module
            gc.collect()
            # A thread is listed for a moment after it has been joined.
            assert any(thread_count() == before or time.sleep(0.01) for _ in range(6000))
    """
    cores = len(os.sched_getaffinity(0))
    assert run_python(script, tmp_path / "f.so", OMP_NUM_THREADS="", OMP_WAIT_POLICY="") == f"{cores}\n" * 2


def test_a_parallel_loop_reads_and_writes_the_variables_around_it():
    A = te.placeholder((100,), "int32", name="A")

    def find(ins, outs):
        ib = kg.tir.ir_builder.create()
        a, out = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
        wanted, place = (ib.allocate("int32", 1, name, "local") for name in ("first", "last"))
        wanted[0], place[0] = a[0] + 70, -1
        with ib.for_range(3, a[99], kind="parallel") as i, ib.if_scope(a[i] == wanted[0]):
            place[0] = i
        out[0] = place[0]
        return ib.get()

    B, result = te.extern((1,), [A], find, dtype="int32", name="B"), np.int32([0])
    kg.build(te.create_schedule(B.op), [A, B], "c")(np.arange(100, dtype="int32"), result)
    assert result[0] == 70


def test_the_source_compiles_by_itself(tmp_path):
    (tmp_path / "f.c").write_text(reverse_rows().get_source())
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,--no-undefined", "f.c"], cwd=tmp_path, check=True)
