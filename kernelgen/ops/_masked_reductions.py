"""Reductions of `x[mask]`. They run over all of `x`, and so never need its length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kernelgen import te
from kernelgen._core.ir.expr import Fault
from kernelgen._language.tensor.expression import PrimExpr, whole_operation
from kernelgen._language.tensor.whole import held_type
from kernelgen.ops._call import OpCall
from kernelgen.ops._masks import Masked
from kernelgen.ops._numpy_formulas import WITH_OPTIONS
from kernelgen.ops._shapes import expand_dims
from kernelgen.ops._sizes import shape_of

_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "any", "all", "min", "max")


def over_mask(call: OpCall, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A function of NumPy's whose first argument is masked. None if it needs the picked elements side by side."""
    x, *rest = args
    if name in ("dot", "matmul") and not options and isinstance(rest[0], Masked) and x.ndim == rest[0].ndim == 1:
        products = x * rest[0]
        return products.sum(dtype=products.dtype) if x.beside(rest[0]) is not None else None
    if name == "count_nonzero":
        x, name = x != 0, "sum"
    options = dict(zip(["axis"], rest, strict=False)) | dict(options)
    if name not in _REDUCTIONS or rest[1:] or not options.keys() <= {"axis", "dtype", "ddof"}:
        return None
    axes, extra = call.axes(options.pop("axis", None), x.ndim), x.mask.ndim - 1
    others = [d + extra * (d > x.axis) for d in axes if d != x.axis]
    if x.axis not in axes:
        place = x.axis - sum(d < x.axis for d in axes)
        return Masked(whole_operation(name)(x.full, others, **options), x.mask, place)
    every = (*others, *range(x.axis, x.axis + x.mask.ndim))
    where = expand_dims(x.mask, range(x.axis + x.mask.ndim - x.full.ndim, 0))
    if name not in ("min", "max"):
        return WITH_OPTIONS[name][1](x.full, every, **options, where=where)
    dtype, some = held_type(x), x.mask.any()
    found = WITH_OPTIONS[name][1](x.full, every, **options, where=where, initial=dtype.limits[name == "min"])
    fault = PrimExpr(Fault(call.origin.explain("The mask leaves no elements to choose from."), dtype))
    return call.compute(shape_of(found), lambda *i: te.if_then_else(some(), found(*i), fault))
