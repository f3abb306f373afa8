"""Writes a module as the suffix of a file asks."""

from __future__ import annotations

from pathlib import Path

from kernelgen._compiler.host import LAUNCHERS
from kernelgen._core.files import write_file
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.module import Module
from kernelgen._tools.cli.files import suffix_of
from kernelgen._tools.cli.outcome import MissingError
from kernelgen._tools.cli.targets import require_compiler
from kernelgen.backends import backend_for
from kernelgen.backends.cpu.compiler import find_compiler
from kernelgen.errors import CompileError

# The kind of target that a suffix names, where no other is stated.
KINDS = {
    ".c": "c",
    ".cu": "cuda",
    ".cl": "opencl",
    ".hip": "rocm",
    ".metal": "metal",
    ".comp": "vulkan",
    ".glsl": "vulkan",
}
BINARY_SUFFIXES = (".so", ".dylib", ".dll", ".o")
SUFFIXES = (*BINARY_SUFFIXES, ".html", *KINDS, ".cpp", ".txt")


def require_tools(path: Path, target: Target, cc: str | None) -> None:
    if suffix_of(path) not in BINARY_SUFFIXES:
        return
    if backend_for(target).compiles_ahead:
        require_compiler(target)
    # Export looks for a cross compiler by itself.
    if target.kind.device_kind in LAUNCHERS and (cc or "mtriple" not in target.attrs):
        try:
            find_compiler(cc)
        except CompileError as error:
            raise MissingError(str(error)) from None


def write(module: Module, path: Path, cc: str | None = None) -> list[str]:
    """Gives the files that it wrote."""
    suffix = suffix_of(path)
    if suffix == ".html":
        from kernelgen._tools.explain.page import explain

        explain(module).save(path)
        return [str(path)]
    if suffix not in BINARY_SUFFIXES:
        write_file(path, module.get_source().encode(errors="backslashreplace"))
        return [str(path)]
    require_tools(path, module._target, cc)
    if suffix == ".o":
        module.save(path, "o", cc=cc)
    else:
        module.export_library(path, cc=cc)
    has_header = module._target.kind.device_kind in LAUNCHERS
    return [str(path), str(path.with_suffix(".h"))] if has_header else [str(path)]
