"""Plans a model's memory, so that tensors that are never needed together share it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Expr, Var, int_value


def share_memory(uses: Sequence[Sequence[Buffer]], typical: Mapping[Var, int]) -> dict[Buffer, Buffer]:
    """A block of bytes for each tensor, given those that each step uses. Typical sizes decide only how well it fits.

    The largest go first, each to the first block that is free for its whole life.
    """
    first, last = dict[Buffer, int](), dict[Buffer, int]()
    for step, used in enumerate(uses):
        for tensor in used:
            first.setdefault(tensor, step)
            last[tensor] = step
    sizes = {tensor: _bytes(tensor) for tensor in first}
    likely = {size: evaluate(size, typical) for size in set(sizes.values())}
    # The steps in which each block is in use, as bits.
    busy: list[int] = []
    blocks: list[list[Buffer]] = []
    for tensor in sorted(first, key=lambda tensor: -likely[sizes[tensor]]):
        life = (2 << last[tensor]) - (1 << first[tensor])
        position = next((k for k, steps in enumerate(busy) if not steps & life), len(busy))
        if position == len(busy):
            busy.append(0)
            blocks.append([])
        busy[position] |= life
        blocks[position].append(tensor)
    homes = {}
    for position, tensors in enumerate(blocks):
        block = Buffer(f"block{position}", parse_dtype("uint8"), (_largest([sizes[t] for t in tensors]),))
        homes.update(dict.fromkeys(tensors, block))
    return homes


def _bytes(tensor: Buffer) -> Expr:
    return make.product([make.index(tensor.dtype.itemsize), *(make.op("max", extent, 0) for extent in tensor.shape)])


def _largest(sizes: Sequence[Expr]) -> Expr:
    known = make.index(max(int_value(size) or 0 for size in sizes))
    return functools.reduce(
        lambda a, b: make.op("max", a, b), (size for size in dict.fromkeys(sizes) if int_value(size) is None), known
    )
