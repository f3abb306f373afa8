"""A context without a window, and the thread that owns it. Importing this file imports moderngl.

A context is current on one thread at a time. With a thread of its own it serves all others, and never displaces a
context that the program draws with.
"""

from __future__ import annotations

import ctypes
import ctypes.util
import itertools
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

import moderngl

from kernelgen.errors import DeviceError, KernelgenError

# After so many jobs a caller waits, so that the queue cannot grow without end.
_MOST_POSTED = 256

_Job = tuple[Callable[..., Any], tuple[Any, ...], "queue.SimpleQueue[tuple[Any, Exception | None]] | None"]


class GLContext:
    gl: moderngl.Context

    def __init__(self, index: int) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._posted = itertools.count(1)
        threading.Thread(target=self._serve, name=f"kernelgen-opengl-{index}", daemon=True).start()
        try:
            self.call(self._open, index)
        except DeviceError:
            self._jobs.put(None)
            raise

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Waits for the result. It also raises for a posted job that has failed."""
        reply: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()
        self._jobs.put((function, args, reply))
        result, error = reply.get()
        if error is None:
            return result
        raise error if isinstance(error, KernelgenError) else DeviceError(f"The OpenGL driver failed: {error}")

    def post(self, function: Callable[..., Any], *args: object) -> None:
        if next(self._posted) % _MOST_POSTED:
            self._jobs.put((function, args, None))
        else:
            self.call(function, *args)

    def release_with(self, owner: object, resource: Any) -> None:
        weakref.finalize(owner, self._jobs.put, (resource.release, (), None)).atexit = False

    def _open(self, index: int) -> None:
        # moderngl would make this the program's default context.
        default = moderngl._store.default_context
        try:
            self.gl = moderngl.create_context(430, standalone=True, backend="egl", device_index=index)
        finally:
            moderngl._store.default_context = default

    def _serve(self) -> None:
        failure: Exception | None = None
        while job := self._jobs.get():
            (function, args, reply), result = job, None
            try:
                result = function(*args)
                if (error := self.gl.error) != "GL_NO_ERROR":
                    raise moderngl.Error(error)
            except Exception as error:
                failure = failure or error
            if reply:
                reply.put((result, failure))
                failure = None
            del job, function, args, result  # or they would hold memory until the next job


def integer_limit(name: int) -> int:
    """One that moderngl does not ask for. Call it on the context's thread."""
    find = ctypes.CDLL(ctypes.util.find_library("EGL")).eglGetProcAddress
    find.restype = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.POINTER(ctypes.c_int))
    find(b"glGetIntegerv")(name, value := ctypes.c_int())
    return value.value
