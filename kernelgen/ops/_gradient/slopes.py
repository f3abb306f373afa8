"""Reverse mode inside one expression: from the gradient of its value to that of each element that it reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kernelgen import te
from kernelgen._core.arith.facts import negate
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Op, is_op
from kernelgen._core.ir.operations import PARTS
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import always_evaluated, postorder
from kernelgen._language.tensor.expression import PrimExpr, held_node
from kernelgen.ops._gradient.terms import only_if, total, widened, working

_STEPS = ("floor", "ceil", "trunc", "rint", "floordiv")
# Each fork doubles the code, since a value that only branches use is computed in each of them.
_MOST_FORKS = 3

THROUGH_COMPLEX = "No gradient passes through complex numbers."


class NoSlopeError(Exception):
    """The message names what has no known derivative."""


class Flow(NamedTuple):
    """A gradient that is zero, and must not be evaluated, unless each condition in turn holds."""

    conditions: tuple[Expr, ...]
    value: Expr
    # The value where flows last met, and how often on the way such a value has been shared by branches.
    last_met: Expr | None = None
    forks: int = 0


def _signed(g: Any, x: Any) -> Any:
    return g * ((x > 0).astype(g.dtype) - (x < 0).astype(g.dtype))


def _shared(g: Any, loses: Any, ties: Any) -> Any:
    return te.if_then_else(loses, 0, g * te.if_then_else(ties, te.const(0.5, g.dtype), 1))


def _of_power(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    lower = te.power(a, b - 1)
    by_base = te.if_then_else(te.all(b.equal(0), ~te.isfinite(lower)), 0, g * (b * lower))
    return by_base, te.if_then_else(te.all(a.equal(0), b >= 0), 0, g * (y * te.log(a)))


def _of_angle(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    square = a * a + b * b
    scale = te.if_then_else(square.equal(0), 0, g / square)
    return scale * b, -scale * a


# From the gradient, the result and the operands, to the gradient of each operand that has one.
_SLOPES: dict[str, Callable[..., Any]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g * y) / b),
    "floormod": lambda g, y, a, b: (g, -g * (a // b)),
    "fmod": lambda g, y, a, b: (g, -g * te.trunc(a / b)),
    "min": lambda g, y, a, b: (_shared(g, a > b, a.equal(b)), _shared(g, b > a, a.equal(b))),
    "max": lambda g, y, a, b: (_shared(g, a < b, a.equal(b)), _shared(g, b < a, a.equal(b))),
    "pow": _of_power,
    "atan2": _of_angle,
    "hypot": lambda g, y, a, b: (g * (a / y), g * (b / y)),
    "copysign": lambda g, y, a, b: _signed(_signed(g, a), y),
    "ldexp": lambda g, y, a, b: te.ldexp(g, b),
    "nextafter": lambda g, y, a, b: g,
    "neg": lambda g, y, x: -g,
    "abs": lambda g, y, x: _signed(g, x),
    "sqrt": lambda g, y, x: g / (2 * y),
    "rsqrt": lambda g, y, x: g * (-0.5 * y * y * y),
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * y * math.log(2),
    "exp10": lambda g, y, x: g * y * math.log(10),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * math.log(2)),
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "log1p": lambda g, y, x: g / (1 + x),
    "erf": lambda g, y, x: g * (2 / math.sqrt(math.pi) * te.exp(-(x * x))),
    "sin": lambda g, y, x: g * te.cos(x),
    "cos": lambda g, y, x: -g * te.sin(x),
    "tan": lambda g, y, x: g * (1 + y * y),
    "asin": lambda g, y, x: g / te.sqrt((1 - x) * (1 + x)),
    "acos": lambda g, y, x: -g / te.sqrt((1 - x) * (1 + x)),
    "atan": lambda g, y, x: g / (1 + x * x),
    "sinh": lambda g, y, x: g * te.cosh(x),
    "cosh": lambda g, y, x: g * te.sinh(x),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "asinh": lambda g, y, x: g / te.sqrt(x * x + 1),
    "acosh": lambda g, y, x: g / te.sqrt((x - 1) * (x + 1)),
    "atanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
}


def is_flat(node: Expr) -> bool:
    return node.is_pure or not node.dtype.is_inexact or is_op(node, *_STEPS)


def varying_reads(values: Iterable[Expr]) -> list[Buffer]:
    """The buffers that a gradient can reach. Conditions, indices and integers pass none on."""
    return list(dict.fromkeys(node.buffer for node in postorder(values, is_flat) if isinstance(node, Load)))


def flows_to_reads(
    seeds: Iterable[tuple[Expr, Flow]],
    wanted: Container[Buffer],
    stored: Mapping[Expr, Expr],
    store: Callable[[Expr], Expr],
) -> Iterator[tuple[Load, Flow]]:
    """`stored` gives a read for the values that need not be computed again, and `store` makes one for a value."""
    arriving: dict[Expr, list[Flow]] = {}
    for root, flow in seeds:
        arriving.setdefault(root, []).append(flow)
    active: dict[Expr, None] = {}
    for node in postorder(list(arriving), is_flat):
        is_active = (node.buffer in wanted) if isinstance(node, Load) else any(arg in active for arg in node.args)
        if is_active:
            active[node] = None
    for node in reversed(active):
        if node not in arriving:
            continue
        flow = _joined(arriving.pop(node))
        if flow.forks > _MOST_FORKS:
            flow = Flow(flow.conditions, store(only_if(make.all_of(flow.conditions), flow.value)))
        if isinstance(node, Load):
            yield node, flow
        else:
            for operand, onward in _passed_on(node, flow, stored.get(node, node)):
                arriving.setdefault(operand, []).append(onward)


def _passed_on(node: Expr, flow: Flow, result: Expr) -> list[tuple[Expr, Flow]]:
    conditions, value = flow.conditions, flow.value
    if is_op(node, *PARTS):
        raise NoSlopeError(THROUGH_COMPLEX)
    if is_op(node, "select"):
        test, then, otherwise = node.args
        return [
            (side, flow._replace(conditions=(*conditions, t))) for side, t in ((then, test), (otherwise, negate(test)))
        ]
    if is_op(node, "cast"):
        return [(node.args[0], flow._replace(value=make.cast(value, working(node.args[0].dtype))))]
    if not isinstance(node, Op) or node.name not in _SLOPES or node.dtype.lanes > 1:
        raise NoSlopeError(f"The derivative of {format_expr(node)} is not known.")
    g, y, *operands = (PrimExpr(widened(each)) for each in (value, result, *node.args))
    found = _SLOPES[node.name](g, y, *operands)
    slopes = list(zip(node.args, found if isinstance(found, tuple) else [found], strict=False))
    if node.name == "div" and (power := _power_in(node.args[1])):
        # The logistic function and its kin are finite where the power overflows, and so must their slopes be.
        wide = PrimExpr(widened(power))
        slopes[1] = power.args[0], -(g * y) * te.if_then_else(wide.equal(math.inf), 1, wide / operands[1])
    return [(operand, flow._replace(value=held_node(slope))) for operand, slope in slopes]


def _power_in(divisor: Expr) -> Expr | None:
    """`exp(u)`, if the divisor is that plus a constant."""
    if not is_op(divisor, "add") or not any(isinstance(arg, Const) for arg in divisor.args):
        return None
    return next((arg for arg in divisor.args if is_op(arg, "exp")), None)


def _joined(flows: list[Flow]) -> Flow:
    """One flow for all, so that the paths through a chain of branches are never listed."""
    if len(flows) == 1:
        return flows[0]
    paths: dict[tuple[Expr, ...], list[Expr]] = {}
    for flow in flows:
        paths.setdefault(flow.conditions, []).append(flow.value)
    first = flows[0].conditions
    count = next((n for n in range(len(first)) if any(path[n : n + 1] != first[n : n + 1] for path in paths)), None)
    common = first[:count]
    rests = [make.all_of(path[len(common) :]) for path in paths]
    value = total([only_if(rest, total(values)) for rest, values in zip(rests, paths.values(), strict=True)])
    is_certain = any(rest is make.TRUE or negate(rest) in rests for rest in rests)
    certain = set(always_evaluated([value], lambda node: False)) if value.has_branch else None
    is_fork = certain is not None and any(flow.last_met and flow.last_met not in certain for flow in flows)
    forks = max(flow.forks for flow in flows) + is_fork
    return Flow(common if is_certain else (*common, make.any_of(rests)), value, value, forks)
