"""What `a += b` and its kin bind to `a`, in a jitted function."""

from __future__ import annotations

import dis
import functools
import sys
from types import FrameType
from typing import Any

import numpy as np

from kernelgen._core.dtype import BFLOAT16, FLOAT16, DType
from kernelgen._core.origin import user_frame
from kernelgen._language.tensor import context
from kernelgen._language.tensor.tensor import Tensor, aliases_of, unshared
from kernelgen._language.tensor.whole import held_type, is_array
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import converted
from kernelgen.ops._sizes import same, shape_of


def updated(old: Tensor, result: Any, symbol: str) -> Any:
    """`result` is that of the plain operator."""
    if not is_array(old):
        return result
    call = OpCall(symbol)
    if name := aliases_of(old).argument:
        call.refuse(
            f"This would change {name}, which belongs to the caller. A jitted function only reads its arguments.",
            f"{_plainly(call)} To update the caller's array, return the result and call with out=.",
        )
    new = _as_stored(call, result, held_type(old), shape_of(old))
    aliases_of(old).overwritten_at = call.origin
    return new


def _plainly(call: OpCall) -> str:
    return ("Leave out out=" if call.name == "out=" else f"Write `a = a {call.name[:-1]} b`") + " for a new array."


def _as_stored(call: OpCall, result: Any, dtype: DType, shape: tuple[Any, ...]) -> Tensor:
    tensor = call.tensor(result)
    source, target = (
        (FLOAT16 if each == BFLOAT16 else each).numpy() for each in (held_type(tensor).scalar, dtype.scalar)
    )
    plainly = _plainly(call)
    if not np.can_cast(source, target, "same_kind"):
        call.refuse(f"The result is {tensor.dtype}, which NumPy does not store in an array of {dtype}.", plainly)
    if tensor.ndim != len(shape):
        call.refuse(f"The result does not fit an array of the shape {shape}.", plainly)
    for size, wanted in zip(shape_of(tensor), shape, strict=True):
        if not same(size, wanted):
            call.require(size, "eq", wanted, "The result has a size of {0} where the array has {1}.")
    new = unshared(converted(call.unchanged(tensor), dtype))
    aliases_of(new).is_array = True
    return new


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
        call.refuse(
            "A tensor has no values yet, so it cannot be stored in a NumPy array that others may see.",
            "Write `a = a + b` or `a = np.add(a, b)`, and return the result.",
        )
    return _as_stored(call, compute(), held_type(call.tensor(array)), array.shape)
