"""Tells on stderr how far a long build has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

Item = TypeVar("Item")

# A build that is quicker says nothing. Where stderr is not a terminal, it is also the time between lines.
_PATIENCE_SECONDS = 5.0


class Progress:
    """A context manager. It is always shown if `is_wanted` is true, never if it is false, and else once it is slow."""

    def __init__(self, is_wanted: bool | None) -> None:
        self._start, self._is_wanted = time.monotonic(), is_wanted and sys.stderr is not None
        self._next = self._start + (0 if is_wanted else _PATIENCE_SECONDS)
        self._is_terminal, self._width = sys.stderr is not None and sys.stderr.isatty(), 0

    def over(self, items: Sequence[Item], doing: str) -> Iterator[Item]:
        for done, item in enumerate(items):
            self.say(f"{doing}, {done} of {len(items)}")
            yield item

    def say(self, text: str) -> None:
        now = time.monotonic()
        if self._is_wanted is False or sys.stderr is None or now < self._next:
            return
        line = f"kernelgen: {text} ({now - self._start:.0f} s)"
        if self._is_terminal:
            print(f"\r{line:<{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)
        else:
            print(line, file=sys.stderr, flush=True)
            self._next = now + _PATIENCE_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._width:
            print(f"\r{'':<{self._width}}\r", end="", file=sys.stderr, flush=True)
