"""The kinds of array that a jitted function takes and gives back, and how two of them lie in memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernelgen._dtype import BFLOAT16
from kernelgen._runtime.host_memory import address_of
from kernelgen._runtime.ndarray import HostArray, NDArray
from kernelgen.errors import ArgumentError


class HostKind(NamedTuple):
    """How to pass between some library's arrays and NumPy's, without a copy."""

    view: Callable[[Any], HostArray]
    wrap: Callable[[HostArray], Any]


def _view_of_tensor(tensor: Any) -> HostArray:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError("This tensor requires a gradient, which would be lost. Pass tensor.detach().")
    try:
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(BFLOAT16.numpy())  # type: ignore[no-any-return]
        return tensor.numpy()  # type: ignore[no-any-return]
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"This tensor's memory cannot be used: {error}") from None


def _as_tensor(array: HostArray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _view_through_dlpack(array: Any) -> HostArray:
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"The memory of this {type(array).__name__} cannot be used: {error}") from None


NUMPY = HostKind(np.asarray, np.asarray)
_TORCH, _DLPACK = HostKind(_view_of_tensor, _as_tensor), HostKind(_view_through_dlpack, np.asarray)


@functools.lru_cache(maxsize=256)
def host_kind(cls: type) -> HostKind | None:
    """None if `cls` is not a kind of array."""
    if issubclass(cls, np.ndarray):
        if hasattr(cls, "filled"):
            raise ArgumentError("A kernel would ignore the mask of a masked array. Pass array.filled(value).")
        return NUMPY
    if (torch := sys.modules.get("torch")) and issubclass(cls, torch.Tensor):
        return _TORCH
    return _DLPACK if hasattr(cls, "__dlpack__") else None


def _on_host(value: Any) -> Any:
    """As a NumPy array, if it is an array on the host."""
    if isinstance(value, NDArray):
        return value._host_view() if value.device.kind == "cpu" else None
    return value if isinstance(value, np.ndarray) else None


def overlap(a: Any, b: Any, test: Callable[[Any, Any], bool] = np.may_share_memory) -> bool:
    if isinstance(a, NDArray) and isinstance(b, NDArray) and a.device.kind != "cpu":
        return a._memory is b._memory
    first, second = _on_host(a), _on_host(b)
    return first is not None and second is not None and test(first, second)


def coincide(a: Any, b: Any) -> bool:
    """Whether two arrays that overlap are the same elements."""
    first, second = _on_host(a), _on_host(b)
    if first is None:
        return bool(a._layout.is_like(b._layout))
    is_alike = (first.dtype, first.shape, first.strides) == (second.dtype, second.shape, second.strides)
    return is_alike and address_of(first) == address_of(second)


def copy_into(target: Any, output: Any) -> None:
    if isinstance(target, NDArray):
        target.copyfrom(output)
    elif isinstance(output, NDArray):
        output._read_into(target)
    else:
        np.copyto(target, output)
