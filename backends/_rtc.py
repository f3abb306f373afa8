"""NVIDIA's and AMD's libraries for compiling at run time. Their bindings have the same calls, under two prefixes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Protocol

from kernelgen._core.cache import DiskEntry
from kernelgen.errors import CompileError


class SourceCompiler(Protocol):
    # Changes whenever its output may.
    identity: str

    def compile(self, source: str, options: list[str]) -> bytes: ...


def compile_once(compiler: SourceCompiler, source: str, options: list[str]) -> bytes:
    return DiskEntry([compiler.identity, *options, source]).read_or_make(lambda: compiler.compile(source, options))


class RuntimeCompiler:
    """`output` is what the library calls machine code, and `always` are options for every compile."""

    def __init__(self, api: Any, name: str, output: str, always: Sequence[str] = ()) -> None:
        self._api, self._name, self._output, self._always = api, name, output, always
        major, minor = self._call("Version")
        self.identity = " ".join([name, f"{major}.{minor}", *always])

    def compile(self, source: str, options: list[str]) -> bytes:
        [program] = self._call("CreateProgram", source.encode(), b"kernel.cu", 0, [], [])
        try:
            words = [os.fsencode(word) for word in (*options, *self._always)]
            [status] = self._function("CompileProgram")(program, len(words), words)
            if status.value:
                log = self._fetch(program, "ProgramLog").decode(errors="replace").rstrip("\0")
                raise CompileError(f"{self._name} failed, with {' '.join(options)}:\n{log or status.name}")
            return self._fetch(program, self._output)
        finally:
            self._destroy(program)

    def _destroy(self, program: Any) -> None:
        self._function("DestroyProgram")(program)

    def _fetch(self, program: Any, what: str) -> bytes:
        [size] = self._call(f"Get{what}Size", program)
        contents = bytearray(size)
        if size:
            self._call(f"Get{what}", program, contents)
        return bytes(contents)

    def _function(self, name: str) -> Any:
        return getattr(self._api, self._name.lower() + name)

    def _call(self, name: str, *args: object) -> list[Any]:
        status, *results = self._function(name)(*args)
        if status.value:
            raise CompileError(f"{self._name} failed in {name}: {status.name}")
        return list(results)
