"""A term whose indices cannot be solved for, such as those that are data, is a scatter-add."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from kernelgen import te, tir
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.dtype import INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Fault, Load
from kernelgen._core.ir.walk import convert, loads, rebuild
from kernelgen._language.tensor.expression import PrimExpr, index_of, node_of, value_of
from kernelgen._language.tensor.tensor import buffer_of, tensor_of
from kernelgen.ops._call import OpCall
from kernelgen.ops._gradient.terms import Box, Term, stage
from kernelgen.ops._gradient.updates import over_box
from kernelgen.ops._launch import is_for_cpu, work_items
from kernelgen.ops._scatters import checked_position
from kernelgen.ops._sizes import ceildiv, flatten, greatest, least, product, tidy, unflatten, wide

_MOST_TABLES, _LEAST_TERMS_OF_A_TABLE, _USUAL_ROW = 16, 4096, 8


def scattered(call: OpCall, term: Term, targets: Box) -> Expr:
    """What a term adds to the element at the variables of `targets`."""
    if not all(map(is_invariant, term.box.values())):
        return Load(_ragged(call, term, targets), list(targets))
    zeros = buffer_of(stage(call.name, targets, make.constant(0, term.value.dtype)))
    return Load(over_box(zeros, term.box, term.value, term.indices, make.all_of(term.conditions), "add"), list(targets))


def _ragged(call: OpCall, term: Term, targets: Box) -> Buffer:
    """The points are no box, so an update cannot say it. Each work-item runs the loops of some rows."""
    outer = {var: extent for var, extent in term.box.items() if is_invariant(extent)}
    ragged = {var: extent for var, extent in term.box.items() if var not in outer}
    order, condition, dtype = [*outer, *ragged], make.all_of(term.conditions), term.value.dtype
    rows, target = (tuple(tidy(value_of(extent)) for extent in box.values()) for box in (outer, targets))
    inputs = list(dict.fromkeys(load.buffer for load in loads(term.value, condition, *term.indices, *ragged.values())))
    count, size = product(rows), product(target)
    # Atomic operations are slow on a CPU, the more so where they collide. There each work-item gets a table.
    copies = wide(count) * _USUAL_ROW // greatest(size, _LEAST_TERMS_OF_A_TABLE)
    copies = tidy(least(greatest(copies, 1), _MOST_TABLES)) if is_for_cpu() else 1

    def code(ins: Any, outs: Any) -> Any:
        ib = tir.ir_builder.create()
        table, pointers = ib.buffer_ptr(outs[0]), dict(zip(inputs, map(ib.buffer_ptr, ins), strict=True))

        def read(node: Expr, args: list[Expr]) -> Expr:
            if not isinstance(node, Load):
                return rebuild(node, args)
            element = node_of(pointers[node.buffer][PrimExpr(make.cast(make.flatten(args, node.buffer.shape), INT64))])
            fault = Fault(f"{call.origin} read {node.buffer.name} out of range.", node.dtype)
            return make.select(make.all_of(map(make.in_range, args, node.buffer.shape)), element, fault)

        def add_row(copy: Any, point: Sequence[Any]) -> None:
            def at(expr: Expr) -> Any:
                found = convert(expr, read, {v: index_of(i, "An index") for v, i in zip(order, point, strict=False)})
                return PrimExpr(make.cast(found, INT64) if found.dtype.is_index else found)

            with contextlib.ExitStack() as scopes:
                for var, extent in ragged.items():
                    point = [
                        *point,
                        scopes.enter_context(ib.for_range(0, ib.let("stop", at(extent)), var.name, "int64")),
                    ]
                scopes.enter_context(ib.if_scope(at(condition)))
                places = [checked_position(call, at(i), n) for i, n in zip(term.indices, target, strict=True)]
                position = ib.let("at", wide(flatten(places, target))) + copy * wide(size)
                with ib.if_scope(wide(size) > 0):
                    if is_for_cpu():
                        table[position] = table[position] + at(term.value)
                    else:
                        ib.atomic_add(table[position], at(term.value))

        with work_items(ib, [copies * wide(size)]) as (i,):
            table[i] = te.const(0, dtype)
        if is_for_cpu():
            each = ceildiv(wide(count), copies)
            with (
                work_items(ib, [copies], is_long=True) as (copy,),
                ib.for_range(copy * each, te.min(copy * each + each, count), "k", "int64") as k,
            ):
                add_row(copy, unflatten(k, rows))
        else:
            with work_items(ib, rows) as point:
                add_row(0, point)
        return ib.get()

    tables = te.extern([(copies, *target)], list(map(tensor_of, inputs)), code, f"{call.name}_tables", str(dtype))
    k = te.reduce_axis((0, copies), "table")
    return buffer_of(call.compute(target, lambda *i: te.sum(tables(k, *i), axis=k)))
