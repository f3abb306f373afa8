"""The part of a buffer that some accesses touch while inner loops vary and outer ones stand still.

An index is split into a base that is fixed and a part that varies, and only the latter is bounded.
A tile therefore has a constant extent; near an edge it overhangs, and its stores are guarded.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelgen._core.arith.division import floor_divmod, unwrapped
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant, is_polynomial
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var, int_value, is_op
from kernelgen._core.ir.walk import mentions, postorder, solve, variables

_WIDEST_DATA_RANGE = 1024


@dataclass(frozen=True)
class Access:
    indices: tuple[Expr, ...]
    # The variables that vary, each from zero to below its extent.
    varying: Mapping[Var, Expr]
    facts: Facts


@dataclass(frozen=True)
class Window:
    """`base + step*t` for `t` below `extent`, as a row-major position in consecutive dimensions.

    It nearly always has one dimension. After a fuse and a split no box is exact, but an interval is.
    """

    dimensions: range
    base: Expr
    step: int
    extent: Expr
    # What hangs over one end of the dimension stands for the other end, as for the readers of a roll.
    wraps: bool = False


@dataclass(frozen=True)
class _Span:
    """Values from `base` to `base + width`, `step` apart. `width` depends on sizes alone."""

    base: Poly
    width: Poly
    step: int


def whole(shape: Sequence[Expr]) -> list[Window]:
    return [Window(range(d, d + 1), make.ZERO, 1, extent) for d, extent in enumerate(shape)]


def cover(accesses: Sequence[Access], shape: Sequence[Expr], facts: Facts, may_wrap: bool = False) -> list[Window]:
    """Windows, in order of dimension, whose product holds every accessed element of the shape."""
    boxes = [_window(accesses, shape, range(d, d + 1), facts) for d in range(len(shape))]
    if may_wrap:
        boxes = [min([box], [_wrapping(accesses, shape, box, facts)], key=_size)[0] for box in boxes]
    windows = []
    for is_divided, run in itertools.groupby(range(len(shape)), lambda d: _is_divided(accesses, d)):
        members = list(run)
        options = [boxes[members[0] : members[-1] + 1]]
        if is_divided:
            for first, last in itertools.combinations(members, 2):
                interval = _window(accesses, shape, range(first, last + 1), facts)
                options.append([*boxes[members[0] : first], interval, *boxes[last + 1 : members[-1] + 1]])
        windows.extend(min(options, key=_size))
    return windows


def _is_size(expr: Expr) -> bool:
    """Whether it may be part of an extent. The counter of a loop on the host may not: memory outlasts its steps."""
    return is_invariant(expr) and not any(var.dtype.is_index for var in variables(expr))


def _size(windows: list[Window]) -> float:
    size = int_value(make.product(window.extent for window in windows))
    return math.inf if size is None else size


def _is_divided(accesses: Sequence[Access], dimension: int) -> bool:
    return any(
        is_op(node, "floordiv", "floormod") and mentions(node, access.varying)
        for access in accesses
        for node in postorder([access.indices[dimension]])
    )


def _window(accesses: Sequence[Access], shape: Sequence[Expr], dimensions: range, facts: Facts) -> Window:
    extents = shape[dimensions.start : dimensions.stop]
    everything = Window(dimensions, make.ZERO, 1, simplify(make.product(extents), facts))
    spans = []
    for access in accesses:
        position = make.flatten(access.indices[dimensions.start : dimensions.stop], extents)
        spans.append(_SpanFinder(access).find(simplify(position, access.facts)))
    span = _union(spans, facts) or (
        _clamped(accesses, dimensions.start, extents[0], facts) if len(extents) == 1 else None
    )
    if span is None:
        return everything
    step = span.step or 1
    extent = floor_divmod(span.width, Poly.of(step), facts)[0] + 1
    if facts.nonnegative(extent - everything.extent):
        return everything
    return Window(dimensions, span.base.expr(), step, extent.expr())


def _wrapping(accesses: Sequence[Access], shape: Sequence[Expr], box: Window, facts: Facts) -> Window:
    d = box.dimensions.start
    if not any(is_op(access.indices[d], "floormod") for access in accesses) or not facts.positive(shape[d]):
        return box
    spans = [_SpanFinder(each).find(unwrapped(simplify(each.indices[d]), shape[d]).expr()) for each in accesses]
    span = _union(spans, facts)
    return (
        box if span is None else replace(box, base=span.base.expr(), step=1, extent=(span.width + 1).expr(), wraps=True)
    )


def _clamped(accesses: Sequence[Access], dimension: int, extent: Expr, facts: Facts) -> _Span | None:
    """For reads that are clamped to the tensor: the span that they would have otherwise, moved to touch it."""
    last, spans = Poly.of(extent) - 1, []
    for access in accesses:
        index = simplify(access.indices[dimension], access.facts)
        while is_op(index, "min", "max"):
            edge = last if is_op(index, "min") else Poly({})
            inner = [arg for arg in index.args if Poly.of(arg) != edge]
            if len(inner) != 1:
                break
            index = inner[0]
        spans.append(_SpanFinder(access).find(index))
    if (span := _union(spans, facts)) is None:
        return None
    base = make.op("min", make.op("max", span.base.expr(), (-span.width).expr()), last.expr())
    return _Span(Poly.of(simplify(base, facts)), span.width, 1)


def _union(spans: Sequence[_Span | None], facts: Facts) -> _Span | None:
    union = spans[0]
    for span in spans[1:]:
        if union is None or span is None or not _is_size((gap := span.base - union.base).expr()):
            return None
        first, second = (union, span) if facts.nonnegative(gap) else (span, union)
        gap = second.base - first.base
        if not facts.nonnegative(gap):
            return None
        step = math.gcd(first.step, second.step, *gap.terms.values())
        union = _Span(first.base, _larger(first.width, gap + second.width, facts), step)
    return union


def _larger(a: Poly, b: Poly, facts: Facts) -> Poly:
    return Poly.of(simplify(make.op("max", a.expr(), b.expr()), facts))


class _SpanFinder:
    def __init__(self, access: Access) -> None:
        self._varying, self._facts = access.varying, access.facts

    def find(self, index: Expr) -> _Span | None:
        return solve(index, self._step)

    def _is_fixed(self, node: Expr) -> bool:
        # A load cannot be moved to the attach point, where the guards around it no longer hold.
        return node.is_pure and not mentions(node, self._varying)

    def _step(self, node: Expr) -> Generator[Expr, _Span | None, _Span | None]:
        span = None
        if self._is_fixed(node):
            span = _Span(Poly.of(node), Poly({}), 0)
        elif isinstance(node, Var) and _is_size(self._varying[node]):
            span = _Span(Poly({}), Poly.of(self._varying[node]) - 1, 1)
        elif is_polynomial(node) and node not in Poly.of(node).atoms:
            span = yield from self._polynomial(Poly.of(node))
        elif is_op(node, "floordiv", "floormod") and _is_size(divisor := node.args[1]):
            if self._facts.positive(divisor):
                span = self._division(is_op(node, "floordiv"), (yield node.args[0]), Poly.of(divisor))
        elif is_op(node, "min", "max"):
            a, b = (yield node.args[0]), (yield node.args[1])
            if a and b:
                base = simplify(node.with_args([a.base.expr(), b.base.expr()]), self._facts)
                span = _Span(Poly.of(base), _larger(a.width, b.width, self._facts), 1)
        elif is_op(node, "select"):
            span = _union([(yield node.args[1]), (yield node.args[2])], self._facts)
        low, high = self._facts.interval(node)
        # The limits of a loaded value's type are a worse guess than the whole dimension.
        is_telling = high - low <= _WIDEST_DATA_RANGE or (node.is_pure and high - low < 2**31)
        if is_telling and (span is None or self._facts.positive(span.width - int(high - low))):
            return _Span(Poly.of(int(low)), Poly.of(int(high - low)), 1)
        return span

    def _polynomial(self, poly: Poly) -> Generator[Expr, _Span | None, _Span | None]:
        base, moving = poly.partition(lambda monomial: all(map(self._is_fixed, monomial)))
        width, step = Poly({}), 0
        for atom in moving.atoms:
            scale, moving = moving.split(atom)
            span = yield atom
            if span is None or not _is_size(scale.expr()):
                return None
            if self._facts.nonnegative(scale):
                base, width = base + scale * span.base, width + scale * span.width
            elif self._facts.nonnegative(-scale):
                base, width = base + scale * (span.base + span.width), width - scale * span.width
            else:
                return None
            step = math.gcd(step, span.step * math.gcd(*scale.terms.values()))
        return _Span(base, width, step)

    def _division(self, is_quotient: bool, dividend: _Span | None, divisor: Poly) -> _Span | None:
        period = None if is_quotient else _Span(Poly({}), divisor - 1, 1)
        if dividend is None:
            return period
        quotient, remainder = floor_divmod(dividend.base, divisor, self._facts)
        # The furthest into a period that the base can lie.
        furthest = divisor - 1
        if _is_size(remainder.expr()):
            furthest = remainder
        elif divisor.constant:
            alignment = math.gcd(dividend.base.content, divisor.constant)
            furthest = divisor - alignment + dividend.base.offset % alignment
        periods = floor_divmod(furthest + dividend.width, divisor, self._facts)[0]
        if is_quotient:
            return _Span(quotient, periods, 1)
        return _Span(remainder, dividend.width, dividend.step) if periods.constant == 0 else period
