"""What a run found, for people."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelgen._auto.logs.log import Record
from kernelgen._core.extras import need
from kernelgen._core.files import PathLike, replacing, reporting
from kernelgen._language.schedule.schedule import Schedule
from kernelgen.errors import ArgumentError
from kernelgen.tune._writer import append, opened

# These were never compiled, and do not count toward `trials=`.
DROPPED = ("refused", "duplicate")
_MOST_PLOTTED = 10


@dataclass(frozen=True)
class Trial:
    """One candidate, and what became of it."""

    kernel: str
    knobs: Mapping[str, int | str]
    # "ok", "refused", "duplicate", "compile error", "wrong", "crash", "timeout", "error" or "lost".
    outcome: str
    detail: str
    seconds: float | None
    # Over the default, from a few samples. The best of many such is flattered by noise.
    speedup: float | None
    # Whether it was read from the log.
    is_resumed: bool


@dataclass(frozen=True)
class KernelResult:
    """What tuning found for one kernel."""

    name: str
    # How often a model runs it.
    count: int
    # The winner, with the arguments of its build.
    schedule: Schedule
    args: list[Any]
    knobs: Mapping[str, int | str]
    # Both from the final. The speed-up is exactly 1 where the default stays.
    seconds: float
    speedup: float
    # False for a definition that NumPy cannot evaluate, whose candidates were only compared with the default.
    is_checked_by_definition: bool
    _choice: Record = field(repr=False)


@dataclass(frozen=True, repr=False)
class Result:
    """Print it for a summary."""

    kernels: list[KernelResult]
    trials: list[Trial]
    device: str
    elapsed: float
    # How many of a model's kernels were not timed.
    untimed: int = 0

    @property
    def speedup(self) -> float:
        """Over the default, of the kernels that were timed together."""
        times = [kernel.count * kernel.seconds for kernel in self.kernels]
        return sum(time * kernel.speedup for time, kernel in zip(times, self.kernels, strict=True)) / sum(times)

    @property
    def failures(self) -> Counter[str]:
        """How many candidates have no time, by cause."""
        return Counter(trial.outcome for trial in self.trials if trial.outcome != "ok")

    @property
    def best(self) -> KernelResult:
        """The winner for a function or a template."""
        if len(self.kernels) + self.untimed > 1:
            raise ArgumentError("A model has a winner for each of its kernels. They are in .kernels.")
        return self.kernels[0]

    def as_python(self) -> str:
        """The winners, as schedule calls."""
        if len(self.kernels) == 1:
            return self.kernels[0].schedule.as_python()
        return "\n".join(f"# {kernel.name!a}\n{kernel.schedule.as_python()}" for kernel in self.kernels)

    def save(self, log: PathLike) -> None:
        """Appends the winners to a log, for a run that was given none."""
        append(opened(log).path, [kernel._choice for kernel in self.kernels])

    def plot(self, path: PathLike | None = None) -> Any:
        """A Matplotlib figure of each trial's speed-up and the best so far. It is also saved, given a path."""
        figure = need("matplotlib.figure", "tune", "A plot").Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.axhline(1, color="gray", linewidth=0.8)
        for kernel in sorted(self.kernels, key=lambda each: -each.count * each.seconds)[:_MOST_PLOTTED]:
            speedups = [t.speedup or 0 for t in self.trials if t.kernel == kernel.name and t.outcome not in DROPPED]
            numbers, label = range(1, len(speedups) + 1), f"{kernel.name}: {kernel.speedup:.2f}x in the final"
            best = list(itertools.accumulate(speedups, max))
            [line] = axes.step(numbers, best, where="post", label=label.replace("$", r"\$").lstrip("_"))
            axes.scatter(numbers, speedups, s=10, color=line.get_color(), alpha=0.6)
        axes.set(xlabel="Trial (a failure is at 0)", ylabel="Speed-up over the default")
        axes.legend()
        if path is not None:
            with reporting(f"The plot cannot be saved as {path}"), replacing(Path(path)) as partial:
                figure.savefig(partial, format=Path(path).suffix[1:] or "png")
        return figure

    def __repr__(self) -> str:
        counted = [trial for trial in self.trials if trial.outcome not in DROPPED]
        resumed = sum(trial.is_resumed for trial in counted)
        earlier = f", {resumed} of them from the log," * bool(resumed)
        lines = [f"{len(counted)} trials{earlier} in {self.elapsed:.0f} s on {self.device}."]
        defaults = {trial.kernel: trial for trial in reversed(self.trials)}
        lines += [_describe_kernel(kernel, defaults[kernel.name].outcome == "ok") for kernel in self.kernels]
        if len(self.kernels) > 1 or self.untimed:
            lines.append(f"Together: {self.speedup:.2f}x. {self.untimed} other kernels were not timed.")
        return "\n".join([*lines, *describe_failures(self.trials)])


def describe_failures(trials: Sequence[Trial]) -> list[str]:
    """A line for each cause, with its first message."""
    lines = []
    for outcome, count in Counter(trial.outcome for trial in trials if trial.outcome != "ok").most_common():
        detail = next((trial.detail for trial in trials if trial.outcome == outcome and trial.detail), "")
        lines.append(f"  {count} {outcome}{': ' * bool(detail)}{' '.join(detail.split())[:400]}")
    return ["Not timed:", *lines] if lines else []


def _describe_kernel(kernel: KernelResult, has_default: bool) -> str:
    def shown(seconds: float) -> str:
        return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.4g} us"

    name = kernel.name + f" ({kernel.count} times)" * (kernel.count > 1)
    caveat = " NumPy cannot evaluate it, so candidates were checked against the default."
    caveat *= not kernel.is_checked_by_definition
    caveat += " The first candidate that worked stands in for the default, which failed." * (not has_default)
    if kernel.speedup == 1:
        return f"{name}: the default stays, at {shown(kernel.seconds)}.{caveat}"
    before = shown(kernel.seconds * kernel.speedup)
    return f"{name}: {kernel.speedup:.2f}x, from {before} to {shown(kernel.seconds)}.{caveat}"
