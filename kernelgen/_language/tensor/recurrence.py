"""The record of a `te.scan`: which stages run in each step, and which of their rows a step needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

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
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Producer, new_buffer, output_names
from kernelgen.errors import DefinitionError


@dataclass(frozen=True)
class RowsNeeded:
    """In step `t`, a stage is needed from `t + first` to `t + last` along one of its dimensions."""

    dimension: int
    first: int
    last: int


class Recurrence(Producer):
    """Each output starts with the rows of an init; row `t` after them is row `t` of an update."""

    def __init__(
        self,
        name: str,
        inits: Sequence[Buffer],
        updates: Sequence[Buffer],
        states: Sequence[Buffer],
        origin: Origin,
        outputs: Sequence[Buffer] = (),
    ) -> None:
        names = output_names(name, len(states))
        outputs = outputs or [new_buffer(n, state.dtype, state.shape) for n, state in zip(names, states, strict=True)]
        super().__init__(name, outputs, origin)
        self.inits, self.updates, self.states = inits, updates, states
        start, stop = inits[0].shape[0], outputs[0].shape[0]
        self.time = Axis(f"{name}.idx", "scan", Var(f"{name}.idx", INDEX), simplify(make.op("sub", stop, start)), start)

    @property
    def inputs(self) -> list[Buffer]:
        return [*self.inits, *self.updates]

    def cell(self, definitions: Sequence[Definition]) -> dict[Definition, RowsNeeded]:
        """Of some definitions, given producers first, those that each step computes."""
        changing, updates = set(self.states), set(self.updates)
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

    def is_running(self, definition: Definition, timing: RowsNeeded) -> Expr:
        """Whether some step needs the element of a cell's stage that its axes are at."""
        time = definition.axes[timing.dimension].var
        first, stop = make.op("add", self.time.start, timing.first), make.op("add", self.time.stop, timing.last)
        return make.op("and", make.op("ge", time, first), make.op("lt", time, stop))

    def check_reads_the_past(self, definition: Definition, timing: RowsNeeded) -> None:
        ranges = definition.bounds
        facts = definition.size_facts().assume(self.is_running(definition, timing))
        for var, (start, stop) in ranges.items():
            facts = facts.within(var, start, stop)
        step = make.op("sub", definition.axes[timing.dimension].var, timing.last)

        def check(node: Expr, known: Facts) -> Expr:
            if (
                isinstance(node, Load)
                and node.buffer in self.states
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
