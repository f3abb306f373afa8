"""Checks a call's arrays against a program, and finds the symbolic sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernelgen._core.dtype import Number
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.program import Program
from kernelgen._core.ir.walk import variables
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


def check_arrays(
    program: Program, kind: str, layouts: Sequence[Layout]
) -> tuple[Device, dict[Buffer, tuple[int, ...]]]:
    """Checks all but the extents, and gives the arrays' device and their shapes."""
    device = None
    shapes = {}
    buffers = [param for param in program.params if isinstance(param, Buffer)]
    for param, arg in zip(buffers, layouts, strict=False):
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
        shapes[param] = _shape_in_elements(program, param, arg)
    return device or Device(kind), shapes


def _shape_in_elements(program: Program, param: Buffer, arg: Layout) -> tuple[int, ...]:
    dtype, shape = arg.dtype, arg.shape
    # An array that came from NumPy has a vector's lanes as its last axis.
    if param.dtype.lanes > 1 and dtype == param.dtype.scalar and shape[-1:] == (param.dtype.lanes,):
        dtype, shape = param.dtype, shape[:-1]
    if dtype != param.dtype:
        raise ArgumentError(f"{label(program, param)} must have dtype {param.dtype}, but has {arg.dtype}.")
    if len(shape) != len(param.shape):
        raise ArgumentError(f"{label(program, param)} must have rank {len(param.shape)}, but has shape {shape}.")
    return shape


def bind_sizes(
    program: Program, shapes: Mapping[Buffer, tuple[int, ...]], scalars: Mapping[Var, Number]
) -> dict[Var, Number]:
    """The values of the scalars and sizes, once every shape and condition is seen to agree with them."""
    values = dict(scalars)
    for rule in program.sizes:
        offset, scale = int(evaluate(rule.offset, values)), int(evaluate(rule.scale, values))
        size = (shapes[rule.buffer][rule.dimension] - offset) // scale if scale else 0
        if size < 0:
            raise ArgumentError(
                f"{label(program, rule.buffer)} has shape {shapes[rule.buffer]}, "
                f"whose axis {rule.dimension} would make the size {rule.var.name} negative."
            )
        values[rule.var] = size
    for buffer, shape in shapes.items():
        expected = tuple(int(evaluate(extent, values)) for extent in buffer.shape)
        if shape != expected:
            reasons = _explain_sizes(program, variables(*buffer.shape), values)
            raise ArgumentError(f"{label(program, buffer)} must have shape {expected}, but has {shape}.{reasons}")
    for check in program.checks:
        if not evaluate(check.condition, values):
            pieces = (piece if isinstance(piece, str) else str(evaluate(piece, values)) for piece in check.message)
            raise ArgumentError("".join(pieces))
    return values


def size_sources(program: Program) -> dict[Var, str]:
    """Where a message says that each scalar and size came from."""
    passed = {param: "as passed" for param in program.params if isinstance(param, Var)}
    return passed | {rule.var: f"from axis {rule.dimension} of {rule.buffer.name}" for rule in program.sizes}


def _explain_sizes(program: Program, sizes: Sequence[Var], values: Mapping[Var, Number]) -> str:
    sources = size_sources(program)
    return "".join(f" {size.name} is {values[size]}, {sources[size]}." for size in sizes)
