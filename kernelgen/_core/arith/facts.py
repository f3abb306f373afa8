"""What is known at a point of a program, and proofs from it.

To prove `p >= 0`, the innermost atom of `p` is replaced by one of its bounds, and so on outward.
A proof that fails says nothing: the caller keeps its guard.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from kernelgen._core.arith import interval
from kernelgen._core.arith.interval import UNBOUNDED, Interval
from kernelgen._core.arith.poly import Poly
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Op, Var, int_value, is_op
from kernelgen._core.ir.operations import COMPARISONS
from kernelgen._core.ir.walk import postorder

# How many polynomials one proof may try.
_PROOF_STEPS = 80
# A long chain of conditions on one atom keeps only its latest.
_KEPT_INEQUALITIES = 12
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def compares_indices(node: Expr) -> bool:
    return is_op(node, *COMPARISONS) and node.args[0].dtype == INDEX


def slack(condition: Expr) -> Poly | None:
    """For an inequality of indices, the polynomial that is non-negative exactly where it holds."""
    if not compares_indices(condition) or is_op(condition, "eq", "ne"):
        return None
    difference = Poly.of(condition.args[0]) - condition.args[1]
    return (difference if is_op(condition, "gt", "ge") else -difference) - int(is_op(condition, "lt", "gt"))


def negate(condition: Expr) -> Expr:
    if isinstance(condition, Op) and compares_indices(condition):
        return make.op(_OPPOSITES[condition.name], *condition.args)
    return make.op("not", condition)


def tighten(poly: Poly) -> Poly:
    """A polynomial with no common factor that is non-negative at the same integer points."""
    return poly.floor_scaled(poly.content) if poly.content > 1 else poly


class Facts:
    """Immutable; `assume` and `within` give the facts of an inner scope."""

    def __init__(self, outer: Facts | None = None) -> None:
        self._limits: dict[Expr, Interval] = dict(outer._limits) if outer else {}  # noqa: SLF001
        # Polynomials known to be non-negative, under their innermost atom.
        self._inequalities: dict[Expr, tuple[Poly, ...]] = dict(outer._inequalities) if outer else {}  # noqa: SLF001
        self._truths: dict[Expr, bool] = dict(outer._truths) if outer else {}  # noqa: SLF001
        # Every condition assumed on the way here, outermost first.
        self.assumptions: tuple[Expr, ...] = outer.assumptions if outer else ()
        self._intervals: dict[Expr, Interval] = {}
        self._proofs: dict[Poly, bool] = {}
        self._inner: dict[Expr, Facts] = {}
        self._loops: dict[tuple[Expr, Expr, Expr], Facts] = {}
        self._steps_left = 0

    def within(self, var: Expr, start: Expr, stop: Expr) -> Facts:
        """The facts inside a loop over `var`, which therefore is not empty."""
        if (inner := self._loops.get((var, start, stop))) is not None:
            return inner
        first, end = int_value(start), int_value(stop)
        if isinstance(var, Var) and var not in self._limits and first is not None and end is not None and first < end:
            inner = Facts(self)  # most loops are this plain
            inner._limits[var] = first, end - 1
        else:
            inner = self.assume(
                make.all_of([make.op("lt", start, stop), make.op("ge", var, start), make.op("lt", var, stop)])
            )
        self._loops[var, start, stop] = inner
        return inner

    def assume(self, condition: Expr) -> Facts:
        if condition is make.TRUE or condition.dtype.lanes > 1:
            return self
        if condition not in self._inner:
            inner = self._inner[condition] = Facts(self)
            inner.assumptions += (condition,)
            inner._learn(condition)
        return self._inner[condition]

    def truth(self, condition: Expr) -> bool | None:
        """Whether a comparison or an assumed condition always holds or never does; else None."""
        if condition in self._truths or not compares_indices(condition):
            return self._truths.get(condition)
        if (poly := slack(condition)) is not None:
            return True if self.nonnegative(poly) else False if self.positive(-poly) else None
        difference = Poly.of(condition.args[0]) - condition.args[1]
        if self.positive(difference) or self.positive(-difference) or difference.offset % (difference.content or 1):
            return is_op(condition, "ne")
        return is_op(condition, "eq") if self.nonnegative(difference) and self.nonnegative(-difference) else None

    def proves(self, condition: Expr) -> bool:
        return all(self.truth(part) for part in make.conjuncts(condition))

    def positive(self, value: Poly | Expr) -> bool:
        return self.nonnegative(Poly.of(value) - 1)

    def nonnegative(self, value: Poly | Expr) -> bool:
        poly = Poly.of(value)
        if poly.constant is not None:
            return poly.constant >= 0
        if poly not in self._proofs:
            self._steps_left = _PROOF_STEPS
            self._proofs[poly] = self._prove(poly)
        return self._proofs[poly]

    def interval(self, value: Poly | Expr) -> Interval:
        """Constant bounds on an integer expression of any type."""
        if isinstance(value, Poly):
            total: Interval = (0, 0)
            for monomial, factor in value.terms.items():
                term: Interval = (factor, factor)
                for atom in monomial:
                    term = interval.multiply(term, self.interval(atom))
                total = interval.add(total, term)
            return total
        known = self._intervals
        if isinstance(value, Var) and value.dtype.is_index:
            return self._limits.get(value, UNBOUNDED)
        if value not in known:
            for node in postorder([value], lambda node: node in known or node.dtype.is_float or node.dtype.is_bool):
                found = interval.bound(node, [known.get(arg, arg.dtype.limits) for arg in node.args])
                known[node] = interval.intersect(found, self._limits.get(node, UNBOUNDED))
        return known.get(value, value.dtype.limits)

    def cannot_wrap(self, node: Expr) -> bool:
        """Whether an integer operation always gives the mathematical result."""
        return node.dtype.holds(*interval.unwrapped(node, [self.interval(arg) for arg in node.args]))

    def _learn(self, condition: Expr) -> None:
        pending = [(condition, True)]
        while pending:
            node, holds = pending.pop()
            self._truths[node] = holds
            if is_op(node, "not"):
                pending.append((node.args[0], not holds))
            elif is_op(node, "and" if holds else "or"):
                pending.extend((arg, holds) for arg in reversed(node.args))
            elif compares_indices(node):
                self._learn_comparison(node if holds else negate(node))

    def _learn_comparison(self, comparison: Expr) -> None:
        if (poly := slack(comparison)) is not None:
            self._learn_nonnegative(poly)
            return
        difference = Poly.of(comparison.args[0]) - comparison.args[1]
        for side in (difference, -difference):
            if is_op(comparison, "eq"):
                self._learn_nonnegative(side)
            elif self.nonnegative(side):
                self._learn_nonnegative(side - 1)

    def _learn_nonnegative(self, first: Poly) -> None:
        pending = [first]
        while pending:
            poly = tighten(pending.pop())
            if poly.constant is not None or self.interval(poly)[0] >= 0:
                continue
            atom = poly.innermost_atom
            if poly.degree > 1 or len(poly.atoms) > 1:  # a constant bound is kept among the limits
                self._inequalities[atom] = (poly, *self._inequalities.get(atom, ())[:_KEPT_INEQUALITIES])
            pending.extend(self._consequences(poly, atom))
            self._limits.update({atom: self._limit(poly, atom) for atom in poly.atoms})
            self._intervals.clear()
            self._proofs.clear()

    def _limit(self, poly: Poly, atom: Expr) -> Interval:
        """The atom's interval, narrowed by `poly >= 0`."""
        coefficient, rest = poly.split(atom)
        known = self.interval(atom)
        if not (factor := coefficient.constant):
            return known
        end = interval.floor_divide(self.interval(rest)[1], abs(factor))
        narrowed = interval.intersect(known, (-end, math.inf) if factor > 0 else (-math.inf, end))
        return narrowed if narrowed[0] <= narrowed[1] else known  # else the code is dead

    def _consequences(self, poly: Poly, atom: Expr) -> Iterator[Poly]:
        """What `poly >= 0` says about the parts of its innermost atom, or about a product's factors."""
        coefficient, rest = poly.split(atom)
        sign = coefficient.constant
        if sign in (1, -1) and is_op(atom, "floordiv") and self.interval(atom.args[1])[0] >= 1:
            dividend, divisor = map(Poly.of, atom.args)
            yield dividend + rest * divisor if sign == 1 else (rest + 1) * divisor - dividend - 1
        elif sign in (1, -1) and is_op(atom, "min" if sign == 1 else "max"):
            yield from (coefficient * arg + rest for arg in atom.args)
        elif sign is None and self.interval(rest)[1] < 0:
            factors = Poly.of(atom), coefficient
            if any(self.interval(factor)[0] >= 0 for factor in factors):
                yield from (factor - 1 for factor in factors)

    def _prove(self, poly: Poly) -> bool:
        low, high = self.interval(poly)
        if low >= 0 or high < 0 or self._steps_left <= 0:
            return low >= 0
        if all(isinstance(atom, Var) and atom not in self._inequalities for atom in poly.atoms) and poly.degree < 2:
            return False  # of independent variables, the interval said all there is
        self._steps_left -= 1
        poly = tighten(poly)
        atom = poly.innermost_atom
        coefficient, rest = poly.split(atom)
        sign = 1 if self._prove(coefficient) else -1 if self._prove(-coefficient) else 0
        if not sign:
            return False
        for scale, end in self._bounds(atom, sign):
            # A multiple of `scale` that exceeds `-scale` is not negative.
            if self._prove(coefficient * end + (rest + 1) * scale - 1):
                return True
        if is_op(atom, "select", "min" if sign > 0 else "max"):
            return all(self._prove(coefficient * choice + rest) for choice in atom.args[-2:])
        return False

    def _bounds(self, atom: Expr, sign: int) -> Iterator[tuple[Poly, Poly]]:
        """Pairs with `scale * atom >= end` if `sign` is 1, or `<= end` if it is -1; `scale > 0`."""
        one = Poly.of(1)
        for known in self._inequalities.get(atom, ()):
            coefficient, rest = known.split(atom)
            if atom not in coefficient.atoms and self.interval(coefficient * sign)[0] >= 1:
                yield coefficient * sign, rest * -sign
        if is_op(atom, "floordiv", "floormod") and self._prove(Poly.of(atom.args[1]) - 1):
            dividend, divisor = map(Poly.of, atom.args)
            if is_op(atom, "floordiv"):
                yield divisor, (dividend - divisor + 1 if sign > 0 else dividend)
            elif sign < 0:
                yield one, divisor - 1
                if self._prove(dividend):
                    yield one, dividend
        elif is_op(atom, "max" if sign > 0 else "min"):
            yield from ((one, Poly.of(arg)) for arg in atom.args)
        end = self.interval(atom)[0 if sign > 0 else 1]
        if math.isfinite(end):
            yield one, Poly.of(int(end))
