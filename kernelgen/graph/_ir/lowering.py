"""From a graph to `te` tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kernelgen import ops, te
from kernelgen._language.tensor.constants import hold_values
from kernelgen._language.tensor.producers import Producer
from kernelgen._language.tensor.tensor import PlaceholderOp, Tensor, buffer_of, producers_behind
from kernelgen.graph._ir.expr import Call, Constant, Expr, Tuple, TupleGetItem
from kernelgen.graph._ir.operator import leaves, placeholders
from kernelgen.graph._ir.walk import operands_first


def to_tensors(
    root: Expr, given: Mapping[Expr, Any], lower: Callable[[Expr, list[Any]], Any] | None = None
) -> dict[Expr, Any]:
    """A tensor, or nested tuples of them, for each expression. A constant is a placeholder that keeps its values."""
    values = dict(given)
    for node in operands_first(root):
        if node not in values:
            values[node] = (lower or lower_node)(node, [values[operand] for operand in node._operands])
    return values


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
    return weight(array)


def weight(array: Any) -> Tensor:
    tensor = te.placeholder(array.shape, array.dtype, "weight")
    hold_values(tensor, array)
    return tensor


def stages_of(node: Call) -> list[Producer]:
    """Those of one call by itself, on placeholders."""
    return producers_behind(leaves(lower_node(node, [placeholders(arg.checked_type, "operand") for arg in node.args])))


def new_outputs(tensors: Iterable[Tensor]) -> list[Tensor]:
    """With a copy in place of each that is an input, or is there twice."""
    outputs: dict[object, Tensor] = {}
    for tensor in tensors:
        is_new = buffer_of(tensor) not in outputs and not isinstance(tensor.op, PlaceholderOp)
        chosen = tensor if is_new else ops.copy(tensor)
        outputs[buffer_of(chosen)] = chosen
    return list(outputs.values())
