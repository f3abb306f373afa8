"""Runs one workload on every contestant: results first, then times."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.contestants import Contestant, Prepared
from benchmarks.results import OWN, Comparison
from benchmarks.timing import batched, interleave
from benchmarks.workload import Array, BenchmarkError, Workload

# Of the largest expected value. float32 sums of a few thousand terms stay inside it; TF32 and float16 do not.
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "uint8": 0.0}
TRIALS = 3
# A wrong result costs these their cell, and anyone else the row.
OTHER_COMPILERS = ("Halide", "tinygrad")


def check(who: str, actual: Array, expected: Array, scale: float = 0.0) -> None:
    if actual.shape != expected.shape:
        raise BenchmarkError(f"{who} has the shape {actual.shape}, and not {expected.shape}")
    allowed = TOLERANCES[actual.dtype.name] * max(np.abs(expected).max(), scale)
    wrong = ~(np.abs(actual - expected) <= allowed)  # NaN counts as wrong.
    if wrong.any():
        raise BenchmarkError(f"{who} is wrong in {wrong.sum()} of {wrong.size} elements")


def fastest(candidates: Sequence[Prepared]) -> Prepared:
    if len(candidates) == 1:
        return candidates[0]
    samplers = [batched(candidate.call, candidate.wait) for candidate in candidates]
    trials = np.array([[sample() for sample in samplers] for _ in range(TRIALS)])
    return candidates[int(trials.min(axis=0).argmin())]


def unmeasured(workload: Workload) -> Comparison:
    read, written = workload.bytes_in(*workload.inputs), workload.bytes_in(workload.output)
    return Comparison(workload.name, workload.kind, workload.dtype, workload.operations, read, written)


def compare(workload: Workload, contestants: Sequence[Contestant], rounds: int) -> Comparison:
    arrays = workload.arrays()
    expected = workload.reference(arrays[:-1])
    row, samplers = unmeasured(workload), {}
    for contestant in contestants:
        candidates = []
        for candidate in contestant.prepare(workload, arrays):
            try:
                check(f"{contestant.name}'s {workload.name}", candidate.first_result(), expected, workload.scale)
                candidates.append(candidate)
            except BenchmarkError as error:
                if contestant.name not in OTHER_COMPILERS:
                    raise
                print(f"Left out: {error} {candidate.note}", file=sys.stderr)
                row.notes[contestant.name] = "wrong"
        if candidates:
            chosen = fastest(candidates)
            samplers[contestant.name] = batched(chosen.call, chosen.wait)
            row.notes[contestant.name] = chosen.note
            if contestant.name == OWN:
                row.workspaces = list(chosen.workspaces)
    row.timings = interleave(samplers, rounds)
    return row
