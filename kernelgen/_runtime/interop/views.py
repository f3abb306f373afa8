"""Another library's array on a device, in any layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.dtype import DType, parse_dtype
from kernelgen._runtime.devices.backend import Memory
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import HostArray, Layout, NDArray, _shared_layout, allocate
from kernelgen._runtime.devices.sharing import Queue, SharingDevice
from kernelgen.errors import ArgumentError, DefinitionError


class View(NamedTuple):
    device: Device
    # The first element is `offset` bytes into `memory`. Strides are in bytes too.
    memory: Memory
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_writable: bool
    # Keeps the memory alive.
    owner: Any
    # Where its library queues its work, or nothing if that is not known.
    queues: tuple[Queue, ...] = ()
    # pyopencl's list of the writes that may not have finished.
    events: list[Any] | None = None

    @property
    def is_dense(self) -> bool:
        return _dense_layout(self.device, self.dtype, self.shape, self.strides, self.is_writable) is not None

    def transposed(self, order: Sequence[int]) -> View:
        return self._replace(shape=tuple(self.shape[d] for d in order), strides=tuple(self.strides[d] for d in order))

    def as_array(self, driver: SharingDevice) -> NDArray | None:
        """None if kernels cannot use it as it lies. The array does not keep the owner alive."""
        device, memory, offset, dtype, shape, strides, is_writable, *_ = self
        if (dense := _dense_layout(device, dtype, shape, strides, is_writable)) is None:
            return None
        layout, nbytes = dense
        if not nbytes:
            return NDArray(layout, allocate(device, 0))
        return None if offset % driver.alignment else NDArray(layout, driver.part(memory, offset, nbytes))

    def shares_memory(self, other: View) -> bool:
        places = [view.device._driver().locate(view.memory) for view in (self, other)]
        if places[0][0] != places[1][0] or 0 in (*self.shape, *other.shape):
            return False
        # NumPy looks only at addresses here, and wants them not to be zero.
        a, b = (
            array_at(start + view.offset + 1, np.dtype(f"V{view.dtype.itemsize}"), view.shape, view.strides)
            for view, (_, start) in zip((self, other), places, strict=True)
        )
        return np.shares_memory(a, b)


@functools.lru_cache(maxsize=4096)
def row_major_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[d + 1 :]) for d in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def _dense_layout(
    device: Device, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], is_writable: bool
) -> tuple[Layout, int] | None:
    """With its size in bytes, or None if these strides are not row-major."""
    steps = zip(shape, strides, row_major_strides(shape, dtype.itemsize), strict=True)
    if 0 not in shape and any(size != 1 and stride != dense for size, stride, dense in steps):
        return None
    layout = _shared_layout(device, dtype, shape, is_writable, True)
    return layout, layout.nbytes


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
            "Kernels take booleans, integers and floats of up to 64 bits, in the machine's byte order."
        ) from None
