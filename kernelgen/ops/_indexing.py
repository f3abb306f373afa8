"""Slices, and reads at indices that are data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from kernelgen import te
from kernelgen._core.ir import make
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import PrimExpr, expr_of, value_of, value_type
from kernelgen._language.tensor.looping import known
from kernelgen._language.tensor.scalars import Element
from kernelgen._language.tensor.tensor import Tensor, unshared
from kernelgen._language.tensor.whole import Whole, constant_array, has_dimensions, held_type, is_array, selects_many
from kernelgen.errors import DefinitionError
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import where
from kernelgen.ops._masks import Masked, unmasked
from kernelgen.ops._shapes import moveaxis, ravel
from kernelgen.ops._sizes import (
    Shape,
    Size,
    broadcast_read,
    ceildiv,
    greatest,
    index,
    is_known,
    least,
    replaced,
    same,
    shape_of,
    simplest,
    tidy,
)

_EVERYTHING = slice(None)


class _IndexError(DefinitionError, IndexError):
    """Also an IndexError, as from NumPy."""


def index_tensor(call: OpCall, indices: object) -> Tensor:
    if isinstance(indices, list | tuple) and not indices:
        indices = np.zeros(0, np.int32)
    tensor = call.tensor(indices)
    if types.type_of(tensor).is_bool:
        call.refuse("A mask cannot be an index here, as the result's shape would depend on data.", "Use kg.ops.where.")
    if not types.type_of(tensor).is_integer:
        call.refuse(f"Indices must be integers, not {tensor.dtype}.")
    return tensor


def _require_inside(call: OpCall, positions: Sequence[Size], axis: int, size: Size) -> None:
    for given in positions:
        rule = f"The index {given} is out of range for axis {axis}."
        if is_known(given, size) and not -size <= given < size:
            call.refuse(rule, kind=_IndexError)
        call.require(given, "lt", size, rule)
        call.require(given, "ge", -size, rule)


def _extremes(indices: object) -> list[int]:
    """Of the indices that a jitted function has as numbers. NumPy checks those even if nothing reads the result."""
    if isinstance(indices, list | tuple):
        found = [each for item in indices for each in _extremes(item)]
        return [min(found), max(found)] if found else []
    if isinstance(indices, np.ndarray | np.integer | int | range) and context.stands_for_arrays():
        return [int(pick(indices)) for pick in (np.min, np.max) if np.size(indices)]
    return []


def from_the_end(position: Any, size: Size) -> Any:
    """A negative position counts from the end. One that is still out of range is caught where it is read."""
    if is_known(position):
        return position + size if position < 0 else position
    dtype = types.type_of(position)
    if dtype.kind == "uint":
        return position
    if (node := index(position)).is_pure and simplest(make.op("ge", node, 0)) is make.TRUE:
        return position
    wide = position.astype(types.common(dtype, types.type_of(size)))
    return te.if_then_else(wide < 0, wide + size, wide)


def _traced_integer(value: Any) -> PrimExpr | None:
    """A scalar of a jitted function, such as a loop's index or an element of an array, that can be an index."""
    is_integer = isinstance(value, Whole) and not value.ndim and held_type(value).is_integer
    return PrimExpr(expr_of(value)) if is_integer and context.stands_for_arrays() else None


def _step(call: OpCall, step: Any) -> tuple[Size, bool]:
    """And whether it is positive."""
    if (traced := _traced_integer(step)) is None:
        number = 1 if step is None else call.integer(step, "The step of a slice")
        if number == 0:
            call.refuse("The step of a slice cannot be zero.")
        return number, number > 0
    size = tidy(value_of(known(index(traced), "step")))
    if simplest(make.op("lt", index(size), 0)) is make.TRUE:
        return size, False
    call.require(
        size, "gt", 0, "The step of this slice is {0}. One that is not known before the call must be positive."
    )
    return tidy(greatest(size, 1)), True


def _span(call: OpCall, part: slice, size: Size, shape: Shape) -> tuple[Size, Size, Size]:
    """The start, step and length of a slice."""

    def given(end: Any) -> Size:
        if (traced := _traced_integer(end)) is not None:
            return tidy(traced) if index(traced).is_pure else traced
        return None if end is None else call.size(end, "The end of a slice")

    (step, is_forward), ends = _step(call, part.step), [given(part.start), given(part.stop)]
    if is_known(size, step, *(end for end in ends if end is not None)):
        picked = range(size)[ends[0] : ends[1] : step]
        return (picked.start if picked else 0), (step if len(picked) > 1 else 1), len(picked)

    def position(end: Size, default: Size, limit: Callable[[Size], Size]) -> Size:
        # An end is limited on one side only: past the other, the slice is empty anyway.
        if end is None:
            return default
        if is_known(end) and abs(end) >= value_type(index(size)).limits[1]:  # how exporters say "to the end"
            return limit(size if end > 0 else -1)
        if index(end).is_pure:
            return limit(from_the_end(end, size))
        inside = greatest(least(from_the_end(end.astype("int64"), size), size), is_forward - 1)
        return limit(value_of(known(index(inside), "end")))  # its limits are those of the memory for what follows

    if is_forward:
        start = position(ends[0], 0, lambda end: greatest(end, 0))
        distance = position(ends[1], size, lambda end: least(end, size)) - start
    else:
        start = position(ends[0], size - 1, lambda end: least(end, size - 1))
        distance = start - position(ends[1], -1, lambda end: greatest(end, -1))
    return (
        tidy(start, shape),
        step,
        tidy(greatest(ceildiv(tidy(distance, shape), step if is_forward else -step), 0), shape),
    )


def _is_mask(part: Any) -> bool:
    return isinstance(part, Whole) and held_type(part).is_bool


def _axes_taken(part: Any) -> int:
    return 0 if part is None or part is Ellipsis else part.ndim if _is_mask(part) or _is_known_mask(part) else 1


def _spelled_out(call: OpCall, key: Sequence[Any], rank: int) -> list[Any]:
    """The key with a part for each axis. An ellipsis stays, with no axis of its own, since it separates arrays."""
    ellipses = [position for position, part in enumerate(key) if part is Ellipsis]
    missing = rank - sum(map(_axes_taken, key))
    if len(ellipses) > 1 or missing < 0:
        call.refuse("An index may hold one ellipsis." if missing >= 0 else f"{rank - missing} indices are too many.")
    place = ellipses[0] if ellipses else len(key)
    return [*key[:place], *[_EVERYTHING] * missing, *key[place:]]


def _require_fit(call: OpCall, mask: Sequence[Size], shape: Shape, first: int) -> None:
    for axis, size in enumerate(mask, first):
        call.require(size, "eq", shape[axis], f"A mask of {{0}} elements does not fit axis {axis}, which has {{1}}.")


def _is_known_mask(part: Any) -> bool:
    return type(part) is np.ndarray and part.dtype == bool and part.ndim > 0


def without_known_masks(call: OpCall, x: Tensor, key: Sequence[Any]) -> list[Any]:
    """With a part for each axis, and the positions that a mask picks where its values are known."""
    key = [constant_array(part) for part in key]
    key = [np.array(p) if type(p) is list and p and all(isinstance(b, bool | np.bool_) for b in p) else p for p in key]
    parts: list[Any] = []
    for part in _spelled_out(call, key, x.ndim):
        if _is_known_mask(part):
            _require_fit(call, part.shape, shape_of(x), sum(map(_axes_taken, parts)))
        is_beside_arrays = _is_mask(part) and context.stands_for_arrays() and sum(map(bool, map(np.ndim, key))) > 1
        if is_beside_arrays and not _is_known_mask(part):
            _require_fit(call, shape_of(call.tensor(part)), shape_of(x), sum(map(_axes_taken, parts)))
        parts += np.nonzero(part) if is_beside_arrays or _is_known_mask(part) else [part]
    return parts


def masked_part(x: Tensor, parts: Sequence[Any]) -> tuple[Tensor, Tensor, int] | None:
    """If a mask is the only array in a key: the view that the other parts give, the mask, and its first axis there."""
    arrays = [k for k, part in enumerate(parts) if _is_mask(part) or has_dimensions(part)]
    if arrays and all(isinstance(parts[k], Masked) and not _is_mask(parts[k]) for k in arrays):
        return _at_masked_indices(x, parts, arrays)
    if not (context.stands_for_arrays() and len(arrays) == 1 and _is_mask(parts[place := arrays[0]])):
        return None
    call, before = OpCall("slice"), parts[:place]
    mask, axis = call.tensor(parts[place]), sum(part is None or isinstance(part, slice) for part in before)
    _require_fit(call, shape_of(mask), shape_of(call.tensor(x)), sum(map(_axes_taken, before)))
    part = select(x, [*before, *[_EVERYTHING] * mask.ndim, *parts[place + 1 :]], is_target=True)
    picking = [k for k, each in enumerate(parts) if k == place or not selects_many(each)]
    if picking[-1] - picking[0] >= len(picking):  # NumPy then puts the picked axis first
        part, axis = moveaxis(part, range(axis, axis + mask.ndim), range(mask.ndim)), 0
    return part, call.unchanged(mask), axis


def _at_masked_indices(x: Tensor, parts: Sequence[Any], arrays: list[int]) -> tuple[Tensor, Tensor, int] | None:
    """`x[i[m], j[m]]` is `x[i, j][m]`, where the indices that the mask leaves out do not matter."""
    picking = [k for k, part in enumerate(parts) if k in arrays or not selects_many(part)]
    are_vectors = all(parts[k].ndim == 1 and held_type(parts[k]).is_integer for k in arrays)
    if not (are_vectors and picking[-1] < len(picking) and (found := unmasked([parts[k] for k in arrays]))):
        return None
    mask, fulls = found[0].mask, dict(zip(arrays, found[1], strict=True))
    key = [where(mask, fulls[k], 0) if k in fulls else part for k, part in enumerate(parts)]
    return select(x, key, is_target=True), mask, 0


def select(x: Tensor, key: Sequence[Any], is_target: bool = False) -> Tensor:
    """`x[key]`, by NumPy's rules. The target of an assignment is a view, whatever the key."""
    call = OpCall("slice")
    old = shape_of(call.tensor(x))
    parts = without_known_masks(call, x, key)
    if found := masked_part(x, parts):
        return cast(Tensor, Masked(*found))  # which stands for one
    shape: list[Size] = []
    # For each axis of x: a position, a tensor of them, or the result's axis with a start and a step.
    sources: list[Any] = []
    # The parts that pick positions, and how many axes of the result come before each.
    picking: dict[int, int] = {}
    for place, part in enumerate(parts):
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            start, step, length = _span(call, part, old[len(sources)], old)
            sources.append((len(shape), start, step))
            shape.append(length)
        elif part is not Ellipsis:
            picking[place] = len(shape)
            sources.append(_positions(call, part, len(sources), old[len(sources)]))
    block = call.broadcast(*(shape_of(source) for source in sources if isinstance(source, Tensor)))
    is_scalar = not shape and not any(part is Ellipsis for part in key)
    is_copy = any(isinstance(part, np.ndarray) or (isinstance(part, Whole) and is_array(part)) for part in parts)
    call.gives_a_view = is_target or not (block or is_scalar or is_copy)
    are_adjacent = bool(picking) and max(picking) - min(picking) < len(picking)
    first = picking[min(picking)] if are_adjacent else 0
    is_whole = not picking and len(shape) == x.ndim and all(map(same, shape, old))
    if is_whole and all(same(start, 0) and same(step, 1) for _, start, step in sources):
        return x if call.gives_a_view else unshared(x)

    def element(*i: Any) -> Any:
        picked, rest = i[first : first + len(block)], i[:first] + i[first + len(block) :]

        def position(source: Any, size: Size) -> Any:
            if isinstance(source, tuple):
                return rest[source[0]] * source[2] + source[1]
            return from_the_end(broadcast_read(source, picked), size) if isinstance(source, Tensor) else source

        return x(*map(position, sources, old))

    if is_scalar and not (block or is_target) and any(isinstance(part, Element) for part in parts):
        return cast(Tensor, Element(expr_of(element())))  # whatever reads it checks its indices
    return call.compute([*shape[:first], *block, *shape[first:]], element)


def _positions(call: OpCall, part: Any, axis: int, size: Size) -> Any:
    if (traced := _traced_integer(part)) is not None:
        part = traced
    if isinstance(part, PrimExpr) and not expr_of(part).is_pure and types.type_of(part).is_integer:
        return from_the_end(part, size)
    if isinstance(part, Whole) or selects_many(part):
        chosen = index_tensor(call, part)
        _require_inside(call, _extremes(part), axis, size)
        return chosen
    if isinstance(part, bool | np.bool_):
        call.refuse("An index cannot be a bool.")
    given = call.size(part[()] if isinstance(part, np.ndarray) else part, "An index")
    _require_inside(call, [given], axis, size)
    return tidy(from_the_end(given, size))


_MODES: dict[str, Callable[[Any, Size], Any]] = {
    "raise": from_the_end,
    "wrap": lambda position, size: position.astype("int64") % size,
    "clip": lambda position, size: te.max(te.min(position.astype("int64"), size - 1), 0),
}


def take(x: object, indices: object, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    """The elements at `indices` along an axis, or of the flattened tensor.

    An index out of range is an error at the next synchronisation, unless `mode` is "wrap" or "clip".
    """
    call = OpCall("take")
    tensor = call.tensor(ravel(x) if axis is None else x)
    chosen, d = index_tensor(call, indices), call.axis(axis or 0, tensor.ndim)
    shape, place = shape_of(tensor), _MODES[call.choice(mode, _MODES, "The mode")]
    _require_inside(call, _extremes(indices) if mode == "raise" else (), d, shape[d])
    end = d + chosen.ndim
    return call.compute(
        replaced(shape, d, *shape_of(chosen)), lambda *i: tensor(*i[:d], place(chosen(*i[d:end]), shape[d]), *i[end:])
    )


def take_along_axis(x: object, indices: object, axis: int | None = -1) -> Tensor:
    """For each place in `indices`, the element that it names along `axis`. The other axes are broadcast."""
    call = OpCall("take_along_axis")
    tensor = call.tensor(ravel(x) if axis is None else x)
    chosen, d = index_tensor(call, indices), call.axis(axis or 0, tensor.ndim)
    if chosen.ndim != tensor.ndim:
        call.refuse("The tensor and the indices must have the same number of dimensions.")
    old = shape_of(tensor)
    _require_inside(call, _extremes(indices), d, old[d])
    shape = call.broadcast(replaced(old, d, 1), shape_of(chosen))

    def element(*i: Any) -> Any:
        others = [0 if same(size, 1) else j for size, j in zip(old, i, strict=True)]
        return tensor(*replaced(others, d, from_the_end(broadcast_read(chosen, i), old[d])))

    return call.compute(shape, element)
