"""Arrays in a device's memory."""

from __future__ import annotations

import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kernelgen._core import hooks
from kernelgen._core.dtype import DType, parse_dtype
from kernelgen._core.subclasses import refuse_subclass
from kernelgen._runtime.devices.backend import HostBytes, Memory
from kernelgen._runtime.devices.device import Device, cpu
from kernelgen._runtime.devices.device import device as find_device
from kernelgen._runtime.devices.faults import Unread
from kernelgen._runtime.devices.host_memory import aligned_empty
from kernelgen._runtime.devices.sharing import Queue, in_step_with
from kernelgen.errors import ArgumentError, DefinitionError, DeviceError

HostArray = np.ndarray[Any, np.dtype[Any]]


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """All that a call's checks need to know of an array. Compared by identity, which keeps calls cheap."""

    device: Device
    dtype: DType
    shape: tuple[int, ...]
    is_writable: bool
    # Whether it is another library's memory on a device.
    is_borrowed: bool = False
    # For `nd.view`'s arrays: the queues on which that library goes on using the memory.
    homes: tuple[Queue, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def host_shape(self) -> tuple[int, ...]:
        """NumPy sees the lanes of a vector type as one more axis."""
        return self.shape if self.dtype.lanes == 1 else (*self.shape, self.dtype.lanes)

    def is_like(self, other: Layout) -> bool:
        return (self.device, self.dtype, self.shape) == (other.device, other.dtype, other.shape)


# Arrays that are alike share one layout, and so share the plans of their calls.
_shared_layout = functools.lru_cache(maxsize=4096)(Layout)

# NPY_ARRAY_C_CONTIGUOUS with NPY_ARRAY_ALIGNED, and NPY_ARRAY_WRITEABLE.
_USABLE_IN_PLACE, _WRITABLE = 0x101, 0x400


@functools.lru_cache(maxsize=4096)
def numpy_layout(dtype: np.dtype[Any], shape: tuple[int, ...], flags: int) -> Layout | None:
    """The layout of a NumPy array with these `flags.num`, or None if kernels cannot use its memory."""
    if flags & _USABLE_IN_PLACE != _USABLE_IN_PLACE or not dtype.isnative:
        return None
    try:
        return _shared_layout(cpu(), parse_dtype(dtype), shape, bool(flags & _WRITABLE))
    except DefinitionError:
        return None


class NDArray:
    """A dense row-major array on a device. Made by `nd.array`, `nd.empty` or `nd.view`."""

    __slots__ = ("__weakref__", "_layout", "_memory", "_unread")

    def __init__(self, layout: Layout, memory: Memory) -> None:
        self._layout, self._memory = layout, memory
        # The flags of the calls that its values come from, while nobody has read those.
        self._unread: Unread | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return self._layout.shape

    @property
    def dtype(self) -> str:
        """The type of the elements, by name."""
        return str(self._layout.dtype)

    @property
    def device(self) -> Device:
        """Where its memory is."""
        return self._layout.device

    def numpy(self) -> HostArray:
        """A copy on the host, once all queued work has finished."""
        layout = self._layout
        return self._read_into(aligned_empty(layout.host_shape, layout.dtype.numpy(), layout.nbytes))

    def copyfrom(self, source: NDArray | ArrayLike) -> Self:
        """Fills this array from one of the same shape, casting its values to this dtype."""
        layout, driver = self._layout, self.device._driver()
        if not layout.is_writable:
            raise ArgumentError("This array is read-only, like the one that it was made from.")
        if isinstance(source, NDArray) and source._layout.is_like(layout):
            if layout.nbytes and source is not self:
                self._in_step(source._layout.homes, driver.copy, source._memory, layout.nbytes)
                self._unread = source._unread
            return self
        values = _host_array(source)
        if values.shape != layout.host_shape:
            raise ArgumentError(
                f"Values of shape {values.shape} cannot fill a {self.dtype} array of shape {self.shape}, "
                f"which needs the shape {layout.host_shape}."
            )
        if values.dtype.kind == "c" and not layout.dtype.is_complex:
            raise ArgumentError(f"In a {self.dtype} array, complex values would lose their imaginary parts.")
        if values.dtype == np.bool_:
            values = values.view(np.uint8)  # casting this makes every true byte a 1
        if values.size:
            self._in_step((), driver.write, _bytes_of(np.asarray(values, layout.dtype.numpy(), order="C")))
        self._unread = None
        return self

    def copyto(self, destination: NDArray | Device) -> NDArray:
        """Copies into another array, or into a new one on a device, and gives that array."""
        if isinstance(destination, Device):
            return array(self, destination)
        if not isinstance(destination, NDArray):
            raise ArgumentError(f"copyto takes an NDArray or a Device, not {type(destination).__name__}.")
        return destination.copyfrom(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        if copy is not False:
            return np.asarray(self.numpy(), dtype)
        if self.device.kind != "cpu":
            raise ValueError(f"An array on {self.device} cannot reach NumPy without a copy.")
        self._check_if_unread()
        view = self._host_view()
        if dtype is not None and np.dtype(dtype) != view.dtype:
            raise ValueError(f"A {self.dtype} array cannot become {np.dtype(dtype)} without a copy.")
        return view

    def to_pyopencl(self) -> Any:
        """A `pyopencl.array.Array` of the same memory, on this device's own context and queue."""
        return hooks.interop().to_pyopencl(self)

    def to_pycuda(self) -> Any:
        """A `pycuda.gpuarray.GPUArray` of the same memory, which keeps this array alive."""
        return hooks.interop().to_pycuda(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.kind != "cuda":
            raise AttributeError(f"An array on {self.device} has no __cuda_array_interface__.")
        interface: dict[str, Any] = hooks.interop().interface_of(self)
        return interface

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return hooks.interop().capsule_of(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.device_type, self.device.device_id

    def _read_into(self, result: HostArray) -> HostArray:
        """Fills an array of the same shape and type, in any memory order or byte order."""
        if not (result.flags.c_contiguous and result.dtype.isnative):
            np.copyto(result, self.numpy())
        elif result.size:
            self._in_step((), self.device._driver().read, _bytes_of(result))
        self._check()
        return result

    def _in_step(self, other_homes: tuple[Queue, ...], copy: Callable[..., None], *args: object) -> None:
        if homes := self._layout.homes + other_homes:
            with in_step_with(self.device, homes):
                copy(self._memory, *args)
        else:
            copy(self._memory, *args)

    def _check(self) -> None:
        """Raises if an index was out of range in a call of this thread, or in one that its values come from."""
        faults = self.device._faults
        if self._unread:
            faults.add(self._unread, are_own=False)
        self._unread = None
        faults.check()

    def _check_if_unread(self) -> None:
        """Before another library is given its memory, since that library's synchronisation would tell of nothing."""
        if self._unread:
            self._check()

    def _host_view(self) -> HostArray:
        layout = self._layout
        view: HostArray = self._memory.bytes[: layout.nbytes].view(layout.dtype.numpy()).reshape(layout.host_shape)
        view.flags.writeable = layout.is_writable
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.numpy(), self.shape, self.dtype, self.device)

    def __repr__(self) -> str:
        return f"NDArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __str__(self) -> str:
        return str(self.numpy())


def empty(shape: Iterable[Any] | int, dtype: DTypeLike = "float32", device: Device | str | None = None) -> NDArray:
    """An array whose values are undefined. The default device is `cpu(0)`."""
    where = cpu() if device is None else find_device(device)
    layout = _shared_layout(where, _element_type(dtype), _extents(shape), True)
    return NDArray(layout, allocate(where, layout.nbytes))


def array(source: NDArray | ArrayLike, device: Device | str | None = None) -> NDArray:
    """A copy of `source` with the same dtype. The default device is `cpu(0)`."""
    values = source if isinstance(source, NDArray) else _host_array(source)
    return empty(values.shape, values.dtype, device).copyfrom(values)


def view(source: Any) -> NDArray:
    """An array that shares the memory of another library's, and keeps it alive. It must be row-major and aligned."""
    shared: NDArray = source if isinstance(source, NDArray) else hooks.interop().view(source)
    return shared


def from_dlpack(source: Any) -> NDArray:
    """`view`, of an array that has `__dlpack__`."""
    if not hasattr(source, "__dlpack__"):
        raise ArgumentError(f"from_dlpack takes an array with a __dlpack__ method, not {type(source).__name__}.")
    return view(source)


def allocate(device: Device, nbytes: int) -> Memory:
    driver = device._driver()
    try:
        if nbytes > sys.maxsize // 2:
            raise DeviceError("That is more than can be addressed.")
        # Drivers refuse an allocation of no bytes.
        return driver.allocate(max(nbytes, 1))
    except DeviceError as error:
        raise DeviceError(f"{device} cannot allocate {nbytes:,} bytes. {error}") from None


def _restore(values: HostArray, shape: tuple[int, ...], dtype: str, device: Device) -> NDArray:
    return empty(shape, dtype, device).copyfrom(values)


def _bytes_of(contiguous: HostArray) -> HostBytes:
    return contiguous.reshape(-1).view(np.uint8)


def _host_array(source: NDArray | ArrayLike) -> HostArray:
    if not isinstance(source, np.ndarray | NDArray | list | tuple | numbers.Number):
        source = hooks.interop().on_host(source)
    refuse_subclass(source)
    try:
        values = np.asarray(source)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"This {type(source).__name__} is not an array of numbers: {error}") from None
    if values.dtype.kind not in "biufc" and values.dtype.name != "bfloat16":
        raise ArgumentError(f"Arrays hold booleans, integers, floats or complex numbers, not {values.dtype}.")
    return values


def _element_type(spec: object) -> DType:
    try:
        return parse_dtype(spec)
    except DefinitionError as error:
        raise ArgumentError(str(error)) from None


def _extents(shape: Any) -> tuple[int, ...]:
    def extent(entry: Any) -> int:
        is_whole_float = isinstance(entry, float | np.floating) and float(entry).is_integer()
        return int(entry) if is_whole_float else operator.index(entry)

    try:
        is_single = isinstance(shape, numbers.Number) or not isinstance(shape, Iterable)
        extents = tuple(map(extent, [shape] if is_single else shape))
        if min(extents, default=0) >= 0:
            return extents
    except (TypeError, DefinitionError):
        pass
    raise ArgumentError(f"An array's shape is made of known whole numbers from 0, which {shape!r} is not.")
