"""Guesses at sizes and costs. They steer choices, and never decide what is legal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kernelgen._auto import costs
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Extern, Load, Op, Var, int_value
from kernelgen._core.ir.operations import LIBRARY_FUNCTIONS, PARTS
from kernelgen._core.ir.varying import Varying
from kernelgen._core.ir.walk import postorder, substitute, variables

# Rules leave an axis of one iteration alone, which a symbolic one must not be taken for.
LEAST_SYMBOLIC_SIZE = 2
_CHEAP_FUNCTIONS = ("floor", "ceil", "trunc", "rint")
_SLOW_OPERATIONS = ("div", "floordiv", "floormod", "truncdiv", "truncmod", "sqrt")


class Sizes:
    def __init__(self, typical: Mapping[Var, int]) -> None:
        self._typical = typical

    def __call__(self, size: Expr) -> int:
        """The likely value of an extent or a stride."""
        if (known := int_value(size)) is not None:
            return known
        guess = self._guess(size)
        return costs.TYPICAL_DATA_SIZE if guess is None else max(abs(guess), LEAST_SYMBOLIC_SIZE)

    def _guess(self, size: Expr) -> int | None:
        """None if it depends on data. A loop is taken to be half done."""
        guesses = {}
        for var in variables(size):
            guess = max(self._typical.get(var, costs.TYPICAL_SIZE), LEAST_SYMBOLIC_SIZE)
            if isinstance(var, Varying):
                start, stop = (self._guess(end) if end and not var.source else None for end in (var.start, var.stop))
                if start is None or stop is None:
                    return None
                guess = (start + stop) // 2
            guesses[var] = make.constant(guess, var.dtype)
        return int_value(substitute(size, guesses))

    def elements(self, buffer: Buffer) -> int:
        return self(make.product(buffer.shape))


def ceildiv(count: int, divisor: int) -> int:
    return -(-count // divisor)


def operations_in(roots: Iterable[Expr]) -> int:
    """Roughly how many instructions some values take. Affine addresses and loads are free."""
    return sum(map(_cost, postorder(roots, lambda node: node.dtype.is_index)))


def _cost(node: Expr) -> int:
    if isinstance(node, Extern):
        return costs.EXTERN_CALL_OPERATIONS
    if isinstance(node, Load):
        return costs.GATHER_OPERATIONS * sum(not index.is_pure for index in node.args)
    if not isinstance(node, Op) or node.name in (*PARTS, "complex"):
        return 0
    if node.name in _SLOW_OPERATIONS:
        return costs.DIVISION_OPERATIONS
    is_function = node.name in (*LIBRARY_FUNCTIONS, "pow") and node.name not in _CHEAP_FUNCTIONS
    return costs.MATH_FUNCTION_OPERATIONS if is_function else 1
