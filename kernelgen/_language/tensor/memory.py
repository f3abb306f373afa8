"""Arrays that change, under `kg.jit`.

A definition never changes. What a jitted function takes for an array is a `Memory`, which holds the latest definition
of its values, and perhaps an `ArrayView` of it. A write gives the memory a new definition, and so all views follow.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Op, Var
from kernelgen._core.ir.program import Check
from kernelgen._core.ir.varying import Varying
from kernelgen._core.ir.walk import loads, sources_first, substitute, variables
from kernelgen._core.origin import Origin, setting, user_origin
from kernelgen._language.tensor.axis import data_axis
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Computed, made_by, new_buffer, open_arms
from kernelgen.errors import DefinitionError

now = itertools.count().__next__

_journals: contextvars.ContextVar[tuple[Journal, ...]] = contextvars.ContextVar("kernelgen_journals", default=())
_moment: contextvars.ContextVar[int | None] = contextvars.ContextVar("kernelgen_moment", default=None)


class Memory:
    """What a NumPy array would share with its views."""

    # The argument that lies here, if any.
    argument = ""
    # Why it cannot be written, if it cannot.
    protection = ""
    # Whether this is an array even with no dimensions. NumPy's results are scalars then, which never change.
    is_array = False
    # Those that NumPy may or may not have made one with this, and where one of them was written.
    _twins: list[Memory] | None = None
    _spoiled_at: Origin | None = None
    # Is told of each write, if a loop or a branch has left another memory that may be this one.
    on_write: Callable[[Memory], None] | None = None

    def __init__(self, buffer: Buffer) -> None:
        self.born, self.first = now(), buffer
        self._later: list[tuple[int, Buffer]] = []
        # The arguments that `is` has found to be other arrays, and where.
        self.told_from: dict[str, Origin] = {}

    @property
    def buffer(self) -> Buffer:
        """Its values now."""
        if not self.was_written:
            return self.first
        if (moment := _moment.get()) is not None:
            return next((buffer for time, buffer in reversed(self._later) if time < moment), self.first)
        if self._spoiled_at is not None:
            rule = "Whether this also changes the array that it was reshaped from or to depends on the order in memory."
            remedy = "Use .flat, or .copy() the array before it is reshaped."
            raise DefinitionError(self._spoiled_at.explain(rule, remedy))
        return self._later[-1][1]

    @property
    def was_written(self) -> bool:
        return bool(self._later) or self._spoiled_at is not None

    @property
    def is_changed(self) -> bool:
        return self.buffer is not self.first

    def replace(self, buffer: Buffer) -> None:
        """Gives it new values, of the same type and shape."""
        before = self.buffer
        for each in _journals.get():
            if self.born < each.opened:
                each.before.setdefault(self, before)
        for twin in self._twins or ():
            if twin is not self:
                twin._spoiled_at = twin._spoiled_at or user_origin("assignment")  # noqa: SLF001
        if not lies_in_rows(self.first):
            set_order(buffer, False)
        self._later.append((now(), buffer))
        if self.on_write:
            self.on_write(self)

    def may_be(self, new: Memory) -> None:
        """After a write to either, the other's values are unknown."""
        self._twins = new._twins = self._twins or [self]
        self._twins.append(new)


class Journal:
    """The memories that were there before a piece of code and that it wrote, each with the values that it had."""

    def __init__(self) -> None:
        self.opened = now()
        self.before: dict[Memory, Buffer] = {}

    def undo(self) -> None:
        for memory, buffer in list(self.before.items()):
            memory.replace(buffer)


@contextlib.contextmanager
def journal(is_outermost: bool = False) -> Iterator[Journal]:
    """The outermost is that of a whole function. Any other is for code that may run many times, or not at all."""
    opened = Journal()
    with setting(_journals, (opened,) if is_outermost else (*_journals.get(), opened)):
        yield opened


def runs_once_since(moment: int) -> bool:
    """Whether the code that is being traced is in no loop or branch that has begun after a moment."""
    return all(each.opened < moment for each in _journals.get()[1:])


@contextlib.contextmanager
def as_of(moment: int) -> Iterator[None]:
    """Tensors have the values that they had then. Also a decorator."""
    with setting(_moment, moment):
        yield


@dataclass(frozen=True, eq=False)
class ArrayView:
    """Which element of a memory each element of a view is."""

    name: str
    origin: Origin
    axes: tuple[Var, ...]
    shape: tuple[Expr, ...]
    indices: tuple[Expr, ...]
    # The same as one row-major position.
    address: Expr
    requirements: tuple[Check, ...]
    is_writable: bool
    # "real" or "imag", if it has only that part of each element.
    part: str
    # The view's values, by those of the memory. What is defined in an arm of a branch exists only there.
    _stages: dict[tuple[Buffer, tuple[Varying, ...]], Buffer] = field(default_factory=dict)

    def on(self, whole: Buffer) -> Buffer:
        if (key := (whole, open_arms.get())) not in self._stages:
            axes = tuple(data_axis(var.name, extent) for var, extent in zip(self.axes, self.shape, strict=True))
            value: Expr = Load(whole, self.at([axis.var for axis in axes]))
            value = make.parts(value)[self.part == "imag"] if self.part else value
            new = self._stages[key] = new_buffer(self.name, value.dtype, self.shape)
            Computed(self.name, Definition((new,), axes, (value,), None, self.origin)).requirements = self.requirements
        return self._stages[key]

    def at(self, position: Sequence[Expr]) -> tuple[Expr, ...]:
        """The memory's indices for some of the view's."""
        renamed = dict(zip(self.axes, position, strict=True))
        return tuple(substitute(index, renamed) for index in self.indices)

    def simplified(self, index: Expr) -> Expr:
        facts = Facts()
        for var, extent in zip(self.axes, self.shape, strict=True):
            facts = facts.within(var, make.ZERO, extent)
        return simplify(index, facts)

    def steps(self, index: Expr) -> tuple[Expr, list[Expr]] | None:
        """An index as a start, and a step for each axis. None if it does not advance evenly."""
        rest, steps = Poly.of(self.simplified(index)), []
        for var in self.axes:
            step, rest = rest.split(var)
            steps.append(step.expr())
        is_even = all(map(is_invariant, steps)) and set(self.axes).isdisjoint(variables(rest.expr()))
        return (rest.expr(), steps) if is_even else None


def view_for(stage: Buffer, whole: Buffer, outer: ArrayView | None, is_writable: bool) -> ArrayView:
    """For a stage that only picks elements, or a part of each, from the values `whole` or an `outer` view."""
    producer = made_by(stage)
    assert isinstance(producer, Computed)
    [value] = producer.definition.values
    read, part = (value.args[0], value.name) if isinstance(value, Op) else (value, outer.part if outer else "")
    indices, requirements = tuple(read.args), producer.requirements
    if outer is not None:
        # Data that is out of the outer view's range must be out of the memory's too.
        tests = [
            make.op("and", make.op("ge", index, 0), make.op("lt", index, extent))
            for index, extent in zip(indices, outer.shape, strict=True)
            if not index.is_pure
        ]
        indices = outer.at(indices)
        if tests and indices:
            indices = (make.select(make.all_of(tests), indices[0], whole.shape[0]), *indices[1:])
        requirements, is_writable = outer.requirements + requirements, is_writable and outer.is_writable
    axes = tuple(axis.var for axis in producer.definition.axes)
    stages = {(whole, open_arms.get()): stage}
    address = make.flatten(indices, whole.shape)
    return ArrayView(
        stage.name, producer.origin, axes, stage.shape, indices, address, requirements, is_writable, part, stages
    )


def set_order(buffer: Buffer, is_in_rows: bool) -> None:
    vars(buffer)["is_in_rows"] = is_in_rows


def lies_in_rows(buffer: Buffer) -> bool:
    """Whether NumPy's array surely has the order of C. Most of its functions pass on the order of their operands."""

    def sources(each: Buffer) -> list[Buffer]:
        return [] if "is_in_rows" in vars(each) or len(each.shape) < 2 else made_by(each).inputs

    for each in sources_first([buffer], sources):
        if "is_in_rows" not in vars(each):
            inherits = all(vars(source)["is_in_rows"] for source in sources(each))
            set_order(each, len(each.shape) < 2 or (inherits and _keeps_order(each)))
    return bool(vars(buffer)["is_in_rows"])


def _keeps_order(buffer: Buffer) -> bool:
    """Whether a stage reads with its axes in their order. NumPy puts an axis that is picked by data first."""
    if not isinstance(producer := made_by(buffer), Computed):
        return True
    places = {axis.var: place for place, axis in enumerate(producer.definition.axes)}
    for load in loads(*producer.definition.inner_expressions):
        used = [sorted(places[var] for var in variables(index) if var in places) for index in load.args]
        order = [place for each in used for place in each]
        if order != sorted(order) or any(d and used[d] and not i.is_pure for d, i in enumerate(load.args)):
            return False
    return True
