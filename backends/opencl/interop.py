"""pyopencl's arrays and buffers, in whichever context they are. Importing this file imports pyopencl."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyopencl as cl
import pyopencl.array

from kernelgen._core.dtype import DType
from kernelgen._runtime.devices.device import Device, opencl
from kernelgen._runtime.devices.ndarray import Layout, NDArray
from kernelgen._runtime.interop.views import View, element_type, view_form
from kernelgen.backends.opencl.device import OpenCLDevice, device_of, whole_buffer


def _driver(device: Device) -> OpenCLDevice:
    driver = device._driver()
    assert isinstance(driver, OpenCLDevice)
    return driver


def _start(buffer: Any, offset: int) -> tuple[Any, int]:
    """In the whole buffer, since a part of a part cannot be made."""
    whole, start = (None, 0) if buffer is None else whole_buffer(buffer)
    return whole, start + offset


def _is_writable(buffer: Any) -> bool:
    return buffer is None or not buffer.flags & cl.mem_flags.READ_ONLY


def view_of_array(array: Any) -> View:
    queue, data = array.queue, array.base_data
    context = data.context if array.context is None else array.context
    device = device_of(context, context.devices[0] if queue is None else queue.device)
    if isinstance(data, cl.SVMPointer):
        data = data.as_buffer(context)
    elif data is not None and not isinstance(data, cl.Buffer):  # it is from a pool
        data = cl.Buffer.from_int_ptr(data.int_ptr)
    queues = () if queue is None else (None if _driver(device).is_own(queue) else queue,)
    form = view_form(device, element_type(array.dtype, "Array"), array.shape, array.strides, _is_writable(data))
    return View(form, *_start(data, array.offset), array, queues, array.events)


def view_of_handle(
    handle: int | None,
    offset: int,
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int],
    is_writable: bool,
    owner: object,
) -> View:
    buffer: Any = cl.Buffer.from_int_ptr(handle) if handle else None
    device = opencl() if buffer is None else device_of(buffer.context, buffer.context.devices[0])
    form = view_form(device, dtype, tuple(shape), tuple(strides), is_writable and _is_writable(buffer))
    return View(form, *_start(buffer, offset), owner)


def empty_like(array: Any, layout: Layout) -> Any:
    home = array.context if array.queue is None else array.queue
    return pyopencl.array.Array(home, layout.host_shape, layout.dtype.numpy(), allocator=array.allocator)


def as_array(shared: NDArray) -> Any:
    layout, driver = shared._layout, _driver(shared.device)
    driver.lend(shared._memory)
    return pyopencl.array.Array(driver.queue, layout.host_shape, layout.dtype.numpy(), data=shared._memory)
