"""The loops and branches that are being traced, and how to undo what their code has done."""

from __future__ import annotations

import builtins
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any, NoReturn

from kernelgen._core.origin import Origin, user_origin
from kernelgen._jit.flow.doubles import Doubles
from kernelgen._jit.flow.manners import Manner
from kernelgen._jit.flow.rewriter import FlowSite
from kernelgen._jit.signature import is_group, map_group
from kernelgen._jit.state import MISSING, contents_of
from kernelgen._jit.tape import Tape
from kernelgen._language.tensor.memory import Journal, journal, now
from kernelgen._language.tensor.producers import Producer, next_serial
from kernelgen.errors import DefinitionError

_MOST_NESTED = 60


def _call(function: Any, /, *args: Any, **options: Any) -> Any:
    return function(*args, **options)


# Calls a function on behalf of the traced code. Stand-ins answer that as arrays would, which they do not for us.
as_traced: Any = FunctionType(_call.__code__, {"__name__": "traced code", "__builtins__": builtins})


class HeldPlace:
    """A variable, or an item of a list or a dict. Its value is MISSING while it has none."""

    def __init__(self, holder: Any, key: Any = None, name: str = "") -> None:
        self.holder, self._key, self.name = holder, key, name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HeldPlace) and self.holder is other.holder and self._key == other._key

    def __hash__(self) -> int:
        return id(self.holder)

    def get(self) -> Any:
        return contents_of(self.holder) if type(self.holder) is CellType else self.holder[self._key]

    def set(self, value: Any) -> None:
        if type(self.holder) is not CellType:
            self.holder[self._key] = value
        elif value is not MISSING:
            self.holder.cell_contents = value
        else:
            del self.holder.cell_contents


def cells_of(*blocks: Any) -> dict[str, CellType]:
    return {
        name: cell
        for block in filter(None, blocks)
        for name, cell in zip(block.__code__.co_freevars, block.__closure__ or (), strict=True)
    }


def variables_of(site: FlowSite, *blocks: Any) -> list[HeldPlace]:
    """Those that some blocks assign."""
    return [HeldPlace(cell, name=name) for name, cell in sorted(cells_of(*blocks).items()) if name in site.assigned]


@dataclass(eq=False)
class FlowRegion:
    """Code that is traced once for any number of runs, or else that is only tried, and may yet be undone."""

    origin: Origin
    is_tried: bool
    journal: Journal
    # What it has assigned, each with the value that it had.
    before: dict[HeldPlace, Any]
    # Whether the host knows if it runs.
    is_for_the_host: bool = False
    # Whether it has done something that cannot be undone.
    is_committed: bool = False


@dataclass
class Tracing:
    """One run of a function."""

    tape: Tape
    # The module that rewritten code calls.
    runtime: Any
    manner: Manner
    regions: list[FlowRegion] = field(default_factory=list)
    doubles: Doubles = field(default_factory=Doubles)
    # By id, the containers and iterators that the function has made, and when.
    made: dict[int, tuple[Any, int]] = field(default_factory=dict)
    # False, in a kernel, once the function has raised an exception under a test of data.
    is_fine: HeldPlace = field(default_factory=lambda: HeldPlace(CellType(True), name="is_fine"))
    # The lists and dicts that were copied where paths meet, and their copies, each with the items that it had then.
    copied: list[tuple[Origin, Any, list[Any]]] = field(default_factory=list)
    # What the passes that were unrolled have cost, and how many there were.
    work: int = 0
    passes: int = 0

    @contextlib.contextmanager
    def region(self, origin: Origin, variables: list[HeldPlace], is_tried: bool = False) -> Iterator[FlowRegion]:
        if sum(not each.is_tried for each in self.regions) > _MOST_NESTED:
            rule = "Loops and tests of data nest too deeply here, as they do if data decides when a recursion ends."
            raise TooLongError(origin.explain(rule, "Write it as a while loop."))
        with journal() as opened:
            self.regions.append(FlowRegion(origin, is_tried, opened, {place: place.get() for place in variables}))
            try:
                yield self.regions[-1]
            finally:
                self.regions.pop()

    def undo(self, region: FlowRegion) -> None:
        with self.doubles.ignoring_writes():
            region.journal.undo()
        for place, value in region.before.items():
            place.set(value)

    def _since(self, thing: object) -> list[FlowRegion]:
        """The regions that have begun since something was made."""
        _, born = self.made.get(id(thing), (None, -1))
        return [region for region in self.regions if region.journal.opened > born]

    def note_made(self, thing: Any) -> Any:
        self.made.setdefault(id(thing), (thing, now()))
        return thing

    def note_copied(self, origin: Origin, *values: Any) -> None:
        for each in filter(is_group, values):
            self.copied += [(origin, each, _items_of(each))] if isinstance(each, list | dict) else []
            map_group(each, lambda item: self.note_copied(origin, item))

    def refuse_changed_copies(self) -> None:
        """A change to one may have been a change to another."""
        for origin, container, items in self.copied:
            if list(map(id, _items_of(container))) != list(map(id, items)):
                rule = (
                    f"Which {type(container).__name__} a variable holds after this depends on data, and one is changed."
                )
                raise DefinitionError(origin.explain(rule, "Make a new one in place of the change, or use arrays."))

    def note_assigned(self, place: HeldPlace, owner: object = None) -> None:
        for region in self._since(owner):
            region.before.setdefault(place, place.get())

    def note_effect(self, what: str, thing: object = None) -> None:
        """Python is about to do something that must happen as often as it would with arrays."""
        regions = self._since(thing)
        for region in reversed(regions):
            if not region.is_tried:
                _refuse_effect(what, region.origin)
        for region in regions:
            region.is_committed = True


def _items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class OlderProducers:
    """The producers that exist already."""

    def __init__(self) -> None:
        self._serial = next_serial()

    def __contains__(self, producer: object) -> bool:
        return isinstance(producer, Producer) and producer.serial < self._serial


class TooLongError(DefinitionError):
    """Another way to trace an enclosing loop would be no better."""


def _refuse_effect(what: str, origin: Origin) -> NoReturn:
    rule = f"Only Python can do this, but the `{origin.action}` of line {origin.line} is left to the kernels."
    raise DefinitionError(user_origin(what).explain(rule, "Store the values in an array, and use that afterwards."))


active: contextvars.ContextVar[Tracing] = contextvars.ContextVar("kernelgen_flow")
tracing: Callable[[], Tracing] = active.get
