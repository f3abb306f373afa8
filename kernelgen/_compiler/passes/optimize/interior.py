"""Finds the conditions under which a piece of code needs none of its guards, padding tests or clamps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelgen._core.arith.division import unwrapped
from kernelgen._core.arith.facts import Facts, negate, slack, tighten
from kernelgen._core.arith.monotone import least
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.simplify import Simplifier, at_least_zero
from kernelgen._core.dtype import BOOL, INDEX
from kernelgen._core.ir.expr import Expr, Var, is_op
from kernelgen._core.ir.stmt import VECTOR_KINDS, Body, For, If
from kernelgen._core.ir.walk import (
    bound_variable,
    inner_statements,
    map_expressions,
    mentions,
    own_expressions,
    postorder,
    rewrite,
    statements,
)

# A variable, its start and its stop.
Range = tuple[Var, Expr, Expr]
# How far past the end of a symbolic row its last tile may reach.
_MAX_OVERHANG = 4096


@dataclass(frozen=True)
class Test:
    """`margin >= 0` holds in the interior. `ranges` are the loops between the code and the test."""

    margin: Poly
    ranges: tuple[Range, ...]
    # Both outcomes read memory, as in a concatenation, so there is an interior on either side.
    is_two_sided: bool = False

    def flipped(self) -> Test:
        return Test(-self.margin - 1, self.ranges, True)


def tests_in(body: Body) -> list[Test]:
    """The tests that can be decided before the body runs."""
    declared = {var for stmt in statements(body) if not isinstance(stmt, For) and (var := bound_variable(stmt))}
    return [
        test
        for test in dict.fromkeys(_tests_in(body, ()))
        if not any(mentions(e, declared) for e in (test.margin.expr(), *(end for ends in test.ranges for end in ends)))
    ]


def _tests_in(body: Body, ranges: tuple[Range, ...]) -> Iterator[Test]:
    for stmt in body:
        if isinstance(stmt, If):
            yield from _tests_of(stmt.condition, True, ranges, False)
        inner = (*ranges, (stmt.var, stmt.start, stmt.stop)) if isinstance(stmt, For) else ranges
        yield from _tests_in(inner_statements(stmt), inner)
        # A plain loop around others gains nothing from a constant extent.
        is_outer = (
            isinstance(stmt, For) and stmt.kind == "serial" and any(isinstance(s, For) for s in statements(stmt.body))
        )
        for node in postorder(() if is_outer else own_expressions(stmt)):
            if is_op(node, "select") and node.args[0].dtype == BOOL:
                condition, then, otherwise = node.args
                prefers_otherwise = then.is_pure and not otherwise.is_pure
                yield from _tests_of(
                    condition, not prefers_otherwise, ranges, not then.is_pure and not otherwise.is_pure
                )
            elif is_op(node, "min", "max") and node.dtype == INDEX and node.is_pure:
                yield from _test_of_clamp(node, isinstance(stmt, For), ranges)


def _tests_of(condition: Expr, holds: bool, ranges: tuple[Range, ...], is_two_sided: bool) -> Iterator[Test]:
    pending, margins = [(condition, holds)], []
    while pending:
        node, holds = pending.pop()
        if is_op(node, "not"):
            pending.append((node.args[0], not holds))
        elif is_op(node, "and" if holds else "or"):
            pending.extend((arg, holds) for arg in reversed(node.args))
        elif node.is_pure and (margin := slack(node if holds else negate(node))) is not None:
            margins.append(margin)
    return (Test(margin, ranges, is_two_sided and len(margins) == 1) for margin in margins)


def _test_of_clamp(node: Expr, bounds_loop: bool, ranges: tuple[Range, ...]) -> Iterator[Test]:
    """In the interior, an index is not clamped and a loop has its full extent."""
    fixed, moving = sorted(node.args, key=is_invariant, reverse=True)
    if is_invariant(fixed) and not is_invariant(moving):
        margin = Poly.of(fixed) - moving
        yield Test(margin if is_op(node, "min") != bounds_loop else -margin, ranges)


def wraps_in(body: Body, facts: Facts, ranges: tuple[Range, ...] = (), lane: Var | None = None) -> Iterator[Test]:
    """In the interior, no vector runs round the end of a row, as that of a roll does."""
    for stmt in body:
        if isinstance(stmt, For) and stmt.start.is_pure and stmt.stop.is_pure:
            inside, own = facts.within(stmt.var, stmt.start, stmt.stop), (stmt.var, stmt.start, stmt.stop)
            yield from wraps_in(stmt.body, inside, (*ranges, own), stmt.var if stmt.kind in VECTOR_KINDS else lane)
        elif isinstance(stmt, If):
            yield from wraps_in(inner_statements(stmt), facts, ranges, lane)
        for node in postorder(own_expressions(stmt)) if lane and not any(map(bound_variable, body)) else ():
            if is_op(node, "floormod") and node.dtype == INDEX and node.is_pure and is_invariant(node.args[1]):
                position, period = unwrapped(node, node.args[1]), Poly.of(node.args[1])
                is_once = facts.positive(period + (period.constant or _MAX_OVERHANG) - position)
                if lane and position.split(lane)[0].constant == 1 and is_once:
                    yield from (Test(position, ranges), Test(period - 1 - position, ranges))


def everywhere(test: Test, outer: Sequence[Range], facts: Facts, simplify: Simplifier) -> Poly | None:
    """A margin that is non-negative where the test holds all through its loops and those in `outer`."""
    margin: Poly | None = test.margin
    for var, start, stop in reversed((*outer, *test.ranges)):
        if margin is not None and mentions(margin.expr(), {var}):
            margin = least(margin, var, start, stop, facts) if start.is_pure and stop.is_pure else None
    return None if margin is None else tighten(Poly.of(simplify(margin.expr(), facts)))


def strongest(margins: Sequence[Poly], facts: Facts) -> list[Poly]:
    """Without the margins that always hold, or that another one implies."""
    kept: list[Poly] = []
    for margin in dict.fromkeys(margins):
        if not facts.nonnegative(margin) and not any(facts.interval(margin - other)[0] >= 0 for other in kept):
            kept = [other for other in kept if facts.interval(other - margin)[0] < 0] + [margin]
    return kept


def same_in_all_lanes(body: Body, lane: Var, width: int) -> Body:
    """Takes the lane out of each test that all lanes of a vector pass or fail together, such as `8*i + lane < 96`."""

    def settle(node: Expr) -> Expr:
        if (margin := slack(node)) is None or not node.is_pure:
            return node
        stride, first = margin.split(lane)
        if not stride.constant or mentions(first.expr(), {lane}):
            return node
        return at_least_zero(first) if tighten(first) == tighten(first + stride * (width - 1)) else node

    memo: dict[Expr, Expr] = {}
    return map_expressions(body, lambda expr: rewrite(expr, settle, memo))
