"""The ways to trace a function's loops, from the best to the one that asks least of it."""

from __future__ import annotations

import contextvars
import dis
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any, TypeVar

from kernelgen._core.origin import setting
from kernelgen._language.tensor.context import SizeError

Result = TypeVar("Result")

# The special methods that Python calls by itself, but for those of an assignment.
_IMPLICIT = re.compile(r"__(?!init|post_init|new|call|set|del|i(add|sub|mul|truediv|or)_)\w+__")
_CHANGING = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "next", "print", "setattr"}
_CHANGING |= {"append", "extend", "insert", "pop", "popleft", "remove", "update", "setdefault"}


@dataclass
class Manner:
    # Tells from a function's globals whether it is to be rewritten.
    is_users: Callable[[Any], bool]
    # Whether a loop is unrolled wherever it can be, and whether the ints that count loops are compiled in.
    unrolls: bool = False
    fixes_counts: bool = False
    # What a trace has found. A count is idle if kernels take it, and yet the trace serves no other value of it.
    has_kept_loops: bool = False
    has_counts: bool = False
    has_idle_counts: bool = False

    def plainer(self, error: Exception) -> Iterator[Manner]:
        """Those that may avoid an error. The code after a loop may need its numbers, or its gradient."""
        if self.has_counts:
            yield replace(self, fixes_counts=True, has_kept_loops=False, has_counts=False)
        if self.has_kept_loops and not self.unrolls:
            yield Manner(self.is_users, unrolls=True, fixes_counts=True)
        if isinstance(error, RecursionError):  # blocks take frames of their own
            yield Manner(lambda scope: False, fixes_counts=True)


chosen_manner = contextvars.ContextVar[Manner | None]("kernelgen_manner", default=None)


def acts_unseen(reached: Sequence[Any], is_users: Callable[[Any], bool]) -> bool:
    """Whether a property or an operator of the user's may have an effect. Rewritten code is not asked about those."""
    functions = [each for each in reached if type(each) is FunctionType and is_users(each.__globals__)]
    pending = [each.fget for each in reached if type(each) is property and each.fget in functions]
    pending += [each for each in functions if _IMPLICIT.fullmatch(each.__name__)]
    for function in pending:
        names = function.__code__.co_names
        if not _CHANGING.isdisjoint([*names, *(step.opname for step in dis.get_instructions(function))]):
            return True
        pending += [each for each in functions if each.__name__ in names and each not in pending]
    return False


def in_any_manner(
    trace: Callable[[], Result], is_users: Callable[[Any], bool], unrolls: bool, may_repeat: Callable[[], bool]
) -> Result:
    """If none works, the error is that of the first."""

    def attempt(manner: Manner) -> Result:
        with setting(chosen_manner, manner):
            return trace()

    first = Manner(is_users, unrolls, fixes_counts=unrolls)
    try:
        traced = attempt(first)
    except SizeError:
        raise
    except Exception as error:
        failure = error
    else:
        return attempt(replace(first, fixes_counts=True)) if first.has_idle_counts and may_repeat() else traced
    for manner in first.plainer(failure):
        if not may_repeat():
            break
        try:
            return attempt(manner)
        except Exception:
            continue
    raise failure
