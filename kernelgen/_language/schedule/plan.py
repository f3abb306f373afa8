"""What a schedule has decided for one stage. Primitives change it, and lowering reads it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr
from kernelgen._core.ir.program import BLOCK_TAGS, GRID_TAGS
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.reads import CheckedReads
from kernelgen._language.schedule.relations import Relation
from kernelgen._language.tensor.axis import VIRTUAL_TAG, Axis, axis_of
from kernelgen._language.tensor.control import Carried, Loop, Path
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Computed, Input, Producer
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.update import Update
from kernelgen._language.tensor.views import Intrinsic
from kernelgen._language.tensor.wording import listing, shown
from kernelgen.errors import DefinitionError, ScheduleError

T = TypeVar("T")


def refuse(origin: Origin, rule: str, *remedies: str) -> ScheduleError:
    return ScheduleError(origin.explain(rule, *remedies))


@contextlib.contextmanager
def refusing(origin: Origin) -> Iterator[None]:
    """An expression with no meaning, among a primitive's arguments, is that primitive's error."""
    try:
        yield
    except DefinitionError as error:
        raise refuse(origin, str(error)) from None


@dataclass(frozen=True)
class Mark:
    """How one loop runs."""

    kind: Literal["unrolled", "vectorized", "parallel", "bound"]
    origin: Origin
    tag: str = ""

    @property
    def is_block(self) -> bool:
        return self.tag in GRID_TAGS

    @property
    def is_thread(self) -> bool:
        return self.tag in BLOCK_TAGS

    @property
    def is_virtual(self) -> bool:
        return self.tag == VIRTUAL_TAG


@dataclass(frozen=True)
class Attachment:
    parent: Plan
    axis: Axis
    origin: Origin


@dataclass(frozen=True)
class Carry:
    """A result of a stream, which takes one step in each iteration of the `owner`'s loop over tiles.

    Its values are the new ones, in which the combiner's left operands stand for the old. A tile is skipped unless the
    reduction's `where` holds for some element.
    """

    tile: Axis
    owner: Plan
    origin: Origin


@dataclass(frozen=True)
class Request(Generic[T]):
    """Something asked of one loop: a pragma, a prefetch or a tensor intrinsic."""

    axis: Axis
    what: T
    origin: Origin


@dataclass(eq=False)
class Plan:
    producer: Producer
    is_output: bool = False
    # What the user's definition needs in order to read nothing out of range.
    reads: CheckedReads | None = None
    # None unless the producer is a compute. Its reads are checked, so it can differ from the producer's own.
    definition: Definition | None = None

    leaves: list[Axis] = field(default_factory=list)
    relations: list[Relation] = field(default_factory=list)
    marks: dict[Axis, Mark] = field(default_factory=dict)
    # Axes that once were leaves, and the primitive that replaced each.
    retired: dict[Axis, Origin] = field(default_factory=dict)
    # A fusion of data and reduction loops stays serial, so it only stands for those loops, which keep their order.
    mixed: dict[Axis, tuple[Axis, ...]] = field(default_factory=dict)

    attachment: Attachment | None = None
    carry: Carry | None = None
    # Its loops down to one `axis` of its own are also those of the `parent`, which is the last stage to share them.
    sharing: Attachment | None = None
    inlined_by: Origin | None = None
    scope: tuple[str, Origin] | None = None
    store_predicate: tuple[Expr, Origin] | None = None
    double_buffered_by: Origin | None = None
    # By dimension: its stride must be `offset` more than a multiple of `factor`.
    alignments: dict[int, Request[tuple[int, int]]] = field(default_factory=dict)
    # Where an element lies in storage, from the variables of the definition's axes.
    layout: tuple[tuple[Expr, ...], Origin] | None = None

    # The number of stages of each pipelined loop.
    pipelines: dict[Axis, Request[int]] = field(default_factory=dict)
    pragmas: list[Request[tuple[str, object]]] = field(default_factory=list)
    prefetches: list[Request[tuple[Buffer, int]]] = field(default_factory=list)
    intrinsic: Request[Intrinsic] | None = None

    @staticmethod
    def default(producer: Producer, is_output: bool, needed: Mapping[Definition, Expr], path: Path = ()) -> Plan:
        """`needed` says which elements of a scan's stages are ever computed. `path` has the loops around it."""
        plan = Plan(producer, is_output)
        if isinstance(producer, Recurrence):
            plan.leaves = [producer.time]
        if isinstance(producer, Loop):
            plan.leaves = [producer.axis]
        if isinstance(producer, Update):
            plan.reads = CheckedReads(producer.stores, path)
        if isinstance(producer, Computed):
            plan.reads = CheckedReads(producer.definition.only_where(needed.get(producer.definition, make.TRUE)), path)
            plan.definition = plan.reads.definition
            plan.leaves = list(plan.definition.ranges)
        return plan

    @staticmethod
    def derived(name: str, definition: Definition) -> Plan:
        """The plan of a stage that a primitive adds."""
        return Plan(Computed(name, definition), definition=definition, leaves=list(definition.ranges))

    @property
    def name(self) -> str:
        return self.producer.name

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.producer.outputs

    @property
    def inputs(self) -> list[Buffer]:
        return (self.definition or self.producer).inputs

    @property
    def is_input(self) -> bool:
        return isinstance(self.producer, Input)

    def redefine(self, definition: Definition) -> None:
        """Gives the same outputs another definition."""
        self.producer = Computed(self.name, definition, self.producer.tag, self.producer.attrs)
        self.definition = definition

    def restart_loops(self, origin: Origin) -> None:
        """Forgets every split, fuse and mark."""
        assert self.definition is not None
        self.retired.update(dict.fromkeys(self.leaves, origin))
        self.leaves, self.relations, self.marks = list(self.definition.ranges), [], {}
        self.prefetches, self.pipelines, self.intrinsic = [], {}, None

    def computed(self, origin: Origin) -> Definition:
        if isinstance(self.producer, Update):
            raise refuse(
                origin, f"{self.name} only puts its new values in place.", f"Schedule {self.producer.patch.name}."
            )
        if isinstance(self.producer, Loop | Carried):
            raise refuse(
                origin, f"{self.name} is carried by a loop, which has its own memory.", "Schedule the stages in it."
            )
        if self.definition is None and not self.is_input:
            kind, place = ("scan", "its init and update") if self.leaves else ("extern", "the stages around it")
            raise refuse(
                origin, f"{self.name} is a te.{kind}, which runs as a whole, at the root.", f"Schedule {place}."
            )
        if self.definition is None:
            raise refuse(
                origin,
                f"{self.name} is an input, so it has no loops or storage to schedule.",
                f"Use s.cache_read({self.name}, scope, readers) to make a copy that has.",
            )
        return self.definition

    def unmixed(self, value: object) -> list[object]:
        """The loops that a primitive's argument stands for."""
        axis = axis_of(value)
        return [loop.public for loop in self.mixed[axis]] if axis and axis in self.mixed else [value]

    def leaf(self, value: object, origin: Origin) -> Axis:
        """The loop that a primitive's argument names."""
        if not self.leaves:
            self.computed(origin)
        axis = axis_of(value)
        if axis in self.leaves:
            return axis
        if axis in self.mixed:
            reduced = next(loop.name for loop in self.mixed[axis] if loop.is_reduction)
            rule = f"{axis.name} holds both data axes and the reduction axis {reduced}, so it can only run in order."
            raise refuse(origin, rule, "Fuse data axes only with data axes, and reduction axes with reduction axes.")
        if axis is None or axis.kind == "thread":
            rule = f"{shown(value, opens=True)} is not an axis of a stage."
        elif axis in self.retired:
            rule = f"{axis.name} is no longer a loop of {self.name}: it was replaced by {self.retired[axis]}."
        else:
            rule = f"This {axis.name} belongs to another stage, not to {self.name}."
        if not self.leaves:
            raise refuse(
                origin, rule, f"{self.name} has no loops; s[{self.name}].fuse() makes one of a single iteration."
            )
        loops = listing([leaf.name for leaf in self.leaves], "and")
        raise refuse(origin, rule, f"The loops of {self.name} are {loops}; s[{self.name}].leaf_iter_vars lists them.")
