"""Finds where the scores of a stream are masked, so that tiles which hold nothing else can be skipped."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from kernelgen._core.arith.facts import Facts, compares_indices, negate, slack
from kernelgen._core.arith.monotone import least
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.scoped import ScopedRewriter
from kernelgen._core.arith.simplify import at_least_zero
from kernelgen._core.dtype import BOOL
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Fault, Load, Op, Var, is_op
from kernelgen._core.ir.walk import mentions, postorder, rewrite, substitute
from kernelgen._language.schedule.chains import Chain
from kernelgen._language.schedule.packing import only_what_exists
from kernelgen._language.schedule.rescaling import operation_of
from kernelgen._language.tensor.constants import held_values

# A constant score below this is taken for a mask.
_HIGHEST_MASK = -5000
# Of operands that are not huge, these give neither an infinity nor a NaN.
_BOUNDED = ("add", "sub", "mul", "neg", "abs", "min", "max", "cast", "tanh")


class Mask:
    """Where `live` is false, the score is at most `floor`, provided that none of the `operands` is huge or NaN."""

    def __init__(self, chain: Chain) -> None:
        self._chain, self.floor = chain, -math.inf
        # Each with the extents of the variables that it has besides the chain's.
        self.operands: dict[Expr, Mapping[Var, Expr]] = {}
        live = self._live(chain.scores, chain.rescaling.ignores_low_scores)
        self.live = chain.simplified(rewrite(live, _plain_condition))

    def _is_known(self, node: Expr) -> bool:
        """Whether it can be found without multiplying anything out."""
        return not any(map(self._chain.is_product, postorder([node])))

    def _live(self, node: Expr, is_final: bool) -> Expr:
        """`is_final` says that nothing is done to the value afterwards, so that a low constant is a mask too."""
        args = node.args
        if isinstance(node, Const):
            value = float(node.value.real)
            if is_final and value < _HIGHEST_MASK:
                self.floor = max(self.floor, value)
            return Const(not (value == -math.inf or (is_final and value < _HIGHEST_MASK)), BOOL)
        if is_op(node, "cast") and args[0].dtype.is_float:
            return self._live(args[0], is_final and args[0].dtype.bits <= node.dtype.bits)
        if is_op(node, "select") and self._is_known(args[0]):
            return make.select(args[0], self._live(args[1], is_final), self._live(args[2], is_final))
        if is_op(node, "mul", "div") and isinstance(args[1], Const) and 0 < args[1].value.real < math.inf:
            return self._live(args[0], False)
        if is_op(node, "add"):
            sides = [(self._live(mask, False), other) for mask, other in (args, args[::-1])]
            return make.all_of(live for live, other in sides if live is not make.TRUE and self._bound(other, {}))
        if isinstance(node, Load) and self._is_known(node) and self._may_mask(node):
            return make.op("ne", node, -math.inf)
        return make.TRUE

    def _may_mask(self, load: Load) -> bool:
        """Whether to search an array for -inf. That takes a pass over it, so it must be small beside the scores."""
        if isinstance(values := held_values(load.buffer), np.ndarray):
            return bool((values == -np.inf).any())
        return not all(mentions(load, {axis.var}) for axis in self._chain.rows)

    def _bound(self, node: Expr, ranges: Mapping[Var, Expr], may_be_masked: bool = True) -> bool:
        """Notes what must be small for a value to be neither +inf nor NaN, and says whether that is enough."""
        if isinstance(node, Const):
            return abs(node.value) < 2**20 or (may_be_masked and node.value.real < 0)
        if not node.dtype.is_float or isinstance(node, Fault):
            return True
        if self._is_known(node) and not is_op(node, "select", *_BOUNDED):
            safe = ScopedRewriter(only_what_exists)(node, within(self._chain.facts, ranges))
            self.operands[make.op("max", safe, 0) if may_be_masked else safe] = ranges
            return True
        if isinstance(node, Load):
            product = self._chain.restated(node)
            extents = {axis.var: product.ranges[axis][1] for axis in product.reduction_axes}
            is_plain = operation_of(product) == "add" and product.outer_expressions[: len(extents)] == (
                make.ZERO,
            ) * len(extents)
            is_plain &= (
                product.reduction is not None and product.reduction.where is make.TRUE and not product.reduction.init
            )
            return (
                is_plain and all(map(is_invariant, extents.values())) and self._bound(product.values[0], extents, False)
            )
        if is_op(node, "select"):
            return all(self._bound(arg, ranges, may_be_masked) for arg in node.args[1:])
        is_scaled = is_op(node, "div") and isinstance(node.args[1], Const) and abs(node.args[1].value) > 2**-20
        keeps_sign = may_be_masked and is_op(node, "add", "cast")
        return (is_scaled or is_op(node, *_BOUNDED)) and all(self._bound(a, ranges, keeps_sign) for a in node.args)


def _plain_condition(node: Expr) -> Expr:
    """For `rewrite`: tests of a matrix of ones and zeros, or of a distance, as the tests of indices behind them."""
    if not isinstance(node, Op):
        return node
    first, *others = node.args
    if is_op(node, "select") and node.dtype == BOOL:
        tests = [first, make.op("not", first)]
        if make.TRUE in others:
            return make.op("or", tests[others.index(make.TRUE)], others[others[0] is make.TRUE])
        return make.any_of(make.op("and", *pair) for pair in zip(tests, others, strict=True))
    if is_op(node, "cast") and first.dtype == BOOL:
        return make.select(first, make.constant(1, node.dtype), make.constant(0, node.dtype))
    for choice in (arg for arg in node.args if is_op(arg, "select")):
        sides = [substitute(node, {choice: side}) for side in choice.args[1:]]
        if all(isinstance(side, Const) for side in sides):
            return _plain_condition(make.select(choice.args[0], *sides))
    if is_op(node, "lt", "le", "gt", "ge") and is_op(first, "abs") and first.dtype.is_integer:
        both = [make.op(node.name, side, *others) for side in (first.args[0], make.op("neg", first.args[0]))]
        return make.op("and" if is_op(node, "lt", "le") else "or", *both)
    return node


def tests_indices(condition: Expr) -> bool:
    """Whether it is made of comparisons of indices alone."""
    parts = postorder([condition], compares_indices)
    return condition.is_pure and all(is_op(node, "and", "or", "not") for node in parts)


def somewhere(condition: Expr, extents: Mapping[Var, Expr], facts: Facts, holds: bool = True) -> Expr:
    """A condition without some variables, which is true if the given one `holds` for any of their values."""
    if not mentions(condition, extents):
        return condition if holds else negate(condition)
    if is_op(condition, "not"):
        return somewhere(condition.args[0], extents, facts, not holds)
    if is_op(condition, "and", "or"):
        parts = [somewhere(arg, extents, facts, holds) for arg in condition.args]
        return make.all_of(parts) if is_op(condition, "and") == holds else make.any_of(parts)
    if compares_indices(condition) and is_op(condition, "eq" if holds else "ne"):
        return make.all_of(somewhere(make.op(name, *condition.args), extents, facts) for name in ("le", "ge"))
    margin = slack(condition if holds else negate(condition))
    for var, extent in extents.items():
        lowest = None if margin is None else least(-margin, var, make.ZERO, extent, facts)
        margin = None if lowest is None else -lowest
    return make.TRUE if margin is None or not condition.is_pure else at_least_zero(margin)


def within(facts: Facts, extents: Mapping[Var, Expr]) -> Facts:
    for var, extent in extents.items():
        facts = facts.within(var, make.ZERO, extent)
    return facts
