"""The layers whose classic arguments differ from those in `kg.ops.nn`. Each only rearranges a call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen import ops
from kernelgen._core.origin import user_origin
from kernelgen.errors import DefinitionError
from kernelgen.graph._ir.classic_operators import Operators
from kernelgen.graph._ir.expr import Call, Expr, Tuple, Var, call
from kernelgen.graph._ir.layers import SPATIAL
from kernelgen.graph._ir.types import TensorType
from kernelgen.graph._ir.walk import variables
from kernelgen.ops import nn
from kernelgen.ops._call import listed


def _known(value: object) -> TensorType | None:
    """The type of a tensor, unless it waits for that of a variable."""
    if not isinstance(value, Expr) or not (value._type or all(each._type for each in variables(value))):
        return None
    return kind if isinstance(kind := value.checked_type, TensorType) else None


def _imply(weight: object, shape: Sequence[Any], data: TensorType, what: str) -> None:
    """Gives a variable that has no type the shape that its layer needs, and checks any other. None is any size."""
    if isinstance(weight, Var) and weight._type is None:
        if all(size is not None for size in shape):
            weight._type = TensorType(shape, weight._dtype or data.dtype)
    elif what and (kind := _known(weight)) and kind.ndim == len(shape):
        pairs = [(a, b) for a, b in zip(kind.shape, shape, strict=True) if isinstance(a, int) and isinstance(b, int)]
        if any(a != b for a, b in pairs):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            rule = f"With {what} and an input of the shape {data.shape}, the weight must have the shape ({wanted})."
            raise DefinitionError(user_origin("layer").explain(rule, f"It has the shape {kind.shape}."))


def _letters(layout: object) -> str:
    return str(layout).strip().upper()


def _in_layout(result: Call, layout: str, wanted: str | None) -> Call:
    if not wanted or (wanted := _letters(wanted)) == (layout := _letters(layout)):
        return result
    if sorted(wanted) != sorted(layout):
        rule = f"out_layout must be the letters {layout} in some order, not {wanted!r}."
        raise DefinitionError(user_origin("layer").explain(rule))
    return call(ops.transpose, result, tuple(map(layout.index, wanted)))


def _imply_filters(data: Any, weight: Any, layouts: Sequence[str], sizes: Sequence[Any], is_transposed: bool) -> None:
    (groups, channels, kernel_size), (layout, kernel_layout) = sizes, map(_letters, layouts)
    if isinstance(channels, str) or isinstance(kernel_size, str):
        rule = "By position, `groups` is followed by `channels` and `kernel_size`. Give a layout by name, as layout=."
        raise DefinitionError(user_origin("layer").explain(rule))
    spatial = SPATIAL.get(len(layout) - 2, "")
    is_valid = sorted(layout) == sorted("NC" + spatial) and sorted(kernel_layout) == sorted("OI" + spatial)
    # The operator itself says what is wrong with anything else.
    if not is_valid or not isinstance(groups, int) or groups < 1 or not (kind := _known(data)):
        return
    if kind.ndim != len(layout):
        return
    inputs, taps = kind.shape[layout.index("C")], listed(kernel_size) if kernel_size is not None else (None,)
    if len(taps) not in (1, len(spatial)):
        rule = f"kernel_size must be one number or {len(spatial)}, not {kernel_size!r}."
        raise DefinitionError(user_origin("layer").explain(rule))
    extents = dict(zip(spatial, taps * len(spatial), strict=False))
    if is_transposed:
        extents |= {"I": inputs, "O": channels and channels // groups}
    else:
        extents |= {"I": inputs // groups, "O": channels}
    given = [f"{name}={size}" for name, size in (("channels", channels), ("kernel_size", kernel_size)) if size]
    what = ", ".join([*given, f"kernel_layout={kernel_layout}"]) if given else ""
    _imply(weight, [extents[letter] for letter in kernel_layout], kind, what)


def _per_channel(weight: Any, kernel_layout: str, groups: Any, data: Any, layout: str) -> Any:
    """A classic depthwise filter has the channels as O, and as I the number of outputs of each."""
    order, kind, source = _letters(kernel_layout), _known(weight), _known(data)
    if not kind or not source or groups == 1 or kind.ndim != len(order) or not {"O", "I"} <= set(order):
        return weight
    o, i, channels = order.index("O"), order.index("I"), dict(zip(_letters(layout), source.shape, strict=False))
    if not (kind.shape[o] == groups == channels.get("C") and kind.shape[i] != 1 and i == o + 1):
        return weight
    return call(ops.reshape, weight, (*kind.shape[:o], -1, 1, *kind.shape[i + 1 :]))


def _convolution(rank: int) -> Callable[..., Call]:
    def convolve(
        data: Any,
        weight: Any,
        strides: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        channels: Any = None,
        kernel_size: Any = None,
        data_layout: str = "NC" + SPATIAL[rank],
        kernel_layout: str = "OI" + SPATIAL[rank],
        out_layout: str = "",
        out_dtype: Any = "",
    ) -> Call:
        """The convolution of `kg.ops.nn`. `channels` and `kernel_size` give a weight its shape, or check it."""
        weight = _per_channel(weight, kernel_layout, groups, data, data_layout)
        _imply_filters(data, weight, (data_layout, kernel_layout), (groups, channels, kernel_size), False)
        arguments = strides, padding, dilation, groups, data_layout, kernel_layout, out_dtype or None
        return _in_layout(call(getattr(nn, f"conv{rank}d"), data, weight, *arguments), data_layout, out_layout)

    return convolve


def _transposed(rank: int) -> Callable[..., Call]:
    def convolve(
        data: Any,
        weight: Any,
        strides: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        channels: Any = None,
        kernel_size: Any = None,
        data_layout: str = "NC" + SPATIAL[rank],
        kernel_layout: str = "IO" + SPATIAL[rank],
        out_layout: str = "",
        output_padding: Any = 0,
        out_dtype: Any = "",
    ) -> Call:
        """The transposed convolution of `kg.ops.nn`, with the arguments of the convolution."""
        _imply_filters(data, weight, (data_layout, kernel_layout), (groups, channels, kernel_size), True)
        arguments = strides, padding, output_padding, dilation, groups, data_layout, kernel_layout, out_dtype or None
        result = call(getattr(nn, f"conv{rank}d_transpose"), data, weight, *arguments)
        return _in_layout(result, data_layout, out_layout)

    return convolve


def _pools(rank: int) -> Operators:
    usual = "NC" + SPATIAL[rank]

    def sliding(name: str) -> Callable[..., Call]:
        def pool(
            data: Any,
            pool_size: Any = 1,
            strides: Any = 1,
            dilation: Any = 1,
            padding: Any = 0,
            layout: str = usual,
            out_layout: str = "",
            ceil_mode: bool = False,
            count_include_pad: bool = False,
        ) -> Call:
            """The pooling of `kg.ops.nn`. By default the strides are 1, and a mean does not count the padding."""
            own = {"count_include_pad": count_include_pad} if "avg" in name else {}
            result = call(getattr(nn, name), data, pool_size, strides, padding, dilation, ceil_mode, layout, **own)
            return _in_layout(result, layout, out_layout)

        return pool

    def adaptive(name: str) -> Callable[..., Call]:
        def pool(data: Any, output_size: Any = None, layout: str = usual, out_layout: str = "") -> Call:
            """Pools over windows that cover the input and give `output_size`."""
            return _in_layout(call(getattr(nn, name), data, output_size, layout), layout, out_layout)

        return pool

    def whole(name: str) -> Callable[..., Call]:
        def pool(data: Any, layout: str = usual, out_layout: str = "") -> Call:
            """Pools over all the positions."""
            return _in_layout(call(getattr(nn, name if rank == 2 else name[:-2]), data, layout), layout, out_layout)

        return pool

    makers = {"": sliding, "adaptive_": adaptive, "global_": whole}
    names = {f"{prefix}{kind}_pool{rank}d": make for prefix, make in makers.items() for kind in ("max", "avg")}
    return {name: make(name) for name, make in names.items()}


def _imply_vectors(data: Any, axis: Any, *vectors: Any) -> None:
    if (kind := _known(data)) and isinstance(axis, int) and -kind.ndim <= axis < kind.ndim:
        for vector in vectors:
            _imply(vector, [kind.shape[axis]], kind, "")


def dense(data: Any, weight: Any, units: Any = None, out_dtype: Any = "", *, bias: Any = None) -> Call:
    """`data @ weight.T`, plus any bias. `units` gives the weight its shape, or checks it."""
    if isinstance(units, Expr):
        units, bias = None, units
    if units is not None and (kind := _known(data)) and kind.ndim:
        _imply(weight, [units, kind.shape[-1]], kind, f"units={units}")
        _imply(bias, [units], kind, "")
    return call(nn.dense, data, weight, bias, out_dtype or None)


def matmul(
    tensor_a: Any,
    tensor_b: Any,
    units: Any = None,
    out_dtype: Any = "",
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Call:
    """The matrix product, with either operand transposed."""
    a = call(ops.matrix_transpose, tensor_a) if transpose_a else tensor_a
    if units is not None and (kind := _known(a)) and kind.ndim:
        _imply(tensor_b, [kind.shape[-1], units][:: -1 if transpose_b else 1], kind, f"units={units}")
    b = call(ops.matrix_transpose, tensor_b) if transpose_b else tensor_b
    return call(ops.matmul, a, b, out_dtype=out_dtype or None)


def batch_matmul(
    tensor_a: Any, tensor_b: Any, out_dtype: Any = "", transpose_a: bool = False, transpose_b: bool = True
) -> Call:
    """`matmul`, with the second operand transposed by default."""
    return matmul(tensor_a, tensor_b, None, out_dtype, transpose_a, transpose_b)


def bias_add(data: Any, bias: Any, axis: int = 1) -> Call:
    """`data` plus a vector, which is broadcast along `axis`."""
    _imply_vectors(data, axis, bias)
    return call(nn.bias_add, data, bias, axis)


def prelu(data: Any, alpha: Any, axis: int = 1) -> Call:
    """`leaky_relu` with a slope for each channel."""
    _imply_vectors(data, axis, alpha)
    return call(nn.prelu, data, alpha, axis)


def batch_norm(
    data: Any,
    gamma: Any = None,
    beta: Any = None,
    moving_mean: Any = None,
    moving_var: Any = None,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Expr:
    """The normalised tensor, the mean and the variance: take the first, with `[0]`. Without those, it alone."""
    _imply_vectors(data, axis, gamma, beta, moving_mean, moving_var)
    given = gamma if scale else None, beta if center else None, moving_mean, moving_var
    normal = call(nn.batch_norm, data, *given, axis, epsilon)
    return normal if moving_mean is None or moving_var is None else Tuple([normal, moving_mean, moving_var])


def _norm(define: Callable[..., Any], usual_axis: int) -> Callable[..., Call]:
    def norm(
        data: Any,
        gamma: Any = None,
        beta: Any = None,
        axis: Any = usual_axis,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
    ) -> Call:
        """The norm of `kg.ops.nn`. Without `center` it leaves `beta` out, and without `scale`, `gamma`."""
        _imply_vectors(data, axis, gamma, beta)
        return call(define, data, gamma if scale else None, beta if center else None, axis, epsilon)

    return norm


def group_norm(
    data: Any,
    gamma: Any = None,
    beta: Any = None,
    num_groups: Any = None,
    axis: int = 1,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Call:
    """Normalises each of `num_groups` runs of channels of each sample."""
    if isinstance(gamma, int) or num_groups is None:  # the order of kg.ops
        num_groups, gamma, beta = gamma, beta, num_groups
    _imply_vectors(data, axis, gamma, beta)
    return call(nn.group_norm, data, num_groups, gamma if scale else None, beta if center else None, axis, epsilon)


def batch_flatten(data: Any) -> Call:
    """A matrix with a row for each sample."""
    return call(_batch_flatten, data)


def _batch_flatten(x: Any) -> Any:
    return ops.reshape(x, (*x.shape[:1], math.prod(x.shape[1:])))


def dropout(data: Any, rate: float = 0.5) -> Any:
    """The data itself, since a model is built for inference."""
    return data


def pad(data: Any, pad_width: Any, pad_value: Any = 0, pad_mode: str = "constant") -> Call:
    """`kg.ops.pad`."""
    return call(ops.pad, data, pad_width, pad_mode, constant_values=pad_value)


def layers() -> Operators:
    own = (dense, matmul, batch_matmul, bias_add, prelu, batch_norm, group_norm, batch_flatten, dropout, pad)
    found: Operators = {function.__name__: function for function in own}
    found |= {"layer_norm": _norm(nn.layer_norm, -1), "instance_norm": _norm(nn.instance_norm, 1)}
    for rank in SPATIAL:
        found |= {f"conv{rank}d": _convolution(rank), f"conv{rank}d_transpose": _transposed(rank), **_pools(rank)}
    return found
