"""Runs with real workers."""

import signal
import time
from concurrent.futures import Executor

import numpy as np
import pytest

import kernelgen as kg
from benchmarks import search
from kernelgen import graph, te
from kernelgen._core.workers import Worker
from kernelgen.tune import _machine, _statistics
from tests.runtime.programs import start_python
from tests.tune.helpers import lines_of, planted, tiled, tune

RANDOM = np.random.default_rng(0)


@pytest.fixture
def challenger_wins(monkeypatch):
    """Whatever the real times are, so that a schedule other than the default is stored and used."""
    monkeypatch.setattr(_statistics, "speedup", lambda samples, position: 1.0 + (len(samples[0]) > 1))
    monkeypatch.setattr(_statistics, "is_faster", lambda samples, position: True)


@pytest.mark.slow
def test_planted_candidates_neither_win_nor_stop_the_run(pool, log):
    kinds = ["slow", "wrong", "lazy", "other", "crash", "hang", "broken", "illegal", "fast"]
    template = planted(kinds)
    result = tune(template, trials=20, search="grid", timeout=6, executor=pool, log=log)
    outcomes = ["ok", "wrong", "wrong", "wrong", "crash", "timeout", "compile error", "refused", "ok"]
    assert [(trial.knobs["kind"], trial.outcome) for trial in result.trials] == list(zip(kinds, outcomes, strict=True))
    assert result.best.knobs == {"kind": "fast"}
    for expected in ("3 wrong: B[0, 37] cannot be", "1 crash: Segmentation fault", "1 timeout", "1 refused"):
        assert expected in str(result)
    assert "twice" not in log.read_text()
    source = kg.build(*template.tuned(log=log), "c").get_source()
    assert "twice" in source and "wait" not in source


def test_a_wrong_default_of_a_template_is_replaced(pool):
    result = tune(planted(["wrong", "other", "fast"]), trials=5, search="grid", executor=pool)
    assert (result.best.knobs, result.failures) == ({"kind": "fast"}, {"wrong": 2})
    assert "stands in for the default" in str(result)
    with pytest.raises(kg.ScheduleError, match=r"no candidate works(.|\n)*2 wrong"):
        tune(planted(["wrong", "lazy"]), trials=5, executor=pool)


def test_a_lambda_is_tuned_and_then_runs_its_winner(target, pool, log, challenger_wins):
    def function():
        return lambda x, scale: (x * scale).sum(axis=1)

    x = np.asfortranarray(RANDOM.standard_normal((16, 512)).astype(">f4"))
    jitted = kg.jit(function(), target)
    default = jitted.source(x, 2.0)
    result = kg.tune.tune(jitted, x, 2.0, trials=2, log=log, executor=pool, progress=False)
    assert set(result.failures) <= {"duplicate", "refused"}
    if len(result.trials) > 1:
        assert jitted.source(x, 2.0) != default
    assert kg.jit(function(), target, log=log).source(x, 2.0) == jitted.source(x, 2.0)
    np.testing.assert_allclose(jitted(x, 3.0), (x * 3).sum(axis=1), atol=1e-4)


def test_a_model_is_timed_without_packing_its_weights(pool, log, challenger_wins):
    x, w = graph.var("x", shape=(12, 32)), graph.var("w", shape=(32, 32))
    model = graph.Function([x, w], graph.call(kg.ops.matmul, graph.call(kg.ops.matmul, x, w), w))
    data, weights = (RANDOM.standard_normal(shape, np.float32) for shape in [(12, 32), (32, 32)])
    result = tune(model, params={"w": weights}, trials=2, executor=pool)
    assert set(result.failures) <= {"duplicate"} and result.speedup == 2
    result.save(log)
    default, tuned = (graph.build(model, "c", params={"w": weights}, log=each) for each in (None, log))
    assert default.get_lib().get_source() != tuned.get_lib().get_source()
    module = graph.GraphModule(tuned["default"](kg.cpu()))
    module.run(x=data)
    np.testing.assert_allclose(module.get_output(0).numpy(), data @ weights @ weights, atol=1e-3)


def test_limits_and_equal_sources_are_found_before_compiling(pool):
    @kg.tune.template
    def copy(config):
        A = te.placeholder((8192,), name="A")
        B = te.compute(A.shape, lambda i: A[i], name="B")
        s = te.create_schedule(B.op)
        block, thread = s[B].split(B.op.axis[0], factor=config.choose("threads", 256, [256, 8192]))
        if config.choose("reorder", False, [False, True]):
            s[B].reorder(block, thread)
        s[B].bind(block, te.thread_axis("blockIdx.x"))
        s[B].bind(thread, te.thread_axis("threadIdx.x"))
        return s, [A, B]

    class Watched(Executor):
        _max_workers, actions = 1, []

        def submit(self, function, job):
            self.actions.append(job["action"])
            return pool.submit(function, job)

    result = tune(copy, target="sim", trials=4, search="grid", executor=Watched())
    assert [trial.outcome for trial in result.trials] == ["ok", "duplicate", "refused", "refused"]
    assert "8192" in result.trials[2].detail and Watched.actions.count("measure") == 1


def test_a_worker_does_not_measure_for_another_kind_of_device():
    job = {"action": "measure", "target": {"kind": "c"}, "device_id": 0, "device": "another processor, 64 units"}
    assert _machine.perform(job)["outcome"] == "elsewhere"


def test_nothing_runs_beside_a_measurement(monkeypatch):
    spans, ask = [], Worker.ask

    def timed(worker, seconds, request, *args, **arguments):
        start = time.monotonic()
        try:
            return ask(worker, seconds, request, *args, **arguments)
        finally:
            spans.append((start, time.monotonic(), request, worker))

    monkeypatch.setattr(Worker, "ask", timed)
    tune(tiled, 16, trials=5, workers=2, target="sim")
    samples = [span for span in spans if span[2] == "time"]
    assert samples and len({span[3] for span in spans}) == 2
    for start, end, _, worker in samples:
        assert not [span for span in spans if span[3] is not worker and span[0] < end and start < span[1]]


@pytest.mark.needs("long-tuning")
def test_the_comparison_of_searches_runs():
    found = search.speedups(search.TEMPLATE, "c", trials=2, seeds=1)
    assert found.keys() == {"guided", "random"} and all(speedup >= 1 for [speedup] in found.values())


SCRIPT = """
import sys
import kernelgen as kg
from tests.tune.helpers import tiled

print("started", flush=True)
kg.tune.tune(tiled, 8, range(1, 9), trials=64, log=sys.argv[1], target="sim", workers=1)
"""


@pytest.mark.needs("long-tuning")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_script_with_no_guard_is_stopped_and_resumed(stop, pool, log):
    process = start_python(f"import signal; signal.signal(2, signal.default_int_handler)\n{SCRIPT}", str(log))
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 2):
        time.sleep(0.05)
    process.send_signal(stop)
    printed, errors = process.communicate(timeout=300)
    assert printed == "started\n" and "best so far" in errors and process.returncode != 0
    earlier = [record["knobs"] for record in lines_of(log, "trial")]
    count = len(lines_of(log)) + 1
    result = tune(tiled, 8, range(1, 9), trials=count, log=log, target="sim", executor=pool)
    assert [trial.knobs for trial in result.trials if trial.is_resumed] == earlier
    assert len({str(trial.knobs) for trial in result.trials}) == len(result.trials) > len(earlier)
