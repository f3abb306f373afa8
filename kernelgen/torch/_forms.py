"""Takes the tensors and floats out of a call's arguments and results, and puts them back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kernelgen._core.dtype import INT32, INT64
from kernelgen._jit.signature import (
    ArraySpec,
    Fixed,
    GroupSpec,
    Held,
    Scalar,
    Size,
    hold,
    is_group,
    map_group,
    regroup,
    watch_group,
)
from kernelgen._jit.state import on_host
from kernelgen._runtime.interop.libraries import PYTORCH, library_of, refuse_tangent
from kernelgen._runtime.interop.views import element_type
from kernelgen.errors import ArgumentError

_FLOATS, _FIXED = (float, torch.SymFloat), (int, bool, str, type(None))


def flatten(values: Iterable[Any], tensors: list[Any], floats: list[Any], roots: list[Any]) -> tuple[Any, ...]:
    """Describes some arguments, at every call. Their tensors, floats and other objects go to the lists.

    A tensor is `(dtype, shape, device, requires_grad)`, and an array of another library is its class.
    """
    described: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            refuse_tangent(value)
            tensors.append(value)
            described.append((value.dtype, value.shape, value.device, value.requires_grad))
        elif isinstance(value, _FLOATS):
            floats.append(float(value))
            described.append(float)
        elif type(value) in _FIXED:
            described.append(Fixed(type(value), value))
        elif isinstance(value, torch.SymInt):
            described.append(Fixed(int, int(value)))
        elif is_group(value):
            keys = tuple(value) if isinstance(value, dict) else None
            watch_group(type(value), keys, roots)
            items = flatten(value if keys is None else value.values(), tensors, floats, roots)
            described.append(GroupSpec(type(value), keys, items))
        else:
            described.append(type(value) if library_of(value) else hold(value, roots)._replace(key=None))
    return tuple(described)


def form_of(described: Any, name: str, axes: Mapping[int, str | None]) -> Any:
    """What a build depends on in an argument, as a trace takes it."""
    if type(described) is tuple:
        dtype, sizes, *_ = described
        symbolic = {axis % len(sizes): size for axis, size in axes.items() if -len(sizes) <= axis < len(sizes)}
        shape = tuple(
            Size(symbolic[d] or f"{name}.shape[{d}]", INT64 if isinstance(n, int) and n >= 2**31 else INT32)
            if d in symbolic and not (isinstance(n, int) and n == 1)  # which may be broadcast
            else int(n)
            for d, n in enumerate(sizes)
        )
        return ArraySpec(name, element_type(dtype, "Tensor"), shape, None, True)
    if isinstance(described, GroupSpec):
        return described._replace(items=tuple(form_of(*each, axes) for each in described.named(name)))
    if described is float:
        return Scalar(name, None)
    if isinstance(described, type):
        raise ArgumentError(f"An operator takes PyTorch's tensors, but {name} is a {described.__name__}.")
    return described


def passed_as(value: Any, like: Any, must_last: bool) -> Any:
    """A captured value as an operator takes it. What `must_last` until the backward pass is a copy."""
    if isinstance(value, float | np.floating | torch.Tensor):
        return float(value) if isinstance(value, np.floating) else value
    values = on_host(value)
    if must_last or not (values.flags.c_contiguous and values.flags.writeable and values.dtype.isnative):
        values = np.array(values, values.dtype.newbyteorder("="), order="C")
    return PYTORCH.wrap(values).to(like.device)


def restore_argument(form: Any, tensors: Iterator[Any], floats: Iterator[Any], roots: Sequence[Any]) -> Any:
    if (cls := type(form)) is ArraySpec or cls is Scalar:
        return next(tensors if cls is ArraySpec else floats)
    if cls is GroupSpec:
        return regroup(form, [restore_argument(item, tensors, floats, roots) for item in form.items])
    return roots[form.position] if cls is Held else form.value


def flatten_result(result: Any, tensors: list[Any]) -> Any:
    """What `assemble` takes. The tensors go to the list."""
    if type(result) is not torch.Tensor:
        if is_group(result):
            return map_group(result, lambda item: flatten_result(item, tensors))
        if isinstance(result, int | float | str | None):
            return Fixed(type(result), result)
    tensors.append(result)
    return len(tensors) - 1
