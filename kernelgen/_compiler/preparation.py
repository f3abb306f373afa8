"""Separates the kernels that read only constants, such as those that pack weights, so that they can run once."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kernelgen._compiler.cached_build import CachedBuild
from kernelgen._core.ir.evaluate import shape_of
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.program import Kernel, Program
from kernelgen._core.ir.walk import variables, written_buffers
from kernelgen._core.target.target import Target
from kernelgen._language.tensor.tensor import buffer_of
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import NDArray, empty


class WithConstants(NamedTuple):
    # Takes the build's arguments, and then the tensors that `once` fills.
    each_call: Module
    once: Module | None

    def storage(self, where: Device) -> list[NDArray]:
        """For `once` to fill. What no kernel writes is padding, which should not be whatever the memory held."""
        filled = self.once._artifacts[0].default.program.outputs if self.once else ()
        made = [empty(shape_of(buffer, {}), str(buffer.dtype), where) for buffer in filled]
        for array in made:
            array.copyfrom(np.zeros(array.shape, array._layout.dtype.numpy()))
        return made


def prepared(build: CachedBuild, constants: Sequence[int], host: Target | None = None) -> WithConstants:
    """`constants` are positions among the build's arguments. The work on them may be generated for a `host`."""
    variation, buffers = _variation(constants), {buffer_of(build.args[position]) for position in constants}
    each_call = build.module(variation, lambda program: _split(program, buffers)[1])
    if len(each_call._artifacts[0].default.program.params) == len(build.args):
        return WithConstants(each_call, None)
    once = build.module(f"once {variation}", lambda program: _split(program, buffers)[0] or program, host)
    return WithConstants(each_call, once)


def is_prepared(build: CachedBuild, constants: Sequence[int]) -> bool:
    """Whether the source is in the cache."""
    return build.has(_variation(constants))


def _variation(constants: Sequence[int]) -> str:
    return f"with constants {list(constants)}"


def _split(program: Program, constants: Collection[Buffer]) -> tuple[Program | None, Program]:
    """A lowered program, as one to run once and one to run in each call.

    The first takes the constants, in the order of the parameters, and then the tensors that it fills.
    The second takes the parameters and then those tensors.
    """
    known, early = set(constants), list[Kernel]()
    # What a kernel allocates for itself is not among its sources.
    writes = {k: {b for b in written_buffers(k.body) if b in _sources([k])} for k in program.kernels}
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
