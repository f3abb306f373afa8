"""Has a loop that works on the columns of a matrix carry its transpose, where each column is contiguous."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.ranges import within_ranges
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.varying import varyings
from kernelgen._core.ir.walk import loads, mentions
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._language.tensor.axis import data_axis, dimension_names
from kernelgen._language.tensor.control import Carried, Loop
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.independence import only_continues, versions
from kernelgen._language.tensor.producers import Computed, Producer, made_by, new_buffer
from kernelgen._language.tensor.remaking import Remaker
from kernelgen._language.tensor.update import Update

# How often the loop must go over the matrix by columns, for the two copies to pay, and for each time by rows.
_LEAST_SWEEPS = 8
_TYPICAL_SIZE = 1024


def turned(loop: Loop) -> Sequence[Buffer]:
    """What to use for each of its outputs. A GPU may give each column a thread, and is then best served as it is."""
    target = Target.current(allow_none=True)
    if target is None or capabilities_of(target).is_gpu:
        return loop.outputs
    chains = [versions(loop, k) for k, state in enumerate(loop.states) if len(state.shape) == 2]
    chosen = {version for chain in chains if chain and _is_used_by_columns(loop, chain) for version in chain}
    if not chosen:
        return loop.outputs
    turner = _Turner(chosen)
    for each in loop.body:
        turner.visit(each)
    inits = [
        _transposed(init) if state in chosen else init for init, state in zip(loop.inits, loop.states, strict=True)
    ]
    states, nexts = ([turner.buffer(each) for each in group] for group in (loop.states, loop.nexts))
    new = Loop(loop.index, inits, states, nexts, loop.flag, loop.origin)
    new.requirements = loop.requirements
    return [_transposed(out) if state in chosen else out for out, state in zip(new.outputs, loop.states, strict=True)]


def _is_used_by_columns(loop: Loop, chain: Collection[Buffer]) -> bool:
    body = loop.body
    others = [each for each in body if not isinstance(each, Computed)]
    if sum(each in chain for each in loop.nexts) > 1 or not all(only_continues(each, chain) for each in others):
        return False
    inner = [each for each in reversed(others) if isinstance(each, Loop)]
    by_columns = by_rows = 0.0
    for each in body:
        loops = [loop, *(around for around in inner if each in around.body)]
        passes = [(around.index, _most(around.axis.extent) if around.stop else _TYPICAL_SIZE) for around in loops]
        for (row, column), axes in _accesses(each, chain):
            own = [(var, _most(extent)) for var, extent in axes if mentions(row, {var}) or mentions(column, {var})]
            points = math.prod(count for _, count in (*passes, *own))
            # A single element moves with the innermost loop.
            if mentions(column, {var for var, _ in own or passes[-1:]}):
                by_rows += points
            elif own:
                by_columns += points
    return by_columns >= _LEAST_SWEEPS * (by_rows + math.prod(map(_most, next(iter(chain)).shape)))


def _accesses(stage: Producer, chain: Collection[Buffer]) -> Iterator[tuple[Sequence[Expr], list[tuple[Var, Expr]]]]:
    """The indices of each, and the axes of the stage with their extents."""
    if isinstance(stage, Update) and stage.outputs[0] in chain:
        yield stage.region.indices, [(axis.var, axis.extent) for axis in stage.region.axes]
    elif isinstance(stage, Computed):
        axes = [(axis.var, extent) for axis, (_, extent) in stage.definition.ranges.items()]
        yield from ((load.args, axes) for load in loads(*stage.definition.inner_expressions) if load.buffer in chain)


def _most(extent: Expr) -> float:
    most = within_ranges(Facts(), varyings(extent)).interval(extent)[1]
    return max(most, 1) if most < 2**31 - 1 else _TYPICAL_SIZE


def _transposed(matrix: Buffer) -> Buffer:
    shape = matrix.shape[::-1]
    axes = tuple(map(data_axis, dimension_names(2), shape))
    value, output = Load(matrix, [axes[1].var, axes[0].var]), new_buffer(matrix.name, matrix.dtype, shape)
    return Computed(matrix.name, Definition((output,), axes, (value,), None, made_by(matrix).origin)).outputs[0]


class _Turner(Remaker):
    def __init__(self, chosen: Collection[Buffer]) -> None:
        self._chosen = chosen
        states = [each for each in chosen if isinstance(made_by(each), Carried)]
        super().__init__({state: self._state_for(state) for state in states}, {})

    @staticmethod
    def _state_for(old: Buffer) -> Buffer:
        return Carried(old.name, [new_buffer(old.name, old.dtype, old.shape[::-1])], made_by(old).origin).outputs[0]

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        return super()._node(node, args[::-1] if isinstance(node, Load) and node.buffer in self._chosen else args)

    def _shape(self, buffer: Buffer) -> list[Expr]:
        return super()._shape(buffer)[:: -1 if buffer in self._chosen else 1]

    def _producer(self, old: Producer, outputs: Sequence[Buffer]) -> Producer:
        if isinstance(old, Update) and old.outputs[0] in self._chosen:
            old = copy.copy(old)
            old.region = replace(old.region, indices=old.region.indices[::-1])
        return super()._producer(old, outputs)
