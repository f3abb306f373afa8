"""Proves that an address is a multiple of a vector's width, from the arithmetic that gives it."""

from __future__ import annotations

from kernelgen._core.ir.expr import Expr, Load, Op, Var, int_value
from kernelgen._core.ir.walk import postorder

_ALL_BITS = 64


class Alignment:
    """Arrays start at a multiple of `vector_bytes`, or of their widest access if that is less."""

    def __init__(self, vector_bytes: int) -> None:
        self._vector_bytes = vector_bytes
        # How many of the lowest bits of each value are known to be zero.
        self._zeros: dict[Expr, int] = {}

    def define(self, var: Var, value: Expr) -> None:
        self._zeros[var] = self._zeros_of(value)

    def holds(self, access: Load) -> bool:
        step = access.dtype.scalar.itemsize << self._zeros_of(access.args[0].args[0])
        return step % min(access.dtype.itemsize, self._vector_bytes) == 0

    def _zeros_of(self, root: Expr) -> int:
        # A variable may be defined again in another copy of the code, so nothing else is remembered.
        found: dict[Expr, int] = {}
        for node in postorder([root]):
            args, name = [found[arg] for arg in node.args], node.name if isinstance(node, Op) else ""
            if not (node.dtype.is_integer or node.dtype.is_index):
                found[node] = 0
            elif (value := int_value(node)) is not None:
                found[node] = (value & -value).bit_length() - 1 if value else _ALL_BITS
            elif name in ("add", "sub", "neg", "min", "max", "cast", "truncmod", "bit_or"):
                found[node] = min(args)
            elif name in ("mul", "bit_and"):
                found[node] = sum(args) if name == "mul" else max(args)
            else:
                found[node] = min(args[1:]) if name == "select" else self._zeros.get(node, 0)
        return found[root]
