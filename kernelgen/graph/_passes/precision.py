"""Gives the operands of products and convolutions 16 bits. Their sums, and all other arithmetic, keep 32."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen import ops
from kernelgen._core.origin import attributed_to
from kernelgen.graph._ir.expr import Call, Expr, _part, call
from kernelgen.graph._ir.layers import CONVOLUTIONS, TRANSPOSED, is_call
from kernelgen.graph._ir.types import TensorType
from kernelgen.graph._ir.walk import operands_first
from kernelgen.ops import nn

PRODUCTS = (*CONVOLUTIONS, *TRANSPOSED, nn.dense, nn.attention, ops.matmul, ops.einsum, ops.tensordot)
# These move or choose values, so rounding before them gives the same as rounding after.
_EXACT = (
    *(ops.reshape, ops.transpose, ops.swapaxes, ops.moveaxis, ops.matrix_transpose, ops.squeeze, ops.expand_dims),
    *(ops.ravel, ops.flip, ops.concatenate, ops.stack, ops.take, ops.copy, _part, nn.embedding),
    *(nn.relu, nn.relu6, nn.max_pool, nn.max_pool1d, nn.max_pool2d, nn.max_pool3d),
)
_KEPT_WIDE = ("bias", "mask", "scale")


def to_mixed_precision(root: Expr, dtype: str) -> Expr:
    nodes, wanted_wide, narrow = operands_first(root), {root}, set[Expr]()
    for node in reversed(nodes):
        if node not in wanted_wide and is_call(node, *_EXACT) and _is_single(node):
            narrow.add(node)
        wanted_wide.update(set(node._operands) - set(_narrowed(node, node in narrow)))

    done, rounded = dict[Expr, Expr](), dict[Expr, Expr]()
    for node in nodes:
        chosen = _narrowed(node, node in narrow)
        with attributed_to(node._origin._replace(action="astype")):
            for operand in chosen:
                if operand not in rounded:
                    rounded[operand] = done[operand] if operand in narrow else done[operand].astype(dtype)
            new = node._with([(rounded if operand in chosen else done)[operand] for operand in node._operands])
            if chosen and node not in narrow:
                assert isinstance(new, Call)
                new = summed_wide(new)
        done[node] = new
    return done[root]


def _is_single(node: Expr) -> bool:
    return isinstance(node._type, TensorType) and node.dtype == "float32"


def _narrowed(node: Expr, is_narrow: bool) -> Sequence[Expr]:
    """The operands that an expression takes in 16 bits."""
    if not isinstance(node, Call) or not (is_narrow or (is_call(node, *PRODUCTS) and _is_single(node))):
        return []
    kept = [] if is_narrow else [node.attrs.get(name) for name in _KEPT_WIDE]
    return [arg for arg in node.args if _is_single(arg) and not any(arg is each for each in kept)]


def summed_wide(product: Call) -> Call:
    if is_call(product, nn.attention):
        return call(ops.astype, product, "float32")
    if is_call(product, nn.depthwise_conv2d):
        return product._changed(options=product.attrs["options"] | {"out_dtype": "float32"})
    return product._changed(out_dtype="float32")
