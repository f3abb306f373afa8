"""Writes to the arrays of a jitted function: `x[key] = value`, `+=` and its kin, `out=`, and `np.add.at`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelgen import te
from kernelgen._core.dtype import BFLOAT16, BOOL, FLOAT16, DType
from kernelgen._core.ir.expr import Fault
from kernelgen._core.ir.walk import mentions
from kernelgen._language.tensor import context, promote
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, index_of
from kernelgen._language.tensor.memory import ArrayView
from kernelgen._language.tensor.tensor import Tensor, buffer_of, memory_of, producer_of, tensor_of, view_in
from kernelgen._language.tensor.whole import Whole, as_tensor, has_dimensions, held_type, is_array
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import astype, converted, is_scalar
from kernelgen.ops._indexing import masked_part, select, without_known_masks
from kernelgen.ops._masks import Masked
from kernelgen.ops._promotion import kind_of
from kernelgen.ops._scans import cumsum
from kernelgen.ops._shapes import ravel
from kernelgen.ops._sizes import Shape, broadcast_read, flatten, product, same, same_shape, shape_of

# An element, or a condition, for each point of the array that is written.
OfPoint = Callable[..., Any]

_COMBINATIONS = {"add": "add", "subtract": "add", "multiply": "mul", "minimum": "min", "maximum": "max"}
_OF_BOOLS = {"add": "max", "logical_or": "max", "bitwise_or": "max", "maximum": "max"}
_OF_BOOLS |= {"multiply": "min", "logical_and": "min", "bitwise_and": "min", "minimum": "min"}


def writable(call: OpCall, array: object) -> Tensor:
    if not isinstance(array, Whole):
        call.refuse(
            "A tensor has no values yet, so it cannot be stored in this NumPy array.",
            "Make the array a tensor first, with kg.ops.copy, or pass it as an argument.",
        )
    if not context.stands_for_arrays():
        remedy = "Make a new one with te.update, or with kg.ops.where, concatenate, pad or scatter."
        call.refuse("Outside kg.jit, a tensor cannot be changed once it is defined.", remedy)
    if not is_array(array):
        call.refuse("For NumPy this is a scalar, which cannot be changed.")
    tensor = as_tensor(array)
    if (view := view_in(tensor)) and not view.is_writable:
        call.refuse("This view is read-only, as it is in NumPy.", "Write to a copy, or to the array that it is of.")
    if protection := memory_of(tensor).protection:
        call.refuse(protection, "Pass it as an argument, or write to a copy.")
    return tensor


def write(call: OpCall, x: Tensor, value: OfPoint, where: OfPoint | None = None, combine: str | None = None) -> None:
    """Gives the memory of `x` its next values. `value` and `where` see those from before."""
    memory, view, shape = memory_of(x), view_in(x), shape_of(x)
    whole, dtype = tensor_of(memory.buffer), types.type_of(x)
    order = list(range(x.ndim)) if view is None else _order_in_memory(view)

    def point(i: Sequence[Any]) -> list[Any]:
        return [i[order.index(d)] for d in range(x.ndim)]

    def place(*i: Any) -> list[Any]:
        assert view is not None
        return list(map(PrimExpr, view.at([index_of(each, "An index") for each in point(i)])))

    def element(*i: Any) -> Any:
        new = types.cast(value(*point(i)), dtype)
        if view is None or not view.part:
            return new
        old = te.const(0, whole.dtype) if combine else whole(*place(*i))
        return te.complex(new, old.imag) if view.part == "real" else te.complex(old.real, new)

    is_all = view is None or view.indices == tuple(view.axes[d] for d in order)
    extents = [shape[d] for d in order]
    if is_all and same_shape(extents, shape_of(whole)) and combine is None:
        chosen = element if where is None else lambda *i: te.if_then_else(where(*point(i)), element(*i), whole(*i))
        new = call.compute(extents, chosen, whole.name)
    elif any(same(size, 0) for size in shape):
        return
    else:
        inside = None if where is None else lambda *i: where(*point(i))
        new = call.guard(te.update(whole, extents, element, place if view else None, inside, combine, whole.name))
    producer_of(new).requirements += view.requirements if view else ()
    memory.replace(buffer_of(new))


def _order_in_memory(view: ArrayView) -> list[int]:
    """The axes of a view, the outermost first. Where data may name an element twice, their order is what counts."""
    axes, indices = list(range(len(view.axes))), view.indices
    if any(not index.is_pure and mentions(index, view.axes) for index in indices):
        return axes
    return sorted(axes, key=lambda d: next((k for k, i in enumerate(indices) if mentions(i, {view.axes[d]})), d))


def stored_as(call: OpCall, value: Any, dtype: DType) -> Any:
    """A scalar or a tensor. Numbers and lists are converted as by an assignment, which refuses what does not fit."""
    if isinstance(value, ExprLike):
        return value if is_scalar(value) else call.tensor(value)
    if promote.number(value) is not None:
        cell = np.empty(1, dtype.numpy())
        cell[0] = value
        return cell[0]
    if isinstance(value, list | tuple) and all(promote.number(item) is not None for item in value):
        value = np.array(value, dtype.numpy())
    return call.tensor(value)


def spread(call: OpCall, value: Any, shape: Shape) -> OfPoint:
    """A scalar or a tensor, broadcast as by an assignment, which drops leading axes of size 1."""
    if not isinstance(value, Tensor):
        return lambda *i: value
    extra = max(value.ndim - len(shape), 0)
    call.broadcast_to(shape_of(value), (*[1] * extra, *shape), "The value")
    return lambda *i: broadcast_read(value, (*[0] * extra, *i))


def fill(call: OpCall, x: Tensor, value: Any, where: Any = True) -> None:
    """`x[...] = value`, perhaps only in some places."""
    shape, value = shape_of(x), stored_as(call, value, types.type_of(x))
    element = spread(call, value, shape)
    if where is not True:
        write(call, x, element, spread(call, stored_as(call, where, BOOL), shape))
    elif isinstance(value, Tensor) and _are_the_same_elements(value, x):
        return  # as in the last step of `x[1:] += y`
    elif isinstance(value, Tensor) and view_in(x) is None and same_shape(shape_of(value), shape):
        memory_of(x).replace(buffer_of(converted(call.unchanged(value), types.type_of(x))))
    else:
        write(call, x, element)


def _are_the_same_elements(a: Tensor, b: Tensor) -> bool:
    first, second = view_in(a), view_in(b)
    if memory_of(a) is not memory_of(b) or first is None or second is None:
        return memory_of(a) is memory_of(b) and first is second
    return (first.shape, first.part) == (second.shape, second.part) and first.at(second.axes) == second.indices


def assign(array: Whole, key: Sequence[Any], value: Any) -> None:
    """`array[key] = value`."""
    call = OpCall("assignment")
    x, key = writable(call, array), without_known_masks(call, as_tensor(array), key)
    if found := masked_part(x, key):
        _assign_masked(call, *found, value)
        return
    part = select(x, key, is_target=True)
    if not part.ndim and has_dimensions(value) and not any(each is Ellipsis for each in key):
        call.refuse("One element cannot take an array.", "Pick one element of the value, as with [0].")
    fill(call, part, value)


def _assign_masked(call: OpCall, part: Tensor, mask: Tensor, axis: int, value: Any, combine: str | None = None) -> None:
    """No size is read back: each element that is picked finds its own value."""
    target, shape, end = Masked(part, mask, axis), shape_of(part), axis + mask.ndim
    value = value if isinstance(value, Masked) else stored_as(call, value, types.type_of(part))
    if (full := target.beside(value)) is not None:
        write(call, part, spread(call, full, shape), lambda *i: mask(*i[axis:end]), combine)
        return
    values, counts = call.tensor(value), cumsum(ravel(mask))
    length = shape_of(values)[end - len(shape) - 1]
    element = spread(call, values, (*shape[:axis], length, *shape[end:]))
    misfit = PrimExpr(Fault(f"{call.origin} has more or fewer values than its mask picks elements.", BOOL, []))

    def own(*i: Any) -> Any:
        return element(*i[:axis], te.min(counts(flatten(i[axis:end], shape_of(mask))), length) - 1, *i[end:])

    def is_picked(*i: Any) -> Any:
        fits = te.any(counts(product(shape_of(mask)) - 1) == length, te.const(length) == 1)
        return te.if_then_else(fits, mask(*i[axis:end]), misfit)

    write(call, part, own, is_picked, combine)


def require_cast(call: OpCall, value: Any, dtype: DType, casting: Any = "same_kind") -> None:
    kind, target = kind_of(value), _numpy_type(dtype)
    source = _numpy_type(kind) if isinstance(kind, DType) else np.result_type(kind(0), target)
    if not np.can_cast(source, target, casting):
        call.refuse(f"The result is {source}, which NumPy does not store in an array of {dtype}.", "Use .astype.")


def _numpy_type(dtype: DType) -> Any:
    return (FLOAT16 if dtype.scalar == BFLOAT16 else dtype.scalar).numpy()


def store(call: OpCall, out: Any, result: Any, where: Any = True, casting: Any = "same_kind") -> Any:
    """What `out=` does with a result."""
    if isinstance(out, Masked) and where is True and (full := out.beside(result)) is not None:
        store(call, out.full, full, casting=casting)
        return out
    x = writable(call, out)
    require_cast(call, result, types.type_of(x), casting)
    if np.ndim(result) > x.ndim:
        call.refuse(f"The result does not fit an array of the shape {shape_of(x)}.")
    fill(call, x, result, where)
    return out


def updated(old: Whole, result: Any, symbol: str) -> Any:
    """What `old += x` gives. `result` is that of the plain operator."""
    return store(OpCall(symbol), old, result) if is_array(old) else result


def at(ufunc: np.ufunc, array: Any, indices: Any, values: Any = None) -> None:
    """`ufunc.at`, in which every update of an element counts."""
    call, name = OpCall(f"np.{ufunc.__name__}.at"), ufunc.__name__
    x = writable(call, array)
    dtype, key = held_type(x), without_known_masks(call, x, indices if isinstance(indices, tuple) else (indices,))
    operands = (
        [] if values is None else [values if is_scalar(values) or isinstance(values, Masked) else call.tensor(values)]
    )
    masked = masked_part(x, key)
    if (masked and not any(isinstance(part, Masked) for part in key)) or not any(
        map(has_dimensions, key)
    ):  # then no element is named twice
        assign(x, key, ufunc(x[tuple(key)], *operands))
        return
    if (combine := (_OF_BOOLS if dtype.is_bool else _COMBINATIONS).get(name)) is None:
        call.refuse("On tensors, only add, subtract, multiply, minimum and maximum have .at.", "Write a loop.")
    if combine != "add" and (dtype.is_complex or memory_of(x).first.dtype.is_complex):
        call.refuse("For complex numbers and their parts, only add and subtract have .at.", "Write a loop.")
    require_cast(call, operands[0], dtype, "safe" if combine in ("min", "max") and dtype.is_integer else "same_kind")
    value = operands[0] if name != "subtract" else -astype(operands[0], dtype)
    if masked:
        _assign_masked(call, *masked, value, combine)
        return
    part = select(x, key, is_target=True)
    write(call, part, spread(call, stored_as(call, value, dtype), shape_of(part)), combine=combine)
