"""Says what a kernel computes, a stage to a line, for the comment that opens it in source."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence

from kernelgen._core.arith.exact import as_given
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Var, without_check
from kernelgen._core.ir.printer import format_as_code, identifier
from kernelgen._core.ir.walk import convert, postorder
from kernelgen._language.tensor.definition import Definition

_MOST_LINES = 20


def summary(definitions: Sequence[Definition]) -> tuple[str, ...]:
    """The definitions come producers first. A long or repeated part of a formula has a line of its own."""
    lines: list[str] = []
    numbers = itertools.count(1)

    def own_line(_: Expr, text: str) -> str:
        lines.append(f"{(name := f'part_{next(numbers)}')} = {text}")
        return name

    def text(*exprs: Expr) -> str:
        exprs = tuple(convert(expr, _as_written, dict(renamed)) for expr in exprs)
        uses = collections.Counter(arg for node in postorder(exprs) for arg in node.args)

        def name_if_repeated(node: Expr, args: list[Expr]) -> Expr:
            is_named = uses[node] > 1 and node.height > 1 and not (node.dtype.is_index or isinstance(node, Load))
            node = node.with_args(args)
            return Var(own_line(node, format_as_code(node, own_line)), node.dtype) if is_named else node

        return ", ".join(format_as_code(convert(expr, name_if_repeated), own_line) for expr in exprs)

    for definition in definitions:
        renamed = _told_apart(definition)
        lines.append(_formula(definition, text))
    left_out = [f"({len(lines) - _MOST_LINES} earlier steps are left out.)"] if lines[_MOST_LINES:] else []
    return (*left_out, *lines[-_MOST_LINES:])


def _told_apart(definition: Definition) -> dict[Expr, Expr]:
    """New variables for the axes whose name an earlier one has."""
    seen, renamed = collections.Counter[str](), dict[Expr, Expr]()
    for axis in definition.ranges:
        if count := seen[name := identifier(axis.var.name)]:
            renamed[axis.var] = Var(f"{name}_{count}", axis.var.dtype)
        seen[name] += 1
    return renamed


def _as_written(node: Expr, args: list[Expr]) -> Expr:
    """Without the checks of indices, or the counting of a negative one from the end."""
    return without_check(node.with_args(list(map(as_given, args)) if isinstance(node, Load) else args))


def _formula(definition: Definition, text: Callable[..., str]) -> str:
    own, outputs, reduction = tuple(axis.var for axis in definition.axes), definition.outputs, definition.reduction
    if not reduction and len(outputs) == 1 and isinstance(load := definition.values[0], Load) and load.args == own:
        return f"{identifier(outputs[0].name)} is a copy of {identifier(load.buffer.name)}"
    left, right = text(*(Load(output, own) for output in outputs)), text(*definition.values)
    if not reduction:
        return f"{left} = {right}"
    facts = definition.size_facts()
    for axis, (start, extent) in definition.ranges.items():
        facts = facts.within(axis.var, start, stop := make.op("add", start, extent))
        if axis in reduction.axes:
            right += f" for {text(axis.var)} in range({text(stop) if start is make.ZERO else text(start, stop)})"
    right += "" if facts.proves(reduction.where) else f" if {text(reduction.where)}"
    right += f", init={text(*reduction.init)}" if reduction.init else ""
    return f"{left} = {identifier(reduction.combiner.name)}({right})"
