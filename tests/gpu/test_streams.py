"""PyTorch's and CuPy's own arrays, on side streams and in graphs. On the double, stand-ins take their place.

A stream is stalled before its input is written, so a kernel that ran on any other would read the old values.
"""

import gc
import importlib
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from tests.gpu import stand_ins
from tests.gpu.libraries import CuPy, Torch
from tests.runtime.interop.programs import GRID, increment, pick

pytestmark = pytest.mark.needs("cuda")

OLD, NEW = GRID, 7 - GRID.T.copy()
FACTORS = itertools.count(3)


@pytest.fixture(
    params=[
        pytest.param((Torch, "torch", False), marks=pytest.mark.needs("cuda-torch"), id="torch"),
        pytest.param((CuPy, "cupy", False), marks=pytest.mark.needs("cupy"), id="cupy"),
        pytest.param((Torch, "torch", True), marks=pytest.mark.needs("cuda-double"), id="like-torch"),
        pytest.param((CuPy, "cupy", True), marks=pytest.mark.needs("cuda-double"), id="like-cupy"),
    ]
)
def library(request):
    adapter, name, is_stand_in = request.param
    if is_stand_in:
        with stand_ins.installed(name) as module:
            yield adapter(module)
    else:
        yield adapter(importlib.import_module(name))


@kg.jit
def centred(x):
    """Two kernels, with a workspace between them."""
    return x - kg.ops.max(x.T @ x) / 2**16


def assert_centred(actual, x):
    x = x.astype("float64")
    assert_allclose(actual, x - (x.T @ x).max() / 2**16, atol=1e-2)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_results_are_the_librarys_own_arrays(library, dtype):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 48, 80)).astype(dtype)
    result = kg.jit(lambda a, b: a @ b)(library.array(a), library.array(b).T)
    assert type(result) is library.array_type
    assert_array_equal(library.numpy(result), a @ b.T, strict=True)


def test_slices_with_gaps_are_read_and_written_back(library):
    x, out, expected = library.array(OLD), library.array(NEW), NEW.copy()
    increment("cuda")(x[1:9, 1:7], out[2:18:2, 5:11])
    expected[2:18:2, 5:11] = OLD[1:9, 1:7] + 1
    assert_array_equal(library.numpy(out), expected)


def test_a_call_is_queued_on_the_side_stream_and_does_not_wait(library):
    x, new, out = map(library.array, (OLD, NEW, OLD))
    with library.on(library.new_stream()):
        # Loading code and allocating may wait for the device.
        library.assign(out, centred(x))
        increment("cuda")(x, out)
        library.stall()
        library.assign(x, new)
        increment("cuda")(x, out)
        result = centred(x)
        assert library.is_busy()
        assert_array_equal(library.numpy(out), NEW + 1)
        assert_centred(library.numpy(result), NEW)


def test_our_arrays_wait_for_a_side_stream(library):
    x, new, ours = library.array(OLD), library.array(NEW), kg.nd.array(OLD, kg.cuda())
    with library.on(library.new_stream()):
        increment("cuda")(x, ours)
        library.stall()
        library.assign(x, new)
        increment("cuda")(x, ours)
    assert_array_equal(ours.numpy(), NEW + 1)


def test_a_side_stream_waits_for_our_arrays(library):
    x, new, ours = library.array(OLD), library.array(NEW), kg.nd.array(OLD, kg.cuda())
    increment("cuda")(x, ours)
    stream = library.new_stream()
    library.stall()
    library.assign(x, new)
    increment("cuda")(x, ours)
    with library.on(stream):
        assert_array_equal(library.numpy(library.from_dlpack(ours)), NEW + 1)


def test_two_streams_do_not_share_a_workspace(library):
    values = [np.full((64, 64), number, "float32") for number in (1, -5)]
    pairs = [(library.array(each), library.array(each)) for each in values]
    streams = [library.new_stream() for _ in pairs]
    for turn in range(21):
        for stream, (x, y) in zip(streams, pairs, strict=True):
            with library.on(stream):
                if turn == 1:  # both then have all their calls queued when they start
                    library.stall()
                increment("cuda")(x, y)
                increment("cuda")(y, x)
    for stream, (x, _), start in zip(streams, pairs, values, strict=True):
        with library.on(stream):
            assert_array_equal(library.numpy(x), start + 42)


def test_a_warmed_up_call_is_captured_and_replayed(library):
    x, out = library.array(OLD), library.array(OLD)

    def work():
        increment("cuda")(x, out)
        return centred(out)

    work()
    library.assign(out, x)
    result, replay = library.capture(work)
    assert_array_equal(library.numpy(out), OLD, "nothing runs during a capture")
    for values in (NEW, OLD):
        library.assign(x, library.array(values))
        replay()
        assert_centred(library.numpy(result), values + 1)


def test_a_graph_keeps_its_code_and_its_workspaces(library):
    x, out, module = library.array(OLD), library.array(OLD), increment.__wrapped__("cuda")
    module(x, out)
    _, replay = library.capture(lambda: module(x, out))  # noqa: F821
    for _ in range(12):
        with library.on(library.new_stream()):
            module(x, out)
    library.new_stream()
    del module
    gc.collect()
    # These would be given whatever memory the graph had lost.
    others = [kg.nd.array(OLD, kg.cuda()) for _ in range(20)]
    library.assign(x, library.array(NEW))
    replay()
    assert_array_equal(library.numpy(out), NEW + 1)
    assert all(np.array_equal(other.numpy(), OLD) for other in others)


@pytest.mark.parametrize("reason", ["a first call", "an array on the host", "indices that are data"])
def test_a_call_that_cannot_be_captured_is_refused_and_spoils_nothing(library, reason):
    x, out, rows = library.array(OLD), library.array(OLD), library.array(np.int32([3, 1]))
    # Code that an earlier test has loaded would need no first call.
    factor = next(FACTORS)
    add = kg.jit(lambda x, y: x + factor * y)
    call = {"indices that are data": lambda: pick(x, rows), "an array on the host": lambda: add(x, NEW)}.get(reason)
    if call:
        call()
    increment("cuda")(x, out)

    def work():
        with pytest.raises(kg.DeviceError, match="captured"):
            call() if call else add(x, x)
        increment("cuda")(x, out)

    _, replay = library.capture(work)
    library.assign(x, library.array(NEW))
    replay()
    assert_array_equal(library.numpy(out), NEW + 1)
