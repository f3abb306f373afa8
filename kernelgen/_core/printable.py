"""Text for people to read."""

import re
from collections.abc import Sequence

# Controls apart from tabs and newlines, halves of surrogate pairs, and the marks that reorder text.
_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Makes users' text safe to show: a name in a model must not steer a terminal, or reorder a page."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def table(rows: Sequence[Sequence[object]], sides: str = "") -> str:
    """`sides` has < or > for each column. By default all are to the left."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides or "<" * len(row), widths)).rstrip() for row in cells)
