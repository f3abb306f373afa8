"""Highlights code with Pygments, if that is installed."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from markupsafe import Markup, escape

from kernelgen._core.extras import install_command

# For a dialect that Pygments knows by another name. It reads any other as C++.
_LEXERS = {
    "python": "python",
    "c": "c",
    "opencl": "c",
    "cuda": "cuda",
    "hip": "cuda",
    "vulkan": "glsl",
    "opengl": "glsl",
}
# The first that fits gives a token its class in the page's style. Other tokens have none, which keeps a page small.
_CLASSES = {
    "Token.Comment.Preproc": "macro",
    "Token.Comment": "comment",
    "Token.Keyword": "keyword",
    "Token.Operator.Word": "keyword",
    "Token.Name.Builtin": "builtin",
    "Token.Name.Function": "builtin",
    "Token.Literal.Number": "number",
    "Token.Literal.String": "string",
}
# Past this many characters a page's listings are left plain, since Pygments reads under a megabyte a second.
_MOST_COLOURED = 2_000_000


class Painter:
    def __init__(self) -> None:
        self._painted: dict[tuple[str, str], str] = {}
        self._room = _MOST_COLOURED

    @property
    def remedy(self) -> str:
        """The command that would bring colours, if there are none."""
        return "" if _lexer("c") else install_command("explain")

    def source(self, text: str, dialect: str) -> Markup:
        return Markup(self._paint(text.rstrip("\n"), _LEXERS.get(dialect, "cpp")))

    def listing(self, text: str, marked: Collection[int] = ()) -> Markup:
        """A line at a time, since most lines of a loop nest are the same from one pass to the next."""
        lines = []
        for position, line in enumerate(text.rstrip("\n").split("\n")):
            code = line.lstrip(" ")
            painted = self._paint(code, "python")
            lines.append(" " * (len(line) - len(code)) + (f"<ins>{painted}</ins>" if position in marked else painted))
        return Markup("\n".join(lines))

    def _paint(self, text: str, language: str) -> str:
        if (text, language) not in self._painted:
            self._room -= len(text)
            lexer = _lexer(language) if self._room > 0 else None
            # Only the unprocessed tokens add up to the text as it is. Some rules need the end of a line.
            tokens = lexer.get_tokens_unprocessed(f"{text}\n") if lexer else [(0, "", text)]
            self._painted[text, language] = "".join(_span(kind, part) for _, kind, part in tokens).removesuffix("\n")
        return self._painted[text, language]


def _span(kind: object, text: str) -> str:
    code = text.rstrip("\n")
    if not (code and (name := _class_of(kind))):
        return str(escape(text))
    return f'<span class="kg-{name}">{escape(code)}</span>{text[len(code) :]}'


@functools.cache
def _class_of(kind: object) -> str:
    return next((name for prefix, name in _CLASSES.items() if str(kind).startswith(prefix)), "")


@functools.cache
def _lexer(language: str) -> Any:
    try:
        from pygments.lexers import get_lexer_by_name
    except ImportError:
        return None
    return get_lexer_by_name(language)
