"""The wheel holds everything, and works away from the repository."""

import email
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import requires
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from kernelgen._core import extras

ROOT = Path(__file__).parent.parent
INSTALLED_AS = {"kernelgen": "kernelgen", "backends": "kernelgen/backends", "templates": "kernelgen/templates"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The unpacked wheel. It is made from the sdist, so that both are checked."""
    work = tmp_path_factory.mktemp("packaging")
    source = work / "source"
    for folder in INSTALLED_AS:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", work, source], check=True)
    [archive] = work.glob("*.whl")
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(work / "wheel")
    return work / "wheel"


def files_under(folder):
    """Links to folders are not followed."""
    return {
        Path(parent, name).relative_to(folder)
        for parent, _, names in os.walk(folder)
        for name in names
        if Path(parent).name != "__pycache__" and not name.startswith(".")
    }


def test_wheel_holds_every_source_file_and_nothing_else(wheel):
    sources = {installed / path for folder, installed in INSTALLED_AS.items() for path in files_under(ROOT / folder)}
    shipped = {path for path in files_under(wheel) if not path.parts[0].endswith(".dist-info")}
    assert shipped == sources, "setup.cfg must list every package and every kind of data file"
    assert Path("kernelgen/py.typed") in shipped


def test_plain_install_brings_three_dependencies_and_one_of_theirs(wheel):
    [path] = wheel.glob("*.dist-info/METADATA")
    metadata = email.message_from_string(path.read_text(encoding="utf-8"))
    requirements = map(Requirement, metadata.get_all("Requires-Dist"))
    plain = {each.name for each in requirements if each.marker is None}
    assert plain == {
        "jinja2",
        "numpy",
        "platformdirs",
        "pyopencl",
    }
    assert "platformdirs" in {Requirement(each).name for each in requires("pyopencl")}
    assert {"pocl", "cuda", "nvrtc", "test", "bench"} <= set(metadata.get_all("Provides-Extra"))


@pytest.mark.parametrize(
    ("system", "machine", "has_pocl"),
    [("linux", "x86_64", True), ("linux", "aarch64", False), ("darwin", "x86_64", False), ("win32", "AMD64", False)],
)
def test_pocl_is_asked_for_only_where_pip_has_it(wheel, monkeypatch, system, machine, has_pocl):
    [path] = wheel.glob("*.dist-info/METADATA")
    listed = email.message_from_string(path.read_text(encoding="utf-8")).get_all("Requires-Dist")
    [line] = [each for each in listed if "[pocl]" in each]
    assert (
        Requirement(line).marker.evaluate({"sys_platform": system, "platform_machine": machine, "extra": "pocl"})
        == has_pocl
    )
    monkeypatch.setattr(extras, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert bool(extras._for_this_platform([line])) == has_pocl


def test_a_checkout_that_is_not_installed_still_says_what_to_install(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    assert (extras.install_command("cuda"), extras.own_version()) == ('pip install ".[cuda]"', "(not installed)")


def test_wheel_generates_source_from_another_directory(wheel, tmp_path):
    script = """
import kernelgen as kg
from kernelgen import te

A = te.placeholder((8,), name="A")
B = te.compute((8,), lambda i: A[i] + 1, name="B")
s = te.create_schedule(B.op)
s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
print(kg.__file__)
for target in ("opencl", "cuda"):
    print(kg.build(s, [A, B], target).get_source())
"""
    environment = os.environ | {"PYTHONPATH": str(wheel)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.startswith(str(wheel))
    assert "get_local_id" in output
    assert "__global__" in output


@pytest.mark.slow
def test_a_clone_without_links_runs_from_its_root(tmp_path):
    for folder in INSTALLED_AS:
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    for link in (tmp_path / "kernelgen/backends", tmp_path / "kernelgen/templates"):
        link.unlink(missing_ok=True)
        link.write_text(f"../{link.name}")  # as git does
    script = "import sys, numpy, kernelgen as kg; print(kg.jit(lambda x: x + 1, 'c')(numpy.ones(1)))\n"
    script += "print(*(sys.modules[f'kernelgen.{name}'].__file__ for name in ('backends', 'templates')))"
    result, *files = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert (result, [Path(file).parents[1] for file in files]) == ("[2.]", [tmp_path] * 2)
