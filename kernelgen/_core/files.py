"""Reads and writes whole files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kernelgen.errors import ArgumentError

PathLike = str | os.PathLike[str]


def path_of(given: PathLike) -> Path:
    try:
        return Path(given)
    except TypeError:
        raise ArgumentError(f"A file's path is a string or a Path, not {given!r}.") from None


def read_file(path: Path) -> bytes:
    with reporting(f"{path} cannot be read"):
        return path.read_bytes()


def write_file(path: Path, contents: bytes, is_executable: bool = False) -> None:
    """Atomically, and so that the contents outlast a loss of power."""
    with reporting(f"{path} cannot be written"), replacing(path) as partial:
        partial.touch(0o777 if is_executable else 0o666, exist_ok=False)
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path`.

    Others see the old file or the whole new one, and a program that has loaded the old one keeps it.
    """
    partial = path.parent / f".kernelgen-{os.urandom(8).hex()}.tmp"
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def reporting(failure: str) -> Iterator[None]:
    """Turns what the system says of a path into an `ArgumentError`."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{failure}: {getattr(error, 'strerror', error)}.") from None
