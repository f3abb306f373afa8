"""What one computed stage means, as plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.ranges import within_ranges
from kernelgen._core.arith.scoped import call_facts
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.varying import varyings
from kernelgen._core.ir.walk import loads
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.axis import Axis


@dataclass(frozen=True, eq=False)
class Reduction:
    combiner: Combiner
    axes: tuple[Axis, ...]
    # The start and extent of each axis, which may depend on the output's indices and on data.
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]
    where: Expr = make.TRUE
    # Combined into the result exactly once; empty if the user gave none.
    init: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False)
class Definition:
    """`outputs[k][axes] = values[k]`, combined over the reduction's axes if there is one.

    The values of a reduction have the accumulator's type, and the result is cast to the output's.
    """

    outputs: tuple[Buffer, ...]
    axes: tuple[Axis, ...]
    values: tuple[Expr, ...]
    reduction: Reduction | None
    origin: Origin
    # In a stage that a primitive adds: the elements that stand for something. The others hold any value.
    domain: Expr = make.TRUE

    @property
    def reduction_axes(self) -> tuple[Axis, ...]:
        return self.reduction.axes if self.reduction else ()

    @property
    def inner_expressions(self) -> tuple[Expr, ...]:
        """What is evaluated at every point of every axis."""
        return (*self.values, self.reduction.where) if self.reduction else self.values

    @property
    def outer_expressions(self) -> tuple[Expr, ...]:
        """What a reduction evaluates once for each output element."""
        reduction = self.reduction
        return (*reduction.starts, *reduction.extents, *reduction.init) if reduction else ()

    @property
    def ranges(self) -> dict[Axis, tuple[Expr, Expr]]:
        """The start and extent of every axis."""
        ranges: dict[Axis, tuple[Expr, Expr]] = {axis: (make.ZERO, axis.extent) for axis in self.axes}
        if reduction := self.reduction:
            ranges.update(zip(reduction.axes, zip(reduction.starts, reduction.extents, strict=True), strict=True))
        return ranges

    @property
    def inputs(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in loads(*self.inner_expressions, *self.outer_expressions)))

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.outputs, *self.inputs]

    @property
    def bounds(self) -> dict[Var, tuple[Expr, Expr]]:
        """The start and stop of every axis's variable."""
        return {axis.var: (start, make.op("add", start, extent)) for axis, (start, extent) in self.ranges.items()}

    def size_facts(self) -> Facts:
        """What holds of its sizes in any call, and in any pass of the loops that it follows."""
        roots = (*self.outputs[0].shape, *self.inner_expressions, *self.outer_expressions)
        return within_ranges(call_facts(self.buffers), varyings(*roots))

    def only_where(self, inside: Expr) -> Definition:
        """The definition, made to read nothing at the points where `inside` is false."""
        if inside is make.TRUE:
            return self

        def zero_outside(value: Expr) -> Expr:
            return value if value.is_pure else make.select(inside, value, make.constant(0, value.dtype))

        guarded = self.map(zero_outside)
        if self.reduction is None or guarded.reduction is None:
            return guarded
        return replace(self, reduction=replace(guarded.reduction, where=make.op("and", inside, self.reduction.where)))

    def map(self, change: Callable[[Expr], Expr]) -> Definition:
        """With `change` applied to every expression."""
        if reduction := self.reduction:
            starts, extents, init = (
                tuple(map(change, e)) for e in (reduction.starts, reduction.extents, reduction.init)
            )
            reduction = replace(reduction, starts=starts, extents=extents, where=change(reduction.where), init=init)
        return replace(self, values=tuple(map(change, self.values)), reduction=reduction, domain=change(self.domain))
