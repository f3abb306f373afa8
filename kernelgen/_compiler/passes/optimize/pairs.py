"""Turns each complex value into two real ones. It follows `vectorize`, to which a complex store is one statement.

A thread's own array becomes two arrays. In any other memory the parts alternate, as NumPy has them.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._compiler.passes.optimize.atomics import expand_atomic
from kernelgen._compiler.passes.optimize.permutes import permute
from kernelgen._core.arith.poly import Poly
from kernelgen._core.dtype import DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Const, Expr, Extern, Fault, Load, Op, Var, int_value, is_op
from kernelgen._core.ir.naming import name_for
from kernelgen._core.ir.operations import PARTS
from kernelgen._core.ir.program import Binding, Kernel
from kernelgen._core.ir.signature import kernel_buffers
from kernelgen._core.ir.stmt import Allocate, Atomic, Body, For, If, Let, Prefetch, Stmt, Store
from kernelgen._core.ir.walk import (
    always_evaluated,
    convert,
    expressions,
    loads,
    mentions,
    postorder,
    rebuild,
    substitute_in,
    with_bodies,
    with_expressions,
)
from kernelgen._core.target.capabilities import Capabilities
from kernelgen.errors import CompileError

# The most stores that are written out, so that they can share their work.
_MAX_FORMULAS = 36


def lower_pairs(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    nodes = list(postorder(expressions(kernel.body)))
    buffers = [buffer for buffer in kernel_buffers(kernel) if buffer.dtype.is_complex]
    if not buffers and not any(node.dtype.is_complex for node in nodes):
        return kernel
    if any(isinstance(node, Extern) and any(each.dtype.is_complex for each in (node, *node.args)) for node in nodes):
        rule = "An external function cannot take or give a complex number."
        raise CompileError(kernel.origin.explain(rule, "Pass its .real and .imag."))
    addressed = {node.buffer for node in nodes if isinstance(node, Address)}
    views = {buffer: _views(buffer, buffer.scope == "local" and buffer not in addressed) for buffer in buffers}
    bindings = (Binding(views[b.param][0], b.source) if b.param in views else b for b in kernel.bindings)
    return replace(kernel, bindings=tuple(bindings), body=_Pairs(views, capabilities).body(kernel.body))


def _views(buffer: Buffer, is_apart: bool) -> list[Buffer]:
    if is_apart:
        return [replace(buffer, name=f"{buffer.name}.{part}", dtype=buffer.dtype.part) for part in PARTS]
    return [replace(buffer, dtype=buffer.dtype.part, shape=(make.op("mul", make.product(buffer.shape), 2),))]


def _position(indices: Sequence[Expr], offset: int = 0) -> Expr:
    """Among the parts, from the first element that is accessed."""
    index = indices[0] if indices else make.ZERO
    return (Poly.of(index.args[0] if is_op(index, "ramp") else index) * 2 + offset).expr()


class _Pairs:
    def __init__(self, views: dict[Buffer, list[Buffer]], capabilities: Capabilities) -> None:
        self._views, self._capabilities = views, capabilities
        # A complex node becomes `complex(real, imag)`, which whatever reads it takes apart again.
        self._memo: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        return convert(expr, self._node, self._memo)

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        part = node.dtype.part
        if isinstance(node, Address) and node.buffer in self._views:
            return Address(self._views[node.buffer][0], [_position(args)], node.is_writable)
        if not node.dtype.is_complex or isinstance(node, Const) or is_op(node, "complex"):
            return rebuild(node, args)
        if isinstance(node, Var):
            return make.pair(*(Var(f"{node.name}.{name}", part) for name in PARTS))
        if isinstance(node, Fault):
            return make.pair(Fault(node.message, part, args), make.constant(0, part))
        if isinstance(node, Load):
            return make.pair(*self._loaded(node.buffer, args, node.dtype))
        assert isinstance(node, Op)  # it only chooses or moves values
        sides = zip(*(make.parts(arg) if arg.dtype.is_complex else (arg, arg) for arg in args), strict=True)
        if node.name == "lane":
            return make.pair(*(make.lane(vector, int(Poly.of(k).offset)) for vector, k in sides))
        return make.pair(*(make.fold(Op(node.name, part, *side)) for side in sides))

    def _pieces(self, buffer: Buffer, indices: Sequence[Expr], dtype: DType) -> list[Load]:
        """The accesses that cover some elements. A GPU has both parts in one, if it can."""
        capabilities, views = self._capabilities, self._views[buffer]
        if len(views) == 2:
            return [Load(view, indices) for view in views]
        fits = dtype.itemsize <= capabilities.vector_bytes and 2 * dtype.lanes <= capabilities.max_vector_lanes
        width = dtype.lanes * (2 if capabilities.is_gpu and fits and buffer.scope != "local" else 1)
        starts = [_position(indices, offset) for offset in range(0, 2 * dtype.lanes, width)]
        return [Load(views[0], [make.ramp(start, make.ONE, width) if width > 1 else start]) for start in starts]

    def _picked(self, vectors: Sequence[Expr], positions: Sequence[int]) -> Expr:
        """Some lanes of the vectors, as if those were one."""
        width = vectors[0].dtype.lanes
        if width > 1 and not self._capabilities.is_gpu:
            return permute(vectors[0], vectors[1], positions)
        return make.pack([make.lane(vectors[position // width], position % width) for position in positions])

    def _loaded(self, buffer: Buffer, indices: Sequence[Expr], dtype: DType) -> Sequence[Expr]:
        pieces = self._pieces(buffer, indices, dtype)
        if len(self._views[buffer]) == 2:
            return pieces
        return [self._picked(pieces, range(part, 2 * dtype.lanes, 2)) for part in (0, 1)]

    def body(self, body: Body) -> Body:
        result: list[Stmt] = []
        for buffer, (*run,) in itertools.groupby(body, self._filled):
            stores = [stmt for stmt in run if isinstance(stmt, Store)] if buffer else []
            result += self._stores(stores) if stores else (new for stmt in run for new in self._statement(stmt))
        return tuple(result)

    def _filled(self, stmt: Stmt) -> Buffer | None:
        """The complex buffer that it stores to without reading it. Such stores in a row may share their work."""
        if not isinstance(stmt, Store) or stmt.buffer not in self._views or is_op(stmt.value, "select"):
            return None
        return None if any(x.buffer is stmt.buffer for x in loads(stmt.value, *stmt.indices)) else stmt.buffer

    def _choices(self, stmt: Stmt) -> list[Store]:
        """The stores of unrolled loops that have a formula for each pass. Those share most of their work."""
        counts: dict[Var, int] = {}
        while isinstance(stmt, For) and stmt.kind == "unrolled" and stmt.start is make.ZERO and len(stmt.body) == 1:
            counts[stmt.var], [stmt] = int_value(stmt.stop) or 0, stmt.body
        if not (isinstance(stmt, Store) and stmt.buffer in self._views and is_op(stmt.value, "select")):
            return []
        is_chosen = mentions(stmt.value.args[0], list(counts)[:1]) and math.prod(counts.values()) <= _MAX_FORMULAS
        if not is_chosen or any(x.buffer is stmt.buffer for x in loads(stmt.value)):
            return []
        points = itertools.product(*(map(make.index, range(count)) for count in counts.values()))
        passes = (substitute_in((stmt,), dict(zip(counts, point, strict=True))) for point in points)
        return [each for [each] in passes if isinstance(each, Store)]

    def _statement(self, original: Stmt) -> Body:
        if stores := self._choices(original):
            return self._stores(stores)
        if isinstance(original, Store) and original.buffer in self._views:
            test, *sides = original.value.args if is_op(original.value, "select") else (None,)
            if test is not None and test.is_pure and test.dtype.lanes == 1:  # each side's parts can then share work
                return (If(self(test), *(self._statement(replace(original, value=side)) for side in sides)),)
            return self._stores([original])
        stmt = with_bodies(with_expressions(original, self), self.body)
        if isinstance(stmt, Let) and stmt.var.dtype.is_complex:
            lets, values = _with_shared_parts(make.parts(stmt.value))
            return (*lets, *map(Let, self._variables(stmt.var), values))
        if not isinstance(stmt, Allocate | Prefetch | Atomic) or stmt.buffer not in self._views:
            return (stmt,)
        views = self._views[stmt.buffer]
        if isinstance(stmt, Allocate):
            return tuple(replace(stmt, buffer=view) for view in views)
        if isinstance(stmt, Prefetch):
            return (replace(stmt, buffer=views[0], indices=(_position(stmt.indices),)),) if len(views) == 1 else ()
        return self._atomic(stmt)

    def _variables(self, var: Var) -> list[Var]:
        return [part for part in self(var).args if isinstance(part, Var)]

    def _stores(self, stores: Sequence[Store]) -> Body:
        """All values are those from before the first store."""
        targets, values = list[Load](), list[Expr]()
        for store in stores:
            parts, lanes = make.parts(self(store.value)), store.value.dtype.lanes
            targets += (pieces := self._pieces(store.buffer, list(map(self, store.indices)), store.value.dtype))
            order, width = [k // 2 + k % 2 * lanes for k in range(2 * lanes)], pieces[0].dtype.lanes
            is_apart = len(self._views[store.buffer]) == 2
            values += (
                parts if is_apart else [self._picked(parts, order[k : k + width]) for k in range(0, 2 * lanes, width)]
            )
        lets, values = _with_shared_parts(values) if len(values) > 1 else ([], values)
        if any(
            load.buffer is targets[0].buffer for load in loads(*values[1:])
        ):  # only a lone store may read its buffer
            lets.append(last := Let(Var(name_for(values[1]), values[1].dtype), values[1]))
            values = [values[0], last.var]
        origin = stores[0].origin
        return (*lets, *(Store(at.buffer, at.args, value, origin) for at, value in zip(targets, values, strict=True)))

    def _atomic(self, atomic: Atomic) -> Body:
        """Sums of the parts are independent, so they need not be indivisible together."""
        if atomic.operation != "add":
            rule = f"The one atomic operation on complex numbers is a sum, and this is {atomic.operation}."
            raise CompileError(atomic.origin.explain(rule))
        body: list[Stmt] = []
        results = self._variables(atomic.result) if atomic.result else [None, None]
        for part, (value, result) in enumerate(zip(make.parts(atomic.value), results, strict=True)):
            view, at = self._views[atomic.buffer][0], (_position(atomic.indices, part),)
            body += expand_atomic(Atomic("add", view, at, value, result, atomic.origin), self._capabilities)
        return tuple(body)


def _with_shared_parts(values: Sequence[Expr]) -> tuple[list[Let], list[Expr]]:
    """Statements share nothing, so what is needed twice gets a variable."""
    nodes = set(always_evaluated(values, lambda node: node.dtype.is_index))
    ordered = list(postorder(values))
    uses = collections.Counter([*values, *(arg for node in ordered for arg in node.args)])
    lets: list[Let] = []

    def name(node: Expr, args: list[Expr]) -> Expr:
        value, is_plain = rebuild(node, args), not node.args or is_op(node, "broadcast", "lane")
        if node not in nodes or uses[node] == 1 or is_plain or not node.dtype.is_float:
            return value
        lets.append(Let(Var(name_for(value), value.dtype), value))
        return lets[-1].var

    memo: dict[Expr, Expr] = {}
    return lets, [convert(value, name, memo) for value in values]
