"""Stores the tensors around convolutions with their channels last.

It works on definitions, so it needs to know no operator. Moving an axis changes only where elements
lie: each stage that is moved gets new buffers, and the old stage becomes a view of them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kernelgen._auto.analysis.describe import unclamped
from kernelgen._auto.analysis.sizes import Sizes
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.walk import loads, rewrite, variables
from kernelgen._language.tensor.axis import data_axis
from kernelgen._language.tensor.constants import held_values
from kernelgen._language.tensor.control import find_paths
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Computed, new_buffer
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producers_behind
from kernelgen.graph._ir.lowering import weight

# With fewer channels than this, a row of pixels fills a vector better.
_LEAST_CHANNELS = 8


def move_channels_last(outputs: Sequence[Tensor], sizes: Sizes) -> None:
    """Redefines the stages behind some tensors, which keep their shapes and values."""
    stages = producers_behind(outputs)
    if any(isinstance(op, Recurrence) for op in stages):
        return
    mover = _Mover(sizes)
    patches = {part for op in stages for part in op.parts}
    paths = find_paths(stages, list(map(buffer_of, outputs)))
    for op in stages:
        if isinstance(op, Computed) and not paths[op]:
            mover.visit(op, may_move=op.outputs[0] not in patches)


def _last(items: Sequence[Expr], position: int) -> list[Expr]:
    return [*items[:position], *items[position + 1 :], items[position]]


def _is_weight(buffer: Buffer) -> bool:
    return held_values(buffer) is not None


class _Mover:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        # The new buffer of each tensor that has moved, and the dimension that is now its last.
        self._moved: dict[Buffer, tuple[Buffer, int]] = {}
        self._weights: dict[tuple[Buffer, int], Buffer] = {}

    def visit(self, op: Computed, may_move: bool) -> None:
        definition = op.definition
        channel = self._filter_axis(definition)
        if channel is None:
            channel = self._inherited_axis(definition)
        is_moving = may_move and channel is not None and channel != len(definition.axes) - 1
        reads = dict(self._moved_reads(definition))
        if channel is not None and is_moving:
            reads |= self._filters_by_channel(definition, definition.axes[channel].var)
        if reads:
            definition = _redirected(definition, reads)
        if channel is None or not is_moving:
            op.definition = definition
            return
        axes = definition.axes
        buffers = [new_buffer(old.name, old.dtype, _last(old.shape, channel)) for old in op.outputs]
        moved = replace(definition, outputs=tuple(buffers), axes=(*axes[:channel], *axes[channel + 1 :], axes[channel]))
        Computed(op.name, moved, op.tag, op.attrs).requirements = op.requirements
        self._moved.update({old: (new, channel) for old, new in zip(op.outputs, buffers, strict=True)})
        view = tuple(data_axis(axis.var.name, axis.extent) for axis in axes)
        values = tuple(Load(new, _last([axis.var for axis in view], channel)) for new in buffers)
        op.definition = Definition(op.outputs, view, values, None, definition.origin)

    def _moved_reads(self, definition: Definition) -> dict[Buffer, tuple[Buffer, int]]:
        return {buffer: self._moved[buffer] for buffer in definition.inputs if buffer in self._moved}

    def _filter_axis(self, definition: Definition) -> int | None:
        """In a sum of products of an image and filters, the axis that chooses the filter."""
        operands = loads(*definition.values)
        if not definition.reduction or len(operands) != 2 or len(definition.axes) < 3:
            return None
        positions = {axis.var: k for k, axis in enumerate(definition.axes) if self._sizes(axis.extent) > 1}
        operands = sorted(operands, key=lambda load: not _is_weight(load.buffer))
        filters, image = sorted(([positions[v] for v in variables(x) if v in positions] for x in operands), key=len)
        if len(image) == 1 and not _is_weight(operands[0].buffer):
            return None
        if len(filters) != 1 or not set(image) - set(filters) or len(image) < min(len(positions) - 1, 2):
            return None
        return filters[0] if self._sizes(definition.axes[filters[0]].extent) >= _LEAST_CHANNELS else None

    def _inherited_axis(self, definition: Definition) -> int | None:
        """The axis that steps through the channels of the largest operand that has moved."""
        reads = [load for load in loads(*definition.values) if load.buffer in self._moved]
        if not reads:
            return None
        largest = max(reads, key=lambda load: self._sizes.elements(load.buffer))
        index = unclamped(largest.args[self._moved[largest.buffer][1]])
        used = [k for k, axis in enumerate(definition.axes) if axis.var in variables(index)]
        exact = [k for k in used if Poly.of(index).split(definition.axes[k].var)[0].constant == 1]
        if not (found := exact or used):
            return None
        return found[-1] if self._sizes(definition.axes[found[-1]].extent) >= _LEAST_CHANNELS else None

    def _filters_by_channel(self, definition: Definition, channel: Var) -> dict[Buffer, tuple[Buffer, int]]:
        """Weights that go with the channels of an operand, as a depthwise filter does, get them last too."""
        reads, found = loads(*definition.values), {}
        if sum(channel in variables(load) for load in reads) < 2:
            return {}
        for load in reads:
            if _is_weight(load.buffer) and channel in load.args[:-1]:
                key = load.buffer, load.args.index(channel)
                if key not in self._weights:
                    self._weights[key] = buffer_of(weight(np.moveaxis(held_values(load.buffer), key[1], -1)))
                found[load.buffer] = self._weights[key], key[1]
        return found


def _redirected(definition: Definition, moved: Mapping[Buffer, tuple[Buffer, int]]) -> Definition:
    def redirect(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in moved:
            return node
        buffer, dimension = moved[node.buffer]
        return Load(buffer, _last(node.args, dimension))

    definition = definition.map(lambda expr: rewrite(expr, redirect))
    if (reduction := definition.reduction) is None or variables(*reduction.starts, *reduction.extents):
        return definition
    # A sum over channels runs along them innermost, as they now lie.
    new = {buffer for buffer, _ in moved.values()}
    inner = set(variables(*(load.args[-1] for load in loads(*definition.values) if load.buffer in new)))
    rows = sorted(
        zip(reduction.axes, reduction.starts, reduction.extents, strict=True), key=lambda r: r[0].var in inner
    )
    axes, starts, extents = zip(*rows, strict=True) if rows else ((), (), ())
    return replace(definition, reduction=replace(reduction, axes=axes, starts=starts, extents=extents))
