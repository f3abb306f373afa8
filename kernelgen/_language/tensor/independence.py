"""Proves that the passes of a loop touch different elements of what it carries. A proof that fails says nothing."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.ranges import within_ranges
from kernelgen._core.arith.scoped import call_facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.varying import Varying, varyings
from kernelgen._core.ir.walk import convert, loads, rebuild, rewrite, substitute
from kernelgen._language.tensor.control import Carried, Loop
from kernelgen._language.tensor.producers import Computed, Imperative, Producer, made_by
from kernelgen._language.tensor.update import Update

# A proof compares each write with every access. With more pairs than this, it would take longer than the loop gains.
_MAX_PAIRS = 4000
_proved = weakref.WeakKeyDictionary[Loop, bool]()


class _Touch(NamedTuple):
    """The elements that one stage reads or writes in one pass. `bounds` are the start and stop of its axes."""

    indices: tuple[Expr, ...]
    bounds: tuple[tuple[Var, tuple[Expr, Expr]], ...]


def is_independent(loop: Loop) -> bool:
    """Whether its passes may run in any order."""
    if loop not in _proved:
        others = [each for each in loop.body if not isinstance(each, Computed | Update | Loop | Carried)]
        is_plain = all(isinstance(each, Imperative) and each.is_one_threads_work for each in others)
        _proved[loop] = loop.flag is None and loop.arm is None and is_plain and not any(conflicts(loop))
    return _proved[loop]


def conflicts(loop: Loop) -> Iterator[Buffer]:
    """The states in which a pass may read or write an element that another pass writes."""
    for position, state in enumerate(loop.states):
        chain = versions(loop, position)
        if chain is None or not _are_apart(loop, chain):
            yield state


def versions(loop: Loop, position: int) -> list[Buffer] | None:
    """The values that a state takes during a pass, if each is an update of the one before."""
    found = [loop.nexts[position]]
    while (last := found[-1]) is not loop.states[position]:
        if (earlier := (producer := made_by(last)).overwrites.get(last)) is None:
            return None
        if isinstance(producer, Loop):
            if (inner := versions(producer, producer.outputs.index(last))) is None:
                return None
            found += inner
        found.append(earlier)
    return found


def _are_apart(loop: Loop, chain: Collection[Buffer]) -> bool:
    writes, reads = dict[_Touch, None](), dict[_Touch, None]()
    views: dict[Buffer, Computed] = {}

    def through_views(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer not in views:
            return node
        definition = views[node.buffer].definition
        point = {axis.var: index for axis, index in zip(definition.axes, node.args, strict=True)}
        return rewrite(substitute(definition.values[0], point), through_views)

    for each in loop.body:
        if isinstance(each, Computed):
            definition, value = each.definition, each.definition.values[0]
            is_view = isinstance(value, Load) and not definition.reduction and len(definition.values) == 1
            if is_view and isinstance(value, Load) and (value.buffer in chain or value.buffer in views):
                views[each.outputs[0]] = each
            roots, bounds = (*definition.inner_expressions, *definition.outer_expressions), definition.bounds
        elif isinstance(each, Update):
            roots, bounds = each.region.expressions, {a.var: (make.ZERO, a.extent) for a in each.region.axes}
            if each.outputs[0] in chain:
                writes[_Touch(each.region.indices, tuple(bounds.items()))] = None
        else:
            roots, bounds = (), {}
        # What takes a version as a whole must make the next one of it.
        if not isinstance(each, Computed) and not only_continues(each, chain):
            return False
        if each.outputs[0] in views and not _is_stored(each.outputs[0], loop):
            roots = tuple(index for load in roots for index in load.args)
        seen = [rewrite(root, through_views) for root in roots]
        reads |= {_Touch(load.args, tuple(bounds.items())): None for load in loads(*seen) if load.buffer in chain}
    if sum(buffer in chain for buffer in loop.nexts) > 1 or len(writes) * len(writes | reads) > _MAX_PAIRS:
        return False
    return all(_PassPair(loop).keeps_apart(write, other) for write in writes for other in writes | reads)


def _is_stored(view: Buffer, loop: Loop) -> bool:
    """Whether something takes all of a view. Other readers count for the elements that they read through it."""
    return view in loop.nexts or any(view in each.inputs for each in loop.body if not isinstance(each, Computed))


def only_continues(producer: Producer, chain: Collection[Buffer]) -> bool:
    if isinstance(producer, Loop):
        carries = zip(producer.inits, producer.nexts, producer.outputs, strict=True)
        return all(output in chain for init, last, output in carries if init in chain or last in chain)
    if isinstance(producer, Update):
        return producer.base not in chain or producer.outputs[0] in chain
    return all(buffer not in chain for buffer in producer.inputs)


class _PassPair:
    """Two passes of a loop. All that varies inside a pass has a variable of its own in each."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._made = {*loop.states, *(output for each in loop.body for output in each.outputs)}
        self._inner = {loop.index, *(each.index for each in loop.body if isinstance(each, Loop))}

    def keeps_apart(self, one: _Touch, other: _Touch) -> bool:
        return self._in_order(one, other) and (one == other or self._in_order(other, one))

    def _in_order(self, early: _Touch, late: _Touch) -> bool:
        # The prover replaces younger variables first, so the two indices are made before all that follows them.
        memos: list[dict[Expr, Expr]] = [{}, {}]
        first, second = (self._renamed(self._loop.index.index, memo) for memo in memos)
        sides, ranges = [], list[tuple[Expr, Expr, Expr]]()
        for touch, memo in zip((early, late), memos, strict=True):
            for var, ends in touch.bounds:
                memo[var] = Var(var.name, var.dtype)
                start, stop = (self._renamed(end, memo) for end in ends)
                ranges.append((memo[var], start, stop))
            sides.append([self._renamed(index, memo) for index in touch.indices])
        known = varyings(first, second, *sides[0], *sides[1], *(end for each in ranges for end in each))
        facts = within_ranges(call_facts(self._loop.states), known).assume(make.op("lt", first, second))
        for each in ranges:
            facts = facts.within(*each)
        return any(_differ(a, b, facts) for a, b in zip(*sides, strict=True))

    def _renamed(self, expr: Expr, memo: dict[Expr, Expr]) -> Expr:
        def rule(node: Expr, args: Sequence[Expr]) -> Expr:
            if isinstance(node, Load) and node.buffer in self._made:
                return Var(node.buffer.name, node.dtype)
            if isinstance(node, Varying) and (node in self._inner or node.source in self._made):
                return Varying(node.name, *(end and self._renamed(end, memo) for end in (node.start, node.stop)))
            return rebuild(node, args)

        return convert(expr, rule, memo)


def _differ(a: Expr, b: Expr, facts: Facts) -> bool:
    return facts.truth(make.op("ne", simplify(a, facts), simplify(b, facts))) is True
