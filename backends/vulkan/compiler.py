"""Compiles GLSL to SPIR-V with glslang: inside the library shaderc where that is installed, else as a program."""

from __future__ import annotations

import base64
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kernelgen._core.cache import DiskEntry
from kernelgen.backends._tools import run_tool, work_folder
from kernelgen.backends.glsl.shaders import Shader, shaders_in
from kernelgen.backends.vulkan import shaderc
from kernelgen.errors import CompileError

_OPTIONS = ("--target-env", "vulkan1.1")


class Spirv(NamedTuple):
    spirv: bytes
    is_guarded: bool = False


def compile_source(source: str, guards_loops: bool) -> dict[str, Spirv]:
    shaders = shaders_in(source, guards_loops)
    if len(shaders) < 2:
        return {name: _compile(shader) for name, shader in shaders.items()}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(shaders, pool.map(_compile, shaders.values()), strict=True))


def bundle(kernels: dict[str, Spirv]) -> bytes:
    return json.dumps({name: base64.b64encode(each.spirv).decode() for name, each in kernels.items()}).encode()


def unbundle(stored: bytes) -> dict[str, Spirv]:
    return {name: Spirv(base64.b64decode(text)) for name, text in json.loads(stored).items()}


def find_compiler() -> Glslang | shaderc.Shaderc:
    if chosen := os.environ.get("KERNELGEN_GLSLANG"):
        if path := shutil.which(chosen):
            return Glslang(path)
        raise CompileError(f"KERNELGEN_GLSLANG names {chosen}, which is not a program.")
    if library := shaderc.load():
        return library
    sdk = [os.path.join(root, "bin")] if (root := os.environ.get("VULKAN_SDK")) else []
    for name in ("glslang", "glslangValidator"):
        if path := shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *sdk])):
            return Glslang(path)
    raise CompileError(
        "Vulkan's shaders are compiled by shaderc or glslang, and neither was found. Install one (apt install "
        "glslang-tools, conda install -c conda-forge shaderc, or the Vulkan SDK), or name glslang in KERNELGEN_GLSLANG."
    )


def _compile(shader: Shader) -> Spirv:
    return Spirv(find_compiler().compile(shader.text), shader.is_guarded)


class Glslang(NamedTuple):
    """The program, which is slow enough to start that its output is cached."""

    name: str

    def compile(self, text: str) -> bytes:
        with work_folder("glslang") as folder:
            # Asking for its version would take a process more.
            status = os.stat(self.name)
            entry = DiskEntry([f"{self.name} {status.st_size} {status.st_mtime_ns}", *_OPTIONS, text])
            if not (spirv := entry.read()):
                (folder / "kernel.comp").write_text(text, encoding="utf-8")
                run_tool([os.path.abspath(self.name)], *_OPTIONS, "-o", "kernel.spv", "kernel.comp", folder=folder)
                entry.write(spirv := (folder / "kernel.spv").read_bytes())
        return spirv
