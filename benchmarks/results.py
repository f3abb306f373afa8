"""What a run measured, and its JSON file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.timing import Timing
from benchmarks.workload import BenchmarkError, Kind

FORMAT = 1
OWN, TUNED, COMPILED = "kernelgen", "tuned", "torch.compile"
DEFAULT_STAYS = "default"
# These run one operator at a time.
EAGER = ("NumPy", "PyTorch")


@dataclass
class Comparison:
    name: str
    kind: Kind
    dtype: str
    operations: int
    bytes_read: int
    bytes_written: int
    # By contestant.
    timings: dict[str, Timing] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    # The name and the bytes of each that kernelgen's program has.
    workspaces: list[tuple[str, int]] = field(default_factory=list)
    first_call: float | None = None
    # Of a model: the first call again, with the caches that it filled, and bytes.
    warm_call: float | None = None
    weights: int | None = None
    peak_memory: int | None = None
    # Why the row has no timings.
    failure: str = ""
    # Of its arrays, used in rotation.
    sets: int = 1
    # The seconds that merely reading as many bytes took, in the same rounds. Other users of a machine slow both alike.
    plain_read: float | None = None

    @property
    def bytes(self) -> int:
        return self.bytes_read + self.bytes_written

    def share_of_plain_read(self) -> float | None:
        return self.plain_read / self.timings[OWN].median if self.plain_read else None

    def speedup(self, peers: tuple[str, ...] | None = None, own: str = OWN) -> float | None:
        """The fastest time of these peers, or of all, over kernelgen's. Above 1, kernelgen is the faster."""
        peers = tuple(self.timings.keys() - {OWN, TUNED}) if peers is None else peers
        times = [self.timings[peer].median for peer in peers if peer in self.timings]
        return min(times) / self.timings[own].median if times and own in self.timings else None


@dataclass(frozen=True)
class Overhead:
    name: str
    figure: float
    unit: str
    meaning: str
    timings: dict[str, Timing]


@dataclass(frozen=True)
class Bandwidth:
    """Bytes a second over data of this size, used again and again. A copy counts what it reads and what it writes."""

    footprint: int
    read: float
    copy: float


@dataclass(frozen=True)
class Roofline:
    # float32 operations a second.
    peak: float
    # From the smallest footprint to one that no cache holds.
    bandwidths: list[Bandwidth]

    def or_better(self, other: Roofline | None) -> Roofline:
        """A limit is the best that was ever seen."""
        if other is None:
            return self
        pairs = zip(self.bandwidths, other.bandwidths, strict=True)
        bandwidths = [Bandwidth(a.footprint, max(a.read, b.read), max(a.copy, b.copy)) for a, b in pairs]
        return Roofline(max(self.peak, other.peak), bandwidths)

    def share(self, row: Comparison) -> float | None:
        """The least time that arithmetic or traffic allows, over kernelgen's."""
        if OWN not in row.timings or row.kind in ("half matmul", "half attention", "narrow", "program"):
            return None
        # A smaller footprint is at least as fast, so the bound errs against kernelgen.
        level = [self.bandwidths[0], *(one for one in self.bandwidths if one.footprint <= row.bytes * row.sets)][-1]
        copied = 2 * min(row.bytes_read, row.bytes_written)
        traffic = copied / level.copy + (row.bytes - copied) / level.read
        arithmetic = row.operations / self.peak if row.dtype == "float32" and row.kind != "small weights" else 0
        return max(arithmetic, traffic) / row.timings[OWN].median


@dataclass
class Results:
    date: str
    machine: dict[str, Any]
    target: str
    is_gpu: bool
    threads: int
    # Each one's version, and what it ran on.
    contestants: dict[str, str]
    workloads: dict[str, Comparison] = field(default_factory=dict)
    overheads: dict[str, Overhead] = field(default_factory=dict)
    roofline: Roofline | None = None

    def take_rows_of(self, earlier: Results) -> None:
        def setting(results: Results) -> str:
            return f"{results.contestants[OWN]}, with {results.threads} threads"

        if setting(earlier) != setting(self):
            raise BenchmarkError(f"cannot add a run of {setting(self)} to one of {setting(earlier)}")
        self.contestants = earlier.contestants | self.contestants
        self.workloads, self.overheads, self.roofline = earlier.workloads, earlier.overheads, earlier.roofline


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write. A reader, or a run that is killed, finds the old file or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def save(results: Results, path: Path) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(json.dumps({"format": FORMAT, **asdict(results)}, indent=1) + "\n")


def load(path: Path) -> Results:
    def with_timings(row: dict[str, Any]) -> dict[str, Any]:
        return row | {"timings": {name: Timing.of(timing["samples"]) for name, timing in row["timings"].items()}}

    try:
        stored = json.loads(path.read_bytes())
        if (version := stored.pop("format", None)) != FORMAT:
            raise BenchmarkError(f"{path} has format {version}, and this harness reads format {FORMAT}")
        stored["workloads"] = {name: Comparison(**with_timings(row)) for name, row in stored["workloads"].items()}
        stored["overheads"] = {name: Overhead(**with_timings(row)) for name, row in stored["overheads"].items()}
        if roofline := stored["roofline"]:
            stored["roofline"] = Roofline(roofline["peak"], [Bandwidth(**one) for one in roofline["bandwidths"]])
        return Results(**stored)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BenchmarkError(f"cannot read results from {path}: {error}") from None
