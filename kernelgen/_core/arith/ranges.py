"""What the ranges of loops say: facts, and bounds that hold in every pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, rank
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, is_op
from kernelgen._core.ir.varying import Varying, is_varying, varyings

# A bound that takes more steps than this is given up.
_MAX_DEPTH = 24


def within_ranges(facts: Facts, known: Iterable[Varying]) -> Facts:
    for var in known:
        if var.start is not None and var.stop is not None:
            facts = facts.within(var.index, var.start, var.stop).assume(condition_of(var.stop) or make.TRUE)
        elif var.start is not None:
            facts = facts.assume(make.op("ge", var.index, var.start))
        elif var.stop is not None:
            facts = facts.assume(make.op("lt", var.index, var.stop))
    return facts


def is_bounded(size: Expr) -> bool:
    """Whether something limits a size all through a call, so that there can be memory for it."""
    facts = within_ranges(Facts(), varyings(size))
    return extreme(size, 1, lambda part: part.is_pure and not is_varying(part), facts) is not None


def passes_if(condition: Expr) -> Expr:
    """A branch is a loop of one pass or none."""
    return make.select(condition, make.ONE, make.ZERO)


def condition_of(count: Expr) -> Expr | None:
    return count.args[0] if is_op(count, "select") and count.args[1:] == (make.ONE, make.ZERO) else None


def extreme(value: Expr, sign: int, is_fixed: Callable[[Expr], bool], facts: Facts) -> Expr | None:
    """An index is at most this if `sign` is 1, and at least this if it is -1. The bound has only fixed parts."""

    def greatest(poly: Poly, depth: int) -> Expr | None:
        moving = [atom for atom in poly.atoms if not is_fixed(atom)]
        if not moving or depth > _MAX_DEPTH:
            return None if moving else poly.expr()
        atom = max(moving, key=rank)
        factor, rest = poly.split(atom)
        if not (side := 1 if facts.nonnegative(factor) else -1 if facts.nonnegative(-factor) else 0):
            return None
        choices, is_any_enough = _replacements(atom, side, lambda part: greatest(part, depth + 1), facts)
        found = [greatest(factor * choice + rest, depth + 1) for choice in choices]
        if not any(found) or not (is_any_enough or all(found)):
            return None
        return functools.reduce(functools.partial(make.op, "min" if is_any_enough else "max"), filter(None, found))

    found = greatest(Poly.of(value) * sign, 0)
    return found and (Poly.of(found) * sign).expr()


def _replacements(
    atom: Expr, side: int, greatest: Callable[[Poly], Expr | None], facts: Facts
) -> tuple[list[Expr], bool]:
    """Values that an atom does not pass on one side: each of them, or else at least one."""
    if is_op(atom, "min", "max", "select"):
        return list(atom.args[-2:]), is_op(atom, "min" if side > 0 else "max")
    if is_op(atom, "floormod") and facts.positive(atom.args[1]):
        return [make.op("sub", atom.args[1], 1) if side > 0 else make.ZERO], True
    if is_op(atom, "floordiv") and facts.positive(atom.args[1]):
        end = greatest(Poly.of(atom.args[0]) * side)
        if end is None:
            return [], True
        end = (Poly.of(end) * side).expr()
        # Without the divisor, which may vary too, the quotient lies between the dividend and zero.
        if Poly.of(atom.args[1]).constant is None:
            return [make.op("max" if side > 0 else "min", end, 0)], True
        return [make.op("floordiv", end, atom.args[1])], True
    if is_op(atom, "cast") and isinstance(var := atom.args[0], Varying):
        end = var.start if side < 0 else var.stop and make.op("sub", var.stop, 1)
        return [end] if end else [], True
    return [], True
