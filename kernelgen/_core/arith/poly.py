"""Integer polynomials over atoms: the normal form of every address and guard.

An atom is any index expression that is not a sum or product: a variable, a quotient, a minimum, a
loaded value. Affine forms would not do, because `i*m + j` with a symbolic `m` is everyday input.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Load, Op, Var
from kernelgen._core.ir.varying import Varying
from kernelgen._core.ir.walk import postorder

Monomial = tuple[Expr, ...]

# A larger product stays an atom, so that repeated squaring cannot exhaust memory.
_MAX_PRODUCT_TERMS, _MAX_DEGREE = 256, 32


def rank(expr: Expr) -> tuple[Any, ...]:
    """A sort key that puts sizes first, then outer loops, and every atom after its parts.

    It depends on structure and on the relative age of variables, so it is the same in every process.
    """
    if "rank" not in expr.memo:
        for node in postorder([expr], lambda node: "rank" in node.memo):
            node.memo["rank"] = _rank(node, tuple(arg.memo["rank"] for arg in node.args))
    key: tuple[Any, ...] = expr.memo["rank"]
    return key


def _rank(node: Expr, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(node, Varying):  # after the sizes and the outer loops, whatever is made of those
        return -1, (node.serial + 1) << 32, node.name, node.serial, ()
    if isinstance(node, Var):
        return -1 if node.is_from_host else node.serial, 0, node.name, node.serial, ()
    if isinstance(node, Const):
        return -1, 0, repr(node.value), 0, ()
    label = node.name if isinstance(node, Op) else node.buffer.name if isinstance(node, Load) else ""
    innermost = max((part[0] for part in parts), default=-1)
    return innermost, 1 + max((part[1] for part in parts), default=0), label, 0, parts


def is_invariant(expr: Expr) -> bool:
    """Whether the value depends on the call's sizes and scalars alone."""
    return expr.is_pure and rank(expr)[0] < 0


def is_polynomial(node: Expr) -> bool:
    return isinstance(node, Op) and node.dtype == INDEX and node.name in ("add", "sub", "mul", "neg")


class Poly:
    __slots__ = ("terms",)

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = {monomial: f for monomial, f in terms.items() if f} if 0 in terms.values() else terms

    @staticmethod
    def of(value: Poly | Expr | int) -> Poly:
        if isinstance(value, Poly):
            return value
        if isinstance(value, int):
            return Poly({(): value})
        if isinstance(value, Const):
            return Poly({(): int(value.value)})
        if not is_polynomial(value):
            return Poly({(value,): 1})
        if "poly" not in value.memo:
            _expand(value)
        poly: Poly = value.memo["poly"]
        return poly

    @staticmethod
    def sum(parts: Iterable[Poly]) -> Poly:
        terms: dict[Monomial, int] = {}
        for part in parts:
            for monomial, factor in part.terms.items():
                terms[monomial] = terms.get(monomial, 0) + factor
        return Poly(terms)

    def __add__(self, other: Poly | Expr | int) -> Poly:
        return self._plus(Poly.of(other), 1)

    def __sub__(self, other: Poly | Expr | int) -> Poly:
        return self._plus(Poly.of(other), -1)

    def _plus(self, other: Poly, sign: int) -> Poly:
        terms = self.terms.copy()
        for monomial, factor in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + sign * factor
        return Poly(terms)

    def __neg__(self) -> Poly:
        return self * -1

    def __mul__(self, other: Poly | Expr | int) -> Poly:
        if isinstance(other, int):
            return Poly({monomial: factor * other for monomial, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for right, right_factor in Poly.of(other).terms.items():
            for left, left_factor in self.terms.items():
                monomial = tuple(sorted(left + right, key=rank)) if left and right else left or right
                terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
        return Poly(terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    @property
    def offset(self) -> int:
        return self.terms.get((), 0)

    @property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.offset

    @property
    def degree(self) -> int:
        return max(map(len, self.terms), default=0)

    @property
    def content(self) -> int:
        """The greatest integer that divides every term but the offset."""
        return math.gcd(*(factor for monomial, factor in self.terms.items() if monomial))

    @property
    def atoms(self) -> list[Expr]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @property
    def innermost_atom(self) -> Expr:
        return max(self.atoms, key=rank)

    def partition(self, keep: Callable[[Monomial], bool]) -> tuple[Poly, Poly]:
        """The terms whose monomial passes `keep`, and the others."""
        kept = {monomial: factor for monomial, factor in self.terms.items() if keep(monomial)}
        return Poly(kept), Poly({monomial: f for monomial, f in self.terms.items() if monomial not in kept})

    def split(self, atom: Expr) -> tuple[Poly, Poly]:
        """`coefficient` and `rest` such that the polynomial is `coefficient * atom + rest`."""
        coefficient, rest = {}, {}
        for monomial, factor in self.terms.items():
            if atom in monomial:
                coefficient[_without(monomial, (atom,))] = factor
            else:
                rest[monomial] = factor
        return Poly(coefficient), Poly(rest)

    def divide(self, divisor: Poly) -> tuple[Poly, Poly]:
        """`quotient` and `rest` such that the polynomial is `quotient * divisor + rest`.

        Only the terms that are whole multiples of the divisor's leading term go into the quotient.
        """
        lead = max(divisor.terms, key=lambda monomial: (len(monomial), [rank(atom) for atom in monomial]))
        lead_factor, needed = divisor.terms[lead], collections.Counter(lead)
        quotient, rest = Poly({}), self
        for degree in range(self.degree, len(lead) - 1, -1):
            step = Poly({
                _without(monomial, lead): factor // lead_factor
                for monomial, factor in rest.terms.items()
                if len(monomial) == degree and factor % lead_factor == 0
                if not lead or needed <= collections.Counter(monomial)
            })  # fmt: skip
            if step.terms:
                quotient, rest = quotient + step, rest - step * divisor
        return quotient, rest

    def floor_scaled(self, divisor: int) -> Poly:
        """The polynomial over an integer that divides its `content`, rounded down."""
        return Poly({monomial: factor // divisor for monomial, factor in self.terms.items()})

    def substitute(self, values: Mapping[Expr, Poly]) -> Poly:
        parts = []
        for monomial, factor in self.terms.items():
            part = Poly({tuple(atom for atom in monomial if atom not in values): factor})
            parts.append(functools.reduce(Poly.__mul__, [values[atom] for atom in monomial if atom in values], part))
        return Poly.sum(parts)

    def expr(self) -> Expr:
        """As a person would write it: large strides first, sizes factored out, the offset last."""
        if self.constant is not None:
            return make.index(self.constant)
        sizes = collections.Counter(a for monomial in self.terms for a in dict.fromkeys(monomial) if is_invariant(a))
        common = min(sizes, key=lambda atom: (-sizes[atom], rank(atom)), default=None)
        rest, summands = self, []
        if common is not None and sizes[common] > 1:
            coefficient, rest = self.split(common)
            sign = -1 if all(factor < 0 for factor in coefficient.terms.values()) else 1
            summands.append((sign, make.op("mul", (coefficient * sign).expr(), common)))
        for monomial, factor in sorted(rest.terms.items(), key=_reading_order):
            factors = [*sorted(monomial, key=is_invariant), make.index(abs(factor))]
            summands.append((factor, make.product(factors)))
        # A positive term leads if there is one, which spares a unary minus.
        sign, first = summands.pop(next((k for k, (sign, _) in enumerate(summands) if sign > 0), 0))
        result = first if sign > 0 else make.op("neg", first)
        for sign, summand in summands:
            result = make.op("add" if sign > 0 else "sub", result, summand)
        if is_polynomial(result):
            result.memo.setdefault("poly", self)
            result.memo["is_normal"] = True
        return result


def _reading_order(term: tuple[Monomial, int]) -> tuple[Any, ...]:
    monomial, factor = term
    return all(map(is_invariant, monomial)), -len(monomial), -abs(factor), [rank(atom) for atom in monomial]


def _without(monomial: Monomial, atoms: Monomial) -> Monomial:
    remaining = list(monomial)
    for atom in atoms:
        remaining.remove(atom)
    return tuple(remaining)


def _expand(root: Expr) -> None:
    for node in postorder([root], lambda node: "poly" in node.memo or not is_polynomial(node)):
        assert isinstance(node, Op)
        left, right = Poly.of(node.args[0]), Poly.of(node.args[-1])
        if node.name == "mul":
            sizes = len(left.terms), len(right.terms)
            is_huge = (
                min(sizes) > 1 and math.prod(sizes) > _MAX_PRODUCT_TERMS
            ) or left.degree + right.degree > _MAX_DEGREE
            node.memo["poly"] = Poly({(node,): 1}) if is_huge else left * right
        else:
            node.memo["poly"] = -left if node.name == "neg" else left + right if node.name == "add" else left - right
