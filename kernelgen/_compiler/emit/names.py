"""Identifiers for the user's names, which may be any text."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping

from kernelgen._compiler.emit.dialect import Dialect
from kernelgen._core.ir.operations import LIBRARY_FUNCTIONS
from kernelgen._core.ir.printer import identifier


class Names:
    """Each name is unique among those in scope, and means nothing else in the dialect."""

    def __init__(self, dialect: Dialect, foreign: Iterable[str] = ()) -> None:
        called = [f"{name}{suffix}" for name in (*LIBRARY_FUNCTIONS, "popcount", "clz", "fma") for suffix in ("", "f")]
        self._taken = {*dialect.keywords.split(), *dialect.extra_keywords.split(), *called, *foreign}
        self._reserved = re.compile("|".join([*dialect.reserved_patterns, *dialect.extra_reserved_patterns]))
        self._given: dict[object, str] = {}
        self._next_number: dict[str, int] = {}
        # Each declaration, with the name that it hides: a copy of a loop's body may declare an item again.
        self._declared: list[tuple[object, str | None]] = []

    def __getitem__(self, item: object) -> str:
        return self._given[item]

    def __contains__(self, item: object) -> bool:
        return item in self._given

    def declare(self, item: object, wanted: str, is_ours: bool = False) -> str:
        """One of our own helpers may have a name of the kind that is kept from users."""
        name = stem = identifier(wanted)
        while name in self._taken or (not is_ours and self._reserved.fullmatch(name)):
            number = self._next_number[stem] = self._next_number.get(stem, 0) + 1
            # No pattern matches both a lower-case start and a numbered end.
            name = f"v_{stem}_{number}" if self._reserved.fullmatch(f"{stem}_{number}") else f"{stem}_{number}"
        self._taken.add(name)
        self._declared.append((item, self._given.get(item)))
        self._given[item] = name
        return name

    @contextlib.contextmanager
    def respelled(self, spellings: Mapping[object, str]) -> Iterator[None]:
        before = {item: self._given[item] for item in spellings}
        self._given.update(spellings)
        yield
        self._given.update(before)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Names that are declared inside are free again afterwards."""
        count, numbers = len(self._declared), dict(self._next_number)
        yield
        while len(self._declared) > count:
            item, hidden = self._declared.pop()
            self._taken.remove(self._given.pop(item))
            self._given.update({} if hidden is None else {item: hidden})
        self._next_number = numbers
