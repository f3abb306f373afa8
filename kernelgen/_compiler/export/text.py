"""Puts the user's names and messages into C source, where they must stay text."""

from __future__ import annotations

import re

_LINE_BYTES = 100
_ESCAPES = [chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}" for byte in range(256)]
# A question mark is escaped because two of them may start a trigraph.
for _byte, _letter in zip(b'\n"\\?', 'n"\\?', strict=True):
    _ESCAPES[_byte] = f"\\{_letter}"


def literal(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    return f'"{"".join(map(_ESCAPES.__getitem__, data))}"'


def literal_lines(data: bytes) -> list[str]:
    """Literals that C joins into one."""
    pieces = re.findall(rb"[^\n]{0,%d}\n|[^\n]{1,%d}" % (_LINE_BYTES, _LINE_BYTES), data)
    return list(map(literal, pieces or [b""]))


def comment(text: str) -> str:
    """Text that can neither end a comment nor continue its line."""
    return re.sub(r"[^ -~]|[\\?]|(?<=\*)/|(?<=/)\*", "_", text)


def identifier(text: str) -> str:
    """Letters and digits, joined by single underscores. It may be empty, or start with a digit."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))
