"""How two arrays lie in memory, if each is NumPy's or ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen._runtime.devices.host_memory import address_of
from kernelgen._runtime.devices.ndarray import NDArray


def _on_host(value: Any) -> Any:
    """As a NumPy array, if it is an array on the host."""
    if isinstance(value, NDArray):
        return value._host_view() if value.device.kind == "cpu" else None
    return value if isinstance(value, np.ndarray) else None


def _place(array: NDArray) -> tuple[object, int]:
    return array.device._driver().locate(array._memory)


def overlap(a: Any, b: Any, test: Callable[[Any, Any], bool] = np.may_share_memory) -> bool:
    if isinstance(a, NDArray) and isinstance(b, NDArray) and a.device.kind != "cpu":
        if a._memory is b._memory or a.device is not b.device or not (a._layout.is_borrowed or b._layout.is_borrowed):
            return a._memory is b._memory
        (space, start), (other_space, other_start) = _place(a), _place(b)
        return space == other_space and -b._layout.nbytes < other_start - start < a._layout.nbytes
    first, second = _on_host(a), _on_host(b)
    return first is not None and second is not None and test(first, second)


def coincide(a: Any, b: Any) -> bool:
    """Whether two arrays that overlap are the same elements."""
    first, second = _on_host(a), _on_host(b)
    if first is None:
        return bool(a._layout.is_like(b._layout)) and _place(a) == _place(b)
    is_alike = (first.dtype, first.shape, first.strides) == (second.dtype, second.shape, second.strides)
    return is_alike and address_of(first) == address_of(second)


def copy_into(target: Any, output: Any) -> None:
    if isinstance(target, NDArray):
        target.copyfrom(output)
    elif isinstance(output, NDArray):
        output._read_into(target)
    else:
        np.copyto(target, output)
