"""The gradient of an update, for its base and for its patch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernelgen._core.dtype import INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load
from kernelgen._core.ir.walk import substitute
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor.axis import data_axis
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.gradients import Rule, held_constant, with_rule
from kernelgen._language.tensor.producers import new_buffer
from kernelgen._language.tensor.tensor import Tensor, buffer_of, tensor_of
from kernelgen._language.tensor.update import Update, updated
from kernelgen.ops._gradient.slopes import NoSlopeError
from kernelgen.ops._gradient.terms import Box, box_of, only_if, reduced, stage, working

# The share of a head that goes to a value, from the head, the value, and the indices of the element that it goes to.
_Share = Callable[[Expr, Expr, Sequence[Expr]], Expr]


def rule_of_update(update: Update) -> Rule:
    return _rule(update, _share(update) if update.combine else None)


def _rule(update: Update, share: _Share | None) -> Rule:
    region, base, name = update.region, update.base, f"{update.name}_grad"
    point = {axis.var: axis.extent for axis in region.axes}

    def backward(head: Tensor) -> list[Tensor]:
        given = buffer_of(head)
        lead, whole = box_of(given.shape[: head.ndim - len(base.shape)]), box_of(base.shape)
        of_patch: Expr = Load(given, [*lead, *region.indices])
        if share:
            of_base = stage(name, lead | whole, share(Load(given, [*lead, *whole]), Load(base, [*whole]), [*whole]))
            of_patch = share(of_patch, Load(update.patch, list(point)), region.indices)
        else:
            of_base = tensor_of(_over_region(update, given, make.constant(0, given.dtype), "", lead))
            of_patch = only_if(_is_last(update), of_patch)
        return [of_base, stage(name, lead | point, only_if(region.where, of_patch))]

    return Rule([tensor_of(base), tensor_of(update.patch)], backward)


def over_box(base: Buffer, box: Box, value: Expr, indices: Sequence[Expr], where: Expr, combine: str) -> Buffer:
    """An update whose expressions are in terms of a box's variables."""
    axes = tuple(data_axis(var.name, extent) for var, extent in box.items())
    moved = {var: axis.var for var, axis in zip(box, axes, strict=True)}
    value, where, *indices = (substitute(each, moved) for each in (value, where, *indices))
    patch = new_buffer(base.name, base.dtype, list(box.values()))
    return updated(base, Definition((patch,), axes, (value,), None, user_origin(base.name)), indices, where, combine)


def _over_region(update: Update, base: Buffer, value: Expr, combine: str, lead: Box | None = None) -> Buffer:
    """Another update of the same region, with some axes before it."""
    region, lead = update.region, lead or {}
    box = {**lead, **{axis.var: axis.extent for axis in region.axes}}
    return over_box(base, box, value, [*lead, *region.indices], region.where, combine)


def _is_last(update: Update) -> Expr:
    """Whether a point's value is the one that stays."""
    region = update.region
    if region.is_one_to_one:
        return make.TRUE
    number = make.cast(make.flatten([axis.var for axis in region.axes], update.patch.shape), INT64)
    none = stage("last", box_of(region.shape), make.constant(-1, INT64))
    return make.op("eq", Load(_over_region(update, buffer_of(none), number, ""), region.indices), number)


def _share(update: Update) -> _Share:
    result, dtype = update.outputs[0], working(update.base.dtype)

    def of_each(combine: str, term: Callable[[Expr, Sequence[Expr]], Expr]) -> Buffer:
        """Combines `term(value, indices)` over all the values that make up each element."""
        whole, point = box_of(result.shape), [axis.var for axis in update.region.axes]
        first = stage(update.name, whole, make.cast(term(Load(update.base, [*whole]), [*whole]), dtype))
        others = make.cast(term(Load(update.patch, point), update.region.indices), dtype)
        return _over_region(update, buffer_of(first), others, combine)

    def count(test: Callable[[Expr, Sequence[Expr]], Expr]) -> Buffer:
        return buffer_of(held_constant(tensor_of(of_each("add", test))))

    def is_best(value: Expr, at: Sequence[Expr]) -> Expr:
        return make.op("eq", value, Load(result, at))

    def times(head: Expr, factor: Expr) -> Expr:
        return make.cast(make.op("mul", make.cast(head, dtype), factor), head.dtype)

    if update.combine == "add":
        return lambda head, value, at: head
    if update.combine != "mul":
        ties = count(is_best)
        return lambda head, value, at: only_if(is_best(value, at), times(head, make.op("div", 1.0, Load(ties, at))))

    def is_zero(value: Expr) -> Expr:
        return make.op("eq", value, 0)

    def or_one(value: Expr) -> Expr:
        return make.select(is_zero(value), make.constant(1, dtype), make.cast(value, dtype))

    # A lone zero among the other factors stays in the product, which is then exact to the second order.
    zeros, zero = count(lambda v, _: is_zero(v)), of_each("add", lambda v, _: only_if(is_zero(v), v))
    table, whole = of_each("mul", lambda v, _: or_one(v)), box_of(result.shape)
    nonzero = buffer_of(reduced(update.name, whole, {}, [Load(table, [*whole])], make.TRUE)[0])

    def of_nonzero(head: Expr, value: Expr, at: Sequence[Expr]) -> Expr:
        return only_if(make.op("not", is_zero(value)), times(head, make.op("div", Load(table, at), or_one(value))))

    def third(head: Tensor) -> list[Tensor]:
        raise NoSlopeError("A product of scattered values has no third derivative.")

    with_rule(tensor_of(nonzero), lambda: _rule(update, of_nonzero))
    with_rule(tensor_of(table), lambda: Rule([tensor_of(update.base), tensor_of(update.patch)], third))

    def of_factor(head: Expr, value: Expr, at: Sequence[Expr]) -> Expr:
        others = make.op("sub", Load(zeros, at), make.cast(is_zero(value), dtype))
        lone = make.op("sub", Load(zero, at), make.cast(only_if(is_zero(value), value), dtype))
        rest = make.select(is_zero(others), make.constant(1, dtype), only_if(make.op("eq", others, 1), lone))
        return times(head, make.op("mul", make.op("div", Load(nonzero, at), or_one(value)), rest))

    return of_factor
