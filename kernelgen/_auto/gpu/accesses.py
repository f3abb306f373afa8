"""How a unit walks memory: which way its threads should lie, and how wide their accesses can be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelgen._auto.analysis.units import Read, Unit
from kernelgen._auto.costs import MAIN_READ_SHARE
from kernelgen._auto.gpu import costs
from kernelgen._auto.gpu.device import Gpu
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.ir.expr import int_value
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.tensor import producer_of


def stride(read: Read, axis: Axis) -> float:
    """Infinite where the read does not move with the axis, or moves unevenly."""
    return abs(read.strides.get(axis) or math.inf)


def main_reads(reads: Sequence[Read]) -> list[Read]:
    """Those that move most of the bytes, the largest first."""
    ordered = sorted(reads, key=lambda read: -read.bytes)
    return [read for read in ordered if read.bytes >= MAIN_READ_SHARE * ordered[0].bytes]


def divisibility(unit: Unit, run: Sequence[Axis]) -> int:
    """A number that the length of a run is a multiple of. A symbolic one is hoped to be round."""
    return math.prod(int_value(unit.exact_extent(axis)) or costs.SYMBOLIC_MULTIPLE for axis in run)


def aligned_lanes(unit: Unit, run: Sequence[Axis], reads: Sequence[Read], most: int, is_whole: bool = False) -> int:
    """The most elements along a run, up to `most`, that each of some reads can load as one aligned vector.

    `is_whole` says that nothing comes after the run, so a ragged end spoils no other vector.
    """
    lanes = most if is_whole else math.gcd(most, divisibility(unit, run))
    own = {axis.var for axis in run}
    for read in reads:
        if run and run[-1] in read.strides:
            if read.strides[run[-1]] != 1:
                return 1
            for monomial, factor in read.address.terms.items():
                if own.isdisjoint(monomial) and not any(map(is_invariant, monomial)):
                    lanes = math.gcd(lanes, factor)
    return lanes


def widest_lanes(gpu: Gpu, unit: Unit, reads: Sequence[Read]) -> int:
    """For a loop that makes some reads and stores the unit."""
    buffers = [*producer_of(unit.tensor).outputs, *(read.buffer for read in reads)]
    return gpu.lanes(max(buffer.dtype.itemsize for buffer in buffers))


def slides_down(unit: Unit) -> bool:
    """Whether the next row of the output reads some of what this one does, as in a stencil."""
    if len(unit.axes) < 2:
        return False
    row, reads = unit.axes[-2], [*unit.reads, *unit.terms]
    for read in reads:
        step = read.strides.get(row)
        others = [other for other in reads if other.buffer is read.buffer]
        gaps = [(other.address - read.address).constant for other in others]
        taps = [(axis, n) for axis in unit.reduced for n in range(1, min(unit.extents[axis], costs.MAX_SLIDING_ROWS))]
        windows = [stride(read, axis) * n for axis, n in taps]
        if step and (step in windows or any(gap is None or gap >= step for gap in gaps)):
            return True
    return False
