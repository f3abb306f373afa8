"""Loads a dialect's templates into one namespace of macros."""

from __future__ import annotations

import functools
import re
from importlib import resources
from typing import TYPE_CHECKING, Any

from kernelgen._core.ir.operations import LIBRARY_FUNCTIONS
from kernelgen._core.target.capabilities import Capabilities
from kernelgen.errors import CompileError

if TYPE_CHECKING:
    import jinja2

_MACRO = re.compile(r"{% macro (\w+)\(.*?endmacro %}", re.DOTALL)
_BASE = re.compile(r'{% set builds_on = "([\w.:]+)" %}')


@functools.cache
def _environment() -> jinja2.Environment:
    import jinja2

    # The optimizer costs a first build more time than it ever saves.
    return jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, optimized=False)


@functools.cache
def _compiled(text: str) -> jinja2.Template:
    return _environment().from_string(text)


def layered(name: str) -> str:
    """The text of a template, after those that it builds on. One of another package is "package:name"."""
    package, _, stem = name.rpartition(":")
    try:
        folder = resources.files(package) if package else resources.files("kernelgen.templates") / "dialects"
        text = folder.joinpath(f"{stem}.j2").read_text("utf-8-sig")
    except (ImportError, OSError) as error:
        raise CompileError(f"The template of the dialect {name!r} cannot be read: {error}") from None
    base = _BASE.search(text)
    return text if name == "c_family" else layered(base[1] if base else "c_family") + text


class Dialect:
    """The variables and macros of a template, over those of the one that it `builds_on`, or else of `c_family.j2`.

    `extends` would not let one replace a macro. Each macro is compiled when it is first
    used: a kernel needs few of them, and compiling all would double the time of a first build.
    """

    def __init__(self, name: str, capabilities: Capabilities) -> None:
        text = layered(name)
        self._macros = {match[1]: match[0] for match in _MACRO.finditer(text)}
        variables = vars(_compiled(_MACRO.sub("", text)).make_module())
        self._context = {
            **{key: value for key, value in variables.items() if not key.startswith("_")},
            **{macro: functools.partial(self._call, macro) for macro in self._macros},
            "dialect": self,
            "capabilities": capabilities,
            "library_functions": list(LIBRARY_FUNCTIONS),
        }

    def __getattr__(self, name: str) -> Any:
        if name in self._macros:
            value = getattr(_compiled(self._macros[name]).make_module(self._context), name)
        elif (value := self._context.get(name)) is None:
            raise AttributeError(name)
        setattr(self, name, functools.cache(value) if name == "type" else value)
        return value

    def _call(self, macro: str, *args: object) -> Any:
        return getattr(self, macro)(*args)


@functools.lru_cache(maxsize=32)
def load_dialect(name: str, capabilities: Capabilities) -> Dialect:
    return Dialect(name, capabilities)
