"""Memory with strides, as imperative code sees a tensor, and the tensor intrinsics that are written on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import substitute
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Code


class BufferView:
    """The record behind a `tir.Buffer`. Its attributes are stored in this order."""

    def __init__(self, name: str, dtype: DType, shape: tuple[Expr, ...]) -> None:
        self.name, self.offset_factor, self.shape = name, 1, shape
        self.declared_strides: Sequence[Expr] | None = None
        self.offset: Expr = make.ZERO
        self.scope, self.broadcasts = "global", False
        # Positions count from the first element, in strides that are filled in by `bind`.
        self.memory = Buffer(name, dtype, (simplify(make.product(shape)),))
        self.strides = [Var(f"{name}.stride", INDEX, is_from_host=True) for _ in shape]
        self.is_used_flat = False

    def bind(
        self, shape: Sequence[Expr], strides: Sequence[Expr], offset: Expr, values: dict[Expr, Expr]
    ) -> str | None:
        """Adds to `values` what this buffer's variables are in some memory, or says why it cannot be there."""
        values.update(zip(self.strides, strides, strict=True))
        assumed = self.declared_strides or (compact_strides(self.shape) if self.is_used_flat else strides)
        pairs = [("size", *pair) for pair in zip(self.shape, shape, strict=True)]
        pairs += [
            ("stride", a, b)
            for a, b, extent in zip(assumed, strides, shape, strict=True)
            if extent is not make.ONE or is_variable(a)
        ]
        for what, declared, actual in pairs:
            if not bind_variable(declared, actual, values):
                expected, found = format_expr(declared), format_expr(actual)
                return f"{self.name} is declared with the {what} {expected}, but the memory has {found}"
        bind_variable(self.offset, offset, values)
        return None


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """The record behind a `TensorIntrin`."""

    name: str
    definition: Definition
    # What the code uses for each tensor of the definition.
    views: dict[Buffer, BufferView]
    # The whole computation; and for a reduction, optionally, its start and one more part of it.
    body: Code | None
    reset: Code | None
    update: Code | None


def compact_strides(shape: Sequence[Expr]) -> list[Expr]:
    return [simplify(make.product(shape[dimension + 1 :])) for dimension in range(len(shape))]


def is_variable(index: Expr) -> bool:
    return is_op(index, "cast") and isinstance(index.args[0], Var)


def bind_variable(declared: Expr, actual: Expr, values: dict[Expr, Expr]) -> bool:
    """Whether a declared index can equal an actual one. A variable that has no value yet takes it."""
    if declared is not actual and is_variable(declared) and declared not in values:
        values[declared], values[declared.args[0]] = actual, make.cast(actual, declared.args[0].dtype)
    return declared is actual or Poly.of(substitute(declared, values)) == Poly.of(actual)
