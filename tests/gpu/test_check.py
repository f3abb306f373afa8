"""What `make gpu-check` does when something hangs, crashes or faults."""

import json
import os
import time
from argparse import Namespace
from pathlib import Path

import pytest

from tests.gpu import __main__ as command
from tests.gpu import jobs, steps
from tests.gpu.step import Step


@pytest.fixture
def step(tmp_path):
    options = Namespace(double=False, report=tmp_path, kit=tmp_path)
    return Step(options, os.environ | {"TMPDIR": str(tmp_path)}, tmp_path / "step.log", seconds=600)


def outcomes(step):
    return {part["name"]: part["status"] for part in step.parts}


def test_a_command_that_ignores_its_limit_is_ended_with_its_children(monkeypatch, tmp_path):
    """The child holds a named pipe open, so reading that ends only when the child does."""
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    started = tmp_path / "started"
    clock = time.monotonic
    monkeypatch.setattr(jobs, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr(jobs.time, "monotonic", lambda: clock() + 1000 * started.exists())
    script = f"trap '' INT; echo begun; (touch {started}; sleep 600) >{pipe} & wait"
    stuck, never = jobs.run_all([["sh", "-c", script], ["true"]], os.environ, clock() + 500)
    assert (stuck.code, stuck.output, never.code) == (None, "begun\n", None)
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""
    os.close(reader)


def test_a_step_that_breaks_leaves_the_next_to_run_and_steps_run_alone_add_up(monkeypatch, tmp_path):
    def first(step):
        step.record_job("crash", *step.run_all([["sh", "-c", "echo last words; kill -9 $$"]]))
        raise RuntimeError("a mistake")

    def second(step):
        assert json.loads((tmp_path / "report.json").read_text())["steps"]["first"]["status"] == "failed"
        step.record("tool", "skipped", "it is absent")

    monkeypatch.setattr(command, "STEPS", {first: 1, second: 1})
    monkeypatch.setattr(command, "BY_NAME", {"first": first, "second": second})
    monkeypatch.setattr(command, "describe_machine", lambda step: {"device": {"name": "A card"}})
    options = Namespace(double=False, report=tmp_path, kit=tmp_path, seconds=100, steps=[])
    assert command.check(options, tmp_path)
    options.steps = ["second"]
    assert not command.check(options, tmp_path)
    found = json.loads((tmp_path / "report.json").read_text())["steps"]
    assert [part["reason"].splitlines()[-1] for each in found.values() for part in each["parts"]] == [
        *("last words", "RuntimeError: a mistake", "it is absent")
    ]
    assert (found["first"]["limit"], found["second"]["limit"], found["second"]["status"]) == (50, 100, "skipped")
    assert "exit code -9" in (tmp_path / "first.log").read_text()


def test_a_kit_for_another_python_is_named(tmp_path):
    (tmp_path / "kit.json").write_text('{"python": "3.0", "processor": "x86_64"}')
    with pytest.raises(SystemExit, match=r"the kit is for Python 3\.0"):
        command.open_kit(tmp_path)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo '========= Error: Device not supported'; exit 86", {"memcheck": "skipped", "racecheck": "skipped"}),
        ("exit 0", {"memcheck": "skipped", "racecheck": "skipped"}),
        (
            """case "$*" in
                *check) echo '=========     at planted+0x70'; exit 86;;
                *racecheck*softmax) echo '========= Race reported'; exit 86;;
            esac""",
            {"memcheck": "passed", "racecheck": "failed"},
        ),
    ],
    ids=["refused", "blind", "watching"],
)
def test_the_sanitizer_counts_only_where_it_reports_a_planted_fault(step, tmp_path, script, expected):
    (tool := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    step.environment["PATH"] = str(tmp_path)
    steps.sanitizer(step)
    assert outcomes(step) == expected


def test_a_row_that_ends_its_process_leaves_the_others_to_another(step, monkeypatch):
    def harness(self, module, *words, **how):
        job, file = jobs.Job([], 0), Path(words[-1].removeprefix("--json="))
        results = json.loads(file.read_text()) if file.exists() else {"workloads": {}}
        for row in sorted(word for word in words if word[0] != "-"):
            job.output += f"Measuring {row}\n"
            if row == "b":
                return jobs.Job([], 1, job.output + "an illegal access")
            results["workloads"][row] = {"name": row, "failure": ""}
            file.write_text(json.dumps(results))
        return job

    monkeypatch.setattr(Step, "python", harness)
    monkeypatch.setattr("tests.gpu.step.run_all", lambda *args: [jobs.Job([], 0)])
    assert list(step.harness("rows", "cuda", ["c", "b", "a"], [])["workloads"]) == ["a", "c"]
    assert outcomes(step) == {"rows": "failed"}
    assert step.parts[0]["reason"].startswith("b: ") and "illegal access" in step.parts[0]["reason"]


@pytest.mark.needs("cuda", "cuda-double")
def test_a_fault_in_one_test_does_not_spoil_the_next(step, tmp_path):
    """This run has the double, but not the fixture that clears its faults."""
    (tests := tmp_path / "test_inner.py").write_text(
        "from tests.gpu import kernels\n"
        "def test_fault(): kernels.run_planted('memcheck')\n"
        "def test_next(): kernels.run('chain')\n"
    )
    step.pytest("both", "cuda", "-c", jobs.ROOT / "pyproject.toml", "-p", "tests.conftest", tests, workers=1)
    [part] = step.parts
    assert (part["status"], part["passed"], part["failed"], part["not_run"]) == ("failed", 1, 1, 0), part
    [(name, failure)] = part["failures"].items()
    assert name.endswith("test_fault") and "planted" in failure
