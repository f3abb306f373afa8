"""`format_1.jsonl` was written by this format's first version. Its times and its device are made up."""

import json
import multiprocessing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._auto.logs import lookup
from kernelgen._auto.logs.log import Log
from kernelgen.errors import KernelgenWarning
from kernelgen.tune._writer import append, opened
from tests.tune.helpers import Scripted, lines_of, tiled, tune

SAMPLE = Path(__file__).with_name("format_1.jsonl")
TEXT = SAMPLE.read_text()
X = np.random.default_rng(0).standard_normal((48, 48), np.float32)


def square(x):
    k = te.reduce_axis((0, x.shape[0]))
    return te.compute(x.shape, lambda i, j: te.sum(x[i, k] * x[k, j], axis=k))


@pytest.fixture(autouse=True)
def on_the_samples_device(monkeypatch):
    monkeypatch.setattr(lookup, "describe_device", lambda where: "a device")


def calls_of(log, function=square):
    return kg.jit(function, "c", log=log).schedule(X).as_python()


def changed(**fields):
    return "".join(json.dumps(record | fields) + "\n" for record in lines_of(SAMPLE))


def test_the_stored_sample_still_applies():
    assert calls_of(SAMPLE) != calls_of(None)
    np.testing.assert_allclose(kg.jit(square, "c", log=SAMPLE)(X), X @ X, atol=1e-4)
    assert "2, 2" in tiled.tuned(8, (1, 2), log=SAMPLE)[0].as_python()


SAVED = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "blank lines": TEXT.replace("\n", "\n\n  \n").encode(),
    "no last line end": TEXT.rstrip().encode(),
    "another time zone": TEXT.replace("T14:", " 20:").replace("+00:00", "+0600").encode(),
    "joined": TEXT.rstrip().encode("utf-8-sig") + TEXT.encode("utf-8-sig"),
    "torn, then joined": (TEXT[:100] + TEXT).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_and_grows_however_it_was_saved(form, log):
    log.write_bytes(SAVED[form])
    records = Log(SAMPLE).records
    assert Log(log).records == records
    append(log, [new := replace(records[-1], date="9999")])
    assert Log(log).records == [*records, new]


def test_a_record_may_be_torn_anywhere(log):
    records, line = Log(SAMPLE).records, lines_of(SAMPLE, "choice")[0]
    line = json.dumps(line | {"trace": {"steps": [[None, True, -1.5e-07]]}}, separators=(",", ":"))
    for length in range(1, len(line)):
        log.write_text(records[0].to_line() + "\n" + line[:length])
        append(log, records[1:2])
        assert Log(log).records == records[:2]


def append_many(log, name):
    record = max(Log(SAMPLE).records, key=lambda each: len(each.to_line()))
    for count in range(100):
        append(log, [replace(record, name=f"{name}{count}" * 1000)])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_processes_append_to_one_log(log):
    processes = [multiprocessing.get_context("fork").Process(target=append_many, args=(log, name)) for name in "ab"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert len(lines_of(log)) == len(Log(log).records) == 200


CODE = {"format": 1, "steps": [[{"stage": 1}, "pragma", [0, "import_c", "int x;"], {}]]}


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (changed(format=2), "has the format 2"),
        (changed(device="another"), "are for c on another"),
        (changed(target="cuda"), "are for cuda on a device"),
        (changed(definition="0"), "of another definition"),
        (changed(speedup="fast"), "no valid speedup"),
        (changed(trace={"format": 1, "steps": [[None, "__init__", [], {}]]}), "no longer applies"),
        (changed(trace=CODE), "holds code"),
        (changed(trace=None, schedule="0"), "rules now make another schedule"),
        (changed(kind="trial"), "was interrupted"),
        (None, "no such file"),
    ],
    ids=lambda value: value if value and len(value) < 40 else "",
)
def test_a_record_that_does_not_apply_is_skipped_with_a_warning(text, warning, log):
    if text:
        log.write_text(text)
    with pytest.warns(KernelgenWarning, match=warning):
        assert calls_of(log) == calls_of(None)


def test_a_damaged_line_is_reported_at_the_users_call(log):
    log.write_text(TEXT.replace("}\n", ",}\n", 1))
    with pytest.warns(KernelgenWarning, match="line 1 is not JSON") as caught:
        assert calls_of(log) == calls_of(SAMPLE)
    assert caught[0].filename == __file__


def test_knobs_that_a_template_no_longer_offers_are_skipped(log):
    log.write_text(changed(knobs={"rows": 3, "columns": 2}))
    with pytest.warns(KernelgenWarning, match="other knobs"):
        assert tiled.tuned(8, (1, 2), log=log)[0].as_python() == tiled(8, (1, 2))[0].as_python()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_a_log_in_another_encoding_is_refused_by_name_and_left_alone(encoding, log):
    log.write_bytes(stored := ("\ufeff" + TEXT).encode(encoding))
    with pytest.raises(kg.FormatError, match=r"is UTF-16 text.*Save it as UTF-8"):
        opened(log)
    assert log.read_bytes() == stored


def test_a_file_that_is_no_log_is_left_alone(log):
    log.write_text("import this\n")
    with pytest.raises(kg.FormatError, match="not a tuning log"):
        tune(tiled, log=log, executor=Scripted(None))
    assert log.read_text() == "import this\n"


def test_a_later_run_overturns_a_choice(log):
    first = Scripted(lambda recipe: 1 + (recipe == first.measured[0]["entries"][0]["recipe"]))
    assert tune(square, X, trials=2, log=log, executor=first).speedup == 2 and calls_of(log) != calls_of(None)
    result = tune(square, X, trials=1, log=log, executor=Scripted(lambda recipe: 1))
    assert result.speedup == 1 and calls_of(log) == calls_of(None)


def test_trials_beside_an_older_default_are_not_resumed(log):
    log.write_text(changed(baseline="0"))
    with pytest.warns(KernelgenWarning, match="3 trials of square were timed beside another default"):
        result = tune(square, X, trials=1, log=log, executor=Scripted(lambda recipe: 1))
    assert [trial.is_resumed for trial in result.trials] == [False]


def test_a_rules_own_code_stays_out_of_the_log(log):
    @kg.rules.schedule_kernel.register("with_code")
    def rule(s, kernel):
        s[kernel.output].pragma(kernel.output.op.axis[0], "import_c", f"// secret {kernel.choose('k', 0, [0, 1])}")

    def function(x):
        return x + 1

    target, executor = "c -keys=with_code,cpu", Scripted(lambda recipe: 1 + ("secret 0" in str(recipe)))
    assert tune(function, X, target=target, trials=2, log=log, executor=executor).speedup == 2
    assert "secret" not in log.read_text()
    assert "secret 1" in kg.jit(function, target, log=log).source(X)
