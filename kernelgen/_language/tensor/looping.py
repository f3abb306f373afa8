"""Defines loops and branches while their code is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.ranges import extreme, passes_if, within_ranges
from kernelgen._core.arith.scoped import call_facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import BOOL, INT32, INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import Check
from kernelgen._core.ir.varying import Varying, varyings
from kernelgen._core.ir.walk import loads, rewrite
from kernelgen._core.origin import Origin, setting, user_origin
from kernelgen._language.tensor import context
from kernelgen._language.tensor.axis import data_axis, dimension_names
from kernelgen._language.tensor.control import Carried, Loop
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Computed, Producer, made_by, new_buffer, next_serial, open_arms
from kernelgen._language.tensor.raising import raised
from kernelgen._language.tensor.remaking import Value, producers_of, remade
from kernelgen._language.tensor.turning import turned
from kernelgen.errors import DefinitionError


def facts_about(*exprs: Expr) -> Facts:
    """What the loops and branches that are being defined say of some expressions."""
    known = varyings(*exprs, *open_arms.get())
    ends = [end for var in known for end in (var.start, var.stop) if end]
    return within_ranges(call_facts(load.buffer for load in loads(*exprs, *ends)), known)


def known(value: Expr, name: str = "size") -> Expr:
    """An index that is read from data, in a form that may stand in a shape."""
    if is_invariant(value):
        return value
    if "known" not in value.memo:
        facts = facts_about(value)
        low, high = (extreme(value, sign, is_invariant, facts) for sign in (-1, 1))
        var = Varying(name, low and simplify(low, facts), high and simplify(make.op("add", high, 1), facts))
        var.source = _filled(make.cast(value, INT32 if INT32.holds(*facts.interval(value)) else INT64), (), name)
        value.memo["known"] = var.index
    found: Expr = value.memo["known"]
    return found


def as_buffer(value: Value, name: str = "scalar") -> Buffer:
    if isinstance(value, Buffer):
        return value
    if isinstance(value, Load) and not value.args:
        return value.buffer
    return _filled(make.cast(value, INT64) if value.dtype.is_index else value, (), name)


def _filled(value: Expr, shape: Sequence[Expr], name: str) -> Buffer:
    output, axes = new_buffer(name, value.dtype, shape), tuple(map(data_axis, dimension_names(len(shape)), shape))
    return Computed(name, Definition((output,), axes, (value,), None, user_origin(name))).outputs[0]


def _as_given(buffer: Buffer, like: Value) -> Value:
    return buffer if isinstance(like, Buffer) else make.cast(Load(buffer, ()), like.dtype)


def _state_for(init: Buffer, origin: Origin) -> Buffer:
    return Carried(init.name, [new_buffer(init.name, init.dtype, init.shape)], origin).outputs[0]


def _is_alike(a: Buffer, b: Buffer) -> bool:
    sizes = (Poly.of(x) == Poly.of(y) for x, y in zip(a.shape, b.shape, strict=True))
    return (a.dtype, len(a.shape)) == (b.dtype, len(b.shape)) and all(sizes)


def _described(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{', '.join(map(format_expr, buffer.shape))}]" if buffer.shape else str(buffer.dtype)


class _MadeBefore:
    """The producers that exist already. With `but_views`, not those that only pick elements of another."""

    def __init__(self, but_views: bool = False) -> None:
        self._serial, self._but_views = next_serial(), but_views

    def __contains__(self, producer: object) -> bool:
        assert isinstance(producer, Producer)
        definition = producer.definition if self._but_views and isinstance(producer, Computed) else None
        is_view = definition and not definition.reduction and isinstance(definition.values[0], Load)
        return producer.serial < self._serial and not is_view


class Looping:
    """A loop over `range(start, stop, step)`, or without a stop, for as long as it `enters` and then continues."""

    def __init__(
        self, start: Expr, stop: Expr | None, step: Expr | int = 1, name: str = "i", enters: Expr = make.TRUE
    ) -> None:
        self._origin, self._earlier, self._enters = user_origin(name), _MadeBefore(), enters
        start, step = known(start, "start"), known(make.index(step), "step")
        stop = stop and known(stop, "stop")
        facts = facts_about(start, step, *filter(None, [stop]))
        is_zero = simplify(make.op("eq", step, 0), facts)
        if is_zero is make.TRUE:
            raise DefinitionError(self._origin.explain("The step of a loop must not be zero."))
        self._checks = [Check(make.op("ne", step, 0), (f"{self._origin} has a step of zero.",))][
            : is_zero is not make.FALSE
        ]
        if step is make.ONE:
            self._var = Varying(name, simplify(start, facts), stop and simplify(stop, facts))
            self.index = self._var.index
        else:
            count = stop and simplify(make.op("neg", make.op("floordiv", make.op("sub", start, stop), step)), facts)
            self._var = Varying(f"{name}.pass", make.ZERO, count)
            self.index = simplify(make.op("add", start, make.op("mul", self._var.index, step)))
        self._inits: list[Value] = []
        self._states: list[Buffer] = []

    def carry(self, init: Value, name: str = "") -> Value:
        """What a value is at the start of each pass."""
        dtype = INT64 if init.dtype.is_index else init.dtype
        name = name or (init.name if isinstance(init, Buffer) else "carried")
        self._inits.append(init)
        self._states.append(
            _state_for(Buffer(name, dtype, init.shape if isinstance(init, Buffer) else ()), self._origin)
        )
        return _as_given(self._states[-1], init)

    def finish(self, nexts: Sequence[Value], continues: Expr = make.TRUE) -> list[Value]:
        """The last value of each carry."""
        results, has_flag = list(self._inits), (self._enters, continues) != (make.TRUE, make.TRUE)
        if not has_flag and self._var.stop is None:
            raise DefinitionError(self._origin.explain("Nothing can end this loop."))
        if has_flag:
            self.carry(self._enters, "goes_on")
            nexts = [*nexts, continues]
        states = self._states
        lasts = [as_buffer(value, state.name) for value, state in zip(nexts, states, strict=True)]
        for state, last in zip(states, lasts, strict=True):
            if not _is_alike(state, last):
                rule = f"{state.name} is {_described(state)} before this loop, but {_described(last)} after a pass."
                raise DefinitionError(self._origin.explain(rule, "What a loop carries must keep its dtype and shape."))
        inits = [as_buffer(init, state.name) for init, state in zip(self._inits, states, strict=True)]
        kept = [k for k, state in enumerate(states) if lasts[k] is not state]
        if not any(k < len(results) for k in kept):
            return results
        unchanged = {state: inits[k] for k, state in enumerate(states) if k not in kept}
        lasts = list(map(as_buffer, remade([lasts[k] for k in kept], unchanged, ends=self._earlier)))
        flag = len(kept) - 1 if has_flag else None
        loop = Loop(self._var, [inits[k] for k in kept], [states[k] for k in kept], lasts, flag, self._origin)
        loop.requirements = tuple(self._checks)
        # Whoever writes a definition may schedule its stages, so those must stay.
        outputs = raised(loop) if context.stands_for_arrays() else loop.outputs
        if outputs is loop.outputs and context.stands_for_arrays():
            outputs = turned(loop)
        for k, output in zip(kept[:flag], outputs, strict=False):
            results[k] = _as_given(output, results[k])
        return results


class Fork:
    """A branch on a scalar. Both arms are traced from the values that were there before it."""

    def __init__(self, condition: Expr, name: str = "if") -> None:
        assert condition.dtype == BOOL
        self._origin, self._condition = user_origin(name), simplify(condition, facts_about(condition))
        self._earlier, self._not_views = _MadeBefore(), _MadeBefore(but_views=True)
        counts = [passes_if(self._condition), passes_if(simplify(make.op("not", self._condition)))]
        if not is_invariant(self._condition):
            counts = [taken := known(counts[0], "taken"), make.op("sub", 1, taken)]
        self._arms = [Varying("once", make.ZERO, count) for count in counts]

    @contextlib.contextmanager
    def arm(self, is_taken: bool) -> Iterator[None]:
        with setting(open_arms, (*open_arms.get(), self._arms[not is_taken])):
            yield

    def join(self, befores: Sequence[Value | None], thens: Sequence[Value], elses: Sequence[Value]) -> list[Value]:
        """What each value is afterwards."""
        if (fixed := int_value(self._condition)) is not None:
            return list(thens if fixed else elses)
        chosen = [self._selected(then, otherwise) for then, otherwise in zip(thens, elses, strict=True)]
        rest = [k for k, value in enumerate(chosen) if value is None]
        arms: list[list[Buffer]] = []
        for values in (thens, elses):
            with self.arm(not arms):  # a scalar may read what is in range only there
                arms.append([as_buffer(values[k]) for k in rest])
        originals = [self._before(befores[k], *pair) for k, *pair in zip(rest, *arms, strict=True)]
        current = originals
        for arm, values in zip(self._arms, arms, strict=True):
            current = self._run(arm, originals, current, values)
        joined = dict(zip(rest, current, strict=True))
        return [value or _as_given(joined[k], thens[k]) for k, value in enumerate(chosen)]

    def _selected(self, then: Value, otherwise: Value) -> Value | None:
        """A choice between scalars that need no stages of their own."""
        if then is otherwise:
            return then
        if isinstance(then, Buffer) or isinstance(otherwise, Buffer) or then.dtype != otherwise.dtype:
            return None
        sides = [rewrite(side, self._expanded) for side in (then, otherwise)]
        return None if producers_of(sides, self._earlier) else make.select(self._condition, *sides)

    def _expanded(self, node: Expr) -> Expr:
        if not isinstance(node, Load) or node.args or (stage := made_by(node.buffer)) in self._earlier:
            return node
        if not isinstance(stage, Computed) or stage.definition.reduction or stage.requirements:
            return node
        return rewrite(stage.definition.values[stage.outputs.index(node.buffer)], self._expanded)

    def _before(self, before: Value | None, then: Buffer, otherwise: Buffer) -> Buffer:
        """What the first arm starts with, and leaves if it is not taken."""
        if not _is_alike(then, otherwise):
            rule = f"{then.name} is {_described(then)} if this holds, and {_described(otherwise)} if it does not."
            raise DefinitionError(self._origin.explain(rule, "Give it one dtype and shape in both cases."))
        given = [before] if isinstance(before, Buffer) and _is_alike(before, then) else []
        given += [each for each in (otherwise, then) if made_by(each) in self._earlier]
        return given[0] if given else _filled(make.constant(0, then.dtype), then.shape, then.name)

    def _run(
        self, arm: Varying, originals: Sequence[Buffer], current: Sequence[Buffer], values: Sequence[Buffer]
    ) -> list[Buffer]:
        """Where this arm is taken the other is not, so each `current` value is still the original."""
        changed = [k for k, value in enumerate(values) if value is not originals[k]]
        if not changed:
            return list(current)
        states = {k: _state_for(current[k], self._origin) for k in changed}
        moved = {old: states.get(k, current[k]) for k, old in enumerate(originals)}
        moved = {old: new for old, new in moved.items() if old is not new}
        nexts = list(map(as_buffer, remade([values[k] for k in changed], moved, ends=self._not_views)))
        loop = Loop(arm, [current[k] for k in changed], list(states.values()), nexts, None, self._origin, arm=arm)
        outputs = dict(zip(changed, loop.outputs, strict=True))
        return [outputs.get(k, value) for k, value in enumerate(current)]
