"""Which variables a function's statements bind, and which of them may still be read afterwards."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Names = frozenset[str]

NESTED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
NOTHING = Names()


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All but what is inside nested functions and classes, and the targets of comprehensions."""
    pending = list(roots)
    for node in pending:
        yield node
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, NESTED):
            pending += ast.iter_child_nodes(node)


def bound_by(roots: Iterable[ast.AST], but_augmented: bool = False) -> Names:
    found, skipped = set[str | None](), set[ast.AST]()
    for node in own_nodes(roots):
        if isinstance(node, ast.AugAssign) and but_augmented:
            skipped.add(node.target)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in skipped:
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*NESTED, ast.ExceptHandler, ast.pattern)):
            found.add(getattr(node, "name", None) or getattr(node, "rest", None))
    return Names(filter(None, found))


def read_by(*roots: ast.AST | None) -> Names:
    found, pending = set[str](), list(filter(None, roots))
    for node in pending:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.Nonlocal):
            found.update(node.names)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
        if own := _own_variables(node):
            first = [each.iter for each in getattr(node, "generators", ())[:1]]
            found |= read_by(*ast.iter_child_nodes(node)) - own | read_by(*first, getattr(node, "args", None))
        else:
            pending += ast.iter_child_nodes(node)
    return Names(found)


def parameters_of(arguments: ast.arguments) -> list[str]:
    every = *arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg
    return [each.arg for each in every if each]


def _own_variables(node: ast.AST) -> Names:
    if isinstance(node, ast.FunctionDef):
        shared = [name for each in own_nodes(node.body) if isinstance(each, ast.Nonlocal) for name in each.names]
        return bound_by(node.body).union(parameters_of(node.args)).difference(shared)
    if isinstance(node, ast.Lambda):
        return Names(parameters_of(node.args))
    return bound_by(each.target for each in getattr(node, "generators", ()))


class _Targets(NamedTuple):
    """What is live where a statement may jump to."""

    on_break: Names
    on_continue: Names
    anywhere: Names


class Liveness:
    def __init__(self, body: Sequence[ast.stmt]) -> None:
        # Where a statement ends or jumps to, where the statements that follow it do, and where a loop's body starts.
        self.after: dict[ast.stmt, Names] = {}
        self.after_rest: dict[ast.stmt, Names] = {}
        self.at_start: dict[ast.stmt, Names] = {}
        nodes = list(own_nodes(body))
        # One that is an argument is taken to run at once. If it does not, what it lacks is unbound, and never stale.
        arguments = {each for node in nodes if isinstance(node, ast.Call) for each in node.args}
        later = [node for node in nodes if isinstance(node, (*NESTED, ast.GeneratorExp)) and node not in arguments]
        self.at_entry = self._block(body, NOTHING, _Targets(NOTHING, NOTHING, read_by(*later)))

    def _block(self, body: Sequence[ast.stmt], end: Names, targets: _Targets) -> Names:
        live = end = end | targets.anywhere
        for stmt in reversed(body):
            self.after_rest[stmt] = end
            ways = jumps_of([stmt])
            jumped = (targets.on_break if ast.Break in ways else NOTHING) | (
                targets.on_continue if ast.Continue in ways else NOTHING
            )
            self.after[stmt], end = live | jumped, end | jumped
            live = self._statement(stmt, live, targets) | targets.anywhere
        return live

    def _statement(self, stmt: ast.stmt, live: Names, targets: _Targets) -> Names:
        match stmt:
            case ast.If(test, body, orelse):
                return read_by(test) | self._block(body, live, targets) | self._block(orelse, live, targets)
            case ast.For() | ast.While():
                return self._loop(stmt, live, targets)
            case ast.Break() | ast.Continue():
                return targets.on_break if isinstance(stmt, ast.Break) else targets.on_continue
            case ast.Return() | ast.Raise():
                return read_by(stmt)
            case ast.Assign(names):
                return live - bound_by(names) | read_by(stmt)
            case ast.With(items, body):
                return read_by(*items) | self._block(body, live, targets) | live - bound_by(body)
            case ast.Try() | ast.TryStar() | ast.Match():
                live |= read_by(stmt)
                for block in blocks_of(stmt):
                    self._block(block, live, targets._replace(anywhere=targets.anywhere | live))
                return live | (targets.on_break | targets.on_continue if jumps_of([stmt]) else NOTHING)
        return live | read_by(stmt)

    def _loop(self, loop: ast.For | ast.While, live: Names, targets: _Targets) -> Names:
        ending, start = self._block(loop.orelse, live, targets), NOTHING
        each_time = loop.target if isinstance(loop, ast.For) else loop.test
        bound = bound_by([loop.target]) if isinstance(loop, ast.For) else NOTHING
        for _ in ("to find what a pass reads", "to pass that on"):
            head = ending | start | read_by(each_time)
            start = self._block(loop.body, head, _Targets(live, head, targets.anywhere)) - (bound - targets.anywhere)
        self.at_start[loop] = start | (read_by(each_time) if isinstance(loop, ast.For) else NOTHING)
        self.after[loop] |= ending
        return head | (read_by(loop.iter) if isinstance(loop, ast.For) else NOTHING)


def blocks_of(stmt: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements directly inside one of the function's own."""
    owners = [] if isinstance(stmt, NESTED) else [stmt, *getattr(stmt, "handlers", ()), *getattr(stmt, "cases", ())]
    return [getattr(each, name) for each in owners for name in ("body", "orelse", "finalbody") if hasattr(each, name)]


def jumps_of(body: Iterable[ast.stmt]) -> set[type]:
    """The kinds of statement that may lead out of a block. An exception that passes `try` or `with` does not count."""
    found = set[type]()
    for stmt in body:
        if isinstance(stmt, ast.Break | ast.Continue | ast.Return | ast.Raise):
            found.add(type(stmt))
        elif isinstance(stmt, ast.For | ast.While):
            found |= jumps_of(stmt.body) - {ast.Break, ast.Continue} | jumps_of(stmt.orelse)
        else:
            inner = jumps_of(each for block in blocks_of(stmt) for each in block)
            found |= inner if isinstance(stmt, ast.If) else inner - {ast.Raise}
    return found
