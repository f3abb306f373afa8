"""Prints the IR as a Python-like loop nest, for `kernelgen.lower` and for error messages."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from kernelgen._core.dtype import FLOAT32, FLOAT64, INT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Const, Expr, Fault, HelperCall, Load, Op, Var
from kernelgen._core.ir.operations import FUSABLE
from kernelgen._core.ir.program import Fetch, Kernel, Launch, Program, Repeat, Step
from kernelgen._core.ir.stmt import (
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
    Single,
    Stmt,
    Store,
    Team,
    ThreadReduce,
    While,
)
from kernelgen._core.ir.walk import own_expressions, postorder

# Python's operators, from the one that binds least.
_LEVELS = (
    {"or": "or"},
    {"and": "and"},
    {"not": "not"},
    {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    {"bit_or": "|"},
    {"bit_xor": "^"},
    {"bit_and": "&"},
    {"shl": "<<", "shr": ">>"},
    {"add": "+", "sub": "-"},
    {"mul": "*", FUSABLE: "*", "div": "/", "floordiv": "//", "floormod": "%"},
    {"neg": "-", "bit_not": "~"},
)
SYMBOLS = {name: symbol for level in _LEVELS for name, symbol in level.items()}
_PRECEDENCE = {name: number for number, level in enumerate(_LEVELS, 1) for name in level}
_SELECT, _ATOM = 0, len(_LEVELS) + 1
# A longer text is cut in a message, and gets a line of its own in a program.
_LONG = 200
_LONGEST_IDENTIFIER = 48


def format_expr(expr: Expr, names: Mapping[Expr, str] | None = None) -> str:
    """One line, with the middle of long parts left out."""
    given = names or {}
    return _ExprPrinter(lambda item: given.get(item, item.name) if isinstance(item, Var) else item.name, _cut)(expr)


def format_as_code(expr: Expr, shorten: Callable[[Expr, str], str] | None = None) -> str:
    """The same with an identifier for each name, so that it can stand in a comment in source."""
    return _ExprPrinter(lambda item: identifier(item.name), shorten or _cut)(expr)


def identifier(text: str) -> str:
    """A name may be any text. What `cache_write` and `rfactor` add to a loop's name only tells two handles apart."""
    text = re.sub(r"\.[cv]\b", "", text)
    name = "_".join(re.findall(r"[A-Za-z0-9]+", text))[:_LONGEST_IDENTIFIER].rstrip("_")
    return name if name[:1].isalpha() else f"v{name}"


def format_access(buffer: Buffer, indices: Sequence[Expr]) -> str:
    return format_expr(Load(buffer, indices))


def format_program(program: Program) -> str:
    return "\n".join(ProgramPrinter().program(program)) + "\n"


def format_kernel(kernel: Kernel) -> str:
    return "\n".join(ProgramPrinter().kernel(kernel, 0))


def format_body(body: Body) -> str:
    return "\n".join(ProgramPrinter().body(body, 0))


def _cut(node: Expr, text: str) -> str:
    return f"{text[: _LONG // 2]} ... {text[-_LONG // 4 :]}"


def _format_constant(node: Const) -> str:
    if not node.dtype.is_float:
        return (
            str(node.value)
            if node.dtype.kind in ("bool", "index") or node.dtype == INT32
            else f"{node.dtype}({node.value})"
        )
    text = repr(node.value) if node.dtype == FLOAT64 else str(np.float32(node.value))
    return text if node.dtype == FLOAT32 else f"{node.dtype}({text})"


class _ExprPrinter:
    def __init__(self, name: Callable[[Var | Buffer], str], shorten: Callable[[Expr, str], str]) -> None:
        self._name, self._shorten = name, shorten
        self._texts: dict[Expr, tuple[str, int]] = {}

    def __call__(self, expr: Expr) -> str:
        for node in postorder([expr], self._texts.__contains__):
            text, level = self._format(node)
            self._texts[node] = (self._shorten(node, text), _ATOM) if len(text) > _LONG else (text, level)
        return self._texts[expr][0]

    def _operand(self, node: Expr, least: int) -> str:
        text, level = self._texts[node]
        return text if level >= least else f"({text})"

    def _format(self, node: Expr) -> tuple[str, int]:
        listed = ", ".join(self._texts[arg][0] for arg in node.args)
        match node:
            case Const():
                return _format_constant(node), _ATOM
            case Var():
                return self._name(node), _ATOM
            case Load():
                return f"{self._name(node.buffer)}[{listed or '()'}]", _ATOM
            case Fault():
                return "out_of_range()", _ATOM
            case Address():
                return f"&{self._name(node.buffer)}[{listed or '()'}]", _ATOM
            case HelperCall():
                return f"{node.function.name}({listed})", _ATOM
        if not isinstance(node, Op):
            return f"{getattr(node, 'name', '')}({listed})", _ATOM
        if node.name == "cast":
            is_implied = node.dtype.is_index or (node.args[0].dtype.is_index and node.dtype == INT32)
            return self._texts[node.args[0]] if is_implied else (f"{node.dtype}({listed})", _ATOM)
        if node.name == "select":
            test, then = (self._operand(arg, _SELECT + 1) for arg in node.args[:2])
            return f"{then} if {test} else {self._operand(node.args[2], _SELECT)}", _SELECT
        if node.name not in _PRECEDENCE:
            typed = f"[{node.dtype}]" if node.name in ("reinterpret", "broadcast", "ramp") else ""
            return f"{node.name}{typed}({listed})", _ATOM
        level, symbol = _PRECEDENCE[node.name], SYMBOLS[node.name]
        if len(node.args) == 1:
            return f"{symbol}{' ' * symbol.isalpha()}{self._operand(node.args[0], level)}", level
        space = "" if node.name == "mul" and node.dtype.is_index else " "
        left = self._operand(node.args[0], level + (level == _PRECEDENCE["eq"]))
        return f"{left}{space}{symbol}{space}{self._operand(node.args[1], level + 1)}", level


class ProgramPrinter:
    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._taken: collections.Counter[str] = collections.Counter()
        self._preamble: list[str] = []
        self._expr = _ExprPrinter(self._name, self._own_line)

    def _name(self, item: Var | Buffer) -> str:
        return self._names.get(item) or self._declare(item, item.name)

    def _declare(self, item: object, wanted: str) -> str:
        wanted = wanted if wanted.isprintable() and wanted else repr(wanted)
        self._taken[wanted] += 1
        self._names[item] = wanted if self._taken[wanted] == 1 else f"{wanted}_{self._taken[wanted] - 1}"
        return self._names[item]

    def _own_line(self, node: Expr, text: str) -> str:
        name = self._declare(node, "part")
        self._preamble.append(f"{name} = {text}")
        return name

    def _list(self, exprs: Iterable[Expr]) -> str:
        return ", ".join(map(self._expr, exprs))

    def _typed(self, item: Var | Buffer) -> str:
        shape = f"[{self._list(item.shape) or '()'}]" if isinstance(item, Buffer) else ""
        return f"{self._name(item)}: {item.dtype}{shape}"

    def program(self, program: Program) -> Iterator[str]:
        yield f"def {program.name}({', '.join(map(self._typed, program.params))}):"
        for check in program.checks:
            yield f"    assert {format_expr(check.condition)}"
        for workspace in program.workspaces:
            yield f"    workspace {self._typed(workspace)}"
        yield from self._steps(program.steps, program.kernels, 1)

    def _steps(self, steps: Sequence[Step], kernels: Sequence[Kernel], depth: int) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Launch):
                yield from self.kernel(kernels[step.kernel], depth)
            elif isinstance(step, Repeat):
                yield f"{'    ' * depth}for {self._name(step.var)} in range({self._list([step.start, step.stop])}):"
                if step.flag:
                    yield f"{'    ' * (depth + 1)}if not {self._expr(Load(step.flag, ()))}: break"
                yield from self._steps(step.steps, kernels, depth + 1)
                for ring in step.rings:
                    left, right = (", ".join(map(self._name, side)) for side in (ring, (*ring[1:], ring[0])))
                    yield f"{'    ' * (depth + 1)}{left} = {right}  # they change places, if they were not copied"
            elif isinstance(step, Fetch):
                yield f"{'    ' * depth}{self._name(step.var)} = {self._expr(Load(step.buffer, ()))}"
            else:
                args = [
                    repr(a) if isinstance(a, str) else self._name(a) if isinstance(a, Buffer) else self._expr(a)
                    for a in step.args
                ]
                yield f"{'    ' * depth}call_packed({', '.join([repr(step.name), *args])})"

    def kernel(self, kernel: Kernel, depth: int) -> Iterator[str]:
        self._names.update({axis.var: axis.tag for axis in kernel.axes})
        launch = ", ".join(f"{axis.tag} < {self._expr(axis.extent)}" for axis in kernel.axes)
        yield f"{'    ' * depth}kernel {kernel.name}({launch}):"
        yield from self.body(kernel.body, depth + 1)

    def body(self, body: Body, depth: int) -> Iterator[str]:
        indent = "    " * depth
        if not body:
            yield f"{indent}pass"
        for stmt in body:
            self._start_statement()
            is_new_loop = isinstance(stmt, For) and stmt.var not in self._names
            line = self._line(stmt)
            yield from (indent + text for text in [*self._preamble, line])
            self._preamble.clear()
            if isinstance(stmt, Compound):
                yield from self.body(stmt.body, depth + 1)
            if isinstance(stmt, If) and stmt.otherwise:
                yield f"{indent}else:"
                yield from self.body(stmt.otherwise, depth + 1)
            if is_new_loop and isinstance(stmt, For):
                self._forget(stmt.var)

    def _start_statement(self) -> None:
        self._expr = _ExprPrinter(self._name, self._own_line)

    def _forget(self, var: Var) -> None:
        """The next loop may have the same name."""
        del self._names[var]
        self._taken[var.name] -= 1

    def _line(self, stmt: Stmt) -> str:
        match stmt:
            case For():
                bounds = own_expressions(stmt)[stmt.start is make.ZERO :]
                kind = "range" if stmt.kind == "serial" else stmt.kind
                note = "  # register tile" if stmt.is_tile else ""
                return f"for {self._name(stmt.var)} in {kind}({self._list(bounds)}):{note}"
            case While():
                return f"while {self._expr(stmt.condition)}:"
            case Team() | Single():
                return f"with {type(stmt).__name__.lower()}:"
            case Evaluate():
                return self._expr(stmt.expr)
            case Prefetch():
                return f"prefetch({self._expr(Load(stmt.buffer, stmt.indices))})"
            case Atomic():
                operands = [Load(stmt.buffer, stmt.indices), *filter(None, [stmt.expected]), stmt.value]
                call = f"atomic_{stmt.operation}({self._list(operands)})"
                return f"{self._name(stmt.result)} = {call}" if stmt.result else call
            case If():
                return f"if {self._expr(stmt.condition)}:"
            case Let():
                return f"{self._name(stmt.var)} = {self._expr(stmt.value)}"
            case Allocate():
                return f"{stmt.buffer.scope} {self._typed(stmt.buffer)}"
            case Store():
                return f"{self._expr(Load(stmt.buffer, stmt.indices))} = {self._expr(stmt.value)}"
            case Barrier():
                return "barrier()"
            case ThreadReduce():
                elements = self._list(Load(buffer, stmt.indices) for buffer in stmt.buffers)
                return f"{elements} = {stmt.combiner.name}({elements}, across=[{self._list(stmt.threads)}])"
