"""Threads, processes, interrupts and long runs. Each works or gives a clear error."""

import gc
import inspect
import signal
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelgen as kg
from tests.runtime.programs import add_and_reverse, check_add_and_reverse, output_of, run_python, start_python

pytestmark = pytest.mark.slow

PRELUDE = """
        import os, sys
        import kernelgen as kg
        from tests.runtime.programs import add_and_reverse, check_add_and_reverse
        target = sys.argv[1]
        device = kg.device(target)
"""
BUILD_AND_CHECK = f"""{PRELUDE}
        for constant in (11, 12):
            check_add_and_reverse(add_and_reverse(target, constant), device, constant)
"""
# A simulated device has no driver and no compiler.
with_a_driver = pytest.mark.parametrize("kind", ["opencl", pytest.param("cuda", marks=pytest.mark.needs("cuda"))])


def on_threads(work, count=4):
    start, interval = threading.Barrier(count), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda _: work(start.wait()), range(count)))
    finally:
        sys.setswitchinterval(interval)


def test_threads_build_and_call_at_once(target, device):
    on_threads(lambda number: check_add_and_reverse(add_and_reverse(target, number), device, number))


def test_threads_share_one_module_and_never_its_workspace(target, device):
    module = add_and_reverse(target)

    def work(number):
        inputs = [np.arange(5 + call % 3, dtype="float32") + 1000 * number + call for call in range(300)]
        pairs = [(kg.nd.array(values, device), kg.nd.empty(values.shape, device=device)) for values in inputs]
        for pair in pairs:
            module(*pair)
        for values, (_, result) in zip(inputs, pairs, strict=True):
            assert result.numpy().tolist() == (values[::-1] + 1).tolist()

    on_threads(work)


def test_threads_may_be_the_first_to_use_a_device(target):
    script = f"""{PRELUDE}
        from tests.runtime.test_strain import on_threads
        arrays = []
        on_threads(lambda number: arrays.append(kg.nd.array([1.0] * 4, device).numpy().sum()))
        on_threads(lambda number: arrays.append(kg.nd.array([1.0] * 4, device)))
        print(sum(arrays[:4]), sum(array.numpy().sum() for array in arrays[4:]))
    """
    assert run_python(script, target) == "16.0 16.0\n"


@with_a_driver
def test_a_forked_child_is_told_to_use_spawn_and_its_parent_goes_on(kind):
    script = f"""{PRELUDE}
        import signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        module = add_and_reverse(target)
        a, b = kg.nd.empty((4,), device=device), kg.nd.empty((4,), device=device)
        module(a, b)
        if os.fork() == 0:
            signal.alarm(60)
            assert not device.exist
            assert kg.nd.array([1]).numpy() == [1]
            for attempt in (lambda: module(a, b), b.numpy, device.sync, lambda: kg.nd.empty((1,), device=device)):
                try:
                    attempt()
                except kg.DeviceError as error:
                    print("spawn" in str(error))
            sys.exit()
        assert os.wait()[1] == 0
        check_add_and_reverse(module, device)
    """
    assert run_python(script, kind).split() == ["True"] * 4


def test_a_child_forked_before_first_use_has_the_device(target):
    script = f"""{PRELUDE}
        if os.fork() == 0:
            print(kg.nd.array([7], device).numpy())
            sys.exit()
        assert os.wait()[1] == 0
    """
    assert run_python(script, target) == "[7]\n"


@with_a_driver
def test_processes_share_a_cache_and_recover_from_its_corruption(kind, tmp_path):
    # PoCL would use only its own cache.
    disguise = "import kernelgen.backends.opencl.device as driver; driver.pocl_version = lambda handle: None\n"
    script = disguise * (kind == "opencl") + textwrap.dedent(BUILD_AND_CHECK)
    for process in [start_python(script, kind, KERNELGEN_CACHE_DIR=tmp_path) for _ in range(8)]:
        output_of(process)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 2
    damaged = {path: path.read_bytes()[:-9] + bytes(9) * 2 for path in files}
    for path, contents in damaged.items():
        path.write_bytes(contents)
    run_python(script, kind, KERNELGEN_CACHE_DIR=tmp_path)
    assert all(path.read_bytes() != contents for path, contents in damaged.items())


def test_a_cache_that_cannot_be_written_is_done_without(target, device, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    check_add_and_reverse(add_and_reverse(target, 13), device, 13)


def interrupted(at_call, work, *args):
    """Sends Ctrl-C at kernelgen's `at_call`-th function call. False if `work` ends before that."""
    calls = 0

    def count(frame, event, arg):
        nonlocal calls
        # Python drops an exception from a generator that is being closed.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if frame.f_globals.get("__name__", "").startswith("kernelgen") and not is_generator:
            calls += 1
            if calls == at_call:
                signal.raise_signal(signal.SIGINT)

    gc.collect()  # an exception from a finaliser is dropped too
    tracer = sys.gettrace()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    sys.settrace(count)
    try:
        work(*args)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, handler)
    return False


def test_ctrl_c_anywhere_in_a_build_leaves_the_process_usable(target, device):
    add_and_reverse(target)
    at_call = 1
    while interrupted(at_call, add_and_reverse, target, 14):
        assert kg.target.Target.current() is None
        at_call += 1 + at_call // 3
    assert at_call > 100
    check_add_and_reverse(add_and_reverse(target, 14), device, 14)


def test_ctrl_c_anywhere_in_a_first_call_leaves_the_module_usable(target, device):
    a, b = kg.nd.empty((10,), device=device).copyfrom(range(10)), kg.nd.empty((10,), device=device)
    at_call = 1
    while interrupted(at_call, module := add_and_reverse(target, 15), a, b):
        check_add_and_reverse(module, device, 15)
        at_call += 1 + at_call // 3
    assert at_call > 20


RESIDENT_MEGABYTES = """
        import gc
        def megabytes():
            gc.collect()
            with open("/proc/self/statm") as statm:
                return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
"""


@pytest.mark.large
def test_memory_is_flat_over_100_000_calls(target):
    script = f"""{PRELUDE}{RESIDENT_MEGABYTES}
        module = add_and_reverse(target)
        # Long enough that a device on the processor falls behind the calls.
        pairs = [(kg.nd.empty((n,), device=device), kg.nd.empty((n,), device=device)) for n in range(8000, 8004)]
        def after(calls):
            for call in range(calls):
                module(*pairs[call % 4])
            return megabytes()
        before = after(5000)
        print(after(100_000) - before)
    """
    assert float(run_python(script, target)) < 8


@pytest.mark.large
def test_memory_is_flat_over_500_builds(target):
    script = f"""{PRELUDE}{RESIDENT_MEGABYTES}
        def after(builds):
            for number in builds:
                add_and_reverse(target, number)
                check_add_and_reverse(add_and_reverse(target, number % 2), device, number % 2, count=number)
            return megabytes()
        before = after(range(50))
        print(after(range(50, 300)) - before)
    """
    assert float(run_python(script, target)) < 4
