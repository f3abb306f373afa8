"""Compiles CUDA C to a cubin, with NVRTC or else nvcc.

A cubin, unlike PTX, also loads on a driver that is a little older than the compiler.
Neither compiler uses fast math, or approximate division and roots, unless asked to.
"""

from __future__ import annotations

import functools
import os
import shutil
from typing import Any

from kernelgen._extras import install_command
from kernelgen.backends._rtc import RuntimeCompiler, compile_once
from kernelgen.backends._tools import run_tool, work_folder
from kernelgen.errors import CompileError


def compile_cubin(source: str, arch: str) -> bytes:
    return compile_once(find_compiler(), source, [f"--gpu-architecture={arch}", "--std=c++17", "--disable-warnings"])


class Nvrtc(RuntimeCompiler):
    def __init__(self, api: Any, headers: str) -> None:
        super().__init__(api, "NVRTC", "CUBIN", [f"--include-path={headers}"])


class Nvcc:
    def __init__(self, path: str) -> None:
        self._path = path
        self.identity = f"{path} {run_tool([path], '--version')}"

    def compile(self, source: str, options: list[str]) -> bytes:
        with work_folder("nvcc") as folder:
            file, cubin = folder / "kernel.cu", folder / "kernel.cubin"
            file.write_text(source, encoding="utf-8")
            run_tool([self._path], "--cubin", *options, "-o", str(cubin), str(file))
            return cubin.read_bytes()


def find_compiler() -> Nvrtc | Nvcc:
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
