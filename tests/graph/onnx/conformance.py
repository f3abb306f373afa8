"""Runs the conformance cases that ship in the onnx package. Each must pass, or be refused by name.

    python -m tests.graph.onnx.conformance [--target sim] [--workers N] [--every N] [WORD ...]

A word chooses the cases of that operator, or those whose names hold it. A run of every case also checks docs/onnx.md.
"""

import argparse
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from kernelgen.graph import onnx_backend
from kernelgen.graph._onnx.refusals import UnsupportedModel

PAGE = Path(__file__).parents[3] / "docs" / "onnx.md"
# Forked workers find the cases here, which take long to generate.
CASES = []


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    seconds: float = 0.0


def load(kind):
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind=kind)


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def judge(case, target):
    """With the package's own comparison, which covers shapes and dtypes."""
    start = time.perf_counter()
    try:
        prepared = onnx_backend.prepare(case.model, target=target)
        for inputs, expected in case.data_sets:
            outputs = prepared.run(arrays(inputs))
            Runner.assert_similar_outputs(arrays(expected), outputs, case.rtol, case.atol)
        outcome = Outcome("passed")
    except UnsupportedModel as error:
        outcome = Outcome("refused", "; ".join(str(error).split("\n  ")[1:]))
    except Exception as error:
        outcome = Outcome("wrong", f"{type(error).__name__}: {error}")
    return outcome._replace(seconds=time.perf_counter() - start)


def judge_position(position, target):
    with np.errstate(all="ignore"):
        return judge(CASES[position], target)


def judge_all(cases, target, workers):
    CASES[:] = cases
    # Threads that spin after a kernel would take the cores that other cases need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if workers == 1:
        yield from (judge_position(position, target) for position in range(len(cases)))
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(judge_position, range(len(cases)), [target] * len(cases), chunksize=16)


def operator_of(case):
    """None for a case of several nodes."""
    [first, *others] = case.model.graph.node
    return None if others or "_expanded" in case.name else first.op_type


def listed_operators():
    return set(re.findall(r"\w+", PAGE.read_text("utf-8").split("## Operators")[1].split("\n## ")[0]))


def page_faults(cases, outcomes):
    """The page gives a least count for one version of onnx, and names each operator that passes a case."""
    text, passed = PAGE.read_text("utf-8"), [c for c, o in zip(cases, outcomes, strict=True) if o.verdict == "passed"]
    count, total = (int(n.replace(",", "")) for n in re.search(r"([\d,]+) of the ([\d,]+) node cases", text).groups())
    if len(passed) < count:
        yield f"{PAGE.name} says that at least {count} of {total} cases pass."
    if len(cases) == total and (missing := {operator_of(case) for case in passed} - listed_operators() - {None}):
        yield f"{PAGE.name} does not list {', '.join(sorted(missing))}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--target", default="c")
    parser.add_argument("--kind", default="node", choices=["node", "simple"])
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument("--every", type=int, default=1, help="take one case in so many")
    parser.add_argument("--verbose", action="store_true", help="print every case")
    options = parser.parse_args()
    offered = load(options.kind)
    cases = [c for c in offered if not options.words or any(w in c.name or w == operator_of(c) for w in options.words)]
    cases, outcomes = cases[:: options.every], []
    for case, outcome in zip(cases, judge_all(cases, options.target, options.workers), strict=True):
        outcomes.append(outcome)
        if options.verbose or outcome.verdict == "wrong":
            print(f"{outcome.verdict} {case.name} {outcome.seconds:.2f} s {outcome.detail[:600]}", flush=True)
    counts = Counter(outcome.verdict for outcome in outcomes)
    print(f"Of {len(cases)} {options.kind} cases of onnx {onnx.__version__} on {options.target}: {dict(counts)}")
    faults = list(page_faults(cases, outcomes)) if options.kind == "node" and len(cases) == len(offered) else []
    print(*faults, sep="\n", end="\n" * bool(faults))
    return bool(counts["wrong"] or faults or not counts["passed"])


if __name__ == "__main__":
    sys.exit(main())
