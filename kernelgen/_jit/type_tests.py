"""Refuses `type(s) is float` and the like. A stand-in can answer `isinstance`, but it never hears of `type`."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from kernelgen._origin import Origin
from kernelgen._tensor.scalars import HostScalar
from kernelgen._tensor.whole import Whole
from kernelgen.errors import DefinitionError


@contextlib.contextmanager
def refusing_type_tests() -> Iterator[None]:
    """It takes the place of a debugger meanwhile, so it is only for code that mentions `type`."""
    previous = sys.gettrace()
    sys.settrace(_on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] in ("kernelgen", "numpy")
    return None if is_ours or not _tests(frame.f_code) else _on_line


def _on_line(frame: FrameType, event: str, argument: object) -> Any:
    subjects, words = _tests(frame.f_code).get(frame.f_lineno, ((), ())) if event == "line" else ((), ())
    for name in subjects:
        if (real := _real_class(frame.f_locals.get(name, frame.f_globals.get(name)))) in words:
            raise DefinitionError(
                Origin(frame.f_code.co_filename, frame.f_lineno, f"type({name})").explain(
                    f"While the function is traced, {name} only stands for a value of the class {real}.",
                    "Use isinstance, which answers as it would for that value.",
                )
            )
    return _on_line


def _real_class(value: object) -> str | None:
    if isinstance(value, Whole):
        return "ndarray" if value._is_array() else str(value._type)
    return type(value._example).__name__ if isinstance(value, HostScalar) else None


@functools.lru_cache(maxsize=4096)
def _tests(code: CodeType) -> dict[int, tuple[list[str], set[str]]]:
    """By line, the variables whose `type` it takes, and all the names in it."""
    found: dict[int, tuple[list[str], set[str]]] = {}
    steps = [step for step in dis.get_instructions(code) if step.positions and step.opname != "PUSH_NULL"]
    for line, group in itertools.groupby(steps, lambda step: step.positions and step.positions.lineno):
        own = list(group)
        subjects = [
            variable.argval
            for first, variable, call in zip(own, own[1:], own[2:], strict=False)
            if (first.opname, first.argval) == ("LOAD_GLOBAL", "type") and call.opname in ("PRECALL", "CALL")
        ]
        if line and subjects:
            found[line] = subjects, {step.argval for step in own if isinstance(step.argval, str)}
    return found
