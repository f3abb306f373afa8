"""`total += x` in a jitted function, where `total` is an array of NumPy's own, which cannot hold a tensor.

If it has no other name and no view, binding a new tensor to its name has the same effect.
"""

from __future__ import annotations

import dis
import functools
import sys
from types import FrameType
from typing import Any

import numpy as np

from kernelgen._core.origin import user_frame
from kernelgen._language.tensor import context
from kernelgen._language.tensor.tensor import Tensor, memory_of
from kernelgen.ops._call import OpCall
from kernelgen.ops._creation import zeros
from kernelgen.ops._updates import store, writable


class _Probe:
    """Learns how many references the interpreter holds to an array that has one name, during `+=`."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: object, **options: Any) -> int:
        return sys.getrefcount(options["out"][0])


@functools.cache
def _references_of_one_name() -> Any:
    array: Any = np.zeros(1)
    array += _Probe()
    return array


def _rebinding(frame: FrameType) -> str:
    """The operator, if the frame is in a statement such as `name += x`, for a variable of its own."""
    later = (each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti)
    operation, store = next(later), next(each for each in later if each.opname != "EXTENDED_ARG")
    is_local = store.opname.startswith("STORE_FAST") or (
        store.opname == "STORE_DEREF" and store.argval in frame.f_code.co_cellvars
    )
    return operation.argrepr if operation.opname == "BINARY_OP" and is_local else ""


def updated_array(array: np.ndarray[Any, Any], references: int, compute: Any) -> Tensor:
    """For NumPy's own array on the left, as in `total = np.zeros(3); total += x`. It cannot hold the result."""
    symbol = _rebinding(user_frame(sys._getframe())) if context.stands_for_arrays() else ""
    call = OpCall(symbol or "out=")
    # The base of a view is held by the view, and by the call that counts.
    is_sole_view = array.base is None or (sys.getrefcount(array.base) == 2 and array.base.base is None)
    if not symbol or references > _references_of_one_name() or not is_sole_view:
        writable(call, array)  # which refuses it
    new = zeros(array.shape, array.dtype)
    memory_of(new).is_array = True
    store(call, new, compute())
    return new
