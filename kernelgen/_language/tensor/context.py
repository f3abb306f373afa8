"""What decides the meaning of an operation, besides its operands."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Protocol

from kernelgen._core.ir.expr import Expr
from kernelgen._core.origin import is_called_by_user
from kernelgen.errors import ArgumentError


class JitRun(Protocol):
    """The run of a jitted function. It knows the sizes of one call, and notes what it was asked about them."""

    def size(self, extent: Expr) -> Any:
        """A symbolic extent, as something that behaves like a Python int."""

    def decide(self, condition: Expr) -> bool | None:
        """Whether a condition on sizes holds, here and in each call that uses this build. None if nobody knows."""

    def require(self, condition: Expr, rule: str) -> None:
        """Makes the call fail unless a condition holds, whether or not any result depends on it."""


class SizeError(ArgumentError):
    """The sizes of the traced call break a rule. It may hold once some are fixed: those that broadcast, being 1."""

    def __init__(self, message: str, to_fix: Collection[str] = ()) -> None:
        super().__init__(message)
        self.to_fix = to_fix


class Semantics(NamedTuple):
    # In the body of a stage, a tensor of no dimensions is a scalar, and a negative index is out of range.
    is_in_element: bool = False
    # Whole tensors mix their types as elements do, and not as in NumPy: an integer with a float gives that float.
    is_classic: bool = False
    trace: JitRun | None = None


_context = contextvars.ContextVar("kernelgen_context", default=Semantics())  # noqa: B039
current = _context.get


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """Also a decorator."""
    token = _context.set(current()._replace(**fields))
    try:
        yield
    finally:
        _context.reset(token)


def is_in_element() -> bool:
    return current().is_in_element


def stands_for_arrays() -> bool:
    """Whether tensors stand for the arrays of a call, in code that NumPy could run."""
    context = current()
    return context.trace is not None and not context.is_in_element


def is_asked_by_traced_code() -> bool:
    """Whether a special method was called by a jitted function. Our own code keeps tensors in lists and dicts."""
    return current().trace is not None and is_called_by_user(depth=2)


def decide(condition: Expr) -> bool | None:
    trace = current().trace
    return None if trace is None else trace.decide(condition)
