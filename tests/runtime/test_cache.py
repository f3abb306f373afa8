import errno
import os
import shutil
from pathlib import Path

import pytest

import kernelgen as kg
from kernelgen._core import cache
from kernelgen._core.cache import DiskEntry
from kernelgen.backends import backend_for
from kernelgen.backends.cuda import compiler
from kernelgen.backends.opencl import device as opencl
from kernelgen.target import Target

CUDA_SOURCE = '#include <cuda_fp16.h>\nextern "C" __global__ void halve(__half* a) { *a = __float2half_rn(0.5f); }'


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Gives each test an empty cache, and a function that lists it."""
    monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_an_entry_is_found_by_its_whole_key():
    DiskEntry(["ab", "c"]).write(b"contents")
    assert DiskEntry(["ab", "c"]).read() == b"contents"
    assert DiskEntry(["a", "bc"]).read() is None


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("KERNELGEN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "kernelgen"


def test_a_user_with_no_home_keeps_nothing(monkeypatch, tmp_path):
    for name in ("KERNELGEN_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert DiskEntry(["key"]).read_or_make(lambda: b"contents") == b"contents"
    assert not list(tmp_path.iterdir())


def test_any_damage_is_a_miss(files):
    DiskEntry(["other"]).write(b"contents")
    other = files()[0].read_bytes()
    files()[0].unlink()
    entry = DiskEntry(["key"])
    entry.write(b"contents")
    [path] = files()
    whole = path.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [other, whole + b"x", *flipped, *(whole[:i] for i in range(len(whole)))]:
        path.write_bytes(damaged)
        assert entry.read() is None
    entry.write(b"repaired")
    assert entry.read() == b"repaired"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_write_that_fails_halfway_leaves_the_old_entry_and_nothing_else(files, monkeypatch, code):
    def fail(path, contents):
        path.write_text("part")
        raise OSError(code, os.strerror(code))

    DiskEntry(["key"]).write(b"old")
    monkeypatch.setattr(Path, "write_bytes", fail)
    DiskEntry(["key"]).write(b"new")
    assert (DiskEntry(["key"]).read(), len(files())) == (b"old", 1)


def test_the_folder_is_bounded_and_keeps_what_was_used_last(files, monkeypatch):
    monkeypatch.setattr(cache, "MAX_DISK_BYTES", 200_000)
    favourite = DiskEntry(["favourite"])
    favourite.write(bytes(5000))
    stranger = files()[0].with_name("notes.txt")
    stranger.write_text("not the cache's")
    for number in range(200):
        for path in files():
            os.utime(path, (0, 0))
        assert favourite.read()
        DiskEntry([str(number)]).write(bytes(5000))
    assert sum(path.stat().st_size for path in files()) <= 200_000
    assert stranger.exists()


def test_a_driver_without_a_cache_of_its_own_is_given_binaries(monkeypatch):
    monkeypatch.setattr(opencl, "pocl_version", lambda handle: None)
    driver, made, program = kg.opencl()._driver(), [], opencl._Program
    source = "__kernel void returning(__global int* a) { *a = 1; }"
    monkeypatch.setattr(opencl, "_Program", lambda *args: made.append(args[-1]) or program(*args))
    for _ in range(2):
        driver.load(source, Target("opencl"))
    assert made[0] == source != made[1]


def test_a_binary_that_the_opencl_driver_rejects_is_rebuilt(monkeypatch):
    monkeypatch.setattr(opencl, "pocl_version", lambda handle: None)
    monkeypatch.setattr(DiskEntry, "read", lambda entry: b"from another driver")
    code = kg.opencl()._driver().load("__kernel void rebuilt(__global int* a) { *a = 1; }", Target("opencl"))
    assert [kernel.function_name for kernel in code.all_kernels()] == ["rebuilt"]


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.needs(name)) for name in ("nvrtc", "nvcc")])
def compile_cuda(request, monkeypatch):
    monkeypatch.setenv("KERNELGEN_NVCC", "nvcc" if request.param == "nvcc" else "")
    assert type(compiler.find_compiler("sm_75")).__name__.lower() == request.param
    return lambda source, name="cuda": backend_for(Target(name)).compile(source, Target(name))


def test_a_cubin_is_compiled_once_for_each_architecture(compile_cuda, monkeypatch):
    turing, ampere = compile_cuda(CUDA_SOURCE), compile_cuda(CUDA_SOURCE, "cuda -arch=sm_80")
    assert turing.startswith(b"\x7fELF")
    assert b"halve" in turing != ampere
    monkeypatch.setattr(type(compiler.find_compiler("sm_75")), "compile", None)
    assert compile_cuda(CUDA_SOURCE) == turing


def test_a_cuda_compilers_failure_is_reported_and_not_cached(compile_cuda, files):
    with pytest.raises(kg.CompileError, match="undeclared_name"):
        compile_cuda('extern "C" __global__ void k() { undeclared_name = 1; }')
    with pytest.raises(kg.CompileError, match="sm_10"):
        compile_cuda(CUDA_SOURCE, "cuda -arch=sm_10")
    assert not files()


def test_without_a_cuda_compiler_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delenv("KERNELGEN_NVCC", raising=False)
    monkeypatch.setattr(compiler, "_nvrtc", lambda needs_12: None)
    monkeypatch.setattr(shutil, "which", lambda *args, **options: None)
    with pytest.raises(kg.CompileError, match=r"pip install .*nvidia-cuda-nvrtc"):
        compiler.compile_cubin(CUDA_SOURCE, "sm_75")
