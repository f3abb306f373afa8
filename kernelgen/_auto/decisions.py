"""The named choices that rules make, so that a search can make them differently."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

Option = TypeVar("Option", bound=int | str)
Value = int | str


class Decision(NamedTuple):
    default: Value
    options: tuple[Value, ...]
    taken: Value


class Decisions:
    """`wanted` overrides defaults by name, where it is one of the options. `made` is what was asked."""

    def __init__(self, wanted: Mapping[str, Value] | None = None) -> None:
        self._wanted = dict(wanted or {})
        self.made: dict[str, Decision] = {}

    def choose(self, name: str, default: Option, options: Iterable[Option]) -> Option:
        """A later decision's default and options may depend on earlier ones."""
        listed: list[Option] = list(dict.fromkeys([*options, default]))
        matches = [option for option in listed if option == self._wanted.get(name)]
        taken = matches[0] if matches else default
        if len(listed) > 1:
            self.made[name] = Decision(default, tuple(listed), taken)
        return taken
