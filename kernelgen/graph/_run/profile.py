"""Where a model's time goes."""

from __future__ import annotations

import functools
import numbers
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kernelgen._core.dtype import Number
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.model import Invoke, Offloaded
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
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        cells = ([f"{text:{side}{n}}" for text, side, n in zip(row, "<<>>>", widths, strict=True)] for row in rows)
        return "\n".join("  ".join(row).rstrip() for row in cells)


def profile(model: Instance, repeat: int) -> ModelProfile:
    if not isinstance(repeat, numbers.Integral) or repeat < 1:
        raise ArgumentError(f"repeat must be a whole number of at least 1, not {repeat!r}.")
    model._fill_inputs()
    model._run()
    model._device.sync()

    def run(step: Sequence[Callable[[], object]]) -> None:
        for action in step:
            action()

    seconds, times = model._device._driver().seconds, [list[float]() for _ in model._steps]
    for _ in range(repeat):
        for step, own in zip(model._steps, times, strict=True):
            own.append(seconds(functools.partial(run, step)))
    calls = zip(model._model.calls, map(statistics.median, times), strict=True)
    return ModelProfile(tuple(_entry(model, call, seconds) for call, seconds in calls))


def _entry(model: Instance, call: Invoke | Offloaded, seconds: float) -> Entry:
    if isinstance(call, Offloaded):
        return Entry(call.label, call.label, _shapes(call.tensors[:-1], call.tensors[-1], model._values), seconds)
    program = model._functions[call.function]._program
    pairs = list(zip(program.params, call.args, strict=True))
    values = {own: model._values[arg] for own, arg in pairs if isinstance(own, Var) and isinstance(arg, Var)}
    inputs = [own for own, arg in pairs if isinstance(own, Buffer) and arg not in (None, *model._model.weights)]
    inputs = [buffer for buffer in inputs if buffer not in program.outputs]
    return Entry(program.name, call.label, _shapes(inputs, program.outputs[0], values), seconds)


def _shapes(inputs: Sequence[Buffer], output: Buffer, values: Mapping[Var, Number]) -> str:
    texts = ["x".join(str(evaluate(n, values)) for n in buffer.shape) or "scalar" for buffer in (*inputs[:1], output)]
    return " -> ".join(texts)
