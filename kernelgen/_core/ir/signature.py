"""Keeps the parameters of kernels in step with their bodies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.program import Binding, Kernel, Program
from kernelgen._core.ir.walk import allocations, bound_variable, expressions, statements, used_buffers, variables

POINTER_BYTES = 8


def bind_parameters(program: Program) -> Program:
    """Gives each kernel a parameter for every buffer and scalar that it uses, in the caller's order."""
    known = [*program.params, *program.workspaces, *(rule.var for rule in program.sizes)]
    order: dict[object, int] = {source: position for position, source in enumerate(known)}

    def bind(kernel: Kernel) -> Kernel:
        sources = {binding.param: binding.source for binding in kernel.bindings}
        bindings = [Binding(param, sources.get(param, param)) for param in _free(kernel)]
        bindings.sort(key=lambda binding: (isinstance(binding.param, Var), order.get(binding.source, len(order))))
        return replace(kernel, bindings=tuple(bindings))

    return replace(program, kernels=tuple(map(bind, program.kernels)))


def _free(kernel: Kernel) -> list[Buffer | Var]:
    own = {axis.var for axis in kernel.axes} | set(map(bound_variable, statements(kernel.body)))
    scalars = [var for var in variables(*expressions(kernel.body)) if var not in own]
    return [*(buffer for buffer in used_buffers(kernel.body) if buffer.scope == "global"), *scalars]


def kernel_buffers(kernel: Kernel) -> list[Buffer]:
    params = [binding.param for binding in kernel.bindings if isinstance(binding.param, Buffer)]
    return [*params, *(allocation.buffer for allocation in allocations(kernel.body))]


def parameter_bytes(bindings: Iterable[Binding]) -> int:
    """With each aligned to its own size."""
    total = 0
    for binding in bindings:
        size = POINTER_BYTES if isinstance(binding.param, Buffer) else binding.param.dtype.itemsize
        total += -total % size + size
    return total


def shader_bindings(kernel: Kernel) -> tuple[Sequence[Binding], Sequence[Binding], Sequence[Binding]]:
    """On a target without pointers: the arrays, the scalars, and the length of each dynamic shared array."""
    arrays = sum(isinstance(binding.param, Buffer) for binding in kernel.bindings)
    end = len(kernel.bindings) - sum(allocation.buffer.is_dynamic for allocation in allocations(kernel.body))
    return kernel.bindings[:arrays], kernel.bindings[arrays:end], kernel.bindings[end:]
