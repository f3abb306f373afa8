"""How a command ends: with a report, or with one message."""

from __future__ import annotations

import enum
import os
import sysconfig
import traceback
from typing import Any, NamedTuple

from kernelgen._core.origin import PACKAGE_FOLDER
from kernelgen.errors import ArgumentError, DeviceError, FormatError, KernelgenError


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    MISSING = 3
    BUG = 70
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class Report(NamedTuple):
    # What `--json` prints, and what is printed without it.
    data: dict[str, Any]
    text: str
    code: Exit = Exit.OK


class MissingError(KernelgenError):
    """A compiler or a package is not installed."""


def failure(error: BaseException) -> tuple[str, Exit]:
    """The message for an exception, and the exit code."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted.", Exit.INTERRUPTED
    is_missing = isinstance(error, DeviceError | MissingError | ImportError)
    if isinstance(error, KernelgenError):
        is_input = isinstance(error, ArgumentError | FormatError)
        return str(error), Exit.MISSING if is_missing else Exit.BAD_INPUT if is_input else Exit.FAILED
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}", Exit.BAD_INPUT
    said = type(error).__name__ + (f": {error}" if str(error) else "")
    if frames := [frame for frame in traceback.extract_tb(error.__traceback__) if _is_the_users(frame.filename)]:
        return f"{frames[-1].filename}:{frames[-1].lineno}: {said}", Exit.MISSING if is_missing else Exit.FAILED
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else said, Exit.BAD_INPUT
    if isinstance(error, MemoryError):
        return f"There is not enough memory. {error}".strip(), Exit.FAILED
    if is_missing:
        return f"{said}. `kernelgen doctor` says what to install.", Exit.MISSING
    return f"{said}\nThis is a fault in kernelgen. --traceback shows where.", Exit.BUG


def _is_the_users(file: str) -> bool:
    others = [PACKAGE_FOLDER, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
    return os.path.isfile(file) and not file.startswith(tuple(folder + os.sep for folder in others))


def in_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"
