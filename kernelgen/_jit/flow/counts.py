"""The parameters of a function that say how often a loop runs. An int that is passed to one is not compiled in.

This is a guess from the source, which costs only time if it is wrong: whatever needs the number still gets it.
"""

from __future__ import annotations

import ast
import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from kernelgen._jit.flow.liveness import bound_by, parameters_of, read_by
from kernelgen._jit.flow.source import source_of
from kernelgen._jit.state import contents_of

_DEEPEST = 6


def counts_of(function: Any, depth: int = _DEEPEST) -> dict[str, bool]:
    """With each, whether that loop's index picks elements."""
    owner = None
    while True:
        owner = function.__self__ if isinstance(function, MethodType) else owner
        if isinstance(function, MethodType | functools.partial):
            function = function.__func__ if isinstance(function, MethodType) else function.func
        elif inner := inspect.getattr_static(function, "__wrapped__", None):
            function = inner
        elif not isinstance(function, FunctionType | type) and isinstance(type(function).__call__, FunctionType):
            owner, function = function, type(function).__call__
        else:
            break
    is_a_librarys = str(getattr(function, "__module__", "")).partition(".")[0] in ("kernelgen", "numpy")
    if not isinstance(function, FunctionType) or is_a_librarys or not depth or not (source := source_of(function)):
        return {}
    nodes, parameters, found = list(ast.walk(source.node)), parameters_of(source.node.args), dict[str, bool]()
    cells = zip(function.__code__.co_freevars, map(contents_of, function.__closure__ or ()), strict=True)
    scope = {**function.__globals__, **dict(cells), **dict.fromkeys(parameters), **dict.fromkeys(parameters[:1], owner)}
    indices = read_by(*(node.slice for node in nodes if isinstance(node, ast.Subscript)))

    def note(names: frozenset[str], picks: bool) -> None:
        found.update({name: picks or found.get(name, False) for name in names})

    for node in nodes:
        if isinstance(node, ast.For | ast.comprehension) and isinstance(node.iter, ast.Call):
            note(read_by(*node.iter.args), not indices.isdisjoint(bound_by([node.target])))
        elif isinstance(node, ast.While):
            tests = [each.test for each in ast.walk(node) if isinstance(each, ast.If) and _ends_a_loop(each)]
            note(read_by(node.test, *tests), not indices.isdisjoint(read_by(node.test)))
        elif isinstance(node, ast.Call) and callable(helper := _named(node.func, scope)) and helper is not function:
            counts = counts_of(helper, depth - 1)
            given = dict(zip(inspect.signature(helper).parameters if counts else (), node.args, strict=False))
            given |= {str(each.arg): each.value for each in node.keywords}
            for name in counts.keys() & given.keys():
                note(read_by(given[name]), counts[name])
    for node in reversed(nodes):
        if isinstance(node, ast.Assign) and (names := bound_by(node.targets) & found.keys()):
            note(read_by(node.value), any(found[name] for name in names))
    return {name: found[name] for name in parameters if name in found}


def _ends_a_loop(test: ast.If) -> bool:
    return any(isinstance(each, ast.Break | ast.Return | ast.Raise) for each in test.body)


def _named(node: ast.expr, scope: dict[str, Any]) -> Any:
    """What a name or an attribute stands for, if no code need run to tell."""
    if isinstance(node, ast.Attribute) and (owner := _named(node.value, scope)) is not None:
        found = inspect.getattr_static(owner, node.attr, None)
        is_a_method = callable(found) and not inspect.ismodule(owner) and hasattr(type(owner), node.attr)
        return MethodType(found, owner) if is_a_method else found
    return scope.get(node.id) if isinstance(node, ast.Name) else None
