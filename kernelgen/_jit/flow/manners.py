"""The ways to trace a function's loops, from the best to the one that asks least of it."""

from __future__ import annotations

import contextvars
import dis
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any, TypeVar

from kernelgen._core.origin import setting
from kernelgen._language.tensor.context import SizeError

Result = TypeVar("Result")

# The special methods that Python calls by itself, but for those of an assignment.
_IMPLICIT = re.compile(r"__(?!init|post_init|new|call|set|del|i(add|sub|mul|truediv|or)_)\w+__")
_OF_EVERY_CLASS = {"__name__", "__module__", "__qualname__", "__doc__", "__annotations__", "__classcell__"}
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
    codes = [each.__code__ for each in functions]
    for code in codes:  # a class that a function defines is only code as yet
        codes += _defined_in(code)
    pending = [each.fget.__code__ for each in reached if type(each) is property and each.fget in functions]
    pending += [each for each in codes if _IMPLICIT.fullmatch(each.co_name)]
    pending += [each for code in codes for each in _unnamed_in(code)]
    for code in pending:
        names = (*code.co_names, *code.co_freevars)
        if not _CHANGING.isdisjoint([*code.co_names, *(step.opname for step in dis.get_instructions(code))]):
            return True
        pending += [each for each in codes if each.co_name in names and each not in pending]
    return False


def _defined_in(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def _unnamed_in(code: CodeType) -> list[CodeType]:
    """The functions that some code makes a property of, or gives an operator's name, as in `__radd__ = add`."""
    words = {name for name in code.co_names if name == "property" or _IMPLICIT.fullmatch(name)} - _OF_EVERY_CLASS
    steps = [(x.positions and x.positions.lineno, x.argval) for x in dis.get_instructions(code)] if words else []
    lines = {line for line, word in steps if type(word) is str and word in words}
    names = [word for line, word in steps if line in lines]
    return [each for each in _defined_in(code) if each.co_firstlineno in lines or each.co_name in names]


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
