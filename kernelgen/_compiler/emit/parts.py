"""Chooses the parts of a wide statement that get variables of their own.

Only what is evaluated anyway is chosen, so no branch becomes eager and nothing rounds differently. A chain such as
`a + b - c` is one thought, and is not cut. What is still too wide is wrapped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernelgen._compiler.emit.layout import INDENT
from kernelgen._core.ir.expr import Address, Expr, Extern, Load, is_op, strict_operands
from kernelgen._core.ir.naming import name_for

# A variable must save this many characters. Of more operands than the second, each may as well have a line.
_LEAST_GAIN, _MANY = 16, 4
_CHAINS = (("add", "sub"), ("mul", "div", "truncdiv", "truncmod"), ("bit_and",), ("bit_or",), ("bit_xor",))


def parts_to_name(line: str, room: int, roots: Sequence[Expr], text: Callable[[Expr], str]) -> list[Expr]:
    """In the order of their text. The roots are the operands of the statement, whose text is `line`."""

    def gain(node: Expr) -> int:
        return len(text(node)) - len(name_for(node))

    target, _, value = line.partition("= ")
    if value and max(len(target) + 1, len(value) + INDENT) <= room:
        return []
    excess, gains = len(line) - room, dict[Expr, int]()
    pending = list(reversed(roots))
    while pending and excess > 0:
        node = pending.pop()
        if is_op(node, "pack") or isinstance(node, Extern):
            # The items of a list read best on lines of their own.
            for item in reversed(node.args):
                fits = len(text(item)) + INDENT < room
                excess, pending = excess - fits * len(text(item)), pending + ([] if fits else operands(item)[::-1])
        elif not _is_value(node):
            pending += node.args[:1]
        elif gain(node) > (room * 3 // 4 if len(roots) > _MANY else _LEAST_GAIN):
            # Of `1 + f(2 * g(x))`, the statement keeps as much as it has room for.
            while node.args and not isinstance(node, Load) and gain(node) > room // 2:
                inner = max(operands(node), key=gain)
                if inner is node or gain(inner) < excess or not _is_value(inner):
                    break
                node = inner
            gains[node] = gain(node)
    chosen = set()
    for part in sorted(gains, key=gains.__getitem__, reverse=True):
        if excess > 0:
            chosen.add(part)
            excess -= gains[part]
    return [part for part in gains if part in chosen]


def _is_value(node: Expr) -> bool:
    """The others cannot have a variable, or are not always printed, or gain nothing by one."""
    return not (is_op(node, "ramp", "broadcast", "neg") or isinstance(node, Address))


def operands(value: Expr) -> list[Expr]:
    """Those that are always evaluated; of a chain, all its terms. A list stands for its items."""
    if is_op(value, "pack") or isinstance(value, Extern):
        return [value]
    chain, later = next((names for names in _CHAINS if is_op(value, *names)), ()), list[Expr]()
    while chain and is_op(value.args[0], *chain):
        value, later = value.args[0], [value.args[1], *later]
    return [*strict_operands(value), *later]
