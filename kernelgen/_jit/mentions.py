"""The names that some code mentions, which bound what it can read. Only its bytecode is looked at."""

from __future__ import annotations

import dis
import functools
from types import CodeType, FrameType
from typing import Any

from kernelgen._core.origin import Origin

# What is taken from a value: some constant subscripts, and DOT for attributes. None is anything at all.
Uses = frozenset[Any] | None
DOT = object()
COMPARISONS = frozenset(["__eq__", "__hash__", "__lt__", "__le__", "__gt__", "__ge__"])

_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELLS = ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
DOTS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTES = (*DOTS, "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_WRITERS = {"out", "at", "fill", "fill_diagonal", "copyto", "put", "putmask", "place", "put_along_axis", "sort", "flat"}
_OUTPUT = {"print", "pprint", "write", "warn", "log", "debug", "info", "warning", "error", "exception", "critical"}


def joined(a: Uses, b: Uses) -> Uses:
    return None if a is None or b is None else a | b


class Mentions:
    def __init__(self) -> None:
        self.globals: set[str] = set()
        # Strings count too, since getattr and match take them for attributes.
        self.attributes: set[str] = set()
        # The level and the name of each import.
        self.imports: set[tuple[int, str]] = set()
        # By the name of a global, a cell or an attribute.
        self.uses: dict[str, Uses] = {}
        self.places: dict[str, Origin] = {}
        # Whether `is` compares with more than a constant.
        self.tests_identity = False
        # Whether it calls `type` for more than an error's message.
        self.takes_types = False
        # Whether it may make an object of a class that it does not name.
        self.constructs = False
        self.loops = False
        # Whether it may change an array.
        self.writes = False

    def add(self, other: Mentions) -> None:
        self.globals |= other.globals
        self.attributes |= other.attributes
        self.imports |= other.imports
        self.tests_identity |= other.tests_identity
        self.takes_types |= other.takes_types
        self.constructs |= other.constructs
        self.loops |= other.loops
        self.writes |= other.writes
        for name, uses in other.uses.items():
            self._use(name, uses)
        for name, place in other.places.items():
            self.places.setdefault(name, place)

    def may_tell_apart(self, real: type, stand_in: type) -> bool:
        """Whether the code can see the difference between two classes without an error."""
        probes = not self.places.keys().isdisjoint(["hasattr", "getattr", "AttributeError", "Exception", "suppress"])
        return self.takes_types or (probes and any(hasattr(real, x) != hasattr(stand_in, x) for x in self.attributes))

    def _use(self, name: str, uses: Uses) -> None:
        self.uses[name] = joined(self.uses.get(name, frozenset()), uses)


def mentions_of(code: CodeType) -> Mentions:
    """Those of a function's code, and of the functions that it defines."""
    return _mentions(code, code.co_filename)  # code from two files can be equal


@functools.lru_cache(maxsize=4096)
def _mentions(code: CodeType, file: str) -> Mentions:
    found = Mentions()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for position, step in enumerate(steps):
        kind, name = step.opname, step.argval
        if kind in (*_GLOBALS, *_CELLS, *_ATTRIBUTES):
            found._use(name, _uses(steps[position + 1 : position + 3]) if "LOAD" in kind else None)
            line = step.positions and step.positions.lineno
            found.places.setdefault(name, Origin(file, line or code.co_firstlineno, name))
            found.takes_types |= name == "type" and kind in _GLOBALS and not _is_raised(steps[position:])
            if kind not in _CELLS:
                (found.globals if kind in _GLOBALS else found.attributes).add(name)
        elif kind == "IMPORT_NAME":
            found.imports.add((steps[position - 2].argval, name))
        elif kind == "IS_OP" and code.co_name not in COMPARISONS:  # there it is a short cut, or compares classes
            found.tests_identity |= steps[position - 1].opname not in _CONSTANTS
        elif kind in ("STORE_SUBSCR", "STORE_SLICE") or (kind == "BINARY_OP" and step.argrepr.endswith("=")):
            found.writes = True
        elif kind == "MATCH_CLASS":
            found.attributes.add("__match_args__")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found.add(mentions_of(constant))
        for text in constant if isinstance(constant, tuple | frozenset) else [constant]:
            for name in filter(str.isidentifier, text.split(".") if isinstance(text, str) else ()):
                found.attributes.add(name)
                found._use(name, None)
    found.writes |= not _WRITERS.isdisjoint(found.uses)
    found.loops |= any("BACKWARD" in step.opname for step in steps)
    found.tests_identity |= "id" in found.globals
    names_class = "cls" in code.co_varnames or not found.uses.keys().isdisjoint(["type", "__class__", "replace"])
    found.constructs |= names_class and code.co_name not in COMPARISONS
    return found


def is_making_output(frame: FrameType) -> bool:
    """Whether a frame is within a `raise`, or within a call such as `print(...)` or `log.info(...)`."""
    steps = [(step, step.positions) for step in dis.get_instructions(frame.f_code)]
    spans = [
        (step, (at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0))
        for step, at in steps
        if at
    ]
    start, end = [(start, end) for step, start, end in spans if step.offset <= frame.f_lasti][-1]
    callees = {first for step, first, _ in spans if step.opname in (*_GLOBALS, *DOTS) and step.argval in _OUTPUT}
    return any(
        step.opname == "RAISE_VARARGS" or (step.opname.startswith("CALL") and first in callees)
        for step, first, last in spans
        if first <= start and end <= last
    )


def _is_raised(following: list[dis.Instruction]) -> bool:
    ends = (step.opname for step in following if step.opname.startswith(("RAISE", "STORE", "RETURN", "POP", "JUMP")))
    return next(ends, "") == "RAISE_VARARGS"


def _uses(following: list[dis.Instruction]) -> Uses:
    first, last = following[0], following[-1]
    if first.opname in DOTS:
        return frozenset([DOT])
    is_subscript = last.opname == "BINARY_SUBSCR" or (last.opname == "BINARY_OP" and last.argrepr == "[]")
    is_constant = first.opname in _CONSTANTS and isinstance(first.argval, int | str)
    return frozenset([first.argval]) if is_subscript and is_constant else None
