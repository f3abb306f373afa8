"""Attention and its kin: a task takes a block of rows through all the tiles of a stream, in the first cache.

With many rows, the lanes of vectors run along them. Keys and values are then broadcast from where they lie, and no
maximum or sum crosses lanes. With few, as in decoding, lanes run along the keys, and cores share those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence

from kernelgen._auto.analysis.describe import first_tensor
from kernelgen._auto.analysis.sizes import ceildiv
from kernelgen._auto.cpu import costs
from kernelgen._auto.cpu.elements import schedule_elements
from kernelgen._auto.cpu.part import Loop, Part, Place, dividing_size, order, split
from kernelgen._auto.kernel import Assignment
from kernelgen._auto.machine import Machine
from kernelgen._auto.streams import Choose, Streamable
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Load, int_value
from kernelgen._core.ir.walk import loads, mentions, postorder
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of
from kernelgen._language.tensor.tensor import Tensor, tensor_of
from kernelgen.errors import ScheduleError


def stream(found: Streamable, choose: Choose, kernel_of: Callable[[Tensor], Assignment]) -> None:
    machine = Machine()
    lanes = max(machine.vector_bytes // found.chain.dtype.itemsize, 1)
    row = max(reversed(found.sharing), key=lambda axis: found.size([axis]), default=None)
    kind = _AlongRows if row and found.size([row]) >= lanes else _AlongTerms
    if choose("streamed", 1, [0, 1]):
        kind(found, machine, lanes, row, choose).schedule(kernel_of)


class _StreamRule:
    """`blocks` are the extents of a task along the rows that it has several of."""

    blocks: dict[Axis, int]
    terms: int
    last: Axis | None = None

    def __init__(self, found: Streamable, machine: Machine, lanes: int, choose: Choose) -> None:
        self.choose = choose
        self.found, self.machine, self.lanes, self.s = found, machine, lanes, found.s
        self.length = found.sizes(found.chain.length)
        self.vectors = min((machine.vector_registers - 1) // (costs.STREAM_TILE_ROWS + 1), costs.MAX_TILE_VECTORS)
        # For each axis of a stage in the tile, the iterations that it has there. The others have one.
        self.extents: dict[Axis, int] = {}

    def schedule(self, kernel_of: Callable[[Tensor], Assignment]) -> None:
        found, s, rows = self.found, self.s, self.found.chain.rows
        tasks = found.size([axis for axis in rows if axis not in self.blocks])
        for axis, size in self.blocks.items():
            tasks *= ceildiv(found.size([axis]), size)
        cores, most = self.machine.cores, self.length // (costs.LEAST_PIECE_TILES * self.terms)
        is_even = tasks % cores == 0 or tasks >= costs.LEAST_TASKS_PER_CORE * cores
        pieces = 1 if is_even else max(min(ceildiv(costs.LEAST_TASKS_PER_CORE * cores, tasks), most), 1)
        self.stream = stream = found.apply(self.terms, pieces, self.last)
        self.part = part = Part.alone(s, kernel_of(stream.reader))
        self.pieces = pieces
        self.loop = Place(s[stream.carries[-1]], stream.loop)

        # The chain's axis for each dimension of the new stages. None is the tile's terms.
        leading: list[object] = ["piece"] * (pieces > 1)
        reader = list(plan_of(part.stage).leaves)
        used = [a for a in found.chain.axes if pieces == 1 or a in rows or a in found.columns]
        own = dict(zip([*leading, *used], reader, strict=True))
        factors = self._row_factors([own[a] for a in (*leading, *rows)]) if found.columns and self.last else None
        outer = [part.loops[own[a]] for a in (*leading, *rows) if a not in self.blocks and own[a] in part.loops]
        inner = {axis: loop for axis, loop in part.loops.items() if axis not in [own[a] for a in (*leading, *rows)]}
        for axis, size in self.blocks.items():
            blocks, inner[own[axis]] = split(part.stage, part.loops[own[axis]], size, "row_block", "row")
            outer.append(blocks)
        loops = self.finish({axis: inner[axis] for axis in reader if axis in inner}, self.last and own[self.last])
        work = found.size(rows) * self.length * (found.depth + found.size(found.columns)) // costs.PRODUCTS_PER_POINT
        part.spread(outer, loops, work, are_tasks=True)
        self.task = part.place()
        s[stream.carries[-1]].compute_at(*self.task)
        if factors is not None:
            s[factors].compute_at(*self.task)
            s[factors].vectorize(factors.op.axis[-1])
        self.inside = [*stream.products, *stream.elements, *stream.partials, *stream.carries]
        for tensor in self.inside:
            self._note_extents(tensor)
        self.schedule_tile()

    def _row_factors(self, loops: Sequence[Axis]) -> Tensor | None:
        """What the reader makes of the maximum and the plain sums is computed once for each row, in vectors."""
        top, reader = self.stream.carries[0], self.stream.reader
        if self.pieces > 1:
            return None
        loops = sorted(loops, key=lambda loop: self.last is not None and loop.public is self.found.loop(self.last))
        return first_tensor(self.s.pack(top, "global", reader, [loop.public for loop in loops], role="scales"))

    def _note_extents(self, tensor: Tensor) -> None:
        stream, axes = self.stream, [axis_of(axis) for axis in self.s[tensor].op.axis]
        rows = [axis for axis in self.found.chain.rows if axis is not self.last]
        first = (tensor not in stream.carries) + (self.pieces > 1)
        extents = [self.blocks.get(axis, 1) for axis in rows]
        rest = axes[first + len(rows) : -1 if self.last else None]
        extents += [self.found.size([axis]) for axis in rest] + ([self.blocks[self.last]] if self.last else [])
        self.extents |= dict(zip(axes[first:], extents, strict=True))

    def axes(self, tensor: Tensor) -> list[Loop]:
        """Those that have several iterations in a tile."""
        axes = [axis_of(axis) for axis in self.s[tensor].op.axis]
        return [Loop(a.public, self.extents[a], True) for a in axes if self.extents.get(a, 1) > 1]

    def finish(self, loops: Mapping[Axis, Loop], across: Axis | None) -> list[Loop]:
        """The reader's loops in a task. Where the carries lie `across` its rows, squares are transposed."""
        if not loops:
            return []
        stage, (*others, last) = self.part.stage, loops
        if across is None or across is last:
            stage.vectorize(loops[last].var)
            return list(loops.values())
        columns, column = split(stage, loops[last], self.lanes, "column_tile", "lane")
        rows, row = split(stage, loops[across], self.lanes, "row_tile", "row")
        stage.unroll(row.var)
        stage.vectorize(column.var)
        return [*(loops[axis] for axis in others if axis is not across), rows, columns, row, column]

    def schedule_tile(self) -> None:
        raise NotImplementedError

    def pack(self, reader: Tensor, wanted: Callable[[Load, bool], bool], last: Loop | None) -> None:
        """Copies what a stage reads and is `wanted`, given whether it is converted on the way, with an axis last."""
        done = set[Load]()
        while True:
            definition = self.part.kernel.analysis.simplified(reader)
            inside = {plan_of(self.s[tensor]) for tensor in self.inside}
            factors = {
                arg for node in postorder(definition.values) if getattr(node, "name", "") == "mul" for arg in node.args
            }
            reads = [x for x in loads(*definition.values) if x not in done and wanted(x, x not in factors)]
            reads = [
                x
                for x in reads
                if plan_of(self.s[tensor_of(x.buffer)]) not in inside
                or (x not in factors and len(self.axes(reader)) > 1 and definition.reduction)
            ]
            if not reads:
                return
            axes = [axis for axis in definition.ranges if mentions(reads[0], {axis.var})]
            steps = {axis: abs(self.step(reads[0], axis)) for axis in axes}
            axes.sort(
                key=lambda a: (
                    a in self.extents or a.is_reduction,
                    last is not None and a is axis_of(last.var),
                    -steps[a],
                )
            )
            done.add(reads[0])
            # An index that must be checked is left where it is.
            with contextlib.suppress(ScheduleError):
                source, loops = tensor_of(reads[0].buffer), [axis.public for axis in axes]
                is_alone = (
                    plan_of(self.s[source]) not in inside and len(axes) == len(definition.ranges)
                ) or not definition.reduction
                packed = first_tensor(self.s.pack(source, "global", reader, loops, alone=is_alone, role="packed"))
                done.update(
                    x
                    for x in loads(*self.part.kernel.analysis.simplified(reader).values)
                    if tensor_of(x.buffer) is packed
                )
                cut = {d: self.extents.get(axis, 1) for d, axis in enumerate(axes) if not axis.is_reduction}
                place = self.loop if definition.axes[0] in axes else self.task
                schedule_elements(self.part.attached(packed, place, cut))

    def step(self, load: Load, axis: Axis) -> int:
        """In bytes."""
        address = Poly.of(make.flatten(load.args, load.buffer.shape))
        return self.found.sizes(address.split(axis.var)[0].expr()) * load.dtype.itemsize

    def multiply(self, outer: Tensor, sums: Sequence[Tensor], height: int, width: int) -> None:
        """Cuts the last two axes of `outer` into register tiles, in each of which the `sums` are computed."""
        stage, (*others, column) = self.s[outer], self.axes(outer)
        tiles, tile = others[:-1], list[Loop]()
        for loop, size, name in zip([column, *others[-1:]], (width, height), ("column", "row"), strict=False):
            pair = split(
                stage,
                loop._replace(is_fixed=int_value(axis_of(loop.var).extent) is not None),
                size,
                f"{name}_tile",
                name,
            )
            tiles, tile = [*tiles, pair[0]], [pair[1], *tile]
        order(stage, [*tiles, *tile])
        _mark(stage, tile)
        for each in sums:
            self.s[each].compute_at(stage, tiles[-1].var)
            order(self.s[each], self.axes(each))
            _mark(self.s[each], self.axes(each)[-2:])

    def vectorize(self, tensor: Tensor) -> None:
        order(self.s[tensor], loops := self.axes(tensor))
        _mark(self.s[tensor], loops[-1:])


class _AlongRows(_StreamRule):
    def __init__(self, found: Streamable, machine: Machine, lanes: int, row: Axis | None, choose: Choose) -> None:
        super().__init__(found, machine, lanes, choose)
        assert row is not None
        extent = found.size([row])
        widths = [n * lanes for n in range(self.vectors, 0, -1) if n * lanes <= extent]
        width = min(widths, key=lambda width: ceildiv(extent, width) * (width + lanes * costs.NARROW_BLOCK_VECTORS))
        self.blocks, self.last = {row: self.choose("rows", width, widths)}, row
        products = self.vectors * costs.STREAM_TILE_ROWS
        self.height = self.choose(
            "height", min(products * lanes // self.blocks[row], costs.MAX_STREAM_TILE_ROWS), [2, 4, 6, 8]
        )
        is_fixed = int_value(found.chain.length) is not None
        terms = dividing_size(self.length, costs.STREAM_TERMS, self.height) if is_fixed else costs.STREAM_TERMS
        self.terms = self.choose("terms", terms, [32, 48, 64, 96, 128, 256])

    def schedule_tile(self) -> None:
        stream, width = self.stream, next(iter(self.blocks.values()))
        for tensor in (*stream.products, stream.elements[0], *stream.partials):
            row = self.axes(tensor)[-1]

            def is_wanted(load: Load, is_converted: bool, tensor: Tensor = tensor, row: IterVar = row.var) -> bool:
                if mentions(load, {axis_of(row).var}):
                    return True
                # Rows far apart fall into the same few sets of the cache.
                reduced = [axis_of(axis) for axis in self.s[tensor].op.reduce_axis]
                is_scattered = any(self.step(load, axis) > costs.MAX_OPERAND_STEP_BYTES for axis in reduced)
                return bool(reduced) and len(self.axes(tensor)) > 1 and (is_converted or is_scattered)

            self.pack(tensor, is_wanted, row)
        self.multiply(stream.elements[0], stream.products[:1], self.height, width)
        for tensor in (*stream.products[1:], *stream.elements[1:]):
            self.vectorize(tensor)
        for partial, carry in zip(stream.partials, stream.carries, strict=True):
            if len(self.axes(carry)) > 1:
                self.multiply(carry, [partial], self.height, width)
            else:
                self.vectorize(partial)
                self.vectorize(carry)


class _AlongTerms(_StreamRule):
    def __init__(self, found: Streamable, machine: Machine, lanes: int, row: Axis | None, choose: Choose) -> None:
        super().__init__(found, machine, lanes, choose)
        self.blocks, room = {}, costs.MAX_SHARING_ROWS
        for axis in reversed(found.sharing):
            if (size := min(found.size([axis]), room)) > 1:
                self.blocks, room = {axis: size} | self.blocks, room // size
        self.terms = self.choose("terms", self.vectors * lanes, [16, 32, 64, 128, 256])

    def schedule_tile(self) -> None:
        s, stream, width = self.s, self.stream, self.vectors * self.lanes
        for product in stream.products:
            term = self.axes(product)[-1]

            def is_wanted(load: Load, is_converted: bool, term: Axis = axis_of(term.var)) -> bool:  # noqa: B008
                return self.step(load, term) != load.dtype.itemsize if mentions(load, {term.var}) else is_converted

            self.pack(product, is_wanted, term)
        self.multiply(stream.elements[0], stream.products[:1], costs.STREAM_TILE_ROWS, width)
        for tensor in (*stream.products[1:], *stream.elements[1:]):
            self.vectorize(tensor)
        for partial, carry in zip(stream.partials, stream.carries, strict=True):
            if len(self.axes(carry)) > len(self.blocks):
                self.multiply(carry, [partial], costs.STREAM_TILE_ROWS, width)
                continue
            self.vectorize(carry)
            _, lane = s[partial].split(s[partial].op.reduce_axis[0], factor=self.lanes, names=("step", "lane"))
            per_lane = first_tensor(s.rfactor(partial, lane, factor_axis=-1, role="per_lane"))
            s[per_lane].compute_at(*self.loop)
            order(s[per_lane], [Loop(per_lane.op.axis[-1], self.lanes, True)])
            s[per_lane].vectorize(per_lane.op.axis[-1])
            s[partial].unroll(s[partial].op.reduce_axis[0])


def _mark(stage: Stage, tile: Sequence[Loop]) -> None:
    for loop in tile[:-1]:
        stage.unroll(loop.var)
    for loop in tile[-1:]:
        stage.vectorize(loop.var)
