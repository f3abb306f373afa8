"""Simplifies indices, guards and loops under what is known. Arithmetic on data is left alone."""

from __future__ import annotations

from dataclasses import replace

from kernelgen._core.arith.division import floor_divmod, recombine, rejoin
from kernelgen._core.arith.facts import Facts, compares_indices, negate, slack, tighten
from kernelgen._core.arith.poly import Poly, is_invariant, is_polynomial
from kernelgen._core.arith.ranges import condition_of
from kernelgen._core.arith.scoped import ScopedRewriter, inner_facts
from kernelgen._core.dtype import BOOL, INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Op, Var, is_op
from kernelgen._core.ir.operations import COMPARISONS
from kernelgen._core.ir.stmt import Allocate, Body, For, If, Let, Stmt
from kernelgen._core.ir.walk import mentions, substitute_in, with_bodies, with_expressions

_SHARED_WITH_INDICES = ("add", "sub", "mul", "neg", "floordiv", "floormod", "min", "max")
_SHORT_LOOP = 16


class Simplifier(ScopedRewriter):
    """Remembers its results, so one instance should serve a whole pass."""

    def __init__(self) -> None:
        super().__init__(_simplify_node)
        self._vector_variables: set[Expr] = set()

    def _learn_from(self, original: Expr, rewritten: Expr) -> Expr:
        return rewritten

    def _regrouped(self, poly: Poly, facts: Facts) -> Poly:
        return rejoin(poly, facts)

    def body(self, body: Body, facts: Facts) -> Body:
        simplified: list[Stmt] = []
        for original in body:
            stmt = with_expressions(original, lambda expr: self(expr, facts))
            if isinstance(stmt, For):
                simplified.extend(self._loop(stmt, facts))
            elif isinstance(stmt, If):
                simplified.extend(self._branch(stmt, facts))
            else:
                simplified.append(with_bodies(stmt, lambda inner: self.body(inner, facts)))
        return () if all(isinstance(stmt, Allocate | Let) for stmt in simplified) else tuple(simplified)

    def _loop(self, loop: For, facts: Facts) -> Body:
        extent = Poly.of(loop.stop) - loop.start
        if facts.nonnegative(-extent):
            return ()
        if extent.constant == 1:
            return self.body(substitute_in(loop.body, {loop.var: loop.start}), facts)
        if loop.kind == "vectorized":
            self._vector_variables.add(loop.var)
        body = self.body(loop.body, facts.within(loop.var, loop.start, loop.stop))
        if len(body) == 1 and isinstance(guard := body[0], If) and not guard.otherwise:
            shortened = self._absorb_guard(loop, guard, facts)
            if shortened is not None:
                return shortened
        return (replace(loop, body=body),) if body else ()

    def _absorb_guard(self, loop: For, guard: If, facts: Facts) -> Body | None:
        """Moves out, or into the bounds, the conditions of a guard around a loop's whole body."""
        start, stop, outside, inside = loop.start, loop.stop, [], []
        for condition in make.conjuncts(guard.condition):
            first, last = iterations_where(condition, loop.var)
            if condition.is_pure and not mentions(condition, {loop.var}):
                outside.append(condition)
            elif (end := first or last) is None or not self._may_bound(loop, self(end, facts)):
                inside.append(condition)
            elif first is not None:
                start = self(make.op("max", start, end), facts)
            else:
                stop = self(make.op("min", stop, end), facts)
        if len(inside) == len(make.conjuncts(guard.condition)) or (loop.kind != "serial" and start is not loop.start):
            return None
        shortened = replace(loop, start=start, stop=stop, body=guarded(make.all_of(inside), guard.body))
        if (Poly.of(stop) - start).constant is not None and (start, stop) != (loop.start, loop.stop):
            return self.body(guarded(make.all_of(outside), (shortened,)), facts)
        return guarded(make.all_of(outside), (shortened,))

    def _may_bound(self, loop: For, end: Expr) -> bool:
        """Whether a loop gains from this bound. A short one unrolls, and vector lanes must run in step."""
        is_short = loop.kind != "serial" or 0 < ((Poly.of(loop.stop) - loop.start).constant or 0) <= _SHORT_LOOP
        return isinstance(end, Const) or not (is_short or mentions(end, self._vector_variables))

    def _branch(self, branch: If, facts: Facts) -> Body:
        condition = branch.condition
        if isinstance(condition, Const):
            return self.body(branch.body if condition.value else branch.otherwise, facts)
        body, otherwise = map(self.body, (branch.body, branch.otherwise), inner_facts(branch, facts))
        if otherwise:
            return (If(condition, body, otherwise),) if body else (If(negate(condition), otherwise),)
        if len(body) == 1 and isinstance(inner := body[0], If) and not inner.otherwise:
            return (If(make.all_of([condition, *make.conjuncts(inner.condition)]), inner.body),)
        return guarded(condition, body)


def simplify(expr: Expr, facts: Facts | None = None) -> Expr:
    return Simplifier()(expr, facts or Facts())


def guarded(condition: Expr, body: Body) -> Body:
    return body if condition is make.TRUE or not body else (If(condition, body),)


def iterations_where(condition: Expr, var: Var) -> tuple[Expr | None, Expr | None]:
    """`(start, None)` if the condition means `var >= start`, `(None, stop)` if `var < stop`."""
    poly = slack(condition)
    if poly is None or not condition.is_pure:
        return None, None
    coefficient, rest = poly.split(var)
    if not (step := coefficient.constant) or any(mentions(atom, {var}) for atom in rest.atoms):
        return None, None
    if step > 0:
        return make.ceildiv((-rest).expr(), step), None
    return None, make.op("floordiv", (rest - step).expr(), -step)


def at_least_zero(poly: Poly) -> Expr:
    """`poly >= 0` as a person would write it: loop variables on the left, limits on the right."""
    poly = tighten(poly)
    moving, fixed = poly.partition(lambda monomial: not all(map(is_invariant, monomial)))
    if not moving.terms:
        moving, fixed = poly.partition(bool)
    added, taken = moving.partition(lambda monomial: moving.terms[monomial] > 0)
    if not taken.terms:
        return make.op("ge", moving.expr(), (-fixed).expr())
    if added.terms and fixed.constant == 0:
        return make.op("le", (-taken).expr(), added.expr())
    limit = added + fixed + 1
    moved = min(limit.offset, 0) if limit.constant is None else 0  # `i + 3 < n`, not `i < n - 3`
    return make.op("lt", (-taken - moved).expr(), (limit - moved).expr())


def _simplify_node(node: Expr, facts: Facts) -> Expr:
    if node.dtype == INDEX:
        return _simplify_index(node, facts)
    if node.dtype == BOOL:
        if (truth := facts.truth(node)) is not None:
            return Const(truth, BOOL)
        if is_op(node, "not") and compares_indices(node.args[0]):
            node = negate(node.args[0])
        if compares_indices(node):
            poly = slack(node)
            if poly is not None and len(poly.atoms) == 1 and (test := condition_of(poly.atoms[0])):
                holds, fails = (poly.substitute({poly.atoms[0]: Poly.of(count)}).offset >= 0 for count in (1, 0))
                return Const(holds, BOOL) if holds == fails else test if holds else negate(test)
            return node if poly is None else at_least_zero(recombine(poly, facts))
    if isinstance(node, Op) and node.is_pure and node.args[0].dtype.is_integer and node.dtype.lanes == 1:
        return _as_index_arithmetic(node, facts)
    return node


def _simplify_index(node: Expr, facts: Facts) -> Expr:
    if is_polynomial(node):
        poly = recombine(Poly.of(node), facts)
        return node if poly is Poly.of(node) and "is_normal" in node.memo else poly.expr()
    low, high = facts.interval(node)
    if low == high and node.is_pure:
        return make.index(int(low))
    if is_op(node, "floordiv", "floormod"):
        quotient, remainder = floor_divmod(Poly.of(node.args[0]), Poly.of(node.args[1]), facts)
        return (quotient if is_op(node, "floordiv") else remainder).expr()
    if is_op(node, "min", "max"):
        for small, large in (node.args, node.args[::-1]):
            if facts.nonnegative(Poly.of(large) - small):
                return small if is_op(node, "min") else large
    if is_op(node, "cast"):
        return _exact_index(node.args[0], facts) or node
    return node


def _exact_index(value: Expr, facts: Facts) -> Expr | None:
    """The index that an integer value is a faithful copy of."""
    if isinstance(value, Const):
        return make.cast(value, INDEX)
    if is_op(value, "cast") and value.args[0].dtype == INDEX and value.dtype.is_integer and facts.cannot_wrap(value):
        return value.args[0]
    return None


def _as_index_arithmetic(node: Op, facts: Facts) -> Expr:
    """Arithmetic on axes used as values is index arithmetic too, where it cannot wrap."""
    operands = [exact for arg in node.args if (exact := _exact_index(arg, facts)) is not None]
    if len(operands) < len(node.args):
        return node
    if node.name in COMPARISONS:
        return _simplify_node(make.op(node.name, *operands), facts)
    if node.name in _SHARED_WITH_INDICES and facts.cannot_wrap(node):
        return make.cast(_simplify_index(make.op(node.name, *operands), facts), node.dtype)
    return make.cast(operands[0], node.dtype) if node.name == "cast" and node.dtype.is_integer else node
