"""Gives the stages of a loop's body one more axis, so that each does its part of all passes at once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load
from kernelgen._core.ir.varying import Varying, varyings
from kernelgen._core.ir.walk import convert, loads, rebuild
from kernelgen._language.tensor.axis import Axis, data_axis
from kernelgen._language.tensor.control import Carried, Loop
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.flattening import stage_of
from kernelgen._language.tensor.producers import Computed, Producer, definitions_of, made_by, new_buffer
from kernelgen._language.tensor.update import Update, updated

Item = TypeVar("Item")


class NotLiftedError(Exception):
    """What is needed cannot be done for all passes at once."""


class Lifter:
    """The `shared` buffers, of which each pass has its own elements, keep their shape. Any other gains the axis."""

    def __init__(
        self, loop: Loop, inside: Sequence[Producer], count: Expr, shared: Collection[Buffer], is_innermost: bool
    ) -> None:
        self.loop, self.count, self._shared, self._is_innermost = loop, count, shared, is_innermost
        self._inside = {output for each in inside for output in each.outputs}
        self.lifted = {state: init for state, init in zip(loop.states, loop.inits, strict=True) if state in shared}
        for each in inside:
            try:
                if each.outputs[0] not in loop.states:
                    self.lifted.update(zip(each.outputs, self._lift(each), strict=True))
            except NotLiftedError:
                continue  # which matters only if something needs it

    def buffer(self, buffer: Buffer) -> Buffer:
        if buffer in self._inside and buffer not in self.lifted:
            raise NotLiftedError
        return self.lifted.get(buffer, buffer)

    def beside(self, own: Item, others: Sequence[Item]) -> tuple[Item, ...]:
        return (*others, own) if self._is_innermost else (own, *others)

    def in_pass(self, number: Expr) -> Callable[[Expr], Expr]:
        """Rewrites an expression of the body for the pass with this number, counted from zero."""
        index = simplify(make.op("add", self.loop.start, number))
        memo = {self.loop.index.index: index, self.loop.index: make.cast(index, INT64)}

        def rule(node: Expr, args: list[Expr]) -> Expr:
            if isinstance(node, Varying) and node.source in self._inside:
                return make.cast(rule(Load(node.source, ()), []), INT64)
            if not isinstance(node, Load):
                return rebuild(node, args)
            has_axis = node.buffer in self._inside and node.buffer not in self._shared
            return Load(self.buffer(node.buffer), self.beside(number, args) if has_axis else args)

        return lambda expr: convert(expr, rule, memo)

    def require_fixed(self, *sizes: Expr) -> None:
        if not all(size.is_pure for size in sizes) or self.follows(*sizes):
            raise NotLiftedError

    def follows(self, *exprs: Expr) -> bool:
        """Whether some of these may differ from pass to pass."""
        is_read = any(load.buffer in self._inside for load in loads(*exprs))
        return is_read or any(var is self.loop.index or var.source in self._inside for var in varyings(*exprs))

    def definition(self, old: Definition) -> tuple[Definition, Axis]:
        """With its new axis."""
        self.require_fixed(*(end for ends in old.ranges.values() for end in ends))
        axis = data_axis(self.loop.index.name, self.count)
        outputs = [new_buffer(each.name, each.dtype, self.beside(self.count, each.shape)) for each in old.outputs]
        return replace(old.map(self.in_pass(axis.var)), outputs=tuple(outputs), axes=self.beside(axis, old.axes)), axis

    def _lift(self, old: Producer) -> Sequence[Buffer]:
        if isinstance(old, Computed):
            return Computed(old.name, self.definition(old.definition)[0], old.tag).outputs
        if isinstance(old, Update):
            return [self._update(old)]
        first = old.outputs[0]
        self.require_fixed(*(size for output in old.outputs for size in output.shape))
        if isinstance(old, Carried):
            shape = first.shape if first in self._shared else self.beside(self.count, first.shape)
            return Carried(old.name, [new_buffer(first.name, first.dtype, shape)], old.origin).outputs
        if not isinstance(old, Loop) or old.flag is not None or old.stop is None:
            raise NotLiftedError
        self.require_fixed(old.start, old.stop)
        inits, states, nexts = (list(map(self._for_all_passes, each)) for each in (old.inits, old.states, old.nexts))
        return Loop(old.index, inits, states, nexts, None, old.origin).outputs

    def _for_all_passes(self, buffer: Buffer) -> Buffer:
        if buffer in self._inside:
            return self.buffer(buffer)
        own = slice(None, -1) if self._is_innermost else slice(1, None)
        shape = self.beside(self.count, buffer.shape)
        return stage_of(buffer.name, shape, lambda point: Load(buffer, point[own]), self.loop.origin)

    def _update(self, old: Update) -> Buffer:
        patch = made_by(old.patch)
        assert isinstance(patch, Computed)
        values, axis = self.definition(patch.definition)
        region = old.region.map(self.in_pass(axis.var))
        indices = region.indices if old.outputs[0] in self._shared else self.beside(axis.var, region.indices)
        return written(self._for_all_passes(old.base), values, indices, region.where, old.combine)


def written(base: Buffer, values: Definition, indices: Sequence[Expr], where: Expr, combine: str = "") -> Buffer:
    """`updated`, or a plain stage where that would leave nothing of the base."""
    result = updated(base, values, indices, where, combine)
    update = made_by(result)
    assert isinstance(update, Update)
    is_whole = update.region.indices == tuple(axis.var for axis in values.axes) and update.region.where is make.TRUE
    if not is_whole or update.patch.shape != base.shape:
        return result
    [patch] = definitions_of([made_by(update.patch)])
    return Computed(base.name, replace(patch, outputs=(new_buffer(base.name, base.dtype, base.shape),))).outputs[0]
