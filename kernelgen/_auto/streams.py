"""Finds the chains of reductions over a large product, as in attention, and has the target's rule stream them.

That comes before all else. The other rules then see a stream as they see an extern: its inputs and results are stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgen._auto import costs
from kernelgen._auto.analysis.plans import is_needed_anyway, needed_plans, reached, streaming_plans
from kernelgen._auto.analysis.sizes import Sizes, operations_in
from kernelgen._core.arith.facts import negate
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value, is_op
from kernelgen._core.ir.walk import always_evaluated, loads, mentions, postorder, sources_first, substitute
from kernelgen._core.origin import user_origin
from kernelgen._language.schedule.chains import Chain
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.rescaling import operation_of
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.schedule.stream import Stream
from kernelgen._language.tensor.axis import Axis, IterVar
from kernelgen._language.tensor.tensor import Tensor, tensor_of
from kernelgen.errors import ScheduleError

# How many of the stages after a maximum are tried as the end of its chain.
_MAX_TRIED = 24

# Gives the default of a named decision, unless a tuner is trying one of the other options.
Choose = Callable[[str, int, Sequence[int]], int]


@dataclass(eq=False)
class Streamable:
    """A chain that needs its products nowhere else. Its host is split, so that heads and groups are plain loops."""

    s: Schedule
    chain: Chain
    # The reductions of the chain that other stages read.
    kept: list[Plan]
    sizes: Sizes
    # The stages that every tile may compute again.
    views: Collection[Plan]

    @property
    def products(self) -> list[Load]:
        return _products(self.chain)

    @property
    def picks(self) -> list[Load]:
        """The single elements of the products that are read too."""
        tiled, chain = {load.buffer for load in self.products}, self.chain
        read = loads(*chain.values, *_expressions(chain))
        return [load for load in read if load.buffer in tiled and not mentions(load, {chain.position})]

    @property
    def columns(self) -> list[Axis]:
        """The axes that only some sums have, such as the features of attention's values."""
        terms = [term for fold in self.chain.folds for term in fold.terms]
        return [a for a in self.chain.axes if a not in self.chain.rows and any(mentions(t, {a.var}) for t in terms)]

    @property
    def sharing(self) -> list[Axis]:
        """The rows that read the same keys and values: the queries, and the heads of a group."""
        chain, columns = self.chain, {axis.var for axis in self.columns}
        read = loads(*(chain.simplified(value) for load in self.products for value in chain.restated(load).values))
        read += [x for fold in chain.folds for x in loads(*fold.terms) if mentions(x, columns)]
        along = [load for load in read if mentions(load, {chain.position})]
        return [axis for axis in chain.rows if not any(mentions(load, {axis.var}) for load in along)]

    @property
    def depth(self) -> int:
        """The terms of a product's element."""
        definition = self.chain.restated(self.products[0])
        return math.prod(self.sizes(definition.ranges[axis][1]) for axis in definition.reduction_axes)

    def size(self, axes: Collection[Axis]) -> int:
        return math.prod(self.sizes(axis.extent) for axis in axes)

    def loop(self, axis: Axis) -> IterVar:
        """The host's loop for one of the chain's axes."""
        return self.chain.loops[self.chain.axes.index(axis)].public

    def apply(self, factor: int, pieces: int = 1, last: Axis | None = None) -> Stream:
        """Inlines the views and other cheap stages that the tiles read, and streams it."""
        s, by_buffer = self.s, planning_of(self.s).by_buffer
        chain = Chain(planning_of(s).plans, self.chain.host, self.chain.maximum, user_origin("auto_schedule"))
        pending = [by_buffer[load.buffer] for load in loads(*_expressions(chain), *chain.values)]
        while pending:
            if not (plan := pending.pop()).inlined_by and plan in self.views:
                s[_tensor(plan)].compute_inline()
                pending += [by_buffer[buffer] for buffer in plan.inputs]
        options: dict[str, Any] = {"pieces": pieces} if pieces > 1 else {}
        options |= {"keep": list(map(_tensor, self.kept))} if self.kept else {}
        options |= {"last": self.loop(last)} if last else {}
        options |= {"skip": False} if (int_value(chain.length) or math.inf) < costs.LEAST_SKIPPED_TERMS else {}
        return s.stream(_tensor(chain.host), _tensor(chain.maximum), factor, **options)


def find_streams(s: Schedule, sizes: Sizes, stepped: Collection[Buffer]) -> Iterator[Streamable]:
    """Each is found once the caller has dealt with the one before. `stepped` are the stages of scans."""
    for maximum in [plan for plan in planning_of(s).plans if operation_of(plan.definition) in ("max", "min")]:
        if maximum.outputs[0] not in stepped and (found := _HostSearch(s, sizes, maximum).best()):
            yield found


class _HostSearch:
    def __init__(self, s: Schedule, sizes: Sizes, maximum: Plan) -> None:
        self._s, self._sizes, self._maximum, self._by_buffer = s, sizes, maximum, planning_of(s).by_buffer

    def best(self) -> Streamable | None:
        """The chain ends at the first stage that all its readers lead to, or at that one's epilogue."""
        maximum, sizes = self._maximum, self._sizes
        assert maximum.definition is not None and maximum.definition.reduction is not None
        count = sizes.elements(maximum.outputs[0]) * math.prod(map(sizes, maximum.definition.reduction.extents))
        scores = sources_first([maximum], lambda plan: self._sources(plan) if plan is maximum or _is_map(plan) else [])
        if count < costs.LEAST_STREAMED_SCORES or not any(self._is_product(plan, count) for plan in scores[:-1]):
            return None
        self._plans, self._finished = needed_plans(self._s), set(streaming_plans(self._s))
        opaque = {source for plan in self._plans if not plan.definition for source in self._sources(plan)}
        self._views = {plan for plan in self._plans if _is_cheap(plan, self._by_buffer)} - opaque - self._finished
        after, wide = {maximum}, {plan for plan in scores[:-1] if self._is_product(plan, count)}
        for plan in self._plans:
            if plan.definition and not after.isdisjoint(self._sources(plan)):
                after.add(plan)
            if _is_map(plan) and not wide.isdisjoint(self._sources(plan)) and sizes.elements(plan.outputs[0]) >= count:
                wide.add(plan)
        hosts = [plan for plan in self._plans if plan in after - wide][:_MAX_TRIED]
        found = next(filter(None, map(self._ending_at, hosts)), None)
        while found and (reader := self._epilogue(found.chain.host)) and (longer := self._ending_at(reader)):
            found = longer
        return found

    def _sources(self, plan: Plan) -> list[Plan]:
        return [self._by_buffer[buffer] for buffer in plan.inputs]

    def _is_product(self, plan: Plan, count: int) -> bool:
        is_sum = operation_of(plan.definition) == "add" and not plan.is_output
        return is_sum and self._sizes.elements(plan.outputs[0]) >= count

    def _epilogue(self, host: Plan) -> Plan | None:
        readers = [plan for plan in self._plans if host in self._sources(plan)]
        if host.is_output or len(readers) != 1 or not _is_map(readers[0]):
            return None
        return (
            readers[0] if self._sizes.elements(readers[0].outputs[0]) == self._sizes.elements(host.outputs[0]) else None
        )

    def _ending_at(self, host: Plan) -> Streamable | None:
        if host in self._finished or host.inlined_by:
            return None
        try:
            chain = Chain(self._plans, host, self._maximum, user_origin("auto_schedule"), self._views)
        except ScheduleError:
            return None
        if chain.rescaling.steepness == math.inf:
            return None  # with no exponentials nothing waits for the maximum, and the general rules serve
        if _singles_out_a_tile(chain):
            return None
        products = {self._by_buffer[load.buffer] for load in _products(chain)}
        members = {self._by_buffer[load.buffer]: load for load in chain.finished}
        others = [self._by_buffer[x.buffer] for x in loads(*chain.values) if self._by_buffer[x.buffer] not in products]
        needed = reached([*filter(is_needed_anyway, self._plans), *others], self._by_buffer, {host, *members})
        kept = [plan for plan in members if plan in needed and plan is not host]
        if (
            not products
            or not products.isdisjoint(needed)
            or any(chain.order_of(members[plan]) is None for plan in kept)
        ):
            return None
        if division := next(_divisions(chain), None):
            self._s[_tensor(host)].split(division[0].public, factor=division[1], names=("group", "member"))
            return self._ending_at(host)
        found = Streamable(self._s, chain, kept, self._sizes, self._views)
        columns = {axis.var for axis in chain.axes if axis not in chain.rows}
        is_repeated = found.size(chain.rows) > self._sizes.elements(self._maximum.outputs[0])
        return None if is_repeated or any(mentions(load, columns) for load in found.picks) else found


def _singles_out_a_tile(chain: Chain) -> bool:
    """Whether scores are read both in every tile and under a condition that holds in just one, such as `j < 4`.

    The second read is simplified to that tile's number, so every tile would compute all the others again.
    """
    block = chain.simplified(make.op("floordiv", chain.position, costs.MAX_STREAM_TERMS))
    terms = [term for fold in chain.folds for term in fold.terms]
    tiled = {chain.rescaling.score, chain.rescaling.offset, *_products(chain)}
    for node in postorder([chain.scores, *terms]) if block is not make.ZERO else ():
        if not is_op(node, "select") or not mentions(node.args[0], {chain.position}):
            continue
        test, yes, no = node.args
        read = tiled.difference(always_evaluated([node], lambda _: False))
        for condition, side, other in ((test, yes, no), (negate(test), no, yes)):
            is_alone = int_value(chain.simplify(block, chain.facts.assume(condition))) is not None
            is_read_twice = node in postorder(terms) or mentions(substitute(chain.scores, {node: other}), read)
            if is_alone and is_read_twice and mentions(side, read):
                return True
    return False


def _divisions(chain: Chain) -> Iterator[tuple[Axis, int]]:
    """The host's loops that some index divides by a constant, as those of grouped or merged heads are."""
    for node in postorder([*_expressions(chain), *chain.finished]):
        for loop, axis in zip(chain.loops, chain.axes, strict=True):
            if is_op(node, "floordiv", "floormod") and node.args[0] is axis.var:
                divisor, extent = int_value(node.args[1]) or 1, int_value(axis.extent) or 0
                if 1 < divisor < extent and extent % divisor == 0:
                    yield loop, divisor


def _expressions(chain: Chain) -> list[Expr]:
    """What a tile evaluates."""
    terms = [value for load in _products(chain) for value in chain.restated(load).values]
    return list(map(chain.simplified, [chain.scores, *(term for fold in chain.folds for term in fold.terms), *terms]))


def _products(chain: Chain) -> list[Load]:
    return list(filter(chain.is_product, loads(chain.scores, *(term for fold in chain.folds for term in fold.terms))))


def _is_map(plan: Plan) -> bool:
    return plan.definition is not None and plan.definition.reduction is None


def _is_cheap(plan: Plan, by_buffer: Mapping[Buffer, Plan]) -> bool:
    """Whether every tile may compute it again. Arithmetic on a reduction is better left to be its epilogue."""
    if plan.definition is None or not _is_map(plan) or plan.is_output or any(by_buffer[b].carry for b in plan.inputs):
        return False
    follows_sum = any(by_buffer[buffer].definition and not _is_map(by_buffer[buffer]) for buffer in plan.inputs)
    return operations_in(plan.definition.values) <= (0 if follows_sum else costs.MAX_TILE_OPERAND_OPERATIONS)


def _tensor(plan: Plan) -> Tensor:
    return tensor_of(plan.outputs[0])
