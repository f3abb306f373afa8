"""`te.hybrid.script`: a Python function's statements, replayed on an `ir_builder`."""

from __future__ import annotations

import ast
import collections
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from kernelgen import te, tir
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.builder import Pointer
from kernelgen.errors import DefinitionError
from kernelgen.runtime import convert
from kernelgen.target import Target

_LOOP_KINDS = {"range": "serial", "parallel": "parallel", "vectorize": "vectorize", "unroll": "unroll"}
_TYPES = ["float16", "float32", "float64", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))]
_MATH = ("exp", "log", "power", "round", "sqrt", "tanh")

_EITHER_WAY = {
    "ceil_div": lambda a, b: (a + b - 1) // b,
    "const_range": range,
    "likely": lambda condition: condition,
    "max_num_threads": lambda allow_none=True: (Target.current(allow_none) or Target("opencl")).max_num_threads,
}
_ON_ARRAYS = {
    **_EITHER_WAY,
    **{name: getattr(np, name) for name in (*_MATH, *_TYPES)},
    **dict.fromkeys(_LOOP_KINDS, range),
    **dict.fromkeys(("allocate", "output_tensor"), lambda shape, dtype="float32", scope="": np.zeros(shape, dtype)),
    "bind": lambda tag, extent: range(extent),
    "popcount": np.bitwise_count,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_ON_TENSORS = {
    **_EITHER_WAY,
    **{name: getattr(te, name) for name in (*_MATH, "max", "min", "popcount", "rsqrt", "sigmoid")},
    **{name: functools.partial(tir.Cast, name) for name in _TYPES},
    **{"<And>": te.all, "<Or>": te.any, "<Not>": tir.Not, "<IfExp>": te.if_then_else},
}


def script(function: FunctionType) -> Callable[..., Any]:
    """Given tensors, the function defines an extern. Given NumPy arrays, it runs as Python."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if any(isinstance(arg, te.Tensor | tir.PrimExpr) for arg in args):
            return _Replay(function).define(args)
        names = function.__globals__ | _ON_ARRAYS
        return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)(*args)

    return call


@dataclass(eq=False)
class _HybridArray:
    pointer: Pointer
    shape: Sequence[Any]
    dtype: str
    buffer: tir.Buffer | None = None

    def __getitem__(self, index: Any) -> Any:
        return self.pointer[index]


class _Spelled(ast.NodeTransformer):
    """Turns what Python would test at once, such as `and`, into calls. No variable can have their names."""

    def _call(self, what: ast.AST, *operands: ast.expr) -> ast.expr:
        return ast.Call(ast.Name(f"<{type(what).__name__}>", ast.Load()), list(map(self.visit, operands)), [])

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        return self._call(node.op, *node.values)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return self._call(node, node.test, node.body, node.orelse)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return self._call(node.op, node.operand) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        pairs = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
        return self._call(ast.And(), *(ast.Compare(left, [op], [right]) for left, op, right in pairs))


class _Replay:
    def __init__(self, function: FunctionType) -> None:
        self._function, self._builder = function, tir.ir_builder.create()
        lines, first_line = inspect.getsourcelines(function)
        tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first_line - 1)
        definition = ast.fix_missing_locations(_Spelled().visit(tree)).body[0]
        self._body: list[ast.stmt] = definition.body
        stores = collections.Counter(
            node.id for node in ast.walk(definition) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        )
        stores.update(parameter.arg for parameter in definition.args.args)
        # These live in memory, and the others are only names for values.
        self._reassigned = {name for name, count in stores.items() if count > 1}
        makers = {"allocate": self._allocate, "output_tensor": self._output}
        self._outer = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals) | _ON_TENSORS | makers
        self._names: dict[str, Any] = {}

    def define(self, args: Sequence[Any]) -> Any:
        given = inspect.signature(self._function).bind(*args)
        given.apply_defaults()
        tensors = {name: arg for name, arg in given.arguments.items() if isinstance(arg, te.Tensor)}
        inputs = {name: self._output(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        self._names = dict(inputs)
        for name, arg in given.arguments.items():
            if name in self._reassigned and name not in inputs:
                self._assign(ast.Name(name), arg)
            self._names.setdefault(name, arg)
        *statements, last = self._body
        for statement in statements:
            self._run(statement)
        returned = self._value(last.value) if isinstance(last, ast.Return) and last.value else None
        outputs: Sequence[Any] = returned if isinstance(returned, tuple | list) else [returned]
        if not all(isinstance(each, _HybridArray) and each.buffer and each not in inputs.values() for each in outputs):
            raise self._refuse(last, "A hybrid function ends by returning its output_tensors.")
        return te.extern(
            [list(output.shape) for output in outputs],
            list(tensors.values()),
            lambda *_: self._builder.get(),
            self._function.__name__,
            in_buffers=[memory.buffer for memory in inputs.values()],
            out_buffers=[memory.buffer for memory in outputs],
        )

    def _output(self, shape: Sequence[Any], dtype: str = "float32") -> _HybridArray:
        buffer = tir.decl_buffer(shape, dtype)
        return _HybridArray(self._builder.buffer_ptr(buffer), buffer.shape, buffer.dtype, buffer)

    def _allocate(self, shape: Sequence[Any], dtype: str = "float32", scope: str = "global") -> _HybridArray:
        return _HybridArray(
            self._builder.allocate(dtype, shape, scope=None if scope == "global" else scope), shape, dtype
        )

    def _value(self, node: ast.expr) -> Any:
        values = {name: value[0] if isinstance(value, Pointer) else value for name, value in self._names.items()}
        expression = ast.fix_missing_locations(ast.Expression(node))
        return eval(compile(expression, self._function.__code__.co_filename, "eval"), self._outer | values)

    def _run(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, op, value):
                current = ast.increment_lineno(ast.parse(ast.unparse(target), mode="eval").body, node.lineno - 1)
                self._assign(target, self._value(ast.BinOp(current, op, value)))
            case ast.For(ast.Name(name), ast.Call(ast.Name(kind), args, []), body, []):
                for index in self._iterations(node, name, kind, list(map(self._value, args))):
                    self._block(body, {name: index})
            case ast.While(test, body, []):
                with self._builder.while_loop(self._value(test)):
                    self._block(body)
            case ast.If(test, body, orelse):
                self._branch(convert(self._value(test)), body, orelse)
            case ast.Assert(test):
                if not self._value(test):
                    raise self._refuse(node, "This assertion fails.")
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case _:
                raise self._refuse(node, "A hybrid function has only assignments, for, while, if and a last return.")

    def _block(self, body: Sequence[ast.stmt], bound: dict[str, Any] | None = None) -> None:
        outside, self._names = self._names, self._names | (bound or {})
        for statement in body:
            self._run(statement)
        self._names = outside

    def _branch(self, test: Any, body: Sequence[ast.stmt], orelse: Sequence[ast.stmt]) -> None:
        if hasattr(test, "value"):  # the other side need not be valid, and this one may declare names
            for statement in body if test else orelse:
                self._run(statement)
            return
        with self._builder.if_scope(test):
            self._block(body)
        with self._builder.else_scope():
            self._block(orelse)

    def _iterations(self, node: ast.stmt, name: str, kind: str, args: list[Any]) -> Iterator[Any]:
        """Each index for which the body is replayed, while the builder is inside the loop."""
        if kind == "const_range":
            yield from range(*args)
        elif kind == "bind":
            with self._builder.new_scope():
                self._builder.scope_attr(axis := te.thread_axis(args[0]), "thread_extent", args[1])
                yield axis.var
        elif kind in _LOOP_KINDS and len(args) in (1, 2):
            start, stop = [0, *args][-2:]
            with self._builder.for_range(start, stop, name=name, kind=_LOOP_KINDS[kind]) as index:
                yield index
        else:
            raise self._refuse(node, f"A loop is over bind, const_range or {', '.join(_LOOP_KINDS)}, with no step.")

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Tuple(targets):
                # Every value is read before any is stored.
                for each, part in zip(targets, [self._now("part", part) for part in value], strict=True):
                    self._assign(each, part)
            case ast.Subscript(memory, index):
                self._value(memory).pointer[self._value(index)] = value
            case ast.Name(name) if name in self._reassigned and isinstance(convert(value), tir.PrimExpr):
                if not isinstance(self._names.get(name), Pointer):
                    self._names[name] = self._builder.allocate(convert(value).dtype, 1, name, "local")
                self._names[name][0] = value
            case ast.Name(name):
                self._names[name] = self._now(name, value)
            case _:
                raise self._refuse(target, "Only a name or an element can be assigned.")

    def _now(self, name: str, value: Any) -> Any:
        return self._builder.let(name, value) if isinstance(value, tir.PrimExpr) else value

    def _refuse(self, node: ast.stmt | ast.expr, rule: str) -> DefinitionError:
        origin = Origin(self._function.__code__.co_filename, node.lineno, self._function.__name__)
        return DefinitionError(origin.explain(rule))
