"""The algebra of `stream`: reductions along one axis, restated so that none waits for another.

A sum of `exp(x - max(x))` needs the maximum first. But `exp(x - top)` is `exp(x - r) * exp(r - top)` for any `r`, so
the terms may be taken against the maximum so far, if the sum is rescaled whenever that grows. Factors that are the same
all along the axis, such as a division by another sum, are applied once at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import BOOL, FLOAT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Var, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import mentions, postorder, substitute
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.plan import refuse
from kernelgen._language.tensor.definition import Definition


class Fold(NamedTuple):
    """One reduction of the chain, whose terms wait for nothing but the maximum so far."""

    name: str
    terms: tuple[Expr, ...]
    combiner: Combiner
    # What the combiner's left operands become when the maximum grows by `-gap`.
    rescaled: tuple[Expr, ...]
    # They stand for its values at the end of the axis.
    results: tuple[Var, ...]


@dataclass(frozen=True)
class _Sums:
    """How the sum of some expression along the axis follows from the sums of `terms`. None stands for 1."""

    terms: tuple[Expr | None, ...]
    rescale: Callable[[Sequence[Expr]], Sequence[Expr]] = lambda sums: sums
    finish: Callable[[Sequence[Expr]], Expr] = lambda sums: sums[0]
    # Whether the terms are zero at a score of -inf, provided that the `operands` are finite.
    vanishes: bool = False
    operands: tuple[Expr, ...] = ()

    def each(self, change: Callable[[Expr | None], Expr | None]) -> _Sums:
        return replace(self, terms=tuple(map(change, self.terms)))

    def then(self, change: Callable[[Expr], Expr]) -> _Sums:
        return replace(self, finish=lambda sums: change(self.finish(sums)))


def combiner_of(name: str, operation: str, dtypes: Sequence[DType], identity: float) -> Combiner:
    left, right = (tuple(Var(side, dtype) for dtype in dtypes) for side in "xy")
    results = tuple(make.op(operation, *pair) for pair in zip(left, right, strict=True))
    return Combiner(name, left, right, results, tuple(make.constant(identity, dtype) for dtype in dtypes))


def operation_of(definition: Definition | None) -> str | None:
    """What a plain reduction of floats does, such as "add" or "max"."""
    if definition is None or definition.reduction is None or len(definition.values) > 1:
        return None
    combiner, identities = definition.reduction.combiner, {"add": 0, "max": -math.inf, "min": math.inf}
    [result], [identity] = combiner.results, combiner.identities
    name = getattr(result, "name", "")
    is_plain = set(result.args) == {*combiner.left, *combiner.right} and isinstance(identity, Const)
    return (
        name if is_plain and result.dtype.is_float and identities.get(name) == getattr(identity, "value", 1) else None
    )


class Rescaling:
    """The terms of `folds` use `score`, which stands for `scores`, and `offset`, which is that less the maximum so far.

    `top` is the greatest score at the end of the axis.
    """

    def __init__(self, maximum: Definition, name: str, position: Var, facts: Facts, origin: Origin) -> None:
        self._name, self._position, self._facts, self._origin = name, position, facts, origin
        self._length = make.product(maximum.ranges[axis][1] for axis in maximum.reduction_axes)
        # A minimum is the maximum of the negated terms.
        self._sign, self._term = (1 if operation_of(maximum) == "max" else -1), maximum.values[0]
        if is_negated := is_op(self._term, "neg"):
            self._sign, self._term = -self._sign, self._term.args[0]
        self.dtype = FLOAT32 if self._term.dtype.is_small_float else self._term.dtype
        self.scores = _scaled(make.cast(self._term, self.dtype), self._sign)
        self.score, self.offset, self.gap, self.top = (Var(n, self.dtype) for n in ("score", "offset", "gap", "top"))
        self.folds: list[Fold] = []
        # What must be finite for a score of -inf to change nothing. None if such a score does matter.
        self.operands: list[Expr] | None = []
        # Whether a score that is merely far below the maximum changes nothing either.
        self.ignores_low_scores = True
        # The least factor of the offset in an exponent.
        self.steepness = math.inf
        self._greatest, self._results = _scaled(self._as_term(self.top), -1 if is_negated else 1), {self.top}

    def _as_term(self, score: Expr) -> Expr:
        return make.cast(_scaled(score, self._sign), self._term.dtype)

    def results(self, name: str, member: Definition, is_maximum: bool) -> Sequence[Expr]:
        """Those of a reduction along the axis, from those of the folds. It reads no other but through those."""
        reduction = member.reduction
        assert reduction is not None
        terms = [substitute(value, {self._term: self._as_term(self.score)}) for value in member.values]
        if is_maximum:
            results: Sequence[Expr] = [self._greatest]
        elif not any(map(self._waits, terms)):
            results = self._fold(name, terms, reduction.combiner, reduction.combiner.left)
            at_least = [substitute(term, {self.score: make.constant(-math.inf, self.dtype)}) for term in terms]
            self.operands = self.operands if tuple(at_least) == reduction.combiner.identities else None
            self.ignores_low_scores = False
        elif operation_of(member) == "add":
            results = [self._summed(name, terms[0])]
        else:
            rule = f"The terms of {name} follow from {self._name}, and only a sum can be rescaled."
            raise refuse(self._origin, rule)
        if reduction.init:
            sides = (*reduction.combiner.left, *reduction.combiner.right), (*reduction.init, *results)
            results = [substitute(each, dict(zip(*sides, strict=True))) for each in reduction.combiner.results]
        return results

    def _fold(self, name: str, terms: Sequence[Expr], combiner: Combiner, rescaled: Sequence[Expr]) -> tuple[Var, ...]:
        for fold in self.folds:
            if fold.terms == tuple(terms) and fold.combiner.name == combiner.name == "sum":
                return fold.results
        results = tuple(Var(name, term.dtype) for term in terms)
        self.folds.append(Fold(name, tuple(terms), combiner, tuple(rescaled), results))
        self._results.update(results)
        return results

    def _summed(self, name: str, term: Expr) -> Expr:
        sums = self._sums(term, name)
        terms = [make.cast(each or make.constant(1, term.dtype), term.dtype) for each in sums.terms]
        combiner = combiner_of("sum", "add", [term.dtype] * len(terms), 0)
        total = sums.finish(self._fold(name, terms, combiner, sums.rescale(combiner.left)))
        is_known = self.score not in postorder(sums.operands)
        self.operands = [*self.operands, *sums.operands] if self.operands is not None and sums.vanishes else None
        self.operands = self.operands if is_known else None
        # With no terms, the factors that were moved out would make a NaN.
        return make.select(make.op("gt", self._length, 0), total, make.constant(0, term.dtype))

    def _waits(self, node: Expr) -> bool:
        return mentions(node, self._results)

    def _moves(self, node: Expr) -> bool:
        return mentions(node, {self._position, self.score})

    def _sums(self, node: Expr, name: str) -> _Sums:
        args, dtype = node.args, node.dtype
        if not self._waits(node):
            return _Sums((node,), operands=(node,))
        if not self._moves(node):
            return _Sums((None,)).then(lambda total: _apply("mul", total, node))
        if is_op(node, "cast") and dtype.is_float and args[0].dtype.is_float:
            return self._sums(args[0], name).each(lambda term: term and make.cast(term, dtype))
        if is_op(node, "mul"):
            many, one = sorted((self._sums(arg, name) for arg in args), key=lambda sums: -len(sums.terms))
            if len(one.terms) == 1:
                return _product(many, one)
        if is_op(node, "div") and not self._moves(args[1]):
            return self._sums(args[0], name).then(lambda total: _apply("div", total, args[1]))
        if is_op(node, "neg"):
            return self._sums(args[0], name).then(lambda total: make.op("neg", total))
        if is_op(node, "select") and (chosen := self._chosen(node, name)):
            return chosen
        if found := self._power(node) or self._count(node) or self._power_less_count(node) or self._line(node):
            return found
        shown = format_expr(substitute(node, {self.top: Var(self._name, self.dtype)}))
        rule = f"{name} adds up `{shown}`, which cannot be rescaled when {self._name} changes."
        raise refuse(self._origin, rule, "A term may be a product of exp(score - maximum) and of other factors.")

    def _at_top(self, node: Expr) -> Expr:
        return substitute(node, {self.score: self.top})

    def _power(self, node: Expr) -> _Sums | None:
        """`exp(c * score + anything that stays)`, for a positive `c`."""
        if not is_op(node, "exp", "exp2", "exp10") or (slope := self._slope(node.args[0]) or 0) <= 0:
            return None
        self.steepness = min(self.steepness, slope)
        weight, factor = (make.op(getattr(node, "name", ""), _scaled(x, slope)) for x in (self.offset, self.gap))
        sums = _Sums((make.cast(weight, node.dtype),), lambda sums: [_apply("mul", sums[0], factor)], vanishes=True)
        return sums.then(lambda total: _apply("mul", total, self._at_top(node)))

    def _count(self, node: Expr) -> _Sums | None:
        """1 where the score is the maximum, and else 0."""
        difference = make.op("sub", self._as_term(self.score), self._greatest)
        if node is not make.cast(make.op("eq", difference, 0), node.dtype):
            return None
        weight, factor = (make.cast(make.op("eq", x, 0), node.dtype) for x in (self.offset, self.gap))
        sums = _Sums((weight,), lambda sums: [_apply("mul", sums[0], factor)], vanishes=True)
        return sums.then(lambda total: _apply("mul", total, self._at_top(node)))

    def _power_less_count(self, node: Expr) -> _Sums | None:
        """The powers without the greatest. Those that were the greatest join them when the maximum grows."""
        power, count = (self._power(node.args[0]), self._count(node.args[1])) if is_op(node, "sub") else (None, None)
        if not (power and count and power.terms[0] and count.terms[0]):
            return None

        def rescale(sums: Sequence[Expr]) -> list[Expr]:
            [rest], [joined], [ones] = power.rescale(sums[:1]), power.rescale(sums[1:]), count.rescale(sums[1:])
            return [make.op("add", rest, make.op("sub", joined, ones)), ones]

        def finish(sums: Sequence[Expr]) -> Expr:
            return make.op("add", power.finish(sums[:1]), _apply("mul", sums[1], self._at_top(node)))

        return _Sums((make.op("sub", power.terms[0], count.terms[0]), count.terms[0]), rescale, finish, vanishes=True)

    def _line(self, node: Expr) -> _Sums | None:
        """`c * score + anything that stays`, such as the logarithm of a softmax."""
        if not (slope := self._slope(node)):
            return None

        def rescale(sums: Sequence[Expr]) -> list[Expr]:
            # The first gap may be infinite.
            moved = make.op("add", sums[0], _apply("mul", sums[1], _scaled(self.gap, slope)))
            return [make.select(make.op("eq", sums[1], 0), sums[0], moved), sums[1]]

        def finish(sums: Sequence[Expr]) -> Expr:
            return make.op("add", sums[0], _apply("mul", sums[1], self._at_top(node)))

        terms = make.cast(_scaled(self.offset, slope), node.dtype), None
        return _Sums(terms, rescale, finish, operands=(self.score,))

    def _chosen(self, node: Expr, name: str) -> _Sums | None:
        """A choice between a term and zero."""
        condition, value, zero = node.args
        if isinstance(value, Const):
            condition, value, zero = make.op("not", condition), zero, value
        if not isinstance(zero, Const) or zero.value != 0:
            return None

        def kept(where: Expr) -> Callable[[Expr], Expr]:
            return lambda total: make.select(where, total, make.constant(0, total.dtype))

        if not self._moves(condition):
            return self._sums(value, name).then(kept(condition))
        if condition is make.op("not", make.op("ne", value, value)):
            # Powers alone are numbers, so a NaN comes from the factors that were moved out, and fills the row.
            sums = self._sums(value, name)
            probe = sums.finish([make.constant(1, self.dtype)]) if sums.vanishes and len(sums.terms) == 1 else None
            return sums.then(kept(make.op("eq", probe, probe))) if probe and not sums.operands else None
        if self._waits(condition):
            return None
        inside, outside = (simplify(self._term, self._facts.assume(c)) for c in (condition, make.op("not", condition)))
        sums = self._sums(substitute(value, {inside: self._as_term(self.score)}), name)
        # Where no term is chosen the sum is zero, whatever the factors that were moved out.
        either = combiner_of("any", "or", [BOOL], 0)
        [is_any] = self._fold(f"{name}.any", [condition], either, either.left)
        is_masked = outside is self._as_term(make.constant(-math.inf, self.dtype))
        sums = sums.each(lambda term: kept(condition)(term or make.constant(1, node.dtype)))
        return replace(sums.then(kept(is_any)), operands=sums.operands if is_masked else (self.score,))

    def _slope(self, node: Expr) -> float | None:
        """The constant factor of the score, if nothing else moves."""
        if node is self.score or not self._moves(node):
            return float(node is self.score)
        if not node.dtype.is_float or not is_op(node, "add", "sub", "neg", "cast", "mul", "div"):
            return None
        slopes = [slope for arg in node.args if (slope := self._slope(arg)) is not None]
        if len(slopes) < len(node.args):
            return None
        if is_op(node, "mul", "div"):
            factors = [arg.value for arg in node.args[is_op(node, "div") :] if isinstance(arg, Const)]
            if not factors or not factors[0] or not math.isfinite(factor := float(factors[0].real)):
                return None
            return sum(slopes) * factor if is_op(node, "mul") else slopes[0] / factor
        return sum(slopes[:-1]) + (-slopes[-1] if is_op(node, "sub", "neg") else slopes[-1])


def _product(many: _Sums, one: _Sums) -> _Sums:
    [factor] = one.terms

    def times(term: Expr | None) -> Expr | None:
        return make.op("mul", term, factor) if term and factor else term or factor

    return _Sums(
        tuple(map(times, many.terms)),
        # A power goes first, since it makes zero of sums that a huge gap would make infinite.
        lambda sums: many.rescale([one.rescale([each])[0] for each in sums]),
        lambda sums: one.finish([many.finish(sums)]),
        many.vanishes or one.vanishes,
        (*many.operands, *one.operands),
    )


def _apply(operation: str, total: Expr, factor: Expr) -> Expr:
    return make.op(operation, total, make.cast(factor, total.dtype))


def _scaled(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else make.op("neg", value) if factor == -1 else make.op("mul", value, factor)
