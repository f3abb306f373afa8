"""Appends to logs, beside any other process that does."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from kernelgen._auto.logs.log import Log, PathLike, Record, encoding_of
from kernelgen.errors import ArgumentError


def opened(path: PathLike) -> Log:
    """A file that is no log, or cannot be written, is refused before anything is added to it."""
    log = Log(path)
    _ = log.records
    append(log.path, [])
    return log


def append(path: Path, records: Iterable[Record]) -> None:
    import fcntl

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                encoding = encoding_of(os.pread(file.fileno(), 4, 0))
                end, size = "\n".encode(encoding), os.fstat(file.fileno()).st_size
                is_torn = size and os.pread(file.fileno(), len(end), max(size - len(end), 0)) != end
                # A torn line is ended first, on the boundary of a character.
                mend = bytes(-size % len(end)) + end if is_torn else b""
                file.write(mend + b"".join(record.to_line().encode(encoding) + end for record in records))
                file.flush()
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:
        raise ArgumentError(f"The log {path} cannot be written: {error.strerror}.") from None
