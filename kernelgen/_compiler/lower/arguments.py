"""A program's interface: its parameters, how a call finds its sizes, and what the call must meet."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import Check, SizeRule
from kernelgen._core.ir.walk import variables
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.planning import paths_of
from kernelgen._language.tensor.control import is_checked_by_the_call
from kernelgen._language.tensor.producers import made_by
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen.errors import DefinitionError, ScheduleError


class _ReadOutOfRangeError(DefinitionError, ScheduleError):
    """The definition is at fault, but it is found when a schedule is lowered."""


def size_rules(params: Sequence[Buffer | Var]) -> tuple[SizeRule, ...]:
    """Solves the parameters' shapes for the variables that are not parameters themselves."""
    known = {param for param in params if isinstance(param, Var)}
    dimensions = [(param, d) for param in params if isinstance(param, Buffer) for d in range(len(param.shape))]
    rules: list[SizeRule] = []
    # A plain size is trusted first, and a product last, since its other factor may be zero.
    for tolerance in (0, 1, *[2] * len(dimensions)):
        before = len(rules)
        for buffer, dimension in dimensions:
            rule = _solve(buffer, dimension, known)
            if (
                rule
                and (rule.scale is not make.ONE or rule.offset is not make.ZERO) + bool(variables(rule.scale))
                <= tolerance
            ):
                rules.append(rule)
                known.add(rule.var)
        if tolerance == 2 and len(rules) == before:
            break
    return tuple(rules)


def _solve(buffer: Buffer, dimension: int, known: set[Var]) -> SizeRule | None:
    extent = Poly.of(buffer.shape[dimension])
    unknown = [atom for atom in extent.atoms if not known.issuperset(variables(atom))]
    if len(unknown) != 1 or not is_op(unknown[0], "cast") or not isinstance(var := unknown[0].args[0], Var):
        return None
    scale, offset = extent.split(unknown[0])
    return None if unknown[0] in scale.atoms else SizeRule(var, buffer, dimension, offset.expr(), scale.expr())


def check_known(
    expressions: Iterable[Expr], params: Sequence[Buffer | Var], rules: Sequence[SizeRule], origin: Origin
) -> None:
    known = {*params, *(rule.var for rule in rules)}
    for var in variables(*expressions):
        if var.is_from_host and not var.dtype.is_index and var not in known:
            rule = f"The variable {var.name} is used, but is not an argument and cannot be found from their shapes."
            raise DefinitionError(origin.explain(rule, f"Add {var.name} to the arguments."))


def call_checks(plans: Sequence[Plan], broadcast: Collection[Buffer], facts: Facts) -> tuple[Check, ...]:
    """What a call must meet beyond `facts`, so that no shape is negative and no read is out of range."""
    simplify, checks = Simplifier(), dict[Expr, Check]()
    for plan, path in paths_of(plans).items():
        for check in made_by(plan.outputs[0]).requirements:
            if is_checked_by_the_call(check.condition, path):
                condition = simplify(check.condition, facts)
                checks.setdefault(condition, replace(check, condition=condition))
        for extent in (each for each in plan.outputs[0].shape if is_checked_by_the_call(each, path)):
            condition = simplify(make.op("ge", extent, 0), facts)
            text = f"{plan.producer.origin} has the size {format_expr(extent)}, which in this call is "
            checks.setdefault(condition, Check(condition, (text, extent, ".")))
        if plan.reads and plan.reads.violation:
            raise _ReadOutOfRangeError(plan.reads.violation)
        if isinstance(plan.producer, Recurrence):
            start, stop = plan.producer.time.start, plan.producer.time.stop
            condition = simplify(make.op("or", make.op("le", start, stop), make.op("le", stop, 0)), facts)
            checks[condition] = Check(
                condition, (f"{plan.producer.origin} has ", stop, " rows, fewer than the ", start, " of its init.")
            )
        for check, buffer, dimension in plan.reads.checks if plan.reads else ():
            if buffer in broadcast:
                check = replace(
                    check, condition=make.op("or", make.op("eq", buffer.shape[dimension], 1), check.condition)
                )
            checks.setdefault(check.condition, check)
    return tuple(check for condition, check in checks.items() if condition is not make.TRUE)
