"""Each kind of array: how to see its memory, and how to make a result of the same kind. None is imported here."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgen._core import hooks
from kernelgen._core.dtype import BFLOAT16
from kernelgen._core.subclasses import refuse_subclass
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import HostArray, Layout
from kernelgen._runtime.interop import cuda
from kernelgen._runtime.interop.dlpack import view_through_dlpack
from kernelgen._runtime.interop.views import View, ViewForm, element_type, view_form
from kernelgen.errors import ArgumentError


@dataclass(frozen=True, slots=True, eq=False)
class ArrayLibrary:
    view: Callable[[Any], HostArray | View]
    # Gives a result on the host as its own kind of array.
    wrap: Callable[[HostArray], Any] = np.asarray
    # Makes a result on the device of one of its arrays, with that array's allocator.
    empty_like: Callable[[Any, Layout], Any] | None = None
    # Is told of an array that a kernel has written.
    written: Callable[[Any], None] = lambda array: None


def is_under_torch_compile() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()


def outside_torch_compile(function: Callable[..., Any]) -> Any:
    """Or it would trace kernelgen itself. This breaks its graph, which a custom operator does not."""
    return sys.modules["torch.compiler"].disable(function)


def refuse_tangent(tensor: Any) -> None:
    """PyTorch would take the derivative of a kernel's result to be zero."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(
            "This tensor carries a forward-mode gradient, as under torch.func.jvp, which would be lost. "
            "kg.torch.custom_op differentiates in reverse mode only, which torch.autograd.functional.jvp uses."
        )


def _view_of_tensor(tensor: Any) -> HostArray | View:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "This tensor requires a gradient, which would be lost. Pass tensor.detach(), or use kg.torch.custom_op."
        )
    refuse_tangent(tensor)
    try:
        if tensor.is_cuda and not torch.version.hip:
            return _view_of_cuda_tensor(torch, tensor)
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(BFLOAT16.numpy())  # type: ignore[no-any-return]
        return tensor.numpy()  # type: ignore[no-any-return]
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"This tensor's memory cannot be used: {error}") from None


def _view_of_cuda_tensor(torch: Any, tensor: Any) -> View:
    if tensor.is_neg() or tensor.is_conj():
        raise TypeError("It is negated or conjugated lazily. Pass tensor.resolve_neg().resolve_conj().")
    index = tensor.get_device()
    # `torch.cuda.current_stream` gives the same handle, inside an object that takes microseconds to make.
    queue = cuda.queue_of(torch._C._cuda_getCurrentRawStream(index))
    form = _form_of_tensor(index, tensor.dtype, tensor.shape, tensor.stride())
    return View(form, cuda.ADDRESS_SPACE, tensor.data_ptr(), tensor, (queue,))


@functools.lru_cache(maxsize=4096)
def _form_of_tensor(index: int, dtype: object, shape: tuple[int, ...], strides: tuple[int, ...]) -> ViewForm:
    own = element_type(str(dtype).removeprefix("torch."), "Tensor")
    return view_form(Device("cuda", index), own, tuple(shape), tuple(step * own.itemsize for step in strides), True)


def _as_tensor(array: HostArray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _empty_tensor(tensor: Any, layout: Layout) -> Any:
    return tensor.new_empty(layout.host_shape, dtype=getattr(sys.modules["torch"], _scalar_name(layout)))


@functools.lru_cache(maxsize=4096)
def _scalar_name(layout: Layout) -> str:
    return str(layout.dtype.scalar)


def _count_write(tensor: Any) -> None:
    """So that autograd notices if it had saved the old values."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def _view_of_gpuarray(array: Any) -> View:
    """pycuda has no current stream: it works on the default one."""
    dtype = element_type(array.dtype, "GPUArray")
    return cuda.view_at(int(array.gpudata or 0), dtype, array.shape, array.strides, True, array, (None,))


def _empty_gpuarray(array: Any, layout: Layout) -> Any:
    return sys.modules["pycuda.gpuarray"].empty(layout.host_shape, layout.dtype.numpy(), array.allocator)


def _empty_in_cupy(array: Any, layout: Layout) -> Any:
    with array.device:
        return sys.modules["cupy"].empty(layout.host_shape, layout.dtype.numpy())


def _view_by_protocol(array: Any) -> HostArray | View:
    """`__cuda_array_interface__` comes first, since it names the library's stream."""
    has_dlpack = hasattr(array, "__dlpack__")
    try:
        return cuda.view_through_interface(array, array.__cuda_array_interface__)
    except ArgumentError:
        if not has_dlpack or "V" not in str(array.__cuda_array_interface__.get("typestr")):
            raise
    except (AttributeError, RuntimeError, TypeError) as error:
        if not has_dlpack:
            raise ArgumentError(f"This {type(array).__name__} cannot be shared: {error}") from None
    return view_through_dlpack(array)


def _view_of_pyopencl(array: Any) -> View:
    view: View = hooks.opencl_interop().view_of_array(array)
    return view


def _empty_in_pyopencl(array: Any, layout: Layout) -> Any:
    return hooks.opencl_interop().empty_like(array, layout)


NUMPY, BY_PROTOCOL = ArrayLibrary(np.asarray), ArrayLibrary(_view_by_protocol)
PYTORCH = ArrayLibrary(_view_of_tensor, _as_tensor, _empty_tensor, _count_write)
_LIBRARIES = {
    ("torch", "Tensor"): PYTORCH,
    ("pyopencl.array", "Array"): ArrayLibrary(_view_of_pyopencl, empty_like=_empty_in_pyopencl),
    ("pycuda.gpuarray", "GPUArray"): ArrayLibrary(_view_of_gpuarray, empty_like=_empty_gpuarray),
    ("cupy", "ndarray"): ArrayLibrary(_view_by_protocol, empty_like=_empty_in_cupy),
}
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")


def library_of(value: object) -> ArrayLibrary | None:
    """None if the value is not an array. Ours count as another library's."""
    cls: type = type(value)
    if library := _library_of_class(cls):
        if library is NUMPY:
            refuse_subclass(value)
        return library
    return BY_PROTOCOL if any(name in getattr(value, "__dict__", ()) for name in _PROTOCOLS) else None


@functools.lru_cache(maxsize=256)
def _library_of_class(cls: type) -> ArrayLibrary | None:
    if issubclass(cls, np.ndarray):
        return NUMPY
    for (module, name), library in _LIBRARIES.items():
        if issubclass(cls, getattr(sys.modules.get(module), name, ())):
            return library
    return BY_PROTOCOL if any(hasattr(cls, name) for name in _PROTOCOLS) else None
