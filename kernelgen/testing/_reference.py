"""The elements of tensors, straight from their definitions. Only those that are asked for are computed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kernelgen._core.dtype import Number
from kernelgen._core.ir.expr import Buffer, Expr, Var, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.varying import is_varying
from kernelgen._core.ir.walk import loads, postorder
from kernelgen._language.tensor.control import Carried, Loop, find_paths
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.producers import Computed, Input, Producer, definitions_of, made_by, producers_first
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producer_of
from kernelgen._language.tensor.update import Update, combination
from kernelgen.errors import DefinitionError
from kernelgen.testing import _bounds
from kernelgen.testing._bounds import Array, Bounds
from kernelgen.testing._expressions import ElementRequest, PointValues, Reading, UnmetDefinitionError, scalar
from kernelgen.testing._passes import PassByPass

# How many values of subexpressions are held at once.
_BATCH_VALUES = 2**21
# A stage that takes no more operations than this is computed whole, at the first request.
_SMALL_STAGE = 2**16
_TYPICAL_RAGGED_EXTENT = 32


class Definitions:
    """The definitions that some tensors depend on, producers first."""

    def __init__(self, tensors: Sequence[Tensor], twins: Mapping[Tensor, Tensor]) -> None:
        meanings = _meanings(tensors, {producer_of(extern): producer_of(twin) for extern, twin in twins.items()})
        paths = find_paths(list(meanings), list(map(buffer_of, tensors)))
        self._take({op: own for op, own in meanings.items() if not paths[op] and not op.varyings})
        # With loops or sizes from data, each stage is evaluated whole and in order. The above then only give estimates.
        self.meanings, self.paths = meanings, paths if any(paths[op] or op.varyings for op in meanings) else {}
        self.buffers = [b for op in meanings for b in op.outputs if not paths[op] and not is_varying(*b.shape)]
        # All in which an index may stand, in an order that can run.
        self.indexing = [d for op, own in meanings.items() if (d := op.stores if isinstance(op, Update) else own)]

    @staticmethod
    def of_stages(meanings: Mapping[Producer, Definition | None]) -> Definitions:
        """Some stages alone, whose inputs will be given."""
        graph = Definitions.__new__(Definitions)
        graph._take(meanings)
        graph.paths, graph.buffers = {}, [buffer for op in meanings for buffer in (*op.inputs, *op.outputs)]
        return graph

    def _take(self, meanings: Mapping[Producer, Definition | None]) -> None:
        ops = self.stages = list(meanings)
        self.definitions = [definition for definition in meanings.values() if definition]
        self.producers = {output: definition for definition in self.definitions for output in definition.outputs}
        self.nodes = {d: list(postorder([*d.inner_expressions, *d.outer_expressions])) for d in self.definitions}
        scans = [op for op in ops if isinstance(op, Recurrence)]
        self.scans = {output: scan for scan in scans for output in scan.outputs}
        self.updates = {op.outputs[0]: op for op in ops if isinstance(op, Update)}
        # What changes from one step of a scan to the next has no value as a whole.
        self.stepwise = {buffer for scan in scans for buffer in (*scan.states, *scan.updates)}
        for definition in self.definitions:
            if not self.stepwise.isdisjoint(definition.inputs):
                self.stepwise.update(definition.outputs)

    def computes(self, buffer: Buffer) -> bool:
        return not isinstance(made_by(buffer), Input)


def _meanings(tensors: Sequence[Tensor], twins: Mapping[Producer, Producer]) -> dict[Producer, Definition | None]:
    """Every operation that is needed, producers first, with its definition or that of its twin."""
    meanings: dict[Producer, Definition | None] = {}

    def visit(wanted: Sequence[Buffer]) -> None:
        for op in producers_first(list(map(made_by, wanted))):
            if op in meanings:
                continue
            if isinstance(op, Computed | Recurrence | Input | Update | Loop | Carried):
                meanings[op] = op.definition if isinstance(op, Computed) else None
                continue
            twin = twins.get(op)
            if not isinstance(twin, Computed) or _layout(twin) != _layout(op):
                raise DefinitionError(
                    f"verify evaluates definitions only, so it has no reference for {op.name}. "
                    f"Pass twins={{{op.name}: T}}, where T is a te.compute with the same shapes and types."
                )
            if op in producers_first([twin]):
                raise DefinitionError(f"{twin.name} depends on {op.name}, so it cannot be its twin.")
            visit(twin.inputs)
            meanings[op] = replace(twin.definition, outputs=op.outputs)

    visit(list(map(buffer_of, tensors)))
    return meanings


def _layout(op: Producer) -> list[object]:
    return [(output.dtype, output.shape) for output in op.outputs]


class SizedDefinitions:
    """A graph whose sizes and scalars have values."""

    def __init__(self, graph: Definitions, scalars: Mapping[Var, Number]) -> None:
        self.graph, self.scalars = graph, scalars
        self.variables = {var: scalar(value, _bounds.carrier(var.dtype)) for var, value in scalars.items()}
        self._points = PointValues(self.variables, {})
        self.shapes = {buffer: tuple(map(self._size, buffer.shape)) for buffer in graph.buffers}
        self.iterations = {definition: self._iterations(definition) for definition in graph.definitions}
        # Estimates, in operations: of each stage as a whole, and of one element with all that it depends on.
        self.work = {
            d: math.prod(self.shapes[d.outputs[0]]) * self.iterations[d] * len(graph.nodes[d]) for d in self.iterations
        }
        self.element_work: dict[Buffer, int] = {}
        so_far = 0
        for definition, iterations in self.iterations.items():
            so_far += self.work[definition]
            read = sum(self.element_work.get(load.buffer, 0) for load in loads(*definition.inner_expressions))
            work = min(iterations * (len(graph.nodes[definition]) + read), so_far)
            self.element_work.update(dict.fromkeys(definition.outputs, work))

    def _value(self, expr: Expr) -> int:
        with np.errstate(all="ignore"):
            return int(self._points.pure([expr])[0].low.item())

    def _size(self, extent: Expr) -> int:
        if (size := self._value(extent)) < 0:
            raise UnmetDefinitionError(f"The size {format_expr(extent)} is {size}.")
        return size

    def _iterations(self, definition: Definition) -> int:
        def is_fixed(extent: Expr) -> bool:
            return extent.is_pure and all(n in self.scalars for n in postorder([extent]) if isinstance(n, Var))

        extents = definition.reduction.extents if definition.reduction else ()
        return math.prod(max(self._value(e), 1) if is_fixed(e) else _TYPICAL_RAGGED_EXTENT for e in extents)


class _Elements:
    """The elements of a stage's outputs that have been computed."""

    def __init__(self, positions: Array, values: list[Bounds], size: int) -> None:
        self.positions, self.values, self._size = positions, values, size

    @property
    def is_whole(self) -> bool:
        return len(self.positions) == self._size

    def lacking(self, positions: Array) -> Array:
        wanted = _distinct(positions)
        is_lacking: Array = self.positions.take(np.searchsorted(self.positions, wanted), mode="clip") != wanted
        return wanted[is_lacking]

    def add(self, positions: Array, values: list[Bounds]) -> None:
        every = np.concatenate([self.positions, positions])
        order = np.argsort(every, kind="stable")  # which merges two sorted runs in one pass
        self.positions = every[order]
        self.values = [
            _bounds.joined(pair, lambda parts: np.concatenate(parts)[order])
            for pair in zip(self.values, values, strict=True)
        ]

    def take(self, output: int, positions: Array) -> Bounds:
        rows = positions if self.is_whole else np.searchsorted(self.positions, positions)
        return self.values[output].map(lambda end: end[rows])


class Reference:
    """What the tensors of a graph hold, given its inputs."""

    def __init__(
        self, sized: SizedDefinitions, inputs: Mapping[Buffer, Array], known: Mapping[Buffer, Bounds] | None = None
    ) -> None:
        self._sized, self._graph = sized, sized.graph
        self._stored = {b: Bounds.exactly(array.reshape(-1, b.dtype.as_lanes.lanes)) for b, array in inputs.items()}
        self._stored |= known or {}
        self._known: dict[Definition, _Elements] = {}
        self._places: dict[Update, tuple[Array, Array]] = {}
        if self._graph.paths:
            alone = functools.cache(lambda op: Definitions.of_stages(self._with_steps(op)))
            PassByPass(self._graph.paths, sized.scalars, self._stored, functools.partial(_whole, alone)).run()

    def _with_steps(self, op: Producer) -> dict[Producer, Definition | None]:
        """A stage, and those that it evaluates itself: a scan's steps."""
        meanings = self._graph.meanings
        steps = op.cell(definitions_of(meanings)) if isinstance(op, Recurrence) else {}
        own = {made_by(definition.outputs[0]) for definition in steps}
        return {each: meanings[each] for each in meanings if each is op or each in own}

    def elements(self, buffer: Buffer, positions: Array) -> Bounds:
        """The elements at some row-major positions, with a last axis of lanes."""
        pending = [self._answer(ElementRequest(buffer, positions))]
        answer: Bounds | None = None
        with np.errstate(all="ignore"):
            while pending:
                try:
                    pending.append(self._answer(pending[-1].send(answer)))  # type: ignore[arg-type]  # None starts one
                    answer = None
                except StopIteration as finished:
                    pending.pop()
                    answer = finished.value
        assert answer is not None
        return answer

    def _answer(self, request: ElementRequest) -> Reading[Bounds]:
        buffer, positions = request
        if buffer in self._graph.scans and buffer not in self._stored:
            yield from self._scan(self._graph.scans[buffer])
        if buffer in self._stored:
            return self._stored[buffer].map(lambda end: end[positions].astype(_bounds.carrier(buffer.dtype)))
        if buffer in self._graph.updates:
            wanted = _distinct(positions)
            found = yield from self._updated(self._graph.updates[buffer], wanted)
            return found.map(lambda end: end[np.searchsorted(wanted, positions)])
        definition, size = self._graph.producers[buffer], math.prod(self._sized.shapes[buffer])
        known = self._known.get(definition)
        if known is None:
            is_small = self._sized.work[definition] <= _SMALL_STAGE and buffer not in self._graph.stepwise
            wanted = np.arange(size) if is_small else _distinct(positions)
            known = self._known[definition] = _Elements(wanted, (yield from self._compute(definition, wanted)), size)
        elif not known.is_whole and len(missing := known.lacking(positions)):
            known.add(missing, (yield from self._compute(definition, missing)))
        return known.take(definition.outputs.index(buffer), positions)

    def _scan(self, scan: Recurrence) -> Reading[None]:
        """Fills the outputs row by row. Each shares its storage with its state."""
        shapes = self._sized.shapes
        for output, state in zip(scan.outputs, scan.states, strict=True):
            ends = np.zeros((2, math.prod(shapes[output]), output.dtype.as_lanes.lanes), _bounds.carrier(output.dtype))
            self._stored[output] = self._stored[state] = Bounds(*ends)
        for step in range(shapes[scan.outputs[0]][0]):
            sources = scan.inits if step < shapes[scan.inits[0]][0] else scan.updates
            for output, source in zip(scan.outputs, sources, strict=True):
                if width := math.prod(shapes[output][1:]):
                    row, stored = np.arange(step * width, (step + 1) * width), self._stored[output]
                    stored.low[row], stored.high[row] = yield ElementRequest(source, row)

    def _places_of(self, update: Update) -> Reading[tuple[Array, Array]]:
        """The positions that are written, in order, and the point that writes each. Equal ones keep their order."""
        shapes, region = self._sized.shapes, update.region
        points = np.arange(math.prod(shapes[update.patch]))
        if not len(points):
            return points, points
        axes = map(Bounds.exactly, _unflatten(points.reshape(-1, 1, 1), shapes[update.patch]))
        at = PointValues(self._sized.variables | {a.var: i for a, i in zip(region.axes, axes, strict=True)}, shapes)
        (where,) = yield from at.read([region.where])
        indices = yield from at.read(region.indices, where.low)
        if any(each.is_open.any() for each in (where, *indices)):
            raise UnmetDefinitionError(f"Rounding decides which elements {update.name} writes.")
        is_written, *ends = (np.broadcast_to(each.low[:, 0, 0], points.shape) for each in (where, *indices))
        positions = np.zeros(np.count_nonzero(is_written), np.int64)
        for index, extent in zip(ends, shapes[update.base], strict=True):
            if ((index[is_written] < 0) | (index[is_written] >= extent)).any():
                raise UnmetDefinitionError(f"{update.name} writes out of range.")
            positions = positions * extent + index[is_written]
        order = np.argsort(positions, kind="stable")
        return positions[order], points[is_written][order]

    def _updated(self, update: Update, positions: Array) -> Reading[Bounds]:
        if update not in self._places:
            self._places[update] = yield from self._places_of(update)
        places, points = self._places[update]
        first, stop = (np.searchsorted(places, positions, side) for side in ("left", "right"))
        old = yield ElementRequest(update.base, positions)
        result = Bounds(
            *(np.array(np.broadcast_to(end, (len(positions), update.base.dtype.as_lanes.lanes))) for end in old)
        )
        is_exact, counts = old.is_exact, stop - first if update.combine else np.minimum(stop - first, 1)
        left, right = Var("old", update.base.dtype), Var("new", update.base.dtype)
        for count in _distinct(counts[counts > 0]):
            rows = np.flatnonzero(counts == count)
            new = yield ElementRequest(update.patch, points[stop[rows, None] - count + np.arange(count)])
            if update.combine:
                terms = _bounds.joined([Bounds(old.low[rows, None], old.high[rows, None]), new], np.hstack)
                combiner = Combiner("", (left,), (right,), (combination(update.combine, left, right),), ())
                [new] = self._fold(combiner, [terms])
            result.low[rows], result.high[rows] = new.low[:, 0], new.high[:, 0]
            is_exact &= new.is_exact
        return Bounds.exactly(result.low) if is_exact else result

    def _batch(self, definition: Definition) -> int:
        return max(_BATCH_VALUES // len(self._graph.nodes[definition]), 64)

    def _compute(self, definition: Definition, positions: Array) -> Reading[list[Bounds]]:
        shape, batches = self._sized.shapes[definition.outputs[0]], []
        step = max(self._batch(definition) // self._sized.iterations[definition], 1)
        for first in range(0, len(positions), step):
            batch = positions[first : first + step].reshape(-1, 1, 1)
            indices = map(Bounds.exactly, _unflatten(batch, shape))
            variables = self._sized.variables | {a.var: i for a, i in zip(definition.axes, indices, strict=True)}
            if definition.reduction:
                values = yield from self._reduce(definition, definition.reduction, variables, len(batch))
            else:
                values = yield from PointValues(variables, self._sized.shapes).read(definition.values)
            batches.append([
                _spread(value, (len(batch), 1, output.dtype.as_lanes.lanes))
                for value, output in zip(values, definition.outputs, strict=True)
            ])  # fmt: skip
        return [_bounds.joined(parts, lambda ends: np.concatenate(ends)[:, 0]) for parts in zip(*batches, strict=True)]

    def _reduce(
        self, definition: Definition, reduction: Reduction, variables: dict[Var, Bounds], rows: int
    ) -> Reading[list[Bounds]]:
        outer = PointValues(variables, self._sized.shapes)
        starts, extents = (yield from outer.read(reduction.starts)), (yield from outer.read(reduction.extents))
        is_open = functools.reduce(np.logical_or, [end.is_open for end in starts + extents], np.zeros((1, 1, 1), bool))
        lengths = [np.where(is_open, 0, np.maximum(extent.low, 0)) for extent in extents]
        counts = functools.reduce(np.multiply, lengths, np.ones((1, 1, 1), np.int64))
        identities, dtypes = outer.pure(reduction.combiner.identities), [value.dtype for value in definition.values]

        columns = [(1, (yield from outer.read(reduction.init)) or identities)]
        step, longest = max(self._batch(definition) // rows, 1), int(counts.max())
        for first in range(0, longest, step):
            iteration = np.arange(first, min(first + step, longest)).reshape(1, -1, 1)
            offsets = zip(reduction.axes, starts, _unflatten(iteration, lengths), strict=True)
            axes = {axis.var: Bounds.exactly(start.low + offset) for axis, start, offset in offsets}
            inner, in_range = PointValues(variables | axes, self._sized.shapes), iteration < counts
            (where,) = yield from inner.read([reduction.where], in_range)
            counted = where.map(functools.partial(np.logical_and, in_range))
            values = yield from inner.read(definition.values, counted.low)
            terms = [_bounds.select(counted, *sides) for sides in zip(values, identities, dtypes, strict=True)]
            columns.append((iteration.size, terms))

        terms = [
            _bounds.joined(
                [_spread(column[k], (rows, width, dtype.as_lanes.lanes)) for width, column in columns], np.hstack
            )
            for k, dtype in enumerate(dtypes)
        ]
        results = self._fold(reduction.combiner, terms)
        return [
            _bounds.unknown_where(is_open, _bounds.cast(result, dtype, output.dtype), output.dtype)
            if dtype != output.dtype or is_open.any()
            else result
            for result, dtype, output in zip(results, dtypes, definition.outputs, strict=True)
        ]

    def _fold(self, combiner: Combiner, terms: list[Bounds]) -> list[Bounds]:
        """Combines along axis 1, with bounds that hold for any order."""
        dtypes = [var.dtype for var in combiner.left]
        if _adds_floats(combiner):
            return list(map(_bounds.total, terms, dtypes))
        count = terms[0].low.shape[1]
        # A chain rounds `count` times in a row. This tree is shallower, so each level takes a share of that.
        slack = count // count.bit_length() + 1
        while count > 1:
            half = count // 2
            left, right, odd = (
                [_columns(term, part) for term in terms]
                for part in (slice(half), slice(half, 2 * half), slice(2 * half, count))
            )
            # Both ways round, since a reducer may leave a tie to the order of its operands.
            orders = [self._combine(combiner, operands, slack) for operands in (left + right, right + left)]
            terms = [
                _bounds.joined([_spread(_bounds.hull([*one, *other], dtype), like.low.shape), rest], np.hstack)
                for one, other, like, rest, dtype in zip(*orders, left, odd, dtypes, strict=True)
            ]
            count -= half
        return terms

    def _combine(self, combiner: Combiner, operands: list[Bounds], slack: int) -> list[Bounds]:
        variables = dict(zip((*combiner.left, *combiner.right), operands, strict=True))
        return PointValues(self._sized.variables | variables, {}, slack).pure(combiner.results)


def _whole(
    alone: Callable[[Producer], Definitions],
    op: Producer,
    scalars: Mapping[Var, Number],
    values: Mapping[Buffer, Bounds],
) -> list[Bounds]:
    """The outputs of one stage. Nothing for an input, or for what only a scan's steps evaluate."""
    graph = alone(op)
    if isinstance(op, Input | Carried) or not all(b in values or isinstance(op, Recurrence) for b in op.inputs):
        return []
    sized = SizedDefinitions(graph, scalars)
    reference = Reference(
        sized, {}, {b: values[b] for b in graph.buffers if b in values and made_by(b) not in graph.stages}
    )
    sizes = {output: math.prod(sized.shapes[output]) for output in op.outputs}
    return [
        reference.elements(b, np.arange(size))
        if size
        else Bounds.exactly(np.zeros((0, b.dtype.as_lanes.lanes), _bounds.carrier(b.dtype)))
        for b, size in sizes.items()
    ]


def _distinct(positions: Array) -> Array:
    """As `np.unique`, whose hash table takes ten times as long as a sort does on these."""
    ordered = np.sort(positions, axis=None)
    return ordered[np.diff(ordered, prepend=-1) > 0]


def _adds_floats(combiner: Combiner) -> bool:
    return all(
        result.dtype.is_float and is_op(result, "add") and set(result.args) == {left, right}
        for result, left, right in zip(combiner.results, combiner.left, combiner.right, strict=True)
    )


def _columns(bounds: Bounds, part: slice) -> Bounds:
    return bounds.map(lambda end: end[:, part])


def _spread(bounds: Bounds, shape: tuple[int, ...]) -> Bounds:
    return bounds.map(lambda end: np.broadcast_to(end, shape))


def _unflatten(position: Array, shape: Sequence[int | Array]) -> list[Array]:
    indices = []
    for extent in reversed(shape):
        position, index = np.divmod(position, extent)
        indices.append(index)
    return indices[::-1]
