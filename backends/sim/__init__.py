"""The simulator: a GPU made of NumPy, which checks every access. docs/simulator.md describes it.

It shares nothing with the compiler but the IR, so that it can judge what the compiler makes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelgen._core.dtype import INDEX, INT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Fault, Var
from kernelgen._core.ir.program import Binding, FaultFlags, Kernel, Program
from kernelgen._core.ir.signature import kernel_buffers
from kernelgen._core.ir.walk import bound_variable, expressions, postorder, statements, variables
from kernelgen._runtime.devices.backend import Backend, BackendDevice
from kernelgen.backends.sim.device import SimDevice


class SimBackend(Backend):
    dialect = None
    survives_fork = True

    def devices(self) -> Sequence[BackendDevice]:
        return [SimDevice()]

    def adopt(self, program: Program) -> Program:
        """Also passes each kernel the sizes of its buffers, and flags for its faults."""
        nodes = postorder(expr for kernel in program.kernels for expr in expressions(kernel.body))
        messages = tuple(dict.fromkeys(node.message for node in nodes if isinstance(node, Fault)))
        faults = FaultFlags(messages) if messages else None
        flags = [Binding(Buffer("faults", INT32, (make.index(len(messages)),)), faults)] if faults else []
        # A size is passed as an index, because it may outgrow the type of its variable.
        sizes = {rule.var: Binding(Var(rule.var.name, INDEX), make.cast(rule.var, INDEX)) for rule in program.sizes}

        def bind(kernel: Kernel) -> Kernel:
            buffers = [binding for binding in kernel.bindings if isinstance(binding.param, Buffer)]
            extents = [extent for buffer in kernel_buffers(kernel) for extent in buffer.shape]
            own = {*(axis.var for axis in kernel.axes), *map(bound_variable, statements(kernel.body))}
            free = [var for var in variables(*extents, *expressions(kernel.body)) if var not in own]
            used = [sizes.get(var) or Binding(var, var) for var in free]
            return replace(kernel, bindings=(*buffers, *used, *flags))

        return replace(program, kernels=tuple(map(bind, program.kernels)), faults=faults)


BACKEND = SimBackend()
