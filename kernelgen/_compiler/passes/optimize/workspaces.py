"""Lets buffers whose lives do not overlap share their memory: a function's workspaces, and a model's tensors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelgen._compiler.passes.fit.storage import size_in_bytes
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.program import Binding, Launch, Program, nested_steps, read_by_host


def groups_to_share(
    uses: Sequence[Sequence[Buffer]], size: Callable[[Buffer], float], holds: Callable[[Buffer, Buffer], bool]
) -> list[list[Buffer]]:
    """Groups of buffers that are never needed together, given those that each step uses.

    The largest go first, each to the first group that is free for its whole life, and whose first member `holds` it.
    """
    first, last = dict[Buffer, int](), dict[Buffer, int]()
    for step, used in enumerate(uses):
        for buffer in used:
            first.setdefault(buffer, step)
            last[buffer] = step
    # By its first member, each group, and as bits the steps in which it is in use.
    groups, busy = defaultdict[Buffer, list[Buffer]](list), defaultdict[Buffer, int](int)
    for buffer in sorted(first, key=lambda buffer: (-size(buffer), -buffer.dtype.itemsize)):
        life = (2 << last[buffer]) - (1 << first[buffer])
        home = next((other for other, steps in busy.items() if not steps & life and holds(other, buffer)), buffer)
        groups[home].append(buffer)
        busy[home] |= life
    return list(groups.values())


def share_workspaces(program: Program) -> Program:
    """Lets a workspace take the memory of another, if that is large enough."""
    # A loop on the host counts as one step. A Python function needs a workspace in its own shape.
    lent = set(read_by_host(program.steps))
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
    memory: dict[object, Buffer] = {
        b: group[0] for group in groups_to_share(uses, size_in_bytes, _holds) for b in group
    }
    kernels = tuple(
        replace(kernel, bindings=tuple(Binding(b.param, memory.get(b.source, b.source)) for b in kernel.bindings))
        for kernel in program.kernels
    )
    kept = lent | set(memory.values())
    return replace(program, kernels=kernels, workspaces=tuple(each for each in program.workspaces if each in kept))


def _holds(memory: Buffer, wanted: Buffer) -> bool:
    if memory.shape == wanted.shape:
        return memory.dtype.itemsize >= wanted.dtype.itemsize
    return size_in_bytes(wanted) <= size_in_bytes(memory) < math.inf
