"""A trace as JSON, which can be replayed on an equal definition in any process.

None of the definition's names is stored. A tensor or a size is its position among what `Schedule.find`
chooses from, and an axis is its position among the results of the steps before.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kernelgen._core.ir.expr import Buffer, Const, Var
from kernelgen._core.ir.operations import MEANINGS
from kernelgen._core.ir.serialize import MALFORMED
from kernelgen._language.schedule.schedule import Schedule, create_schedule, planning_of
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.schedule.trace import AXIS_LISTS, PRIMITIVES, flattened, listed_axes
from kernelgen._language.tensor import promote
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of, thread_axis
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, expr_of, held_node
from kernelgen._language.tensor.stored import CODEC, FORMAT, check_format
from kernelgen._language.tensor.tensor import Operation, Tensor, buffer_of, producer_of, tensor_of
from kernelgen.errors import FormatError

_PLAIN_NODES = ("DType", "Const", "Var", "Op", "Load", "PrimExpr")
# What older tuning logs call some primitives.
_RENAMED = {"_as_matmul": "as_matmul"}
# The options of primitives that only name their results.
_NAMING = ("name", "names", "role")


def trace_to_json(schedule: Schedule, args: Sequence[object] = (), *, with_names: bool = True) -> dict[str, Any]:
    """`args` are those of the build. They matter only if a primitive was given a scalar that nothing else uses."""
    positions = {item: position for position, item in enumerate(planning_of(schedule).findable())}
    known: dict[int, Any] = {
        id(held_node(arg)): {"argument": k} for k, arg in enumerate(args) if isinstance(arg, PrimExpr)
    }
    known |= {id(item): {"find": position} for item, position in positions.items()}
    axes: dict[Axis, int] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [encode(item) for item in value]
        if isinstance(value, Stage):
            return {"stage": positions[plan_of(value).outputs[0]]}
        if isinstance(value, Operation):
            return {"op": positions[producer_of(value).outputs[0]]}
        if isinstance(value, Tensor) and buffer_of(value) in positions:
            return {"tensor": positions[buffer_of(value)]}
        if isinstance(value, IterVar) and (axis_of(value) in axes or value.thread_tag):
            return {"thread": value.thread_tag} if value.thread_tag else {"axis": axes[axis_of(value)]}
        if (number := promote.number(value)) is not None:
            value = number.value if isinstance(number, Const) else number
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, ExprLike) and not isinstance(value, Tensor):
            value = PrimExpr(expr_of(value))
        is_storable = isinstance(value, (float, *CODEC.forms))
        return {"nodes": CODEC.to_json(value, known, keeps_ages=True)} if is_storable else str(value)

    steps, count = [], 0
    for step in planning_of(schedule).trace.steps:
        options = {name: encode(value) for name, value in step.options.items() if with_names or name not in _NAMING}
        steps.append([encode(step.stage), step.action, encode(step.args), options])
        for axis in _axes_in(step.result):
            axes.setdefault(axis, count)
            known.setdefault(id(axis.var), {"axis": count})
            count += 1
    return {"format": FORMAT, "steps": steps}


def replay(
    stored: Mapping[str, Any], outputs: Any, args: Sequence[object] = (), *, allow_code: bool = False
) -> Schedule:
    """A new schedule of `outputs`. A step that does not suit them raises `ScheduleError` or `FormatError`.

    Without `allow_code`, a trace that would put code of its own into a kernel is refused.
    """
    check_format(stored, "trace")
    reader = _Replayer(create_schedule(outputs), args, allow_code)
    try:
        for step in stored["steps"]:
            reader.apply(*step)
    except MALFORMED as error:
        raise FormatError(f"This stored trace is damaged, or is that of another definition: {error!r}") from None
    return reader.schedule


class _Replayer:
    def __init__(self, schedule: Schedule, args: Sequence[Any], allow_code: bool) -> None:
        self.schedule, self._args, self._allow_code = schedule, args, allow_code
        self._axes: list[Axis] = []
        self._findable: list[Buffer | Var] = []

    def apply(self, stage: Any, action: str, args: list[Any], options: Mapping[str, Any]) -> None:
        receiver = self.schedule if stage is None else self._value(stage)
        action = _RENAMED.get(action, action)
        if not isinstance(receiver, Schedule | Stage) or action not in (*AXIS_LISTS, *PRIMITIVES):
            raise ValueError(f"{action!r} is not a primitive")
        if action in AXIS_LISTS:
            self._axes += _axes_in(listed_axes(receiver, action))
            return
        if action == "pragma" and "import" in str([args, options]).lower():
            self._admit_code()
        named = {name: self._value(value) for name, value in options.items()}
        self._axes += _axes_in(getattr(receiver, action)(*self._value(args), **named))

    def _value(self, stored: Any) -> Any:
        if not isinstance(stored, Mapping):
            return [self._value(item) for item in stored] if isinstance(stored, list) else stored
        [(kind, detail)] = stored.items()
        if kind == "nodes":
            if not all(map(_is_plain, detail["nodes"])):
                self._admit_code()
            return CODEC.from_json(detail, self._node)
        if kind in ("axis", "thread"):
            return self._axes[detail].public if kind == "axis" else thread_axis(detail)
        found = self._found(detail)
        if not isinstance(found, Buffer):
            raise TypeError(f"{found.name} is not a tensor")
        stage = self.schedule[tensor_of(found)]
        return {"tensor": tensor_of(found), "stage": stage, "op": stage.op}[kind]

    def _node(self, stored: Mapping[str, int]) -> object:
        if "argument" in stored:
            return held_node(self._args[stored["argument"]])
        return self._axes[stored["axis"]].var if "axis" in stored else self._found(stored["find"])

    def _found(self, position: int) -> Buffer | Var:
        if position >= len(self._findable):
            self._findable = planning_of(self.schedule).findable()
        return self._findable[position]

    def _admit_code(self) -> None:
        if not self._allow_code:
            raise FormatError("This stored trace holds code, such as C source or a tensor intrinsic.")


def _axes_in(result: Any) -> list[Axis]:
    return [axis_of(value) for value in flattened(result) if isinstance(value, IterVar)]


def _is_plain(row: Mapping[str, Any]) -> bool:
    return row["@"] in _PLAIN_NODES and (row["@"] != "Op" or row["name"] in (*MEANINGS, "select", "cast"))
