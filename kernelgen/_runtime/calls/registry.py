"""Python functions that programs call by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernelgen._core.ir.program import HostCall
from kernelgen.errors import ArgumentError

_functions: dict[str, Callable[..., Any]] = {}


def register_func(
    func_name: str | Callable[..., Any], f: Callable[..., Any] | None = None, override: bool = False
) -> Callable[..., Any]:
    """Makes a function available to `tir.call_packed`, under `func_name` or else its own name.

    Use it as `register_func("name", f)`, `@register_func("name")` or `@register_func`.
    """
    if callable(func_name):
        return register_func(getattr(func_name, "__name__", ""), func_name, override)
    name = func_name
    if not isinstance(name, str) or not name:
        raise ArgumentError(f'register_func needs a name, as in register_func("name", f), not {name!r}.')

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise ArgumentError(f"register_func({name!r}) needs a function, not {function!r}.")
        if override:
            _functions[name] = function
        elif _functions.setdefault(name, function) is not function:
            raise ArgumentError(f"A function is already registered as {name!r}. Pass override=True to replace it.")
        return function

    return register if f is None else register(f)


def get_global_func(name: str, allow_missing: bool = False) -> Callable[..., Any] | None:
    """The function that was registered under `name`. With `allow_missing`, None if there is none."""
    if name not in _functions and not allow_missing:
        raise ArgumentError(_missing(name))
    return _functions.get(name)


def registered_function(call: HostCall) -> Callable[..., Any]:
    if call.name not in _functions:
        raise ArgumentError(call.origin.explain(_missing(call.name)))
    return _functions[call.name]


def _missing(name: str) -> str:
    return f"No function is registered as {name!r}. Register one with kg.register_func({name!r}, f)."
