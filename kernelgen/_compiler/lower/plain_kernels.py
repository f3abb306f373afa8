"""The kernels that no schedule speaks for, which copy and scatter. The pass `spread free loops` shapes them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Fault, Load, Var
from kernelgen._core.ir.printer import identifier
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, For, Store
from kernelgen._core.ir.walk import rewrite, statements
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.axis import Axis, data_axis, dimension_names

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


def plain_kernel(nests: Iterable[PlainNest], facts: Facts, origin: Origin, summary: str) -> Kernel:
    """No nest may touch what another one writes."""
    made: list[Body] = []
    free: list[Var] = []
    for axes, body, ordered in nests:
        free += [axis.var for axis in axes if axis not in ordered]
        store = next(stmt for stmt in statements(body) if isinstance(stmt, Store))
        for axis in reversed(axes):
            is_row = axis is axes[-1] and axis not in ordered and len(store.indices) > 0
            is_row = is_row and Poly.of(store.indices[-1]).split(axis.var)[0].constant == 1
            body = (For(axis.var, make.ZERO, axis.extent, body, "vectorized" if is_row else "serial", origin),)
        made.append(Simplifier().body(body, facts))
    body = tuple(stmt for each in made for stmt in each)
    return PlainKernel(
        "", (), (), body, origin, make.TRUE if body else make.FALSE, summary=(summary,), free_loops=(*free,)
    )


def copy_kernel(target: Buffer, source: Buffer, facts: Facts, origin: Origin, but: Box | None = None) -> Kernel:
    """Copies all the elements, or all `but` a box of them."""
    whole, nests = [(make.ZERO, extent) for extent in target.shape], []
    for box in [whole] if but is None else _around(but, whole):
        axes = list(map(data_axis, dimension_names(len(box)), (extent for _, extent in box)))
        at = tuple(make.op("add", start, axis.var) for (start, _), axis in zip(box, axes, strict=True))
        nests.append(PlainNest(axes, (Store(target, at, Load(source, at), origin),)))
    part = "" if but is None else ", outside the region that is updated"
    return plain_kernel(nests, facts, origin, f"{identifier(target.name)} is a copy of {identifier(source.name)}{part}")


def element_copies(saved: Mapping[Expr, Buffer], facts: Facts, origin: Origin) -> Kernel:
    """Stores some reads in scalars. They may have stood under conditions, so one that is out of range gives zero."""

    def harmless(node: Expr) -> Expr:
        inside = make.all_of(map(make.in_range, node.args, node.buffer.shape)) if isinstance(node, Load) else make.TRUE
        return (
            make.constant(0, node.dtype)
            if isinstance(node, Fault)
            else make.select(inside, node, make.constant(0, node.dtype))
        )

    body = tuple(Store(scalar, (), rewrite(read, harmless), origin) for read, scalar in saved.items())
    return Kernel("", (), (), Simplifier().body(body, facts), origin)


def _around(box: Box, whole: Box) -> list[Box]:
    """Two slabs for each dimension. An empty box may lie anywhere."""
    slabs: list[Box] = []
    inside: list[tuple[Expr, Expr]] = []
    for (start, extent), (_, size) in zip(box, whole, strict=True):
        low = make.op("min", make.op("max", start, 0), size)
        high = make.op("min", make.op("max", make.op("add", start, extent), low), size)
        slabs += [
            [*inside, end, *whole[len(inside) + 1 :]] for end in ((make.ZERO, low), (high, make.op("sub", size, high)))
        ]
        inside.append((low, make.op("sub", high, low)))
    return slabs
