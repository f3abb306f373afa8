"""Evaluates definitions that have loops, branches or sizes from data: a stage at a time, and each pass in turn."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kernelgen._core.dtype import Number
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._language.tensor.control import Loop, Path
from kernelgen._language.tensor.producers import Producer
from kernelgen.testing._bounds import Bounds
from kernelgen.testing._expressions import UnmetDefinitionError

# Random sizes or data may ask for any number.
_MOST_PASSES = 20_000

# Gives the whole outputs of one stage, from the scalars and the tensors that are known.
StageValues = Callable[[Producer, Mapping[Var, Number], Mapping[Buffer, Bounds]], Sequence[Bounds]]


class PassByPass:
    """`run` adds to `values` those of the stages in one body."""

    def __init__(
        self,
        paths: Mapping[Producer, Path],
        scalars: Mapping[Var, Number],
        values: dict[Buffer, Bounds],
        stage: StageValues,
    ) -> None:
        self._scalars, self._values, self._stage, self._passes_left = dict(scalars), values, stage, _MOST_PASSES
        self._bodies = collections.defaultdict[Path, list[Producer]](list)
        for op, path in paths.items():
            self._bodies[path].append(op)
        self._sizes = {var.source: var for op in paths for var in op.varyings if var.source}

    def run(self, path: Path = ()) -> None:
        for op in self._bodies[path]:
            for check in op.requirements:
                if not evaluate(check.condition, self._scalars):
                    raise UnmetDefinitionError(f"{op.name} requires other sizes.")
            if isinstance(op, Loop):
                self._loop(op, (*path, op))
            else:
                self._values.update(zip(op.outputs, self._stage(op, self._scalars, self._values), strict=False))
            if var := self._sizes.get(op.outputs[0]):
                self._scalars[var] = self._number(op.outputs[0], op)

    def _loop(self, loop: Loop, path: Path) -> None:
        values, index = self._values, int(evaluate(loop.start, self._scalars))
        stop = evaluate(loop.stop, self._scalars) if loop.stop else np.inf
        values.update({state: values[init] for state, init in zip(loop.states, loop.inits, strict=True)})
        while index < stop and (loop.flag is None or self._number(loop.states[loop.flag], loop)):
            self._scalars[loop.index], index, self._passes_left = index, index + 1, self._passes_left - 1
            if self._passes_left < 0:
                raise UnmetDefinitionError(f"Its loops make more than {_MOST_PASSES:,} passes.")
            self.run(path)
            values.update({state: values[last] for state, last in zip(loop.states, loop.nexts, strict=True)})
        values.update({output: values[state] for output, state in zip(loop.outputs, loop.states, strict=True)})

    def _number(self, scalar: Buffer, reader: Producer) -> int:
        if (found := self._values[scalar]).is_open.any():
            raise UnmetDefinitionError(f"Rounding decides what {reader.name} does.")
        return int(found.low.item())
