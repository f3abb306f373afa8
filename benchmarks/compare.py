"""Runs one workload on every contestant: results first, then times."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.contestants import Contestant, Prepared, PyTorch
from benchmarks.results import COMPILED, OWN, Comparison
from benchmarks.roofline import plain_reads
from benchmarks.timing import interleave
from benchmarks.workload import Array, BenchmarkError, Workload

# Of the largest expected value. float32 sums of a few thousand terms stay inside it; TF32 and float16 do not.
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 8e-3, "uint8": 0.0, "int32": 0.0, "int64": 0.0}
TOLERANCES |= {"float64": 1e-9, "complex128": 1e-9}
TRIALS = 3
# A wrong result or a failure costs these their cell, and anyone else the row.
OTHER_COMPILERS = ("Halide", "tinygrad", COMPILED, "Numba", "OpenVINO")


def check(who: str, actual: Any, expected: Any, scale: float = 0.0, slack: float = 0.0) -> None:
    """Of an array, or of a list of them, which must have the expected types too."""
    if isinstance(expected, list):
        if (types := [one.dtype.name for one in actual]) != [one.dtype.name for one in expected]:
            raise BenchmarkError(f"{who} has arrays of {', '.join(types)}, which are not those expected")
        for k, pair in enumerate(zip(actual, expected, strict=True)):
            check(f"{who}, in array {k},", *pair)
        return
    if actual.shape != expected.shape:
        raise BenchmarkError(f"{who} has the shape {actual.shape}, and not {expected.shape}")
    allowed = TOLERANCES[actual.dtype.name] * max(np.abs(expected).max(), scale) + slack
    wrong = ~(np.abs(actual - expected) <= allowed)  # NaN counts as wrong.
    if wrong.any():
        raise BenchmarkError(f"{who} is wrong in {wrong.sum()} of {wrong.size} elements")


def fastest(candidates: Sequence[Prepared]) -> Prepared:
    if len(candidates) == 1:
        return candidates[0]
    samplers = [candidate.sampler() for candidate in candidates]
    trials = np.array([[sample() for sample in samplers] for _ in range(TRIALS)])
    return candidates[int(trials.min(axis=0).argmin())]


def unmeasured(workload: Workload) -> Comparison:
    *read, written = workload.sizes
    return Comparison(workload.name, workload.kind, workload.dtype, workload.operations, sum(read), written)


def _right_ways(
    contestant: Contestant, workload: Workload, arrays: Sequence[Array], expected: Array, notes: dict[str, str]
) -> Iterator[Prepared]:
    def leave_out(error: BenchmarkError, note: str, detail: str = "") -> None:
        # cuDNN chooses its method by timing, and some methods are less exact.
        if contestant.name not in OTHER_COMPILERS and not (isinstance(contestant, PyTorch) and contestant.clock):
            raise error
        print(f"Left out: {error} {detail}", file=sys.stderr)
        notes[contestant.name] = note

    try:
        candidates = list(contestant.prepare(workload, arrays))
    except BenchmarkError as error:
        return leave_out(error, "failed")
    for candidate in candidates:
        try:
            actual, slack = candidate.first_result(), workload.slack(arrays[:-1], expected)
            check(f"{contestant.name}'s {workload.name}", actual, expected, workload.scale, slack)
        except BenchmarkError as error:
            leave_out(error, "wrong", candidate.note)
        else:
            yield candidate


def compare(workload: Workload, contestants: Sequence[Contestant], rounds: int) -> Comparison:
    arrays = workload.arrays()
    expected = workload.reference(arrays[:-1])
    row, chosen = unmeasured(workload), {}
    for contestant in contestants:
        if candidates := list(_right_ways(contestant, workload, arrays, expected, row.notes)):
            best = chosen[contestant.name] = fastest(candidates)
            row.notes[contestant.name] = best.note
            if contestant.name == OWN:
                row.workspaces, row.sets = list(best.workspaces), best.sets
    samplers = {name: each.sampler() for name, each in chosen.items()}
    reads = plain_reads(row.bytes_read * row.sets) if workload.kind == "small weights" else {}
    row.timings = interleave(samplers | reads, rounds, pauses=not all(each.clock for each in chosen.values()))
    row.plain_read = min((row.timings.pop(name).median / row.sets for name in reads), default=None)
    return row
