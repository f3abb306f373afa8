"""Another library's array on a device, in any layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernelgen._core.dtype import DType, parse_dtype
from kernelgen._runtime.devices.backend import Memory
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import HostArray, Layout, NDArray, _shared_layout, allocate
from kernelgen._runtime.devices.sharing import Queue, SharingDevice
from kernelgen.errors import ArgumentError, DefinitionError


@dataclass(frozen=True, slots=True, eq=False)
class ViewForm:
    """What views that are alike share, so that it is worked out once. Made by `view_form`, and compared by identity."""

    device: Device
    dtype: DType
    shape: tuple[int, ...]
    # In bytes.
    strides: tuple[int, ...]
    is_writable: bool
    # None if the strides are not row-major.
    dense: Layout | None
    nbytes: int


@functools.lru_cache(maxsize=4096)
def view_form(
    device: Device, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...] | None, is_writable: bool
) -> ViewForm:
    """Without strides it is row-major."""
    row_major = row_major_strides(shape, dtype.itemsize)
    steps = zip(shape, strides or row_major, row_major, strict=True)
    is_dense = 0 in shape or all(size == 1 or stride == dense for size, stride, dense in steps)
    layout = _shared_layout(device, dtype, shape, is_writable, True)
    return ViewForm(
        device, dtype, shape, strides or row_major, is_writable, layout if is_dense else None, layout.nbytes
    )


@dataclass(slots=True, eq=False)
class View:
    form: ViewForm
    # The first element is `offset` bytes into `memory`.
    memory: Memory
    offset: int
    # Keeps the memory alive.
    owner: Any
    # Where its library queues its work, or nothing if that is not known.
    queues: tuple[Queue, ...] = ()
    # pyopencl's list of the writes that may not have finished.
    events: list[Any] | None = None

    def transposed(self, order: Sequence[int]) -> View:
        form = self.form
        shape, strides = (tuple(each[d] for d in order) for each in (form.shape, form.strides))
        return replace(self, form=view_form(form.device, form.dtype, shape, strides, form.is_writable))

    def as_array(self, driver: SharingDevice) -> NDArray | None:
        """None if kernels cannot use it as it lies. The array does not keep the owner alive."""
        form, offset = self.form, self.offset
        if form.dense is None:
            return None
        if not form.nbytes:
            return NDArray(form.dense, allocate(form.device, 0))
        return None if offset % driver.alignment else NDArray(form.dense, driver.part(self.memory, offset, form.nbytes))

    def shares_memory(self, other: View) -> bool:
        driver = self.form.device._driver()
        places = [driver.locate(view.memory) for view in (self, other)]
        if places[0][0] != places[1][0] or not (self.form.nbytes and other.form.nbytes):
            return False
        # NumPy looks only at addresses here, and wants them not to be zero.
        a, b = (
            array_at(start + view.offset + 1, np.dtype(f"V{form.dtype.itemsize}"), form.shape, form.strides)
            for view, form, (_, start) in zip((self, other), (self.form, other.form), places, strict=True)
        )
        return np.shares_memory(a, b)


def row_major_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[d + 1 :]) for d in range(len(shape)))


def array_at(
    address: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    is_writable: bool = True,
    owner: object = None,
) -> HostArray:
    """A NumPy array that keeps `owner` alive. If the address is not the host's, nothing may read it."""
    interface = {
        "version": 3,
        "data": (address, not is_writable),
        "typestr": dtype.str,
        "shape": tuple(shape),
        "strides": strides and tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


@functools.lru_cache(maxsize=256)
def element_type(spec: Hashable, kind_of_array: str) -> DType:
    """Of an array on a device, which no NumPy can convert first."""
    try:
        if isinstance(spec, np.dtype) and not spec.isnative:
            raise DefinitionError
        return parse_dtype(spec)
    except DefinitionError:
        raise ArgumentError(
            f"This {kind_of_array} has the dtype {spec}. "
            "Kernels take booleans, integers, floats of up to 64 bits and complex pairs, in the machine's byte order."
        ) from None
