"""Takes out of each loop what it carries for nobody, such as an array that each pass only uses as scratch."""

from __future__ import annotations

from collections.abc import Container, Sequence

from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.varying import Varying
from kernelgen._core.origin import setting
from kernelgen._language.tensor.control import Loop
from kernelgen._language.tensor.producers import Producer, made_by, open_arms, producers_first
from kernelgen._language.tensor.raising import raised
from kernelgen._language.tensor.remaking import Remaker


def pruned(results: Sequence[Buffer]) -> list[Buffer]:
    """Tensors with the same values. What tied a loop's passes together may be gone, so it is then raised again."""
    producers = producers_first(list(map(made_by, results)))
    loops = [each for each in producers if isinstance(each, Loop)]
    needed = _needed(results, loops) if loops else set()
    if all(needed.issuperset(loop.states) for loop in loops):
        return list(results)
    pruner = _Pruner(needed)
    for producer in producers:
        if not needed.isdisjoint(producer.outputs):
            pruner.visit(producer)
    return list(map(pruner.buffer, results))


def _needed(results: Sequence[Buffer], loops: Sequence[Loop]) -> set[Buffer]:
    carries = {
        buffer: (loop, k) for loop in loops for each in (loop.states, loop.outputs) for k, buffer in enumerate(each)
    }
    needed, pending = set[Buffer](), list(results)
    while pending:
        if (buffer := pending.pop()) in needed:
            continue
        needed.add(buffer)
        if buffer not in carries:
            pending += made_by(buffer).sources
            continue
        loop, k = carries[buffer]
        pending += [loop.inits[k], loop.states[k], loop.nexts[k], *(var.source for var in loop.varyings if var.source)]
        pending += [] if loop.flag is None else [loop.states[loop.flag]]
    return needed


class _Pruner(Remaker):
    def __init__(self, needed: Container[Buffer]) -> None:
        super().__init__({}, {})
        self._needed = needed

    def visit(self, old: Producer) -> None:
        if not isinstance(old, Loop):
            super().visit(old)
            return
        kept = [k for k, state in enumerate(old.states) if state in self._needed]
        groups = [[self.buffer(group[k]) for k in kept] for group in (old.inits, old.states, old.nexts)]
        if groups == [list(old.inits), list(old.states), list(old.nexts)] and self.expr(old.index) is old.index:
            return
        index, flag = self.expr(old.index), None if old.flag is None else kept.index(old.flag)
        assert isinstance(index, Varying)
        new = Loop(index, groups[0], groups[1], groups[2], flag, old.origin, arm=old.arm)
        self.adopt(new, old)
        with setting(open_arms, old.arms):
            outputs = new.outputs if old.arm else raised(new)
        self._buffers.update(zip((old.outputs[k] for k in kept), outputs, strict=True))
