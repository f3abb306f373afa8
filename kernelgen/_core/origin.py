"""Where in the user's program something was asked for, and messages that point there."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from kernelgen.errors import KernelgenWarning

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USER = (PACKAGE_FOLDER + os.sep, os.path.dirname(np.__file__) + os.sep, contextlib.__file__)
_GO_BETWEENS = frozenset({"abc", "collections", "copy", "functools", "inspect", "typing", "weakref"})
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


def without_warnings(origin: Origin) -> Origin:
    return _AutomaticOrigin(*origin)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    """Gives a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def automatic_calls() -> contextlib.AbstractContextManager[object]:
    """Marks the calls inside it as kernelgen's own choices."""
    return setting(_is_automatic, True)


def attributed_to(origin: Origin) -> contextlib.AbstractContextManager[object]:
    """The calls inside it carry out what the user asked for earlier, at `origin`."""
    return setting(_attribution, origin)


def is_called_by_user(depth: int = 1) -> bool:
    """Whether the function `depth` frames above this one was called from outside kernelgen.

    Python's own library, through which `isinstance` or a cache may ask, does not count as a caller.
    """
    frame: FrameType = sys._getframe(depth + 1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] != "kernelgen"


def user_frame(innermost: FrameType) -> FrameType:
    frame = innermost
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USER):
        frame = frame.f_back
    return frame


def origin_of(error: BaseException) -> Origin:
    """The innermost line outside kernelgen that an exception has passed."""
    places = traceback.extract_tb(error.__traceback__)
    place = next((each for each in reversed(places) if not each.filename.startswith(_NOT_THE_USER)), places[-1])
    return Origin(place.filename, place.lineno or 0, place.line or place.name)


def hide_own_frames(error: BaseException) -> None:
    """For a mistake in the user's code, whose traceback then has that code alone. A bare `raise` passes it on."""
    own, kept = error.__traceback__, []
    while own:
        kept += [] if own.tb_frame.f_code.co_filename.startswith(_NOT_THE_USER) else [own]
        own = own.tb_next
    error.__traceback__ = None
    for entry in reversed(kept):
        entry.tb_next, error.__traceback__ = error.__traceback__, entry


def user_origin(action: str) -> Origin:
    """The innermost caller outside kernelgen."""
    if origin := _attribution.get():
        return origin
    frame = user_frame(sys._getframe(1))
    return (_AutomaticOrigin if _is_automatic.get() else Origin)(frame.f_code.co_filename, frame.f_lineno, action)
