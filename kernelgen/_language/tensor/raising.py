"""Turns a loop into stages that have its index as an axis, where its passes are independent or only accumulate.

The rules for automatic schedules then see a matmul or a stencil, however its loops were written.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from kernelgen._core.arith.facts import Facts, slack
from kernelgen._core.arith.monotone import least
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.ranges import is_bounded, within_ranges
from kernelgen._core.arith.scoped import call_facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, int_value
from kernelgen._core.ir.program import Check
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.varying import varyings
from kernelgen._core.ir.walk import loads, mentions, sources_first, substitute
from kernelgen._language.tensor.accumulations import Accumulation, accumulations, combined, combiner
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.control import Loop
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.flattening import contents, flattened, stage_of
from kernelgen._language.tensor.independence import conflicts, versions
from kernelgen._language.tensor.lifting import Lifter, NotLiftedError, written
from kernelgen._language.tensor.producers import Computed, Producer, made_by, new_buffer, next_serial
from kernelgen._language.tensor.region import UpdateRegion
from kernelgen._language.tensor.update import COMBINATIONS, Update

# What a pass stores is now stored for all of them. That may take so many elements, or times the largest array.
_FREE_ELEMENTS, _MAX_GROWTH = 2**20, 2
_TYPICAL_SIZE = 1024


def raised(loop: Loop) -> Sequence[Buffer]:
    """What to use for each of its outputs: they themselves, if it must stay a loop."""
    flat = flattened(loop) if loop.flag is None and loop.stop is not None and not loop.requirements else None
    try:
        return _Raising(flat).results() if flat else loop.outputs
    except NotLiftedError:
        return loop.outputs


class _Raising:
    def __init__(self, loop: Loop) -> None:
        assert loop.stop is not None
        self._loop, self._stop, self._inside, self._serial = loop, loop.stop, contents(loop), next_serial()
        made = {output for each in self._inside for output in each.outputs}
        self._outside = [*loop.inits, *(b for each in self._inside for b in each.inputs if b not in made)]
        self._facts = within_ranges(call_facts(self._outside), varyings(loop.start, loop.stop))
        self._count = simplify(make.op("max", make.op("sub", loop.stop, loop.start), 0), self._facts)

    def results(self) -> list[Buffer]:
        loop, clashing = self._loop, set(conflicts(self._loop))
        sums = {k: accumulations(loop, k) for k, state in enumerate(loop.states) if state in clashing}
        apart = [k for k in range(len(loop.states)) if k not in sums or (not sums[k] and self._only_scatters(k))]
        if not all(k in apart or sums[k] or not self._readers(state) for k, state in enumerate(loop.states)):
            raise NotLiftedError
        shared = {version for k in apart for version in versions(loop, k) or ()}
        is_innermost = self._is_innermost(shared) and not any(k in sums for k in apart)
        lifter = Lifter(loop, self._inside, self._count, shared, is_innermost)
        results = [
            lifter.buffer(loop.nexts[k]) if k in apart else self._combined(lifter, k, sums[k] or ())
            for k in range(len(loop.states))
        ]
        self._require_little_memory(results, {lifter.lifted.get(each) for each in shared})
        checks = tuple(dict.fromkeys(new for old in self._checks() for new in self._for_all_passes(lifter, old)))
        for result in results:
            made_by(result).requirements += checks
        return results

    def _readers(self, buffer: Buffer) -> list[Producer]:
        passed_on = [self._loop] if buffer in self._loop.nexts else []
        return [*passed_on, *(each for each in self._inside if buffer in each.sources)]

    def _only_scatters(self, position: int) -> bool:
        """One update that nothing reads may write an element twice, since its last point wins as the last pass does."""
        state, last = self._loop.states[position], self._loop.nexts[position]
        update = made_by(last)
        if not isinstance(update, Update) or update.base is not state or update.combine:
            return False
        is_unread = self._readers(state) == [update] and self._readers(last) == [self._loop]
        reads = [load.buffer for load in loads(*update.region.expressions)]
        return is_unread and state not in reads and self._loop.nexts.count(last) == 1

    def _is_innermost(self, shared: set[Buffer]) -> bool:
        """Whether neighbouring passes write neighbouring elements. Only then is a serial loop inside worth passing."""
        updates = [each for each in self._inside if isinstance(each, Update) and each.outputs[0] in shared]
        is_along = all(mentions(index, {self._loop.index}) for each in updates for index in each.region.indices[-1:])
        serial = [stage for each in self._inside if isinstance(each, Loop) for stage in each.body]
        leading = [
            index for load in loads(*(e for each in serial for e in each.expressions)) for index in load.args[:-1]
        ]
        if serial and (not is_along or any(mentions(index, {self._loop.index}) for index in leading)):
            raise NotLiftedError
        return is_along and bool(serial or any(len(each.base.shape) > 1 for each in updates))

    def _combined(self, lifter: Lifter, position: int, steps: Sequence[Accumulation]) -> Buffer:
        result, last = self._loop.inits[position], self._loop.nexts[position]
        for step in steps:
            lifter.require_fixed(*(axis.extent for axis in step.axes))
            moves = lifter.follows(*step.indices, step.where)
            result = self._scattered(lifter, result, step) if moves else self._reduced(lifter, result, step)
        if steps:
            return result
        # No pass reads it, so it is what the last one made.
        in_last, has_run = lifter.in_pass(make.op("sub", self._count, 1)), simplify(make.op("gt", self._count, 0))

        def element(point: list[Expr]) -> Expr:
            return make.select(has_run, in_last(Load(last, point)), Load(result, point))

        return stage_of(last.name, result.shape, element, self._loop.origin)

    def _scattered(self, lifter: Lifter, base: Buffer, step: Accumulation) -> Buffer:
        if step.operation not in COMBINATIONS:
            raise NotLiftedError
        values, axis = lifter.definition(self._stage(base, step.axes, step.term))
        in_pass = lifter.in_pass(axis.var)
        return written(base, values, list(map(in_pass, step.indices)), in_pass(step.where), step.operation)

    def _reduced(self, lifter: Lifter, base: Buffer, step: Accumulation) -> Buffer:
        if not UpdateRegion(base.shape, step.axes, step.indices).is_one_to_one:
            return self._scattered(lifter, base, step)
        name = self._loop.index.name
        axis, combining = Axis(name, "reduction", Var(name, INDEX), self._count), combiner(step.operation, base.dtype)
        in_pass = lifter.in_pass(axis.var)
        term, reduction = self._joined(lifter, step.term, Reduction(combining, (axis,), (make.ZERO,), (self._count,)))
        reduction = replace(reduction, where=in_pass(reduction.where))
        total = replace(self._stage(base, step.axes, in_pass(term)), reduction=reduction).only_where(step.where)
        value = Load(Computed(total.outputs[0].name, total).outputs[0], [each.var for each in step.axes])
        # With no pass, not even the old element is read.
        where = make.op("and", step.where, simplify(make.op("gt", self._count, 0), self._facts))
        is_whole = step.indices == value.args and value.buffer.shape == base.shape
        old = Load(base, step.indices)
        sides = (value, old) if step.operation in ("and", "or") else (old, value)  # so that an outer loop can follow
        values = self._stage(base, step.axes, combined(step.operation, *sides))
        return written(base, values, step.indices, step.where if is_whole else where)

    def _joined(self, lifter: Lifter, term: Expr, outer: Reduction) -> tuple[Expr, Reduction]:
        """A sum of sums is one, and stores nothing between them."""
        stage = made_by(term.buffer) if isinstance(term, Load) and not lifter.follows(*term.args) else None
        if not isinstance(stage, Computed) or stage not in self._inside:
            return term, outer
        point = {axis.var: index for axis, index in zip(stage.definition.axes, term.args, strict=True)}
        inner = stage.definition.map(lambda expr: substitute(expr, point))
        if not (own := inner.reduction) or own.init or not _is_same(own.combiner, outer.combiner):
            return term, outer
        if lifter.follows(*own.starts, *own.extents):
            return term, outer
        ranges = (*outer.axes, *own.axes), (*outer.starts, *own.starts), (*outer.extents, *own.extents)
        return inner.values[0], Reduction(outer.combiner, *ranges, own.where)

    def _stage(self, like: Buffer, axes: tuple[Axis, ...], value: Expr) -> Definition:
        output = new_buffer(like.name, like.dtype, [axis.extent for axis in axes])
        return Definition((output,), axes, (value,), None, self._loop.origin)

    def _checks(self) -> Iterator[Check]:
        return (check for each in self._inside for check in each.requirements)

    def _for_all_passes(self, lifter: Lifter, check: Check) -> Iterator[Check]:
        """A bound that rises or falls with the index holds throughout if it holds at both ends."""
        inner = {each.index for each in self._inside if isinstance(each, Loop)}
        number = Var("number", INDEX)
        condition = simplify(
            lifter.in_pass(number)(check.condition), self._facts.within(number, make.ZERO, self._count)
        )
        if condition is make.TRUE:
            return
        for part in make.conjuncts(condition):
            margin = slack(part)
            is_monotone = not mentions(part, {number}) or (
                margin and least(margin, number, make.ZERO, self._count, Facts())
            )
            if not is_monotone or not part.is_pure or mentions(part, inner):
                raise NotLiftedError
        for end in (make.ZERO, make.op("sub", self._count, 1)):
            at_end = lifter.in_pass(end)
            holds = simplify(make.op("or", make.op("le", self._count, 0), at_end(check.condition)), self._facts)
            yield Check(holds, tuple(each if isinstance(each, str) else at_end(each) for each in check.message))

    def _require_little_memory(self, results: Sequence[Buffer], shared: Collection[Buffer | None]) -> None:
        def added(producer: Producer) -> list[Producer]:
            return [each for each in map(made_by, producer.sources) if each.serial > self._serial]

        passes = int_value(self._count) or min(self._subscripted_sizes(), default=math.inf)
        most = max(_FREE_ELEMENTS, *(_MAX_GROWTH * _elements(each.shape) for each in self._outside))
        for each in sources_first(list(map(made_by, results)), added):
            is_stored = not isinstance(each, Computed) or each.definition.reduction
            needs = [each.patch] if isinstance(each, Update) else each.outputs[: bool(is_stored)]
            if any(self._count in buffer.shape for buffer in needs) and not is_bounded(self._count):
                raise NotLiftedError
            shapes = [output.shape for output in each.outputs if output not in shared and self._count in output.shape]
            if is_stored and any(passes * _elements(shape) > most * _elements([self._count]) for shape in shapes):
                raise NotLiftedError

    def _subscripted_sizes(self) -> Iterator[int]:
        """Those of the dimensions that the index runs along, which bound the number of passes."""
        elements = [(load.buffer, load.args) for load in loads(*(e for each in self._inside for e in each.expressions))]
        elements += [(each.base, each.region.indices) for each in self._inside if isinstance(each, Update)]
        for buffer, indices in elements:
            along = zip(buffer.shape, indices, strict=True)
            yield from (_elements([size]) for size, index in along if self._loop.index.index in Poly.of(index).atoms)


def _elements(shape: Sequence[Expr]) -> int:
    return math.prod(int_value(size) or _TYPICAL_SIZE for size in shape)


def _is_same(a: Combiner, b: Combiner) -> bool:
    operands = dict(zip((*a.left, *a.right), (*b.left, *b.right), strict=False))
    return a.identities == b.identities and tuple(substitute(each, operands) for each in a.results) == b.results
