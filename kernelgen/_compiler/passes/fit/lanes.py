"""Turns vector elements, such as float32x2, into one more dimension and a vectorized loop over it."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace

from kernelgen._core.arith.poly import Poly
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Expr, Extern, Fault, Load, Op, Var, is_op
from kernelgen._core.ir.program import Binding, Kernel
from kernelgen._core.ir.signature import kernel_buffers
from kernelgen._core.ir.stmt import Allocate, For, Prefetch, Stmt, Store
from kernelgen._core.ir.walk import map_statements, rebuild, solve, with_expressions

_Task = tuple[Expr, Expr | None]


def spread_lanes(kernel: Kernel) -> Kernel:
    views = {
        buffer: Buffer(
            buffer.name,
            buffer.dtype.scalar,
            (*buffer.shape, make.index(buffer.dtype.lanes)),
            buffer.scope,
            buffer.may_spill,
            buffer.is_dynamic,
        )
        for buffer in kernel_buffers(kernel)
        if buffer.dtype.lanes > 1
    }
    memo: dict[_Task, Expr] = {}

    def one_lane(task: _Task) -> Generator[_Task, Expr, Expr]:
        node, lane = task
        if node.dtype.lanes == 1 and lane is not None:
            return (yield node, None)
        if is_op(node, "lane"):
            return (yield node.args[0], node.args[1])
        args = []
        for arg in node.args:
            args.append((yield arg, lane))
        if isinstance(node, Address) and node.buffer in views:
            return Address(views[node.buffer], [*args, make.ZERO], node.is_writable)
        return rebuild(node, args) if lane is None else _scalar(node, args, lane, views)

    def spread(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Allocate) and stmt.buffer in views:
            return [Allocate(views[stmt.buffer], stmt.origin)]
        if isinstance(stmt, Prefetch) and stmt.buffer in views:
            return [Prefetch(views[stmt.buffer], (*stmt.indices, make.ZERO), stmt.origin)]
        if not isinstance(stmt, Store) or stmt.buffer not in views:
            return [with_expressions(stmt, lambda expr: solve((expr, None), one_lane, memo))]
        lane, view = Var("lane", INDEX), views[stmt.buffer]
        store = Store(view, (*stmt.indices, lane), solve((stmt.value, lane), one_lane, memo), stmt.origin)
        return [For(lane, make.ZERO, view.shape[-1], (store,), "lanes", stmt.origin)]

    bindings = tuple(Binding(views[b.param], b.source) if b.param in views else b for b in kernel.bindings)
    return replace(kernel, bindings=bindings, body=map_statements(kernel.body, spread))


def _scalar(node: Expr, args: list[Expr], lane: Expr, views: dict[Buffer, Buffer]) -> Expr:
    """One lane of a vector node, from that lane of its operands."""
    if isinstance(node, Load):
        return Load(views[node.buffer], [*args, lane])
    if isinstance(node, Fault):
        return Fault(node.message, node.dtype.scalar, args)
    if isinstance(node, Extern):
        return Extern(node.name, node.dtype.scalar, args)
    assert isinstance(node, Op)
    if node.name == "broadcast":
        return args[0]
    if node.name == "ramp":
        return make.op("add", args[0], make.op("mul", args[1], make.cast(lane, node.dtype)))
    if node.name == "pack" and (load := _evenly_spaced(args, lane)):
        return load
    if node.name == "pack":
        chosen = args[-1]
        for position in reversed(range(len(args) - 1)):
            chosen = make.select(make.op("eq", lane, position), args[position], chosen)
        return chosen
    return make.fold(Op(node.name, node.dtype.scalar, *args))


def _evenly_spaced(elements: list[Expr], lane: Expr) -> Expr | None:
    """One load for any lane, if the elements are loads that step evenly through a buffer."""
    first, second = elements[:2]
    if not isinstance(first, Load) or not all(isinstance(e, Load) and e.buffer is first.buffer for e in elements):
        return None
    steps = [Poly.of(b) - a for a, b in zip(first.args, second.args, strict=True)]
    for position, element in enumerate(elements):
        if any(step * position + a != Poly.of(b) for step, a, b in zip(steps, first.args, element.args, strict=True)):
            return None
    return Load(first.buffer, [(step * lane + a).expr() for step, a in zip(steps, first.args, strict=True)])
