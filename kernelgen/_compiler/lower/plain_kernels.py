"""The kernels that no schedule speaks for, which copy and scatter. The pass `spread free loops` shapes them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import Simplifier, simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Fault, Load, Var, int_value
from kernelgen._core.ir.printer import identifier
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, For, Store
from kernelgen._core.ir.walk import rewrite, statements, substitute, variables
from kernelgen._core.origin import Origin, without_warnings
from kernelgen._language.tensor.axis import Axis, data_axis, dimension_names

_LARGE_SIZE = 1024

# The start and the extent in each dimension.
Box = Sequence[tuple[Expr, Expr]]


@dataclass(frozen=True, eq=False)
class PlainKernel(Kernel):
    """Its nests are right as they stand, and so may be pasted into another kernel."""

    # The loops whose iterations touch different elements.
    free_loops: Collection[Var] = ()


class PlainNest(NamedTuple):
    axes: Sequence[Axis]
    # One store, perhaps under a condition.
    body: Body
    # The axes whose iterations may store to the same element.
    ordered: Collection[Axis] = ()


def plain_kernel(nests: Iterable[PlainNest], facts: Facts, origin: Origin, summary: str) -> PlainKernel:
    """No nest may touch what another one writes."""
    made: list[Body] = []
    free: list[Var] = []
    for axes, body, ordered in nests:
        free += [axis.var for axis in axes if axis not in ordered]
        store = next(stmt for stmt in statements(body) if isinstance(stmt, Store))
        for axis in reversed(axes):
            is_row = axis is axes[-1] and axis not in ordered and len(store.indices) > 0
            is_row = is_row and Poly.of(store.indices[-1]).split(axis.var)[0].constant == 1
            body = (
                For(
                    axis.var,
                    make.ZERO,
                    axis.extent,
                    body,
                    "vectorized" if is_row else "serial",
                    without_warnings(origin),
                ),
            )
        made.append(Simplifier().body(body, facts))
    body = tuple(stmt for each in made for stmt in each)
    return PlainKernel(
        "", (), (), body, origin, make.TRUE if body else make.FALSE, summary=(summary,), free_loops=(*free,)
    )


def element_copies(saved: Mapping[Expr, Buffer], facts: Facts, origin: Origin) -> Kernel:
    body = tuple(Store(scalar, (), harmless(read), origin) for read, scalar in saved.items())
    return Kernel("", (), (), Simplifier().body(body, facts), origin)


def harmless(read: Expr) -> Expr:
    """For a read that is moved from under its conditions: out of range, it gives zero and no fault."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Load | Fault):
            return node
        inside = make.all_of(map(make.in_range, node.args, node.buffer.shape)) if isinstance(node, Load) else make.FALSE
        return make.select(inside, node, make.constant(0, node.dtype))

    return rewrite(read, rule)


def box_kernel(
    target: Buffer, boxes: Iterable[Box], value: Expr | Buffer, facts: Facts, origin: Origin, summary: str
) -> PlainKernel:
    """Stores a constant, or the elements of another tensor."""
    nests = []
    for box in boxes:
        axes = list(map(data_axis, dimension_names(len(box)), (extent for _, extent in box)))
        at = tuple(make.op("add", start, axis.var) for (start, _), axis in zip(box, axes, strict=True))
        nests.append(
            PlainNest(axes, (Store(target, at, Load(value, at) if isinstance(value, Buffer) else value, origin),))
        )
    return plain_kernel(nests, facts, origin, summary)


def copy_kernel(target: Buffer, source: Buffer, facts: Facts, origin: Origin, but: Box | None = None) -> PlainKernel:
    """Copies all the elements, or all `but` a box of them."""
    whole, summary = (
        [(make.ZERO, n) for n in target.shape],
        f"{identifier(target.name)} is a copy of {identifier(source.name)}",
    )
    if but is None:
        return box_kernel(target, [whole], source, facts, origin, summary)
    return box_kernel(
        target, around(but, whole, facts), source, facts, origin, f"{summary}, outside the updated region"
    )


def around(box: Box, whole: Box, facts: Facts) -> list[Box]:
    """What a box leaves of another, in at most two slabs for each dimension. An empty box may lie anywhere."""
    slabs: list[Box] = []
    inside: list[tuple[Expr, Expr]] = []
    for (start, extent), (first, size) in zip(box, whole, strict=True):
        stop = make.op("add", first, size)
        low = simplify(make.op("min", make.op("max", start, first), stop), facts)
        high = simplify(make.op("min", make.op("max", make.op("add", start, extent), low), stop), facts)
        before, own, after = ((a, simplify(make.op("sub", b, a), facts)) for a, b in pairwise((first, low, high, stop)))
        if own[1] is make.ZERO:
            return [whole]
        slabs += [[*inside, end, *whole[len(inside) + 1 :]] for end in (before, after) if end[1] is not make.ZERO]
        inside.append(own)
    return slabs


def share_of(boxes: Iterable[Box], tensor: Buffer) -> float:
    """How much of a tensor some boxes are, if its symbolic sizes are large. NaN if that depends on anything else."""
    large = {var: make.constant(_LARGE_SIZE, var.dtype) for var in variables(*tensor.shape)}
    shapes = [tensor.shape, *([extent for _, extent in box] for box in boxes)]
    whole, *parts = (int_value(substitute(make.product(shape), large)) for shape in shapes)
    return sum(math.nan if part is None else part for part in parts) / (whole or math.nan)
