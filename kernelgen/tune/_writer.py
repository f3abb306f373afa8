"""Appends to logs, beside any other process that does."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from kernelgen._auto.logs.log import Log, Record
from kernelgen._core.files import PathLike, reporting


def opened(path: PathLike) -> Log:
    """A file that is no log, or cannot be written, is refused before anything is added to it."""
    log = Log(path)
    _ = log.records
    append(log.path, [])
    return log


def append(path: Path, records: Iterable[Record]) -> None:
    import fcntl

    with reporting(f"The log {path} cannot be written"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
                # A torn line is ended first.
                mend = b"" if file.read(1) in (b"", b"\n") else b"\n"
                file.write(mend + "".join(f"{record.to_line()}\n" for record in records).encode())
                file.flush()
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)
