"""A term whose indices cannot be solved for, such as those that are data, is a scatter-add."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.dtype import INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Fault, Load
from kernelgen._core.ir.walk import convert, loads, rebuild
from kernelgen._language.tensor.builder import IRBuilder
from kernelgen._language.tensor.expression import PrimExpr, index_of, node_of, value_of
from kernelgen._language.tensor.gradients import Rule, with_rule
from kernelgen._language.tensor.tensor import Tensor, buffer_of, tensor_of
from kernelgen.ops._call import OpCall
from kernelgen.ops._gradient.terms import Box, Term, box_of, only_if, stage
from kernelgen.ops._scatters import Read, Updates, checked_position, combined
from kernelgen.ops._sizes import tidy


def scattered(call: OpCall, term: Term, targets: Box) -> Expr:
    """What a term adds to the element at the variables of `targets`."""
    outer = {var: extent for var, extent in term.box.items() if is_invariant(extent)}
    ragged = {var: extent for var, extent in term.box.items() if var not in outer}
    order, condition = [*outer, *ragged], make.all_of(term.conditions)
    values = None if ragged else stage(call.name, outer, term.guarded)
    value = term.value if values is None else Load(buffer_of(values), list(outer))
    shape, target = (tuple(tidy(value_of(extent)) for extent in box.values()) for box in (outer, targets))

    def at(expr: Expr, read: Read, point: Sequence[Any]) -> Expr:
        def in_kernel(node: Expr, args: list[Expr]) -> Expr:
            if not isinstance(node, Load):
                return rebuild(node, args)
            element = node_of(read(tensor_of(node.buffer), [PrimExpr(make.cast(index, INT64)) for index in args]))
            if node is value and values is not None:
                return element
            fault = Fault(f"{call.origin} read {node.buffer.name} out of range.", node.dtype)
            return make.select(make.all_of(map(make.in_range, args, node.buffer.shape)), element, fault)

        return convert(expr, in_kernel, {var: index_of(i, "An index") for var, i in zip(order, point, strict=False)})

    @contextlib.contextmanager
    def points(ib: IRBuilder, read: Read, point: Sequence[Any]) -> Iterator[Sequence[Any]]:
        with contextlib.ExitStack() as scopes:
            for var, extent in ragged.items():
                stop = ib.let("stop", PrimExpr(make.cast(at(extent, read, point), INT64)))
                point = [*point, scopes.enter_context(ib.for_range(0, stop, var.name, "int64"))]
            if condition is not make.TRUE:
                scopes.enter_context(ib.if_scope(PrimExpr(at(condition, read, point))))
            yield point

    def place(read: Read, point: Sequence[Any]) -> Sequence[Any]:
        positions = (PrimExpr(make.cast(at(index, read, point), INT64)) for index in term.indices)
        return [checked_position(call, position, size) for position, size in zip(positions, target, strict=True)]

    def backward(head: Tensor) -> list[Tensor]:
        lead = box_of(buffer_of(head).shape[: head.ndim - len(targets)])
        return [stage(call.name, lead | outer, only_if(condition, Load(buffer_of(head), [*lead, *term.indices])))]

    inputs = [tensor_of(load.buffer) for load in loads(value, condition, *term.indices, *ragged.values())]
    updates = Updates(shape, target, inputs, place, points)
    table = combined(call, updates, "add", value.dtype, [], lambda read, point: PrimExpr(at(value, read, point)))
    if values is not None:
        with_rule(table, lambda: Rule([values], backward))
    return Load(buffer_of(table), list(targets))
