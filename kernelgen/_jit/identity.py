"""`type` and `is`, which a stand-in never hears of. The traced code is watched for them, line by line."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from kernelgen._origin import Origin
from kernelgen._tensor.scalars import HostScalar
from kernelgen._tensor.tensor import Tensor
from kernelgen._tensor.whole import Whole
from kernelgen.errors import DefinitionError


class _Line(NamedTuple):
    # The variables whose `type` it takes, the pairs that it compares by `is`, and all the names in it.
    typed: list[str]
    pairs: list[tuple[str, str]]
    words: set[str]


@contextlib.contextmanager
def watching_identity() -> Iterator[None]:
    """It takes the place of a debugger meanwhile, so it is only for code that has such tests."""
    previous = sys.gettrace()
    sys.settrace(_on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] in ("kernelgen", "numpy")
    return None if is_ours or not _lines(frame.f_code) else _on_line


def _on_line(frame: FrameType, event: str, argument: object) -> Any:
    if event != "line" or not (line := _lines(frame.f_code).get(frame.f_lineno)):
        return _on_line
    values, place = {**frame.f_globals, **frame.f_locals}, (frame.f_code.co_filename, frame.f_lineno)
    for name in line.typed:
        if (real := _real_class(values.get(name))) in line.words:
            raise DefinitionError(
                Origin(*place, f"type({name})").explain(
                    f"While the function is traced, {name} only stands for a value of the class {real}.",
                    "Use isinstance, which answers as it would for that value.",
                )
            )
    for first, second in line.pairs:
        a, b = values.get(first), values.get(second)
        if isinstance(a, Tensor) and isinstance(b, Tensor) and b._memory.argument:
            a._memory.told_from[b._memory.argument] = Origin(*place, f"{first} is {second}")
    return _on_line


def _real_class(value: object) -> str | None:
    if isinstance(value, Whole):
        return "ndarray" if value._is_array() else str(value._type)
    return type(value._example).__name__ if isinstance(value, HostScalar) else None


@functools.lru_cache(maxsize=4096)
def _lines(code: CodeType) -> dict[int, _Line]:
    found: dict[int, _Line] = {}
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    for number, group in itertools.groupby(steps, lambda step: step.positions and step.positions.lineno):
        # One instruction may load two variables.
        own = [
            (step.opname, value)
            for step in group
            for value in (step.argval if "FAST" in step.opname and isinstance(step.argval, tuple) else [step.argval])
        ]
        threes = list(zip(own, own[1:], own[2:], strict=False))
        typed = [b[1] for a, b, c in threes if a == ("LOAD_GLOBAL", "type") and c[0] in ("PRECALL", "CALL")]
        pairs = [(a[1], b[1]) for a, b, c in threes if c[0] == "IS_OP" and all(isinstance(x[1], str) for x in (a, b))]
        if number and (typed or pairs):
            found[number] = _Line(typed, pairs, {value for _, value in own if isinstance(value, str)})
    return found
