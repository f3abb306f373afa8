"""Other libraries' CUDA arrays. The double runs everything at once, so order is checked on its history of calls."""

import contextlib
import gc
import sys
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelgen as kg
from kernelgen._runtime.interop.libraries import _library_of_class
from tests.backends.cuda_double.streams import described, history
from tests.runtime.interop.programs import GRID, OnlyDLPack, add, increment, pick

pytestmark = pytest.mark.needs("cuda", "cuda-double")


def test_gpuarrays_are_used_where_they_lie(gpuarray):
    x, out = gpuarray.to_gpu(GRID), gpuarray.to_gpu(GRID * 0)
    with history() as calls:
        increment("cuda")(x[16:], out[8:24])
        total = add(x, x.T)
    assert calls == [("launch", 0)] * 3
    assert_array_equal(out.get(), np.r_[GRID[:8] * 0, GRID[16:] + 1, GRID[:8] * 0])
    assert type(total) is gpuarray.GPUArray
    assert_array_equal(total.get(), GRID + GRID.T)
    with pytest.raises(kg.ArgumentError, match="overlaps"):
        increment("cuda")(x[:16], x[8:24])


def test_an_overlap_is_found_after_a_call_whose_input_was_copied(gpuarray):
    flipped, values = kg.jit(lambda x: x[::-1] + 1), np.arange(256, dtype=np.float32)
    x = gpuarray.to_gpu(values)
    flipped(x[1:65], out=x[128:192])
    flipped(x[:64], out=x[32:96])
    assert_array_equal(x.get()[[*range(32, 96), *range(128, 192)]], np.r_[values[63::-1], values[64:0:-1]] + 1)


def test_other_layouts_and_unaligned_pointers_are_copied_on_the_same_stream(cuda, gpuarray):
    x, out, stream = gpuarray.to_gpu(GRID), gpuarray.to_gpu(GRID * 0), cuda.Stream()
    unaligned = described(x, data=(x.ptr + 4, True), shape=(8, 3), strides=None, stream=stream.handle)
    with history() as calls:
        increment("cuda")(unaligned, described(out[9:1:-1, 5:11:2], stream=stream.handle))
    assert calls == [("launch", stream.handle)] * 5  # two copies in, two kernels and one copy back
    expected = GRID * 0
    expected[9:1:-1, 5:11:2] = GRID.ravel()[1:25].reshape(8, 3) + 1
    assert_array_equal(out.get(), expected)


def test_work_goes_to_the_first_stream_and_is_ordered_with_the_others(cuda, gpuarray):
    x, out, streams = gpuarray.to_gpu(GRID), gpuarray.to_gpu(GRID * 0), [cuda.Stream(), cuda.Stream()]
    (a, b), ours = (stream.handle for stream in streams), kg.nd.empty(GRID.shape, device="cuda")
    for target, other in ((described(out, stream=b), b), (ours, 0), (out, 0)):
        with history() as calls:
            increment("cuda")(described(x, stream=a), target)
        assert calls == [("order", other, a), ("launch", a), ("launch", a), ("order", a, other)]
    assert_array_equal(ours, GRID + 1)
    with history() as calls:
        increment("cuda")(described(x), described(out, stream=1))
        increment("cuda")(OnlyDLPack(ours), out)
    assert calls == [("launch", 0), ("launch", 0), ("finish", 0)] * 2
    with pytest.raises(kg.ArgumentError, match="out of range"):
        pick(described(x, stream=a), np.int32([32]))


def test_ours_go_the_other_way_and_outlive_their_names(cuda):
    ours, stream = kg.nd.array(GRID, "cuda"), cuda.Stream()
    assert ours.__cuda_array_interface__["stream"] == 1
    with history() as calls:
        for given in (stream.handle, None, 1, -1):
            ours.__dlpack__(stream=given)
    assert calls == [("order", 0, stream.handle)]
    with pytest.raises(BufferError, match="0 is not a stream"):
        ours.__dlpack__(stream=0)
    theirs, lent, alive = ours.to_pycuda(), kg.nd.from_dlpack(OnlyDLPack(ours)), weakref.ref(ours)
    del ours
    theirs.set(-GRID)
    del theirs
    assert_array_equal(lent, -GRID)
    with history() as calls:
        del lent
    assert (calls, alive()) == ([("finish", 0)], None)


def test_a_view_waits_for_its_stream_and_keeps_its_owner(cuda, gpuarray):
    theirs, stream = gpuarray.to_gpu(GRID), cuda.Stream()
    with history() as calls:
        ours = kg.nd.view(described(theirs, stream=stream.handle))
    assert calls == [("order", stream.handle, 0)]
    with history() as calls:
        ours.copyfrom(-GRID)
    assert calls == [("order", stream.handle, 0), ("copy", 0), ("order", 0, stream.handle)]
    assert_array_equal(theirs.get(), -GRID)
    del theirs
    gc.collect()
    assert_array_equal(ours, -GRID)


def test_a_context_of_the_users_own_is_used(cuda, gpuarray):
    """As `import pycuda.autoinit` makes one."""
    ours, context = kg.nd.array(GRID, "cuda"), cuda.Device(0).make_context()
    try:
        x = gpuarray.to_gpu(GRID)
        assert_array_equal(add(x, x).get(), 2 * GRID)
        assert add(x[:0], x[:0]).shape == (0, 32)
        with pytest.raises(kg.ArgumentError, match="context of another library"):
            increment("cuda")(x, ours)
    finally:
        context.pop()
    with pytest.raises(kg.ArgumentError, match="neither the primary one nor"):
        add(x, x)


def test_results_come_from_the_callers_library_on_its_current_stream(cuda, gpuarray, monkeypatch):
    """CuPy and PyTorch's CUDA build need a GPU, so these have only the members that kernelgen uses."""
    stream = cuda.Stream()

    class Array:
        device = contextlib.nullcontext()

        def __init__(self, shape, dtype):
            self.memory = gpuarray.to_gpu(GRID.astype(dtype).reshape(shape))
            self.__cuda_array_interface__ = self.memory.__cuda_array_interface__ | {"stream": stream.handle}

    class Tensor:
        requires_grad, is_cuda, dtype = False, True, "torch.float32"

        def __init__(self, shape, dtype):
            self.memory, self.shape = gpuarray.to_gpu(GRID.astype(dtype).reshape(shape)), shape
            self.data_ptr, self.stride, self.new_empty = lambda: self.memory.ptr, lambda: (32, 1), Tensor
            self.is_neg = self.is_conj = lambda: False
            self.is_inference, self.get_device = lambda: True, lambda: 0

    current = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda device: stream.handle)
    torch = types.SimpleNamespace(Tensor=Tensor, _C=current, version=types.SimpleNamespace(hip=None), float32="f4")
    torch.autograd = types.SimpleNamespace(forward_ad=types.SimpleNamespace(_current_level=-1))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=Array, empty=Array))
    for kind in (Array, Tensor):
        x = kind(GRID.shape, "f4")
        with history() as calls:
            total = add(x, x)
        assert (type(total), [call for call in calls if call[0] != "copy"]) == (kind, [("launch", stream.handle)])
        assert_array_equal(total.memory.get(), 2 * GRID)
    _library_of_class.cache_clear()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stream": 0}, "ambiguous"),
        ({"mask": object()}, "has a mask"),
        ({"typestr": ">f4"}, "byte order"),
        ({"strides": (4,)}, "malformed"),
        ({"strides": (0, 4)}, "may share memory"),
        ({"data": (GRID.ctypes.data, False)}, "cannot be used"),
        ({"data": None}, "malformed"),
    ],
)
def test_an_interface_that_cannot_be_written_is_refused(gpuarray, changes, message):
    x, out = gpuarray.to_gpu(GRID), gpuarray.to_gpu(GRID)
    with pytest.raises(kg.ArgumentError, match=message):
        increment("cuda")(x, described(out, **changes))
    with pytest.raises(kg.ArgumentError, match="read-only"):
        increment("cuda")(x, described(out, data=(out.ptr, True)))
