"""Lets workspaces whose lives do not overlap share their memory."""

from __future__ import annotations

import math
from dataclasses import replace

from kernelgen._compiler.passes.fit.storage import size_in_bytes
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.program import Binding, HostCall, Launch, Program, nested_steps


def share_workspaces(program: Program) -> Program:
    """Lets a workspace take the memory of one that no later step uses, if that is large enough."""
    # A loop on the host counts as one step. A Python function needs a workspace in its own shape.
    lent = {arg for step in nested_steps(program.steps) if isinstance(step, HostCall) for arg in step.args}
    shareable = set(program.workspaces) - lent
    uses = [
        [
            binding.source
            for launch in nested_steps([step])
            if isinstance(launch, Launch)
            for binding in program.kernels[launch.kernel].bindings
            if isinstance(binding.source, Buffer) and binding.source in shareable
        ]
        for step in program.steps
    ]
    last_use = {workspace: position for position, used in enumerate(uses) for workspace in used}
    memory: dict[object, Buffer] = {workspace: workspace for workspace in program.workspaces if workspace in lent}
    free: list[Buffer] = []
    for position, used in enumerate(uses):
        for workspace in used:
            if workspace not in memory:
                memory[workspace] = min((b for b in free if _holds(b, workspace)), key=size_in_bytes, default=workspace)
                free = [buffer for buffer in free if buffer is not memory[workspace]]
        free += [memory[workspace] for workspace in used if last_use[workspace] == position]
    kernels = tuple(
        replace(kernel, bindings=tuple(Binding(b.param, memory.get(b.source, b.source)) for b in kernel.bindings))
        for kernel in program.kernels
    )
    return replace(program, kernels=kernels, workspaces=tuple(dict.fromkeys(memory.values())))


def _holds(memory: Buffer, wanted: Buffer) -> bool:
    if memory.shape == wanted.shape:
        return memory.dtype.itemsize >= wanted.dtype.itemsize
    return size_in_bytes(wanted) <= size_in_bytes(memory) < math.inf
