"""The primitives that take the loops out of a short reduction, and that give several reductions the same loops."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Var, int_value
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import sources_first, substitute
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.dataflow import new_outputs
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.tensor.axis import Axis, data_axis
from kernelgen._language.tensor.definition import Definition, Reduction

MAX_COPIES = 256


def write_out(plan: Plan, origin: Origin) -> None:
    definition, reduction = _untouched_reduction(plan, origin)
    results = reduction.init or reduction.combiner.identities
    for point in _points(plan, reduction.axes, origin):
        terms = [substitute(value, point) for value in definition.values]
        operands = dict(zip((*reduction.combiner.left, *reduction.combiner.right), (*results, *terms), strict=True))
        where = substitute(reduction.where, point)
        steps = zip(reduction.combiner.results, results, strict=True)
        results = tuple(make.select(where, substitute(step, operands), before) for step, before in steps)
    values = tuple(make.cast(value, output.dtype) for value, output in zip(results, plan.outputs, strict=True))
    plan.redefine(replace(definition, values=values, reduction=None))
    plan.restart_loops(origin)


def loops_left(definition: Definition, unrolled: Collection[Axis]) -> list[Axis]:
    """Those that a merged reduction has in common with the others."""
    return [axis for axis, (_, extent) in definition.ranges.items() if extent is not make.ONE and axis not in unrolled]


def loop_shape(definition: Definition, unrolled: Collection[Axis]) -> list[tuple[bool, Expr]]:
    return [(axis.is_reduction, definition.ranges[axis][1]) for axis in loops_left(definition, unrolled)]


def merge(
    plans: Sequence[Plan], everything: Sequence[Plan], unrolled: Sequence[Axis], name: str, origin: Origin
) -> Plan:
    """The new stage has an output for each output of each plan, at each position of its `unrolled` axes."""
    found = [_untouched_reduction(plan, origin) for plan in plans]
    _check_mergeable(plans, [definition for definition, _ in found], everything, unrolled, origin)
    model = found[0][0]
    common = [
        Axis(axis.name, "reduction", Var(axis.name, INDEX), extent) if is_reduced else data_axis(axis.name, extent)
        for axis, (is_reduced, extent) in zip(loops_left(model, unrolled), loop_shape(model, unrolled), strict=True)
    ]
    axes, reduced = (tuple(axis for axis in common if axis.is_reduction == wanted) for wanted in (False, True))
    points = [
        _points(plan, [a for a in d.axes if a in unrolled], origin) for plan, (d, _) in zip(plans, found, strict=True)
    ]
    values, combiners = list[Expr](), list[Combiner]()
    for (definition, reduction), own in zip(found, points, strict=True):
        counters = dict(zip(loops_left(definition, unrolled), (axis.var for axis in common), strict=True))
        moved = {a.var: make.op("add", start, counters.get(a, 0)) for a, (start, _) in definition.ranges.items()}
        for point in own:
            terms = zip(definition.values, reduction.combiner.identities, strict=True)
            values += [substitute(make.select(reduction.where, *term), moved | point) for term in terms]
            combiners.append(reduction.combiner)
    dtypes = [output.dtype for plan, own in zip(plans, points, strict=True) for _ in own for output in plan.outputs]
    outputs = new_outputs(name, dtypes, axes)
    together = Reduction(
        _side_by_side(combiners), reduced, (make.ZERO,) * len(reduced), tuple(a.extent for a in reduced)
    )

    unread = iter(outputs)
    for plan, (definition, _), own in zip(plans, found, points, strict=True):
        indices = [axis.var for axis in loops_left(definition, unrolled) if not axis.is_reduction]
        short = [axis for axis in definition.axes if axis in unrolled]
        position = make.flatten([axis.var for axis in short], [axis.extent for axis in short])
        reads = [[Load(next(unread), indices) for _ in plan.outputs] for _ in own]
        copies = tuple(_chosen(options, position) for options in zip(*reads, strict=True))
        plan.redefine(replace(definition, values=copies, reduction=None))
        plan.restart_loops(origin)
    return Plan.derived(name, Definition(outputs, axes, tuple(values), together, model.origin._replace(action=name)))


def producers_of(plans: Sequence[Plan], everything: Sequence[Plan]) -> list[Plan]:
    """Some plans and all that they depend on, producers first."""
    by_buffer = {output: plan for plan in everything for output in plan.outputs}
    return sources_first(plans, lambda plan: [by_buffer[buffer] for buffer in plan.inputs if buffer in by_buffer])


def _untouched_reduction(plan: Plan, origin: Origin) -> tuple[Definition, Reduction]:
    definition = plan.computed(origin)
    if definition.reduction is None:
        raise refuse(origin, f"{plan.name} is not a reduction.")
    if plan.relations or plan.marks or plan.intrinsic or definition.domain is not make.TRUE:
        raise refuse(origin, f"The loops of {plan.name} are already scheduled.", "Do this first.")
    return definition, definition.reduction


def _points(plan: Plan, axes: Sequence[Axis], origin: Origin) -> list[dict[Var, Expr]]:
    """Every position of some axes, in row-major order."""
    ranges = plan.computed(origin).ranges
    count = int_value(make.product(ranges[axis][1] for axis in axes))
    if count is None or not 0 < count <= MAX_COPIES:
        rule = f"Writing out axes of {plan.name} needs a fixed number of iterations, from 1 to {MAX_COPIES}."
        raise refuse(origin, rule)
    positions = [[make.op("add", ranges[a][0], k) for k in range(int_value(ranges[a][1]) or 0)] for a in axes]
    return [dict(zip((axis.var for axis in axes), point, strict=True)) for point in itertools.product(*positions)]


def _check_mergeable(
    plans: Sequence[Plan],
    found: Sequence[Definition],
    everything: Sequence[Plan],
    unrolled: Sequence[Axis],
    origin: Origin,
) -> None:
    if stray := [axis for axis in unrolled if not any(axis in definition.axes for definition in found)]:
        raise refuse(origin, f"{stray[0].name} is not a dimension of one of these tensors.")
    for plan, definition in zip(plans, found, strict=True):
        if not is_mergeable(definition):
            raise refuse(origin, f"{plan.name} has an init, or a range that differs from element to element.")
        if loop_shape(definition, unrolled) != loop_shape(found[0], unrolled):
            raise refuse(origin, f"The loops of {plan.name} do not have the extents of those of {plans[0].name}.")
        if earlier := [other for other in producers_of([plan], everything)[:-1] if other in plans]:
            raise refuse(origin, f"{plan.name} needs the finished {earlier[0].name}, so they cannot share a pass.")


def is_mergeable(definition: Definition) -> bool:
    reduction = definition.reduction
    return bool(reduction and not reduction.init and all(map(is_invariant, (*reduction.starts, *reduction.extents))))


def _side_by_side(combiners: Sequence[Combiner]) -> Combiner:
    left, right, results = list[Var](), list[Var](), list[Expr]()
    for each in combiners:
        own: Mapping[Var, Var] = {var: Var(var.name, var.dtype) for var in (*each.left, *each.right)}
        left += [own[var] for var in each.left]
        right += [own[var] for var in each.right]
        results += [substitute(result, own) for result in each.results]
    name = "_and_".join(dict.fromkeys(each.name for each in combiners))
    identities = tuple(identity for each in combiners for identity in each.identities)
    return Combiner(name, tuple(left), tuple(right), tuple(results), identities)


def _chosen(options: Sequence[Expr], position: Expr) -> Expr:
    chosen = options[-1]
    for number, option in reversed(list(enumerate(options[:-1]))):
        chosen = make.select(make.op("lt", position, number + 1), option, chosen)
    return chosen
