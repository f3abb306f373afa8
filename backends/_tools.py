"""Runs compilers that are programs of their own."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelgen.errors import CompileError


def run_tool(command: Sequence[str], *words: str, folder: Path | None = None) -> str:
    """Gives what it prints."""
    whole = [*command, *words]
    try:
        done = subprocess.run(whole, capture_output=True, text=True, errors="replace", check=False, cwd=folder)
    except OSError as error:
        raise CompileError(f"{shlex.join(command)} could not be run: {error}") from None
    if done.returncode:
        raise CompileError(f"{shlex.join(whole)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextlib.contextmanager
def work_folder(tool: str = "The C compiler") -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="kernelgen-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    except OSError as error:
        raise CompileError(f"{tool} needs a temporary folder to work in: {error}") from None
