"""A definition and its schedule as JSON, which is all that a worker is told of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kernelgen._auto.logs.task import outputs_of
from kernelgen._core.dtype import Number
from kernelgen._core.ir.expr import Var
from kernelgen._core.origin import automatic_calls
from kernelgen._core.target.target import Target
from kernelgen._language.schedule.replay import replay, trace_to_json
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.expression import PrimExpr, held_node
from kernelgen._language.tensor.stored import definition_from_json, definition_to_json
from kernelgen._language.tensor.tensor import PlaceholderOp, Tensor

Json = dict[str, Any]


def pack(
    name: str,
    schedule: Schedule | Sequence[Tensor],
    args: Sequence[Any],
    values: Mapping[Var, Number],
    constants: Sequence[int] = (),
) -> Json:
    """The outputs may stand for a schedule. `values` are of the sizes and scalars, and `constants` index `args`."""
    outputs = outputs_of(schedule) if isinstance(schedule, Schedule) else schedule
    return {
        "name": name,
        "definition": definition_to_json(outputs, [*args, *map(PrimExpr, values)]),
        "trace": trace_to_json(schedule, args) if isinstance(schedule, Schedule) else None,
        "values": list(values.values()),
        "constants": list(constants),
    }


class Unpacked:
    def __init__(self, packed: Json) -> None:
        self._packed, self.name = packed, str(packed["name"])
        self.outputs, listed = definition_from_json(packed["definition"])
        count = len(listed) - len(packed["values"])
        self.args: list[Any] = listed[:count]
        variables: list[Any] = [held_node(each) for each in listed[count:] if isinstance(each, PrimExpr)]
        self.values: dict[Var, Number] = dict(zip(variables, packed["values"], strict=True))
        self.constants: list[int] = packed["constants"]

    def schedule(self, target: Target) -> Schedule:
        with target, automatic_calls():
            return replay(self._packed["trace"], self.outputs, self.args, allow_code=True)


def is_computed(arg: object) -> bool:
    return isinstance(arg, Tensor) and not isinstance(arg.op, PlaceholderOp)
