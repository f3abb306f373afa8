"""Lets a reduction read the source of a repeat or a transpose, so that its gradient is summed straight into that."""

from __future__ import annotations

from collections.abc import Callable

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, is_op
from kernelgen._core.ir.walk import rewrite, substitute
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Computed, made_by


def through_copies(definition: Definition, may_skip: Callable[[Buffer], bool]) -> Definition:
    facts = definition.size_facts()
    for var, (start, stop) in definition.bounds.items():
        facts = facts.within(var, start, stop)

    def direct(node: Expr) -> Expr:
        if not isinstance(node, Load) or not _is_whole(node, facts):
            return node
        best = read = node
        while may_skip(read.buffer) and (source := _source(read, facts)):
            read = source
            if len(read.args) <= len(node.args) and _is_whole(read, facts):
                best = read
        return best

    return definition.map(lambda expr: rewrite(expr, direct))


def _source(read: Load, facts: Facts) -> Load | None:
    op = made_by(read.buffer)
    if not isinstance(op, Computed) or op.definition.reduction or len(op.outputs) > 1:
        return None
    [value], axes = op.definition.values, op.definition.axes
    if not isinstance(value, Load) or not all(index.is_pure for index in value.args):
        return None
    indices = {axis.var: index for axis, index in zip(axes, read.args, strict=True)}
    return Load(value.buffer, [simplify(substitute(index, indices), facts) for index in value.args])


def _is_whole(read: Load, facts: Facts) -> bool:
    """Whether each index is an axis of its own or the quotient of one, and is sure to be in range."""
    moving = [index.args[0] if is_op(index, "floordiv") else index for index in read.args if index is not make.ZERO]
    is_plain = all(isinstance(each, Var) for each in moving) and len(set(moving)) == len(moving)
    return is_plain and simplify(make.all_of(map(make.in_range, read.args, read.buffer.shape)), facts) is make.TRUE
