"""Leaves out of a constant tensor, such as `zeros`, the parts that updates overwrite before anything reads them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from kernelgen._compiler.lower.plain_kernels import Box, around, box_kernel, share_of
from kernelgen._compiler.lower.steps import Work, uses_of
from kernelgen._compiler.lower.updates import Patching
from kernelgen._core.arith.facts import Facts
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const
from kernelgen._core.ir.printer import format_expr, identifier
from kernelgen._core.ir.program import Kernel
from kernelgen._language.tensor.producers import definitions_of, made_by

_MOST_BOXES = 8


def without_lost_fills(
    work: Sequence[Work], users: Mapping[Buffer, Collection[int]], kept: Collection[Buffer], facts: Facts
) -> dict[int, Work]:
    """Shorter kernels, by their positions in some work. `users` has the positions of the work that uses each buffer."""
    shortened: dict[int, Work] = {}

    def left_of(tensor: Buffer) -> list[Box]:
        boxes: list[Box] = [[(make.ZERO, extent) for extent in tensor.shape]]
        while tensor not in kept and len(users[tensor]) == 2:
            update = work[max(users[tensor])]
            if not isinstance(update, Patching) or update.update.base is not tensor or (box := update.box) is None:
                break
            rest = [slab for each in boxes for slab in around(box, each, facts)]
            if len(rest) > _MOST_BOXES or any(tensor in uses_of(inner).all for inner in update.body):
                break
            boxes, tensor = rest, update.update.outputs[0]
        return boxes

    for base in [item.update.base for item in work if isinstance(item, Patching)]:
        position, definitions = min(users[base]), definitions_of([made_by(base)])
        if not isinstance(work[position], Kernel) or uses_of(work[position]).written != {base} or not definitions:
            continue
        value, origin = definitions[0].values[0], definitions[0].origin
        if isinstance(value, Const) and not definitions[0].reduction and share_of(left := left_of(base), base) < 1 / 2:
            summary = f"{identifier(base.name)} is {format_expr(value)}, outside the regions that are updated"
            shortened[position] = box_kernel(base, left, value, facts, origin, summary)
    return shortened
