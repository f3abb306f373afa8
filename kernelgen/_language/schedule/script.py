"""A trace as the Python calls that would make its schedule."""

from __future__ import annotations

import collections
import keyword
import math
import re
from collections.abc import Sequence
from typing import Any

from kernelgen._core.dtype import INT32
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Op, Var
from kernelgen._core.ir.printer import SYMBOLS, identifier
from kernelgen._core.ir.walk import postorder, variables
from kernelgen._language.schedule.planning import Planning
from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.schedule.trace import AXIS_LISTS, Step, flattened
from kernelgen._language.tensor import promote
from kernelgen._language.tensor.axis import TAG_VARIABLES, VIRTUAL_TAG, Axis, IterVar, axis_of
from kernelgen._language.tensor.expression import ExprLike, expr_of
from kernelgen._language.tensor.producers import Producer
from kernelgen._language.tensor.tensor import Operation, Tensor, buffer_of, producer_of

_RESERVED = ("s", "te", "tir", "outputs", "float", "_")
_LONGEST_NAME = 40
_OPERATORS = {name: symbol for name, symbol in SYMBOLS.items() if not symbol.isalpha()} | {"pow": "**"}
_FUNCTIONS = {"select": "te.if_then_else", "and": "te.all", "or": "te.any", "not": "tir.Not", "rint": "te.nearbyint"}


class Script:
    def __init__(self, planning: Planning) -> None:
        steps = planning.trace.steps
        self._names: dict[object, str] = {}
        self._taken, self._suffixes = set(_RESERVED), collections.Counter[str]()
        self._modules, self._lines = {"te"}, list[str]()
        # What the text uses and cannot make, such as a tensor intrinsic.
        self.given: dict[str, object] = {}
        seen, self._occurrences = collections.Counter[str](), dict[object, int]()
        for item in planning.findable():
            self._occurrences[item] = seen[item.name]
            seen[item.name] += 1
        self._lines.append(f"s = te.create_schedule({self._outputs(planning.outputs)})")
        # The last step that takes each axis, and the axes whose names are in use.
        self._last_uses = {
            used: number
            for number, step in enumerate(steps)
            for value in flattened([step.args, *step.options.values()])
            if isinstance(value, ExprLike) and not isinstance(value, Tensor)
            for used in ([axis_of(value)] if isinstance(value, IterVar) else variables(expr_of(value)))
        }
        self._live: list[Axis] = []
        for number, step in enumerate(steps):
            if not (step.action == "fuse" and len(step.args) == 1 and step.result is step.args[0]):
                self._lines.append(self._step(step, number))

    def __str__(self) -> str:
        needs = [f"# Needs {', '.join(self.given)}."] if self.given else []
        return "\n".join([f"from kernelgen import {', '.join(sorted(self._modules))}", "", *needs, *self._lines, ""])

    def _outputs(self, outputs: Sequence[Producer]) -> str:
        names = [op.outputs[0].name for op in outputs]
        if len(set(names)) < len(names) or any(name != _identifier(name) or name in _RESERVED for name in names):
            return "outputs"
        ops = ", ".join(f"{self._declare(op.outputs[0], name)}.op" for op, name in zip(outputs, names, strict=True))
        return ops if len(outputs) == 1 else f"[{ops}]"

    def _step(self, step: Step, number: int) -> str:
        call = f"{'s' if step.stage is None else self._value(step.stage)}.{step.action}"
        if step.action not in AXIS_LISTS:
            options = (f"{name}={self._value(value)}" for name, value in step.options.items())
            call += f"({', '.join([*map(self._value, step.args), *options])})"
        self._release_names(number)
        owner = "" if step.stage is None else step.stage.op.name.rpartition(".")[2]
        return f"{self._pattern(step.result, owner)} = {call}" if any(True for _ in flattened(step.result)) else call

    def _release_names(self, number: int) -> None:
        """Frees those of the axes that no later step takes, so that the next stage can have its own `row`."""
        for axis in [a for a in self._live if all(self._last_uses.get(key, 0) <= number for key in (a, a.var))]:
            self._live.remove(axis)
            self._taken.remove(self._names.pop(axis))
            self._names.pop(axis.var, None)

    def _pattern(self, result: Any, owner: str, is_nested: bool = False) -> str:
        if isinstance(result, tuple | list):
            items = ", ".join(self._pattern(item, owner, True) for item in result)
            return f"({items},)" if len(result) == 1 else f"({items})" if is_nested or not result else items
        if isinstance(result, IterVar):
            if (axis := axis_of(result)) not in self._names:
                name = identifier(axis.name)
                name = f"{owner}_{name}" if _identifier(name) in self._taken else name
                self._names.setdefault(axis.var, self._declare(axis, name))
                self._live.append(axis)
            return self._names[axis]
        if isinstance(result, Tensor):
            return self._names.get(buffer_of(result)) or self._declare(buffer_of(result), result.name)
        return "_"

    def _value(self, value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, Stage):
            return f"s[{self._found(plan_of(value).outputs[0])}]"
        if isinstance(value, Operation):
            return f"{self._found(producer_of(value).outputs[0])}.op"
        if isinstance(value, Tensor):
            return self._found(buffer_of(value))
        if isinstance(value, IterVar):
            return self._axis(axis_of(value))
        if isinstance(value, ExprLike):
            return self._expression(expr_of(value))
        if value is None or isinstance(value, str):
            return _literal(value)
        if (number := promote.number(value)) is not None:
            return _literal(number.value if isinstance(number, Const) else number)
        return self._needed(id(value), value, str(getattr(value, "name", "value")))

    def _axis(self, axis: Axis) -> str:
        if axis.kind == "thread":
            return f"te.thread_axis({_literal(axis.tag)})"
        return self._needed(axis, axis.public, axis.name)

    def _found(self, item: Buffer | Var) -> str:
        if item in self._occurrences and item not in self._names:
            arguments = [item.name, self._occurrences[item]] if self._occurrences[item] else [item.name]
            self._lines.append(f"{self._declare(item, item.name)} = s.find({', '.join(map(_literal, arguments))})")
        return self._needed(item, item, item.name)

    def _needed(self, key: object, value: object, wanted: str) -> str:
        if key not in self._names:
            self.given[self._declare(key, wanted)] = value
        return self._names[key]

    def _declare(self, key: object, wanted: str) -> str:
        name = stem = _identifier(wanted)
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        self._names[key] = name
        return name

    def _expression(self, root: Expr) -> str:
        texts: dict[Expr, str] = {}
        for node in postorder([root]):
            texts[node] = self._node(node, [texts[arg] for arg in node.args])
            if len(texts[node]) > 3 * _LONGEST_NAME and node is not root:  # a DAG would grow exponentially as text
                self._lines.append(f"{self._declare(node, 'part')} = {texts[node]}")
                texts[node] = self._names[node]
        is_bracketed = isinstance(root, Op) and root.name in _OPERATORS
        return texts[root][1:-1] if is_bracketed else texts[root]

    def _node(self, node: Expr, args: list[str]) -> str:
        if isinstance(node, Const):
            is_plain = node.dtype.is_index or node.dtype == INT32
            return f"({node.value})" if is_plain and node.value < 0 else _constant(node, is_plain)
        if isinstance(node, Var):
            if TAG_VARIABLES.get(node.name) is node or (node.name == VIRTUAL_TAG and node not in self._names):
                return f"te.thread_axis({_literal(node.name)}).var"
            return f"{self._found(node)}.var" if node.dtype.is_index else self._found(node)
        if isinstance(node, Load):
            return f"{self._found(node.buffer)}[{', '.join(args) or '()'}]"
        name = getattr(node, "name", "")
        if name == "cast":
            is_implied = node.dtype.is_index or (node.args[0].dtype.is_index and node.dtype == INT32)
            return args[0] if is_implied else f"{args[0]}.astype({_literal(str(node.dtype))})"
        if name in _OPERATORS:
            return f"({_OPERATORS[name]}{args[0]})" if len(args) == 1 else f"({args[0]} {_OPERATORS[name]} {args[1]})"
        function = _FUNCTIONS.get(name, f"te.{name}")
        self._modules.add(function.partition(".")[0])
        return f"{function}({', '.join([_literal(str(node.dtype))] * (name == 'reinterpret') + args)})"


def _constant(node: Const, is_plain: bool) -> str:
    return _literal(node.value) if is_plain else f"te.const({_literal(node.value)}, {_literal(str(node.dtype))})"


def _literal(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str):
        text = str.__repr__(value)
        return text if '"' in value else f'"{text[1:-1]}"'
    return repr(value)


def _identifier(name: str) -> str:
    word = re.sub(r"[^A-Za-z0-9_]+", "_", name)[:_LONGEST_NAME].strip("_")
    return f"t_{word}" if not word or word[0].isdigit() or keyword.iskeyword(word) else word
