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
from kernelgen._auto.cpu.part import Part, Place, SizedLoop, dividing_size, order, split
from kernelgen._auto.kernel import Assignment
from kernelgen._auto.machine import Machine
from kernelgen._auto.streams import Choose, Streamable
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Load, int_value, is_op
from kernelgen._core.ir.walk import loads, mentions, postorder
from kernelgen._language.schedule.operands import has_effects
from kernelgen._language.schedule.schedule import planning_of
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.tensor import Tensor, producer_of, tensor_of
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
        pieces = 1 if is_even or found.picks else max(min(ceildiv(costs.LEAST_TASKS_PER_CORE * cores, tasks), most), 1)
        self.stream = stream = found.apply(self.terms, pieces, self.last)
        self.part = part = Part.alone(s, kernel_of(stream.reader))
        self.pieces = pieces
        self.loop = Place(s[stream.carries[-1]], stream.loop)

        # The reader's loop for the pieces, and for each of the chain's axes.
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
        # Under a causal mask later rows have more to do, so many cores take the blocks in turn.
        is_dealt = cores > costs.MAX_QUEUED_CORES and bool(self.blocks) and _skips_tiles(s[stream.carries[0]])
        part.spread(outer[::-1] if is_dealt else outer, loops, work, are_tasks=True)
        if is_dealt:
            part.stage.pragma(part.stage.leaf_iter_vars[0], "parallel_stride_pattern")
        self.task = part.place()
        s[stream.carries[-1]].compute_at(*self.task)
        if factors is not None:
            s[factors].compute_at(*self.task)
            s[factors].vectorize(factors.op.axis[-1])
        for pick in stream.picks:
            # Its terms are added in the order that a tile has, so it is equal to the maximum if it is the greatest.
            s[pick].compute_at(*self.task)
        self.inside = [*stream.products, *stream.elements, *stream.partials, *stream.carries]
        for tensor in self.inside:
            self._note_extents(tensor)
        self.schedule_tile()

    def _row_factors(self, loops: Sequence[Axis]) -> Tensor | None:
        """What the reader makes of the maximum and the plain sums is computed once for each row, in vectors."""
        top, reader = self.stream.carries[0], self.stream.reader
        if self.pieces > 1 or self.stream.picks:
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

    def axes(self, tensor: Tensor) -> list[SizedLoop]:
        """Those that have several iterations in a tile."""
        axes = [axis_of(axis) for axis in self.s[tensor].op.axis]
        return [SizedLoop(a.public, self.extents[a], True) for a in axes if self.extents.get(a, 1) > 1]

    def finish(self, loops: Mapping[Axis, SizedLoop], across: Axis | None) -> list[SizedLoop]:
        """The reader's loops in a task. Where the carries lie `across` its rows, squares are transposed."""
        # Lanes that each check an index take long to compile, and gain nothing.
        if not loops or has_effects(self.part.unit.values):
            return list(loops.values())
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

    def pack(self, reader: Tensor, wanted: Callable[[Load, bool], bool], last: SizedLoop) -> None:
        """Copies what a stage reads and is `wanted`, given whether it is converted on the way, with an axis last."""
        done, simplified = set[Load](), self.part.kernel.analysis.simplified
        inside = {output for tensor in self.inside for output in producer_of(tensor).outputs}
        while True:
            definition = simplified(reader)
            factors = {arg for node in postorder(definition.values) if is_op(node, "mul") for arg in node.args}
            reads = [x for x in loads(*definition.values) if x not in done and wanted(x, x not in factors)]
            # What the tile has computed lies as it should, but a register tile has no time to convert it.
            is_tiled = definition.reduction is not None and len(self.axes(reader)) > 1
            read = next((x for x in reads if x.buffer not in inside or (is_tiled and x not in factors)), None)
            if read is None:
                return
            done.add(read)
            # An index that must be checked is left where it is.
            with contextlib.suppress(ScheduleError):
                packed = self._copy(reader, definition, read, axis_of(last.var))
                done.update(x for x in loads(*simplified(reader).values) if x.buffer in producer_of(packed).outputs)

    def _copy(self, reader: Tensor, definition: Definition, read: Load, last: Axis) -> Tensor:
        def place(axis: Axis) -> tuple[bool, bool, int]:
            return axis in self.extents or axis.is_reduction, axis is last, -abs(self.step(read, axis))

        axes = sorted((axis for axis in definition.ranges if mentions(read, {axis.var})), key=place)
        # Arithmetic on a mask or a bias would take the products along.
        is_alone = definition.reduction is None or len(axes) == len(definition.ranges)
        source, loops = tensor_of(read.buffer), [axis.public for axis in axes]
        packed = first_tensor(self.s.pack(source, "global", reader, loops, alone=is_alone, role="packed"))
        cut = {d: self.extents.get(axis, 1) for d, axis in enumerate(axes) if not axis.is_reduction}
        # Under a mask that leaves one tile, a read of what the tile has computed no longer mentions its number.
        is_per_tile = definition.axes[0] in axes or planning_of(self.s).by_buffer[read.buffer].attachment is not None
        part = self.part.attached(packed, self.loop if is_per_tile else self.task, cut)
        if any(mentions(inner, {last.var}) for inner in loads(*read.args)):
            # Rows that data chooses are copied one by one.
            part.stage.reorder(*reversed(packed.op.axis))
        else:
            schedule_elements(part)
        return packed

    def step(self, load: Load, axis: Axis) -> int:
        """In bytes."""
        address = Poly.of(make.flatten(load.args, load.buffer.shape))
        return self.found.sizes(address.split(axis.var)[0].expr()) * load.dtype.itemsize

    def multiply(self, outer: Tensor, sums: Sequence[Tensor], height: int, width: int) -> None:
        """Cuts the last two axes of `outer` into register tiles, in each of which the `sums` are computed."""
        stage, (*others, column) = self.s[outer], self.axes(outer)
        tiles, tile = others[:-1], list[SizedLoop]()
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
        height = min(products * lanes // self.blocks[row], costs.MAX_STREAM_TILE_ROWS)
        self.height = self.score_height = self.choose("height", height, [2, 4, 6, 8])
        if found.depth * self.blocks[row] * found.chain.dtype.itemsize > machine.first_cache:
            # The packed rows then come from the second cache in every step, which only a taller tile hides.
            vectors = self.blocks[row] // lanes
            self.score_height = min((machine.vector_registers - 1 - vectors) // vectors, costs.MAX_TILE_ROWS)
        is_fixed = int_value(found.chain.length) is not None
        most = ceildiv(costs.STREAM_TERMS, self.score_height) * self.score_height
        terms = dividing_size(self.length, most, self.score_height) if is_fixed else most
        self.terms = self.choose("terms", terms, [32, 48, 64, 96, 128, 256])

    @property
    def is_far(self) -> bool:
        """Whether the keys and values leave the second cache between one block of rows and the next."""
        size = self.length * (self.found.depth + self.found.size(self.found.columns)) * self.found.chain.dtype.itemsize
        return size > self.machine.second_cache

    def prefetch(self) -> None:
        """Each register tile of scores asks for the keys that it will need in the next tile."""
        stage, by_buffer = self.s[self.stream.elements[0]], planning_of(self.s).by_buffer
        read = loads(*self.part.kernel.analysis.expanded(self.stream.products[0]).values)
        for buffer in dict.fromkeys(load.buffer for load in read):
            is_plain = all(index.is_pure for load in read if load.buffer is buffer for index in load.args)
            if is_plain and not by_buffer[buffer].attachment:
                stage.prefetch(tensor_of(buffer), stage.leaf_iter_vars[-3], ceildiv(self.terms, self.score_height))

    def schedule_tile(self) -> None:
        stream, width = self.stream, next(iter(self.blocks.values()))
        # A register tile walks down the columns of the values, which no prefetcher foresees. A copy goes in order.
        copies_values = self.choose("copy_values", self.is_far, [0, 1])
        for tensor in (*stream.products, stream.elements[0], *stream.partials):
            row = self.axes(tensor)[-1]

            def is_wanted(load: Load, is_converted: bool, tensor: Tensor = tensor, row: IterVar = row.var) -> bool:
                if mentions(load, {axis_of(row).var}):
                    return True
                # Rows far apart fall into the same few sets of the cache.
                reduced = [axis_of(axis) for axis in self.s[tensor].op.reduce_axis]
                is_scattered = any(self.step(load, axis) > costs.MAX_OPERAND_STEP_BYTES for axis in reduced)
                is_scattered |= bool(copies_values) and any(tensor is each for each in stream.partials)
                return bool(reduced) and len(self.axes(tensor)) > 1 and (is_converted or is_scattered)

            self.pack(tensor, is_wanted, row)
        self.multiply(stream.elements[0], stream.products[:1], self.score_height, width)
        if self.choose("prefetch", self.is_far, [0, 1]):
            self.prefetch()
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
            order(s[per_lane], [SizedLoop(per_lane.op.axis[-1], self.lanes, True)])
            s[per_lane].vectorize(per_lane.op.axis[-1])
            s[partial].unroll(s[partial].op.reduce_axis[0])


def _skips_tiles(carry: Stage) -> bool:
    definition = plan_of(carry).definition
    return definition is not None and definition.reduction is not None and definition.reduction.where is not make.TRUE


def _mark(stage: Stage, tile: Sequence[SizedLoop]) -> None:
    for loop in tile[:-1]:
        stage.unroll(loop.var)
    for loop in tile[-1:]:
        stage.vectorize(loop.var)
