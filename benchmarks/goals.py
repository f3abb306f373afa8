"""What the project aims at, and whether the rows that were measured reach it."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from benchmarks.results import DEFAULT_STAYS, EAGER, OWN, TUNED, Comparison, Results
from benchmarks.workload import APART

Figure = Callable[[Comparison], float | None]


@dataclass(frozen=True)
class Goal:
    name: str
    limit: float
    # None where no row that it concerns was measured.
    figure: float | None
    # The rows behind the figure.
    source: str
    is_met: bool
    # A format for the limit and the figure.
    unit: str


def _figures(results: Results, figure: Figure, kind: str | None) -> dict[str, float | None]:
    """By row. One that failed has None."""
    rows = [row for row in results.workloads.values() if (row.kind == kind if kind else row.kind not in APART)]
    return {row.name: None if row.failure else figure(row) for row in rows if row.failure or figure(row) is not None}


def _goal(name: str, limit: float, figures: Mapping[str, float | None], pick: str, unit: str) -> Goal:
    known = {row: figure for row, figure in figures.items() if figure is not None}
    failed = [f"{row} failed" for row in figures if row not in known]
    if not known:
        return Goal(name, limit, None, ", ".join(failed), False, unit)
    if pick == "mean":
        figure, source = statistics.geometric_mean(known.values()), f"{len(known)} rows"
    else:
        source = (max if pick == "most" else min)(known, key=known.__getitem__)
        figure = known[source]
    is_met = not failed and (figure <= limit if pick == "most" else figure >= limit)
    return Goal(name, limit, figure, ", ".join([source, *failed]), is_met, unit)


def _teraflops(row: Comparison) -> float:
    return row.operations / row.timings[OWN].median / 1e12


def goals(results: Results) -> Iterator[Goal]:
    def goal(
        name: str, limit: float, figure: Figure, kind: str | None = None, pick: str = "least", unit: str = "{:.2f}x"
    ) -> Goal:
        return _goal(name, limit, _figures(results, figure, kind), pick, unit)

    roofline = results.roofline

    def share_of_copy(row: Comparison) -> float | None:
        return row.bytes / row.timings[OWN].median / roofline.bandwidths[-1].copy if roofline else None

    if results.is_gpu:
        # Elsewhere PyTorch runs on the CPU.
        has_cublas = "TF32 off" in results.contestants.get("PyTorch", "")
        cublas = partial(Comparison.speedup, peers=("PyTorch",) if has_cublas else ())
        yield goal("Memory-bound rows, of copy bandwidth", 0.85, share_of_copy, "memory", unit="{:.0%}")
        yield goal("The fused chain, of copy bandwidth", 0.85, share_of_copy, "chain", unit="{:.0%}")
        yield goal("Large float32 matmuls, against cuBLAS", 0.8, cublas, "large matmul")
        yield goal("The float16 matmul, against cuBLAS", 0.6, cublas, "half matmul")
        if any(row.kind == "half attention" for row in results.workloads.values()):
            yield goal("float16 attention, in TFLOP/s", 300, _teraflops, "half attention", unit="{:.0f}")
    else:
        share = roofline.share if roofline else lambda row: None
        yield goal("Geometric mean", 1.0, Comparison.speedup, pick="mean")
        yield goal("Worst row", 0.7, Comparison.speedup)
        yield goal("Large matmuls", 0.9, Comparison.speedup, "large matmul")
        yield goal("The fused chain", 3.0, partial(Comparison.speedup, peers=EAGER), "chain")
        kinds = {row.kind for row in results.workloads.values()}
        over_torch = partial(Comparison.speedup, peers=("PyTorch",))
        if "backward" in kinds:
            yield goal("Backward passes, against PyTorch", 0.7, over_torch, "backward")
        if "narrow" in kinds:
            yield goal("int8 and bfloat16, against PyTorch", 0.9, over_torch, "narrow")
            yield goal("Aim: int8 and bfloat16, against the fastest peer", 1.1, Comparison.speedup, "narrow")
        if "small weights" in kinds:
            yield goal("Small weights, of read bandwidth", 0.8, share, "small weights", unit="{:.0%}")
            yield goal(
                "Small weights, of a plain read beside them",
                0.8,
                Comparison.share_of_plain_read,
                "small weights",
                unit="{:.0%}",
            )
        yield goal("Aim: geometric mean", 1.5, Comparison.speedup, pick="mean")
        yield goal("Aim: geometric mean, of the roofline", 0.9, share, pick="mean", unit="{:.0%}")
    if any(row.kind == "program" for row in results.workloads.values()):
        if not results.is_gpu:
            yield goal("Scientific programs, geometric mean", 1.5, Comparison.speedup, "program", "mean")
        yield goal("Scientific programs, slowest first call", 5.0, _first_call, "program", "most", "{:.2f} s")
    if TUNED in results.contestants:
        yield goal("Gain from tuning, geometric mean", 1.15, _tuning_gain, pick="mean")
        yield goal("Gain from tuning, worst row", 1.0, _tuning_gain)
    yield goal("Slowest first call", 2.0, _first_call, pick="most", unit="{:.2f} s")
    # These have no operand to pack. Partial sums are a small fraction of their data.
    for name, kind in (("memory-bound rows", "memory"), ("the fused chain", "chain")):
        yield goal(f"Workspaces of {name}, of their data", 0.01, _workspace_share, kind, "most", "{:.1%}")


def model_goals(results: Results) -> Iterator[Goal]:
    def goal(name: str, limit: float, figure: Figure, pick: str, unit: str) -> Goal:
        return _goal(name, limit, _figures(results, figure, "model"), pick, unit)

    def over_torch(row: Comparison) -> float | None:
        return row.speedup(("PyTorch",)) if "resnet" in row.name else None

    def memory_share(row: Comparison) -> float | None:
        return row.peak_memory / (2 * row.weights + 200e6) if row.peak_memory and row.weights else None

    def quantized(row: Comparison) -> float | None:
        return row.speedup() if "int8" in row.name else None

    yield goal("ResNet-18, against PyTorch", 1.0, over_torch, "least", "{:.2f}x")
    yield goal("Models, against the fastest peer", 0.7, Comparison.speedup, "least", "{:.2f}x")
    yield goal("Quantised models, against the fastest peer", 0.9, quantized, "least", "{:.2f}x")
    yield goal("Aim: models, against the fastest peer", 1.0, Comparison.speedup, "least", "{:.2f}x")
    yield goal("Slowest cold build", 60.0, _first_call, "most", "{:.1f} s")
    yield goal("Slowest warm build", 5.0, lambda row: row.warm_call, "most", "{:.1f} s")
    yield goal("Peak memory, of twice the weights and 200 MB", 1.0, memory_share, "most", "{:.0%}")


def _first_call(row: Comparison) -> float | None:
    return row.first_call


def _tuning_gain(row: Comparison) -> float | None:
    """Where the default stays, both columns time one kernel, and differ only by noise."""
    return 1.0 if row.notes.get(TUNED) == DEFAULT_STAYS else row.speedup((OWN,), TUNED)


def _workspace_share(row: Comparison) -> float:
    return sum(size for _, size in row.workspaces) / row.bytes
