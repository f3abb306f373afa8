"""How messages speak of values, counts and lists."""

from __future__ import annotations

from typing import Any

import numpy as np

_PLURALS = {"index": "indices", "axis": "axes"}
_LONGEST_REPR = 200


def shown(value: Any, opens: bool = False) -> str:
    """Something that a user passed, with no dump of its contents. `opens` is for the start of a sentence."""
    kind = type(value)
    if hasattr(kind, "_phrase"):
        phrase: str = kind._phrase.format(value)  # noqa: SLF001
    elif issubclass(kind, np.ndarray) and value.ndim:
        phrase = f"a NumPy array of the shape {value.shape}"
    elif (text := repr(value)).startswith("<") or len(text) > _LONGEST_REPR:
        phrase = f"a {kind.__name__}"
    else:
        return text
    return phrase[0].upper() + phrase[1:] if opens else phrase


def counted(number: int, noun: str) -> str:
    return f"{number} {noun if number == 1 else _PLURALS.get(noun, noun + 's')}"


def listing(names: list[str], conjunction: str = "or") -> str:
    """As in a sentence: "i, j or k"."""
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
