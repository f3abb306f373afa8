"""Normalisation. Variances are sums of squared distances from the mean, in at least 32 bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelgen import te
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import Axes, OpCall
from kernelgen.ops._reductions import Reducing
from kernelgen.ops._shapes import reshaped
from kernelgen.ops._sizes import broadcast_read, replaced, shape_of, tidy


def _parameter(call: OpCall, given: object, x: Tensor, axes: Sequence[int], what: str) -> Callable[..., Any] | None:
    """Reads, for an element of `x`, a parameter that has the shape of these axes, or is broadcast against all."""
    if given is None:
        return None
    tensor = call.tensor(given)
    axes = axes if tensor.ndim <= len(axes) else range(x.ndim)
    call.broadcast_to(shape_of(tensor), [shape_of(x)[d] for d in axes], what)
    dtype = types.working(types.floating(types.type_of(x)))
    return lambda *i: broadcast_read(tensor, [i[d] for d in axes]).astype(dtype)


def _affine(
    call: OpCall, x: Tensor, normal: Callable[..., Any], gamma: object, beta: object, axes: Sequence[int]
) -> Tensor:
    scale, shift = _parameter(call, gamma, x, axes, "gamma"), _parameter(call, beta, x, axes, "beta")

    def element(*i: Any) -> Any:
        value = normal(*i) * scale(*i) if scale else normal(*i)
        return (value + shift(*i) if shift else value).astype(types.floating(types.type_of(x)))

    return call.compute(shape_of(x), element)


def _standardized(r: Reducing, epsilon: Any, centered: bool = True) -> Callable[..., Any]:
    inner, name = types.working(types.floating(r.dtype)), r.call.name
    if centered:
        mean, squares = r.squared_deviations(inner)
    else:
        squares = r.reduce(te.sum, lambda *i: r.x(*i).astype(inner) ** 2, f"{name}_squares")
    count, least = types.cast(r.count, inner), types.cast(epsilon, inner)
    factor = r.finish(lambda *i: 1 / te.sqrt(squares(*i) / count + least), f"{name}_factor")
    return lambda *i: (r.x(*i).astype(inner) - r.at(mean, i) if centered else r.x(*i).astype(inner)) * r.at(factor, i)


def layer_norm(x: object, gamma: object = None, beta: object = None, axis: Axes = -1, epsilon: Any = 1e-5) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * gamma + beta` over one axis or several, whose shape `gamma` has."""
    r = Reducing("layer_norm", x, axis)
    return _affine(r.call, r.x, _standardized(r, epsilon), gamma, beta, r.axes)


def rms_norm(x: object, gamma: object = None, axis: Axes = -1, epsilon: Any = 1e-5) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * gamma`."""
    r = Reducing("rms_norm", x, axis)
    return _affine(r.call, r.x, _standardized(r, epsilon, centered=False), gamma, None, r.axes)


def batch_norm(
    x: object,
    gamma: object = None,
    beta: object = None,
    mean: object = None,
    variance: object = None,
    axis: int = 1,
    epsilon: Any = 1e-5,
) -> Tensor:
    """Normalises each channel along `axis`: with the `mean` and `variance` given, or else with the batch's own."""
    call = OpCall("batch_norm")
    tensor = call.tensor(x)
    d = call.axis(axis, tensor.ndim)
    if mean is None and variance is None:
        r = Reducing("batch_norm", tensor, replaced(range(tensor.ndim), d))
        return _affine(call, tensor, _standardized(r, epsilon), gamma, beta, [d])
    inner = types.working(types.floating(types.type_of(tensor)))
    center = _parameter(call, mean, tensor, [d], "The mean")
    if center is None or variance is None:
        call.refuse("Give both the mean and the variance, or neither.")
    spread, least = call.tensor(variance), types.cast(epsilon, inner)
    factors = call.compute(
        shape_of(spread), lambda *i: 1 / te.sqrt(spread(*i).astype(inner) + least), "batch_norm_factor"
    )
    factor = _parameter(call, factors, tensor, [d], "The variance")
    assert factor is not None
    return _affine(call, tensor, lambda *i: (tensor(*i).astype(inner) - center(*i)) * factor(*i), gamma, beta, [d])


def instance_norm(x: object, gamma: object = None, beta: object = None, axis: int = 1, epsilon: Any = 1e-5) -> Tensor:
    """Normalises each channel of each sample. The channels are along `axis`, and the samples along the first."""
    call = OpCall("instance_norm")
    tensor = call.tensor(x)
    d = call.axes((0, axis), tensor.ndim)[1]
    r = Reducing("instance_norm", tensor, [other for other in range(1, tensor.ndim) if other != d])
    return _affine(call, tensor, _standardized(r, epsilon), gamma, beta, [d])


def group_norm(
    x: object, groups: int, gamma: object = None, beta: object = None, axis: int = 1, epsilon: Any = 1e-5
) -> Tensor:
    """Normalises each of `groups` runs of channels of each sample. `gamma` and `beta` have a value for each channel."""
    call = OpCall("group_norm")
    tensor, groups = call.tensor(x), call.integer(groups, "The number of groups", 1)
    d, shape = call.axes((0, axis), tensor.ndim)[1], shape_of(tensor)
    each = tidy(shape[d] // groups)
    call.require(shape[d], "eq", each * groups, f"{{0}} channels cannot be split into {groups} equal groups.")
    grouped = reshaped(call, tensor, replaced(shape, d, groups, each))
    normal = _standardized(Reducing("group_norm", grouped, [a for a in range(1, grouped.ndim) if a != d]), epsilon)
    return _affine(call, tensor, lambda *i: normal(*replaced(i, d, i[d] // each, i[d] % each)), gamma, beta, [d])
