"""What modules and our arrays do when they meet another library's. The runtime finds these by name."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from kernelgen._core import hooks
from kernelgen._runtime.calls import arguments
from kernelgen._runtime.calls.function import ModuleFunction
from kernelgen._runtime.devices.backend import CapturedQueue
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.host_memory import memory_of
from kernelgen._runtime.devices.ndarray import NDArray, _shared_layout, numpy_layout
from kernelgen._runtime.devices.sharing import sharing_driver
from kernelgen._runtime.interop.borrowing import host_copy, run_borrowed
from kernelgen._runtime.interop.cuda import interface_of, lent_address
from kernelgen._runtime.interop.dlpack import capsule_of
from kernelgen._runtime.interop.libraries import (
    BY_PROTOCOL,
    ArrayLibrary,
    is_under_torch_compile,
    library_of,
    outside_torch_compile,
)
from kernelgen._runtime.interop.views import View
from kernelgen.errors import ArgumentError, DeviceError

__all__ = ["capsule_of", "interface_of", "on_host", "run", "to_pycuda", "to_pyopencl", "view"]


def run(function: ModuleFunction, args: Sequence[Any]) -> None:
    if is_under_torch_compile():
        outside_torch_compile(run)(function, args)
        return
    program, kind = function._program, function._target.kind.device_kind
    passed = list(args)
    written: dict[int, ArrayLibrary] = {}
    device = None
    for position in function._arrays:
        if isinstance(given := args[position], NDArray):
            continue
        if (library := library_of(given)) is None:
            raise arguments.type_error(program, position, given, kind)
        seen = passed[position] = library.view(given)
        if isinstance(seen, View):
            device = device or seen.form.device
            if seen.form.device.kind != kind:
                label = arguments.label(program, position)
                raise ArgumentError(f"{label} is on {seen.form.device}, but the module runs on {kind}.")
        elif kind != "cpu":
            raise arguments.type_error(program, position, given, kind)
        if program.params[position] in program.outputs:
            written[position] = library
    if device:
        run_borrowed(device, passed, written, program.name, function.run)
    else:
        function.run(passed)
    for position, library in written.items():
        library.written(args[position])


def view(source: Any) -> NDArray:
    if (library := library_of(source)) is None:
        raise ArgumentError(
            f"A {type(source).__name__} has no memory to share. "
            "Give an array of pyopencl or pycuda, or one with __dlpack__ or __cuda_array_interface__."
        )
    seen = library.view(source)
    unusable = "Only an aligned, row-major array without gaps, of a dtype that kernels have, is usable as it lies."
    refusal = ArgumentError(f"This {type(source).__name__} cannot be shared. {unusable} Use nd.array, which copies.")
    if not isinstance(seen, View):
        if (layout := numpy_layout(seen.dtype, seen.shape, seen.flags.num)) is None:
            raise refusal
        return NDArray(layout, memory_of(seen))
    form = seen.form
    driver = sharing_driver(form.device)
    if (array := seen.as_array(driver)) is None:
        raise refusal
    homes = tuple(driver.identify(queue) for queue in seen.queues if queue is not None)
    for home in homes:
        if isinstance(home, CapturedQueue):
            reason = "a view's work goes to the device's own stream"
            raise DeviceError(f"kg.nd.view {home.refusal(reason, 'Pass the array itself.')}")
        driver.order(home, None)
    array._layout = _shared_layout(form.device, form.dtype, form.shape, form.is_writable, True, homes)
    if seen.events:
        driver.wait_for(seen.events)
    weakref.finalize(array, _give_back, form.device, seen.owner).atexit = False
    return array


def _give_back(device: Device, owner: object) -> None:
    """The owner is held until this returns, when no kernel still uses its memory."""
    with contextlib.suppress(DeviceError):
        sharing_driver(device).finish(None)


def on_host(source: Any) -> Any:
    """Another library's array as NumPy's, which is a copy if it is on a device. Anything else is left as it is."""
    library = library_of(source)
    converts_itself = hasattr(source, "__array__") and not hasattr(source, "__cuda_array_interface__")
    if library is None or (library is BY_PROTOCOL and converts_itself):
        return source
    seen = library.view(source)
    return host_copy(seen) if isinstance(seen, View) else seen


def _check_for(library: str, kind: str, array: NDArray) -> None:
    if array.device.kind != kind:
        raise ArgumentError(f"{library} shares only arrays on {kind}, and this one is on {array.device}.")
    if not array._layout.is_writable:
        raise ArgumentError(f"This array is read-only, and one of {library} cannot be.")


def to_pyopencl(array: NDArray) -> Any:
    _check_for("pyopencl", "opencl", array)
    array._check_if_unread()
    return hooks.opencl_interop().as_array(array)


def to_pycuda(array: NDArray) -> Any:
    _check_for("pycuda", "cuda", array)
    layout, address = array._layout, lent_address(array)
    from pycuda import gpuarray

    return gpuarray.GPUArray(layout.host_shape, layout.dtype.numpy(), base=array, gpudata=address)
