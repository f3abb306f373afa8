"""`python -m benchmarks.search`: the guided search beside random sampling, at equal trials."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from benchmarks.__main__ import positive
from benchmarks.report import table
from benchmarks.results import OWN
from benchmarks.rows import BY_NAME
from kernelgen import te
from kernelgen.tune import Config, template, tune

SEARCHES = ("guided", "random")
TEMPLATE = "template"


class Remembering(ThreadPoolExecutor):
    """A candidate that several runs try is timed once. Each run's final is its own."""

    def __init__(self) -> None:
        super().__init__(2)
        self._trials: dict[str, Future[Any]] = {}

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        [job] = args
        is_trial = job["action"] == "measure" and job["rounds"][-1] > 0
        if not is_trial:
            return super().submit(function, job)
        key = json.dumps([job["entries"], "examples" in job])
        if key not in self._trials:
            self._trials[key] = super().submit(function, job)
        return self._trials[key]


@template
def product(config: Config, size: int) -> tuple[Any, list[Any]]:
    """A space in the style of AutoTVM's, whose default is plain loops."""
    A, B, k = te.placeholder((size, size)), te.placeholder((size, size)), te.reduce_axis((0, size))
    C = te.compute((size, size), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k))
    s = te.create_schedule(C.op)
    total = s.cache_write(C, "local")
    rows, columns = config.choose("rows", 1, [1, 2, 4, 8]), config.choose("columns", 1, [1, 2, 4, 8, 16, 32, 64, 128])
    *tiles, _, _ = s[C].tile(C.op.axis[0], C.op.axis[1], rows, columns)
    tiles = tiles[:: config.choose("order", 1, [1, -1])]
    s[C].reorder(*tiles)
    s[total].compute_at(s[C], tiles[1])
    steps, step = s[total].split(total.op.reduce_axis[0], factor=config.choose("steps", 1, [1, 2, 4, 8]))
    s[total].reorder(steps, step, *total.op.axis)
    s[total].unroll(step)
    row, column = total.op.axis
    for primitive, axis in ((s[C].parallel, tiles[0]), (s[total].unroll, row), (s[total].vectorize, column)):
        if config.choose(primitive.__name__, False, [False, True]):
            primitive(axis)
    return s, [A, B, C]


def speedups(name: str, target: str, trials: int, seeds: int) -> dict[str, list[float]]:
    """What each run's final measured, by search."""
    found: dict[str, list[float]] = {}
    call = [product, 128] if name == TEMPLATE else [BY_NAME[name].spelled_for(OWN)[0], *BY_NAME[name].arrays()[:-1]]
    with Remembering() as executor:
        for seed in range(seeds):
            for search in SEARCHES:
                options: dict[str, Any] = {"trials": trials, "search": search, "seed": seed, "progress": False}
                result = tune(*call, target=target, executor=executor, **options)
                found.setdefault(search, []).append(result.speedup)
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=[TEMPLATE, *BY_NAME], metavar="row")
    parser.add_argument("--target", default="c")
    parser.add_argument("--trials", type=positive, default=20)
    parser.add_argument("--seeds", type=positive, default=5)
    options, rows = parser.parse_args(), []
    for name in options.rows:
        cells = {"Row": name}
        for search, found in speedups(name, options.target, options.trials, options.seeds).items():
            each = " ".join(f"{speedup:.2f}" for speedup in found)
            cells[search] = f"{statistics.geometric_mean(found):.2f}x ({each})"
        rows.append(cells)
    print(table(rows))


if __name__ == "__main__":
    main()
