"""A space of choices, as far as it has been seen. Which knob comes next may depend on the values before it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from kernelgen._auto.decisions import Decisions

Value = int | str
Knobs = dict[str, Value]


class Knob(NamedTuple):
    name: str
    default: Value
    options: tuple[Value, ...]


# Gives a knob its value, and is told the options under which something is still untried.
Pick = Callable[[Knob, Sequence[Value]], Value]


class Junction:
    def __init__(self) -> None:
        self.knob: Knob | None = None
        self.children: dict[Value, Junction] = {}
        self.is_exhausted = False

    @property
    def open_options(self) -> list[Value]:
        options = self.knob.options if self.knob else ()
        return [each for each in options if each not in self.children or not self.children[each].is_exhausted]

    def leads_somewhere_new(self, pick: Pick) -> bool:
        node: Junction | None = self
        while node and node.knob and not node.is_exhausted:
            node = node.children.get(pick(node.knob, node.open_options))
        return not (node and node.is_exhausted)


class Descent(Decisions):
    """One way down the tree, which rules or a template take by asking for their knobs."""

    def __init__(self, root: Junction, pick: Pick) -> None:
        super().__init__()
        self._path, self._pick = [root], pick
        self.knobs: list[Knob] = []
        self.taken: Knobs = {}

    def choose(self, name: str, default: Any, options: Iterable[Any]) -> Any:
        listed = tuple(int(each) if isinstance(each, bool) else each for each in dict.fromkeys([*options, default]))
        if name in self.taken or len(listed) == 1:
            return self.taken[name] if self.taken.get(name) in listed else default
        node = self._path[-1]
        node.knob = knob = Knob(name, listed[listed.index(default)], listed)
        self.knobs.append(knob)
        self.taken[name] = value = self._pick(knob, node.open_options or listed)
        self._path.append(node.children.setdefault(value, Junction()))
        return value

    def finish(self) -> None:
        self._path[-1].is_exhausted = True
        for node in reversed(self._path[:-1]):
            node.is_exhausted = not node.open_options


def following(wanted: Knobs) -> Pick:
    """A number that is not on offer becomes the nearest that is, and anything else the default."""

    def pick(knob: Knob, _: Sequence[Value]) -> Value:
        value = wanted.get(knob.name, knob.default)
        if value in knob.options:
            return value
        numbers = [option for option in knob.options if isinstance(option, int)]
        return min(numbers, key=lambda n: abs(n - value)) if numbers and isinstance(value, int) else knob.default

    return pick
