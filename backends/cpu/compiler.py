"""Finds a C compiler, gcc or clang, and runs it."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from kernelgen._core.cache import DiskEntry
from kernelgen._core.target import processors
from kernelgen._core.target.target import Target
from kernelgen.backends._tools import run_tool, work_folder
from kernelgen.backends.cpu.features import Processor, processor_with
from kernelgen.backends.cpu.flags import processor_flags
from kernelgen.errors import CompileError, DeviceError

# Code for Windows can always be moved, and clang refuses to be told so there.
COMMON_FLAGS = ("-std=gnu11", *["-fPIC"] * (sys.platform != "win32"), "-fvisibility=hidden", "-pipe")
_KERNEL_FLAGS = (
    *COMMON_FLAGS,
    *("-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    # gcc 12 may base a loop's addresses on null, conclude that the kernel stores nothing, and drop the call.
    "-fno-delete-null-pointer-checks",
    # An external function that is not declared would be taken to return an int.
    "-Werror=implicit-function-declaration",
)
_OPENMP_PROBE = "#include <omp.h>\nint threads(void) { return omp_get_max_threads(); }\n"


class CCompiler:
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self.name = shlex.join(command)
        self.version = self.run("--version")

    @functools.cached_property
    def triple(self) -> str:
        return self.run("-dumpmachine").strip()

    @property
    def machine(self) -> str:
        return processors.machine_of({"mtriple": self.triple})

    @property
    def is_clang(self) -> bool:
        return "clang" in self.version

    @functools.cached_property
    def openmp_flags(self) -> tuple[str, ...]:
        """Empty if the compiler has no OpenMP. Parallel loops then run on threads of our own."""
        try:
            self.shared_library(_OPENMP_PROBE, [*COMMON_FLAGS, "-fopenmp"])
        except CompileError:
            return ()
        return ("-fopenmp",)

    def kernel_flags(self, target: Target) -> list[str]:
        flags = [*_KERNEL_FLAGS, *processor_flags(target)]
        # Tuned for Zen, gcc loads an operand again for each use in a full register tile, which slows a matmul by
        # a quarter. Tuning changes no instruction set.
        if not self.is_clang and processors.machine_of(target.attrs) == "x86_64":
            flags.append("-mtune=skylake")
            # On Windows, gcc spills wide vectors with aligned moves to a stack that it has not aligned.
            flags += ["-Wa,-muse-unaligned-vector-move"] * (sys.platform == "win32")
        # For Intel's processors, clang would split each vector in two.
        if self.is_clang and processors.vector_bytes(target.attrs) == 64:
            flags.append("-mprefer-vector-width=512")
        return flags

    def processor(self, flags: Sequence[str]) -> Processor:
        """What a processor must have, to run code that was compiled with these flags."""
        definitions = self.run(*flags, "-dM", "-E", "-x", "c", os.devnull).splitlines()
        return processor_with(self.machine, {line.split()[1] for line in definitions if line.startswith("#define")})

    def shared_library(self, source: str, flags: Sequence[str]) -> bytes:
        with work_folder() as folder:
            (folder / "kernels.c").write_text(source, encoding="utf-8")
            self.run(*flags, "-shared", "kernels.c", "-o", "kernels.so", "-lm", folder=folder)
            return (folder / "kernels.so").read_bytes()

    def run(self, *words: str, folder: Path | None = None) -> str:
        return run_tool(self._command, *words, folder=folder)


def find_compiler(chosen: str | None = None) -> CCompiler:
    """The command that is chosen, else the one in `CC`, else the system's."""
    if command := chosen or os.environ.get("CC", "").strip():
        try:
            name, *words = [command] if shutil.which(command) else shlex.split(command)
        except ValueError:
            name, words = command, []
        if not (path := shutil.which(name)):
            raise CompileError(f"The C compiler {name!r}{'' if chosen else ', which CC names,'} was not found.")
        return _compiler(os.path.abspath(path), *words)
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return _compiler(os.path.abspath(path))
    raise CompileError("No C compiler was found. Install gcc or clang (apt install gcc), or name one in CC.")


@functools.cache
def _compiler(*command: str) -> CCompiler:
    return CCompiler(command)


def compile_for_host(source: str, target: Target) -> bytes:
    """A shared library that this processor can run."""
    _refuse_if_lacking(Processor(processors.machine_of(target.attrs), ()), target)
    compiler = find_compiler()
    flags = compiler.kernel_flags(target)
    if target.mattr or not processors.is_native(target.attrs):
        _refuse_if_lacking(compiler.processor(flags), target)
    key = [compiler.name, compiler.version, *sorted(processors.host_features()), *flags, source]
    # Looking for OpenMP takes as long as a small kernel does, so the cache is asked first.
    if library := DiskEntry([*key, "-fopenmp"]).read():
        return library
    entry = DiskEntry([*key, *compiler.openmp_flags])
    return entry.read_or_make(lambda: compiler.shared_library(source, [*flags, *compiler.openmp_flags]))


def compile_support(source: str) -> bytes:
    """A shared library of plain C, which may start threads."""
    compiler, flags = find_compiler(), [*COMMON_FLAGS, "-O1", "-pthread"]
    entry = DiskEntry([compiler.name, compiler.version, processors.host_machine(), *flags, source])
    return entry.read_or_make(lambda: compiler.shared_library(source, flags))


def _refuse_if_lacking(needed: Processor, target: Target) -> None:
    if reason := needed.why_not_here():
        raise DeviceError(
            f"This module was built for {str(target)!r}, and {reason}. "
            'Build for "c" to run it here, or use export_library to run it elsewhere.'
        )
