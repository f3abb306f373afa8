"""One run of the harness."""

import importlib.util
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import kernelgen as kg
from benchmarks.compare import compare, unmeasured
from benchmarks.contestants import Contestant, Kernelgen, Numba, NumPy, OnnxRuntime, OpenVino, PyTorch, TorchCompile
from benchmarks.first_call import first_call, model_costs
from benchmarks.halide_peer import Halide
from benchmarks.machine import describe_machine
from benchmarks.models import missing_packages
from benchmarks.overheads import LAUNCH, overheads_for
from benchmarks.plot import plot
from benchmarks.report import report
from benchmarks.results import COMPILED, Comparison, Results, load, save
from benchmarks.roofline import measure_roofline
from benchmarks.rows import BY_NAME, GPU_WORKLOADS, SMALL_PROGRAMS, SMALL_WORKLOADS, WORKLOADS
from benchmarks.schedules import is_cpu
from benchmarks.tinygrad_peer import Tinygrad
from benchmarks.tuned import Tuned
from benchmarks.workload import NARROW, BenchmarkError, Workload
from kernelgen import KernelgenError

ROOFLINE, ROOFLINE_ROUNDS = "roofline", 8
# By the module that each needs. Each takes kernelgen's target.
PEERS: dict[str, Callable[[str], Contestant]] = {
    "numpy": lambda target: NumPy(),
    "torch": PyTorch,
    COMPILED: TorchCompile,
    "numba": lambda target: Numba(),
    "onnxruntime": lambda target: OnnxRuntime(),
    "openvino": lambda target: OpenVino(),
    "halide": Halide,
    "tinygrad": Tinygrad,
}


def choose(names: Sequence[str], words: Sequence[str]) -> list[str]:
    """A word picks the row of that name, or else every row whose name contains it."""
    chosen = set()
    for word in words:
        if not (matches := [word] if word in names else [name for name in names if word in name]):
            raise BenchmarkError(f"no row's name contains {word!r}. The rows are {', '.join(names)}")
        chosen.update(matches)
    return [name for name in names if not words or name in chosen]


def without_unavailable_models(names: list[str], is_asked: bool) -> list[str]:
    others = [name for name in names if name not in BY_NAME or BY_NAME[name].kind != "model"]
    if others == names or not (missing := missing_packages()):
        return names
    reason = f"the models need {', '.join(missing)}, which the extra `models` installs"
    if is_asked:
        raise BenchmarkError(reason)
    print(f"Left out: {reason}", file=sys.stderr)
    return others


def peers_for(target: str, names: Sequence[str] | None) -> list[Contestant]:
    """A peer that was asked for must run. Of the others, those that can do."""
    peers = []
    for name in PEERS if names is None else names:
        try:
            if not importlib.util.find_spec(name.partition(".")[0]):
                raise BenchmarkError(f"{name} is not installed")
            peers.append(PEERS[name](target))
        except BenchmarkError as error:
            if names is not None:
                raise
            print(f"Left out: {error}", file=sys.stderr)
    return peers


def measure_row(workload: Workload, contestants: Sequence[Contestant], options: Namespace) -> Comparison:
    """A row that fails is reported, and leaves the others to run, unless it has left the device unusable."""
    try:
        row = compare(workload, contestants, options.rounds)
        if options.full and workload.kind == "model":
            return replace(row, **model_costs(row.name, options.target))
        return replace(row, first_call=first_call(row.name, options.target)) if options.full else row
    except (BenchmarkError, KernelgenError) as error:
        kg.device(options.target).sync()
        return replace(unmeasured(workload), failure=str(error))


def measure(options: Namespace) -> Results:
    target, words = options.target, [word.strip().lower() for word in options.words]
    options.full |= not words
    is_gpu = not is_cpu(target)
    small = (*SMALL_WORKLOADS, *SMALL_PROGRAMS) if any(word.startswith("small") for word in words) else ()
    offered = (*WORKLOADS, *small)
    kinds_out, rows_out = (NARROW, ()) if is_gpu else (("half matmul",), GPU_WORKLOADS)
    names = [one.name for one in offered if one.kind not in kinds_out and one not in rows_out]
    chosen = choose([*names, *overheads_for(target), ROOFLINE], words)
    chosen = without_unavailable_models(chosen, is_asked=bool(words))
    contestants: list[Contestant] = [Kernelgen(target)]
    if options.tune:
        contestants.append(Tuned(target, options.tune, options.json.parent / "tuning"))
    has_workloads = not BY_NAME.keys().isdisjoint(chosen)
    if has_workloads or (is_gpu and not {ROOFLINE, LAUNCH}.isdisjoint(chosen)):
        contestants += peers_for(target, options.peers)
    measures = overheads_for(target, contestants)

    date = datetime.now(UTC).isoformat(timespec="seconds")
    descriptions = {contestant.name: contestant.description for contestant in contestants}
    results = Results(date, describe_machine(), target, is_gpu, options.threads, descriptions)
    if options.add and options.json.exists():
        results.take_rows_of(load(options.json))
    if (
        any(name in BY_NAME and BY_NAME[name].kind not in ("model", "program") for name in chosen)
        and options.full
        and not results.roofline
        and ROOFLINE not in chosen
    ):
        chosen.append(ROOFLINE)
    for name in chosen:
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        if name == ROOFLINE:
            roofline = measure_roofline(target, contestants, min(options.rounds, ROOFLINE_ROUNDS))
            results.roofline = roofline.or_better(results.roofline)
        elif name in measures:
            results.overheads[name] = measures[name](name, options.rounds)
        else:
            results.workloads[name] = measure_row(BY_NAME[name], contestants, options)
            # In the order of the table, whatever the order of the runs.
            rows = results.workloads
            results.workloads = {one: rows[one] for one in (*BY_NAME, *rows) if one in rows}
        save(results, options.json)
    return results


def run(options: Namespace) -> None:
    results = load(options.json) if options.redraw else measure(options)
    print(report(results))
    if options.plot:
        plot(results, options.plot)
    if failures := [f"{row.name}: {row.failure}" for row in results.workloads.values() if row.failure]:
        raise BenchmarkError("\n".join(failures))
