"""The least value of a polynomial over a loop, where it rises or falls with the loop's variable."""

from __future__ import annotations

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, is_op
from kernelgen._core.ir.walk import mentions, substitute

_MAX_NESTING = 20


def least(poly: Poly, var: Expr, start: Expr, stop: Expr, facts: Facts) -> Poly | None:
    """The minimum for `var` from `start` to below `stop`; None unless it lies at a known end."""
    slope = _slope(poly, var, facts, _MAX_NESTING)
    if not slope:
        return None if slope is None else poly
    return Poly.of(substitute(poly.expr(), {var: start if slope > 0 else make.op("sub", stop, 1)}))


def _slope(poly: Poly, var: Expr, facts: Facts, nesting: int) -> int | None:
    """1 if the polynomial never falls as `var` grows, -1 if it never rises, 0 if it stays."""
    slopes = set()
    for atom in poly.atoms:
        if mentions(atom, {var}):
            coefficient = poly.split(atom)[0]
            sign = 1 if facts.nonnegative(coefficient) else -1 if facts.nonnegative(-coefficient) else None
            inner = _atom_slope(atom, var, facts, nesting - 1)
            if sign is None or inner is None or any(mentions(factor, {var}) for factor in coefficient.atoms):
                return None
            slopes.add(sign * inner)
    return _agree(slopes)


def _atom_slope(atom: Expr, var: Expr, facts: Facts, nesting: int) -> int | None:
    if atom is var:
        return 1
    if nesting and is_op(atom, "floordiv") and facts.positive(atom.args[1]) and not mentions(atom.args[1], {var}):
        return _slope(Poly.of(atom.args[0]), var, facts, nesting)
    if nesting and is_op(atom, "min", "max"):
        slopes = {_slope(Poly.of(arg), var, facts, nesting) for arg in atom.args}
        return None if None in slopes else _agree({slope or 0 for slope in slopes})
    return None


def _agree(slopes: set[int]) -> int | None:
    return None if {1, -1} <= slopes else sum(slopes)
