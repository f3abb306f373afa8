"""What a process has generated serves the next one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._compiler import cached_build
from tests.jit.helpers import mapped, may_be_serial, random

pytestmark = may_be_serial

PROGRAM = """
import sys
import numpy as np
import kernelgen as kg
from kernelgen._compiler import cached_build
from kernelgen.backends.cpu.compiler import CCompiler
from tests.jit.helpers import mapped, random

if sys.argv[2] == "warm":
    cached_build._lower = cached_build._generate = CCompiler.shared_library = None
jitted, x = kg.jit(lambda x: mapped(abs, x)), kg.nd.array(-random(5, 7), sys.argv[1])
for result in (jitted(x), jitted(x, out=x)):
    np.testing.assert_allclose(result.numpy(), random(5, 7))
"""


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The programs that source has been generated for, with a cache that starts empty."""
    made, generate = [], cached_build._generate
    monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        cached_build, "_generate", lambda program, *rest: made.append(program) or generate(program, *rest)
    )
    return made


def scale(x, by=2):
    return mapped(lambda a: a * by, x)


def test_a_second_process_neither_lowers_nor_compiles(target, tmp_path):
    def machine_code():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "pocl").rglob("*.so")}

    def run(state):
        environment = os.environ | {"KERNELGEN_CACHE_DIR": str(tmp_path), "POCL_CACHE_DIR": str(tmp_path / "pocl")}
        command = [sys.executable, "-c", PROGRAM, target, state]
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
        return machine_code()

    assert run("cold") == run("warm")


def test_the_key_holds_all_that_the_source_depends_on(builds, monkeypatch):
    def unrolled(outputs):
        s = te.create_schedule(outputs)
        s[outputs[0]].unroll(outputs[0].op.axis[0])
        return s

    def sources():
        x, plain = random(4), kg.jit(scale, "c", schedule=te.create_schedule)
        others = [kg.jit(scale, "c", schedule=unrolled), kg.jit(scale, "cuda", schedule=te.create_schedule)]
        return [plain.source(x), plain.source(x, 3), plain.source(x[:3]), *(other.source(x) for other in others)]

    first = sources()
    assert len(set(first)) == len(builds) == 5
    assert sources() == first and len(builds) == 5
    monkeypatch.setattr(cached_build, "own_digest", lambda: "another version")
    assert sources() == first and len(builds) == 10


def test_a_damaged_entry_is_built_again(builds, tmp_path):
    def source():
        return kg.jit(scale, "c").source(random(4))

    expected = source()
    [entry] = (path for path in tmp_path.rglob("*") if path.is_file())
    entry.write_bytes(entry.read_bytes().replace(b"float", b"short"))
    assert source() == source() == expected and len(builds) == 2


def test_a_module_from_the_cache_is_whole(builds, tmp_path):
    x, y = random(4), np.empty(4, np.float32)
    modules = [kg.jit(scale, "c", dynamic={"x": 0}).module(x) for _ in range(3)]
    modules[1].export_library(tmp_path / "scale.so")  # this needs the variant with wide indices
    kg.runtime.load_module(tmp_path / "scale.so")(x, y)
    np.testing.assert_array_equal(y, x * 2)
    assert "int64_t" in modules[2]._artifacts[0].make_wide().source and len(builds) == 2
