"""What rewritten code calls in place of a function.

The user's own functions are rewritten in turn. Within a loop that is kept, or a test of data, any other must be known
to have no effect but its result, since Python runs it only once.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from kernelgen._core.dtype import BOOL
from kernelgen._core.ir import make
from kernelgen._core.origin import user_origin
from kernelgen._jit.flow import functions, loops
from kernelgen._jit.flow.branches import and_, branch, choice, not_, or_, require
from kernelgen._jit.flow.counted import as_plain, maker_of
from kernelgen._jit.flow.python_numbers import node_as
from kernelgen._jit.flow.rewriter import FlowSite, running_on
from kernelgen._jit.flow.scopes import as_traced, tracing
from kernelgen._jit.flow.values import Jump, is_an_array, is_traced, truth
from kernelgen._jit.seeing import seen
from kernelgen._language.tensor import context

_PURE_PACKAGES = {"kernelgen", "numpy", "math", "cmath", "itertools", "functools", "_functools", "copy", "ml_dtypes"}
_PURE_BUILTINS = """abs all any bin bool bytes chr complex dict divmod enumerate filter float format frozenset hash hex
    int isinstance issubclass iter len list map max min next oct ord pow range repr reversed round set slice sorted str
    sum tuple type zip""".split()  # noqa: SIM905
_NEW_CONTAINERS = (list, dict, set, SimpleNamespace, sorted, iter, zip, map, filter, enumerate, reversed)
# NumPy's that write to their first argument, or to something else.
_WRITING = {"copyto", "put", "place", "putmask", "fill_diagonal", "put_along_axis", "at"}
_OUTWARD = ("save", "load", "set", "from", "genfrom")
_IMMUTABLE = (str, bytes, tuple, int, float, complex, range, frozenset, slice, np.generic, np.dtype)
_READING_METHODS = {"get", "keys", "values", "items", "index", "count", "copy"}
_WRITING_METHODS = {"fill", "sort", "put", "partition", "resize", "setfield", "setflags", "byteswap", "tofile", "dump"}


def rewritten_function(function: FunctionType) -> FunctionType | None:
    """None unless it is the user's, and its source can be had."""
    scope, state = function.__globals__, tracing()
    is_users = type(scope) is dict and state.manner.is_users(scope)
    return running_on(state.runtime, function) if is_users and not context.is_in_element() else None


def callee(function: Any) -> Any:
    cls = type(function)
    if cls.__module__.startswith("numba.") and hasattr(function, "py_func"):
        return callee(function.py_func)
    if cls is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if cls is MethodType and type(function.__func__) is FunctionType:
        return MethodType(callee(function.__func__), function.__self__)
    if cls is FunctionType and (found := rewritten_function(function)):
        return found
    if type(method := vars(cls).get("__call__", cls.__call__)) is FunctionType and (
        found := rewritten_function(method)
    ):
        return MethodType(found, function)
    if cls is type or (cls is BuiltinFunctionType and isinstance(function.__self__, ModuleType)):
        if function in _OF_SEQUENCES:
            return functools.partial(_of_a_sequence, function)
        if special := functions.for_scalars(function):
            return special
    makes_an_object = isinstance(function, type) and (
        function in _NEW_CONTAINERS or type(inspect.getattr_static(function, "__init__")) is FunctionType
    )
    return functools.partial(_watched, function) if tracing().regions or makes_an_object else seen(function)


def iterable(function: Any) -> Any:
    """For a call that gives a loop its items."""

    def call(*args: Any, **options: Any) -> Any:
        if (maker := maker_of(function)) and (found := maker(*args, **options)):
            return found
        return as_traced(callee(function), *(as_plain(each, function) for each in args), **options)

    return call


def _watched(function: Any, /, *args: Any, **options: Any) -> Any:
    state, name = tracing(), str(getattr(function, "__name__", type(function).__name__))
    if isinstance(function, type) and (made := _instance(function, args, options)) is not None:
        return made
    for changed in _changed_by(function, name, args, options):
        state.note_effect(name, changed)
    if not _package(function).startswith("kernelgen"):
        args = tuple(callee(each) if type(each) in (FunctionType, MethodType) else each for each in args)
    result = as_traced(seen(function), *map(loops.consuming, args), **options)
    is_new = any(function is each for each in _NEW_CONTAINERS) or name == "copy" or _package(function) == "itertools"
    return state.note_made(result) if is_new and not any(result is each for each in args) else result


def _instance(cls: type, args: Any, options: Any) -> Any:
    """A new object of one of the user's classes, if making it has no other effect."""
    if issubclass(cls, BaseException) or (issubclass(cls, tuple) and hasattr(cls, "_make")):
        return as_traced(cls, *args, **options)
    start = getattr(cls, "__init__")  # noqa: B009
    if type(cls).__call__ is not type.__call__ or cls.__new__ is not object.__new__ or type(start) is not FunctionType:
        return None
    is_a_record = (
        dataclasses.is_dataclass(cls) and not hasattr(cls, "__post_init__") and start.__code__.co_filename == "<string>"
    )
    if (start := start if is_a_record else rewritten_function(start)) is None:
        return None
    start(made := tracing().note_made(object.__new__(cls)), *args, **options)
    return made


def _package(function: Any) -> str:
    return str(getattr(function, "__module__", None) or type(function).__module__).partition(".")[0]


def _changed_by(function: Any, name: str, args: Any, options: Any) -> list[Any]:
    """What a call may change, besides the tensors. None stands for anything at all."""
    owner, package = getattr(function, "__self__", None), _package(function)
    given = [
        *args[: name in _WRITING],
        options.get("out"),
        *args[function.nin if type(function) is np.ufunc else len(args) :],
    ]
    arrays = [x for each in given for x in (each if type(each) is tuple else [each]) if isinstance(x, np.ndarray)]
    if isinstance(owner, np.ndarray):
        return [*arrays, owner] if name in _WRITING_METHODS else arrays
    if type(function) is np.ufunc or isinstance(owner, (np.ufunc, *_IMMUTABLE)):
        return arrays
    if owner is not None and not isinstance(owner, ModuleType | type):
        is_a_container = isinstance(owner, list | dict | set)
        return [] if is_a_container and name in _READING_METHODS else [owner if is_a_container else None]
    is_outward = package == "numpy" and (name.startswith(_OUTWARD) or "random" in str(function.__module__))
    is_an_operator = getattr(operator, name, None) is function and not name.startswith(("i", "set", "del", "call"))
    is_pure = (
        package in _PURE_PACKAGES
        or (package == "builtins" and name in _PURE_BUILTINS)
        or is_an_operator
        or function is SimpleNamespace
    )
    return arrays if is_pure and not is_outward else [None]


_OF_SEQUENCES = (len, sum, min, max, any, all)


def _of_a_sequence(function: Any, /, *args: Any, **options: Any) -> Any:
    if function is len:
        return functions.length(*args, **options)
    if function in (min, max) and len(args) > 1:
        args = (args,)
    if not args or not set(options) <= {"key"}:
        return _watched(function, *args, **options)
    items, key = args[0], options.get("key")
    if not is_an_array(items):
        items = as_traced(list, loops.consuming(items)) if function not in (any, all) else items
    if function in (any, all) or is_traced(items) or (function is not sum and (key or any(map(is_traced, items)))):
        return fold(function, False, items, lambda item: item, lambda item: True, *args[1:], key=key)
    return as_traced(function, items, *args[1:])


def fold(
    function: Any,
    is_list: bool,
    items: Any,
    term: Callable[[Any], Any],
    is_kept: Callable[[Any], Any],
    *start: Any,
    key: Any = None,
) -> Any:
    """`function(term(item) for item in items if is_kept(item))`, as a loop."""
    if not any(function is each for each in _OF_SEQUENCES[1:]) or len(start) > (function is sum):
        terms: Iterable[Any] = (term(item) for item in as_traced(iter, items) if as_traced(bool, is_kept(item)))
        return callee(function)(list(terms) if is_list else terms, *start)
    total: Any = start[0] if start else function is all if function in (any, all) else 0
    best: Any = 0
    has_any: Any = False
    measure = key and callee(key)

    def each(item: Any) -> Jump | None:
        def take() -> None:
            nonlocal total, best, has_any
            if function is sum:
                total = total + term(item)
            elif function in (any, all):
                total = (or_ if function is any else and_)(total, lambda: truth(term(item)))
            elif measure:
                size = measure(value := term(item))
                is_better = or_(not_(has_any), lambda: size < best if function is min else size > best)
                (total, best), has_any = choice(is_better, lambda: (value, size), lambda: (total, best)), True
            else:
                value = term(item)
                total, has_any = choice(has_any, lambda: functions.extreme(function, total, value), lambda: value), True

        branch(is_kept(item), take, None, site)
        is_settled = function in (any, all) and total is (function is any) and not is_list
        return Jump(breaks=make.TRUE) if is_settled else None

    names = frozenset(
        ["total", "best", "has_any"] if measure else ["total", "has_any"] if function in (min, max) else ["total"]
    )
    site = FlowSite(user_origin("for"), names, names, names, names)
    loops.for_(items, each, site)
    if function in (min, max) and has_any is not True:
        if has_any is False or context.decide(node_as(has_any, BOOL)) is False:
            raise ValueError(f"{function.__name__}() arg is an empty sequence")
        require(has_any, f"Python raises ValueError here, as {function.__name__}() is given no items.")
    return total
