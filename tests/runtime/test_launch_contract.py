"""What the runtime does with each part of a Program."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen._core.dtype import FLOAT16, FLOAT32, INDEX, INT32, INT64
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.make import cast, index, op
from kernelgen._core.ir.program import Check, FaultFlags, ScalarPack
from kernelgen._runtime.calls import executor, function
from tests.runtime.handmade import A, B, kernel, module, size, variant

pytestmark = pytest.mark.parametrize("kind", ["opencl", pytest.param("cuda", marks=pytest.mark.needs("cuda"))])

COPY = kernel("copy_a", "b[i] = a[i];", a=A, b=B)


def run(built, kind, count, *scalars):
    a = kg.nd.array(np.arange(count, dtype="float32"), kind)
    b = kg.nd.array(np.full(count, -1, "float32"), kind)
    built(a, b, *scalars)
    return b.numpy().tolist()


def spy(monkeypatch, owner, name):
    """The arguments of each later call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def test_sizes_and_scalars_reach_the_kernel_with_its_types(kind):
    h, k = Var("h", FLOAT16), Var("k", INT32)
    passed = {"n": (INT64, size), "h": (FLOAT32, cast(h, FLOAT32)), "k": (INT64, cast(k, INDEX))}
    built = module(kind, kernel("combine", "b[i] = n * 100 + k + h;", b=B, **passed), scalars=(h, k))
    assert run(built, kind, 1, 0.5, -3) == [97.5]
    assert run(built, kind, 1, 2049.0, 4) == [104 + 2048]


def test_a_scalar_that_is_only_passed_on_is_not_bound_again(kind, monkeypatch):
    x = Var("x", FLOAT32)
    built = module(kind, kernel("fill", "b[i] = x;", b=B, x=(FLOAT32, x)), scalars=(x,))
    bound = spy(monkeypatch, function, "BoundCall")
    assert [run(built, kind, 1, value) for value in (1, 2, 3)] == [[1], [2], [3]]
    assert len(bound) == 1


def test_a_scalar_that_the_host_computes_with_is_never_stale(kind):
    x = Var("x", FLOAT32)
    built = module(kind, kernel("fill", "b[i] = y;", b=B, y=(FLOAT32, op("div", 1.0, x))), scalars=(x,))
    assert [run(built, kind, 1, value) for value in (2, 4, 0.0, -0.0)] == [[0.5], [0.25], [np.inf], [-np.inf]]


def test_old_bound_calls_are_dropped(kind, monkeypatch):
    monkeypatch.setattr(function, "MAX_BOUND_CALLS", 2)
    built, bound = module(kind, COPY), spy(monkeypatch, function, "BoundCall")
    for count in (1, 2, 1, 3, 1, 2):
        assert run(built, kind, count) == list(range(count))
    assert len(bound) == 4


def test_a_launch_is_skipped_when_it_is_empty_or_its_condition_is_false(kind):
    k = Var("k", INT32)
    built = module(
        kind,
        kernel("first", "b[i] = 1;", b=B, condition=op("gt", size, 1)),
        kernel("second", "b[i] = 2;", b=B, threads=cast(k, INDEX)),
        scalars=(k,),
    )
    assert run(built, kind, 0, 1) == []
    assert run(built, kind, 1, 0) == [-1]
    assert run(built, kind, 2, 0) == [1, 1]
    assert run(built, kind, 2, 1) == [2, 2]


def test_a_failed_check_gives_its_message_with_the_calls_values(kind):
    built = module(kind, COPY, checks=(Check(op("lt", size, 3), ("twice n is ", op("mul", size, 2))),))
    assert run(built, kind, 2) == [0, 1]
    with pytest.raises(kg.ArgumentError, match=r"^twice n is 6$"):
        run(built, kind, 3)


def test_a_workspace_is_reused_until_it_must_grow(kind, monkeypatch):
    W = Buffer("W", FLOAT32, (size,))
    stages = kernel("first", "w[i] = 2 * a[i];", a=A, w=W), kernel("second", "b[i] = w[i] + 1;", w=W, b=B)
    built, allocations = module(kind, *stages, workspaces=(W,)), spy(monkeypatch, executor, "allocate")
    for count in (4, 4, 2, 9, 4):
        assert run(built, kind, count) == list(range(1, 2 * count, 2))
    assert [nbytes for _, nbytes in allocations] == [16, 36]


def test_a_workspace_that_cannot_be_allocated_leaves_the_module_usable(kind):
    k = Var("k", INT64)
    built = module(kind, COPY, scalars=(k,), workspaces=(Buffer("W", FLOAT32, (cast(k, INDEX),)),))
    with pytest.raises(kg.DeviceError, match="cannot allocate 4,503,599,627,370,496 bytes"):
        run(built, kind, 2, 2**50)
    assert run(built, kind, 2, 8) == [0, 1]


def test_queued_calls_each_see_their_own_packed_scalars(kind):
    x, y = Var("x", FLOAT32), Var("y", FLOAT32)
    pack = ScalarPack((y, x, cast(size, FLOAT32)))
    built = module(kind, kernel("unpack", "b[i] = p[i];", b=B, p=(FLOAT32, pack)), scalars=(x, y))
    a, *outputs = (kg.nd.empty((3,), device=kind) for _ in range(5))
    for value, b in enumerate(outputs):
        built(a, b, value, -value)
    assert [b.numpy().tolist() for b in outputs] == [[-value, value, 3] for value in range(4)]


@pytest.mark.parametrize("synchronise", [lambda b: b.device.sync(), lambda b: b.numpy(), lambda b: b.copyto(kg.cpu())])
def test_a_fault_is_raised_once_at_the_next_synchronisation(kind, synchronise):
    faults = FaultFlags(("never", "too long"))
    built = module(kind, kernel("flag", "b[i] = 0; if (i == 2) f[1] = 1;", b=B, f=(INT32, faults)), faults=faults)
    b = kg.nd.empty((3,), device=kind)
    built(kg.nd.empty((3,), device=kind), b)
    with pytest.raises(kg.ArgumentError, match=r"^too long$"):
        synchronise(b)
    assert run(built, kind, 2) == [0, 0]


def test_the_wide_variant_is_made_once_and_only_when_a_call_needs_it(kind):
    made = []

    def make_wide():
        made.append(True)
        return variant(kind, kernel("fill", "b[i] = 64;", b=B))

    largest = op("add", size, 2**31 - 2)
    built = module(kind, kernel("fill", "b[i] = 32;", b=B), largest_index=largest, make_wide=make_wide)
    assert (run(built, kind, 1), made) == ([32], [])
    assert [run(built, kind, count)[0] for count in (2, 1, 3)] == [64, 32, 64]
    assert made == [True]


def test_modules_with_the_same_source_are_compiled_once(kind, monkeypatch):
    loads = spy(monkeypatch, kg.device(kind)._driver(), "load")
    for _ in range(3):
        assert run(module(kind, kernel("compiled_once", "b[i] = 5;", b=B)), kind, 1) == [5]
    assert len(loads) == 1


def test_the_compilers_log_is_in_the_error(kind):
    built = module(kind, kernel("broken", "b[i] = undeclared_name;", b=B))
    with pytest.raises(kg.CompileError, match="undeclared_name"):
        run(built, kind, 1)


def test_the_compilers_warnings_are_silent(kind, capfd, recwarn):
    assert run(module(kind, kernel("noisy", "i == 1; b[i] = 1;", b=B)), kind, 1) == [1]
    assert (capfd.readouterr().err, list(recwarn)) == ("", [])


def test_a_launch_that_the_driver_refuses_is_a_device_error(kind):
    with pytest.raises(kg.DeviceError):
        run(module(kind, kernel("fill", "b[i] = 1;", b=B, threads=index(1 << 20))), kind, 1)
    assert run(module(kind, COPY), kind, 2) == [0, 1]
