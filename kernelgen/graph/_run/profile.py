"""Where a model's time goes."""

from __future__ import annotations

import numbers
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelgen._core.dtype import Number
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.model import Invoke, Offloaded
from kernelgen._core.printable import table
from kernelgen._runtime.calls.in_python import PythonProgram
from kernelgen.errors import ArgumentError
from kernelgen.graph._run.instance import Instance


@dataclass(frozen=True)
class Entry:
    # The function, which calls that are alike share, or a library's pattern.
    name: str
    operators: str
    # Of the first input and of the output.
    shapes: str
    seconds: float


@dataclass(frozen=True)
class ModelProfile:
    """`calls` has an entry for each fused kernel, in order. It prints with a row for each function, slowest first."""

    calls: tuple[Entry, ...]

    @property
    def seconds(self) -> float:
        return sum(entry.seconds for entry in self.calls)

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[float]] = {}
        for entry in self.calls:
            groups.setdefault((entry.name, entry.shapes), []).append(entry.seconds)
        rows = [("Kernel", "Shapes", "Calls", "ms", "Share")]
        for key, times in sorted([*groups.items()], key=lambda group: -sum(group[1])):
            rows.append((*key, str(len(times)), f"{sum(times) * 1e3:.3f}", f"{sum(times) / (self.seconds or 1):.1%}"))
        rows.append(("Total", "", str(len(self.calls)), f"{self.seconds * 1e3:.3f}", ""))
        return table(rows, "<<>>>")


def profile(model: Instance, repeat: int) -> ModelProfile:
    if not isinstance(repeat, numbers.Integral) or repeat < 1:
        raise ArgumentError(f"repeat must be a whole number of at least 1, not {repeat!r}.")
    model._fill_inputs()
    model._run()
    model._device.sync()

    bound, seconds, times = model._bound, model._device._driver().seconds, [list[float]() for _ in model._model.calls]
    assert bound is not None
    executor = bound.executor
    pausing = PythonProgram(executor.python.host, model._device.kind, pauses=True)
    in_steps = executor.bind(bound.shapes, (), model._offload, pausing)
    assert in_steps is not None
    prepared, scratch_bytes = in_steps

    def time_each(*slots: object) -> None:
        steps = prepared.launches(*slots)
        for own in times:
            own.append(seconds(steps.__next__))

    for _ in range(repeat + 1):  # in the first, libraries prepare their regions
        executor.run(time_each, scratch_bytes, model._scratch, *model._slots)
    sizes = {rule.var: size for rule, size in zip(model._model.interface.sizes, bound.sizes, strict=True)}
    calls = zip(model._model.calls, times, strict=True)
    return ModelProfile(tuple(_entry(model, call, sizes, statistics.median(own[1:])) for call, own in calls))


def _entry(model: Instance, call: Invoke | Offloaded, sizes: Mapping[Var, Number], seconds: float) -> Entry:
    if isinstance(call, Offloaded):
        return Entry(call.label, call.label, _shapes(call.tensors[:-1], call.tensors[-1], sizes), seconds)
    program = model._function._artifacts[call.function].default.program
    pairs = list(zip(program.params, call.args, strict=True))
    values = {own: sizes[arg] for own, arg in pairs if isinstance(own, Var) and isinstance(arg, Var)}
    inputs = [own for own, arg in pairs if isinstance(own, Buffer) and arg not in (None, *model._model.weights)]
    inputs = [buffer for buffer in inputs if buffer not in program.outputs]
    return Entry(program.name, call.label, _shapes(inputs, program.outputs[0], values), seconds)


def _shapes(inputs: Sequence[Buffer], output: Buffer, values: Mapping[Var, Number]) -> str:
    texts = ["x".join(str(evaluate(n, values)) for n in buffer.shape) or "scalar" for buffer in (*inputs[:1], output)]
    return " -> ".join(texts)
