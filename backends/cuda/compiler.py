"""Compiles CUDA C to a cubin, with NVRTC or else nvcc.

A cubin, unlike PTX, also loads on a driver that is a little older than the compiler.
Neither compiler uses fast math, or approximate division and roots, unless asked to.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from kernelgen._extras import install_command
from kernelgen._runtime.cache import DiskEntry
from kernelgen.errors import CompileError


def compile_cubin(source: str, arch: str) -> bytes:
    compiler = _find_compiler()
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--disable-warnings"]
    entry = DiskEntry([compiler.identity, *options, source])
    if cubin := entry.read():
        return cubin
    cubin = compiler.compile(source, options)
    entry.write(cubin)
    return cubin


class Nvrtc:
    def __init__(self, api: Any, headers: str) -> None:
        self._api, self._headers = api, headers
        major, minor = self._call(api.nvrtcVersion)
        self.identity = f"NVRTC {major}.{minor} {headers}"

    def compile(self, source: str, options: list[str]) -> bytes:
        api = self._api
        [program] = self._call(api.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
        try:
            words = [os.fsencode(word) for word in (*options, f"--include-path={self._headers}")]
            [status] = api.nvrtcCompileProgram(program, len(words), words)
            if status != api.nvrtcResult.NVRTC_SUCCESS:
                log = self._fetch(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
                text = log.decode(errors="replace").rstrip("\0")
                raise CompileError(f"NVRTC failed, with {' '.join(options)}:\n{text}")
            return self._fetch(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
        finally:
            api.nvrtcDestroyProgram(program)

    def _fetch(self, program: Any, get_size: Any, get_contents: Any) -> bytes:
        [size] = self._call(get_size, program)
        contents = bytearray(size)
        self._call(get_contents, program, contents)
        return bytes(contents)

    def _call(self, function: Any, *args: object) -> list[Any]:
        status, *results = function(*args)
        if status != self._api.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed in {function.__name__}: {status.name}")
        return list(results)


class Nvcc:
    def __init__(self, path: str) -> None:
        self._path = path
        self.identity = f"{path} {self._run(['--version'])}"

    def compile(self, source: str, options: list[str]) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="kernelgen-", ignore_cleanup_errors=True) as folder:
                file, cubin = Path(folder, "kernel.cu"), Path(folder, "kernel.cubin")
                file.write_text(source, encoding="utf-8")
                self._run(["--cubin", *options, "-o", str(cubin), str(file)])
                return cubin.read_bytes()
        except OSError as error:
            raise CompileError(f"nvcc needs a temporary folder to work in: {error}") from None

    def _run(self, words: list[str]) -> str:
        command = [self._path, *words]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise CompileError(f"{self._path} could not be run: {error}") from None
        if done.returncode:
            raise CompileError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout


def _find_compiler() -> Nvrtc | Nvcc:
    if chosen := os.environ.get("KERNELGEN_NVCC"):
        return _nvcc(shutil.which(chosen) or chosen)
    if nvrtc := _nvrtc():
        return nvrtc
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(os.path.join(root, "bin") for root in roots if root)]
    if path := shutil.which("nvcc", path=os.pathsep.join(folders)):
        return _nvcc(path)
    raise CompileError(
        f"No CUDA compiler was found. Put the CUDA toolkit's nvcc on PATH, or run {install_command('nvrtc')}"
    )


@functools.cache
def _nvcc(path: str) -> Nvcc:
    return Nvcc(path)


@functools.cache
def _nvrtc() -> Nvrtc | None:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        # NVRTC has no headers of its own, and kernels may include cuda_fp16.h.
        headers = find_nvidia_header_directory("cudart")
        return Nvrtc(nvrtc, headers) if headers else None
    except (ImportError, OSError, RuntimeError):  # the bindings load the library at their first call
        return None
