"""A definition that can be tuned, and what its records are filed under."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernelgen._auto.decisions import Decisions
from kernelgen._auto.driver import schedule_automatically
from kernelgen._core.dtype import Number
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.walk import variables
from kernelgen._core.target.target import Target, stated_options
from kernelgen._language.schedule.replay import trace_to_json
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.stored import digest, fingerprint
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen._runtime.devices.device import Device, device

# What names a processor's model in /proc/cpuinfo, on x86 and on Arm.
_MODEL_FIELDS = ("model name", "CPU implementer", "CPU part")


class Key(NamedTuple):
    definition: str
    shapes: str
    target: str
    device: str


@dataclass(frozen=True)
class Task:
    name: str
    outputs: Sequence[Tensor]
    # Those of the build.
    args: Sequence[Any]
    target: Target
    constants: Sequence[Tensor] = ()
    # How often a model runs it, and an estimate of one run, in any unit that the model's tasks share.
    count: int = 1
    cost: float = 1.0
    typical: Mapping[Var, int] = field(default_factory=dict)
    # Where it runs, if that is not the target's own device.
    place: Device | None = None

    @property
    def device(self) -> Device:
        return self.place or device(self.target)

    @property
    def constant_positions(self) -> list[int]:
        return [k for k, arg in enumerate(self.args) if any(arg is constant for constant in self.constants)]

    @property
    def definition(self) -> str:
        return short_digest([fingerprint(self.outputs, self.args), self.constant_positions])

    def schedule(self, decisions: Decisions | None = None) -> Schedule:
        return schedule_automatically(
            list(self.outputs), self.target, typical=self.typical, decisions=decisions, constants=self.constants
        )


def short_digest(stored: object) -> str:
    return digest(stored)[:16]


def outputs_of(schedule: Schedule) -> list[Tensor]:
    return [op.output(0) for op in schedule.outputs]


def schedule_digest(schedule: Schedule, args: Sequence[Any]) -> str:
    """Names do not count, so records stay valid when rules rename their loops."""
    return short_digest([fingerprint(outputs_of(schedule), args), trace_to_json(schedule, args, with_names=False)])


def describe_shapes(args: Sequence[Any], values: Mapping[Var, Number]) -> str:
    def size(extent: Expr) -> str:
        return str(evaluate(extent, values)) if values.keys() >= set(variables(extent)) else "?"

    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    return " ".join(f"{tensor.dtype}[{','.join(map(size, buffer_of(tensor).shape))}]" for tensor in tensors)


def stated_target(target: Target, where: Device) -> Target:
    """A resolved target without what its device told it, so that another machine can resolve it again."""
    told = stated_options(Target.from_device(where)) if where.exist else {}
    options = {name: value for name, value in stated_options(target).items() if name not in ("from_device", "keys")}
    options = {name: value for name, value in options.items() if told.get(name) != value}
    if keys := [key for key in stated_options(target).get("keys", ()) if key not in told.get("keys", ())]:
        options["keys"] = keys
    return Target({"kind": "c" if where.kind == "cpu" else target.kind.name, **dict(sorted(options.items()))})


def describe_device(where: Device) -> str:
    """The same for devices whose times can be compared. Empty for one that is absent."""
    if not where.exist:
        return ""
    name = processor_name() if where.kind == "cpu" else where.device_name
    return f"{name}, {where.multi_processor_count} units"


def processor_name() -> str:
    found: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
        for line in iter(lambda: lines.readline().strip(), ""):
            name, _, value = line.partition(":")
            found[name.strip()] = value.strip()
    model = " ".join(found[name] for name in _MODEL_FIELDS if name in found)
    return model or platform.processor() or platform.machine()
