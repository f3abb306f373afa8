"""The record of a loop, and which loop each stage runs in. A branch is a loop of one pass or none."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Var
from kernelgen._core.ir.varying import Varying, is_varying
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.producers import Computed, Producer, made_by, new_buffer, producers_first
from kernelgen.errors import DefinitionError


class Carried(Producer):
    """What a value that a loop carries is at the start of a pass."""


class Loop(Producer):
    """The states start as the inits, and each pass replaces them by the nexts. The outputs are their last values.

    `index` runs from its start to below its stop, if it has one. No pass starts once the state at `flag` is false.
    A branch has an `arm`, which the stages that were defined in it list among their `arms`.
    """

    def __init__(
        self,
        index: Varying,
        inits: Sequence[Buffer],
        states: Sequence[Buffer],
        nexts: Sequence[Buffer],
        flag: int | None,
        origin: Origin,
        outputs: Sequence[Buffer] = (),
        arm: Varying | None = None,
    ) -> None:
        super().__init__(index.name, outputs or [new_buffer(s.name, s.dtype, s.shape) for s in states], origin)
        assert index.start is not None
        self.index, self.start, self.stop, self.flag, self.arm = index, index.start, index.stop, flag, arm
        self.inits, self.states, self.nexts = tuple(inits), tuple(states), tuple(nexts)
        count = make.op("max", make.op("sub", self.stop, self.start), 0) if self.stop else make.ZERO
        # What a schedule splits and marks. It counts the passes from zero.
        self.axis = Axis(index.name, "data", Var(index.name, INDEX), count)

    @property
    def inputs(self) -> list[Buffer]:
        return [*self.inits, *self.states, *self.nexts]

    @property
    def expressions(self) -> list[Expr]:
        return [*super().expressions, self.start, *filter(None, [self.stop])]

    @property
    def overwrites(self) -> Mapping[Buffer, Buffer]:
        return dict(zip(self.outputs, self.inits, strict=True))

    @functools.cached_property
    def body(self) -> list[Producer]:
        """What changes from pass to pass, or runs only in this branch, producers first.

        The states are not among it, but all that is inside its inner loops is.
        """
        states, behind = set(map(made_by, self.states)), producers_first(list(map(made_by, self.nexts)))
        inside = set(states)
        for producer in behind:
            follows = self.index in producer.varyings or self.arm in producer.arms
            if follows or not inside.isdisjoint(map(made_by, producer.sources)):
                inside.update([producer, *map(made_by, producer.parts)])
                inside.update([*producer.body, *map(made_by, producer.states)] if isinstance(producer, Loop) else ())
        return [producer for producer in behind if producer in inside and producer not in states]


# The loops around something, outermost first.
Path = tuple[Loop, ...]


def is_checked_by_the_call(condition: Expr, path: Path) -> bool:
    """Whether what a stage requires is the same in each pass, and it is sure to be reached if its loops have any."""
    return not is_varying(condition) and all(loop.arm is None and loop.flag is None for loop in path)


def find_paths(
    producers: Sequence[Producer], results: Collection[Buffer], added: Collection[Producer] = ()
) -> dict[Producer, Path]:
    """Where each of some producers, given in an order that can run, is computed: as far out as it can be.

    It stays in the branches that it was defined in. One that a schedule has `added` stays in those of its readers.
    """
    loops = [each for each in producers if isinstance(each, Loop)]
    if not loops and not any(isinstance(each, Carried) for each in producers):
        return dict.fromkeys(producers, ())
    owners: dict[object, Loop] = {key: loop for loop in loops for key in (loop.index, *loop.states)}
    needs: dict[Buffer, frozenset[Loop]] = {}
    for each in producers:
        keys = [*(var for var in each.varyings if not var.source), *(each.outputs if isinstance(each, Carried) else ())]
        if not all(key in owners for key in keys):
            raise _escaped(each)
        own = {owners[key] for key in keys}.union(*(needs.get(source, ()) for source in each.sources))
        needs.update(dict.fromkeys(each.outputs, frozenset(own - {each})))
    paths: dict[Producer, Path] = {}
    read_at: dict[Buffer, Path] = dict.fromkeys(results, ())
    pinned: dict[Buffer, Path] = {}
    for each in reversed(producers):
        first, arms = each.outputs[0], made_by(each.outputs[0]).arms
        around = needs[first] | {loop for loop in loops if loop.arm and (each in added or loop.arm in arms)}
        if reads := [read_at[output] for output in each.outputs if output in read_at]:
            path = _common(reads)
        else:  # a schedule has left it unread, but what it requires must still be checked
            needed = [loop for loop in loops if loop in needs[first] or loop.arm in arms]
            path = max(((*paths[loop], loop) for loop in needed if loop in paths), key=len, default=())
        if not needs[first].issubset(path):
            raise _escaped(each)
        while path and path[-1] not in around and not _is_a_fill(each):
            path = path[:-1]
        paths[each] = path = pinned.get(first, path)
        pinned.update(dict.fromkeys(each.parts, path))
        inner = {*each.states, *each.nexts}.difference(each.inits) if isinstance(each, Loop) else ()
        for source in each.sources:
            place = (*path, each) if isinstance(each, Loop) and source in inner else path
            read_at[source] = _common([place, read_at.get(source, place)])
    return {each: paths[each] for each in producers}


def _is_a_fill(producer: Producer) -> bool:
    """Such a stage costs less to compute where it is needed than to copy there."""
    definition = producer.definition if isinstance(producer, Computed) else None
    return definition is not None and not definition.reduction and isinstance(definition.values[0], Const)


def _escaped(producer: Producer) -> DefinitionError:
    rule = f"{producer.name} is a value of one pass of a loop, but is used outside that loop."
    return DefinitionError(producer.origin.explain(rule, "Use the loop's results."))


def _common(paths: Sequence[Path]) -> Path:
    return tuple(loops[0] for loops in zip(*paths, strict=False) if len(set(loops)) == 1)
