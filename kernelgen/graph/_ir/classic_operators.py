"""The operators of `kg.ops` as functions of expressions, which also take the classic arguments."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from kernelgen import ops
from kernelgen._core.origin import attributed_to, user_origin
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen.errors import DefinitionError
from kernelgen.graph._ir.expr import Call, Constant, call, divide
from kernelgen.graph._ir.operator import Operator, map_leaves
from kernelgen.ops._call import listed

Operators = dict[str, Callable[..., Any]]

# Classic keywords, with the position or the name that each has in `kg.ops`.
_POSITIONS = {"data": 0, "lhs": 0, "rhs": 1}
_NAMES = {"a_min": "min", "a_max": "max", "select_last_index": "last", "alpha": "negative_slope"}


def lifted(define: Callable[..., Any]) -> Callable[..., Any]:
    own = list(inspect.signature(define).parameters)
    names = _NAMES | {old: own[position] for old, position in _POSITIONS.items() if position < len(own)}
    names = {old: new for old, new in names.items() if old not in own and new in own}

    @functools.wraps(define)
    def apply(*args: Any, **options: Any) -> Call:
        args, options = map_leaves((args, options), Constant, NDArray)
        return call(define, *args, **{names.get(name, name): value for name, value in options.items()})

    return apply


def operators_of(module: ModuleType, classic: Mapping[str, Callable[..., Any]]) -> Operators:
    """Each `classic` function stands in front of the module's of that name, if there is one."""
    plain = {name: lifted(each) for name in module.__all__ if callable(each := getattr(module, name))}
    family = f"{module.__name__}.".removeprefix("kernelgen.ops.")
    return plain | {name: _either(family + name, function, plain.get(name)) for name, function in classic.items()}


def _either(name: str, classic: Callable[..., Any], plain: Callable[..., Any] | None) -> Callable[..., Any]:
    """A call is classic, unless it names a parameter of `plain` that `classic` lacks, or has been given by position."""
    own, others = Operator(classic, name), inspect.signature(plain).parameters.keys() if plain else set[str]()
    names = list(inspect.signature(classic).parameters)

    @functools.wraps(classic)
    def apply(*args: Any, **options: Any) -> Any:
        if plain and (options.keys() - names[len(args) :]) & others:
            return plain(*args, **options)
        args, options = map_leaves((args, options), Constant, NDArray)
        own.bind(args, options, origin := user_origin(name))
        with attributed_to(origin):
            return classic(*args, **options)

    return apply


def reshape(data: Any, newshape: Any, allowzero: bool = False) -> Call:
    """As in NumPy, but 0 keeps a size, -2 keeps the rest, -3 joins two, and -4 splits one into the next two."""
    sizes = listed(newshape)
    has_codes = any(isinstance(size, int) and (size < -1 or (size == 0 and not allowzero)) for size in sizes)
    return call(_reshape, data, sizes, allowzero) if has_codes else call(ops.reshape, data, sizes)


def _reshape(x: Any, codes: Sequence[Any], allowzero: bool) -> Any:
    try:
        return ops.reshape(x, list(_decoded(list(x.shape), list(codes), allowzero)))
    except IndexError:
        raise DefinitionError(user_origin("reshape").explain(f"{codes} does not suit the shape {x.shape}.")) from None


def _decoded(old: list[Any], codes: list[Any], allowzero: bool) -> Iterator[Any]:
    while codes:
        size = codes.pop(0)
        code = size if isinstance(size, int) else 1
        if code == 0 and not allowzero:
            yield old.pop(0)
        elif code == -2:
            yield from old
            old = []
        elif code == -3:
            yield old.pop(0) * old.pop(0)
        elif code == -4:
            whole, first, second = old.pop(0), codes.pop(0), codes.pop(0)
            yield from (whole // second if first == -1 else first, whole // first if second == -1 else second)
        else:
            del old[:1]
            yield size


def expand_dims(data: Any, axis: Any, num_newaxis: int = 1) -> Call:
    """With `num_newaxis` axes of size 1 at `axis`."""
    return call(ops.expand_dims, data, axis if num_newaxis == 1 else new_axes(axis, num_newaxis))


def new_axes(axis: int, count: int) -> tuple[int, ...]:
    return tuple(range(axis, axis + count) if axis >= 0 else range(axis, axis - count, -1))


def other_axes(axis: Any, rank: int) -> tuple[int, ...]:
    excluded = [operator.index(each) % rank for each in listed(axis)]
    return tuple(d for d in range(rank) if d not in excluded)


def strided_slice(
    data: Any, begin: Any, end: Any, strides: Any = None, axes: Any = None, slice_mode: str = "end"
) -> Call:
    """`data[begin:end:strides]` along the first axes, or along `axes`. In the mode "size", `end` holds lengths."""
    bounds = [_numbers(each) for each in (begin, end, strides, axes)]
    return call(sliced, data, *bounds, slice_mode)


def _numbers(given: Any) -> Any:
    return given._values.tolist() if isinstance(given, Constant) else given


def sliced(a: Any, begin: Any, end: Any, strides: Any = None, axes: Any = None, slice_mode: str = "end") -> Any:
    def item(values: Any, k: int) -> Any:
        return values[k] if values is not None and k < len(values) else None

    key = [slice(None)] * a.ndim
    for k, axis in enumerate(range(a.ndim) if axes is None else axes):
        start, stop, step = item(begin, k), item(end, k), item(strides, k)
        if slice_mode == "size":
            stop, step = None if stop is None or stop < 0 else (start or 0) + stop, None
        key[axis] = slice(start, stop, step)
    return a[tuple(key)]


def _reduction(define: Callable[..., Any]) -> Callable[..., Call]:
    @functools.wraps(define, assigned=("__name__",))
    def all_but(x: Any, axis: Any, keepdims: bool) -> Any:
        return define(x, other_axes(axis, x.ndim), keepdims=keepdims)

    def reduce(data: Any, axis: Any = None, keepdims: bool = False, exclude: bool = False) -> Call:
        """Over `axis`, or with `exclude` over all the other axes."""
        if not isinstance(keepdims, int | np.bool_ | np.integer | None):
            rule = f"The third argument is keepdims, and not {keepdims!r}. Give a type as dtype=."
            raise DefinitionError(user_origin("reduction").explain(rule))
        if exclude and axis is not None:
            return call(all_but, data, axis, keepdims)
        return call(define, data, axis, keepdims=keepdims)

    del all_but.__wrapped__
    return reduce


def tensor_operators() -> Operators:
    reductions = {name: _reduction(getattr(ops, name)) for name in ("sum", "prod", "mean", "max", "min", "all", "any")}
    shapes = {function.__name__: function for function in (reshape, expand_dims, strided_slice)}
    found = operators_of(ops, reductions | shapes)
    found["variance"] = found.pop("var")
    return found | {"cast": found["astype"], "divide": lifted(divide)}
