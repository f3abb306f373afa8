"""Pointers to CUDA memory, and version 3 of `__cuda_array_interface__`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen._core import hooks
from kernelgen._core.dtype import DType
from kernelgen._runtime.devices.device import cuda
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen._runtime.devices.sharing import Queue, sharing_driver
from kernelgen._runtime.interop.views import View, element_type, view_form
from kernelgen.errors import ArgumentError, DeviceError

# In this interface and in DLPack.
LEGACY_STREAM = 1
# The memory of which any pointer is a part.
ADDRESS_SPACE = 0


def queue_of(stream: int) -> Queue:
    return None if stream in (0, LEGACY_STREAM) else stream


@functools.cache
def _backend() -> Any:
    cuda()._driver()  # says what to install, if pycuda or the driver is missing
    return hooks.cuda_interop()


def view_at(
    address: int,
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    is_writable: bool,
    owner: object,
    queues: tuple[Queue, ...],
) -> View:
    """The driver is asked whose the pointer is."""
    backend, shape = _backend(), tuple(shape)
    try:
        device = backend.device_of(0 if 0 in shape else address)
    except DeviceError as error:
        raise ArgumentError(f"The memory of this {type(owner).__name__} cannot be used. {error}") from None
    form = view_form(device, dtype, shape, None if strides is None else tuple(strides), is_writable)
    return View(form, ADDRESS_SPACE, address, owner, queues)


def view_through_interface(array: Any, interface: Any) -> View:
    subject = f"The __cuda_array_interface__ of this {type(array).__name__}"
    try:
        (address, is_read_only), stream, given = interface["data"], interface.get("stream"), interface.get("strides")
        address, dtype = operator.index(address or 0), np.dtype(interface["typestr"])
        shape = tuple(map(operator.index, interface["shape"]))
        strides = None if given is None else tuple(map(operator.index, given))
        if min(shape, default=0) < 0 or (strides is not None and len(strides) != len(shape)):
            raise ValueError(f"the shape {shape} and the strides {strides}")
        queues = () if stream is None else (queue_of(operator.index(stream)),)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ArgumentError(f"{subject} is malformed: {error!r}") from None
    if interface.get("mask") is not None:
        raise ArgumentError(f"{subject} has a mask, which a kernel would ignore.")
    if stream == 0:
        raise ArgumentError(f"{subject} has the stream 0, which is ambiguous. The default streams are 1 and 2.")
    return view_at(address, element_type(dtype, type(array).__name__), shape, strides, not is_read_only, array, queues)


def lent_address(array: NDArray) -> int:
    array._check_if_unread()
    driver = sharing_driver(array.device)
    driver.lend(array._memory)
    return driver.locate(array._memory)[1]


def interface_of(array: NDArray) -> dict[str, Any]:
    layout = array._layout
    if layout.dtype.scalar.is_small_float and layout.dtype.numpy().kind != "f":
        raise AttributeError("__cuda_array_interface__ cannot describe bfloat16. DLPack can.")
    address = lent_address(array) if layout.nbytes else 0
    return {
        "version": 3,
        "data": (address, not layout.is_writable),
        "typestr": layout.dtype.numpy().str,
        "shape": layout.host_shape,
        "strides": None,
        "stream": LEGACY_STREAM,
    }
