"""The primitives that add a stage. Each gives the new stage's plan, and rewrites those around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.walk import rewrite, substitute
from kernelgen._core.origin import Origin
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.schedule.relations import ByAxis
from kernelgen._language.tensor.axis import Axis, data_axis, dimension_names
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.producers import new_buffer, output_names


def cache_read(source: Buffer, name: str, scope: str, readers: Sequence[Plan], origin: Origin, has_role: bool) -> Plan:
    cache, rank = new_buffer(name, source.dtype, source.shape), len(source.shape)
    axes = tuple(map(data_axis, dimension_names(rank) if has_role else [f"ax{d}" for d in range(rank)], source.shape))
    copy = Definition((cache,), axes, (Load(source, [axis.var for axis in axes]),), None, origin._replace(action=name))

    def redirect(node: Expr) -> Expr:
        return Load(cache, node.args) if isinstance(node, Load) and node.buffer is source else node

    for reader in readers:
        reader.redefine(reader.computed(origin).map(lambda expr: rewrite(expr, redirect)))
    plan = Plan.derived(name, copy)
    plan.scope = scope, origin
    return plan


def cache_write(plan: Plan, name: str, scope: str, origin: Origin) -> Plan:
    """The cache takes over the computation, and has one dimension for each of the stage's data loops."""
    definition = plan.computed(origin)
    extents = loop_extents(plan, definition)
    layout = [relation for relation in plan.relations if not relations.is_reduction(relation)]
    loops = [axis for axis in plan.leaves if not axis.is_reduction]
    axes = tuple(Axis(f"{axis.name}.c", "data", Var(axis.name, INDEX), extents[axis]) for axis in loops)

    positions = relations.positions_from_leaves(
        layout, extents, {old: new.var for old, new in zip(loops, axes, strict=True)}
    )
    inside = simplify(make.all_of(relations.tail_guards(layout, extents, positions).values()))
    moved = definition.map(lambda expr: substitute(expr, {axis.var: positions[axis] for axis in definition.axes}))
    outputs = new_outputs(name, [output.dtype for output in definition.outputs], axes)
    renamed = definition.origin._replace(action=name)
    cache = Plan.derived(name, replace(moved.only_where(inside), outputs=outputs, axes=axes, origin=renamed))
    cache.scope = scope, origin
    _take_reduction_loops(plan, cache, [axis for axis in plan.leaves if axis.is_reduction])

    stored_at = relations.positions_from_roots(layout, extents, {axis: axis.var for axis in definition.axes})
    copies = tuple(Load(output, [stored_at[axis] for axis in loops]) for output in outputs)
    plan.redefine(replace(definition, values=copies, reduction=None))
    plan.restart_loops(origin)
    return cache


def rfactor(plan: Plan, name: str, factored: Axis, position: int, origin: Origin) -> Plan:
    """The new stage holds a partial result for each iteration of `factored`; the old one combines them."""
    definition = plan.computed(origin)
    reduction = definition.reduction
    assert reduction is not None
    extents = loop_extents(plan, definition)
    if not is_invariant(extents[factored]):
        raise refuse(
            origin,
            f"The extent of {factored.name} differs from one element of {plan.name} to the next, "
            "so it cannot be a dimension.",
            f"Split {factored.name} by a factor, and use rfactor on the inner loop.",
        )
    count = simplify(make.op("max", extents[factored], 0), definition.size_facts())
    partial = data_axis(factored.name, count)
    remaining = tuple(axis for axis in plan.leaves if axis.is_reduction and axis is not factored)

    derivation = list(filter(relations.is_reduction, plan.relations))
    positions = relations.positions_from_leaves(
        derivation, extents, {factored: partial.var} | {a: a.var for a in remaining}
    )
    values = {
        axis.var: make.op("add", start, positions[axis])
        for axis, start in zip(reduction.axes, reduction.starts, strict=True)
    }
    where = make.all_of(
        [*relations.tail_guards(derivation, extents, positions).values(), substitute(reduction.where, values)]
    )
    axes = (*definition.axes[:position], partial, *definition.axes[position:])
    outputs = new_outputs(name, [value.dtype for value in definition.values], axes)
    first = Reduction(
        reduction.combiner, remaining, (make.ZERO,) * len(remaining), tuple(extents[a] for a in remaining), where
    )
    sources = tuple(substitute(value, values) for value in definition.values)
    renamed = definition.origin._replace(action=name)
    partials = Plan.derived(name, Definition(outputs, axes, sources, first, renamed, definition.domain))
    _take_reduction_marks(plan, partials)

    across = Axis(f"{factored.name}.v", "reduction", Var(factored.name, INDEX), count)
    indices = [across.var if axis is partial else axis.var for axis in axes]
    second = Reduction(reduction.combiner, (across,), (make.ZERO,), (count,), init=reduction.init)
    plan.redefine(replace(definition, values=tuple(Load(output, indices) for output in outputs), reduction=second))
    plan.restart_loops(origin)
    return partials


def loop_extents(plan: Plan, definition: Definition) -> ByAxis:
    facts = definition.size_facts()
    roots = {axis: extent for axis, (_, extent) in definition.ranges.items()}
    return relations.all_extents(plan.relations, roots, lambda extent: simplify(extent, facts))


def new_outputs(name: str, dtypes: Sequence[DType], axes: Sequence[Axis]) -> tuple[Buffer, ...]:
    shape = [axis.extent for axis in axes]
    return tuple(new_buffer(n, dtype, shape) for n, dtype in zip(output_names(name, len(dtypes)), dtypes, strict=True))


def _take_reduction_loops(old: Plan, new: Plan, loops: list[Axis]) -> None:
    new.relations = list(filter(relations.is_reduction, old.relations))
    new.leaves = [*(axis for axis in new.leaves if not axis.is_reduction), *loops]
    new.retired = {axis: origin for axis, origin in old.retired.items() if axis.is_reduction}
    _take_reduction_marks(old, new)


def _take_reduction_marks(old: Plan, new: Plan) -> None:
    new.marks = {axis: mark for axis, mark in old.marks.items() if axis.is_reduction and axis in new.leaves}
