"""The gradient of a statistic, such as a row's maximum or sum, found without a pass over the rows.

Say that each element of the statistic is moved by a small `d`, or multiplied by `exp(d)`. Often every later tensor is
then only shifted by `k * d`, or scaled by `exp(k * d)`. If `k` is zero in all the outputs, the gradient is zero, as for
the maximum that a softmax subtracts. Otherwise it follows from the next sums: `out = (powers / total) @ v` is scaled
as `1 / total`, so the gradient of `total` is `-sum(head * out) / total`, which reads nothing as large as `powers`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, Protocol

from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Op, Var
from kernelgen._core.ir.walk import loads, mentions, postorder, substitute, variables
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen.ops._gradient.slopes import is_flat
from kernelgen.ops._gradient.stages import reduction_kind
from kernelgen.ops._gradient.terms import Box, Term, box_of, elements_in, facts_within, only_if, widened

Kind = Literal["shift", "scale"]

_LOG_2, _HALF = Fraction(math.log(2)), Fraction(1, 2)
# For the kind of change in a function's operand: the kind in its result, and what `k` is multiplied by.
_FUNCTIONS: dict[tuple[str, Kind], tuple[Kind, Fraction | int]] = {
    ("cast", "shift"): ("shift", 1),
    ("neg", "shift"): ("shift", -1),
    ("exp", "shift"): ("scale", 1),
    ("exp2", "shift"): ("scale", _LOG_2),
    ("cast", "scale"): ("scale", 1),
    ("neg", "scale"): ("scale", 1),
    ("sqrt", "scale"): ("scale", _HALF),
    ("rsqrt", "scale"): ("scale", -_HALF),
    ("log", "scale"): ("shift", 1),
    ("log2", "scale"): ("shift", 1 / _LOG_2),
}


class _Later(Protocol):
    """`definition` is None where the gradient does not follow from one."""

    @property
    def sources(self) -> Sequence[Buffer]: ...
    @property
    def definition(self) -> Definition | None: ...


class _Change(NamedTuple):
    """How a value follows the `d` of the statistic's element `at`."""

    kind: Kind
    k: Fraction
    at: tuple[Expr, ...]

    def times(self, factor: Fraction | int) -> _Change | None:
        return self._replace(k=self.k * factor) if factor else None


class _Changed(NamedTuple):
    axes: Box
    change: _Change


class _IrregularError(Exception):
    """Some value is neither just shifted nor just scaled."""


def shortcut(
    statistic: Buffer,
    later: Sequence[_Later],
    outputs: Collection[Buffer],
    gradients: Mapping[Buffer, Tensor | None],
    lead: Box,
) -> list[Term] | None:
    """All the terms of its gradient, or None if they must be found the long way. `later` has sources first."""
    ways: tuple[tuple[Kind, bool], ...] = ("shift", False), ("shift", True), ("scale", True)
    for kind, stops_at_sums in ways:
        try:
            ends = _followed(statistic, kind, later, outputs, stops_at_sums)
        except _IrregularError:
            continue
        # A factor that is zero has a gradient too, which its products no longer show.
        if kind == "shift" or (ends and all(end.change.k < 0 for end in ends.values())):
            found = ((buffer, end, gradients.get(buffer)) for buffer, end in ends.items())
            return [_term(statistic, kind, buffer, end, head, lead) for buffer, end, head in found if head is not None]
    return None


def _term(statistic: Buffer, kind: Kind, buffer: Buffer, end: _Changed, head: Tensor, lead: Box) -> Term:
    axes, (_, k, at) = end
    value = make.op("mul", widened(Load(buffer_of(head), [*lead, *axes])), widened(Load(buffer, list(axes))))
    value = make.cast(value, (divisor := widened(Load(statistic, at))).dtype)
    if kind == "scale":  # a condition may have kept a divisor of zero from being used
        value = only_if(make.op("ne", value, 0), make.op("div", value, divisor))
    inside = tuple(map(make.in_range, at, statistic.shape))
    return Term({**lead, **axes}, inside, make.op("mul", value, float(k)), (*lead, *at))


def _followed(
    statistic: Buffer, kind: Kind, later: Iterable[_Later], outputs: Collection[Buffer], stops_at_sums: bool
) -> dict[Buffer, _Changed]:
    """The sums at which the change was left."""
    own = box_of(statistic.shape)
    at = tuple(make.ZERO if extent is make.ONE else var for var, extent in own.items())
    changed, ends = {statistic: _Changed(own, _Change(kind, Fraction(1), at))}, dict[Buffer, _Changed]()
    for step in (step for step in later if not changed.keys().isdisjoint(step.sources)):
        if (definition := step.definition) is None or len(definition.values) > 1:
            raise _IrregularError
        if change := _of_stage(definition, changed):
            reduction = definition.reduction
            is_end = stops_at_sums and reduction is not None and reduction_kind(reduction.combiner, 0) == "add"
            if is_end and not _saves_work(definition, change):
                raise _IrregularError
            axes = {axis.var: axis.extent for axis in definition.axes}
            (ends if is_end else changed)[definition.outputs[0]] = _Changed(axes, change)
    if not changed.keys().isdisjoint(outputs):
        raise _IrregularError
    return ends


def _saves_work(reduction: Definition, change: _Change) -> bool:
    """The reduction may have to be computed just for this, which pays only where the rows dwarf all else."""
    rows, total = set(variables(*change.at)), sum(map(elements_in, reduction.buffers))
    return any(rows <= set(variables(x)) and 2 * elements_in(x.buffer) > total for x in loads(*reduction.values))


def _of_stage(definition: Definition, changed: Mapping[Buffer, _Changed]) -> _Change | None:
    facts = facts_within({axis.var: axis.extent for axis in definition.axes})
    found: dict[Expr, _Change | None] = {}
    for node in postorder(definition.values, is_flat):
        if isinstance(node, Load) and node.buffer in changed:
            axes, change = changed[node.buffer]
            indices: dict[Var, Expr] = dict(zip(axes, node.args, strict=True))
            found[node] = change._replace(at=tuple(simplify(substitute(i, indices), facts) for i in change.at))
        elif any(changes := [found.get(arg) for arg in node.args]):
            found[node] = _of_operation(node, changes)
    result = found.get(definition.values[0])
    if result and (reduction := definition.reduction):
        kinds = ("min", "max", "add") if result.kind == "scale" else ("min", "max")
        is_mixed = any(mentions(index, {axis.var for axis in reduction.axes}) for index in result.at)
        if is_mixed or reduction_kind(reduction.combiner, 0) not in kinds:
            raise _IrregularError
    if result and not all(index.is_pure for index in result.at):
        raise _IrregularError
    return result


def _of_operation(node: Expr, changes: Sequence[_Change | None]) -> _Change | None:
    first, *others = filter(None, changes)
    if not isinstance(node, Op) or any((each.kind, each.at) != (first.kind, first.at) for each in others):
        raise _IrregularError
    name, is_shift = node.name, first.kind == "shift"
    if (name, first.kind) in _FUNCTIONS:
        kind, factor = _FUNCTIONS[name, first.kind]
        return _Change(kind, first.k * factor, first.at)
    if name in (("add", "sub") if is_shift else ("mul", "div")):
        left, right = (each.k / first.k if each else 0 for each in changes)
        return first.times(left + right if name in ("add", "mul") else left - right)
    sides = list(zip(node.args, changes, strict=True))[name == "select" :]
    numbers = [arg.value for arg, _ in sides if isinstance(arg, Const)]
    if is_shift and numbers and math.isfinite(numbers[0]) and numbers[0]:
        if name == "mul" or (name == "div" and changes[0]):
            return first.times(Fraction(numbers[0]) ** (1 if name == "mul" else -1))
    elif name in ("select", "min", "max", "add", "sub"):
        # No shift moves an infinity, and no scale moves zero.
        fixed = sum(math.isinf(number) if is_shift else number == 0 for number in numbers)
        if fixed + sum(change == first for _, change in sides) == len(sides):
            return first
    raise _IrregularError
