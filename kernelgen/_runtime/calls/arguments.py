"""Checks a call's arrays against a program, in all but their extents, and words what is wrong."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.program import Program
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import Layout
from kernelgen.errors import ArgumentError


class OverlapError(ArgumentError):
    """Nothing has been launched, so the call can be made again with other arrays."""


def label(program: Program, param: Buffer | int) -> str:
    """How a message names a parameter, or the one at a position: `add: argument 2 (B)`."""
    return f"{program.name}: {mention(program, param if isinstance(param, int) else program.params.index(param))}"


def mention(program: Program, position: int) -> str:
    return f"argument {position + 1} ({program.params[position].name})"


def count_error(program: Program, given: int) -> ArgumentError:
    names = [param.name for param in program.params]
    listed = ", ".join(names if len(names) <= 12 else [*names[:10], "...", names[-1]])
    return ArgumentError(f"{program.name}({listed}) takes {len(names)} arguments, but was given {given}.")


def type_error(program: Program, position: int, given: object, kind: str) -> ArgumentError:
    wanted = "an NDArray or a NumPy array" if kind == "cpu" else f"an NDArray or another library's array on {kind}"
    return ArgumentError(
        f"{label(program, position)} must be {wanted}, but is of type {type(given).__name__}. "
        f"Make one with kg.nd.array(values, kg.device({kind!r}))."
    )


def overlap_error(program: Program, first: int, second: int) -> OverlapError:
    """Two arguments share memory, and at least one of them is an output."""
    output, other = (second, first) if program.params[second] in program.outputs else (first, second)
    return OverlapError(
        f"{label(program, output)} is written, and overlaps {mention(program, other)}. "
        "Give the output an array of its own."
    )


def repeats_elements(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether two elements of an array may share memory. No slice or transpose of a dense array counts."""
    reach = itemsize
    for stride, size in sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True) if size > 1):
        if stride < reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False


def check_arrays(program: Program, kind: str, layouts: Sequence[Layout]) -> tuple[Device, list[tuple[int, ...] | None]]:
    """Gives the arrays' device, and their shapes by position. A scalar has none, nor has an array that is not given."""
    device = None
    shapes: list[tuple[int, ...] | None] = [None] * len(program.params)
    buffers = [(position, param) for position, param in enumerate(program.params) if isinstance(param, Buffer)]
    for (position, param), arg in zip(buffers, layouts, strict=False):
        if arg.device.kind != kind:
            raise ArgumentError(
                f"{label(program, param)} is on {arg.device}, but the module runs on {kind}. "
                f"Move it with .copyto(kg.device({kind!r}))."
            )
        device = device or arg.device
        if arg.device is not device:
            raise ArgumentError(f"{label(program, param)} is on {arg.device}, but earlier arguments are on {device}.")
        if param in program.outputs and not arg.is_writable:
            raise ArgumentError(f"{label(program, param)} is written, but the array is read-only.")
        shapes[position] = _shape_in_elements(program, param, arg)
    return device or Device(kind), shapes


def _shape_in_elements(program: Program, param: Buffer, arg: Layout) -> tuple[int, ...]:
    dtype, shape = arg.dtype, arg.shape
    # An array that came from NumPy has a vector's lanes as its last axis. A complex number's parts may be so too.
    vector = param.dtype.as_lanes
    if vector.lanes > 1 and dtype == vector.scalar and shape[-1:] == (vector.lanes,):
        dtype, shape = param.dtype, shape[:-1]
    if dtype not in (param.dtype, vector):
        raise ArgumentError(f"{label(program, param)} must have dtype {param.dtype}, but has {arg.dtype}.")
    if len(shape) != len(param.shape):
        raise ArgumentError(f"{label(program, param)} must have rank {len(param.shape)}, but has shape {shape}.")
    return shape
