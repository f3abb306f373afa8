"""`split_phases`: a reduction that tests whether `y - r` is a multiple of a stride visits only the `r` that pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.scoped import ScopedRewriter
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Var, int_value, is_op
from kernelgen._core.ir.walk import loads, mentions, postorder, substitute
from kernelgen._language.schedule.dataflow import new_outputs
from kernelgen._language.schedule.inline import Inliner
from kernelgen._language.schedule.operands import has_effects
from kernelgen._language.schedule.packing import only_what_exists
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.tensor.axis import Axis, data_axis
from kernelgen._language.tensor.definition import Definition


class _Stride(NamedTuple):
    """`remainder` is zero where `position + shift` and the `tap`, counted from one end or the other, leave the same."""

    remainder: Expr
    stride: int
    position: Axis
    tap: Axis
    shift: Expr
    is_reversed: bool


class StridedSum(NamedTuple):
    """A reduction with what it reads expanded, its tests, and the term where one of those fails."""

    definition: Definition
    strides: list[_Stride]
    skipped: Definition


def _remainders(roots: Sequence[Expr]) -> list[Expr]:
    tests = (node.args for node in postorder(roots) if is_op(node, "eq", "ne") and make.ZERO in node.args)
    return [side for sides in tests for side in sides if is_op(side, "floormod") and side.is_pure]


def find_phases(plans: Sequence[Plan]) -> dict[Plan, StridedSum]:
    """The stages that can be split. The test may be in an element-wise stage, such as one that inserts zeros."""
    testing: dict[object, Plan] = {}
    found = {}
    for plan in plans:
        own = plan.definition
        if own is None or not (_remainders(own.inner_expressions) or any(each in testing for each in own.inputs)):
            continue
        if own.reduction is None:
            if len(loads(*own.values)) == 1:
                testing.update(dict.fromkeys(plan.outputs, plan))
        elif phases := _phases(Inliner(testing.values(), (), Facts())(own)):
            found[plan] = phases
    return found


def _facts(definition: Definition) -> Facts:
    facts = definition.size_facts()
    for var, (start, stop) in definition.bounds.items():
        facts = facts.within(var, start, stop)
    return facts


def _phases(definition: Definition) -> StridedSum | None:
    reduction, facts = definition.reduction, _facts(definition)
    assert reduction is not None
    is_boxed = all(start is make.ZERO for start in reduction.starts) and all(map(is_invariant, reduction.extents))
    is_plain = len(definition.values) == 1 and not reduction.init and definition.domain is make.TRUE
    if not (is_boxed and is_plain) or has_effects(definition.inner_expressions):
        return None
    strides: list[_Stride] = []
    for each in (_stride(definition, remainder) for remainder in _remainders(definition.inner_expressions)):
        if each and not any(each.position is other.position or each.tap is other.tap for other in strides):
            strides.append(each)

    def failing(stride: _Stride) -> Definition:
        tests = {make.op(name, stride.remainder, 0): truth for name, truth in (("eq", make.FALSE), ("ne", make.TRUE))}
        return definition.map(lambda expr: simplify(substitute(expr, tests), facts))

    failed = list(map(failing, strides))
    terms = {each.inner_expressions if each.inner_expressions[-1] is not make.FALSE else () for each in failed}
    if len(terms) != 1 or any(mentions(e, {each.position.var for each in strides}) for e in terms.pop()):
        return None
    return StridedSum(definition, strides, failed[0])


def _stride(definition: Definition, remainder: Expr) -> _Stride | None:
    rest, stride, moving = Poly.of(remainder.args[0]), int_value(remainder.args[1]) or 0, []
    for axis in definition.ranges if stride > 1 else ():
        step, rest = rest.split(axis.var)
        if step.terms:
            moving.append((axis, step.constant))
    if [axis.is_reduction for axis, _ in moving] != [False, True] or not is_invariant(rest.expr()):
        return None
    (position, along), (tap, across) = moving
    if along not in (1, -1) or across not in (1, -1):
        return None
    is_reversed = along == across
    shift = simplify(make.op("floormod", (rest * along + (stride - 1) * is_reversed).expr(), stride))
    return _Stride(remainder, stride, position, tap, shift, is_reversed)


def split_phases(plan: Plan, found: StridedSum, names: Sequence[str]) -> list[Plan]:
    """The stage of phases comes first. Then that of the terms which fail the test, unless they are left out."""
    (definition, strides, skipped), reduction = found, found.definition.reduction
    assert reduction is not None
    phases = [data_axis(f"{each.position.name}.phase", make.index(each.stride)) for each in strides]
    axes, steps = {axis: axis for axis in definition.axes}, {axis: axis for axis in reduction.axes}
    values: dict[Var, Expr] = {}
    places: dict[Axis, Expr] = {axis: axis.var for axis in definition.axes}
    exists, is_own = [], []
    for (_, stride, position, tap, shift, is_reversed), phase in zip(strides, phases, strict=True):
        taps, shifted = definition.ranges[tap][1], make.op("add", position.var, shift)
        rows = simplify(make.ceildiv(make.op("add", position.extent, shift), stride))
        row = axes[position] = data_axis(position.name, rows)
        step = steps[tap] = Axis(tap.name, "reduction", Var(tap.name, INDEX), simplify(make.ceildiv(taps, stride)))
        first = make.op("sub", stride - 1, phase.var) if is_reversed else phase.var
        values[position.var] = (Poly.of(row.var) * stride + phase.var - shift).expr()
        values[tap.var] = (Poly.of(step.var) * stride + first).expr()
        places[phase], places[position] = make.op("floormod", shifted, stride), make.op("floordiv", shifted, stride)
        exists.append(make.op("lt", values[tap.var], taps))
        is_own.append(make.op("eq", make.op("floormod", tap.var, stride), first))

    def added(name: str, old: Definition, own: Sequence[Axis], over: Sequence[Axis], where: Expr) -> Plan:
        """Its edges may stand for no element of the old stage, and so must not read as freely."""
        assert old.reduction is not None
        extents = tuple(definition.ranges[axis][1] if axis in definition.ranges else axis.extent for axis in over)
        kept = replace(
            old.reduction, axes=tuple(over), extents=extents, where=make.op("and", where, old.reduction.where)
        )
        outputs = new_outputs(name, [old.values[0].dtype], own)
        new = Definition(outputs, tuple(own), old.values, kept, old.origin._replace(action=name))
        facts = _facts(new)
        kept = replace(kept, where=simplify(ScopedRewriter(only_what_exists)(kept.where, facts), facts))
        value = ScopedRewriter(only_what_exists)(simplify(old.values[0], facts), facts.assume(kept.where))
        return Plan.derived(name, replace(new, values=(value,), reduction=kept))

    moved = definition.map(lambda expr: substitute(expr, values))
    made = [added(names[0], moved, [*phases, *axes.values()], list(steps.values()), make.all_of(exists))]
    result: Expr = Load(made[0].outputs[0], [places[axis] for axis in (*phases, *axes)])
    if skipped.inner_expressions[-1] is not make.FALSE:
        # A product with an inserted zero is NaN where the other factor is not finite.
        used = [*phases, *(a for a in definition.axes if any(mentions(e, {a.var}) for e in skipped.inner_expressions))]
        made.append(added(names[1], skipped, used, reduction.axes, make.op("not", make.all_of(is_own))))
        sides = result, Load(made[1].outputs[0], [places[axis] for axis in used])
        combiner = reduction.combiner
        result = substitute(combiner.results[0], dict(zip((*combiner.left, *combiner.right), sides, strict=True)))
    plan.redefine(replace(definition, values=(make.cast(result, definition.outputs[0].dtype),), reduction=None))
    return made
