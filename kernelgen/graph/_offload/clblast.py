"""The plug-in for CLBlast, a BLAS for OpenCL. Version 1 of its interface has GEMM, and version 2 adds CONVGEMM."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from kernelgen import nd, ops
from kernelgen._jit.function import jit
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen.errors import DeviceError
from kernelgen.graph._offload.plugins import Description, Pattern, Plugin, memory_of, queue_of

# The values of the enumerations in clblast_c.h.
_ROW_MAJOR, _PLAIN, _TRANSPOSED, _CROSS_CORRELATION = 101, 111, 112, 151
_ROUTINES = {1: "CLBlastSgemm", 2: "CLBlastSconvgemm"}
_REALS = {"float32": ("S", ctypes.c_float), "float64": ("D", ctypes.c_double)}
_ACTIVATIONS = ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish", "gelu")

Step = Callable[[], object]


def _is_real(region: Description) -> bool:
    tensors = [*region["inputs"], region["output"]]
    is_empty = any(0 in tensor["shape"] for tensor in tensors)
    return not is_empty and any(all(tensor["dtype"] == dtype for tensor in tensors) for dtype in _REALS)


def _is_plain_convolution(region: Description) -> bool:
    return _is_real(region) and region["attributes"]["groups"] == 1 and min(region["attributes"]["padding"]) >= 0


class CLBlast(Plugin):
    name, device_kind, versions = "clblast", "opencl", (1, 2)
    patterns = (
        Pattern("dense", bias=True, activations=_ACTIVATIONS, since=1, accepts=_is_real),
        Pattern("conv2d", bias=True, activations=_ACTIVATIONS, since=2, accepts=_is_plain_convolution),
    )

    def installed_versions(self, device: Device) -> Collection[int]:
        return [version for version, routine in _ROUTINES.items() if hasattr(_library(), routine)]

    def prepare(self, region: Description, inputs: Sequence[NDArray], output: NDArray, version: int) -> Step:
        steps = (_dense if region["operator"] == "dense" else _convolution)(region, inputs, output)

        def run() -> None:
            for step in steps:
                step()

        return run


PLUGIN = CLBlast()


@functools.cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(ctypes.util.find_library("clblast") or "libclblast.so.1")
    except OSError:
        return None


def _dense(region: Description, inputs: Sequence[NDArray], output: NDArray) -> list[Step]:
    data, weight, *bias = inputs
    rows, columns, depth = math.prod(data.shape[:-1]), output.shape[-1], data.shape[-1]
    real, is_transposed = _REALS[output.dtype][1], region["attributes"]["kernel_layout"] == "OI"
    modes = map(ctypes.c_int, (_ROW_MAJOR, _PLAIN, _TRANSPOSED if is_transposed else _PLAIN))
    operands = data, 0, depth, weight, 0, weight.shape[1]
    product = _routine("gemm", output, *modes, rows, columns, depth, real(1), *operands, real(0), output, 0, columns)
    return [product, *_epilogue(output, output, bias, len(output.shape) - 1, None, region["activation"])]


def _convolution(region: Description, inputs: Sequence[NDArray], output: NDArray) -> list[Step]:
    """CONVGEMM takes NCHW and OIHW, and the same padding at both ends. Kernels of our own make up any difference."""
    (data, weight, *bias), attributes, steps = inputs, region["attributes"], list[Step]()
    layout, (top, left, bottom, right) = attributes["layout"], attributes["padding"]
    padding = min(top, bottom), min(left, right)

    def arranged(array: NDArray, order: Sequence[int], ends: Sequence[tuple[int, int]]) -> NDArray:
        if list(order) == sorted(order) and not any(map(sum, ends)):
            return array
        made = nd.empty([array.shape[d] + sum(e) for d, e in zip(order, ends, strict=True)], array.dtype, array.device)
        steps.append(functools.partial(_arranging(tuple(order), tuple(ends)), array, out=made))
        return made

    extra = (top - padding[0], bottom - padding[0]), (left - padding[1], right - padding[1])
    data = arranged(data, [*map(layout.index, "NCHW")], [(0, 0), (0, 0), *extra])
    weight = arranged(weight, [*map(attributes["kernel_layout"].index, "OIHW")], [(0, 0)] * 4)
    shape = [output.shape[layout.index(letter)] for letter in "NCHW"]
    sums = output if layout == "NCHW" else nd.empty(shape, output.dtype, output.device)
    geometry = *data.shape[1:], *weight.shape[2:], *padding, *attributes["strides"], *attributes["dilation"]
    operands = weight.shape[0], data.shape[0], data, 0, weight, 0, sums, 0
    steps.append(_routine("convgemm", output, ctypes.c_int(_CROSS_CORRELATION), *geometry, *operands))
    order = None if sums is output else tuple(map("NCHW".index, layout))
    return steps + _epilogue(sums, output, bias, 1, order, region["activation"])


def _routine(name: str, output: NDArray, *args: Any) -> Step:
    """A whole number among the arguments is a `size_t`, and an array is its buffer."""
    name = f"CLBlast{_REALS[output.dtype][0]}{name}"
    function, queue = getattr(_library(), name), ctypes.c_void_p(queue_of(output.device).int_ptr)

    def converted(arg: Any) -> Any:
        if isinstance(arg, NDArray):
            return ctypes.c_void_p(memory_of(arg).int_ptr)
        return ctypes.c_size_t(arg) if isinstance(arg, int) else arg

    def run() -> None:
        if status := function(*map(converted, args), ctypes.byref(queue), None):
            raise DeviceError(f"{name} failed on {output.device}, with the status {status}.")

    return run


def _epilogue(
    sums: NDArray, output: NDArray, bias: Sequence[NDArray], axis: int, order: Any, activation: str | None
) -> list[Step]:
    """CLBlast has no bias and no activation, so one kernel applies both."""
    if not bias and not activation and sums is output:
        return []
    return [functools.partial(_finishing(axis, order, activation), sums, *bias, out=output)]


@functools.cache
def _arranging(order: tuple[int, ...], ends: tuple[tuple[int, int], ...]) -> Any:
    def arrange(x: Any) -> Any:
        return ops.pad(ops.transpose(x, order), ends)

    return jit(arrange)


@functools.cache
def _finishing(axis: int, order: tuple[int, ...] | None, activation: str | None) -> Any:
    def finish(x: Any, bias: Any = None) -> Any:
        x = x if bias is None else ops.nn.bias_add(x, ops.ravel(bias), axis)
        x = getattr(ops.nn, activation)(x) if activation else x
        return ops.transpose(x, order) if order else x

    return jit(finish)
