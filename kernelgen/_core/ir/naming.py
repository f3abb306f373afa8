"""Names a temporary for what it holds: `x_value` is an element of `x`, and `x_square` is the square of one."""

from __future__ import annotations

from collections.abc import Iterable

from kernelgen._core.ir.expr import Address, Const, Expr, HelperCall, Load, Op, Var, is_op
from kernelgen._core.ir.walk import postorder

_OPERATIONS = {
    "sum": "add fma",
    "difference": "sub",
    "product": "mul",
    "quotient": "div truncdiv",
    "remainder": "truncmod",
    "negated": "neg",
    "chosen": "select blend",
    "shifted": "shl shr",
    "masked": "bit_and",
    "bits": "bit_or bit_xor bit_not",
    "lanes": "pack permute",
    "is_below": "lt le",
    "is_above": "gt ge",
    "is_equal": "eq",
    "differs": "ne",
    "passes": "and or not",
}
_NOUNS = {operation: noun for noun, operations in _OPERATIONS.items() for operation in operations.split()}


def index_names(nodes: Iterable[Expr]) -> dict[Expr, str]:
    """For the index of each access among the nodes, and for every part of one."""
    names: dict[Expr, str] = {}
    for access in nodes:
        if isinstance(access, Load | Address) and access.args:
            index = access.args[0].args[0] if is_op(access.args[0], "ramp") else access.args[0]
            for part in postorder(access.args, lambda node: isinstance(node, Load) or node in names):
                names[part] = f"{access.buffer.name}:{'index' if part is index else 'offset'}"
    return names


def name_for(node: Expr) -> str:
    return f"{_subject(node)}:{_noun(node)}"


def _subject(node: Expr) -> str:
    """The first array or variable that the value comes from. A temporary has its own subject before a colon."""
    while not isinstance(node, Load | Address | Var):
        operands = (*node.args[1:], node.args[0]) if is_op(node, "select", "blend") else node.args
        varying = [arg for arg in operands if not _is_constant(arg)]
        if not varying:
            return "constant"
        node = varying[0]
    return (node if isinstance(node, Var) else node.buffer).name.partition(":")[0]


def _is_constant(node: Expr) -> bool:
    return isinstance(node.args[0] if is_op(node, "broadcast") else node, Const)


def _noun(node: Expr) -> str:
    if isinstance(node, HelperCall):
        return node.function.name.rpartition("_")[0]
    if not isinstance(node, Op):
        return getattr(node, "name", "value")
    if node.name in ("cast", "reinterpret"):
        return f"as_{node.dtype.kind}" if node.dtype.is_float or node.name == "cast" else "bits"
    if node.name in ("add", "sub") and node.dtype.kind == "int" and node.is_pure:
        return "position"
    if node.name == "mul" and (node.args[0] is node.args[1] or any(map(_is_constant, node.args))):
        return "square" if node.args[0] is node.args[1] else "scaled"
    return _NOUNS.get(node.name, node.name)
