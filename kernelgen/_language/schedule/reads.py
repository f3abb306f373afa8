"""Makes sure that a definition reads nothing out of range, before any schedule touches it.

A read is proved in range, or proved out of range and refused, or turned into a condition that each
call must meet. What is left, such as an index loaded from data, is checked in the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from kernelgen._core.arith.exact import as_given, exact_comparisons
from kernelgen._core.arith.facts import Facts, slack
from kernelgen._core.arith.monotone import least
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.ranges import within_ranges
from kernelgen._core.arith.scoped import ScopedRewriter, call_facts
from kernelgen._core.arith.simplify import Simplifier, iterations_where
from kernelgen._core.dtype import BOOL
from kernelgen._core.ir import make
from kernelgen._core.ir.evaluate import evaluate_arrays
from kernelgen._core.ir.expr import Buffer, Expr, Fault, Load, Op, Var, int_value, without_check
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import Check
from kernelgen._core.ir.varying import is_varying, varyings
from kernelgen._core.ir.walk import mentions, postorder, rewrite, variables
from kernelgen._language.tensor.control import Path, is_checked_by_the_call
from kernelgen._language.tensor.definition import Definition

_MAX_ENUMERATED_POINTS = 2**18

_Ranges = dict[Var, tuple[Expr, Expr]]


class CheckedReads:
    """`definition` is safe to run in any call that meets `checks`, unless there is a `violation`.

    `path` has the loops around it. What only some of their passes would read is checked in the kernel.
    """

    def __init__(self, definition: Definition, path: Path = ()) -> None:
        # Each with the buffer and the dimension that it protects.
        self.checks: list[tuple[Check, Buffer, int]] = []
        self.violation: str | None = None
        self._origin, self._simplify = definition.origin, Simplifier()
        self._written = definition.outputs
        self._sizes = within_ranges(definition.size_facts(), varyings(*(loop.index for loop in path)))
        self._ranges, self._call = definition.bounds, call_facts(definition.buffers)
        # The loops around it, if a call's sizes alone tell their passes.
        ends = {loop.index: (loop.start, loop.stop) for loop in path if loop.stop}
        is_box = len(ends) == len(path) and all(is_checked_by_the_call(e, path) for pair in ends.values() for e in pair)
        self._passes = ends if is_box else None
        definition = definition.map(exact_comparisons(definition.buffers, self._ranges))
        guard = ScopedRewriter(self._guard)
        outer = self._within(self._sizes, list(self._ranges)[: len(definition.axes)])
        inner = self._within(self._sizes, self._ranges)
        self._domains = {*outer.assumptions, *inner.assumptions}
        self._active = list(self._ranges)[: len(definition.axes)]
        if reduction := definition.reduction:
            bounds = replace(definition, values=(), reduction=replace(reduction, where=make.TRUE))
            checked = bounds.map(lambda expr: guard(expr, outer)).reduction
            assert checked is not None
            self._active = list(self._ranges)
            definition = replace(definition, reduction=replace(checked, where=guard(reduction.where, inner)))
            inner = inner.assume(reduction.where)
        self.definition = replace(definition, values=tuple(guard(value, inner) for value in definition.values))

    def _within(self, facts: Facts, axes: Iterable[Var]) -> Facts:
        for var in axes:
            facts = facts.within(var, *self._ranges[var])
        return facts

    def _guard(self, node: Expr, facts: Facts) -> Expr:
        if not isinstance(node, Load):
            return node
        path = [c for known in facts.assumptions if known not in self._domains for c in make.conjuncts(known)]
        guarded: Expr = node
        for dimension, (index, extent) in enumerate(zip(node.args, node.buffer.shape, strict=True)):
            unproved = [
                bound
                for is_upper, bound in ((False, make.op("ge", index, 0)), (True, make.op("lt", index, extent)))
                if self._simplify(bound, facts) is not make.TRUE
                and not self._settle_at_corner(node, dimension, is_upper, path)
                and not self._settle_by_enumeration(node, dimension, bound, path)
            ]
            if unproved:
                guarded = make.select(make.all_of(unproved), guarded, self._fault(node, dimension))
        return guarded

    def _fault(self, load: Load, dimension: int) -> Fault:
        name, given = load.buffer.name, list(map(as_given, load.args))
        read = format_expr(rewrite(Load(load.buffer, given), without_check))
        size = format_expr(load.buffer.shape[dimension])
        place = f"dimension {dimension} of {name}, which has {size} elements"
        what = f"read {read} out of range, in {place}"
        if load.buffer in self._written:
            what = f"was given an index that is out of range for an axis of {size} elements"
        return Fault(f"{self._origin} {what}.", load.dtype, [given[dimension]])

    def _settle_at_corner(self, load: Load, dimension: int, is_upper: bool, path: Sequence[Expr]) -> bool:
        """Decides a bound whose worst case lies at a corner of a box of axes."""
        box = _box({var: self._ranges[var] for var in self._active}, path)
        index, extent = load.args[dimension], load.buffer.shape[dimension]
        if box is None or not (index.is_pure and extent.is_pure):
            return False
        ranges, conditions = box
        is_reached = make.all_of([*conditions, *(make.op("lt", start, stop) for start, stop in ranges.values())])
        facts = self._sizes.assume(is_reached)
        for var, (start, stop) in ranges.items():
            facts = facts.within(var, start, stop)
        margin = slack(
            Op("lt" if is_upper else "ge", BOOL, self._simplify(index, facts), extent if is_upper else make.ZERO)
        )
        for var, (start, stop) in reversed(ranges.items()):
            margin = margin and least(margin, var, start, stop, facts)
        if self._passes is None or is_varying(is_reached):
            return False
        for counter, (start, stop) in reversed(self._passes.items()):
            margin = margin and least(margin, counter.index, start, stop, facts)
            is_reached = make.op("and", make.op("lt", start, stop), is_reached)
        if margin is None or is_varying(margin.expr(), extent):
            return False
        outside = self._sizes.assume(is_reached)
        worst = self._simplify((-margin + extent - 1 if is_upper else margin).expr(), outside)
        holds = self._simplify(make.op("ge", margin.expr(), 0), outside)
        condition = self._simplify(make.op("or", make.op("not", is_reached), holds), self._call)
        if condition is not make.TRUE:
            message = self._describe(load, dimension, worst)
            if holds is make.FALSE and not conditions and not self._passes:
                self._refuse(load, message)
            self.checks.append((Check(condition, message), load.buffer, dimension))
        return True

    def _settle_by_enumeration(self, load: Load, dimension: int, bound: Expr, path: Sequence[Expr]) -> bool:
        """Tries every point of a small domain, and the edges of a large one."""
        is_outside, is_certain = make.all_of([*path, make.op("not", bound)]), self._passes == {}
        ends = {var: [int_value(end) for end in self._ranges[var]] for var in self._active}
        domains = {
            var: range(start, stop) for var, (start, stop) in ends.items() if start is not None and stop is not None
        }
        used = variables(is_outside)
        if not is_outside.is_pure or len(domains) < len(ends) or not all(var in domains for var in used):
            return False
        if any(node.dtype.lanes > 1 or node.dtype.is_float for node in postorder([is_outside])):
            return False
        is_exhaustive = math.prod(len(domains[var]) for var in used) <= _MAX_ENUMERATED_POINTS
        edge = max(1, int(_MAX_ENUMERATED_POINTS ** (1 / len(used))) // 2) if used else 1
        samples = [domains[v] if is_exhaustive else sorted({*domains[v][:edge], *domains[v][-edge:]}) for v in used]
        points = dict(zip(used, np.meshgrid(*(np.array(s, np.int64) for s in samples), indexing="ij"), strict=True))
        outside = np.asarray(evaluate_arrays(is_outside, points))
        if all(domains.values()) and outside.any():
            if not is_certain:
                return False
            index = np.broadcast_to(evaluate_arrays(load.args[dimension], points), outside.shape)[outside][0]
            self._refuse(load, self._describe(load, dimension, make.index(int(index))))
        return is_exhaustive

    def _describe(self, load: Load, dimension: int, index: Expr) -> tuple[str | Expr, ...]:
        name, verb = load.buffer.name, "writes" if load.buffer in self._written else "reads"
        rule = f"{self._origin}\n  {format_expr(rewrite(load, without_check))} is out of range: it {verb} index "
        return (
            rule,
            index,
            f" in dimension {dimension} of {name}, which has ",
            load.buffer.shape[dimension],
            " elements.",
        )

    def _refuse(self, load: Load, message: Sequence[str | Expr]) -> None:
        text = "".join(piece if isinstance(piece, str) else format_expr(piece) for piece in message)
        guard = (
            "Leave those points out with where="
            if load.buffer in self._written
            else "Guard the read with te.if_then_else"
        )
        self.violation = self.violation or f"{text}\n  {guard}, or change the shapes."


def _box(ranges: _Ranges, path: Sequence[Expr]) -> tuple[_Ranges, list[Expr]] | None:
    """The ranges narrowed by the path's conditions, and its conditions on sizes; None if no box."""
    conditions = [condition for condition in path if is_invariant(condition)]
    for condition in path:
        if condition in conditions:
            continue
        var = next((var for var in ranges if mentions(condition, {var})), None)
        first, last = (None, None) if var is None else iterations_where(condition, var)
        if var is None or (first is None and last is None):
            return None
        start, stop = ranges[var]
        ranges[var] = make.op("max", start, first) if first else start, make.op("min", stop, last) if last else stop
    return (ranges, conditions) if all(is_invariant(end) for ends in ranges.values() for end in ends) else None
