"""Removes what a graph computes twice, or for nothing."""

from __future__ import annotations

from kernelgen.graph._ir.expr import Call, Constant, Expr, Tuple, TupleGetItem
from kernelgen.graph._ir.operator import frozen
from kernelgen.graph._ir.walk import rewrite

# Larger constants are the same only if they are the same memory.
_MOST_BYTES_COMPARED = 1 << 14


def drop_dead_code(root: Expr) -> Expr:
    """A graph holds only what its result reads, apart from the fields of a tuple that nothing takes."""

    def change(node: Expr, old: Expr) -> Expr:
        return node._with(node._operands) if isinstance(node, TupleGetItem) else node

    return rewrite(root, change)


def share_common_code(root: Expr) -> Expr:
    first: dict[object, Expr] = {}
    return rewrite(root, lambda node, old: first.setdefault(_meaning(node), node))


def _meaning(node: Expr) -> object:
    if isinstance(node, Call):
        return node.op, frozen(dict(node._arguments)), node._operands
    if isinstance(node, Constant):
        values = node._values
        is_small = values.nbytes <= _MOST_BYTES_COMPARED
        return node._type, values.tobytes() if is_small else (values.ctypes.data, values.strides)
    if isinstance(node, TupleGetItem):
        return node.index, node._operands
    return node._operands if isinstance(node, Tuple) else node
