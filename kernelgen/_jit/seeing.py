"""NumPy as a traced function sees it: `np.zeros` and `np.array` know nothing of tensors, so others take their place.

No module is changed, and no source is needed. The function is copied, with globals and cells that give those others,
and so is each helper that it calls through them. Only what is called is replaced, so nothing else can tell.
"""

from __future__ import annotations

import builtins
import collections
import contextvars
import dis
import functools
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from kernelgen._jit.known import NeedsATensorError, by_numpy, known
from kernelgen._jit.mentions import DOTS
from kernelgen._jit.state import contents_of
from kernelgen.ops._making import MAKERS

# Tells from a function's globals whether it is the user's. None while NumPy is seen as it is.
sees_through: contextvars.ContextVar[Callable[[Any], bool] | None] = contextvars.ContextVar("kernelgen", default=None)
# Gives a function with its control flow rewritten, if it can. Such code asks for each thing that it calls by itself.
rewrites = contextvars.ContextVar[Callable[[FunctionType], FunctionType | None] | None]("kernelgen", default=None)

_NUMPYS_CALLABLES = (type(np.sum), np.ufunc, FunctionType, BuiltinFunctionType)
# A kernel's source would hold what was in the memory, and differ from run to run.
_CLEARED: dict[Any, Any] = {np.empty: np.zeros, np.empty_like: np.zeros_like}
_CALLED, _OPENED, _OTHER, _REBOUND = "called", "opened", "other", "rebound"

# What some code does with the global, cell or attribute of each name.
Roles = Mapping[str, set[str]]


def seen(callee: Any) -> Any:
    """What traced code calls in place of something."""
    cls = type(callee)
    if (is_users := sees_through.get()) is None:
        return callee
    if callee is np.ndarray:
        return _new_array
    if cls is np.ufunc or (cls in _NUMPYS_CALLABLES and _is_numpys(callee.__module__)):
        return functools.partial(_call, callee)
    if cls is BuiltinFunctionType and type(callee.__self__) is np.ndarray:
        return lambda *args, **options: known(callee(*args, **options), [callee.__self__, *args, *options.values()])
    if cls is MethodType:
        return MethodType(seen(callee.__func__), callee.__self__)
    if cls is functools.partial:
        return functools.partial(seen(callee.func), *callee.args, **callee.keywords)
    is_copied = cls is FunctionType and type(callee.__globals__) is dict and is_users(callee.__globals__)
    return ((rewrite := rewrites.get()) and rewrite(callee)) or _copied(callee) if is_copied else callee


def subscripted(value: Any) -> Any:
    """What traced code indexes in place of something."""
    is_a_maker = sees_through.get() and any(value is each for each in (np.mgrid, np.ogrid, np.r_, np.c_))
    return _Opened(value, {}) if is_a_maker else value


def _is_numpys(module: str | None) -> bool:
    parts = str(module).split(".")
    return parts[0] == "numpy" and not {"random", "ma", "testing"} & set(parts)


def _call(function: Any, /, *args: Any, **options: Any) -> Any:
    function = _CLEARED.get(function, function)
    try:
        return by_numpy(function, args, options)
    except NeedsATensorError:
        pass
    if (made := MAKERS[function](*args, **options) if function in MAKERS else None) is not None:
        return made
    return known(function(*args, **options), [*args, *options.values()])


def _new_array(shape: Any, dtype: Any = float, *more: Any, order: Any = "C", **options: Any) -> Any:
    if more or options:
        return np.ndarray(shape, dtype, *more, order=order, **options)  # type: ignore[misc]
    return _call(np.zeros, shape, dtype, order=order)


def _in_role(value: Any, name: str, roles: Roles) -> Any:
    is_users, role = sees_through.get(), roles.get(name)
    if role == {_CALLED}:
        # It is copied at the call, since it may lead back to this name.
        return (lambda *args, **options: seen(value)(*args, **options)) if type(value) is FunctionType else seen(value)
    if role != {_OPENED} or is_users is None:
        return value
    is_module = type(value) is ModuleType and (_is_numpys(value.__name__) or is_users(vars(value)))
    return _Opened(value, roles) if is_module else subscripted(value)


class _Opened:
    """A module, or something like `np.mgrid`."""

    def __init__(self, value: Any, roles: Roles) -> None:
        object.__setattr__(self, "held", (value, roles))

    def __getattribute__(self, name: str) -> Any:
        value, roles = object.__getattribute__(self, "held")
        return _in_role(getattr(value, name), name, roles)

    def __setattr__(self, name: str, new: Any) -> None:
        setattr(object.__getattribute__(self, "held")[0], name, new)

    def __getitem__(self, key: Any) -> Any:
        return _call(object.__getattribute__(self, "held")[0].__getitem__, key)


class _SeenGlobals(dict[str, Any]):
    """Python asks a subclass for each global as it is read. Its own entries are for tracebacks and imports."""

    def __init__(self, real: dict[str, Any], roles: Roles) -> None:
        def imported(*args: Any, **options: Any) -> Any:
            module = __import__(*args, **options)
            return _Opened(module, roles) if _is_numpys(module.__name__) else module

        given = real.get("__builtins__", builtins)
        super().__init__(real, __builtins__={**getattr(given, "__dict__", given), "__import__": imported})
        self._real, self._roles = real, roles

    def __getitem__(self, name: str) -> Any:
        return _in_role(self._real[name], name, self._roles)


def _copied(function: FunctionType) -> FunctionType:
    def cell_for(name: str, cell: CellType) -> CellType:
        return cell if (other := _in_role(value := contents_of(cell), name, roles)) is value else CellType(other)

    code = function.__code__
    roles = _roles(code)
    if _REBOUND in roles or "globals" in roles:  # Python would write to the copy of the globals
        return function
    closure = tuple(map(cell_for, code.co_freevars, function.__closure__ or ()))
    scope = _SeenGlobals(function.__globals__, roles)
    new = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


@functools.lru_cache(maxsize=4096)
def _roles(code: CodeType) -> Roles:
    """A name's role is told by the next larger expression that begins where it does."""
    roles = collections.defaultdict[str, set[str]](set)
    steps = [(step, at) for step in dis.get_instructions(code) if (at := step.positions) and step.opname != "PUSH_NULL"]
    for place, (step, at) in enumerate(steps):
        kind = step.opname
        if kind in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"):
            roles[_REBOUND if "GLOBAL" in kind else step.argval].add(_OTHER)
        elif kind in ("LOAD_GLOBAL", "LOAD_DEREF", *DOTS):
            around = [other for other, span in steps[place + 1 :] if span[::2] == at[::2] and span != at]
            outer = [other for other in around if other.positions == around[0].positions]
            is_opened = any(each.opname in (*DOTS, "BINARY_SUBSCR") or each.argrepr == "[]" for each in outer)
            is_called = any(each.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") for each in outer)
            roles[step.argval].add(_CALLED if is_called else _OPENED if is_opened else _OTHER)
        elif kind == "IMPORT_FROM":
            roles[step.argval].add(_CALLED)
    for inner in (_roles(each) for each in code.co_consts if isinstance(each, CodeType)):
        for name, role in inner.items():
            roles[name] |= role
    return dict(roles)
