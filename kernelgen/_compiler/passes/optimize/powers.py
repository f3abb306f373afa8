"""Turns a power with a small constant exponent, whole or half, into products and a square root.

Each formula rounds at most three times, overflows and vanishes where the power does, and gives C's results for zeros,
infinities and negative bases.
"""

from __future__ import annotations

import math
from dataclasses import replace

from kernelgen._compiler.passes.functions.formulas import Value
from kernelgen._core.ir.expr import Const, Expr, is_op
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.walk import map_expressions, postorder, rewrite
from kernelgen._core.target.capabilities import Capabilities

_MAX_EXPONENT, _LEAST_SOFTENED, _WIDEST_BYTES = 32, 2.0**-30, 64


def multiply_out_powers(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    def spell(node: Expr) -> Expr:
        is_power = is_op(node, "pow") and node.dtype.is_float and node.dtype.bits >= 32
        exponent = float(last.value.real) if is_power and isinstance(last := node.args[1], Const) else 0.0
        is_small = 0 < abs(exponent) <= _MAX_EXPONENT and (2 * exponent).is_integer()
        return _power(Value(node.args[0]), exponent, has_guess).expr if is_small else node

    has_guess = not capabilities.has_blocks and capabilities.vector_bytes >= _WIDEST_BYTES
    memo: dict[Expr, Expr] = {}
    if not capabilities.has_c_library:  # a shader's fma may round twice, and it may have no infinities
        return kernel
    return replace(kernel, body=map_expressions(kernel.body, lambda expr: rewrite(expr, spell, memo)))


def _power(x: Value, exponent: float, has_guess: bool) -> Value:
    count, has_root = int(abs(exponent)), exponent % 1 != 0
    least = _least(x.expr)
    if exponent == -1.5 and least > _LEAST_SOFTENED and x.dtype.bits == 32 and has_guess:
        return _without_the_divider(x)
    if has_root and least <= 0:  # the roots of -0.0 and -inf are those of their magnitudes
        x = (x + 0.0).where(x.equals(-math.inf), math.inf)
    root = x.apply("sqrt")
    if exponent == 1.5 or exponent == 2.5:
        return (x * x if count == 2 else x) * root
    if exponent == -1.5 or exponent == -3:
        # One division. The scale is exact, and keeps the divisor a normal number wherever the result is finite.
        scale = x.like(2.0**-x.dtype.bits)
        if least < _LEAST_SOFTENED:
            scale = scale.where((x if has_root else x.apply("abs")) < 1, 2.0**x.dtype.bits)
        return scale / (x * scale * root if has_root else x * scale * x * x)
    whole = _whole_power(x, count, exponent < 0)
    if not has_root:
        return whole
    return whole / root if exponent < 0 else whole * root


def _without_the_divider(x: Value) -> Value:
    """`x ** -1.5` from the processor's guess at `x ** -0.5`, of 14 bits, and one step of Newton's."""
    x = x.at_most(2.0**126)
    root = x.apply("root_guess")
    square = root * root
    left, cube = x.apply("neg").apply("fma", square, 1), square * root
    return (cube * 1.5).apply("fma", left, cube)


def _least(value: Expr) -> float:
    """Roughly what it is at least, unless it is NaN. A softened distance, say, is a sum of squares and a constant."""
    least: dict[Expr, float] = {}
    for node in postorder([value]):
        if isinstance(node, Const) and node.dtype.is_float:
            least[node] = min(float(node.value.real), 1.0) if node.value.real >= 0 else -math.inf
        elif is_op(node, "mul", "fma") and node.args[0] is node.args[1]:
            least[node] = sum(least[arg] for arg in node.args[2:])
        else:
            least[node] = sum(least[arg] for arg in node.args) if is_op(node, "add") else -math.inf
    return least[value]


def _whole_power(x: Value, count: int, is_reciprocal: bool) -> Value:
    """Each product's rounding error is carried beside it, and added at the end."""
    base = 1 / x if is_reciprocal else x
    if count < 2:
        return base if count else x.like(1)
    base_error = base.apply("neg").apply("fma", x, 1) * base if is_reciprocal else None
    high, error = base, base_error
    for digit in f"{count:b}"[1:]:
        high, error = _product(high, error, high, error)
        if digit == "1":
            high, error = _product(high, error, base, base_error)
    assert error is not None
    size = error.apply("abs")
    return high.where((size > 0).both(size < math.inf), high + error)


def _product(a: Value, a_error: Value | None, b: Value, b_error: Value | None) -> tuple[Value, Value]:
    high = a * b
    error = a.apply("fma", b, high.apply("neg"))
    for factor, other_error in ((a, b_error), (b, a_error)):
        error = error if other_error is None else factor.apply("fma", other_error, error)
    return high, error
