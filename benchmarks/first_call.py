"""The time of a row's first call in a new process, with nothing in kernelgen's cache or the driver's."""

import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks.contestants import Kernelgen
from benchmarks.rows import BY_NAME
from benchmarks.rows.models import RUNTIME, Model
from benchmarks.timing import seconds_for
from benchmarks.workload import BenchmarkError

ROOT = Path(__file__).parent.parent
# pyopencl keeps its cache under the last.
CACHES = ("KERNELGEN_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")


def _in_new_process(caches: str, name: str, *arguments: str) -> list[float]:
    environment = os.environ | {cache: os.path.join(caches, cache) for cache in CACHES}
    command = [sys.executable, "-m", "benchmarks.first_call", name, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"the first call of {name} failed:\n{done.stderr}")
    return list(map(float, done.stdout.split()))


def first_call(name: str, target: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        return _in_new_process(empty, name, target)[0]


def model_costs(name: str, target: str) -> dict[str, Any]:
    """Fields of the row. A second process finds the caches that the first filled."""
    file = str(BY_NAME[name].spelled_for(Kernelgen.name)[0]())
    with tempfile.TemporaryDirectory() as caches:
        (cold, weights, peak), (warm, _, warm_peak) = (_in_new_process(caches, name, target, file) for _ in range(2))
    return {"first_call": cold, "warm_call": warm, "weights": int(weights), "peak_memory": int(max(peak, warm_peak))}


def _peak_memory(action: Callable[[], object]) -> int:
    """The most that the whole process holds during the action, by Linux's count. Elsewhere, zero."""
    if sys.platform != "linux":
        return 0
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    action()
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _measure_model(name: str, target: str, file: str) -> tuple[float, int, int]:
    contestant, model = Kernelgen(target), BY_NAME[name]
    assert isinstance(model, Model)
    inputs = model.arrays()[:-1]
    contestant.device.sync()
    start = time.perf_counter()
    prepared = contestant.load(replace(model, spellings={RUNTIME: lambda: file}), inputs)
    prepared.first_result()
    seconds = time.perf_counter() - start
    peak = _peak_memory(lambda: [prepared.first_result() for _ in range(5)])
    return seconds, sum(np.asarray(array).nbytes for array in kg.graph.from_onnx(file)[1].values()), peak


def _measure(name: str, target: str) -> float:
    contestant, workload = Kernelgen(target), BY_NAME[name]
    if workload.kind == "program":
        [prepared] = contestant.prepare(workload, workload.arrays())
        return seconds_for(prepared.first_result)
    arrays = [kg.nd.array(array, contestant.device) for array in workload.arrays()]
    contestant.device.sync()
    start = time.perf_counter()
    bind, _ = contestant.build(workload.spelled_for(contestant.name)[0], arrays)
    bind(arrays)()
    contestant.device.sync()
    return time.perf_counter() - start


if __name__ == "__main__":
    name, target, *file = sys.argv[1:]
    if file:
        print(*_measure_model(name, target, *file))
    else:
        print(_measure(name, target))
