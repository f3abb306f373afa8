"""What rules see of a stored stage: its loops, the reduction that feeds it, and how each read moves."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelgen._auto import costs
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.ranges import within_ranges
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value, is_op
from kernelgen._core.ir.varying import varyings
from kernelgen._language.tensor.axis import Axis, dimension_names
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.tensor import Tensor, producer_of


@dataclass(frozen=True, eq=False)
class Read:
    load: Load
    # The row-major position that it reads, away from any clamped edge.
    address: Poly
    # The step in elements for each axis that it depends on; None where steps are uneven.
    strides: dict[Axis, int | None]
    # About how many different elements it reads.
    elements: int

    @property
    def buffer(self) -> Buffer:
        return self.load.buffer

    @property
    def bytes(self) -> int:
        return self.elements * self.buffer.dtype.itemsize


@dataclass(eq=False)
class Unit:
    """A stored stage. Every expression is in terms of `loops` and `reduced`, with inlined stages expanded.

    `core` is a reduction, of "global" scope and not yet attached, with one dimension for each of
    `loops`. The stored stage reads it at exactly those, and is its epilogue or a plain copy.
    """

    tensor: Tensor
    # The stage's leaves. An axis that some index divides by a constant has already been split there.
    loops: list[Axis]
    values: tuple[Expr, ...]
    # What the epilogue reads, apart from the core.
    reads: list[Read]
    core: Tensor | None
    core_definition: Definition | None
    # What the reduction reads.
    terms: list[Read]
    # Estimates, of at least 1, for `loops` and `reduced`. The time axis of a scan's step has 1.
    extents: dict[Axis, int]
    # The axes that are used other than as a plain step of an address: as values, in conditions or clamped.
    irregular: set[Axis]
    # It runs in each step of a scan.
    is_stepped: bool
    # If it is the patch of an update: how its stores move through the updated tensor.
    stores: Sequence[Read] = ()
    # The short `axes` whose positions are computed side by side. They are never cut.
    unrolled: Sequence[Axis] = ()

    @cached_property
    def axes(self) -> list[Axis]:
        """The `loops` that have several iterations. The others must be neither split nor fused."""
        return [axis for axis in self.loops if self.extents[axis] > 1]

    @cached_property
    def long_axes(self) -> list[Axis]:
        return [axis for axis in self.axes if axis not in self.unrolled]

    @cached_property
    def names(self) -> dict[Axis, str]:
        """What to call the loops that are made of each of the `axes`."""
        return dict(zip(self.axes, dimension_names(len(self.axes)), strict=True))

    @cached_property
    def reduced(self) -> list[Axis]:
        """The core's reduction axes that have several iterations."""
        axes = self.core_definition.reduction_axes if self.core_definition else ()
        return [axis for axis in axes if self.extents[axis] > 1]

    @property
    def elements(self) -> int:
        return self.size(self.axes)

    @property
    def points(self) -> int:
        return self.size([*self.axes, *self.reduced])

    @property
    def heavy_term(self) -> Read | None:
        """The read of the reduction that moves the most bytes."""
        return max(self.terms, key=lambda term: term.bytes, default=None)

    @property
    def bytes(self) -> int:
        return self.elements * self.itemsize

    def is_main(self, read: Read) -> bool:
        """Whether a read is large enough, beside the output, for loops to follow it."""
        return read.elements >= costs.MAIN_READ_SHARE * self.elements

    def is_symbolic(self, axes: Iterable[Axis]) -> bool:
        return any(int_value(self.exact_extent(axis)) is None for axis in axes)

    def most(self, axes: Iterable[Axis]) -> float:
        """A bound on their points. The ranges of the loops around the stage bound the sizes that follow them."""
        extents = list(map(self.exact_extent, axes))
        facts = within_ranges(Facts(), varyings(*extents))
        return math.prod(max(facts.interval(each)[1], 1) if is_invariant(each) else math.inf for each in extents)

    @property
    def itemsize(self) -> int:
        """Bytes stored for each element."""
        return sum(output.dtype.itemsize for output in producer_of(self.tensor).outputs)

    def size(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def exact_extent(self, axis: Axis) -> Expr:
        """The extent as an expression. That of a reduction axis may depend on the element, or on data."""
        ranges = self.core_definition.ranges if self.core_definition and axis.is_reduction else {}
        return ranges[axis][1] if axis in ranges else axis.extent

    def sides(self, axis: Axis) -> tuple[list[Axis], list[Axis]]:
        """As in `C[m, n] = sum(X[m, k] * Y[k, n])` with `axis` among the n: the m axes and the n axes."""
        with_it = {a for term in self.terms if axis in term.strides for a in term.strides}
        without = {a for term in self.terms if axis not in term.strides for a in term.strides}
        return [a for a in self.axes if a in without - with_it], [a for a in self.axes if a in with_it - without]

    @cached_property
    def is_contraction(self) -> bool:
        """Whether a tile of results needs far fewer loads than operations, as in a matmul or convolution."""
        if not self.reduced or self.core_definition is None or len(self.core_definition.values) > 1:
            return False
        fixed = not any(axis in self.ragged for axis in self.reduced)
        return fixed and any(min(map(self.size, self.sides(axis))) >= costs.LEAST_REUSE for axis in self.axes)

    @cached_property
    def is_pairwise(self) -> bool:
        """Whether it reduces a broadcast: each read stands still along a long axis, so arithmetic takes the time."""
        unused = [self.size(a for a in (*self.axes, *self.reduced) if a not in term.strides) for term in self.terms]
        is_plain = bool(self.reduced) and not self.is_contraction and not self.ragged
        return is_plain and min(unused, default=0) >= costs.LEAST_BROADCAST

    @cached_property
    def rolls_rows(self) -> bool:
        """Whether some read runs round the end of the last long axis."""
        return any(
            is_op(index, "floormod")
            and index.args[1] is last.extent
            and Poly.of(index.args[0]).split(last.var)[0] == Poly.of(1)
            for last in self.long_axes[-1:]
            for read in self.reads
            for index in read.load.args
        )

    @cached_property
    def ragged(self) -> list[Axis]:
        """The reduction axes whose range differs from element to element."""
        ranges = self.core_definition.ranges if self.core_definition else {}
        return [axis for axis, ends in ranges.items() if not all(map(is_invariant, ends))]

    def runs(self, axes: Sequence[Axis], reads: Sequence[Read] | None = None) -> list[list[Axis]]:
        """Cuts axes, given outermost first, into runs that every read walks as if each were one axis."""
        runs: list[list[Axis]] = []
        for axis in axes:
            if runs and self._continues(
                runs[-1][-1], axis, [*self.reads, *self.terms, *self.stores] if reads is None else reads
            ):
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return runs

    def _continues(self, outer: Axis, inner: Axis, reads: Sequence[Read]) -> bool:
        if outer in self.irregular or inner in self.irregular:
            return False
        if not inner.is_reduction and self.axes.index(outer) + 1 != self.axes.index(inner):
            return False
        extent = self.exact_extent(inner)
        return extent is not make.ZERO and all(
            read.address.split(outer.var)[0] == read.address.split(inner.var)[0] * extent for read in reads
        )
