"""The search, the final and the budget, on times that are made up."""

import math
import statistics
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import graph, te
from kernelgen.tune._samplers import Sampler
from kernelgen.tune._statistics import Rounds
from kernelgen.tune._tree import Descent, following
from tests.tune.helpers import Scripted, factors_of, lines_of, tiled, tune


def best_at_4_by_2(recipe):
    rows, columns = factors_of(recipe)
    return 1e-3 * (1 + abs(rows - 4) + abs(columns - 2))


@pytest.mark.parametrize("search", ["guided", "random", "grid"])
def test_a_small_space_is_tried_once_and_the_default_first(search):
    result = tune(tiled, trials=100, search=search, executor=Scripted(best_at_4_by_2, noise=0.02))
    assert result.trials[0].knobs == {"rows": 1, "columns": 1}
    assert len({str(trial.knobs) for trial in result.trials}) == len(result.trials) == 16
    assert result.best.knobs == {"rows": 4, "columns": 2} and result.speedup == pytest.approx(5, rel=0.05)


@pytest.mark.parametrize("is_default_good", [True, False])
def test_the_guided_search_is_ahead_of_random_sampling(is_default_good):
    ideal = {"a": 4, "b": 2, "c": 3, "d": 6, "e": 3}

    def best_found(method, seed):
        sampler, best = Sampler(method, seed, is_default_good), 0
        for trial in range(24):
            walk = Descent(sampler.root, sampler.propose() if trial else following({}))
            speedup = math.exp(-sum(abs(walk.choose(name, 3, range(8)) - ideal[name]) for name in ideal) / 5)
            sampler.learn(walk)
            sampler.tell(walk.taken, speedup)
            best = max(best, speedup)
        return best

    guided, random = (statistics.mean(best_found(method, seed) for seed in range(5)) for method in ("guided", "random"))
    assert guided > 1.1 * random


@pytest.mark.parametrize("seed", range(3))
def test_noise_does_not_unseat_the_default(seed):
    result = tune(tiled, trials=16, search="random", executor=Scripted(lambda recipe: 1e-3, noise=0.2, seed=seed))
    assert max(trial.speedup for trial in result.trials) > 1.05
    assert (result.speedup, result.best.knobs) == (1, {"rows": 1, "columns": 1})
    assert "the default stays" in str(result)


def test_a_finalist_that_fails_in_the_final_gives_way_to_the_next(log):
    def seconds(recipe):
        is_final = executor.jobs[-1]["afresh"]
        return "wrong" if is_final and factors_of(recipe) == [4, 2] else best_at_4_by_2(recipe)

    executor = Scripted(seconds)
    result = tune(tiled, trials=16, search="grid", executor=executor, log=log)
    assert (result.failures, result.speedup) == ({"wrong": 1}, pytest.approx(2.5))
    assert lines_of(log, "choice")[0]["knobs"] == result.best.knobs != {"rows": 4, "columns": 2}


def test_an_interrupted_run_resumes_and_spends_what_is_left(log):
    def seconds(recipe):
        if len(first.measured) > 10:
            raise KeyboardInterrupt
        return best_at_4_by_2(recipe)

    first, second = Scripted(seconds), Scripted(best_at_4_by_2)
    with pytest.raises(KeyboardInterrupt):
        tune(tiled, trials=13, executor=first, log=log)
    assert len(lines_of(log, "trial")) == 10
    result = tune(tiled, trials=13, executor=second, log=log)
    assert [trial.is_resumed for trial in result.trials] == [True] * 10 + [False] * 3
    assert len({str(trial.knobs) for trial in result.trials}) == 13
    assert "13 trials, 10 of them from the log" in str(result)
    # A run that has ended is built on.
    assert len(tune(tiled, trials=2, executor=second, log=log).trials) == 15


def test_times_of_two_kinds_of_device_are_not_mixed(log):
    executor = Scripted(best_at_4_by_2, devices=["old", "new", "new"])
    assert tune(tiled, trials=3, executor=executor, log=log).device == "new"
    assert {record["device"] for record in lines_of(log)} == {"new"}
    assert len([job for job in executor.jobs if job["action"] == "measure"]) > len(executor.measured)
    result = tune(tiled, trials=3, executor=Scripted(best_at_4_by_2, devices=["old"]), log=log)
    assert not any(trial.is_resumed for trial in result.trials)


def test_a_models_trials_go_to_its_costliest_kernel():
    x, y = graph.var("x", shape=(256, 256)), graph.var("y", shape=(48, 48))
    model = graph.Function([x, y], graph.Tuple([graph.call(kg.ops.matmul, each, each) for each in (y, x)]))
    result = tune(model, trials=8, executor=Scripted(lambda recipe: 1.0))
    assert Counter(trial.kernel for trial in result.trials).keys() == {result.kernels[0].name}
    assert result.kernels[0].args[0].shape[0] == 256 and result.untimed == 1
    with pytest.raises(kg.ArgumentError, match=r"\.kernels"):
        _ = result.best


@pytest.mark.parametrize(("speedup", "count"), [(0.3, 1), (0.8, 2), (1.1, 12), (1.5, 36)])
def test_a_laggard_gets_few_samples_and_a_leader_many(speedup, count):
    rounds = Rounds(3, 12, seconds=1, bar=1.1)
    assert next(n for n in range(100) if rounds.are_enough([[speedup, 1]] * n, elapsed=0)) == count


def test_examples_may_be_another_librarys_arrays_on_a_device():
    import pyopencl as cl
    import pyopencl.array

    x = np.arange(6, dtype=np.float32)
    theirs = pyopencl.array.to_device(cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1])), x)
    np.testing.assert_array_equal(kg.jit(lambda x: x + 1)._example([theirs], {})[2], [x])


def test_seconds_end_a_run():
    assert tune(tiled, 64, range(1, 65), seconds=0.2, search="random", executor=Scripted(best_at_4_by_2)).trials


def test_an_executor_that_is_gone_stops_the_run_with_the_cause():
    executor = ThreadPoolExecutor(1)
    executor.shutdown()
    with pytest.raises(kg.DeviceError, match="after shutdown"):
        tune(tiled, trials=3, executor=executor)


def test_what_people_see(tmp_path, capsys):
    def seconds(recipe):
        return "crash" if factors_of(recipe) == [1, 2] else best_at_4_by_2(recipe)

    result = tune(tiled, trials=16, search="grid", executor=Scripted(seconds), progress=True)
    shown = capsys.readouterr().err
    for expected in ("16 trials, best so far 5.00x", "tiled: 5.00x, from 5 ms to 1 ms", "1 crash: as scripted"):
        assert expected in shown
    best = result.plot(tmp_path / "plot.svg").axes[0].lines[-1].get_ydata()
    assert list(best) == sorted(best) and best[-1] == pytest.approx(5)
    assert "5.00x in the final" in (tmp_path / "plot.svg").read_text()
    A, B = tiled()[1]
    names = {"A": A, "B": B}
    exec(result.as_python(), names)
    assert str(kg.lower(names["s"], [A, B])) == str(kg.lower(result.best.schedule, result.best.args))


@kg.tune.template
def symbolic(config):
    A = te.placeholder((te.var("n"),))
    B = te.compute(A.shape, lambda i: A[i])
    return te.create_schedule(B.op), [A, B]


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        (tiled, {"trials": 0}, "trials= takes a whole number above 0"),
        (tiled, {"seconds": "60"}, "seconds= takes a number"),
        (tiled, {"timeout": math.nan}, "timeout= takes"),
        (tiled, {"search": "xgb"}, "search= is one of"),
        (tiled, {"executor": 4}, "concurrent.futures.Executor"),
        (tiled, {"params": {}}, "are for a model"),
        (tiled, {"log": 3}, "path of a file"),
        (np.zeros(3), {}, "a jitted function, a template or a model"),
        (kg.jit(lambda: None), {}, "its own target"),
        (kg.tune.template(lambda config: None), {}, "must return a schedule"),
        (symbolic, {}, "n has no value"),
    ],
)
def test_misuse_is_explained(subject, options, message):
    with pytest.raises(kg.ArgumentError, match=message):
        tune(subject, **{"executor": Scripted(best_at_4_by_2)} | options)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match=r"pip install .*optuna"):
        tune(tiled, executor=Scripted(best_at_4_by_2))
