"""`python -m benchmarks.cliffs`, which docs/benchmarks.md describes."""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.cliffs.families import FAMILIES
from benchmarks.cliffs.judge import cliffs
from benchmarks.cliffs.measure import Figures, measure
from benchmarks.first_call import CACHES
from benchmarks.workload import BenchmarkError
from kernelgen._core.files import write_file
from kernelgen.errors import KernelgenError

_FORMATS: dict[str, Callable[[float], str]] = {
    "seconds": lambda value: f"{value * 1e6:8.0f} us",
    "time": lambda value: f"{value * 1e12:6.0f} ps a unit",
    "traffic": lambda value: f"{value:7.1f} bytes a unit",
    "first call": lambda value: f"first call {value:4.1f} s",
    "memory": lambda value: f"memory {value:5.1f}x",
    "kernels": lambda value: f"{value:2.0f} kernels",
    "source": lambda value: f"{value / 1000:4.0f} KB",
}
# The simulator is about a thousand times slower than a processor.
_SIMULATED_SHRINK = 4


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.cliffs", description="Hunts for cliffs.")
    parser.add_argument("names", nargs="*", help=f"families, or points as in matmul/primes: {', '.join(FAMILIES)}")
    parser.add_argument("--target", default="c")
    parser.add_argument("--untimed", action="store_true", help="compile and run nothing, which needs no device")
    parser.add_argument("--json", type=Path, default=Path("build/cliffs.json"))
    parser.add_argument("--resume", action="store_true", help="measure only the points that the file lacks")
    parser.add_argument("--threads", default="1", help="that run the kernels; one is steady on a busy machine")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS=options.threads, POCL_MAX_PTHREAD_COUNT=options.threads)
    shrink = _SIMULATED_SHRINK if options.target == "sim" else 1
    points = {point.key: point for family in FAMILIES.values() for point in family.points(shrink)}
    if unknown := [name for name in options.names if name not in points and name not in FAMILIES]:
        parser.error(f"there is no family or point {unknown[0]}")
    chosen = [key for key in points if not options.names or {key, points[key].family.name} & {*options.names}]
    stored = json.loads(options.json.read_text()) if options.json.exists() else {}
    found: dict[str, Figures] = stored.setdefault(options.target + " untimed" * options.untimed, {})
    options.json.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update({cache: os.path.join(empty, cache) for cache in CACHES})
        if not options.untimed:
            measure(
                replace(points["map/centre"], dtype="int16"), options.target, True
            )  # what a process does once is no point's cost
        for key in chosen:
            if not (options.resume and key in found):
                found.pop(key, None)
                try:
                    found[key] = measure(points[key], options.target, not options.untimed)
                except (BenchmarkError, KernelgenError) as error:
                    failures.append(f"{key} failed: {error}")
                write_file(options.json, json.dumps(stored).encode())
            cells = [show(found[key][name]) for name, show in _FORMATS.items() if name in found.get(key, ())]
            print(f"{key:36}", *cells or ["failed"], sep="  ", flush=True)
    families = dict.fromkeys(points[key].family.name for key in chosen)
    groups = [{key: found[key] for key in points if key in found and key.startswith(f"{name}/")} for name in families]
    steep = sorted((cliff for group in groups for cliff in cliffs(group)), reverse=True)
    print(f"\nPoints: {sum(map(len, groups))}. Cliffs: {len({cliff.point for cliff in steep})}.")
    print(*(f"{ratio:7.1f}x  {point}: {figure}" for ratio, point, figure in steep), *failures, sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
