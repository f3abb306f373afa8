"""Finds the terms of a reduction that are unpacked from one integer, as two 4-bit weights are from a byte."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from kernelgen._auto.analysis.units import Read, Unit
from kernelgen._auto.cpu import costs
from kernelgen._auto.cpu.part import SizedLoop, fuse, loop_over, order, split
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Var, int_value, is_op
from kernelgen._core.ir.walk import loads, mentions, postorder, substitute
from kernelgen._language.schedule.stage import Stage
from kernelgen._language.tensor.axis import Axis

_COUNTS = (2, 4, 8)


class Fields(NamedTuple):
    """`per_word` terms along an axis, `distance` apart, come from one word. The words lie side by side."""

    axis: Axis
    per_word: int
    distance: int

    def loops(self, unit: Unit, stage: Stage) -> tuple[list[SizedLoop], list[SizedLoop]]:
        """The loop over the words, and the innermost, over the fields of one."""
        whole = loop_over(unit, self.axis)._replace(is_fixed=False)
        words, field = split(stage, whole, self.per_word * self.distance, "term", "field")
        words = words._replace(is_fixed=not unit.is_symbolic([self.axis]))
        if self.distance > 1:
            field, word = split(stage, field, self.distance, "field", "word")
            order(stage, [words, word, field])
            words = fuse(stage, [words, word], "term")
        return [words], [field]


def _integer_term(unit: Unit) -> Read | None:
    """The largest, of a reduction over one plain axis."""
    integers = [term for term in unit.terms if term.load.dtype.is_integer and len(unit.reduced) == 1]
    return None if unit.ragged else max(integers, key=lambda term: term.bytes, default=None)


def has_fields(unit: Unit) -> bool:
    """Whether neighbouring terms may come from one integer, whichever way the integers lie."""
    return _integer_term(unit) is not None and unit.reduced[0] in unit.irregular


def unpacked_term(unit: Unit) -> Read | None:
    """The read of small integers that a reduction of floats finds side by side, in long enough rows."""
    words, fields = _integer_term(unit), packed_fields(unit)
    if words is None or unit.core_definition is None or not unit.core_definition.values[0].dtype.is_float:
        return None
    is_along = fields or (words.strides.get(unit.reduced[0]) == 1 and words.load.dtype.itemsize == 1)
    is_long = unit.size(unit.reduced) // (fields.per_word if fields else 1) >= costs.LEAST_STREAMED_RUN
    return words if is_along and is_long else None


def packed_fields(unit: Unit) -> Fields | None:
    """However the unpacking is spelled: each likely layout is tried, to see whether its fields read the same word."""
    if (words := _integer_term(unit)) is None or (definition := unit.core_definition) is None:
        return None
    (axis,), simplify = unit.reduced, Simplifier()
    if definition.ranges[axis][0] is not make.ZERO or not has_fields(unit):
        return None
    tests = [node for node in postorder(definition.values) if is_op(node, "lt", "le", "floordiv", "floormod")]
    sizes = {int_value(arg) or 1 for node in tests if mentions(node, {axis.var}) for arg in node.args}
    run, word = Var("run", INDEX), Var("word", INDEX)
    for distance, count in itertools.product(sorted({1, *(size for size in sizes if size > 1)}), _COUNTS):
        if distance > 1 and (int_value(unit.exact_extent(axis)) or 1) % (count * distance):
            continue
        runs = make.ceildiv(unit.exact_extent(axis), count * distance)
        facts = Facts().within(run, make.ZERO, runs).within(word, make.ZERO, make.index(distance))
        first = Poly.of(run) * (count * distance) + (word if distance > 1 else 0)
        positions = [(first + field * distance).expr() for field in range(count)]
        terms = [simplify(substitute(v, {axis.var: at}), facts) for v in definition.values for at in positions]
        if len(reads := [load for load in loads(*terms) if load.buffer is words.buffer]) == 1:
            address = Poly.of(simplify(make.flatten(reads[0].args, words.buffer.shape), facts))
            if address.split(word if distance > 1 else run)[0].constant == 1:
                return Fields(axis, count, distance)
    return None
