"""Host loops, Python functions and dynamic shared memory."""

import tracemalloc
from dataclasses import replace

import pytest

import kernelgen as kg
from kernelgen._core.dtype import FLOAT32, INDEX, INT32
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.make import ONE, ZERO, cast, op
from kernelgen._core.ir.program import HostCall, Launch, Repeat, ScalarPack
from kernelgen._core.target.target import capabilities_of
from kernelgen._runtime.calls import registry
from tests.runtime.handmade import ORIGIN, A, B, kernel, module, size
from tests.runtime.test_launch_contract import run

on_each_kind = pytest.mark.parametrize("kind", ["opencl", pytest.param("cuda", marks=pytest.mark.needs("cuda"))])
t, u, k = Var("t", INDEX), Var("u", INDEX), Var("k", INT32)


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_functions", {})


@on_each_kind
def test_counters_reach_conditions_shapes_scalars_and_packs(kind):
    passed = {"t": (INT32, t), "p": (INT32, ScalarPack((op("mul", u, 100),)))}
    add = kernel("add", "b[i] += t + p[0];", b=B, blocks=op("add", u, 1), condition=op("ne", t, 2), **passed)
    loops = Repeat(t, ONE, cast(k, INDEX), (Repeat(u, ZERO, size, (Launch(0),)),))
    built = module(kind, add, scalars=(k,), control=(loops,))
    for stop in (4, 0, 5, 4):
        steps = [step for step in range(1, stop) if step != 2]
        expected = [sum(step + 100 * last for step in steps for last in range(i, 3)) - 1 for i in range(3)]
        assert run(built, kind, 3, stop) == expected


def test_a_long_loop_takes_no_memory_in_proportion():
    kg.register_func("nothing", lambda step: None)
    built = module(
        "opencl", scalars=(k,), control=(Repeat(t, ZERO, cast(k, INDEX), (HostCall("nothing", (t,), ORIGIN),)),)
    )

    def peak_bytes(count):
        tracemalloc.start()
        try:
            run(built, "opencl", 1, count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(2000) * 2 > peak_bytes(20000)


@on_each_kind
def test_a_python_function_runs_in_order_with_the_launches(kind):
    seen = []

    @kg.register_func
    def scale(source, destination, factor, count, text):
        seen.append((source.shape, str(source.device), factor, count, text))
        destination.copyfrom(source.numpy() * factor)

    W = Buffer("W", FLOAT32, (size,))
    stages = kernel("first", "w[i] = a[i] + 1;", a=A, w=W), kernel("last", "b[i] += 1;", b=B)
    call = HostCall("scale", (W, B, k, size, "text"), ORIGIN, op("gt", size, 1))
    built = module(kind, *stages, scalars=(k,), workspaces=(W,), control=(Launch(0), call, Launch(1)))
    assert [run(built, kind, *args) for args in ((3, 10), (2, 5), (2, 6), (1, 5))] == [
        [11, 21, 31],
        [6, 11],
        [7, 13],
        [0],
    ]
    assert seen[-1] == ((2,), f"{kind}(0)", 6, 2, "text")


def test_a_python_function_cannot_write_an_input_and_is_looked_up_at_each_call():
    built = module("opencl", control=(HostCall("f", (A, B), ORIGIN),))
    with pytest.raises(kg.ArgumentError, match=r"handmade\.py:1.*\n.*No function is registered as 'f'"):
        run(built, "opencl", 2)
    kg.register_func("f", lambda a, b: b.copyto(a))
    with pytest.raises(kg.ArgumentError, match="read-only"):
        run(built, "opencl", 2)
    kg.register_func("f", lambda a, b: a.copyto(b), override=True)
    assert run(built, "opencl", 2) == [0, 1]


def test_registering():
    assert kg.register_func("absolute")(abs) is kg.get_global_func("absolute") is abs
    assert kg.get_global_func("absent", allow_missing=True) is None
    with pytest.raises(kg.ArgumentError, match="No function is registered as 'absent'"):
        kg.get_global_func("absent")
    with pytest.raises(kg.ArgumentError, match="override=True"):
        kg.register_func("absolute", len)
    with pytest.raises(kg.ArgumentError, match="needs a function"):
        kg.register_func("five", 5)


@on_each_kind
def test_dynamic_shared_memory_is_held_to_the_devices_limit(kind):
    described, text = kernel("touch", "SHARED s[k - 1] = 7; b[i] = s[k - 1];", b=B, k=(INT32, k))
    if kind == "opencl":
        text = text.replace(") {", ", __local char* s) {").replace("SHARED", "")
    else:
        text = text.replace("SHARED", "extern __shared__ char s[];")
    sized = replace(described, dynamic_shared_bytes=cast(k, INDEX))
    built = module(kind, (sized, text), scalars=(k,))
    limit = capabilities_of(kg.target.Target.from_device(kind)).max_dynamic_shared_bytes
    assert run(built, kind, 1, 1) == run(built, kind, 1, limit) == [7]
    with pytest.raises(kg.DeviceError, match=f"needs {limit + 1:,} bytes of shared memory"):
        run(built, kind, 1, limit + 1)
