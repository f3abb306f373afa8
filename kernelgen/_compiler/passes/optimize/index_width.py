"""Bounds every index that a kernel computes, to tell whether 32 bits hold them all."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Iterable

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_polynomial
from kernelgen._core.arith.scoped import ScopedRewriter, scoped_statements
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.artifact import MAX_NARROW_INDEX
from kernelgen._core.ir.expr import Expr, Load, Var, is_op
from kernelgen._core.ir.program import Fetch, Kernel, Repeat, Step, nested_steps
from kernelgen._core.ir.stmt import Access, For
from kernelgen._core.ir.walk import own_expressions, solve

_Task = tuple[Expr, Facts]


def index_bounds(kernel: Kernel, facts: Facts, steps: Iterable[Step]) -> list[Expr]:
    """Expressions of the call's sizes, one of which is at least the magnitude of any index."""
    finder = _Magnitudes({axis.var: (axis.extent, facts) for axis in kernel.axes})
    for step in nested_steps(steps):
        if isinstance(step, Repeat | Fetch):
            finder.loops[step.var] = step.reach if isinstance(step, Fetch) else _reach(step), Facts()
    for axis in kernel.axes:
        finder.visit(axis.extent, facts)
    for stmt, known in scoped_statements(kernel.body, facts):
        if isinstance(stmt, For):
            finder.loops[stmt.var] = _reach(stmt), known
        roots = own_expressions(stmt)
        if isinstance(stmt, Access):
            roots = (Load(stmt.buffer, stmt.indices), *roots[len(stmt.indices) :])
        for expr in roots:
            finder.visit(expr, known)
    return list(finder.found)


def _reach(loop: For | Repeat) -> Expr:
    return make.op("max", make.op("neg", loop.start), loop.stop)


def largest(bounds: list[Expr], facts: Facts) -> Expr:
    """Their maximum, leaving out those that always fit."""
    simplified = dict.fromkeys(simplify(bound, facts) for bound in dict.fromkeys(bounds))
    doubtful = [bound for bound in simplified if facts.interval(bound)[1] > MAX_NARROW_INDEX]
    return functools.reduce(functools.partial(make.op, "max"), doubtful, make.ZERO)


class _Magnitudes:
    def __init__(self, loops: dict[Expr, _Task]) -> None:
        self.loops = loops
        self.found: dict[Expr, None] = {}
        self._memo: dict[_Task, Expr] = {}
        self._visit = ScopedRewriter(self._record_operands)

    def visit(self, root: Expr, facts: Facts) -> None:
        self._record(root, facts)
        self._visit(root, facts)

    def _record_operands(self, node: Expr, facts: Facts) -> Expr:
        if isinstance(node, Load) and node.args:
            position = Poly.of(node.args[0].args[0] if is_op(node.args[0], "ramp") else node.args[0])
            self.found[self._position(position, node.buffer.shape[0], facts)] = None
        elif not is_op(node, "ramp") and not (is_polynomial(node) and node not in Poly.of(node).atoms):
            for part in (node, *node.args):
                self._record(part, facts)
        return node

    def _record(self, node: Expr, facts: Facts) -> None:
        if node.dtype == INDEX:
            self.found[self._of(node, facts)] = None

    def _of(self, node: Expr, facts: Facts) -> Expr:
        return solve((node, facts), self._step, self._memo)

    def _position(self, position: Poly, size: Expr, facts: Facts) -> Expr:
        """An access is in range, so its partial sums exceed the size only by what is subtracted later."""
        _, subtracted = position.partition(
            lambda m: position.terms[m] > 0 and all(facts.nonnegative(atom) for atom in m)
        )
        return make.op("add", size, make.op("mul", self._of(subtracted.expr(), facts), 2))

    def _step(self, task: _Task) -> Generator[_Task, Expr, Expr]:
        node, facts = task
        if is_polynomial(node) and node not in (poly := Poly.of(node)).atoms:
            magnitudes = {}
            for atom in poly.atoms:
                magnitudes[atom] = Poly.of((yield atom, facts))
            return (
                Poly({monomial: abs(factor) for monomial, factor in poly.terms.items()}).substitute(magnitudes).expr()
            )
        low, high = facts.interval(node)
        is_data = is_op(node, "cast") and not (isinstance(node.args[0], Var) and node.args[0].is_from_host)
        if math.isfinite(high - low) and (is_data or max(-low - 1, high) < MAX_NARROW_INDEX // 2 or not node.args):
            return make.index(int(max(-low - 1 if is_data else -low, high)))
        if node in self.loops:
            return (yield self.loops[node])
        if is_op(node, "cast"):
            return node if low >= 0 else make.op("max", node, make.op("neg", node))
        parts = []
        for arg in node.args[-2:]:
            parts.append((yield arg, facts))
        if is_op(node, "floordiv"):
            least_divisor = facts.interval(node.args[1])[0] if facts.positive(node.args[1]) else 1
            return make.ceildiv(parts[0], int(max(1, min(least_divisor, MAX_NARROW_INDEX))))
        if is_op(node, "floormod"):
            return parts[1]
        if is_op(node, "mul"):
            return make.op("mul", *parts)
        return make.op("min" if is_op(node, "min") and low >= 0 else "max", *parts)
