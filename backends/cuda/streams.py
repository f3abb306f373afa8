"""Streams that a handle does not tell apart: each thread's default one, and one that is being captured in a graph."""

from __future__ import annotations

import ctypes
import threading
from ctypes import c_int, c_void_p

from kernelgen._core import locks
from kernelgen._runtime.devices.backend import CapturedQueue
from kernelgen.backends.cuda import raw

# The driver tells of a graph's end on its own thread, where Python cannot safely run, by releasing one of these.
_new_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class _Unique(int):
    """A handle that equals only itself."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


class CapturedStream(_Unique, CapturedQueue):
    # The code and the memory that the graph uses, which must last as long as it does.
    held: list[object]


class _CudaGraph:
    def __init__(self, handle: c_void_p) -> None:
        self.held: list[object] = []
        self.streams: dict[int, CapturedStream] = {}
        self.alive = c_void_p(_new_lock())
        _acquire(self.alive, 0)
        raw.call_when_destroyed(handle, _release, self.alive)


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.stream = _Unique(raw.PER_THREAD_STREAM)


class Streams:
    def __init__(self) -> None:
        self._of_thread = _OfThread()
        self._graphs: dict[int, _CudaGraph] = {}
        self._lock = locks.lock()

    def identify(self, handle: int) -> int:
        """This needs a current context."""
        stream = self._of_thread.stream if int(handle) == raw.PER_THREAD_STREAM else int(handle)
        if (capture := raw.capture_of(stream)) is None:
            return stream
        self.release_ended_graphs()
        number, graph_handle = capture
        with self._lock:
            graph = self._graphs.get(number) or self._graphs.setdefault(number, _CudaGraph(graph_handle))
        captured = graph.streams.setdefault(stream, CapturedStream(stream))
        captured.held = graph.held
        return captured

    def release_ended_graphs(self) -> None:
        for number, graph in list(self._graphs.items()):
            with self._lock:
                if number not in self._graphs or not _acquire(graph.alive, 0):
                    continue
                del self._graphs[number]
                _release(graph.alive)
                _free_lock(graph.alive)
            graph.held.clear()
