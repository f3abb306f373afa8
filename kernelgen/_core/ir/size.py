"""The limit on the size of an expression."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.ir.expr import Expr, strict_operands
from kernelgen._core.ir.walk import always_evaluated

MAX_EXPRESSION_NODES = 40_000
# What a branch costs the passes, in nodes.
_BRANCH_NODES = 12


def is_too_large(roots: Sequence[Expr]) -> bool:
    return size_of(roots) > MAX_EXPRESSION_NODES


def size_of(roots: Sequence[Expr]) -> int:
    """Counted as far as the limit.

    Branches cannot share what only they evaluate, so a node counts once in each that needs it.
    """
    count = 0
    outside: set[Expr] = set()
    # A branch to enter, or the nodes of one that has ended.
    pending: list[tuple[bool, Sequence[Expr]]] = [(True, roots)]
    while pending and count <= MAX_EXPRESSION_NODES:
        enters, nodes = pending.pop()
        if not enters:
            outside.difference_update(nodes)
            continue
        reached = always_evaluated(nodes, outside.__contains__)
        count += len(reached) + _BRANCH_NODES * any(node.args for node in reached)
        outside.update(reached)
        pending.append((False, reached))
        pending += [
            (True, [side]) for node in reached if node.has_branch for side in node.args[len(strict_operands(node)) :]
        ]
    return count
