"""The time of a row's first call in a new process, with nothing in kernelgen's cache or the driver's."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kernelgen as kg
from benchmarks.contestants import Kernelgen
from benchmarks.rows import BY_NAME
from benchmarks.workload import BenchmarkError

ROOT = Path(__file__).parent.parent
# pyopencl keeps its cache under the last.
CACHES = ("KERNELGEN_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")


def first_call(name: str, target: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {cache: os.path.join(empty, cache) for cache in CACHES}
        command = [sys.executable, "-m", "benchmarks.first_call", name, target]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"the first call of {name} failed:\n{done.stderr}")
    return float(done.stdout)


def _measure(name: str, target: str) -> float:
    contestant, workload = Kernelgen(target), BY_NAME[name]
    arrays = [kg.nd.array(array, contestant.device) for array in workload.arrays()]
    contestant.device.sync()
    start = time.perf_counter()
    call, _ = contestant.build(workload.spelled_for(contestant.name)[0], arrays)
    call()
    contestant.device.sync()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
