"""The long run of the fuzzer: `python -m tests.properties.long_run`. Cases run in workers that may die or hang."""

import argparse
import collections
import itertools
import multiprocessing
import os
import queue
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from tests.backends.cuda_double.build import build_driver
from tests.backends.fibers.build import environment
from tests.properties.cases import CRASHED, FAILURES, LACKING, REFUSED, RIGHT, TOO_LONG, Result, run_case
from tests.properties.choices import Choices, shrink


def serve(connection):
    while True:
        choices, target, is_legal = connection.recv()

        def announce(script, choices=choices):
            connection.send((Result(CRASHED, "", script), dict(choices.record), False))

        connection.send((run_case(choices, target, is_legal, announce), dict(choices.record), True))


class Worker:
    def __init__(self, timeout):
        self._timeout, self._process = timeout, None

    def run(self, choices, target, is_legal):
        """The result of a case, and the record of its choices."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        self._connection.send((choices, target, is_legal))
        result, record, symptom = Result(CRASHED, "", ""), {}, f"No answer within {self._timeout} s."
        try:
            while self._connection.poll(self._timeout):
                result, record, is_final = self._connection.recv()
                if is_final:
                    if result.symptom.startswith("DeviceError"):  # the fault may outlast the case
                        self.stop()
                    return result, record
        except (EOFError, ConnectionError):
            self._process.join()
            symptom = f"The process ended with the status {self._process.exitcode}."
        self.stop()
        return result._replace(symptom=symptom), record

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.join()
        self._process = None


def kind_of_failure(result):
    return result.verdict, result.symptom.partition("\n")[0]


def shrunk(worker, result, record, target, is_legal, attempts):
    def still_fails(candidate):
        nonlocal result, attempts
        if (attempts := attempts - 1) < 0:
            return None
        other, made = worker.run(Choices(recorded=candidate), target, is_legal)
        if kind_of_failure(other) != kind_of_failure(result) or len(other.script) > len(result.script):
            return None
        result = other
        return made

    shrink(record, still_fails)
    return result


def run_target(target, count, options):
    """How many cases had each verdict, by whether they were legal by construction."""
    workers, idle, seen = [Worker(options.timeout) for _ in range(options.workers)], queue.SimpleQueue(), set()
    replaced = []
    for worker in workers:
        idle.put(worker)

    def run(number):
        worker, is_legal = idle.get(), number % 3 != 2
        for attempt in itertools.count():
            result, record = worker.run(Choices(random.Random(f"{options.seed} {number} {attempt}")), target, is_legal)
            if result.verdict != TOO_LONG:
                break
            replaced.append(number)
        if result.verdict == LACKING:
            print(f"{target}, case {number}: {' '.join(result.symptom.split())}", flush=True)
        if result.verdict in FAILURES:
            # Shrinking is slow, so only the first failure of each kind gets it.
            if kind_of_failure(result) not in seen and not result.symptom.startswith("No answer"):
                seen.add(kind_of_failure(result))
                result = shrunk(worker, result, record, target, is_legal, options.shrink)
            options.failures.mkdir(parents=True, exist_ok=True)
            path = options.failures / f"{target.split()[0]}_{options.seed}_{number}.py"
            path.write_text(str(result))
            print(f"{path}: {': '.join(kind_of_failure(result))}", flush=True)
        idle.put(worker)
        return is_legal, result.verdict

    tally, pool = collections.Counter(), ThreadPoolExecutor(options.workers)
    try:
        for outcome in pool.map(run, range(options.first, options.first + count)):
            tally[outcome] += 1
            if tally.total() % 100 == 0 and tally.total() < count:
                print(f"so far, {summary(target, tally)}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop()
    print(f"{target}: {len(replaced):,} schedules that recompute too much to run were replaced by others")
    return tally


def summary(target, tally):
    counts = [f"{tally[True, verdict] + tally[False, verdict]:,} {verdict}" for verdict in (RIGHT, *FAILURES)]
    if lacking := tally[True, LACKING] + tally[False, LACKING]:
        counts.append(f"{lacking:,} {LACKING}")
    refused, arbitrary = tally[False, REFUSED], sum(count for (is_legal, _), count in tally.items() if not is_legal)
    return (
        f"{target}: {tally.total():,} schedules: {', '.join(counts)}; {refused:,} refused, which is "
        f"{refused / max(tally.total(), 1):.1%} of all and {refused / max(arbitrary, 1):.1%} of the arbitrary ones"
    )


def worker_environment(folder, uses_cuda_double):
    # No kernel is built twice, so a lasting cache would only fill the disk.
    variables = {"KERNELGEN_CACHE_DIR": folder, "POCL_CACHE_DIR": folder, "PYOPENCL_NO_CACHE": "1"}
    if uses_cuda_double:
        build_driver(Path(folder))
        variables |= environment(folder, "cuda_double")
    return variables


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=["sim=10000", "opencl=1500"], metavar="TARGET=COUNT")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a case counts as crashed")
    parser.add_argument("--shrink", type=int, default=300, help="how many simpler cases to try for a failure")
    parser.add_argument("--failures", type=Path, default=Path("build/fuzz"), help="the folder for failing scripts")
    parser.add_argument("--cuda-double", action="store_true", help="run cuda on the driver's double")
    options = parser.parse_args(arguments)
    runs = [run.rpartition("=") for run in options.runs]
    with (
        tempfile.TemporaryDirectory(prefix="kernelgen-fuzz-") as folder,
        mock.patch.dict(os.environ, worker_environment(folder, options.cuda_double)),
    ):
        tallies = [(target, run_target(target, int(count), options)) for target, _, count in runs]
    print("\n".join(summary(*each) for each in tallies))
    return int(any(verdict in FAILURES for _, tally in tallies for _, verdict in tally))


if __name__ == "__main__":
    sys.exit(main())
