"""Keeps drivers off small stacks.

A driver compiles on its caller's stack. PoCL runs kernels on threads of the default size, and Intel's
runtime for processors also on the thread that waits for them.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import pyopencl as cl

from kernelgen._core import locks

Result = TypeVar("Result")

ROOMY_BYTES = 8 << 20
_starting = locks.lock()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # The main thread's arguments and environment come out of its share.
        self.is_roomy = sys.platform == "linux" and _own_stack_bytes() >= ROOMY_BYTES * 7 // 8


def on_roomy_stack(work: Callable[[], Result]) -> Result:
    if _this_thread.is_roomy:
        return work()
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    with _starting:
        before = threading.stack_size(ROOMY_BYTES)
        try:
            threading.Thread(target=run, name="kernelgen OpenCL").start()
        except RuntimeError:  # Python is shutting down, or may have no more threads
            run()
        finally:
            threading.stack_size(before)
    return outcome.result()


@contextlib.contextmanager
def roomy_threads() -> Iterator[None]:
    """For the threads that a driver starts meanwhile."""
    before = _default_stack_bytes()
    if is_small := sys.platform == "linux" and before < ROOMY_BYTES:
        _set_default_stack(ROOMY_BYTES)
    try:
        yield
    finally:
        if is_small:
            _set_default_stack(before)


def worker_stack_bytes(device: cl.Device) -> int:
    """Another library may have started the driver before `roomy_threads`, so one of its threads is asked."""
    found = [_default_stack_bytes()]
    if sys.platform == "linux" and found[0] < ROOMY_BYTES:
        queue = cl.CommandQueue(context := cl.Context([device]))
        # pyopencl has no native kernels, but is linked to the function.
        enqueue = ctypes.CDLL(cl._cl.__file__).clEnqueueNativeKernel
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: found.append(_own_stack_bytes()))
        enqueue(ctypes.c_void_p(queue.int_ptr), callback, None, ctypes.c_size_t(0), 0, None, None, 0, None, None)
        queue.finish()
        del queue, context
    return found[-1]


def _own_stack_bytes() -> int:
    libc = ctypes.CDLL(None)
    libc.pthread_self.restype = ctypes.c_void_p
    return _stack_bytes(libc.pthread_getattr_np, ctypes.c_void_p(libc.pthread_self()))


def _default_stack_bytes() -> int:
    return _stack_bytes(ctypes.CDLL(None).pthread_getattr_default_np) if sys.platform == "linux" else 512 << 10


@contextlib.contextmanager
def _attributes(fill: Any, *args: object) -> Iterator[object]:
    attributes = (ctypes.c_uint64 * 16)()  # room for any `pthread_attr_t`
    fill(*args, attributes)
    yield attributes
    ctypes.CDLL(None).pthread_attr_destroy(attributes)


def _stack_bytes(fill: Any, *args: object) -> int:
    with _attributes(fill, *args) as attributes:
        ctypes.CDLL(None).pthread_attr_getstacksize(attributes, ctypes.byref(nbytes := ctypes.c_size_t()))
    return nbytes.value


def _set_default_stack(nbytes: int) -> None:
    libc = ctypes.CDLL(None)
    with _attributes(libc.pthread_getattr_default_np) as attributes:
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(nbytes))
        libc.pthread_setattr_default_np(attributes)


_this_thread = _ThisThread()
