"""Stages that share one kernel: its output is cut into tiles, and each tile computes what it needs of the rest."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelgen._auto import costs
from kernelgen._auto.analysis.sizes import LEAST_SYMBOLIC_SIZE, ceildiv, operations_in
from kernelgen._auto.analysis.units import Unit
from kernelgen._core.ir.expr import int_value
from kernelgen._language.tensor.axis import Axis

# For each of a group's `tile_axes`, how many elements a tile has along it.
Tile = Mapping[Axis, int]


class Follower(NamedTuple):
    """For the output's element `x`, a stage is needed from `scale*x + first` to `scale*x + last` along `axis`."""

    axis: Axis
    scale: int = 1
    first: int = 0
    last: int = 0


@dataclass(eq=False)
class Group:
    # Readers first, so the first is the kernel's output.
    units: list[Unit]
    # The output's axes along which every unit can be cut. A tile is whole along the others.
    tile_axes: list[Axis]
    followers: dict[Unit, dict[Axis, Follower]] = field(default_factory=dict)

    @staticmethod
    def of(unit: Unit) -> Group:
        return Group([unit], list(unit.long_axes), {unit: {axis: Follower(axis) for axis in unit.long_axes}})

    @property
    def root(self) -> Unit:
        return self.units[0]

    @property
    def members(self) -> list[Unit]:
        return self.units[1:]

    @property
    def points(self) -> int:
        return sum(unit.points for unit in self.units)

    @property
    def has_halo(self) -> bool:
        """Whether neighbouring tiles need some of the same elements."""
        followers = [self.followers[unit][axis] for unit in self.members for axis in self.tile_axes]
        return any(each.last - each.first >= each.scale for each in followers)

    def region(self, unit: Unit, tile: Tile) -> dict[Axis, int]:
        """The extents of a unit's `axes` in one tile."""
        extents = {axis: unit.extents[axis] for axis in unit.axes}
        for axis in self.tile_axes:
            own, scale, first, last = self.followers[unit][axis]
            extents[own] = min(extents[own], scale * (tile[axis] - 1) + last - first + 1)
        return extents

    def count(self, tile: Tile) -> int:
        return math.prod(ceildiv(self.root.extents[axis], tile[axis]) for axis in self.tile_axes)

    def sure_count(self, tile: Tile) -> int:
        """Without the symbolic axes that are expected to have a single iteration, as a model's batch is."""
        short = [axis for axis in self.tile_axes if self.root.extents[axis] == LEAST_SYMBOLIC_SIZE]
        return self.count({**tile, **{axis: LEAST_SYMBOLIC_SIZE for axis in short if int_value(axis.extent) is None}})

    def bytes(self, tile: Tile) -> int:
        """What the members of one tile store."""
        return sum(math.prod(self.region(unit, tile).values()) * unit.itemsize for unit in self.members)

    def redundancy(self, tile: Tile) -> float:
        """The points that all tiles compute, over those of the unfused stages."""
        tiles = math.prod(self.root.extents[axis] / tile[axis] for axis in self.tile_axes)
        each = sum(math.prod(self.region(unit, tile).values()) * unit.size(unit.reduced) for unit in self.units)
        return tiles * each / self.points

    def repeated_operations(self, tile: Tile) -> float:
        """The loads and arithmetic that overlapping tiles repeat."""
        tiles, total = math.prod(self.root.extents[axis] / tile[axis] for axis in self.tile_axes), 0.0
        for unit in self.members:
            terms = unit.core_definition.values if unit.core_definition else ()
            each = 1 + operations_in(unit.values) + len(unit.reads)
            each += unit.size(unit.reduced) * (operations_in(terms) + len(unit.terms))
            total += (tiles * math.prod(self.region(unit, tile).values()) - unit.elements) * each
        return total

    def grown(self, tile: Tile, most_bytes: int, least_count: int) -> dict[Axis, int]:
        """The tile, doubled along the most helpful axis for as long as halos are worth shrinking."""
        best = dict(tile)
        while True:
            larger = [best | {axis: min(2 * best[axis], self.root.extents[axis])} for axis in reversed(self.tile_axes)]
            fitting = [each for each in larger if self.bytes(each) <= most_bytes and self.count(each) >= least_count]
            choice = min(fitting, key=self.redundancy, default=best)
            if self.redundancy(choice) > self.redundancy(best) - costs.LEAST_REDUNDANCY_SAVED:
                return best
            best = choice
