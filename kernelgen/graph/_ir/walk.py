"""Walks over a graph. None recurses, since a model of thousands of layers is ordinary."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping

from kernelgen._core.ir.walk import sources_first
from kernelgen.graph._ir.expr import Expr, Var


def operands_first(root: Expr) -> list[Expr]:
    """Each expression once, after its operands."""
    return sources_first([root], operator.attrgetter("_operands"))


def use_counts(root: Expr) -> Counter[Expr]:
    return Counter([root, *(operand for node in operands_first(root) for operand in node._operands)])


def rewrite(root: Expr, change: Callable[[Expr, Expr], Expr]) -> Expr:
    """Replaces each expression, operands first, by `change(the same of its new operands, the old one)`."""
    done: dict[Expr, Expr] = {}
    for old in operands_first(root):
        operands = [done[operand] for operand in old._operands]
        is_current = old._type is not None and all(map(operator.is_, operands, old._operands))
        done[old] = change(old if is_current else old._with(operands), old)
    return done[root]


def substitute(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    return rewrite(root, lambda node, old: values.get(old, node))


def variables(root: Expr) -> list[Var]:
    return [node for node in operands_first(root) if isinstance(node, Var)]
