"""NumPy's functions and methods that change their first argument."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kernelgen._core.dtype import BOOL, DType
from kernelgen._language.tensor.expression import whole_operation
from kernelgen._language.tensor.tensor import Tensor, unshared
from kernelgen._language.tensor.whole import Whole, as_tensor, has_dimensions, held_type
from kernelgen.ops._call import OpCall
from kernelgen.ops._creation import arange
from kernelgen.ops._elementwise import asarray, converted, is_scalar
from kernelgen.ops._indexing import masked_part, select, take, without_known_masks
from kernelgen.ops._scans import cumsum
from kernelgen.ops._shapes import expand_dims, reshape, reshaped
from kernelgen.ops._sizes import flatten, holds, least, product, same, shape_of
from kernelgen.ops._sorting import sort
from kernelgen.ops._updates import assign, fill, require_cast, stored_as, writable, write

WRITERS: dict[str, Callable[..., None]] = {}


def _writer(function: Callable[..., None]) -> Callable[..., None]:
    WRITERS[function.__name__.lstrip("_")] = function
    return function


class FlatIterator(Whole):
    """`x.flat`: the elements in row-major order, which can be written however they lie in memory."""

    def __init__(self, array: Whole) -> None:
        call = OpCall("flat", gives_a_view=True)
        tensor = call.tensor(array)
        self._view = reshaped(call, tensor, [product(shape_of(tensor))])

    @property
    def name(self) -> str:
        return self._view.name

    @property
    def _type(self) -> DType:
        return held_type(self._view)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._view.shape

    def _as_tensor(self) -> Tensor:
        return unshared(self._view)

    def _compared(self, name: str, other: object) -> Any:
        return whole_operation(name)(self, other)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self._view)))

    def __getitem__(self, indices: Any) -> Any:
        return self._as_tensor()[indices]

    def __setitem__(self, indices: Any, value: Any) -> None:
        call = OpCall("flat")
        x = writable(call, self._view)
        key = without_known_masks(call, x, [indices])
        if found := masked_part(x, key):
            _place(x, found[1], value)
        else:
            part = select(x, key, is_target=True)
            _cycle(call, part, value, lambda *i: flatten(i, shape_of(part)))


def _cycle(call: OpCall, x: Tensor, values: Any, position: Callable[..., Any], where: Any = None) -> None:
    """Writes the value at a position, where too few values are repeated."""
    values = reshape(asarray(stored_as(call, values, held_type(x))), -1)
    [count] = shape_of(values)
    if not holds(count, "eq", 0):
        write(call, x, lambda *i: values(0 if same(count, 1) else position(*i) % count), where)


def _mask_for(call: OpCall, x: Tensor, mask: Any) -> Tensor:
    return reshape(converted(call.tensor(mask), BOOL), shape_of(x))


@_writer
def _fill(a: Any, value: Any) -> None:
    call = OpCall("fill")
    if has_dimensions(value):
        call.refuse("The value must be a scalar.")
    fill(call, writable(call, a), value)


@_writer
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    call = OpCall("np.copyto")
    x, src = writable(call, dst), src if is_scalar(src) else call.tensor(src)
    require_cast(call, src, held_type(x), casting)
    fill(call, x, src, where)


@_writer
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    call = OpCall("np.fill_diagonal", gives_a_view=True)
    x = call.tensor(writable(call, a))
    if x.ndim < 2 or wrap:
        call.refuse("The array must have at least two dimensions, and wrap= must be False.")
    shape = shape_of(x)
    for size in shape[1:] if x.ndim > 2 else ():
        call.agree(size, shape[0], "The sizes")
    _cycle(call, call.compute([least(*shape[:2])], lambda i: x(*[i] * x.ndim)), val, lambda i: i)


@_writer
def _putmask(a: Any, mask: Any, values: Any) -> None:
    call = OpCall("np.putmask")
    x = writable(call, a)
    if isinstance(values, Whole | np.ndarray):
        require_cast(call, values, held_type(x), "safe")
    _cycle(call, x, values, lambda *i: flatten(i, shape_of(x)), _mask_for(call, x, mask))


@_writer
def _place(arr: Any, mask: Any, vals: Any) -> None:
    call = OpCall("np.place")
    x = writable(call, arr)
    chosen = _mask_for(call, x, mask)
    counts = cumsum(reshape(chosen, -1))
    _cycle(call, x, vals, lambda *i: counts(flatten(i, shape_of(x))) - 1, chosen)


@_writer
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    flat = FlatIterator(writable(OpCall("np.put"), a))
    flat[ind if mode == "raise" else take(arange(flat.shape[0]), ind, mode=mode)] = v


@_writer
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    call = OpCall("np.put_along_axis")
    x, chosen = writable(call, arr), call.tensor(indices)
    if axis is None or chosen.ndim != x.ndim:
        call.refuse("Give an axis, and indices with as many dimensions as the array.", "For no axis, use np.put.")
    key = [expand_dims(arange(n), [e for e in range(x.ndim) if e != d]) for d, n in enumerate(shape_of(x))]
    key[call.axis(axis, x.ndim)] = chosen
    assign(x, key, values)


def sort_in_place(a: Whole, axis: int = -1, kind: object = None, *, stable: object = None) -> None:
    call = OpCall("sort")
    fill(call, writable(call, a), sort(as_tensor(a), axis))
