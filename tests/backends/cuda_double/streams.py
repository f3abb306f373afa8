"""What tests of streams and graphs share: another library's arrays, the double's history, and capturing."""

import contextlib
import ctypes
import types

from tests.backends.cuda_double.attach import attach

NON_BLOCKING = 1


@contextlib.contextmanager
def history():
    """Fills a list with ("launch", stream), ("copy", stream), ("finish", stream) and ("order", first, then)."""
    calls, recorded = [], {}
    attach().cuda_double_take_history(True)
    try:
        yield calls
    finally:
        lines = attach().cuda_double_take_history(False).decode().splitlines()
    for what, stream, event in map(str.split, lines):
        if what == "record":
            recorded[event] = int(stream)
        else:
            calls.append(("order", recorded[event], int(stream)) if what == "wait" else (what, int(stream)))


def described(array, **changes):
    return types.SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, owner=array)


class Graph:
    """Captures a stream inside `with`, in the strictest mode, as PyTorch does. It needs a current context."""

    def __init__(self, stream):
        self._stream, self._instance = ctypes.c_void_p(stream.handle), ctypes.c_void_p()

    def __enter__(self):
        assert attach().cuStreamBeginCapture_v2(self._stream, 0) == 0
        return self

    def __exit__(self, *exception):
        graph = ctypes.c_void_p()
        self.is_spoilt = attach().cuStreamEndCapture(self._stream, ctypes.byref(graph)) != 0
        if not self.is_spoilt:
            assert attach().cuGraphInstantiateWithFlags(ctypes.byref(self._instance), graph, ctypes.c_uint64()) == 0
            assert attach().cuGraphDestroy(graph) == 0

    def replay(self):
        assert not self.is_spoilt
        assert attach().cuGraphLaunch(self._instance, None) == 0

    def destroy(self):
        assert attach().cuGraphExecDestroy(self._instance) == 0
