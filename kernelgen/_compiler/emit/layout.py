"""Lays text of the C family out in 120 columns. Only white space changes, so it needs to know no dialect.

A long line is broken at the separator that binds least. If it has none outside brackets, its widest bracket is opened.
"""

from __future__ import annotations

import itertools
import re
import textwrap

WIDTH, INDENT = 120, 4
# Nothing is indented further, which leaves room for the longest name.
DEEPEST = 48
_LONG_TAIL, _SHORT_ITEM, _LEAST_VALUE = 8, 24, 40
_LEVELS = ("; ,", "= += -= *=", ":", "?", "||", "&&", "| ^ &", "== != < <= > >=", "<< >>", "+ -", "* / %")
_BINDING = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_LIST, _ASSIGNMENT = 0, 1
_TEXT = r'"(?:\\.|[^"\\])*"|//.*|/\*.*?\*/'
_TOKEN = re.compile(rf"{_TEXT}|[][(){{}}]|[,;](?= \S)(?! //)|(?<= )[-+*/%=:?|&^!<>]{{1,2}}(?= )")
_WORD = re.compile(rf"(?:{_TEXT}|\S)+")


def wrapped(source: str) -> str:
    lines = [(line.lstrip(" "), len(line)) for line in source.split("\n")]
    # A very deep nest keeps its shape in half the steps.
    scale = 2 if any(length - len(text) > DEEPEST for text, length in lines) else 1
    return "\n".join(_line(text, min((length - len(text)) // scale, DEEPEST)) for text, length in lines)


def comment(text: str, hang: str = "") -> str:
    """The text must be ours: a backslash at the end of a line would take the next line into the comment."""
    return textwrap.fill(text, WIDTH, initial_indent="// ", subsequent_indent=f"// {hang}", break_on_hyphens=False)


def _line(text: str, indent: int) -> str:
    if text.startswith("#") and indent + len(text) > WIDTH:
        return " \\\n".join(" " * indent + row for row in _filled(_WORD.findall(text), WIDTH - indent - 2))
    return "\n".join(_broken(text, indent, indent + INDENT))


def _broken(text: str, indent: int, hang: int) -> list[str]:
    """Lines after the first start at `hang`."""
    indent, hang = min(indent, DEEPEST + INDENT), min(hang, DEEPEST + INDENT)
    if indent + len(text) <= WIDTH:
        return [" " * indent + text]
    separators, (start, stop) = _outline(text)
    # A value that needs several lines anyway starts beside its target.
    if (ends := separators.get(_ASSIGNMENT)) and hang + len(text) - ends[0] > WIDTH >= indent + ends[0] + _LEAST_VALUE:
        del separators[_ASSIGNMENT]
    if separators:
        cuts = separators[level := min(separators)]
        pieces = [text[first:last].strip() for first, last in zip([0, *cuts], [*cuts, None], strict=True)]
        rows = _filled(pieces, WIDTH - hang, _SHORT_ITEM if level == _LIST else WIDTH)
    elif stop > start:
        # The bracket that ends a condition or a long statement's target stands apart from what it holds.
        end = stop if len(text) - stop > _LONG_TAIL or text.endswith("{") else len(text)
        inside = _broken(text[start:end].strip(), indent + INDENT, indent + INDENT)
        return [*_broken(text[:start], indent, hang), *inside, *(_broken(text[end:], indent, hang) * bool(text[end:]))]
    else:
        rows = _filled(_WORD.findall(text), WIDTH - hang)
    if len(rows) == 1:
        return [" " * indent + text]
    starts = [indent, *[hang] * (len(rows) - 1)]
    return [line for row, at in zip(rows, starts, strict=True) for line in _broken(row, at, at + INDENT)]


def _outline(text: str) -> tuple[dict[int, list[int]], tuple[int, int]]:
    """Outside brackets: where the text may be cut, by how tightly it binds there, and what the widest bracket holds."""
    separators: dict[int, list[int]] = {}
    opened, widest = list[int](), (0, 0)
    for token in _TOKEN.finditer(text):
        if token[0] in "([{":
            opened.append(token.end())
        elif token[0] in ")]}" and opened:
            start = opened.pop()
            widest = max(widest, (start, token.start()), key=lambda span: span[1] - span[0])
        elif not opened and (level := _BINDING.get(token[0])) is not None:
            separators.setdefault(level, []).append(token.end() if level <= _ASSIGNMENT else token.start())
    return separators, widest


def _filled(pieces: list[str], room: int, longest: int = WIDTH) -> list[str]:
    """As many pieces in each row as fit. One that is longer than `longest` has a row of its own."""
    rows = pieces[:1]
    for last, piece in itertools.pairwise(pieces):
        if len(rows[-1]) + 1 + len(piece) <= room and max(len(last), len(piece)) <= longest:
            rows[-1] += f" {piece}"
        else:
            rows.append(piece)
    return rows
