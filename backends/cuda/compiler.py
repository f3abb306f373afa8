"""Compiles CUDA C to a cubin, with the first compiler that suits both the GPU and its driver: NVRTC, then nvcc.

A cubin, unlike PTX, loads on any driver of its compiler's major version, and on later ones.
Neither compiler uses fast math, or approximate division and roots, unless asked to.
"""

from __future__ import annotations

import ctypes
import functools
import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelgen._core.extras import install_command
from kernelgen.backends._rtc import RuntimeCompiler, compile_once
from kernelgen.backends._tools import run_tool, work_folder
from kernelgen.backends.cuda.raw import driver_version
from kernelgen.errors import CompileError

# The extra that brings each major version of NVRTC, and the architectures that it compiles for.
_EXTRAS = {13: ("nvrtc", range(75, 1000)), 12: ("nvrtc12", range(50, 122))}


def compile_cubin(source: str, arch: str) -> bytes:
    compiler = find_compiler(arch)
    options = [f"--gpu-architecture={_nearest(compiler, arch)}", "--std=c++17", "--disable-warnings", "--fmad=false"]
    return compile_once(compiler, source, options)


class Nvrtc(RuntimeCompiler):
    def __init__(self, api: Any, headers: str) -> None:
        super().__init__(api, "NVRTC", "CUBIN", [f"--include-path={headers}"])
        self.major, minor = self._call("Version")
        self.name = f"NVRTC {self.major}.{minor}"
        [self.architectures] = self._call("GetSupportedArchs")


class Nvcc:
    def __init__(self, path: str) -> None:
        self._path = path
        self.identity = f"{path} {run_tool([path], '--version')}"
        if not (release := re.search(r"release ((\d+)\.\d+)", self.identity)):
            raise CompileError(f"{path} is not nvcc: it prints no release.")
        self.major, self.name = int(release[2]), f"nvcc {release[1]} ({path})"
        self.architectures = list(map(int, re.findall(r"sm_(\d+)", run_tool([path], "--list-gpu-code"))))

    def compile(self, source: str, options: list[str]) -> bytes:
        with work_folder("nvcc") as folder:
            file, cubin = folder / "kernel.cu", folder / "kernel.cubin"
            file.write_text(source, encoding="utf-8")
            run_tool([self._path], "--cubin", *options, "-o", str(cubin), str(file))
            return cubin.read_bytes()


def find_compiler(arch: str, is_for_this_driver: bool = False) -> Nvrtc | Nvcc:
    """One whose code this machine's driver loads comes first. Code for another machine may come from any."""
    version = driver_version()
    reasons, too_new = [], []
    for compiler in _compilers(needs_12=_number(arch) not in _EXTRAS[13][1] or (version or (13,))[0] < 13):
        if _nearest(compiler, arch) is None:
            reasons.append(f"{compiler.name} does not compile for {arch}.")
        elif version and compiler.major > version[0]:
            reasons.append(f"{compiler.name} needs a driver for CUDA {compiler.major}.")
            too_new.append(compiler)
        else:
            return compiler
    if too_new and not is_for_this_driver:
        return too_new[0]
    driver = f" and a driver for CUDA {version[0]}.{version[1]}" if version else ""
    opening = f"No CUDA compiler was found for {arch}{driver}."
    raise CompileError(" ".join([opening, *reasons, _remedy(arch, version)]))


def _remedy(arch: str, version: tuple[int, int] | None) -> str:
    if os.environ.get("KERNELGEN_NVCC"):
        return "Name another nvcc in KERNELGEN_NVCC, or unset it."
    able = {major: extra for major, (extra, numbers) in _EXTRAS.items() if _number(arch) in numbers}
    if not able:
        return "kernelgen needs sm_50 or later."
    for major, extra in able.items():
        if not version or major <= version[0]:
            return f"Put the nvcc of CUDA {major} on PATH, or run {install_command(extra)}"
    return f"Update NVIDIA's driver to one for CUDA {min(able)} or later, or put an nvcc of its own version on PATH."


def _number(arch: str) -> int:
    return int("".join(filter(str.isdigit, arch)))


def _nearest(compiler: Nvrtc | Nvcc, arch: str) -> str | None:
    """A cubin also runs on the later GPUs of its generation, unless its architecture has a suffix."""
    if (wanted := _number(arch)) in compiler.architectures:
        return arch
    earlier = [number for number in compiler.architectures if number // 10 == wanted // 10 and number < wanted]
    return f"sm_{max(earlier)}" if earlier and arch[-1].isdigit() else None


def _compilers(needs_12: bool) -> Iterator[Nvrtc | Nvcc]:
    if chosen := os.environ.get("KERNELGEN_NVCC"):
        yield _nvcc(shutil.which(chosen) or chosen)
        return
    if nvrtc := _nvrtc(needs_12):
        yield nvrtc
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), *sorted(glob.glob("/usr/local/cuda*"))]
    folders = [os.environ.get("PATH", ""), *(os.path.join(root, "bin") for root in roots if root)]
    found = filter(None, (shutil.which("nvcc", path=folder) for folder in folders))
    yield from map(_nvcc, dict.fromkeys(found))


@functools.cache
def _nvcc(path: str) -> Nvcc:
    return Nvcc(path)


@functools.cache
def _nvrtc(needs_12: bool) -> Nvrtc | None:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import find_nvidia_header_directory

        # The bindings take the newest NVRTC there is, unless one is loaded. PyTorch may have brought a newer one.
        if needs_12 and (library := _in_wheels("cuda_nvrtc/*/libnvrtc.so.12", "cuda_nvrtc/*/nvrtc64_120_0.dll")):
            ctypes.CDLL(library)
        # NVRTC has no headers of its own, and kernels may include cuda_fp16.h.
        headers = nvrtc.nvrtcVersion()[1] == 12 and _in_wheels("cuda_runtime/include")
        headers = headers or find_nvidia_header_directory("cudart")
        return Nvrtc(nvrtc, headers) if headers else None
    except (ImportError, OSError, RuntimeError):  # the bindings load the library at their first call
        return None


def _in_wheels(*patterns: str) -> str | None:
    return next((str(path) for root in sys.path for each in patterns for path in Path(root, "nvidia").glob(each)), None)
