"""From a graph to `te` tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from kernelgen import te
from kernelgen._tensor.tensor import Tensor
from kernelgen.graph._expr import Call, Constant, Expr, Tuple, TupleGetItem
from kernelgen.graph._walk import postorder


def to_tensors(root: Expr, given: Mapping[Expr, Any]) -> Any:
    """A tensor, or nested tuples of them. A constant becomes a placeholder that keeps its values."""
    values = dict(given)
    for node in postorder(root):
        if node not in values:
            values[node] = lower_node(node, [values[operand] for operand in node._operands])
    return values[root]


def lower_node(node: Expr, operands: list[Any]) -> Any:
    if isinstance(node, Call):
        return node.op.apply(node._arguments, operands, node._origin)
    if isinstance(node, Tuple):
        return tuple(operands)
    if isinstance(node, TupleGetItem):
        return operands[0][node.index]
    assert isinstance(node, Constant)
    array = node._values
    if array.size == 1:
        return te.compute(array.shape, lambda *_: te.const(array.item(), array.dtype), "constant")
    tensor = te.placeholder(array.shape, array.dtype, "weight")
    tensor.op._values = array
    return tensor


def leaves(value: Any) -> Iterator[Tensor]:
    if isinstance(value, tuple):
        for field in value:
            yield from leaves(field)
    else:
        yield value
