"""Axes: the variables that a definition ranges over, and that a schedule turns into loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, overload

from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.program import BLOCK_TAGS, GRID_TAGS
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor.expression import PrimExpr, index_of, value_of, value_type
from kernelgen._language.tensor.wording import shown
from kernelgen.errors import DefinitionError, ScheduleError

VIRTUAL_TAG = "vthread"
_VIRTUAL_SPELLINGS = ("vthread", "vthread.x", "vthread.y", "vthread.z", "cthread")
_TAGS = {tag.lower(): tag for tag in GRID_TAGS + BLOCK_TAGS} | dict.fromkeys(_VIRTUAL_SPELLINGS, VIRTUAL_TAG)

# Thread axes are matched by tag, so every `thread_axis` of one tag stands for the same variable.
TAG_VARIABLES = {tag: Var(tag, INDEX) for tag in GRID_TAGS + BLOCK_TAGS}


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    kind: Literal["data", "reduction", "scan", "thread"]
    var: Var
    extent: Expr
    start: Expr = make.ZERO
    tag: str = ""

    @property
    def is_reduction(self) -> bool:
        return self.kind == "reduction"

    @property
    def stop(self) -> Expr:
        return make.op("add", self.start, self.extent)

    @functools.cached_property
    def public(self) -> IterVar:
        return IterVar(self)


def data_axis(name: str, extent: Expr) -> Axis:
    return Axis(name, "data", Var(name, INDEX), extent)


def dimension_names(count: int) -> list[str]:
    """What to call the loops over some dimensions that nobody has named, the outermost first."""
    names = [*(f"batch{number}" if count > 4 else "batch" for number in range(count - 3)), "plane", "row", "column"]
    return names[len(names) - count :]


class Range(NamedTuple):
    min: PrimExpr
    extent: PrimExpr


class IterVar(PrimExpr):
    """An axis. It can be used as a value, and handed to a schedule's primitives."""

    __slots__ = ("_axis",)

    def __init__(self, axis: Axis) -> None:
        super().__init__(make.cast(axis.var, value_type(axis.start, axis.extent, axis.stop)))
        self._axis = axis

    def __eq__(self, other: object) -> PrimExpr:  # type: ignore[override]
        if isinstance(other, IterVar) and axis_of(other).var is self._axis.var and self._axis.kind != "thread":
            return PrimExpr(make.TRUE if other is self else make.FALSE)  # a cache shares variables, not axes
        return super().__eq__(other)

    __hash__ = PrimExpr.__hash__

    @property
    def var(self) -> PrimExpr:
        """The axis as a plain value."""
        return PrimExpr(self._node)

    @property
    def name(self) -> str:
        return self._axis.name

    @property
    def dom(self) -> Range | None:
        """The range of the axis; None for a thread axis that was given none."""
        if self._axis.kind == "thread" and self._axis.extent is make.ZERO:
            return None
        return Range(value_of(self._axis.start), value_of(self._axis.extent))

    @property
    def thread_tag(self) -> str:
        """Such as `threadIdx.x`; empty unless it is a thread axis."""
        return self._axis.tag

    def __repr__(self) -> str:
        return self._axis.name


@overload
def axis_of(value: IterVar) -> Axis: ...
@overload
def axis_of(value: object) -> Axis | None: ...
def axis_of(value: object) -> Axis | None:
    return value._axis if isinstance(value, IterVar) else None  # noqa: SLF001


def _domain(dom: object) -> tuple[Expr, Expr]:
    """The start and extent of `(start, stop)`."""
    if not isinstance(dom, Sequence) or len(dom) != 2:
        raise DefinitionError(f"The range of an axis is a pair (start, stop), not {shown(dom)}.")
    start, end = (index_of(bound, "The bound of an axis") for bound in dom)
    return simplify(start), simplify(end if isinstance(dom, Range) else make.op("sub", end, start))


def reduce_axis(dom: Sequence[object], name: str = "rv") -> IterVar:
    """An axis to reduce over, from `dom[0]` to below `dom[1]`."""
    start, extent = _domain(dom)
    return Axis(str(name), "reduction", Var(str(name), INDEX), extent, start).public


def thread_axis(dom: Sequence[object] | str | None = None, tag: str = "", name: str = "") -> IterVar:
    """A block, thread or virtual thread index to bind loops to, such as "threadIdx.x".

    The number of threads comes from the loops that are bound, so `dom` is only descriptive.
    """
    if isinstance(dom, str):
        return thread_axis(None, dom, name)
    known = _TAGS.get(str(tag).strip().lower())
    if known is None:
        raise ScheduleError(
            user_origin(f"te.thread_axis({tag!r})").explain(
                f"{tag!r} is not a thread tag.", f"Use one of {', '.join(GRID_TAGS + BLOCK_TAGS)} or {VIRTUAL_TAG}."
            )
        )
    start, extent = (make.ZERO, make.ZERO) if dom is None else _domain(dom)
    var = TAG_VARIABLES.get(known) or Var(str(name) or known, INDEX)
    return Axis(str(name) or known, "thread", var, extent, start, known).public
