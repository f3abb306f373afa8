"""`te.scan`: a tensor whose rows are computed one after another, each from those before it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgen._core.arith.exact import exact_comparisons
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.scoped import ScopedRewriter
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import loads
from kernelgen._core.origin import Origin, user_origin
from kernelgen._language.tensor.axis import Axis, IterVar
from kernelgen._language.tensor.declare import current_tag
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.one_or_many import as_list, one_or_list
from kernelgen._language.tensor.tensor import (
    ComputeOp,
    Operation,
    PlaceholderOp,
    Tensor,
    new_buffer,
    output_names,
    producers_first,
)
from kernelgen.errors import DefinitionError


@dataclass(frozen=True)
class RowsNeeded:
    """In step `t`, a stage is needed from `t + first` to `t + last` along one of its dimensions."""

    dimension: int
    first: int
    last: int


class ScanOp(Operation):
    """Each output starts with the rows of an `init`; row `t` after them is row `t` of an `update`."""

    def __init__(
        self,
        name: str,
        init: list[Tensor],
        update: list[Tensor],
        state: list[Tensor],
        origin: Origin,
        outputs: Sequence[Buffer] = (),
    ) -> None:
        outputs = outputs or [
            new_buffer(n, t._buffer.dtype, t._buffer.shape)
            for n, t in zip(output_names(name, len(state)), state, strict=True)
        ]
        super().__init__(name, outputs, origin)
        self.init, self.update, self.state_placeholder = init, update, state
        start, stop = init[0]._buffer.shape[0], outputs[0].shape[0]
        self._time = Axis(
            f"{name}.idx", "scan", Var(f"{name}.idx", INDEX), simplify(make.op("sub", stop, start)), start
        )

    @property
    def scan_axis(self) -> IterVar:
        """The axis that counts the steps."""
        return self._time.public

    @property
    def input_tensors(self) -> list[Tensor]:
        return [*self.init, *self.update]

    def _cell(self, definitions: Sequence[Definition]) -> dict[Definition, RowsNeeded]:
        """Of some definitions, given producers first, those that each step computes."""
        changing, updates = {t._buffer for t in self.state_placeholder}, {t._buffer for t in self.update}
        dependent = []
        for definition in definitions:
            if not (changing.isdisjoint(definition.inputs) and updates.isdisjoint(definition.outputs)):
                changing.update(definition.outputs)
                dependent.append(definition)
        # For each buffer, the timings that would serve all of its readers so far, by dimension.
        needs: dict[Buffer, dict[int, RowsNeeded]] = {buffer: {0: RowsNeeded(0, 0, 0)} for buffer in updates}
        cell = {}
        for definition in reversed(dependent):
            wanted = [needs[output] for output in definition.outputs if output in needs]
            shared = [d for d in range(len(definition.axes)) if wanted and all(d in each for each in wanted)]
            if not shared:
                rule = (
                    f"{definition.origin.action} depends on the state of {self.name}, so only its update may read it, "
                )
                raise DefinitionError(definition.origin.explain(rule + "at a fixed distance from the current step."))
            timings = [each[shared[0]] for each in wanted]
            cell[definition] = timing = RowsNeeded(
                shared[0], min(t.first for t in timings), max(t.last for t in timings)
            )
            for load in loads(*definition.inner_expressions, *definition.outer_expressions):
                if load.buffer in changing:
                    needs[load.buffer] = _needed(
                        load, definition.axes[timing.dimension].var, timing, needs.get(load.buffer)
                    )
        return cell

    def _is_running(self, definition: Definition, timing: RowsNeeded) -> Expr:
        """Whether some step needs the element of a cell's stage that its axes are at."""
        time = definition.axes[timing.dimension].var
        first, stop = make.op("add", self._time.start, timing.first), make.op("add", self._time.stop, timing.last)
        return make.op("and", make.op("ge", time, first), make.op("lt", time, stop))

    def _check_reads_the_past(self, definition: Definition, timing: RowsNeeded) -> None:
        states = {tensor._buffer for tensor in self.state_placeholder}
        ranges = definition.bounds
        facts = definition.size_facts().assume(self._is_running(definition, timing))
        for var, (start, stop) in ranges.items():
            facts = facts.within(var, start, stop)
        step = make.op("sub", definition.axes[timing.dimension].var, timing.last)

        def check(node: Expr, known: Facts) -> Expr:
            if (
                isinstance(node, Load)
                and node.buffer in states
                and simplify(make.op("lt", node.args[0], step), known) is not make.TRUE
            ):
                rule = f"{format_expr(node)} may read a row of the state that is not computed yet."
                raise DefinitionError(
                    definition.origin.explain(rule, "A step reads only earlier rows, such as state[t - 1].")
                )
            return node

        exact = definition.map(exact_comparisons(definition.buffers, ranges))
        inside = facts.assume(exact.reduction.where) if exact.reduction else facts
        for expr in (*exact.inner_expressions, *exact.outer_expressions):
            ScopedRewriter(check)(expr, inside if expr in exact.values else facts)


def _needed(load: Load, time: Var, reader: RowsNeeded, before: dict[int, RowsNeeded] | None) -> dict[int, RowsNeeded]:
    timings = {}
    for dimension, index in enumerate(load.args):
        if (offset := (Poly.of(index) - time).constant) is not None and (before is None or dimension in before):
            first, last = reader.first + offset, reader.last + offset
            earlier = before[dimension] if before else RowsNeeded(dimension, first, last)
            timings[dimension] = RowsNeeded(dimension, min(first, earlier.first), max(last, earlier.last))
    return timings


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """The tensor that starts with the rows of `init`, and whose later row `t` is that of `update`.

    `update` reads the earlier rows through `state_placeholder`. All three may be lists, for several
    states. `inputs` is not needed: what does not depend on the state is computed once, beforehand.
    """
    origin = user_origin(str(name))
    inits, updates, states = map(as_list, (init, update, state_placeholder))
    if not (len(inits) == len(updates) == len(states) > 0) or not all(
        isinstance(t, Tensor) and t.ndim for t in inits + updates + states
    ):
        raise DefinitionError(
            origin.explain("A scan takes as many init, update and state tensors, each with a time dimension first.")
        )
    for first, step, state in zip(inits, updates, states, strict=True):
        if not isinstance(state.op, PlaceholderOp) or not isinstance(step.op, ComputeOp):
            raise DefinitionError(
                origin.explain("The state of a scan is a te.placeholder, and its update a te.compute.")
            )
        expected = [(states[0].shape[0], *state.shape[1:])] * 2 + [(inits[0].shape[0], *state.shape[1:])]
        for tensor, shape in zip((state, step, first), expected, strict=True):
            if tensor.shape != shape or tensor.dtype != state.dtype:
                rule = f"{tensor.name} is {tensor.dtype}{list(tensor.shape)}, but must be {state.dtype}{list(shape)}."
                raise DefinitionError(origin.explain(rule))
    op = ScanOp(str(name), inits, updates, states, origin)
    op.tag, op.attrs = tag or current_tag(), dict(attrs or {})
    for definition, timing in op._cell(definitions_of(producers_first([t.op for t in updates]))).items():
        op._check_reads_the_past(definition, timing)
    return one_or_list(op._tensors)


def definitions_of(ops: Sequence[Operation]) -> list[Definition]:
    return [op._definition for op in ops if isinstance(op, ComputeOp)]
