"""Running totals. A long axis is cut into chunks, whose own totals are scanned first."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from kernelgen import te, tir
from kernelgen._core.dtype import DType
from kernelgen._language.tensor.gradients import Rule, differentiated_as, with_rule
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import converted, where
from kernelgen.ops._indexing import take_along_axis
from kernelgen.ops._joining import padded
from kernelgen.ops._launch import around, is_for_cpu, work_items
from kernelgen.ops._math import logaddexp_of
from kernelgen.ops._reductions import identity_of, product_of
from kernelgen.ops._shapes import flip, moveaxis, ravel
from kernelgen.ops._sizes import ceildiv, greatest, is_known, least, replaced, same, shape_of, tidy

# How often an axis of symbolic size is cut up. One work-item scans what is then left.
_SYMBOLIC_LEVELS = 2
# A CPU's work-item scans so many neighbouring columns together, and so reads whole cache lines.
_STRIP = 256

_log_sum = te.comm_reducer(logaddexp_of, lambda dtype: te.const(-math.inf, dtype), "log_sum")


def _scan(call: OpCall, reducer: Callable[..., Any], x: Tensor, axis: int, result: DType, level: int = 0) -> Tensor:
    shape, inner = shape_of(x), types.working(result)
    outer, length, stride = around(shape, axis)
    chunk = 4096 if is_for_cpu() and same(stride, 1) else 128
    is_cut = length > chunk if is_known(length) else level < _SYMBOLIC_LEVELS
    inputs = [x]
    if is_cut:

        def total(*i: Any) -> Any:
            k = te.reduce_axis((0, chunk), "k")
            return reducer(x(*replaced(i, axis, i[axis] * chunk + k)).astype(result).astype(inner), axis=k)

        # Nothing follows the last chunk, so it needs no total.
        full = tidy(greatest((length - 1) // chunk, 0))
        totals = call.compute(replaced(shape, axis, full), total, f"{call.name}_chunks")
        inputs.append(_scan(call, reducer, totals, axis, inner, level + 1))

    def code(ins: Any, outs: Any) -> Any:
        ib = tir.ir_builder.create()
        source, target = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
        parts = tidy(ceildiv(length, chunk)) if is_cut else 1
        width = 1 if not is_for_cpu() else max(min(stride, _STRIP), 1) if is_known(stride) else _STRIP
        with work_items(ib, (outer, parts, tidy(ceildiv(stride, width))), is_long=True) as (line, part, strip):
            running, first = ib.allocate(inner, width, "running", "local"), strip * width

            def columns() -> contextlib.AbstractContextManager[Any]:
                count = width if same(stride, width) else least(stride - first, width)
                return contextlib.nullcontext(0) if width == 1 else ib.for_range(0, count, "column", "int64")

            with columns() as column:
                running[column] = identity_of(reducer, inner)
                if is_cut:
                    with ib.if_scope(part > 0):
                        running[column] = ib.buffer_ptr(ins[1])[(line * full + part - 1) * stride + first + column]
            steps = least(length - part * chunk, chunk) if is_cut else length
            with ib.for_range(0, steps, "k", "int64") as k, columns() as column:
                at = (line * length + part * chunk + k) * stride + first + column
                running[column] = reducer(running[column], source[at].astype(result).astype(inner))
                target[at] = running[column].astype(result)
        return ib.get()

    scanned: Tensor = te.extern([shape], inputs, code, name=call.name, dtype=str(result))
    return scanned


def _product_by_steps(x: Tensor, axis: int) -> Tensor:
    """A running product that divides by nothing, so that its derivatives of every order are exact."""
    rows = moveaxis(x, axis, 0)
    length, *rest = shape_of(rows)
    state = te.placeholder([length + 1, *rest], x.dtype, "products")
    first = te.compute([1, *rest], lambda *i: te.const(1, x.dtype), "products")
    update = te.compute([length + 1, *rest], lambda t, *i: state(t - 1, *i) * rows(t - 1, *i), "products")
    return moveaxis(te.scan(first, update, state)[1:], 0, axis)


def _with_gradient(call: OpCall, reducer: Callable[..., Any], scanned: Tensor, x: Tensor, axis: int) -> Tensor:
    """`axis` counts from the end."""

    def of_product(head: Tensor) -> Tensor:
        zeros = cumsum(x == 0, axis)
        is_first_zero = (x == 0) & (zeros == 1)
        later = cumsum(head * scanned, axis, reverse=True)
        without_zero = cumsum(head * cumprod(where(is_first_zero, 1, x), axis), axis, reverse=True)
        gradient: Tensor = where(zeros == 0, later / where(x == 0, 1, x), where(is_first_zero, without_zero, 0))
        # This is quick, but treats zeros as constants.
        return differentiated_as(gradient, lambda: te.gradient(_product_by_steps(x, axis), x, head)[0])

    def picked() -> Tensor:
        places = call.compute(
            shape_of(x), lambda *i: te.if_then_else(te.any(x(*i) == scanned(*i), te.isnan(x(*i))), i[axis], 0)
        )
        return take_along_axis(x, cummax(places, axis), axis)

    if reducer in (te.max, te.min):
        return differentiated_as(scanned, picked)
    backward = of_product if reducer is product_of else lambda head: cumsum(head, axis, reverse=True)
    return with_rule(scanned, lambda: Rule([x], backward))


def _running(
    name: str, reducer: Callable[..., Any], x: object, axis: int | None, dtype: object, exclusive: bool, reverse: bool
) -> Tensor:
    call = OpCall(name)
    tensor = call.tensor(ravel(x) if axis is None else x)
    d, given = call.axis(axis or 0, tensor.ndim), types.type_of(tensor)
    result = types.chosen(dtype, given if reducer in (te.max, te.min) else types.total(given))
    source = flip(tensor, d) if reverse else tensor
    scanned = _with_gradient(call, reducer, _scan(call, reducer, source, d, result), source, d - tensor.ndim)
    if exclusive:
        scanned = padded(call, scanned, replaced([(0, 0)] * tensor.ndim, d, (1, -1)), identity_of(reducer, result))
    return converted(flip(scanned, d) if reverse else scanned, result)


def cumsum(
    x: object, axis: int | None = None, dtype: object = None, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """The running sum along an axis, or of the flattened tensor, with the types of `sum`.

    An `exclusive` one leaves out each element itself, and a `reverse` one starts from the end.
    """
    return _running("cumsum", te.sum, x, axis, dtype, exclusive, reverse)


def cumprod(
    x: object, axis: int | None = None, dtype: object = None, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """The running product, with the arguments of `cumsum`."""
    return _running("cumprod", product_of, x, axis, dtype, exclusive, reverse)


def logcumsumexp(x: Tensor, axis: int) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow, for imported models. It has no gradient."""
    call = OpCall("logcumsumexp")
    return _scan(call, _log_sum, call.tensor(x), call.axis(axis, x.ndim), types.floating(types.type_of(x)))


def cummax(x: object, axis: int | None = None) -> Tensor:
    """The running maximum along an axis, or of the flattened tensor."""
    return _running("cummax", te.max, x, axis, None, False, False)


def cummin(x: object, axis: int | None = None) -> Tensor:
    """The running minimum along an axis, or of the flattened tensor."""
    return _running("cummin", te.min, x, axis, None, False, False)
