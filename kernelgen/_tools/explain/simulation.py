"""Runs a function on the simulator: whole if the time allows, and else the first blocks of each kernel."""

from __future__ import annotations

import contextvars
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kernelgen import nd
from kernelgen._compiler.build import _generate
from kernelgen._core.dtype import Number
from kernelgen._core.ir import make
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.evaluate import shape_of
from kernelgen._core.ir.expr import Buffer, Expr, Extern, Var
from kernelgen._core.ir.program import GRID_TAGS, HostCall, Kernel, Program, nested_steps
from kernelgen._core.ir.stmt import Body, For
from kernelgen._core.ir.walk import expressions, inner_statements, own_expressions, postorder
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._language.tensor.constants import held_values
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import device
from kernelgen._tools.explain.examples import Example, known_value
from kernelgen._tools.explain.history import History
from kernelgen.backends.sim import machine, traffic
from kernelgen.backends.sim.externs import library_function
from kernelgen.backends.sim.report import Profile
from kernelgen.errors import ArgumentError, KernelgenError, KernelgenWarning, SimulationError

# About how many nodes of an expression the simulator evaluates in a second, while it counts accesses.
_WORK_PER_SECOND = 5e6
_GAIN_WITHOUT_COUNTS = 3
# The simulator keeps up to 30 bytes for each element, however few blocks run.
_MOST_ELEMENTS = 2**24
# Two blocks along each axis can race with one another.
_SAMPLED_BLOCKS = 2
_UNKNOWN_TRIPS = 16
# The options of a target that decide how a kernel is fitted to it, and that the simulator can follow.
_FOLLOWED = (
    *("max_num_threads", "max_block", "max_grid", "max_shared", "max_dynamic", "max_local"),
    *("matrix_depth", "supports_async_copy", "supports_float16_matrices", "supports_bfloat16_matrices"),
    "supports_int8_matrices",
)

Values = Mapping[Var, Number]


class Findings(NamedTuple):
    # Why nothing ran, if nothing did.
    obstacle: str = ""
    fault: str = ""
    profile: Profile | None = None
    is_sample: bool = False
    is_cut_short: bool = False
    has_own_inputs: bool = False


def simulate(history: History, target: Target, example: Example, seconds: float) -> Findings:
    if obstacle := _obstacle(history.program, example, seconds):
        return Findings(obstacle)
    options = {name: value for name, value in target.attrs.items() if name.startswith(_FOLLOWED)}
    simulator = Target({"kind": "sim", **options})
    try:
        with warnings.catch_warnings(action="ignore", category=KernelgenWarning):
            program = _generate(history.program, simulator, history.recipe.check_indices).default.program
    except KernelgenError as error:
        return Findings(f"The program does not suit it. {error}")
    values, counts = example.values_in(program), capabilities_of(target).is_gpu
    buffers = [each for each in (*program.params, *program.workspaces) if isinstance(each, Buffer)]
    elements = sum(math.prod(shape_of(buffer, values)) for buffer in buffers)
    work = elements + sum(_work(k.body, values) * _count([*k.grid, *k.block], values) for k in program.kernels)
    estimate = work / _WORK_PER_SECOND / (1 if counts else _GAIN_WITHOUT_COUNTS)
    is_sample = estimate > seconds
    if is_sample and (elements > _MOST_ELEMENTS or not counts):
        return Findings(
            f"This call would take it about {estimate:,.1f} s, and its share of the time is {seconds:.2g} s. "
            "Allow more with seconds=, or explain a smaller one."
        )
    given = _constants(history) | {program.params[position]: array for position, array in example.arrays.items()}
    parts = list(_samples(program)) if is_sample else [program]
    found = Findings(is_sample=is_sample, has_own_inputs=bool(example.arrays))
    args = [_argument(param, given, values) for param in parts[0].params] if parts else []
    with traffic.recording() as launches:
        for part in parts:
            try:
                contextvars.copy_context().run(_run, part, simulator, args, seconds / len(parts), counts)
            except machine.OutOfTimeError:
                found = found._replace(is_cut_short=True)
            except (SimulationError, ArgumentError) as error:
                found = found._replace(fault=str(error))
                break
    return found._replace(profile=traffic.summarize(launches) if launches else None)


def _obstacle(program: Program, example: Example, seconds: float) -> str:
    if not seconds:
        return "It was given no time, by seconds=0."
    if example.numbers is None:
        return "No sizes that were tried suit the program. Give sizes=, or the arguments of a call."
    for step in nested_steps(program.steps):
        if isinstance(step, HostCall):
            return f"It would have to call the Python function {step.name}."
    for node in postorder(expr for kernel in program.kernels for expr in expressions(kernel.body)):
        if isinstance(node, Extern) and library_function(node) is None:
            return f"It cannot call the external function {node.name}."
    return ""


def _run(program: Program, target: Target, args: list[Any], seconds: float, counts: bool) -> None:
    only = Variant(program, "")
    module = Module([Artifact(only, None, lambda: only)], target)
    machine.deadline.set(time.thread_time() + seconds)
    if not counts:
        traffic.recorded.set(None)
    try:
        module(*args)
    finally:
        # An index that was out of range is raised here, and must not be left for the user's next call.
        device("sim").sync()


def _samples(program: Program) -> Iterator[Program]:
    """Each kernel alone, where no loop on the host joins them. What the others would write is an argument."""

    def first_blocks(kernel: Kernel) -> Kernel:
        axes = [
            replace(axis, extent=make.op("min", axis.extent, _SAMPLED_BLOCKS)) if axis.tag in GRID_TAGS else axis
            for axis in kernel.axes
        ]
        return replace(kernel, axes=tuple(axes))

    kernels, spaces = tuple(map(first_blocks, program.kernels)), program.workspaces
    program = replace(program, params=(*program.params, *spaces), outputs=(*program.outputs, *spaces), workspaces=())
    for group in [(kernel,) for kernel in kernels] if program.control is None else [kernels]:
        yield replace(program, kernels=group)


def _constants(history: History) -> dict[Buffer | Var, Any]:
    args = history.recipe.scheduled.args if history.recipe.scheduled else ()
    held = {buffer_of(arg): held_values(buffer_of(arg)) for arg in args if isinstance(arg, Tensor)}
    return {buffer: values for buffer, values in held.items() if values is not None}


def _argument(param: Buffer | Var, given: Mapping[Buffer | Var, Any], values: Values) -> Any:
    if isinstance(param, Var):
        return values[param]
    if param in given:
        return nd.array(np.asarray(given[param]), device("sim"))
    lanes = (param.dtype.lanes,) if param.dtype.lanes > 1 else ()
    filled = np.full((*shape_of(param, values), *lanes), 1 if param.dtype.is_float else 0, param.dtype.numpy())
    return nd.array(filled, device("sim"))


def _work(body: Body, values: Values) -> int:
    """Of one thread."""
    total = 0
    for stmt in body:
        trips = _count([make.op("sub", stmt.stop, stmt.start)], values) if isinstance(stmt, For) else 1
        total += trips * _work(inner_statements(stmt), values) + sum(1 for _ in postorder(own_expressions(stmt)))
    return total


def _count(extents: list[Expr], values: Values) -> int:
    known = [known_value(extent, values) for extent in extents]
    return math.prod(_UNKNOWN_TRIPS if count is None else max(count, 0) for count in known)
