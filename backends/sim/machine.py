"""Runs one launch: each statement for many threads, and many iterations, at once.

Any order of a program without races gives the same values, so threads can go in step. The iterations
of a serial loop go in step too. Where that is only a guess, the race detector confirms it or raises
`Dependence`.
"""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

import numpy as np

from kernelgen._core.dtype import INT64, DType
from kernelgen._core.ir.expr import Address, Buffer, Expr, Extern, Fault, Load
from kernelgen._core.ir.instructions import Instruction, orders_copies
from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.program import FLAGGED_INDICES, Kernel
from kernelgen._core.ir.stmt import (
    VECTOR_KINDS,
    Allocate,
    Atomic,
    Barrier,
    Body,
    Evaluate,
    For,
    If,
    Let,
    Stmt,
    Store,
    While,
)
from kernelgen._core.ir.walk import written_buffers
from kernelgen.backends.sim.accesses import MemoryUnit
from kernelgen.backends.sim.copies import Copies
from kernelgen.backends.sim.formula import Effect, Formula
from kernelgen.backends.sim.launch import SimulatedLaunch
from kernelgen.backends.sim.loops import is_declared_independent
from kernelgen.backends.sim.matrices import Matrices
from kernelgen.backends.sim.memory import SimMemory, Storage
from kernelgen.backends.sim.points import BLOCK_IN_BATCH, Points
from kernelgen.backends.sim.races import Blocks, Iterations, Threads
from kernelgen.backends.sim.referee import Referee
from kernelgen.backends.sim.script import WIDEST_VECTOR, KernelScript
from kernelgen.backends.sim.traffic import Traffic
from kernelgen.backends.sim.warps import Shuffle, arrive

# How much runs at once. More points than this would only fall out of the processor's cache.
MAX_POINTS = 2**15
MAX_BYTES = 2**26
# An element of shared memory, with the marks that accesses leave on it.
_SHARED_ELEMENT_BYTES = 40
# A while loop is checked for progress once in this many iterations.
_PATIENCE = 256

# When a launch gives up, by `time.thread_time`.
deadline: ContextVar[float | None] = ContextVar("kernelgen_deadline", default=None)


class OutOfTimeError(Exception):
    pass


class Interpreter:
    def __init__(
        self,
        script: KernelScript,
        launch: SimulatedLaunch,
        memories: Mapping[Buffer, SimMemory],
        scalars: Mapping[Expr, Value],
        traffic: Traffic | None,
    ) -> None:
        # The flag of each message.
        self.faults: dict[str, int] = {}
        self._fault_count = 0
        self._script, self._launch = script, launch
        self._referee = Referee(script, launch)
        self._outer = Points(1, {**scalars, **dict.fromkeys(memories, np.int64(0))})
        self._storages = {b: Storage(b, self._shape(b, self._outer), 1, memory) for b, memory in memories.items()}
        self._accesses = MemoryUnit(script, self._storages, self._referee, traffic)
        # A stream may be cut in the middle of a warp, which would spoil the counts.
        self._streams = () if traffic else script.streams
        self._iterations_numbered = 1
        self._deadline = deadline.get()

    def run(self) -> None:
        script, launch = self._script, self._launch
        shapes = {buffer: self._shape(buffer, self._outer) for buffer in script.shared}
        shared_bytes = _SHARED_ELEMENT_BYTES * sum(map(math.prod, shapes.values()))
        step = max(min(self._room(script.kernel) // launch.threads, MAX_BYTES // max(shared_bytes, 1)), 1)
        with self._referee.watching(Blocks(launch, script.written)):
            for blocks in _pieces(range(launch.blocks), step):
                points = launch.batch(self._outer, blocks)
                for buffer, shape in shapes.items():
                    self._storages[buffer] = Storage(buffer, shape, len(blocks))
                    points[buffer] = points[BLOCK_IN_BATCH]
                self._threads = Threads(launch, script.written, len(blocks))
                self._copies = Copies(launch, len(blocks), self._referee)
                with self._referee.watching(self._threads):
                    self._body(script.kernel.body, points)

    def _room(self, owner: For | Kernel) -> int:
        """How many points may run a body at once."""
        return max(min(MAX_POINTS, MAX_BYTES // self._script.footprints[owner]), 1)

    def _body(self, body: Body, points: Points) -> None:
        if self._deadline is not None and time.thread_time() > self._deadline:
            raise OutOfTimeError
        for stmt in body:
            if isinstance(stmt, While):
                self._while(stmt, points)
                continue
            values = self._evaluate(self._script.formulas[stmt], stmt, points)
            match stmt:
                case Store():
                    access = self._accesses.store(stmt, values, points)
                    if stmt in self._script.copies:
                        self._copies.start(access)
                case For():
                    start, stop = values
                    run = self._stream if stmt in self._streams else self._loop
                    run(stmt, start, stop.astype(np.int64) - start.astype(np.int64), points)
                case If():
                    if taken := points.where(values[0]):
                        self._body(stmt.body, taken)
                    if stmt.otherwise and (taken := points.where(~values[0])):
                        self._body(stmt.otherwise, taken)
                case Let():
                    points[stmt.var] = values[0]
                case Allocate():
                    self._allocate(stmt.buffer, points)
                case Barrier():
                    self._threads.pass_barrier(arrive(stmt, points, self._launch, self._referee), stmt.covers_global)
                case Atomic():
                    self._accesses.update(stmt, values, points)
                case Evaluate(expr=Instruction() as instruction) if orders_copies(instruction):
                    self._copies.order(instruction.name, points)
                case Evaluate(expr=Instruction() as instruction):
                    Matrices(self._accesses, self._launch, self._referee).run(stmt, instruction, values, points)

    def _evaluate(self, formula: Formula, stmt: Stmt, points: Points) -> list[Value]:
        return formula.evaluate(points, functools.partial(self._begin, stmt))

    def _begin(self, stmt: Stmt, node: Expr, args: list[Value], points: Points) -> Effect:
        match node:
            case Load():
                return self._accesses.load(stmt, node, args, points)
            case Fault():
                return Effect(_zero(node.dtype), lambda reached: self._flag(node, list(map(reached.inherit, args))))
            case Extern():
                unknown = f"The simulator cannot call {node.name}. It knows only the functions of C's math library."
                return Effect(_zero(node.dtype), lambda _: self._referee.fail(stmt, unknown))
            case Address():
                return Effect(_zero(node.dtype), lambda _: None)
        shuffle = Shuffle(node, args, points, stmt, self._launch, self._referee)
        return Effect(shuffle.value, shuffle.check)

    def _flag(self, fault: Fault, indices: list[Value]) -> None:
        index = int(indices[0].flat[0]) if indices else FLAGGED_INDICES.stop
        self._fault_count += 1
        self.faults[fault.message] = 1 if index not in FLAGGED_INDICES else index if index < 0 else index + 2

    def _allocate(self, buffer: Buffer, points: Points) -> None:
        if buffer in self._script.shared:
            # It is the same memory each time, so earlier accesses can still race with later ones.
            self._storages[buffer].forget(np.unique(points[BLOCK_IN_BATCH]))
        else:
            self._storages[buffer] = Storage(buffer, self._shape(buffer, points), points.count)
            points[buffer] = np.arange(points.count) if points.count > 1 else np.int64(0)

    def _shape(self, buffer: Buffer, points: Points) -> list[int]:
        extents = self._evaluate(self._script.shapes[buffer], Allocate(buffer, self._script.kernel.origin), points)
        return [max(int(extent.max()), 0) for extent in extents]

    def _stream(self, loop: For, start: Value, trips: Value, points: Points) -> None:
        """Takes all the iterations of one point before those of the next, as the program does."""
        counts = points.each(np.maximum(trips, 0))
        ends = counts.cumsum()
        for piece in _pieces(range(ends[-1]), self._room(loop)):
            before = np.clip(ends - counts, piece.start, piece.stop)
            entrants = np.arange(points.count).repeat(np.clip(ends, piece.start, piece.stop) - before)
            iteration = np.arange(piece.start, piece.stop) - (ends - counts)[entrants]
            self._body(loop.body, points.enter(loop, start, entrants, iteration))

    def _loop(self, loop: For, start: Value, trips: Value, points: Points) -> None:
        """Takes a few iterations of every point, and then the next few."""
        every, places = range(trips.max()), self._script.meeting_places[loop]
        step = 1 if places is None else max(self._room(loop) // points.count, 1)
        if loop.kind in VECTOR_KINDS and places is not None:
            step = max(step - step % WIDEST_VECTOR, WIDEST_VECTOR)
        # A guess needs to hold only among the iterations that run at once.
        for span in _pieces(every, max(len(every), 1) if is_declared_independent(loop) else step):
            rivals = self._rivals(loop, places, span, points) if places and len(span) > 1 else None
            with self._referee.watching(rivals):
                for piece in _pieces(span, step):
                    entrants, iteration = _pairs(points, trips, piece)
                    inside = points.enter(loop, start, entrants, iteration)
                    if rivals:
                        rivals.number(inside, np.arange(points.count) if entrants is None else entrants)
                    self._body(loop.body, inside)

    def _rivals(self, loop: For, places: frozenset[Buffer], span: range, points: Points) -> Iterations:
        least = self._iterations_numbered
        self._iterations_numbered += points.count * len(span)
        return Iterations(loop, places, len(points.loops), least, span)

    def _while(self, loop: While, points: Points) -> None:
        remaining, inside, faults = np.arange(points.count), points, self._fault_count
        for iteration in itertools.count(1):
            before = self._state(loop) if iteration % _PATIENCE == 0 else None
            [goes_on] = self._evaluate(self._script.formulas[loop], loop, inside)
            if not goes_on.any() or self._fault_count > faults:  # as in generated code
                return
            if not goes_on.all():
                remaining = remaining[goes_on]
                inside = points.derive(remaining)
            self._body(loop.body, inside.derive())
            if before is not None and before == self._state(loop):
                self._referee.fail(
                    loop,
                    f"Endless loop: {self._launch.describe(inside, 0)} repeats it, and nothing changes.",
                    "A thread cannot wait for another that is past this loop, or in another block.",
                )
                return

    def _state(self, loop: While) -> list[bytes]:
        return [self._storages[b].values.tobytes() for b in written_buffers(loop.body) if b in self._storages]


def _pieces(whole: range, step: int) -> Iterator[range]:
    return (whole[start : start + step] for start in range(0, len(whole), step))


def _pairs(points: Points, trips: Value, piece: range) -> tuple[Value | None, Value]:
    """Each point with each iteration that it has, of some. None stands for all the points, once."""
    if len(piece) == 1:
        return (trips > piece.start).nonzero()[0] if trips.ndim else None, np.int64(piece.start)
    entrants, iteration = np.divmod(np.arange(points.count * len(piece)), len(piece))
    iteration += piece.start
    if not trips.ndim:
        return entrants, iteration
    exists = iteration < trips[entrants]
    return entrants[exists], iteration[exists]


def _zero(dtype: DType) -> Value:
    """For a pointer, or the result of a function that has none, an integer."""
    return (dtype if dtype.is_inexact or dtype.is_integer or dtype.is_bool else INT64).numpy().type(0)
