"""A result whose shape depends on data. Kernels fill an array of its greatest shape, and the call then cuts that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen import ops, te
from kernelgen._core.arith.ranges import extreme
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir.expr import Expr
from kernelgen._core.ir.varying import is_varying
from kernelgen._language.tensor.expression import value_of
from kernelgen._language.tensor.looping import facts_about
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producer_of
from kernelgen._runtime.devices import ndarray
from kernelgen.errors import DefinitionError


def with_its_shape(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The tensor in an array that holds it in any call, and its shape."""
    extents = buffer_of(tensor).shape
    sizes = list(map(value_of, extents))

    def bound(extent: Expr) -> Any:
        if (most := extreme(extent, 1, lambda part: not is_varying(part), facts_about(extent))) is None:
            rule = f"The shape of {tensor.name} depends on data, and nothing bounds it."
            raise DefinitionError(producer_of(tensor).origin.explain(rule, "Limit the size with min(size, most)."))
        return te.max(value_of(simplify(most)), 0)

    def element(*i: Any) -> Any:
        inside = te.all(*(k < size for k, size in zip(i, sizes, strict=True)))
        return te.if_then_else(inside, tensor(*i), te.const(0, tensor.dtype))

    shape = ops.stack([te.compute((), lambda size=size: size.astype("int64"), "size") for size in sizes])
    return te.compute(list(map(bound, extents)), element, tensor.name), shape


class Trimmed:
    """The form of such a result: a group of the array and its shape, which is made into the part that counts."""

    @staticmethod
    def _make(items: Sequence[Any]) -> Any:
        array, shape = items
        if isinstance(array, ndarray.NDArray):
            return ndarray.array(Trimmed._make([array.numpy(), shape.numpy()]), array.device)
        part = array[tuple(slice(size) for size in (shape.get() if hasattr(shape, "get") else shape).tolist())]
        return part.copy() if isinstance(part, np.ndarray) else part
