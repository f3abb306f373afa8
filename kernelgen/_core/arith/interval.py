"""Constant bounds on integer operations, from the bounds of their operands."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kernelgen._core.ir.expr import Const, Expr, Op, Var

# Both ends are included. They are integers, or infinite.
Interval = tuple[float, float]
UNBOUNDED: Interval = (-math.inf, math.inf)

# Beyond this an end counts as infinite, so that it can still be mixed with floats.
_HUGE = 1 << 256
# Products of smaller ends need no care.
_PLAIN = 1 << 64


def add(a: Interval, b: Interval) -> Interval:
    return a[0] + b[0], a[1] + b[1]


def multiply(a: Interval, b: Interval) -> Interval:
    if 0 < a[0] == a[1] < _PLAIN and -_PLAIN < b[0] <= b[1] < _PLAIN:
        return a[0] * b[0], a[0] * b[1]
    corners = [x * y if x and y else 0 for x in a for y in b]
    low, high = min(corners), max(corners)
    return -math.inf if low < -_HUGE else min(low, _HUGE), math.inf if high > _HUGE else max(high, -_HUGE)


def intersect(a: Interval, b: Interval) -> Interval:
    return max(a[0], b[0]), min(a[1], b[1])


def floor_divide(end: float, divisor: float) -> float:
    """For a positive divisor."""
    return end if math.isinf(end) else (0 if end >= 0 else -1) if math.isinf(divisor) else end // divisor


def bound(node: Expr, operands: Sequence[Interval]) -> Interval:
    """What the node can hold, wrapping included."""
    exact = unwrapped(node, operands)
    return exact if node.dtype.is_index or node.dtype.holds(*exact) else node.dtype.limits


def unwrapped(node: Expr, operands: Sequence[Interval]) -> Interval:
    """What the node could hold if its type were wide enough."""
    if node.dtype.is_float or not isinstance(node, Const | Op):
        return UNBOUNDED
    if isinstance(node, Const):
        return int(node.value), int(node.value)
    a, b = operands[0], operands[-1]
    match node.name:
        case "cast" if node.dtype.is_index and isinstance(node.args[0], Var) and node.args[0].is_from_host:
            return UNBOUNDED  # a size may outgrow the type that it was declared with
        case "cast" | "broadcast" | "lane" if not node.dtype.is_bool:
            return a
        case "ramp":
            return add(a, multiply(b, (0, node.dtype.lanes - 1)))
        case "select" | "pack":
            choices = operands[1:] if node.name == "select" else operands
            return min(low for low, _ in choices), max(high for _, high in choices)
        case "add":
            return add(a, b)
        case "sub":
            return add(a, (-b[1], -b[0]))
        case "neg":
            return -a[1], -a[0]
        case "abs":
            return max(0, a[0], -a[1]), max(-a[0], a[1])
        case "mul":
            return multiply(a, b)
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "floordiv" | "truncdiv" | "floormod" | "truncmod":
            return _division(node.name, a, b)
        case "bit_and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "bit_xor" if a[0] >= 0 and b[0] >= 0 and max(a[1], b[1]) < math.inf:
            return 0, (1 << int(max(a[1], b[1])).bit_length()) - 1
        case "shr" if 0 <= b[0] <= b[1] < node.dtype.bits:
            return _division("floordiv", a, (1 << int(b[0]), 1 << int(b[1])))
        case "popcount" | "clz":
            return 0, node.dtype.bits
    return UNBOUNDED


def _division(name: str, a: Interval, b: Interval) -> Interval:
    if name.endswith("mod"):
        largest = max(b[1] - 1, -b[0] - 1, 0)
        if b[0] >= 0 and a[0] >= 0:
            return 0, min(largest, a[1])
        return (0 if b[0] >= 0 and name == "floormod" else -largest), largest
    if b[0] >= 1 and b[1] >= 1 and (name == "floordiv" or a[0] >= 0):
        corners = [floor_divide(x, y) for x in a for y in b]
        return min(corners), max(corners)
    largest = max(-a[0], a[1])
    return (0 if a[0] >= 0 and b[0] >= 0 else -largest), largest
