"""Cuts a reduction into blocks whose results are combined in levels, so that rounding errors stay small."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelgen._auto.analysis.describe import first_tensor
from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.cpu.part import (
    Part,
    SizedLoop,
    dividing_size,
    even_size,
    fuse,
    loop_over,
    order,
    size_of,
    split,
)
from kernelgen._core.ir.expr import is_op
from kernelgen._core.ir.walk import postorder
from kernelgen._language.tensor.tensor import Tensor

# The most terms that are added one after another. 128 equal terms lose about ten ulp.
MAX_CHAIN = 128
# Blocks of a size that divides nothing come in about this many sizes, the round ones.
_BLOCK_SIZES = 64


def rounds(part: Part) -> bool:
    """Whether the order of the terms can change the result."""
    definition = part.unit.core_definition
    assert definition is not None and definition.reduction is not None
    results = definition.reduction.combiner.results
    return any(is_op(node, "add", "sub", "mul") and node.dtype.is_float for node in postorder(results))


def reduction_loops(part: Part, core: Tensor) -> list[SizedLoop]:
    """Orders a reduction's loops as its largest read lies in memory, and fuses what can be."""
    unit, stage = part.unit, part.s[core]
    if unit.ragged:
        return [loop_over(unit, axis) for axis in unit.reduced]
    heavy = unit.heavy_term
    strides = {axis: heavy.strides.get(axis, 0) if heavy else 0 for axis in unit.reduced}
    axes = (
        unit.reduced if None in strides.values() else sorted(unit.reduced, key=lambda a: -abs(strides[a] or math.inf))
    )
    order(stage, [loop_over(unit, axis) for axis in axes])
    return [fuse(stage, [loop_over(unit, axis) for axis in run], "term") for run in unit.runs(axes, unit.terms)]


def into_blocks(
    part: Part, core: Tensor, loops: Sequence[SizedLoop], terms: int
) -> tuple[list[Tensor], list[SizedLoop]]:
    """Makes a stage that reduces one block of about `terms` points, and levels above it.

    Gives the stages, `core` first, each of which reduces the next over its one reduction axis; and the
    loops of the last. Each stage has one more dimension, in front, than the one above.
    """
    s, stage, outer, inner = part.s, part.s[core], list(loops), list[SizedLoop]()
    while len(outer) > 1 and outer[-1].is_fixed and size_of([outer[-1], *inner]) <= terms:
        inner.insert(0, outer.pop())
    if (share := terms // size_of(inner)) > 1:
        outer[-1], piece = split(stage, outer[-1], _block_size(outer[-1], share), "term_block", "term")
        inner.insert(0, piece)
    blocks = fuse(stage, outer, "term_block")
    stages = [first_tensor(s.rfactor(core, blocks.var, role="per_block"))]
    count, is_growing = blocks.extent, not blocks.is_fixed and part.unit.most(part.unit.reduced) > MAX_CHAIN * terms
    while rounds(part) and (count > MAX_CHAIN or is_growing):
        size = even_size(count, MAX_CHAIN) if blocks.is_fixed else MAX_CHAIN
        groups, _ = stage.split(stage.op.reduce_axis[0], factor=size, names=("term_group", "term_block"))
        stages.insert(0, first_tensor(s.rfactor(core, groups, role="per_group")))
        count, is_growing = ceildiv(count, MAX_CHAIN), False
    return [core, *stages], inner


def _block_size(loop: SizedLoop, most: int) -> int:
    """A divisor if one is near, and otherwise a size that whole vectors fill."""
    return dividing_size(loop.extent, most, max(most // _BLOCK_SIZES, 1)) if loop.is_fixed else most
