"""Recognises the layers that have weights, and the constants that are applied to each of their channels."""

from __future__ import annotations

from typing import Any, NamedTuple

from kernelgen import ops
from kernelgen.graph._ir.expr import Call, Constant, Expr
from kernelgen.graph._ir.types import TensorType
from kernelgen.ops import nn

CONVOLUTIONS = (nn.conv, nn.conv1d, nn.conv2d, nn.conv3d, nn.depthwise_conv2d)
TRANSPOSED = (nn.conv_transpose, nn.conv1d_transpose, nn.conv2d_transpose, nn.conv3d_transpose)
SPATIAL = {1: "W", 2: "HW", 3: "DHW"}


def is_call(node: object, *defines: Any) -> bool:
    return isinstance(node, Call) and node.op.define in defines


class Layer(NamedTuple):
    """A convolution, or a product with a matrix."""

    call: Call
    data: Expr
    weight: Expr
    # The name of the weight among the call's arguments.
    weight_name: str
    # The letters of the axes of the data and of the weight. The result's are the data's.
    layout: str
    kernel_layout: str

    @property
    def channel(self) -> int:
        return self.layout.index("C")


def layer_of(node: Expr) -> Layer | None:
    if not isinstance(node, Call):
        return None
    attrs = {**node.attrs, **node.attrs.get("options", {})}
    if is_call(node, *CONVOLUTIONS, *TRANSPOSED) and 3 <= node.ndim <= 5:
        names, letters = ("x", "w"), "IO" if is_call(node, *TRANSPOSED) else "OI"
        layout = (attrs["layout"] or "NC" + SPATIAL[node.ndim - 2]).strip().upper()
        spatial = layout.replace("N", "").replace("C", "")
        default = spatial + letters[::-1] if layout.endswith("C") else letters + spatial
        kernel_layout = (attrs.get("kernel_layout") or default).strip().upper()
    elif is_call(node, nn.dense, ops.matmul):
        names, kernel_layout = (("x", "weight"), "OI") if is_call(node, nn.dense) else (("a", "b"), "IO")
        layout = "N" * (node.ndim - 1) + "C"
    else:
        return None
    data, weight = (attrs[name] for name in names)
    if not isinstance(data, Expr) or not isinstance(weight, Expr) or weight.ndim != len(kernel_layout):
        return None
    return Layer(node, data, weight, names[1], layout, kernel_layout)


class Applied(NamedTuple):
    """`source` plus, or times, an operand that changes along one axis at most."""

    source: Expr
    operand: Expr
    # None if the operand has one element.
    axis: int | None

    @property
    def values(self) -> Any:
        """As a vector. None unless they are constant."""
        return self.operand._values.reshape(-1) if isinstance(self.operand, Constant) else None


def applied(node: Expr, define: Any) -> Applied | None:
    """For `ops.add`, which `bias_add` counts as, or `ops.multiply`."""
    if not isinstance(node, Call) or len(node.args) != 2 or not isinstance(node._type, TensorType):
        return None
    if define is ops.add and is_call(node, nn.bias_add):
        orders = [(node.attrs["x"], node.attrs["bias"], [node.attrs["axis"] % node.ndim])]
    elif is_call(node, define):
        orders = [
            (source, operand, [node.ndim - operand.ndim + d for d, n in enumerate(operand.shape) if not _is_one(n)])
            for source, operand in (node.args, node.args[::-1])
        ]
    else:
        return None
    for source, operand, axes in orders:
        if source._type == node._type and operand.dtype == node.dtype and len(axes) <= 1:
            return Applied(source, operand, axes[0] if axes and not all(map(_is_one, operand.shape)) else None)
    return None


def _is_one(size: object) -> bool:
    return isinstance(size, int) and size == 1
