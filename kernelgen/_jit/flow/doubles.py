"""Arrays that may be the same: after `y = a if test else b`, a write to `y` is one to `a` or to `b`.

A variable that a loop or a branch rebinds gets a memory of its own, with a condition for each memory that it may really
be. A write to either then changes the other under that condition. Where one is only a part of the other, the other's
values are spoiled instead, and the function is refused if it needs them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

from kernelgen import te
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import PrimExpr, value_of
from kernelgen._language.tensor.memory import Memory
from kernelgen._language.tensor.producers import Input, Producer, made_by, new_buffer
from kernelgen._language.tensor.tensor import Tensor, buffer_of, memory_of, view_in
from kernelgen.errors import DefinitionError

# Whether two arrays are the same. None if they may overlap in another way.
Sameness = Expr | None

_SPOILED = "spoiled"


def spoiled(like: Buffer) -> Buffer:
    return Input(
        like.name, [new_buffer(like.name, like.dtype, like.shape)], user_origin("assignment"), _SPOILED
    ).outputs[0]


def is_spoiled(producer: Producer) -> bool:
    return isinstance(producer, Input) and producer.tag == _SPOILED


def refuse_spoiled(producers: Sequence[Producer]) -> None:
    for each in filter(is_spoiled, producers):
        rule = (
            f"Whether this changes {each.name} too depends on which part of it a loop or a test has left in a variable."
        )
        raise DefinitionError(each.origin.explain(rule, "Keep an index in the variable, or a .copy() of the part."))


def chosen(condition: Expr, then: Buffer, otherwise: Buffer) -> Buffer:
    if (fixed := condition is make.TRUE) or condition is make.FALSE:
        return then if fixed else otherwise
    a, b, shape = Tensor(then), Tensor(otherwise), list(map(value_of, then.shape))
    return buffer_of(te.compute(shape, lambda *i: te.if_then_else(PrimExpr(condition), a(*i), b(*i)), otherwise.name))


class Doubles:
    def __init__(self) -> None:
        self._links: dict[Memory, dict[Memory, Sameness]] = {}
        # For a memory, groups of later ones, of which it is sure to be one.
        self._heirs: dict[Memory, list[Collection[Memory]]] = {}
        # Those whose values are in their heirs for now, so that a write to an heir need not reach them.
        self.resting = set[Memory]()
        self._is_ignoring = False

    @property
    def has_links(self) -> bool:
        return bool(self._links)

    def link(self, a: Memory, b: Memory, sameness: Sameness) -> None:
        if sameness is not make.FALSE:
            self._links.setdefault(a, {})[b] = self._links.setdefault(b, {})[a] = sameness
            a.on_write = b.on_write = self._pass_on

    def candidates(self, array: Tensor) -> list[Memory]:
        """All that an array may be, or be a part of."""
        return [memory_of(array), *self._links.get(memory_of(array), ())]

    def sameness(self, a: Tensor | None, b: Tensor | Memory | None) -> Sameness:
        if a is None or b is None:
            return make.FALSE
        first, second = memory_of(a), b if isinstance(b, Memory) else memory_of(b)
        found = make.TRUE if first is second else self._links.get(first, {}).get(second, make.FALSE)
        has_parts = view_in(a) or (isinstance(b, Tensor) and view_in(b))
        return None if has_parts and found is not make.FALSE else found

    def note_heirs(self, memory: Memory, heirs: Collection[Memory]) -> None:
        self._heirs.setdefault(memory, []).append(heirs)

    def is_among(self, memory: Memory, arrays: Sequence[Tensor]) -> bool:
        """Whether a memory is sure to be one of some arrays."""
        if any(memory_of(each) is memory and not view_in(each) for each in arrays):
            return True
        return any(all(self.is_among(heir, arrays) for heir in heirs) for heirs in self._heirs.get(memory, ()))

    def forget(self, moment: int) -> None:
        """Those that were made since a moment."""
        for memory in [each for each in self._links if each.born > moment]:
            for other in self._links.pop(memory):
                self._links[other].pop(memory)
        for groups in self._heirs.values():
            groups[:] = [heirs for heirs in groups if all(heir.born < moment for heir in heirs)]

    @contextlib.contextmanager
    def ignoring_writes(self) -> Iterator[None]:
        before, self._is_ignoring = self._is_ignoring, True
        try:
            yield
        finally:
            self._is_ignoring = before

    def _pass_on(self, written: Memory) -> None:
        if self._is_ignoring:
            return
        with self.ignoring_writes():
            for other, sameness in self._links.get(written, {}).items():
                if sameness is not None and (fixed := context.decide(sameness)) is not None:
                    sameness = make.TRUE if fixed else make.FALSE
                if sameness is make.FALSE:
                    continue
                if other.protection:
                    raise DefinitionError(user_origin("assignment").explain(other.protection, "Write to a copy."))
                if sameness is None or other in self.resting or is_spoiled(made_by(other.buffer)):
                    other.replace(spoiled(other.buffer))
                else:
                    other.replace(chosen(sameness, written.buffer, other.buffer))
