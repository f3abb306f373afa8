"""Walks from some outputs back to some inputs, and gives each tensor on the way its gradient."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgen import ops, te
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load
from kernelgen._core.ir.walk import sources_first, variables
from kernelgen._language.tensor.control import Loop
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.gradients import Rule, rule_of
from kernelgen._language.tensor.one_or_many import as_list
from kernelgen._language.tensor.producers import Computed, Producer, made_by
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import (
    Tensor,
    buffer_of,
    producer_of,
    producers_behind,
    tensor_of,
)
from kernelgen._language.tensor.update import Update
from kernelgen._language.tensor.whole import Whole, as_tensor
from kernelgen._language.tensor.wording import counted, shown
from kernelgen.errors import DefinitionError
from kernelgen.ops._call import OpCall
from kernelgen.ops._gradient.copies import through_copies
from kernelgen.ops._gradient.gathering import gathered
from kernelgen.ops._gradient.reducers import restated
from kernelgen.ops._gradient.scans import Unrolled
from kernelgen.ops._gradient.slopes import THROUGH_COMPLEX, NoSlopeError, varying_reads
from kernelgen.ops._gradient.stages import terms_of
from kernelgen.ops._gradient.symmetries import shortcut
from kernelgen.ops._gradient.terms import Box, Term, box_of, stage, total, widened
from kernelgen.ops._gradient.updates import rule_of_update
from kernelgen.ops._sizes import shape_of

_REMEDY = "State its gradient with te.custom_gradient, or make it a constant with te.stop_gradient."

Heads = Sequence[Tensor | None]
Parts = Iterable[tuple[Buffer, Tensor | Term]]


@dataclass(frozen=True, eq=False)
class _Pullback:
    """How the gradients of some tensors reach their sources, of which only some may be wanted."""

    outputs: Sequence[Buffer]
    sources: Sequence[Buffer]
    backward: Callable[[Heads, Container[Buffer]], Parts]
    # What the gradient follows from, if that is a definition.
    definition: Definition | None = None


def gradient(output: Any, inputs: Any, head: Any) -> list[Tensor]:
    call = OpCall("gradient")
    outputs, sources = (_floats(call, given, role) for given, role in ((output, "output"), (inputs, "input")))
    heads = [*head] if isinstance(output, list | tuple) and isinstance(head, list | tuple) else [head] * len(outputs)
    if not outputs or len(heads) != len(outputs):
        call.refuse(f"There are {len(outputs)} outputs and {len(heads)} heads. Give one or more, and a head for each.")
    tensors = [
        _identity(each) if given is None else call.tensor(given) for each, given in zip(outputs, heads, strict=True)
    ]
    prefix = shape_of(tensors[0])[: max(tensors[0].ndim - outputs[0].ndim, 0)]
    seeds = [
        (each, _fitted(call, given, prefix, each, "The head")) for each, given in zip(outputs, tensors, strict=True)
    ]
    old = producers_behind((*outputs, *sources, *tensors))
    found = _Reverse(box_of(buffer_of(tensors[0]).shape[: len(prefix)])).pull(seeds, sources)
    results: list[Tensor] = []
    for source, each in zip(sources, found, strict=True):
        result = ops.zeros([*prefix, *shape_of(source)], source.dtype) if each is None else each
        if producer_of(result) in old or result in results:
            result = ops.copy(result)
        # A build may leave out the stages that were differentiated, and their rules for sizes hold all the same.
        rules = (rule for op in (*old, producer_of(call.guard(result))) for rule in op.requirements)
        producer_of(result).requirements = tuple(dict.fromkeys(rules))
        results.append(result)
    return results


def _floats(call: OpCall, given: Any, role: str) -> list[Tensor]:
    listed = as_list(given)
    for each in listed:
        if not isinstance(each, Whole):
            call.refuse(
                f"An {role} must be a tensor, not {shown(each)}.", "A tensor of the shape () can stand for a scalar."
            )
        dtype = buffer_of(as_tensor(each)).dtype
        if not dtype.is_float or dtype.lanes > 1:
            call.refuse(f"The {role} {each.name} is {dtype}, and only tensors of scalar floats have gradients.")
    return [as_tensor(each) for each in listed]


def _identity(output: Tensor) -> Tensor:
    def element(*i: Any) -> Any:
        return te.all(*(a.equal(b) for a, b in zip(i, i[output.ndim :], strict=False))).astype(output.dtype)

    identity: Tensor = te.compute([*output.shape, *output.shape], element, name="identity")
    return identity


def _fitted(call: OpCall, given: Tensor, prefix: Sequence[Any], tensor: Tensor, what: str) -> Tensor:
    """A gradient of `tensor`, with exactly its sizes and type."""
    shape = (*prefix, *shape_of(tensor))
    if given.ndim != len(shape):
        call.refuse(f"{what} has the shape {given.shape}, but must have {shape} to go with {tensor.name}.")
    for own, size in zip(shape_of(given), shape, strict=True):
        call.require(own, "eq", size, f"{what} has a size of {{0}} where {tensor.name} has {{1}}.")
    if given.dtype == tensor.dtype and given.shape == shape:
        return given
    return call.compute(shape, lambda *i: given(*i).astype(tensor.dtype), given.name)


@contextlib.contextmanager
def _blaming(op: Producer) -> Iterator[None]:
    try:
        yield
    except NoSlopeError as error:
        raise DefinitionError(op.origin.explain(str(error), _REMEDY)) from None


class _Reverse:
    def __init__(self, lead: Box) -> None:
        self._lead = lead
        self._steps: dict[object, _Pullback] = {}
        self._inputs: set[Buffer] = set()

    def pull(self, seeds: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradient of each input, or None where it is zero."""
        outputs, wanted = [buffer_of(output) for output, _ in seeds], {buffer_of(tensor) for tensor in inputs}
        self._inputs |= wanted
        order = self._sources_first(outputs)
        for step in order:
            if not wanted.isdisjoint(step.sources):
                wanted.update(step.outputs)
        parts: dict[Buffer, list[Tensor | Term]] = collections.defaultdict(list)
        for output, head in seeds:
            parts[buffer_of(output)].append(head)
        found: dict[Buffer, Tensor | None] = {}
        for position, step in reversed(list(enumerate(order, 1))):
            for buffer in filter(wanted.__contains__, step.outputs):
                own: Sequence[Tensor | Term] = parts.pop(buffer, [])
                if _is_statistic(step, own):
                    terms = shortcut(buffer, order[position:], outputs, found, self._lead)
                    own = own if terms is None else terms
                found[buffer] = self._sum(buffer, own)
            heads = [found.get(output) for output in step.outputs]
            if any(head is not None for head in heads) and not wanted.isdisjoint(step.sources):
                with _blaming(made_by(step.outputs[0])):
                    for source, part in step.backward(heads, wanted):
                        parts[source].append(part)
        return [found.get(buffer_of(tensor)) for tensor in inputs]

    def _sum(self, buffer: Buffer, parts: Sequence[Tensor | Term]) -> Tensor | None:
        call, targets = OpCall(f"{buffer.name}_grad"), box_of([*self._lead.values(), *buffer.shape])
        values: list[Expr] = []
        for part in parts:
            value = gathered(call, part, targets) if isinstance(part, Term) else Load(buffer_of(part), list(targets))
            if not (isinstance(value, Const) and value.value == 0):
                values.append(value)
        if not values:
            return None
        value = total(list(map(widened, values))) if len(values) > 1 else values[0]
        return stage(call.name, targets, make.cast(value, buffer.dtype))

    def _sources_first(self, outputs: Sequence[Buffer]) -> list[_Pullback]:
        def sources(step: _Pullback) -> list[_Pullback]:
            return [self._step(source) for source in step.sources if source.dtype.is_inexact][::-1]

        return sources_first([self._step(output) for output in outputs][::-1], sources)

    def _step(self, buffer: Buffer) -> _Pullback:
        make_rule = rule_of(buffer)
        key = made_by(buffer) if make_rule is None else buffer
        if key not in self._steps:
            self._steps[key] = (
                self._of_operation(made_by(buffer))
                if make_rule is None
                else self._of_rule(tensor_of(buffer), make_rule())
            )
        return self._steps[key]

    def _is_plain(self, buffer: Buffer) -> bool:
        """Whether nothing would miss its gradient, or has given it a rule."""
        return buffer not in self._inputs and rule_of(buffer) is None

    def _hold(self, tensor: Tensor) -> None:
        self._inputs.add(buffer_of(tensor))
        self._steps[producer_of(tensor)] = _Pullback([buffer_of(tensor)], [], lambda heads, wanted: [])

    def _of_rule(self, tensor: Tensor, rule: Rule) -> _Pullback:
        def backward(heads: Heads, wanted: Container[Buffer]) -> Parts:
            assert heads[0] is not None
            call, given = OpCall(f"the gradient of {tensor.name}"), rule.backward(heads[0])
            results = as_list(given)
            if len(results) != len(rule.inputs):
                call.refuse(
                    f"backward gives {counted(len(results), 'gradient')} for {counted(len(rule.inputs), 'input')}."
                )
            prefix = shape_of(heads[0])[: len(self._lead)]
            for source, result in zip(rule.inputs, results, strict=True):
                if result is not None and buffer_of(source) in wanted:
                    yield buffer_of(source), _fitted(call, call.tensor(result), prefix, source, "What backward gives")

        return _Pullback([buffer_of(tensor)], [buffer_of(source) for source in rule.inputs], backward)

    def _of_operation(self, op: Producer) -> _Pullback:
        outputs = op.outputs
        if any(output.dtype.is_complex for output in outputs):
            return _Pullback(outputs, op.inputs, _refusal(THROUGH_COMPLEX))
        if isinstance(op, Recurrence):
            try:
                scan = Unrolled(op, self._hold)
            except NoSlopeError as error:
                return _Pullback(outputs, op.inputs, _refusal(str(error)))
            return _Pullback(
                outputs,
                scan.sources,
                lambda heads, _: zip(scan.sources, scan.backward(heads, self._lead, self.pull), strict=True),
            )
        if isinstance(op, Update):
            return self._of_rule(tensor_of(outputs[0]), rule_of_update(op))
        if not isinstance(op, Computed):
            kind = "a loop or a branch" if isinstance(op, Loop) else "imperative code"
            return _Pullback(outputs, op.inputs, _refusal(f"{op.name} is {kind}, which has no gradient of its own."))
        definition = op.definition
        try:
            equals = restated(definition)
        except NoSlopeError as error:
            return _Pullback(outputs, varying_reads(definition.values), _refusal(str(error)))
        if equals is None:
            direct = through_copies(definition, self._is_plain) if definition.reduction else definition
            return _Pullback(
                outputs,
                varying_reads(direct.values),
                lambda heads, wanted: terms_of(direct, heads, self._lead, wanted),
                direct,
            )
        sources = [buffer_of(tensor) for tensor in equals]
        return _Pullback(
            outputs, sources, lambda heads, _: [(b, h) for b, h in zip(sources, heads, strict=True) if h is not None]
        )


def _is_statistic(step: _Pullback, parts: Sequence[Tensor | Term]) -> bool:
    """Whether a tensor with these parts of a gradient is a reduction, or is broadcast."""
    terms = [part for part in parts if isinstance(part, Term)]
    is_broadcast = any(
        extent is not make.ONE and var not in variables(*term.indices)
        for term in terms
        for var, extent in term.box.items()
    )
    return bool(terms) and (is_broadcast or bool(step.definition and step.definition.reduction))


def _refusal(reason: str) -> Callable[[Heads, Container[Buffer]], Parts]:
    def backward(heads: Heads, wanted: Container[Buffer]) -> Parts:
        raise NoSlopeError(reason)

    return backward
