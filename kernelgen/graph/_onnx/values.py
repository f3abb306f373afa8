"""What flows along a model's edges: graph expressions, and tensors whose elements are known at import."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from kernelgen import ops
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir.expr import Expr
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen.graph._ir.expr import Constant, call
from kernelgen.graph._ir.quantized import unpack
from kernelgen.graph._onnx.reading import Array
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.symbolic import Symbolic, item_of
from kernelgen.ops._sizes import Shape, Size, index, tidy, wide

# A graph expression or a `Known`; a list of them for a sequence; None for an optional input that is left out.
Value = Any


class Known:
    """The elements are NumPy's numbers, or else Python's among `Symbolic` ones.

    `extents` are the symbolic sizes that they come from, which are not negative. A parameter of the model, and what
    is computed from one, also has an `expression`, so that it can still be replaced after the import.
    """

    def __init__(
        self, array: Any, dtype: str | None = None, extents: Sequence[Expr] = (), expression: Any = None
    ) -> None:
        self.array: Array = np.asarray(array)
        self.dtype = dtype or self.array.dtype.name
        self.is_symbolic = self.array.dtype == object and any(isinstance(item, Symbolic) for item in self.array.flat)
        if not self.is_symbolic:
            self.array = self.array.astype(parse_dtype(self.dtype).numpy(), copy=False)
        self.shape, self.ndim = self.array.shape, self.array.ndim
        self.extents = tuple(dict.fromkeys(extents)) if self.is_symbolic else ()
        self.expression = expression
        self._made: Any = None

    @staticmethod
    def of_sizes(sizes: Sequence[Size]) -> Known:
        items = np.array([item_of(size) for size in sizes], object)
        return Known(items, "int64", [index(size) for size in sizes if not isinstance(size, int)])

    def as_expression(self) -> Any:
        if self.expression is not None:
            return self.expression
        if self._made is None and not self.is_symbolic:
            self._made = Constant._sharing(np.asarray(self.array, order="C"))
        elif self._made is None:
            items = [(x.size if isinstance(x, Symbolic) else x, getattr(x, "below", 1)) for x in self.array.flat]
            self._made = call(from_sizes, items, self.shape, self.dtype)
        return self._made


@dataclass
class FourBits:
    """A tensor of "int4" or "uint4". Those of the file are `stored` two to a byte, and computed ones in 8 bits."""

    stored: Value
    dtype: str
    shape: Shape

    def widened(self) -> Any:
        if not isinstance(self.stored, Known):
            return self.stored
        rows = call(unpack, self.stored.as_expression(), 4, (self.shape or [1])[-1], self.dtype[:-1] + "8")
        return rows if self.shape else call(ops.reshape, rows, ())


class Stacks(list[Value]):
    """A sequence that a loop adds to, as tensors whose rows are its items. Inside the loop, the first is unknown."""

    def __init__(self, stacks: list[Value]) -> None:
        self.stacks = stacks

    def finished(self) -> list[Value]:
        if not hasattr(self.stacks[0], "shape"):
            raise Unsupported("it reads a sequence inside the loop that adds to it")
        return self.stacks

    def __len__(self) -> NoReturn:
        raise Unsupported("it changes the middle of a sequence that a loop adds to")


def from_sizes(fractions: Sequence[tuple[Size, int]], shape: Shape, dtype: str) -> Any:
    """A tensor of expressions of sizes, each over its divisor."""
    exact = [(wide(x) if isinstance(x, PrimExpr) and "int" in x.dtype else x, below) for x, below in fractions]
    items = [(ops.full((), above, dtype), below) for above, below in exact]
    return ops.reshape(ops.stack([x if below == 1 else x / float(below) for x, below in items]), shape)


def expression_of(value: Value) -> Any:
    return value.as_expression() if isinstance(value, Known) else value


def shape_of(value: Value) -> Shape:
    return tuple(map(tidy, value.shape))


def rank_of(value: Value) -> int:
    return len(value.shape)


def is_float(value: Value) -> bool:
    return parse_dtype(value.dtype).is_float


def is_constant(value: Value) -> bool:
    """Whether the elements are numbers that nothing can change."""
    return isinstance(value, Known) and not value.is_symbolic and value.expression is None
