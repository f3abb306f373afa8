"""The piece of a unit that is being scheduled, and the loop operations that all CPU rules share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelgen._auto.analysis.sizes import ceildiv, operations_in
from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.cpu import costs
from kernelgen._auto.kernel import Assignment
from kernelgen._auto.machine import Machine
from kernelgen._core.dtype import FLOAT32
from kernelgen._core.ir.expr import Buffer, Expr
from kernelgen._core.ir.walk import postorder
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of, dimension_names
from kernelgen._language.tensor.tensor import Tensor

_MAX_SIZES_TRIED = 4096


class SizedLoop(NamedTuple):
    var: IterVar
    extent: int
    # False where `extent` is only an estimate.
    is_fixed: bool


class Place(NamedTuple):
    stage: Stage
    loop: IterVar


def loop_over(unit: Unit, axis: Axis) -> SizedLoop:
    return SizedLoop(axis.public, unit.extents[axis], not unit.is_symbolic([axis]))


def size_of(loops: Sequence[SizedLoop]) -> int:
    return math.prod(loop.extent for loop in loops)


def fuse(stage: Stage, loops: Sequence[SizedLoop], name: str) -> SizedLoop:
    if len(loops) == 1:
        return loops[0]
    fused = stage.fuse(*(loop.var for loop in loops), name=name)
    return SizedLoop(fused, size_of(loops), all(loop.is_fixed for loop in loops))


def split(stage: Stage, loop: SizedLoop, factor: int, *names: str) -> tuple[SizedLoop, SizedLoop]:
    """The inner loop is no longer than the whole."""
    factor = max(min(factor, loop.extent) if loop.is_fixed else factor, 1)
    outer, inner = stage.split(loop.var, factor=factor, names=names)
    return SizedLoop(outer, ceildiv(loop.extent, factor), loop.is_fixed), SizedLoop(inner, factor, True)


def split_into(stage: Stage, loop: SizedLoop, parts: int, *names: str) -> tuple[SizedLoop, SizedLoop]:
    """About `parts` outer iterations, with no tail if a divisor is near."""
    return split(stage, loop, dividing_size(loop.extent, ceildiv(loop.extent, parts)), *names)


def order(stage: Stage, loops: Sequence[SizedLoop]) -> None:
    """Makes these the innermost loops, in this order."""
    wanted = [axis_of(loop.var) for loop in loops]
    wanted = [*(axis for axis in plan_of(stage).leaves if axis not in wanted), *wanted]
    moved = [new for old, new in zip(plan_of(stage).leaves, wanted, strict=True) if old is not new]
    if moved:
        stage.reorder(*(axis.public for axis in moved))


def dividing_size(extent: int, most: int, multiple: int = 1) -> int:
    """A size that leaves no tail if there is one over half of `most`, and otherwise `even_size`."""
    sizes = range(
        min(most, extent) // multiple * multiple, max(most // 2, most - _MAX_SIZES_TRIED * multiple), -multiple
    )
    return next((size for size in sizes if extent % size == 0), even_size(extent, most, multiple))


def even_size(extent: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal pieces of at most about `most`."""
    return ceildiv(extent, ceildiv(extent, max(most, 1)) * multiple) * multiple


@dataclass(eq=False)
class Part:
    """A whole unit that has a kernel to itself, or what one tile of a kernel computes of it."""

    s: Schedule
    kernel: Assignment
    unit: Unit
    loops: dict[Axis, SizedLoop]
    # Where each tile starts; None for a unit that is alone, and so is spread over the cores itself.
    tile: Place | None = None
    # The axes of which a tile has only a piece, and what is computed in the tile.
    cut: frozenset[Axis] = frozenset()
    in_tile: frozenset[Buffer] = frozenset()
    name: str = ""
    machine: Machine = field(default_factory=Machine)
    # Whether its loops store to many rows in turn, and less than a cache line to each.
    splits_lines: bool = False
    _inner_count: int = 0

    @staticmethod
    def alone(s: Schedule, kernel: Assignment) -> Part:
        unit = kernel.group.root
        return Part(s, kernel, unit, {axis: loop_over(unit, axis) for axis in unit.axes})

    def attached(self, tensor: Tensor, place: Place, extents: Mapping[int, int]) -> Part:
        """For a stage that a rule has added. `extents` are those of the dimensions that the place cuts."""
        unit = self.kernel.analysis.describe(tensor)
        self.s[tensor].compute_at(*place)
        cut = {unit.loops[dimension]: extent for dimension, extent in extents.items()}
        loops = {axis: loop_over(unit, axis) for axis in unit.axes}
        loops |= {axis: SizedLoop(axis.public, extent, True) for axis, extent in cut.items() if axis in loops}
        return Part(self.s, self.kernel, unit, loops, place, frozenset(cut), self.in_tile, f"{self.name}packed.")

    @property
    def stage(self) -> Stage:
        return self.s[self.unit.tensor]

    @property
    def axes(self) -> list[Axis]:
        """Those that have several iterations here."""
        return [axis for axis, loop in self.loops.items() if loop.extent > 1]

    @property
    def work(self) -> int:
        """Points, weighted by their arithmetic."""
        unit = self.unit
        counted = (
            (unit.elements, unit.values),
            (unit.points, unit.core_definition.values if unit.core_definition else ()),
        )
        return sum(count * (1 + operations_in(values) // costs.OPERATIONS_PER_POINT) for count, values in counted)

    def tasks(self, work: int) -> int:
        """Into how many pieces some work should be cut."""
        cores = self.machine.cores
        return 1 if cores == 1 else max(min(cores * costs.TASKS_PER_CORE, work // costs.SERIAL_POINTS), 1)

    def lanes(self, values: Sequence[Expr]) -> int:
        """How many elements a vector holds of the widest type in some values. 16-bit floats are widened."""
        dtypes = {node.dtype for node in postorder(values, lambda node: node.dtype.is_index)} or {FLOAT32}
        widest = max(dtype.part.itemsize * (2 if dtype.is_small_float else 1) for dtype in dtypes)
        return max(self.machine.vector_bytes // max(widest, 2), 1)

    def choose(self, name: str, default: int, options: Sequence[int]) -> int:
        return self.kernel.choose(f"{self.name}{name}", default, options)

    def size(self, axes: Sequence[Axis]) -> int:
        return size_of([self.loops[axis] for axis in axes])

    def runs(self) -> list[list[Axis]]:
        """The axes, in runs that can be one loop. Only the first of a run may be cut."""
        runs: list[list[Axis]] = []
        for run in self.unit.runs(self.axes):
            for axis in run:
                if axis is run[0] or axis in self.cut or runs[-1][-1] in self.cut:
                    runs.append([])
                runs[-1].append(axis)
        return runs

    def fused(self, runs: Sequence[Sequence[Axis]]) -> list[SizedLoop]:
        """One loop for each run, in the given order. The last two are the rows and the columns."""
        order(self.stage, [self.loops[axis] for run in runs for axis in run])
        names = dimension_names(len(runs))
        return [fuse(self.stage, [self.loops[a] for a in run], name) for run, name in zip(runs, names, strict=True)]

    def spread(
        self, outer: Sequence[SizedLoop], inner: Sequence[SizedLoop], work: int | None = None, are_tasks: bool = False
    ) -> None:
        """Orders the loops, and deals the outer ones to the cores: all of them if they `are_tasks`, else enough."""
        stage, outer, self._inner_count = self.stage, list(outer), len(inner)
        tasks = self.tasks(self.work if work is None else work) if self.tile is None else 1
        symbolic = [loop for loop in outer if not loop.is_fixed]
        if symbolic and self.tile is None and self.machine.cores > 1:
            # Only the first of fused loops needs no division by its extent, so a task has one symbolic loop.
            first = max(symbolic, key=lambda loop: loop.extent)
            shared = [first, *(loop for loop in outer if loop.is_fixed)]
            order(stage, [*shared, *(loop for loop in symbolic if loop is not first), *inner])
            stage.parallel(fuse(stage, shared, "task").var)
            return
        order(stage, [*outer, *inner])
        if tasks > 1 and size_of(outer) > 1:
            tasks = self.choose("tasks", tasks, [self.machine.cores * n for n in (1, 2, 4, 8, 32)])
            count = next((n for n in range(1, len(outer)) if size_of(outer[:n]) >= tasks), len(outer))
            shared = outer if are_tasks else outer[:count]
            are_too_many = (
                size_of(shared) > (costs.SPARE_BLOCKS_FACTOR if are_tasks else costs.SPARE_TASKS_FACTOR) * tasks
            )
            first = fuse(stage, shared, "item" if are_too_many else "task")
            if are_too_many:
                name = self.unit.names.get(axis_of(first.var), first.var.name)
                first = split_into(stage, first, tasks, "task", name)[0]
            stage.parallel(first.var)

    def stream(self) -> None:
        """An output that no cache could keep goes straight to memory, which spares reading it first."""
        unit, loops = self.unit, self.stage.leaf_iter_vars
        # Rows that start in the middle of a cache line would mix both kinds of store in one line.
        runs = unit.runs(unit.axes)
        is_aligned = len(runs) == 1 or unit.size(runs[-1] if runs else ()) * unit.itemsize % costs.LINE_BYTES == 0
        is_large = unit.bytes >= self.machine.last_cache
        # A line that is left unfinished goes to memory in pieces.
        pays = is_large and is_aligned and not unit.is_symbolic(unit.axes) and not self.splits_lines
        if unit.bytes > self.machine.second_cache and self.choose("streaming", pays, [0, 1]):
            self.stage.pragma(loops[0], "streaming_stores")

    def place(self) -> Place:
        """Just around the inner loops of `spread`."""
        loops = self.stage.leaf_iter_vars
        around = loops[: len(loops) - self._inner_count]
        return Place(self.stage, around[-1] if around else self.stage.fuse(name="once"))
