"""Restates a reduction as a product of matrices that are padded to whole tiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Op, Var, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import always_evaluated, mentions, postorder, substitute
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.tensor.axis import Axis, axis_of, data_axis
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.producers import new_buffer


@dataclass(frozen=True)
class Operands:
    """The largest parts of a reduction's value that read memory and use no column, and those that use no row."""

    left: tuple[Expr, ...]
    right: tuple[Expr, ...]
    # Whether it is a sum of one times the other, to which zeros add nothing.
    is_sum_of_products: bool


def find_operands(definition: Definition, rows: Iterable[Axis], columns: Iterable[Axis]) -> Operands | str:
    """The operands, or why there are none."""
    reduction, value = definition.reduction, definition.values[0]
    if reduction is None or len(definition.values) > 1:
        return "it is not a reduction of one value"
    row_vars, column_vars = {axis.var for axis in rows}, {axis.var for axis in columns}
    is_boxed = all(map(is_invariant, (*reduction.starts, *reduction.extents)))
    is_boxed &= definition.domain is make.TRUE
    if not is_boxed or not reduction.where.is_pure or mentions(reduction.where, row_vars | column_vars):
        return "the range that it reduces differs from one element to the next"
    on_rows: set[Expr] = set(row_vars)
    on_columns: set[Expr] = set(column_vars)
    for node in postorder([value]):
        for users in (on_rows, on_columns):
            users.update([] if users.isdisjoint(node.args) else [node])
    mixed = on_rows & on_columns
    above = list(postorder([value], lambda node: node not in mixed))
    below = (arg for node in above for arg in node.args if arg not in mixed)
    parts = [part for part in dict.fromkeys(below if above else [value]) if not part.is_pure]
    if stray := next((node for node in above if not node.is_pure and not isinstance(node, Op)), None):
        return f"{format_expr(stray)} depends on both a row and a column"
    certain = set(always_evaluated([value], lambda _: False))
    if unsure := next((part for part in parts if part not in certain or part.dtype.is_index), None):
        return f"a condition on both a row and a column decides whether {format_expr(unsure)} is read"
    combiner = reduction.combiner
    is_sum = (
        combiner.results[0] is make.op("add", combiner.left[0], combiner.right[0]) if not value.dtype.is_bool else False
    )
    is_product = is_sum and is_op(value, "mul") and set(value.args) == set(parts)
    left = tuple(dict.fromkeys(_narrowest(part) for part in parts if part not in on_columns))
    return Operands(left, tuple(dict.fromkeys(_narrowest(part) for part in parts if part in on_columns)), is_product)


def _narrowest(part: Expr) -> Expr:
    while is_op(part, "cast") and not part.args[0].dtype.is_index and part.args[0].dtype.bits < part.dtype.bits:
        part = part.args[0]
    return part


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


def as_matmul(
    plan: Plan,
    groups: Sequence[Sequence[Axis]],
    tile: Sequence[int],
    transposed: Sequence[bool],
    origin: Origin,
) -> tuple[Plan, list[Plan], list[Plan]]:
    """`groups` has the axes of the rows, the columns and the depth. Gives the product and each side's operands."""
    definition = plan.computed(origin)
    operands, reduction = find_operands(definition, groups[0], groups[1]), definition.reduction
    if isinstance(operands, str):
        raise refuse(origin, f"{plan.name} is not a matrix product of these rows and columns, because {operands}.")
    assert reduction is not None
    rows, columns, depth = (_Dimension(*each, definition) for each in zip("ijk", groups, tile, strict=True))
    batch = [axis for axis in definition.axes if axis not in (*groups[0], *groups[1])]
    i, j, k = rows.axis(), columns.axis(), Axis("k", "reduction", Var("k", INDEX), depth.padded)
    outer = {axis: data_axis(axis.name, axis.extent) for axis in batch}
    in_product: dict[Expr, Expr] = {axis.var: new.var for axis, new in outer.items()}
    in_product.update((rows.values(i.var) | columns.values(j.var) | depth.values(k.var)).items())

    def operand(name: str, value: Expr, dimensions: Mapping[_Dimension, Axis]) -> Plan:
        used = [axis for axis in batch if mentions(value, {axis.var}) or mentions(reduction.where, {axis.var})]
        axes = [*(data_axis(axis.name, axis.extent) for axis in used), *(each.axis() for each in dimensions)]
        values, inside = {old.var: new.var for old, new in zip(used, axes, strict=False)}, []
        for dimension, axis in zip(dimensions, axes[len(used) :], strict=True):
            values |= dimension.values(axis.var)  # type: ignore[arg-type]
            inside.append(dimension.holds(axis.var))
        condition = make.all_of([*inside, substitute(reduction.where, values)])
        padded = make.select(condition, substitute(value, values), make.constant(0, value.dtype))
        stage = _stage(name, axes, padded, value.dtype, None, definition)
        in_product[value] = Load(stage.outputs[0], [a.var for a in (*map(outer.get, used), *dimensions.values()) if a])
        return stage

    layouts = [(rows, i), (depth, k)], [(depth, k), (columns, j)]
    left, right = (
        [operand(f"{plan.name}.{side}", part, dict(layout[::-1] if is_transposed else layout)) for part in parts]
        for side, parts, layout, is_transposed in zip(
            ("left", "right"), (operands.left, operands.right), layouts, transposed, strict=True
        )
    )
    where = make.TRUE
    if not operands.is_sum_of_products:
        where = make.op("and", depth.holds(k.var), substitute(reduction.where, in_product))
    summed = Reduction(reduction.combiner, (k,), (make.ZERO,), (depth.padded,), where)
    value = substitute(definition.values[0], in_product)
    dtype = value.dtype if reduction.init else definition.outputs[0].dtype
    product = _stage(f"{plan.name}.product", [*outer.values(), i, j], value, dtype, summed, definition)

    result: Expr = Load(product.outputs[0], [*(axis.var for axis in batch), rows.position, columns.position])
    if reduction.init:
        combiner = reduction.combiner
        result = substitute(combiner.results[0], {combiner.left[0]: reduction.init[0], combiner.right[0]: result})
    plan.redefine(replace(definition, values=(make.cast(result, definition.outputs[0].dtype),), reduction=None))
    plan.restart_loops(origin)
    return product, left, right


def _stage(
    name: str, axes: Sequence[Axis], value: Expr, dtype: DType, reduction: Reduction | None, source: Definition
) -> Plan:
    output = new_buffer(name, dtype, [axis.extent for axis in axes])
    return Plan.derived(
        name, Definition((output,), tuple(axes), (value,), reduction, source.origin._replace(action=name))
    )
