"""`te.update`: a tensor that equals another, except on a region.

The new values are an ordinary computed stage, the *patch*, which has the region's shape. So it is inlined into,
scheduled and checked like any other. Only lowering knows that its elements can go straight to their places.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelgen._core.arith.exact import exact_comparisons
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value
from kernelgen._core.ir.walk import loads, variables
from kernelgen._core.origin import Origin, user_origin
from kernelgen._language.tensor import context
from kernelgen._language.tensor.axis import IterVar, data_axis, dimension_names
from kernelgen._language.tensor.declare import compute, current_tag
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.expression import index_of, scalar_condition
from kernelgen._language.tensor.one_or_many import as_list
from kernelgen._language.tensor.producers import Computed, Producer, definitions_of, made_by, new_buffer
from kernelgen._language.tensor.region import UpdateRegion
from kernelgen._language.tensor.tensor import Operation, Tensor, buffer_of, operation_of, producer_of, tensor_of
from kernelgen._language.tensor.whole import Whole, as_tensor
from kernelgen._language.tensor.wording import counted, listing, shown
from kernelgen.errors import DefinitionError

COMBINATIONS = ("add", "mul", "min", "max")
_MOST_PLANES, _LEAST_CHOSEN = 27, 2**12


class Update(Producer):
    """`base`, with each element of `patch` at its place in `region`.

    Those that share a place are combined with the old element by `combine`. With none, the last in row-major order
    stays. `updated` leaves no `combine` on a region that is one to one.
    """

    def __init__(
        self, name: str, outputs: Sequence[Buffer], origin: Origin, base: Buffer, patch: Buffer, region: UpdateRegion,
        combine: str = "",
    ) -> None:  # fmt: skip
        super().__init__(name, outputs, origin)
        self.base, self.patch, self.region, self.combine = base, patch, region, combine

    @property
    def inputs(self) -> list[Buffer]:
        return list(dict.fromkeys([self.base, self.patch, *(load.buffer for load in loads(*self.region.expressions))]))

    @property
    def expressions(self) -> list[Expr]:
        return [*super().expressions, *self.patch.shape, *self.region.expressions]

    @property
    def parts(self) -> list[Buffer]:
        return [self.patch]

    @property
    def overwrites(self) -> Mapping[Buffer, Buffer]:
        return {self.outputs[0]: self.base}

    @functools.cached_property
    def stores(self) -> Definition:
        """A stage that reads each element that the update writes, so that its indices are checked as any read's."""
        region, result = self.region, self.outputs[0]
        value = make.select(region.where, Load(result, region.indices), make.constant(0, result.dtype))
        return Definition((self.patch, result), region.axes, (value,), None, self.origin)


class UpdateOp(Operation, record=Update):
    """A tensor that equals another, except on a region."""

    _producer: Update

    @property
    def axis(self) -> list[IterVar]:
        """An axis for each dimension of the region."""
        return [axis.public for axis in self._producer.region.axes]

    @property
    def reduce_axis(self) -> list[IterVar]:
        """The axes that the new values reduce over."""
        return list(operation_of(made_by(self._producer.patch)).reduce_axis)  # type: ignore[attr-defined]


def update(
    base: Any,
    shape: Any,
    fcompute: Callable[..., Any],
    at: Callable[..., Any] | None = None,
    where: Callable[..., Any] | None = None,
    combine: str | None = None,
    name: str = "update",
) -> Tensor:
    """The tensor that equals `base`, except that its element `at(*i)` is `fcompute(*i)`, for each point `i` of `shape`.

    Without `at`, a point's indices are the element's. Points at which `where(*i)` is false are left out. If several
    name one element the last wins, unless `combine` is "add", "mul", "min" or "max": all are then combined with the
    old element. `base` itself never changes, but the result takes its memory if nothing needs it afterwards.
    """
    origin = user_origin(str(name))
    if not isinstance(base, Whole):
        raise DefinitionError(origin.explain(f"te.update starts from a tensor, not {shown(base)}."))
    if combine not in (None, *COMBINATIONS):
        choices = listing(list(map(repr, COMBINATIONS)))
        raise DefinitionError(origin.explain(f"combine= is {choices}, not {shown(combine)}."))
    old, values = buffer_of(as_tensor(base)), as_list(compute(shape, fcompute, f"{name}.value"))
    if len(values) != 1 or buffer_of(values[0]).dtype.lanes not in (1, old.dtype.lanes):
        raise DefinitionError(origin.explain(f"Each point must give one value, for a tensor of {old.dtype}."))
    [definition] = definitions_of([producer_of(values[0])])
    point = [axis.public.var for axis in definition.axes]
    with context.changed(is_in_element=True):
        indices = [index_of(index, f"An index of {old.name}") for index in (as_list(at(*point)) if at else point)]
        condition = scalar_condition(where(*point), "where=") if where else make.TRUE
    if len(indices) != len(old.shape):
        rule = f"{old.name} has {counted(len(old.shape), 'dimension')}, but each point names an element with"
        raise DefinitionError(origin.explain(f"{rule} {counted(len(indices), 'index')}.", "Give them with at=."))
    own = {axis.var for axis in definition.axes}
    for var in variables(*indices, condition):
        if var.dtype.is_index and not var.is_from_host and var not in own:
            raise DefinitionError(origin.explain(f"{var.name} is not an index of the region."))
    return tensor_of(updated(old, replace(definition, origin=origin), indices, condition, combine or "", str(name)))


def updated(
    base: Buffer, values: Definition, indices: Sequence[Expr], where: Expr = make.TRUE, combine: str = "",
    name: str = "",
) -> Buffer:  # fmt: skip
    """`te.update` on records. `indices` and `where` are in terms of the axes of `values`, whose output is not used."""
    name, dtype, own = name or base.name, base.dtype, values.outputs[0]
    where = exact_comparisons([base, own], values.bounds)(where)
    region = UpdateRegion(base.shape, values.axes, tuple(indices), where)
    combine = {"add": "max", "mul": "min"}.get(combine, combine) if dtype.is_bool else combine
    # With one point for each element, the patch can do the combining, and keep an old value where a mask says so.
    combines = bool(combine) and region.is_one_to_one
    keeps = not where.is_pure and region.is_one_to_one and _stays_inside(region, values)
    if values.reduction and (combines or keeps or own.dtype != dtype):
        total = new_buffer(f"{name}.value", own.dtype, own.shape)
        Computed(total.name, replace(values.only_where(where), outputs=(total,)), current_tag())
        values = replace(values, values=(Load(total, [axis.var for axis in values.axes]),), reduction=None)
    if not values.reduction:
        value, old = make.broadcast(make.cast(values.values[0], dtype.scalar), dtype.lanes), Load(base, indices)
        value = combination(combine, old, value) if combines else value
        values = replace(values, values=(make.select(where, value, old) if keeps else value,))
    region = replace(region, where=make.TRUE) if keeps else region
    patch, result = new_buffer(f"{name}.patch", dtype, own.shape), new_buffer(name, dtype, base.shape)
    Computed(patch.name, replace(values.only_where(region.where), outputs=(patch,)), current_tag())
    if _is_better_chosen(base, region, values):
        axes = tuple(map(data_axis, dimension_names(len(base.shape)), base.shape))
        point, inside = region.locate(element := [axis.var for axis in axes])
        choice = Definition((result,), axes, (Load(base, element),), None, values.origin)
        facts = functools.reduce(lambda known, a: known.within(a.var, make.ZERO, a.extent), axes, choice.size_facts())
        new = Load(patch, [simplify(point[axis.var], facts) for axis in region.axes])
        Computed(
            name, replace(choice, values=(make.select(simplify(inside, facts), new, *choice.values),)), current_tag()
        )
        return result
    Update(name, [result], values.origin, base, patch, region, "" if combines else combine).tag = current_tag()
    return result


def combination(combine: str, old: Expr, new: Expr) -> Expr:
    return make.op({"max": "or", "min": "and"}[combine] if old.dtype.is_bool else combine, old, new)


def _is_better_chosen(base: Buffer, region: UpdateRegion, values: Definition) -> bool:
    """Whether the result is an ordinary stage that chooses between old and new, so that neither need be stored.

    That suits the diagonal of a computed matrix, and one whole plane of a few. A plane along the last axis has a part
    in every cache line, so after the first it suits an array in memory too.
    """
    maker, size = made_by(base), int_value(make.product(base.shape))
    if not region.is_one_to_one or region.where is not make.TRUE or (size is not None and size < _LEAST_CHOSEN):
        return False
    pairs = [(simplify(index), extent) for index, extent in zip(region.indices, base.shape, strict=True)]
    whole: dict[Expr, Expr] = {axis.var: axis.extent for axis in region.axes}
    fixed = [d for d, (index, extent) in enumerate(pairs) if whole.get(index) is not extent]
    is_diagonal = not fixed and len({index for index, _ in pairs}) < len(pairs)
    is_plane = len(fixed) == 1 and int_value(pairs[fixed[0]][0]) is not None and len(pairs) > 1
    is_plane = is_plane and (int_value(pairs[fixed[0]][1]) or math.inf) <= _MOST_PLANES
    is_temporary = isinstance(maker, Computed) and maker.definition.reduction is None
    is_interleaved = is_plane and isinstance(maker, Update) and fixed == [len(pairs) - 1]
    return ((is_temporary and (is_plane or is_diagonal)) or is_interleaved) and _stays_inside(region, values)


def _stays_inside(region: UpdateRegion, values: Definition) -> bool:
    inside = make.all_of(map(make.in_range, region.indices, region.shape))
    return inside.is_pure and simplify(inside, region.facts(values.size_facts())) is make.TRUE
