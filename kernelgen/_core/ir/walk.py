"""Traversals of expressions, which never recurse, and of statements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from kernelgen._core.ir.expr import Address, Buffer, Expr, Load, Var, is_op, strict_operands
from kernelgen._core.ir.instructions import takes_whole_warp
from kernelgen._core.ir.make import fold
from kernelgen._core.ir.operations import SHUFFLES
from kernelgen._core.ir.stmt import (
    Access,
    Allocate,
    Atomic,
    Barrier,
    Body,
    Compound,
    Evaluate,
    For,
    If,
    Let,
    Prefetch,
    Stmt,
    Store,
    ThreadReduce,
    While,
)

# An expression no taller than this, such as an index, remembers its nodes.
_SHALLOW = 10
# How far into the sides of a choice to look for what they share.
_SHARED_DEPTH = 4

Task = TypeVar("Task", bound=Hashable)
Result = TypeVar("Result")


def postorder(roots: Iterable[Expr], skip: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Every node once, operands first, without entering those for which `skip` holds."""
    seen: set[Expr] = set()
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen and not (skip and skip(node)):
                seen.add(node)
                if node.args:
                    path.append(node)
                    pending.append(iter(node.args))
                    break
                yield node
        else:
            pending.pop()
            if path:
                yield path.pop()


def sources_first(roots: Sequence[Task], sources: Callable[[Task], Sequence[Task]]) -> list[Task]:
    """`postorder` for any graph: each node once, after its sources."""
    ordered: dict[Task, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            ordered[node] = None
        elif node not in ordered:
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(sources(node)))
    return list(ordered)


def always_evaluated(roots: Iterable[Expr], skip: Callable[[Expr], bool]) -> list[Expr]:
    """The nodes that evaluating the roots is sure to evaluate, operands first."""
    reached: dict[Expr, None] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in reached and not skip(node):
            reached[node] = None
            pending.extend(_sure_to_follow(node))
    return sorted(reached, key=operator.attrgetter("height"))


def _sure_to_follow(node: Expr) -> Sequence[Expr]:
    """Its strict operands, and what both sides of a choice soon need, as `n` is in `n + 1 if c else n`."""
    if not node.has_branch or not is_op(node, "select"):
        return strict_operands(node)
    if "sure" not in node.memo:
        for choice in postorder([node], lambda each: not each.has_branch or "sure" in each.memo):
            sides = list(map(_soon_evaluated, choice.args[1:])) if is_op(choice, "select") else [{}, {}]
            choice.memo["sure"] = (*strict_operands(choice), *(each for each in sides[0] if each in sides[1]))
    found: Sequence[Expr] = node.memo["sure"]
    return found


def _soon_evaluated(root: Expr) -> dict[Expr, None]:
    found = level = {root: None}
    for _ in range(_SHARED_DEPTH):
        level = {arg: None for node in level for arg in node.memo.get("sure", node.args) if arg.args or not arg.is_pure}
        found = found | level
    return found


def solve(
    task: Task, step: Callable[[Task], Generator[Task, Result, Result]], memo: dict[Task, Result] | None = None
) -> Result:
    """Memoised recursion without Python's stack: `step` yields a subtask to receive its result."""
    memo = {} if memo is None else memo
    stack = [] if task in memo else [(task, step(task))]
    answer = None
    while stack:
        current, steps = stack[-1]
        try:
            subtask = steps.send(answer)  # type: ignore[arg-type]  # None starts a generator
        except StopIteration as finished:
            answer = memo[current] = finished.value
            stack.pop()
        else:
            answer = memo.get(subtask)
            if subtask not in memo:
                stack.append((subtask, step(subtask)))
    return memo[task]


def rebuild(node: Expr, args: Sequence[Expr]) -> Expr:
    """The node on other operands, folded."""
    return node if tuple(args) == node.args else fold(node.with_args(args))


def convert(root: Expr, rule: Callable[[Expr, list[Expr]], Expr], memo: dict[Expr, Expr] | None = None) -> Expr:
    """Rebuilds bottom-up. `rule` is given each original node and its converted operands."""
    memo = {} if memo is None else memo
    for node in postorder([root], memo.__contains__):
        memo[node] = rule(node, [memo[arg] for arg in node.args])
    return memo[root]


def rewrite(root: Expr, rule: Callable[[Expr], Expr], memo: dict[Expr, Expr] | None = None) -> Expr:
    """Rebuilds bottom-up, for rules that keep types. `rule` is given each node once rebuilt."""
    return convert(root, lambda node, args: rule(rebuild(node, args)), memo)


def substitute(root: Expr, replacements: Mapping[Expr, Expr] | Mapping[Var, Expr]) -> Expr:
    return convert(root, rebuild, dict(replacements.items()))


def variables(*roots: Expr) -> list[Var]:
    return [node for node in postorder(roots) if isinstance(node, Var)]


def loads(*roots: Expr) -> list[Load]:
    return [node for node in postorder(roots) if isinstance(node, Load)]


def mentions(root: Expr, nodes: Container[Expr]) -> bool:
    if root.height > _SHALLOW:
        return any(map(nodes.__contains__, postorder([root])))
    if "below" not in root.memo:
        root.memo["below"] = tuple(postorder(root.args))
    return root in nodes or any(map(nodes.__contains__, root.memo["below"]))


def statements(body: Body) -> Iterator[Stmt]:
    """Every statement, nested ones included, in program order."""
    stack = list(reversed(body))
    while stack:
        stmt = stack.pop()
        yield stmt
        stack.extend(reversed(inner_statements(stmt)))


def own_expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that a statement evaluates itself, without those of nested statements."""
    match stmt:
        case For():
            return stmt.start, stmt.stop
        case If() | While():
            return (stmt.condition,)
        case Evaluate():
            return (stmt.expr,)
        case Atomic():
            return (*stmt.indices, stmt.value, *([stmt.expected] if stmt.expected else []))
        case Allocate() if stmt.offset:
            return (stmt.offset,)
        case Let():
            return (stmt.value,)
        case Store():
            return (*stmt.indices, stmt.value)
        case ThreadReduce() | Prefetch():
            return stmt.indices
    return ()


def expressions(body: Body) -> list[Expr]:
    return [expr for stmt in statements(body) for expr in own_expressions(stmt)]


def with_expressions(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """The statement with `change` applied to each of its `own_expressions`."""
    match stmt:
        case For():
            return For(stmt.var, change(stmt.start), change(stmt.stop), stmt.body, stmt.kind, stmt.origin, stmt.is_tile)
        case If():
            return If(change(stmt.condition), stmt.body, stmt.otherwise)
        case Let():
            return Let(stmt.var, change(stmt.value))
        case Store():
            return Store(stmt.buffer, tuple(map(change, stmt.indices)), change(stmt.value), stmt.origin)
        case ThreadReduce() | Prefetch():
            return replace(stmt, indices=tuple(map(change, stmt.indices)))
        case While():
            return replace(stmt, condition=change(stmt.condition))
        case Evaluate():
            return replace(stmt, expr=change(stmt.expr))
        case Atomic():
            indices, expected = tuple(map(change, stmt.indices)), stmt.expected and change(stmt.expected)
            return replace(stmt, indices=indices, value=change(stmt.value), expected=expected)
        case Allocate() if stmt.offset:
            return replace(stmt, offset=change(stmt.offset))
    return stmt


def with_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    """The statement with `change` applied to each body directly inside it."""
    if isinstance(stmt, For):
        return For(stmt.var, stmt.start, stmt.stop, change(stmt.body), stmt.kind, stmt.origin, stmt.is_tile)
    if isinstance(stmt, If):
        return If(stmt.condition, change(stmt.body), change(stmt.otherwise))
    return replace(stmt, body=change(stmt.body)) if isinstance(stmt, Compound) else stmt


def inner_statements(stmt: Stmt) -> Body:
    """Those directly inside a statement."""
    if isinstance(stmt, If):
        return (*stmt.body, *stmt.otherwise)
    return stmt.body if isinstance(stmt, Compound) else ()


def bound_variable(stmt: Stmt) -> Var | None:
    return stmt.var if isinstance(stmt, For | Let) else stmt.result if isinstance(stmt, Atomic) else None


def with_bound_variable(stmt: Stmt, change: Callable[[Var], Var]) -> Stmt:
    if isinstance(stmt, For | Let):
        return replace(stmt, var=change(stmt.var))
    return replace(stmt, result=change(stmt.result)) if isinstance(stmt, Atomic) and stmt.result else stmt


def map_statements(body: Body, change: Callable[[Stmt], Iterable[Stmt]]) -> Body:
    """Replaces each statement, innermost first, by those that `change` gives for it."""
    changed: list[Stmt] = []
    for stmt in body:
        changed.extend(change(with_bodies(stmt, lambda inner: map_statements(inner, change))))
    return tuple(changed)


def map_expressions(body: Body, change: Callable[[Expr], Expr]) -> Body:
    return map_statements(body, lambda stmt: [with_expressions(stmt, change)])


def substitute_in(body: Body, replacements: Mapping[Expr, Expr] | Mapping[Var, Expr]) -> Body:
    memo: dict[Expr, Expr] = dict(replacements.items())
    return map_expressions(body, lambda expr: convert(expr, rebuild, memo))


def relocate(
    body: Body, moved: Mapping[Buffer, Buffer], address: Callable[[Buffer, Sequence[Expr]], Sequence[Expr]]
) -> Body:
    """Moves buffers to other storage. `address` turns an old buffer's indices into the new one's."""
    memo: dict[Expr, Expr] = {}

    def move_load(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in moved:
            return Load(moved[node.buffer], address(node.buffer, node.args))
        if isinstance(node, Address) and node.buffer in moved:
            return Address(moved[node.buffer], address(node.buffer, node.args), node.is_writable)
        return node

    def move(stmt: Stmt) -> list[Stmt]:
        stmt = with_expressions(stmt, lambda expr: rewrite(expr, move_load, memo))
        if isinstance(stmt, Access) and stmt.buffer in moved:
            return [replace(stmt, buffer=moved[stmt.buffer], indices=tuple(address(stmt.buffer, stmt.indices)))]
        if isinstance(stmt, Allocate) and stmt.buffer in moved:
            target = moved[stmt.buffer]
            return [] if target.scope == "global" else [replace(stmt, buffer=target)]
        return [stmt]

    return map_statements(body, move)


def allocations(body: Body) -> list[Allocate]:
    """One declaration of each buffer, although copies of a body may hold several."""
    return list({stmt.buffer: stmt for stmt in statements(body) if isinstance(stmt, Allocate)}.values())


def written_buffers(body: Body) -> list[Buffer]:
    stored = [stmt.buffer for stmt in statements(body) if isinstance(stmt, Store | Atomic)]
    calls = [expr for expr in expressions(body) if not expr.is_pure]
    lent = [node.buffer for node in postorder(calls) if isinstance(node, Address) and node.is_writable]
    return list(dict.fromkeys([*stored, *lent]))


def used_buffers(body: Body) -> list[Buffer]:
    read = [node.buffer for node in postorder(expressions(body)) if isinstance(node, Load | Address)]
    return list(dict.fromkeys([*read, *(stmt.buffer for stmt in statements(body) if isinstance(stmt, Access))]))


def synchronizes(body: Body) -> bool:
    """Whether threads wait for each other inside, so that all of a block must take the same path there."""
    waits = any(isinstance(stmt, Barrier | ThreadReduce) for stmt in statements(body))
    return waits or any(is_op(node, *SHUFFLES) or takes_whole_warp(node) for node in postorder(expressions(body)))


def nesting(body: Body) -> int:
    """How many loops and branches are around the deepest statement. An `else if` adds none."""
    deepest, pending = 0, [(stmt, 0) for stmt in body]
    while pending:
        stmt, depth = pending.pop()
        deepest = max(deepest, depth)
        is_chain = isinstance(stmt, If) and len(stmt.otherwise) == 1 and isinstance(stmt.otherwise[0], If)
        inner = inner_statements(stmt)
        pending += [(each, depth if is_chain and each is inner[-1] else depth + 1) for each in inner]
    return deepest
