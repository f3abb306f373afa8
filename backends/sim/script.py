"""What is worked out once for a kernel, whatever it is launched on."""

from __future__ import annotations

import math

from kernelgen._core.ir.expr import Address, Buffer, Expr, int_value
from kernelgen._core.ir.instructions import Instruction, orders_copies
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import VECTOR_KINDS, Allocate, Body, Evaluate, For, Stmt, Store
from kernelgen._core.ir.walk import (
    allocations,
    expressions,
    inner_statements,
    loads,
    own_expressions,
    statements,
    written_buffers,
)
from kernelgen._core.origin import Origin
from kernelgen.backends.sim import loops
from kernelgen.backends.sim.formula import Formula

# The most iterations that a GPU takes as one access. Vector loops are cut only at multiples of this.
WIDEST_VECTOR = 16
_VALUE_BYTES = 8


class KernelScript:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.statements = list(dict.fromkeys(statements(kernel.body)))
        self.numbers = {stmt: number for number, stmt in enumerate(self.statements)}
        self.origins = _origins(kernel)
        self.written = frozenset(written_buffers(kernel.body))
        allocated = [allocation.buffer for allocation in allocations(kernel.body)]
        # With one thread in a block, shared memory is as private as local memory.
        is_alone = all(int_value(extent) == 1 for extent in kernel.block)
        self.shared = [buffer for buffer in allocated if buffer.scope == "shared" and not is_alone]

        given = {binding.source for binding in kernel.bindings if isinstance(binding.source, Expr)}
        passed = [binding.param for binding in kernel.bindings if isinstance(binding.param, Buffer)]
        self.shapes = {buffer: Formula(buffer.shape, given) for buffer in (*passed, *allocated)}
        self.accumulations = {
            stmt: parts for stmt in self.statements if isinstance(stmt, Store) and (parts := loops.accumulation(stmt))
        }
        self.formulas = {stmt: Formula(self._operands(stmt), given) for stmt in self.statements}
        has_waits = any(map(orders_copies, expressions(kernel.body)))
        self.copies = {stmt for stmt in self.statements if has_waits and _may_be_asynchronous(stmt)}

        every_loop = [stmt for stmt in self.statements if isinstance(stmt, For)]
        self.streams = set(filter(loops.is_stream, every_loop))
        self.meeting_places = {loop: loops.meeting_places(loop, self.shared) for loop in every_loop}
        # What a wrong guess could spoil.
        is_guessing = any(self.meeting_places[loop] and not loops.is_declared_independent(loop) for loop in every_loop)
        self.at_stake = [buffer for buffer in passed if is_guessing and buffer in self.written]

        # For the kernel and for each loop, the bytes that one point needs to run its body.
        self.footprints: dict[For | Kernel, int] = {}
        self.footprints[kernel] = self._footprint(kernel.body)

    def keep_order(self, loop: For) -> None:
        self.meeting_places[loop] = None

    def _operands(self, stmt: Stmt) -> tuple[Expr, ...]:
        if isinstance(stmt, Store) and stmt in self.accumulations:
            return (*stmt.indices, *self.accumulations[stmt][1:])
        if isinstance(stmt, Evaluate) and isinstance(stmt.expr, Instruction):
            return tuple(e for arg in stmt.expr.args for e in (arg.args if isinstance(arg, Address) else (arg,)))
        return own_expressions(stmt)

    def _footprint(self, body: Body) -> int:
        kept, largest = _VALUE_BYTES, 0
        for stmt in body:
            inside = self._footprint(inner_statements(stmt))
            if isinstance(stmt, For):
                self.footprints[stmt] = inside
                inside *= WIDEST_VECTOR if stmt.kind in VECTOR_KINDS else 1
            largest = max(largest, inside + _VALUE_BYTES * len(self.formulas[stmt]))
            if isinstance(stmt, Allocate) and stmt.buffer.scope == "local":
                kept += 2 * stmt.buffer.dtype.itemsize * math.prod(int_value(e) or 1 for e in stmt.buffer.shape)
        return kept + largest


def _may_be_asynchronous(stmt: Stmt) -> bool:
    if not isinstance(stmt, Store) or stmt.buffer.stages == 1:
        return False
    return {load.buffer.scope for load in loads(stmt.value)} == {"global"}


def _origins(kernel: Kernel) -> dict[Stmt, Origin]:
    """A statement without a line of its own takes that of the next one, which it serves."""
    origins, origin = {}, kernel.origin
    for stmt in reversed(list(statements(kernel.body))):
        origins[stmt] = origin = getattr(stmt, "origin", origin)
    return origins
