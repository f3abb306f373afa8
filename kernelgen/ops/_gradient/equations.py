"""Finds the points of a box at which some indices have given values, without visiting the others.

Quotients and remainders become unknowns, which leaves linear equations in integers. Each is solved as the digits of
a number, such as `i*m + j`, or else as a window, such as `2*y + r`, whose taps stay free.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var, int_value, is_op
from kernelgen._core.ir.walk import mentions
from kernelgen.ops._gradient.terms import Box, facts_within, linear_parts

_SYMBOLIC_EXTENT = 2**20


class Solution(NamedTuple):
    """Each point of `free` that meets the conditions, and puts the values inside the box, gives one solution."""

    values: dict[Var, Expr]
    free: dict[Var, Expr]
    conditions: list[Expr]


class _UnsolvedError(Exception):
    pass


def solve(box: Box, indices: Sequence[Expr], targets: Box) -> Solution | None:
    """Makes each index equal to a variable of `targets`. None if they are not of a form that can be solved."""
    try:
        return _System(box, indices, targets).solution()
    except _UnsolvedError:
        return None


def longest(unknowns: Mapping[Var, Poly], box: Box) -> Var:
    """The variable to solve a window for, so that the fewest points stay free."""

    def length(var: Var) -> tuple[float, bool]:
        extent = (int_value(box[var]) or _SYMBOLIC_EXTENT) if var in box else math.inf
        return extent, unknowns[var].constant in (1, -1)

    return max(unknowns, key=length)


def _quotient(dividend: Poly, divisor: Poly) -> Poly:
    return Poly.of(make.op("floordiv", dividend.expr(), divisor.expr()))


def _remainder(dividend: Poly, divisor: Poly) -> Poly:
    return Poly({}) if divisor.constant == 1 else Poly.of(make.op("floormod", dividend.expr(), divisor.expr()))


class _System:
    def __init__(self, box: Box, indices: Sequence[Expr], targets: Box) -> None:
        self._given, self._box = box, dict(box)
        self._facts: Facts = facts_within({**box, **targets})
        # A quotient is not in the box, since it needs no bounds.
        self._unknown = dict.fromkeys(box)
        self._divisions: dict[tuple[Expr, ...], tuple[Var, Var]] = {}
        self._values: dict[Expr, Poly] = {}
        self._conditions: list[Expr] = []
        # Each of these is zero.
        self._equations: list[Poly] = []
        # `_linear` adds one for each division.
        self._equations += [self._linear(index) - target for index, target in zip(indices, targets, strict=True)]

    def solution(self) -> Solution:
        while self._equations:
            equations = [equation.substitute(self._values) for equation in self._equations]
            equations.sort(key=lambda equation: sum(atom in self._unknown for atom in equation.atoms))
            self._equations = equations[1:]
            self._solve(equations[0])
        if any(var not in self._box for var in self._unknown):
            raise _UnsolvedError
        values = {var: self._values[var].expr() for var in self._box if var in self._values}
        added = [make.in_range(value, self._box[var]) for var, value in values.items() if var not in self._given]
        free = {var: extent for var, extent in self._box.items() if var not in values}
        return Solution({var: values[var] for var in self._given if var in values}, free, self._conditions + added)

    def _linear(self, index: Expr) -> Poly:
        poly = Poly.of(index)
        moving = [atom for atom in poly.atoms if not isinstance(atom, Var) and not is_invariant(atom)]
        linear = poly.substitute({atom: Poly.of(self._division(atom)) for atom in moving})
        if mentions(linear_parts(linear, self._unknown)[1].expr(), self._unknown):
            raise _UnsolvedError
        return linear

    def _division(self, atom: Expr) -> Var:
        if not (is_op(atom, "floordiv", "floormod") and is_invariant(atom.args[1])):
            raise _UnsolvedError
        if atom.args not in self._divisions:
            dividend, divisor = self._linear(atom.args[0]), atom.args[1]
            if not self._facts.positive(divisor):
                raise _UnsolvedError
            quotient, remainder = self._divisions[atom.args] = Var("q", INDEX), Var("r", INDEX)
            self._unknown |= {quotient: None, remainder: None}
            self._box[remainder] = divisor
            self._equations.append(dividend - Poly.of(quotient) * divisor - remainder)
        quotient, remainder = self._divisions[atom.args]
        return remainder if is_op(atom, "floormod") else quotient

    def _solve(self, equation: Poly) -> None:
        steps, rest = linear_parts(equation, self._unknown)
        if not steps:
            self._conditions.append(make.op("eq", rest.expr(), 0))
        elif not any(self._solve_as_leading_digit(var, steps, -rest) for var in steps):
            self._solve_as_window(steps, -rest)

    def _sign(self, step: Poly) -> int:
        if self._facts.positive(step):
            return 1
        if self._facts.positive(-step):
            return -1
        raise _UnsolvedError

    def _solve_as_leading_digit(self, var: Var, steps: Mapping[Var, Poly], total: Poly) -> bool:
        others = {other: step for other, step in steps.items() if other is not var}
        if not all(other in self._box for other in others):
            return False
        reaches = [(self._sign(step), step * (Poly.of(self._box[other]) - 1)) for other, step in others.items()]
        sign = self._sign(steps[var])
        period = steps[var] * sign
        if not self._facts.positive(period - Poly.sum(reach * way for way, reach in reaches)):
            return False
        low = Poly.sum(reach for way, reach in reaches if way < 0)
        self._fix(var, _quotient(total - low, period) * sign)
        if (left := _weighted(others) - low - _remainder(total - low, period)).terms:
            self._equations.append(left)
        return True

    def _solve_as_window(self, steps: dict[Var, Poly], total: Poly) -> None:
        var = longest(steps, self._box)
        common = math.gcd(*(factor for step in steps.values() for factor in step.terms.values()))
        if common > 1:
            self._require_multiple(total, Poly.of(common))
            total = _quotient(total, Poly.of(common))
        sign = self._sign(steps[var])
        taps = {tap: step.floor_scaled(common) * sign for tap, step in steps.items()}
        stride, total = taps.pop(var), total * sign
        if not all(tap in self._box for tap in taps):
            raise _UnsolvedError
        for tap in taps:
            del self._unknown[tap]
        # Of every `stride` places of one tap, exactly one makes the rest a multiple of the stride.
        gaps = {tap: step.offset for tap, step in taps.items() if step.constant is not None}
        tap_of_phase = next((tap for tap, gap in gaps.items() if math.gcd(gap, stride.constant or 0) == 1), None)
        if stride.constant == 1 or tap_of_phase is None:
            self._require_multiple(total - _weighted(taps), stride)
            self._fix(var, _quotient(total - _weighted(taps), stride))
            return
        gap = taps.pop(tap_of_phase).offset
        total -= _weighted(taps)
        phase = _remainder(total * (gap if abs(gap) == 1 else pow(gap, -1, stride.offset)), stride)
        step = Var(tap_of_phase.name, INDEX)
        self._box[step] = make.ceildiv(self._box[tap_of_phase], stride.expr())
        self._fix(tap_of_phase, stride * step + phase)
        self._fix(var, _quotient(total, stride) - _quotient(phase * gap, stride) - Poly.of(step) * gap)

    def _require_multiple(self, value: Poly, of: Poly) -> None:
        self._conditions.append(make.op("eq", _remainder(value, of).expr(), 0))

    def _fix(self, var: Var, value: Poly) -> None:
        self._unknown.pop(var, None)
        self._values[var] = value


def _weighted(steps: Mapping[Var, Poly]) -> Poly:
    return Poly.sum(step * var for var, step in steps.items())
