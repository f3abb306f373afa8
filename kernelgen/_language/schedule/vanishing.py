"""Finds masks under which the terms of some sums are zero, and what a call must check to be sure of that.

A masked weight is `exp(-inf - top) / total`, which is zero unless `top` is not finite, and it multiplies an operand
that may be infinite. So the term is bounded by arithmetic that needs no product, and that bound must be zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelgen._core.arith.facts import negate
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Load, is_op
from kernelgen._core.ir.walk import mentions, postorder, substitute

# The exponential of a number below this is hoped to be zero.
_LOW = -1000
_MOST_MASKS = 8


class MaskedTerms(NamedTuple):
    """Where `live` is false, the terms are these."""

    live: Expr
    terms: list[Expr]


def maskings(
    terms: Sequence[Expr], products: Collection[Expr], may_mask: Callable[[Load], bool]
) -> Iterator[MaskedTerms]:
    """Those that seem to make every term zero. `may_mask` says which arrays are worth searching for -inf."""
    options: dict[Expr, dict[Expr, Expr]] = {}
    for node in postorder(terms):
        if is_op(node, "select") and not mentions(node.args[0], products):
            for test in postorder(node.args[:1], lambda part: not part.dtype.is_bool):
                opposite = test.args[0] if is_op(test, "not") else negate(test)
                options[test] = {test: make.FALSE, opposite: make.TRUE}
                options[opposite] = {test: make.TRUE, opposite: make.FALSE}
        for arg in node.args if is_op(node, "add") and mentions(node, products) else ():
            read = arg.args[0] if is_op(arg, "cast") else arg
            if isinstance(read, Load) and read.dtype.is_float and read not in products and may_mask(read):
                options[make.op("ne", read, -math.inf)] = {read: make.constant(-math.inf, read.dtype)}
    found = (MaskedTerms(live, [substitute(term, known) for term in terms]) for live, known in options.items())
    kept = [each for each in found if all(map(_seems_zero, each.terms))][:_MOST_MASKS]
    lives = {each.live for each in kept}
    # The parts of a conjunction say as much as it does.
    return (each for each in kept if not (is_op(each.live, "and") and lives.issuperset(each.live.args)))


def _seems_zero(term: Expr) -> bool:
    zeros, lows = set[Expr](), set[Expr]()
    for node in postorder([term]):
        if isinstance(node, Const):
            (zeros if node.value == 0 else lows if node.value.real < _LOW else set()).add(node)
            continue
        leading = node.args if is_op(node, "mul", "add") else node.args[:1]
        if is_op(node, "add", "sub", "mul", "div", "cast") and not lows.isdisjoint(leading):
            lows.add(node)
        is_zero = is_op(node, "mul", "div", "neg", "cast") and not zeros.isdisjoint(leading)
        is_zero |= is_op(node, "add", "sub", "select") and zeros.issuperset(node.args[-2:])
        if is_zero or (is_op(node, "exp", "exp2") and node.args[0] in lows):
            zeros.add(node)
    return term in zeros


def magnitude(term: Expr, bounds: Mapping[Expr, Expr]) -> Expr | None:
    """At least `abs(term)`, or NaN, given as much of some of its parts. None if no such thing is known."""
    sizes: dict[Expr, Expr] = dict(bounds)
    # At least the value itself, where that is better.
    highest: dict[Expr, Expr] = dict(bounds)
    for node in postorder([term], lambda node: node in bounds or not node.dtype.is_float):
        if not mentions(node, bounds):
            sizes[node], highest[node] = make.op("abs", node), node
            continue
        args = node.args[is_op(node, "select") :]
        if not all(arg in sizes for arg in args) or (is_op(node, "select") and mentions(node.args[0], bounds)):
            return None
        own, tops, is_last_known = [sizes[a] for a in args], [highest[a] for a in args], not mentions(args[-1], bounds)
        if is_op(node, "add", "sub", "min", "max"):
            sizes[node] = make.op("add", *own)
        elif is_op(node, "mul", "cast", "select") or (is_op(node, "div") and is_last_known):
            sizes[node] = node.with_args([*node.args[: -len(args)], *own])
        elif is_op(node, "neg", "abs"):
            sizes[node] = own[0]
        elif is_op(node, "tanh"):
            sizes[node] = make.op("min", own[0], 1)
        elif is_op(node, "exp", "exp2"):
            sizes[node] = node.with_args(tops)
        else:
            return None
        is_scaled = is_op(node, "mul", "div") and isinstance(args[1], Const) and args[1].value.real > 0
        keeps_order = is_scaled or is_op(node, "add", "cast", "select") or (is_op(node, "sub") and is_last_known)
        highest[node] = node.with_args([*node.args[: -len(args)], *tops]) if keeps_order else sizes[node]
    return sizes[term]
