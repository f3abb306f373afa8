"""Turns a scalar expression of a lane variable into a vector.

Whatever has no vector form, such as a gather or a guarded read, is computed lane by lane and packed.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Sequence

from kernelgen._compiler.passes.optimize.permutes import picked_load
from kernelgen._core.arith.facts import Facts, compares_indices
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import INDEX, INT32, INT64, MAX_LANES, UINT8
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Extern, Fault, Load, Op, Var, int_value, is_op
from kernelgen._core.ir.operations import WORD
from kernelgen._core.ir.walk import convert, mentions, postorder, rewrite, solve, substitute
from kernelgen._core.target.capabilities import Capabilities

_FAR = 2**30


class VectorValues:
    def __init__(self, lane: Var, width: int, facts: Facts, simplify: Simplifier, capabilities: Capabilities) -> None:
        self._lane, self._width, self._facts = lane, width, facts
        self._simplify, self._capabilities = simplify, capabilities
        self._varying: set[Expr] = {lane}
        self._memo: dict[Expr, Expr] = {}

    def vector(self, expr: Expr) -> Expr:
        self._varying.update(node for node in postorder([expr]) if not self._varying.isdisjoint(node.args))
        value = make.broadcast(solve(expr, self._step, self._memo), self._width)
        return value if self._capabilities.has_vector_arithmetic else _without_vector_arithmetic(value)

    def provide(self, node: Expr, vector: Expr) -> None:
        """Says that the lanes of a scalar expression are already in a vector."""
        self._memo[node] = vector

    def contiguous_base(self, index: Expr) -> Expr | None:
        """The first lane's index, if the others follow it one by one."""
        base, stride = self._line(index) or (None, None)
        return base if stride is make.ONE else None

    def address(self, buffer: Buffer, index: Expr) -> Expr | None:
        """The index of one access to all lanes, if the target can make it."""
        base = self.contiguous_base(index)
        if base is None or not (self._capabilities.has_vector_arithmetic or self._is_aligned(buffer, base)):
            return None
        return make.ramp(base, make.ONE, self._width)

    def at(self, expr: Expr, lane: int) -> Expr:
        return self._simplify(substitute(expr, {self._lane: make.index(lane)}), self._facts)

    def alignment(self, base: Expr) -> Expr:
        return self._simplify(make.op("eq", make.op("floormod", base, self._width), 0), self._facts)

    def _is_aligned(self, buffer: Buffer, base: Expr) -> bool:
        # There, a local array lives in scalar registers.
        return buffer.scope != "local" and self.alignment(base) is make.TRUE

    def _line(self, index: Expr) -> tuple[Expr, Expr] | None:
        """`base` and `stride` such that the index is `base + stride*lane`."""
        stride, base = Poly.of(index).split(self._lane)
        is_linear = not any(mentions(atom, {self._lane}) for atom in (*stride.atoms, *base.atoms))
        return (base.expr(), stride.expr()) if is_linear else None

    def _lane_by_lane(self, node: Expr) -> Expr:
        return make.pack([self.at(node, lane) for lane in range(self._width)])

    def _gathered(self, load: Load) -> Expr:
        indices = [] if self._capabilities.is_gpu else [self.at(load.args[0], lane) for lane in range(self._width)]
        offsets = [n for index in indices if (n := (Poly.of(index) - indices[0]).constant) is not None]
        picked = picked_load(load.buffer, indices[0], offsets) if len(offsets) == self._width else None
        return picked or self._lane_by_lane(load)

    def _words(self, word: Op) -> Expr | None:
        """One load, where the elements of all lanes lie side by side."""
        # A word holds bits, whatever their sign.
        parts = [e.args[0] if is_op(e, "cast") and e.args[0].dtype.bits == e.dtype.bits else e for e in word.args]
        first, depth = parts[0], len(parts)
        if self._capabilities.has_blocks or not isinstance(first, Load) or depth * self._width > MAX_LANES:
            return None
        base, stride = self._line(first.args[0]) or (make.ZERO, make.ZERO)
        for position, each in enumerate(parts):
            is_next = isinstance(each, Load) and each.buffer is first.buffer and int_value(stride) == depth
            if not is_next or (Poly.of(each.args[0]) - first.args[0]).constant != position:
                return None
        elements = Load(first.buffer, [make.ramp(base, make.ONE, depth * self._width)])
        return Op("reinterpret", word.dtype.with_lanes(self._width), elements)

    def _steps(self, stride: Expr) -> Expr:
        return make.pack([make.op("mul", stride, lane) for lane in range(self._width)])

    def _step(self, node: Expr) -> Generator[Expr, Expr, Expr]:
        if node not in self._varying:
            return node
        if isinstance(node, Load):
            address = self.address(node.buffer, node.args[0])
            return self._gathered(node) if address is None else Load(node.buffer, [address])
        if not isinstance(node, Op):
            return self._lane_by_lane(node)
        if node.args[0].dtype == INDEX:
            return self._from_indices(node) or self._lane_by_lane(node)
        if node.name == WORD and (words := self._words(node)):
            return words
        is_lazy = node.name in ("select", "and", "or")
        if is_lazy and node.args[0] in self._varying and not self._may_run_everywhere(node.args[1:]):
            tests = [each.args[0] for each in postorder([node]) if _is_check(each)]
            hopeful = rewrite(node, _without_check)
            fails = make.any_of(make.op("not", rewrite(test, _without_check)) for test in tests)
            if not tests or self._capabilities.is_gpu or not self._may_run_everywhere([hopeful, fails]):
                return self._lane_by_lane(node)
            # The lanes are taken one by one only if one of them may fail.
            return make.select(self._any_lane(self.vector(fails)), self._lane_by_lane(node), self.vector(hopeful))
        args = []
        for arg in node.args:
            args.append(make.broadcast((yield arg), self._width))
        if is_lazy and node.args[0] not in self._varying:  # all lanes agree, so it stays lazy
            sides = {"and": (args[1], make.FALSE), "or": (make.TRUE, args[1])}.get(node.name, args[1:])
            return make.select(node.args[0], *(make.broadcast(side, self._width) for side in sides))
        return Op(node.name, node.dtype.with_lanes(self._width), *args)

    def _any_lane(self, truths: Expr) -> Expr:
        words = make.cast(truths, UINT8.with_lanes(self._width))
        if self._width in (4, 8, 16, 32, 64):
            words = Op("reinterpret", INT32 if self._width == 4 else INT64.with_lanes(self._width // 8), words)
        lanes = [make.lane(words, k) for k in range(words.dtype.lanes)]
        return make.op("ne", functools.reduce(functools.partial(make.op, "bit_or"), lanes), 0)

    def _from_indices(self, node: Op) -> Expr | None:
        """An axis used as a value, or compared. Indices themselves are never vectors."""
        if not self._capabilities.has_vector_arithmetic:
            return None
        if node.name == "cast" and node.dtype in (INT32, INT64) and (line := self._line(node.args[0])):
            base, stride = (make.cast(part, node.dtype) for part in line)
            return make.op("add", make.broadcast(base, self._width), self._steps(stride))
        if compares_indices(node) and (line := self._line(make.op("sub", *node.args))):
            base, stride = line
            if abs(Poly.of(stride).constant or _FAR) * self._width < _FAR:
                # However far off the first lane is, it only matters on which side.
                limit = self._simplify(make.op("max", make.op("min", make.op("neg", base), _FAR), -_FAR), self._facts)
                return make.op(
                    node.name,
                    self._steps(make.cast(stride, INT32)),
                    make.broadcast(make.cast(limit, INT32), self._width),
                )
        return None

    def _may_run_everywhere(self, lazy: Sequence[Expr]) -> bool:
        """Whether some lazy operands may be evaluated in every lane."""
        for node in postorder(lazy, lambda node: node.is_pure):
            if isinstance(node, Fault | Extern) or (isinstance(node, Load) and not self.is_always_readable(node)):
                return False
        return True

    def is_always_readable(self, load: Load) -> bool:
        inside = make.all_of(map(make.in_range, load.args, load.buffer.shape))
        return self._simplify(inside, self._facts) is make.TRUE


def _is_check(node: Expr) -> bool:
    """A test of a value. One of an index has that index in its fault."""
    return is_op(node, "select") and isinstance(node.args[2], Fault) and not node.args[2].args


def _without_check(node: Expr) -> Expr:
    return node.args[1] if _is_check(node) else node


def _without_vector_arithmetic(value: Expr) -> Expr:
    """The same vector, with only its loads left as vectors."""
    width = value.dtype.lanes

    def split(node: Expr, args: list[Expr]) -> Expr:
        if node.dtype.lanes == 1 or not isinstance(node, Op) or node.name in ("broadcast", "pack", "ramp"):
            return node
        if node.name == "select" and node.args[0].dtype.lanes == 1 and not node.dtype.is_bool:
            return make.select(*args)
        return make.pack(
            [make.fold(Op(node.name, node.dtype.scalar, *(make.lane(arg, k) for arg in args))) for k in range(width)]
        )

    return convert(value, split)
