"""The classic API takes, and gives, one thing in place of a list of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]


def one_or_list(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else list(items)
