"""Tests whose answer only a call can tell. Both arms are traced, and what they leave is joined."""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kernelgen._core.dtype import BOOL
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr
from kernelgen._core.origin import Origin, origin_of, user_origin
from kernelgen._jit.effects import refusing_caught_errors
from kernelgen._jit.flow import mixed, values
from kernelgen._jit.flow.doubles import Sameness, is_spoiled
from kernelgen._jit.flow.python_numbers import LIMIT, checked, magnitude, node_as, number_of, python_type
from kernelgen._jit.flow.rewriter import FlowSite
from kernelgen._jit.flow.scopes import HeldPlace, tracing, variables_of
from kernelgen._jit.flow.values import STAYS, Jump, Maybe, MismatchError, truth, truth_of
from kernelgen._jit.numbers import RuntimeNumber
from kernelgen._jit.state import MISSING
from kernelgen._language.tensor.looping import Fork
from kernelgen._language.tensor.memory import Memory, now
from kernelgen._language.tensor.producers import made_by
from kernelgen._language.tensor.remaking import Value
from kernelgen._language.tensor.tensor import Tensor, memory_of, view_in
from kernelgen.errors import DefinitionError, KernelgenError

Block = Callable[[], Jump | None] | None

# Marks an exception that has passed a `raise` statement.
RAISED_AT = "_kernelgen_raised_at"


class _Arm(NamedTuple):
    jump: Jump
    # What it has left in the places and memories that it changed.
    values: dict[HeldPlace, Any]
    buffers: dict[Memory, Buffer]
    error: Exception | None


def branch(
    test: Any, then: Block, otherwise: Block, site: FlowSite, variables: Sequence[HeldPlace] = ()
) -> Jump | None:
    """`variables` are those that the arms assign, if they are not blocks of the function's own."""
    if type(test := truth(test)) is bool:
        block = then if test else otherwise
        return block() if block else None
    state, places, began = tracing(), list(variables) or variables_of(site, then, otherwise), now()
    fork = Fork(node_as(test, BOOL))
    try:
        arms = [
            _traced(fork, test, is_taken, block, site, places) for is_taken, block in ((True, then), (False, otherwise))
        ]
        if arms[0].error and arms[1].error:
            raise arms[0].error
        is_for_the_host = all(region.is_tried or region.is_for_the_host for region in state.regions)
        if not (isinstance(test, RuntimeNumber) and is_for_the_host and (error := arms[0].error or arms[1].error)):
            return _Join(fork, test, arms, site, places, began).finish()
    except BaseException:
        state.doubles.forget(began)
        raise
    state.doubles.forget(began)
    state.tape.may_raise = True
    test.derived(_raiser(error, error is arms[0].error))
    block = otherwise if error is arms[0].error else then
    return block() if block else None


def _raiser(error: Exception, when: bool) -> Callable[[bool], bool]:
    """A step of the host's. The first use is with an example, while the function is traced."""
    uses = itertools.count()
    if isinstance(error, KernelgenError):  # the message needed a value
        error = ValueError(_text_of(getattr(error, RAISED_AT)))

    def step(test: bool) -> bool:
        if next(uses) and test is when:
            raise error.with_traceback(None)
        return test

    return step


def _text_of(origin: Origin) -> str:
    return str(origin._replace(action=linecache.getline(origin.file, origin.line).strip()))


def require(holds: Any, rule: str) -> None:
    """Makes the call fail unless a condition holds, whether or not anything else depends on it."""
    state = tracing()
    state.note_assigned(state.is_fine)
    state.is_fine.set(number_of(checked(node_as(state.is_fine.get(), BOOL), node_as(holds, BOOL), rule)))


@contextlib.contextmanager
def refusing_errors(origin: Origin) -> Iterator[None]:
    """Python may never run this code, so an exception from it is no part of the function's course."""
    try:
        with refusing_caught_errors():
            yield
    except (KernelgenError, RecursionError):
        raise
    except Exception as error:
        rule = f"This raises {error!r} when it is traced for the `{origin.action}` of line {origin.line}."
        raise DefinitionError(origin_of(error).explain(rule)) from error


def _traced(fork: Fork, test: Any, is_taken: bool, block: Block, site: FlowSite, places: list[HeldPlace]) -> _Arm:
    state, error = tracing(), None
    guard = test.guarding(is_taken) if isinstance(test, RuntimeNumber) else contextlib.nullcontext()
    with state.region(site.origin, places) as region, fork.arm(is_taken), guard:
        region.is_for_the_host = isinstance(test, RuntimeNumber)
        try:
            with refusing_errors(site.origin):
                try:
                    jump = (block() if block else None) or STAYS
                except Exception as raised:
                    if not (origin := getattr(raised, RAISED_AT, None)):
                        raise
                    require(False, f"The function raises an exception: {_text_of(origin).partition(': ')[2]}")
                    jump, error = Jump(returns=make.TRUE), raised
            left = {place: place.get() for place in region.before}
            return _Arm(jump, left, {memory: memory.buffer for memory in region.journal.before}, error)
        finally:
            state.undo(region)


class _Join:
    """Gathers pairs of values, and makes a function for each result that gives it once the fork is joined."""

    def __init__(
        self, fork: Fork, test: Any, arms: list[_Arm], site: FlowSite, own: list[HeldPlace], began: int
    ) -> None:
        self._fork, self._test, self._arms, self._site, self._own, self._began = fork, test, arms, site, own, began
        self._triples: list[tuple[Value | None, Value, Value]] = []
        self._joined: list[Any] = []
        self._arrays: list[tuple[list[Tensor], Callable[[], Tensor]]] = []

    def finish(self) -> Jump | None:
        arms, doubles = self._arms, tracing().doubles
        memories = {memory: self._memory(memory) for arm in arms for memory in arm.buffers}
        places = {place: self._place(place) for place in {**arms[0].values, **arms[1].values}}
        flags = [self._pair(None, a, b) for a, b in zip(arms[0].jump[:3], arms[1].jump[:3], strict=True)]
        value = self._value("The result", arms[0].jump.value, arms[1].jump.value)
        link = self._links()
        self._joined += self._fork.join(*zip(*self._triples, strict=True)) if self._triples else []
        doubles.forget(self._began)
        link()
        with doubles.ignoring_writes():
            for memory, buffer in memories.items():
                memory.replace(buffer())
        for place, result in places.items():
            place.set(result())
        jump = Jump._make(part() for part in (*flags, value))
        return None if jump.happens is make.FALSE else jump

    def _pair(self, before: Value | None, then: Value, otherwise: Value) -> Callable[[], Any]:
        if then is otherwise:
            return lambda: then
        if isinstance(then, Const) and isinstance(otherwise, Const) and then.dtype == BOOL:
            condition = node_as(self._test, BOOL)
            return lambda: condition if then is make.TRUE else make.op("not", condition)
        position = len(self._triples)
        self._triples.append((before, then, otherwise))
        return lambda: self._joined[position]

    def _memory(self, memory: Memory) -> Callable[[], Buffer]:
        buffers = [arm.buffers.get(memory, memory.buffer) for arm in self._arms]
        if lost := [buffer for buffer in buffers if is_spoiled(made_by(buffer))]:
            return lambda: lost[0]
        return self._pair(memory.buffer, *buffers)

    def _place(self, place: HeldPlace) -> Callable[[], Any]:
        before, is_own = place.get(), place in self._own
        if is_own and place.name not in self._site.live:
            return lambda: MISSING
        a, b = pair = [arm.values.get(place, before) for arm in self._arms]
        staying = [value for value, arm in zip(pair, self._arms, strict=True) if arm.jump.returns is not make.TRUE]
        is_unbound = is_own and place.name in self._site.unsure and any(value is MISSING for value in staying)
        if a is not b and (is_unbound or Maybe in (type(a), type(b))):
            a, b = values.as_maybe(a, b), values.as_maybe(b, a)
        counts = len(self._triples), len(self._arrays)
        try:
            return self._value(place.name, a, b)
        except MismatchError:
            if len(staying) == len(pair) or not is_own:
                raise
        del self._triples[counts[0] :], self._arrays[counts[1] :]
        a, b = (MISSING if arm.jump.returns is make.TRUE else x for x, arm in zip((a, b), self._arms, strict=True))
        return self._value(place.name, a, b)

    def _value(self, name: str, a: Any, b: Any) -> Callable[[], Any]:
        if a is b:
            return lambda: a
        a, b = values.blank_like(b) if a is MISSING else a, values.blank_like(a) if b is MISSING else b
        (form, firsts), (other, seconds) = values.flattened(a), values.flattened(b)
        if form != other:
            raise values.refuse_mismatch(self._site.origin, name, a, b)
        leaves = [self._leaf(name, *pair) for pair in zip(firsts, seconds, strict=True)]

        def joined() -> Any:
            value = values.unflattened(form, [leaf() for leaf in leaves])
            tracing().note_copied(self._site.origin, a, b, value)
            return value

        return joined

    def _leaf(self, name: str, a: Any, b: Any) -> Callable[[], Any]:
        if values.are_equal(a, b):
            return lambda: a
        if values.scalar_kind(a) and values.scalar_kind(b):
            return self._scalar(a, b)
        if values.is_an_array(a) and values.is_an_array(b):
            arrays: list[Any] = [values.array_of(a), values.array_of(b)]
            if values.are_alike(*arrays):
                buffers = [
                    self._left_in(array, is_taken) for array, is_taken in zip(arrays, (True, False), strict=True)
                ]
                buffer = self._pair(None, *buffers)
                self._arrays.append((arrays, functools.cache(lambda: values.new_array(buffer()))))
                return self._arrays[-1][1]
        raise values.refuse_mismatch(self._site.origin, name, a, b)

    def _scalar(self, a: Any, b: Any) -> Callable[[], Any]:
        kind = values.common_kind(a, b)
        if mixed.are_mixed(a, b):
            return self._mixed(a, b, kind)
        are_the_hosts = all(isinstance(each, RuntimeNumber) or not values.is_traced(each) for each in (a, b))
        if isinstance(self._test, RuntimeNumber) and are_the_hosts:
            cls = kind if isinstance(kind, type) else kind.numpy().type
            return lambda: self._test.derived(lambda test, x, y: cls(x if test else y), a, b)
        node = self._pair(None, node_as(a, values.dtype_of(kind)), node_as(b, values.dtype_of(kind)))
        bound = max(magnitude(a), magnitude(b)) if kind is int else LIMIT
        return lambda: values.scalar_of(node(), kind, bound)

    def _mixed(self, a: Any, b: Any, kind: values.Kind) -> Callable[[], Any]:
        test, dtype = node_as(self._test, BOOL), values.dtype_of(kind)
        cases = mixed.cases_where(test, a), mixed.cases_where(make.op("not", test), b)
        known = mixed.widened((), [*cases[0], *cases[1]], kind)
        sides = ([node_as(x, dtype), *mixed.parts(own, known, kind)] for x, own in zip((a, b), cases, strict=True))
        node, *parts = (self._pair(None, *pair) for pair in zip(*sides, strict=True))
        return lambda: mixed.from_parts(node(), kind, known, [part() for part in parts])

    def _left_in(self, array: Tensor, is_taken: bool) -> Buffer:
        whole = self._arms[not is_taken].buffers.get(memory_of(array), memory_of(array).buffer)
        with self._fork.arm(is_taken):
            return window.on(whole) if (window := view_in(array)) else whole

    def _links(self) -> Callable[[], None]:
        """Which of the joined arrays may be each other, or one that was there before."""
        doubles, found = tracing().doubles, list[tuple[Any, Any, Callable[[], Sameness]]]()

        def joined(a: Sameness, b: Sameness) -> Callable[[], Sameness]:
            return (lambda: None) if a is None or b is None else self._pair(None, a, b)

        earlier = dict[Memory, None]()
        for position, (arrays, result) in enumerate(self._arrays):
            own = {m: None for each in arrays for m in doubles.candidates(each) if m.born < self._began}
            found += [(result, m, joined(*(doubles.sameness(each, m) for each in arrays))) for m in own]
            found += [
                (result, other, joined(*map(doubles.sameness, arrays, others)))
                for others, other in self._arrays[:position]
            ]
            earlier |= own
        sides = list(zip(*(arrays for arrays, _ in self._arrays), strict=True))
        heirs = [memory for memory in earlier if all(doubles.is_among(memory, side) for side in sides)]

        def link() -> None:
            for result, other, sameness in found:
                doubles.link(
                    memory_of(result()), other if isinstance(other, Memory) else memory_of(other()), sameness()
                )
            for memory in heirs:
                doubles.note_heirs(memory, [memory_of(result()) for result, other, _ in found if other is memory])

        return link


def choice(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if test else otherwise()`."""
    if type(test := truth(test)) is bool:
        return then() if test else otherwise()
    ends = Jump(returns=make.TRUE)
    site = FlowSite(user_origin("if"))
    jump = branch(test, lambda: ends._replace(value=then()), lambda: ends._replace(value=otherwise()), site)
    assert jump
    return jump.value


def and_(first: Any, second: Callable[[], Any]) -> Any:
    test = truth(first)
    return choice(test, second, lambda: False if python_type(first) is bool else first)


def or_(first: Any, second: Callable[[], Any]) -> Any:
    test = truth(first)
    return choice(test, lambda: True if python_type(first) is bool else first, second)


def not_(value: Any) -> Any:
    test = truth(value)
    if isinstance(test, RuntimeNumber):
        return test.derived(lambda each: not each)
    return not test if type(test) is bool else truth_of(make.op("not", node_as(test, BOOL)))


def unless_jumped(jump: Jump | None, rest: Block, site: FlowSite, variables: Sequence[HeldPlace] = ()) -> Jump | None:
    """Runs what follows a statement that may have jumped."""
    if jump is None:
        return rest() if rest else None
    flags: list[Expr] = list(jump[:3])
    if sum(flag is not make.FALSE for flag in flags) == 1:
        flags = [flag if flag is make.FALSE else make.TRUE for flag in flags]
    return branch(truth_of(jump.happens), lambda: Jump._make([*flags, jump.value]), rest, site, variables)
