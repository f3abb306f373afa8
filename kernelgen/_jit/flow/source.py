"""The syntax tree of a function, if its source can be had and is still what was compiled."""

from __future__ import annotations
import __future__

import ast
import bisect
import copy
import dis
import functools
import linecache
import warnings
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

FunctionNode = ast.FunctionDef | ast.Lambda

# The compiler's choice of these depends on code outside the function.
_IMMATERIAL = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_JUMPS = frozenset(dis.hasjrel)


class FunctionSource(NamedTuple):
    node: FunctionNode
    # The class around it, whose name is a part of its private names.
    owner: str
    code: CodeType

    def compiled(self, node: FunctionNode, given: Sequence[str] = ()) -> CodeType:
        """Another function in its place, which may also use the `given` names as variables of an outer function."""
        free, bare = (*self.code.co_freevars, *given), copy.copy(node)
        bare.args = copy.deepcopy(node.args)
        bare.args.defaults, bare.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        vars(bare).update(decorator_list=[], type_params=[])
        module: Any = ast.parse(f"def outer():\n global {self.owner}\n class {self.owner}: pass")
        outer = module.body[0]
        outer.args.args = [ast.arg(name) for name in free]
        outer.body[-1].body = [ast.Expr(bare) if isinstance(bare, ast.Lambda) else bare]
        del outer.body[: self.owner in free]
        flags = self.code.co_flags & __future__.annotations.compiler_flag
        with warnings.catch_warnings(action="ignore"):  # the user has had them once
            code: CodeType = compile(ast.fix_missing_locations(module), self.code.co_filename, "exec", flags, True)
        for _ in ("outer", "class", "function"):
            code = [each for each in code.co_consts if isinstance(each, CodeType)][-1]
        return code


def source_of(function: FunctionType) -> FunctionSource | None:
    code = function.__code__
    for _ in ("as it was read", "as it is now"):
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        for node, owner in _definitions(text).get((code.co_name, code.co_firstlineno), ()):
            if _is_current(found := FunctionSource(node, owner, code)):
                return found
        linecache.checkcache(code.co_filename)
    return None


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], list[tuple[FunctionNode, str]]]:
    """By name and first line."""
    found: dict[tuple[str, int], list[tuple[FunctionNode, str]]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):
            pending: list[tuple[ast.AST, str]] = [(ast.parse(text), "_")]
    except (SyntaxError, ValueError):
        return found
    for node, owner in pending:
        if isinstance(node, FunctionNode):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault((getattr(node, "name", "<lambda>"), first), []).append((node, owner))
        inner = node.name if isinstance(node, ast.ClassDef) else owner
        pending += [(child, inner) for child in ast.iter_child_nodes(node)]
    return found


def _is_current(source: FunctionSource) -> bool:
    try:
        again = source.compiled(source.node)
    except SyntaxError:
        return False
    # A test runner rewrites assertions, with variables that no source could name.
    asserts = [each for each in ast.walk(source.node) if isinstance(each, ast.Assert)]
    is_instrumented = asserts and any(name.startswith("@") for each in _nested(source.code) for name in each.co_names)
    lines = {k for each in asserts if is_instrumented for k in range(each.lineno, (each.end_lineno or 0) + 1)}
    return _outline(again, lines) == _outline(source.code, lines)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _outline(code: CodeType, skipped: Collection[int]) -> list[Any]:
    steps = [
        step
        for step in dis.get_instructions(code)
        if step.opname not in _IMMATERIAL and not (step.positions and step.positions.lineno in skipped)
    ]
    offsets = [step.offset for step in steps]

    def operand(step: dis.Instruction) -> object:
        if isinstance(value := step.argval, CodeType):
            return _outline(value, skipped)
        if step.opcode in _JUMPS:
            return bisect.bisect_left(offsets, value)
        return value if isinstance(value, frozenset) else repr(value)

    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [parameters, *((step.opname.replace("METHOD", "ATTR"), operand(step)) for step in steps)]
