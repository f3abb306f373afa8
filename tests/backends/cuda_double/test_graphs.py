"""A warmed-up call can be captured in a CUDA graph, and one that cannot be is refused by name."""

import gc
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelgen as kg
from kernelgen._core.cache import MemoryCache
from kernelgen._runtime.calls import executor, in_c
from tests.backends.cuda_double.attach import attach
from tests.backends.cuda_double.streams import NON_BLOCKING, Graph, described
from tests.runtime.interop.programs import GRID, add, increment, pick, plainly
from tests.runtime.programs import add_and_reverse

pytestmark = pytest.mark.needs("cuda", "cuda-double")


@pytest.fixture
def stream(cuda):
    return cuda.Stream(NON_BLOCKING)


@pytest.fixture
def on(gpuarray, stream):
    """Gives an array on the device, as a library would whose current stream is that one."""
    return lambda values: described(gpuarray.to_gpu(values), stream=stream.handle)


@pytest.mark.parametrize("columns", [slice(None), slice(1, None, 2)], ids=["dense", "strided"])
def test_a_replay_has_workspaces_of_its_own(cuda, gpuarray, stream, columns):
    x, out = gpuarray.to_gpu(GRID), gpuarray.to_gpu(GRID * 0)
    increment("cuda")(x[:, columns], out[:, columns])
    out.set(GRID * 0)
    with Graph(stream) as graph:
        increment("cuda")(*(described(each[:, columns], stream=stream.handle) for each in (x, out)))
    assert not out.get().any()

    # These push the graph's stream out of the module's memory of streams, and would take any block that it freed.
    for other in [cuda.Stream() for _ in range(10)]:
        increment("cuda")(described(x, stream=other.handle), described(gpuarray.empty_like(x), stream=other.handle))
    for size in (GRID.size, GRID.size // 2):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kg.cuda()._driver().current, "queue", stream.handle)
            bystander = kg.nd.array(np.zeros(size, "float32"), "cuda")
        x.set(GRID * size)
        graph.replay()
        assert_array_equal(out.get()[:, columns], GRID[:, columns] * size + 1)
        assert not bystander.numpy().any()


def test_a_graph_keeps_its_code_and_memory_for_as_long_as_it_lasts(cuda, on, stream, monkeypatch):
    def used():
        kg.cuda().sync()
        gc.collect()
        kg.cuda()._driver()._pool._trim(0)
        return attach().cuda_double_loaded_kernels(), cuda.mem_get_info()[0]

    monkeypatch.setattr(executor, "_loaded_code", MemoryCache(0))
    x, weights = on(GRID), kg.nd.array(GRID, "cuda")
    before = used()
    scaled = kg.jit(lambda x, weights: x * weights * 3, schedule=plainly)
    scaled(x, weights)
    with Graph(stream) as graph:
        result = scaled(x, weights)
    del scaled
    assert used() != before
    x.owner.set(-GRID)
    graph.replay()
    assert_array_equal(result, -3 * GRID * GRID)
    del result
    graph.destroy()
    assert used() == before


def test_the_captured_stream_is_used_whichever_array_has_it(gpuarray, on, stream):
    x, total = gpuarray.to_gpu(GRID), on(GRID)
    add(x, x, out=total)
    with Graph(stream) as graph:
        add(x, x, out=total)
    x.set(GRID * 2)
    graph.replay()
    assert_array_equal(total.owner.get(), GRID * 4)


def test_dropping_things_does_not_spoil_a_capture(on, stream, monkeypatch):
    monkeypatch.setattr(executor, "_loaded_code", MemoryCache(0))
    x = on(GRID)
    dropped = types.SimpleNamespace(function=kg.jit(lambda x: x * 5, schedule=plainly))
    dropped.array = dropped.function(x)
    assert dropped.array.__cuda_array_interface__
    add(x, x)
    gc.collect()
    with Graph(stream) as graph:
        total, calls = add(x, x), attach().cuda_double_allocator_calls()
        del dropped
        gc.collect()
        assert attach().cuda_double_allocator_calls() > calls
    graph.replay()
    assert_array_equal(total, 2 * GRID)


def test_what_cannot_be_captured_is_refused_by_name_and_the_capture_goes_on(on, stream):
    @kg.jit(schedule=plainly)
    def never_called(x):
        return x - 7

    with_constants = kg.jit(lambda x: x * np.arange(32, dtype="float32").tolist(), schedule=plainly)

    x, rows = on(GRID), on(np.int32([3, 1]))
    add(x, GRID), add(x, x), pick(x, rows)
    with Graph(stream) as graph:
        for call, message in [
            (lambda: never_called(x), "never_called cannot be captured .* first call"),
            (lambda: with_constants(x), "cannot be captured .* first call"),
            (lambda: add(x, GRID), "add cannot be captured .* from the host"),
            (lambda: pick(x, rows), "pick cannot be captured .* indices that are data"),
            (lambda: kg.nd.view(x), "view cannot be captured"),
            (lambda: kg.nd.array(x), "cannot be captured .* to the host"),
        ]:
            with pytest.raises(kg.DeviceError, match=message):
                call()
        total = add(x, x)
    graph.replay()
    assert_array_equal(total, 2 * GRID)


def test_indices_that_are_clipped_can_be_captured(on, stream):
    clipped = kg.jit(lambda x, rows: np.take(x, rows, 0, mode="clip"), schedule=plainly)
    x, rows = on(GRID), on(np.int32([3, 100]))
    clipped(x, rows)
    with Graph(stream) as graph:
        picked = clipped(x, rows)
    graph.replay()
    assert_array_equal(picked, GRID[[3, 31]])


@pytest.mark.parametrize("call", ["allocate", "wait for all", "wait for it", "wait for an event from outside"])
def test_the_double_forbids_what_a_capture_forbids(cuda, stream, call):
    outside = cuda.Event().record()
    with Graph(stream) as graph, pytest.raises(cuda.Error, match="STREAM_CAPTURE"):
        {
            "allocate": lambda: cuda.mem_alloc(8),
            "wait for all": cuda.Context.synchronize,
            "wait for it": stream.synchronize,
            "wait for an event from outside": lambda: stream.wait_for_event(outside),
        }[call]()
    assert graph.is_spoilt


def test_compiled_launches_are_captured_and_their_graph_keeps_what_they_use(on, stream, monkeypatch):
    monkeypatch.setattr(executor, "_loaded_code", MemoryCache(0))
    monkeypatch.setattr(in_c, "LAUNCHES_BEFORE_COMPILING", 0)
    monkeypatch.delattr("kernelgen.backends.cuda.raw.launch")
    function, x, out = add_and_reverse("cuda"), on(GRID.ravel()), on(GRID.ravel())
    function(x, out)
    with Graph(stream) as graph:
        function(x, out)
    del function
    gc.collect()
    bystander = kg.nd.array(np.zeros(GRID.size, "float32"), "cuda")
    x.owner.set(-GRID.ravel())
    graph.replay()
    assert_array_equal(out.owner.get(), 1 - GRID.ravel()[::-1])
    assert not bystander.numpy().any()
