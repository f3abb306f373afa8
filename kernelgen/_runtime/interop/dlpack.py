"""DLPack capsules, with and without a version, in both directions."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np

from kernelgen._core import hooks
from kernelgen._core.dtype import DType
from kernelgen._runtime.devices.host_memory import address_of
from kernelgen._runtime.devices.ndarray import HostArray, NDArray, array
from kernelgen._runtime.devices.sharing import order_unless_captured, sharing_driver
from kernelgen._runtime.interop import cuda
from kernelgen._runtime.interop.views import View, array_at, element_type, row_major_strides
from kernelgen.errors import ArgumentError

# From dlpack.h.
_VERSION = (1, 0)
_CPU, _CUDA, _CUDA_HOST, _OPENCL, _ROCM_HOST, _CUDA_MANAGED = 1, 2, 3, 4, 11, 13
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_READ_ONLY, _IS_COPIED = 1, 2
# A capsule keeps the pointer to its name, so these must live for ever.
_USED_NAMES = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}
_NO_SYNCHRONISATION = -1

_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _DLTensor), ("context", c_void_p), ("deleter", _Deleter))
    major, flags = _VERSION[0], 0


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", _Deleter),
        ("flags", c_uint64),
        ("tensor", _DLTensor),
    )


def _contents(capsule: object) -> _Managed | _Versioned:
    name = _name_of(capsule)
    if name not in _USED_NAMES:
        raise BufferError(f"Its capsule is named {name!r}, so it has been used already or holds no tensor.")
    return (_Managed if name == b"dltensor" else _Versioned).from_address(_pointer_in(capsule, name))


class _Loan:
    """A tensor that has been taken out of its capsule. Its deleter is called when this is dropped."""

    def __init__(self, capsule: object) -> None:
        self.managed = managed = _contents(capsule)
        _rename(capsule, _USED_NAMES[_name_of(capsule)])
        if managed.deleter:
            weakref.finalize(self, managed.deleter, ctypes.addressof(managed)).atexit = False
        if managed.major != _VERSION[0]:
            raise BufferError(f"It gives version {managed.major} of DLPack, and kernelgen reads version 1.")


def _capsule_of(source: Any) -> object:
    # With no stream given, a producer makes CUDA's legacy default stream wait, which is ours.
    try:
        return source.__dlpack__(max_version=_VERSION, copy=False)
    except TypeError:  # it is from before versions
        return source.__dlpack__()


def view_through_dlpack(source: Any) -> HostArray | View:
    try:
        loan = _Loan(_capsule_of(source))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"This {type(source).__name__} cannot be shared: {error}") from None
    tensor, flags = loan.managed.tensor, loan.managed.flags
    family = next((name for name, code in _TYPE_CODES.items() if code == tensor.code), f"of code {tensor.code}, bits ")
    dtype = element_type(
        "bool" if (family, tensor.bits) == ("bool", 8) else f"{family}{tensor.bits}", type(source).__name__
    )
    # What is written to a copy would be lost.
    shape, is_writable = tuple(tensor.shape[: tensor.ndim]), not flags & (_READ_ONLY | _IS_COPIED)
    width = dtype.itemsize * tensor.lanes
    strides = [step * width for step in tensor.strides[: tensor.ndim]] if tensor.strides else None
    strides = strides or list(row_major_strides(shape, width))
    if tensor.lanes != 1:
        shape, strides = (*shape, tensor.lanes), [*strides, dtype.itemsize]
    address = (tensor.data or 0) + tensor.byte_offset
    if tensor.device_type in (_CPU, _CUDA_HOST, _ROCM_HOST):
        if 0 in shape:
            return np.empty(shape, dtype.numpy())
        return array_at(address, dtype.numpy(), shape, strides, is_writable, loan)
    if tensor.device_type in (_CUDA, _CUDA_MANAGED):
        return cuda.view_at(address, dtype, shape, strides, is_writable, loan, ())
    if tensor.device_type == _OPENCL:
        view: View = hooks.opencl_interop().view_of_handle(
            tensor.data, tensor.byte_offset, dtype, shape, strides, is_writable, loan
        )
        return view
    raise ArgumentError(
        f"This {type(source).__name__} is on a device of DLPack's type {tensor.device_type}. "
        "Memory is shared on the host, CUDA and OpenCL."
    )


def capsule_of(
    source: NDArray, stream: Any, max_version: Sequence[int] | None, dl_device: Any, copy: bool | None
) -> object:
    wanted = source.__dlpack_device__() if dl_device is None else tuple(map(int, dl_device))
    is_moved = wanted != source.__dlpack_device__()
    if is_moved and (wanted != (_CPU, 0) or copy is False):
        raise BufferError(f"An array on {source.device} can reach only the host, and only as a copy.")
    shared = array(source, "cpu" if is_moved else source.device) if is_moved or copy else source
    layout, dtype = shared._layout, shared._layout.dtype.scalar
    # NumPy makes the capsule, for a deleter that is not Python code and so can run at any time. It reads no element.
    stand_in = array_at(
        _handed_over(shared, stream),
        dtype.numpy() if dtype.is_complex else np.dtype(f"u{dtype.itemsize}"),
        layout.host_shape,
        None,
        layout.is_writable,
        shared,
    )
    capsule = stand_in.__dlpack__(**({} if max_version is None else {"max_version": max_version}))  # type: ignore[arg-type]
    managed = _contents(capsule)
    managed.tensor.device_type, managed.tensor.device_id = wanted
    managed.tensor.code = _type_code(dtype)
    if shared is not source:
        managed.flags |= _IS_COPIED
    return capsule


def _type_code(dtype: DType) -> int:
    return _TYPE_CODES[str(dtype).rstrip("0123456789")]


def _handed_over(shared: NDArray, stream: Any) -> int:
    """What a tensor has for its data, once the consumer's stream is sure to come after the work that is queued."""
    device = shared.device
    if device.kind not in ("cpu", "cuda", "opencl"):
        raise BufferError(f"Memory is shared on the host, CUDA and OpenCL, and this array is on {device}.")
    if stream not in (None, _NO_SYNCHRONISATION) and (device.kind != "cuda" or type(stream) is not int or stream < 1):
        raise BufferError(f"{stream!r} is not a stream of {device}.")
    shared._check_if_unread()
    if device.kind == "cpu":
        return address_of(shared._memory.bytes)
    driver = sharing_driver(device)
    if device.kind == "opencl":
        device.sync()
        driver.lend(shared._memory)
        return int(shared._memory.int_ptr)
    if stream not in (None, _NO_SYNCHRONISATION, cuda.LEGACY_STREAM):
        order_unless_captured(driver, None, driver.identify(stream))
    return cuda.lent_address(shared)
