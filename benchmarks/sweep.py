"""Times the choices that the GPU rules could have made, and saves them with what the rules' model knew of each.

`python -m benchmarks.sweep --target cuda`. docs/gpus.md describes the file.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO, Any
from unittest import mock

import kernelgen as kg
from benchmarks.compare import check
from benchmarks.device_clock import clock_for, in_rotation
from benchmarks.report import table
from benchmarks.results import OWN
from benchmarks.rows import BY_NAME
from benchmarks.rows.products import half_matmul, matmul
from benchmarks.workload import BenchmarkError, Workload
from kernelgen import te
from kernelgen._auto.decisions import Decision, Decisions, Option, Value
from kernelgen._auto.driver import schedule_automatically
from kernelgen._auto.gpu import contractions, tilings

FORMAT = 1
SAMPLES, BATCH_SECONDS = 5, 0.001
Record = dict[str, Any]

_MORE = (
    half_matmul("matmul-float16-1024", 1024),
    half_matmul("matmul-float16-2048", 2048),
    matmul("matmul-deep", 256, 256, 8192),
)
WORKLOADS = {one.name: one for one in (*BY_NAME.values(), *_MORE) if one.kind not in ("scheduled", "model")}
ROWS = (
    *("matmul-4096", "matmul-1024", "matmul-256", "matmul-primes", "matmul-few-rows", "matmul-deep", "matmul-batched"),
    *("matmul-float16", "matmul-float16-2048", "matmul-float16-1024", "conv-batch", "conv-3x3-14"),
    *("attention-float16", "attention-batch", "softmax", "sum-all", "chain"),
)


class _Forced(Decisions):
    """Rules offer a search only the tiles that their model ranks first. These choices need not be among them."""

    def choose(self, name: str, default: Option, options: Iterable[Option]) -> Option:
        wanted: Any = self._wanted.get(name, default)
        return super().choose(name, default, [*options, *([wanted] if name.endswith((".tile", ".pieces")) else [])])


class Candidate:
    def __init__(self, workload: Workload, target: kg.target.Target, wanted: Mapping[str, Value]) -> None:
        decisions = _Forced(wanted)
        with target, mock.patch.object(contractions, "cycles", wraps=tilings.cycles) as model:
            inputs = [te.placeholder(shape, workload.dtype) for shape in workload.inputs]
            output = workload.spelled_for(OWN)[0](*inputs)
            self.schedule, self.args = schedule_automatically(output, target, decisions=decisions), [*inputs, output]
        self.made: dict[str, Decision] = decisions.made
        self.taken = {name: decision.taken for name, decision in self.made.items()}
        # What the model was asked about each tile and number of pieces, and its answer, from the best down.
        asked: list[Any] = [(*call.args[1:], tilings.cycles(*call.args)) for call in model.call_args_list]
        self.modelled = sorted(asked, key=lambda each: each[-1])

    def model(self) -> Record | None:
        taken = {name.rpartition(".")[2]: value for name, value in self.taken.items()}
        for problem, tiling, pieces, cycles in self.modelled:
            if taken.get("tile", str(tiling)) == str(tiling) and taken.get("pieces", pieces) == pieces:
                return {"problem": asdict(problem), "tiling": asdict(tiling), "pieces": pieces, "cycles": cycles}
        return None

    def others(self) -> Iterator[Mapping[str, Value]]:
        """In order of worth, since time may run out: what a search is offered, every tile, and every pair."""
        for name, decision in self.made.items():
            yield from ({name: option} for option in decision.options if option != decision.taken)
        for kernel in (name.removesuffix(".tile") for name in self.made if name.endswith(".tile")):
            yield from ({f"{kernel}.tile": str(each[1])} for each in self.modelled)
            yield from ({f"{kernel}.tile": str(each[1]), f"{kernel}.pieces": each[2]} for each in self.modelled)


@contextlib.contextmanager
def _alone(file: IO[str]) -> Iterator[None]:
    """Rows compile side by side, and take turns on the device. The system frees the lock of a process that dies."""
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


def sweep_row(name: str, target_name: str, path: Path, deadline: float, most: int) -> None:
    """Appends a line for each candidate. A fault of the device ends the row, once it is recorded."""
    workload, device, clock = WORKLOADS[name], kg.device(target_name), clock_for(target_name)
    if clock is None:
        raise BenchmarkError(f"the sweep needs a GPU with CUDA or OpenCL, and {target_name} is not one")
    device.sync()  # starts the driver, before any row is timed
    target, arrays = kg.target.Target.from_device(device), workload.arrays()
    expected = workload.reference(arrays[:-1])
    about = {"format": FORMAT, "row": name, "device": device.device_name, "target": str(target)}
    about |= {"inputs": workload.inputs, "dtype": workload.dtype, "operations": workload.operations}

    def samples_of(candidate: Candidate) -> list[float]:
        module = kg.build(candidate.schedule, candidate.args, target)
        module[module.entry_name]._executor(device).kernels()  # compiles
        with _alone(file):
            sets[0][-1].copyfrom(arrays[-1])
            module(*sets[0])
            actual = sets[0][-1].numpy()
            sample = clock.batched(in_rotation([partial(module, *each) for each in sets]), BATCH_SECONDS)
            samples = [sample() for _ in range(SAMPLES)]
        check(name, actual, expected, workload.scale)
        return samples

    with path.open("a", encoding="utf-8") as file:
        with _alone(file):
            count = clock.sets_for(sum(array.nbytes for array in arrays))
            sets = [[kg.nd.array(array, device) for array in arrays] for _ in range(count)]
        default, tried = Candidate(workload, target, {}), list[dict[str, Value]]()
        for items in dict.fromkeys(tuple(wanted.items()) for wanted in ({}, *default.others())):
            if tried and (time.time() > deadline or len(tried) >= most):
                return
            record = about | {"is_default": not items, "decisions": dict(items)}
            try:
                candidate = Candidate(workload, target, dict(items)) if items else default
                if candidate.taken in tried:
                    continue
                tried.append(candidate.taken)
                record |= {"decisions": candidate.taken, "model": candidate.model()}
                record["seconds"] = samples_of(candidate)
            except (kg.ScheduleError, kg.CompileError) as error:
                record["refused"] = str(error)
            except (BenchmarkError, kg.DeviceError) as error:
                record["failure"] = str(error)
            with _alone(file):
                print(json.dumps(record), file=file, flush=True)
            device.sync()


def load(path: Path) -> list[Record]:
    """A run that was killed may have left half a line."""
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines(keepends=True) if line[-1] == "\n"]


def summary(records: Iterable[Record]) -> list[dict[str, str]]:
    by_row: dict[str, list[Record]] = {}
    for record in records:
        by_row.setdefault(record["row"], []).append(record)
    rows = []
    for name, tried in by_row.items():
        timed = [(statistics.median(each["seconds"]), each) for each in tried if "seconds" in each]
        cells = {"Row": name, "Timed": str(len(timed)), "Failed": str(sum("failure" in each for each in tried) or "")}
        if timed:
            seconds, best = min(timed, key=lambda pair: pair[0])
            if timed[0][1]["is_default"]:
                cells["Default over best"] = f"{timed[0][0] / seconds:.2f}x"
            cells |= {"Best": f"{seconds * 1e6:.1f} us", "Its choices": " ".join(map(str, best["decisions"].values()))}
        rows.append(cells)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("rows", nargs="*", default=ROWS, help="rows of the harness; default: %(default)s")
    add("--target", default="cuda", help="default: %(default)s")
    add("--seconds", type=float, default=300, help="no candidate starts after this long; default: %(default)s")
    add("--most", type=int, default=1000, help="candidates for each row; default: %(default)s")
    add("--output", type=Path, default=Path("build/tiles.jsonl"), help="is replaced; default: %(default)s")
    add("--deadline", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in WORKLOADS]:
        parser.error(f"{unknown[0]!r} is not a row with an automatic schedule")
    if options.deadline:
        try:
            return sweep_row(options.rows[0], options.target, options.output, options.deadline, options.most)
        except (BenchmarkError, kg.KernelgenError) as error:
            sys.exit(f"error: {options.rows[0]}: {error}")

    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text("")
    workers, end = min(os.cpu_count() or 1, len(options.rows)), time.time() + options.seconds

    def in_a_process(position: int, name: str) -> int:
        rounds_left = -(-(len(options.rows) - position) // workers)
        deadline = time.time() + (end - time.time()) / rounds_left
        settings = {"target": options.target, "most": options.most, "output": options.output, "deadline": deadline}
        command = [sys.executable, "-m", "benchmarks.sweep", name, *(f"--{k}={v}" for k, v in settings.items())]
        return subprocess.call(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "2"})

    with ThreadPoolExecutor(workers) as pool:
        codes = list(pool.map(in_a_process, range(len(options.rows)), options.rows))
    if records := load(options.output):
        print(table(summary(records)))
    problems = [f"{each['row']} with {each['decisions']}: {each['failure']}" for each in records if "failure" in each]
    problems += [f"{name} ended with the code {code}" for name, code in zip(options.rows, codes, strict=True) if code]
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
