"""The commands that look at the machine, and what all commands share."""

import configparser
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import kernelgen as kg
from kernelgen._core.cache import DiskEntry
from kernelgen._runtime.calls.function import ModuleFunction
from kernelgen._tools.cli import cache, demo, packages, probe
from kernelgen._tools.cli.targets import parse_target
from kernelgen.target import Target

ROOT = Path(__file__).parents[3]
SETTINGS = configparser.ConfigParser()
SETTINGS.read(ROOT / "setup.cfg")


def test_help_version_and_mistakes(cli, refused):
    assert cli("--version").out == f"kernelgen {SETTINGS['metadata']['version']}\n"
    for name in ("devices", "doctor", "demo", "compile", "run", "tune", "cache"):
        assert name in cli("").out and "--json" in cli(f"{name} --help").out
    assert cli("help run").out == cli("run -h").out
    refused("docter", "Try doctor")
    refused("demo --size 0", "whole number above 0")
    refused("demo --colour", "--colour")
    refused("demo -t cudda", "not a kind of target")
    failed = cli("--json compile absent.py", code=2)
    assert failed.data == {"error": "There is no file absent.py.", "exit_code": 2}


@pytest.mark.parametrize(
    ("error", "code", "words"), [(KeyboardInterrupt, 130, "Interrupted"), (ZeroDivisionError, 70, "--traceback")]
)
def test_an_interrupt_and_a_bug(cli, refused, monkeypatch, error, code, words):
    def fail():
        raise error

    fail.__code__ = fail.__code__.replace(co_filename=cache.__file__)
    monkeypatch.setattr(cache, "stored_files", fail)
    refused("cache", words, code)
    assert "Traceback" in cli("cache --traceback", code=code).err


def test_a_closed_pipe_is_not_an_error_message():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "kernelgen", "cache"]
    done = subprocess.run(command, cwd=ROOT, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [(" CUDA -arch=sm_90 ", "cuda -arch=sm_90"), ("cpu", "c"), ("cpu(0)", "c"), ("OpenCL:1", "opencl -from_device=1")],
)
def test_targets_as_typed(typed, meant):
    assert parse_target(typed) == Target(meant)


def test_devices(cli):
    listed = cli("devices --json").data["devices"]
    assert [kg.device(parse_target(each["target"])) for each in listed] == kg.devices()
    assert all(each["name"] in cli("devices").out for each in listed)


def test_cache_clears_its_own_files_only(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(folder := tmp_path / "my cache"))
    assert cli("cache --json").data["entries"] == 0
    DiskEntry(["key"]).write(b"x" * 1000)
    [entry] = folder.glob("kernels/*/*")
    (mine := entry.with_name("notes.txt")).write_text("mine")
    assert cli("cache path").out == f"{folder}\n"
    assert cli("cache --json").data["bytes"] == entry.stat().st_size
    assert "Removed 1 entry" in cli("cache CLEAR").out
    assert mine.exists() and not entry.exists()


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """Child processes find no compiler, and no driver's binding. Gives the folder of their modules."""
    for module in ("pyopencl", "pycuda", "cuda", "vulkan", "moderngl", "hip", "Metal"):
        (tmp_path / f"{module}.py").write_text("raise ImportError('absent')")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CC", raising=False)
    return tmp_path


def test_doctor_with_no_driver_and_no_compiler(cli, bare):
    found = cli("doctor --json", code=3).data
    states = {each["kind"]: each["state"] for each in found["backends"]}
    assert states == dict.fromkeys(Target.list_kinds(), "missing") | {"sim": "ok"}
    for each in found["backends"]:
        assert each["kind"] == "sim" or " install " in " ".join(each["problems"])
    assert [each["name"] for each in found["extras"]] == list(SETTINGS["options.extras_require"])
    assert "gcc" in found["advice"][0]["command"]
    assert ("pyopencl[pocl]" in found["advice"][-1]["command"]) == (sysconfig.get_platform() == "linux-x86_64")
    assert "kernelgen[" not in str(found)


def test_doctor_outlives_a_driver_that_crashes_and_tries_the_compiler(cli, bare):
    (bare / "pyopencl.py").write_text("import os; print('noise', flush=True); os.kill(os.getpid(), 9)")
    (bare / "cc").write_text('#!/bin/sh\n[ "$1" = --version ] && echo cc 1.0 || { echo "no stdint.h"; exit 1; }\n')
    (bare / "cc").chmod(0o755)
    text = " ".join(cli("doctor opencl CPU sim", code=3).out.split())
    assert "broken opencl Its driver ended the process: Killed (signal 9). noise" in text and "ok sim" in text
    assert "broken c " in text and "Compiler: cc 1.0 A small kernel failed" in text and "no stdint.h" in text


def test_doctor_outlives_a_driver_that_hangs(cli, bare, monkeypatch):
    (bare / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(probe, "PATIENCE_SECONDS", 0.1)
    assert "no answer" in cli("doctor opencl", code=3).out


def test_doctor_names_the_packages_of_an_extra(cli, refused, monkeypatch):
    assert cli("doctor onnx --json").data["ok"]
    refused("doctor tpu", "neither a target")
    versions = {"mkdocs": "1.10.0rc1", "mkdocs-material": "9.4"}

    def version(name):
        if name not in versions:
            raise packages.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(packages.metadata, "version", version)
    [docs] = cli("doctor docs --json", code=3).data["extras"]
    assert docs["missing"] == ["mkdocs-material>=9.5 (found 9.4)", "mkdocstrings-python"]
    assert "pip install" in docs["install"] and '"mkdocs-material<10,>=9.5"' in docs["install"]


def test_demo(cli, tmp_path, monkeypatch):
    """NumPy is timed before any kernel has started threads, and each is followed by a pause."""
    events, best, bind = [], demo._best, ModuleFunction.bind
    monkeypatch.setattr(demo, "_TIMING_SECONDS", 0)
    monkeypatch.setattr(demo, "_best", lambda call: events.append(call.__name__) or best(call))
    monkeypatch.setattr(demo.time, "sleep", lambda seconds: events.append("pause"))
    monkeypatch.setattr(ModuleFunction, "bind", lambda *args: events.append("kernel") or bind(*args))
    done = cli("demo --target c --size 16 --json -o demo.c")
    assert events[:3] == ["in_numpy", "pause", "kernel"]
    assert done.data["matches_numpy"] and done.data["seconds"] > 0
    assert "layer_kernel" in (tmp_path / "demo.c").read_text()


def test_demo_with_only_the_simulator(cli, refused, monkeypatch):
    monkeypatch.setattr(kg.runtime, "enabled", lambda kind: kind == "sim")
    monkeypatch.setenv("CC", "absent-cc")
    text = cli("demo --size 4").out
    assert "matches NumPy" in text and "kernelgen doctor" in text
    refused("demo -t c", "absent-cc", 3)
