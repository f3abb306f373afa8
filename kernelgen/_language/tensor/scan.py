"""`te.scan`: a tensor whose rows are computed one after another, each from those before it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernelgen._core.origin import user_origin
from kernelgen._language.tensor.axis import IterVar
from kernelgen._language.tensor.declare import current_tag
from kernelgen._language.tensor.one_or_many import as_list, one_or_list
from kernelgen._language.tensor.producers import Computed, definitions_of
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import (
    ComputeOp,
    Operation,
    PlaceholderOp,
    Tensor,
    buffer_of,
    outputs_of,
    producers_behind,
    tensor_of,
)
from kernelgen.errors import DefinitionError


class ScanOp(Operation, record=Recurrence):
    """Each output starts with the rows of an `init`; row `t` after them is row `t` of an `update`."""

    _producer: Recurrence

    def __init__(self, producer: Recurrence) -> None:
        super().__init__(producer)
        self.init, self.update, self.state_placeholder = (
            list(map(tensor_of, buffers)) for buffers in (producer.inits, producer.updates, producer.states)
        )

    @property
    def scan_axis(self) -> IterVar:
        """The axis that counts the steps."""
        return self._producer.time.public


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
            rule = "The state of a scan is a te.placeholder, and its update a te.compute."
            raise DefinitionError(origin.explain(rule, f"The state is {state.op!r}, and the update {step.op!r}."))
        expected = [(states[0].shape[0], *state.shape[1:])] * 2 + [(inits[0].shape[0], *state.shape[1:])]
        for tensor, shape in zip((state, step, first), expected, strict=True):
            if tensor.shape != shape or tensor.dtype != state.dtype:
                rule = f"{tensor.name} is {tensor.dtype}{list(tensor.shape)}, but must be {state.dtype}{list(shape)}."
                raise DefinitionError(origin.explain(rule))
    first, later, state = (list(map(buffer_of, each)) for each in (inits, updates, states))
    recurrence = Recurrence(str(name), first, later, state, origin)
    recurrence.tag, recurrence.attrs = tag or current_tag(), dict(attrs or {})
    behind = producers_behind(updates)
    for whole in (each for each in behind if not isinstance(each, Computed) and set(each.inputs) & set(state)):
        rule = f"{whole.name} takes the state of {name} as a whole, but a step reads only earlier rows."
        raise DefinitionError(whole.origin.explain(rule, "Use te.loop for steps that are more than a te.compute."))
    for definition, timing in recurrence.cell(definitions_of(behind)).items():
        recurrence.check_reads_the_past(definition, timing)
    return one_or_list(outputs_of(recurrence))
