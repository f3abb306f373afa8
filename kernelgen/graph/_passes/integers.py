"""Turns products of dequantised tensors into products of their 8-bit integers, or else into weight-only layers.

The sum of `(a - p) * (b - q)` is `sum(a * b) - p * sum(b - q) - q * sum(a)`. The first term is what processors have
instructions for. The second is a constant if `b` is a weight, and the third vanishes if `q` is zero, as is usual.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from kernelgen import ops
from kernelgen._core.origin import attributed_to
from kernelgen.graph._ir.expr import Call, Constant, Expr, _part, call
from kernelgen.graph._ir.layers import CONVOLUTIONS, is_call
from kernelgen.graph._ir.quantized import dequantize, integer_conv, pack, quantize, unpack, unpack_array
from kernelgen.graph._ir.types import TensorType
from kernelgen.graph._ir.walk import operands_first, rewrite
from kernelgen.graph._passes.folding import fold_constants
from kernelgen.ops import nn
from kernelgen.ops._sizes import same

# These move elements, or choose among them by their order, so they can do so before the elements are dequantised.
_TRANSPOSES = (ops.transpose, ops.matrix_transpose)
_MOVES = (*_TRANSPOSES, ops.reshape, ops.squeeze, ops.expand_dims, ops.take, _part)
_MAX_POOLS = (nn.max_pool1d, nn.max_pool2d, nn.max_pool3d)
_EPILOGUES = (ops.add, nn.bias_add, ops.multiply, nn.relu)
_WIDEST_DIFFERENCE = 255


class _Factor(NamedTuple):
    """The operands of a `dequantize`."""

    codes: Expr
    scale: Expr | None
    zero: Expr | None

    def varies_along(self, axes: Any) -> bool:
        given = [each for each in (self.scale, self.zero) if each is not None and each.ndim]
        return any(not same(each.shape[axis], 1) for each in given for axis in axes)


def use_integers(root: Expr) -> Expr:
    if not any(is_call(node, dequantize) for node in operands_first(root)):
        return root
    for change in (_kept_narrow, _arithmetic):

        def changed(node: Expr, old: Expr, change: Any = change) -> Expr:
            if not isinstance(node, Call) or not node.args or not isinstance(node._type, TensorType):
                return node
            with attributed_to(node._origin):
                return change(node) or node

        root = fold_constants(rewrite(root, changed))
    return root


def _factor(node: Any) -> _Factor | None:
    if not is_call(node, dequantize) or node.attrs["blocks"] or node.attrs["x"].dtype not in ("int8", "uint8"):
        return None
    codes, scale, zero = (node.attrs[name] for name in ("x", "scale", "zero"))
    return _Factor(codes, scale, None if isinstance(zero, Constant) and not zero._values.any() else zero)


def _is_ordinary(scale: Expr | None) -> bool:
    """Whether multiplying 8-bit integers by it keeps their order, and dividing gives them back."""
    return isinstance(scale, Constant) and bool(((scale._values > 2.0**-100) & (scale._values < 2.0**100)).all())


def _kept_narrow(node: Call) -> Expr | None:
    """Moves an operator ahead of a `dequantize`, and drops a `quantize` that only undoes one."""
    source: Any = node.args[0]
    if (factor := _factor(source)) is None:
        return None
    if is_call(node, quantize):
        wanted = [*(source.attrs[name] for name in ("scale", "zero")), factor.codes.dtype, None, None, "float32"]
        is_inverse = list(node.attrs.values())[1:] == wanted and source.dtype == "float32"
        return factor.codes if is_inverse and _is_ordinary(factor.scale) else None
    if not is_call(node, *_MOVES) and not (is_call(node, *_MAX_POOLS) and _is_ordinary(factor.scale)):
        return None
    spread = {name: each for name in ("scale", "zero") if (each := source.attrs[name]) is not None and each.ndim}
    if spread and not is_call(node, *_TRANSPOSES):
        return None
    moved = {name: node._with([each, *node.args[1:]]) for name, each in {"x": factor.codes, **spread}.items()}
    return source._changed(**moved)  # type: ignore[no-any-return]


def _arithmetic(node: Call) -> Expr | None:
    if is_call(node, quantize):
        return _requantized(node)
    if not is_call(node, ops.matmul, nn.dense, *CONVOLUTIONS) or len(node.args) != 2:
        return None
    return _integer_product(node) or _weight_only(node)


def _requantized(node: Call) -> Expr | None:
    """A sum of scaled integers has been rounded already, so it may as well be multiplied by a rounded reciprocal."""
    x, scale = node.attrs["x"], node.attrs["scale"]
    if not _is_ordinary(scale) or scale.ndim or {x.dtype, scale.dtype, node.attrs["precision"]} != {"float32"}:
        return None
    source = x
    while is_call(source, *_EPILOGUES) and source.args:
        source = source.args[0]
    is_from_integers = is_call(source, dequantize, ops.astype) and "int" in source.args[0].dtype
    return node._changed(x=x * (1 / scale._values), scale=None) if is_from_integers and source is not x else None


def _weight_only(node: Call) -> Expr | None:
    x, weight = node.args
    if not is_call(node, ops.matmul, nn.dense) or not isinstance(weight, Call) or not is_call(weight, dequantize):
        return None
    given, is_transposed = [weight.attrs[name] for name in ("x", "scale", "zero")], is_call(node, ops.matmul)
    if weight.ndim != 2 or given[0].dtype not in ("int8", "uint8") or given[1] is None or x.dtype != node.dtype:
        return None
    arrays = [np.zeros((), "int8") if each is None else _values(each) for each in given]
    if any(each is None for each in arrays) or not arrays[0].size:
        return None
    codes, scales, zeros = (np.atleast_2d(each.T if is_transposed else each) for each in arrays)
    rows, size = (weight.attrs["blocks"] or (1, 1))[:: -1 if is_transposed else 1]
    groups, bits = max(scales.shape[1], zeros.shape[1]), given[0].attrs["bits"] if is_call(given[0], unpack) else 8
    if rows > 1:
        return None
    has_usual_zeros = (zeros == (0 if codes.dtype == "int8" else 2 ** (bits - 1))).all()
    steps, centers = (Constant(np.broadcast_to(each, (len(codes), groups))) for each in (scales, zeros))
    packed, options = Constant._sharing(pack(codes, bits)), {"bits": bits, "group_size": size if groups > 1 else None}
    return call(nn.quantized_dense, x, packed, steps, None if has_usual_zeros else centers, **options)


def _values(node: Any) -> Any:
    """None unless they are constant."""
    if is_call(node, unpack) and isinstance(node.args[0], Constant):
        return unpack_array(node.args[0]._values, *(node.attrs[name] for name in ("bits", "length", "dtype")))
    return node._values if isinstance(node, Constant) else None


def _integer_product(node: Call) -> Expr | None:
    a, b = map(_factor, node.args)
    # Weights of fewer bits would have to be stored in 8.
    if a is None or b is None or is_call(b.codes, unpack):
        return None
    if (a.scale is None) != (b.scale is None) or min(a.codes.ndim, b.codes.ndim) < 2:
        return None
    is_conv, rank = is_call(node, *CONVOLUTIONS), b.codes.ndim
    summed = tuple(range(1, rank)) if is_conv else (rank - 1 - is_call(node, ops.matmul),)
    if a.varies_along(range(rank) if is_conv else [-1]) or b.varies_along(summed):
        return None
    # Integer nodes are defined to wrap, and their corrections wrap back. A product of floats must not.
    if a.scale is not None and _greatest_sum(b, summed) >= 2**31:
        return None
    b = _signed(b)

    def placed(per_output: Expr) -> Expr:
        """From the shape of `b`, to be broadcast against the result."""
        if not per_output.ndim or is_call(node, ops.matmul):
            return per_output
        return call(ops.reshape, per_output, (-1, *[1] * (rank - 2)))

    total: Expr = _convolved(node, a, b.codes) if is_conv else node._changed(out_dtype="int32")._with([a[0], b[0]])
    if a.zero is not None:
        total -= a.zero.astype("int32") * placed(_centered_sums(b, summed))
    if b.zero is not None:
        sums = _window_sums(node, a, b.codes) if is_conv else call(ops.sum, a.codes, -1, "int32", keepdims=True)
        total -= placed(b.zero.astype("int32")) * sums
    if a.scale is None or b.scale is None:
        return total
    real: Expr = total.astype("float32") * (a.scale.astype("float32") * placed(b.scale.astype("float32")))
    return real if node.dtype == "float32" else real.astype(node.dtype)


def _centered_values(b: _Factor) -> Any:
    """None unless they are constant."""
    if not isinstance(b.codes, Constant) or not isinstance(b.zero, Constant | None):
        return None
    return b.codes._values.astype(np.int16) - (0 if b.zero is None else b.zero._values)


def _greatest_sum(b: _Factor, summed: tuple[int, ...]) -> float:
    sizes = [b.codes.shape[axis] for axis in summed]
    if not all(isinstance(size, int) for size in sizes):
        return math.inf
    if (bound := math.prod(sizes) * _WIDEST_DIFFERENCE**2) < 2**31 or (values := _centered_values(b)) is None:
        return float(bound)
    return float(np.abs(values).sum(summed, np.int64).max(initial=0)) * _WIDEST_DIFFERENCE


def _signed(b: _Factor) -> _Factor:
    """Instructions take signed weights. Unsigned ones are usually centred on 128, which then needs no correction."""
    if b.codes.dtype == "int8" or not isinstance(b.codes, Constant) or not isinstance(b.zero, Constant):
        return b
    codes, zero = (np.asarray(each._values ^ np.uint8(128)).view(np.int8) for each in (b.codes, b.zero))
    return _Factor(Constant._sharing(codes), b.scale, Constant(zero) if zero.any() else None)


def _centered_sums(b: _Factor, summed: tuple[int, ...]) -> Expr:
    if (values := _centered_values(b)) is not None:
        return Constant(values.sum(summed, np.int32, keepdims=True))
    return call(ops.sum, call(dequantize, b.codes, None, b.zero, "int32"), summed, "int32", keepdims=True)


def _convolved(node: Call, a: _Factor, filters: Expr) -> Expr:
    fill = 0 if a.zero is None else a.zero._values.item() if isinstance(a.zero, Constant) else a.zero
    geometry = (node.attrs[name] for name in ("strides", "padding", "dilation", "groups"))
    return call(integer_conv, a.codes, filters, fill, *geometry)


def _window_sums(node: Call, a: _Factor, filters: Expr) -> Expr:
    """The sum of the inputs that each output reads."""
    (count, *taps), groups = filters.shape, node.attrs["groups"]
    sums = _convolved(node, a, call(ops.ones, (groups, *taps), "int8"))
    return sums if groups == 1 else call(ops.repeat, sums, count // groups, 1)
