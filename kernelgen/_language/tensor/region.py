"""The elements that an update writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.walk import mentions, substitute
from kernelgen._language.tensor.axis import Axis


class _ToldAxis(NamedTuple):
    """`axis = (sign * index - offset) // step`, where the offset may use the axes that were solved before."""

    axis: Axis
    # The index is that of a dimension or, after the last, the row-major position.
    dimension: int
    sign: int
    offset: Poly
    step: Poly


@dataclass(frozen=True, eq=False)
class UpdateRegion:
    """Each point of `axes` at which `where` holds names the element `indices` of a tensor of the shape `shape`."""

    shape: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    where: Expr = make.TRUE

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.indices, self.where)

    @property
    def told_axes(self) -> list[Axis]:
        """Those that can be found from the element, so that points which differ in one name different elements."""
        solved = {each.axis for each in self._solutions}
        return [axis for axis in self.axes if axis in solved or axis.extent is make.ONE]

    @property
    def is_one_to_one(self) -> bool:
        return len(self.told_axes) == len(self.axes)

    def map(self, change: Callable[[Expr], Expr]) -> UpdateRegion:
        return UpdateRegion(self.shape, self.axes, tuple(map(change, self.indices)), change(self.where))

    def facts(self, outside: Facts) -> Facts:
        """What holds at each point."""
        return functools.reduce(lambda facts, a: facts.within(a.var, make.ZERO, a.extent), self.axes, outside)

    def locate(self, element: Sequence[Expr]) -> tuple[dict[Var, Expr], Expr]:
        """The told axes of the point that names an element, and a condition without which none does.

        Leaving `where` aside, that condition is exact if the region is one to one.
        """
        given, conditions = [*element, make.flatten(element, self.shape)], []
        point = {axis.var: make.ZERO for axis in self.axes if axis.extent is make.ONE}
        for axis, dimension, sign, offset, step in self._solutions:
            distance = Poly.of(given[dimension]) * sign - substitute(offset.expr(), point)
            point[axis.var] = make.op("floordiv", distance.expr(), step.expr())
            conditions.append(make.in_range(point[axis.var], axis.extent))
        unknown = {axis.var for axis in self.axes} - point.keys()
        for index, own in zip(element, self.indices, strict=True):
            if not mentions(own, unknown):
                conditions.append(make.op("eq", index, substitute(own, point)))
        return point, make.all_of(conditions)

    @functools.cached_property
    def _solutions(self) -> list[_ToldAxis]:
        facts = self.facts(Facts())
        ones = {axis.var: make.ZERO for axis in self.axes if axis.extent is make.ONE}
        candidates = (*self.indices, make.flatten(self.indices, self.shape))
        indices = [Poly.of(simplify(substitute(index, ones), facts)) for index in candidates]
        unknown, found = {axis.var: axis for axis in self.axes if axis.var not in ones}, list[_ToldAxis]()

        def solution(axis: Axis, dimension: int, sign: int) -> _ToldAxis | None:
            step, rest = (indices[dimension] * sign).split(axis.var)
            low, offset = rest.partition(lambda monomial: any(mentions(atom, unknown) for atom in monomial))
            # What the other unknown axes add must stay below one step, as a column does beside a row.
            is_told = step.terms and is_invariant(step.expr()) and facts.nonnegative(low) and facts.positive(step - low)
            return _ToldAxis(axis, dimension, sign, offset, step) if is_told else None

        while unknown:
            tries = (solution(a, d, sign) for d in range(len(indices)) for a in unknown.values() for sign in (1, -1))
            if (solved := next(filter(None, tries), None)) is None:
                break
            found.append(solved)
            del unknown[solved.axis.var]
        return found
