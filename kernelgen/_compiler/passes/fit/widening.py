"""Undoes the casts that widen an element only to narrow it again, so that an instruction reads it as it is stored."""

from __future__ import annotations

from kernelgen._core.dtype import FLOAT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, is_op
from kernelgen._core.ir.walk import rebuild


def unwidened(node: Expr) -> Expr:
    if is_op(node, "select"):
        return make.select(node.args[0], *map(unwidened, node.args[1:]))
    if not is_op(node, "cast", "reinterpret"):
        return node
    inner = unwidened(node.args[0])
    if is_op(inner, "select"):
        return make.select(inner.args[0], *(unwidened(rebuild(node, [arm])) for arm in inner.args[1:]))
    if is_op(node, "cast") and is_op(inner, "cast"):
        source = inner.args[0].dtype
        keeps_bits = source.is_integer and inner.dtype.is_integer and node.dtype.is_integer
        comes_back = source == node.dtype and source.bits < FLOAT32.bits and inner.dtype == FLOAT32
        if (keeps_bits and inner.dtype.bits >= node.dtype.bits) or comes_back:
            return unwidened(make.cast(inner.args[0], node.dtype))
    return rebuild(node, [inner])
