"""Takes the tensors and floats out of a call's arguments and results, and puts them back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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


def flatten_argument(value: Any, name: str, axes: Any, tensors: list[Any], floats: list[Any], roots: list[Any]) -> Any:
    """What a build depends on in an argument. Its tensors, floats and other objects go to the lists."""
    if isinstance(value, torch.Tensor):
        refuse_tangent(value)
        tensors.append(value)
        symbolic = {axis % value.ndim: size for axis, size in axes.items() if -value.ndim <= axis < value.ndim}
        shape = tuple(
            Size(symbolic[d] or f"{name}.shape[{d}]", INT64 if isinstance(n, int) and n >= 2**31 else INT32)
            if d in symbolic and not (isinstance(n, int) and n == 1)  # which may be broadcast
            else int(n)
            for d, n in enumerate(value.shape)
        )
        return ArraySpec(name, element_type(value.dtype, value), shape, None, True)
    if isinstance(value, float | torch.SymFloat):
        floats.append(float(value))
        return float
    if is_group(value):
        group = map_group(value, lambda item: item)
        watch_group(group.cls, group.keys, roots)
        items = (flatten_argument(*each, axes, tensors, floats, roots) for each in group.named(name))
        return group._replace(items=tuple(items))
    value = int(value) if isinstance(value, torch.SymInt) else value
    if type(value) in (int, bool, str, type(None)):
        return Fixed(type(value), value)
    if library_of(value):
        raise ArgumentError(f"An operator takes PyTorch's tensors, but {name} is a {type(value).__name__}.")
    return hold(value, roots)._replace(key=None)


def passed_as(value: Any, like: Any, must_last: bool) -> Any:
    """A captured value as an operator takes it. What `must_last` until the backward pass is a copy."""
    if isinstance(value, float | np.floating | torch.Tensor):
        return float(value) if isinstance(value, np.floating) else value
    values = on_host(value)
    if must_last or not (values.flags.c_contiguous and values.flags.writeable and values.dtype.isnative):
        values = np.array(values, values.dtype.newbyteorder("="), order="C")
    return PYTORCH.wrap(values).to(like.device)


def with_scalars(form: Any, names: Iterator[str]) -> Any:
    """As a trace takes it."""
    if isinstance(form, GroupSpec):
        return form._replace(items=tuple(with_scalars(item, names) for item in form.items))
    return Scalar(next(names), None) if form is float else form


def restore_argument(form: Any, tensors: Iterator[Any], floats: Iterator[Any], roots: Sequence[Any]) -> Any:
    if isinstance(form, GroupSpec):
        return regroup(form, [restore_argument(item, tensors, floats, roots) for item in form.items])
    if isinstance(form, Held):
        return roots[form.position]
    return form.value if isinstance(form, Fixed) else next(floats if form is float else tensors)


def flatten_result(result: Any, tensors: list[Any]) -> Any:
    """What `assemble` takes. The tensors go to the list."""
    if is_group(result):
        return map_group(result, lambda item: flatten_result(item, tensors))
    if isinstance(result, int | float | str | None):
        return Fixed(type(result), result)
    tensors.append(result)
    return len(tensors) - 1
