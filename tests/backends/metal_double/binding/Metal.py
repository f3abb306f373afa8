"""Stands in for PyObjC's Metal, with an Apple GPU's limits. Names and constants are those of PyObjC's metadata.

What Metal's validation layer would stop fails an assertion here. Work runs as late as it may: when it is waited for,
or when the queue is full. So a missing wait gives a wrong answer.
"""

import collections
import ctypes
import math
import struct
import threading
import weakref
from types import SimpleNamespace

import objc

from tests.backends.fibers.attach import load_machine
from tests.backends.metal_double import shaders

MTLCommandBufferStatusCommitted, MTLCommandBufferStatusCompleted, MTLCommandBufferStatusError = 2, 4, 5
MTLGPUFamilyApple7, MTLLanguageVersion2_3, MTLResourceStorageModeShared = 1007, 131075, 0
MTLSize = collections.namedtuple("MTLSize", "width height depth")

MAX_THREADS, MAX_SHARED_BYTES, MAX_BUFFER_BYTES, MAX_INLINE_BYTES, QUEUE_LENGTH = 1024, 32768, 2**32, 4096, 64

_machine, _pointer, _size = load_machine(), ctypes.c_void_p, ctypes.c_size_t
_machine.fibers_allocate.argtypes, _machine.fibers_allocate.restype = [_size], _pointer
_machine.fibers_release.argtypes = [_pointer]
_machine.fibers_open.argtypes, _machine.fibers_open.restype = [ctypes.c_char_p, _size], _pointer
_machine.fibers_run.argtypes = [_pointer, ctypes.c_char_p, ctypes.c_char_p, _size, ctypes.c_char_p, ctypes.c_uint]
_machine.fibers_run.restype = ctypes.c_char_p
_lock = threading.RLock()


def _call(name, *args):
    with _lock:
        return getattr(_machine, f"fibers_{name}")(*args)


def _error(text):
    return SimpleNamespace(localizedDescription=lambda: text)


class MTLCompileOptions:
    version, is_fast = None, True

    @classmethod
    def alloc(cls):
        return SimpleNamespace(init=cls)

    def setLanguageVersion_(self, version):
        self.version = version

    def setFastMathEnabled_(self, is_fast):
        self.is_fast = is_fast


class Buffer:
    def __init__(self, length):
        self.size, self.address = length, _call("allocate", length)
        weakref.finalize(self, _call, "release", self.address).atexit = False

    def contents(self):
        def as_buffer(count):
            assert count <= self.size
            return memoryview((ctypes.c_char * count).from_address(self.address)).cast("B")

        return SimpleNamespace(as_buffer=as_buffer)


class Pipeline:
    def __init__(self, library, name, signature):
        self.library, self.entry, self.signature = library, f"{name}_entry".encode(), signature

    def threadExecutionWidth(self):
        return 32

    def maxTotalThreadsPerThreadgroup(self):
        return self.signature.max_threads


class Encoder:
    def __init__(self, commands):
        assert not commands.is_encoding
        self.commands, commands.is_encoding = commands, True

    def endEncoding(self):
        self.commands.is_encoding = False


class BlitEncoder(Encoder):
    def copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(self, source, start, destination, to, size):
        assert start % 4 == to % 4 == size % 4 == 0 and start + size <= source.size and to + size <= destination.size
        self.commands.work.append(
            lambda: ctypes.memmove(destination.address + to, source.address + start, size) and None
        )


class ComputeEncoder(Encoder):
    def __init__(self, commands):
        super().__init__(commands)
        self.pipeline, self.slots, self.shared_bytes = None, {}, 0

    def setComputePipelineState_(self, pipeline):
        self.pipeline = pipeline

    def setBuffer_offset_atIndex_(self, buffer, offset, index):
        assert isinstance(buffer, Buffer) and offset < buffer.size and index < shaders.BUFFER_SLOTS
        self.slots[index] = buffer, offset

    def setBytes_length_atIndex_(self, data, length, index):
        assert 0 < length <= min(len(data), MAX_INLINE_BYTES)
        self.setBuffer_offset_atIndex_(buffer := Buffer(length), 0, index)
        ctypes.memmove(buffer.address, data, length)

    def setThreadgroupMemoryLength_atIndex_(self, length, index):
        assert length % 16 == 0 and length <= MAX_SHARED_BYTES and index == 0
        self.shared_bytes = length

    def dispatchThreadgroups_threadsPerThreadgroup_(self, grid, block):
        pipeline, shared_bytes = self.pipeline, self.shared_bytes
        assert min(*grid, *block) > 0 and math.prod(block) <= pipeline.signature.max_threads
        assert shared_bytes or not pipeline.signature.has_dynamic_shared
        bound = [self.slots[slot] for slot in pipeline.signature.buffers]

        def run():
            arguments = b"".join(struct.pack("P", buffer.address + offset) for buffer, offset in bound)
            sizes = struct.pack("6I", *grid, *block)
            return _call("run", pipeline.library, pipeline.entry, sizes, shared_bytes, arguments, 32)

        self.commands.work.append(run)


class CommandBuffer:
    def __init__(self, queue):
        assert getattr(objc.pools, "depth", 0), "a command buffer is autoreleased, and leaks without a pool"
        self.queue, self.work, self.is_encoding, self.state, self.fault = queue, [], False, 0, None

    def computeCommandEncoder(self):
        return ComputeEncoder(self)

    def blitCommandEncoder(self):
        return BlitEncoder(self)

    def commit(self):
        assert not self.is_encoding and not self.state
        self.state = MTLCommandBufferStatusCommitted
        self.queue.waiting.append(self)

    def waitUntilCompleted(self):
        assert self.state, "this would wait for ever"
        while self.state == MTLCommandBufferStatusCommitted:
            self.queue.run_one()

    def status(self):
        return self.state

    def error(self):
        return self.fault and _error(self.fault.decode())


class Queue:
    def __init__(self):
        self.waiting = collections.deque()

    def commandBuffer(self):
        if len(self.waiting) >= QUEUE_LENGTH:
            self.run_one()
        return CommandBuffer(self)

    def run_one(self):
        commands = self.waiting.popleft()
        commands.fault, commands.work = next(filter(None, (work() for work in commands.work)), None), []
        commands.state = MTLCommandBufferStatusError if commands.fault else MTLCommandBufferStatusCompleted


class Device:
    def name(self):
        return "Metal test double"

    def isLowPower(self):
        return False

    def supportsFamily_(self, family):
        return family <= MTLGPUFamilyApple7

    def maxThreadsPerThreadgroup(self):
        return MTLSize(*[MAX_THREADS] * 3)

    def maxThreadgroupMemoryLength(self):
        return MAX_SHARED_BYTES

    def maxBufferLength(self):
        return MAX_BUFFER_BYTES

    def newCommandQueue(self):
        return Queue()

    def newBufferWithLength_options_(self, length, options):
        assert 0 < length <= MAX_BUFFER_BYTES and options == MTLResourceStorageModeShared
        buffer = Buffer(length)
        return buffer if buffer.address else None

    def newLibraryWithSource_options_error_(self, source, options, error):
        assert error is None and (options.version, options.is_fast) == (MTLLanguageVersion2_3, False)
        try:
            image, signatures = shaders.build(source)
        except RuntimeError as failure:
            return None, _error(str(failure))
        library = _call("open", image, len(image))
        functions = {name: (library, name, signature) for name, signature in signatures.items()}
        return SimpleNamespace(newFunctionWithName_=functions.get), _error("Compilation succeeded with warnings.")

    def newComputePipelineStateWithFunction_error_(self, function, error):
        assert error is None
        return Pipeline(*function), None


def MTLCopyAllDevices():
    return (Device(),)
