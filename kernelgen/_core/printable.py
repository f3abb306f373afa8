"""Makes users' text safe to show: a name in a model must not steer a terminal, or reorder a page."""

import re

# Controls apart from tabs and newlines, halves of surrogate pairs, and the marks that reorder text.
_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)
