"""Restates a reduction as a product of matrices that are padded to whole tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Var
from kernelgen._core.ir.walk import mentions, substitute
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.operands import Operand, Operands, find_factors, find_operands
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.tensor.axis import Axis, axis_of, data_axis
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.producers import new_buffer


def chosen_axes(
    plan: Plan, rows: Sequence[object], columns: Sequence[object], depth: Sequence[object] | None, origin: Origin
) -> list[list[Axis]]:
    definition = plan.computed(origin)
    reduced = [axis.public for axis in definition.reduction_axes]
    groups = [[axis for axis in map(axis_of, group) if axis] for group in (rows, columns, depth or reduced)]
    data = {*groups[0], *groups[1]}
    if len(data) < len(rows) + len(columns) or not data.issubset(definition.axes):
        raise refuse(origin, f"Rows and columns must be different axes from s[{plan.name}].op.axis.")
    if len(depth or reduced) != len(reduced) or set(groups[2]) != set(definition.reduction_axes):
        raise refuse(origin, f"depth= must list each axis of s[{plan.name}].op.reduce_axis once.")
    return groups


class _Dimension:
    """Some axes, fused and padded to a multiple of a tile."""

    def __init__(self, name: str, axes: Sequence[Axis], tile: int, definition: Definition) -> None:
        facts = definition.size_facts()
        self._name, self._axes, self._ranges = name, axes, definition.ranges
        self._extents = [simplify(make.op("max", self._ranges[axis][1], 0), facts) for axis in axes]
        self._size = make.product(self._extents)
        self.padded = simplify(make.op("mul", make.ceildiv(self._size, tile), tile), facts)
        self.position = make.flatten([axis.var for axis in axes], self._extents)

    def axis(self) -> Axis:
        return data_axis(self._name, self.padded)

    def values(self, position: Expr) -> dict[Var, Expr]:
        parts = zip(self._axes, make.unflatten(position, self._extents), strict=True)
        return {axis.var: make.op("add", self._ranges[axis][0], part) for axis, part in parts}

    def holds(self, position: Expr) -> Expr:
        return make.TRUE if self.padded is self._size else make.op("lt", position, self._size)


def can_narrow(plan: Plan, plans: Sequence[Plan], operands: Operands, dtypes: Sequence[DType]) -> bool:
    """Whether it is a sum of products, whose left and right factors two types hold."""
    found, sides = find_factors(plan, plans), (*operands.left, *operands.right)
    if not operands.is_sum_of_products or not len(operands.left) == len(operands.right) == len(dtypes) - 1 == 1:
        return False
    factors = {} if isinstance(found, str) else {factor.value: factor for factor in found}
    return all(
        is_widened(side, dtype) or (side.value in factors and factors[side.value].offset_in(dtype) == 0)
        for side, dtype in zip(sides, dtypes, strict=True)
    )


def is_widened(operand: Operand, source: DType) -> bool:
    """From a type, in one step that loses nothing."""
    wide, narrow = operand.value.dtype, operand.narrowest.dtype
    is_exact = wide.is_float if narrow.is_float else wide.is_integer and wide.holds(*narrow.limits)
    return operand.value.args == (operand.narrowest,) and narrow == source and is_exact


def as_matmul(
    plan: Plan,
    plans: Sequence[Plan],
    names: Sequence[str],
    groups: Sequence[Sequence[Axis]],
    tile: Sequence[int],
    transposed: Sequence[bool],
    dtypes: Sequence[DType],
    origin: Origin,
) -> tuple[Plan, list[Plan], list[Plan]]:
    """`groups` has the axes of the rows, the columns and the depth. Gives the product and each side's operands.

    `names` are for those three.
    """
    definition = plan.computed(origin)
    rule = f"{plan.name} is not a matrix product of these rows and columns, because"
    if (reduction := definition.reduction) is None or len(definition.values) > 1:
        raise refuse(origin, f"{rule} it is not a reduction of one value.")
    # The tile of a stream may hang over an edge, beyond which the operands of that side are zero.
    edges = [_side_of(edge, groups) for edge in make.conjuncts(definition.domain)]
    boxed = definition if None in edges else replace(definition, domain=make.TRUE)
    if (operands := find_operands(boxed, groups[0], groups[1])).obstacle:
        raise refuse(origin, f"{rule} {operands.obstacle}.")
    if dtypes and not can_narrow(plan, plans, operands, dtypes):
        raise refuse(origin, f"{plan.name} is not a sum of products whose factors fit {', '.join(map(str, dtypes))}.")
    rows, columns, depth = (_Dimension(*each, definition) for each in zip("ijk", groups, tile, strict=True))
    batch = [axis for axis in definition.axes if axis not in (*groups[0], *groups[1])]
    i, j, k = rows.axis(), columns.axis(), replace(depth.axis(), kind="reduction")
    outer = {axis: data_axis(axis.name, axis.extent) for axis in batch}
    in_product: dict[Expr, Expr] = {axis.var: new.var for axis, new in outer.items()}
    in_product.update((rows.values(i.var) | columns.values(j.var) | depth.values(k.var)).items())

    def operand(number: int, value: Expr, dimensions: Mapping[_Dimension, Axis]) -> Plan:
        own = (edge for edge, side in zip(make.conjuncts(definition.domain), edges, strict=True) if side == number)
        where = make.all_of([reduction.where, *own])
        used = [axis for axis in batch if mentions(value, {axis.var}) or mentions(where, {axis.var})]
        axes = [*(data_axis(axis.name, axis.extent) for axis in used), *(each.axis() for each in dimensions)]
        values, inside = {old.var: new.var for old, new in zip(used, axes, strict=False)}, []
        for dimension, axis in zip(dimensions, axes[len(used) :], strict=True):
            values |= dimension.values(axis.var)  # type: ignore[arg-type]
            inside.append(dimension.holds(axis.var))
        condition = make.all_of([*inside, substitute(where, values)])
        padded = make.select(condition, substitute(value, values), make.constant(0, value.dtype))
        stage = _stage(names[1 + number], axes, padded, value.dtype, None, definition)
        in_product[value] = Load(stage.outputs[0], [a.var for a in (*map(outer.get, used), *dimensions.values()) if a])
        return stage

    sides, factors = operands.narrowest, (*operands.left, *operands.right) if dtypes else ()
    for parts, factor, dtype in zip(sides, factors, dtypes, strict=False):
        parts[0] = parts[0] if is_widened(factor, dtype) else make.cast(factor.value, dtype)
    layouts = [(rows, i), (depth, k)], [(depth, k), (columns, j)]
    left, right = (
        [operand(number, part, dict(layout[::-1] if is_transposed else layout)) for part in parts]
        for number, (parts, layout, is_transposed) in enumerate(zip(sides, layouts, transposed, strict=True))
    )
    for factor, parts in zip(factors, sides, strict=False):
        in_product[factor.value] = make.cast(in_product.pop(parts[0]), factor.value.dtype)
    where = make.TRUE
    if not operands.is_sum_of_products:
        where = make.op("and", depth.holds(k.var), substitute(reduction.where, in_product))
    summed = Reduction(reduction.combiner, (k,), (make.ZERO,), (depth.padded,), where)
    value = substitute(definition.values[0], in_product)
    dtype = value.dtype if reduction.init else definition.outputs[0].dtype
    product = _stage(names[0], [*outer.values(), i, j], value, dtype, summed, definition)

    result: Expr = Load(product.outputs[0], [*(axis.var for axis in batch), rows.position, columns.position])
    if reduction.init:
        combiner = reduction.combiner
        result = substitute(combiner.results[0], {combiner.left[0]: reduction.init[0], combiner.right[0]: result})
    plan.redefine(replace(definition, values=(make.cast(result, definition.outputs[0].dtype),), reduction=None))
    plan.restart_loops(origin)
    return product, left, right


def _side_of(condition: Expr, groups: Sequence[Sequence[Axis]]) -> int | None:
    """0 if it follows the rows alone, and 1 if the columns."""
    sides = [side for side in (0, 1) if mentions(condition, {axis.var for axis in groups[side]})]
    return sides[0] if len(sides) == 1 and condition.is_pure else None


def _stage(
    name: str, axes: Sequence[Axis], value: Expr, dtype: DType, reduction: Reduction | None, source: Definition
) -> Plan:
    output = new_buffer(name, dtype, [axis.extent for axis in axes])
    return Plan.derived(
        name, Definition((output,), tuple(axes), (value,), reduction, source.origin._replace(action=name))
    )
