"""Finds the stages that are much larger than what they are made from, and the short axes beside long ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from kernelgen._auto import costs
from kernelgen._auto.analysis.describe import body_of
from kernelgen._auto.analysis.sizes import Sizes
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value, is_op
from kernelgen._core.ir.walk import loads, mentions, postorder, variables
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Definition


def length(definition: Definition, axes: Collection[Axis]) -> float:
    """Infinite unless it is fixed."""
    return math.prod(int_value(definition.ranges[axis][1]) or math.inf for axis in axes)


def is_short_reduction(definition: Definition, sizes: Sizes) -> bool:
    """Whether many results each combine a few whole rows or planes, as a sum of coordinates does and a window not."""
    axes = [axis for axis in definition.reduction_axes if length(definition, [axis]) > 1]
    if not axes or sizes.elements(definition.outputs[0]) < costs.LEAST_LONG_AXIS:
        return False
    reduced, reads, terms = {axis.var for axis in axes}, loads(*body_of(definition)), length(definition, axes)
    is_plain = all(index in reduced or not mentions(index, reduced) for read in reads for index in read.args)
    is_row = (largest := largest_read(definition, sizes)) is not None and not reduced.isdisjoint(largest.args[-1:])
    return is_plain and terms <= (costs.MAX_SHORT_ROW if is_row else costs.MAX_SHORT_AXIS)


def reusing_axes(definition: Definition, read: Load) -> list[Axis]:
    """The axes of a stage along which a read stands still."""
    return [axis for axis in definition.axes if axis.var not in variables(read) and length(definition, [axis]) > 1]


def largest_read(definition: Definition, sizes: Sizes) -> Load | None:
    return max(loads(*definition.values), key=lambda read: sizes.elements(read.buffer), default=None)


class Broadcasts:
    """`passing` are the stages that are much larger than all that they come from, and that are only reduced again.

    Of those, `paired` are the ones that no matmul multiplies by many columns.
    """

    def __init__(self, plans: Sequence[Plan], whole: Collection[Plan], sizes: Sizes) -> None:
        self._sizes, self._whole = sizes, {output for plan in whole for output in plan.outputs}
        # For each stage that needs no loop of its own: the size of the largest array that it comes from.
        self._sources: dict[Buffer, int] = {}
        given = {plan.outputs[0] for plan in plans if plan.is_input}
        for plan in plans:
            definition = plan.definition
            if definition and (not definition.reduction or is_short_reduction(definition, sizes)):
                # An argument as large as the broadcast, such as a mask, is in memory anyway.
                is_spread = any(map(self.is_broadcast, definition.inputs))
                inputs = [b for b in definition.inputs if not (is_spread and b in given)]
                largest = max((self._behind(b) for b in inputs), default=1)
                self._sources.update(dict.fromkeys(plan.outputs, max(largest, 1)))
        self.passing = self._read_only_by(plans, self._is_long_reduction)
        self.paired = self._read_only_by(plans, self._reduces_in_one_pass)

    def _behind(self, buffer: Buffer) -> int:
        is_stored = buffer in self._whole or buffer not in self._sources
        return self._sizes.elements(buffer) if is_stored else self._sources[buffer]

    def _read_only_by(self, plans: Sequence[Plan], is_fit: Callable[[Definition], bool]) -> set[Buffer]:
        found, needed = set[Buffer](), set(self._whole)
        for plan in reversed(plans):
            if plan.outputs and self.is_broadcast(plan.outputs[0]) and needed.isdisjoint(plan.outputs):
                found.update(plan.outputs)
            elif not (plan.definition and is_fit(plan.definition)):
                needed.update(plan.inputs)
        return found

    def _is_long_reduction(self, definition: Definition) -> bool:
        return definition.reduction is not None and not is_short_reduction(definition, self._sizes)

    def is_broadcast(self, buffer: Buffer, factor: int = costs.LEAST_BROADCAST) -> bool:
        elements = self._sizes.elements(buffer)
        is_large = elements >= costs.LEAST_BROADCAST_ELEMENTS
        return is_large and buffer in self._sources and elements >= factor * self._sources[buffer]

    def _reduces_in_one_pass(self, definition: Definition) -> bool:
        """Apart from a few results that share each term, unlike a matmul."""
        reads = [read for read in loads(*definition.values) if self.is_broadcast(read.buffer)]
        sharing = [length(definition, reusing_axes(definition, read)) for read in reads]
        return self._is_long_reduction(definition) and max(sharing, default=0) < costs.MAX_MERGED


def stacked_axes(definition: Definition) -> list[Axis]:
    """The short axes along which a stage chooses between arrays."""
    choices = [node.args for node in postorder(definition.values) if is_op(node, "select")]
    tests: list[Expr] = [test for test, a, b in choices if test.is_pure and not a.is_pure and not b.is_pure]
    tested = [used[0] for test in tests if len(used := variables(test)) == 1]
    most = {a: costs.MAX_SHORT_ROW if a is definition.axes[-1] else costs.MAX_SHORT_AXIS for a in definition.axes}
    return [a for a in definition.axes if a.var in tested and length(definition, [a]) <= most[a]]
