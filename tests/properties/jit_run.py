"""Compares `kg.jit(f)` with `f` on random NumPy programs: `python -m tests.properties.jit_run`."""

import argparse
import collections
import functools
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

import kernelgen as kg
from kernelgen import te
from tests.properties import looping_programs, numpy_programs, writing_programs
from tests.properties.numpy_programs import FILE, enter, quietly

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
WRITERS = {"reading": numpy_programs.write, "writing": writing_programs.write, "looping": looping_programs.write}
_ROUNDINGS = 16
# It names a line of the program, unless the fault is with the whole.
_REFUSAL = re.compile(rf"{FILE}:\d+: .*\n  \S|.*\n  f returns no tensor|f changes .*, which shares memory")


def _compare(name, actual, expected, slack):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{name} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    )
    if slack is None or expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, name)
        return
    limits = np.finfo(expected.dtype)
    tolerance = float(limits.eps) * _ROUNDINGS
    np.testing.assert_allclose(
        actual.astype(float), expected.astype(float), tolerance, tolerance * slack + float(limits.tiny), err_msg=name
    )


def check(program, target):
    """The verdict and its reason. The simulator gets the plainest schedule, which is quickest to make.

    That would unroll loops, so a program that has some gets the automatic one.
    """
    plain, traced = program.function(), program.function()
    is_plain = target == "sim" and not any(line.endswith(":") for line in program.lines)
    jitted = kg.jit(traced, target, dynamic=program.dynamic, schedule=te.create_schedule if is_plain else None)
    verdict = RIGHT, ""
    for number, call in enumerate(program.calls):
        with quietly():
            try:
                expected = plain(*(changed := enter(plain, call)))
            except Exception as error:
                expected = error
            try:
                actual = jitted(*(given := enter(traced, call)))
            except Exception as error:
                if isinstance(expected, Exception):
                    continue
                if not (isinstance(error, kg.KernelgenError) and _REFUSAL.match(str(error))):
                    return WRONG, f"Call {number} fails with no line or no remedy:\n{traceback.format_exc(-4)}"
                verdict = REFUSED, str(error).splitlines()[:2][-1].strip()
                continue
            if isinstance(expected, Exception):
                return WRONG, f"Call {number} returns, where NumPy raises {expected!r}."
            try:
                for (name, slack), *pair in zip(program.results.items(), actual, expected, strict=True):
                    _compare(name, *pair, slack and slack[number])
                for name, *pair in zip("abst", given, changed, strict=True):
                    _compare(
                        f"The argument {name}", *(x if getattr(x, "base", None) is None else x.base for x in pair), None
                    )
                _compare("The table", traced.__globals__["table"], plain.__globals__["table"], None)
            except AssertionError as error:
                return WRONG, f"Call {number}: {error}"
    return verdict


def run_one(seed, target, number, kind="reading"):
    program = WRITERS[kind](seed, number)
    verdict, reason = check(program, target)
    return verdict, f"Program {number} on {target}:\n{program}\n{reason}\n" if verdict == WRONG else reason


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=["sim=4700", "c=300"], metavar="TARGET=COUNT")
    parser.add_argument("--kind", choices=WRITERS, default="reading", help="what the programs do to their arrays")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args(arguments)
    tally, reasons, first = collections.Counter(), collections.Counter(), options.first
    with (
        tempfile.TemporaryDirectory(prefix="kernelgen-fuzz-") as folder,
        mock.patch.dict(os.environ, KERNELGEN_CACHE_DIR=folder),
        ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool,
    ):
        for target, _, count in (run.rpartition("=") for run in options.runs):
            numbers, first = range(first, first + int(count)), first + int(count)
            run = functools.partial(run_one, options.seed, target, kind=options.kind)
            for verdict, reason in pool.map(run, numbers, chunksize=10):
                tally[verdict] += 1
                if verdict == WRONG:
                    print(reason, flush=True)
                elif verdict == REFUSED:
                    reasons[re.sub(r"\bv?-?\d+", "N", reason)[:100]] += 1
    print(*(f"{count:6,} refused: {reason}" for reason, count in reasons.most_common(12)), sep="\n")
    counts = ", ".join(f"{tally[verdict]:,} {verdict}" for verdict in (RIGHT, WRONG, REFUSED))
    print(f"kg.jit: {tally.total():,} programs: {counts}, which is {tally[REFUSED] / max(tally.total(), 1):.1%}")
    return int(tally[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
