"""Rewrites a function so that its control flow goes through `runtime`.

Each block becomes a nested function that shares the variables, and that returns None or how it has jumped:

    for i in range(n):                      def block(item):
        if x[i] > 0:                            nonlocal i, total
            total += x[i]                       i = item
                                                def then(): ...
                                                flow.if_(x[i] > 0, then, None, site)
                                            flow.for_(flow.iterable(range)(n), block, None, site)

Nested functions are left as they are. Like any other, one is rewritten when it is called.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from kernelgen._core.cache import MemoryCache
from kernelgen._core.origin import Origin
from kernelgen._jit.flow.liveness import (
    NOTHING,
    Liveness,
    Names,
    blocks_of,
    bound_by,
    jumps_of,
    own_nodes,
    parameters_of,
)
from kernelgen._jit.flow.source import FunctionSource, source_of

_FLOW, _SITES, _BLOCK, _ITEM = "<flow>", "<sites>", "<block ", "<item>"

# These see the frame that calls them.
_SEE_VARIABLES = {"locals", "vars", "dir", "eval", "exec"}
# These have no effect, and `identity` looks for them in the bytecode.
_ASKING = {"type", "callable", "hasattr", "getattr", "isinstance", "id", "super"}
_FOLDS = {"sum", "min", "max", "any", "all"}


@dataclass(frozen=True, eq=False)
class FlowSite:
    """A loop or a branch in the source, and what it does with the function's variables."""

    origin: Origin
    assigned: Names = NOTHING
    # Those that may be read after it, and by a later pass of a loop.
    live: Names = NOTHING
    carried: Names = NOTHING
    # Those that it binds by more than `+=` and its kin, and those whose elements it stores to.
    rebound: Names = NOTHING
    stored: Names = NOTHING
    # Those that some path reads before it binds them. Each read is checked.
    unsure: Names = NOTHING
    # A name for a loop's index.
    index: str = "step"


_rewritings: MemoryCache[list[tuple[CodeType, list[FlowSite]] | None]] = MemoryCache(4096)


def running_on(runtime: object, function: FunctionType) -> FunctionType | None:
    """None if the function's source cannot be had, or if blocks would change its meaning."""
    code = function.__code__
    key = code, code.co_filename  # code from two files can be equal
    [found] = _rewritings.get(key) or _rewritings.put(key, [(source := source_of(function)) and _rewritten(source)])
    if found is None:
        return None
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells |= {_FLOW: CellType(runtime), _SITES: CellType(found[1])}
    closure = tuple(cells[name] for name in found[0].co_freevars)
    new = FunctionType(found[0], function.__globals__, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _rewritten(source: FunctionSource) -> tuple[CodeType, list[FlowSite]] | None:
    node: Any = copy.deepcopy(source.node)
    body = [ast.copy_location(ast.Return(node.body), node.body)] if isinstance(node, ast.Lambda) else node.body
    if not all(map(_can_be_moved, own_nodes(body))):
        return None
    rewriter = _Rewriter(_normalised([*body, _at(body[-1], ast.Return(None))]), parameters_of(node.args), source.code)
    function = _at(node, ast.FunctionDef("function", node.args, rewriter.body(), []))
    return _renamed(source.compiled(function, [_FLOW, _SITES]), source.code), rewriter.sites


def _can_be_moved(node: ast.AST) -> bool:
    match node:
        case ast.Yield() | ast.YieldFrom() | ast.Await():
            return False
        case ast.MatchSingleton(bool()):
            return False
        case ast.Call(ast.Name(name)):
            return name not in _SEE_VARIABLES
        case ast.Name(name):
            return not name.startswith("__") or name.endswith("__")
        case ast.Try(body, _, orelse, last) | ast.TryStar(body, _, orelse, last):
            return not jumps_of([*(body if orelse else ()), *last]) - {ast.Raise}
    return True


def _renamed(code: CodeType, like: CodeType) -> CodeType:
    """Tracebacks call each block by its function's name."""
    inner = [
        _renamed(x, like) if isinstance(x, CodeType) and x.co_name.startswith(_BLOCK) else x for x in code.co_consts
    ]
    return code.replace(co_name=like.co_name, co_qualname=like.co_qualname, co_consts=tuple(inner))


def _at(place: Any, node: Any) -> Any:
    """Puts a new node at the start of another, which may have many lines."""
    node.lineno = node.end_lineno = place.lineno
    node.col_offset = node.end_col_offset = place.col_offset
    return node


def _name(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _flow(place: ast.AST, function: str, *args: ast.expr) -> Any:
    return _at(place, ast.Call(ast.Attribute(_name(_FLOW), function, ast.Load()), list(args), []))


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _lazy(value: ast.expr, *names: str) -> ast.expr:
    return _at(value, ast.Lambda(_parameters(*names), value))  # type: ignore[no-any-return]


def _binds(*values: ast.AST) -> bool:
    """Whether some expressions have `:=`, which a lambda would keep to itself."""
    return bool(bound_by(values))


def _may_be_traced(node: ast.expr) -> bool:
    return type(node.value) is bool if isinstance(node, ast.Constant) else getattr(node, "attr", "") != "dtype"


def _always_jumps(body: Sequence[ast.stmt]) -> bool:
    if body and isinstance(last := body[-1], ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return bool(body) and isinstance(body[-1], ast.Break | ast.Continue | ast.Return | ast.Raise)


def _normalised(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """With no `assert` or annotation, and with what follows `if c: return` as its `else`, which needs no flag."""
    done: list[ast.stmt] = []
    for position, stmt in enumerate(body):
        match stmt:
            case ast.Assert(test, message) if __debug__:
                error = _flow(stmt, "Failure", *filter(None, [message]))
                stmt = _at(stmt, _Assert(test, [], [ast.copy_location(ast.Raise(error, None), stmt)]))
            case ast.AnnAssign(target, _, value):
                stmt = ast.copy_location(ast.Assign([target], value) if value else ast.Pass(), stmt)
        done.append(stmt)
        arms = [arm for arm in blocks_of(stmt) if not _always_jumps(arm)] if isinstance(stmt, ast.If) else []
        if takes_rest := len(arms) == 1:
            arms[0] += body[position + 1 :]
        for block in blocks_of(stmt):
            block[:] = _normalised(block)
        if takes_rest or _always_jumps(done):
            break
    return done


class _Rewriter:
    def __init__(self, body: list[ast.stmt], parameters: Sequence[str], code: CodeType) -> None:
        self._body, self._file, self._liveness = body, code.co_filename, Liveness(body)
        self._globals = Names(x for each in own_nodes(body) if isinstance(each, ast.Global) for x in each.names)
        self._shared = bound_by(body) & Names(code.co_freevars)
        self._locals = bound_by(body) - self._globals - self._shared
        self._unsure = self._locals & self._liveness.at_entry - Names(parameters)
        self._expressions = _Expressions(self._unsure, parameters[:1] if "__class__" in code.co_freevars else [])
        self.sites: list[FlowSite] = []
        self._blocks = 0

    def body(self) -> list[ast.stmt]:
        # Nothing reaches the last statement. It makes the variables the function's own, for its blocks to share.
        own = [ast.Name(name, ast.Store()) for name in sorted(self._locals)]
        declared = [ast.Assign([ast.Tuple(own, ast.Store())], ast.Tuple([], ast.Load()))]  # type: ignore[arg-type]
        return [*self._declarations(self._shared), *self._statements(self._body, is_outermost=True), *declared]

    def _declarations(self, shared: Names) -> list[ast.stmt]:
        return [kind(sorted(names)) for kind, names in ((ast.Global, self._globals), (ast.Nonlocal, shared)) if names]

    def _site(self, place: ast.stmt, nodes: Sequence[ast.AST], live: Names, carried: Names = NOTHING) -> ast.expr:
        assigned, stored = bound_by(nodes) & self._locals, set[str]()
        for node in own_nodes(nodes):
            if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                while isinstance(node, ast.Subscript):
                    node = node.value
                stored.update([node.id] if isinstance(node, ast.Name) else [])
        origin, rebound = (
            Origin(self._file, place.lineno, type(place).__name__.lower().strip("_")),
            bound_by(nodes, True),
        )
        stored |= assigned - rebound
        index = getattr(getattr(place, "target", None), "id", "").strip("_") or "step"
        self.sites.append(FlowSite(origin, assigned, live, carried, rebound, Names(stored), self._unsure, index))
        return ast.Subscript(_name(_SITES), ast.Constant(len(self.sites) - 1), ast.Load())

    def _statements(
        self, body: Sequence[ast.stmt], is_outermost: bool = False, is_guarded: bool = False
    ) -> list[ast.stmt]:
        """Within `try` or `with` they are guarded, and an exception is no jump."""
        done: list[ast.stmt] = []

        def block(nodes: Sequence[ast.stmt], *parameters: str, is_made: bool = False) -> ast.expr:
            """Defines a function, and gives its name."""
            if not nodes:
                return ast.Constant(None)
            self._blocks += 1
            name, declarations = f"{_BLOCK}{self._blocks}>", self._declarations(bound_by(nodes) - self._globals)
            made = self._simple(nodes[0], False) if is_made else self._statements(nodes, is_guarded=is_guarded)
            done.append(_at(stmt, ast.FunctionDef(name, _parameters(*parameters), [*declarations, *made], [])))
            return _name(name)

        for position, stmt in enumerate(body):
            jumps, rest = jumps_of([stmt]) - ({ast.Raise} if is_guarded else set()), body[position + 1 :]
            if isinstance(stmt, ast.If | ast.For | ast.While):
                call = self._control(stmt, block)
            elif jumps and blocks_of(stmt):
                call = _at(stmt, ast.Call(block([stmt], is_made=True), [], []))
            else:
                done += self._simple(stmt, is_outermost)
                continue
            if not jumps:
                done.append(_at(stmt, ast.Expr(call)))
                continue
            if rest:
                site = self._site(stmt, rest, self._liveness.after_rest[stmt])
                call = _flow(stmt, "unless_jumped", call, block(rest), site)
            return [*done, _at(stmt, ast.Return(_flow(stmt, "result", call) if is_outermost else call))]
        return done

    def _control(self, stmt: ast.If | ast.For | ast.While, block: Any) -> Any:
        live, visit = self._liveness.after[stmt], self._expressions
        if isinstance(stmt, ast.If):
            site = self._site(stmt, [*stmt.body, *stmt.orelse], live)
            return _flow(stmt, "if_", visit.test(stmt.test), block(stmt.body), block(stmt.orelse), site)
        first = stmt.target if isinstance(stmt, ast.For) else stmt.test
        site = self._site(stmt, [first, *stmt.body], live, self._liveness.at_start[stmt])
        ending = [self._site(stmt, stmt.orelse, live), block(stmt.orelse)][::-1] if stmt.orelse else []
        if isinstance(stmt, ast.For):
            body = block([_at(stmt, ast.Assign([first], _name(_ITEM))), *stmt.body], _ITEM)
            return _flow(stmt, "for_", visit.iterable(stmt.iter), body, site, *ending)
        return _flow(stmt, "while_", block([_at(first, _WhileTest(first))]), block(stmt.body), site, *ending)

    def _simple(self, stmt: ast.stmt, is_outermost: bool) -> list[ast.stmt]:
        visit = self._expressions.visit
        match stmt:
            case ast.Global() | ast.Nonlocal():
                return [_at(stmt, ast.Pass())]
            case _WhileTest(value):
                return [_at(stmt, ast.Return(self._expressions.test(value)))]
            case ast.Break() | ast.Continue():
                return [_at(stmt, ast.Return(ast.Attribute(_name(_FLOW), type(stmt).__name__.upper(), ast.Load())))]
            case ast.Return(value) if not is_outermost:
                return [_at(stmt, ast.Return(_flow(stmt, "returning", visit(value or ast.Constant(None)))))]
            case ast.Raise():
                return [_at(stmt, ast.With([ast.withitem(_flow(stmt, "raising"))], [visit(stmt)]))]
            case ast.AugAssign(ast.Name(name)) if name in self._unsure:
                return [_at(stmt, ast.Assign([stmt.target], visit(_at(stmt, _name(name))))), *self._noted(stmt)]
        return self._noted(stmt, is_outermost)

    def _noted(self, stmt: Any, is_outermost: bool = False) -> list[ast.stmt]:
        """A statement, after calls that tell what it is about to change."""
        blocks = blocks_of(stmt)
        made = [self._statements(each, is_outermost, is_guarded=True) for each in blocks]
        for each in blocks:
            each.clear()
        notes = [
            _flow(stmt, "rebinding", _lazy(_at(stmt, _name(name)))) for name in sorted(bound_by([stmt]) & self._shared)
        ]
        notes += [_flow(stmt, "changing_a_global")] if bound_by([stmt]) & self._globals else []
        if isinstance(stmt, ast.AugAssign) and isinstance(stmt.target, ast.Name):
            notes.append(_flow(stmt, "augmenting", _name(stmt.target.id)))
        stmt = self._expressions.visit(stmt)
        for each, statements in zip(blocks_of(stmt), made, strict=True):
            each += statements
        return [*(_at(stmt, ast.Expr(note)) for note in notes), stmt]


class _Assert(ast.If):
    """An assertion, as a test."""


class _WhileTest(ast.Expr):
    """The condition of `while`, as a block."""


class _Expressions(ast.NodeTransformer):
    def __init__(self, unsure: Names, instance: Sequence[str]) -> None:
        self._unsure, self._instance = unsure, instance

    def test(self, node: ast.expr) -> Any:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and not _binds(*node.values[1:]):
            return self._joined(node, [_flow(each, "truth", self.test(each)) for each in node.values])
        return self.visit(node)

    def iterable(self, node: ast.expr) -> Any:
        """What a loop runs over. It may have a symbolic length."""
        if not isinstance(node, ast.Call) or (isinstance(node.func, ast.Name) and node.func.id in _ASKING):
            return self.visit(node)
        function = _flow(node, "iterable", self.visit(node.func))
        call = ast.Call(function, list(map(self.iterable, node.args)), list(map(self.visit, node.keywords)))
        return ast.copy_location(call, node)

    def _joined(self, node: ast.BoolOp, values: Sequence[ast.expr]) -> Any:
        result = values[-1]
        for value in reversed(values[:-1]):
            result = _flow(value, "and_" if isinstance(node.op, ast.And) else "or_", value, _lazy(result))
        return result

    def _left_alone(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_MatchValue = _left_alone

    def visit_Name(self, node: ast.Name) -> Any:
        return _flow(node, "bound", node) if node.id in self._unsure and isinstance(node.ctx, ast.Load) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        self.generic_visit(node)
        return node if _binds(*node.values[1:]) else self._joined(node, node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return (
            _flow(node, "not_", self.test(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)
        )

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _binds(node.body, node.orelse):
            return self.generic_visit(node)
        return _flow(node, "choice", self.test(node.test), _lazy(self.visit(node.body)), _lazy(self.visit(node.orelse)))

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        return node if _binds(*node.comparators) else self._chain(node, node.left, node.ops, node.comparators)

    def _chain(self, node: ast.Compare, left: ast.expr, ops: list[ast.cmpop], rights: list[ast.expr]) -> Any:
        if len(ops) > 1:
            names = [f"<operand {len(ops) + k}>" for k in (1, 0)]
            a, b = (_at(node, _name(name)) for name in names)
            first, rest = self._chain(node, a, ops[:1], [b]), self._chain(node, b, ops[1:], rights[1:])
            return _at(node, ast.Call(_lazy(_flow(node, "and_", first, _lazy(rest)), *names), [left, rights[0]], []))
        if isinstance(ops[0], ast.In | ast.NotIn):
            found = _flow(node, "contains", left, rights[0])
            return found if isinstance(ops[0], ast.In) else _flow(node, "not_", found)
        if isinstance(ops[0], ast.Eq | ast.NotEq) and ast.Tuple in (type(left), type(rights[0])):
            return _flow(node, "compared", left, rights[0], ast.Constant(isinstance(ops[0], ast.Eq)))
        plain = ast.copy_location(ast.Compare(left, ops, rights), node)
        if isinstance(ops[0], ast.Is | ast.IsNot) and all(map(_may_be_traced, pair := [left, rights[0]])):
            # `identity` looks for the test of two variables in the bytecode.
            seen = [plain] if all(isinstance(each, ast.Name) for each in pair) else []
            found = _flow(node, "identical", *pair, *seen)
            return found if isinstance(ops[0], ast.Is) else _flow(node, "not_", found)
        return plain

    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(ast.Name("super"), [], []) if self._instance:
                node.args = [_name("__class__"), _name(self._instance[0])]
            case ast.Call(ast.Name("isinstance"), [value, classes], []) if not (
                _binds(classes) or isinstance(value, ast.Starred)
            ):
                name = value.id if isinstance(value, ast.Name) else _ITEM
                node.args = [_at(node, _name(name)), self.visit(classes)]
                return _flow(node, "over_cases", _lazy(node, name), self.visit(value))
            case ast.Call(
                ast.Name(name), [ast.GeneratorExp(term, [over]) | ast.ListComp(term, [over]) as whole, *more], []
            ) if name in _FOLDS and not _binds(whole) and not any(isinstance(x, ast.Starred) for x in more):
                items, over.iter = self.iterable(over.iter), _name(_ITEM)
                each = ast.comprehension(over.target, ast.List([_name(_ITEM)], ast.Load()), [], 0)
                kept = self.test(_at(node, ast.BoolOp(ast.And(), [*over.ifs, _at(node, ast.Constant(True))])))
                parts = [_at(node, ast.ListComp(part, [copy.deepcopy(each)])) for part in (self.visit(term), kept)]
                lazy = [_lazy(_at(node, ast.Subscript(part, ast.Constant(0), ast.Load())), _ITEM) for part in parts]
                is_list = ast.Constant(isinstance(whole, ast.ListComp))
                return _flow(node, "fold", node.func, is_list, items, *lazy, *map(self.visit, more))
        is_asking = isinstance(node.func, ast.Name) and node.func.id in _ASKING
        self.generic_visit(node)
        node.func = node.func if is_asking else _flow(node, "callee", node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _flow(node, "target", node.value)
        elif not isinstance(node.slice, ast.Constant):
            node.value = _flow(node, "table", node.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        node.value = node.value if isinstance(node.ctx, ast.Load) else _flow(node, "target", node.value)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        self.generic_visit(node)
        node.iter = _flow(node.iter, "consuming", node.iter)
        return node

    def _made(self, node: ast.expr) -> Any:
        is_list = not isinstance(node, ast.BinOp) or isinstance(node.left, ast.List) or isinstance(node.right, ast.List)
        self.generic_visit(node)
        return _flow(node, "made", node) if is_list and isinstance(getattr(node, "ctx", ast.Load()), ast.Load) else node

    visit_List = visit_Dict = visit_Set = visit_BinOp = _made
    visit_ListComp = visit_DictComp = visit_SetComp = visit_GeneratorExp = _made
