"""An unrolled loop around a vector loop, where some access is contiguous along the outer of the two.

On a CPU that access is made in whole vectors along the outer loop, which are transposed in registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelgen._compiler.passes.optimize import interior
from kernelgen._compiler.passes.optimize.permutes import MAX_STRIDE, transposed
from kernelgen._compiler.passes.optimize.vector_values import VectorValues
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, int_value
from kernelgen._core.ir.stmt import Body, For, Let, LoopKind, Stmt, Store
from kernelgen._core.ir.walk import always_evaluated, mentions, postorder, substitute
from kernelgen._core.target.capabilities import Capabilities

_MAX_ROWS, _MAX_BLOCKS = 16, 8
# Each row has its own copy of the stored expression.
_MAX_NODES = 1200


class Transposer:
    def __init__(self, outer: For, inner: For, store: Store, simplify: Simplifier, capabilities: Capabilities) -> None:
        self.row_loop, self.vector_loop, self._store = outer, inner, store
        self._simplify, self._capabilities = simplify, capabilities
        self._stores_across = self._runs_across(store.indices[0], (1,))
        certain = always_evaluated([store.value], lambda node: node.is_pure or node.dtype.is_index)
        self._loads = [node for node in certain if isinstance(node, Load) and node.args]
        self._loads = [load for load in self._loads if self._runs_across(load.args[0], (1, -1))]

    @staticmethod
    def of(loop: Stmt, simplify: Simplifier, capabilities: Capabilities) -> Transposer | None:
        if capabilities.is_gpu or not isinstance(loop, For) or loop.kind != "unrolled" or len(loop.body) != 1:
            return None
        (inner,) = loop.body
        if not isinstance(inner, For) or inner.kind != "vectorized" or len(inner.body) != 1:
            return None
        (store,), rows, columns = inner.body, int_value(loop.stop) or 0, int_value(inner.stop) or 0
        if not isinstance(store, Store) or not store.indices or (loop.start, inner.start) != (make.ZERO, make.ZERO):
            return None
        is_small = rows * sum(1 for _ in postorder([store.value])) <= _MAX_NODES
        has_blocks = capabilities.max_vector_lanes >= 4 and 2 <= rows <= _MAX_ROWS and columns >= 2
        if not (has_blocks and is_small) or interior.tests_in((store,)):
            return None
        found = Transposer(loop, inner, store, simplify, capabilities)
        # The rows of a block are all computed before any is stored, so none may read another's result.
        is_update = any(isinstance(node, Load) and node.buffer is store.buffer for node in postorder([store.value]))
        is_along = found._step(store.indices[0], inner.var) == 1
        return found if not is_update and (found._stores_across or (is_along and found._loads)) else None

    def blocks(self, widest: int, kind: LoopKind, facts: Facts) -> tuple[Body, Body]:
        """Vector statements in loops of some kind, and the loops over the rows and columns that fill no block."""
        blocks: list[Stmt] = []
        rows, columns = int_value(self.row_loop.stop) or 0, int_value(self.vector_loop.stop) or 0
        width = min(widest, _power_below(columns), widest if self._stores_across else _power_below(rows))
        done, row = columns // width * width, 0
        while rows - row >= (2 if self._stores_across else width):
            height = min(_power_below(rows - row), width)
            which = Var(self.vector_loop.var.name, INDEX)
            known = facts.within(which, make.ZERO, make.index(done // width))
            body = self._block(row, height, make.op("mul", which, width), width, known)
            kind = kind if done // width <= _MAX_BLOCKS else "serial"
            loop = For(which, make.ZERO, make.index(done // width), body, kind, self.vector_loop.origin)
            blocks += self._simplify.body((loop,), facts)
            row += height
        edges = [
            replace(self.row_loop, start=make.index(first), stop=make.index(stop), body=(rest,))
            for first, stop, rest in (
                (0, row, replace(self.vector_loop, start=make.index(done))),
                (row, rows, self.vector_loop),
            )
        ]
        return tuple(blocks), self._simplify.body(tuple(edges), facts)

    def _block(self, row: int, height: int, column: Expr, width: int, facts: Facts) -> Body:
        lane, origin = Var("lane", INDEX), self._store.origin
        inside = facts.within(lane, make.ZERO, make.index(width))
        values = VectorValues(lane, width, inside, self._simplify, self._capabilities)

        def at(expr: Expr, down: int, along: Expr | int) -> Expr:
            place = {self.row_loop.var: make.index(row + down), self.vector_loop.var: make.op("add", column, along)}
            return self._simplify(substitute(expr, place), inside)

        def vector_at(buffer: Buffer, index: Expr, lanes: int) -> Load:
            return Load(buffer, [make.ramp(index, make.ONE, lanes)])

        lets: list[Stmt] = []

        def transpose(rows: Sequence[Expr], name: str) -> list[Expr]:
            """Statements share nothing, so each step of the network gets a variable."""

            def named(value: Expr, role: str = "mixed") -> Expr:
                lets.append(Let(var := Var(f"{name}:{role}", value.dtype), value))
                return var

            return transposed([named(row, "row") for row in rows], named)

        for load in self._loads if height == width else ():
            downs = range(height)[:: self._step(load.args[0], self.row_loop.var)]
            across = [vector_at(load.buffer, at(load.args[0], downs[0], k), width) for k in range(width)]
            for down, vector in zip(downs, transpose(across, load.buffer.name), strict=True):
                values.provide(at(load, down, lane), vector)
        results = [values.vector(at(self._store.value, down, lane)) for down in range(height)]
        if self._stores_across:
            results = transpose(results, self._store.buffer.name)
            indices = [at(self._store.indices[0], 0, k) for k in range(width)]
        else:
            indices = [at(self._store.indices[0], down, 0) for down in range(height)]
        targets = [vector_at(self._store.buffer, index, results[0].dtype.lanes) for index in indices]
        return (*lets, *(Store(t.buffer, t.args, value, origin) for t, value in zip(targets, results, strict=True)))

    def _step(self, index: Expr, var: Var) -> int | None:
        """None unless it is a constant."""
        step, rest = Poly.of(index).split(var)
        return None if mentions(rest.expr(), {var}) else step.constant

    def _runs_across(self, index: Expr, steps: Sequence[int]) -> bool:
        along = self._step(index, self.vector_loop.var)
        is_leap = along is None or abs(along) > MAX_STRIDE or abs(along) >= (int_value(self.row_loop.stop) or 0) >= 4
        return index.is_pure and self._step(index, self.row_loop.var) in steps and is_leap


def _power_below(count: int) -> int:
    return 1 << (count.bit_length() - 1)
