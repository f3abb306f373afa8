"""Runs each loop that has the pragma "tensor_core" on matrix instructions.

The loop must hold just `sums[...] += a * b`, for a tile of sums in each thread, and 16-bit `a` and `b` in shared
memory. Lane `4*g + t` of a warp must read rows of `a` that depend on `g` alone, and columns of `b` that depend on `t`
alone. The instructions then leave every sum where the plain loop would, so the code around it does not change.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._compiler.passes.fit.launch import linear_index
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.scoped import inner_facts, kernel_facts, with_scoped_bodies
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import FLOAT32, INDEX, UINT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Expr, Load, Var, int_value, is_op
from kernelgen._core.ir.instructions import MATRIX_LOADS, MATRIX_SIDE, WARP_LANES, Instruction
from kernelgen._core.ir.operations import FUSABLE
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import VECTOR_KINDS, Allocate, Body, Evaluate, For, Stmt, Store
from kernelgen._core.ir.walk import mentions, own_expressions, statements, substitute
from kernelgen._core.target.capabilities import Capabilities

_DEPTH = 2 * MATRIX_SIDE


class _UnsuitableError(Exception):
    """Says why a loop stays plain."""


def use_tensor_cores(kernel: Kernel, facts: Facts, capabilities: Capabilities) -> Kernel:
    if not any(isinstance(stmt, For) and stmt.kind == "matrix" for stmt in statements(kernel.body)):
        return kernel

    def visit(body: Body, known: Facts, around: tuple[Stmt, ...]) -> Body:
        result = []
        for stmt in body:
            if isinstance(stmt, For) and stmt.kind == "matrix":
                try:
                    result.append(_WarpProduct(stmt, _Warps(kernel, known, around), capabilities).build())
                    continue
                except _UnsuitableError as why:
                    stmt.origin.warn(f"{stmt.var.name} stays a plain loop, because {why}.")
            plain = replace(stmt, kind="serial") if isinstance(stmt, For) and stmt.kind == "matrix" else stmt
            inside = functools.partial(visit, around=(*around, stmt))
            result.append(with_scoped_bodies(plain, inner_facts(stmt, known), inside))
        return tuple(result)

    return replace(kernel, body=visit(kernel.body, kernel_facts(kernel, facts), ()))


class _Warps:
    """Spells indices in terms of a thread's warp, and of the `g` and `t` of its lane."""

    def __init__(self, kernel: Kernel, facts: Facts, around: Sequence[Stmt]) -> None:
        self.thread, count = linear_index(kernel.thread_axes)
        threads = int_value(count)
        if threads is None or threads % WARP_LANES:
            raise _UnsuitableError(f"the threads of a block do not make whole warps of {WARP_LANES}")
        self.facts, self.simplify = facts, Simplifier()
        self.warp = self.variable("warp", threads // WARP_LANES)
        self.g, self.t = self.variable("g", MATRIX_SIDE), self.variable("t", 4)
        number = (Poly.of(self.warp) * WARP_LANES + Poly.of(self.g) * 4 + self.t).expr()
        axes = kernel.thread_axes[::-1]
        self._threads = dict(zip((a.var for a in axes), make.unflatten(number, [a.extent for a in axes]), strict=True))
        for stmt in around:
            is_uniform = all(e.is_pure and not mentions(self(e), {self.g, self.t}) for e in own_expressions(stmt))
            if not is_uniform or (isinstance(stmt, For) and stmt.kind in VECTOR_KINDS):
                raise _UnsuitableError("the lanes of a warp do not reach it together")

    def variable(self, name: str, extent: int) -> Var:
        self.facts = self.facts.within(var := Var(name, INDEX), make.ZERO, make.index(extent))
        return var

    def __call__(self, expr: Expr) -> Expr:
        return self.simplify(substitute(expr, self._threads), self.facts)


class _WarpProduct:
    def __init__(self, loop: For, warps: _Warps, capabilities: Capabilities) -> None:
        self._loop, self._warps = loop, warps
        tile, self._store = _nest(loop)
        operands = [warps(operand) for operand in _operands(self._store, capabilities)]
        self._a, self._b = sorted(operands, key=lambda operand: mentions(operand, {warps.t}))
        if mentions(self._a, {warps.t}) or mentions(self._b, {warps.g}):
            raise _UnsuitableError(
                "a thread's rows must depend on its lane // 4 alone, and its columns on its lane % 4"
            )
        self._rows, self._columns = ([lp for lp in tile if mentions(e, {lp.var})] for e in (self._a, self._b))
        sums = Load(self._store.buffer, self._store.indices)
        is_tile = all(mentions(sums, {lp.var}) and (lp in self._rows) != (lp in self._columns) for lp in tile)
        if not is_tile or mentions(sums, {loop.var}):
            raise _UnsuitableError("each loop inside it must run over either the rows or the columns of the product")
        if _count(self._rows) % 2 or _count(self._columns) % 4 or _count([loop]) % _DEPTH:
            raise _UnsuitableError(f"its extent, and the rows and columns of a warp, must be multiples of {_DEPTH}")
        self._step = warps.variable(f"{loop.var.name}.step", _count([loop]) // _DEPTH)

    def build(self) -> Stmt:
        rows, columns = _count(self._rows), _count(self._columns) // 2
        a = Buffer("left.fragments", UINT32, (make.index(2 * rows),), "local")
        b = Buffer("right.fragments", UINT32, (make.index(2 * columns),), "local")
        i, j = Var("row", INDEX), Var("column", INDEX)
        sums = [
            Address(self._store.buffer, [substitute(index, place) for index in self._store.indices], True)
            for row in range(2)
            for column in range(2)
            for place in [_values(self._rows, Poly.of(i) * 2 + row) | _values(self._columns, Poly.of(j) * 2 + column)]
        ]
        registers = [
            Load(buffer, [(Poly.of(var) * count + k).expr()])
            for buffer, var, count in ((a, i, 4), (b, j, 2))
            for k in range(count)
        ]
        product = Evaluate(Instruction.of(f"multiply_{self._a.dtype}", *sums, *registers), self._loop.origin)
        body = (
            *(Allocate(buffer, self._loop.origin) for buffer in (a, b)),
            self._load(a, rows, True),
            self._load(b, columns, False),
            self._unrolled(i, rows // 2, self._unrolled(j, columns, product)),
        )
        return self._unrolled(self._step, _count([self._loop]) // _DEPTH, *body)

    def _load(self, registers: Buffer, matrices: int, is_a: bool) -> Stmt:
        """Each load takes two matrices of eight rows of `a`, or eight columns of `b`, in both halves of a step."""
        warps, operand = self._warps, self._a if is_a else self._b
        assert isinstance(operand, Load)
        pair, along = warps.variable("pair", matrices // 2), warps.variable("along", MATRIX_SIDE)
        across, which, half = (warps.variable(*v) for v in (("across", MATRIX_SIDE), ("which", 2), ("half", 2)))
        matrix, simplify = Poly.of(pair) * 2 + which, warps.simplify
        for name, (line, k) in zip(MATRIX_LOADS, ((across, along), (along, across)), strict=True):
            if is_a:
                place = {warps.g: line} | _values(self._rows, matrix)
            else:
                place = {warps.t: make.op("floordiv", line, 2)}
                place |= _values(self._columns, matrix * 2 + make.op("floormod", line, 2))
            place[self._loop.var] = (Poly.of(self._step) * _DEPTH + Poly.of(half) * MATRIX_SIDE + k).expr()
            indices = [simplify(substitute(index, place), warps.facts) for index in operand.args]
            first = [substitute(index, {along: make.ZERO}) for index in indices]
            offset = make.op("floormod", make.flatten(first, operand.buffer.shape), MATRIX_SIDE)
            is_line = first[:-1] == indices[:-1] and Poly.of(indices[-1]) - first[-1] == Poly.of(along)
            if is_line and simplify(offset, warps.facts) is make.ZERO:
                # An instruction wants the registers of `a` half by half, and those of `b` matrix by matrix.
                parts = (warps.warp, *((half, which) if is_a else (which, half)), across)
                lane = dict(zip(parts, make.unflatten(warps.thread, [*map(make.index, (1, 2, 2, 8))]), strict=True))
                source = Address(operand.buffer, [substitute(index, lane) for index in first], False)
                load = Instruction.of(name, Address(registers, [make.op("mul", pair, 4)], True), source)
                return self._unrolled(pair, matrices // 2, Evaluate(load, self._loop.origin))
        raise _UnsuitableError(f"a warp does not read {operand.buffer.name} in aligned runs of {MATRIX_SIDE} elements")

    def _unrolled(self, var: Var, extent: int, *body: Stmt) -> Stmt:
        return For(var, make.ZERO, make.index(extent), body, "unrolled", self._loop.origin)


def _nest(loop: For) -> tuple[list[For], Store]:
    """The loops inside a loop, and the one store inside those."""
    *loops, store = statements((loop,))
    nest = [each for each in loops if isinstance(each, For) and len(each.body) == 1 and each.start is make.ZERO]
    if nest != loops or not isinstance(store, Store) or not all(int_value(each.stop) for each in nest):
        raise _UnsuitableError("it holds a guard, another stage or a loop of unknown extent. Pad it to whole tiles")
    return nest[1:], store


def _operands(store: Store, capabilities: Capabilities) -> list[Expr]:
    old, value = Load(store.buffer, store.indices), store.value
    is_sum = is_op(value, "add") and value.args[0] is old and is_op(value.args[1], "mul", FUSABLE)
    operands = [factor.args[0] for factor in value.args[1].args if is_op(factor, "cast")] if is_sum else []
    dtypes = {operand.dtype for operand in operands}
    if len(operands) != 2 or len(dtypes) != 1 or old.dtype != FLOAT32 or not operands[0].dtype.is_small_float:
        raise _UnsuitableError("it does not sum products of two float16 or two bfloat16 values")
    if str(operands[0].dtype) not in capabilities.matrix_types:
        raise _UnsuitableError(f"the target has no matrix instructions for {operands[0].dtype}")
    is_shared = all(isinstance(e, Load) and e.buffer.scope == "shared" for e in operands)
    if not is_shared or store.buffer.scope != "local" or not all(i.is_pure for e in operands for i in e.args):
        raise _UnsuitableError("the factors must be plain reads of shared memory, and the sums local")
    return operands


def _count(loops: Sequence[For]) -> int:
    return math.prod(int_value(loop.stop) or 0 for loop in loops)


def _values(loops: Sequence[For], iteration: Poly) -> dict[Var, Expr]:
    """The variables of a nest in one of its iterations."""
    return dict(zip((lp.var for lp in loops), make.unflatten(iteration.expr(), [lp.stop for lp in loops]), strict=True))
