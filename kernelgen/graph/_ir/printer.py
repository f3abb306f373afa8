"""Graphs as text, with one line for each operator."""

from __future__ import annotations

import inspect
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen.graph._ir.expr import Call, Constant, Expr, Tuple, TupleGetItem, Var
from kernelgen.graph._ir.operator import frozen
from kernelgen.graph._ir.walk import operands_first

_MOST_ELEMENTS_SHOWN = 6


def format_graph(root: Expr) -> str:
    names = _ValueNames()
    if isinstance(root, Var | Constant):
        return names.declared(root) if isinstance(root, Var) else names[root]
    free = [f"free_var {names.declared(node)};" for node in operands_first(root) if isinstance(node, Var)]
    return "\n".join([*free, *_lines(root, names)])


def format_function(opening: str, params: Sequence[Var], body: Expr) -> str:
    names = _ValueNames()
    head = f"{opening}({', '.join(map(names.declared, params))}){f' -> {body._type}' if body._type else ''} {{"
    return "\n".join([head, *(f"  {line}" for line in _lines(body, names)), "}"])


class _ValueNames(dict[Expr, str]):
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._results, self._constants = itertools.count(), itertools.count()

    def __missing__(self, node: Expr) -> str:
        if isinstance(node, Constant):
            is_small = node._values.size <= _MOST_ELEMENTS_SHOWN
            shown = _array(node._values) if is_small else f"#{next(self._constants)}, {node._type}"
            name = f"const({shown}{f', {node._values.dtype}' * is_small})"
        elif isinstance(node, Var):
            stem = node.name_hint if re.fullmatch(r"[^\W\d][\w.]*", node.name_hint) else json.dumps(node.name_hint)
            spellings = (f"%{stem}{f'_{number}' if number else ''}" for number in itertools.count())
            name = next(each for each in spellings if each not in self._taken)
        else:
            name = f"%{next(self._results)}"
        self._taken.add(name)
        self[node] = name
        return name

    def declared(self, variable: Var) -> str:
        return self[variable] + (f": {variable._type}" if variable._type else "")


def _array(values: np.ndarray[Any, Any]) -> str:
    return "[" + ", ".join(map(_array, values)) + "]" if values.ndim else str(values[()])


def _lines(root: Expr, names: _ValueNames) -> list[str]:
    lines = []
    for node in operands_first(root):
        if isinstance(node, Call):
            text = f"{node.op.name}({', '.join(_arguments(node, names))})"
        elif isinstance(node, Tuple):
            text = _value(node.fields, names)
        elif isinstance(node, TupleGetItem):
            text = f"{names[node.tuple_value]}.{node.index}"
        else:
            lines += [names[node]] * (node is root)
            continue
        lines.append((text if node is root else f"{names[node]} = {text};") + (f"  // {node._type}" * bool(node._type)))
    return lines


def _arguments(node: Call, names: _ValueNames) -> list[str]:
    """Those that are not at their defaults. Operands, and whatever has no default, go unnamed while they lead."""
    shown, is_leading, values = [], True, node.attrs
    for name, parameter in node.op._signature.parameters.items():
        value = values[name]
        if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            shown += [_value(item, names) for item in value]
        elif parameter.kind is inspect.Parameter.VAR_KEYWORD:
            shown += [f"{key}={_value(item, names)}" for key, item in value.items()]
        elif frozen(value) == frozen(parameter.default):
            is_leading = False
        else:
            is_leading &= isinstance(value, Expr) or parameter.default is inspect.Parameter.empty
            shown.append(f"{name}=" * (not is_leading) + _value(value, names))
    return shown


def _value(value: Any, names: _ValueNames) -> str:
    if isinstance(value, Expr):
        return names[value]
    if isinstance(value, list | tuple):
        return f"({', '.join(_value(item, names) for item in value)}{',' * (len(value) == 1)})"
    if isinstance(value, np.ndarray):
        return _array(value) if value.size <= _MOST_ELEMENTS_SHOWN else f"array{value.shape}"
    return json.dumps(value) if isinstance(value, str) else str(getattr(value, "__name__", value))
