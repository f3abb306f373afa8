"""Finds the operators that exporters spell in primitives, and puts them back: they are faster or more accurate.

A pattern is a name, which stands for one expression wherever it occurs; a number, for a constant; a list of choices;
or a tuple of an operator and its operands. The reductions of a pattern share their axes, and keep their dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelgen import ops
from kernelgen.graph._ir.expr import Call, Constant, Expr, call
from kernelgen.graph._ir.walk import rewrite
from kernelgen.ops import add, divide, erf, exp, log, mean, multiply, nn, reciprocal, sqrt, subtract

Found = dict[str, Any]


def _over(above: Any, below: Any) -> list[Any]:
    inverse = [1 / below] if isinstance(below, float) else [(reciprocal, below), (divide, 1.0, below)]
    return [(divide, above, below), (multiply, above, inverse)]


def _product(a: Any, b: Any, c: Any) -> list[Any]:
    return [(multiply, (multiply, first, second), last) for first, second, last in ((a, b, c), (a, c, b), (b, c, a))]


def _number(expr: Expr) -> float | None:
    return float(expr._values.item()) if isinstance(expr, Constant) and expr._values.size == 1 else None


def _layer_norm(x: Expr, axis: Any, epsilon: Expr) -> Expr | None:
    return None if _number(epsilon) is None else call(nn.layer_norm, x, axis=axis, epsilon=_number(epsilon))


_CENTERED, _SHIFTED = (subtract, "x", (mean, "x")), (subtract, "x", (ops.max, "x"))
_INSIDE_TANH = (multiply, (add, "x", (multiply, _product("x", "x", "x")[0], 0.044715)), math.sqrt(2 / math.pi))
_IDIOMS: list[tuple[Any, Callable[..., Expr | None]]] = [
    (_over(_CENTERED, (sqrt, (add, (mean, (multiply, _CENTERED, _CENTERED)), "epsilon"))), _layer_norm),
    (_product("x", (add, (erf, _over("x", math.sqrt(2))), 1.0), 0.5), lambda x: call(nn.gelu, x)),
    (_product("x", (add, (ops.tanh, _INSIDE_TANH), 1.0), 0.5), lambda x: call(nn.gelu, x, "tanh")),
    ((subtract, _SHIFTED, (log, (ops.sum, (exp, _SHIFTED)))), lambda x, axis: call(nn.log_softmax, x, axis)),
]


def _matches(pattern: Any, expr: Expr, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, expr) is expr:
            yield found | {pattern: expr}
    elif isinstance(pattern, float):
        # As near as the expression's own type allows.
        if (number := _number(expr)) is not None and math.isclose(number, pattern, rel_tol=_precision(expr)):
            yield found
    elif isinstance(pattern, list):
        for choice in pattern:
            yield from _matches(choice, expr, found)
    elif isinstance(expr, Call) and expr.op.define is pattern[0] and len(expr.args) == len(pattern) - 1:
        if "keepdims" in (attrs := expr.attrs):
            if not attrs["keepdims"] or found.get("axis", attrs["axis"]) != attrs["axis"]:
                return
            found = found | {"axis": attrs["axis"]}
        for args in [expr.args, expr.args[::-1]][: 1 + (pattern[0] in (add, multiply))]:
            yield from _all_match(pattern[1:], args, found)


def _precision(expr: Expr) -> float:
    return {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-23}.get(expr.dtype, 2**-52)


def _all_match(patterns: Sequence[Any], exprs: Sequence[Expr], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in _matches(patterns[0], exprs[0], found):
        yield from _all_match(patterns[1:], exprs[1:], more)


def _restored(expr: Expr, old: Expr) -> Expr:
    for pattern, make in _IDIOMS:
        for found in _matches(pattern, expr, {}):
            # A constant of many dimensions may have added some.
            if (direct := make(**found)) is not None and direct.checked_type == expr.checked_type:
                return direct
    return expr


def restore_operators(root: Expr) -> Expr:
    return rewrite(root, _restored)
