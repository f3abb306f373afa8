"""The members of `torch` and `cupy` that kernelgen and libraries.py use, made of the driver's own calls.

The double runs everything at once, so a stream counts as busy until the host has waited for something.
"""

import contextlib
import ctypes
import importlib
import sys
from ctypes import byref, c_size_t, c_void_p
from types import SimpleNamespace
from unittest import mock

import numpy as np

from kernelgen._runtime.interop.cuda import LEGACY_STREAM
from kernelgen._runtime.interop.libraries import _library_of_class
from tests.backends.cuda_double.attach import attach
from tests.backends.cuda_double.streams import NON_BLOCKING, Graph

ARENA_BYTES, ALIGNMENT = 2**21, 512


def call(name, *args):
    status = getattr(attach(), name)(*args)
    assert status == 0, f"{name} gave {status}"


class Stream:
    def __init__(self, non_blocking=True):
        self.handle = c_void_p()
        if non_blocking:
            call("cuStreamCreate", byref(self.handle), NON_BLOCKING)
        self.cuda_stream = self.handle.value or 0

    def __enter__(self):
        entered.append(self)
        return self

    def __exit__(self, *error):
        entered.pop()

    def query(self):
        return b"finish" in attach().cuda_double_take_history(False)

    done = property(query)

    def begin_capture(self):
        self.graph = Graph(SimpleNamespace(handle=self.cuda_stream)).__enter__()

    def end_capture(self):
        self.graph.__exit__()
        return SimpleNamespace(launch=self.graph.replay)


entered = [Stream(non_blocking=False)]


def current_stream(device=None):
    return entered[-1]


def stall(*launch):
    attach().cuda_double_take_history(True)


def synchronize():
    call("cuCtxSynchronize")


class TorchGraph:
    @contextlib.contextmanager
    def capture(self):
        synchronize()
        with Stream() as stream:
            stream.begin_capture()
            try:
                yield
            finally:
                self.captured = stream.end_capture()

    def replay(self):
        self.captured.launch()


class Strided:
    """Like both libraries, it allocates without the driver. A twin on the host, never read, works out the layouts."""

    arena = None

    def __init__(self, twin):
        self.twin, self.shape = twin, twin.shape
        self.address = self.arena.address + twin.ctypes.data - self.arena.twin.ctypes.data

    @classmethod
    def empty(cls, shape, dtype):
        twin = np.ndarray(shape, str(dtype).removeprefix("torch."), cls.arena.twin, cls.arena.used)
        cls.arena.used += twin.nbytes + -twin.nbytes % ALIGNMENT
        return cls(twin)

    @classmethod
    def of(cls, values, device=None):
        array, values = cls.empty(values.shape, values.dtype), np.ascontiguousarray(values)
        array.transfer("HtoD", array.address, values.ctypes.data)
        return array

    @classmethod
    def from_dlpack(cls, source):
        source.__dlpack__(stream=current_stream().cuda_stream or LEGACY_STREAM)
        array = cls.empty(source.shape, source.dtype)
        array.address, array.owner = source.__cuda_array_interface__["data"][0], source
        return array

    def transfer(self, direction, to, source):
        assert self.twin.flags.c_contiguous
        ends = c_void_p(to), c_void_p(source)
        call(f"cuMemcpy{direction}Async_v2", *ends, c_size_t(self.twin.nbytes), current_stream().handle)
        if "H" in direction:
            call("cuStreamSynchronize", current_stream().handle)

    def copy_(self, source):
        self.transfer("DtoD", self.address, source.address)

    def get(self, force=True):
        values = np.empty_like(self.twin)
        self.transfer("DtoH", values.ctypes.data, self.address)
        return values

    def __getitem__(self, index):
        return type(self)(self.twin[index])

    @property
    def T(self):
        return type(self)(self.twin.T)


class Tensor(Strided):
    requires_grad, is_cuda, device = False, True, SimpleNamespace(type="cuda", index=0)
    numpy = Strided.get

    def __init__(self, twin):
        super().__init__(twin)
        self.dtype, self.steps = f"torch.{twin.dtype}", tuple(stride // twin.itemsize for stride in twin.strides)

    def get_device(self):
        return 0

    def data_ptr(self):
        return self.address

    def stride(self):
        return self.steps

    def new_empty(self, shape, dtype):
        return self.empty(shape, dtype)

    def is_neg(self):
        return False

    is_conj = is_neg

    def is_inference(self):
        return True


class Array(Strided):
    device = contextlib.nullcontext()

    @property
    def __cuda_array_interface__(self):
        strides = None if self.twin.flags.c_contiguous else self.twin.strides
        layout = {"shape": self.shape, "strides": strides, "typestr": self.twin.dtype.str}
        stream = current_stream().cuda_stream or LEGACY_STREAM
        return {"version": 3, "data": (self.address, False), "stream": stream, **layout}


MODULES = {
    "torch": SimpleNamespace(
        Tensor=Tensor,
        tensor=Tensor.of,
        from_dlpack=Tensor.from_dlpack,
        version=SimpleNamespace(hip=None),
        autograd=SimpleNamespace(forward_ad=SimpleNamespace(_current_level=-1)),
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda device: entered[-1].cuda_stream),
        cuda=SimpleNamespace(
            Stream=Stream,
            stream=lambda stream: stream,
            current_stream=current_stream,
            synchronize=synchronize,
            _sleep=stall,
            CUDAGraph=TorchGraph,
            graph=TorchGraph.capture,
        ),
        **{name: f"torch.{name}" for name in ("float16", "float32", "int32", "int64")},
    ),
    "cupy": SimpleNamespace(
        ndarray=Array,
        empty=Array.empty,
        asarray=Array.of,
        copyto=Array.copy_,
        from_dlpack=Array.from_dlpack,
        RawKernel=lambda source, name: stall,
        cuda=SimpleNamespace(
            Stream=Stream, get_current_stream=current_stream, runtime=SimpleNamespace(deviceSynchronize=synchronize)
        ),
    ),
}


@contextlib.contextmanager
def installed(name):
    driver, real = importlib.import_module("pycuda.driver"), sys.modules.get(name)
    driver.init()
    context = driver.Device(0).retain_primary_context()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))  # its destructor would leave it current
    context.push()
    memory = driver.mem_alloc(ARENA_BYTES)
    arena = SimpleNamespace(address=int(memory), twin=np.empty(ARENA_BYTES, np.uint8), used=0)
    sys.modules[name] = MODULES[name]
    try:
        with mock.patch.object(Strided, "arena", arena):
            yield MODULES[name]
    finally:
        del sys.modules[name]
        sys.modules.update({name: real} if real else {})
        _library_of_class.cache_clear()
        attach().cuda_double_take_history(False)
        memory.free()
        context.pop()
