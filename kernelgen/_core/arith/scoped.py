"""Rewrites that know, at each node and statement, what holds there."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator

from kernelgen._core.arith.facts import Facts, compares_indices, negate
from kernelgen._core.arith.poly import Poly, is_polynomial
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import LAZY, Buffer, Const, Expr, Var, is_op
from kernelgen._core.ir.program import Check, Kernel
from kernelgen._core.ir.stmt import Body, Compound, For, If, Stmt
from kernelgen._core.ir.walk import always_evaluated, rebuild, solve, with_bodies, with_expressions

Rule = Callable[[Expr, Facts], Expr]
_Task = tuple[Expr, Facts]


class ScopedRewriter:
    """Applies a rule bottom-up. A lazy operand is visited under the condition that selects it.

    A sum or product of indices counts as one node, whose operands are its atoms. A value that is
    evaluated outside a branch is not visited again inside it, which would take exponential time.
    """

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._memo: dict[_Task, Expr] = {}
        self._outside: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr, facts: Facts) -> Expr:
        if not expr.args:
            return self._rule(expr, facts)
        if (expr, facts) not in self._memo:
            self._outside = {}
            for node in self._shared_with_branches(expr):
                self._outside[node] = solve((node, facts), self._step, self._memo)
        return solve((expr, facts), self._step, self._memo)

    def _shared_with_branches(self, root: Expr) -> list[Expr]:
        reached = always_evaluated([root], self._outside.__contains__) if root.has_branch else []
        return [node for node in reached if node.args and not (node.dtype.is_index or compares_indices(node))]

    def _branch_value(self, root: Expr, facts: Facts) -> Generator[_Task, Expr, Expr]:
        shared = self._shared_with_branches(root)
        for node in shared:
            self._outside[node] = yield node, facts
        result = yield root, facts
        for node in shared:
            del self._outside[node]
        return result

    def body(self, body: Body, facts: Facts) -> Body:
        rewritten = []
        for original in body:
            stmt = with_expressions(original, lambda expr: self(expr, facts))
            # The rule may leave forms that nothing can be learnt from, so facts come from the original.
            scopes = inner_facts(original, facts)
            rewritten.append(with_scoped_bodies(stmt, scopes, self.body))
        return tuple(rewritten)

    def _step(self, task: _Task) -> Generator[_Task, Expr, Expr]:
        node, facts = task
        if node in self._outside:
            return self._outside[node]
        if is_polynomial(node) and node not in (poly := Poly.of(node)).atoms:
            if (regrouped := self._regrouped(poly, facts)) is not poly:
                return (yield regrouped.expr(), facts)
            changed = {}
            for atom in poly.atoms:
                if (result := (yield atom, facts)) is not atom:
                    changed[atom] = Poly.of(result)
            return self._apply(node, poly.substitute(changed).expr() if changed else node, facts)
        args: list[Expr] = []
        for position, arg in enumerate(node.args):
            if position and node.has_branch and is_op(node, *LAZY):
                holds = not is_op(node, "or") and position == 1
                if args[0] is (make.FALSE if holds else make.TRUE):
                    args.append(arg)  # never evaluated, and folded away below
                    continue
                args.append((yield from self._branch_value(arg, self._under(facts, node.args[0], args[0], holds))))
            else:
                args.append((yield arg, facts))
        result = rebuild(node, args)
        return result if result in args else self._apply(node, result, facts)

    def _regrouped(self, poly: Poly, facts: Facts) -> Poly:
        return poly

    def _apply(self, original: Expr, rebuilt: Expr, facts: Facts) -> Expr:
        return self._rule(rebuilt, facts)

    def _under(self, facts: Facts, original: Expr, rewritten: Expr, holds: bool) -> Facts:
        if isinstance(rewritten, Const):
            return facts
        condition = self._learn_from(original, rewritten)
        return facts.assume(condition if holds else negate(condition))

    def _learn_from(self, original: Expr, rewritten: Expr) -> Expr:
        return original


def scoped_statements(body: Body, facts: Facts) -> Iterator[tuple[Stmt, Facts]]:
    """Every statement in program order, and what holds before it."""
    for stmt in body:
        yield stmt, facts
        if isinstance(stmt, Compound):
            scopes = inner_facts(stmt, facts)
            yield from scoped_statements(stmt.body, scopes[0])
            yield from scoped_statements(stmt.otherwise if isinstance(stmt, If) else (), scopes[-1])


def call_facts(params: Iterable[Buffer | Var], checks: Iterable[Check] = ()) -> Facts:
    """What holds in any call that is let through: no shape is negative, and every check is met."""
    extents = dict.fromkeys(extent for param in params if isinstance(param, Buffer) for extent in param.shape)
    return Facts().assume(
        make.all_of([*(make.op("ge", e, 0) for e in extents), *(check.condition for check in checks)])
    )


def kernel_facts(kernel: Kernel, facts: Facts) -> Facts:
    """What holds in every thread of a kernel, given what holds of the call."""
    facts = facts.assume(kernel.condition)
    for axis in kernel.axes:
        facts = facts.within(axis.var, make.ZERO, axis.extent)
    return facts


def inner_facts(stmt: Stmt, facts: Facts) -> tuple[Facts, Facts]:
    """What holds in a statement's body, and in its `otherwise` if it has one."""
    if isinstance(stmt, For):
        return facts.within(stmt.var, stmt.start, stmt.stop), facts
    if not isinstance(stmt, If):
        return facts, facts
    # Nothing is learnt from a test of memory, which the body may change.
    lasting = make.all_of(part for part in make.conjuncts(stmt.condition) if part.is_pure)
    is_decided = stmt.otherwise and stmt.condition.is_pure
    return facts.assume(lasting), facts.assume(negate(stmt.condition)) if is_decided else facts


def with_scoped_bodies(stmt: Stmt, scopes: tuple[Facts, Facts], change: Callable[[Body, Facts], Body]) -> Stmt:
    if isinstance(stmt, If):
        return If(stmt.condition, change(stmt.body, scopes[0]), change(stmt.otherwise, scopes[1]))
    return with_bodies(stmt, lambda body: change(body, scopes[0]))
