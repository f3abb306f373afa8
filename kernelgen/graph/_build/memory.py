"""Plans a model's memory, so that tensors that are never needed together share it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from kernelgen._compiler.passes.optimize.workspaces import groups_to_share
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Expr, Var, int_value


def share_memory(uses: Sequence[Sequence[Buffer]], typical: Mapping[Var, int]) -> dict[Buffer, Buffer]:
    """A block of bytes for each tensor, given those that each step uses. Typical sizes decide only how well it fits."""
    likely, homes = functools.cache(lambda size: evaluate(size, typical)), {}
    for position, tensors in enumerate(groups_to_share(uses, lambda tensor: likely(_bytes(tensor)), lambda *_: True)):
        block = Buffer(f"block{position}", parse_dtype("uint8"), (_largest(list(map(_bytes, tensors))),))
        homes.update(dict.fromkeys(tensors, block))
    return homes


def _bytes(tensor: Buffer) -> Expr:
    return make.product([make.index(tensor.dtype.itemsize), *(make.op("max", extent, 0) for extent in tensor.shape)])


def _largest(sizes: Sequence[Expr]) -> Expr:
    known = make.index(max(int_value(size) or 0 for size in sizes))
    return functools.reduce(
        lambda a, b: make.op("max", a, b), (size for size in dict.fromkeys(sizes) if int_value(size) is None), known
    )
