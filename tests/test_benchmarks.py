"""The harness is fair and its rows are right. No test here depends on how long anything takes."""

import itertools
import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import kernelgen as kg
from benchmarks import device_clock, halide_peer, overheads, report, results, roofline, sweep, timing
from benchmarks.compare import check, compare
from benchmarks.contestants import Kernelgen, Numba, NumPy, OpenVino, PyTorch, TorchCompile
from benchmarks.first_call import first_call
from benchmarks.goals import goals
from benchmarks.plot import plot
from benchmarks.results import Bandwidth, Comparison, Results, Roofline
from benchmarks.rows import BY_NAME, SMALL_WORKLOADS
from benchmarks.rows.models import RUNTIME, Model
from benchmarks.rows.scheduled import ByHand
from benchmarks.run import choose
from benchmarks.tinygrad_peer import Tinygrad
from benchmarks.workload import NARROW, BenchmarkError
from kernelgen import te
from kernelgen._auto.gpu.device import Gpu
from kernelgen._auto.gpu.tilings import Problem, Tiling, cycles
from kernelgen.target import Target

each_workload = pytest.mark.parametrize("workload", SMALL_WORKLOADS, ids=lambda workload: workload.name)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "BATCH_SECONDS", 1e-9)


def test_samplers_take_turns_after_pauses_and_the_first_round_is_dropped(monkeypatch):
    events = []
    monkeypatch.setattr(timing.time, "sleep", lambda seconds: events.append("."))

    def sampler(name, *samples):
        remaining = iter(samples)
        return lambda: events.append(name) or next(remaining)

    timings = timing.interleave({"a": sampler("a", 99, 1, 2, 5), "b": sampler("b", 99, 4, 4, 4)}, rounds=3)
    assert "".join(events) == ".a.b.b.a.a.b.b.a"
    assert timings == {"a": timing.Timing(2, 1.0, (1, 2, 5)), "b": timing.Timing(4, 0.0, (4, 4, 4))}


@pytest.mark.parametrize("names", ["abc", "abcd", "abcde"])
def test_each_sampler_follows_every_other_equally_often(names):
    events = []
    timing.interleave({name: lambda name=name: events.append(name) or 1 for name in names}, 2 * len(names) - 1)
    rounds = [events[k : k + len(names)] for k in range(0, len(events), len(names))]
    assert all(sorted(turns) == list(names) for turns in rounds)
    pairs = [pair for turns in rounds for pair in itertools.pairwise(turns)]
    assert sorted(pairs) == sorted(2 * list(itertools.permutations(names, 2)))


def test_a_sample_includes_the_wait_for_queued_calls(monkeypatch):
    queued, finished = [], []
    monkeypatch.setattr(timing, "BATCH_SECONDS", 10)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(finished))

    def wait():
        finished[:] = queued

    assert timing.batched(lambda: queued.append(3), wait)() == 3
    assert len(queued) == 2 + 4


def assert_right(contestant, workload):
    """Every spelling that it has, and it has one."""
    arrays = workload.arrays()
    outputs = [prepared.first_result() for prepared in contestant.prepare(workload, arrays)]
    assert outputs
    for output in outputs:
        assert output.dtype == workload.dtype
        check(contestant.name, output, workload.reference(arrays[:-1]))


@pytest.mark.parametrize("name", [one.name for one in SMALL_WORKLOADS if one.kind == "scheduled"])
def test_schedules_by_hand_are_right_and_are_compared(name, target):
    row = compare(BY_NAME[name], [Kernelgen(target), NumPy()], rounds=1)
    assert row.speedup() == row.timings["NumPy"].median / row.timings["kernelgen"].median


@each_workload
def test_kernelgen_is_right_on_the_host(workload):
    assert_right(Kernelgen("c"), workload)


def test_every_call_of_a_program_has_the_same_inputs_and_all_that_it_changes_is_checked():
    row, seen = BY_NAME["small-program-heat-2d"], []
    heat = row.spellings["NumPy"]

    def watched(u, steps):
        seen.append(u.copy())
        heat(u, steps)

    timings = compare(replace(row, spellings={**row.spellings, "NumPy": watched}), [Kernelgen("c"), NumPy()], 1).timings
    assert list(timings) == ["kernelgen", "NumPy"]
    assert len(seen) >= 4 and all(np.array_equal(u, seen[0]) for u in seen)
    with pytest.raises(BenchmarkError, match="in array 0, is wrong"):
        idle = replace(row, spellings={**row.spellings, "kernelgen": lambda u, steps: heat(u, 1)})
        compare(idle, [Kernelgen("c")], rounds=1)


def test_workspaces_are_named():
    def with_a_stage(target):
        A, B = te.placeholder((1001,)), te.placeholder((1001,))
        wide = te.compute((1001,), lambda i: A[i].astype("float64"), name="wide")
        C = te.compute((1001,), lambda i: wide[i].astype("float32") + B[i])
        return te.create_schedule(C.op), [A, B, C]

    workload = BY_NAME["small-scheduled-add"]
    workload = replace(workload, spellings={**workload.spellings, "kernelgen": ByHand(with_a_stage)})
    assert compare(workload, [Kernelgen("c")], rounds=1).workspaces == [("wide", 8008)]


@pytest.mark.needs("peers")
@pytest.mark.parametrize("name", [one.name for one in SMALL_WORKLOADS if one.spelled_for("tinygrad")])
def test_tinygrad_is_right(name):
    assert_right(Tinygrad("opencl"), BY_NAME[name])


@pytest.mark.needs("peers")
@pytest.mark.parametrize("name", ["small-matmul-transposed-b", "small-conv-3x3-strided", "small-image-edges"])
def test_halide_is_right_and_built_once(name, tmp_path, monkeypatch):
    monkeypatch.setattr(halide_peer, "CACHE", tmp_path)
    assert_right(halide_peer.Halide("c"), BY_NAME[name])
    monkeypatch.setattr(halide_peer.Halide, "_build", None)
    assert_right(halide_peer.Halide("c"), BY_NAME[name])


@pytest.mark.needs("peers")
@pytest.mark.parametrize(("setting", "value"), [("BUILD_SECONDS", 0.01), ("AUTOSCHEDULERS", ["Anderson2021"])])
def test_an_autoscheduler_that_fails_costs_only_its_cell(setting, value, tmp_path, monkeypatch):
    monkeypatch.setattr(halide_peer, "CACHE", tmp_path)
    monkeypatch.setattr(halide_peer, setting, value)
    assert list(compare(BY_NAME["small-chain"], [halide_peer.Halide("c"), NumPy()], rounds=1).timings) == ["NumPy"]
    assert {path.suffix for path in tmp_path.iterdir()} == {".failed"}


@pytest.mark.needs("peers")
def test_numba_and_openvino_are_right(tmp_path):
    """In a process of their own, since one with their threads is not safe to fork."""
    script = "import sys; from tests.test_benchmarks import check_threaded_peers as check; check(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], cwd=overheads.ROOT, check=True)


def check_threaded_peers(path):
    import onnx.parser

    for workload in SMALL_WORKLOADS:
        if workload.spelled_for("Numba"):
            assert_right(Numba(), workload)
    for name in ("small-program-heat-2d", "small-program-alignment"):
        assert compare(BY_NAME[name], [Numba()], rounds=1).notes == {"Numba": ""}
    graph = "square (float[n, 64] x) => (float[n, n] y) { t = Transpose(x) y = MatMul(x, t) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}'), path)
    feeds = {"x": lambda random, shape: random.standard_normal(shape, np.float32)}
    model = Model("square", "model", ((9, 64),), (9, 9), 0, {RUNTIME: lambda: path}, feeds=feeds)
    [prepared] = OpenVino().prepare(model, arrays := model.arrays())
    check("OpenVINO", prepared.first_result(), arrays[0] @ arrays[0].T)


@each_workload
def test_numpy_is_right(workload):
    assert_right(NumPy(), workload)


@pytest.mark.needs("torch")
@pytest.mark.parametrize(  # simulations are held against Numba
    "workload", [one for one in SMALL_WORKLOADS if one.kind != "simulation"], ids=lambda workload: workload.name
)
def test_pytorch_is_right(workload, target):
    assert_right(PyTorch("c" if workload.kind in NARROW else target), workload)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", [one.name for one in SMALL_WORKLOADS if one.spelled_for("torch.compile")])
def test_torch_compile_is_right(name, monkeypatch):
    """Inductor takes many seconds on a processor, so only one row goes all the way through it."""
    peer = TorchCompile("c")
    if name != "small-chain":
        monkeypatch.setattr(peer.torch, "compile", partial(peer.torch.compile, backend="eager"))
    assert_right(peer, BY_NAME[name])


@pytest.mark.needs("torch")
def test_a_function_that_torch_cannot_compile_costs_only_its_cell():
    workload = BY_NAME["small-chain"]
    spellings = {**workload.spellings, "torch.compile": lambda torch, a, b: a if (a + b).sum() > 0 else b}
    row = compare(replace(workload, spellings=spellings), [NumPy(), TorchCompile("c")], rounds=1)
    assert (list(row.timings), row.notes["torch.compile"]) == (["NumPy"], "failed")


@pytest.mark.needs("torch")
def test_a_launch_is_timed_with_tensors_and_beside_pytorch(monkeypatch):
    monkeypatch.setattr(overheads, "QUEUED_CALLS", 2)
    peers = [NumPy(), PyTorch("c"), TorchCompile("c")]
    monkeypatch.setattr(peers[2].torch, "compile", partial(peers[2].torch.compile, backend="eager"))
    ours = [f"{way}, {arrays}" for arrays in ("own arrays", "tensors") for way in ("module", "kg.jit")]
    assert list(overheads.launching("c", peers, "launch", 1).timings) == [*ours, "PyTorch", "torch.compile"]


def test_a_gpu_is_timed_without_the_host_and_on_more_data_than_its_cache_holds(monkeypatch):
    """On a model of a queue, where a call costs the host 10 and the device 1, and a delay costs them 1 and 40."""
    now = SimpleNamespace(host=0, device=0)

    def queue(on_host, on_device):
        now.host += on_host
        now.device = max(now.device, now.host) + on_device

    def sync():
        now.host = max(now.host, now.device)

    def between_events(device, run):
        start = max(now.device, now.host)
        run()
        sync()
        return now.device - start

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now.host)
    monkeypatch.setattr(device_clock, "seconds_on", between_events)
    monkeypatch.setattr(device_clock, "cache_bytes", lambda device: 1000)
    clock = device_clock.DeviceClock(SimpleNamespace(sync=sync))
    clock._delay = partial(queue, 1, 40), 40
    assert clock.batched(partial(queue, 10, 1), batch_seconds=50)() == 1
    assert [clock.sets_for(nbytes) for nbytes in (300, 10**6)] == [8, 2]
    call = device_clock.in_rotation([partial(str, number) for number in range(3)])
    assert "".join(call() for _ in range(5)) == "01201"


@pytest.mark.needs("cuda")
def test_a_row_on_a_gpu_uses_its_arrays_in_rotation_and_does_not_pause(monkeypatch):
    monkeypatch.setattr(device_clock, "BATCH_SECONDS", 1e-9)
    monkeypatch.setattr(timing, "PAUSE_SECONDS", -1)
    row = compare(BY_NAME["small-softmax"], [Kernelgen("cuda")], rounds=2)
    assert row.sets > 1 and row.timings["kernelgen"].median > 0


@pytest.mark.needs("cuda")
def test_the_sweep_saves_what_a_fit_needs_and_reaches_tiles_that_a_search_is_not_offered(tmp_path):
    sweep.sweep_row("small-matmul", "cuda", path := tmp_path / "tiles.jsonl", math.inf, most=2)
    default, other = sweep.load(path)
    assert (default["is_default"], other["is_default"]) == (True, False)
    assert default["decisions"] != other["decisions"] and len(other["seconds"]) == sweep.SAMPLES
    with Target(other["target"]):
        model = other["model"]
        assert cycles(Gpu(), Problem(**model["problem"]), Tiling(**model["tiling"]), model["pieces"]) == model["cycles"]

    first = sweep.Candidate(BY_NAME["matmul-1024"], Target("cuda"), {})
    last = [wanted for wanted in first.others() if list(wanted) == ["kernel0.tile"]][-1]
    assert last["kernel0.tile"] not in first.made["kernel0.tile"].options
    assert last.items() <= sweep.Candidate(BY_NAME["matmul-1024"], Target("cuda"), last).taken.items()


def test_the_fastest_spelling_of_a_peer_is_the_one_timed(monkeypatch):
    clock = [0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def taking(seconds):
        def add(a, b, out):
            clock[0] += seconds
            np.add(a, b, out=out)

        return add

    workload = replace(BY_NAME["small-scheduled-add"], spellings={"NumPy": (taking(5), taking(2), taking(3))})
    assert compare(workload, [NumPy()], rounds=1).timings["NumPy"].median == 2


@pytest.mark.parametrize(
    "spelling",
    [
        lambda a, b, out: np.add(a[1:], b[1:], out=out[1:]),
        lambda a, b, out: np.add(a, b, out=out, dtype=np.float16),
    ],
    ids=["misses an element", "uses fewer bits"],
)
def test_a_wrong_result_stops_the_run(spelling):
    cheat = NumPy()
    cheat.name = "cheat"
    workload = BY_NAME["small-scheduled-add"]
    with pytest.raises(BenchmarkError, match="cheat's small-scheduled-add is wrong"):
        compare(replace(workload, spellings={**workload.spellings, "cheat": spelling}), [NumPy(), cheat], rounds=1)


@pytest.mark.slow
def test_every_overhead_is_measured():
    rows = [measure(name, 1) for name, measure in overheads.overheads_for("opencl").items()]
    assert {"overhead-import", "overhead-source", "overhead-call", "overhead-lower-attached"} < {r.name for r in rows}
    assert np.isfinite([row.figure for row in rows]).all()


def test_calls_on_the_host_are_measured():
    measures = overheads.overheads_for("c")
    assert all(measures[name](name, 1).figure > 0 for name in ("overhead-call", "overhead-call-numpy", "overhead-jit"))


@pytest.mark.needs("torch")
def test_an_operator_is_timed_beside_pytorch(monkeypatch):
    monkeypatch.setattr(overheads, "QUEUED_CALLS", 2)
    timings = overheads.overheads_for("c")["overhead-operator"]("operator", 1).timings
    assert {"the operator, with backward", "PyTorch, with backward"} < timings.keys()


@pytest.mark.needs("cuda", "cuda-double")
def test_a_time_on_the_double_is_not_given_as_a_gpus(monkeypatch):
    monkeypatch.setattr(overheads, "QUEUED_CALLS", 2)
    assert "not a GPU's figure" in overheads.overheads_for("cuda")["overhead-foreign"]("foreign", 1).meaning
    ones = kg.nd.array(np.ones(2, np.float32), "cuda")
    assert kg.jit(lambda x: x + 1)(ones).numpy().tolist() == [2, 2]


def test_table_has_the_columns_of_every_row():
    assert report.table([{"a": "one"}, {"a": "2", "peer": "3"}]).splitlines() == [
        "| a   | peer |",
        "| --- | ---- |",
        "| one |      |",
        "| 2   | 3    |",
    ]


def timed(name, kind, seconds, operations=0, read=1000, written=1000, **others):
    timings = {contestant: timing.Timing.of([time]) for contestant, time in seconds.items()}
    return Comparison(name, kind, "float32", operations, read, written, timings, **others)


def results_of(*rows, is_gpu=False, roofline=None):
    contestants = {"kernelgen": "c on a processor", "NumPy": "2", "PyTorch": "2, TF32 off", "Halide": "21"}
    machine = {"processor": {"name": "a processor"}}
    return Results("2026", machine, "c", is_gpu, 2, contestants, {row.name: row for row in rows}, {}, roofline)


def verdicts(measured):
    return {goal.name: (goal.figure, goal.is_met) for goal in goals(measured)}


def test_goals_are_judged_against_the_fastest_peer():
    rows = [
        timed("big", "large matmul", {"kernelgen": 2, "NumPy": 3, "Halide": 1, "tuned": 0.1}, first_call=2.5),
        timed("chain", "chain", {"kernelgen": 1, "NumPy": 9, "PyTorch": 8}, workspaces=[("T", 1000)], first_call=1),
        timed("by hand", "scheduled", {"kernelgen": 9, "NumPy": 1}),
    ]
    assert verdicts(results_of(*rows)) == {
        "Geometric mean": (pytest.approx(2), True),
        "Worst row": (0.5, False),
        "Large matmuls": (0.5, False),
        "The fused chain": (8, True),
        "Aim: geometric mean": (pytest.approx(2), True),
        "Aim: geometric mean, of the roofline": (None, False),
        "Slowest first call": (2.5, False),
        "Workspaces of memory-bound rows, of their data": (None, False),
        "Workspaces of the fused chain, of their data": (0.5, False),
    }
    failed = timed("broken", "general", {}, failure="wrong")
    assert verdicts(results_of(*rows, failed))["Geometric mean"] == (pytest.approx(2), False)


def test_narrow_rows_have_goals_of_their_own():
    found = verdicts(
        results_of(
            timed("int8", "narrow", {"kernelgen": 2, "PyTorch": 3, "torch.compile": 2}),
            timed("4 bits", "small weights", {"kernelgen": 1}, operations=10**6, read=70, written=0, plain_read=0.9),
            timed("chain", "chain", {"kernelgen": 1, "PyTorch": 4, "Numba": 1}),
            roofline=Roofline(1e3, [Bandwidth(10, 100, 50)]),
        )
    )
    assert found["int8 and bfloat16, against PyTorch"] == (1.5, True)
    assert found["Aim: int8 and bfloat16, against the fastest peer"] == (1, False)
    assert found["Small weights, of read bandwidth"] == (0.7, False)
    assert found["Small weights, of a plain read beside them"] == (0.9, True)
    assert (found["Worst row"], found["The fused chain"]) == ((1, True), (4, True))


def test_a_gpu_is_judged_against_copies_and_cublas():
    measured = results_of(
        timed("sum", "memory", {"kernelgen": 1}, read=80, written=0),
        timed("single", "large matmul", {"kernelgen": 10, "NumPy": 1, "PyTorch": 7}),
        timed("half", "half matmul", {"kernelgen": 10, "PyTorch": 7}),
        replace(timed("flash", "half attention", {"kernelgen": 2}), operations=500 * 10**12),
        is_gpu=True,
        roofline=Roofline(1e3, [Bandwidth(10, 900, 900), Bandwidth(10**9, 100, 100)]),
    )
    found = verdicts(measured)
    assert found["Memory-bound rows, of copy bandwidth"] == (0.8, False)
    assert found["Large float32 matmuls, against cuBLAS"] == (0.7, False)
    assert found["The float16 matmul, against cuBLAS"] == (0.7, True)
    assert found["float16 attention, in TFLOP/s"] == (250, False)
    measured.contestants["PyTorch"] = "2 on the CPU"
    assert verdicts(measured)["The float16 matmul, against cuBLAS"] == (None, False)


@pytest.mark.parametrize(
    ("operations", "read", "written", "least_seconds"),
    [(9000, 100, 100, 9), (0, 100, 100, 200 / 400), (0, 200, 0, 200 / 800), (0, 3000, 1000, 2000 / 10 + 2000 / 20)],
    ids=["arithmetic", "a copy in cache", "a read in cache", "memory"],
)
def test_the_roofline_takes_the_bandwidth_of_the_rows_own_size(operations, read, written, least_seconds):
    roofline = Roofline(1000, [Bandwidth(100, 800, 400), Bandwidth(1000, 20, 10), Bandwidth(10**6, 2, 1)])
    assert (
        roofline.share(timed("row", "general", {"kernelgen": 1000}, operations, read, written)) == least_seconds / 1000
    )


def test_the_limits_of_a_device_are_measured(target, monkeypatch):
    for name, value in {"FOOTPRINTS": (2**15, 2**16), "TRAFFIC": 2**12, "STEPS": 2**10}.items():
        monkeypatch.setattr(roofline, name, value)
    monkeypatch.setattr(roofline, "GPU_THREADS_PER_UNIT", 256)
    limits = roofline.measure_roofline(target, [], rounds=1)
    assert [one.footprint for one in limits.bandwidths] == [2**15, 2**16]
    assert min(limits.peak, *(min(one.read, one.copy) for one in limits.bandwidths)) > 0
    assert limits.or_better(replace(limits, peak=1e30)) == replace(limits, peak=1e30)


def test_stored_results_are_reported_and_drawn(tmp_path):
    stored = results.load(Path(__file__).with_name("benchmarks_format_1.json"))
    matmul = next(line for line in report.report(stored).splitlines() if line.startswith("| matmul-256"))
    assert [cell.strip() for cell in matmul.split("|")[1:-1]] == [
        *("matmul-256", "500 us (0%)", "1 ms (0%)", "750 us (0%), allocates", "2 ms (0%), Adams2019", "250 us (0%)"),
        *("1.50x", "3.00x", "2.00x", "2.00x", "1.50x", "4.00x", "67.1 GFLOP/s", "67%", "0.50 s", "packed 256 KiB"),
    ]
    plot(stored, tmp_path / "roofline.svg")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "roofline.svg").getroot().itertext()}
    assert {"1. matmul-256", "67", "10 GB/s over 512 MiB, up to 100 GFLOP/s"} < texts
    with pytest.raises(BenchmarkError, match="needs the roofline"):
        plot(replace(stored, roofline=None), tmp_path / "roofline.svg")


def test_a_first_call_is_timed_away_from_the_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(tmp_path))
    assert first_call("small-scheduled-add", "c") > 0
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_leaves_the_old_results(tmp_path, monkeypatch):
    def write_half(path, text):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError("no space left")

    path, old = tmp_path / "results.json", results_of(timed("row", "general", {"kernelgen": 1}))
    results.save(old, path)
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(OSError, match="no space"):
        results.save(results_of(), path)
    assert list(tmp_path.iterdir()) == [path]
    assert results.load(path) == old


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 2}'])
def test_a_file_that_holds_no_results_is_named(text, tmp_path):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(BenchmarkError, match=r"other\.json"):
        results.load(path)


def test_runs_on_different_settings_are_not_mixed():
    with pytest.raises(BenchmarkError, match=r"with 2 threads to one of .* with 4 threads"):
        results_of().take_rows_of(replace(results_of(), threads=4))


def test_a_whole_name_picks_one_row_and_a_part_picks_all_that_have_it():
    names = ["matmul-256", "scheduled-matmul-256", "softmax"]
    assert choose(names, ["softmax", "matmul-256"]) == ["matmul-256", "softmax"]
    assert choose(names, ["256"]) == names[:2]


def run_harness(*options, **environment):
    command = [sys.executable, "-m", "benchmarks", *options]
    return subprocess.run(command, cwd=overheads.ROOT, env=os.environ | environment, capture_output=True, text=True)


def test_command_gives_peers_their_best_kernels_and_the_same_threads(tmp_path):
    path, options = tmp_path / "results.json", ["--target=c", "--peers=NumPy", "--rounds=2", "--threads=1", "--json"]
    done = run_harness("small-scheduled-add", *options, path, OPENBLAS_CORETYPE="Nehalem")
    assert done.returncode == 0, done.stderr
    assert "Speed-up" in done.stdout
    stored = json.loads(path.read_text())
    [row] = stored["workloads"].values()
    assert len(row["timings"]["kernelgen"]["samples"]) == 2
    assert stored["overheads"] == {}
    assert stored["machine"]["processor"]["name"]
    assert stored["machine"]["thread_pools"]
    for pool in stored["machine"]["thread_pools"]:
        assert pool["num_threads"] == 1
        assert pool.get("architecture") != "Nehalem"

    added = run_harness("small-scheduled-sum", "--add", *options, path)
    assert list(results.load(path).workloads) == ["small-scheduled-add", "small-scheduled-sum-rows"]
    assert run_harness("--redraw", "--json", path).stdout == added.stdout


def test_unknown_row_is_an_error():
    done = run_harness("matmul", "convolutions")
    assert done.returncode == 1
    assert "no row's name contains 'convolutions'" in done.stderr
