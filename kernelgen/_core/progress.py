"""Tells on stderr how far a long build or search has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

Item = TypeVar("Item")

# Work that is quicker says nothing. Where stderr is not a terminal, it is also the least time between lines.
_PATIENCE_SECONDS = 5.0
_BAR_WIDTH = 16


class Progress:
    """A context manager. It is always shown if `is_wanted` is true, never if it is false, and else once it is slow."""

    def __init__(self, is_wanted: bool | None) -> None:
        self._start, self._is_off = time.monotonic(), is_wanted is False or sys.stderr is None
        self._next = self._start + (0 if is_wanted else _PATIENCE_SECONDS)
        self._width = 0

    def over(self, items: Sequence[Item], doing: str) -> Iterator[Item]:
        for done, item in enumerate(items):
            self.say(f"{doing}, {done} of {len(items)}", done / len(items))
            yield item

    def say(self, text: str, share: float = 0) -> None:
        """`share` is how much of the work is done. Its end is told at once."""
        now = time.monotonic()
        if self._is_off or (now < self._next and share < 1):
            return
        line = f"{text} ({now - self._start:.0f} s)"
        if sys.stderr.isatty():
            line = f"kernelgen: [{'#' * round(min(share, 1) * _BAR_WIDTH):<{_BAR_WIDTH}}] {line}"
            print(f"\r{line:<{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        else:
            print(f"kernelgen: {line}", file=sys.stderr, flush=True)
            # Hours of work do not fill a notebook.
            self._next = now + max(_PATIENCE_SECONDS, (now - self._start) / 10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            print(f"\r{'':<{self._width}}\r", end="", file=sys.stderr, flush=True)
