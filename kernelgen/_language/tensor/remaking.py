"""Copies the part of a definition that depends on some tensors or variables, with others in their place."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir.expr import Buffer, Expr, Load
from kernelgen._core.ir.program import Check
from kernelgen._core.ir.varying import Varying, varyings
from kernelgen._core.ir.walk import convert, loads, map_expressions, rebuild
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.control import Loop
from kernelgen._language.tensor.producers import (
    Computed,
    Imperative,
    Producer,
    made_by,
    new_buffer,
    producers_first,
)
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.update import Update

# An array, or a scalar.
Value = Buffer | Expr


def producers_of(values: Sequence[Value], ends: Container[Producer] = ()) -> list[Producer]:
    """All that some values depend on, short of the `ends`, producers first."""
    scalars = [value for value in values if isinstance(value, Expr)]
    buffers = [value for value in values if isinstance(value, Buffer)] + [load.buffer for load in loads(*scalars)]
    buffers += [var.source for var in varyings(*scalars) if var.source]
    return producers_first([each for each in map(made_by, buffers) if each not in ends], ends)


def remade(
    values: Sequence[Value],
    buffers: Mapping[Buffer, Buffer],
    exprs: Mapping[Expr, Expr] | None = None,
    ends: Container[Producer] = (),
) -> list[Value]:
    """What does not depend on the replaced ones is shared with the original, and so are the `ends`."""
    remaker = Remaker(buffers, exprs or {})
    for producer in producers_of(values, ends) if buffers or exprs else ():
        remaker.visit(producer)
    return [remaker.expr(value) if isinstance(value, Expr) else remaker.buffer(value) for value in values]


class Remaker:
    def __init__(self, buffers: Mapping[Buffer, Buffer], exprs: Mapping[Expr, Expr]) -> None:
        self._buffers, self._memo = dict(buffers), dict(exprs)

    def buffer(self, buffer: Buffer) -> Buffer:
        return self._buffers.get(buffer, buffer)

    def expr(self, expr: Expr) -> Expr:
        return convert(expr, self._node, self._memo)

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        if isinstance(node, Load):
            return Load(self.buffer(node.buffer), args)
        if not isinstance(node, Varying):
            return rebuild(node, args)
        ends = [end and self._size(end) for end in (node.start, node.stop)]
        source = node.source and self.buffer(node.source)
        if ends == [node.start, node.stop] and source is node.source:
            return node
        moved = Varying(node.name, *ends)
        moved.source = source
        return moved

    def _size(self, size: Expr) -> Expr:
        return size if (moved := self.expr(size)) is size else simplify(moved)

    def _shape(self, buffer: Buffer) -> list[Expr]:
        return list(map(self._size, buffer.shape))

    def _axis(self, axis: Axis) -> Axis:
        start, extent = self._size(axis.start), self._size(axis.extent)
        return axis if (start, extent) == (axis.start, axis.extent) else replace(axis, start=start, extent=extent)

    def visit(self, old: Producer) -> None:
        roots = [*old.expressions, *(check.condition for check in old.requirements)]
        is_same = self._buffers.keys().isdisjoint(old.inputs) and all(self.expr(root) is root for root in roots)
        if is_same or old.outputs[0] in self._buffers:
            return
        outputs = [new_buffer(b.name, b.dtype, self._shape(b)) for b in old.outputs]
        self.adopt(self._producer(old, outputs), old)
        self._buffers.update(zip(old.outputs, outputs, strict=True))

    def adopt(self, new: Producer, old: Producer) -> None:
        """Gives a copy what its constructor does not take."""
        new.tag, new.attrs, new.arms = old.tag, dict(old.attrs), old.arms
        new.requirements = tuple(
            Check(self.expr(check.condition), tuple(x if isinstance(x, str) else self.expr(x) for x in check.message))
            for check in old.requirements
        )

    def _producer(self, old: Producer, outputs: Sequence[Buffer]) -> Producer:
        def moved(*groups: Sequence[Buffer]) -> list[list[Buffer]]:
            return [list(map(self.buffer, group)) for group in groups]

        if isinstance(old, Computed):
            definition = old.definition.map(self.expr)
            if reduction := definition.reduction:
                reduction = replace(reduction, axes=tuple(map(self._axis, reduction.axes)))
            axes = tuple(map(self._axis, definition.axes))
            return Computed(old.name, replace(definition, outputs=tuple(outputs), axes=axes, reduction=reduction))
        if isinstance(old, Update):
            # Each update has a patch of its own, even one that has not changed.
            patch = made_by(self.buffer(old.patch))
            assert isinstance(patch, Computed)
            if patch.outputs[0] is old.patch:
                twin = new_buffer(old.patch.name, old.patch.dtype, old.patch.shape)
                patch = Computed(patch.name, replace(patch.definition, outputs=(twin,)))
                patch.arms = old.arms
            region = replace(old.region.map(self.expr), shape=outputs[0].shape, axes=patch.definition.axes)
            return Update(old.name, outputs, old.origin, self.buffer(old.base), patch.outputs[0], region, old.combine)
        if isinstance(old, Loop):
            index = self.expr(old.index)
            assert isinstance(index, Varying)
            inits, states, nexts = moved(old.inits, old.states, old.nexts)
            return Loop(index, inits, states, nexts, old.flag, old.origin, outputs, old.arm)
        if isinstance(old, Recurrence):
            inits, updates, states = moved(old.inits, old.updates, old.states)
            return Recurrence(old.name, inits, updates, states, old.origin, outputs)
        if isinstance(old, Imperative):
            own = dict(zip(old.outputs, outputs, strict=True))
            views = {view: own.get(buffer) or self.buffer(buffer) for view, buffer in old.views.items()}
            code = replace(old.code, body=map_expressions(old.code.body, self.expr))
            return Imperative(old.name, moved(old.inputs)[0], outputs, code, views, old.origin)
        return type(old)(old.name, outputs, old.origin)
