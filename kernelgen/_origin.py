"""Where in the user's program something was asked for, and messages that point there."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from kernelgen.errors import KernelgenWarning

_NOT_THE_USER = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
_is_automatic = contextvars.ContextVar("kernelgen_automatic", default=False)
_attribution: contextvars.ContextVar[Origin | None] = contextvars.ContextVar("kernelgen_attribution", default=None)


class Origin(NamedTuple):
    """A line of the user's program, and what it did there: `s[C].parallel(k)`."""

    file: str
    line: int
    action: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}: {self.action}"

    def explain(self, *lines: str) -> str:
        """A message that opens with this place, followed by the rule and the remedy."""
        return "\n  ".join([str(self), *lines])

    def warn(self, *lines: str) -> None:
        warnings.warn_explicit(self.explain(*lines), KernelgenWarning, self.file, self.line)


class _AutomaticOrigin(Origin):
    """A hint that the user never gave is nothing to warn them about."""

    __slots__ = ()

    def warn(self, *lines: str) -> None:
        pass


@contextlib.contextmanager
def automatic_calls() -> Iterator[None]:
    """Marks the calls inside it as kernelgen's own choices."""
    token = _is_automatic.set(True)
    try:
        yield
    finally:
        _is_automatic.reset(token)


@contextlib.contextmanager
def attributed_to(origin: Origin) -> Iterator[None]:
    """The calls inside it carry out what the user asked for earlier, at `origin`."""
    token = _attribution.set(origin)
    try:
        yield
    finally:
        _attribution.reset(token)


def user_origin(action: str) -> Origin:
    """The innermost caller outside kernelgen."""
    if origin := _attribution.get():
        return origin
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USER):
        frame = frame.f_back
    return (_AutomaticOrigin if _is_automatic.get() else Origin)(frame.f_code.co_filename, frame.f_lineno, action)
