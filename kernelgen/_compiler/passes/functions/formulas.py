"""`Value`, in which the math functions are written as formulas."""

from __future__ import annotations

import functools
from collections.abc import Callable

from kernelgen._compiler.passes.functions.coefficients import COEFFICIENTS
from kernelgen._compiler.passes.functions.helpers import EXACT, Helper, unsigned
from kernelgen._core.dtype import DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Op

# An operation whose name starts with this is its operand, in a variable with the rest of that name.
NAMED = "named "


def _operator(name: str, is_reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        operands = [self.expr, self.like(other).expr]
        return Value(make.op(name, *(operands[::-1] if is_reflected else operands)))

    return apply


class Value:
    """An expression with Python's operators. A number takes the type of the other operand."""

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rtruediv__ = (_operator(name, True) for name in ("add", "sub", "div"))
    __and__, __or__, __xor__ = map(_operator, ("bit_and", "bit_or", "bit_xor"))
    __lshift__, __rshift__ = map(_operator, (EXACT + "shl", EXACT + "shr"))
    __lt__, __gt__, equals, differs, both, either = map(_operator, ("lt", "gt", "eq", "ne", "and", "or"))

    def __init__(self, expr: Expr) -> None:
        self.expr, self.dtype = expr, expr.dtype

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else Value(make.constant(other, self.dtype))

    def apply(self, name: str, *others: Value | float) -> Value:
        return Value(Op(name, self.dtype, self.expr, *(self.like(other).expr for other in others)))

    def named(self, name: str) -> Value:
        """For the reader of the source. A product that has a name is rounded, so it cannot fuse with an addition."""
        return self.apply(NAMED + name)

    def cast(self, dtype: DType) -> Value:
        return Value(make.cast(self.expr, dtype))

    def at_most(self, limit: Value | float) -> Value:
        """C's `limit < self ? limit : self`, which is itself if either is a NaN."""
        return Value(make.op(EXACT + "min", self.like(limit).expr, self.expr))

    def at_least(self, limit: Value | float) -> Value:
        return Value(make.op(EXACT + "max", self.like(limit).expr, self.expr))

    def where(self, condition: Value, other: Value | float) -> Value:
        """Replaced by the other where the condition holds."""
        return Value(make.select(condition.expr, self.like(other).expr, self.expr))

    def bits(self) -> Value:
        return Value(make.reinterpret(self.expr, unsigned(self.dtype)))

    def as_float(self) -> Value:
        return Value(make.reinterpret(self.expr, DType("float", self.dtype.bits, self.dtype.lanes)))

    def magnitude(self) -> Value:
        bits: Value = self.bits() & (2 ** (self.dtype.bits - 1) - 1)
        return bits.as_float()

    def times_sign_of(self, other: Value) -> Value:
        bits: Value = self.bits() ^ (other.bits() & 2 ** (self.dtype.bits - 1))
        return bits.as_float()

    @property
    def fraction_bits(self) -> int:
        return 23 if self.dtype.bits == 32 else 52

    @property
    def bias(self) -> int:
        return 127 if self.dtype.bits == 32 else 1023

    def constants(self, name: str) -> tuple[float, ...]:
        return COEFFICIENTS[self.dtype.bits][name]

    def polynomial(self, name: str) -> Value:
        """The higher terms go in pairs, which halves the chain of steps that wait for each other."""
        first, *rest = self.constants(name)
        pairs = [self * rest[k + 1] + rest[k] if rest[k + 1 :] else self.like(rest[k]) for k in range(0, len(rest), 2)]
        higher = functools.reduce(lambda total, pair: total * (self * self) + pair, reversed(pairs))
        return (higher.named("higher_terms") * self + first).named("series")

    def less_multiple(self, count: Value, constant: str) -> Value:
        return functools.reduce(lambda rest, term: rest - count * term, self.constants(constant), self).named("reduced")


def on_values(label: str, define: Callable[..., Value]) -> Helper:
    return label, lambda *params: define(*map(Value, params)).expr
