"""Finds the large products that several kernels would read, as in a gradient, and has their readers share tiles.

The last readers go first. What is left is often a chain that can be streamed, and otherwise it is the next to go.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from kernelgen._auto import costs
from kernelgen._auto.analysis.plans import needed_plans, open_plans, reached
from kernelgen._auto.analysis.sizes import Sizes
from kernelgen._auto.fusion.grouping import Limits
from kernelgen._auto.machine import Machine
from kernelgen._auto.streams import _is_cheap as is_cheap
from kernelgen._auto.streams import _is_map as is_map
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, int_value
from kernelgen._core.ir.walk import loads, mentions, substitute, variables
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.inline import Inliner
from kernelgen._language.schedule.masks import within
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.planning import paths_of
from kernelgen._language.schedule.rescaling import operation_of
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.schedule.shared_tiles import SharedTiles
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.tensor import Tensor, tensor_of
from kernelgen.errors import ScheduleError

T = TypeVar("T")


class NotSharedError(Exception):
    """Some reader has a form that `share_tiles` refuses, so the product is stored after all."""


class ProductSides(NamedTuple):
    """Which dimensions of a product are the sides of a tile, and the terms of an element."""

    row: int
    column: int
    depth: int


class ProductReader(NamedTuple):
    """The loops of a stage that go through the product."""

    plan: Plan
    batch: list[Axis]
    row: Axis
    column: Axis


class SharedNest(NamedTuple):
    """Readers that share tiles. Their first `tasks` loops are reductions of none."""

    tiles: SharedTiles
    stages: list[Stage]
    tasks: int
    # For each stage, the loops inside a tile that have several iterations, in the order of its partial result's.
    inner: list[list[IterVar]]
    # For each operand, how many of the shared loops it is inside.
    leading: list[int]


@dataclass(eq=False)
class Recomputable:
    """Readers of a product, none of which needs another. Their `batch` loops have the same extents."""

    s: Schedule
    sizes: Sizes
    product: Plan
    sides: ProductSides
    readers: list[ProductReader]
    # The element-wise stages between the product and its readers.
    wide: Collection[Plan]

    @property
    def passes(self) -> list[list[ProductReader]]:
        """The readers that sum along the rows of a tile, and those that do not."""
        found = [[each for each in self.readers if each.row.is_reduction == flag] for flag in (True, False)]
        return [each for each in found if each]

    def free_batch(self, readers: Sequence[ProductReader]) -> list[int]:
        return [k for k in range(len(readers[0].batch)) if not any(each.batch[k].is_reduction for each in readers)]

    def tasks(self, readers: Sequence[ProductReader]) -> int:
        return math.prod(self.sizes(readers[0].batch[k].extent) for k in self.free_batch(readers))

    def work(self, readers: Sequence[ProductReader]) -> int:
        """The products of numbers for each element of a tile."""
        products = sum(not is_map(plan) for plan in self._recomputed(readers))
        return products * self.sides.depth + sum(map(self.width, readers))

    def width(self, reader: ProductReader) -> int:
        own = {*reader.batch, reader.row, reader.column}
        return math.prod(self.sizes(leaf.extent) for leaf in reader.plan.leaves if leaf not in own)

    def apply(self, readers: Sequence[ProductReader], rows: int, columns: int) -> SharedNest:
        free = self.free_batch(readers)
        is_along_rows = not any(each.row.is_reduction for each in readers)
        count = len(free) + (is_along_rows or not any(each.column.is_reduction for each in readers))
        rest = [k for k in range(len(readers[0].batch)) if k not in free]

        def ordered(batch: Sequence[T], row: T, column: T) -> list[T]:
            first, last = (row, column) if is_along_rows else (column, row)
            return [*(batch[k] for k in free), first, *(batch[k] for k in rest), last]

        tensors = [_tensor(each.plan) for each in readers]
        loops = [ordered([axis.public for axis in each.batch], each.row.public, each.column.public) for each in readers]
        factors = ordered([1] * len(readers[0].batch), rows, columns)
        try:
            tiles = self.s.share_tiles(tensors, loops, factors, list(map(_tensor, self._recomputed(readers))))
        except ScheduleError as error:
            raise NotSharedError from error
        inner = []
        for reader, shared in zip(readers, tiles.loops, strict=True):
            row = [split.children[-1] for split in reader.plan.relations if split.parents == (reader.row,)]
            own = [leaf for leaf in reader.plan.leaves[len(shared) :] if leaf.extent is not make.ONE]
            inner.append([leaf.public for leaf in sorted(own, key=lambda leaf: leaf not in row)])
        places = (plan_of(self.s[operand]).attachment for operand in tiles.operands)
        leading = [place.parent.leaves.index(place.axis) + 1 for place in places if place]
        return SharedNest(tiles, [self.s[tensor] for tensor in tensors], count, inner, leading)

    def _recomputed(self, readers: Sequence[ProductReader]) -> list[Plan]:
        """What has an element for each of a tile's, and the views and other cheap stages that those read."""
        by_buffer, found = planning_of(self.s).by_buffer, dict[Plan, None]()
        pending: list[tuple[Plan, set[Expr], set[Expr]]] = []
        for plan, _, row, column in readers:
            pending.append((plan, {row.var}, {column.var}))
        while pending:
            plan, rows, columns = pending.pop()
            for load in loads(*plan.definition.inner_expressions) if plan.definition else ():
                source, is_wide = by_buffer[load.buffer], mentions(load, rows) and mentions(load, columns)
                is_large = is_wide and (source in self.wide or _is_free(source, self.sizes))
                if source.definition and source not in found and (is_large or is_cheap(source, by_buffer)):
                    found[source] = None
                    pairs = list(zip(source.definition.axes, load.args, strict=True))
                    moving = ({a.var for a, index in pairs if mentions(index, side)} for side in (rows, columns))
                    pending.append((source, next(moving), next(moving)))  # type: ignore[arg-type]
        return list(found)


def attach_operands(s: Schedule, nest: SharedNest, task: IterVar) -> None:
    """Once the loops of the tasks have been made one: the operands that they alone decide go to its start."""
    for operand, leading in zip(nest.tiles.operands, nest.leading, strict=True):
        if leading <= nest.tasks:
            s[operand].compute_at(nest.stages[-1], task)


class Recomputing:
    """`next` is called again once the caller has dealt with what it gave."""

    def __init__(self, s: Schedule, sizes: Sizes, limits: Limits, stepped: Collection[Buffer]) -> None:
        self._s, self._sizes, self._limits, self._by_buffer = s, sizes, limits, planning_of(s).by_buffer
        plans, is_gpu = planning_of(s).plans, Machine().capabilities.is_gpu
        free = [plan for plan, loops in paths_of(plans).items() if plan.outputs[0] not in stepped and not loops]
        large = [plan for plan in free if not plan.is_output and is_best_recomputed(plan.definition, sizes, is_gpu)]
        self._sides = {plan: sides for plan in large if (sides := _sides_of(plan.definition, sizes))}
        self._begun = set[Plan]()
        # The readers that have been given. One that comes again was refused.
        self._given = set[Plan]()

    def next(self) -> Recomputable | None:
        if not self._sides:
            return None
        needed = set(needed_plans(self._s))
        plans = [plan for plan in open_plans(self._s) if plan in needed]
        regions = {product: self._region(product, plans) for product in self._sides if product in plans}
        for product in sorted(regions, key=lambda product: -len(regions[product][1])):
            if found := self._last_readers(product, *regions[product]):
                self._given.update(each.plan for each in found.readers)
                return found
        return None

    def _region(self, product: Plan, plans: Sequence[Plan]) -> tuple[list[Plan], list[Plan]]:
        """The product with the element-wise stages after it that need not be stored, and the readers of those."""
        wide, readers, count = [product], list[Plan](), self._sizes.elements(product.outputs[0])
        whole = {buffer for plan in planning_of(self._s).plans if not plan.definition for buffer in plan.inputs}
        for plan in (plan for plan in plans if any(self._by_buffer[buffer] in wide for buffer in plan.inputs)):
            is_inner = is_map(plan) and not plan.is_output and whole.isdisjoint(plan.outputs)
            (wide if is_inner and self._sizes.elements(plan.outputs[0]) >= count else readers).append(plan)
        return wide, readers

    def _last_readers(self, product: Plan, wide: list[Plan], plans: list[Plan]) -> Recomputable | None:
        count, sides = self._sizes.elements(product.outputs[0]), self._sides[product]
        # A stream computes the few elements that such a stage picks by themselves.
        plans = [plan for plan in plans if not is_map(plan) or self._sizes.elements(plan.outputs[0]) >= count]
        found = [None if plan in self._given else self._reader(plan, product, wide) for plan in plans]
        readers = [each for each in found if each]
        if not readers or len(readers) < len(found) or not self._is_worth_it(product, readers):
            return None
        self._begun.add(product)
        for plan, _, row, column in readers:
            if row.is_reduction and column.is_reduction:  # its one result would leave nothing to share out
                self._s.rfactor(_tensor(plan), row.public, factor_axis=-1, role="per_row")
                return self.next()
        earlier = reached([self._by_buffer[buffer] for plan in plans for buffer in plan.inputs], self._by_buffer)
        last = [each for each in readers if each.plan not in earlier]
        finest = max(([axis.extent for axis in each.batch] for each in last), key=len)
        last = [refined for each in last if (refined := self._refined(each, finest))]
        return Recomputable(self._s, self._sizes, product, sides, last, wide)

    def _is_worth_it(self, product: Plan, readers: Sequence[ProductReader]) -> bool:
        """Other rules serve a single reader, and several that all run along rows which fit in a kernel."""
        sides, output = self._sides[product], product.outputs[0]
        are_down, are_across = any(x.row.is_reduction for x in readers), any(x.column.is_reduction for x in readers)
        length = int_value(output.shape[sides.row if are_down else sides.column]) or math.inf
        is_long = length * output.dtype.itemsize * self._limits.contraction_rows > self._limits.tile_bytes
        is_stored = all(each.plan.definition and not each.plan.definition.reduction for each in readers)
        return not is_stored and (product in self._begun or (are_down and are_across) or (is_long and len(readers) > 1))

    def _reader(self, plan: Plan, product: Plan, wide: Sequence[Plan]) -> ProductReader | None:
        if plan.definition is None or len(plan.outputs) > 1:
            return None
        definition, extents = Inliner(wide[1:], (), Facts())(plan.definition), {x: x.extent for x in plan.leaves}
        every = relations.all_extents(plan.relations, {a: n for a, (_, n) in definition.ranges.items()}, simplify)
        positions = relations.positions_from_leaves(plan.relations, every, {leaf: leaf.var for leaf in plan.leaves})
        facts = within(definition.size_facts(), {leaf.var: every[leaf] for leaf in extents})
        values = {axis.var: positions[axis] for axis in definition.ranges}
        own = (load for load in loads(*definition.inner_expressions) if load.buffer in product.outputs)
        reads = {simplify(substitute(load, values), facts) for load in own}
        if len(reads) != 1:
            return None
        indices, sides, leaves = reads.pop().args, self._sides[product], {leaf.var: leaf for leaf in plan.leaves}
        others = [d for d in range(len(indices)) if d not in sides[:2]]
        row, column = (leaves.get(indices[d]) for d in sides[:2])  # type: ignore[call-overload]
        address = Poly.of(make.flatten([indices[d] for d in others], [product.outputs[0].shape[d] for d in others]))
        batch = [leaves[var] for var in variables(address.expr()) if var in leaves]
        batch.sort(key=lambda leaf: -self._sizes(address.split(leaf.var)[0].expr()))
        is_plain = (
            row in definition.ranges and column in definition.ranges and len({row, column, *batch}) == len(batch) + 2
        )
        return ProductReader(plan, batch, row, column) if is_plain else None

    def _refined(self, reader: ProductReader, extents: Sequence[Expr]) -> ProductReader | None:
        """With its batch split, as a query's heads must be into the groups that share keys."""
        left, runs = list(extents), []
        for axis in reader.batch:
            heads = (n for n in range(1, len(left) + 1) if Poly.of(make.product(left[:n])) == Poly.of(axis.extent))
            count = next(heads, 0)
            if not count or (count > 1 and (axis.is_reduction or None in map(int_value, left[1:count]))):
                return None
            runs.append(left[:count])
            del left[:count]
        if left:
            return None
        batch: list[Axis] = []
        for axis, run in zip(reader.batch, runs, strict=True):
            loops = [axis.public]
            for extent in reversed(run[1:]):
                loops[:1] = self._s[_tensor(reader.plan)].split(loops[0], int_value(extent), names=("group", "member"))
            batch += map(axis_of, loops)
        return reader._replace(batch=batch)


def is_best_recomputed(definition: Definition | None, sizes: Sizes, is_gpu: bool = False) -> bool:
    """Whether it is a product that is large beside its operands, either for memory or for a CPU's cache."""
    if definition is None or (sides := _sides_of(definition, sizes)) is None:
        return False
    [output] = definition.outputs
    large = Sizes(dict.fromkeys(variables(*output.shape), costs.LARGE_SIZE))
    rows, columns = large(output.shape[sides.row]), large(output.shape[sides.column])
    has_grown = rows * columns >= costs.LEAST_GROWTH * (rows + columns) * sides.depth
    is_quick = sides.depth <= costs.MAX_QUICK_DEPTH and min(rows, columns) >= costs.LEAST_QUICK_SIDE and not is_gpu
    return is_quick or (has_grown and large.elements(output) * output.dtype.itemsize >= costs.LEAST_RECOMPUTED_BYTES)


def _sides_of(definition: Definition | None, sizes: Sizes) -> ProductSides | None:
    """If it is a sum over two operands: the longest dimension that only the one has, and the same for the other."""
    if definition is None or operation_of(definition) != "add":
        return None
    reads = loads(*definition.values)
    if len(operands := reads if len(reads) <= 2 else definition.values[0].args) != 2:
        return None
    left, right = (set(variables(operand)) for operand in operands)
    lengths = {axis.var: (int_value(axis.extent) or math.inf, d) for d, axis in enumerate(definition.axes)}
    sides = [[lengths[var] for var in own if var in lengths] for own in (left - right, right - left)]
    if not all(sides):
        return None
    row, column = sorted(max(side)[1] for side in sides)
    return ProductSides(row, column, sizes(make.product(definition.ranges[a][1] for a in definition.reduction_axes)))


def _is_free(plan: Plan, sizes: Sizes) -> bool:
    """Whether it can be computed in a tile, and is not stored anyway."""
    return not plan.is_output and (is_map(plan) or _sides_of(plan.definition, sizes) is not None)


def _tensor(plan: Plan) -> Tensor:
    return tensor_of(plan.outputs[0])
