"""The gradient of a `te.scan` is a scan that runs backwards in time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kernelgen import ops, te
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load
from kernelgen._core.ir.walk import rewrite, substitute
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.expression import value_of
from kernelgen._language.tensor.gradients import held_constant, passed_on, rule_of
from kernelgen._language.tensor.producers import Computed, definitions_of, made_by, new_buffer, producers_first
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producer_of, tensor_of
from kernelgen.ops._gradient.slopes import NoSlopeError
from kernelgen.ops._gradient.stages import with_exact_tests
from kernelgen.ops._gradient.terms import Box, box_of, only_if, stage, total

# From the gradients of some tensors to those of others, with the others held constant.
Pull = Callable[[Sequence[tuple[Tensor, Tensor]], Sequence[Tensor]], list[Tensor | None]]


def _as_differentiated(definition: Definition) -> tuple[Definition, bool]:
    """What the rule of a stage in a cell puts in its place, and whether it counts as a constant."""
    make_rule = rule_of(definition.outputs[0])
    if make_rule is None or not (rule := make_rule()).inputs:
        return definition, make_rule is not None
    if rule.backward is not passed_on:
        raise NoSlopeError(f"{definition.outputs[0].name} has a stated gradient, which cannot be followed in a scan.")
    twin = producer_of(rule.inputs[0])
    # A twin of several stages differs only in how it shares out a tie.
    if isinstance(twin, Computed) and set(twin.definition.inputs) <= set(definition.inputs):
        return replace(twin.definition, outputs=definition.outputs), False
    return definition, False


class Unrolled:
    """Once a scan's results are known, its cell is an ordinary function of them, for all steps at once."""

    def __init__(self, op: Recurrence, hold: Callable[[Tensor], None]) -> None:
        """`hold` makes a tensor a constant for this gradient, though not for a gradient of that."""
        self._op, self._steps, self._hold = op, op.outputs[0].shape[0], hold
        self._cell = op.cell(definitions_of(producers_first(list(map(made_by, op.updates)))))
        self._floats = [k for k, output in enumerate(op.outputs) if output.dtype.is_float]
        updates = self._copy_of_cell([self._known_state(k, False) for k in range(len(op.outputs))], False)
        # Each row of a result is a row of one of these, which do not lead back to the scan.
        self.sources = [*(op.inits[k] for k in self._floats), *(buffer_of(updates[k]) for k in self._floats)]

    def backward(self, heads: Sequence[Tensor | None], lead: Box, pull: Pull) -> list[Tensor]:
        """The gradients of `sources`."""
        op, name = self._op, f"{self._op.name}_grad"
        states = [self._known_state(k, True) for k in range(len(op.outputs))]
        updates = self._copy_of_cell(states, True)
        # A scan has time first, and a gradient has it after the leading axes.
        time, *_ = box_of([self._steps])
        rests = [box_of(op.outputs[k].shape[1:]) for k in self._floats]
        as_scan = [{time: self._steps, **lead, **rest} for rest in rests]
        as_gradient = [{**lead, time: self._steps, **rest} for rest in rests]
        later = [
            te.placeholder(list(map(value_of, axes.values())), op.outputs[k].dtype, name)
            for k, axes in zip(self._floats, as_scan, strict=True)
        ]
        seeds = [
            (updates[k], stage(name, axes, Load(buffer_of(state), list(order))))
            for k, state, axes, order in zip(self._floats, later, as_gradient, as_scan, strict=True)
        ]
        carried = pull(seeds, [states[k] for k in self._floats])
        first, steps = [], []
        for k, more, axes, order, rest in zip(self._floats, carried, as_scan, as_gradient, rests, strict=True):
            head, zero = heads[k], make.constant(0, op.outputs[k].dtype)
            own = zero if head is None else Load(buffer_of(head), [*lead, self._mirrored(time), *rest])
            first.append(stage(name, {**axes, time: make.op("min", self._steps, 1)}, own))
            steps.append(stage(name, axes, total([own, zero if more is None else Load(buffer_of(more), list(order))])))
        made = te.scan(first, steps, later, name=name)
        of_init, of_updates = [], []
        for scan, axes, rest in zip(made if isinstance(made, list) else [made], as_gradient, rests, strict=True):
            value = Load(buffer_of(scan), [self._mirrored(time), *lead, *rest])
            of_init.append(stage(name, {**axes, time: op.time.start}, value))
            of_updates.append(stage(name, axes, only_if(make.op("ge", time, op.time.start), value)))
        return of_init + of_updates

    def _mirrored(self, time: Expr) -> Expr:
        return make.op("sub", make.op("sub", self._steps, 1), time)

    def _known_state(self, position: int, is_mirrored: bool) -> Tensor:
        output = self._op.outputs[position]
        axes = box_of(output.shape)
        time, *rest = axes
        known = Load(output, [self._mirrored(time) if is_mirrored else time, *rest])
        state = ops.copy(stage(output.name, axes, known))
        self._hold(state)
        return state

    def _copy_of_cell(self, states: Sequence[Tensor], is_mirrored: bool) -> list[Tensor]:
        """The updates, from other states. Rows that no step needs read nothing."""
        op = self._op
        # The copy of each buffer, and its dimension of time.
        copies = {old: (buffer_of(new), 0) for old, new in zip(op.states, states, strict=True)}
        for own, timing in reversed(self._cell.items()):
            definition, is_constant = _as_differentiated(own)
            running = with_exact_tests(definition).only_where(op.is_running(definition, timing))
            outputs = tuple(new_buffer(old.name, old.dtype, old.shape) for old in definition.outputs)
            copy = self._moved(running, definition.axes[timing.dimension].var, copies, is_mirrored)
            Computed(outputs[0].name, replace(copy, outputs=outputs))
            if is_constant:
                held_constant(tensor_of(outputs[0]))
            copies |= {old: (new, timing.dimension) for old, new in zip(definition.outputs, outputs, strict=True)}
        return [tensor_of(copies[update][0]) for update in op.updates]

    def _moved(
        self, definition: Definition, time: Expr, copies: Mapping[Buffer, tuple[Buffer, int]], is_mirrored: bool
    ) -> Definition:
        def redirect(node: Expr) -> Expr:
            if not isinstance(node, Load) or node.buffer not in copies:
                return node
            copy, dimension = copies[node.buffer]
            flips = (is_mirrored and d == dimension for d in range(len(node.args)))
            return Load(
                copy, [simplify(self._mirrored(i)) if flip else i for i, flip in zip(node.args, flips, strict=True)]
            )

        now = {time: self._mirrored(time)} if is_mirrored else {}
        return definition.map(lambda expr: rewrite(substitute(expr, now), redirect))
