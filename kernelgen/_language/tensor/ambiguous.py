"""Refuses the methods that NumPy and PyTorch both have, and read differently, in a function given PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kernelgen._core.origin import is_called_by_user, user_origin
from kernelgen._language.tensor import context
from kernelgen.errors import DefinitionError


def refuse_if_ambiguous(tensor: Any, method: str, args: Sequence[Any], options: Mapping[str, Any]) -> None:
    now = context.current()
    is_pytorchs = now.trace is not None and now.is_classic and is_called_by_user(depth=2)
    if is_pytorchs and (remedy := _remedy(tensor, method, args, options)):
        rule = f"An argument is PyTorch's, and PyTorch and NumPy disagree on what this .{method}() means."
        raise DefinitionError(user_origin(f"{tensor.name}.{method}").explain(rule, remedy))


def _remedy(tensor: Any, method: str, args: Sequence[Any], options: Mapping[str, Any]) -> str | None:
    if method in ("std", "var") and "ddof" not in options:
        return "Give ddof=1 for PyTorch's, or ddof=0 for NumPy's."
    if method in ("min", "max") and args and not options:
        return f"Write axis= for NumPy's values alone. PyTorch's also gives the indices, which are .arg{method}()."
    if method == "repeat" and "axis" not in options:
        return "Use kg.ops.tile for PyTorch's, or kg.ops.repeat for NumPy's."
    if method == "transpose" and len(args) == 2 and (tensor.ndim != 2 or tuple(args) not in _SWAPS):
        return "Use .swapaxes(a, b) for PyTorch's, or give NumPy's order of all the axes as one tuple."
    return None


# Of a matrix, where the two agree.
_SWAPS = ((1, 0), (-1, -2), (1, -2), (-1, 0))
