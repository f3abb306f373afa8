"""Traces a loop once, with a symbolic index.

What a pass changes, and the type that each value settles in, show only once it has run. So it is traced again until it
teaches nothing new, which usually takes one run or two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import CellType
from typing import Any

from kernelgen._core.dtype import BOOL, FLOAT64, INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Fault, Load
from kernelgen._core.ir.walk import loads, postorder
from kernelgen._jit.flow import mixed, values
from kernelgen._jit.flow.branches import refusing_errors
from kernelgen._jit.flow.counters import conjuncts_of, counter, is_of_a_pass, stop_of, stride_of
from kernelgen._jit.flow.doubles import chosen, is_spoiled, spoiled
from kernelgen._jit.flow.python_numbers import LIMIT, TOO_LARGE, magnitude, node_as, number_of
from kernelgen._jit.flow.rewriter import FlowSite
from kernelgen._jit.flow.scopes import FlowRegion, HeldPlace, OlderProducers, tracing
from kernelgen._jit.flow.values import STAYS, Jump, Kind, Maybe, MismatchError
from kernelgen._jit.state import MISSING
from kernelgen._language.tensor import context
from kernelgen._language.tensor.looping import Looping, as_buffer
from kernelgen._language.tensor.memory import Memory, now
from kernelgen._language.tensor.producers import made_by
from kernelgen._language.tensor.remaking import Value, producers_of, remade
from kernelgen._language.tensor.tensor import Tensor, buffer_of, memory_of
from kernelgen.errors import DefinitionError
from kernelgen.ops._sizes import index

# A place, and the position of a number or an array in what it holds.
Slot = tuple[HeldPlace, int]

_MOST_ATTEMPTS = 12
# Each new constant that a mixed number may be takes another attempt.
_MOST_CONSTANTS = 3
# Up to this count, a loop whose integers may outgrow 64 bits is left to Python's.
_MOST_EXACT_PASSES = 1000


@dataclass(frozen=True)
class PythonLoop:
    """A loop of any kind. It ends at `stop`, if it has one, or after a step that gives any jump."""

    step: Callable[[Any], Jump | None]
    start: Any
    stop: Any
    site: FlowSite
    variables: Sequence[HeldPlace]
    # What its source stores to.
    targets: Sequence[Any] = ()
    enters: Any = True
    # Whether what follows must know of a `break`.
    tells_of_breaks: bool = False

    @functools.cached_property
    def between(self) -> FlowSite:
        """For what joins before the next pass."""
        return replace(self.site, live=self.site.live | self.site.carried)


@dataclass
class _Attempt:
    looping: Looping
    earlier: OlderProducers
    # For each carry, by the memory, slot or pair that it is for.
    inits: dict[Any, Value] = field(default_factory=dict)
    states: dict[Any, Any] = field(default_factory=dict)
    nexts: dict[Any, Value] = field(default_factory=dict)
    # What each slot holds at the start of a pass, and at its end.
    firsts: dict[Slot, Any] = field(default_factory=dict)
    lasts: dict[Slot, Any] = field(default_factory=dict)
    # What each place holds at the end of a pass.
    held: dict[HeldPlace, Any] = field(default_factory=dict)
    # The memories that the carried arrays are sure to include after every pass.
    handed_on: list[Memory] = field(default_factory=list)
    continues: Expr = make.TRUE
    must_return: bool = False
    only_tests: bool = False

    def carry(self, key: Any, init: Value, name: str) -> Any:
        self.inits[key], self.states[key] = init, self.looping.carry(init, name)
        return self.states[key]


class Carrier:
    def __init__(self, loop: PythonLoop, is_exacting: bool) -> None:
        """If it is exacting, it refuses a type that is wider than a pass gives, so that the first can be set apart."""
        self._loop, self._is_exacting, self._doubles = loop, is_exacting, tracing().doubles
        self._ways_out = [
            HeldPlace(CellType(value), name=name) for name, value in (("breaks", False), ("returns", False))
        ]
        self._result = HeldPlace(CellType(), name="The result")
        needed = [place for place in loop.variables if place.name in loop.between.live]
        self._inits = {place: place.get() for place in (*needed, *self._ways_out, self._result)}
        arrays = [values.array_of(each) for each in loop.targets if values.is_traced_array(each)]
        self._written = dict.fromkeys(memory_of(each) for each in arrays if not memory_of(each).protection)
        self._kinds: dict[Slot, Kind] = {}
        # For the numbers whose type follows data.
        self._cases: dict[Slot, list[mixed.NumberCase]] = {}
        self._fixed = set[Slot]()
        self._strides: dict[Slot, Expr] = {}
        # The arrays that may be a memory, or each other, and whether they may also be a part of it.
        self._pairs: dict[tuple[Slot, Any], bool] = {}
        self._lost, self._resting, self._may_rest = set[Memory](), list[Memory](), True
        self._has_learned = False

    def run(self) -> Jump | None:
        for _ in range(_MOST_ATTEMPTS):
            self._has_learned = False
            attempt = self._attempt()
            if not self._has_learned and not self._finds_counters(attempt):
                return self._finish(attempt)
        rule = "What this loop changes, or the type of one of its variables, differs from pass to pass."
        raise MismatchError(self._loop.site.origin.explain(rule))

    def _finds_counters(self, attempt: _Attempt) -> bool:
        loop, at, count = self._loop, attempt.looping.index, len(self._strides)
        for slot in [slot for slot, kind in self._kinds.items() if kind is int and slot not in self._strides]:
            first, last = attempt.states[slot], attempt.nexts[slot]
            if isinstance(last, Expr) and last is not first and (stride := stride_of(first, last, at)) is not None:
                self._strides[slot] = stride
        tests, enters = conjuncts_of(attempt.continues), node_as(loop.enters, BOOL)
        stops = (stop_of(test, index(loop.start), at) for test in tests)
        if loop.stop is None and not attempt.must_return and (stop := next(filter(None, stops), None)):
            self._loop = replace(loop, stop=number_of(stop))
            if len(tests) == 1 and attempt.only_tests and enters.is_pure:
                stop = number_of(make.select(enters, stop, index(loop.start)))
                self._loop = replace(loop, step=lambda at: loop.step(at) and None, stop=stop, enters=True)
        return len(self._strides) > count or self._loop is not loop

    def _slots(self) -> dict[Slot, Any]:
        return {
            (place, k): leaf for place, init in self._inits.items() for k, leaf in enumerate(values.flattened(init)[1])
        }

    def _attempt(self) -> _Attempt:
        loop, state, began, earlier = self._loop, tracing(), now(), OlderProducers()
        stop = None if loop.stop is None else index(loop.stop)
        attempt = _Attempt(Looping(index(loop.start), stop, 1, loop.site.index, node_as(loop.enters, BOOL)), earlier)
        resting = set(self._doubles.resting)
        with state.region(loop.site.origin, [*loop.variables, *self._inits]) as region:
            try:
                with self._doubles.ignoring_writes():
                    self._enter(attempt)
                with refusing_errors(loop.site.origin):
                    jump = loop.step(number_of(attempt.looping.index)) or STAYS
                self._leave(attempt, region, jump)
                return attempt
            finally:
                state.undo(region)
                self._doubles.forget(began)
                self._doubles.resting = resting

    def _enter(self, attempt: _Attempt) -> None:
        """Gives everything the value that it has at the start of any pass."""
        slots, doubles, arrays = self._slots(), self._doubles, dict[Any, Tensor]()
        for slot, leaf in slots.items():
            name, kind = slot[0].name, values.scalar_kind(leaf)
            is_changed_in_place = slot[0] in self._loop.variables and name not in self._loop.site.rebound
            if kind and slot not in self._fixed:
                kind = self._kinds.setdefault(slot, kind)
                if slot not in self._cases and isinstance(leaf, mixed.MixedNumber):
                    self._cases[slot] = mixed.widened((), leaf.cases, kind)
                first = attempt.carry(slot, init := node_as(leaf, values.dtype_of(kind)), name)
                if slot in self._strides:
                    first = counter(
                        init, self._strides[slot], make.op("sub", attempt.looping.index, index(self._loop.start))
                    )
                if known := self._cases.get(slot):
                    parts = enumerate(mixed.parts(mixed.cases_of(leaf), known, kind))
                    leaf = mixed.from_parts(first, kind, known, [attempt.carry((*slot, k), x, name) for k, x in parts])
                else:
                    leaf = values.scalar_of(first, kind)
            elif values.is_an_array(leaf) and slot not in self._fixed and not is_changed_in_place:
                arrays[slot] = values.array_of(leaf)
                leaf = values.new_array(attempt.carry(slot, buffer_of(arrays[slot]), name))
            attempt.firsts[slot] = leaf
        self._find_pairs(arrays, attempt)
        for pair, has_parts in self._pairs.items():
            other = pair[1] if isinstance(pair[1], Memory) else memory_of(attempt.firsts[pair[1]])
            sameness = None if has_parts else doubles.sameness(arrays[pair[0]], arrays.get(pair[1], pair[1]))
            doubles.link(
                memory_of(attempt.firsts[pair[0]]), other, sameness and attempt.carry(pair, sameness, "is_same")
            )
        doubles.resting.update(self._resting)
        for memory in self._written:
            is_lost = memory in self._lost or memory in self._resting or is_spoiled(made_by(memory.buffer))
            memory.replace(spoiled(memory.buffer) if is_lost else attempt.carry(memory, memory.buffer, ""))
        for place in self._loop.variables:
            place.set(MISSING)
        self._place(attempt.firsts)
        self._has_learned = False

    def _place(self, leaves: dict[Slot, Any]) -> None:
        for place, init in self._inits.items():
            form, old = values.flattened(init)
            new = [leaves[place, k] for k in range(len(old))]
            place.set(init if all(a is b for a, b in zip(old, new, strict=True)) else values.unflattened(form, new))

    def _find_pairs(self, arrays: dict[Slot, Tensor], attempt: _Attempt, before: float = float("inf")) -> None:
        slots = list(arrays)
        for position, (slot, array) in enumerate(arrays.items()):
            memories = [memory for memory in self._doubles.candidates(array) if memory.born < before]
            others: list[Any] = [*memories, *slots[:position]]
            for other in others:
                sameness = self._doubles.sameness(array, other if isinstance(other, Memory) else arrays[other])
                if sameness is not make.FALSE and self._pairs.get((slot, other)) not in (True, sameness is None):
                    self._pairs[slot, other], self._has_learned = sameness is None, True

    def _leave(self, attempt: _Attempt, region: FlowRegion, jump: Jump) -> None:
        loop, state = self._loop, tracing()
        self._ways_out[0].set(number_of(jump.breaks) if loop.tells_of_breaks else False)
        self._ways_out[1].set(number_of(jump.returns))
        self._result.set(jump.value)
        attempt.continues = make.op("not", jump.happens)
        attempt.only_tests = jump.breaks is jump.returns is make.FALSE
        attempt.must_return = loop.stop is None and jump[:2] == STAYS[:2]
        if loop.stop is None and state.is_fine in self._inits:  # what follows an exception may never end
            attempt.continues = make.op("and", attempt.continues, node_as(state.is_fine.get(), BOOL))
        for place in list(self._inits):
            self._take(place, attempt)
        for place, before in region.before.items():
            if place not in self._inits and place not in loop.variables:
                self._inits[place], self._has_learned = before, True
        for memory in region.journal.before:
            self._has_learned |= memory not in self._written
            self._written[memory], attempt.nexts[memory] = None, memory.buffer
            if memory in attempt.states and is_spoiled(made_by(memory.buffer)):
                self._lost.add(memory)
                self._has_learned = True
        self._follow_arrays(attempt, region)

    def _take(self, place: HeldPlace, attempt: _Attempt) -> None:
        """What a pass leaves in a place."""
        init, last, site = self._inits[place], attempt.held.setdefault(place, place.get()), self._loop.site
        if init is last is MISSING:
            return
        if init is MISSING or (type(init) is not Maybe and (last is MISSING or type(last) is Maybe)):
            arrays = [values.array_of(each) for each in values.flattened(last)[1] if values.is_an_array(each)]
            if is_of_a_pass([n for each in arrays for n in buffer_of(each).shape], attempt.looping.index):
                raise MismatchError(site.origin.explain(f"The shape of {place.name} differs from pass to pass."))
            is_unsure = init is not MISSING or place.name in site.unsure
            self._inits[place] = values.as_maybe(init, last) if is_unsure else values.blank_like(last)
            self._kinds = {slot: kind for slot, kind in self._kinds.items() if slot[0] != place}
            self._cases = {slot: known for slot, known in self._cases.items() if slot[0] != place}
            self._has_learned = True
            return
        last = values.as_maybe(last, init) if type(init) is Maybe else init if last is MISSING else last
        (form, inits), (other, lasts) = values.flattened(init), values.flattened(last)
        if form != other:
            raise values.refuse_mismatch(site.origin, place.name, init, last)
        for position, (first, leaf) in enumerate(zip(inits, lasts, strict=True)):
            slot = place, position
            start, attempt.lasts[slot] = attempt.firsts[slot], leaf
            if slot not in attempt.states:
                if not values.are_equal(start, leaf):
                    raise values.refuse_mismatch(site.origin, place.name, first, leaf)
            elif slot in self._kinds and values.scalar_kind(leaf):
                kind = values.common_kind(first, leaf)
                self._has_learned |= kind != self._kinds[slot]
                self._kinds[slot], attempt.nexts[slot] = kind, node_as(leaf, values.dtype_of(kind))
                if slot in self._cases or mixed.are_mixed(first, leaf):
                    self._take_cases(slot, first, leaf, attempt)
            elif slot in self._kinds or not (
                values.is_an_array(leaf) and values.are_alike(start, values.array_of(leaf))
            ):
                raise values.refuse_mismatch(site.origin, place.name, first, leaf)
            elif leaf is start:
                self._fixed.add(slot)
                self._pairs = {pair: has_parts for pair, has_parts in self._pairs.items() if slot not in pair}
                self._has_learned = True
            else:
                attempt.nexts[slot] = buffer_of(values.array_of(leaf))

    def _take_cases(self, slot: Slot, init: Any, last: Any, attempt: _Attempt) -> None:
        kind, cases, before = self._kinds[slot], mixed.cases_of(last), self._cases.get(slot)
        # Until now the pass has not known the first value, so what it has made of that says nothing.
        news = cases if before else [each for each in cases if each[0].kind != values.scalar_kind(init)]
        known = mixed.widened(before or (), [*mixed.cases_of(init), *news], kind, _MOST_CONSTANTS)
        self._cases[slot] = known
        self._has_learned |= known != before
        for k, part in enumerate(mixed.parts(cases, known, kind)):
            attempt.nexts[*slot, k] = mixed.untied(attempt.firsts[slot], part)

    def _follow_arrays(self, attempt: _Attempt, region: FlowRegion) -> None:
        """Arrays that only change places, as in `u, v = v, u`, need not be written under their first names too."""
        doubles, slots = self._doubles, self._slots()
        lasts = {
            s: values.array_of(attempt.lasts[s]) for s in attempt.firsts if isinstance(attempt.nexts.get(s), Buffer)
        }
        self._find_pairs(lasts, attempt, region.journal.opened)
        for pair in self._pairs:
            if pair[0] in lasts and (isinstance(pair[1], Memory) or pair[1] in lasts):
                attempt.nexts[pair] = doubles.sameness(lasts[pair[0]], lasts.get(pair[1], pair[1])) or make.FALSE
        kept, count = list(lasts), -1
        while count != (count := len(kept)):
            kept = [
                slot for slot in kept if doubles.is_among(memory_of(attempt.firsts[slot]), [lasts[s] for s in kept])
            ]
        inits = [values.array_of(slots[slot]) for slot in kept]
        attempt.handed_on = [
            m for m in dict.fromkeys(m for _, m in self._pairs) if isinstance(m, Memory) and doubles.is_among(m, inits)
        ]
        is_written = any(memory_of(attempt.firsts[slot]).was_written for slot in kept)
        if self._resting and not self._has_learned:
            needed = [attempt.continues, *(attempt.nexts[key] for key in attempt.states)]
            self._may_rest = not any(map(is_spoiled, producers_of(needed, attempt.earlier)))
        resting = attempt.handed_on if is_written and self._may_rest else []
        self._has_learned |= resting != self._resting
        self._resting = resting

    def _finish(self, attempt: _Attempt) -> Jump | None:
        loop, slots, doubles = self._loop, self._slots(), self._doubles
        self._check_scalars(attempt, slots)
        _require_float64(attempt, loop.site)
        runs = node_as(loop.enters, BOOL)
        if loop.stop is not None:
            runs = make.op("and", runs, make.op("lt", index(loop.start), index(loop.stop)))
        changes_type = any(
            values.scalar_kind(slots[slot]) != kind
            for slot, kind in self._kinds.items()
            if slot[0].name in loop.site.live
        )
        if changes_type and (decided := context.decide(runs)) is not None:
            if not decided:
                return None
            runs = make.TRUE
        results = self._results(attempt, node_as(values.truth_of(runs), BOOL))
        for slot, leaf in slots.items():
            if slot in results and slot in self._cases:
                parts = [results[key] for key in attempt.states if isinstance(key, tuple) and key[:-1] == slot]
                slots[slot] = mixed.from_parts(results[slot], self._kinds[slot], self._cases[slot], parts)
            elif slot in results and results[slot] is not attempt.inits[slot]:
                kind = self._kinds.get(slot)
                bound = max(magnitude(leaf), magnitude(attempt.lasts[slot])) if kind is int else LIMIT
                slots[slot] = values.scalar_of(results[slot], kind, bound) if kind else values.new_array(results[slot])
            elif slot in results and slot not in self._kinds:
                slots[slot] = values.new_array(results[slot]) if leaf is not attempt.firsts[slot] else leaf
        for slot, other in self._pairs:
            doubles.link(
                memory_of(slots[slot]),
                other if isinstance(other, Memory) else memory_of(slots[other]),
                results.get((slot, other)),
            )
        with doubles.ignoring_writes():
            for memory in self._written:
                heirs: list[Any] = [
                    (results.get((slot, m)), buffer_of(slots[slot])) for slot, m in self._pairs if m is memory
                ]
                if memory in self._resting and memory not in doubles.resting:
                    memory.replace(
                        functools.reduce(lambda rest, heir: chosen(heir[0], heir[1], rest), heirs[:-1], heirs[-1][1])
                    )
                elif results.get(memory) is not memory.buffer:
                    memory.replace(results.get(memory) or spoiled(memory.buffer))
        for memory in attempt.handed_on:
            doubles.note_heirs(memory, [memory_of(slots[slot]) for slot, other in self._pairs if other is memory])
        self._place(slots)
        for place, init in self._inits.items():
            if place.get() is not init:
                tracing().note_copied(loop.site.origin, init, attempt.held.get(place), place.get())
        for place in loop.variables:
            if place.name not in loop.site.live:
                place.set(MISSING)
        tracing().manner.has_kept_loops = True
        breaks, returns = (node_as(place.get(), BOOL) for place in self._ways_out)
        jump = Jump(
            breaks,
            make.FALSE,
            make.TRUE if attempt.must_return and loop.enters is True else returns,
            self._result.get(),
        )
        return None if jump.happens is make.FALSE else jump

    def _check_scalars(self, attempt: _Attempt, slots: dict[Slot, Any]) -> None:
        loop = self._loop
        for slot, kind in self._kinds.items():
            last = attempt.lasts[slot]
            if self._is_exacting and values.dtype_of(values.scalar_kind(last) or kind) != values.dtype_of(kind):
                raise values.refuse_mismatch(loop.site.origin, slot[0].name, slots[slot], last)
            node = attempt.nexts[slot]
            if kind is int and loop.stop is not None and isinstance(node, Expr) and magnitude(last) >= LIMIT:
                may_overflow = any(isinstance(each, Fault) and TOO_LARGE in each.message for each in postorder([node]))
                is_short = make.op("le", index(loop.stop - loop.start), _MOST_EXACT_PASSES)
                if may_overflow and not any(load.args for load in loads(node)) and context.decide(is_short):
                    raise DefinitionError(loop.site.origin.explain(TOO_LARGE))

    def _results(self, attempt: _Attempt, runs: Expr) -> dict[Any, Any]:
        """A scalar that each pass sets to the same constant needs no carry, which would tie the passes together."""
        keys, looping = list(attempt.states), attempt.looping
        nexts, is_first = dict(attempt.nexts), make.op("eq", looping.index, index(self._loop.start))
        settled: dict[Any, Any] = {key: attempt.inits[key] for key in keys if isinstance(nexts[key], Const)}
        moved = {}
        for key, init in settled.items():
            state, last = attempt.states[key], nexts[key]
            assert isinstance(state, Load) and isinstance(last, Expr)
            moved[state.buffer] = as_buffer(last if init is last else make.select(is_first, init, last))
            settled[key] = last if init is last else make.select(runs, last, init)
        for slot, stride in self._strides.items() if attempt.continues is make.TRUE and runs.is_pure else ():
            done = make.select(runs, make.op("sub", index(self._loop.stop), index(self._loop.start)), make.ZERO)
            settled[slot] = counter(node_as(self._slots()[slot], INT64), stride, done)
        rest = [key for key in keys if key not in settled]
        continues, *lasts = remade([attempt.continues, *map(nexts.__getitem__, rest)], moved, ends=attempt.earlier)
        nexts = attempt.states | dict(zip(rest, lasts, strict=True))
        assert isinstance(continues, Expr)
        return dict(zip(keys, looping.finish([nexts[key] for key in keys], continues), strict=True)) | settled


def _require_float64(attempt: _Attempt, site: FlowSite) -> None:
    """Where kernels lack it, Python's floats can only be the host's, as they are in a loop that is unrolled."""
    if mixed.has_float64():
        return
    results = [attempt.continues, *(attempt.nexts[key] for key in attempt.states)]
    exprs = [expr for stage in producers_of(results, attempt.earlier) for expr in stage.expressions]
    if any(node.dtype == FLOAT64 for node in postorder([*exprs, *(x for x in results if isinstance(x, Expr))])):
        rule = "This loop computes with float64, as Python's floats are, and the target does not have that."
        raise DefinitionError(site.origin.explain(rule, "Start from NumPy's scalars, as in t = np.float32(0)."))
