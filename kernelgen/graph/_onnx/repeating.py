"""Repeats a step: as a loop that the model runs, or else written out once for each pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgen.errors import DefinitionError
from kernelgen.graph._ir.control import closed, loop
from kernelgen.graph._ir.expr import Expr, Tuple, call, var
from kernelgen.graph._ir.function import free_vars
from kernelgen.graph._ir.walk import operands_first
from kernelgen.graph._onnx.folding import F, along, scalar
from kernelgen.graph._onnx.node import Node, number
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.values import Stacks, Value, expression_of, is_constant, shape_of
from kernelgen.ops._sizes import Size, is_known, same, tidy

MOST_STEPS = 1024
TRUE = scalar(True, "bool")


def steps_of(size: Size) -> range:
    """Those of a loop that is unrolled."""
    if not isinstance(size, int):
        raise Unsupported(f"the number of steps is the symbolic size {size}, which shape= can bind")
    if size > MOST_STEPS:
        raise Unsupported(f"more than {MOST_STEPS} steps")
    return range(size)


@contextlib.contextmanager
def decided_by(node: Node, *values: Any) -> Iterator[None]:
    """What is refused in here might not be, if the values of the inputs behind these were known."""
    inputs = {variable.name_hint for value in values if isinstance(value, Expr) for variable in free_vars(value)}
    node.demands.deciding |= inputs
    try:
        yield
    except DefinitionError as error:
        if not inputs:
            raise
        raise Unsupported(str(error)) from None


def is_true(condition: Value) -> bool:
    return is_constant(condition) and bool(condition.array.all())


@dataclass(frozen=True)
class Repetition:
    """`step` takes the index, the states and a row of each scanned tensor.

    It gives whether to go on, the next states, and its rows of the outputs.
    """

    node: Node
    step: Callable[..., Sequence[Value]]
    # A size, a scalar that the model computes, or None for no limit.
    count: Any
    states: Sequence[Value]
    scanned: Sequence[Value] = ()
    # None if the conditions that the step gives are to be ignored.
    enters: Value = None
    backwards: bool = False
    has_rows: bool = True

    def results(self, may_need_unrolling: bool = True) -> list[Value]:
        """The last states, and then the outputs."""
        if (may_need_unrolling and self.node.demands.unrolls) or (isinstance(self.count, int) and self.count <= 1):
            with contextlib.suppress(Unsupported):
                return self._unrolled()
        self.node.demands.could_unroll |= may_need_unrolling
        with decided_by(self.node, self.count, self.enters):
            return self._kept()

    def _unrolled(self) -> list[Value]:
        if not isinstance(self.count, int | None):
            raise Unsupported
        count = MOST_STEPS + 1 if self.count is None else self.count
        steps_of(count if self.enters is None else 0)
        goes_on, states, rows = self.enters, list(self.states), list[Sequence[Value]]()
        while len(rows) < count and (self.enters is None or self._holds(goes_on)):
            steps_of(len(rows) + 1)
            index = count - 1 - len(rows) if self.backwards else len(rows)
            goes_on, *results = self.step(scalar(index, "int64"), *states, *(along(x, 0, index) for x in self.scanned))
            states = results[: len(states)]
            rows.append(results[len(states) :])
        if not rows:
            return [*states, *(F.zeros((0, *shape_of(row)), row.dtype) for row in self._example())]
        return [*states, *(F.stack(list(each), 0) for each in zip(*rows[:: -1 if self.backwards else 1], strict=True))]

    def _holds(self, condition: Value) -> bool:
        (item,) = self.node.known_items(condition, "the condition")
        return bool(number(item, "the condition"))

    def _example(self) -> Sequence[Value]:
        """Rows of the types that a pass would give."""
        if not self.has_rows:
            return []
        given = [*self.states, *(F.zeros(shape_of(x)[1:], x.dtype) for x in self.scanned)]
        try:
            return self.step(scalar(0, "int64"), *given)[1 + len(self.states) :]
        except DefinitionError:  # it may read an axis that has no first element
            return self.step(var("step", shape=(), dtype="int64"), *given)[1 + len(self.states) :]

    def _kept(self) -> list[Value]:
        """A sequence is not carried. What each pass adds to its end is one more row of an output."""
        tensors = {k: state for k, state in enumerate(self.states) if not isinstance(state, list)}
        own = {k: var("state", shape=_tensor(state).shape, dtype=state.dtype) for k, state in tensors.items()}
        index = var("step", shape=(), dtype="int64")
        items = [var("row", shape=shape_of(x)[1:], dtype=x.dtype) for x in self.scanned]
        given: list[Value] = [own[k] if k in own else Stacks([object()]) for k in range(len(self.states))]
        goes_on, *results = self.step(index, *given, *items)
        nexts = [self._like(own[k], results[k]) for k in own]
        added = {k: _added(given[k], results[k]) for k in range(len(given)) if k not in own}
        rows = [*added.values(), *results[len(given) :]]
        is_counted = self.enters is None or (is_true(self.enters) and is_true(goes_on))
        if rows and not (is_counted and not isinstance(self.count, Expr | None)):
            raise Unsupported("it stacks a row for each step, but the number of steps depends on the values of tensors")
        flags = [TRUE, None] if is_counted else [F.reshape(goes_on, ()), F.reshape(self.enters, ())]
        whole = Tuple(expression_of(_tensor(value)) for value in (flags[0], *nexts, *rows))
        inside: set[Expr] = {index, *own.values(), *items}
        for each in operands_first(whole):
            inside.update(() if inside.isdisjoint(each._operands) else [each])
        self.node.demands.add_body(inside)
        body, outer = closed([index, *own.values(), *items], whole, inside)
        inits, scanned = (list(map(expression_of, values)) for values in (tensors.values(), self.scanned))
        lasts = iter(call(loop, body, self.count, expression_of(flags[1]), inits, scanned, outer, self.backwards))
        finals: dict[int, Value] = {k: next(lasts) for k in own}
        finals |= {k: Stacks([*stacks_of(self.states[k]), merged(next(lasts), 0)]) for k in added}
        return [*(finals[k] for k in range(len(given))), *lasts]

    def _like(self, before: Value, after: Value) -> Value:
        old, new = shape_of(before), shape_of(_tensor(after))
        rule = f"a value that it carries is {before.dtype}{list(old)} before a step, and {after.dtype}{list(new)} after"
        pairs = [(a, b) for a, b in zip(old, new, strict=False) if not same(a, b)]
        if (before.dtype, len(old)) != (after.dtype, len(new)) or (pairs and not self.node.demands.unrolls):
            raise Unsupported(rule)
        for a, b in pairs:
            if is_known(tidy(a - b)):
                raise Unsupported(rule)
            self.node.require(a, "eq", b, f"A loop must keep its shapes, but {rule}.")
        return F.reshape(after, old)


def _tensor(value: Value) -> Value:
    if isinstance(value, list | None):
        raise Unsupported("it carries an optional, or a sequence that it does more with than add to")
    return value


def _added(before: Stacks, after: Value) -> Value:
    if not isinstance(after, Stacks) or after.stacks[0] is not before.stacks[0] or not after.stacks[1:]:
        raise Unsupported("it carries a sequence that it does not just add to")
    return F.concatenate(after.stacks[1:], 0)


def stacks_of(sequence: list[Value]) -> list[Value]:
    return sequence.stacks if isinstance(sequence, Stacks) else [F.expand_dims(each, 0) for each in sequence]


def merged(x: Value, axis: int) -> Value:
    """With an axis and the next as one."""
    shape = shape_of(x)
    return F.reshape(x, (*shape[:axis], tidy(shape[axis] * shape[axis + 1]), *shape[axis + 2 :]))
