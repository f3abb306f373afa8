"""export_library and load_module, from Python."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._compiler.export import container, contents
from kernelgen._core.dtype import FLOAT64, INT32
from kernelgen._core.ir.expr import Const, Op, Var
from kernelgen._core.ir.serialize import from_json, to_json
from kernelgen._runtime.calls import host_program
from kernelgen.backends.cpu import features
from tests.runtime.programs import add_and_reverse, build, check_add_and_reverse, run_python

SAMPLES = Path(__file__).parent / "samples"
CHECK_IN_NEW_PROCESS = """
    import sys
    import kernelgen as kg
    from tests.runtime.programs import check_add_and_reverse

    module = kg.runtime.load_module(sys.argv[1])
    for count in (0, 3, 21):
        check_add_and_reverse(module, kg.device(sys.argv[2]), 5, count)
    print(module.entry_name)
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "f.so"
    add_and_reverse("c").export_library(path)
    return path.read_bytes()


@pytest.fixture
def load_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "SharedLibrary", lambda body: pytest.fail("The file's code was loaded."))

    def load(data):
        (tmp_path / "f.so").write_bytes(data)
        return kg.runtime.load_module(tmp_path / "f.so")

    return load


def with_manifest(data, **changes):
    body, manifest = container.unseal(data, Path("f.so"))
    return container.seal(body, manifest | changes)


def test_another_process_runs_any_size_without_a_compiler(target, tmp_path):
    add_and_reverse(target, 5).export_library(tmp_path / "f.so")
    no_compilers = {"CC": tmp_path / "cc", "KERNELGEN_NVCC": tmp_path / "nvcc", "KERNELGEN_CACHE_DIR": tmp_path}
    assert run_python(CHECK_IN_NEW_PROCESS, tmp_path / "f.so", target, **no_compilers) == "f\n"


def test_a_loaded_module_keeps_its_source_and_checks_and_exports_again(target, device, tmp_path):
    module = add_and_reverse(target)
    module.export_library(tmp_path / "first.so")
    kg.runtime.load_module(tmp_path / "first.so").export_library(tmp_path / "second.so")
    loaded = kg.runtime.load_module(tmp_path / "second.so")
    assert loaded.get_source() == module.get_source()
    check_add_and_reverse(loaded, device)
    with pytest.raises(kg.ArgumentError, match=r"must have shape \(2,\), but has \(3,\). n is 2, from axis 0 of A"):
        loaded(kg.nd.empty((2,), device=device), kg.nd.empty((3,), device=device))


def test_the_wide_variant_is_kept(target, device, tmp_path, monkeypatch):
    module = add_and_reverse(target)
    module.export_library(tmp_path / "f.so")
    loaded = kg.runtime.load_module(tmp_path / "f.so")
    assert loaded._artifacts[0].make_wide().source == module._artifacts[0].make_wide().source
    monkeypatch.setattr(host_program, "MAX_NARROW_INDEX", 0)
    check_add_and_reverse(loaded, device)


def test_a_path_that_is_exported_again_gives_the_new_code(target, device, tmp_path):
    loaded = {}
    for constant in (1, 2):
        add_and_reverse(target, constant).export_library(tmp_path / "f.so")
        loaded[constant] = kg.runtime.load_module(tmp_path / "f.so")
    (tmp_path / "f.so").unlink()
    for constant, module in loaded.items():
        check_add_and_reverse(module, device, constant)


def test_a_file_does_not_name_the_folders_of_its_machine(exported):
    body, manifest = container.unseal(exported, Path("f.so"))
    assert "programs.py" in json.dumps(manifest)
    assert os.fsencode(Path(__file__).parents[2]) not in bytes(body) + json.dumps(manifest).encode()


@pytest.mark.parametrize("kept", [0, 3, 0.5, -100, -12, -1])
def test_a_truncated_file_is_refused(exported, load_bytes, kept):
    with pytest.raises(kg.FormatError, match="truncated"):
        load_bytes(exported[: kept if isinstance(kept, int) else int(len(exported) * kept)])


@pytest.mark.parametrize("position", [0, 5000, -200, -20])
def test_a_changed_byte_is_noticed(exported, load_bytes, position):
    damaged = bytearray(exported)
    damaged[position] ^= 1
    with pytest.raises(kg.FormatError, match="checksum"):
        load_bytes(damaged)


def test_a_foreign_library_is_refused(exported, load_bytes):
    with pytest.raises(kg.FormatError, match="is not from export_library"):
        load_bytes(container.unseal(exported, Path("f.so"))[0])


def test_a_newer_file_is_refused(exported, load_bytes):
    with pytest.raises(kg.FormatError, match="format version 2, and this kernelgen reads version 1"):
        load_bytes(exported.removesuffix(b"1\n") + b"2\n")
    with pytest.raises(kg.FormatError, match=r"does not know.*Novelty"):
        load_bytes(with_manifest(exported, functions=[{"ir": {"nodes": [{"@": "Novelty"}]}}]))


def test_a_file_for_another_processor_is_refused(exported, load_bytes, monkeypatch):
    with pytest.raises(kg.FormatError, match="needs a processor of the kind s390x"):
        load_bytes(with_manifest(exported, processor={"machine": "s390x", "features": []}))
    monkeypatch.setattr(features, "host_features", lambda: {"fpu"})
    with pytest.raises(kg.FormatError, match=r"needs a processor with .*, which this one lacks"):
        load_bytes(exported)


def test_bad_paths_and_compilers_are_named(tmp_path):
    module = add_and_reverse("c")
    with pytest.raises(kg.ArgumentError, match=r"absent\.so cannot be read"):
        kg.runtime.load_module(tmp_path / "absent.so")
    with pytest.raises(kg.ArgumentError, match=r"f\.so cannot be written"):
        module.export_library(tmp_path / "absent" / "f.so")
    with pytest.raises(kg.CompileError, match="'absent-gcc' was not found"):
        module.export_library(tmp_path / "f.so", cc="absent-gcc")
    with pytest.raises(kg.CompileError, match=r"is for s390x, but .* compiles for"):
        add_and_reverse("c -mtriple=s390x-linux-gnu").export_library(tmp_path / "f.so", cc="cc")
    assert not list(tmp_path.iterdir())


def test_a_header_of_the_users_is_not_replaced(tmp_path):
    (tmp_path / "f.h").write_text("mine")
    with pytest.raises(kg.ArgumentError, match=r"would replace .*f\.h"):
        add_and_reverse("c").export_library(tmp_path / "f.so")
    assert (tmp_path / "f.h").read_text() == "mine"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(file):
        raise OSError(28, "No space left on device")

    (tmp_path / "f.so").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(kg.ArgumentError, match="No space left"):
        add_and_reverse("c").export_library(tmp_path / "f.so")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"f.so": b"old"}


@pytest.mark.parametrize("kind", ["sim", "opencl", "c"])
def test_format_version_1_still_loads(kind):
    """The samples are `add_and_reverse(kind, 7).save(...)`, as version 1 wrote it. They are never written again."""
    check_add_and_reverse(kg.runtime.load_module(SAMPLES / f"version_1_{kind}.txt"), kg.device(kind), 7)


def test_the_classic_flow_through_an_object(target, device, tmp_path):
    module = add_and_reverse(target)
    module.save(tmp_path / "f.o")
    module.imported_modules[0].save(tmp_path / "f.src")
    assert (tmp_path / "f.src").read_text().startswith(module.get_source())
    if target != "sim":
        kg.runtime.create_shared(tmp_path / "f.so", [tmp_path / "f.o"])
    loaded = kg.runtime.load_module(tmp_path / ("f.o" if target == "sim" else "f.so"))
    loaded.import_module(kg.runtime.load_module(tmp_path / "f.src"))
    check_add_and_reverse(loaded, device)
    with pytest.raises(kg.ArgumentError, match="only its own device code"):
        loaded.import_module(add_and_reverse(target, 2))


def test_objects_link_into_one_library(tmp_path):
    A = te.placeholder((3,), name="A")
    for name, factor in (("double", 2), ("triple", 3)):
        B = te.compute((3,), lambda i, factor=factor: A[i] * factor, name="B")
        build([B], [A, B], "c", name).save(tmp_path / f"{name}.o")
    kg.runtime.create_shared(tmp_path / "both.so", sorted(tmp_path.glob("*.o")))
    module, result = kg.runtime.load_module(tmp_path / "both.so"), np.empty((2, 3), "float32")
    module["double"](np.ones(3, "float32"), result[0])
    module["triple"](np.ones(3, "float32"), result[1])
    assert result.tolist() == [[2, 2, 2], [3, 3, 3]]


def test_a_library_needs_only_the_systems_own(target, tmp_path):
    add_and_reverse("c" if target == "sim" else target).export_library(tmp_path / "f.so")
    needed = subprocess.check_output(["ldd", tmp_path / "f.so"], text=True)
    assert "libc." in needed
    assert not [name for name in ("python", "OpenCL", "cuda") if f"lib{name}" in needed]


def test_a_deep_shared_expression_is_stored_once():
    expr = Var("x", INT32)
    for _ in range(5000):
        expr = Op("add", INT32, expr, expr)
    stored = to_json(expr)
    assert len(stored["nodes"]) == 5002
    assert to_json(from_json(json.loads(json.dumps(stored)))) == stored


def test_constants_keep_their_bits():
    constants = tuple(Const(value, FLOAT64) for value in (0.0, -0.0, np.inf, np.nan, -np.nan, 5e-324, np.pi))
    assert from_json(json.loads(json.dumps(to_json(constants), allow_nan=False))) == constants
