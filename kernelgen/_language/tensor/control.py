"""The record of a loop, and which loop each stage runs in. A branch is a loop of one pass or none."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.varying import Varying
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.producers import Producer, made_by, new_buffer, producers_first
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

    @functools.cached_property
    def body(self) -> list[Producer]:
        """What changes from pass to pass, or runs only in this branch, producers first. The states are not among it."""
        inside = set(map(made_by, self.states))
        found = []
        for producer in producers_first(list(map(made_by, self.nexts))):
            follows = self.index in producer.varyings or self.arm in producer.arms
            if follows or not inside.isdisjoint(map(made_by, producer.sources)):
                inside.add(producer)
                found.append(producer)
        return [producer for producer in found if producer.outputs[0] not in self.states]


# The loops around something, outermost first.
Path = tuple[Loop, ...]


def find_paths(producers: Sequence[Producer], added: Collection[Producer] = ()) -> dict[Producer, Path]:
    """Where each of some producers, given in an order that can run, is computed: as far out as it can be.

    It stays in the branches that it was defined in. One that a schedule has `added` stays in those of its readers.
    """
    loops = [each for each in producers if isinstance(each, Loop)]
    if not loops:
        return dict.fromkeys(producers, ())
    owners: dict[object, Loop] = {key: loop for loop in loops for key in (loop.index, *loop.states)}
    needs: dict[Buffer, frozenset[Loop]] = {}
    for each in producers:
        own = {owners[key] for key in (*each.varyings, *each.outputs) if key in owners}
        own.update(*(needs.get(source, ()) for source in each.sources))
        needs.update(dict.fromkeys(each.outputs, frozenset(own - {each})))
    branches = {loop.arm for loop in loops if loop.arm}
    paths: dict[Producer, Path] = {}
    read_at: dict[Buffer, Path] = {}
    pinned: dict[Buffer, Path] = {}
    for each in reversed(producers):
        first = each.outputs[0]
        path = _common([read_at[output] for output in each.outputs if output in read_at])
        if stray := next((loop for loop in loops if loop in needs[first] and loop not in path), None):
            rule = f"{each.name} is a value of one pass of the loop at {stray.origin}, but is used after that loop."
            raise DefinitionError(each.origin.explain(rule, "Use the loop's results."))
        arms = branches if each in added else made_by(first).arms
        while path and path[-1] not in needs[first] and path[-1].arm not in arms:
            path = path[:-1]
        paths[each] = path = pinned.get(first, path)
        pinned.update(dict.fromkeys(each.parts, path))
        inner = {*each.states, *each.nexts}.difference(each.inits) if isinstance(each, Loop) else ()
        for source in each.sources:
            place = (*path, each) if isinstance(each, Loop) and source in inner else path
            read_at[source] = _common([place, read_at.get(source, place)])
    return paths


def _common(paths: Sequence[Path]) -> Path:
    return tuple(loops[0] for loops in zip(*paths, strict=False) if len(set(loops)) == 1)
