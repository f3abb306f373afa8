"""Takes the tensors and floats out of a call's arguments and results, and puts them back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from kernelgen._dtype import INT32, INT64
from kernelgen._interop.libraries import refuse_tangent
from kernelgen._interop.views import element_type
from kernelgen._jit.signature import Array, Fixed, Group, Size, is_group, map_group, regroup
from kernelgen.errors import ArgumentError


def flatten_argument(value: Any, name: str, axes: Any, tensors: list[Any], floats: list[Any]) -> Any:
    """What a build depends on in an argument. Its tensors and floats go to the lists."""
    if isinstance(value, torch.Tensor):
        refuse_tangent(value)
        tensors.append(value)
        symbolic = {axis % value.ndim: size for axis, size in axes.items() if -value.ndim <= axis < value.ndim}
        shape = tuple(
            Size(symbolic[d] or f"{name}.shape[{d}]", INT64 if isinstance(n, int) and n >= 2**31 else INT32)
            if d in symbolic
            else int(n)
            for d, n in enumerate(value.shape)
        )
        return Array(name, element_type(value.dtype, value), shape, None)
    if isinstance(value, float | torch.SymFloat):
        floats.append(float(value))
        return float
    if is_group(value):
        group = map_group(value, lambda item: item)
        return group._replace(items=tuple(flatten_argument(*each, axes, tensors, floats) for each in group.named(name)))
    value = int(value) if isinstance(value, torch.SymInt) else value
    if getattr(value, "__hash__", None) is None:
        raise ArgumentError(
            f"An operator takes tensors, numbers and hashable values, but {name} is a {type(value).__name__}."
        )
    return Fixed(type(value), value)


def restore_argument(form: Any, tensors: Iterator[Any], floats: Iterator[Any]) -> Any:
    if isinstance(form, Group):
        return regroup(form, [restore_argument(item, tensors, floats) for item in form.items])
    return form.value if isinstance(form, Fixed) else next(floats if form is float else tensors)


def flatten_result(result: Any, tensors: list[Any]) -> Any:
    """What `assemble` takes. The tensors go to the list."""
    if is_group(result):
        return map_group(result, lambda item: flatten_result(item, tensors))
    if isinstance(result, int | float | str | None):
        return Fixed(type(result), result)
    tensors.append(result)
    return len(tensors) - 1
