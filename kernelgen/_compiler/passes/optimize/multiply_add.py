"""Joins each product that lowering chose with the addition that reads it, as `fma`. Compilers may fuse no others.

It comes before any pass that copies or moves arithmetic, so that all copies round alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Op, is_op
from kernelgen._core.ir.operations import FUSABLE
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.walk import convert, expressions, map_expressions, postorder, rebuild


def fuse_products(kernel: Kernel) -> Kernel:
    # The chosen products, and the choices that may give one.
    products = set[Expr]()
    for node in postorder(expressions(kernel.body)):
        if is_op(node, FUSABLE) or (is_op(node, "select") and not products.isdisjoint(node.args)):
            products.add(node)
    memo: dict[Expr, Expr] = {}

    def joined(node: Expr, side: int, term: Expr) -> Expr:
        """The addition, with a part of that operand in its place."""
        args = [memo[term if position == side else arg] for position, arg in enumerate(node.args)]
        if is_op(term, FUSABLE):
            return multiply_add(node, side, [memo[factor] for factor in term.args], args[1 - side])
        if term in products:
            return make.select(memo[term.args[0]], *(joined(node, side, arm) for arm in term.args[1:]))
        return rebuild(node, args)

    def fuse(node: Expr, args: list[Expr]) -> Expr:
        if is_op(node, "add", "sub") and not products.isdisjoint(node.args):
            side = int(node.args[1] in products)
            return joined(node, side, node.args[side])
        return make.op("mul", *args) if is_op(node, FUSABLE) else rebuild(node, args)

    return replace(kernel, body=map_expressions(kernel.body, lambda x: convert(x, fuse, memo))) if products else kernel


def multiply_add(addition: Expr, side: int, factors: Sequence[Expr], other: Expr) -> Expr:
    """An addition or a subtraction, whose operand on one side is the product of the factors."""
    a, b = factors
    if is_op(addition, "sub"):
        a, other = (make.op("neg", a), other) if side else (a, make.op("neg", other))
    return Op("fma", other.dtype, a, b, other)


def fused_everywhere(formula: Expr, has_subtractions: bool) -> Expr:
    """For a math function, which has only the one copy."""

    def fuse(node: Expr, args: list[Expr]) -> Expr:
        if node.dtype.is_float and (is_op(node, "add") or (has_subtractions and is_op(node, "sub"))):
            for side in (1, 0):
                if is_op(args[side], "mul"):
                    return multiply_add(node, side, args[side].args, args[1 - side])
        return node.with_args(args) if node.args else node

    return convert(formula, fuse)
