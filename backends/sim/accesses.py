"""Loads, stores and atomic updates. Under each buffer, as a key, points hold which owner's copy they see."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from kernelgen._core.ir.expr import Buffer, Load
from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.stmt import Atomic, Stmt, Store
from kernelgen.backends.sim import atomics
from kernelgen.backends.sim.formula import Effect
from kernelgen.backends.sim.memory import Storage
from kernelgen.backends.sim.points import Points
from kernelgen.backends.sim.races import Kind
from kernelgen.backends.sim.referee import PointAccess, Referee
from kernelgen.backends.sim.script import KernelScript
from kernelgen.backends.sim.traffic import Traffic


class MemoryUnit:
    def __init__(
        self, script: KernelScript, storages: Mapping[Buffer, Storage], referee: Referee, traffic: Traffic | None
    ) -> None:
        self._script, self._storages, self._referee, self._traffic = script, storages, referee, traffic

    def load(self, stmt: Stmt, node: Load, indices: Sequence[Value], points: Points) -> Effect:
        storage = self._storages[node.buffer]
        position, is_outside = storage.locate(points[node.buffer], indices)

        def check(reached: Points) -> None:
            access = PointAccess("read", stmt, storage, reached.inherit(position), reached)
            if is_outside is not None:
                self._referee.check_range(access, list(map(reached.inherit, indices)), reached.inherit(is_outside))
            self._referee.check_written(access)
            self._referee.check_order(access)
            if self._traffic:
                self._traffic.count(access, node)

        return Effect(storage.values[position], check)

    def load_run(self, stmt: Stmt, node: Load, indices: Sequence[Value], length: int, points: Points) -> Value:
        """For each point, an aligned run of elements that it reads in one access."""
        taken, offset = np.divmod(np.arange(points.count * length), length)
        storage, each = self._storages[node.buffer], points.derive(taken)
        elements = [*(index[taken] for index in indices[:-1]), indices[-1][taken] + offset]
        position, is_outside = storage.locate(each[node.buffer], elements)
        access = PointAccess("read", stmt, storage, position, each)
        if is_outside is not None:
            self._referee.check_range(access, elements, is_outside)
        if (position % storage.size % length != offset).any():
            self._referee.fail(stmt, f"Misaligned: a run of {length} elements of {node.buffer.name} is read at once.")
        self._referee.check_written(access)
        self._referee.check_order(access)
        if self._traffic:
            self._traffic.count(access, node, length)
        return storage.values[position]

    def set_local(self, buffer: Buffer, indices: Sequence[Value], value: Value, points: Points) -> None:
        storage = self._storages[buffer]
        storage.write(storage.locate(points[buffer], indices)[0], value)

    def store(self, stmt: Store, operands: Sequence[Value], points: Points) -> PointAccess:
        """The operands are the indices, and last the value; or the term, if the store accumulates."""
        access, value = self._change("write", stmt, operands, points), operands[-1]
        if parts := self._script.accumulations.get(stmt):
            parts[0].at(access.storage.values, points.each(access.position), value)
        else:
            access.storage.write(points.each(access.position) if value.ndim else access.position, value)
        return access

    def update(self, stmt: Atomic, operands: Sequence[Value], points: Points) -> None:
        access = self._change("atomic", stmt, operands, points)
        if stmt.operation != "exchange" or stmt.result:
            self._referee.check_written(access)
        storage, position = access.storage, points.each(access.position)
        value, *expected = map(points.each, operands[len(stmt.indices) :])
        # The operands may be the bits of the elements.
        elements = storage.values.view(value.dtype)
        if expected:
            found = atomics.compare_exchange(elements, position, value, *expected)
        else:
            found = atomics.update(stmt.operation, elements, position, value)
        storage.mark_written(position)
        if stmt.result:
            points[stmt.result] = found

    def _change(self, kind: Kind, stmt: Store | Atomic, operands: Sequence[Value], points: Points) -> PointAccess:
        storage, indices = self._storages[stmt.buffer], operands[: len(stmt.indices)]
        position, is_outside = storage.locate(points[stmt.buffer], indices)
        access = PointAccess(kind, stmt, storage, position, points)
        if is_outside is not None:
            self._referee.check_range(access, indices, is_outside)
        self._referee.check_order(access)
        if self._traffic:
            self._traffic.count(access, Load(stmt.buffer, stmt.indices))
        return access
