"""Floor division of polynomials, by a few general rules.

Multiples of the divisor come out; a rest within one period needs no division; common factors
cancel; nested divisions merge; `d*(x//d) + x%d` recombines to `x`, and `d*(x//d % e) + x%d` to `x % (d*e)`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.interval import floor_divide
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, is_op
from kernelgen._core.ir.walk import postorder

_ZERO = Poly({})
_SHORT_PERIOD = 16


def floor_divmod(dividend: Poly, divisor: Poly, facts: Facts) -> tuple[Poly, Poly]:
    """The quotient and remainder; both are zero where the divisor is."""
    if divisor.constant == 0 or dividend.constant == 0:
        return _ZERO, _ZERO
    if divisor.constant is not None and divisor.constant < 0:
        quotient, remainder = floor_divmod(-dividend, -divisor, facts)
        return quotient, -remainder
    if not facts.positive(divisor):
        return _atoms(dividend, divisor)
    whole, rest = dividend.divide(divisor)
    if divisor.constant is not None:
        periods = rest.offset // divisor.constant
        whole, rest = whole + periods, rest - divisor * periods
    elif not facts.nonnegative(rest) and facts.nonnegative(dividend):
        whole, rest = _ZERO, dividend  # a dividend that may be negative costs more than it saves
    quotient, remainder = _divide_rest(rest, divisor, facts)
    return whole + quotient, remainder


def unwrapped(index: Expr, period: Expr) -> Poly:
    """An index without its remainder by a period, such as `i - 1` for the `(i + 99) % 100` of a roll."""
    if not is_op(index, "floormod") or Poly.of(index.args[1]) != (size := Poly.of(period)):
        return Poly.of(index)
    dividend = Poly.of(index.args[0])
    if size.constant:
        return dividend - (dividend.offset + size.constant // 2) // size.constant * size.constant
    whole, rest = dividend.divide(size)
    return dividend if whole.constant is None else rest


def recombine(poly: Poly, facts: Facts) -> Poly:
    """Writes `x % d` as `x - d*(x//d)` wherever that cancels a quotient."""
    while True:
        atoms = poly.atoms
        remainders = [atom for atom in atoms if is_op(atom, "floormod")]
        rules = [_without_remainder, _without_quotient] * any(is_op(atom, "floordiv") for atom in atoms)
        rules += [_with_longer_period] * (len(remainders) > 1)
        rewritten = (rule(poly, atom, facts) for rule in rules for atom in remainders)
        simpler = next((other for other in rewritten if other and _divisions(other) < _divisions(poly)), None)
        if simpler is None:
            return poly
        poly = simpler


def rejoin(poly: Poly, facts: Facts) -> Poly:
    """Like `recombine`, for a quotient and a remainder that are still spelled alike. Simplified, they may not be."""
    for atom in poly.atoms:
        if is_op(atom, "floormod") and (quotient := make.op("floordiv", *atom.args)) in poly.atoms:
            dividend, divisor = map(Poly.of, atom.args)
            joined = poly.substitute({atom: dividend - divisor * quotient})
            if quotient not in joined.atoms and facts.positive(divisor):
                return rejoin(joined, facts)
    return poly


def _without_remainder(poly: Poly, remainder: Expr, facts: Facts) -> Poly | None:
    dividend, divisor = map(Poly.of, remainder.args)
    if not facts.positive(divisor):
        return None
    quotient = floor_divmod(dividend, divisor, facts)[0]
    rewritten = poly.substitute({remainder: dividend - quotient * divisor})
    left_over = set(quotient.atoms).difference(dividend.atoms).intersection(rewritten.atoms)
    return None if left_over else rewritten


def _without_quotient(poly: Poly, remainder: Expr, facts: Facts) -> Poly | None:
    """For a remainder that has lost multiples of its divisor, which the quotient keeps, perhaps in two steps."""
    period = Poly.of(remainder.args[1])
    for quotient in (atom for atom in poly.atoms if is_op(atom, "floordiv")):
        dividend, divisor = map(Poly.of, quotient.args)
        inner = next((a for a in dividend.atoms if is_op(a, "floordiv") and dividend.terms.get((a,)) == 1), None)
        if inner is not None and divisor != period and facts.positive(inner.args[1]):
            dividend, divisor = (dividend - inner) * inner.args[1] + inner.args[0], divisor * inner.args[1]
        if (
            divisor == period
            and facts.positive(period)
            and floor_divmod(dividend, period, facts)[1].expr() is remainder
        ):
            rewritten = poly.substitute({remainder: dividend - period * quotient})
            return None if quotient in rewritten.atoms else rewritten
    return None


def _with_longer_period(poly: Poly, remainder: Expr, facts: Facts) -> Poly | None:
    """For the middle digit of a fused index, which joins the digit below it."""
    dividend, periods = map(Poly.of, remainder.args)
    for quotient in (atom for atom in dividend.atoms if is_op(atom, "floordiv")):
        inner, period = map(Poly.of, quotient.args)
        factor, rest = poly.split(remainder)
        step, uneven = factor.divide(period)
        if not uneven.terms and facts.positive(period) and facts.positive(periods):
            whole = inner + (dividend - quotient) * period
            low = floor_divmod(whole, period, facts)[1]
            if low.atoms and set(low.atoms) <= set(rest.atoms):
                joined = rest + step * (floor_divmod(whole, period * periods, facts)[1] - low)
                return joined if set(low.atoms).isdisjoint(joined.atoms) else None
    return None


def _divisions(poly: Poly) -> tuple[int, ...]:
    """In all, and at the top. Recombining may bring to the top some that were there already, inside a dividend."""
    return tuple(
        sum(is_op(node, "floordiv", "floormod") for node in nodes) for nodes in (postorder(poly.atoms), poly.atoms)
    )


def _atoms(dividend: Poly, divisor: Poly) -> tuple[Poly, Poly]:
    operands = dividend.expr(), divisor.expr()
    return Poly.of(make.op("floordiv", *operands)), Poly.of(make.op("floormod", *operands))


def _is_below(rest: Poly, divisor: Poly, facts: Facts) -> bool:
    return facts.nonnegative(rest) and facts.positive(divisor - rest)


def _divide_rest(rest: Poly, divisor: Poly, facts: Facts) -> tuple[Poly, Poly]:
    low = facts.interval(rest)[0]
    periods = int(floor_divide(low, divisor.constant)) if divisor.constant and math.isfinite(low) else 0
    # An offset of nearly a period is a small step back, which an assumption may keep inside the next one.
    steps_back = bool(divisor.constant) and 2 * rest.offset > (divisor.constant or 0) > _SHORT_PERIOD
    for count in range(periods, periods + 1 + steps_back):
        if _is_below(rest - divisor * count, divisor, facts):
            return Poly.of(count), rest - divisor * count
    for factor in _factors(rest, divisor):
        coarse, fine = rest.divide(factor)
        if factor.constant:
            coarse, fine = coarse + fine.offset // factor.constant, fine - factor * (fine.offset // factor.constant)
        if coarse.terms and facts.positive(factor) and _is_below(fine, factor, facts):
            quotient, remainder = floor_divmod(coarse, divisor.divide(factor)[0], facts)
            return quotient, remainder * factor + fine
    return _merge_quotient(rest, divisor, facts), _merge_remainder(rest, divisor, facts)


def _factors(rest: Poly, divisor: Poly) -> Iterator[Poly]:
    """Proper factors of the divisor that some terms of `rest` may share."""
    content = math.gcd(*divisor.terms.values())
    shared = {math.gcd(content, factor) for monomial, factor in rest.terms.items() if monomial}
    candidates = [Poly.of(factor) for factor in sorted(shared - {1}, reverse=True)]
    candidates += [Poly.of(atom) for atom in divisor.atoms if not divisor.split(atom)[1].terms]
    return (factor for factor in candidates if factor != divisor)


def _merge_quotient(rest: Poly, divisor: Poly, facts: Facts) -> Poly:
    inner = rest.innermost_atom if rest.atoms else None
    if inner is not None and is_op(inner, "floordiv", "floormod") and facts.positive(inner.args[1]):
        dividend, inner_divisor = map(Poly.of, inner.args)
        if is_op(inner, "floordiv") and (offset := (rest - inner).constant) is not None:
            return floor_divmod(dividend + inner_divisor * offset, inner_divisor * divisor, facts)[0]
        periods, left_over = inner_divisor.divide(divisor)
        if is_op(inner, "floormod") and rest == Poly.of(inner) and not left_over.terms:
            return floor_divmod(floor_divmod(dividend, divisor, facts)[0], periods, facts)[1]
    return _atoms(rest, divisor)[0]


def _merge_remainder(rest: Poly, divisor: Poly, facts: Facts) -> Poly:
    for inner in rest.atoms:
        if is_op(inner, "floormod") and facts.positive(inner.args[1]):
            coefficient = rest.split(inner)[0]
            if inner not in coefficient.atoms and not (coefficient * inner.args[1]).divide(divisor)[1].terms:
                return floor_divmod(rest.substitute({inner: Poly.of(inner.args[0])}), divisor, facts)[1]
    return _atoms(rest, divisor)[1]
