"""Judges each access, and words what is wrong with it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.stmt import Stmt
from kernelgen.backends.sim.launch import SimulatedLaunch
from kernelgen.backends.sim.loops import is_declared_independent
from kernelgen.backends.sim.memory import Storage
from kernelgen.backends.sim.points import Points, at, first
from kernelgen.backends.sim.races import Conflict, Dependence, Iterations, Kind, Marks, Rivals
from kernelgen.backends.sim.script import KernelScript
from kernelgen.errors import SimulationError

_VERBS: dict[Kind, str] = {"read": "reads", "write": "writes", "atomic": "atomically updates"}


class PointAccess(NamedTuple):
    """One access by each of some points."""

    kind: Kind
    stmt: Stmt
    storage: Storage
    position: Value
    points: Points


class Referee:
    def __init__(self, script: KernelScript, launch: SimulatedLaunch) -> None:
        self._script, self._launch = script, launch
        # Outermost first.
        self._rivals: tuple[Rivals, ...] = ()
        self._marks: weakref.WeakKeyDictionary[Storage, dict[Hashable, Marks]] = weakref.WeakKeyDictionary()
        self._suspicion: SimulationError | None = None

    @contextlib.contextmanager
    def watching(self, rivals: Rivals | None) -> Iterator[None]:
        outer = self._rivals
        self._rivals = (*outer, rivals) if rivals and rivals.watched else outer
        yield
        self._rivals = outer
        self._raise_if_certain()

    def fail(self, stmt: Stmt, *lines: str) -> None:
        """Raises, unless running a serial loop all at once may be to blame. Then that loop's end tells."""
        self._suspicion = self._suspicion or SimulationError(self._script.origins[stmt].explain(*lines))
        self._raise_if_certain()

    def check_range(self, access: PointAccess, indices: Sequence[Value], is_outside: Value) -> None:
        if is_outside.any():
            point, storage = first(is_outside), access.storage
            deed = self._deed(access, point, [at(index, point) for index in indices])
            self.fail(access.stmt, f"Out of range: {deed}, but {storage.buffer.name} has shape {storage.shape}.")

    def check_written(self, access: PointAccess) -> None:
        if (is_unwritten := access.storage.unwritten(access.position)) is not None:
            deed = self._deed(access, first(is_unwritten))
            self.fail(access.stmt, f"Undefined value: {deed}, which was never written.")

    def check_order(self, access: PointAccess) -> None:
        if (in_flight := access.storage.in_flight) is not None and (is_early := in_flight[access.position]).any():
            deed = self._deed(access, first(is_early))
            self.fail(access.stmt, f"Data race: {deed},", "but no wait has covered the asynchronous copy to it.")
        for rivals in self._rivals:
            if access.storage.buffer in rivals.watched and (conflict := self._mark(access, rivals)):
                if isinstance(rivals, Iterations) and _is_a_guess(rivals):
                    raise Dependence(rivals.loop)
                self._fail_for_race(access, rivals, conflict)

    def _mark(self, access: PointAccess, rivals: Rivals) -> Conflict | None:
        storage, points = access.storage, access.points
        tables = self._marks.setdefault(storage, {})
        marks = tables.get(rivals.key) or tables.setdefault(rivals.key, Marks(storage.values.size))
        numbers, least = rivals.numbers(points, storage.buffer)
        statement = self._script.numbers[access.stmt]
        return marks.add(access.kind, points.each(access.position), numbers, least, rivals.detail_bits, statement)

    def _fail_for_race(self, access: PointAccess, rivals: Rivals, conflict: Conflict) -> None:
        rival = rivals.name(conflict.rival, access.points, conflict.point)
        origin = self._script.origins[self._script.statements[conflict.statement]]
        self.fail(
            access.stmt,
            f"Data race: {self._deed(access, conflict.point)},",
            f"and {rival} {_VERBS[conflict.kind]} it ({origin}).",
            rivals.rule(access.storage.buffer),
        )

    def _deed(self, access: PointAccess, point: int, indices: Sequence[int] | None = None) -> str:
        storage = access.storage
        indices = storage.element(at(access.position, point)) if indices is None else indices
        element = f"{storage.buffer.name}[{', '.join(map(str, indices)) or '()'}]"
        return f"{self._launch.describe(access.points, point)} {_VERBS[access.kind]} {element}"

    def _raise_if_certain(self) -> None:
        if self._suspicion and not any(map(_is_a_guess, self._rivals)):
            raise self._suspicion


def _is_a_guess(rivals: Rivals) -> bool:
    return isinstance(rivals, Iterations) and not is_declared_independent(rivals.loop)
