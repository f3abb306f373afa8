"""Separates the kernels that read only constants, such as those that pack weights, so that they can run once."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.program import Kernel, Program
from kernelgen._core.ir.walk import variables, written_buffers


def split_constant_work(program: Program, constants: Collection[Buffer]) -> tuple[Program | None, Program]:
    """A lowered program, as one to run once and one to run in each call.

    The first takes the constants, in the order of the parameters, and then the tensors that it fills.
    The second takes the parameters and then those tensors.
    """
    known, early = set(constants), list[Kernel]()
    writes = {kernel: set(written_buffers(kernel.body)) for kernel in program.kernels}
    for kernel in program.kernels if program.control is None else ():
        own = writes[kernel]
        is_only_writer = all(own.isdisjoint(writes[other]) for other in program.kernels if other is not kernel)
        is_static = not variables(kernel.condition, *kernel.grid, *kernel.block, *(n for b in own for n in b.shape))
        if is_only_writer and is_static and own <= set(program.workspaces) and _sources([kernel]) <= known | own:
            early.append(kernel)
            known |= own
    late = tuple(kernel for kernel in program.kernels if kernel not in early)
    made = [buffer for buffer in program.workspaces if buffer in known]
    kept = tuple(buffer for buffer in made if buffer in _sources(late))
    if not kept:
        return None, program
    once = replace(
        program,
        params=(*(param for param in program.params if param in constants), *kept),
        outputs=kept,
        sizes=(),
        checks=(),
        workspaces=tuple(buffer for buffer in made if buffer not in kept),
        kernels=tuple(early),
    )
    workspaces = tuple(buffer for buffer in program.workspaces if buffer not in known)
    return once, replace(program, params=(*program.params, *kept), workspaces=workspaces, kernels=late)


def _sources(kernels: Sequence[Kernel]) -> set[object]:
    return {binding.source for kernel in kernels for binding in kernel.bindings}
