"""A term that adds to one element of each row, as a cross-entropy's label does, needs no scatter."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from kernelgen._core.arith.exact import as_given, as_index
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Var
from kernelgen._core.ir.walk import substitute
from kernelgen._language.tensor.constants import held_values
from kernelgen._language.tensor.expression import PrimExpr, held_node, value_of, value_type
from kernelgen._language.tensor.producers import Computed, made_by
from kernelgen._language.tensor.tensor import buffer_of
from kernelgen.ops._call import OpCall
from kernelgen.ops._gradient.equations import solve
from kernelgen.ops._gradient.terms import Box, Term, facts_within, only_if, stage
from kernelgen.ops._scatters import checked_position
from kernelgen.ops._sizes import tidy


def picked(call: OpCall, term: Term, targets: Box) -> Expr | None:
    """What it adds at the variables of `targets`, if the indices that are not data tell its points apart."""
    indices = dict(zip(targets, (_counted(index, term.box) for index in term.indices), strict=True))
    rows = {var: targets[var] for var, index in indices.items() if index.is_pure}
    solution = solve(term.box, [indices[var] for var in rows], rows)
    if not rows or solution is None or solution.free:
        return None
    inside = [make.in_range(var, extent) for var, extent in term.box.items()]

    def in_rows(value: Expr) -> Term:
        return replace(term, value=value, indices=()).moved(rows, solution.values, solution.conditions + inside)

    def is_picked(var: Var, size: Expr) -> Expr:
        position = checked_position(call, PrimExpr(make.cast(indices[var], INT64)), tidy(value_of(size)))
        each = in_rows(make.cast(held_node(position), dtype := value_type(size)))
        places = stage(call.name, rows, make.select(make.all_of(each.conditions), each.value, make.constant(-1, dtype)))
        return make.op("eq", Load(buffer_of(places), list(rows)), make.cast(var, dtype))

    picks = make.all_of(is_picked(var, size) for var, size in targets.items() if var not in rows)
    return only_if(picks, Load(buffer_of(stage(call.name, rows, in_rows(term.value).guarded)), list(rows)))


def _counted(index: Expr, box: Box) -> Expr:
    """An index that is read from `arange`, as plain arithmetic."""
    read = as_given(index)
    if not isinstance(read, Load) or not all(each.is_pure for each in read.args):
        return index
    op, values, plain = made_by(read.buffer), held_values(read.buffer), index
    if isinstance(values, np.ndarray) and np.array_equal(values.ravel(), np.arange(values.size)):
        plain = make.flatten(read.args, read.buffer.shape)
    elif isinstance(op, Computed) and not op.definition.reduction and len(op.outputs) == 1:
        place = {axis.var: each for axis, each in zip(op.definition.axes, read.args, strict=True)}
        value = substitute(op.definition.values[0], place)
        plain = _counted(as_index(value), box) if value.dtype.is_integer else index
    return plain if plain.is_pure and simplify(make.op("ge", plain, 0), facts_within(box)) is make.TRUE else index
