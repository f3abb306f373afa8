"""`type`, `is`, `callable` and `hasattr`, which a stand-in never hears of. Traced code is watched for them, by line."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.origin import Origin
from kernelgen._jit.mentions import DOTS, Mentions
from kernelgen._language.tensor.scalars import HostScalar, WeakElement, example_of
from kernelgen._language.tensor.tensor import Tensor, memory_of
from kernelgen._language.tensor.whole import Whole, held_type, is_array
from kernelgen.errors import DefinitionError

# Words of the tests that a tensor's class answers as no array would, and as no scalar would.
_UNLIKE_AN_ARRAY = {"callable", "__call__", "Callable", "Hashable"}
_UNLIKE_A_SCALAR = {"callable", "__call__", "Callable", "__iter__", "Iterable", "Sized"}
_PROBES = {"hasattr", "getattr", "AttributeError"}
_ASKING = [("LOAD_GLOBAL", name) for name in ("callable", "hasattr", "getattr", "isinstance")]
# Attributes of a stand-in's class that are missing where the real value lacks them.
_ANSWERED = {"__len__", "dtype"}


class _Line(NamedTuple):
    # The variables whose `type` it takes, the pairs that it compares by `is`, and all the names in it.
    typed: list[str]
    pairs: list[tuple[str, str]]
    words: set[str]
    # The variables whose class it asks about, with the question's words, and those whose dtype it may compare by `is`.
    asked: list[tuple[str, set[Any]]]
    dtypes: list[str]
    # The variables that it may test for an attribute, each with an instruction that may load that attribute's name.
    probed: list[tuple[str, str, Any]]


def watches(found: Mentions) -> bool:
    words = found.globals | found.attributes
    return "type" in found.globals or not words.isdisjoint(_UNLIKE_AN_ARRAY | _UNLIKE_A_SCALAR | _PROBES)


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
        if (real := _real_class(values.get(name))) and real.__name__ in line.words:
            raise DefinitionError(
                Origin(*place, f"type({name})").explain(
                    f"While the function is traced, {name} only stands for a value of the class {real.__name__}.",
                    "Use isinstance, which answers as it would for that value.",
                )
            )
    for name, words in line.asked:
        if isinstance(value := values.get(name), Whole):
            for word in words & (_UNLIKE_AN_ARRAY if is_array(value) else _UNLIKE_A_SCALAR):
                rule = f"While the function is traced, {name} is a tensor, which answers this test differently."
                remedy = f"Test isinstance({name}, np.ndarray) or np.ndim({name}) first, on a line of its own."
                raise DefinitionError(Origin(*place, word).explain(rule, remedy))
    for name, kind, word in line.probed:
        attribute = word if kind == "LOAD_CONST" else values.get(word)
        if type(attribute) is str and _is_answered_wrongly(values.get(name), attribute):
            rule = f"While the function is traced, {name} only stands for a value, whose attributes are not the same."
            remedy = f"Test its class with isinstance, or use np.ndim({name})."
            raise DefinitionError(Origin(*place, f"{name}.{attribute}").explain(rule, remedy))
    for name in line.dtypes:
        if isinstance(values.get(name), Whole):
            rule = "A tensor's dtype equals NumPy's, but is another object."
            raise DefinitionError(Origin(*place, f"{name}.dtype").explain(rule, "Compare it with ==, and not with is."))
    for first, second in line.pairs:
        a, b = values.get(first), values.get(second)
        if isinstance(a, Tensor) and isinstance(b, Tensor) and memory_of(b).argument:
            memory_of(a).told_from[memory_of(b).argument] = Origin(*place, f"{first} is {second}")
    return _on_line


def _real_class(value: object) -> type | None:
    if isinstance(value, Whole) and not isinstance(value, WeakElement):
        return np.ndarray if is_array(value) else held_type(value).numpy().type
    return type(example_of(value)) if isinstance(value, HostScalar | WeakElement) else None


def _is_answered_wrongly(value: object, attribute: str) -> bool:
    """A stand-in is asked only for what it lacks, and then answers or refuses unless the name is private."""
    if (real := _real_class(value)) is None or attribute in _ANSWERED:
        return False
    has = inspect.getattr_static(value, attribute, real) is not real
    return has != hasattr(real, attribute) and (has or attribute.startswith("_"))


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
        questions = [
            (a[1], b[1], list(itertools.takewhile(lambda step: step[0] != "CALL", own[k + 2 :])))
            for k, (a, b, c) in enumerate(threes)
            if a in _ASKING and c[0] not in DOTS
        ]
        asked = [(name, {question, *(word for _, word in rest)}) for question, name, rest in questions]
        probed = [(name, *step) for question, name, rest in questions if question in _PROBES for step in rest[:1]]
        if "AttributeError" in code.co_names:
            probed += [
                (a[1], "LOAD_CONST", b[1]) for a, b in itertools.pairwise(own) if b[0] in DOTS and a[0] not in DOTS
            ]
        is_compared = any(b[0] == "IS_OP" and a[0] != "LOAD_CONST" for a, b in itertools.pairwise(own))
        dtypes = [a[1] for a, b, c in threes if is_compared and b == ("LOAD_ATTR", "dtype") and c[0] != "LOAD_ATTR"]
        if number and (typed or pairs or asked or dtypes or probed):
            words = {value for _, value in own if isinstance(value, str)}
            found[number] = _Line(typed, pairs, words, asked, dtypes, probed)
    return found
